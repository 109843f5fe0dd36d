"""A small wrapper around the HiGHS solver, for linear programs that gain rows and columns between runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import highspy
import numpy as np

from everynode.solver.problem import Floats, Indexes

_DUAL, _PRIMAL = 1, 4
"""HiGHS's numbers for its simplex methods. Dual is faster after new rows, and primal after new columns."""
_BRANCHES = 30
"""The limit on branch-and-bound nodes. A time limit would give different plans for the same input."""


class Optimum(NamedTuple):
    """A solution: its cost, the value of each column, and the dual value of each row."""

    cost: float
    values: Floats
    duals: Floats


class Program:
    """Minimises the total cost of non-negative columns. Each run starts from the previous solution."""

    def __init__(self) -> None:
        self.work = 0
        """Simplex iterations times rows: a measure of effort that is the same on every machine."""
        self._highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in (("output_flag", False), ("threads", 1), ("presolve", "off")):
            self._highs.setOptionValue(option, value)

    def add_rows(self, least: Floats, columns: Indexes | None = None, weights: Floats | None = None) -> None:
        """Add rows whose weighted sums must be at least `least`.

        `columns[i]` and `weights[i]` give the non-zero entries of new row `i`.
        """
        if columns is None or weights is None:
            columns, weights = np.zeros((len(least), 0), dtype=np.intp), np.zeros((len(least), 0))
        self._highs.setOptionValue("simplex_strategy", _DUAL)
        self._highs.addRows(len(least), least, np.full(len(least), np.inf), *_sparse(columns, weights))

    def add_columns(
        self,
        costs: Floats,
        rows: Indexes | Sequence[Indexes],
        weights: Floats | Sequence[Floats],
        most: Floats | None = None,
    ) -> None:
        """Add columns with these costs and upper bounds.

        `rows[i]` and `weights[i]` give the non-zero entries of new column `i`.
        """
        most = np.full(len(costs), np.inf) if most is None else most
        self._highs.addCols(len(costs), costs, np.zeros(len(costs)), most, *_sparse(rows, weights))

    def solve(self) -> Optimum | None:
        """Return the optimum, or None if HiGHS finds none."""
        self._highs.run()
        self._highs.setOptionValue("simplex_strategy", _PRIMAL)
        self.work += self._highs.getInfo().simplex_iteration_count * self._highs.getNumRow()
        if self._highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            return None
        solution = self._highs.getSolution()
        duals = np.maximum(np.array(solution.row_dual), 0)
        return Optimum(self._highs.getObjectiveValue(), np.array(solution.col_value), duals)

    def solve_in_integers(self) -> Floats | None:
        """Return the best integer solution that a short search finds, or None."""
        highs, size = self._highs, self._highs.getNumCol()
        highs.changeColsIntegrality(size, np.arange(size, dtype=np.int32), np.ones(size, dtype=np.uint8))
        for option, value in (("presolve", "on"), ("mip_max_nodes", _BRANCHES), ("mip_rel_gap", 0.005)):
            highs.setOptionValue(option, value)
        highs.run()
        solution = highs.getSolution()
        return np.round(np.array(solution.col_value)) if solution.value_valid else None


def _sparse(places: Indexes | Sequence[Indexes], weights: Floats | Sequence[Floats]) -> tuple[Any, ...]:
    """Convert one array of indexes and weights for each row or column to HiGHS's compressed sparse format."""
    if isinstance(places, np.ndarray):
        starts = np.arange(len(places), dtype=np.int32) * places.shape[1]
        return places.size, starts, places.astype(np.int32).ravel(), np.ravel(weights)
    lengths = np.array([len(line) for line in places])
    starts = (np.cumsum(lengths) - lengths).astype(np.int32)
    return int(lengths.sum()), starts, np.concatenate(places).astype(np.int32), np.concatenate(weights)
