"""Checks that evicted pods would have somewhere to go: room on another node, or an autoscaler.

A node is "starved" if a DaemonSet's pod does not fit on it. Repair makes room by evicting pods ("victims")
from that node, the `source`. It asks this module first, so that it leaves no replacement Pending. A move
pairs a victim with a node where its replacement fits without taking room that is held for that node's own
daemons. The `rightsize` component can launch a Karpenter node on repair's request.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property, reduce
from itertools import filterfalse, islice, tee

from msgspec.structs import replace

from everynode.controllers.repair.core.expected_moves import ExpectedMoves, Moves
from everynode.model.affinity_terms import terms_of
from everynode.model.karpenter import NODE_POOL, POOL_LABEL, NodePool, usage_of
from everynode.model.nodes import HOSTNAME, Node
from everynode.model.pods import Pod
from everynode.model.quantities import CPU, LARGEST_AMOUNT, MEMORY, Resources, larger, shortfall
from everynode.model.records import find_condition
from everynode.model.taints import UNSCHEDULABLE
from everynode.placement.daemon_reservation import NodeReservations
from everynode.placement.filters import Filters, filter_node, unsupported_reason
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.victim_set import equivalence_key
from everynode.solver.offerings import labels_in_pool

NODES_TRIED = 256
"""For each pod, only this many of the emptiest nodes that it may run on are tried."""
_NODES_KEPT = 16
"""The search for a pod stops once it has found this many nodes with room."""


class NewNodes(Enum):
    """Which nodes that do not exist yet an evicted pod may count on."""

    NONE = auto()
    LIKE_SOURCE = auto()
    """A node of the same size as `source`, which an autoscaler launches after the eviction.

    Repair has no catalog of instance types, so it cannot count on any other size.
    """
    ANY_SIZE = auto()
    """A node of any size. The `rightsize` component launches it before the eviction, or says it cannot."""


class Destinations:
    """Finds other nodes for the pods of `source`. Make a new instance for each decision, because it caches.

    `expected_moves` has the room that earlier evictions are counting on. Only the nodes for which
    `has_started` is true are considered. `assume_autoscaler` says that some autoscaler can add a node like
    `source`, even if no Karpenter NodePool can.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        source: Node,
        expected_moves: ExpectedMoves,
        assume_autoscaler: bool,
        new_nodes: NewNodes = NewNodes.LIKE_SOURCE,
        has_started: Callable[[Node], bool] = lambda _: True,
    ) -> None:
        self._new_nodes, self._has_started = new_nodes, has_started
        self._reservations, self._cluster, self._source = reservations, reservations.cluster, source
        self._expected_moves, self._assume_autoscaler = expected_moves, assume_autoscaler
        self._eligible: dict[Hashable, tuple[list[Node], Resources]] = {}
        """By selectors and tolerations: the nodes to try, and the most of each resource that any has free."""
        self._fitting: dict[Hashable, Iterator[Node]] = {}
        self._launchable: dict[Hashable, bool] = {}
        self._filters: dict[str, Filters] = {}

    def moves(self, pods: Sequence[Pod]) -> Moves | None:
        """Return the pods that go to each existing node, or None if some pod has nowhere to go.

        All the moves fit together. A pod that counts on a node yet to be launched is not in the result.
        """
        moves: dict[str, list[Pod]] = {}
        for pod in sorted(pods, key=_size, reverse=True):
            if unsupported_reason(pod, self._cluster):
                return None
            if self._new_nodes is NewNodes.LIKE_SOURCE and self._autoscaler_can_help(pod):
                continue
            node = next((n for n in self._nodes_for(pod) if self._fits_on(n, pod, pods, moves)), None)
            if node is not None:
                moves.setdefault(node.name, []).append(pod)
            elif self._new_nodes is not NewNodes.ANY_SIZE or not self._autoscaler_can_help(pod):
                return None
        return moves

    @cached_property
    def _pools(self) -> list[NodePool]:
        return list(filter(self._can_grow, self._cluster.table(NODE_POOL).values()))

    def _nodes_for(self, pod: Pod) -> Iterator[Node]:
        """Return the nodes with room for the pod. Equivalent pods share one lazy, cached search."""
        key = equivalence_key(pod)
        search = self._fitting[key] if key in self._fitting else islice(self._search(pod), _NODES_KEPT)
        self._fitting[key], nodes = tee(search)
        return nodes

    def _search(self, pod: Pod) -> Iterator[Node]:
        """Yield the nodes that have room for the pod alone, emptiest first."""
        requirements = pod.requirements
        rules = requirements.node_rules
        if rules not in self._eligible:
            others = (n for n in self._expected_moves.emptiest_first() if n.name != self._source.name)
            eligible = (
                node for node in others if not filter_node(requirements, node) and self._has_started(node)
            )
            reservations = list(
                filterfalse(_awaits_repair, map(self._reservations.of, islice(eligible, NODES_TRIED)))
            )
            most: Resources = reduce(larger, (room.for_workloads for room in reservations), {})
            self._eligible[rules] = [room.node for room in reservations], most
        nodes, most = self._eligible[rules]
        if not shortfall(requirements.requests, most):
            # The replacement must also fit now, because it may be scheduled before any victim has left.
            fitting = (node for node in nodes if not self._filters_for(pod).run(node))
            yield from (node for node in fitting if self._fits_on(node, pod, (), {}))

    def _filters_for(self, pod: Pod) -> Filters:
        if pod.uid not in self._filters:
            self._filters[pod.uid] = Filters(self._cluster, pod)
        return self._filters[pod.uid]

    def _fits_on(self, node: Node, pod: Pod, victims: Sequence[Pod], moves: Moves) -> bool:
        """Return whether the pod fits on the node once all victims have left and been replaced."""
        filters, nodes, earlier = self._filters_for(pod), self._cluster.nodes, self._expected_moves
        beside = [*earlier.arriving_on(node), *moves.get(node.name, ())]
        if self._reservations.of(node).holds_broken_by(pod, beside=[*beside, *filters.nominees(node)]):
            return False
        # If a pod that arrives here has topology spread, pod affinity or anti-affinity rules, every earlier
        # move can affect the result. Otherwise, only the moves of pods that have anti-affinity can.
        together = [pod, *beside]
        related = earlier.all if any(map(_has_topology_rules, together)) else earlier.with_anti_affinity
        gone = [*victims, *earlier.leaving(node)]
        gone += (each for each, _ in related if each.node != node.name and earlier.still_exists(each))
        if filters.run(node, gone, beside):
            return False
        expected = (*related, *((each, name) for name, pods in moves.items() for each in pods))
        elsewhere = [(each, nodes[name]) for each, name in expected if name != node.name and name in nodes]
        # A spread constraint is checked only for the incoming pod, so try each pod as the last to arrive.
        return not any(
            self._filters_for(last).topology.check(
                node, gone, [p for p in together if p is not last], elsewhere
            )
            for last in together
            if last is pod or _has_topology_rules(last)
        )

    def _autoscaler_can_help(self, pod: Pod) -> bool:
        key = equivalence_key(pod)
        if key not in self._launchable:
            self._launchable[key] = self._could_launch_for(pod)
        return self._launchable[key]

    def _could_launch_for(self, pod: Pod) -> bool:
        """Return whether the pod would fit on a new node like `source`. `ANY_SIZE` allows a larger one."""
        if not self._pools and not self._assume_autoscaler:
            return False
        source, filters = self._source, self._filters_for(pod)
        name = f"another node like {source.name}"
        similar = replace(
            source,
            name=name,
            labels={**source.labels, HOSTNAME: name},
            taints=tuple(taint for taint in source.taints if taint.key != UNSCHEDULABLE),
            cordoned=False,
        )
        launchable = [similar] if self._assume_autoscaler else []
        if self._new_nodes is NewNodes.ANY_SIZE:
            similar = replace(similar, allocatable=dict.fromkeys(source.allocatable, LARGEST_AMOUNT))
        launchable += [_launched_by(pool, similar) for pool in self._pools]
        return any(
            not filters.run(node) and not self._reservations.of(node).holds_broken_by(pod)
            for node in launchable
        )

    def _can_grow(self, pool: NodePool) -> bool:
        """Return whether the pool launches for pending pods, and its limits allow a node like `source`."""
        readiness = find_condition(pool.conditions, "Ready")
        if not pool.grows or (readiness is not None and not readiness.holds):
            return False
        if not pool.limits:
            return True
        nodes = [node for node in self._cluster.nodes.values() if node.labels.get(POOL_LABEL) == pool.name]
        grown = usage_of([node.capacity for node in (*nodes, self._source)])
        return min(pool.headroom(grown).values()) >= 0


def _awaits_repair(room: NodeReservations) -> bool:
    """Return whether the node is starved itself. A daemon too large for the empty node does not count."""
    return any(not shortfall(hold.requirements.requests, room.node.allocatable) for hold in room.unfit)


def _launched_by(pool: NodePool, node: Node) -> Node:
    """Return the node with the labels and taints that it would have if the pool had launched it."""
    return replace(node, labels=labels_in_pool(pool, node.labels), taints=pool.taints)


def _has_topology_rules(pod: Pod) -> bool:
    terms = terms_of(pod)
    return bool(terms.spread or terms.affinity or terms.anti_affinity)


def _size(pod: Pod) -> tuple[int, int]:
    return pod.requirements.requests.get(CPU, 0), pod.requirements.requests.get(MEMORY, 0)
