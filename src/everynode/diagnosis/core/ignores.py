"""Parses the entries of an ignore file, and sets aside the findings that they accept."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase

from everynode.diagnosis.core.findings import Finding, IgnoredFinding, Report, StaleIgnore, Subject, Verdict
from everynode.diagnosis.core.selection import Selection
from everynode.diagnosis.core.targets import kind_named, short_name
from everynode.errors import CannotRun
from everynode.model.causes import Cause
from everynode.model.times import Instant, format_instant, parse_instant

_MATCHERS = ("workload", "namespace", "node", "cause")
_FIELDS = (*_MATCHERS, "reason", "expires")
_PATTERN = re.compile(r"[a-z0-9.*?-]{1,253}")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_DAY = 86_400


@dataclass(frozen=True, slots=True)
class IgnoreEntry:
    """One entry of an ignore file. An empty field matches anything, and names may contain `*` and `?`."""

    number: int
    reason: str
    kind: str = ""
    name: str = ""
    namespace: str = ""
    node: str = ""
    cause: str = ""
    expires: Instant | None = None
    """The last moment at which the entry applies."""

    def names(self, subject: Subject) -> bool:
        """Return whether the entry's workload and namespace match this workload."""
        return (
            self.kind in ("", subject.kind)
            and _matches(subject.name, self.name)
            and _matches(subject.namespace, self.namespace)
        )

    def accepts(self, finding: Finding) -> bool:
        return self.cause in ("", finding.cause) and self.names(finding) and _matches(finding.node, self.node)

    def __str__(self) -> str:
        workload = short_name(Subject(self.kind, "", self.name)) if self.kind else ""
        values = zip(_MATCHERS, (workload, self.namespace, self.node, self.cause), strict=True)
        return f"Ignore entry {self.number} ({', '.join(f'{key} {value}' for key, value in values if value)})"


def _matches(name: str | None, pattern: str) -> bool:
    return not pattern or (name is not None and fnmatchcase(name, pattern))


def parse_ignores(documents: Sequence[object], source: str) -> list[IgnoreEntry]:
    """Return the entries in an ignore file's YAML documents. `source` names the file in errors.

    Anything doubtful is an error, because a field that was skipped would make an entry accept more.
    """
    items: list[object] = []
    for document in documents:
        if isinstance(document, dict) and document.keys() == {"ignore"}:
            document = document["ignore"]
        if document is not None and not isinstance(document, list):
            raise CannotRun(f"{source}: must have a list of entries, and nothing else, under `ignore:`")
        items += document or ()
    entries = []
    for number, item in enumerate(items, 1):
        try:
            entries.append(_parse_entry(number, item))
        except ValueError as error:
            raise CannotRun(f"{source}, entry {number}: {error}") from None
    return entries


def _parse_entry(number: int, item: object) -> IgnoreEntry:
    """Convert one item of the ignore file, or raise ValueError with a message for the user."""
    if not isinstance(item, dict):
        raise ValueError("must have fields such as `workload: ds/logs` and `reason: ...`")
    for key, value in item.items():
        if key not in _FIELDS:
            raise ValueError(f"unknown field {key[:60]!r}; {_choices(key, _FIELDS)}")
        if value is None or (isinstance(value, str) and not value.strip()):
            raise ValueError(f"`{key}` is empty")
        if not isinstance(value, str):
            raise ValueError(f"`{key}` must be one piece of text; put it in quotes")
    fields = {key: value.strip() for key, value in item.items()}
    if "reason" not in fields:
        raise ValueError("has no `reason`; say why the finding is accepted")
    if fields.keys().isdisjoint(_MATCHERS):
        raise ValueError(f"would accept every finding; give at least one of {', '.join(_MATCHERS)}")
    if (cause := fields.get("cause", "")) and cause not in list(Cause):
        raise ValueError(f"unknown cause {cause[:60]!r}; {_choices(cause, list(Cause))}")
    spelling, _, name = fields.get("workload", "").partition("/")
    kind = kind_named(spelling) or ""
    if "workload" in fields and not (kind and name):
        raise ValueError(f"{fields['workload'][:80]!r} is not a workload such as ds/logs or deploy/*")
    namespace, node = fields.get("namespace", ""), fields.get("node", "")
    for pattern in filter(None, (name, namespace, node)):
        if not _PATTERN.fullmatch(pattern):
            raise ValueError(f"{pattern[:80]!r} is neither a name nor a pattern such as gpu-*")
    expires = _parse_expiry(fields["expires"]) if "expires" in fields else None
    return IgnoreEntry(number, fields["reason"], kind, name, namespace, node, cause, expires)


def _choices(word: str, known: Sequence[str]) -> str:
    close = get_close_matches(word[:60].lower(), known, 1)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def _parse_expiry(text: str) -> Instant:
    """Parse a date or a time. A date includes the whole of that day, in UTC."""
    try:
        if _DATE.match(text):
            return parse_instant(text) + (_DAY - 1 if _DATE.fullmatch(text) else 0)
    except ValueError:
        pass
    raise ValueError(f"`expires`: {text[:60]!r} is not a date such as 2027-01-31")


def apply_ignores(
    report: Report, entries: Sequence[IgnoreEntry], selection: Selection, unread_kinds: Collection[str]
) -> Report:
    """Move the findings that an entry accepts to `report.ignored`, and report the stale entries."""
    valid = [each for each in entries if each.expires is None or report.now < each.expires + 1]
    used: set[IgnoreEntry] = set()
    ignored, workloads = [], []
    for workload in report.workloads:
        candidates, kept = [each for each in valid if each.names(workload)], []
        for finding in workload.findings:
            if accepting := [each for each in candidates if each.accepts(finding)]:
                used.update(accepting)
                ignored.append(IgnoredFinding(finding, accepting[0].reason, accepting[0].expires))
            else:
                kept.append(finding)
        workloads.append(replace(workload, findings=tuple(kept)))
    stale = []
    for entry in entries:
        if entry.expires is not None and entry not in valid:
            message = f"{entry} expired at {format_instant(entry.expires)}. Renew it or remove it."
            stale.append(StaleIgnore(entry.number, True, message))
        elif entry not in used and entry.kind not in unread_kinds and _was_judged(entry, report, selection):
            stale.append(StaleIgnore(entry.number, False, f"{entry} matches no finding. Remove it."))
    workloads.sort(key=lambda each: not each.findings)
    return replace(report, workloads=tuple(workloads), ignored=tuple(ignored), stale_ignores=tuple(stale))


def _was_judged(entry: IgnoreEntry, report: Report, selection: Selection) -> bool:
    """Return whether the report covers everything that the entry could match.

    One ignore file can serve several pipelines, each of which checks only a part of the cluster.
    """
    named = [each for each in report.workloads if entry.names(each)]
    if any(each.verdict is Verdict.UNKNOWN for each in named):
        return False
    if report.node and entry.node != report.node:
        return False
    if selection.targets or selection.selector is not None:
        return any((each.name, each.namespace) == (entry.name, entry.namespace) for each in named)
    return not selection.namespaces or entry.namespace in selection.namespaces
