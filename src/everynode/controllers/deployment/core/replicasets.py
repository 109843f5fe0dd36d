"""Builds the writes that create, scale, renumber and delete a Deployment's ReplicaSets."""

import msgspec

from everynode.cache.store import Store
from everynode.controllers.deployment.core.sizes import has_pods
from everynode.model.deployments import (
    DEPLOYMENT,
    DESIRED_REPLICAS,
    MAX_REPLICAS,
    REPLICASET,
    REVISION,
    REVISION_HISTORY,
    TEMPLATE_HASH,
    Deployment,
    ReplicaSet,
)
from everynode.model.records import Json
from everynode.reconcile.actions import Create, Delete, EventSpec, Patch
from everynode.reconcile.controller_ref import owner_reference
from everynode.reconcile.deployment_rollout import Rollout, comparison_hash, is_emptied
from everynode.reconcile.pod_control import short_hash

_NOT_COPIED = {
    REVISION,
    REVISION_HISTORY,
    DESIRED_REPLICAS,
    MAX_REPLICAS,
    "kubectl.kubernetes.io/last-applied-configuration",
    "deprecated.deployment.rollback.to",
}
_LONGEST_NAME = 253
_LONGEST_HISTORY = 2000


def _template_hash(deployment: Deployment) -> str:
    return short_hash(f"{comparison_hash(deployment.template)} {deployment.collision_count}".encode())


def new_set_name(deployment: Deployment) -> str:
    """Return the name of the ReplicaSet to create for the Deployment's current template."""
    suffix = f"-{_template_hash(deployment)}"
    return deployment.name[: _LONGEST_NAME - len(suffix)].rstrip(".") + suffix


def create_set(rollout: Rollout, size: int) -> Create:
    """Return the write that creates a ReplicaSet for the current template, with this many replicas."""
    deployment = rollout.deployment
    name, hash_label = new_set_name(deployment), {TEMPLATE_HASH: _template_hash(deployment)}
    labels = {**deployment.template.labels, **hash_label}
    template = deployment.template.content()
    template["metadata"] = {**(template.get("metadata") or {}), "labels": labels}
    selector = msgspec.to_builtins(deployment.selector)
    selector["matchLabels"] = {**deployment.selector.match_labels, **hash_label}
    annotations = {
        **_copied_annotations(deployment),
        **_size_annotations(deployment),
        REVISION: str(rollout.revision),
    }
    body = {
        "metadata": {
            "namespace": deployment.namespace,
            "name": name,
            "labels": labels,
            "annotations": annotations,
            "ownerReferences": [owner_reference(DEPLOYMENT, deployment)],
        },
        "spec": {
            "replicas": size,
            "minReadySeconds": deployment.min_ready_seconds,
            "selector": selector,
            "template": template,
        },
    }
    why = f"start revision {rollout.revision} of {deployment.key}"
    return Create(REPLICASET, body, why=why, events=_scaling_events(deployment, name, 0, size))


def update_set(rollout: Rollout, replicaset: ReplicaSet, size: int | None) -> Patch | None:
    """Return one patch with every change that a ReplicaSet needs, or None if it needs none.

    `size` is its new number of replicas, or None to leave the size and the size annotations as they are.
    """
    deployment = rollout.deployment
    annotations: dict[str, str] = {}
    spec: Json = {}
    if replicaset is rollout.current:
        annotations = _copied_annotations(deployment) | _revision_annotations(replicaset, rollout.revision)
        if replicaset.min_ready_seconds != deployment.min_ready_seconds:
            spec["minReadySeconds"] = deployment.min_ready_seconds
    if size is None:
        size = replicaset.replicas
    else:
        annotations |= _size_annotations(deployment)
    if size != replicaset.replicas:
        spec["replicas"] = size
    annotations = {
        key: value for key, value in annotations.items() if replicaset.annotations.get(key) != value
    }
    if not annotations and not spec:
        return None
    return Patch(
        REPLICASET,
        replicaset,
        {"metadata": {"annotations": annotations}, "spec": spec},
        why=f"scale it from {replicaset.replicas} to {size}"
        if "replicas" in spec
        else f"follow {deployment.key}",
        events=_scaling_events(deployment, replicaset.name, replicaset.replicas, size),
    )


def history_deletions(cluster: Store, rollout: Rollout) -> list[Delete]:
    """Return the writes that delete the old, empty ReplicaSets beyond `revisionHistoryLimit`."""
    deployment = rollout.deployment
    if not (deployment.paused or rollout.complete):
        return []
    history = sorted((each for each in rollout.old if each.deleted is None), key=lambda each: each.revision)
    return [
        Delete(REPLICASET, each, unchanged=True, why="it is beyond revisionHistoryLimit")
        for each in history[: max(0, len(history) - deployment.history_limit)]
        # The Recreate strategy finds terminating pods through their ReplicaSet, so keep it until they go.
        if (not has_pods(cluster, each) if deployment.recreate else is_emptied(each))
    ]


def _copied_annotations(deployment: Deployment) -> dict[str, str]:
    """Return the Deployment's annotations that are copied to its current ReplicaSet."""
    return {key: value for key, value in deployment.annotations.items() if key not in _NOT_COPIED}


def _size_annotations(deployment: Deployment) -> dict[str, str]:
    """Return the annotations that record which size of the Deployment a ReplicaSet was scaled for."""
    return {DESIRED_REPLICAS: str(deployment.replicas), MAX_REPLICAS: str(deployment.ceiling)}


def _revision_annotations(replicaset: ReplicaSet, revision: int) -> dict[str, str]:
    """Return the annotations that give a ReplicaSet this revision, and add its old one to its history."""
    if replicaset.revision == revision:
        return {}
    if not replicaset.revision:
        return {REVISION: str(revision)}
    history = f"{replicaset.annotations.get(REVISION_HISTORY, '')},{replicaset.revision}".lstrip(",")
    if len(history) > _LONGEST_HISTORY:
        history = history[-_LONGEST_HISTORY - 1 :].partition(",")[2]
    return {REVISION: str(revision), REVISION_HISTORY: history}


def _scaling_events(deployment: Deployment, name: str, before: int, after: int) -> tuple[EventSpec, ...]:
    if before == after:
        return ()
    message = f"Scaled {'up' if after > before else 'down'} replica set {name} from {before} to {after}"
    return (EventSpec(DEPLOYMENT, deployment, "ScalingReplicaSet", message),)
