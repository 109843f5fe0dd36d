"""Packs waiting pods onto new nodes, within each NodePool's limits and `minValues`.

The pods are first packed for the lowest price, ignoring limits. If that exceeds a pool's limits, the pool's
pods are packed again with a penalty on the price of types that use much of the limit. If no penalty is
enough, the last pods of the queue are left out.

An "offering" is a node that a NodePool could launch. `row` is its index in the `OfferingTable`, and `rows` is
a mask of several. The "queue" lists numbers of pods, each with the rows that they may use. "Headroom" is what
a pool's limits still allow. To the packing, a node is a "bin", and pods that it can treat alike are a "kind".
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from everynode.solver.compatible_offerings import CompatibleOfferings, PodQueue
from everynode.solver.groups import PodGroup
from everynode.solver.offering_table import OfferingTable
from everynode.solver.packing import pack
from everynode.solver.plan_state import PlanState
from everynode.solver.problem import Flags, Floats, Indexes, PackingProblem, problem_for

_LIMIT_PENALTIES = (0.5, 4.0, 1000.0)
"""The weights of the limit penalty against the price. They are tried in turn until the limits are met."""
_EXCESS_TOLERANCE = 1.1
"""If no penalty meets the limits, the cheapest packing within this factor of the least excess is used."""
_LEAST_CUT = 1.05
"""When pods must be left out, each attempt divides their number by at least this factor."""

_Waiting = deque[tuple[CompatibleOfferings, int]]
"""The pods of one kind that are not in a bin yet."""


class _PackedNode(NamedTuple):
    """A new node: its row in the offering table, and its pods."""

    row: int
    pods: PodQueue


def open_new_nodes(state: PlanState, queue: PodQueue, *, thorough: bool) -> None:
    """Add new nodes for the queue's pods to the plan. Pods that exceed the limits stay waiting."""
    table, headroom = state.table, state.headroom()
    queue = list(_without_excess(table, queue, headroom))
    packed_nodes = _packed(table, queue, table.price, thorough=thorough)
    for pool in range(len(table.pools)):
        own = [packed for packed in packed_nodes if table.pool[packed.row] == pool]
        if _excess(table, own, headroom[pool]) > 1:
            own = _within_limits(table, _part_for(table, queue, own), pool, headroom[pool])
        for packed in own:
            state.launch_for(packed.row, _load(packed.pods))


def _without_excess(
    table: OfferingTable, queue: PodQueue, headroom: Floats
) -> Iterator[tuple[CompatibleOfferings, int]]:
    """Drop the pods whose requests alone exceed their pools' limits. The next round tries other pools."""
    if not table.limited:
        yield from queue
        return
    # `left` is the remaining headroom of each set of pools. Entries that use the same pools share one array.
    left: dict[bytes, Floats] = {}
    asked: dict[CompatibleOfferings, tuple[Floats, Floats]] = {}
    for compatible, count in queue:
        if compatible not in asked:
            pools = np.flatnonzero(np.bincount(table.pool[compatible.rows]))
            room = left.setdefault(pools.tobytes(), headroom[pools].sum(axis=0))
            asked[compatible] = (
                room,
                table.matrix([compatible.group.sample.requirements.requests], table.limited)[0],
            )
        room, need = asked[compatible]
        if pods := int((room[need > 0] / need[need > 0]).min(initial=count)):
            room -= pods * need
            yield compatible, pods


def _load(pods: PodQueue) -> dict[PodGroup, int]:
    """Count the pods of each group."""
    load: dict[PodGroup, int] = {}
    for compatible, count in pods:
        load[compatible.group] = load.get(compatible.group, 0) + count
    return load


def _count_pods(pods: Iterable[tuple[CompatibleOfferings, int]]) -> Counter[CompatibleOfferings]:
    counts = Counter[CompatibleOfferings]()
    for compatible, count in pods:
        counts[compatible] += count
    return counts


def _take(waiting: _Waiting, pods: int) -> Iterator[tuple[CompatibleOfferings, int]]:
    """Remove this many pods from the front of `waiting`, and yield them."""
    while pods:
        compatible, count = waiting.popleft()
        if count > pods:
            waiting.appendleft((compatible, count - pods))
            count = pods
        pods -= count
        yield compatible, count


def _excess(table: OfferingTable, packed_nodes: Sequence[_PackedNode], headroom: Floats) -> float:
    """Return the share of the tightest limit that these nodes use. Above 1, the limit is exceeded."""
    used = table.size[[packed.row for packed in packed_nodes]].sum(axis=0)
    return float((used / np.maximum(headroom, 0.5)).max(initial=0))


def _part_for(table: OfferingTable, queue: PodQueue, packed_nodes: Sequence[_PackedNode]) -> PodQueue:
    """Return the pods of one pool's nodes in the queue's order, limited to that pool's offerings."""
    left, part = _count_pods(each for packed in packed_nodes for each in packed.pods), PodQueue()
    in_pool = table.pool == table.pool[packed_nodes[0].row]
    confined = {
        compatible: CompatibleOfferings(compatible.group, compatible.rows & in_pool) for compatible in left
    }
    for compatible, count in queue:
        if pods := min(count, left[compatible]):
            left[compatible] -= pods
            part.append((confined[compatible], pods))
    return part


def _within_limits(table: OfferingTable, queue: PodQueue, pool: int, headroom: Floats) -> list[_PackedNode]:
    """Pack the pods of one pool within its limits, at a higher price or without the last pods."""
    share, own = (table.size / np.maximum(headroom, 0.5)).max(axis=1), table.pool == pool
    # Scale each row's share of the tightest limit, so that the pool's shares add up to its prices.
    in_money = share * (table.price[own].sum() or 1) / share[own].sum()
    tries = []
    for penalty in _LIMIT_PENALTIES:
        price = table.price + penalty * in_money
        packed_nodes = _packed(table, queue, price, thorough=False)
        if (excess := _excess(table, packed_nodes, headroom)) <= 1:
            return packed_nodes
        tries.append((excess, price, packed_nodes))
    # Some pods will be left out anyway, so do not pay much more just to fit a few more.
    least = min(excess for excess, _, _ in tries)
    _, price, packed_nodes = next(each for each in tries if each[0] <= least * _EXCESS_TOLERANCE)
    while (excess := _excess(table, packed_nodes, headroom)) > 1:
        pods = sum(count for _, count in queue)
        queue = list(_take(deque(queue), max(1, int(pods / max(excess, _LEAST_CUT)))))
        packed_nodes = _packed(table, queue, price, thorough=False)
    return packed_nodes


def _packed(table: OfferingTable, queue: PodQueue, price: Floats, *, thorough: bool) -> list[_PackedNode]:
    """Pack the queue's pods at these prices, ignoring limits."""
    if not queue:
        return []
    kinds: dict[object, _Waiting] = {}
    for compatible, count in _count_pods(queue).items():
        kinds.setdefault(_kind(table, compatible), deque()).append((compatible, count))
    parts = _independent_parts(list(kinds.values()))
    return [packed for part in parts for packed in _pack_kinds(table, part, price, thorough=thorough)]


def _independent_parts(by_kind: Sequence[_Waiting]) -> list[list[_Waiting]]:
    """Split the kinds into parts that have no offering in common, such as the pods of different zones."""
    # Each part is the rows that its kinds may use, and those kinds. A kind merges all parts that it overlaps.
    parts: list[tuple[Flags, list[int]]] = []
    for kind, waiting in enumerate(by_kind):
        rows = waiting[0][0].rows
        touched = [part for part in parts if (part[0] & rows).any()]
        if not touched:
            parts.append((rows.copy(), [kind]))
            continue
        (all_rows, kinds), *others = touched
        for other_rows, other_kinds in (*others, (rows, [kind])):
            all_rows |= other_rows
            kinds += other_kinds
        parts = [part for part in parts if all(part is not other for other in others)]
    return [[by_kind[kind] for kind in sorted(kinds)] for _, kinds in parts]


def _pack_kinds(
    table: OfferingTable, by_kind: Sequence[_Waiting], price: Floats, *, thorough: bool
) -> Iterator[_PackedNode]:
    problem, rows = _problem(table, [waiting[0][0] for waiting in by_kind], price)
    counts = np.array([sum(count for _, count in waiting) for waiting in by_kind], dtype=float)
    for each in pack(problem, counts, thorough=thorough):
        pods = PodQueue()
        for kind, count in zip(each.kinds.tolist(), each.counts.astype(int).tolist(), strict=True):
            waiting = by_kind[kind]
            pods += [(waiting[0][0], count)] if len(waiting) == 1 else _take(waiting, count)
        yield from _split_for_min_values(table, _PackedNode(int(rows[each.offering]), pods), price)


def _kind(table: OfferingTable, compatible: CompatibleOfferings) -> object:
    """Return a key that is equal for pods that the packing can treat as one kind."""
    group = compatible.group
    if group.clashes or group.most_per_node < inf:
        return compatible
    return table.need[group].tobytes(), compatible.rows.tobytes()


def _problem(
    table: OfferingTable, compatibles: Sequence[CompatibleOfferings], price: Floats
) -> tuple[PackingProblem, Indexes]:
    """Return a packing problem with one kind for each of `compatibles`, and the row of each offering."""
    need = np.array([table.need[compatible.group] for compatible in compatibles])
    allowed = np.array([compatible.rows for compatible in compatibles])
    cap = np.array([compatible.group.most_per_node for compatible in compatibles], dtype=float)
    kinds_of: dict[PodGroup, list[int]] = {}
    for kind, compatible in enumerate(compatibles):
        kinds_of.setdefault(compatible.group, []).append(kind)
    clashes = {
        kind: np.array(conflicting)
        for kind, compatible in enumerate(compatibles)
        if (conflicting := [each for other in compatible.group.clashes for each in kinds_of.get(other, ())])
    }
    return problem_for(need, np.maximum(table.room, 0), price, allowed, cap, clashes)


def _split_for_min_values(table: OfferingTable, packed: _PackedNode, price: Floats) -> Iterator[_PackedNode]:
    """Halve a node's pods until enough instance types could hold each part to satisfy `minValues`.

    This ends, because `compatible_offerings` has checked `minValues` for a single pod.
    """
    pool = table.pool[packed.row]
    if not table.minimums[pool]:
        yield packed
        return
    singly = [(compatible, 1) for compatible, count in packed.pods for _ in range(count)]
    if len(singly) == 1 or not table.too_few_values(pool, table.alternatives(packed.row, _load(packed.pods))):
        yield packed
        return
    for half in (singly[::2], singly[1::2]):
        rows = table.alternatives(packed.row, _load(half)) & half[0][0].rows
        yield from _split_for_min_values(
            table, _PackedNode(int(np.where(rows, price, inf).argmin()), half), price
        )
