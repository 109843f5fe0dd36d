"""Finds the workload that a pod belongs to."""

from everynode.cache.store import Store
from everynode.model.deployments import DEPLOYMENT, REPLICASET, TEMPLATE_HASH
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, key_of
from everynode.model.replicated import ARGO_ROLLOUT

_OWNERS_BY_HASH_LABEL = {TEMPLATE_HASH: DEPLOYMENT.name, "rollouts-pod-template-hash": ARGO_ROLLOUT.name}


def top_owner(cluster: Store, pod: Pod) -> tuple[str, Key]:
    """Return the kind and key of the pod's top-level owner, such as its Deployment, or of the pod itself.

    If the pod's ReplicaSet is not in the store, the owner is inferred from the pod's template hash label. For
    example, the ReplicaSet `web-5d9c7` of a pod with `pod-template-hash=5d9c7` gives the Deployment `web`.
    """
    owner = pod.owner
    if owner is None:
        return POD.name, pod.key
    if (replicaset := cluster.owner_of(pod, REPLICASET)) is not None:
        owner = replicaset.owner or owner
    elif owner.kind == REPLICASET.name:
        for label, kind in _OWNERS_BY_HASH_LABEL.items():
            if owner.name.endswith(f"-{pod.labels.get(label)}"):
                return kind, key_of(pod.namespace, owner.name.rpartition("-")[0])
    return owner.kind, key_of(pod.namespace, owner.name)
