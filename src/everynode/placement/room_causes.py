"""Decides why a node has no room for a daemon.

The daemon is a DaemonSet's pod that does not fit, and `shortage` says what it lacks and which pods are there.
The answer is a `Cause`, the fixed name that `everynode check`, the conditions and the metrics report. A
workload is a pod that is neither a daemon's nor static.
"""

from collections import defaultdict
from typing import NamedTuple

from everynode.model.causes import Cause
from everynode.model.karpenter import NodeClaim
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, larger, shortfall, total
from everynode.model.records import Key, key_of
from everynode.model.times import Instant
from everynode.placement.arrival_order import ArrivalOrder, TemplateChange, arrival_order, last_change
from everynode.placement.node_shortfall import NodeShortfall
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.undersized_launch import undersized_claim


class RoomCause(NamedTuple):
    """Why a daemon does not fit on a node, with the facts that show it."""

    cause: Cause
    shortage: NodeShortfall
    change: TemplateChange
    filled: Instant
    """When the node stopped having room for the daemon."""
    claim: NodeClaim | None = None
    """For UNDERSIZED_AT_LAUNCH: the claim that miscounted."""
    preemptors: tuple[Pod, ...] = ()
    """For OUTRANKED: the workload pods to blame."""
    order: ArrivalOrder | None = None
    """For ROOM_TAKEN, ADDED_LATER and UNKNOWN."""


def why_no_room(reservations: ReservationCache, shortage: NodeShortfall) -> RoomCause:
    """Return the first cause that applies. Causes that no order of arrival could have avoided come first."""
    change, filled = last_change(reservations, shortage), shortage.filled_at()
    facts = shortage, change, filled
    if shortage.port_holders() or shortage.ports_reserved():
        return RoomCause(Cause.PORT_CLASH, *facts)
    if claim := undersized_claim(reservations, shortage):
        return RoomCause(Cause.UNDERSIZED_AT_LAUNCH, *facts, claim=claim)
    fixed = total(fixed_requests(reservations, shortage).values())
    if shortfall(fixed, shortage.node.allocatable).keys() & shortage.short.keys():
        return RoomCause(Cause.NODE_TOO_SMALL, *facts)
    if preemptors := _outranking_workloads(shortage, change, filled):
        return RoomCause(Cause.OUTRANKED, *facts, preemptors=preemptors)
    order = arrival_order(reservations, shortage, change, filled)
    return RoomCause(order.cause, *facts, order=order)


def fixed_requests(reservations: ReservationCache, shortage: NodeShortfall) -> dict[Key, Resources]:
    """Return what each daemon and each static pod needs on the node, whatever workloads run there.

    A daemon counts with its next pod's size, or with that of the pods that it has there if that is more.
    Another daemon that is larger than the whole node does not count, because it will never take any room.
    """
    present: defaultdict[Key, list[Resources]] = defaultdict(list)
    for pod in shortage.occupants:
        if not pod.is_workload:
            owner = key_of(pod.namespace, pod.owner.name) if pod.owner and pod.is_daemon else pod.key
            present[owner].append(pod.requirements.requests)
    for hold in shortage.ahead:
        present[hold.daemon.key].append(hold.delta)
    present[shortage.hold.daemon.key].append(shortage.hold.requirements.requests)
    sizes: dict[Key, Resources] = {key: total(parts) for key, parts in present.items()}
    for daemon in reservations.eligible(shortage.node):
        too_large = shortfall(daemon.requirements.requests, shortage.node.allocatable)
        if daemon.key != shortage.hold.daemon.key and not too_large:
            sizes[daemon.key] = larger(sizes.get(daemon.key, {}), daemon.requirements.requests)
    return sizes


def _outranking_workloads(
    shortage: NodeShortfall, change: TemplateChange, filled: Instant
) -> tuple[Pod, ...]:
    """Return the workloads that may preempt the daemon, if they fill the node or took the last of its room.

    Other daemons and static pods are never to blame, whatever their priority. They belong on the node, so
    it is the workloads that should have left room for them.
    """
    daemon = shortage.hold.requirements
    above = [pod for pod in shortage.workloads if pod.requirements.outranks(daemon)]
    others = [pod for pod in shortage.workloads if not pod.requirements.outranks(daemon)]
    if not shortage.fits_without(others):
        return tuple(above)
    if filled < change.at or shortage.fits_without(pod for pod in others if pod.arrived >= filled):
        return ()
    return tuple(pod for pod in above if pod.arrived >= filled)
