"""Decides when to remove the mark from a NodeClaim, and deletes the claims that it replaces.

The mark is rightsize's annotation together with `karpenter.sh/do-not-disrupt`. It keeps Karpenter, which can
underestimate DaemonSet pods, from consolidating a node onto one that is too small. Its purpose says why it
was set: the claim replaces an undersized one (`SWAP`), was launched for pods that repair will evict
(`CAPACITY`), awaits such a repair (`REPAIR`), or was about to be consolidated (`KEEP`). `smaller_node_holds`
is how much the smaller node would have left for workloads.

Every step is worked out from the mark and the cache, so a new leader carries on where the last one stopped.
"""

from collections.abc import Sequence

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState
from everynode.controllers.rightsize.core.marks import delete_with_event, restore_mark, unmark
from everynode.controllers.rightsize.core.miscounts import Miscounts
from everynode.model.karpenter import INITIALIZED, LAUNCHED, NODE_CLAIM, NodeClaim, NodePool
from everynode.model.node_startup import STARTUP_TIMEOUT, claim_is_starting
from everynode.model.quantities import Resources, minus, shortfall
from everynode.model.records import find_condition
from everynode.model.rightsize import MarkPurpose, RightsizeMark, capacity_answer_of
from everynode.model.times import Instant, format_duration
from everynode.placement.evictability import marked_do_not_disrupt
from everynode.placement.node_shortfall import requests_of
from everynode.placement.pool_budgets import remaining_budget
from everynode.reconcile.actions import Delete, EventSpec, Outcome, Plan
from everynode.reconcile.expectations import Expectations

RECHECK_AFTER = 2.0
LAUNCHES_WITHIN = 60.0
"""How many seconds a claim may stay unlaunched. Karpenter provisions nothing else while there is one."""
FILLS_WITHIN = 120.0
"""How many seconds a node's pods have to arrive after it is initialized."""
_KEPT_FOR_REPAIRS = 2 * STARTUP_TIMEOUT
"""The most seconds that a claim stays marked for repairs that are still under way."""


class MarkedClaims:
    """Plans for one marked claim at a time."""

    def __init__(self, karpenter: KarpenterState, miscounts: Miscounts) -> None:
        self._karpenter, self._miscounts = karpenter, miscounts
        self._deletions = Expectations(karpenter.cluster, (NODE_CLAIM,), lambda _pending, _seen: None)
        """The deletions that use a pool's budget, and that the watch has not shown yet."""

    def record_outcomes(self, outcomes: Sequence[Outcome], now: Instant) -> None:
        self._deletions.record_outcomes(outcomes, now)

    def plan(self, claim: NodeClaim, mark: RightsizeMark, now: Instant) -> Plan:
        """Return the next write for the claim, or for a claim that it replaces."""
        pool = self._karpenter.pools.get(claim.pool)
        if pool is None:
            return self._release(claim, "its NodePool has gone")
        wake_at = now + RECHECK_AFTER
        if deletion := self._next_deletion(claim, mark, now):
            return Plan([[deletion]], wake_at=wake_at)
        if not (why := self._why_release(claim, mark, pool, now)):
            return Plan([restore_mark(self._karpenter.node_of(claim))], wake_at=wake_at)
        # Keep the mark while an earlier deletion in the pool has not shown in the watch. The replaced claim
        # may be waiting only for that.
        if any(self._budget_is_unknown(old, now) for old in (claim, *self._replaced(mark))):
            return Plan(wake_at=wake_at)
        # With `consolidateAfter: Never`, Karpenter would not remove a node that we launched in vain.
        if pool.consolidate_after is None and mark.purpose in (MarkPurpose.SWAP, MarkPurpose.CAPACITY):
            if deletion := self._delete_if_empty(claim, "it runs no workload", now):
                return Plan([[deletion]], wake_at=wake_at)
            # The mark is the only record of a deletion that the pool's budgets do not allow yet.
            if any(map(self._is_empty, (claim, *self._replaced(mark)))) and not _has_drifted(claim):
                return Plan(wake_at=wake_at)
        return self._release(claim, why)

    def _replaced(self, mark: RightsizeMark) -> list[NodeClaim]:
        claims = filter(None, map(self._karpenter.claims.get, mark.replaces))
        return [claim for claim in claims if claim.deleted is None]

    def _next_deletion(self, claim: NodeClaim, mark: RightsizeMark, now: Instant) -> Delete | None:
        """Return the deletion of a claim that this one replaces, or of this one if it is of no use."""
        karpenter, replaced = self._karpenter, self._replaced(mark)
        if claim.reached(INITIALIZED) is None and not karpenter.workloads_on(claim):
            if claim.reached(LAUNCHED) is None and now >= claim.created + LAUNCHES_WITHIN:
                return delete_with_event(
                    claim, f"Karpenter has not launched it after {format_duration(LAUNCHES_WITHIN)}"
                )
            if not claim_is_starting(claim, now, STARTUP_TIMEOUT):
                return delete_with_event(
                    claim, f"it has no working node after {format_duration(STARTUP_TIMEOUT)}"
                )
            if mark.purpose is MarkPurpose.SWAP and any(map(karpenter.workloads_on, replaced)):
                return delete_with_event(
                    claim, f"{replaced[0].name}, which it was to replace, already runs workloads"
                )
        # Until the launch has succeeded, a node that is too small is better than none.
        for old in replaced if claim.reached(LAUNCHED) else ():
            why = f"it is too small, and {claim.name} replaces it"
            if mark.purpose is MarkPurpose.SWAP and karpenter.is_new(old, now):
                return delete_with_event(old, why)
            if deletion := self._delete_if_empty(old, why, now):
                return deletion
        return None

    def _budget_is_unknown(self, claim: NodeClaim, now: Instant) -> bool:
        """Return whether one of our deletions in the claim's pool has yet to show in the watch."""
        pool = self._karpenter.pools.get(claim.pool)
        if pool is None:
            return False
        # Called only to drop the expired deletions. One with an unknown result is then planned again.
        self._deletions.resends(pool, now)
        return bool(self._deletions.of(pool))

    def _is_empty(self, claim: NodeClaim) -> bool:
        """Return whether the claim has a node with no workloads, which nobody else has asked to keep."""
        node = self._karpenter.node_of(claim)
        return (
            node is not None and not self._karpenter.workloads_on(claim) and not marked_do_not_disrupt(node)
        )

    def _delete_if_empty(self, claim: NodeClaim, why: str, now: Instant) -> Delete | None:
        """Return the claim's deletion if its node has no workloads, and its pool's budgets allow that."""
        pool = self._karpenter.pools.get(claim.pool)
        if pool is None or not self._is_empty(claim) or self._budget_is_unknown(claim, now):
            return None
        if remaining_budget(self._karpenter.cluster, pool, "Empty", now) < 1:
            return None
        deletion = delete_with_event(claim, why)
        self._deletions.expect(pool, deletion, now)
        return deletion

    def _why_release(self, claim: NodeClaim, mark: RightsizeMark, pool: NodePool, now: Instant) -> str:
        """Return why Karpenter may disrupt the claim's node again, or an empty string if it may not."""
        karpenter, initialized = self._karpenter, claim.reached(INITIALIZED)
        node, workloads = karpenter.node_of(claim), karpenter.workloads_on(claim)
        if node is None or initialized is None:
            return ""
        drifted = _has_drifted(claim)
        if mark.purpose is MarkPurpose.REPAIR:
            return "it has drifted" if drifted else "" if self._repairs_wait() else "the repairs have ended"
        is_recent = now < claim.created + _KEPT_FOR_REPAIRS
        if mark.purpose is MarkPurpose.CAPACITY and is_recent and self._repairs_wait():
            return ""
        filling = now < initialized + FILLS_WITHIN
        if not workloads:
            return "" if filling else "it runs no workload"
        if drifted:
            return "it has drifted"
        if not mark.smaller_node_holds:
            return "no smaller node is known to be too small for its pods"
        requests = requests_of(workloads)
        if not self._miscounts.on(node, pool, now):
            # Static pods count only for a claim with one pod. A consolidation may move just one to it.
            alone = len(workloads) == 1 or mark.purpose is MarkPurpose.KEEP
            static = self._miscounts.static_pods(pool) if alone else {}
            # Karpenter never counts static pods, so it thinks that their room on the smaller node is free.
            if not (static and _smaller_node_holds(mark, minus(requests, static))):
                return "Karpenter now counts its daemons in full"
        if not filling and _smaller_node_holds(mark, requests):
            return "its pods now fit beside the daemons on a smaller node"
        return ""

    def _repairs_wait(self) -> bool:
        """Return whether a repair still counts on the room that was launched for it."""
        answers = map(capacity_answer_of, self._karpenter.requesting_nodes())
        return any(answer is not None and not answer.refusal for answer in answers)

    def _release(self, claim: NodeClaim, why: str) -> Plan:
        event = EventSpec(
            NODE_CLAIM, claim, "ConsolidationAllowed", f"Removed the mark of {claim.name}: {why}"
        )
        *others, last = self._karpenter.marked(claim)
        return Plan([*([unmark(each, why)] for each in others), [unmark(last, why, (event,))]])


def _has_drifted(claim: NodeClaim) -> bool:
    condition = find_condition(claim.conditions, "Drifted")
    return condition is not None and condition.holds


def _smaller_node_holds(mark: RightsizeMark, requests: Resources) -> bool:
    return shortfall(requests, mark.smaller_node_holds).keys().isdisjoint(mark.smaller_node_holds)
