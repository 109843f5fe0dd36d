"""Computes one plan: the nodes that an input needs, and the nodes on which a daemon would not fit.

This is the core of `everynode plan`. Its input is a dump of a cluster, some manifests, or both.

1. Apply the manifests, and list the pods that then need a node (`demand.py`).
2. Prepare the NodePools to launch from, or assume some if the input has none (`pools.py`).
3. Find the "starved" daemons, which should run on a node but do not fit there (`starvation.py`).
4. Run the solver, which puts the pods on existing nodes and on the cheapest new ones.
5. Unless two plans are being compared, work out what consolidation would save (`savings.py`).
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from everynode.cache.owners import top_owner
from everynode.diagnosis.core.wording import count
from everynode.forecast.core import notes
from everynode.forecast.core.demand import apply, pods_by_workload
from everynode.forecast.core.inputs import PlanInput
from everynode.forecast.core.manifest_faults import manifest_faults
from everynode.forecast.core.pools import launch_options
from everynode.forecast.core.savings import Savings, savings
from everynode.forecast.core.starvation import Starved, pods_to_move, starved_new_nodes, starved_nodes
from everynode.model.catalog import Catalog
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.karpenter import NODE_POOL
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.quantities import Resources
from everynode.model.records import Key
from everynode.placement.daemon_coverage import is_expected
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.placement.reservation_cache import ReservationCache
from everynode.solver.reasons import summarize_pools
from everynode.solver.snapshot import take_snapshot
from everynode.solver.solution import Launch, PoolSummary
from everynode.solver.solve import solve


class NewNode(NamedTuple):
    """A node that the plan would launch."""

    launch: Launch
    pods: Mapping[Key, int]
    """How many pods of each workload it gets."""


class UnplacedWorkload(NamedTuple):
    """A workload with pods that no node can take: how many, and why."""

    workload: Key
    pods: int
    message: str


class DaemonFootprint(NamedTuple):
    """The existing nodes that a DaemonSet should run on, and what it reserves on each."""

    nodes: Sequence[str]
    requests: Resources
    expected_but_excluded: frozenset[str] = frozenset()
    """The nodes that its expect-nodes annotation demands, and that its template rules out."""


class MovedPod(NamedTuple):
    """A pod that would have to leave its node to make room for a daemon."""

    pod: Key
    workload: Key
    node: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """The result of one plan."""

    nodes: Sequence[NewNode]
    hourly_cost: float
    """The cost of the new nodes that have a price."""
    lower_bound: float
    """The least that the new nodes could cost. It is zero if any instance type has no price."""
    on_existing: Mapping[str, Mapping[Key, int]]
    """For each existing node that gets more pods, how many it gets of each workload."""
    unplaced: Sequence[UnplacedWorkload]
    starved: Sequence[Starved]
    moved: Sequence[MovedPod]
    """Empty unless the plan was made against a baseline."""
    removed_daemons: Mapping[Key, int]
    """The DaemonSets that a manifest takes off every node, each with how many nodes it had."""
    manifest_faults: Sequence[str]
    """Mistakes in manifests that do harm on any nodes, as clauses. Only `--change` fails on them."""
    same_name_notes: Sequence[str]
    """Notes on manifests that have the name of a dumped object, but another namespace."""
    existing_nodes: Mapping[str, Node]
    daemons: Mapping[Key, DaemonFootprint]
    pools: Mapping[str, PoolSummary]
    """The NodePools of the input. Assumed pools are not among them."""
    missing_input: Sequence[str]
    """What the input lacks. Unless this is empty, the rest cannot be relied on."""
    notes: Sequence[str]
    """What was assumed, and what was left out."""
    savings: Savings | None
    """What consolidation would save. None for a change, and for an input without nodes of a NodePool."""


def forecast(
    given: PlanInput, catalog: Catalog, baseline: Forecast | None = None, *, is_baseline: bool = False
) -> Forecast:
    """Plan an input.

    `baseline` is the plan of the same cluster before a change. With it, pods are also moved off each node on
    which the change starves a daemon, so that the plan includes the nodes that those pods need. Make that
    baseline with `is_baseline`, so that both plans choose from the same nodes.
    """
    cluster = given.cluster
    missing_input = notes.missing_input(given)
    same_name_notes, faults = list(notes.same_name_notes(given)), manifest_faults(given)
    all_notes = [*missing_input, *same_name_notes, *notes.input_notes(given)]
    demand = apply(cluster, given.written, given.replaced)
    cluster.unavailable.clear()  # From here on, whatever the input lacks is taken not to exist.
    reservations = ReservationCache(cluster)
    # Pods that move may select labels or zones too, and which pods move is not known yet.
    compared = is_baseline or baseline is not None
    running = [pod for pod in cluster.pods.values() if pod.node and pod.is_workload] if compared else []
    options = launch_options(given, reservations, catalog, [*demand.pods, *running])
    starved = list(starved_nodes(reservations, demand))
    moving = pods_to_move(reservations, newly_starved(starved, baseline), given.now) if baseline else []
    demand.pods += moving
    snapshot = take_snapshot(
        reservations,
        catalog,
        demand.pods,
        given.now,
        pools=options.pools,
        pool_catalogs=options.catalogs,
        zones=options.zones,
    )
    solution = solve(snapshot, with_bound=all(each.priced for each in catalog.types))

    daemons, pools = _footprints(reservations), summarize_pools(snapshot)
    lost = _lost_nodes(given, reservations, daemons)
    all_notes += notes.launch_notes(cluster, catalog, options, solution)
    all_notes += notes.workload_notes(given, demand)
    all_notes += notes.coverage_notes(
        given, {key: each.nodes for key, each in daemons.items()}, pools, solution
    )
    if baseline is None:
        for key, nodes in lost.items():
            rest = "To fail on that, use --change." if daemons[key].nodes else "It would run nowhere."
            all_notes.append(f"DaemonSet {key} would leave {count(nodes, 'node')}. {rest}")

    consolidation = None
    if not compared and not missing_input:
        consolidation = savings(given, reservations, snapshot, solution, {each.node for each in starved})
    if consolidation and consolidation.moves:
        all_notes += notes.catalog_notes(catalog, options)

    unplaced = Counter((top_owner(cluster, pod)[1], message) for pod, message in solution.unplaced)
    launches = sorted(
        solution.launches,
        key=lambda each: (each.offering.pool.name, -each.offering.type.price, each.offering.type.name),
    )
    return Forecast(
        nodes=[NewNode(launch, pods_by_workload(cluster, launch.pods)) for launch in launches],
        hourly_cost=sum(each.offering.type.price for each in launches if each.offering.type.priced),
        lower_bound=solution.lower_bound,
        on_existing={node: pods_by_workload(cluster, pods) for node, pods in solution.on_existing.items()},
        unplaced=[UnplacedWorkload(key, pods, why) for (key, why), pods in sorted(unplaced.items())],
        starved=sorted((*starved, *starved_new_nodes(solution))),
        moved=sorted(MovedPod(pod.key, top_owner(cluster, pod)[1], pod.node) for pod in moving),
        removed_daemons={key: nodes for key, nodes in lost.items() if not daemons[key].nodes},
        manifest_faults=faults,
        same_name_notes=same_name_notes,
        existing_nodes=cluster.nodes,
        daemons=daemons,
        pools={name: pools[name] for name in cluster.table(NODE_POOL)},
        missing_input=missing_input,
        notes=list(dict.fromkeys(all_notes)),
        savings=consolidation,
    )


def newly_starved(starved: Iterable[Starved], baseline: Forecast) -> list[Starved]:
    """Return the entries for daemons that were not starved on the same node in the baseline."""
    known = {(each.node, each.daemon) for each in baseline.starved}
    return [each for each in starved if (each.node, each.daemon) not in known]


def _footprints(reservations: ReservationCache) -> dict[Key, DaemonFootprint]:
    daemons = [daemon for daemon in reservations.daemons() if daemon.daemonset.deleted is None]
    nodes: dict[Key, list[str]] = {daemon.key: [] for daemon in daemons}
    for name, node in sorted(reservations.cluster.nodes.items()):
        for daemon in reservations.eligible(node):
            nodes[daemon.key].append(name)
    staying = [node for node in reservations.cluster.nodes.values() if not is_being_removed(node)]

    def excluded(daemonset: DaemonSet) -> frozenset[str]:
        expected = frozenset(
            node.name for node in staying if not node.virtual and is_expected(daemonset, node)
        )
        return expected.difference(nodes[daemonset.key])

    return {
        each.key: DaemonFootprint(nodes[each.key], each.requirements.requests, excluded(each.daemonset))
        for each in daemons
    }


def _lost_nodes(
    given: PlanInput, reservations: ReservationCache, daemons: Mapping[Key, DaemonFootprint]
) -> dict[Key, int]:
    """Return, for each DaemonSet that a manifest takes off some nodes, how many nodes that is."""
    lost = {}
    for (kind, key), old in given.replaced.items():
        if kind is DAEMONSET and isinstance(old, DaemonSet) and key in daemons:
            kept = set(daemons[key].nodes)
            others = (node for name, node in given.cluster.nodes.items() if name not in kept)
            started = (reservations.as_initialized(node) for node in others if not node.virtual)
            if nodes := sum(eligibility(old, node) is Eligibility.RUN for node in started):
                lost[key] = nodes
    return lost
