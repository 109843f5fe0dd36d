"""Judges a StatefulSet by its pods, one for each ordinal.

The verdict is DEGRADED if there is a problem, PAUSED if an OnDelete update waits for someone to delete pods,
PROGRESSING if it waits for anything else, and otherwise HEALTHY. A `fatal` problem makes `everynode wait`
give up.
"""

from collections.abc import Iterator
from dataclasses import replace

from everynode.diagnosis.core import node_findings, pod_findings
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Assessment, Finding, Problem, Subject, Verdict
from everynode.diagnosis.core.refusals import certain_refusal, has_passed, never_created, refused
from everynode.diagnosis.core.statuses import cannot_judge
from everynode.diagnosis.core.wording import count, kubectl, with_reason
from everynode.model.causes import Cause
from everynode.model.daemonsets import REVISION_HASH
from everynode.model.events import STATEFULSET_EVENT
from everynode.model.pods import POD, Pod
from everynode.model.replicated import STATEFULSET, StatefulSet
from everynode.model.times import Instant, format_duration
from everynode.placement.pod_health import POD_GRACE, is_serving
from everynode.reconcile.deployment_rollout import is_observed
from everynode.reconcile.pod_control import FAILED_CREATE


def assess_statefulset(context: DiagnosisContext, statefulset: StatefulSet) -> Assessment:
    """Return the verdict and the findings for one StatefulSet."""
    named = STATEFULSET.name, statefulset.namespace, statefulset.name
    if statefulset.deleted is not None:
        return Assessment(*named, Verdict.PROGRESSING, waiting_for="its deletion to finish")
    lacking = context.lacks(POD)
    if statefulset.reported_replicas:
        lacking = lacking or context.left_out(POD, statefulset.namespace)
    if lacking:
        return cannot_judge(Subject(*named), lacking)
    return _StatefulSetAssessor(context, statefulset).assessment()


def is_updated(statefulset: StatefulSet, pod: Pod) -> bool:
    """Return whether a pod has the revision that the StatefulSet's controller last saw as the newest."""
    return pod.labels.get(REVISION_HASH) == statefulset.update_revision


def _index_of(statefulset: StatefulSet, pod: Pod) -> int | None:
    """Return a pod's ordinal counted from zero, or None if the StatefulSet no longer wants that ordinal."""
    suffix = pod.name.removeprefix(f"{statefulset.name}-")
    if not (suffix.isascii() and suffix.isdigit() and len(suffix) <= 10):
        return None
    index = int(suffix) - statefulset.first_ordinal
    return index if 0 <= index < statefulset.replicas else None


class _StatefulSetAssessor:
    """Compares a StatefulSet's pods with what its spec asks for."""

    def __init__(self, context: DiagnosisContext, statefulset: StatefulSet) -> None:
        self._context = context
        self._statefulset = statefulset
        self._pods = list(context.cluster.owned_by(POD, statefulset))
        indexes = ((_index_of(statefulset, pod), pod) for pod in self._pods)
        self._wanted = dict(sorted((index, pod) for index, pod in indexes if index is not None))
        """The pods whose ordinals the spec asks for, by ordinal counted from zero. Others are surplus."""
        self._surplus = [pod for pod in self._pods if pod.active and _index_of(statefulset, pod) is None]
        self._absent = max(0, statefulset.replicas - len(self._wanted))
        """How many of those ordinals have no pod."""
        self._unavailable = [pod for pod in self._wanted.values() if not self._serves(pod)]
        old = {index: pod for index, pod in self._wanted.items() if not is_updated(statefulset, pod)}
        self._outdated = [pod for index, pod in old.items() if index >= statefulset.partition]
        self._held_back = len(old) - len(self._outdated)
        """How many old pods the partition keeps from updating. `_outdated` has the other old pods."""

    def assessment(self) -> Assessment:
        """Return the StatefulSet's verdict, with its counts, findings and notes."""
        statefulset, pods = self._statefulset, self._wanted.values()
        problems = list(self._problems())
        waiting_for = self._waiting_for()
        if problems:
            verdict = Verdict.DEGRADED
        elif self._awaits_deletions:
            verdict = Verdict.PAUSED
        else:
            verdict = Verdict.PROGRESSING if waiting_for else Verdict.HEALTHY
        named = STATEFULSET.name, statefulset.namespace, statefulset.name
        return Assessment(
            *named,
            verdict,
            desired=statefulset.replicas,
            available=len(pods) - len(self._unavailable),
            updated=sum(pod.active and is_updated(statefulset, pod) for pod in pods),
            rolled_out=not waiting_for and not problems,
            waiting_for=waiting_for,
            needs_a_person=self._awaits_deletions,
            findings=tuple(Finding(*named, node, problem) for node, problem in problems),
            notes=tuple(self._notes()),
        )

    def _serves(self, pod: Pod) -> bool:
        """Return whether the pod is available, is not in a crash loop, and is not on a node that is down."""
        context = self._context
        if not (pod.active and pod.available(self._statefulset.min_ready_seconds, context.now)):
            return False
        node = context.cluster.nodes.get(pod.node)
        return is_serving(pod, context.now) and (node is None or not node_findings.is_down(context, node))

    @property
    def _awaits_deletions(self) -> bool:
        """Whether the update goes on only once someone deletes old pods."""
        statefulset, at_rest = self._statefulset, not (self._absent or self._unavailable)
        return statefulset.on_delete and is_observed(statefulset) and bool(self._outdated) and at_rest

    @property
    def _last_change(self) -> Instant:
        """When a pod was last created, became available, or was due to have gone."""
        wait = self._statefulset.min_ready_seconds
        available = (pod.ready_since + wait for pod in self._pods if pod.ready_since is not None)
        others = (time for pod in self._pods for time in (pod.created, pod.deleted) if time is not None)
        return max([self._statefulset.created, *available, *others])

    def _notes(self) -> Iterator[str]:
        statefulset = self._statefulset
        if self._held_back and is_observed(statefulset):
            yield (
                f"StatefulSet {statefulset.key} has partition {statefulset.partition}, which keeps "
                f"{count(self._held_back, 'pod')} on an older revision."
            )

    def _problems(self) -> Iterator[tuple[str | None, Problem]]:
        """Yield each problem with the name of its node, if it has one."""
        for pod in self._unavailable:
            if problem := self._problem_of(pod):
                yield pod.node or None, problem
        # Under OrderedReady, the controller creates nothing while an earlier pod is unavailable.
        held_up = self._statefulset.ordered and self._unavailable
        if self._absent and not held_up and (problem := self._why_absent()):
            yield None, problem

    def _problem_of(self, pod: Pod) -> Problem | None:
        """Return the problem of an unavailable pod, or None if it may only need more time."""
        context, statefulset = self._context, self._statefulset
        node = context.cluster.nodes.get(pod.node)
        if node is not None and node_findings.is_down(context, node):
            return None if node_findings.is_leaving(context, node) else node_findings.node_down(context, node)
        if pod.deleted is not None:
            return None if context.is_recent(pod.deleted) else pod_findings.stuck_terminating(context, pod)
        if pod.node:
            problem = pod_findings.pod_problem(context, pod, statefulset)
        else:
            problem = None if context.is_recent(pod.created) else pod_findings.not_scheduled(context, pod)
        if problem is None or pod not in self._outdated or statefulset.on_delete or pod.terminal:
            return problem
        lasting = problem.fatal or not context.is_recent(pod.unready_since or pod.created)
        if statefulset.ordered and not pod.ready and lasting and is_observed(statefulset):
            return _blocks_update(pod, problem)
        # The update will replace this pod, and may well fix the fault.
        return replace(problem, fatal=False)

    def _why_absent(self) -> Problem | None:
        """Return why a pod has not been created, or None if that may be only a matter of time."""
        context, statefulset = self._context, self._statefulset
        last_create = max((pod.created for pod in self._pods), default=0.0)
        events = [
            event
            for event in context.cluster.table(STATEFULSET_EVENT).values()
            if event.about.uid == statefulset.uid
            and event.reason == FAILED_CREATE
            and event.last_seen >= last_create
        ]
        event = max(events, key=lambda each: each.last_seen, default=None)
        if event is not None and not has_passed(context, statefulset, event.message):
            return refused(statefulset, event.message, f"Event {FAILED_CREATE}")
        if problem := certain_refusal(context, statefulset):
            return problem
        since = self._last_change
        if context.is_recent(since) or 0 < statefulset.observed_generation < statefulset.generation:
            return None
        return never_created(context, statefulset, STATEFULSET.name, since)

    def _waiting_for(self) -> str:
        """Return the words that complete "waiting for ...", or nothing if it has rolled out."""
        context, statefulset = self._context, self._statefulset
        if not is_observed(statefulset):
            return f"its controller to see generation {statefulset.generation}"
        if self._unavailable:
            return self._waiting_for_pod(self._unavailable[0])
        if self._absent:
            return f"{count(self._absent, 'pod')} to be created"
        if self._surplus:
            return f"{count(len(self._surplus), 'surplus pod')} to go"
        if self._outdated and statefulset.on_delete:
            return (
                f"someone to delete {count(len(self._outdated), 'old pod')}: its update strategy is OnDelete"
            )
        if self._outdated:
            return f"the update to reach {count(len(self._outdated), 'pod')}"
        if not all(map(context.has_settled, self._wanted.values())):
            return f"its pods to stay up for {format_duration(context.settle or POD_GRACE)}"
        return ""

    def _waiting_for_pod(self, pod: Pod) -> str:
        if not pod.active:
            return f"pod {pod.name} to be replaced"
        if not pod.node:
            return with_reason(f"pod {pod.name} to be scheduled", [pod_findings.scheduler_message(pod)])
        step = "" if pod.ready else pod_findings.startup_progress(self._context, pod, self._statefulset)
        return with_reason(f"pod {pod.name} to become available", [step])


def _blocks_update(pod: Pod, problem: Problem) -> Problem:
    """Return the problem of a broken pod that the controller will not replace, as after a rollback."""
    return Problem(
        Cause.ROLLOUT_BLOCKED,
        "A pod of an older revision is not Ready, and the controller waits for it instead of replacing it.",
        f"{problem.summary} {problem.detail}",
        "Delete the pod, so that it is created again from the current template.",
        evidence=(
            "With podManagementPolicy OrderedReady, an update needs every pod Ready.",
            *problem.evidence,
        ),
        # The new pod has the same name. kubectl can mistake it for the old one, and then waits for ever.
        commands=(kubectl("delete", "--wait=false", "pod", about=pod),),
        fatal=problem.fatal,
    )
