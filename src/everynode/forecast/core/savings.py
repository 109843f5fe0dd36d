"""Works out what consolidation would save in a dumped cluster, and with which moves.

A "move" removes some nodes, and sends their pods to other nodes or to cheaper replacements.

1. Start from the cluster as the plan leaves it: its new nodes have joined, and its pending pods are bound.
2. Place the pods of the nodes that are already being removed.
3. Search for moves, take them as done, and search again, until none is found or `_MOST_SEARCHES` is reached.

The NodePools' disruption budgets are ignored, but PodDisruptionBudgets are respected.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from everynode.cache.store import Store
from everynode.forecast.core.demand import pods_by_workload
from everynode.forecast.core.inputs import PlanInput
from everynode.model.catalog import Catalog
from everynode.model.daemonsets import DAEMONSET
from everynode.model.karpenter import CAPACITY_TYPE, NODE_CLAIM, NODE_POOL
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import INSTANCE_TYPE, Node
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.records import Key
from everynode.placement.evictability import DO_NOT_DISRUPT, marked_do_not_disrupt
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.consolidation import after_moves, consolidate
from everynode.solver.consolidation_input import (
    ConsolidationInput,
    PoolAllowance,
    consolidation_input,
    instance_type_of,
    pool_name,
)
from everynode.solver.moves import Move
from everynode.solver.snapshot import Snapshot
from everynode.solver.snapshot_changes import bound, closing, draining, launch_name, launched
from everynode.solver.solution import Offering, Solution
from everynode.solver.solve import solve

_MOST_SEARCHES = 6
"""The most consolidation searches in one plan. It limits the time that a large dump takes."""


class RemovedNode(NamedTuple):
    """A node that a move removes. Its price is None if the catalog has none."""

    name: str
    instance_type: str
    price: float | None


class ProposedMove(NamedTuple):
    """A move, with its pods counted by workload."""

    removed: Sequence[RemovedNode]
    launched: Mapping[str, Offering]
    """The replacements, under made-up names."""
    destinations: Mapping[str, Mapping[Key, int]]
    """For each existing node or replacement that gets pods, how many it gets of each workload."""
    pods: int
    saving: float


@dataclass(frozen=True, slots=True)
class Savings:
    """What consolidation would do to the nodes of the cluster's NodePools."""

    hourly_cost: float
    """What those nodes cost now."""
    moves: Sequence[ProposedMove]
    blocked: Mapping[str, str]
    """The nodes that must not be removed, each with the reason."""
    complete: bool
    """False if the search stopped before it had examined every node."""
    notes: Sequence[str]

    @property
    def saving(self) -> float:
        return sum(move.saving for move in self.moves)


def savings(
    given: PlanInput,
    reservations: ReservationCache,
    snapshot: Snapshot,
    solution: Solution,
    starved: Collection[str],
) -> Savings | None:
    """Consolidate the cluster as it would be with the plan's pods in place, or return None.

    It is None if no node belongs to a NodePool. `starved` names the nodes that lack room for a daemon, and so
    get no more pods.
    """
    cluster = given.cluster
    pools = {name for name, pool in cluster.table(NODE_POOL).items() if pool.grows}
    nodes = {name: node for name, node in cluster.nodes.items() if pool_name(node) in pools}
    if not nodes:
        return None
    # The budgets are added only now, so that they have no effect on the rest of the plan.
    for budget in sorted(given.disruption_budgets, key=lambda budget: budget.allowed):
        cluster.put(DISRUPTION_BUDGET, budget)
    priced = {
        name: Catalog(each for each in own.types if each.priced) for name, own in snapshot.catalogs.items()
    }
    snapshot = replace(bound(launched(snapshot, solution.on_existing, solution.launches)), catalogs=priced)
    blocked = {
        claim.node: f"its NodeClaim is marked {DO_NOT_DISRUPT}"
        for claim in cluster.table(NODE_CLAIM).values()
        if claim.node in nodes and marked_do_not_disrupt(claim)
    }
    launching = [each.node.name for each in snapshot.nodes if each.launching]
    search = consolidation_input(
        reservations,
        closing(snapshot, {*starved, *launching}),
        nodes.keys() - {*blocked, *launching, *solution.on_existing},
        dict.fromkeys(pools, PoolAllowance(len(nodes), len(nodes))),
        given.now,
        following_schedulers={pod.requirements.scheduler_name for pod in cluster.pods.values()},
    )
    leaving = {name for name, node in nodes.items() if is_being_removed(node)}
    search, receiving = _after_drains(search, leaving)
    blocked |= dict.fromkeys(nodes.keys() & {*solution.on_existing, *receiving}, "other pods need its room")
    blocked |= dict.fromkeys(leaving, "it is already being removed")
    moves: list[Move] = []
    for _ in range(_MOST_SEARCHES):
        result = consolidate(search)
        moves += result.moves
        blocked |= result.blocked
        if complete := not (result.moves or result.unexamined):
            break
        search = replace(after_moves(search, result.moves), first=result.unexamined)
    described = {name: _described(snapshot, node) for name, node in nodes.items()}
    return Savings(
        hourly_cost=sum(each.price or 0 for each in described.values()),
        moves=list(_proposed(cluster, moves, described)),
        blocked=dict(sorted(blocked.items())),
        complete=complete,
        notes=list(_notes(given, snapshot, nodes.values())) if moves else [],
    )


def _after_drains(
    search: ConsolidationInput, leaving: Collection[str]
) -> tuple[ConsolidationInput, Collection[str]]:
    """Place the pods of nodes that are being removed. Return the new input, and the nodes that get them.

    Otherwise a replacement that is waiting for those pods would count as an empty node.
    """
    snapshot = draining(search.snapshot, leaving)
    pods = tuple(pod for pod in snapshot.pods if pod.key not in search.unsupported)
    placed = solve(replace(snapshot, pods=pods)) if pods else Solution((), {}, (), 0.0)
    snapshot = bound(launched(snapshot, placed.on_existing, placed.launches))
    snapshot = closing(snapshot, set(map(launch_name, placed.launches)))
    candidates = search.candidates.difference(leaving, placed.on_existing)
    return replace(search, snapshot=snapshot, candidates=candidates), placed.on_existing.keys()


def _described(snapshot: Snapshot, node: Node) -> RemovedNode:
    listed = instance_type_of(snapshot, node)
    return RemovedNode(node.name, node.labels.get(INSTANCE_TYPE, ""), listed.price if listed else None)


def _proposed(
    cluster: Store, moves: Sequence[Move], nodes: Mapping[str, RemovedNode]
) -> Iterator[ProposedMove]:
    launches = (launch for move in moves for launch in move.launches)
    names = {launch_name(launch): f"(new {number})" for number, launch in enumerate(launches, 1)}
    for move in moves:
        destinations = {**move.on_existing, **{launch_name(each): each.pods for each in move.launches}}
        yield ProposedMove(
            removed=[nodes[name] for name in sorted(move.nodes)],
            launched={names[launch_name(each)]: each.offering for each in move.launches},
            destinations={
                names.get(name, name): pods_by_workload(cluster, pods) for name, pods in destinations.items()
            },
            pods=len(move.pods),
            saving=move.cost_before - move.cost_after,
        )


def _notes(given: PlanInput, snapshot: Snapshot, nodes: Iterable[Node]) -> Iterator[str]:
    yield (
        "The moves assume a scheduler that follows the packing, as everynode's does. They ignore the "
        "NodePools' consolidation policies and budgets, which decide when they may be made."
    )
    yield from (f"A budget that cannot be read was left out: {each}." for each in given.budget_faults)
    if not (given.disruption_budgets or given.budget_faults):
        yield "The input has no PodDisruptionBudget, so none was taken into account."
    cluster = given.cluster
    if any(pod.is_daemon and not cluster.owner_of(pod, DAEMONSET) for pod in cluster.pods.values()):
        yield "The input lacks the DaemonSets of some pods, so replacement nodes have no room for those."
    types = (instance_type_of(snapshot, node) for node in nodes if node.labels.get(CAPACITY_TYPE) == "spot")
    if any(listed and listed.labels.get(CAPACITY_TYPE) != "spot" for listed in types):
        yield "The catalog has no spot price for some spot nodes, so they are priced as on-demand."
