"""Finds the nodes on which a daemon would not fit, and the pods that would have to move to make room.

Such a daemon is "starved". A `hold` is the room that a daemon's next pod needs on a node, and its `delta` is
what that pod needs beyond the old pods that it replaces. A node's `room` lists the holds that fit in `holds`
and the others in `unfit`. `room.for_workloads` is what is free after the holds.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from everynode.forecast.core.demand import Demand
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import describe_resources, minus, shortfall, total
from everynode.model.records import Key
from everynode.model.requests import clashing_ports
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold, NodeReservations
from everynode.placement.evictability import EvictionBlocker, eviction_blocker
from everynode.placement.node_shortfall import can_preempt, node_shortfall_of
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.victim_set import smallest_victim_set
from everynode.solver.solution import Solution

# Moving such a pod loses its work or its files, but its controller does replace it.
_MOVABLE_AT_A_COST = (EvictionBlocker.JOB, EvictionBlocker.LOCAL_STORAGE)


class Starved(NamedTuple):
    """A node on which a daemon does not fit, and why."""

    node: str
    daemon: Key
    message: str


def starved_nodes(reservations: ReservationCache, demand: Demand) -> Iterator[Starved]:
    """Yield each existing node on which a daemon does not fit, or cannot surge."""
    cluster = reservations.cluster
    for node in cluster.nodes.values():
        room = reservations.of(node)
        for hold in room.unfit:
            yield Starved(node.name, hold.daemon.key, _why_starved(reservations, room, hold))
    for key, old_pods in demand.surging.items():
        for old in old_pods:
            if (home := cluster.nodes.get(old.node)) and (why := _why_no_surge(reservations, home, key, old)):
                yield Starved(home.name, key, f"with maxSurge its new pod must start beside the old, {why}")


def starved_new_nodes(solution: Solution) -> set[Starved]:
    """Return the daemons that cannot run on new nodes, because another daemon takes their host port."""
    return {
        Starved(f"(new {each.type.name} of {each.pool.name})", key, "another daemon takes its host port")
        for each in {launch.offering for launch in solution.launches}
        for key in each.overhead.port_conflicts
    }


def pods_to_move(reservations: ReservationCache, starved: Iterable[Starved], now: Instant) -> list[Pod]:
    """Return the fewest pods that must leave each of these nodes for its starved daemons to fit.

    A node contributes none if no set of movable pods makes enough room.
    """
    daemons_by_node = defaultdict[str, set[Key]](set)
    for each in starved:
        daemons_by_node[each.node].add(each.daemon)
    nodes = reservations.cluster.nodes
    return [
        pod
        for name, keys in daemons_by_node.items()
        for pod in _victims(reservations, nodes[name], keys, now)
    ]


def _victims(
    reservations: ReservationCache, node: Node, daemons: Collection[Key], now: Instant
) -> Sequence[Pod]:
    """Return the pods that must leave the node for these daemons to fit, or none if no set will do."""
    room = reservations.of(node)
    unfit = [hold for hold in room.unfit if hold.daemon.key in daemons]
    occupants = sorted(reservations.cluster.node_info(node.name).pods.values(), key=lambda pod: pod.key)
    movable = [pod for pod in occupants if pod.active and not eviction_blocker(pod, now, _MOVABLE_AT_A_COST)]
    ports = [port for hold in unfit for port in hold.requirements.ports]
    on_its_ports = [pod for pod in movable if clashing_ports(ports, pod.requirements.ports)]
    terminating = [pod.requirements.requests for pod in occupants if pod.deleted is not None]
    need = shortfall(total(hold.delta for hold in unfit), total((room.for_workloads, *terminating)))

    def makes_room(pods: Sequence[Pod]) -> bool:
        return all(hold.daemon.key not in daemons for hold in reservations.of(node, without=pods).unfit)

    if not unfit or not makes_room(movable):
        return ()
    others = [pod for pod in movable if not clashing_ports(ports, pod.requirements.ports)]
    found = smallest_victim_set(need, on_its_ports, others, len(movable), lambda _: True, makes_room)
    # The search has a limit on its steps. If it found nothing, all we know is that moving every pod is
    # enough.
    return movable if found.pods is None else found.pods


def _why_no_surge(reservations: ReservationCache, node: Node, key: Key, old: Pod) -> str:
    """Return why a daemon's new pod cannot start beside its old one, or an empty string if it can."""
    room = reservations.of(node)
    daemon = next((each for each in reservations.eligible(node) if each.key == key), None)
    if daemon is None or any(hold.daemon.key == key for hold in room.unfit):
        return ""
    if ports := clashing_ports(daemon.requirements.ports, old.requirements.ports):
        return f"which has host port {ports[0]}"
    short = shortfall(old.requirements.requests, room.for_workloads)
    return f"and the node is short of {describe_resources(short)}" if short else ""


def _why_starved(reservations: ReservationCache, room: NodeReservations, hold: Hold) -> str:
    """Return the host port or the resources that the node lacks for this daemon."""
    load = reservations.cluster.node_info(room.node.name)
    others = [pod for pod in load.pods.values() if pod.deleted is None and pod not in hold.replaces]
    users = [(pod.key, pod.requirements) for pod in others]
    users += [(each.daemon.key, each.requirements) for each in room.holds]
    for user, requirements in users:
        if ports := clashing_ports(hold.requirements.ports, requirements.ports):
            return f"host port {ports[0]} is taken by {user}"
    left = minus(room.node.allocatable, total((room.held, *(pod.requirements.requests for pod in others))))
    short = shortfall(hold.requirements.requests, left) or hold.requirements.requests
    needs = describe_resources({name: hold.requirements.requests[name] for name in short})
    has = describe_resources({name: max(left.get(name, 0), 0) for name in short})
    preempts = can_preempt(node_shortfall_of(reservations, room.node, hold))
    preemption = "; it would have to preempt pods" if preempts else ""
    return f"it needs {needs}, and the node has {has} left{preemption}"
