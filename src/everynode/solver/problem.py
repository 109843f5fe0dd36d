"""The bin packing problem as arrays, and a greedy way to fill one bin.

The packing modules use these words. A *kind* is a set of identical pods. An *offering* is a type of bin, with
a price and an amount of each resource. A *bin* is one node. A *pattern* gives, for every kind, how many of
its pods are in one bin.

A kind's *value* is what packing one of its pods is worth, usually its price in the linear relaxation.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
"""Amounts and counts are whole numbers below 2**53, so floating-point arithmetic on them is exact."""
Indexes = NDArray[np.intp]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Bin:
    """One node: its offering, the kinds of pods in it, and how many there are of each."""

    offering: int
    kinds: Indexes
    counts: Floats

    @classmethod
    def of(cls, offering: int, pattern: Floats) -> "Bin":
        """Return the bin that holds this pattern."""
        kinds = np.flatnonzero(pattern)
        return cls(int(offering), kinds, pattern[kinds])

    def pattern(self, kinds: int) -> Floats:
        """Return the bin's contents as a pattern, for a problem with this many kinds."""
        pattern = np.zeros(kinds)
        pattern[self.kinds] = self.counts
        return pattern


@dataclass(frozen=True, slots=True)
class PackingProblem:
    """The sizes and prices of a packing problem. The numbers of pods are passed separately, as `counts`."""

    need: Floats
    """kind × resource: the requests of one pod. Every kind requests at least one resource."""
    room: Floats
    """offering × resource: what one bin can hold."""
    price: Floats
    most: Floats
    """offering × kind: how many pods fit in an otherwise empty bin, or zero if the kind is not allowed."""
    clashes: Mapping[int, Indexes]
    """For each kind that has any, the other kinds that cannot share its bin. The relation is symmetric."""

    def only(self, offerings: Indexes) -> "PackingProblem":
        """Return the same problem with only these offerings."""
        return replace(
            self, room=self.room[offerings], price=self.price[offerings], most=self.most[offerings]
        )

    def cost(self, bins: list[Bin]) -> float:
        return float(sum(self.price[each.offering] for each in bins))

    def holders(self, load: Bin) -> Flags:
        """Return the offerings that could hold the bin's pods."""
        enough = np.asarray((self.room >= load.counts @ self.need[load.kinds]).all(axis=1))
        enough[enough] = (self.most[enough][:, load.kinds] >= load.counts).all(axis=1)
        return enough

    def cheapest(self, load: Bin) -> Bin | None:
        """Return the same pods in the cheapest offering that holds them, or None if none does."""
        holders = np.flatnonzero(self.holders(load))
        return replace(load, offering=int(holders[self.price[holders].argmin()])) if len(holders) else None

    def compatible(self, pattern: Floats) -> bool:
        """Return whether the pattern has no two kinds that clash."""
        kinds = np.flatnonzero(pattern).tolist() if self.clashes else []
        return not any(pattern[self.clashes[kind]].any() for kind in kinds if kind in self.clashes)

    def undominated(self, counts: Floats) -> Indexes:
        """Return the offerings, cheapest first, except those that a cheaper one can always replace."""
        room = np.minimum(self.room, counts @ self.need)
        return _undominated(room, self.price, np.minimum(self.most, counts), np.less_equal)


def problem_for(
    need: Floats, room: Floats, price: Floats, allowed: Flags, cap: Floats, clashes: Mapping[int, Indexes]
) -> tuple[PackingProblem, Indexes]:
    """Return a problem without the offerings that a cheaper one can replace, and the indexes of those kept.

    `allowed` is kind × offering, and `cap` is the most pods of each kind that one bin may hold. The offerings
    are compared first, as packed bits, because most of a large catalog is never worth launching.
    """
    bits = np.packbits(allowed.T, axis=1)
    kept = _undominated(room, price, bits, lambda some, others: some & ~others == 0)
    most = np.minimum(copies(room[kept], need), cap) * allowed[:, kept].T
    return PackingProblem(need, room[kept], price[kept], most, clashes), kept


def _undominated(
    room: Floats, price: Floats, accepts: NDArray[Any], is_within: Callable[[Any, Any], Flags]
) -> Indexes:
    """Return the offerings, cheapest first, for which no cheaper one has as much room and accepts as much."""
    # Keep the cheapest offering that is left, drop all those that it can replace, and repeat.
    left, kept, by_resource = np.lexsort((-room.sum(axis=1), price)), [], room.T.copy()
    left = left[np.asarray(accepts.any(axis=1))[left]]
    while len(left):
        kept.append(best := left[0])
        beaten = np.asarray((by_resource[:, left] <= by_resource[:, best, None]).all(axis=0))
        beaten[beaten] = is_within(accepts[left[beaten]], accepts[best]).all(axis=1)
        left = left[~beaten]
    return np.array(kept, dtype=np.intp)


def copies(room: Floats, need: Floats) -> Floats:
    """Return, as bin × kind, how many pods of each kind would fit in each bin's room."""
    fitting: Floats = np.full((len(room), len(need)), np.inf)
    for resource in range(need.shape[1]):
        share = np.maximum(room[:, resource, None], 0) / np.maximum(need[:, resource], 1)
        np.minimum(fitting, share, out=fitting, where=need[:, resource] > 0)
    np.floor(fitting, out=fitting)
    return fitting


def value_ceiling(problem: PackingProblem, left: Floats, value: Floats) -> Floats:
    """Return, for each offering, an upper bound on the value of the pods in `left` that one bin can hold.

    It is the smallest of the fractional knapsack bounds for each resource.
    """
    kinds = np.flatnonzero(left * value)
    most = np.minimum(problem.most[:, kinds], left[kinds])
    ceiling: Floats = most @ value[kinds]
    for resource in range(problem.need.shape[1]):
        need = np.maximum(problem.need[kinds, resource], 1e-9)
        # Take the kinds with the most value per unit first. `available` is the room that earlier kinds leave.
        order = np.argsort(-value[kinds] / need, kind="stable")
        amounts = most[:, order] * need[order]
        available = problem.room[:, resource, None] + 1e-3 - (amounts.cumsum(axis=1) - amounts)
        ceiling = np.minimum(ceiling, np.clip(available, 0, amounts) @ (value[kinds] / need)[order])
    return ceiling


def fill(
    problem: PackingProblem,
    offerings: Indexes,
    left: Floats,
    value: Floats,
    start: Floats | None = None,
    bulk: float = 0.25,
) -> Floats:
    """Fill one bin of each offering greedily, and return the patterns. The bins are independent alternatives.

    `left` is how many pods of each kind may be used, in one row for all bins or in a row for each. `value` is
    what each kind is worth. A bin starts with its row of `start`, if that is given.

    Each step adds the kind with the highest value in relation to the share of the remaining room that it
    takes. A `bulk` above zero favours large pods, which saves the small ones for the last gaps.
    """
    patterns = np.zeros((len(offerings), len(value))) if start is None else start.copy()
    # `spare` (bin × kind) is how many more pods each bin may take. Below, `rows` has the unfinished bins.
    spare = np.minimum(problem.most[offerings] - patterns, left)
    if start is not None and problem.clashes:
        for row, kind in zip(*np.nonzero(start), strict=True):
            if kind in problem.clashes:
                spare[row, problem.clashes[kind]] = 0
    kinds = np.flatnonzero((spare > 0).any(axis=0) & (value > 0))
    if not len(kinds):
        return patterns
    free = problem.room[offerings] - patterns @ problem.need
    need, worth, spare = problem.need[kinds], value[kinds], spare[:, kinds]
    rows, asked = np.arange(len(offerings)), need.T[:, None, :].copy()
    while len(rows):
        # Use half a unit instead of zero: it is less than any request, and safe to divide by.
        share = (asked / np.maximum(free, 0.5).T[:, :, None]).max(axis=0)
        score = worth * share ** (bulk - 1) * ((share <= 1) & (spare > 0))
        best = score.argmax(axis=1)
        here = np.arange(len(rows))
        unfinished = score[here, best] > 0
        if not unfinished.all():
            rows, free, spare, share, best = (
                rows[unfinished],
                free[unfinished],
                spare[unfinished],
                share[unfinished],
                best[unfinished],
            )
            here = here[: len(rows)]
        # To save steps, add as many pods as fit in 40% of the remaining room, and at least one.
        taken = np.minimum(np.maximum(np.floor(0.4 / share[here, best]), 1), spare[here, best])
        patterns[rows, kinds[best]] += taken
        spare[here, best] -= taken
        free -= taken[:, None] * need[best]
        if problem.clashes:
            for row, kind in enumerate(kinds[best].tolist()):
                if kind in problem.clashes:
                    barred = np.zeros(len(value), dtype=bool)
                    barred[problem.clashes[kind]] = True
                    spare[row, barred[kinds]] = 0
    return patterns
