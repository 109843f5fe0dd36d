"""Describes the order in which a daemon and the workloads came to a full node.

In a `RoomCause`, `filled` is when the node ran out of room for the daemon, and `change` is when the DaemonSet
was created, grew or came to select the node. `shortage` has the lacking resources and the node's pods.
"""

from itertools import groupby

from everynode.diagnosis.core.findings import Moment
from everynode.diagnosis.core.wording import amounts, count, listing
from everynode.model.nodes import Node
from everynode.model.quantities import Resources
from everynode.model.times import format_duration
from everynode.placement.arrival_order import grown_resources
from everynode.placement.node_shortfall import NodeShortfall, requests_of
from everynode.placement.room_causes import RoomCause

_MOST_STEPS = 3


def describe_change(room: RoomCause) -> str:
    """Return the words that complete "the DaemonSet ..." for its last change."""
    if room.change.requests is not None:
        return describe_growth(*room.change.requests, room.shortage)
    return "was created" if room.change.previous is None else "was changed to run on this node"


def describe_growth(before: Resources, after: Resources, shortage: NodeShortfall) -> str:
    grown = grown_resources(before, after, shortage)
    return f"grew from {amounts(before, grown)} to {amounts(after, grown)}"


def timeline(room: RoomCause) -> tuple[Moment, ...]:
    """Return how the node filled up. The order of moments within one second is not proven."""
    shortage, filled = room.shortage, room.filled
    moments = [Moment(room.change.at, "controller", f"the DaemonSet {describe_change(room)}")]
    moments.append(joining(shortage.node))
    if (pod := shortage.hold.pod) is not None:
        moments.append(Moment(pod.created, "controller", f"its pod {pod.name} was created"))
    steps = [list(pods) for _, pods in groupby(shortage.workloads, lambda each: each.arrived)]
    if len(steps) > _MOST_STEPS:
        # Keep the second in which the node filled, and merge the seconds before it and those after it.
        sides = groupby(shortage.workloads, lambda each: (each.arrived > filled) - (each.arrived < filled))
        steps = [list(pods) for _, pods in sides]
    for pods in steps:
        first, last = pods[0].arrived, pods[-1].arrived
        span = f" over {format_duration(last - first)}" if last > first else ""
        took = amounts(requests_of(pods), shortage.short)
        text = f"{count(len(pods), 'workload pod')} bound{span} ({took}): {listing([p.key for p in pods], 2)}"
        moments.append(Moment(last, "workload", f"{text}; no room left" if last == filled else text))
    if all(each.arrived != filled for each in shortage.workloads):
        pods = [each for each in shortage.occupants if each.arrived == filled]
        names = listing([f"{'static' if p.is_static else 'daemon'} pod {p.key}" for p in pods], 2)
        took = amounts(requests_of(pods), shortage.short)
        moments += [Moment(filled, "node", f"{names} arrived ({took}); no room left")] if pods else []
    return tuple(sorted(moments, key=lambda moment: moment.at))


def joining(node: Node) -> Moment:
    """Return the moment at which the node joined the cluster."""
    return Moment(node.created, "node", "the node joined")
