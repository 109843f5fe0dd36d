"""Chooses which of a node's starved daemons to make room for, and which pods to evict for them.

A daemon is starved if its DaemonSet's pod belongs on the node but does not fit there, and a `Hold` describes
the room that it needs. Daemons are served by rank: highest priority first, and then the oldest DaemonSet. The
pods to evict are the victims, and each must have somewhere to go. A DaemonSet is untrusted if its namespace
is not among those for which the operator lets everynode act.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from everynode.controllers.repair.core.destinations import Destinations, NewNodes
from everynode.controllers.repair.core.expected_moves import ExpectedMoves, Moves
from everynode.controllers.repair.core.policy import Policy
from everynode.model.deployments import REPLICASET
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, describe_resources, larger, shortfall, total
from everynode.model.requests import clashing_ports
from everynode.model.rightsize import RIGHTSIZE_ANNOTATION
from everynode.model.taints import CORDON, untolerated
from everynode.model.times import Instant
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.daemon_disruption import (
    active_workloads,
    disruption_objection,
    fit_without,
    release_objection,
)
from everynode.placement.daemon_reservation import Hold, NodeReservations
from everynode.placement.evictability import DO_NOT_DISRUPT, Budgets, eviction_blocker, marked_do_not_disrupt
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.placement.victim_set import smallest_victim_set

_MOST_REASONS = 4
"""A message gives at most this many of the reasons why pods cannot be evicted."""


@dataclass(frozen=True, slots=True)
class EvictionPlan:
    """The pods to evict so that the daemons fit. It has no victims if waiting is all that is to be done."""

    daemons: tuple[Hold, ...]
    victims: tuple[Pod, ...]
    moves: Moves

    def destination_of(self, victim: Pod) -> str:
        """Return the node that has room for the pod's replacement, or "" if an autoscaler must add one."""
        return next((node for node, pods in self.moves.items() if victim in pods), "")

    @property
    def without_destination(self) -> list[Pod]:
        """The victims that need a new node."""
        return [pod for pod in self.victims if not self.destination_of(pod)]


@dataclass(frozen=True, slots=True)
class NoEvictionPlan:
    """The reason why no evictions can make room on a node."""

    why: str


def resources_to_free(
    reservations: ReservationCache, room: NodeReservations, daemons: Sequence[Hold]
) -> Resources:
    """Return what must be freed so that these daemons fit beside those for which room is already held."""
    # The room of a daemon's own old pod is already subtracted from that daemon's `delta`.
    replaced = {pod.key for hold in (*room.holds, *room.unfit) for pod in hold.replaces}
    terminating = reservations.cluster.node_info(room.node.name).terminating
    leaving = (pod.requirements.requests for key, pod in terminating.items() if key not in replaced)
    return shortfall(total(hold.delta for hold in (*room.holds, *daemons)), total((room.free, *leaving)))


class VictimSearch:
    """Plans the repair of one node. Make a new one for each decision, because it caches what it reads.

    `expected_moves` has the room on other nodes that earlier evictions are counting on. With
    `capacity_first`, the victims that have no destination get a new node from rightsize before the eviction.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        scope: Scope,
        policy: Policy,
        room: NodeReservations,
        expected_moves: ExpectedMoves,
        now: Instant,
        capacity_first: bool = False,
    ) -> None:
        self._reservations, self._scope, self._policy = reservations, scope, policy
        self._room, self._node, self._now = room, room.node, now
        self._expected_moves, self._capacity_first = expected_moves, capacity_first
        self._budgets = Budgets(reservations.cluster)

    def plan(self, starved: Sequence[Hold], most: int) -> EvictionPlan | NoEvictionPlan:
        """Make room for as many of the daemons as `most` evictions allow, in order of rank."""
        if self._policy.evict and marked_do_not_disrupt(self._node):
            return NoEvictionPlan(f"the node is marked {DO_NOT_DISRUPT}")
        if not self._capacity_first:
            return self._plan_with(NewNodes.LIKE_SOURCE, starved, most)
        # Launch nothing if some set of pods has room already.
        plan = self._plan_with(NewNodes.NONE, starved, most)
        if isinstance(plan, EvictionPlan) and len(plan.daemons) == len(starved):
            return plan
        return self._plan_with(NewNodes.ANY_SIZE, starved, most)

    def _has_started(self, node: Node) -> bool:
        """Return False for a node that rightsize has launched, until its daemons are Ready.

        A daemon is not waited for if it is untrusted, or if its current revision looks broken.
        """
        cluster = self._reservations.cluster
        return RIGHTSIZE_ANNOTATION not in node.annotations or all(
            any(pod.ready for pod in cluster.daemon_pods(daemon.daemonset, node.name))
            or daemon.refused
            or not self._scope.covers_daemonset(daemon.daemonset)
            or release_objection(cluster, daemon, node, allow_growth=True)
            for daemon in self._reservations.eligible(node)
        )

    def _plan_with(
        self, new_nodes: NewNodes, starved: Sequence[Hold], most: int
    ) -> EvictionPlan | NoEvictionPlan:
        self._destinations = Destinations(
            self._reservations,
            self._node,
            self._expected_moves,
            self._policy.assume_autoscaler,
            new_nodes,
            self._has_started,
        )
        best: EvictionPlan | NoEvictionPlan | None = None
        for hold in starved:
            attempt = self._plan_adding(hold, best.daemons if isinstance(best, EvictionPlan) else (), most)
            if best is None or isinstance(attempt, EvictionPlan):
                best = attempt
        assert best is not None
        return best

    def _plan_adding(self, hold: Hold, chosen: tuple[Hold, ...], most: int) -> EvictionPlan | NoEvictionPlan:
        """Plan for one more daemon, together with those already chosen."""
        if objection := disruption_objection(
            self._reservations, self._scope, self._node, hold, allow_growth=self._policy.allow_growth
        ):
            return NoEvictionPlan(objection)
        daemons = (*chosen, hold)
        plan = self._choose_victims(daemons, most) if self._policy.evict else EvictionPlan(daemons, (), {})
        if isinstance(plan, EvictionPlan) and (untrusted := self._untrusted_beneficiary(plan)):
            return NoEvictionPlan(
                f"the DaemonSet {untrusted.daemon.key} would take the room first, "
                "and its namespace is not trusted"
            )
        return plan

    def _untrusted_beneficiary(self, plan: EvictionPlan) -> Hold | None:
        """Return an untrusted DaemonSet that would get the freed room in place of the plan's daemons."""
        if self._policy.evict:
            after = self._reservations.of(self._node, plan.victims)
            displaced = {hold.daemon.key for hold in after.unfit} & {hold.daemon.key for hold in plan.daemons}
            first = after.holds if displaced else ()
        else:
            # It is not known which pods will end, so assume that just enough room comes free.
            wanted = plan.daemons[-1]
            free = larger(self._room.free, wanted.delta)
            first = tuple(
                hold
                for hold in self._reservations.of(self._node).unfit
                if hold.daemon.rank < wanted.daemon.rank and not shortfall(hold.delta, free)
            )
        return next((hold for hold in first if not self._scope.trusts(hold.daemon.daemonset.namespace)), None)

    def _choose_victims(self, daemons: tuple[Hold, ...], most: int) -> EvictionPlan | NoEvictionPlan:
        """Return the fewest evictions, at most `most`, that let these daemons fit, or why none do."""
        priority = min(hold.requirements.priority for hold in daemons)
        # Prefer a pod that is not Ready, because it serves nobody, and then the newest.
        workloads = active_workloads(self._reservations.cluster, self._node)
        workloads.sort(key=lambda pod: (pod.ready, -pod.created, pod.key))
        protected = {pod.key: why for pod in workloads if (why := self._why_not_evictable(pod, priority))}
        ports = [port for hold in daemons for port in hold.requirements.ports]
        required, candidates = [], []
        for pod in workloads:
            if clashing_ports(ports, pod.requirements.ports):
                if why := protected.get(pod.key):
                    return NoEvictionPlan(f"the pod {pod.key} has the daemon's host port, and {why}")
                required.append(pod)
            elif pod.key not in protected:
                candidates.append(pod)

        need = resources_to_free(self._reservations, self._room, daemons)
        found = smallest_victim_set(
            need,
            required,
            candidates,
            most,
            allowed=lambda pods: not self._budgets.objection(pods),
            enough=lambda pods: (
                self._destinations.moves(pods) is not None
                and fit_without(self._reservations, self._scope, self._node, daemons, pods)
            ),
        )
        if found.pods is not None:
            # Evict pods with a disruption budget first: if that is refused, no other was evicted in vain.
            victims = sorted(found.pods, key=lambda pod: not self._budgets.charged_for(pod))
            return EvictionPlan(daemons, tuple(victims), self._destinations.moves(victims) or {})
        if not found.exhaustive:
            return NoEvictionPlan(
                f"the search for pods that free {describe_resources(need)} reached its limit"
            )
        return NoEvictionPlan(_why_no_set(need, [*required, *candidates], protected, most))

    def _why_not_evictable(self, pod: Pod, daemon_priority: int) -> str | None:
        """Return why the pod must stay, in words that follow its name, or None if it may be evicted."""
        if blocker := eviction_blocker(pod, self._now, self._policy.waived):
            return blocker.value
        if not self._scope.covers_workload(self._reservations.cluster, pod):
            return "is exempt"
        if pod.requirements.priority > daemon_priority:
            return "outranks the daemon"
        if not untolerated((CORDON,), pod.requirements.tolerations):
            return "tolerates the cordon, so it could come straight back"
        if replicaset := self._reservations.cluster.owner_of(pod, REPLICASET):
            if replicaset.template.node_name:
                return "has a template that names its node, so its replacement could go nowhere else"
            if (failure := replicaset.condition(REPLICA_FAILURE)) and failure.holds:
                return "would not be replaced, since its ReplicaSet cannot create pods"
        if self._policy.only_victims is not None and pod.uid not in self._policy.only_victims:
            return "was not in the list of pods to evict"
        if objection := self._budgets.objection([pod]):
            return objection
        if self._destinations.moves([pod]) is None:
            return "fits on no other node, and has no autoscaler to turn to"
        return None


def _why_no_set(need: Resources, movable: Sequence[Pod], protected: dict[str, str], most: int) -> str:
    """Explain why no set of pods will do, with an example pod for each common reason in `protected`."""
    wanted = describe_resources(need) if need else "the daemon's host port"
    if shortfall(need, total(pod.requirements.requests for pod in movable)):
        summary = f"the pods that may be moved do not free {wanted}"
    else:
        summary = (
            f"no set of at most {most} pods frees {wanted} for the daemon, "
            "keeps within the disruption budgets and fits elsewhere"
        )
    examples = {why: key for key, why in sorted(protected.items(), reverse=True)}
    reasons = [
        f"{examples[why]} {why}" + (f" (and {count - 1} more)" if count > 1 else "")
        for why, count in Counter(protected.values()).most_common(_MOST_REASONS)
    ]
    return "; ".join((summary, *reasons))
