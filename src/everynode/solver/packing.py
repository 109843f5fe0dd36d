"""Packs whole pods into whole bins, at a cost near the lower bound.

1. The linear relaxation (`relaxation.py`) says how many bins of each offering to use, and what each kind of
   pod is worth.
2. The whole bins among those are filled, and the remaining pods are packed greedily. This is enough when each
   bin holds many pods.
3. If the emptiest bins waste a noticeable share of the cost, their pods are packed again (`repacking.py`).
4. When bins hold few pods, the exact combinations matter. If the cost is still too far above the bound,
   column generation searches for better patterns.

Every bin is built by `fill`, so the result is valid even if a linear program is inexact.

A "bin" is one node, and an "offering" is a type of bin with a price. A "kind" is a set of identical pods, and
a "pattern" is how many pods of each kind one bin holds. A kind's "value" is what one more such pod would cost
in the relaxation. `left` counts the pods of each kind that are not in a bin yet.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from everynode.solver.lp import Program
from everynode.solver.problem import Bin, Floats, Indexes, PackingProblem, fill, value_ceiling
from everynode.solver.relaxation import Relaxed, relax
from everynode.solver.repacking import repacked

_GOOD_ENOUGH = 1.04
"""The search stops once the cost is within this factor of the lower bound."""
_TOLERANCE = 0.015
"""The relaxation is solved to within this share of its optimum."""
_BATCH = 0.35
"""The share of an offering's remaining bins that get the same pattern."""
_GREEDY_OFFERS = 12
"""How many offerings the greedy packing tries for each bin."""
_MOST_ROUNDINGS = 4
_PRICING_ROUNDS = 25
_PRICED_OFFERS = 24
"""How many offerings each round of column generation builds patterns for."""
_MOST_KINDS_FOR_COLUMNS = 400
_MOST_KINDS_FOR_INTEGERS = 16
_MERGE_CANDIDATES = 12


def pack(problem: PackingProblem, counts: Floats, *, thorough: bool = True) -> list[Bin]:
    """Return bins that hold `counts` pods of each kind. Every kind must fit in at least one offering.

    Without `thorough`, the first valid packing is returned.
    """
    offerings = problem.undominated(counts)
    # Give free offerings a tiny price, so that the packing still uses as few bins as it can.
    price = np.maximum(problem.price[offerings], (problem.price[offerings].max() or 1) * 1e-6)
    problem = replace(problem.only(offerings), price=price)
    relaxed = relax(problem, counts, _TOLERANCE)
    target = relaxed.bound * _GOOD_ENOUGH if thorough and not relaxed.cut_short else np.inf
    bins = _pack_from_relaxation(problem, counts, relaxed, target)
    if thorough:
        bins = repacked(problem, bins, _positive_values(relaxed))
    if problem.cost(bins) > target and np.count_nonzero(counts) <= _MOST_KINDS_FOR_COLUMNS:
        bins = min(bins, _generate_columns(problem, counts, bins) or bins, key=problem.cost)
    return [Bin(int(offerings[each.offering]), each.kinds, each.counts) for each in bins]


def _pack_from_relaxation(
    problem: PackingProblem, counts: Floats, relaxed: Relaxed, target: float
) -> list[Bin]:
    """Fill the whole bins that the relaxation uses, and pack the remaining pods greedily.

    If the cost is above `target`, the relaxation is solved again for the remaining pods, a few times at most.
    """
    left, bins, plans = counts.copy(), list[Bin](), list[list[Bin]]()
    while True:
        assigned = _round_down(problem, left, relaxed)
        bins += assigned
        plans.append(_merged(problem, bins + _greedy(problem, left, _positive_values(relaxed))))
        if (
            problem.cost(plans[-1]) <= target
            or not assigned
            or not left.any()
            or len(plans) == _MOST_ROUNDINGS
        ):
            return min(plans, key=problem.cost)
        relaxed = relax(problem, left, _TOLERANCE)


def _positive_values(relaxed: Relaxed) -> Floats:
    """Return the value of each kind, raised a little so that `fill` also takes the kinds of zero value."""
    return relaxed.value + (relaxed.value.max() or 1) * 1e-4


def _round_down(problem: PackingProblem, left: Floats, relaxed: Relaxed) -> list[Bin]:
    """Fill the whole bins that the relaxation uses, and subtract their pods from `left`.

    A bin first gets pods that the relaxation assigned to its offering, and then any others that fit in its
    gaps.
    """
    bins: list[Bin] = []
    value = _positive_values(relaxed)
    for offering in np.flatnonzero(relaxed.bins > 0.999).tolist():
        only = np.array([offering])
        # `quota` is the pods that this offering has yet to take, and `wanted` the bins it has yet to fill.
        quota = np.minimum(np.round(relaxed.assigned[offering]), left)
        wanted = relaxed.bins[offering] + 0.001
        while wanted >= 1 and quota.any():
            # Use each pattern for many bins, so that the work hardly grows with the number of bins. Limit the
            # repeats to what a typical kind has enough pods for.
            times = max(1, int(min(wanted * _BATCH, _typical_count(quota) / 2)))
            # Start with an even share of each kind, so that the last bins are not left with pods that combine
            # badly.
            share = np.minimum(np.floor(0.8 * quota / wanted), problem.most[offering])
            if (share @ problem.need > problem.room[offering]).any() or not problem.compatible(share):
                share[:] = 0
            own = fill(problem, only, quota // times - share, value, share[None])
            pattern = fill(problem, only, left // times - own[0], value, own)[0]
            wanted -= times
            if pattern.any():
                load = Bin.of(offering, pattern)
                bins += [problem.cheapest(load) or load] * times
                left -= times * pattern
                quota = np.minimum(quota - times * own[0], left)
    return bins


def _typical_count(counts: Floats) -> float:
    """Return the number of pods of the kind that the median pod belongs to."""
    ascending = np.sort(counts[counts > 0])
    running = ascending.cumsum()
    return float(ascending[np.searchsorted(running, running[-1] / 2)])


def _times(counts: Floats, load: Bin) -> int:
    """Return how many copies of this bin the pods in `counts` could fill."""
    return int((counts[load.kinds] // load.counts).min())


def _greedy(problem: PackingProblem, left: Floats, value: Floats) -> list[Bin]:
    """Repeatedly add the bin with the most value for its price, until all pods are packed.

    Whenever a single bin could hold all the remaining pods, that also gives a complete packing. The cheapest
    complete packing is returned.
    """
    left = left.copy()
    bins: list[Bin] = []
    endings: list[list[Bin]] = []
    while left.any():
        if problem.compatible(left) and (last := problem.cheapest(Bin.of(0, left))):
            endings.append([*bins, last])
        offerings = _promising(problem, left, value)[:_GREEDY_OFFERS]
        patterns = fill(problem, offerings, left, value)
        best = (patterns @ value / problem.price[offerings]).argmax()
        load = Bin.of(offerings[best], patterns[best])
        times = max(1, _times(left, load) - 1)
        bins += [problem.cheapest(load) or load] * times
        left -= times * patterns[best]
    return min([*endings, bins], key=problem.cost)


def _promising(problem: PackingProblem, left: Floats, value: Floats) -> Indexes:
    """Return the offerings that can take any of the pods, best first by `value_ceiling` for their price."""
    ceiling = value_ceiling(problem, left, value)
    ranked = np.argsort(-ceiling / problem.price, kind="stable")
    return ranked[ceiling[ranked] > 0]


def _merged(problem: PackingProblem, bins: list[Bin]) -> list[Bin]:
    """Merge pairs of the last bins, which are the emptiest, wherever one bin for both costs no more."""
    settled, loose = bins[:-_MERGE_CANDIDATES], bins[-_MERGE_CANDIDATES:]
    size = len(problem.need)
    while True:
        for first, second in combinations(range(len(loose)), 2):
            pattern = loose[first].pattern(size) + loose[second].pattern(size)
            joined = problem.cheapest(Bin.of(0, pattern)) if problem.compatible(pattern) else None
            if joined and problem.price[joined.offering] <= problem.cost([loose[first], loose[second]]):
                loose[first] = joined
                del loose[second]
                break
        else:
            return settled + loose


def _generate_columns(problem: PackingProblem, counts: Floats, start: list[Bin]) -> list[Bin] | None:
    """Search for a cheaper packing by column generation. Returns None if a linear program fails.

    A linear program covers the pods with the cheapest mix of the known patterns, beginning with those in
    `start`. Its dual values say what each kind is worth, and `_patterns` uses them to find further patterns
    that are worth more than they cost. At the end, the mix is solved in integers if there are few kinds, and
    rounded down otherwise.
    """
    program, columns, seen = Program(), list[Bin](), set[tuple[int, bytes, bytes]]()
    program.add_rows(counts)
    # Prices are divided by that of an average bin, to keep the program's numbers near 1.
    unit = problem.cost(start) / len(start)

    def add(candidates: list[Bin]) -> bool:
        named = {(each.offering, each.kinds.tobytes(), each.counts.tobytes()): each for each in candidates}
        fresh = [each for name, each in named.items() if name not in seen]
        seen.update(named)
        columns.extend(fresh)
        if fresh:
            costs = problem.price[[each.offering for each in fresh]] / unit
            program.add_columns(costs, [each.kinds for each in fresh], [each.counts for each in fresh])
        return bool(fresh)

    add(start)
    few = np.count_nonzero(counts) <= _MOST_KINDS_FOR_INTEGERS
    optimum = program.solve()
    for round_ in range(_PRICING_ROUNDS):
        if optimum is None:
            return None
        patterns = _patterns(problem, counts, optimum.duals * unit, round_, keep=0.85 if few else 1.0001)
        if add(patterns):
            optimum = program.solve()
    if optimum is None:
        return None
    times = program.solve_in_integers() if few else None
    times = np.floor(optimum.values + 1e-6) if times is None else times

    left, bins = counts.copy(), list[Bin]()
    for column in np.flatnonzero(times):
        for _ in range(int(times[column])):
            pattern = np.minimum(columns[column].pattern(len(left)), left)
            if pattern.any():
                load = Bin.of(columns[column].offering, pattern)
                bins.append(problem.cheapest(load) or load)
                left -= pattern
    if left.any():
        bins += _pack_from_relaxation(problem, left, relax(problem, left, _TOLERANCE), 0)
    return _merged(problem, bins)


def _patterns(problem: PackingProblem, counts: Floats, value: Floats, round_: int, keep: float) -> list[Bin]:
    """Return patterns that are worth at least `keep` times their price.

    For variety, most bins begin with one pod of a kind that changes from round to round.
    """
    offerings = _promising(problem, counts, value)[:_PRICED_OFFERS]
    if not len(offerings):
        return []
    kinds = np.flatnonzero(counts)
    # Fill four bins of each offering. One starts empty, and the prime 7919 scatters the others' first kinds.
    offerings = np.tile(offerings, 4)
    rows = np.arange(len(offerings) // 4, len(offerings))
    first = kinds[(round_ * (len(offerings) + 1) + rows * 7919) % len(kinds)]
    start = np.zeros((len(offerings), len(counts)))
    start[rows, first] = problem.most[offerings[rows], first] > 0
    capped = replace(problem, most=np.minimum(problem.most, counts))
    patterns = fill(capped, offerings, counts, value, start, bulk=0.1 * (round_ % 3))
    good = np.flatnonzero(patterns @ value >= keep * problem.price[offerings])
    loads = [Bin.of(offerings[row], patterns[row]) for row in good]
    return [problem.cheapest(load) or load for load in loads]
