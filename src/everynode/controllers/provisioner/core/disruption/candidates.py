"""Finds the nodes that have a reason to be removed, and what forbids removing one.

This is the first step of the provisioner's disruption, and `selection.py` then turns such candidates into a
command: one decision to remove nodes and launch their replacements. Besides Karpenter's reasons, a node can
be too small, which means that a DaemonSet's pod is "starved" (does not fit) on it. A `Hold` describes the
room that such a pod needs, and a workload is a pod that is neither a DaemonSet's nor static.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

from msgspec.structs import replace

from everynode.controllers.provisioner.core.cluster_state import ClusterState, without_disrupted_taint
from everynode.controllers.provisioner.core.disruption.context import PassContext
from everynode.controllers.provisioner.core.drift import PoolHash, pool_drift
from everynode.controllers.provisioner.core.removals import RENEWALS, RemovalReason
from everynode.model.karpenter import INITIALIZED, NodeClaim, NodePool
from everynode.model.nodes import ACCELERATORS_READY, Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, larger
from everynode.model.times import Instant, format_duration
from everynode.model.workloads import resolve_budget
from everynode.placement.daemon_disruption import (
    disruption_objection,
    is_worth_repairing,
    starved_daemons,
    trusted_reservations,
)
from everynode.placement.daemon_reservation import Hold
from everynode.placement.evictability import (
    DO_NOT_DISRUPT,
    Budgets,
    EvictionBlocker,
    eviction_blocker,
    is_protected,
    marked_do_not_disrupt,
)

SETTLED_AFTER = 15.0
"""An under-used node must have had the same workloads for this long, even if `consolidateAfter` is 0."""
MOST_REPLACEMENTS = 3
"""After this many replacements in a row, a node that is still too small is not replaced again."""
MOST_UNHEALTHY = "20%"
"""If more nodes than this are unhealthy, the fault is probably elsewhere, and none is replaced."""
ACCELERATOR_FAULT_FOR = 600.0
"""A node with a failed accelerator is replaced after this many seconds at the latest, as in Karpenter."""
_SOON_AFTER_LAUNCH = 3600.0
"""A replacement that is itself replaced within this many seconds counts towards `MOST_REPLACEMENTS`."""


class Candidate(NamedTuple):
    """An initialized node that the provisioner launched, with its NodeClaim and NodePool."""

    pool: NodePool
    claim: NodeClaim
    node: Node


def candidate_for(state: ClusterState, claim: NodeClaim) -> Candidate | None:
    """Return the claim as a candidate, or None if it is not one that the queue may remove."""
    pool, node = state.pools.get(claim.pool), state.node_with(claim.provider_id)
    if pool is None or not pool.grows or node is None or not claim.ours or claim.deleted is not None:
        return None
    return Candidate(pool, claim, node) if claim.reached(INITIALIZED) else None


def replacement_streak(claim: NodeClaim, now: Instant) -> int:
    """Return the number of short-lived replacements in a row, if this claim's node is replaced now."""
    return claim.plan.replacements + 1 if now - claim.created < _SOON_AFTER_LAUNCH else 0


class CandidateRules:
    """Says which removal reasons apply to a node, and whether anything forbids its removal."""

    def __init__(self, context: PassContext) -> None:
        self._context, self._state = context, context.state
        self._hashes = {name: PoolHash.of(pool) for name, pool in context.state.pools.items()}
        self._outages: dict[str, str] = {}
        self.by_priority: dict[RemovalReason, Callable[[Candidate], str]] = {
            RemovalReason.UNHEALTHY: self._unhealthy,
            RemovalReason.TOO_SMALL: self._too_small,
            RemovalReason.EMPTY: self._empty,
            RemovalReason.DRIFTED: self._drifted,
            RemovalReason.EXPIRED: self._expired,
            RemovalReason.UNDERUTILIZED: self._settled,
        }
        """Each rule returns a phrase about the node if it applies, and otherwise an empty string."""

    def still_applies(self, reason: RemovalReason, candidate: Candidate) -> bool:
        """Return whether the reason of a command still holds, now that its node may be tainted."""
        pool, _, node = candidate
        match reason:
            case RemovalReason.UNHEALTHY:
                return not _is_healthy(node)
            case RemovalReason.TOO_SMALL:
                # The command's own taint keeps most daemons off the node, so judge the node without it.
                reservations, scope = self._state.reservations, self._context.rules.scope
                return bool(trusted_reservations(reservations, scope, without_disrupted_taint(node)).unfit)
            case RemovalReason.EMPTY:
                return not self._has_workloads(node)
            case RemovalReason.DRIFTED:
                return bool(self._drift(candidate))
            case RemovalReason.UNDERUTILIZED:
                return pool.consolidates_underutilized
            case _:
                return True

    def objection_to_start(self, reason: RemovalReason, candidate: Candidate) -> str:
        """Return why no command may start for the node, or an empty string."""
        if reason is RemovalReason.TOO_SMALL:
            if objection := self._daemon_objection(candidate.node):
                return objection
            if replacement_streak(candidate.claim, self._context.now) > MOST_REPLACEMENTS:
                return f"the last {MOST_REPLACEMENTS} replacements did not help"
        if objection := self.objection_to_drain(reason, candidate):
            return objection
        if reason is RemovalReason.UNHEALTHY or _is_forced(reason, candidate.claim):
            return ""
        for pod in self._pods_at_stake(candidate.node):
            # The drain evicts pods as their PodDisruptionBudgets allow, so it is enough that each allows one
            # eviction.
            if pod_objection := self._pod_budgets.objection([pod]):
                return f"pod {pod.key} {pod_objection}"
        return ""

    def objection_to_drain(self, reason: RemovalReason, candidate: Candidate) -> str:
        """Return why the node or one of its pods must not be disrupted, or an empty string."""
        pool, claim, node = candidate
        if marked_do_not_disrupt(node) or marked_do_not_disrupt(claim):
            return f"it is marked {DO_NOT_DISRUPT}"
        if reason is RemovalReason.UNHEALTHY and (outage := self._outage(pool)):
            return outage
        for pod in self._pods_at_stake(node):
            if blocker := _blocker(pod, reason, claim, self._context.now):
                return f"pod {pod.key} {blocker.value}"
        return ""

    def _unhealthy(self, candidate: Candidate) -> str:
        node, usual = candidate.node, self._context.rules.unhealthy_after
        for condition in (node.readiness, *node.failed_checks) if usual else ():
            if condition is None or condition.holds or condition.since is None:
                continue
            wait = min(usual, ACCELERATOR_FAULT_FOR) if condition.type == ACCELERATORS_READY else usual
            if self._context.has_come(condition.since + wait):
                return f"has had {condition.type}={condition.status} for {format_duration(wait)}"
        return ""

    def _too_small(self, candidate: Candidate) -> str:
        starved = self._starved_daemons(candidate.node)
        if not starved or not self._has_workloads(candidate.node):
            return ""
        if not self._context.has_come(
            min(map(_unschedulable_since, starved)) + self._context.rules.replace_after
        ):
            return ""
        return f"has no room for {', '.join(hold.daemon.key for hold in starved)}"

    def _empty(self, candidate: Candidate) -> str:
        pool, claim, node = candidate
        if self._has_workloads(node):
            return ""
        wait = pool.consolidate_after
        if claim.plan.command and self._context.destinations.awaited_daemon(node):
            # This replacement's daemons never became Ready, so no command can use it. Remove it even if the
            # pool keeps empty nodes, or each new attempt would add another.
            wait = min(self._state.launch_timeout, wait if wait is not None else self._state.launch_timeout)
        return "runs no workload" if wait is not None and self._is_quiet_for(candidate, wait) else ""

    def _drifted(self, candidate: Candidate) -> str:
        drift = self._drift(candidate) if _is_in_service(candidate.node) else ""
        return drift and f"has drifted: {drift}"

    def _expired(self, candidate: Candidate) -> str:
        _, claim, node = candidate
        if claim.expire_after is None or not _is_in_service(node):
            return ""
        due = self._context.has_come(claim.created + claim.expire_after)
        return f"is older than {format_duration(claim.expire_after)}" if due else ""

    def _settled(self, candidate: Candidate) -> str:
        """Return a phrase if the node may be considered for consolidation. The search makes the decision."""
        pool, _, node = candidate
        if not pool.consolidates_underutilized or not _is_in_service(node) or not self._has_workloads(node):
            return ""
        quiet = self._is_quiet_for(candidate, max(pool.consolidate_after or 0.0, SETTLED_AFTER))
        return "is under-used" if quiet and not self._state.cluster.node_info(node.name).terminating else ""

    def _drift(self, candidate: Candidate) -> str:
        pool, claim, node = candidate
        return pool_drift(
            pool, self._hashes[pool.name], claim, node.labels
        ) or self._state.node_classes.drift(claim)

    def _is_quiet_for(self, candidate: Candidate, seconds: float) -> bool:
        activity = self._context.activity
        since = max(
            activity.since,
            activity.last_pod_event.get(candidate.node.name, 0.0),
            candidate.claim.reached(INITIALIZED) or 0.0,
        )
        return not seconds or self._context.has_come(since + seconds)

    def _has_workloads(self, node: Node) -> bool:
        """Return whether a workload is on the node, or is preempting pods to get there."""
        cluster = self._state.cluster
        pods = cluster.node_info(node.name).pods.values(), cluster.nominees(node.name)
        return any(pod.is_workload for each in pods for pod in each)

    def _pods_at_stake(self, node: Node) -> Iterator[Pod]:
        """Yield the node's workloads, and any other pod that is marked do-not-disrupt."""
        for pod in self._state.cluster.node_info(node.name).pods.values():
            if pod.deleted is None and (pod.is_workload or is_protected(pod, self._context.now)):
                yield pod

    def _starved_daemons(self, node: Node) -> Sequence[Hold]:
        """Return the trusted daemons that lack room on the node."""
        if not _is_in_service(node):
            return []
        scope = self._context.rules.scope
        return starved_daemons(trusted_reservations(self._state.reservations, scope, node))

    def _daemon_objection(self, node: Node) -> str:
        """Return why even the largest new node would help none of the daemons, or an empty string."""
        largest = replace(node, allocatable=larger(node.allocatable, self._largest_type))
        objections = [
            disruption_objection(self._state.reservations, self._context.rules.scope, largest, hold) or ""
            for hold in self._starved_daemons(node)
        ]
        return objections[0] if all(objections) else ""

    def _outage(self, pool: NodePool) -> str:
        """Return a phrase if too many nodes of the pool or the cluster are unhealthy, or an empty string."""
        if pool.name not in self._outages:
            self._outages[pool.name] = self._too_many_down(
                self._state.nodes_in[pool.name], f"NodePool {pool.name}"
            ) or self._too_many_down(self._state.cluster.nodes.values(), "the cluster")
        return self._outages[pool.name]

    def _too_many_down(self, nodes: Iterable[Node], where: str) -> str:
        started = list(filter(self._state.has_started, nodes))
        down = sum(not _is_healthy(node) for node in started)
        if down <= resolve_budget(MOST_UNHEALTHY, len(started), round_up=True):
            return ""
        return f"{down} of the {len(started)} nodes of {where} are unhealthy, which is over {MOST_UNHEALTHY}"

    @cached_property
    def _pod_budgets(self) -> Budgets:
        return Budgets(self._state.cluster)

    @cached_property
    def _largest_type(self) -> Resources:
        """The most of each resource that any instance type has."""
        return reduce(larger, (each.allocatable for each in self._state.catalog.types), {})


def _is_healthy(node: Node) -> bool:
    return node.ready and not node.failed_checks


def _is_in_service(node: Node) -> bool:
    return is_worth_repairing(node) and not node.cordoned


def _is_forced(reason: RemovalReason, claim: NodeClaim) -> bool:
    """Return whether the node goes whatever its pods say, since `terminationGracePeriod` limits the drain."""
    return claim.termination_grace is not None and reason in (*RENEWALS, RemovalReason.UNHEALTHY)


def _blocker(pod: Pod, reason: RemovalReason, claim: NodeClaim, now: Instant) -> EvictionBlocker | None:
    """Return why the pod must not be evicted for this reason, apart from PodDisruptionBudgets."""
    if _is_forced(reason, claim):
        return None
    if is_protected(pod, now):
        return EvictionBlocker.DO_NOT_DISRUPT
    if reason is RemovalReason.UNHEALTHY:
        return None
    # If every Job or emptyDir volume blocked drift and expiry, most nodes would never be replaced.
    waived = (EvictionBlocker.JOB, EvictionBlocker.LOCAL_STORAGE) if reason in RENEWALS else ()
    return eviction_blocker(pod, now, waived)


def _unschedulable_since(hold: Hold) -> Instant:
    assert hold.pod is not None and hold.pod.unscheduled is not None
    return hold.pod.unscheduled.since or hold.pod.created
