"""Notes for the report: facts about the cluster or the input that are not a fault of any workload.

The "guard" is everynode's webhook that keeps room for daemons by refusing other pods' bindings. "Reviews" are
the API server's calls to it.
"""

from collections.abc import Iterable, Iterator

from everynode.cache.owners import top_owner
from everynode.diagnosis.core.context import DiagnosisContext
from everynode.diagnosis.core.findings import Assessment
from everynode.diagnosis.core.wording import listing, quoted
from everynode.model.daemonsets import CONTROLLER_REVISION, DAEMONSET
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.events import DAEMONSET_EVENT
from everynode.model.karpenter import NODE_CLAIM, POOL_LABEL
from everynode.model.leases import GUARD_LEASE, GUARD_LEASE_NAME
from everynode.model.nodes import NODE
from everynode.model.pods import POD, Pod
from everynode.model.records import Kind, Object
from everynode.model.webhooks import WEBHOOK_CONFIGURATION

_GUARD_SILENCE = 60.0
"""Seconds without a renewal of the guard's Lease after which the guard counts as down."""


def missing_input(context: DiagnosisContext) -> Iterator[str]:
    """Yield a note for the essential kinds that could not be read."""
    for why, plurals in _by_reason(context, (NODE, POD, DAEMONSET, DEPLOYMENT, REPLICASET)):
        yield f"No {listing(plurals, 5, 'or')} were read ({why}), so whatever needs them is not judged."


def missing_evidence(context: DiagnosisContext, assessments: Iterable[Assessment]) -> Iterator[str]:
    """Yield a note for the unread kinds that could make a DaemonSet's findings more exact."""
    if any(each.findings and each.coverage_by_node for each in assessments):
        karpenter = any(POOL_LABEL in node.labels for node in context.nodes)
        helpful = (DAEMONSET_EVENT, CONTROLLER_REVISION, *([NODE_CLAIM] if karpenter else []))
        for why, plurals in _by_reason(context, helpful):
            yield f"No {listing(plurals, 3, 'or')} were read ({why}). They could make the causes more exact."


def _by_reason(context: DiagnosisContext, kinds: Iterable[Kind[Object]]) -> Iterable[tuple[str, list[str]]]:
    """Group the unread kinds among `kinds` by the reason why they could not be read."""
    groups: dict[str, list[str]] = {}
    for kind, why in context.lacks(*kinds).items():
        groups.setdefault(quoted(why), []).append(kind.plural)
    return groups.items()


def guard_outage_notes(context: DiagnosisContext) -> Iterator[str]:
    """Yield a note if a guard is installed but is down or receives no reviews."""
    cluster = context.cluster
    renewals = [
        lease.renewed for lease in cluster.table(GUARD_LEASE).values() if lease.name == GUARD_LEASE_NAME
    ]
    for configuration in cluster.table(WEBHOOK_CONFIGURATION).values():
        why = configuration.why_no_reviews
        if configuration.guard and renewals and not context.is_recent(max(renewals), _GUARD_SILENCE):
            why = f"no guard has renewed its Lease for {context.age(max(renewals))}"
        if why:
            yield (
                f"The guard is installed (webhook configuration {configuration.name}) but gets no reviews, "
                f"so no room is held: {quoted(why).rstrip('.')}."
            )


def preemptible_daemon_notes(context: DiagnosisContext, assessments: Iterable[Assessment]) -> Iterator[str]:
    """If a guard is installed, yield a note for the daemons that it cannot protect from preemption."""
    cluster = context.cluster
    if not any(each.guard for each in cluster.table(WEBHOOK_CONFIGURATION).values()):
        return
    daemons = [
        (context.reservations.daemon(cluster.daemonsets[each.key]), each.coverage_by_node)
        for each in assessments
        if each.coverage_by_node
    ]
    lowest = min((daemon.requirements.priority for daemon, _ in daemons), default=None)
    if lowest is None:
        return
    preemptors: dict[tuple[str, int], list[Pod]] = {}
    for pod in cluster.pods.values():
        if (
            pod.requirements.priority > lowest
            and pod.requirements.preempts
            and pod.active
            and pod.is_workload
        ):
            preemptors.setdefault((top_owner(cluster, pod)[1], pod.requirements.priority), []).append(pod)
    # Daemons that the same workloads could preempt share one note.
    exposed: dict[tuple[str, ...], list[str]] = {}
    for daemon, nodes in daemons:
        above = tuple(
            f"{name} ({priority})"
            for (name, priority), pods in sorted(preemptors.items())
            if priority > daemon.requirements.priority
            and any(not pod.node or pod.node in nodes for pod in pods)
        )
        if above:
            exposed.setdefault(above, []).append(f"{daemon.key} ({daemon.requirements.priority})")
    for above, names in exposed.items():
        yield (
            f"The guard could not protect {listing(names, 5)} from workloads of higher priority: "
            f"{listing(above, 5)}."
        )
