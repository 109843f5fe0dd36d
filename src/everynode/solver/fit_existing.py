"""Places waiting pods on the nodes that the plan already has, whether they exist or are to be launched.

A "group" is a set of interchangeable pods, and `place` is a node's index among those that may get more pods.
A `row` of the offering table is a type of node that could be launched, and `rows` is a mask of such rows.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from everynode.model.quantities import CPU, MEMORY
from everynode.placement.topology_filters import TopologyFilters
from everynode.solver.groups import PodGroup
from everynode.solver.plan_state import OpenNodes, PlannedNode, PlanState
from everynode.solver.problem import copies


class ExistingCapacity:
    """Places the pods of one group by first fit, on the given nodes or on all the plan's nodes."""

    def __init__(
        self, state: PlanState, group: PodGroup, planned_nodes: Sequence[PlannedNode] | None = None
    ) -> None:
        self._state, self._group = state, group
        self._open = state.open_nodes() if planned_nodes is None else OpenNodes.of(planned_nodes, state)
        self._nodes = self._open.nodes
        fitting = copies(self._open.free, state.table.need[group][None])[:, 0]
        self._counts = np.minimum(fitting, 1 if group.sample.requirements.ports else len(group.pods))
        """For each node, how many more of the pods may fit. The filters have the last word."""

    def has_room(self) -> bool:
        """Return whether any node could take one of the pods, ignoring affinity and spread."""
        return any(self._nodes[place].admits(self._group) for place in np.flatnonzero(self._counts).tolist())

    def take(self, pods: int) -> int:
        """Place up to this many pods on the first nodes that pass the filters.

        Return how many were placed.
        """
        taken = 0
        if self._group.has_topology:
            while taken < pods and self._take_one():
                taken += 1
            return taken
        for place in np.flatnonzero(self._counts).tolist():
            if taken == pods:
                break
            taken += self._put(place, min(pods - taken, int(self._counts[place])))
        return taken

    @cached_property
    def _filters(self) -> TopologyFilters:
        return self._state.topology_filters(self._group)

    def _take_one(self) -> bool:
        allowed = self._counts > 0
        for blocked in self._filters.blocked_domains() if allowed.any() else ():
            # Look up each node's topology domain, and drop the nodes whose domain the rule forbids.
            allowed &= ~blocked.closed[blocked.topology_key.by_row[self._open.topology_rows]]
        return any(self._put(place, 1) for place in map(int, np.flatnonzero(allowed)))

    def _put(self, place: int, pods: int) -> int:
        placed = self._state.put(self._nodes[place], {self._group: pods})
        # A node whose filters refused a pod is not tried again.
        self._counts[place] = self._counts[place] - pods if placed == pods else 0
        return placed


def fit_existing(state: PlanState) -> None:
    """Place as many waiting pods as possible without adding a node.

    Placing one pod can make a domain acceptable for another, so pods with topology rules are tried again
    until a pass places none.
    """
    groups = list(state.waiting) if state.existing or state.new else []
    while groups:
        on_existing = [
            ExistingCapacity(state, group).take(state.waiting[group])
            for group in groups
            if state.waiting[group]
        ]
        groups = [group for group in groups if group.has_topology] if any(on_existing) else []


def fill_evenly(state: PlanState) -> None:
    """Fill one node after another, each with the waiting pods that best match its remaining resources.

    First fit can use up a node's CPU and leave its memory idle, or the reverse. The pods that are left then
    need more of the new nodes. This ignores priority, so it suits only plans that must place every pod.
    """
    groups = list(state.waiting)
    need = np.array([state.table.need[group] for group in groups])
    left = np.array(list(state.waiting.values()), dtype=float)
    priced = [name in (CPU, MEMORY) for name in state.table.resources]
    # A pod's size is its share of all the waiting pods' CPU, plus its share of their memory.
    size = need @ (priced / np.maximum(left @ need, 1))
    nodes = state.open_nodes()
    for place in np.flatnonzero(copies(nodes.free, need).any(axis=1)).tolist():
        planned, wanted = nodes.nodes[place], left > 0
        while wanted.any():
            share = (need / np.maximum(planned.free, 0.5)).max(axis=1)
            # `share` is the largest fraction of any free resource that a pod would take.
            # As in `problem.fill`, this favours large pods a little, so that small ones close the gaps.
            score = size * share**-0.75 * (wanted & (share <= 1))
            if score[best := score.argmax()] <= 0:
                break
            taken = ExistingCapacity(state, groups[best], [planned]).take(1)
            left[best] -= taken
            wanted[best] = taken > 0 and left[best] > 0


def enlarge_for(state: PlanState, group: PodGroup) -> bool:
    """Make a new node larger, so that a pod fits beside the pods that its affinity requires.

    Returns whether a pod was placed.
    """
    table, filters, headroom = state.table, state.topology_filters(group), state.headroom()
    for planned, row in state.new.items():
        if filters.check(planned.node) or not planned.admits(group):
            continue
        rows = table.alternatives(row, planned.load + Counter([group]))
        enough_choice = not table.too_few_values(table.pool[row], rows)
        # The node gives up its present type, so that type's share of the pool's limits is free again.
        rows &= table.within(headroom + table.size[row])
        if enough_choice and rows.any():
            state.change_type(planned, table.cheapest(rows))
            return bool(state.put(planned, {group: 1}))
    return False
