"""The annotation that records a cordon as ours, and the patches that set and remove both together.

Repair cordons a node that is too full for a DaemonSet's pod, so that the room which comes free goes to that
pod. The annotation lets any later process finish the repair, and never lift a cordon that an operator set. A
capacity request is another annotation, with which repair asks for a new node for the pods that it will evict.
"""

import msgspec

from everynode.model.nodes import NODE, Node
from everynode.model.records import Key
from everynode.model.rightsize import without_capacity_request
from everynode.model.times import Instant, format_instant, parse_instant
from everynode.reconcile.actions import FIELD_MANAGER, EventSpec, Patch

REPAIR_ANNOTATION = "everynode.io/repair"
_SCHEMA = 1


class CordonRecord(msgspec.Struct, frozen=True):
    """The content of the annotation. It has all that the next leader needs to finish the repair."""

    since: Instant
    daemons: tuple[Key, ...]
    victims: tuple[str, ...] = ()
    """The UIDs of the pods to evict. They are stored before the evictions, so the count survives a crash."""
    fix_id: str = ""
    """The run of `everynode fix` that owns this repair, or empty if the repair component does."""
    fix_deadline: Instant = 0.0
    """After this time that run is presumed dead, and anyone may lift its cordon."""


class _StoredFix(msgspec.Struct):
    id: str
    deadline: str


class _StoredRecord(msgspec.Struct, omit_defaults=True):
    schema: int
    since: str
    daemons: tuple[Key, ...]
    victims: tuple[str, ...] = ()
    fix: _StoredFix | None = None


def cordon_record_of(node: Node) -> CordonRecord | None:
    """Decode the node's annotation. An unreadable one gives a record without daemons, which ends a repair."""
    text = node.annotations.get(REPAIR_ANNOTATION)
    if text is None:
        return None
    try:
        stored = msgspec.json.decode(text, type=_StoredRecord)
        fix = (stored.fix.id, parse_instant(stored.fix.deadline)) if stored.fix else ("", 0.0)
        return CordonRecord(parse_instant(stored.since), stored.daemons, stored.victims, *fix)
    except (ValueError, RecursionError, msgspec.MsgspecError):
        return CordonRecord(0.0, ())


def cordon_is_ours(node: Node) -> bool:
    """Return whether everynode alone set the node's cordon.

    The annotation is not enough, because it stays if an operator uncordons and cordons the node again.
    """
    return node.cordoned and REPAIR_ANNOTATION in node.annotations and node.cordoned_by <= {FIELD_MANAGER}


def cordon(node: Node, record: CordonRecord, why: str, events: tuple[EventSpec, ...] = ()) -> Patch:
    """Return the patch that cordons the node and stores the record."""
    fix = _StoredFix(record.fix_id, format_instant(record.fix_deadline)) if record.fix_id else None
    stored = _StoredRecord(_SCHEMA, format_instant(record.since), record.daemons, record.victims, fix)
    annotations = {REPAIR_ANNOTATION: msgspec.json.encode(stored).decode()}
    body = {"metadata": {"annotations": annotations}, "spec": {"unschedulable": True}}
    return Patch(NODE, node, body, why=why, events=events)


def release(node: Node, why: str, events: tuple[EventSpec, ...] = (), *, keep_cordon: bool = False) -> Patch:
    """Return the patch that removes the annotation, any capacity request, and the cordon if that is ours."""
    uncordon = {"spec": {"unschedulable": None}} if cordon_is_ours(node) and not keep_cordon else {}
    body = {
        "metadata": {"annotations": {REPAIR_ANNOTATION: None, **without_capacity_request(node)}},
        **uncordon,
    }
    return Patch(NODE, node, body, why=why, events=events)


def changes_record(patch: Patch) -> bool:
    """Return whether a patch changes the annotation. If not, no watch event need follow it."""
    before = patch.target.annotations.get(REPAIR_ANNOTATION)
    written: str | None = patch.body["metadata"]["annotations"].get(REPAIR_ANNOTATION, before)
    return written != before
