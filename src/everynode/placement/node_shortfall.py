"""Measures by how much a daemon's pod does not fit on a node, and which pods are in its way.

A daemon is a DaemonSet, and a `Hold` describes the room that its next pod needs on one node. Missing daemons
get room by rank: highest priority first, and then the oldest. `room_causes.py` works out from the result why
the room is lacking.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from everynode.model.daemonsets import DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, minus, shortfall, total
from everynode.model.requests import HostPort, clashing_ports
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold
from everynode.placement.reservation_cache import ReservationCache


@dataclass(frozen=True, slots=True)
class NodeShortfall:
    """A node on which one daemon's pod does not fit."""

    node: Node
    hold: Hold
    """The room that the daemon needs."""
    occupants: tuple[Pod, ...]
    """The pods that will stay on the node, in the order in which they were bound."""
    ahead: tuple[Hold, ...]
    """The room that is reserved for other missing daemons, which rank before this one."""
    short: Resources
    """How much of each resource is lacking. It is empty if only a host port is in the way."""

    @property
    def workloads(self) -> list[Pod]:
        return [pod for pod in self.occupants if pod.is_workload]

    @property
    def static_pods(self) -> list[Pod]:
        return [pod for pod in self.occupants if pod.is_static]

    def port_holders(self) -> list[tuple[HostPort, Pod]]:
        """Return the daemon's host ports that are in use, each with the pod that uses it."""
        wanted = self.hold.requirements.ports
        return [
            (port, pod) for pod in self.occupants for port in clashing_ports(wanted, pod.requirements.ports)
        ]

    def ports_reserved(self) -> list[tuple[HostPort, Hold]]:
        """Return the daemon's host ports that are reserved for other missing daemons."""
        wanted = self.hold.requirements.ports
        return [
            (port, each) for each in self.ahead for port in clashing_ports(wanted, each.requirements.ports)
        ]

    def fits_without(self, pods: Iterable[Pod]) -> bool:
        """Return whether the daemon's requests would fit if these pods were gone. Ports are not checked."""
        return not shortfall(self.short, requests_of(pods))

    def filled_at(self) -> Instant:
        """Return the binding time of the first pod after which the daemon no longer fitted."""
        short = self.short
        for pod in reversed(self.occupants):
            if not (short := shortfall(short, pod.requirements.requests)):
                return pod.arrived
        return self.node.created


def node_shortfall_of(reservations: ReservationCache, node: Node, hold: Hold) -> NodeShortfall:
    """Return the shortfall of a daemon that does not fit. `hold` is one of the node's `unfit` holds."""
    ahead = tuple(each for each in reservations.of(node).holds if each.daemon.rank < hold.daemon.rank)
    replaced = {pod.key for pod in hold.replaces}
    # These pods count even while they terminate, because the `delta` of their holds leaves them out.
    inherited = {pod.key for each in ahead for pod in each.replaces}
    staying = [
        pod
        for key, pod in reservations.cluster.node_info(node.name).pods.items()
        if key not in replaced and (pod.deleted is None or key in inherited)
    ]
    free = minus(node.allocatable, total((requests_of(staying), *(each.delta for each in ahead))))
    staying.sort(key=lambda pod: (pod.arrived, pod.key))
    return NodeShortfall(node, hold, tuple(staying), ahead, shortfall(hold.requirements.requests, free))


def shortfall_for(reservations: ReservationCache, daemonset: DaemonSet, node: Node) -> NodeShortfall | None:
    """Return the shortfall for the DaemonSet's next pod, or None if it fits or the node needs none."""
    unfit = (hold for hold in reservations.of(node).unfit if hold.daemon.key == daemonset.key)
    return next((node_shortfall_of(reservations, node, hold) for hold in unfit), None)


def can_preempt(shortage: NodeShortfall) -> bool:
    """Return whether the scheduler can make room for the daemon by preempting pods of lower priority."""

    def is_victim(pod: Pod) -> bool:
        # Deleting a static pod's mirror does not stop the pod.
        return shortage.hold.requirements.outranks(pod.requirements) and not pod.is_static

    return (
        shortage.fits_without(filter(is_victim, shortage.occupants))
        and all(is_victim(pod) for _, pod in shortage.port_holders())
        and not shortage.ports_reserved()
    )


def requests_of(pods: Iterable[Pod]) -> Resources:
    """Return the sum of the pods' requests."""
    return total(pod.requirements.requests for pod in pods)
