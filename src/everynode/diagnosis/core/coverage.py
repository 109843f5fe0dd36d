"""Judges one DaemonSet on each node.

`DaemonClassifier` says whether the daemon is missing, and why. This module reports a daemon that may still be
starting as such, and otherwise describes the cause with its evidence.

A node is AVAILABLE if a pod of the current revision serves there, and OUTDATED if only an old one does. It is
STARTING while the daemon still has time to come up, and MISSING once there is a problem to report.

A node is `desired` if the DaemonSet controller counts it, and `awaited` if the rollout cannot finish without
it. A `fatal` problem makes `everynode wait` give up. A "refusal" is the API server's rejection of a new pod.
"""

from dataclasses import replace
from functools import cached_property

from everynode.diagnosis.core import exclusions, node_findings, pod_findings
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.current_pods import CurrentPods
from everynode.diagnosis.core.findings import DaemonState, NodeCoverage, Problem
from everynode.diagnosis.core.redaction import redact_env
from everynode.diagnosis.core.refusals import (
    certain_refusal,
    has_passed,
    never_created,
    refused,
    reported_refusal,
)
from everynode.diagnosis.core.remedies import DaemonRemedies
from everynode.diagnosis.core.shortages import describe_shortages, shortages_of
from everynode.diagnosis.core.starvation import no_room, outranked_by
from everynode.diagnosis.core.wording import count, listing, quoted, with_reason
from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.requests import clashing_ports
from everynode.model.times import Instant, format_duration, format_instant
from everynode.placement.daemon_coverage import CoverageFall, coverage_fall, runs_nowhere
from everynode.placement.eligibility import Eligibility, barring_taints, eligibility
from everynode.placement.missing_daemons import DaemonClassifier, MissingDaemon, Obstacle
from everynode.placement.node_health import NODE_START
from everynode.placement.pod_health import is_serving
from everynode.placement.room_causes import RoomCause

_AVAILABLE = NodeCoverage(DaemonState.AVAILABLE)
_OUTDATED = NodeCoverage(DaemonState.OUTDATED)
_LONGEST_BACKOFF = 1000.0
"""The longest that the stock DaemonSet controller waits before it retries a refused pod, in seconds."""
_NO_SURGE = "Set maxSurge to 0 and maxUnavailable to 1 or more, so that the old pod leaves first."


def _missing(problem: Problem, why: str = "") -> NodeCoverage:
    return NodeCoverage(DaemonState.MISSING, why, problem)


def _starting(why: str) -> NodeCoverage:
    return NodeCoverage(DaemonState.STARTING, why)


class Coverage:
    """The state of one DaemonSet on the nodes of a cluster."""

    def __init__(self, context: DiagnosisContext, daemonset: DaemonSet) -> None:
        self._context = context
        self._daemonset = daemonset
        self._remedies = DaemonRemedies(context, daemonset)
        self.current = CurrentPods(context, daemonset)
        self.nowhere = runs_nowhere(context.reservations, daemonset, context.now)
        """Set if the DaemonSet runs on no node although it evidently should."""
        self._classifier = DaemonClassifier(
            context.reservations, daemonset, context.now, self.nowhere, refused=self.refusal is not None
        )

    def on(self, node: Node) -> NodeCoverage | None:
        """Return the daemon's state on the node, or None if the node is leaving or does not need it."""
        if missing := self._classifier.classify(node):
            coverage = self._without_working_pod(node, missing)
            if coverage is not None and not missing.desired:
                coverage = coverage._replace(desired=False)
        elif eligibility(self._daemonset, node) is not Eligibility.RUN or node_findings.is_leaving(
            self._context, node
        ):
            return None
        else:
            coverage = self._with_working_pod(node)
        if coverage is None or coverage is _AVAILABLE or self._is_awaited(node, coverage):
            return coverage
        # The rollout does not wait for this node, so its problem is reported but cannot fail a wait.
        problem = coverage.problem and replace(coverage.problem, fatal=False)
        return coverage._replace(awaited=False, problem=problem)

    def _is_awaited(self, node: Node, coverage: NodeCoverage) -> bool:
        """Return whether a rollout is unfinished for as long as this node lacks a current, available pod."""
        if coverage.problem is not None and coverage.problem.cause is Cause.EXPECTED_BUT_EXCLUDED:
            return True
        began = self._context.wait_began
        # A new node's pods often fail at first, for example while all its images are pulled at once.
        failing = coverage.problem is not None and coverage.problem.cause is Cause.POD_FAILING
        in_time = coverage.state is DaemonState.STARTING or (
            failing and self._context.is_recent(node.created, NODE_START)
        )
        joining = began is not None and node.created > began and in_time
        stopped = not failing and node_findings.is_drained_and_stopped(self._context, node)
        return coverage.desired and not joining and not stopped and not is_being_removed(node)

    @cached_property
    def fall(self) -> CoverageFall | None:
        """The nodes that the DaemonSet lost with the last change to its template, or None if it lost none."""
        return coverage_fall(self._context.reservations, self._daemonset)

    @cached_property
    def last_activity(self) -> Instant:
        """When the DaemonSet's controller last had work to do, or did some, as far as the objects show."""
        context, daemonset = self._context, self._daemonset
        pods = context.cluster.owned_by(POD, daemonset)
        revised = (revision.created for revision in context.revisions(daemonset))
        deleted = filter(None, (pod.deletion_requested for pod in pods))
        return max(daemonset.created, self._last_create, *revised, *deleted)

    @cached_property
    def refusal(self) -> Problem | None:
        """Why the API server refuses the DaemonSet's pods, or None if it does not or no longer does."""
        context, daemonset = self._context, self._daemonset
        if problem := reported_refusal(context, daemonset, DAEMONSET.name):
            return problem
        event = context.refusals.get(daemonset.uid)
        revised = max((revision.created for revision in context.revisions(daemonset)), default=0.0)
        # An event counts only if no pod or revision has been created since.
        latest = event is not None and event.last_seen >= max(self._last_create, revised)
        if event is not None and latest and not has_passed(context, daemonset, event.message):
            seen = f"{count(event.count, 'time')}, last at {format_instant(event.last_seen)}"
            return refused(daemonset, event.message, f"Event FailedCreate ({seen})")
        return certain_refusal(context, daemonset)

    @cached_property
    def _last_create(self) -> Instant:
        """When the DaemonSet's newest pod was created."""
        return max((pod.created for pod in self._context.cluster.owned_by(POD, self._daemonset)), default=0.0)

    def _with_working_pod(self, node: Node) -> NodeCoverage:
        """Judge a node that has a Ready pod, which may be outdated or may not have been up for long."""
        context, wait = self._context, self._daemonset.min_ready_seconds
        active = [pod for pod in context.cluster.daemon_pods(self._daemonset, node.name) if pod.active]
        available = [
            pod for pod in active if pod.available(wait, context.now) and is_serving(pod, context.now)
        ]
        if any(map(self.current.covers, available)):
            if len(active) > 1:
                return _starting("an extra pod to go")
            if not context.has_settled(active[0]):
                return _starting(f"its pod to stay up for {format_duration(context.settle)}")
            return _AVAILABLE
        if not available:
            return _starting("minReadySeconds to pass")
        if not self._daemonset.surges:
            return _OUTDATED
        coverage = self._surging(node, available[0], next(filter(self.current.covers, active), None))
        return coverage._replace(state=DaemonState.OUTDATED) if coverage.problem else coverage

    def _surging(self, node: Node, old: Pod, new: Pod | None) -> NodeCoverage:
        """Judge the new pod that an update with maxSurge puts beside an old one that still serves."""
        if new is not None and new.node:
            return self._bound(new)
        needs = (new or self._context.reservations.daemon(self._daemonset)).requirements
        if ports := clashing_ports(needs.ports, old.requirements.ports):
            held = f"Pod {old.name} holds host port {listing([str(port) for port in ports])}."
            summary = (
                "The update is deadlocked: each new pod needs a host port that its old pod keeps until then."
            )
            proof = f"With maxSurge {self._daemonset.max_surge}, an old pod stays until the new is available."
            return _missing(Problem(Cause.ROLLOUT_BLOCKED, summary, held, _NO_SURGE, evidence=(proof,)))
        if new is None:
            return _missing(self._remedies.for_refusal(self.refusal)) if self.refusal else _OUTDATED
        missing = self._classifier.classify_surge_pod(node, new)
        if missing.obstacle is Obstacle.NO_ROOM and missing.room and missing.room.shortage.short:
            shortages = shortages_of(missing.room.shortage)
            summary = "The update surges, and the node has no room for the new pod beside the old one."
            detail = f"It {describe_shortages(shortages)}."
            return _missing(Problem(Cause.ROLLOUT_BLOCKED, summary, detail, _NO_SURGE, shortages=shortages))
        return self._without_working_pod(node, missing) or _OUTDATED

    def _without_working_pod(self, node: Node, missing: MissingDaemon) -> NodeCoverage | None:
        """Return STARTING if the daemon still has time to start, and otherwise its problem."""
        context = self._context
        match missing:
            case MissingDaemon(obstacle=Obstacle.EXCLUDED):
                return self._excluded(node, missing.cause)
            case MissingDaemon(obstacle=Obstacle.VIRTUAL_NODE):
                return _missing(node_findings.virtual_node(node))
            case MissingDaemon(obstacle=Obstacle.NODE_NOT_READY | Obstacle.NODE_NOT_INITIALIZED):
                return self._on_unusable_node(node, missing.obstacle)
            case MissingDaemon(obstacle=Obstacle.REFUSED) if self.refusal:
                return _missing(self._remedies.for_refusal(self.refusal))
            case MissingDaemon(obstacle=Obstacle.POD_NOT_SERVING, pod=Pod() as pod):
                return self._bound(pod)
            case MissingDaemon(obstacle=Obstacle.MUST_PREEMPT, pod=Pod() as pod) if context.is_recent(
                pod.created
            ):
                return _starting("its pod to preempt others")
            case MissingDaemon(room=RoomCause() as room):
                return _missing(self._no_room(node, room))
            case MissingDaemon(obstacle=Obstacle.NOMINATED, pod=Pod() as pod):
                problem = outranked_by(missing.preemptors, pod.requirements.priority)
                detail = "The free room is promised to a pod that preempted for it."
                return _missing(replace(problem, detail=detail))
            case MissingDaemon(obstacle=Obstacle.TERMINATING, pod=Pod() as pod):
                if missing.cause is Cause.ROLLOUT_BLOCKED:
                    return _missing(pod_findings.stuck_terminating(context, pod))
                return _starting("a terminating pod to go")
            case MissingDaemon(obstacle=Obstacle.NOT_SCHEDULED, pod=Pod() as pod):
                why = with_reason("its pod to be scheduled", [pod_findings.scheduler_message(pod)])
                if context.is_recent(pod.created):
                    return _starting(why)
                return _missing(pod_findings.not_scheduled(context, pod), why)
        return self._not_created(node)

    def _excluded(self, node: Node, cause: Cause) -> NodeCoverage | None:
        if cause is Cause.EXPECTED_BUT_EXCLUDED:
            began = self._context.wait_began
            if began is not None and node.created > began and node_findings.is_starting(self._context, node):
                return _starting("the node to finish starting")
            return _missing(exclusions.expected_but_excluded(self._context, self._daemonset, node, self.fall))
        if cause is Cause.BARRED_BY_TAINT:
            return _missing(exclusions.barred_by_taint(self._context, self._daemonset, node))
        return None  # The DaemonSet runs nowhere, which is reported once for all nodes.

    def _on_unusable_node(self, node: Node, obstacle: Obstacle) -> NodeCoverage:
        context = self._context
        if node_findings.is_starting(context, node):
            return _starting("the node to finish starting")
        if obstacle is Obstacle.NODE_NOT_READY:
            return _missing(node_findings.node_down(context, node))
        return _missing(
            node_findings.node_never_started(context, node, barring_taints(self._daemonset, node))
        )

    def _bound(self, pod: Pod) -> NodeCoverage:
        """Judge a pod that is on its node, and is not available or keeps crashing."""
        context, daemonset = self._context, self._daemonset
        problem = pod_findings.pod_problem(context, pod, daemonset)
        if pod.ready and problem is None:
            return _starting("minReadySeconds to pass")
        why = with_reason("its pod to become Ready", [pod_findings.startup_progress(context, pod, daemonset)])
        if problem is None:
            return _starting(why)
        if not self.current.covers(pod):
            # The update will replace this pod, and may well fix the fault.
            return _missing(replace(problem, fatal=False), "an old pod to be replaced")
        return _missing(self._remedies.for_failing_pod(problem)) if problem.fatal else _missing(problem, why)

    def _no_room(self, node: Node, room: RoomCause) -> Problem:
        """Return the problem of a full node, with what happened to the daemon's earlier pods there."""
        problem = self._remedies.for_lack_of_room(no_room(self._context, room), room)
        history = []
        for pod in self._context.cluster.daemon_pods(self._daemonset, node.name):
            if pod.terminal and pod.message:
                history.append(pod_findings.describe_ending(pod, self._daemonset))
            elif pod.disruption and not pod.active:
                history.append(f"Its pod {pod.name} was disrupted: {quoted(pod.disruption.message)}")
        return replace(problem, evidence=(*problem.evidence, *history))

    def _not_created(self, node: Node) -> NodeCoverage:
        context, daemonset = self._context, self._daemonset
        since, why = max(node.created, self.last_activity), "its pod to be created"
        if context.is_recent(since):
            return _starting(why)
        earlier = []
        if event := context.refusals.get(daemonset.uid):
            retrying = context.is_recent(event.last_seen, _LONGEST_BACKOFF)
            if retrying and has_passed(context, daemonset, event.message):
                return _starting("its controller to try again, now that what refused its pods is put right")
            when = format_instant(event.last_seen)
            earlier.append(f"A create was refused at {when}: {redact_env(event.message, daemonset)}")
        problem = never_created(context, daemonset, DAEMONSET.name, since, *earlier)
        return _missing(self._remedies.for_refusal(problem), why)
