"""Summarises a report for people: a headline, a short reason for each verdict, and groups of findings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from everynode.diagnosis.core.findings import Assessment, Finding, Problem, Report, Subject, Verdict
from everynode.diagnosis.core.targets import short_name
from everynode.diagnosis.core.wording import count, listing
from everynode.model.causes import Cause
from everynode.model.times import Instant, format_instant


def is_node_fault(finding: Finding) -> bool:
    """Return whether a finding is about the node itself, and so is the same for every workload there."""
    return finding.cause is Cause.NODE_UNUSABLE and finding.node is not None


def node_faults(findings: Iterable[Finding]) -> dict[str, list[Finding]]:
    """Return the findings that are about a node itself, by node."""
    by_node: dict[str, list[Finding]] = {}
    for finding in filter(is_node_fault, findings):
        by_node.setdefault(finding.node or "", []).append(finding)
    return by_node


def only_node_faults(workload: Assessment) -> bool:
    """Return whether a workload has findings, all of which are faults of its nodes."""
    return bool(workload.findings) and all(map(is_node_fault, workload.findings))


class GroupRow(NamedTuple):
    """One line of a group: where some of its findings are, and those findings."""

    label: str
    findings: Sequence[Finding]

    @property
    def detail(self) -> str:
        """Return the first finding's detail, marked as an example if the others differ."""
        first = self.findings[0]
        if all(each.problem.detail == first.problem.detail for each in self.findings):
            return first.problem.detail
        return f"{f'On {first.node}' if first.node else 'For example'}: {first.problem.detail}"

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.label, self.detail)))


class FindingGroup(NamedTuple):
    """Findings that share a cause, a summary and advice, and so are printed as one block."""

    by_workload: Sequence[Sequence[Finding]]

    @property
    def example(self) -> Finding:
        return self.by_workload[0][0]

    @property
    def problem(self) -> Problem:
        return self.example.problem

    @property
    def findings(self) -> list[Finding]:
        return [finding for findings in self.by_workload for finding in findings]

    def commands(self, workloads: int) -> list[str]:
        """Return the commands for the first finding of each of the first few workloads, without repeats."""
        firsts = (findings[0] for findings in self.by_workload[:workloads])
        return list(dict.fromkeys(command for each in firsts for command in each.problem.commands))

    @property
    def extent(self) -> str:
        """Describe who is affected and where, such as `ds/logs in obs, on 3 nodes`."""
        several = len(self.by_workload) > 1
        who = count(len(self.by_workload), "workload") if several else full_name(self.example)
        nodes = nodes_of(self.findings)
        if not nodes:
            return who
        where = count(len(nodes), "node") if len(nodes) > 1 else nodes[0]
        return f"{where}, affecting {who}" if is_node_fault(self.example) else f"{who}, on {where}"

    def rows(self, most: int) -> list[GroupRow]:
        """Split the group into rows. A fault of a node gets one row, however many workloads it affects.

        Other findings get a row for each distinct detail, unless that makes more than `most` rows. Then they
        get a row for each workload.
        """
        if is_node_fault(self.example):
            return [GroupRow(node, findings) for node, findings in node_faults(self.findings).items()]
        alike: dict[tuple[str, ...], list[Finding]] = {}
        for finding in self.findings:
            alike.setdefault((finding.kind, finding.key, finding.problem.detail), []).append(finding)
        members = list(alike.values()) if len(alike) <= most else self.by_workload
        return [GroupRow(self.locate(findings), findings) for findings in members]

    def locate(self, findings: Sequence[Finding]) -> str:
        """Name the nodes of some findings, and their workload if the group has several."""
        who = [full_name(findings[0])] if len(self.by_workload) > 1 else []
        where = [f"on {some_nodes(findings)}"] if nodes_of(findings) else []
        return ", ".join(who + where)


def groups_of(findings: Iterable[Finding]) -> list[FindingGroup]:
    """Group similar findings. Groups follow the order of `Cause`, which lists root causes first."""
    alike: dict[tuple[str, ...], dict[tuple[str, str], list[Finding]]] = {}
    for finding in findings:
        group = alike.setdefault((finding.cause, finding.problem.summary, finding.problem.advice), {})
        group.setdefault((finding.kind, finding.key), []).append(finding)
    groups = (FindingGroup(list(group.values())) for group in alike.values())
    return sorted(groups, key=lambda group: list(Cause).index(group.problem.cause))


def nodes_of(findings: Iterable[Finding]) -> list[str]:
    """Return the distinct nodes of some findings, in order."""
    return list(dict.fromkeys(finding.node for finding in findings if finding.node))


def some_nodes(findings: Iterable[Finding]) -> str:
    """List as many of the findings' nodes as fit in about 40 characters, and count the rest."""
    nodes = nodes_of(findings)
    return listing(nodes, max(1, 40 // (len(nodes[0]) + 2))) if nodes else ""


def full_name(subject: Subject) -> str:
    """Return a workload's name in the form `ds/logs in obs`."""
    return f"{short_name(subject)} in {subject.namespace}"


def headline(report: Report) -> str:
    """Return a line such as `5 workloads: 3 degraded and 2 healthy`."""
    verdicts, total = Counter(each.verdict for each in report.workloads), len(report.workloads)
    ignored = f"; {count(len(report.ignored), 'finding')} ignored" if report.ignored else ""
    if report.node:
        findings = count(len(report.findings), "finding") if report.findings else "no finding"
        return f"Node {report.node}: {findings} in {count(total, 'workload')}{ignored}"
    if not total:
        return "There is no workload to judge"
    counts_text = listing([f"{verdicts[each]:,} {each}" for each in Verdict if verdicts[each]], len(Verdict))
    return f"{count(total, 'workload')}: {counts_text}{ignored}"


def reason_in(report: Report, workload: Assessment) -> str:
    """Return `short_reason`, or say why an unhealthy workload has no findings in this report."""
    if workload.findings or workload.verdict not in (Verdict.DEGRADED, Verdict.UNKNOWN):
        return short_reason(workload)
    ignored = (each.finding for each in report.ignored)
    if any((each.kind, each.key) == (workload.kind, workload.key) for each in ignored):
        return "its findings are ignored"
    return "no finding on this node" if report.node else ""


def ignored_summary(report: Report) -> list[str]:
    """Return a sentence for each reason for which findings were ignored."""
    by_entry: dict[tuple[str, Instant | None], list[Finding]] = {}
    for finding, reason, expires in report.ignored:
        by_entry.setdefault((reason, expires), []).append(finding)
    sentences = []
    for (reason, expires), findings in by_entry.items():
        workloads = listing(dict.fromkeys(map(full_name, findings)), 2)
        until = "" if expires is None else f", until {format_instant(expires)[:10]}"
        sentences.append(f"{count(len(findings), 'finding')} of {workloads}{until}: {reason}")
    return sentences


def all_notes(report: Report) -> list[str]:
    """Return the messages on stale ignore entries, followed by the report's notes."""
    return [*(each.message for each in report.stale_ignores), *report.notes]


def short_reason(workload: Assessment) -> str:
    """Return the reason for a workload's verdict in a few words."""
    by_cause: dict[str, list[Finding]] = {}
    for finding in workload.findings:
        by_cause.setdefault(finding.cause, []).append(finding)
    if workload.desired is None and workload.findings:
        return workload.findings[0].problem.summary.removeprefix("The workload ").rstrip(".")
    causes = [
        f"{cause} on {count(len(nodes), 'node')}" if (nodes := nodes_of(findings)) else cause
        for cause, findings in by_cause.items()
    ]
    return ", ".join(causes) or (f"waiting for {workload.waiting_for}" if workload.waiting_for else "")


def pod_counts(workload: Assessment) -> tuple[str, str]:
    """Return a workload's available pods and its up-to-date pods, each in the form `7/8`."""
    if workload.desired is None:
        return "?", "?"
    return f"{workload.available}/{workload.desired}", f"{workload.updated}/{workload.desired}"
