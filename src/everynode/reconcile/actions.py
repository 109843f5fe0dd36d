"""The actions that a planner can ask the executor to perform, and the outcomes that it gets back.

Every controller is split in two. Its planner decides from the cache, does no I/O, and returns a `Plan`. The
executor, in `runtime/executor.py`, sends that plan's actions to the API server.

These are msgspec structs because every write creates several, and frozen dataclasses are slow to build.
"""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct

from everynode.model.pods import Pod
from everynode.model.records import Json, Kind, Labels, Object
from everynode.model.times import Instant

FIELD_MANAGER = "everynode"
"""The name under which the API server records the fields that our writes set."""


class EventSpec(Struct, frozen=True):
    """A Kubernetes Event to send about an object. It is not retried if sending fails."""

    kind: Kind[Object]
    about: Object
    reason: str
    message: str
    warning: bool = False


class _Write(Struct, frozen=True, kw_only=True):
    """The fields that all actions have."""

    why: str
    """The reason for the action, as one phrase for the log and for dry runs."""
    events: tuple[EventSpec, ...] = ()
    """Events to send if the action succeeds."""


class Create(_Write, frozen=True):
    """Creates an object. The body always has a name, so that sending it twice cannot create two objects."""

    kind: Kind[Object]
    body: Json


class Delete(_Write, frozen=True):
    """Deletes the target if it still has its UID and, with `unchanged`, its resourceVersion."""

    kind: Kind[Object]
    target: Object
    unchanged: bool = False


class Patch(_Write, frozen=True):
    """Merge-patches the target if it still has its UID and, with `unchanged`, its resourceVersion."""

    kind: Kind[Object]
    target: Object
    body: Json
    subresource: str = ""
    strategic: bool = False
    """Use a strategic merge patch, which keeps others' conditions and owners. For built-in kinds only."""
    unchanged: bool = True


class Bind(_Write, frozen=True):
    """Binds a pod to a node."""

    pod: Pod
    node: str
    annotations: Labels | None = None
    """Annotations of the Binding, which the API server copies to the pod."""


class Evict(_Write, frozen=True):
    """Evicts a pod through the Eviction API, which respects PodDisruptionBudgets."""

    pod: Pod


class LiveGet(_Write, frozen=True):
    """Reads the target from the API server. The result is `STALE` if it was replaced or is being deleted."""

    kind: Kind[Object]
    target: Object


Action = Create | Delete | Patch | Bind | Evict | LiveGet


class Plan(Struct, frozen=True):
    """What a planner wants done for one key."""

    steps: Sequence[Sequence[Action]] = ()
    """The steps run in order, and the actions of one step run concurrently. A failure skips later steps."""
    events: Sequence[EventSpec] = ()
    """Events to send whatever the outcome of the steps."""
    wake_at: Instant | None = None
    """When to plan again if nothing changes before then."""

    @property
    def actions(self) -> list[Action]:
        return [action for step in self.steps for action in step]


class Result(Enum):
    """How an action ended."""

    DONE = "done"
    STALE = "stale"
    """A precondition failed or the target is gone, so our cache was behind. Nothing changed."""
    EXISTS = "exists"
    """The name that a `Create` wanted is taken."""
    REFUSED = "refused"
    """The API server refused, because of admission, a quota, RBAC or a disruption budget. Nothing changed."""
    UNKNOWN = "unknown"
    """No clear answer came. The write may or may not have taken effect."""
    SKIPPED = "skipped"
    """It was not sent: an earlier step failed, this is a dry run, writes are paused, or we lost the Lease."""


class Outcome(Struct, frozen=True):
    """An action's result, with the details of the API server's answer."""

    action: Action
    result: Result
    message: str = ""
    """The API server's error message."""
    causes: tuple[str, ...] = ()
    """The reasons in the server's `details.causes`, such as `NamespaceTerminating`."""
    body: bytes = b""
    """The object as the server returned it."""


def earliest(*times: Instant | None) -> Instant | None:
    """Return the earliest of the times that are not None, or None if all are."""
    return min((when for when in times if when is not None), default=None)
