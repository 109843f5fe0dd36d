"""Predicts the pods that ReplicaSets are about to create, so that a large scale-up is packed as a whole.

The stock controller creates 20 pods a second, so a large scale-up spans several batches. If each batch were
packed alone, each would end in small nodes, and pods that fit well together would often be in different ones.

The provisioner therefore adds stand-ins for these "expected" pods to the batch of pending pods for which it
chooses new nodes. "Stock" means as shipped with Kubernetes, and a fingerprint is a hash of what a pod needs
from a node.
"""

from collections.abc import Collection, Iterator
from math import inf

import msgspec
from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.controllers.provisioner.core.cluster_state import is_waiting
from everynode.model.deployments import REPLICASET, ReplicaSet
from everynode.model.fingerprints import fingerprint
from everynode.model.pods import POD, Pod
from everynode.model.policies import RESOURCE_QUOTA
from everynode.model.taints import Toleration
from everynode.model.workloads import REPLICA_FAILURE
from everynode.placement.admission import admitted_requirements

EXPECTED_POD_KINDS = (REPLICASET, RESOURCE_QUOTA)
"""The further kinds that the prediction reads. If either cannot be listed, no pod is expected."""
MAX_EXPECTED_PER_PENDING = 10
"""No ReplicaSet is expected to add more pods than this many times the number of pending pods.

That limits what a wrong guess costs.
"""
KEEP_EMPTY_FOR = 60.0
"""While a ReplicaSet is growing, a new node may stay empty for this many seconds."""


def expected_pods(cluster: Store, pending: Collection[Pod]) -> Iterator[Pod]:
    """Yield a stand-in for each pod that a ReplicaSet has yet to create, or a scheduler has yet to try."""
    for replicaset, tried in growing_replicasets(cluster) if pending else ():
        missing = min(replicaset.replicas - len(tried), MAX_EXPECTED_PER_PENDING * len(pending))
        sample = _newest(tried) if tried else _from_template(cluster, replicaset, pending)
        # Where a pod with volumes can run depends on claims, which may not exist yet.
        if sample is None or sample.has_volumes or replicaset.template.node_name:
            continue
        for number in range(missing):
            # Older pods get their nodes first, so real pods come before these.
            name = f"{replicaset.name} (expected {number})"
            yield replace(sample, name=name, uid=f"{replicaset.uid} {number}", node="", created=inf)


def growing_replicasets(cluster: Store) -> Iterator[tuple[ReplicaSet, list[Pod]]]:
    """Yield each ReplicaSet that is about to get more pods, and those of its pods that have been tried.

    A pod has been tried if a scheduler has placed it, or has marked it as not scheduled.
    A ResourceQuota could stop the pods at any time, so namespaces that have one are left out.
    """
    if RESOURCE_QUOTA in cluster.unavailable:
        return
    with_quota = {quota.namespace for quota in cluster.table(RESOURCE_QUOTA).values()}
    for _, replicaset in sorted(each for each in cluster.table(REPLICASET).items() if each[1].replicas):
        if replicaset.namespace in with_quota or replicaset.deleted or replicaset.condition(REPLICA_FAILURE):
            continue
        tried = [
            pod
            for pod in cluster.owned_by(POD, replicaset)
            if pod.active and (pod.node or pod.unscheduled or cluster.ledger.get(pod))
        ]
        if len(tried) < replicaset.replicas:
            yield replicaset, tried


def _newest(pods: Collection[Pod]) -> Pod | None:
    """Return the newest pod, or None if it waits for something other than a node, such as a gate."""
    newest = max(pods, key=lambda pod: (pod.created, pod.name))
    return newest if newest.node or is_waiting(newest) else None


def _from_template(cluster: Store, replicaset: ReplicaSet, pending: Collection[Pod]) -> Pod | None:
    """Return the pod that a ReplicaSet's template will yield, or None if that is in doubt.

    A mutating webhook could change the pod. The template is therefore trusted only if the pending pods of
    the namespace's other ReplicaSets match their own templates. They may have extra tolerations, if all have
    the same ones.
    """
    others = {
        owner.uid: (owner, pod)
        for pod in pending
        if pod.namespace == replicaset.namespace and (owner := cluster.owner_of(pod, REPLICASET))
    }
    added = {_added_tolerations(cluster, owner, pod) for owner, pod in others.values()}
    written = replicaset.template.requirements
    # A pod with a gate, or for a scheduler that does not run, may never need a node.
    schedulers = {owner.template.requirements.scheduler_name for owner, _ in others.values()}
    if None in added or written.gates or written.scheduler_name not in schedulers:
        return None
    return _admitted(cluster, replicaset, added.pop() or ()) if len(added) == 1 else None


def _added_tolerations(cluster: Store, owner: ReplicaSet, pod: Pod) -> tuple[Toleration, ...] | None:
    """Return the tolerations that admission has added to a pod, or None if it has changed more than that."""
    added = pod.requirements.tolerations[len(owner.template.requirements.tolerations) :]
    return added if fingerprint(_admitted(cluster, owner, added)) == fingerprint(pod) else None


def _admitted(cluster: Store, replicaset: ReplicaSet, added: tuple[Toleration, ...]) -> Pod:
    """Return a pod of the ReplicaSet's template, with built-in admission and these tolerations applied."""
    template, namespace = replicaset.template, replicaset.namespace
    metadata = {"namespace": namespace, "name": replicaset.name, "labels": template.labels}
    pod = POD.decode(msgspec.json.encode({**template.content(), "metadata": metadata}))
    tolerations = (*template.requirements.tolerations, *added)
    return replace(pod, requirements=admitted_requirements(cluster, namespace, template, tolerations))
