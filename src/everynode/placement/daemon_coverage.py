"""Finds nodes that ought to run a daemon although its template rules them out.

The DaemonSet controller counts only the nodes that the template admits. A taint or a typo therefore lowers
the desired count, and the status still looks healthy.

A DaemonSet "covers" the nodes that its template admits. Three things show that it should cover more: an
earlier revision did, its expect-nodes annotation selects the node, or one of its tolerations only just fails
to match the node's taint (a "near miss"). `missing_daemons.py` turns these into causes.
"""

from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.causes import Cause
from everynode.model.daemonsets import CONTROLLER_REVISION, EXPECT_NODES, ControllerRevision, DaemonSet
from everynode.model.node_removal import REMOVAL_TAINTS, is_being_removed
from everynode.model.nodes import Node
from everynode.model.selectors import Selector, parse_selector
from everynode.model.taints import Taint, Toleration
from everynode.model.templates import Template
from everynode.model.times import Instant
from everynode.placement.daemons import matching_revisions
from everynode.placement.eligibility import Eligibility, barring_taints, eligibility, selects
from everynode.placement.reservation_cache import ReservationCache

COVERAGE_LOST_FOR = 3600.0
"""Seconds for which it is a fault that an update has left a DaemonSet with no node.

After that, the daemon was probably switched off on purpose.
"""


def revisions_of(cluster: Store, daemonset: DaemonSet) -> list[ControllerRevision]:
    """Return the DaemonSet's ControllerRevisions, newest first."""
    return sorted(cluster.owned_by(CONTROLLER_REVISION, daemonset), key=lambda each: -each.number)


def earlier_revisions(cluster: Store, daemonset: DaemonSet) -> list[ControllerRevision]:
    """Return the revisions that hold another template than the current one, newest first."""
    current = matching_revisions(cluster, daemonset)
    return [each for each in revisions_of(cluster, daemonset) if each.template and each not in current]


def expected_nodes(daemonset: DaemonSet) -> Selector | ValueError | None:
    """Return the selector in the DaemonSet's expect-nodes annotation, or the error if it is not one."""
    text = daemonset.annotations.get(EXPECT_NODES)
    return None if text is None else _parsed(text)


@lru_cache(maxsize=256)
def _parsed(text: str) -> Selector | ValueError:
    try:
        return parse_selector(text)
    except ValueError as error:
        return error


def is_expected(daemonset: DaemonSet, node: Node) -> bool:
    """Return whether the DaemonSet's expect-nodes annotation demands that the node run it."""
    selector = expected_nodes(daemonset)
    return isinstance(selector, Selector) and selector.matches(node.labels)


def keeps_its_pod(cluster: Store, daemonset: DaemonSet, node: Node) -> bool:
    """Return whether the node has a pod of the DaemonSet that stays in spite of a NoSchedule taint."""
    pods = cluster.daemon_pods(daemonset, node.name)
    return any(pod.active and pod.node for pod in pods) and eligibility(daemonset, node) is Eligibility.KEEP


def permanent_barring_taints(reservations: ReservationCache, daemonset: DaemonSet, node: Node) -> list[Taint]:
    """Return the taints that keep the DaemonSet off a node that it selects, apart from startup taints."""
    if not node.taints or node.virtual:
        return []
    started = reservations.as_initialized(node)
    return barring_taints(daemonset, started) if selects(daemonset, started) else []


def near_miss(daemonset: DaemonSet, taint: Taint) -> Toleration | None:
    """Return the toleration that was probably meant for an untolerated taint.

    It differs from the taint only in its value, its effect, or its key's prefix or letter case. A `Gt` or
    `Lt` toleration is there to leave some values out, so one that does is no mistake.
    """
    name = taint.key.rpartition("/")[2].lower()
    for toleration in daemonset.template.requirements.tolerations:
        if toleration.compares and not toleration.accepts(taint.value):
            continue
        if not toleration.key or toleration.key.rpartition("/")[2].lower() == name:
            return toleration
    return None


def is_barred_by_mistake(daemonset: DaemonSet, taints: list[Taint]) -> bool:
    """Return whether each barring taint is either a near miss or the mark of a drain."""
    return bool(taints) and all(t.key in REMOVAL_TAINTS or near_miss(daemonset, t) for t in taints)


def _covers(reservations: ReservationCache, daemonset: DaemonSet, node: Node) -> bool:
    """Return whether the template admits the node, ignoring the taints of a node that starts or leaves."""
    if node.virtual:
        return False
    if eligibility(daemonset, node) is Eligibility.RUN:
        return True
    started = reservations.as_initialized(node)
    return selects(daemonset, started) and all(
        taint.key in REMOVAL_TAINTS for taint in barring_taints(daemonset, started)
    )


def _covered_nodes(
    reservations: ReservationCache, daemonset: DaemonSet, template: Template
) -> frozenset[str]:
    """Return the nodes that the DaemonSet would cover with the given template, less those being removed."""
    variant = replace(daemonset, template=template)
    nodes = reservations.cluster.nodes.values()
    return frozenset(n.name for n in nodes if _covers(reservations, variant, n) and not is_being_removed(n))


def _node_rules(template: Template) -> tuple[object, ...]:
    return template.node_name, template.requirements.node_rules, template.requirements.host_network


class CoverageFall(NamedTuple):
    """A change to a DaemonSet's template after which it covers fewer of today's nodes."""

    previous: ControllerRevision
    """The last revision that covered more."""
    before: frozenset[str]
    after: frozenset[str]
    at: Instant | None
    """When the template changed, or None if the controller has not recorded the change yet."""


def coverage_fall(reservations: ReservationCache, daemonset: DaemonSet) -> CoverageFall | None:
    """Compare the current template with the previous revision's, on today's nodes.

    If neither covers any node, look further back, so that a second edit does not hide the first.
    """
    earlier = earlier_revisions(reservations.cluster, daemonset)
    successor = max(
        matching_revisions(reservations.cluster, daemonset), key=lambda each: each.number, default=None
    )
    rules = _node_rules(daemonset.template)
    after: frozenset[str] | None = None
    for revision in earlier:
        assert revision.template is not None
        if _node_rules(revision.template) != rules:
            after = _covered_nodes(reservations, daemonset, daemonset.template) if after is None else after
            before = _covered_nodes(reservations, daemonset, revision.template)
            if len(before) > len(after):
                return CoverageFall(revision, before, after, _replaced_at(revision, successor))
            rules = _node_rules(revision.template)
        if _covers_any_node(reservations, daemonset):
            return None
        successor = revision
    return None


def _replaced_at(revision: ControllerRevision, successor: ControllerRevision | None) -> Instant | None:
    if successor is None or successor.number < revision.number:
        return None
    if successor.created > revision.created:
        return successor.created
    # The successor is an old revision that came back.
    return max(successor.written, revision.created)


def _covers_any_node(reservations: ReservationCache, daemonset: DaemonSet) -> bool:
    return any(_covers(reservations, daemonset, node) for node in reservations.cluster.nodes.values())


class RunsNowhere(NamedTuple):
    """A DaemonSet that covers no node, although it evidently should."""

    cause: Cause
    """COVERAGE_LOST or MATCHES_NO_NODE."""
    nodes: frozenset[str]
    """The nodes that it used to cover, or that it selects."""
    fall: CoverageFall | None = None
    until: Instant | None = None
    """When this stops being a fault, if nothing changes."""


def runs_nowhere(reservations: ReservationCache, daemonset: DaemonSet, now: Instant) -> RunsNowhere | None:
    """Return why the DaemonSet covers no node. Selecting a kind of node that is absent is not a fault."""
    if _covers_any_node(reservations, daemonset):
        return None
    if fall := coverage_fall(reservations, daemonset):
        until = None if fall.at is None else fall.at + COVERAGE_LOST_FOR
        if until is None or now < until:
            return RunsNowhere(Cause.COVERAGE_LOST, fall.before, fall, until)
    cluster = reservations.cluster
    barred = [
        node for node in cluster.nodes.values() if permanent_barring_taints(reservations, daemonset, node)
    ]
    if any(keeps_its_pod(cluster, daemonset, node) for node in barred):
        return None
    nodes = frozenset(node.name for node in barred if not is_being_removed(node))
    return RunsNowhere(Cause.MATCHES_NO_NODE, nodes) if nodes else None
