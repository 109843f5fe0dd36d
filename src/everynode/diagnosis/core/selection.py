"""Chooses the workloads that `check` judges, and narrows a report to one node."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Assessment, Finding, Report, Subject, Verdict
from everynode.diagnosis.core.report import diagnose, subjects_in
from everynode.diagnosis.core.targets import WORKLOAD_KINDS, find_node, why_absent, workload_of
from everynode.diagnosis.core.wording import listing, quoted
from everynode.errors import CannotRun
from everynode.model.causes import Cause
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.model.policies import NAMESPACE
from everynode.model.records import Kind, Object
from everynode.model.replicated import STATEFULSET
from everynode.model.selectors import Selector


@dataclass(frozen=True, slots=True)
class Selection:
    """What the user asked `check` to judge. The default is everything."""

    targets: tuple[Subject, ...] = ()
    """Workloads by kind and name. They have no namespace, and match in each of `namespaces`."""
    namespaces: tuple[str, ...] = ()
    selector: Selector | None = None
    """Workloads whose own labels match are judged as well as the targets."""
    node: str = ""
    """The whole or partial name of a node."""


def check_selection(context: DiagnosisContext, selection: Selection, warnings: Iterable[str] = ()) -> Report:
    """Judge the selected workloads. Raise `CannotRun` if a part of the selection matches nothing.

    A mistyped name must not look like a healthy cluster.
    """
    node = find_node(context.cluster, selection.node) if selection.node else None
    report = diagnose(
        context, _selected(context, selection), (*warnings, *_unread_statefulsets(context, selection))
    )
    return report if node is None else on_node(context, report, node)


def _unread_statefulsets(context: DiagnosisContext, selection: Selection) -> Iterator[str]:
    """Yield a note if pods show that there are StatefulSets which could not be read.

    It is not a finding, so that dumps and roles that were made without StatefulSets still pass.
    """
    why = context.cluster.unavailable.get(STATEFULSET)
    if why is None or (selection.targets and selection.selector is None):
        return
    names = {
        f"{pod.namespace}/{pod.owner.name}"
        for pod in context.cluster.pods.values()
        if pod.owner is not None
        and pod.owner.kind == STATEFULSET.name
        and (not selection.namespaces or pod.namespace in selection.namespaces)
    }
    if names:
        yield f"No statefulsets were read ({quoted(why)}), so these are not judged: {listing(sorted(names))}."


def require_kind(context: DiagnosisContext, target: Subject, known: Sequence[Subject]) -> None:
    """Raise `CannotRun` if a workload is unknown because its kind could not be read."""
    lacking = context.lacks(WORKLOAD_KINDS[target.kind])
    if lacking and not any((each.kind, each.name) == (target.kind, target.name) for each in known):
        raise unreadable(lacking)


def unreadable(lacking: dict[Kind[Object], str]) -> CannotRun:
    """Return the error for kinds that could not be read."""
    kinds = " or ".join(kind.plural for kind in lacking)
    return CannotRun(f"no {kinds} could be read: {next(iter(lacking.values()))}")


def _selected(context: DiagnosisContext, selection: Selection) -> list[Subject]:
    """Return the workloads that the selection names or matches, or raise `CannotRun`."""
    known, namespaces = subjects_in(context), selection.namespaces
    in_scope = [each for each in known if not namespaces or each.namespace in namespaces]
    if not in_scope:
        _require_workload_kinds(context)
    for namespace in sorted(set(namespaces) - {each.namespace for each in in_scope}):
        _require_namespace(context, namespace)
    if not selection.targets and selection.selector is None:
        return in_scope
    chosen = []
    for target in selection.targets:
        named = [each for each in in_scope if (each.kind, each.name) == (target.kind, target.name)]
        if not named:
            require_kind(context, target, known)
            raise CannotRun(why_absent(replace(target, namespace=listing(namespaces, 5)), known))
        chosen += named
    if selection.selector is not None:
        chosen += _labelled(context, in_scope, selection.selector)
    return list(dict.fromkeys(chosen))


def _labelled(context: DiagnosisContext, subjects: list[Subject], selector: Selector) -> list[Subject]:
    """Return the subjects that match, and those whose labels could not be read and so might."""
    matching = [
        subject
        for subject in subjects
        if (workload := workload_of(context.cluster, subject)) is None or selector.matches(workload.labels)
    ]
    if not matching:
        raise CannotRun("no workload matches --selector, which looks at the workloads' own labels")
    return matching


def _require_workload_kinds(context: DiagnosisContext) -> None:
    """Raise `CannotRun` if no workload was found only because workloads could not be read."""
    lacking = context.lacks(DAEMONSET, DEPLOYMENT)
    # A dump does not tell a kind that has no objects from one that was left out.
    if len(lacking) == 2 or (lacking and not context.excerpt):
        raise unreadable(lacking)


def _require_namespace(context: DiagnosisContext, namespace: str) -> None:
    """Raise `CannotRun` if a namespace that has no workloads does not seem to exist."""
    cluster = context.cluster
    if namespace in cluster.table(NAMESPACE):
        return
    if not context.excerpt:
        if not context.lacks(NAMESPACE):
            raise CannotRun(f"there is no namespace {namespace}")
    elif all(
        each.namespace != namespace for kind in (POD, REPLICASET) for each in cluster.table(kind).values()
    ):
        raise CannotRun(f"the input has nothing in namespace {namespace}")


def on_node(context: DiagnosisContext, report: Report, node: Node) -> Report:
    """Narrow a report to the workloads that belong on a node, and to their findings there.

    Verdicts and counts still describe each whole workload.
    """
    present = owners_on(context, node)
    narrowed = (
        replace(each, findings=tuple(found for found in each.findings if _concerns(found, each, node)))
        for each in report.workloads
        if node.name in each.coverage_by_node
        or node.name in each.barred
        or (each.kind, each.key) in present
        or any(finding.node == node.name for finding in each.findings)
        or (each.kind == DAEMONSET.name and each.verdict is Verdict.UNKNOWN)
    )
    workloads = tuple(sorted(narrowed, key=lambda each: not each.findings))
    # Drop the notes of the workloads that were left out, unless they name this node.
    left_out = {note for each in report.workloads for note in each.notes if node.name not in note}
    left_out -= {note for each in workloads for note in each.notes}
    notes = tuple(note for note in report.notes if note not in left_out)
    return replace(report, workloads=workloads, notes=notes, node=node.name)


def owners_on(context: DiagnosisContext, node: Node) -> set[tuple[str, str]]:
    """Return the kind and key of each workload that has a pod on the node."""
    owners = set()
    for pod in context.cluster.node_info(node.name).pods.values():
        if owner := (context.cluster.owner_of(pod, REPLICASET) or pod).owner:
            owners.add((owner.kind, f"{pod.namespace}/{owner.name}"))
    return owners


def _concerns(finding: Finding, workload: Assessment, node: Node) -> bool:
    """Return whether a finding is about this node, or about a daemon or unknown workload as a whole."""
    if finding.node is not None:
        return finding.node == node.name
    if workload.verdict is Verdict.UNKNOWN:
        return True
    return workload.kind == DAEMONSET.name and finding.cause is not Cause.STALE_STATUS
