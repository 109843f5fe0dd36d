"""Judges a Deployment from its ReplicaSets and their pods, without trusting its status.

"New" pods are those of the ReplicaSet that has the Deployment's template, and all others are "old". A pod
"serves" if it is available, is not in a crash loop, and is not on a node that is down. A failure is "evident"
if the pod's status or events show it, and it is then reported at once. A pod that is merely slow is normally
reported once it is "overdue": past the progress deadline during a rollout, or else past its time to start.

The verdict is PAUSED for a paused Deployment, unless it failed after the pause. Otherwise it is DEGRADED if
there is a problem, HEALTHY if it has rolled out, and PROGRESSING until then. A status that contradicts the
pods is reported too, but does not change the verdict.
"""

from dataclasses import replace
from operator import attrgetter

from everynode.diagnosis.core import node_findings, pod_findings
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Assessment, Finding, Moment, Problem, Subject, Verdict
from everynode.diagnosis.core.launches import undersized_for_pod
from everynode.diagnosis.core.refusals import never_created, refused, reported_refusal
from everynode.diagnosis.core.statuses import cannot_judge, stale_counts
from everynode.diagnosis.core.wording import count, kubectl, listing, quoted, with_reason
from everynode.model.causes import Cause
from everynode.model.deployments import AVAILABLE, DEPLOYMENT, PROGRESSING, REPLICASET, REVISION, Deployment
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant, format_duration
from everynode.model.workloads import REPLICA_FAILURE, Workload
from everynode.placement.node_health import is_unreachable
from everynode.placement.pod_health import POD_GRACE, PodFault, is_serving
from everynode.reconcile.deployment_rollout import Rollout, is_observed
from everynode.reconcile.deployment_verdict import Reason, is_outdated, named_set, names_another_set

_NodeProblem = tuple[str | None, Problem]
"""A problem, and its node if it has one."""
_OUTAGE = 10.0
"""Seconds for which a Deployment may have no available pod, in case it is scaling up from zero."""
_FAILURE_WINDOW, _REPEATED_FAILURES = 600.0, 3
"""Rejected or evicted pods are a fault if this many were created within this many seconds."""


def assess_deployment(context: DiagnosisContext, deployment: Deployment) -> Assessment:
    """Return the verdict and the findings for one Deployment."""
    named = DEPLOYMENT.name, deployment.namespace, deployment.name
    if deployment.deleted is not None:
        return Assessment(*named, Verdict.PROGRESSING, waiting_for="its deletion to finish")
    assessor = _DeploymentAssessor(context, deployment)
    lacking = context.lacks(REPLICASET, POD)
    if deployment.counts.replicas:
        namespace = deployment.namespace
        lacking = lacking or context.left_out(REPLICASET, namespace) | context.left_out(POD, namespace)
    elif assessor.refusal():
        # A refusal can be proven without a list of pods, so it does not matter if the dump has none.
        lacking = {}
    return cannot_judge(Subject(*named), lacking) if lacking else assessor.assessment()


class _DeploymentAssessor:
    """Compares a Deployment's pods with what its spec asks for."""

    def __init__(self, context: DiagnosisContext, deployment: Deployment) -> None:
        self._context = context
        self._deployment = deployment
        self._rollout = rollout = Rollout.of(context.cluster, deployment)
        pods = context.cluster.owned_by
        own = pods(POD, rollout.current) if rollout.current else ()
        self._new = sorted([pod for pod in own if pod.active], key=attrgetter("name"))
        inactive = [pod for pod in own if not pod.active] if len(self._new) < len(own) else []
        self._failed = [
            pod for pod in inactive if pod.terminal and context.is_recent(pod.created, _FAILURE_WINDOW)
        ]
        self._terminating = [pod for pod in inactive if pod.deleted is not None]
        self._old = [pod for each in rollout.old for pod in pods(POD, each) if not pod.terminal]
        self._old_active = [pod for pod in self._old if pod.deleted is None]
        wait, now = deployment.min_ready_seconds, context.now
        self._available = [pod for pod in (*self._new, *self._old_active) if pod.available(wait, now)]
        self._serving = {pod.name for pod in self._available if self._serves(pod)}
        self._unavailable = [pod for pod in self._new if pod.name not in self._serving]
        """The new pods that do not serve."""
        # In a dump without annotations, only the condition's message says which ReplicaSet it is about.
        outdated = is_outdated(rollout) if REVISION in deployment.annotations else names_another_set(rollout)
        self._progressing = None if outdated else deployment.condition(PROGRESSING)
        """The Progressing condition, or None if it is absent or about an earlier revision."""
        # Complete means that all the wanted pods are new and serve, and that no old ones are left or wanted.
        self._complete = (
            rollout.current is not None
            and len(self._new) == rollout.current.replicas == deployment.replicas
            and not (self._unavailable or self._old_active or any(each.replicas for each in rollout.old))
        )

    def assessment(self) -> Assessment:
        """Return the Deployment's verdict, with its counts, findings and notes."""
        deployment = self._deployment
        problems = [*self._repeated_failures(), *([] if self._complete else self._problems())]
        settled = self._complete and all(map(self._context.has_settled, self._new))
        rolled_out = settled and is_observed(deployment) and not problems
        notes: tuple[str, ...] = ()
        if deployment.paused and not self._failed_since_the_pause():
            notes = tuple(
                f"Deployment {deployment.key} is paused with a fault: {problem.summary} {problem.detail}"
                for _, problem in problems[:1]
            )
            verdict, problems = Verdict.PAUSED, []
        elif problems:
            verdict = Verdict.DEGRADED
        else:
            verdict = Verdict.HEALTHY if rolled_out else Verdict.PROGRESSING
        if stale := self._false_success() or self._stale_counts(has_faults=bool(problems)):
            problems.append((None, stale))
        named = DEPLOYMENT.name, deployment.namespace, deployment.name
        return Assessment(
            *named,
            verdict,
            desired=deployment.replicas,
            available=len(self._serving),
            updated=len(self._new),
            rolled_out=rolled_out,
            waiting_for="" if rolled_out else self._waiting_for(),
            needs_a_person=self._awaits_resume,
            findings=tuple(Finding(*named, node, problem) for node, problem in problems),
            notes=(*notes, *self._unlisted_nodes()),
        )

    def refusal(self) -> Problem | None:
        """Return a problem if the API server refuses to create the current ReplicaSet or its pods."""
        current = self._rollout.current
        if current is not None:
            if len(self._new) >= current.replicas:
                return None
            # The Deployment's condition is a copy, and may be that of an old ReplicaSet.
            if is_observed(self._deployment) and not any(
                each.condition(REPLICA_FAILURE) for each in self._rollout.sets
            ):
                return reported_refusal(self._context, self._deployment, DEPLOYMENT.name)
            return reported_refusal(self._context, current, REPLICASET.name)
        condition = self._deployment.condition(PROGRESSING)
        if condition is not None and condition.reason == Reason.CREATE_REFUSED:
            return refused(self._deployment, condition.message, f"Condition {PROGRESSING}", "ReplicaSet")
        return None

    def _serves(self, pod: Pod) -> bool:
        """Return whether an available pod is neither in a crash loop nor on a node that is down."""
        if pod.last_restarts and not is_serving(pod, self._context.now):
            return False
        node = self._context.cluster.nodes.get(pod.node)
        return node is None or node.ready or not node_findings.is_down(self._context, node)

    def _unlisted_nodes(self) -> list[str]:
        """Return a note if some pods are on nodes that the input does not list."""
        nodes = self._context.cluster.nodes
        absent = {pod.node for pod in (*self._new, *self._old_active) if pod.node and pod.node not in nodes}
        if not nodes or not absent:
            return []
        return [
            f"Deployment {self._deployment.key} has pods on {listing(sorted(absent))}, which the list of "
            "nodes lacks. They are counted as they last reported."
        ]

    @property
    def _succeeded_at(self) -> Instant | None:
        """When the current revision finished rolling out, or None if it has not."""
        condition = self._progressing
        return condition.updated or 0.0 if condition and condition.reason == Reason.SUCCEEDED else None

    def _problems(self) -> list[_NodeProblem]:
        """Return everything that keeps the Deployment from having all of its pods available."""
        deadline = self._deadline()
        # During a rollout, progressDeadlineSeconds alone decides how long a pod may take.
        timed = self._deployment.has_deadline and self._succeeded_at is None
        grace = min(POD_GRACE, self._deployment.progress_deadline + 1)
        problems: list[_NodeProblem] = [(None, problem) for problem in (deadline, self.refusal()) if problem]
        waiting = next((pod for pod in self._unavailable if not pod.node and pod.unscheduled), None)
        if waiting is not None:
            problems += [(node.name, each) for node, each in undersized_for_pod(self._context, waiting)]
        for pod in self._unavailable:
            due = max(pod.arrived + grace, self._context.health(pod).expected_by or 0.0)
            overdue = bool(deadline) or (not timed and self._context.now >= due)
            if problem := self._pod_problem(pod, overdue):
                problems.append((pod.node or None, problem))
        current = self._rollout.current
        if self._deployment.recreate and not self._new:
            stuck = (pod for pod in self._old if pod.deleted and not self._context.is_recent(pod.deleted))
            problems += [
                (pod.node or None, pod_findings.stuck_terminating(self._context, pod)) for pod in stuck
            ]
        if self._deployment.paused or current is None:
            problems += [(pod.node, each) for pod in self._old_active if (each := self._evident_failure(pod))]
        elif not problems and not timed and len(self._new) < current.replicas:
            since = self._last_change()
            if not self._context.is_recent(since) and is_observed(self._deployment):
                problems.append((None, never_created(self._context, current, REPLICASET.name, since)))
        return problems

    def _pod_problem(self, pod: Pod, overdue: bool) -> Problem | None:
        """Return the problem of an unavailable pod, if it has one.

        `overdue` says that it is past its grace.
        """
        context = self._context
        if not pod.node:
            return pod_findings.not_scheduled(context, pod) if overdue else None
        node = context.cluster.nodes.get(pod.node)
        if node is not None and node_findings.is_leaving(context, node):
            return None  # The pod will be replaced on another node.
        if node is not None and node_findings.is_down(context, node):
            evident = None if is_unreachable(node) else self._evident_failure(pod)
            # Kubernetes replaces the pod within minutes, so the rollout can still finish.
            return evident or replace(node_findings.node_down(context, node), fatal=False)
        if (evident := self._evident_failure(pod)) or pod.ready:
            return evident
        was_ready = (
            self._succeeded_at is not None and pod.phase == "Running" and pod.created <= self._succeeded_at
        )
        if overdue or was_ready:
            return pod_findings.not_ready(context, pod, self._owner(pod))
        return self._outage(pod)

    def _repeated_failures(self) -> list[_NodeProblem]:
        """Return a problem if the kubelet has rejected or evicted pods, and then their replacements too."""
        context, active = self._context, self._new
        # A rejection comes at once, but an eviction may come after a pod has been Ready for a while.
        faults = set() if self._complete else {PodFault.REJECTED, PodFault.EVICTED}
        if self._failed and any(context.is_recent(pod.arrived) for pod in active):
            faults.add(PodFault.EVICTED)
        failed = [pod for pod in self._failed if context.health(pod).fault in faults]
        # One incident can end many pods at once, but then each has a replacement that has not failed. Report
        # only if the failures outnumber the replacements.
        first = min((pod.created for pod in failed), default=0.0)
        replacements = sum(pod.created >= first for pod in active)
        if len(failed) < _REPEATED_FAILURES or len(failed) <= replacements:
            return []
        latest = max(failed, key=lambda pod: (pod.created, pod.name))
        if any(
            pod.created > latest.created and context.health(pod).stayed_up(POD_GRACE, context.now)
            for pod in active
        ):
            return []
        return [(latest.node or None, pod_findings.failing_repeatedly(context, failed, self._owner(latest)))]

    def _outage(self, pod: Pod) -> Problem | None:
        """Return a problem if a young, unready pod leaves a finished Deployment without a serving pod."""
        current = self._rollout.current
        if self._succeeded_at is None or current is None:
            return None
        # Scaling up from zero looks like an outage, except that it raises the ReplicaSet's generation.
        excused = current.generation > 1 and self._context.is_recent(pod.arrived, _OUTAGE)
        if not self._serving and current.replicas and not excused:
            proof = "The rollout had finished, and no pod is available now."
            return pod_findings.outage(self._context, pod, self._owner(pod), proof)
        return pod_findings.no_longer_ready(self._context, pod, self._owner(pod))

    def _evident_failure(self, pod: Pod) -> Problem | None:
        return pod_findings.evident_failure(self._context, pod, self._owner(pod))

    def _owner(self, pod: Pod) -> Workload:
        """Return the workload whose template the pod was made from."""
        return self._context.cluster.owner_of(pod, REPLICASET) or self._deployment

    def _last_change(self) -> Instant:
        """Return when a ReplicaSet was last created, or a pod last came, went or became available."""
        wait = self._deployment.min_ready_seconds
        pods = (*self._new, *self._old)
        return max(
            self._deployment.created,
            *(each.created for each in self._rollout.sets),
            *(pod.created for pod in pods),
            *(pod.ready_since + wait for pod in pods if pod.ready_since is not None),
            *filter(None, (pod.deletion_requested for pod in pods)),
            0.0,
        )

    def _deadline(self) -> Problem | None:
        """Return a problem if the current revision has made no progress for progressDeadlineSeconds.

        A timeout in the Progressing condition counts only if it is about the current revision.
        """
        deployment, current, condition = self._deployment, self._rollout.current, self._progressing
        if deployment.paused or not deployment.has_deadline or not is_observed(deployment):
            return None
        if self._succeeded_at is not None and not self._old_active:
            return None
        progressed = self._last_change()
        # After this block, `condition` is set only if the controller reported a timeout and nothing has
        # progressed since. Otherwise the deadline is measured here, from `progressed`.
        if condition is not None and condition.reason == Reason.TIMED_OUT:
            if progressed > (condition.updated or 0.0):
                condition = None
        elif condition is not None:
            progressed, condition = max(progressed, condition.updated or 0.0), None
        elif not self._new:
            return None  # A reused ReplicaSet that has no pods does not show when its rollout began.
        if condition is None and self._context.is_recent(progressed, deployment.progress_deadline + 1):
            return None
        subject = f"ReplicaSet {current.name}" if current else "The Deployment"
        ready = len(self._new) - len(self._unavailable)
        moments = [Moment(progressed, "workload", "it last made progress")]
        if condition is None:
            moments.append(
                Moment(progressed + deployment.progress_deadline, "controller", "the deadline passed")
            )
        else:
            moments.append(
                Moment(condition.updated or progressed, "controller", "its controller reported the timeout")
            )
        return Problem(
            Cause.DEADLINE_EXCEEDED,
            "The current revision has stopped progressing.",
            f"{subject} has {ready} of {count(deployment.replicas, 'pod')} available, and has made no "
            f"progress for {self._context.age(progressed)}.",
            "Fix what holds its pods back, or roll back.",
            evidence=(f"Its progress deadline is {format_duration(deployment.progress_deadline)}.",),
            timeline=tuple(moments),
            commands=self._rollback_commands(),
        )

    def _rollback_commands(self) -> tuple[str, ...]:
        """Return the command that rolls back to the newest revision with available pods, or else the last.

        The command names the revision, because the previous one may be broken too, and so that it is safe to
        run twice.
        """
        old = self._rollout.old
        target = max(old, key=lambda each: (each.counts.available_replicas > 0, each.revision), default=None)
        if target is None:
            return ()
        command = kubectl("rollout", "undo", "deployment", about=self._rollout.deployment)
        return (f"{command} --to-revision={target.revision}",)

    def _failed_since_the_pause(self) -> bool:
        """Return whether a paused Deployment became unavailable after it was paused.

        A pause explains an unfinished rollout, but it does not explain a later outage.
        """
        paused, available = (self._deployment.condition(each) for each in (PROGRESSING, AVAILABLE))
        if (
            paused is None
            or available is None
            or available.holds
            or len(self._serving) >= self._deployment.floor
        ):
            return False
        return (available.since or 0.0) > (paused.since or 0.0) + 1

    def _false_success(self) -> Problem | None:
        """Return a problem if the Progressing condition reports the success of another ReplicaSet."""
        deployment, current = self._deployment, self._rollout.current
        condition = deployment.condition(PROGRESSING)
        if self._complete or condition is None or condition.reason != Reason.SUCCEEDED or current is None:
            return None
        if not is_observed(deployment) or not names_another_set(self._rollout) or self._old_active:
            return None
        return Problem(
            Cause.STALE_STATUS,
            "The status reports the success of another revision, so this rollout will never time out.",
            f"It names ReplicaSet {named_set(condition)}; the current one is {current.name}.",
            "Gate pipelines on `everynode wait`, or run everynode's status component, which corrects this.",
            evidence=(f"Condition {PROGRESSING} has reason {condition.reason}: {quoted(condition.message)}",),
            fatal=False,
        )

    def _stale_counts(self, has_faults: bool) -> Problem | None:
        """Return a problem if the counters in the status disagree with the pods."""
        deployment, claimed = self._deployment, self._deployment.counts
        # Spec changes have no timestamp, so a status for an earlier generation may be only a moment old.
        if 0 < deployment.observed_generation < deployment.generation:
            return None
        counters = {
            "availableReplicas": (claimed.available_replicas, len(self._available)),
            "updatedReplicas": (claimed.updated_replicas, len(self._new)),
            "replicas": (claimed.replicas, len(self._new) + len(self._old_active)),
        }
        if all(first == second for first, second in counters.values()):
            return None
        scaled = filter(None, (pod.deletion_requested for pod in self._terminating))
        return stale_counts(
            self._context, deployment, counters, max([self._last_change(), *scaled]), has_faults
        )

    @property
    def _awaits_resume(self) -> bool:
        """True if the Deployment is paused between two revisions. Scaling goes on during a pause."""
        return self._deployment.paused and (self._rollout.current is None or bool(self._old_active))

    def _waiting_for(self) -> str:
        """Return the words that complete "waiting for ..."."""
        deployment, current = self._deployment, self._rollout.current
        if not is_observed(deployment):
            return f"its controller to see generation {deployment.generation}"
        if self._awaits_resume:
            return "someone to resume it"
        if deployment.recreate and self._old and not self._new:
            return f"{count(len(self._old), 'old pod')} to go"
        if current is None:
            return "its ReplicaSet to be created"
        if pending := [pod for pod in self._unavailable if not pod.node]:
            messages = map(pod_findings.scheduler_message, pending)
            return with_reason(f"{count(len(pending), 'pod')} to be scheduled", messages)
        if self._unavailable:
            unready = (pod for pod in self._unavailable if not pod.ready)
            steps = (pod_findings.startup_progress(self._context, pod, self._owner(pod)) for pod in unready)
            return with_reason(f"{count(len(self._unavailable), 'pod')} to become available", steps)
        if self._complete:
            return f"its pods to stay up for {format_duration(self._context.settle or POD_GRACE)}"
        if len(self._new) < deployment.replicas:
            return f"{count(deployment.replicas - len(self._new), 'pod')} to be created"
        return "its surplus pods to go"
