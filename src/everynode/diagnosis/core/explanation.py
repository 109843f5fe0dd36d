"""Builds the output of `explain` for one workload: the evidence, section by section, and the findings."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.current_pods import CurrentPods
from everynode.diagnosis.core.eligibility_reasons import why_not_eligible
from everynode.diagnosis.core.findings import Assessment, DaemonState, Report, Subject, Verdict
from everynode.diagnosis.core.notes import guard_outage_notes, missing_evidence, preemptible_daemon_notes
from everynode.diagnosis.core.redaction import redact_env
from everynode.diagnosis.core.report import assess, report_of
from everynode.diagnosis.core.statefulsets import is_updated
from everynode.diagnosis.core.targets import find_node
from everynode.diagnosis.core.unsupported_pods import unsupported_notes
from everynode.diagnosis.core.wording import count, listing, natural_order
from everynode.model.daemonsets import DAEMONSET, DaemonSet
from everynode.model.deployments import DEPLOYMENT, Deployment
from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD, Pod
from everynode.model.quantities import CPU, MEMORY, PODS, Resources, describe_resources, format_amount
from everynode.model.replicated import STATEFULSET, StatefulSet
from everynode.model.times import Instant, format_duration, format_instant
from everynode.model.workloads import Workload
from everynode.placement.filters import Filters
from everynode.placement.node_shortfall import requests_of
from everynode.placement.unsupported import unsupported_feature
from everynode.reconcile.deployment_rollout import Rollout

_MAX_ROWS = 12


class Section(NamedTuple):
    """A titled part of an explanation, with sentences, a table or both."""

    title: str
    sentences: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()
    """The rows of the table. The first is the header."""
    wraps: bool = False
    """True if the table's last column is prose, which may be wrapped."""


class Explanation(NamedTuple):
    """The result of `explain`: a report, and the sections of evidence to print before it."""

    report: Report
    """The report on the one workload. If a node was named, findings on other nodes are left out."""
    sections: Sequence[Section]
    is_of_node: bool = False
    """True for `explain node/NAME`. The report is then on every workload that belongs on `report.node`."""


def explain(
    context: DiagnosisContext, subject: Subject, node_name: str = "", warnings: Sequence[str] = ()
) -> Explanation:
    """Explain a workload, on all nodes or on the one named. `warnings` become notes of the report."""
    cluster = context.cluster
    node = find_node(cluster, node_name) if node_name else None
    assessment = assess(context, subject)
    if assessment.verdict is Verdict.UNKNOWN:
        sections = []
    elif subject.kind == DAEMONSET.name:
        sections = list(_daemonset_sections(context, cluster.daemonsets[subject.key], assessment, node))
    elif subject.kind == STATEFULSET.name:
        sections = list(_statefulset_sections(context, cluster.table(STATEFULSET)[subject.key], node))
    else:
        sections = list(_deployment_sections(context, cluster.table(DEPLOYMENT)[subject.key], node))
    if node is not None:
        findings = tuple(each for each in assessment.findings if each.node in (None, node.name))
        assessment = replace(assessment, findings=findings)
    notes = [*warnings, *assessment.notes, *unsupported_notes(cluster, [subject])]
    if assessment.coverage_by_node:
        gaps = missing_evidence(context, [assessment])
        notes += [*gaps, *guard_outage_notes(context), *preemptible_daemon_notes(context, [assessment])]
    report = report_of(context, [assessment], notes)
    return Explanation(replace(report, node=node.name if node else ""), sections)


def _daemonset_sections(
    context: DiagnosisContext, daemonset: DaemonSet, assessment: Assessment, node: Node | None
) -> Iterator[Section]:
    """Yield a DaemonSet's needs, and its state on all nodes or its pods and room on one."""
    daemon = context.reservations.daemon(daemonset)
    measured = any(map(daemon.update_revision.covers, context.cluster.owned_by(POD, daemonset)))
    source = (
        "as its current pods were admitted" if measured else "by its template and the namespace's defaults"
    )
    budgets = f"maxUnavailable {daemonset.max_unavailable}, maxSurge {daemonset.max_surge}"
    strategy = "OnDelete" if daemonset.on_delete else f"RollingUpdate, {budgets}"
    yield Section("What it needs", [*_needs(daemon.requirements, source), f"Updates: {strategy}."])
    if node is None:
        yield Section("Its nodes", list(_node_groups(context, daemonset, assessment)) or ["There are none."])
        status = daemonset.counts
        counts = status.desired_number_scheduled, status.number_available, status.updated_number_scheduled
        yield _status_section(daemonset, *counts)
        return
    yield Section(f"On {node.name}", list(_eligibility(context, daemonset, assessment, node)))
    if pods := list(context.cluster.daemon_pods(daemonset, node.name)):
        current = CurrentPods(context, daemonset)
        revisions = {pod.key: "current" if current.covers(pod) else "old" for pod in pods}
        yield Section("Its pods there", table=_pod_table(context, pods, revisions))
    if node.name in assessment.coverage_by_node and not node.virtual:
        yield room_section(context, node, daemon.requirements.requests)


def _needs(requirements: PodRequirements, source: str) -> Iterator[str]:
    """Describe a pod's requests, host ports and priority. `source` says where the figures come from."""
    yield f"Requests, {source}: {describe_resources(requirements.requests)}."
    if requirements.ports:
        yield f"Host ports: {', '.join(map(str, requirements.ports))}."
    yield f"Priority: {requirements.priority}" + (
        f" ({requirements.priority_class})." if requirements.priority_class else "."
    )


def _node_groups(context: DiagnosisContext, daemonset: DaemonSet, assessment: Assessment) -> Iterator[str]:
    """Describe the cluster's nodes, in groups on which the DaemonSet is in the same state."""
    groups: dict[str, list[Node]] = {}
    for node in context.nodes:
        groups.setdefault(describe_coverage(daemonset, assessment, node, brief=True), []).append(node)
    ranked = sorted(groups.items(), key=lambda group: (group[0].startswith("not eligible"), -len(group[1])))
    for brief, nodes in ranked[:_MAX_ROWS]:
        full = {describe_coverage(daemonset, assessment, node) for node in nodes}
        coverage = full.pop() if len(full) == 1 else brief
        yield f"{count(len(nodes), 'node')} ({listing([node.name for node in nodes])}): {coverage}."
    if rest := sum(len(nodes) for _, nodes in ranked[_MAX_ROWS:]):
        yield f"{count(rest, 'more node')} with other reasons; ask about one with --node."


def describe_coverage(daemonset: DaemonSet, assessment: Assessment, node: Node, brief: bool = False) -> str:
    """Describe the DaemonSet's state on a node. With `brief`, the node's own label values are left out."""
    coverage = assessment.coverage_by_node.get(node.name)
    if coverage is None:
        reasons = why_not_eligible(daemonset, node, brief) or ["it is being deleted"]
        return f"not eligible, since {'; and '.join(reasons)}"
    if coverage.state is DaemonState.STARTING:
        return f"waiting for {coverage.why}"
    words = {DaemonState.AVAILABLE: "current and available", DaemonState.OUTDATED: "an old pod serves"}
    return words.get(coverage.state, "missing") + (f" ({coverage.problem.cause})" if coverage.problem else "")


def describe_node(node: Node) -> str:
    """Say when a node joined, whether it is Ready, and which taints it has."""
    ready = f"Ready is {node.readiness.status}" if node.readiness else "it has no Ready condition"
    taints = listing([str(taint) for taint in node.taints], 5) or "none"
    return f"The node joined at {format_instant(node.created)}, and {ready}. Its taints: {taints}."


def _eligibility(
    context: DiagnosisContext, daemonset: DaemonSet, assessment: Assessment, node: Node
) -> Iterator[str]:
    """Describe the node, and why the DaemonSet should or should not run on it."""
    yield describe_node(node)
    reasons = why_not_eligible(daemonset, node)
    if not reasons:
        yield "It is eligible: the template selects it, and tolerates each taint that would keep a pod off."
    elif node.name in assessment.coverage_by_node:
        yield f"It will be eligible once it is up. For now, {'; and '.join(reasons)}."
    elif context.cluster.daemon_pods(daemonset, node.name):
        yield "A pod that is there stays if only a NoSchedule taint is in the way, but none is created."
    coverage = describe_coverage(daemonset, assessment, node)
    yield (
        f"It is {coverage}."
        if node.name not in assessment.coverage_by_node
        else f"The daemon here: {coverage}."
    )


def room_section(context: DiagnosisContext, node: Node, wanted: Iterable[str]) -> Section:
    """Return a table of the node's allocatable resources, the pods that use them, and what is left.

    CPU, memory and pods always have a column, and so does each resource in `wanted`.
    """
    room, pods = context.reservations.of(node), context.cluster.node_info(node.name).pods.values()
    resources = list(dict.fromkeys((CPU, MEMORY, *sorted(set(wanted) - {PODS}), PODS)))

    def row(name: str, amounts: Resources, bound: str = "", priority: str = "") -> list[str]:
        return [name, *(format_amount(each, amounts.get(each, 0)) for each in resources), priority, bound]

    ordered = sorted(pods, key=lambda pod: (pod.arrived, pod.key))
    shown = [pod for pod in ordered if not pod.is_workload] + [p for p in ordered if p.is_workload][
        -_MAX_ROWS:
    ]
    rows = [
        ["", *(each.upper() for each in resources), "PRIORITY", "BOUND"],
        row("allocatable", node.allocatable),
    ]
    if earlier := [pod for pod in ordered if pod not in shown]:
        rows.append(row(f"- {count(len(earlier), 'earlier workload pod')}", requests_of(earlier)))
    for pod in filter(shown.__contains__, ordered):
        role = (
            "terminating" if pod.deleted else "daemon" if pod.is_daemon else "static" if pod.is_static else ""
        )
        name = f"- {pod.key}" + (f" ({role})" if role else "")
        rows.append(
            row(
                name,
                pod.requirements.requests,
                _short_time(pod.arrived, context.now),
                str(pod.requirements.priority),
            )
        )
    rows.append(row("= free", room.free))
    for holds, outcome in ((room.holds, "fits"), (room.unfit, "does not fit")):
        rows += [
            row(f"{h.daemon.key} is due, and {outcome}", h.delta, "", str(h.requirements.priority))
            for h in holds
        ]
    return Section("The node's room", table=rows)


def _short_time(when: Instant, now: Instant) -> str:
    """Return the time of day of a moment in the last 24 hours, or else its date."""
    date, _, time = format_instant(when).partition("T")
    return time if now - when < 86_400 else date


def _status_section(workload: Workload, desired: int, available: int, updated: int) -> Section:
    """Return a section on what the workload's own status claims."""
    seen = f"Generation {workload.observed_generation} of {workload.generation} is observed."
    conditions = [
        f"{c.type} is {c.status} ({c.reason}): {redact_env(c.message, workload)}" for c in workload.conditions
    ]
    counts = f"{available} of {desired} available, {updated} up to date."
    return Section(
        "What its status says, which the verdict does not rest on", [f"{counts} {seen}", *conditions]
    )


def _deployment_sections(
    context: DiagnosisContext, deployment: Deployment, node: Node | None
) -> Iterator[Section]:
    """Yield a Deployment's needs, its ReplicaSets, its pods of interest and its status."""
    rollout = Rollout.of(context.cluster, deployment)
    pods = {each.name: [*context.cluster.owned_by(POD, each)] for each in rollout.sets}
    new = pods[rollout.current.name] if rollout.current else []
    requirements = new[0].requirements if new else deployment.template.requirements
    bounds = f"at least {deployment.floor} available and at most {deployment.ceiling} in all"
    deadline = format_duration(deployment.progress_deadline) if deployment.has_deadline else "none"
    strategy = (
        f"Updates: {'Recreate' if deployment.recreate else f'RollingUpdate, {bounds}'}. Deadline: {deadline}."
    )
    yield Section(
        "What it needs", [*_needs(requirements, "as admitted" if new else "by its template"), strategy]
    )

    rows = [["REPLICASET", "REVISION", "WANTS", "HAS", "READY", "IMAGES"]]
    for each in sorted(rollout.sets, key=lambda each: (each is not rollout.current, -each.revision))[
        :_MAX_ROWS
    ]:
        live = [pod for pod in pods[each.name] if pod.active]
        revision = f"{each.revision}{' (current)' if each is rollout.current else ''}"
        numbers = each.replicas, len(live), sum(pod.ready for pod in live)
        rows.append([each.name, revision, *map(str, numbers), listing(each.template.requirements.images)])
    absent = [] if rollout.current else ["None has the Deployment's template."]
    yield Section("Its ReplicaSets", absent, rows if rollout.sets else ())

    revisions = {pod.key: "old" for group in pods.values() for pod in group} | {
        pod.key: "current" for pod in new
    }
    every = [pod for group in pods.values() for pod in group]
    if chosen := [pod for pod in every if (pod.node == node.name if node else not pod.ready)]:
        title = f"Its pods on {node.name}" if node else "Its pods that are not Ready"
        yield Section(title, table=_pod_table(context, chosen, revisions))
    if node is not None:
        if waiting := next((pod for pod in new if not pod.node and pod.active), None):
            yield Section(
                f"On {node.name}", [f"Pending pod {waiting.name} {_fit_on(context, waiting, node)}."]
            )
        yield room_section(context, node, requirements.requests)
    yield _status_section(
        deployment,
        deployment.replicas,
        deployment.counts.available_replicas,
        deployment.counts.updated_replicas,
    )


def _fit_on(context: DiagnosisContext, pod: Pod, node: Node) -> str:
    """Return whether a pending pod could go on the node, in words that follow its name."""
    if why := unsupported_feature(pod.requirements, context.cluster, node):
        return f"cannot be judged: {why}"
    reasons = listing([failure.reason for failure in Filters(context.cluster, pod).run(node)])
    return f"cannot go there: {reasons}" if reasons else "passes the scheduling filters there"


def _statefulset_sections(
    context: DiagnosisContext, statefulset: StatefulSet, node: Node | None
) -> Iterator[Section]:
    """Yield a StatefulSet's needs and its pods, and the node's room if one is named."""
    pods = list(context.cluster.owned_by(POD, statefulset))
    new = [pod for pod in pods if is_updated(statefulset, pod)]
    requirements = new[0].requirements if new else statefulset.template.requirements
    strategy = "OnDelete" if statefulset.on_delete else f"RollingUpdate, partition {statefulset.partition}"
    policy = "OrderedReady" if statefulset.ordered else "Parallel"
    facts = (
        f"Updates: {strategy}. Pod management: {policy}.",
        f"Its newest revision is {statefulset.update_revision or 'not known yet'}.",
    )
    yield Section(
        "What it needs", [*_needs(requirements, "as admitted" if new else "by its template"), *facts]
    )
    revisions = {pod.key: "current" if is_updated(statefulset, pod) else "old" for pod in pods}
    if chosen := [pod for pod in pods if node is None or pod.node == node.name]:
        title = f"Its pods on {node.name}" if node else "Its pods"
        yield Section(title, table=_pod_table(context, chosen, revisions))
    if node is not None:
        yield room_section(context, node, requirements.requests)


def _pod_table(context: DiagnosisContext, pods: Sequence[Pod], revisions: dict[str, str]) -> list[list[str]]:
    """Return a table of some pods, with those that are not Ready first."""
    rows = [["POD", "REVISION", "NODE", "AGE", "STATE"]]
    for pod in sorted(pods, key=lambda pod: (pod.ready, natural_order(pod.name)))[:_MAX_ROWS]:
        rows.append([pod.name, revisions[pod.key], pod.node or "-", context.age(pod.created), pod_state(pod)])
    if len(pods) > _MAX_ROWS:
        rows.append([f"and {len(pods) - _MAX_ROWS} more", "", "", "", ""])
    return rows


def pod_state(pod: Pod) -> str:
    """Return a pod's state in a few words, much as `kubectl get pods` shows it."""
    if pod.deleted is not None:
        return "Terminating"
    if pod.ready:
        return "Ready"
    reason = pod.container_failure or pod.unscheduled
    return f"{pod.phase}, {reason.reason if reason else pod.reason or 'not Ready'}"
