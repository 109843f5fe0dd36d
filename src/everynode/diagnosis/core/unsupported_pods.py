"""Names the workloads and pods that use a scheduling feature that everynode cannot judge."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from everynode.cache.owners import top_owner
from everynode.cache.store import Store
from everynode.diagnosis.core.findings import Subject
from everynode.diagnosis.core.wording import listing
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.records import Kind
from everynode.model.replicated import STATEFULSET
from everynode.model.workloads import Workload
from everynode.placement.unsupported import unsupported_feature

_MOST_NAMED = 5
_WORKLOAD_KINDS: dict[str, Kind[Workload]] = {
    each.name: each for each in (DAEMONSET, DEPLOYMENT, STATEFULSET)
}


def unsupported_notes(
    cluster: Store, subjects: Iterable[Subject], namespaces: Collection[str] = ()
) -> Iterator[str]:
    """Yield a note for each unsupported feature that the template or the pods of these workloads use.

    Pods that belong to no known DaemonSet, Deployment or StatefulSet are named too, if in `namespaces`.
    """
    asked = {(subject.kind, subject.key) for subject in subjects}
    names = defaultdict[str, set[str]](set)
    for kind, key in asked:
        workload = cluster.table(_WORKLOAD_KINDS[kind]).get(key)
        if workload and (why := unsupported_feature(workload.template.requirements, cluster)):
            names[why].add(f"{kind} {key}")
    # A webhook can add a feature that the template lacks, so the pods count too.
    for pod, why in _unsupported_pods(cluster):
        kind, key = top_owner(cluster, pod)
        is_known = kind in _WORKLOAD_KINDS and key in cluster.table(_WORKLOAD_KINDS[kind])
        if (kind, key) in asked or (not is_known and pod.namespace in namespaces):
            names[why].add(f"{kind} {key}")
    for why, named in sorted(names.items()):
        yield (
            f"everynode cannot judge the scheduling of {listing(sorted(named), _MOST_NAMED)}, because {why}. "
            "It does not bind, evict or hold back such pods."
        )


def _unsupported_pods(cluster: Store) -> Iterator[tuple[Pod, str]]:
    """Yield each active pod that cannot be judged, with the reason."""
    reasons: dict[PodRequirements, str] = {}
    for requirements in {pod.requirements for pod in cluster.pods.values()}:
        if why := unsupported_feature(requirements, cluster):
            reasons[requirements] = why
    for pod in cluster.pods.values() if reasons else ():
        if pod.requirements in reasons and pod.active:
            yield pod, reasons[pod.requirements]
