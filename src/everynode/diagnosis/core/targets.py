"""Parses and looks up what a command line names: workloads such as `ds/logs`, nodes and selectors."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from everynode.cache.store import Store
from everynode.diagnosis.core.findings import Subject
from everynode.diagnosis.core.wording import listing, natural_order
from everynode.errors import CannotRun
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT
from everynode.model.nodes import NODE, Node
from everynode.model.records import Kind
from everynode.model.replicated import STATEFULSET
from everynode.model.selectors import Selector, parse_selector
from everynode.model.workloads import Workload

WORKLOAD_KINDS: Mapping[str, Kind[Workload]] = {
    kind.name: kind for kind in (DAEMONSET, DEPLOYMENT, STATEFULSET)
}
"""The kinds that get a verdict, by name."""

_SHORT_NAMES = {DAEMONSET.name: "ds", DEPLOYMENT.name: "deploy", STATEFULSET.name: "sts"}
_KINDS = {
    spelling: kind
    for kind, short in _SHORT_NAMES.items()
    for spelling in (short, kind.lower(), f"{kind.lower()}s")
}
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


def short_name(subject: Subject) -> str:
    """Return a workload's name in the form `ds/logs`."""
    return f"{_SHORT_NAMES[subject.kind]}/{subject.name}"


def checked_namespace(namespace: str | None) -> str:
    """Return the namespace, or an empty string for None. Raise `CannotRun` if it is invalid."""
    if namespace and not _NAME.fullmatch(namespace):
        raise CannotRun(f"{namespace[:80]!r} is not the name of a namespace")
    return namespace or ""


def checked_selector(text: str | None) -> Selector | None:
    """Parse the value of `-l`. An empty one, as from an unset shell variable, is an error."""
    if text is None:
        return None
    if not text.strip():
        raise CannotRun("--selector: the selector is empty")
    try:
        return parse_selector(text)
    except ValueError as error:
        raise CannotRun(f"--selector: {error}") from None


def kind_named(spelling: str) -> str | None:
    """Return the workload kind for a spelling that kubectl accepts, such as `ds` or `deployment.apps`."""
    return _KINDS.get(spelling.lower().removesuffix(".apps").removesuffix(".v1"))


def parse_target(text: str, namespace: str) -> Subject:
    """Parse a workload written as `KIND/NAME`."""
    spelling, _, name = text.partition("/")
    kind = kind_named(spelling)
    if kind is None or not _NAME.fullmatch(name):
        raise CannotRun(f"{text[:80]!r} is not a workload such as ds/logs, deploy/web or sts/db")
    return Subject(kind, namespace, name)


def node_in(text: str) -> str | None:
    """Return the name in `node/NAME`, or None if the text names something else."""
    spelling, _, name = text.partition("/")
    return name if name and spelling.lower() in ("no", "node", "nodes") else None


def workload_of(cluster: Store, subject: Subject) -> Workload | None:
    """Return the object that a subject names, or None if the store does not have it."""
    return cluster.table(WORKLOAD_KINDS[subject.kind]).get(subject.key)


def find_target(target: Subject, among: Sequence[Subject], preferred_namespace: str = "") -> Subject:
    """Return the workload that `target` names, or raise `CannotRun` with a suggestion.

    If the target has no namespace, the workload in `preferred_namespace` is chosen, or else the only one of
    that name.
    """
    named = {each.namespace: each for each in among if (each.kind, each.name) == (target.kind, target.name)}
    if found := named.get(target.namespace or preferred_namespace):
        return found
    if target.namespace or not named:
        raise CannotRun(why_absent(target, among))
    if len(named) > 1:
        namespaces = listing(sorted(named), 5)
        raise CannotRun(f"{short_name(target)} is ambiguous; it is in {namespaces}: choose with -n")
    return next(iter(named.values()))


def why_absent(target: Subject, among: Sequence[Subject]) -> str:
    """Say that a workload does not exist, and suggest the one that may have been meant."""
    where = f" in namespace {target.namespace}" if target.namespace else ""
    absent = f"there is no {target.kind} {target.name}{where}"
    return "; ".join(filter(None, (absent, suggestion_for(target, among))))


def suggestion_for(target: Subject, among: Sequence[Subject]) -> str:
    """Point to a workload of the same name or of a similar one. Return an empty string if there is none."""
    named = [each for each in among if each.name == target.name and each != target]
    if elsewhere := sorted(each.namespace for each in named if each.kind == target.kind):
        return f"it is in {listing(elsewhere, 5)}: choose with -n"
    if named:
        return f"did you mean {short_name(named[0])}?"
    names = {each.name for each in among if each.kind == target.kind} - {target.name}
    close = get_close_matches(target.name, names, 1)
    return f"did you mean {close[0]}?" if close else ""


def find_node(cluster: Store, text: str) -> Node:
    """Return the node of this name, or else the only one whose name or provider ID contains it.

    A number must match in full: `node-1` does not match `node-12`, which is only suggested.
    """
    if node := cluster.nodes.get(text):
        return node
    text = text[:253]
    absent = f"there is no node {text}"
    if NODE in cluster.unavailable:
        raise CannotRun(f"{absent}: nodes could not be read ({cluster.unavailable[NODE]})")
    before, after = (r"(?<![0-9])" if text[:1].isdigit() else "", r"(?![0-9])" if text[-1:].isdigit() else "")
    pattern = re.compile(before + re.escape(text) + after, re.IGNORECASE)
    nodes = cluster.nodes.values()
    matches = [node for node in nodes if pattern.search(node.name)] or [
        node for node in nodes if node.provider_id.endswith(f"/{text}")
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = sorted((node.name for node in matches), key=natural_order)
        raise CannotRun(f"{text} is part of the names of {len(names):,} nodes: {listing(names, 5)}")
    close = sorted((name for name in cluster.nodes if text in name), key=natural_order)
    close = close or get_close_matches(text, cluster.nodes, 3)
    raise CannotRun(f"{absent}; did you mean {' or '.join(close[:3])}?" if close else absent)
