"""Works out what `everynode fix` would do on each node, before anything is changed.

`everynode fix` evicts pods from the nodes that are too full for a DaemonSet's pod ("starved"), and shows this
preview first. A `Hold` describes the room that one daemon's next pod needs on one node. A node's
reservations list it under `holds` if the pod fits, and under `unfit` if it does not. `Hold.missing` is true
if the node has no live pod of the daemon, and false if an older pod is waiting to be updated.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from everynode.controllers.repair.core.capacity_requests import rightsize_runs
from everynode.controllers.repair.core.cordon import cordon_is_ours
from everynode.controllers.repair.core.expected_moves import ExpectedMoves
from everynode.controllers.repair.core.policy import Policy
from everynode.controllers.repair.core.victims import (
    EvictionPlan,
    NoEvictionPlan,
    VictimSearch,
    resources_to_free,
)
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.quantities import Resources
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.model.workloads import resolve_budget
from everynode.placement.daemon_reservation import Hold
from everynode.placement.filters import Filters
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.placement.suspect_growth import SuspectGrowth, suspect_growth


@dataclass(frozen=True, slots=True)
class NodeFix:
    """The evictions that would make room on one node."""

    node: str
    plan: EvictionPlan
    short_of: Resources
    """The resources that must be freed for the plan's daemons to fit."""


@dataclass(frozen=True, slots=True)
class FixPreview:
    """What `everynode fix` would do, and what it cannot do."""

    fixes: Sequence[NodeFix]
    blocked: Mapping[str, str]
    """The nodes that cannot be repaired, each with the reason."""
    rollbacks: Sequence[SuspectGrowth]
    """The DaemonSet updates that the user is advised to roll back, because their requests look mistyped."""


def daemons_short_of_room(
    reservations: ReservationCache, node: Node, daemonsets: Collection[Key]
) -> list[Hold]:
    """Return those of the DaemonSets whose next pod does not fit on the node.

    A DaemonSet whose older pod still runs on the node is included, because a rolling update will replace that
    pod. With the `OnDelete` strategy it is left out, because the pod may never be replaced.
    """
    return [
        hold
        for hold in reservations.of(node).unfit
        if hold.daemon.key in daemonsets and (hold.missing or not hold.daemon.daemonset.on_delete)
    ]


def preview_fix(reservations: ReservationCache, scope: Scope, policy: Policy, now: Instant) -> FixPreview:
    """Plan for every node that lacks room for one of `policy.only_daemonsets`.

    No two nodes count on the same free room elsewhere. Each may use the whole of a disruption budget, because
    the repairs wait for budgets to recover.
    """
    daemonsets = policy.only_daemonsets or ()
    fixes: list[NodeFix] = []
    blocked: dict[str, str] = {}
    rollbacks: dict[Key, SuspectGrowth] = {}
    moves = ExpectedMoves(reservations.cluster, {})
    for name, node in sorted(reservations.cluster.nodes.items()):
        if is_being_removed(node):
            continue
        if why := _unschedulable_despite_room(reservations, node, daemonsets):
            blocked[name] = why
        starved = daemons_short_of_room(reservations, node, daemonsets)
        if not starved:
            continue
        plan = _plan_for(reservations, scope, policy, node, starved, moves, now)
        helped = plan.daemons if isinstance(plan, EvictionPlan) else ()
        if isinstance(plan, EvictionPlan):
            fixes.append(NodeFix(name, plan, resources_to_free(reservations, reservations.of(node), helped)))
            moves.add(plan.moves)
        for hold in (each for each in starved if each not in helped):
            blocked[name] = (
                plan.why
                if isinstance(plan, NoEvictionPlan)
                else f"room can be made for {helped[0].daemon.key}, but not for {hold.daemon.key} as well"
            )
            if not policy.allow_growth and (
                growth := suspect_growth(reservations.cluster, hold.daemon.daemonset, node)
            ):
                rollbacks[hold.daemon.key] = growth
    return FixPreview(fixes, blocked, list(rollbacks.values()))


def is_fixed(reservations: ReservationCache, fix: NodeFix) -> bool:
    """Return whether each of the fix's daemons has a pod on the node and room for its next one."""
    node = reservations.cluster.nodes.get(fix.node)
    if node is None or is_being_removed(node):
        return True
    room, keys = reservations.of(node), {hold.daemon.key for hold in fix.plan.daemons}
    unfinished = (*room.unfit, *(hold for hold in room.holds if hold.missing))
    return keys.isdisjoint(hold.daemon.key for hold in unfinished)


def stalled_update(reservations: ReservationCache, fix: NodeFix, failed: Collection[str]) -> Key | None:
    """Return a DaemonSet whose rolling update can never reach the fix's node.

    `failed` names the nodes that could not be repaired. The update stops once the DaemonSet's unscheduled
    pods for those nodes use up its `maxUnavailable` or `maxSurge`, whichever is larger.
    """
    cluster, node = reservations.cluster, reservations.cluster.nodes.get(fix.node)
    keys = {hold.daemon.key for hold in fix.plan.daemons}
    for hold in reservations.of(node).unfit if node else ():
        if hold.daemon.key in keys and not hold.missing:
            daemonset = cluster.daemonsets[hold.daemon.key]
            budgets = daemonset.max_unavailable, daemonset.max_surge
            desired = daemonset.counts.desired_number_scheduled
            at_once = max(resolve_budget(each, desired, round_up=True) for each in budgets)
            pods = (pod for name in failed for pod in cluster.daemon_pods(daemonset, name))
            if sum(pod.active and not pod.node for pod in pods) >= max(at_once, 1):
                return daemonset.key
    return None


def _plan_for(
    reservations: ReservationCache,
    scope: Scope,
    policy: Policy,
    node: Node,
    starved: Sequence[Hold],
    moves: ExpectedMoves,
    now: Instant,
) -> EvictionPlan | NoEvictionPlan:
    if not node.ready:
        return NoEvictionPlan("the node is not Ready")
    if node.cordoned and not cordon_is_ours(node):
        return NoEvictionPlan("someone else has cordoned the node")
    capacity_first = rightsize_runs(reservations.cluster, policy)
    search = VictimSearch(reservations, scope, policy, reservations.of(node), moves, now, capacity_first)
    return search.plan(starved, policy.max_evictions)


def _unschedulable_despite_room(
    reservations: ReservationCache, node: Node, daemonsets: Collection[Key]
) -> str | None:
    """Return why a daemon's pod cannot be scheduled on a node that has room for it, if that is the case."""
    terminating = reservations.cluster.node_info(node.name).terminating.values()
    for hold in reservations.of(node).holds:
        pod = hold.pod
        if hold.daemon.key not in daemonsets or pod is None or pod.unscheduled is None:
            continue
        if hold.daemon.unsupported or Filters(reservations.cluster, pod).run(node, terminating):
            return f"{pod.key} has room, but cannot be scheduled: {pod.unscheduled.message}"
    return None
