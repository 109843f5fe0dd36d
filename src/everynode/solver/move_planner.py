"""Plans the move that removes a given set of nodes, with the solver that plans launches.

A "move" says which nodes go, which are launched in their place, and where each evicted pod lands. `any_order`
is set when the pods' scheduler does not follow that plan. A move is then safe only if the pods fit wherever
the scheduler puts them (`any_order.py`).
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from everynode.model.pods import Pod
from everynode.solver.any_order import fits_in_any_order, order_dependent
from everynode.solver.groups import groups_of
from everynode.solver.moves import Move, within_price
from everynode.solver.offering_table import KnownRows
from everynode.solver.snapshot import Snapshot
from everynode.solver.snapshot_changes import bound, closing, draining, launched
from everynode.solver.solve import solve


class Removable(NamedTuple):
    """A candidate node that no rule forbids removing, with its hourly price and its workload pods."""

    name: str
    pool: str
    price: float
    pods: Sequence[Pod]


class MovePlanner:
    """Proposes moves for sets of nodes, checks them, and keeps the snapshot that the accepted ones leave."""

    def __init__(self, snapshot: Snapshot, min_saving: float, *, any_order: bool) -> None:
        self._min_saving, self._any_order = min_saving, any_order
        self._known_rows = KnownRows()
        """The nodes that the NodePools could launch, cached between runs of the solver."""
        self._set(snapshot)
        self._cluster_pods = sum(len(each.pods) for each in snapshot.nodes)
        self.effort = 0.0
        """The work so far. It is estimated from sizes, in units of about a millisecond."""
        self.stuck = set[str]()
        """The nodes with a pod for which the solver has found no place."""

    def _set(self, snapshot: Snapshot) -> None:
        # A node that is still launching may never work, so no move may count on it.
        self._snapshot = closing(snapshot, {each.node.name for each in snapshot.nodes if each.launching})

    def proposals(
        self, nodes: Sequence[Removable], closed: Collection[str], *, thorough: bool, evenly: bool
    ) -> Iterator[Move]:
        """Yield moves that remove these nodes and save enough, cheapest first. `closed` nodes get no pods.

        With `any_order`, a tight packing seldom passes `is_safe`. So a second move follows that leaves the
        existing nodes alone, and puts all the pods on new capacity.
        `thorough` and `evenly` are passed to `solve`.
        """
        names, cost = tuple(each.name for each in nodes), sum(each.price for each in nodes)
        snapshot = draining(self._snapshot, set(names))
        everything = {each.node.name for each in snapshot.nodes}
        for unused in (closed, everything) if self._any_order else (closed,):
            solution = solve(
                closing(snapshot, unused), thorough=thorough, evenly=evenly, known_rows=self._known_rows
            )
            self._count(snapshot, launching=bool(solution.launches), thorough=thorough)
            if unused is closed:
                self.stuck.update(each.pod.node for each in solution.unplaced)
            launches = within_price(solution.launches, cost * (1 - self._min_saving))
            if solution.unplaced or launches is None:
                return
            yield Move(names, launches, solution.on_existing, cost)
            if len(launches) > 1:
                return  # The second proposal would pack several nodes just as tightly.

    def is_safe(self, move: Move) -> bool:
        """Return whether the move's pods find their nodes whichever is evicted first.

        The solver may fill existing nodes before the new ones count as topology domains. Here the new nodes
        have joined before the first eviction.
        """
        snapshot = launched(draining(self._snapshot, move.nodes), move.on_existing, move.launches)
        if self._any_order:
            self._count(snapshot)
            return fits_in_any_order(snapshot)
        if order_dependent(groups_of(snapshot)):
            return False
        if not (move.launches and any(pod.requirements.spread for pod in snapshot.pods)):
            return True
        self._count(snapshot)
        # Solve again with no NodePool to launch from. Each node must still get as many pods as were planned.
        solution = solve(replace(snapshot, pools=()))
        return all(
            len(each.nominated) == len(solution.on_existing.get(each.node.name, ()))
            for each in snapshot.nodes
        )

    def apply(self, move: Move) -> None:
        """Plan later moves as if this one were under way."""
        self._set(bound(launched(draining(self._snapshot, move.nodes), move.on_existing, move.launches)))

    def _count(self, snapshot: Snapshot, *, launching: bool = False, thorough: bool = False) -> None:
        """Add the effort of one run of the solver on this snapshot."""
        kinds = len({(pod.requirements, pod.has_volumes and pod.key) for pod in snapshot.pods})
        offerings = max((len(each.equivalents) for each in self._known_rows.values()), default=0)
        self.effort += 2 + self._cluster_pods / 300 + kinds / 3 + offerings / 200
        if launching:
            self.effort += (150 if thorough else 10) + 2 * kinds
