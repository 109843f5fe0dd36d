"""The fields that all API objects share, and how a kind of object is addressed and decoded.

Each kind is decoded in two steps. The JSON is read into `ApiStruct`s, which declare only the fields that we
use. A flat, frozen `Object` is then built from those, and that is what the cache holds.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, TypeVar

import msgspec

from everynode.model.times import Instant, format_instant, instant

Key = str
"""`namespace/name`, or just the name of a cluster-scoped object."""

Labels = Mapping[str, str]
Json = dict[str, Any]
Encoded = bytes | bytearray | memoryview | msgspec.Raw

NO_LABELS: Labels = {}


class Undecodable(ValueError):
    """An object's JSON does not fit its kind. The message names the object and the field."""


def key_of(namespace: str, name: str) -> Key:
    return f"{namespace}/{name}" if namespace else name


class ApiStruct(msgspec.Struct, rename="camel", frozen=True, gc=False, omit_defaults=True):
    """A part of an object as the API writes it. Absent fields take their defaults."""


class Owner(ApiStruct, frozen=True):
    """An entry of `metadata.ownerReferences`."""

    kind: str = ""
    name: str = ""
    uid: str = ""
    api_version: str = ""
    controller: bool = False


def controller_in(owners: Iterable[Owner] | None) -> Owner | None:
    """Return the controlling owner among an object's `ownerReferences`, if there is one."""
    for owner in owners or ():
        if owner.controller:
            return owner
    return None


class ApiMeta(ApiStruct, frozen=True):
    """An object's `metadata`, as the API writes it."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    owner_references: tuple[Owner, ...] | None = None
    finalizers: tuple[str, ...] | None = None

    @property
    def controller(self) -> Owner | None:
        return controller_in(self.owner_references)

    def common(self) -> Json:
        """Return the fields of `Object`, as keyword arguments."""
        return {
            "namespace": self.namespace,
            "name": self.name,
            "uid": self.uid,
            "version": self.resource_version,
            "generation": self.generation,
            "created": instant(self.creation_timestamp) or 0.0,
            "deleted": instant(self.deletion_timestamp),
            "labels": self.labels or NO_LABELS,
            "annotations": self.annotations or NO_LABELS,
            "owner": self.controller,
            "finalizers": self.finalizers or (),
        }


class Object(msgspec.Struct, frozen=True, gc=False):
    """The base class of every cached object: its metadata, with times as `Instant`s."""

    namespace: str
    name: str
    uid: str
    version: str
    """The resourceVersion. It is opaque, so use it only for equality and in preconditions."""
    generation: int
    created: Instant
    deleted: Instant | None
    """The deletionTimestamp. For a pod, that is when its grace period ends."""
    labels: Labels
    annotations: Labels
    owner: Owner | None
    """The controlling owner."""
    finalizers: tuple[str, ...]

    @property
    def key(self) -> Key:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class Condition(msgspec.Struct, frozen=True, gc=False):
    """An entry of `status.conditions`."""

    type: str
    status: str
    reason: str = ""
    message: str = ""
    since: Instant | None = None
    """The lastTransitionTime."""
    updated: Instant | None = None
    """The lastUpdateTime, which only a Deployment's conditions have."""

    @property
    def holds(self) -> bool:
        """Whether the condition's status is True."""
        return self.status == "True"

    def to_json(self) -> Json:
        body: Json = {"type": self.type, "status": self.status}
        body |= {"reason": self.reason, "message": self.message}
        for field, when in (("lastTransitionTime", self.since), ("lastUpdateTime", self.updated)):
            if when is not None:
                body[field] = format_instant(when)
        return body


class ApiCondition(ApiStruct, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    last_update_time: datetime | None = None

    def record(self) -> Condition:
        since, updated = instant(self.last_transition_time), instant(self.last_update_time)
        return Condition(self.type, self.status, self.reason, self.message, since, updated)


def conditions_from(api: Iterable[ApiCondition] | None) -> tuple[Condition, ...]:
    return tuple(condition.record() for condition in api or ())


def find_condition(conditions: Iterable[Condition], type_: str) -> Condition | None:
    return next((condition for condition in conditions if condition.type == type_), None)


class ApiNamed(ApiStruct, frozen=True):
    """An object of any kind, of which only the metadata is decoded."""

    metadata: ApiMeta = ApiMeta()


R = TypeVar("R", bound=Object)
R_co = TypeVar("R_co", bound=Object, covariant=True)
W = TypeVar("W")
T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Kind(Generic[R_co]):
    """A kind of API object: its names, its URL path and its decoder.

    Kinds are compared by identity. Two of them may read the same resource with different selectors.
    """

    name: str
    api_version: str
    plural: str
    namespaced: bool
    read: Callable[[Encoded], R_co]
    field_selector: str = ""
    """The fieldSelector of its lists and watches, if only some of its objects are needed."""

    def decode(self, encoded: Encoded) -> R_co:
        """Decode one object's JSON, or raise `Undecodable`."""
        try:
            return self.read(encoded)
        except (ValueError, ArithmeticError, RecursionError, msgspec.MsgspecError) as error:
            raise Undecodable(f"{self.name} {_name_in(encoded)}: {error}") from None

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        """Return the URL path of the collection, of one object, or of that object's subresource."""
        root = "apis" if "/" in self.api_version else "api"
        scope = f"namespaces/{namespace}" if namespace and self.namespaced else ""
        return "/" + "/".join(filter(None, (root, self.api_version, scope, self.plural, name, subresource)))


def reader(api: type[W], build: Callable[[W], T]) -> Callable[[Encoded], T]:
    """Return a `Kind.read` that decodes JSON into the struct `api`, and passes the result to `build`."""
    decode = msgspec.json.Decoder(api).decode
    return lambda encoded: build(decode(encoded))


read_metadata = reader(ApiNamed, lambda api: Object(**api.metadata.common()))
"""The `Kind.read` of kinds of which we need only names, labels and annotations."""


def _name_in(encoded: Encoded) -> str:
    try:
        metadata = msgspec.json.decode(encoded)["metadata"]
        return key_of(metadata.get("namespace", ""), metadata["name"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.MsgspecError):
        return "without a readable name"
