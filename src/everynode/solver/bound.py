"""Computes an hourly cost that no plan for the same pods can beat.

The bound respects each offering's room beside its daemons, the nodes that each pod may use, and pods of which
a node can hold only one. It ignores weights, limits, `minValues` and topology spread, which can only raise
the cost.

An "offering" is a node that a NodePool could launch. A "group" is a set of interchangeable pods, and `kind`
is a group's index in the arrays. The bound is the cost of a packing in which pods and nodes can be divided
(`relaxation.py`). It may use any number of each offering, and the free room of existing nodes at no cost.
"""

from collections import defaultdict

import numpy as np

from everynode.solver.offering_table import filter_static
from everynode.solver.plan_state import PlanState
from everynode.solver.problem import Floats, PackingProblem, copies, problem_for
from everynode.solver.relaxation import relax
from everynode.solver.snapshot import Snapshot

_MOST_EXISTING = 64
"""The most existing nodes in the linear program. More are merged by `_pooled`."""
_TOLERANCE = 0.002


def lower_bound(snapshot: Snapshot, state: PlanState) -> float:
    """Return the lower bound for the pods that the plan has placed, on existing or new nodes."""
    if not state.new:
        return 0.0
    table = state.table
    placed = {group: count for group, left in state.waiting.items() if (count := len(group.pods) - left)}
    counts = np.array(list(placed.values()), dtype=float)
    need = np.array([table.need[group] for group in placed])
    # For each kind, the most pods that the rules allow on one node.
    cap = np.where([group.one_per_node for group in placed], 1, counts)
    allowed = np.array([table.usable(group) for group in placed])
    offerings, _ = problem_for(need, np.maximum(table.room, 0), table.price, allowed, cap, {})
    offerings = offerings.only(offerings.undominated(counts))

    nodes = [existing for existing in snapshot.nodes if existing.open]
    free = np.maximum(table.matrix([existing.free for existing in nodes]), 0)
    # `capacity` (existing node × kind) is how many pods fit. It becomes zero where labels or taints bar them.
    capacity, placed_groups = np.minimum(copies(free, need), cap), list(placed)
    kinds_by_rules = defaultdict[object, list[int]](list)
    for kind, group in enumerate(placed_groups):
        kinds_by_rules[group.node_rules].append(kind)
    for kinds in kinds_by_rules.values():
        with_room = np.flatnonzero(capacity[:, kinds].any(axis=1)).tolist()
        barred = [each for each in with_room if filter_static(placed_groups[kinds[0]], nodes[each].node)]
        capacity[np.ix_(barred, kinds)] = 0
    free, capacity = _pooled(free[capacity.any(axis=1)], capacity[capacity.any(axis=1)])
    problem = PackingProblem(
        need,
        np.concatenate((offerings.room, free)),
        np.concatenate((offerings.price, np.zeros(len(free)))),
        np.concatenate((offerings.most, capacity)),
        {},
    )
    return relax(
        problem, counts, _TOLERANCE, existing=np.arange(len(problem.price)) >= len(offerings.price)
    ).bound


def _pooled(free: Floats, capacity: Floats) -> tuple[Floats, Floats]:
    """Merge many existing nodes into a few large ones, to keep the linear program small.

    A merged node holds at least as much as its parts, so the bound stays valid. Nodes that admit the same
    pods are merged with each other, so that it loses little.
    """
    if len(free) <= _MOST_EXISTING:
        return free, capacity
    order = np.lexsort(capacity.T > 0)
    starts = np.linspace(0, len(free), _MOST_EXISTING, endpoint=False).astype(np.intp)
    return np.add.reduceat(free[order], starts), np.add.reduceat(capacity[order], starts)
