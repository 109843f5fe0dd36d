"""The base class of the DaemonSet, ReplicaSet and Deployment planners.

It holds the rules that all three share: adopting orphans, backing off after a refused write, and limiting
how often a status is written. A workload's "children" are the pods, ReplicaSets or revisions that it owns.

A planner is the part of a controller that decides what to write, without I/O, and a pass is one call of its
`plan`. To "claim" is to adopt or release children. Expectations are the writes that the watch has not shown
yet, and each has a slot: a label by which the planner finds it again.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from everynode.cache.store import Store
from everynode.model.records import Key, Kind, Object
from everynode.model.times import Instant
from everynode.model.workloads import Workload
from everynode.reconcile.actions import Action, Create, EventSpec, Outcome, Patch, Plan, Result
from everynode.reconcile.controller_ref import could_adopt, is_about, recheck_deletion
from everynode.reconcile.expectations import Expectations, Pending, Write
from everynode.reconcile.write_backoff import WriteBackoff, refusal_text

STATUS_SLOT = "/status"
"""The `Pending.slot` of a status write. The slash keeps it distinct from any node's name."""

_STATUS_INTERVAL = 0.5
"""The least time between two status writes that only report routine progress."""
_ADOPTION_RETRY = 1.0
"""How soon to look again at an orphan that another workload is adopting."""


@dataclass(slots=True)
class WorkloadState:
    """What a planner remembers about one workload between passes."""

    generation: int
    may_claim: bool = True
    """True until a pass has found no child to adopt or release."""
    status_written: Instant = 0.0
    events: list[EventSpec] = field(default_factory=list)
    """Events to send with the next plan."""

    def take_events(self) -> list[EventSpec]:
        events, self.events = self.events, []
        return events

    def next_routine_status(self, now: Instant) -> Instant | None:
        """Return when a status with only routine progress may next be written, or None if it may be now."""
        allowed_at = self.status_written + _STATUS_INTERVAL
        return allowed_at if self.status_written <= now < allowed_at else None


W = TypeVar("W", bound=Workload)
S = TypeVar("S", bound=WorkloadState)


class WorkloadPlanner(ABC, Generic[W, S]):
    """Plans the writes for one kind of workload.

    The planner calls `wake(key)` to ask for a `plan` of that workload. The runtime carries out each plan and
    passes the outcomes to `record_outcomes`.
    """

    def __init__(
        self,
        cluster: Store,
        wake: Callable[[Key], None],
        kind: Kind[W],
        child_kinds: Iterable[Kind[Object]],
        policy_kinds: Iterable[Kind[Object]],
    ) -> None:
        """`policy_kinds` are kinds such as ResourceQuota.

        A change to one shortens the back-off of creates.
        """
        self._cluster, self._wake, self._kind = cluster, wake, kind
        self._workloads = cluster.table(kind)
        self._by_namespace = cluster.index(kind, lambda workload: workload.namespace)
        self._states: dict[Key, S] = {}
        self._refused_creates: dict[Key, WriteBackoff] = {}
        self._expectations = Expectations(cluster, (kind, *child_kinds), self._on_write_ended)
        cluster.subscribe(kind, self._on_workload)
        for policy_kind in policy_kinds:
            cluster.subscribe(policy_kind, self._on_policy)

    @abstractmethod
    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the next writes for a workload, and when to plan for it again."""

    @abstractmethod
    def _new_state(self, workload: W) -> S:
        """Return the state for a workload that this leader has not planned for yet."""

    @abstractmethod
    def _on_new_generation(self, state: S) -> None:
        """Reset the back-offs after the workload's spec has changed, since the change may be the fix."""

    @abstractmethod
    def _record_child_outcomes(
        self, workload: W, state: S, outcomes: Sequence[Outcome], now: Instant
    ) -> None:
        """Update the state from the outcomes of writes to the workload's children."""

    @abstractmethod
    def _refusal_events(self, workload: W, backoff: WriteBackoff) -> list[EventSpec]:
        """Return the Events that report the write which the API server has just refused."""

    def start_over(self) -> None:
        """Forget all state and plan every workload again, because another leader may have acted."""
        self._states.clear()
        self._refused_creates.clear()
        for key, workload in self._workloads.items():
            self._expectations.forget(workload)
            self._wake(key)

    def record_outcomes(self, key: Key, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Record the outcomes of a workload's last plan."""
        self._expectations.record_outcomes(outcomes, now)
        workload, state = self._workloads.get(key), self._states.get(key)
        if workload is not None and state is not None:
            # The outcome of a status write says nothing about whether the children can be written.
            of_children = [outcome for outcome in outcomes if not is_about(self._kind, outcome)]
            self._record_child_outcomes(workload, state, of_children, now)

    def _state(self, workload: W) -> S:
        state = self._states.get(workload.key)
        if state is None:
            state = self._states[workload.key] = self._new_state(workload)
        elif state.generation != workload.generation:
            state.generation = workload.generation
            self._on_new_generation(state)
        return state

    def _update_backoff(
        self, workload: W, backoff: WriteBackoff, outcomes: Sequence[Outcome], now: Instant
    ) -> None:
        """Extend the back-off if any of these writes was refused. Otherwise clear it if any succeeded."""
        refused = next((outcome for outcome in outcomes if outcome.result is Result.REFUSED), None)
        if refused is not None:
            backoff.failed(refused.action, refusal_text(refused), now)
            if isinstance(refused.action, Create):
                self._refused_creates[workload.key] = backoff
            self._states[workload.key].events += self._refusal_events(workload, backoff)
            self._wake(workload.key)
        elif any(outcome.result is Result.DONE for outcome in outcomes):
            backoff.clear()

    def _expect(
        self, workload: W, writes: Iterable[Write], now: Instant, slot: str, most: int
    ) -> list[Write]:
        """Take up to `most` writes, and record each as expected before taking the next."""
        expected = []
        for write in islice(writes, most):
            self._expectations.expect(workload, write, now, slot)
            expected.append(write)
        return expected

    def _claim(
        self,
        workload: W,
        patches: Sequence[Patch],
        backoff: WriteBackoff,
        now: Instant,
        slot: str,
        most: int,
    ) -> tuple[list[Sequence[Action]], Instant | None]:
        """Return the steps that send these adoptions and releases, or else when to try them again.

        If there are none to send, this sets the workload's `may_claim` to False.
        """
        self._states[workload.key].may_claim = bool(patches)
        if not patches or backoff.waits(now):
            return [], None
        # An orphan that matches two workloads is left to the one that asked first.
        patches = [each for each in patches if not self._expectations.awaits(each.kind, each.target.key)]
        if not patches:
            return [], now + _ADOPTION_RETRY
        expected = self._expect(workload, patches, now, slot, most)
        return [[recheck_deletion(self._kind, workload)], expected], None

    def _expect_status(self, workload: W, patch: Patch, now: Instant) -> None:
        self._expectations.expect(workload, patch, now, STATUS_SLOT)
        self._states[workload.key].status_written = now

    def _wake_adopters(self, child: Object | None) -> None:
        """Ask for a pass of each workload that could adopt this object, if it is an orphan."""
        if child is None or child.owner is not None:
            return
        for workload in self._by_namespace[child.namespace]:
            if could_adopt(workload, child):
                self._request_claim(workload)

    def _request_claim(self, workload: W) -> None:
        """Ask for a pass that first looks for children to adopt or release."""
        if (state := self._states.get(workload.key)) is not None:
            state.may_claim = True
        self._wake(workload.key)

    def _on_write_ended(self, pending: Pending, seen: bool) -> None:
        if seen:
            self._wake(pending.owner.key)

    def _on_workload(self, old: W | None, new: W | None) -> None:
        if new is not None:
            self._wake(new.key)
        elif old is not None:
            self._states.pop(old.key, None)
            self._refused_creates.pop(old.key, None)
            self._expectations.forget(old)

    def _on_policy(self, old: Object | None, new: Object | None) -> None:
        """Retry refused creates early in the namespace of a changed quota, ServiceAccount or the like."""
        changed = new or old
        for key, backoff in list(self._refused_creates.items()):
            if not isinstance(backoff.refused, Create):
                del self._refused_creates[key]
            elif changed is not None and changed.namespace in ("", key.partition("/")[0]):
                backoff.shorten()
                self._wake(key)
