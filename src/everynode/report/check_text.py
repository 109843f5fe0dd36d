"""Print the reports of `check` and `explain` in a terminal."""

import shlex
from functools import partial

from everynode.diagnosis.core.digest import (
    all_notes,
    full_name,
    groups_of,
    headline,
    ignored_summary,
    is_node_fault,
    only_node_faults,
    pod_counts,
    reason_in,
)
from everynode.diagnosis.core.explanation import Explanation
from everynode.diagnosis.core.faulty_nodes import faulty_nodes
from everynode.diagnosis.core.findings import Assessment, Finding, Report, Verdict
from everynode.diagnosis.core.targets import short_name
from everynode.diagnosis.core.wording import count, listing
from everynode.model.times import format_instant
from everynode.report.findings_text import print_findings, print_findings_within, print_list, print_rest
from everynode.report.terminal import Part, Terminal

_STYLES = {
    Verdict.DEGRADED: "bold red",
    Verdict.UNKNOWN: "magenta",
    Verdict.PAUSED: "yellow",
    Verdict.PROGRESSING: "cyan",
    Verdict.HEALTHY: "green",
}
_SCREEN = 44
"""The number of lines within which `check` tries to stay."""
_MAX_WORKLOADS = 8
"""The most rows in the table of workloads. Healthy ones are listed only if all workloads fit."""
_MAX_GROUPS_WITH_TABLE = 4


def print_report(terminal: Terminal, report: Report) -> None:
    """Print the report in about one screen, leaving out the least important details first."""
    _print_overview(terminal, report)
    others = (_print_overview, _print_remarks, partial(_print_next_step, shortened=True))
    lines = _SCREEN - sum(terminal.height_of(partial(part, report=report)) for part in others)
    shortened = print_findings_within(terminal, report.findings, lines)
    _print_remarks(terminal, report)
    _print_next_step(terminal, report, shortened)


def _print_heading(terminal: Terminal, title: str, aside: str) -> None:
    if len(title) + len(aside) + 4 <= terminal.width:
        terminal.line((title, "bold"), (f"  ({aside})", "dim"))
    else:
        terminal.paragraph(title, style="bold")
        terminal.line((f"({aside})", "dim"))


def _print_overview(terminal: Terminal, report: Report) -> None:
    """Print the headline and the table of workloads."""
    nodes = f"{count(len(report.nodes), 'node')}, " if report.nodes and not report.node else ""
    _print_heading(terminal, headline(report), f"{nodes}as of {format_instant(report.now)}")
    if len(groups_of(report.findings)) > _MAX_GROUPS_WITH_TABLE:
        # Leave the table out. The findings name the workloads too, and the lines are better spent on them.
        return
    listed = list(report.workloads)
    if len(listed) > _MAX_WORKLOADS:
        listed = [each for each in listed if each.verdict is not Verdict.HEALTHY or each.findings]
    # A dead node would otherwise fill the table with every workload that it ran.
    only_on_bad_nodes = [each for each in listed if only_node_faults(each)]
    if len(only_on_bad_nodes) > 1:
        listed = [each for each in listed if not only_node_faults(each)]
    if listed:
        terminal.line()
        _print_workloads(terminal, report, listed[:_MAX_WORKLOADS])
        print_rest(terminal, len(listed) - _MAX_WORKLOADS, "workload")
    if len(only_on_bad_nodes) > 1:
        names = listing([short_name(each) for each in only_on_bad_nodes])
        terminal.line()
        terminal.paragraph(
            f"{len(only_on_bad_nodes):,} workloads have no fault but an unusable node: {names}."
        )


def _print_workloads(terminal: Terminal, report: Report, workloads: list[Assessment]) -> None:
    header = ["NAMESPACE", "WORKLOAD", "VERDICT", "AVAILABLE", "UP-TO-DATE", "WHY"]
    rows: list[list[Part]] = []
    for each in workloads:
        verdict = each.verdict.value, _STYLES[each.verdict]
        rows.append([each.namespace, short_name(each), verdict, *pod_counts(each), reason_in(report, each)])
    if not any(row[-1] for row in rows):
        header[-1] = ""
    elif terminal.width < 100:
        # Drop UP-TO-DATE to make room for the reason, which names an update that is under way.
        del header[4]
        for row in rows:
            del row[4]
    terminal.table(header, rows, wrap=True)


def _print_remarks(terminal: Terminal, report: Report) -> None:
    most = 3 if report.findings else 8
    print_list(terminal, "Ignored", ignored_summary(report), most)
    print_list(terminal, "Notes", all_notes(report), most)


def _print_next_step(terminal: Terminal, report: Report, shortened: bool) -> None:
    """Print the command that explains the first finding."""
    judged = (each.findings[0] for each in report.workloads if each.findings and each.desired is not None)
    if first := next(judged, None):
        lead = "Details were left out to fit a screen; `-o markdown` has them. " if shortened else ""
        terminal.line()
        terminal.paragraph(f"{lead}For the whole reasoning:", style="dim")
        terminal.line(f"  {_explain_command(first)}")


def _explain_command(finding: Finding) -> str:
    if is_node_fault(finding):
        return shlex.join(("everynode", "explain", f"node/{finding.node}"))
    node = ("--node", finding.node) if finding.node else ()
    return shlex.join(("everynode", "explain", short_name(finding), "-n", finding.namespace, *node))


def print_nodes(terminal: Terminal, report: Report) -> None:
    """Print every node that has findings, grouped by pool, zone and instance type."""
    groups = faulty_nodes(report)
    faulty = sum(len(group.findings) for group in groups)
    total = 1 if report.node else max(len(report.nodes), faulty)
    title = f"{faulty:,} of {count(total, 'node')} {'has' if faulty == 1 else 'have'} findings"
    _print_heading(terminal, title, f"as of {format_instant(report.now)}")
    for group in groups:
        terminal.line()
        share = f"{len(group.findings):,} of {count(group.total, 'node')}"
        terminal.paragraph(f"{group.origin}: {share}", style="bold")
        rows = [(node, _causes_on_node(findings)) for node, findings in group.findings.items()]
        terminal.table((), rows, indent=2, wrap=True)
    elsewhere = [f"{full_name(each)}: {each.cause}" for each in report.findings if each.node is None]
    print_list(terminal, "Findings that concern no single node", list(dict.fromkeys(elsewhere)))
    _print_remarks(terminal, report)


def _causes_on_node(findings: list[Finding]) -> str:
    """Return each cause on a node with the workloads that it affects, such as `room-taken: ds/logs`."""
    by_cause: dict[str, dict[str, str]] = {}
    for finding in findings:
        by_cause.setdefault(finding.cause, {})[full_name(finding)] = short_name(finding)
    return "; ".join(f"{cause}: {listing(names.values())}" for cause, names in by_cause.items())


def print_explanation(terminal: Terminal, explanation: Explanation) -> None:
    """Print the evidence, section by section, and then every finding in full."""
    report, as_of = explanation.report, f"as of {format_instant(explanation.report.now)}"
    if explanation.is_of_node:
        _print_heading(terminal, headline(report), as_of)
    else:
        (workload,) = report.workloads
        _print_heading(terminal, f"{full_name(workload)} is {workload.verdict}", as_of)
        if workload.desired is not None:
            waiting = f" It is waiting for {workload.waiting_for}." if workload.waiting_for else ""
            terminal.paragraph(f"By its pods, it has {describe_counts(workload)}.{waiting}")
    for section in explanation.sections:
        terminal.line()
        terminal.line((section.title, "bold"))
        for sentence in section.sentences:
            terminal.paragraph(sentence, "  - " if len(section.sentences) > 1 else "  ")
        if section.table:
            terminal.table(section.table[0], section.table[1:], indent=2, wrap=section.wraps)
    print_findings(terminal, report.findings)
    print_list(terminal, "Notes", report.notes)


def describe_counts(workload: Assessment) -> str:
    """Return a phrase such as `7/8 available, 8/8 up to date`."""
    return "{} available, {} up to date".format(*pod_counts(workload))
