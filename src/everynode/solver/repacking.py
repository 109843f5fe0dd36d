"""Packs the pods of a packing's most wasteful bins again, with a beam search.

A greedy packing ends in small bins, one or more for each zone, and each of those pays for its own daemons.
That hardly matters among hundreds of bins, but it adds several percent to a packing of ten.

A pod's *value* is what one more such pod would cost in the linear relaxation. The search adds one bin at a
time, and a partial packing's *waste* is the price of its bins minus the value of their pods. Of the partial
packings that hold about the same value, only the few with the least waste get another bin.

A *bin* is one node, an *offering* is a type of bin, a *kind* is a set of identical pods, and a *pattern* is
how many pods of each kind one bin holds.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from everynode.solver.problem import Bin, Floats, PackingProblem, copies, fill, value_ceiling

_LEAST_WASTE = 0.01
"""There is no search unless the bins to repack waste more than this share of the whole packing's cost."""
_MOST_BINS = 16
_MOST_KINDS = 48
_MOST_OFFERINGS = 24
"""How many offerings are tried for the next bin of a partial packing."""
_STAGES = 24
"""The pods' total value is cut into this many stages. Partial packings compete only within one stage."""
_BEAM_WIDTH = 6
_PREFERENCES = (1.1, 3.0)
"""Factors that raise the value of confined pods, so that they go in first. Each bin is tried with each."""


class _Partial(NamedTuple):
    """Some bins, and the pods that are not in them."""

    waste: float
    left: Floats
    bins: tuple[tuple[int, Floats], ...]
    """The offering and the pattern of each bin."""


def repacked(problem: PackingProblem, bins: list[Bin], value: Floats) -> list[Bin]:
    """Return bins that hold the same pods, and cost no more. `value` is what a pod of each kind is worth."""
    # Take the bins with the least value for their price, up to the limits on bins and kinds.
    by_use = sorted(bins, key=lambda each: value[each.kinds] @ each.counts / problem.price[each.offering])
    counts, taken = np.zeros(len(value)), 0
    for each in by_use[:_MOST_BINS]:
        if np.count_nonzero(more := counts + each.pattern(len(value))) > _MOST_KINDS:
            break
        counts, taken = more, taken + 1
    cost = problem.cost(by_use[:taken])
    if cost - value @ counts <= _LEAST_WASTE * problem.cost(bins):
        return bins
    better = _search(problem, counts, value, cost)
    return bins if better is None else [*reversed(by_use[taken:]), *better]


def _search(problem: PackingProblem, counts: Floats, value: Floats, to_beat: float) -> list[Bin] | None:
    """Return a packing of these pods that costs less than `to_beat`, or None if the search finds none."""
    filler, total, best = _Filler(problem, value), float(value @ counts), None
    # A complete packing costs `total` plus its waste, so it must waste less than this to be cheaper.
    most_waste = to_beat * (1 - 1e-9) - total
    stages = defaultdict[int, list[_Partial]](list, {0: [_Partial(0, counts, ())]})
    # Every bin advances a packing by at least one stage, so many small bins can take it beyond `_STAGES`.
    for stage in range(2 * _STAGES):
        # Of the partial packings that leave the same pods, keep the one with the least waste.
        worst_first = sorted(stages.pop(stage, ()), key=lambda each: -each.waste)
        distinct = {each.left.tobytes(): each for each in worst_first if each.waste < most_waste}
        beam = sorted(distinct.values(), key=lambda each: each.waste)[:_BEAM_WIDTH]
        for each in filler.with_one_more_bin(beam, most_waste) if beam else ():
            if each.left.any():
                stages[max(stage + 1, int(_STAGES * (1 - value @ each.left / total)))].append(each)
            elif each.waste < most_waste:
                best, most_waste = each, each.waste
    loads = [Bin.of(*each) for each in best.bins] if best else []
    return [problem.cheapest(load) or load for load in loads] or None


class _Filler:
    """Adds one more bin to partial packings."""

    def __init__(self, problem: PackingProblem, value: Floats) -> None:
        self._problem, self._value = problem, value
        allowed = problem.most > 0
        self._confined = (~allowed & (copies(problem.room, problem.need) > 0)).any(axis=0)
        """For each kind, whether some offering has room for it but does not allow it, as in another zone."""
        # Pack the confined kinds first, and keep together those that allow the same offerings.
        self._order = np.lexsort((allowed[::-1].argmax(axis=0), ~self._confined))

    def with_one_more_bin(self, beam: Sequence[_Partial], most_waste: float) -> Iterator[_Partial]:
        """Yield each partial packing with each promising next bin, unless it would waste too much."""
        problem, value = self._problem, self._value
        choices = [(each, offering) for each in beam for offering in self._offerings_for(each.left)]
        offerings = np.array([offering for _, offering in choices])
        left = np.array([each.left for each, _ in choices])
        for preference in _PREFERENCES if self._confined.any() else (1,):
            patterns = fill(problem, offerings, left, np.where(self._confined, preference, 1) * value)
            wastes = (problem.price[offerings] - patterns @ value).tolist()
            for (each, offering), pattern, waste in zip(choices, patterns, wastes, strict=True):
                if each.waste + waste < most_waste:
                    yield _Partial(each.waste + waste, each.left - pattern, (*each.bins, (offering, pattern)))

    def _offerings_for(self, left: Floats) -> list[int]:
        """Return the most promising of the offerings that can take the first kind with pods left."""
        problem, kind = self._problem, self._order[(left[self._order] > 0).argmax()]
        ranked = np.argsort(-value_ceiling(problem, left, self._value) / problem.price, kind="stable")
        best: list[int] = ranked[problem.most[ranked, kind] > 0][:_MOST_OFFERINGS].tolist()
        return best
