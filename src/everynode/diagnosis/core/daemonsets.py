"""Judges a DaemonSet from its nodes and pods, without trusting its status.

1. `Coverage` gives each node a state (AVAILABLE, OUTDATED, STARTING or MISSING), and perhaps a problem.
2. Faulty nodes that use up maxUnavailable or maxSurge are marked as blocking the update.
3. Problems of the whole DaemonSet are added: it runs nowhere, or its update has stopped.
4. The verdict is DEGRADED if there is any problem, PAUSED if a person must act, PROGRESSING if it waits for
   something, and otherwise HEALTHY.
5. A stale status and nodes that were launched too small are reported too, but do not change the verdict.

A node is `desired` if the DaemonSet controller counts it, and `awaited` if the rollout cannot finish without
it. A `fatal` problem makes `everynode wait` give up. In a "staged" rollout, everynode replaces pods in waves.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from everynode.diagnosis.core import exclusions
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.coverage import Coverage
from everynode.diagnosis.core.eligibility_reasons import selects_nothing
from everynode.diagnosis.core.findings import (
    Assessment,
    DaemonState,
    Finding,
    NodeCoverage,
    Problem,
    Subject,
    Verdict,
)
from everynode.diagnosis.core.launches import undersized_beside
from everynode.diagnosis.core.node_findings import is_leaving, node_never_started
from everynode.diagnosis.core.pod_findings import evident_failure, scheduler_message
from everynode.diagnosis.core.refusals import likely_refusal
from everynode.diagnosis.core.staged_rollouts import staged_rollout
from everynode.diagnosis.core.statuses import cannot_judge, stale_counts
from everynode.diagnosis.core.wording import count, listing
from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONSET, DaemonCounts, DaemonSet
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import NODE
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant
from everynode.placement.daemon_coverage import expected_nodes, keeps_its_pod, permanent_barring_taints
from everynode.placement.eligibility import Eligibility, eligibility, selects
from everynode.placement.node_health import is_unreachable
from everynode.placement.node_shortfall import shortfall_for
from everynode.reconcile.daemon_nodes import assess
from everynode.reconcile.deployment_rollout import is_observed

_PODS_QUOTED = 3
UPDATE_DEADLINE = 600.0
"""Seconds that an update may make no progress. It is the default progressDeadlineSeconds of a Deployment."""


def assess_daemonset(context: DiagnosisContext, daemonset: DaemonSet) -> Assessment:
    """Return the verdict and the findings for one DaemonSet."""
    named = DAEMONSET.name, daemonset.namespace, daemonset.name
    if daemonset.deleted is not None:
        return Assessment(*named, Verdict.PROGRESSING, waiting_for="its deletion to finish")
    lacking = context.lacks(NODE, POD)
    if not lacking and daemonset.counts.current_number_scheduled:
        lacking = context.left_out(POD, daemonset.namespace)
    if lacking and (NODE in lacking or not _has_fault_without_pods(context, daemonset)):
        return cannot_judge(Subject(*named), lacking, *_pod_evidence(context, daemonset))
    return _DaemonSetAssessor(context, daemonset).assessment()


def _pod_evidence(context: DiagnosisContext, daemonset: DaemonSet) -> list[str]:
    """Return what the first few faulty pods say about themselves, which needs no list of nodes."""
    evidence = []
    for pod in sorted(context.cluster.owned_by(POD, daemonset), key=lambda pod: pod.name):
        if message := scheduler_message(pod):
            evidence.append(f"Pod {pod.name} is pending. The scheduler says: {message}")
        elif pod.node and (problem := evident_failure(context, pod, daemonset)):
            evidence.append(f"{problem.summary} {problem.detail}")
        if len(evidence) == _PODS_QUOTED:
            break
    return evidence


def _has_fault_without_pods(context: DiagnosisContext, daemonset: DaemonSet) -> bool:
    """Return whether the DaemonSet has a fault that can be proven without a list of pods.

    A dump of a cluster that has no pods looks the same as a dump that left the pods out.
    """
    if daemonset.counts.current_number_scheduled:
        return False
    if any(eligibility(daemonset, node) is Eligibility.RUN for node in context.nodes):
        overdue = not context.is_recent(daemonset.created)
        return bool(Coverage(context, daemonset).refusal or (overdue and likely_refusal(context, daemonset)))
    return any(selects(daemonset, node) and not node.virtual for node in context.nodes)


class _DaemonSetAssessor:
    """Combines a DaemonSet's state on each node into one assessment."""

    def __init__(self, context: DiagnosisContext, daemonset: DaemonSet) -> None:
        self._context = context
        self._daemonset = daemonset
        self._coverage = Coverage(context, daemonset)
        self._by_node = {node.name: each for node in context.nodes if (each := self._coverage.on(node))}
        self._states = Counter(each.state for each in self._by_node.values() if each.desired)
        """How many of the desired nodes are in each state."""
        self._desired = self._states.total()
        self._counts = self._counts_on(self._by_node)
        self._staged = staged_rollout(context, daemonset)
        self._notes = list(self._staged.notes)

    def assessment(self) -> Assessment:
        """Return the DaemonSet's verdict, with its counts, findings and notes."""
        daemonset, states = self._daemonset, self._states
        self._mark_blockers()
        barred = self._barred_nodes()
        self._note_coverage(barred)
        self._note_update_risks()
        if self._coverage.current.guessed:
            self._notes.append(
                f"The pods of DaemonSet {daemonset.key} are taken as current by their images and requests. "
                "Its ControllerRevisions would tell for certain."
            )
        stopped = self._staged.halt if self._staged.waiting_for else self._stalled()
        overall = [each for each in (self._bad_annotation(), self._runs_nowhere(), stopped) if each]
        problems = [
            *self._node_problems(),
            *((None, each) for each in overall),
            *self._stuck_startup_taints(),
        ]
        observed = is_observed(daemonset)
        by_hand = self._staged.paused or (
            daemonset.on_delete and bool(states[DaemonState.OUTDATED]) and not states[DaemonState.STARTING]
        )
        waiting_for = self._staged.waiting_for or self._waiting_for(observed)
        finished = observed and self._covers_awaited_nodes() and not self._staged.waiting_for
        if problems:
            verdict = Verdict.DEGRADED
        elif by_hand:
            verdict = Verdict.PAUSED
        else:
            verdict = Verdict.PROGRESSING if waiting_for else Verdict.HEALTHY
        if stale := self._stale_status(has_faults=bool(problems)):
            problems.append((None, stale))
        faulty_nodes = {node for node, _ in problems}
        launches = undersized_beside(self._context, daemonset)
        problems += [(node, problem) for node, problem in launches.items() if node not in faulty_nodes]
        named = DAEMONSET.name, daemonset.namespace, daemonset.name
        return Assessment(
            *named,
            verdict,
            desired=self._desired,
            available=min(self._counts.number_available, self._desired - states[DaemonState.MISSING]),
            updated=self._counts.updated_number_scheduled,
            rolled_out=finished and not any(each.fatal for each in overall),
            waiting_for=waiting_for,
            needs_a_person=by_hand,
            findings=tuple(Finding(*named, node, problem) for node, problem in problems),
            notes=tuple(self._notes),
            coverage_by_node=self._by_node,
            barred=tuple(barred),
        )

    def _covers_awaited_nodes(self) -> bool:
        """Return whether every node that the rollout waits for has a current, available pod."""
        states = {each.state for each in self._by_node.values() if each.awaited}
        if states:
            return states == {DaemonState.AVAILABLE}
        # "0 of 0 available" is not a success if all of the DaemonSet's nodes are down or still starting.
        nodes = self._context.cluster.nodes
        return all(
            is_being_removed(nodes[name])
            or (not each.desired and each.problem is not None and each.problem.cause is Cause.POD_FAILING)
            for name, each in self._by_node.items()
        )

    def _node_problems(self) -> list[tuple[str | None, Problem]]:
        """Return each node's problem. A refusal that affects every node is returned once, without a node."""
        problems = {name: each.problem for name, each in self._by_node.items() if each.problem}
        refused = [name for name, problem in problems.items() if problem.cause is Cause.CREATE_REFUSED]
        if not refused or len(refused) < self._desired:
            return list(problems.items())
        refusal = problems[refused[0]]
        evidence = (*refusal.evidence, f"That is so for every node that it wants: {listing(refused)}.")
        others = ((name, each) for name, each in problems.items() if each.cause is not Cause.CREATE_REFUSED)
        return [(None, replace(refusal, evidence=evidence)), *others]

    def _counts_on(self, names: Collection[str]) -> DaemonCounts:
        """Return the status counters that an up-to-date DaemonSet controller would write for these nodes."""
        context, daemonset, cluster = self._context, self._daemonset, self._context.cluster
        current = context.reservations.daemon(daemonset).update_revision
        states = self._by_node
        others = [
            name for name in names if name not in states or states[name].state is not DaemonState.AVAILABLE
        ]
        available = len(names) - len(others)
        # An AVAILABLE node adds one to each counter, except those of misscheduled and unavailable pods.
        parts = [DaemonCounts(available, available, 0, available, available, 0, available)]
        for name in others:
            pods = cluster.daemon_pods(daemonset, name)
            part = assess(daemonset, current, cluster.nodes[name], pods, context.now).counts
            if self._coverage.current.guessed and part.desired_number_scheduled:
                part = part._replace(updated_number_scheduled=int(bool(self._current_on(name))))
            parts.append(part)
        return DaemonCounts(*map(sum, zip(*parts, strict=True)))

    def _current_on(self, node: str) -> list[Pod]:
        """Return the DaemonSet's active, up-to-date pods on a node."""
        pods = self._context.cluster.daemon_pods(self._daemonset, node)
        return [pod for pod in pods if pod.active and self._coverage.current.covers(pod)]

    def _waiting_for(self, observed: bool) -> str:
        """Return the words that complete "waiting for ...", or nothing if the DaemonSet is not waiting."""
        daemonset, outdated = self._daemonset, self._states[DaemonState.OUTDATED]
        if not observed:
            return f"its controller to see generation {daemonset.generation}"
        waiting = [each for each in self._by_node.values() if each.why]
        awaited = [each for each in waiting if each.awaited]
        if reasons := Counter(each.why for each in awaited or ([] if outdated else waiting)):
            why, nodes = reasons.most_common(1)[0]
            return f"{why} ({count(nodes, 'node')})"
        if outdated and daemonset.on_delete:
            return f"someone to delete {count(outdated, 'old pod')}: its update strategy is OnDelete"
        return f"the update to reach {count(outdated, 'node')}" if outdated else ""

    def _bad_annotation(self) -> Problem | None:
        selector = expected_nodes(self._daemonset)
        return exclusions.unreadable_expectation(selector) if isinstance(selector, ValueError) else None

    def _runs_nowhere(self) -> Problem | None:
        """Return a problem if the DaemonSet covers no node although it evidently should."""
        nowhere = self._coverage.nowhere
        if nowhere is None:
            return None
        if nowhere.fall is not None:
            return exclusions.coverage_lost(self._context, self._daemonset, nowhere.fall)
        return exclusions.tainted_out(self._context, self._daemonset, nowhere.nodes)

    def _barred_nodes(self) -> list[str]:
        """Return the nodes that the DaemonSet selects, and that have no pod of it because of a taint."""
        context, daemonset = self._context, self._daemonset
        return [
            node.name
            for node in context.tainted_nodes
            if permanent_barring_taints(context.reservations, daemonset, node)
            and not keeps_its_pod(context.cluster, daemonset, node)
            and not is_leaving(context, node)
        ]

    def _note_coverage(self, barred: list[str]) -> None:
        """Add notes about the nodes that the DaemonSet does not cover, unless a finding names them."""
        context, daemonset = self._context, self._daemonset
        if self._coverage.nowhere is not None:
            return
        if unreported := [name for name in barred if name not in self._by_node]:
            self._notes.append(exclusions.barred_note(context, daemonset, unreported))
        if fall := self._coverage.fall:
            self._notes.append(exclusions.coverage_fall_note(context, daemonset, fall))
        elif not self._by_node:
            nodes = [node for node in context.nodes if not node.virtual]
            if not any(selects(daemonset, node) for node in nodes):
                self._notes.append(selects_nothing(daemonset, nodes) + self._unknown_history())

    def _unknown_history(self) -> str:
        edited = self._daemonset.template_generation not in (None, "1")
        if not edited or self._context.revisions(self._daemonset):
            return ""
        return " Its ControllerRevisions would tell whether a change to its template caused that."

    def _stuck_startup_taints(self) -> list[tuple[str, Problem]]:
        """Return the nodes that run this daemon, but where a leftover startup taint keeps workloads out."""
        context = self._context
        return [
            (node.name, replace(node_never_started(context, node, taints), fatal=False))
            for node, taints in context.stuck_startup_taints
            if (coverage := self._by_node.get(node.name)) and not coverage.problem
        ]

    def _mark_blockers(self) -> None:
        """Mark the faulty nodes as blocking the update, if they use up its maxUnavailable or maxSurge."""
        daemonset = self._daemonset
        waiting = sum(
            each.state is DaemonState.OUTDATED and not each.problem for each in self._by_node.values()
        )
        if not waiting or daemonset.on_delete:
            return
        # `update_budgets` is (maxSurge, maxUnavailable) in nodes. An update that surges uses only the first.
        budget = max(daemonset.update_budgets(self._desired)[: 1 if daemonset.surges else 2])
        stuck = {
            name: each.problem
            for name, each in self._by_node.items()
            if each.problem and self._uses_update_budget(name, each)
        }
        if len(stuck) < budget:
            return
        field = "maxSurge" if daemonset.surges else "maxUnavailable"
        proof = (
            f"The update waits: {field} allows {count(budget, 'node')} at a time, and {listing(stuck)} "
            f"must finish first. The old pod is still on {count(waiting, 'other node')}."
        )
        for name, problem in stuck.items():
            problem = replace(problem, evidence=(proof, *problem.evidence))
            if problem.cause is Cause.NODE_UNUSABLE:
                problem = replace(
                    problem,
                    cause=Cause.ROLLOUT_BLOCKED,
                    summary="Nodes that cannot run the daemon use up the update's budget.",
                    detail=f"{name} blocks it. {problem.summary} {problem.detail}",
                    advice=f"{problem.advice} Or raise {field} above the number of such nodes.",
                    fatal=True,
                )
            self._by_node[name] = self._by_node[name]._replace(problem=problem)

    def _uses_update_budget(self, node: str, coverage: NodeCoverage) -> bool:
        """Return whether the DaemonSet controller counts a faulty node against the update's budget."""
        cluster = self._context.cluster
        pods = cluster.daemon_pods(self._daemonset, node)
        counted = self._current_on(node) if self._daemonset.surges else [pod for pod in pods if pod.active]
        if any(pod.ready for pod in counted) and not is_unreachable(cluster.nodes[node]):
            return False  # The controller looks only at whether the pod is Ready at this moment.
        has_pod = bool(pods)
        if self._daemonset.surges:
            return has_pod and coverage.desired
        # The stock controller also counts a pod that is stuck on a node that is no longer desired.
        return coverage.desired or (has_pod and not self._states[DaemonState.STARTING])

    def _stalled(self) -> Problem | None:
        """Return a problem if the update has stopped for UPDATE_DEADLINE and no faulty node explains it."""
        context, daemonset, outdated = self._context, self._daemonset, self._states[DaemonState.OUTDATED]
        if not outdated or daemonset.on_delete or self._states[DaemonState.STARTING]:
            return None
        problems = (each.problem for each in self._by_node.values() if each.problem)
        explained = any(problem.cause is not Cause.BARRED_BY_TAINT for problem in problems)
        begun = (
            self._counts.updated_number_scheduled
            or context.reservations.daemon(daemonset).update_revision.hashes
        )
        since = self._last_change()
        if explained or not is_observed(daemonset) or not begun or context.is_recent(since, UPDATE_DEADLINE):
            return None
        return Problem(
            Cause.DEADLINE_EXCEEDED,
            "The update has stopped, though no node is in its way.",
            f"No pod has been replaced for {context.age(since)}.",
            "Check that the DaemonSet controller runs, and read its log.",
            evidence=(f"{outdated} of {count(self._desired, 'node')} still run an old pod.",),
            fatal=False,
        )

    def _last_change(self) -> Instant:
        """Return when the DaemonSet last changed, or one of its pods came, went or became available."""
        pods, wait = self._context.cluster.owned_by(POD, self._daemonset), self._daemonset.min_ready_seconds
        available = (pod.ready_since + wait for pod in pods if pod.ready_since is not None)
        return max([self._coverage.last_activity, *available])

    def _stale_status(self, has_faults: bool) -> Problem | None:
        """Return a problem if the counters in the status disagree with the pods."""
        # The controller goes on counting a node that is leaving.
        leaving = [node.name for node in self._context.leaving_nodes]
        claimed = self._daemonset.counts
        real = self._counts_on([*self._by_node, *leaving]) if leaving else self._counts
        counters = {
            "numberAvailable": (claimed.number_available, real.number_available),
            "desiredNumberScheduled": (claimed.desired_number_scheduled, real.desired_number_scheduled),
            "updatedNumberScheduled": (claimed.updated_number_scheduled, real.updated_number_scheduled),
        }
        if self._coverage.current.guessed:
            del counters["updatedNumberScheduled"]
        # Spec changes have no timestamp, so a status for an earlier generation may be only a moment old.
        if 0 < self._daemonset.observed_generation < self._daemonset.generation or claimed == real:
            return None
        nodes = self._context.nodes
        node_changes = (max(node.created, (node.readiness and node.readiness.since) or 0.0) for node in nodes)
        changed = max([self._last_change(), *node_changes])
        return stale_counts(self._context, self._daemonset, counters, changed, has_faults)

    def _note_update_risks(self) -> None:
        """Add notes if a new pod will not fit on a node, or if the next update will deadlock."""
        daemonset, nodes = self._daemonset, self._context.cluster.nodes
        outdated = [
            name
            for name, each in self._by_node.items()
            if each.state is DaemonState.OUTDATED and not each.problem
        ]
        if tight := [
            name for name in outdated if shortfall_for(self._context.reservations, daemonset, nodes[name])
        ]:
            self._notes.append(
                f"The new pod of DaemonSet {daemonset.key} will not fit as things are on {listing(tight)}."
            )
        ports = daemonset.template.requirements.ports
        if daemonset.surges and ports and self._desired and not self._states[DaemonState.OUTDATED]:
            self._notes.append(
                f"The next update of DaemonSet {daemonset.key} will deadlock: it surges, and uses host port "
                f"{ports[0]}. Set maxSurge to 0."
            )
