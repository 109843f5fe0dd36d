"""Connects rightsize's planners, and passes each NodeClaim to the one that is responsible for it.

rightsize runs beside Karpenter, which can launch nodes that are too small for their DaemonSet pods.
`SwapPlanner` creates a larger claim in place of such a one. The new claim is "marked": it has
`karpenter.sh/do-not-disrupt`, and an annotation that says why. `MarkedClaims` then deletes the original, and
later removes the mark. `CapacityPlanner` launches nodes for pods that the repair component is about to evict,
and `LaunchLog` caps each pool's launches.
"""

from collections.abc import Sequence

from everynode.controllers.rightsize.core.capacity import CapacityPlanner
from everynode.controllers.rightsize.core.karpenter_state import KarpenterState
from everynode.controllers.rightsize.core.launches import LaunchLog
from everynode.controllers.rightsize.core.marked_claims import MarkedClaims
from everynode.controllers.rightsize.core.miscounts import Miscounts
from everynode.controllers.rightsize.core.swaps import SwapPlanner
from everynode.model.catalog import Catalog
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL
from everynode.model.rightsize import mark_of
from everynode.model.times import Instant
from everynode.placement.filters import FILTER_KINDS
from everynode.placement.reservation_cache import ROOM_KINDS, ReservationCache
from everynode.placement.scope import Scope
from everynode.reconcile.actions import Outcome, Plan

RIGHTSIZE_KINDS = (*ROOM_KINDS, *FILTER_KINDS, NODE_POOL, NODE_CLAIM)
"""The kinds that the planners read."""


class RightsizePlanner:
    """Plans for one NodeClaim at a time.

    Callers use `log` to plan for a NodePool, and `capacity` to plan for repair's requests for new nodes.
    `cap` is the most claims that rightsize may create in one pool in an hour.
    """

    def __init__(self, reservations: ReservationCache, catalog: Catalog, scope: Scope, cap: int) -> None:
        self.karpenter = KarpenterState(reservations, catalog, scope)
        self.log = LaunchLog(self.karpenter, cap)
        self.capacity = CapacityPlanner(self.karpenter, self.log)
        miscounts = Miscounts(reservations, scope)
        self._swaps = SwapPlanner(self.karpenter, miscounts, self.log)
        self._marked = MarkedClaims(self.karpenter, miscounts)

    def plan(self, name: str, now: Instant) -> Plan:
        """Return the next writes for the named claim."""
        claim = self.karpenter.claims.get(name)
        if claim is None or claim.deleted is not None:
            return Plan()
        mark = next(map(mark_of, self.karpenter.marked(claim)), None)
        return self._marked.plan(claim, mark, now) if mark else self._swaps.plan(claim, now)

    def record_outcomes(self, outcomes: Sequence[Outcome], now: Instant) -> None:
        self._marked.record_outcomes(outcomes, now)
