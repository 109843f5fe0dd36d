"""Decides whether to refuse one binding. `judge` only reads, and `record` then remembers its verdict.

This is the central rule of the guard, the webhook that keeps room on each node for DaemonSet pods. A hold is
the room kept for one daemon on one node, and a workload (a pod that is not a daemon's) is refused if it would
take it. A waiver is a reason to admit that pod anyway. The ledger lists the admitted bindings that the watch
has not shown yet, and only the leading replica has all of them.

`judge` takes these steps, and the first verdict stands:

1. Refuse a pod that no longer fits because the guard has itself bound a daemon's pod to the node.
2. Admit the pod of a trusted DaemonSet.
3. Refuse a workload while a new node waits for a daemon to be Ready ("hold until Ready").
4. Refuse a workload that would take held room, unless a waiver applies.
5. If the node's pods cannot be counted for sure, and it holds room or has just had a daemon's pod bound,
   refuse the workload as "unverified". Waivers apply here too.

A `view` is the node with its pods. It is `exact` if it includes the whole ledger. A "placeholder" stands in
for a pod whose requests could not be read in time.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.hold_expiry import hold_id, paused_until
from everynode.controllers.guard.core.holds import HoldPolicy
from everynode.controllers.guard.core.local_volumes import LocalVolumes
from everynode.controllers.guard.core.node_view import ReviewedNode, as_the_kubelet_counts, is_placeholder
from everynode.controllers.guard.core.overcommit import OvercommitCheck
from everynode.controllers.guard.core.readiness import ReadinessPolicy, may_be_needed_by
from everynode.model.daemonsets import DaemonSet
from everynode.model.nodes import Node, pool_of
from everynode.model.pods import Pod
from everynode.model.quantities import minus, shortfall, total
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold, NodeReservations
from everynode.placement.unsupported import unsupported_feature
from everynode.reconcile.actions import EventSpec

UNDERSIZED_NODES = 3
"""A pod is admitted after this many nodes of one pool have been too small for it and the daemons together."""


class Waiver(StrEnum):
    """Why a binding was admitted although it takes a daemon's room, or although we could not tell."""

    NOT_HELD = "not-held"
    """The room is reserved for a daemon that the guard does not hold it for."""
    EXEMPT = "exempt"
    """The pod is outside the guard's scope."""
    LOCAL_VOLUME = "local-volume"
    """A volume may tie the pod to this node."""
    UNSUPPORTED = "unsupported"
    """The pod uses a scheduling feature that the guard cannot judge."""
    OUTRANKED = "outranked"
    """The pod could preempt the daemon anyway."""
    HOLD_EXPIRED = "hold-expired"
    DELAYED_ENOUGH = "delayed-enough"
    """Refusals have already cost the pod twice `--max-hold`."""
    LAUNCH_LOOP = "launch-loop"
    """An autoscaler keeps launching nodes that are too small for both the pod and the daemons."""
    UNKNOWN = "unknown"
    """The guard knew too little of the pod or the node to judge."""
    ERROR = "error"


class RefusalReason(StrEnum):
    """Why a binding was refused. The value is the `reason` label of the refusals metric."""

    HELD = "held"
    """The pod would take room that is held for a daemon."""
    OVERCOMMIT = "overcommit"
    """The pod would no longer fit, because the guard has bound a daemon's pod."""
    NOT_READY = "not-ready"
    """The node is new, and a daemon that it waits for is not Ready."""
    UNVERIFIED = "unverified"
    """The node holds room for a daemon, and this replica cannot tell whether the pod would take it."""


@dataclass(frozen=True, slots=True)
class Admit:
    """The verdict that lets a binding through."""

    waiver: Waiver | None = None


@dataclass(frozen=True, slots=True)
class Refuse:
    """The verdict that denies a binding. The scheduler will try the pod again."""

    reason: RefusalReason
    message: str
    holds: Sequence[Hold] = ()
    """The holds whose timers this refusal starts."""
    awaited: Sequence[DaemonSet] = ()
    """The DaemonSets that must be Ready on the node first."""
    undersized: bool = False
    """True if the pod could not fit beside the daemons even if the node had no other workload."""


Verdict = Admit | Refuse


class Reviewer:
    """Applies three rules in order: no overcommit, hold until Ready, and held room."""

    def __init__(self, holds: HoldPolicy, readiness: ReadinessPolicy, volumes: LocalVolumes) -> None:
        self.overcommit = OvercommitCheck(holds.reservations.cluster, holds.state)
        self._holds, self._readiness, self._volumes = holds, readiness, volumes
        self._cluster, self._scope, self._state = holds.reservations.cluster, holds.scope, holds.state

    def judge(self, pod: Pod, view: ReviewedNode, now: Instant) -> Verdict:
        """Return whether to admit or refuse the pod's binding to this node. It changes no state."""
        if self.overcommit.is_violated_by(pod, view, now):
            return Refuse(RefusalReason.OVERCOMMIT, events.overcommit_refusal(view.node))
        return self.judge_holds(pod, view, now)

    def judge_during_pause(self, pod: Pod, view: ReviewedNode, now: Instant) -> Verdict:
        """While everynode is paused, refuse only a pod that collides with a binding the guard just sent."""
        if self.overcommit.has_just_bound(view.node, now) and view.overflows(pod):
            return Refuse(RefusalReason.OVERCOMMIT, events.overcommit_refusal(view.node))
        return Admit()

    def judge_unknown_node(self, pod: Pod, name: str, now: Instant) -> Verdict:
        """Judge a binding to a node that is too new for our healthy watch, and so has none of its daemons."""
        protects = any(map(self._scope.covers_daemonset, self._cluster.daemonsets.values()))
        if (
            not protects
            or self._is_trusted_daemon(pod)
            or self._exemption(pod, None)
            or self._has_waited_enough(pod, now)
        ):
            return Admit(Waiver.UNKNOWN)
        return Refuse(RefusalReason.UNVERIFIED, events.unverified_refusal(name))

    def judge_holds(self, pod: Pod, view: ReviewedNode, now: Instant) -> Verdict:
        """Apply hold until Ready, and then held room. In a dry run, the pod is already on the node."""
        if self._is_trusted_daemon(pod):
            return Admit()
        awaited = [each for each in self._readiness.awaited(view, now) if not may_be_needed_by(pod, each)]
        if awaited and not self._exemption(pod, view.node):
            return Refuse(
                RefusalReason.NOT_READY, events.not_ready_refusal(view.node, awaited), awaited=awaited
            )

        # If the pod already counts on the node, as when a binding is retried, leave it out of the room.
        own_entry = view.entries_of(pod)
        room = self._holds.held_on(view, now, own_entry)
        verdict = self._judge_room(pod, view, room, now)
        if verdict != Admit():
            return verdict
        if refusal := self._refusal_in_doubt(pod, view, room, now):
            return refusal
        if is_placeholder(pod):
            return Admit(Waiver.UNKNOWN)
        # The pod is admitted. Note whether it takes room that is reserved but not held, for the metrics.
        takes_room = self._holds.all_reservations(view, own_entry).holds_broken_by(pod)
        return Admit(Waiver.NOT_HELD if takes_room else None)

    def contradicts_cache(self, pod: Pod, view: ReviewedNode, now: Instant) -> bool:
        """Return True if our cache is probably stale: the scheduler chose this node, but we see it as full.

        The deletion that we have missed may be that of a daemon's pod.
        """
        if self.overcommit.has_recently_bound(view.node, now) or not self._holds.reservations.eligible(
            view.node
        ):
            return False
        return view.overflows(pod)

    def record(
        self, pod: Pod, name: str, view: ReviewedNode | None, verdict: Verdict, now: Instant
    ) -> list[EventSpec]:
        """Remember the verdict, and return its Events.

        Call it right after judging, with no `await` between.
        """
        if isinstance(verdict, Admit):
            self._state.note_admission(pod, name, now)
            broke_loop = verdict.waiver is Waiver.LAUNCH_LOOP
            return [events.launch_loop_broken(pod, view.node)] if view and broke_loop else []
        if verdict.reason is not RefusalReason.NOT_READY:
            self._state.note_refusal(pod, name, now)
        return self._start_holds(pod, view.node, verdict, now) if view else []

    def _judge_room(self, pod: Pod, view: ReviewedNode, room: NodeReservations, now: Instant) -> Verdict:
        """Refuse a pod that takes held room, unless a waiver applies to it."""
        if not room.holds or not room.holds_broken_by(pod, room.holds):
            return Admit()
        if waiver := self._exemption(pod, view.node):
            return Admit(waiver)
        # Refusing a pod that can preempt the daemon would only start an eviction loop.
        holds = [hold for hold in room.holds if not pod.requirements.outranks(hold.requirements)]
        if not room.holds_broken_by(pod, holds):
            return Admit(Waiver.OUTRANKED)
        holds = self._unexpired(holds, view.node, now)
        if not (broken := room.holds_broken_by(pod, holds)):
            return Admit(Waiver.HOLD_EXPIRED)
        if self._has_waited_enough(pod, now):
            return Admit(Waiver.DELAYED_ENOUGH)
        undersized = _is_undersized(pod, view, holds)
        others = self._state.undersized_nodes.get(_launch_of(pod, view.node), {}).keys() - {view.node.uid}
        if undersized and len(others) >= UNDERSIZED_NODES:
            return Admit(Waiver.LAUNCH_LOOP)
        return Refuse(
            RefusalReason.HELD, events.hold_refusal(view.node, broken), broken, undersized=undersized
        )

    def _refusal_in_doubt(
        self, pod: Pod, view: ReviewedNode, room: NodeReservations, now: Instant
    ) -> Verdict | None:
        """Refuse every workload on a node that holds room, if we cannot count the pods being bound to it.

        No pod can then take held room, so this is safe even on a replica that lacks the leader's ledger.
        """
        # Only a daemon that is missing, or whose next pod is larger (`delta`), needs any room.
        needed = [hold for hold in room.holds if hold.missing or hold.delta]
        recently_bound = self.overcommit.has_recently_bound(view.node, now)
        # An admitted daemon pod may be the leader's own binding, or may have come and gone unseen.
        recently_bound = recently_bound or (not view.exact and view.has_assumed_daemon)
        if not needed and not recently_bound:
            return None
        if view.exact and not is_placeholder(pod) and not view.has_unknown_pods:
            return None
        holds = [hold for hold in needed if not pod.requirements.outranks(hold.requirements)]
        holds = self._unexpired(holds, view.node, now)
        waived = self._exemption(pod, view.node) or self._has_waited_enough(pod, now)
        if waived or not (holds or recently_bound):
            return Admit(Waiver.UNKNOWN)
        message = (
            events.hold_refusal(view.node, holds) if holds else events.unverified_refusal(view.node.name)
        )
        return Refuse(RefusalReason.UNVERIFIED, message, holds)

    def _is_trusted_daemon(self, pod: Pod) -> bool:
        """Return True for a trusted DaemonSet's pod. Any other daemon's pod is judged as a workload."""
        return pod.is_daemon and self._scope.trusts(pod.namespace)

    def _exemption(self, pod: Pod, node: Node | None) -> Waiver | None:
        if not self._scope.covers_workload(self._cluster, pod):
            return Waiver.EXEMPT
        # The scheduler may already have allocated the pod's devices here, or have bound the rest of its gang.
        if unsupported_feature(pod.requirements, self._cluster, node):
            return Waiver.UNSUPPORTED
        return Waiver.LOCAL_VOLUME if pod.claims and self._volumes.may_be_tied(pod) else None

    def _has_waited_enough(self, pod: Pod, now: Instant) -> bool:
        return self._state.delay(pod, now) >= 2 * self._state.timers.max_hold

    def _unexpired(self, holds: Sequence[Hold], node: Node, now: Instant) -> list[Hold]:
        return [hold for hold in holds if not self._state.timers.has_expired(node.name, hold_id(hold), now)]

    def _start_holds(self, pod: Pod, node: Node, refusal: Refuse, now: Instant) -> list[EventSpec]:
        """Start the timers of the holds that have just refused their first pod, and return their Events."""
        timers, news = self._state.timers, []
        for hold in refusal.holds:
            if timers.start(node.name, hold_id(hold), paused_until(hold, now), now):
                news += events.room_held(node, hold, timers.max_hold)
        if refusal.reason is RefusalReason.HELD:
            defended = timers.defended.setdefault(node.name, set())
            defended.update(hold.daemon.daemonset.uid for hold in refusal.holds)
        for daemonset in refusal.awaited:
            known = self._state.awaiting_ready.setdefault(node.name, set())
            if daemonset.key not in known:
                known.add(daemonset.key)
                news += events.node_held(node, daemonset, self._readiness.deadline)
        if refusal.undersized:
            nodes = self._state.undersized_nodes.setdefault(_launch_of(pod, node), {})
            if node.uid not in nodes:
                news += events.node_too_small(pod, node, UNDERSIZED_NODES)
            nodes[node.uid] = now
        return news


def _is_undersized(pod: Pod, view: ReviewedNode, holds: Sequence[Hold]) -> bool:
    """Return True if the pod would not fit beside the daemons even on a node with no other workload."""
    fixed = [other.requirements.requests for other in view.occupants if not other.is_workload]
    allocatable = as_the_kubelet_counts(view.store, view.node, pod).allocatable
    left = minus(allocatable, total((*fixed, *(hold.delta for hold in holds))))
    return bool(shortfall(pod.requirements.requests, left))


def _launch_of(pod: Pod, node: Node) -> Hashable:
    """Return a key for what an autoscaler would repeat: a node of this pool for a pod of this size."""
    return pool_of(node), frozenset(pod.requirements.requests.items())
