"""Decides whether a node lacks a daemon, and names the cause.

This is the one classifier behind `check`, the DaemonSet conditions, the metrics and the alerts. Each of
those decides for itself how long a daemon may be missing before it says so.

A daemon is a DaemonSet's pod, and a cause is the fixed name that users see for its absence, such as
`room-taken`. "Room" is the resources and host ports that the pod needs. A late label is one that a node gets
some time after it joins.
"""

from collections.abc import Collection
from enum import Enum
from typing import NamedTuple

from everynode.model.causes import Cause
from everynode.model.daemonsets import DaemonSet
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement import node_health
from everynode.placement.daemon_coverage import (
    RunsNowhere,
    is_barred_by_mistake,
    is_expected,
    keeps_its_pod,
    permanent_barring_taints,
)
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.placement.filters import Filters
from everynode.placement.node_shortfall import can_preempt, shortfall_for
from everynode.placement.pod_health import POD_GRACE, is_serving, pod_health
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.room_causes import RoomCause, why_no_room
from everynode.placement.unsupported import unsupported_feature


class Obstacle(Enum):
    """What keeps the daemon from running. This is finer than the cause."""

    EXCLUDED = "the template rules the node out"
    VIRTUAL_NODE = "the node can never run a daemon"
    NODE_NOT_READY = "the node is not Ready"
    NODE_NOT_INITIALIZED = "the node has a startup taint, or lacks a label that it should get"
    REFUSED = "the API server refuses to create the pod"
    NOT_CREATED = "there is no pod, for no known reason"
    NO_ROOM = "the pod does not fit"
    MUST_PREEMPT = "the pod fits only if the scheduler preempts others"
    NOMINATED = "the free room is promised to pods of higher priority"
    TERMINATING = "a terminating pod is in the way"
    NOT_SCHEDULED = "the pod is pending, for no reason that we can prove"
    POD_NOT_SERVING = "the pod is bound, but it is not Ready or keeps crashing"


class MissingDaemon(NamedTuple):
    """Why one node has no working pod of one DaemonSet."""

    cause: Cause
    obstacle: Obstacle
    desired: bool = True
    """Whether the DaemonSet controller counts the node in desiredNumberScheduled."""
    pod: Pod | None = None
    """The pod that the obstacle is about."""
    room: RoomCause | None = None
    """For NO_ROOM and MUST_PREEMPT."""
    preemptors: tuple[Pod, ...] = ()
    """For NOMINATED."""


class DaemonClassifier:
    """Classifies nodes for one DaemonSet at one moment.

    `nowhere` is the result of `runs_nowhere`, which looks at every node and so is worth keeping. `refused`
    says that the API server is refusing to create the DaemonSet's pods.
    """

    def __init__(
        self,
        reservations: ReservationCache,
        daemonset: DaemonSet,
        now: Instant,
        nowhere: RunsNowhere | None,
        refused: bool,
    ) -> None:
        self._reservations, self._cluster = reservations, reservations.cluster
        self._daemonset = daemonset
        self._now = now
        self._nowhere = nowhere
        self._refused = refused

    def classify(self, node: Node) -> MissingDaemon | None:
        """Return why the node lacks the daemon, or None if it has a working pod or needs none."""
        if self._daemonset.deleted is not None or node_health.is_leaving(self._cluster, node, self._now):
            return None
        pods = self._cluster.daemon_pods(self._daemonset, node.name)
        if eligibility(self._daemonset, node) is Eligibility.RUN:
            return self._on_desired_node(node, pods)
        if (
            not node.virtual
            and eligibility(self._daemonset, self._reservations.as_initialized(node)) is Eligibility.RUN
        ):
            return self._on_uninitialized_node(node, pods)
        if cause := self._why_excluded(node):
            return MissingDaemon(cause, Obstacle.EXCLUDED, desired=False)
        return self._kept_but_failing(node, pods)

    def next_change(self, node: Node) -> Instant | None:
        """Return the next time at which the node's classification may change although no object does."""
        times = [node_health.shutdown_deadline(node)]
        if node_health.is_unready(node) or node.taints:
            times.append(node.created + node_health.NODE_START)
        pods = self._cluster.daemon_pods(self._daemonset, node.name)
        for pod in pods:
            if pod.node and (pod.last_restarts or not pod.ready):
                health = pod_health(pod, self._now)
                times += health.recovers_at, health.expected_by
        if not any(pod.node and pod.active for pod in pods):
            terminating = self._cluster.node_info(node.name).terminating.values()
            times += (pod.deleted + POD_GRACE for pod in (*terminating, *pods) if pod.deleted is not None)
        return min((when for when in times if when is not None and when > self._now), default=None)

    def _why_excluded(self, node: Node) -> Cause | None:
        """Return a cause if the template rules out a node that evidently should run the daemon."""
        daemonset = self._daemonset
        kept = keeps_its_pod(self._cluster, daemonset, node)
        covered = kept and not self._has_old_pod(node)
        if not covered and is_expected(daemonset, node) and not is_being_removed(node):
            # A node that is still starting may yet get the label, or lose the taint.
            initializing = (
                node_health.is_unready(node) or self._reservations.as_initialized(node).taints != node.taints
            )
            if not (initializing and node_health.is_starting(self._cluster, node, self._now)):
                return Cause.EXPECTED_BUT_EXCLUDED
        if self._nowhere is not None and node.name in self._nowhere.nodes:
            return self._nowhere.cause
        if kept or node_health.is_unready(node) or node_health.is_unreachable(node):
            return None
        mistaken = is_barred_by_mistake(
            daemonset, permanent_barring_taints(self._reservations, daemonset, node)
        )
        return Cause.BARRED_BY_TAINT if mistaken else None

    def _has_old_pod(self, node: Node) -> bool:
        """Return whether the ControllerRevisions show that the daemon's pod on the node is out of date."""
        current = self._reservations.daemon(self._daemonset).update_revision
        pods = self._cluster.daemon_pods(self._daemonset, node.name)
        return bool(current.hashes) and not any(pod.active and current.covers(pod) for pod in pods)

    def _kept_but_failing(self, node: Node, pods: Collection[Pod]) -> MissingDaemon | None:
        """Classify a pod that was there before the node's NoSchedule taint, if it has an evident fault."""
        if not keeps_its_pod(self._cluster, self._daemonset, node) or not node.ready:
            return None
        pod = next(each for each in pods if each.active and each.node)
        if pod_health(pod, self._now).fault is None:
            return None
        return MissingDaemon(Cause.POD_FAILING, Obstacle.POD_NOT_SERVING, desired=False, pod=pod)

    def _on_uninitialized_node(self, node: Node, pods: Collection[Pod]) -> MissingDaemon | None:
        """Classify a node that only a temporary taint or a late label keeps the daemon from."""
        down = node_health.is_down(self._cluster, node, self._now)
        if not down and any(pod.ready and pod.active for pod in pods):
            return None
        unready = node_health.is_unreachable(node) or node_health.is_unready(node)
        obstacle = Obstacle.NODE_NOT_READY if unready else Obstacle.NODE_NOT_INITIALIZED
        return MissingDaemon(Cause.NODE_UNUSABLE, obstacle, desired=False)

    def _on_desired_node(self, node: Node, pods: Collection[Pod]) -> MissingDaemon | None:
        """Classify a node that the DaemonSet controller counts in desiredNumberScheduled."""
        if node.virtual:
            return MissingDaemon(Cause.NODE_UNUSABLE, Obstacle.VIRTUAL_NODE)
        if node_health.is_unreachable(node):
            return _NODE_NOT_READY
        if any(is_serving(pod, self._now) for pod in pods):
            down = not node.ready and node_health.is_down(self._cluster, node, self._now)
            return _NODE_NOT_READY if down else None
        current = self._reservations.daemon(self._daemonset).update_revision
        active = (pod for pod in pods if pod.active)
        pod = min(active, key=lambda each: (not current.covers(each), each.name), default=None)
        if pod is None or not pod.node:
            return self._without_bound_pod(node, pod, [each for each in pods if not each.active])
        # A failing network daemon is why its node is not Ready, so the pod's own fault comes first.
        if node_health.is_unready(node) and pod_health(pod, self._now).fault is None:
            return _NODE_NOT_READY
        return MissingDaemon(Cause.POD_FAILING, Obstacle.POD_NOT_SERVING, pod=pod)

    def _without_bound_pod(self, node: Node, pending: Pod | None, inactive: list[Pod]) -> MissingDaemon:
        """Classify a node on which the DaemonSet has at most a pending pod and finished or deleted ones."""
        if pending is None and not inactive and self._refused:
            return MissingDaemon(Cause.CREATE_REFUSED, Obstacle.REFUSED)
        shortage = shortfall_for(self._reservations, self._daemonset, node)
        if shortage is not None and not can_preempt(shortage):
            room = why_no_room(self._reservations, shortage)
            return MissingDaemon(room.cause, Obstacle.NO_ROOM, pod=pending, room=room)
        if node_health.is_unready(node):
            return _NODE_NOT_READY
        if pending is None:
            return self._without_active_pod(inactive)
        if preemptors := self._nominated_preemptors(node, pending):
            return MissingDaemon(Cause.OUTRANKED, Obstacle.NOMINATED, pod=pending, preemptors=preemptors)
        terminating = self._cluster.node_info(node.name).terminating.values()
        can_judge = not unsupported_feature(pending.requirements, self._cluster, node)
        if terminating and can_judge and Filters(self._cluster, pending).run(node):
            return self._behind(max(terminating, key=lambda each: (each.deleted or 0.0, each.key)))
        if shortage is not None:
            room = why_no_room(self._reservations, shortage)
            return MissingDaemon(room.cause, Obstacle.MUST_PREEMPT, pod=pending, room=room)
        return MissingDaemon(Cause.UNKNOWN, Obstacle.NOT_SCHEDULED, pod=pending)

    def _without_active_pod(self, inactive: list[Pod]) -> MissingDaemon:
        for pod in sorted(inactive, key=lambda each: each.name):
            if pod.deleted is None:
                return MissingDaemon(Cause.POD_FAILING, Obstacle.POD_NOT_SERVING, pod=pod)
            if not pod.terminal:
                return self._behind(pod)
        return MissingDaemon(Cause.UNKNOWN, Obstacle.NOT_CREATED)

    def _behind(self, terminating: Pod) -> MissingDaemon:
        stuck = terminating.deleted is not None and self._now >= terminating.deleted + POD_GRACE
        cause = Cause.ROLLOUT_BLOCKED if stuck else Cause.UNKNOWN
        return MissingDaemon(cause, Obstacle.TERMINATING, pod=terminating)

    def _nominated_preemptors(self, node: Node, pending: Pod) -> tuple[Pod, ...]:
        """Return the pods of higher priority that have been nominated for the room that the daemon needs."""
        return tuple(
            nominee
            for nominee in self._cluster.nominees(node.name)
            if nominee.requirements.outranks(pending.requirements)
            and any(hold.pod is pending for hold in self._reservations.of(node).holds_broken_by(nominee))
        )

    def classify_surge_pod(self, node: Node, new: Pod) -> MissingDaemon:
        """Return why a new pod is pending beside an old one that still serves."""
        return self._without_bound_pod(node, new, [])


_NODE_NOT_READY = MissingDaemon(Cause.NODE_UNUSABLE, Obstacle.NODE_NOT_READY)


def missing_cause(reservations: ReservationCache, daemonset: DaemonSet, node: Node) -> Cause:
    """Return why the DaemonSet's next pod does not fit on the node, or UNKNOWN if it does fit."""
    shortage = shortfall_for(reservations, daemonset, node)
    return Cause.UNKNOWN if shortage is None else why_no_room(reservations, shortage).cause
