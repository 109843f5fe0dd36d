"""Finds a node for each pending pod: an existing node if one has room, and otherwise a new one.

1. Pods that no scheduling rule can tell apart are grouped (`groups.py`).
2. Each node that a NodePool could launch is listed, with the room that its daemons leave
   (`offering_table.py`).
3. Pods are placed on the nodes that exist or are launching (`fit_existing.py`).
4. Each remaining pod is given a NodePool and, if it has topology rules, a zone (`compatible_offerings.py`).
   The pods are then packed onto new nodes (`new_nodes.py`).
5. The scheduling filters check the result with all new nodes in place (`PlanState.recheck`). Pods that fail
   go back to step 3.

The solver reads only its snapshot, so it can run on any thread, and the same snapshot always gives the same
solution.
"""

from collections import defaultdict
from itertools import islice

from everynode.model.pods import Pod
from everynode.model.quantities import CPU, MEMORY
from everynode.solver.bound import lower_bound
from everynode.solver.compatible_offerings import compatible_offerings
from everynode.solver.fit_existing import ExistingCapacity, enlarge_for, fill_evenly, fit_existing
from everynode.solver.groups import PodGroup, groups_of
from everynode.solver.launches import choose_offerings
from everynode.solver.new_nodes import open_new_nodes
from everynode.solver.offering_table import KnownRows, OfferingTable
from everynode.solver.plan_state import PlannedNode, PlanState
from everynode.solver.reasons import why_unplaced
from everynode.solver.rwop_claims import withdraw_conflicting
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import Launch, Solution, Unplaced

_BYTES_PER_MILLICORE = 4 * 1024**2
"""When pods are sorted by size, this much memory counts as one millicore."""

_Nominated = dict[tuple[PlannedNode, PodGroup], list[Pod]]
"""The pods that were placed on the NodeClaim that was launched for them, by node and group."""


def solve(
    snapshot: Snapshot,
    *,
    with_bound: bool = False,
    thorough: bool = True,
    evenly: bool = False,
    known_rows: KnownRows | None = None,
) -> Solution:
    """Return where each of the snapshot's pods goes. `with_bound` also computes a lower bound on the cost.

    Without `thorough`, the first valid packing is taken, which can cost a few percent more. With `evenly`,
    the existing nodes are filled by `fill_evenly` before first fit places what is left.
    """
    groups = groups_of(snapshot)
    table = OfferingTable(snapshot, groups, known_rows=known_rows)
    state = PlanState(snapshot, table, sorted(groups, key=lambda group: _placement_order(table, group)))
    unplaceable = [*snapshot.unplaceable, *withdraw_conflicting(state)]
    kept = _place_nominated(snapshot, state)
    if evenly and state.left():
        fill_evenly(state)
    fit_existing(state)
    state.commit()

    # One round places nearly all pods. More rounds follow if a limit is reached, or if pods need other pods
    # to be placed first.
    before = len(snapshot.pods) + 1
    while 0 < state.left() < before:
        before = state.left()
        open_new_nodes(state, compatible_offerings(state), thorough=thorough)
        state.recheck()
        fit_existing(state)
        if colocated := [group for group, pods in state.waiting.items() if pods and group.needs_colocation]:
            for group in colocated:
                while state.waiting[group] and enlarge_for(state, group):
                    pass
            state.recheck()
    return _solution(snapshot, state, kept, unplaceable, lower_bound(snapshot, state) if with_bound else 0.0)


def _placement_order(table: OfferingTable, group: PodGroup) -> tuple[bool, int, bool, int]:
    """Return the key that sorts groups into the order in which they are placed.

    Pods that fit on no new node come first, since only the existing nodes can hold them. After that, higher
    priority comes first, pods with pod affinity come after the pods that they may need, and large pods come
    before small ones.
    """
    requirements = group.sample.requirements
    size = requirements.requests.get(CPU, 0) + requirements.requests.get(MEMORY, 0) // _BYTES_PER_MILLICORE
    return bool(table.usable(group).any()), -requirements.priority, bool(group.terms.affinity), -size


def _place_nominated(snapshot: Snapshot, state: PlanState) -> _Nominated:
    """Place each nominated pod on the NodeClaim that was launched for it, if it still fits there.

    This is done first, because a first-fit pass would seldom find the same packing again.
    """
    planned_nodes = zip(snapshot.nodes, state.existing, strict=True)
    nominated_to = {pod.key: planned for existing, planned in planned_nodes for pod in existing.nominated}
    groups = state.waiting if nominated_to else ()
    left = [
        (nominated_to[pod.key], group, pod)
        for group in groups
        for pod in group.pods
        if pod.key in nominated_to
    ]
    kept: _Nominated = defaultdict(list)
    while left:
        # A pod that would break its spread now may pass once the other pods have been placed.
        refused = []
        for planned, group, pod in left:
            if ExistingCapacity(state, group, [planned]).take(1):
                kept[planned, group].append(pod)
            else:
                refused.append((planned, group, pod))
        left = refused if len(refused) < len(left) else []
    return dict(kept)


def _solution(
    snapshot: Snapshot, state: PlanState, kept: _Nominated, unplaceable: list[Unplaced], bound: float
) -> Solution:
    """Turn the plan's counts of pods into real pods. The oldest pods of a group get nodes first."""
    nominated = {pod.key for pods in kept.values() for pod in pods}
    remaining = {
        group: iter([pod for pod in group.pods if pod.key not in nominated] if nominated else group.pods)
        for group in state.waiting
    }

    def pods_for(planned: PlannedNode) -> tuple[Pod, ...]:
        pods: list[Pod] = []
        for group, count in planned.load.items():
            own = kept.get((planned, group), ())
            pods += own
            pods += islice(remaining[group], count - len(own))
        return tuple(pods)

    on_existing = {planned.node.name: pods_for(planned) for planned in state.existing if planned.load}
    launches = tuple(
        Launch(offering, others, pods_for(planned)) for planned, offering, others in choose_offerings(state)
    )
    unplaced = list(unplaceable)
    for group, pods in state.waiting.items():
        if pods:
            message = why_unplaced(snapshot, state, group)
            unplaced += [Unplaced(pod, message) for pod in remaining[group]]
    return Solution(launches, on_existing, tuple(unplaced), bound)
