"""Writes a plan as a table, as JSON, as Markdown or as an HTML page."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from everynode.diagnosis.core.wording import count, listing
from everynode.forecast import change_report
from everynode.forecast.change_report import DAEMON_COLUMNS, HOURS_A_MONTH, daemon_cells, unplaced_json
from everynode.forecast.core.change import Change, capacity_failures
from everynode.forecast.core.forecast import Forecast, NewNode, UnplacedWorkload
from everynode.forecast.core.starvation import Starved
from everynode.forecast.savings_report import (
    MOVE_COLUMNS,
    blocked_entries,
    move_cells,
    savings_json,
    savings_summary,
)
from everynode.model.daemonsets import EXPECT_NODES
from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.quantities import CPU, MEMORY, PODS, Resources, minus, total
from everynode.model.records import Json, Key
from everynode.report import markdown
from everynode.report.terminal import Terminal, write_document
from everynode.solver.solution import Offering

_SHOWN_RESOURCES = (CPU, MEMORY, PODS)
_NODE_COLUMNS = ("Pool", "Type", "Nodes", "Pods", "Hourly", "Daemons", "Their CPU", "Memory", "Pod slots")
_MOST_NODES_NAMED = 8
_MOST_ROWS_IN_COMMENT = 10
_MOST_NOTES_IN_COMMENT = 25
_LONGEST_LINE_IN_COMMENT = 500


@dataclass(frozen=True, slots=True)
class PlanReport:
    """A plan and, with `--change`, its difference from the plan without the change."""

    forecast: Forecast
    change: Change | None
    allow_fewer_nodes: bool

    @property
    def starved(self) -> Sequence[Starved]:
        """The starved daemons that count against the verdict."""
        return self.change.newly_starved if self.change else self.forecast.starved

    @property
    def unplaced(self) -> Sequence[UnplacedWorkload]:
        """The unplaced pods that count against the verdict."""
        return self.change.newly_unplaced if self.change else self.forecast.unplaced

    @property
    def failures(self) -> Sequence[str]:
        """Why the plan fails, as clauses. If there are none, it passes."""
        if self.change:
            return self.change.failures
        removed = {} if self.allow_fewer_nodes else self.forecast.removed_daemons
        failures = [f"{key} would leave all of its {count(nodes, 'node')}" for key, nodes in removed.items()]
        failures += [
            f"{key} would leave all its nodes, although its {EXPECT_NODES} annotation demands some"
            for key in self.forecast.removed_daemons
            if self.allow_fewer_nodes and self.forecast.daemons[key].expected_but_excluded
        ]
        return failures + capacity_failures(self.starved, self.unplaced)

    @property
    def notes(self) -> Sequence[str]:
        return (self.change or self.forecast).notes

    @property
    def verdict(self) -> tuple[str, str]:
        """The verdict as a word or two, and the sentence that explains it."""
        if self.forecast.missing_input:
            return "Cannot judge", self.forecast.missing_input[0]
        if self.failures:
            return "Fails", f"{listing(self.failures)}."
        if self.change and any(each.lost for each in self.change.daemons):
            return "Passes", "daemons would leave nodes, which is allowed, and nothing else gets worse."
        return "Passes", "the change makes nothing worse." if self.change else "everything fits."

    @property
    def summary(self) -> list[str]:
        if self.forecast.missing_input:
            return []
        return change_report.change_summary(self.change) if self.change else _summary(self.forecast)


def print_plan(report: PlanReport, output: str) -> None:
    """Write the report to standard output, in a format of `-o`."""
    if output == "table":
        _print_table(report, Terminal())
    else:
        write_document({"json": as_json, "markdown": _as_markdown, "html": _as_html}[output](report))


class _NodeGroup(NamedTuple):
    """The new nodes of one pool and instance type that run the same daemons."""

    offering: Offering
    nodes: int
    pods: Mapping[Key, int]
    daemon_share: Mapping[str, float]
    workload_share: Mapping[str, float]

    @property
    def hourly(self) -> str:
        listed = self.offering.type
        return f"{self.nodes * listed.price:,.4f}" if listed.priced else "unknown"

    def cells(self) -> list[str]:
        """Return a row under `_NODE_COLUMNS`."""
        offering = self.offering
        counts = str(self.nodes), str(sum(self.pods.values()))
        daemons = str(len(offering.overhead.daemons))
        shares = (f"{share:.1%}" for share in self.daemon_share.values())
        return [offering.pool.name, offering.type.name, *counts, self.hourly, daemons, *shares]


def _node_groups(forecast: Forecast) -> list[_NodeGroup]:
    alike: dict[object, list[NewNode]] = {}
    for node in forecast.nodes:
        offering = node.launch.offering
        key = offering.pool.name, offering.type.name, offering.type.price, offering.overhead.daemons
        alike.setdefault(key, []).append(node)
    groups = []
    for nodes in alike.values():
        offering, pods = nodes[0].launch.offering, total(node.pods for node in nodes)
        workloads = total(minus(node.launch.requests, offering.overhead.requests) for node in nodes)
        shares = _shares(offering.overhead.requests, offering, 1), _shares(workloads, offering, len(nodes))
        groups.append(_NodeGroup(offering, len(nodes), dict(sorted(pods.items())), *shares))
    return groups


def _shares(requests: Resources, offering: Offering, nodes: int) -> dict[str, float]:
    """Return the share of the allocatable of this many nodes that the requests take."""
    sizes = {name: max(offering.allocatable.get(name, 0) * nodes, 1) for name in _SHOWN_RESOURCES}
    return {name: requests.get(name, 0) / size for name, size in sizes.items()}


def _summary(forecast: Forecast) -> list[str]:
    sentences = ["No nodes would be launched." if forecast.unplaced else "No new nodes are needed."]
    if forecast.nodes:
        cost, pods = forecast.hourly_cost, sum(len(node.launch.pods) for node in forecast.nodes)
        launch = f"Launch {count(len(forecast.nodes), 'node')} for {count(pods, 'pod')}"
        if all(node.launch.offering.type.priced for node in forecast.nodes):
            sentences = [f"{launch}: {cost:,.4f} an hour, {cost * HOURS_A_MONTH:,.2f} a month."]
        else:
            sentences = [f"{launch}, at an unknown cost."]
        if forecast.lower_bound:
            sentences.append(f"No plan can cost less than {forecast.lower_bound:,.4f} an hour.")
    if on_existing := sum(sum(pods.values()) for pods in forecast.on_existing.values()):
        sentences.append(f"Existing nodes take {count(on_existing, 'pod')}.")
    return sentences


def _starved_together(starved: Iterable[Starved]) -> dict[tuple[Key, str], list[str]]:
    """Return the nodes on which each daemon is starved for each reason."""
    nodes: dict[tuple[Key, str], list[str]] = {}
    for each in sorted(starved, key=lambda each: each.daemon):
        nodes.setdefault((each.daemon, each.message), []).append(each.node)
    return nodes


def _problem_sections(report: PlanReport) -> list[tuple[str, list[str]]]:
    """Return the title and the entries of each list of problems that is not empty."""
    starved, unplaced, change = report.starved, report.unplaced, report.change
    starved_title, unplaced_title = ("Newly starved", "Newly unplaced") if change else ("Starved", "Unplaced")
    sections = [
        ("Nodes that lose a daemon", change_report.lost_entries(change) if change else []),
        (
            f"{unplaced_title}: {count(sum(each.pods for each in unplaced), 'pod')}",
            [f"{key} ({count(pods, 'pod')}): {why}" for key, pods, why in unplaced],
        ),
        (
            f"{starved_title}: {count(len({each.node for each in starved}), 'node')}",
            [
                f"{key} on {listing(nodes, _MOST_NODES_NAMED)}: {why}"
                for (key, why), nodes in _starved_together(starved).items()
            ],
        ),
        ("Pods that would have to move", change_report.moved_entries(report.forecast.moved)),
    ]
    return [(title, entries) for title, entries in sections if entries]


def _print_table(report: PlanReport, terminal: Terminal) -> None:
    """Print the plan in the terminal's format, which is `-o table`."""

    def table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
        if rows:
            terminal.table([title.upper() for title in header], rows, right=range(text_columns, len(header)))
            terminal.line()

    def section(title: str, entries: Iterable[str], style: str) -> None:
        terminal.line()
        terminal.line((title, style))
        for entry in entries:
            terminal.paragraph(entry, lead="  - ")

    word, reason = report.verdict
    if report.change or word != "Passes":
        terminal.paragraph(reason, lead=(f"{word}: ", "bold green" if word == "Passes" else "bold red"))
        if report.summary:
            terminal.line()
    if report.change:
        table(DAEMON_COLUMNS, [daemon_cells(each) for each in report.change.daemons], 1)
    table(_NODE_COLUMNS, [group.cells() for group in _node_groups(report.forecast)], 2)
    if report.summary:
        terminal.paragraph(" ".join(report.summary))
    for title, entries in _problem_sections(report):
        section(title, entries, "bold red")
    if savings := report.forecast.savings:
        terminal.line()
        table(MOVE_COLUMNS, [move_cells(move) for move in savings.moves], 2)
        terminal.paragraph(" ".join((savings_summary(savings), *savings.notes)))
        if blocked := blocked_entries(savings):
            rest = len(blocked) - _MOST_NODES_NAMED
            more = [f"And {count(rest, 'more node')}, which -o json lists."] if rest > 0 else []
            section("Nodes that consolidation must keep", [*blocked[:_MOST_NODES_NAMED], *more], "bold")
    if report.notes:
        section("Notes", report.notes, "bold")


def _as_markdown(report: PlanReport) -> str:
    """Return a pull request comment. Its lists are cut short, to keep it within GitHub's size limit."""

    def shortened(text: str) -> str:
        return text if len(text) <= _LONGEST_LINE_IN_COMMENT else f"{text[:_LONGEST_LINE_IN_COMMENT]}..."

    def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
        shown = [[*map(shortened, row)] for row in rows[:_MOST_ROWS_IN_COMMENT]]
        rest = [f"And {count(len(rows) - len(shown), 'more row')}."] if len(rows) > len(shown) else []
        return [markdown.table(header, shown), *rest] if rows else []

    word, reason = report.verdict
    blocks = [f"**{word}:** {markdown.escape(shortened(reason))}", markdown.escape(" ".join(report.summary))]
    # Show this outside the folded notes, because a manifest in the wrong namespace can make any change pass.
    if same_name_notes := report.forecast.same_name_notes:
        blocks += [
            "**Check the namespace**",
            markdown.bullets([*map(shortened, same_name_notes)], _MOST_ROWS_IN_COMMENT),
        ]
    if report.change:
        daemons = sorted(report.change.daemons, key=lambda each: (-len(each.lost), -abs(each.growth(MEMORY))))
        blocks += table(DAEMON_COLUMNS, [daemon_cells(each) for each in daemons])
    blocks += table(_NODE_COLUMNS[:5], [group.cells()[:5] for group in _node_groups(report.forecast)])
    for title, entries in _problem_sections(report):
        blocks += [f"**{title}**", markdown.bullets([*map(shortened, entries)], _MOST_ROWS_IN_COMMENT)]
    if (savings := report.forecast.savings) and savings.moves:
        blocks += [markdown.escape(" ".join((savings_summary(savings), *savings.notes)))]
    if report.notes:
        notes = markdown.bullets([*map(shortened, report.notes)], _MOST_NOTES_IN_COMMENT)
        title = f"{count(len(report.notes), 'note')} on what was assumed or left out"
        blocks += [f"<details><summary>{title}</summary>", notes, "</details>"]
    return "\n\n".join(filter(None, blocks)) + "\n"


def as_json(report: PlanReport) -> str:
    forecast = report.forecast
    body = {
        "schema": 1,
        "hourlyCost": round(forecast.hourly_cost, 6),
        "lowerBound": round(forecast.lower_bound, 6),
        "nodes": [_node_json(node) for node in forecast.nodes],
        "existing": [{"node": node, "pods": pods} for node, pods in forecast.on_existing.items()],
        "unplaced": unplaced_json(forecast.unplaced),
        "starved": [each._asdict() for each in forecast.starved],
        "notes": report.notes,
    }
    if report.change:
        body["change"] = change_report.change_json(report.change)
    if forecast.savings:
        body["consolidation"] = savings_json(forecast.savings)
    return json.dumps(body, indent=2) + "\n"


def _node_json(node: NewNode) -> Json:
    offering = node.launch.offering
    shares = _shares(offering.overhead.requests, offering, 1)
    return {
        "pool": offering.pool.name,
        "instanceType": offering.type.name,
        "zone": offering.zone or None,
        "capacityType": offering.labels.get(CAPACITY_TYPE),
        "price": offering.type.price if offering.type.priced else None,
        "daemons": offering.overhead.daemons,
        "daemonShare": {name: round(share, 4) for name, share in shares.items()},
        "pods": node.pods,
    }


def _as_html(report: PlanReport) -> str:
    from everynode.report.pages import render_page  # Jinja is slow to import.

    return render_page(
        "plan.html",
        "everynode plan",
        report=report,
        forecast=report.forecast,
        groups=_node_groups(report.forecast),
        starved=_starved_together(report.starved),
        daemon_cells=daemon_cells,
        move_cells=move_cells,
        savings_summary=savings_summary,
        listed=lambda pods: ", ".join(f"{number} × {workload}" for workload, number in pods.items()),
    )
