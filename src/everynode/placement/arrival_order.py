"""Decides which came first: a daemon's need for a node, or the workloads that fill the node.

This picks the cause that is reported when a DaemonSet's pod (the daemon) does not fit. It is `room-taken` if
ordinary pods (workloads) were bound after the daemon was due on the node, and `added-later` if the node was
full before that. `shortage` describes what the daemon lacks there, and `filled` is when it stopped fitting.

The evidence is creation times, binding times and ControllerRevisions, all in whole seconds. A node's labels
and taints have no timestamps of their own, so a change to those can often only be inferred.
"""

from enum import Enum
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.derived import cached_on_store
from everynode.cache.store import Store
from everynode.model.causes import Cause
from everynode.model.daemonsets import ControllerRevision
from everynode.model.karpenter import NODE_POOL, POOL_LABEL
from everynode.model.pods import POD, Pod
from everynode.model.quantities import Resources
from everynode.model.taints import Taint, untolerated
from everynode.model.times import Instant
from everynode.placement.daemon_coverage import revisions_of
from everynode.placement.eligibility import Eligibility, daemon_tolerations, eligibility
from everynode.placement.node_shortfall import NodeShortfall
from everynode.placement.reservation_cache import ReservationCache

_SIMULTANEOUS = 2.0
"""Timestamps that are fewer seconds apart than this may record things that happened together."""
_SLOWEST_CONTROLLER = 30.0
"""A working DaemonSet controller creates a pod well within this many seconds of its being needed."""
_LABELS_SET_AT_JOIN = (
    "kubernetes.io/",
    "beta.kubernetes.io/",
    "node.kubernetes.io/",
    "topology.kubernetes.io/",
    "karpenter.sh/",
    "karpenter.k8s.aws/",
    "eks.amazonaws.com/",
    "cloud.google.com/",
    "kubernetes.azure.com/",
)

_daemon_pods_by_second = cached_on_store(
    lambda cluster: cluster.index(POD, lambda pod: pod.created if pod.is_daemon else None)
)


class TemplateChange(NamedTuple):
    """The last change to a DaemonSet that made it need more of a node. Its creation counts as one."""

    at: Instant
    previous: ControllerRevision | None = None
    """The revision before the change, or None if the change is the DaemonSet's creation."""
    requests: tuple[Resources, Resources] | None = None
    """The requests before and after, if they grew. Otherwise the change made it eligible for the node."""


class OrderEvidence(Enum):
    """The observation that decided the order."""

    FILLED_FIRST = "the node filled before the DaemonSet changed"
    SAME_SECOND = "the node filled in the second in which the DaemonSet changed"
    LABEL_WRITTEN_LATE = "managed fields show that a label was written after the node filled"
    LABEL_MAY_BE_LATE = "the pod came late, and the DaemonSet selects on a label that may be new"
    TAINT_MAY_BE_LIFTED = "the pod came late, and the workloads tolerate a taint that the daemon does not"
    GREW = "the pod came late, and old pods on other nodes are smaller"
    MAY_HAVE_GROWN = "the pod came late, and nothing records what the previous template was"
    DAEMONS_CAME_LATER = "other daemons or static pods took the last of the room"
    WORKLOADS_CAME_LATER = "workloads were bound after the daemon was due"


class ArrivalOrder(NamedTuple):
    """Whether the daemon or the workloads came first to a full node, and how that is known."""

    cause: Cause
    """ROOM_TAKEN, ADDED_LATER or UNKNOWN."""
    evidence: OrderEvidence
    labels: tuple[str, ...] = ()
    """The node labels that the evidence is about."""
    old_requests: Resources | None = None
    """For GREW: what the old pods request."""


def last_change(reservations: ReservationCache, shortage: NodeShortfall) -> TemplateChange:
    """Return the last change that made the DaemonSet eligible for the node, or raised a lacking request."""
    hold, node = shortage.hold, reservations.as_initialized(shortage.node)
    daemonset = hold.daemon.daemonset
    for newer, older in pairwise(revisions_of(reservations.cluster, daemonset)):
        if newer.template is None or older.template is None:
            break
        if eligibility(replace(daemonset, template=older.template), node) is not Eligibility.RUN:
            return TemplateChange(_became_current(newer, older, hold.pod), older)
        before, after = older.template.requirements.requests, newer.template.requirements.requests
        if grown_resources(before, after, shortage):
            return TemplateChange(_became_current(newer, older, hold.pod), older, (before, after))
    return TemplateChange(daemonset.created)


def grown_resources(before: Resources, after: Resources, shortage: NodeShortfall) -> list[str]:
    """Return the lacking resources of which `after` requests more than `before`."""
    return [name for name in shortage.short if after.get(name, 0) > before.get(name, 0)]


def _became_current(newer: ControllerRevision, older: ControllerRevision, pod: Pod | None) -> Instant:
    """Return when `newer` took over. A rollback reuses a revision, so its creation time may be too early."""
    if newer.created >= older.created:
        return newer.created
    return max(older.created, pod.created if pod else 0.0)


def arrival_order(
    reservations: ReservationCache, shortage: NodeShortfall, change: TemplateChange, filled: Instant
) -> ArrivalOrder:
    """Return whether the daemon was due on the node before it filled, at the time `filled`."""
    if filled == change.at:
        return ArrivalOrder(Cause.UNKNOWN, OrderEvidence.SAME_SECOND)
    if filled < change.at:
        return ArrivalOrder(Cause.ADDED_LATER, OrderEvidence.FILLED_FIRST)
    if order := _inferred_from_late_pod(reservations.cluster, shortage, filled):
        return order
    if shortage.fits_without(pod for pod in shortage.workloads if pod.arrived > change.at):
        return ArrivalOrder(Cause.ROOM_TAKEN, OrderEvidence.WORKLOADS_CAME_LATER)
    return ArrivalOrder(Cause.ADDED_LATER, OrderEvidence.DAEMONS_CAME_LATER)


def pod_came_late(shortage: NodeShortfall, filled: Instant) -> bool:
    """Return whether the daemon's pod was created clearly after the node filled.

    If so, the order may depend on the daemon pods of other nodes.
    """
    return shortage.hold.pod is not None and shortage.hold.pod.created - filled >= _SIMULTANEOUS


def _inferred_from_late_pod(cluster: Store, shortage: NodeShortfall, filled: Instant) -> ArrivalOrder | None:
    """Return the order if the daemon's pod came so late that an unrecorded change must be suspected."""
    pod, node, daemonset = shortage.hold.pod, shortage.node, shortage.hold.daemon.daemonset
    if pod is None:
        return None
    labels = _possibly_late_labels(cluster, shortage, filled)
    for key in labels:
        written = node.labelled.get(key, filled)
        if written > filled and 0 <= pod.created - written < _SLOWEST_CONTROLLER:
            return ArrivalOrder(Cause.ADDED_LATER, OrderEvidence.LABEL_WRITTEN_LATE, (key,))
    if not pod_came_late(shortage, filled):
        return None
    revised = [each.created for each in revisions_of(cluster, daemonset)]
    updated = daemonset.template_generation not in (None, "1")
    if updated and not revised and (order := _unrecorded_growth(cluster, shortage)):
        return order
    if not (labels or _taint_may_be_lifted(shortage, filled)):
        return None
    if _controller_was_busy(cluster, filled, pod.created):
        return None
    # A short lag does not prove a late label. During an update, or on a node that joins while pods are
    # pending, the DaemonSet controller can create its pod some seconds after the node has filled.
    lag = pod.created - filled
    replaced = updated and bool(revised) and revised[0] >= node.created
    backlog = any(each.created < node.created for each in shortage.workloads)
    if lag < _SLOWEST_CONTROLLER and (backlog or (replaced and revised[0] <= filled)):
        return None
    # A controller that created the node's other daemon pods in time would have created this one too.
    others_in_time = any(each.is_daemon and each.created <= filled for each in shortage.occupants)
    likely = (others_in_time or lag >= _SLOWEST_CONTROLLER) and not (replaced and revised[0] >= filled)
    evidence = OrderEvidence.LABEL_MAY_BE_LATE if labels else OrderEvidence.TAINT_MAY_BE_LIFTED
    return ArrivalOrder(Cause.ADDED_LATER if likely else Cause.UNKNOWN, evidence, labels)


def _unrecorded_growth(cluster: Store, shortage: NodeShortfall) -> ArrivalOrder | None:
    """Compare the daemon with its old pods on other nodes, for lack of ControllerRevisions."""
    daemon = shortage.hold.daemon
    pods = cluster.owned_by(POD, daemon.daemonset)
    old = next((pod.requirements.requests for pod in pods if not daemon.update_revision.covers(pod)), None)
    if old is None:
        return ArrivalOrder(Cause.UNKNOWN, OrderEvidence.MAY_HAVE_GROWN)
    if grown_resources(old, shortage.hold.requirements.requests, shortage):
        return ArrivalOrder(Cause.ADDED_LATER, OrderEvidence.GREW, old_requests=old)
    return None


def _controller_was_busy(cluster: Store, since: Instant, until: Instant) -> bool:
    """Return whether daemon pods were created in every second of this period, which shows a backlog."""
    created = _daemon_pods_by_second(cluster)
    return all(created[second] for second in range(int(since) + 1, int(until)))


def _possibly_late_labels(cluster: Store, shortage: NodeShortfall, filled: Instant) -> tuple[str, ...]:
    """Return the labels that the daemon selects on, and that the node may have got after it filled."""
    requirements, node = shortage.hold.daemon.daemonset.template.requirements, shortage.node
    terms = requirements.node_affinity.node_selector_terms if requirements.node_affinity else ()
    keys = {*requirements.node_selector, *(each.key for term in terms for each in term.match_expressions)}
    keys -= {key for key, when in node.labelled.items() if when < filled or when <= node.created}
    if pool := cluster.table(NODE_POOL).get(node.labels.get(POOL_LABEL, "")):
        keys -= {*pool.node_labels, *pool.late_labels}
    return tuple(sorted(key for key in keys & node.labels.keys() if not key.startswith(_LABELS_SET_AT_JOIN)))


def _taint_may_be_lifted(shortage: NodeShortfall, filled: Instant) -> bool:
    """Return whether a taint could have barred the daemon while letting in every pod that filled the node."""
    own = daemon_tolerations(shortage.hold.daemon.daemonset)

    def passes_a_taint_that_bars_the_daemon(pod: Pod) -> bool:
        taints = (
            Taint(each.key, each.value, each.effect or "NoSchedule") for each in pod.requirements.tolerations
        )
        # A pod that was created with a nodeName was never checked against taints.
        return pod.bound_at is None or bool(untolerated(taints, own))

    early = [pod for pod in shortage.workloads if pod.arrived <= filled]
    return bool(early) and all(map(passes_a_taint_that_bars_the_daemon, early))
