"""The search for nodes to consolidate.

The search takes seconds, so it runs between two disruption passes, where it does not delay launches.
One pass prepares the search's input. The next pass turns the moves that are still valid into commands.

A pass is one round in which the provisioner plans node removals. A move is one way to save money: some nodes
to remove, any to launch in their place, and where their pods go. It becomes a command once it is stored on
the NodeClaims to be carried out.
"""

from dataclasses import dataclass
from typing import NamedTuple

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.solver_input import pods_to_move
from everynode.model.times import Instant
from everynode.solver.consolidation import consolidate
from everynode.solver.consolidation_input import ConsolidationInput
from everynode.solver.moves import Move


@dataclass(frozen=True, slots=True)
class Search:
    """A search that a pass has prepared."""

    given: ConsolidationInput
    """Everything that the solver reads during the search."""
    inputs: object
    """A summary of the cluster. While it stays equal, a search that found nothing is not repeated."""
    claims: frozenset[str]
    """The UIDs of the NodeClaims that the search counts against the pools' limits."""

    def run(self) -> "LastSearch":
        """Search for moves. This reads no cache, so it can run on any thread."""
        result = consolidate(self.given)
        fruitless = not result.moves and not result.unexamined
        found = FoundMoves(self, result.moves) if result.moves else None
        return LastSearch(self.given.now, self.inputs if fruitless else None, result.unexamined, found=found)


class FoundMoves(NamedTuple):
    """The moves of a search that has just ended."""

    search: Search
    moves: tuple[Move, ...]

    def still_valid(self, state: ClusterState) -> list[Move]:
        """Return the moves whose pods and NodePools have not changed while the search ran.

        A move is also dropped if it launches in a pool that has `limits` and has gained a NodeClaim since.
        That claim may have used up what was left of the limits.
        """
        if not all(map(state.is_unedited, self.search.given.snapshot.pools)):
            return []
        grown = {claim.pool for claim in state.claims.values() if claim.uid not in self.search.claims}
        return [
            move
            for move in self.moves
            if {pod.uid for pod in move.pods} == {pod.uid for pod in pods_to_move(state, move.nodes)}
            and not any(
                each.offering.pool.limits and each.offering.pool.name in grown for each in move.launches
            )
        ]


class LastSearch(NamedTuple):
    """The latest search, which is too costly to repeat in every pass."""

    at: Instant = 0.0
    fruitless_for: object = None
    """The search's `inputs` if it examined every candidate and found nothing, and otherwise None."""
    unexamined: frozenset[str] = frozenset()
    """The candidate nodes that the search did not reach within its limit. The next one begins with them."""
    postponed_since: Instant | None = None
    """When the next search was first put off, because workloads were coming or going."""
    found: FoundMoves | None = None
    """Its moves. Only the pass right after the search may start them."""
