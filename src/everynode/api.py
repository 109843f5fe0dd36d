"""`check`, `explain` and `wait` as functions. The commands of those names print what these return."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal

from msgspec import Raw

from everynode.cache.store import Store
from everynode.diagnosis.core import explanation
from everynode.diagnosis.core.context import DIAGNOSIS_KINDS, DiagnosisContext
from everynode.diagnosis.core.explanation import Explanation
from everynode.diagnosis.core.findings import Assessment, Report, Subject
from everynode.diagnosis.core.ignores import apply_ignores, parse_ignores
from everynode.diagnosis.core.node_explanation import explain_node
from everynode.diagnosis.core.report import subjects_in
from everynode.diagnosis.core.selection import Selection, check_selection, require_kind
from everynode.diagnosis.core.targets import (
    WORKLOAD_KINDS,
    checked_namespace,
    checked_selector,
    find_target,
    node_in,
    parse_target,
)
from everynode.diagnosis.core.waiting import Waited, WaitTargets
from everynode.errors import CannotRun
from everynode.files.dumps import read_dump
from everynode.files.kinds import name_if_workload
from everynode.files.settings_file import read_yaml
from everynode.model.selectors import Selector
from everynode.model.times import instant
from everynode.placement.pod_health import SETTLE_TIME
from everynode.placement.reservation_cache import ReservationCache

Files = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Format = Literal["table", "nodes", "json", "html", "markdown", "junit"]


def check(
    files: Files = (),
    *,
    workloads: str | Iterable[str] = (),
    namespace: str | Iterable[str] | None = None,
    selector: str | None = None,
    node: str | None = None,
    ignore: str | os.PathLike[str] | None = None,
    now: datetime | float | None = None,
    kubeconfig: str | Path | None = None,
    context: str | None = None,
) -> Report:
    """Judge the workloads in `files`, or in the cluster if no file is given. Raise `CannotRun` on an error.

    `workloads`, `namespace`, `selector` and `node` narrow what is judged. `ignore` is an ignore file's path.
    """
    selection = Selection(
        tuple(parse_target(text, "") for text in _each(workloads)),
        tuple(dict.fromkeys(filter(None, map(checked_namespace, _each(namespace))))),
        checked_selector(selector),
        _checked_node(node),
    )
    entries = [] if ignore is None else parse_ignores(read_yaml(Path(ignore)), os.fspath(ignore))
    diagnosis, warnings, _ = _load(files, selection.namespaces, now, kubeconfig, context)
    report = check_selection(diagnosis, selection, warnings)
    unread = {kind.name for kind in diagnosis.cluster.unavailable}
    return apply_ignores(report, entries, selection, unread) if entries else report


def explain(
    workload: str,
    files: Files = (),
    *,
    node: str | None = None,
    namespace: str | None = None,
    now: datetime | float | None = None,
    kubeconfig: str | Path | None = None,
    context: str | None = None,
) -> Explanation:
    """Explain a workload such as `ds/logs`, or a node such as `node/n1`. Raise `CannotRun` on an error."""
    namespace = checked_namespace(namespace)
    if node_name := node_in(workload):
        if node:
            raise CannotRun("--node goes with a workload, not with node/NAME")
        diagnosis, warnings, _ = _load(files, [namespace], now, kubeconfig, context)
        return explain_node(diagnosis, node_name, namespace, warnings)
    target = parse_target(workload, namespace)
    diagnosis, warnings, usual_namespace = _load(files, [namespace], now, kubeconfig, context)
    known = subjects_in(diagnosis)
    require_kind(diagnosis, target, known)
    return explanation.explain(diagnosis, find_target(target, known, usual_namespace), node or "", warnings)


def wait(
    *workloads: str,
    files: Files = (),
    selector: str | None = None,
    all: bool = False,
    namespace: str | None = None,
    timeout: float = 600,
    grace: float = 10,
    settle: float = SETTLE_TIME,
    progress: Callable[[Assessment], None] | None = None,
    kubeconfig: str | Path | None = None,
    context: str | None = None,
) -> Waited:
    """Block until the workloads have rolled out, one cannot, or `timeout` seconds pass.

    Workloads are named, are in the manifests in `files`, match `selector`, or are `all` of a namespace. A
    fault ends the wait once it has lasted `grace` seconds, and pods must stay up for `settle` seconds.
    `progress` is called with a workload whenever it changes. Raise `CannotRun` on an error.
    """
    from everynode.diagnosis import live

    namespace, labels, paths = checked_namespace(namespace), checked_selector(selector), _paths(files)
    if all and (workloads or paths or labels):
        raise CannotRun("--all cannot be combined with names, -f or -l")
    if not (all or workloads or paths or labels):
        raise CannotRun("name a workload, such as ds/logs or deploy/web, or give -f, -l or --all")
    named = [parse_target(text, "") for text in workloads]
    unsupported: list[str] = []
    if paths:
        # As with `kubectl apply -f -l`, the selector chooses among the manifests.
        in_manifests, unsupported = _workloads_in(paths, labels)
        named, labels = named + in_manifests, None

    def targets_in(usual_namespace: str) -> WaitTargets:
        default = namespace or usual_namespace
        subjects = (replace(each, namespace=each.namespace or default) for each in named)
        return WaitTargets(
            tuple(dict.fromkeys(subjects)), default, Selector() if all else labels, tuple(unsupported)
        )

    times = live.WaitTimes(timeout, grace, settle)
    return live.run(live.wait_for_rollouts(targets_in, times, progress, kubeconfig, context))


def _workloads_in(paths: list[str], selector: Selector | None) -> tuple[list[Subject], list[str]]:
    """Return the workloads in some manifests, and the names of those whose kind cannot be waited for.

    A workload's namespace is empty if its manifest gives none.
    """
    unsupported = []

    def on_skipped(kind: str, _: str, body: Raw) -> None:
        if (name := name_if_workload(body)) is not None:
            unsupported.append(f"{kind} {name}")

    dump = read_dump(paths, WORKLOAD_KINDS.values(), namespace="", on_skipped=on_skipped)
    if dump.skipped:
        raise CannotRun(dump.skipped[0])
    subjects = [
        parse_target(f"{kind.name}/{each.name}", checked_namespace(each.namespace))
        for kind in WORKLOAD_KINDS.values()
        for each in dump.cluster.table(kind).values()
        if selector is None or selector.matches(each.labels)
    ]
    if not subjects:
        matching = "" if selector is None else " that the selector matches"
        raise CannotRun(f"the manifests have no DaemonSet, Deployment or StatefulSet{matching}")
    return subjects, unsupported


def render(result: Report | Explanation | Waited, format: Format = "table") -> str:
    """Return what a command prints. Formats other than `table` and `json` show only a result's report."""
    from everynode.report.formats import render_result

    return render_result(result, format)


def _each(texts: str | Iterable[str] | None) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def _checked_node(node: str | None) -> str:
    if node is not None and not node.strip():
        raise CannotRun("--node: the name is empty")
    return node_in(node) or node if node else ""


def _paths(files: Files) -> list[str]:
    return [os.fspath(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]


def _load(
    files: Files,
    namespaces: Sequence[str],
    now: datetime | float | None,
    kubeconfig: str | Path | None,
    context: str | None,
) -> tuple[DiagnosisContext, Sequence[str], str]:
    """Read the files or the cluster. Also return any warnings, and the kubeconfig context's namespace."""
    when = instant(now) if isinstance(now, datetime) else now
    if paths := _paths(files):
        if kubeconfig or context:
            raise CannotRun("give either files or a cluster (--kubeconfig, --context), not both")
        dump = read_dump(paths, DIAGNOSIS_KINDS)
        when = dump.newest or 0.0 if when is None else when
        return DiagnosisContext(ReservationCache(dump.cluster), when, excerpt=True), dump.warnings, ""
    from everynode.diagnosis import live  # It is slow to import, and files do not need it.

    cluster = Store()
    warnings, usual_namespace = live.run(live.read_cluster(cluster, namespaces, kubeconfig, context))
    return (
        DiagnosisContext(ReservationCache(cluster), time.time() if when is None else when),
        warnings,
        usual_namespace,
    )
