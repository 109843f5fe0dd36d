"""The linear relaxation of the packing problem, in which pods and bins can be divided.

A linear program chooses how many bins of each offering to use, and how many pods of each kind to assign to
each offering. The pods that are assigned to an offering must fit in the total room of its bins. The result
guides the packing. The program's dual values give a price for each kind of pod and for each unit of a
resource, from which `_proven_bound` derives a lower bound on the cost of any packing.

A "bin" is one node, an "offering" is a type of bin, and a "kind" is a set of identical pods. In the arrays:

- `need` (kind × resource) is what one pod requests, and `room` (offering × resource) is what one bin holds.
- `most` (offering × kind) is how many pods of a kind one bin may hold. A "cap" is a row that enforces it.
- `value` is the price of one pod of each kind.
- `worth` is, for each offering, an upper limit on the total value of the pods in one bin.
"""

from dataclasses import dataclass

import numpy as np

from everynode.solver.lp import Program
from everynode.solver.problem import Flags, Floats, Indexes, PackingProblem, copies

_ROUNDS = 60
_MOST_WORK = 40_000_000
"""The limit on `Program.work`. It takes the place of a time limit, so that results are repeatable."""
_MOST_KINDS = 400
_MOST_SETS = 150
_SIMILAR = (1.3, 1.5, 2.0, 3.0)
"""With more than `_MOST_KINDS` kinds, those whose requests are within a factor are merged.

These factors are tried in turn, until at most `_MOST_SETS` merged kinds are left.
"""
_ROUNDING_MARGIN = 1 - 1e-9


@dataclass(frozen=True, slots=True)
class Relaxed:
    """A solution of the relaxation."""

    bound: float
    """No packing of these pods costs less than this."""
    value: Floats
    """For each kind, the cost that one more pod would add."""
    bins: Floats
    """For each offering, how many bins are used."""
    assigned: Floats
    """offering × kind: how many pods are assigned."""
    unit_price: Floats
    """offering × resource: the price of one unit of the resource."""
    cut_short: bool
    """Whether the work limit was reached first."""


def relax(
    problem: PackingProblem, counts: Floats, tolerance: float, existing: Flags | None = None
) -> Relaxed:
    """Solve the relaxation to within `tolerance`, a share of the optimum, or until the work limit.

    Every kind with a count must fit in some offering. An offering that is marked in `existing` has exactly
    one bin, which costs nothing.
    """
    existing = np.zeros(len(problem.price), dtype=bool) if existing is None else existing
    # A kind with a cap adds a row to the program for each of its offerings, so it counts as several.
    size = np.count_nonzero(counts) + 3 * np.count_nonzero(counts * _capped_by_rule(problem).any(axis=0))
    method = _relax_grouped if size > _MOST_KINDS else _relax_exactly
    return method(problem, counts, tolerance, existing)


def _relax_grouped(problem: PackingProblem, counts: Floats, tolerance: float, existing: Flags) -> Relaxed:
    """Solve a smaller problem in which similar kinds are averaged, and prove the bound for the real kinds."""
    # `sets` gives the merged kind that each kind belongs to, and `share` its part of that one's pods.
    sets, allowed = _similar_kinds(problem)
    totals = np.bincount(sets, counts).astype(float)
    share = counts / np.maximum(totals[sets], 1)
    need, most = np.zeros((len(totals), problem.need.shape[1])), np.zeros((len(totals), len(existing)))
    np.add.at(need, sets, problem.need * share[:, None])
    np.add.at(most, sets, np.minimum(problem.most, counts).T * allowed)
    most = np.minimum(most, np.maximum(copies(problem.room, need).T, 1))
    grouped = _relax_exactly(
        PackingProblem(need, problem.room, problem.price, most.T, {}), totals, tolerance, existing
    )

    most = np.minimum(problem.most, counts)
    # Unit prices are meaningful only for the offerings that are used. The bound is valid for any prices, so
    # it tries the prices of each of those offerings.
    used = grouped.bins > 1e-6
    # A kind that was merged with others is valued at the lowest price of its requests in a used offering.
    by_unit_price = np.where(most[used] > 0, grouped.unit_price[used] @ problem.need.T, np.inf).min(
        axis=0, initial=np.inf
    )
    value = np.where(
        counts > 0, np.where((share < 1) & (by_unit_price < np.inf), by_unit_price, grouped.value[sets]), 0
    )
    bound = _tightened_bound(problem, most, counts, existing, value, grouped.unit_price, used)
    assigned = grouped.assigned[:, sets] * share
    return Relaxed(max(bound, 0), value, grouped.bins, assigned, grouped.unit_price, grouped.cut_short)


def _similar_kinds(problem: PackingProblem) -> tuple[Indexes, Flags]:
    """Number the sets of kinds that have similar requests and may use the same offerings.

    Also returns, as kind × offering, the offerings of each kind's set. An offering that is too small for some
    kinds of a size is left out for all of them, unless a kind has no other. Sizes are made coarser until
    there are few enough sets.
    """
    allowed, fits = (problem.most > 0).T, (copies(problem.room, problem.need) > 0).T
    for factor in _SIMILAR:
        sizes = _numbered(np.floor(np.log(problem.need + 0.5) / np.log(factor)))
        fits_all = np.array([fits[sizes == size].all(axis=0) for size in range(sizes.max() + 1)])
        shared = allowed & fits_all[sizes]
        shared = np.where(shared.any(axis=1)[:, None], shared, allowed)
        sets = _numbered(np.column_stack((sizes, _numbered(shared))))
        if sets.max() < _MOST_SETS:
            break
    return sets, shared


def _numbered(rows: Floats | Flags | Indexes) -> Indexes:
    """Return a number for each row of an array, which equal rows share."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in rows], dtype=np.intp)


def _tightened_bound(
    problem: PackingProblem,
    most: Floats,
    counts: Floats,
    existing: Flags,
    value: Floats,
    unit_price: Floats,
    used: Flags,
) -> float:
    """Return the proven bound for these pod values, after improving the unit prices that weaken it most.

    The bound is set by the offering whose pods may be worth the most for its price. For that one, a small
    linear program finds the unit prices that prove the lowest worth. This is repeated until it gains nothing.
    """
    worth = _worth_per_bin(problem, most, value, unit_price, unit_price[used])
    price, solved = np.where(problem.price > 0, problem.price, np.inf), set[int]()
    while len(solved) < _ROUNDS and (worst := int((worth / price).argmax())) not in solved:
        solved.add(worst)
        kinds = np.flatnonzero(most[worst] * value)
        if not len(kinds):
            break
        scale, room = value[kinds].max(), np.maximum(problem.room[worst], 1)
        program = Program()
        program.add_rows(-np.ones(len(room)))
        rows = np.tile(np.arange(len(room)), (len(kinds), 1))
        program.add_columns(-value[kinds] / scale, rows, -problem.need[kinds] / room, most[worst, kinds])
        if optimum := program.solve():
            better = optimum.duals * scale / room
            worth = np.minimum(worth, _worth_per_bin(problem, most, value, None, better[None]))
    return _proven_bound(problem.price, most, counts, existing, value, worth) * _ROUNDING_MARGIN


def _capped_by_rule(problem: PackingProblem) -> Flags:
    """Return, as offering × kind, where a rule such as anti-affinity allows fewer pods than would fit."""
    return problem.most < copies(problem.room, problem.need)


def _relax_exactly(problem: PackingProblem, counts: Floats, tolerance: float, existing: Flags) -> Relaxed:
    """Solve the relaxation for these kinds, adding variables and constraints only when they matter.

    The program starts with the two cheapest offerings for each kind. Each round adds the pairs of offering
    and kind that the dual values show to be cheaper, and a cap for each pair that has more pods than its bins
    may hold.
    """
    offerings, resources = problem.room.shape
    most = np.minimum(problem.most, counts)
    # Prices are divided by the median price, and requests by the room, to keep the numbers near 1.
    unit = float(np.median(problem.price[problem.price > 0])) if problem.price.any() else 1.0
    price, per_room = problem.price / unit, 1 / np.maximum(problem.room, 1)
    assignment = _AssignmentProgram(problem.need, per_room, price, most, counts, existing)

    # Start from what a pod costs in bins that hold only its kind. This is also the result if HiGHS fails.
    alone = np.where(most > 0, np.where(existing, 1e9, price)[:, None] / np.maximum(most, 1), np.inf)
    value = np.where(counts > 0, alone.min(axis=0), 0)
    bound, bins, assigned, unit_price = (
        0.0,
        np.zeros(offerings),
        np.zeros(most.shape),
        np.zeros(per_room.shape),
    )
    assignment.allow(_best(-alone, axis=0, count=2) & (most > 0))
    # These pairs would exceed their caps at once, so they are capped as soon as they are allowed.
    capped = _capped_by_rule(problem)
    for _ in range(_ROUNDS):
        assignment.cap(capped & (assignment.column > 0))
        optimum = assignment.program.solve()
        if optimum is None:
            break
        value = np.where(counts > 0, optimum.duals[: len(counts)], 0)
        unit_price = (
            optimum.duals[len(counts) :][: offerings * resources].reshape(offerings, resources) * per_room
        )
        # `gain` (offering × kind) is what moving one pod to that offering would save at these prices.
        gain = np.where(most > 0, value - unit_price @ problem.need.T, 0)
        bins, assigned = optimum.values[:offerings], assignment.amounts(optimum.values)
        worth = _worth_per_bin(problem, most, value, unit_price, unit_price[bins > 1e-6])
        bound = max(bound, _proven_bound(price, most, counts, existing, value, worth))
        # `overflow` is the pods that are assigned beyond `most`, because their pair has no cap yet.
        overflow = np.maximum(assigned - most * bins[:, None], 0)
        overfull = (overflow @ value).sum() > optimum.cost * tolerance
        if (bound >= optimum.cost * (1 - tolerance) and not overfull) or assignment.program.work > _MOST_WORK:
            break
        gain[assignment.column > 0] = 0
        gain[(worth <= price * (1 + 1e-9)) & ~existing] = 0  # These are proven not to be worth their price.
        better = (_best(gain, axis=0, count=1) | _best(gain * most, axis=1, count=3)) & (gain > 1e-9)
        if not assignment.cap((overflow > 1e-6) & overfull) | assignment.allow(better):
            break
    return Relaxed(
        bound * unit * _ROUNDING_MARGIN,
        value * unit,
        bins,
        assigned,
        unit_price * unit,
        assignment.program.work > _MOST_WORK,
    )


def _worth_per_bin(
    problem: PackingProblem, most: Floats, value: Floats, own_prices: Floats | None, shared_prices: Floats
) -> Floats:
    """Return, for each offering, an upper limit on the value of the pods in one bin.

    For any non-negative unit prices, those pods are worth at most the price of the bin's room, plus the
    amount by which each pod's value exceeds the price of its own requests. Each offering takes the lowest
    such limit, from its row of `own_prices` and from every row of `shared_prices`.
    """
    surplus = np.maximum(value[:, None] - problem.need @ shared_prices.T, 0)
    worth: Floats = (problem.room @ shared_prices.T + most @ surplus).min(axis=1, initial=np.inf)
    if own_prices is not None:
        own_surplus = (most * np.maximum(value - own_prices @ problem.need.T, 0)).sum(axis=1)
        worth = np.minimum(worth, (own_prices * problem.room).sum(axis=1) + own_surplus)
    return np.minimum(worth, most @ value)


def _proven_bound(
    price: Floats, most: Floats, counts: Floats, existing: Flags, value: Floats, worth: Floats
) -> float:
    """Return a lower bound on the cost that holds for any non-negative pod values.

    `worth` limits the value of the pods in one bin of each offering. Suppose that for every offering it is at
    most `ratio` times the price. Then the pods that the existing bins cannot hold cost at least their total
    value divided by `ratio`. The argument does not depend on the linear program being solved correctly.
    """
    # Pods that fit in an offering that costs nothing add nothing to the bound.
    value = np.where(most[(price == 0) & ~existing].any(axis=0), 0, value)
    paid = price > 0
    ratio = (worth[paid] / price[paid]).max(initial=0)
    return float((value @ counts - worth[existing].sum()) / ratio) if ratio > 0 else 0.0


def _best(scores: Floats, axis: int, count: int) -> Flags:
    """Mark the `count` highest scores along an axis."""
    chosen = np.zeros(scores.shape, dtype=bool)
    places = np.argpartition(-scores, min(count, scores.shape[axis]) - 1, axis=axis)
    np.put_along_axis(chosen, places[:count] if axis == 0 else places[:, :count], True, axis=axis)
    return chosen


class _AssignmentProgram:
    """The linear program of the relaxation.

    Its rows are the demand of each kind, the resources of each offering, and then the caps. Its columns are
    the number of bins of each offering, and then the pods that are assigned for each allowed pair of offering
    and kind.
    """

    def __init__(
        self, need: Floats, per_room: Floats, price: Floats, most: Floats, counts: Floats, existing: Flags
    ) -> None:
        self._need, self._per_room, self._most = need, per_room, most
        self._room_rows: Indexes = len(counts) + np.arange(per_room.size).reshape(per_room.shape)
        self._capped = np.zeros(most.shape, dtype=bool)
        self._columns = len(price)
        self.column = np.zeros(most.shape, dtype=np.intp)
        """offering × kind: the pair's column, or zero if it has none."""
        self.program = Program()
        self.program.add_rows(np.concatenate((counts, np.zeros(per_room.size))))
        self.program.add_columns(
            price, self._room_rows, np.ones(per_room.shape), np.where(existing, 1, np.inf)
        )

    def allow(self, pairs: Flags) -> bool:
        """Add a column for each of these pairs, and return whether there were any."""
        offerings, kinds = np.nonzero(pairs)
        if len(offerings):
            rows = np.column_stack((kinds, self._room_rows[offerings]))
            weights = np.column_stack((np.ones(len(kinds)), -self._need[kinds] * self._per_room[offerings]))
            self.program.add_columns(np.zeros(len(kinds)), rows, weights)
            self.column[offerings, kinds] = self._columns + np.arange(len(kinds))
            self._columns += len(kinds)
        return bool(len(offerings))

    def cap(self, pairs: Flags) -> bool:
        """Limit these pairs to `most` pods for each bin, and return whether any limit was new."""
        offerings, kinds = np.nonzero(pairs & ~self._capped)
        if len(offerings):
            columns = np.column_stack((offerings, self.column[offerings, kinds]))
            weights = np.column_stack((self._most[offerings, kinds], -np.ones(len(kinds))))
            self.program.add_rows(np.zeros(len(kinds)), columns, weights)
            self._capped[offerings, kinds] = True
        return bool(len(offerings))

    def amounts(self, values: Floats) -> Floats:
        """Return a solution's assigned pods, as offering × kind."""
        return np.where(self.column > 0, values[self.column], 0)
