"""Chooses the exact offering for each new node, and the alternatives to try if it has no capacity.

An "offering" is one instance type of a NodePool, with a zone and a capacity type. The plan gives each new
node only a `row` of the offering table, which stands for all the offerings that the pods cannot tell apart.
`rows` is a boolean mask over that table, and a node's `load` is the pods that are planned for it.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.nodes import ZONE
from everynode.solver.offering_table import OfferingTable
from everynode.solver.plan_state import PlannedNode, PlanState
from everynode.solver.problem import Flags
from everynode.solver.solution import Offering

_MOST_ALTERNATIVES = 20


def choose_offerings(state: PlanState) -> Iterator[tuple[PlannedNode, Offering, tuple[Offering, ...]]]:
    """Yield each new node with its offering and its alternatives.

    Among equivalent offerings, a node gets the one in the zone that has the fewest nodes so far.
    """
    table = state.table
    in_zone = Counter(planned.node.labels.get(ZONE, "") for planned in state.existing)
    # An alternative may be larger only by this launch's share of the pool's remaining limits.
    in_pool = np.bincount(table.pool[list(state.new.values())], minlength=len(table.pools))
    slack = state.headroom() / np.maximum(in_pool, 1)[:, None]
    known: dict[tuple[Offering, bytes], tuple[Offering, ...]] = {}
    last = None
    for planned, row in state.new.items():
        # Consecutive nodes are often identical, and then share their alternatives.
        if last != (row, planned.load.items()):
            pool, rows = table.pool[row], table.alternatives(row, planned.load)
            last = row, planned.load.items()
        offering = min(table.equivalents[row], key=lambda each: in_zone[each.zone])
        in_zone[offering.zone] += 1
        case = offering, rows.tobytes()
        if case not in known:
            others = _fallbacks(
                table, offering, rows & (table.size <= table.size[row] + slack[pool]).all(axis=1)
            )
            others += _for_min_values(table, pool, [offering, *others], rows)
            known[case] = tuple(sorted(others, key=lambda each: each.type.price))
        yield planned, offering, known[case]


def _fallbacks(table: OfferingTable, chosen: Offering, rows: Flags) -> list[Offering]:
    """Return the cheapest other types among `rows`, in the zone and capacity type of the chosen offering."""
    zone, capacity_type = chosen.zone, chosen.labels.get(CAPACITY_TYPE)
    found = {chosen.type.name: chosen}
    for row in table.cheapest_first(rows):
        for offering in table.equivalents[row]:
            if offering.labels.get(ZONE, "") == zone and offering.labels.get(CAPACITY_TYPE) == capacity_type:
                found.setdefault(offering.type.name, offering)
        if len(found) > _MOST_ALTERNATIVES:
            break
    return list(found.values())[1:]


def _for_min_values(table: OfferingTable, pool: int, have: list[Offering], rows: Flags) -> list[Offering]:
    """Return the further offerings that are needed to satisfy the pool's `minValues`."""
    more: list[Offering] = []
    for key, least in table.minimums[pool]:
        # None stands for a missing label. It is always in the set, so the test below is `>` and not `>=`.
        values = {offering.labels.get(key) for offering in (*have, *more)} | {None}
        for row in table.cheapest_first(rows & table.within(table.headroom)):
            if len(values) > least:
                break
            offering = min(table.equivalents[row], key=lambda each: each.zone != have[0].zone)
            if offering.labels.get(key) not in values:
                values.add(offering.labels.get(key))
                more.append(offering)
    return more
