"""The annotations that the rightsize component stores, and those through which repair asks it for nodes.

Their values are JSON, with times in Unix seconds.
"""

from enum import StrEnum
from typing import Annotated, Literal, TypeVar

import msgspec

from everynode.model.karpenter import NodePool
from everynode.model.nodes import Node
from everynode.model.records import ApiStruct, Key, Object

RIGHTSIZE_ANNOTATION = "everynode.io/rightsize"
LAUNCH_LOG = "everynode.io/rightsize-launches"
CAPACITY_REQUEST = "everynode.io/capacity-request"
CAPACITY_ANSWER = "everynode.io/capacity-answer"

_Seconds = Annotated[int, msgspec.Meta(ge=0, le=2**36)]
_Stored = TypeVar("_Stored")


class MarkPurpose(StrEnum):
    """Why rightsize has marked a NodeClaim or a node."""

    SWAP = "swap"
    """It was launched in place of a NodeClaim that was too small."""
    CAPACITY = "capacity"
    """It was launched for pods that repair is about to evict."""
    KEEP = "keep"
    """Karpenter launched it, and tried to consolidate it to a node that was too small."""
    REPAIR = "repair"
    """It asked for capacity. Karpenter would consolidate it onto the new node, and so use up that room."""


class RightsizeMark(ApiStruct, frozen=True):
    """The `RIGHTSIZE_ANNOTATION` of a NodeClaim or a node. It has all that the next leader needs."""

    schema: Literal[1]
    purpose: MarkPurpose
    owns_do_not_disrupt: bool = False
    """Whether rightsize set Karpenter's do-not-disrupt annotation, and so must remove it."""
    replaces: tuple[str, ...] = ()
    """The names of the NodeClaims that are too small, and that are deleted once they have no workloads."""
    smaller_node_holds: dict[str, int] = {}
    """For each scarce resource, the most that workloads could request on the node that was too small."""


class LoggedLaunch(ApiStruct, frozen=True):
    """An entry of a NodePool's `LAUNCH_LOG`: one attempt to create a NodeClaim."""

    claim: str
    at: _Seconds


class CapacityRequest(ApiStruct, frozen=True):
    """The `CAPACITY_REQUEST` of a starved node: the pods that repair will evict once they have room."""

    schema: Literal[1]
    since: _Seconds
    deadline: _Seconds
    daemons: tuple[Key, ...]
    pods: tuple[str, ...]
    """The pods' UIDs."""
    fix_id: str = ""
    """The run of `everynode fix` that asks, or empty if the repair component does."""
    allow_growth: bool = False


class CapacityAnswer(ApiStruct, frozen=True):
    """The `CAPACITY_ANSWER` of a starved node."""

    request: _Seconds
    """The `since` of the request that it answers."""
    refusal: str = ""
    """Why no node is launched. It is empty if the pods have room, or will have."""


def encode_annotation(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decode(record: Object, annotation: str, type_: type[_Stored], unreadable: _Stored) -> _Stored | None:
    text = record.annotations.get(annotation)
    try:
        return None if text is None else msgspec.json.decode(text, type=type_)
    except (msgspec.MsgspecError, RecursionError):
        return unreadable


def mark_of(record: Object) -> RightsizeMark | None:
    """Decode a NodeClaim's or a node's mark. An unreadable one protects nothing, so it is soon removed."""
    return _decode(record, RIGHTSIZE_ANNOTATION, RightsizeMark, RightsizeMark(1, MarkPurpose.KEEP))


def logged_launches(pool: NodePool) -> tuple[LoggedLaunch, ...]:
    """Decode the pool's launches, oldest first."""
    return _decode(pool, LAUNCH_LOG, tuple[LoggedLaunch, ...], ()) or ()


def capacity_request_of(node: Node) -> CapacityRequest | None:
    """Decode the node's request. An unreadable one counts as having expired."""
    return _decode(node, CAPACITY_REQUEST, CapacityRequest, CapacityRequest(1, 0, 0, (), ()))


def capacity_answer_of(node: Node) -> CapacityAnswer | None:
    """Decode the answer to the node's present request, if it has one."""
    request = capacity_request_of(node)
    answer = _decode(node, CAPACITY_ANSWER, CapacityAnswer, CapacityAnswer(-1))
    return answer if request and answer and answer.request == request.since else None


def without_capacity_request(node: Node) -> dict[str, None]:
    """Return the annotations of a merge patch that removes the node's request and its answer."""
    return dict.fromkeys(key for key in (CAPACITY_REQUEST, CAPACITY_ANSWER) if key in node.annotations)
