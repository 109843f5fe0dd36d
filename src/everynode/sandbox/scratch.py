"""Removing what a scenario added to a sandbox, so that the next one can use the same control plane."""

import contextlib
from collections import defaultdict

from everynode.model.records import Json
from everynode.sandbox.api import ALL, Api, Refused, in_parallel
from everynode.sandbox.waiting import wait_for

# Whatever makes or guards objects comes before those objects.
_KINDS = (
    "ValidatingWebhookConfiguration",
    "MutatingWebhookConfiguration",
    "ValidatingAdmissionPolicyBinding",
    "ValidatingAdmissionPolicy",
    "NodePool",
    "Deployment",
    "StatefulSet",
    "DaemonSet",
    "Job",
    "ReplicaSet",
    "ControllerRevision",
    "PodDisruptionBudget",
    "ResourceQuota",
    "LimitRange",
    "Pod",
    "NodeClaim",
    "Node",
    "CSINode",
    "VolumeAttachment",
    "PersistentVolumeClaim",
    "PersistentVolume",
    "StorageClass",
    "PriorityClass",
    "RuntimeClass",
    "Lease",
)


class Scratch:
    """Remembers what exists now. `clear` removes later additions, but not what earlier objects own."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._kinds = [kind for kind in _KINDS if api.serves(kind)]
        self._kept = {item["metadata"]["uid"] for kind in self._kinds for item in api.list(kind, ALL)}

    def clear(self) -> None:
        # A controller may add an object while its owner is going, so go on until a pass finds nothing.
        wait_for(lambda: not sum(map(self._remove, self._kinds)), "the sandbox to empty")

    def _is_kept(self, metadata: Json) -> bool:
        owners = (owner["uid"] for owner in metadata.get("ownerReferences", ()))
        return metadata["uid"] in self._kept or not self._kept.isdisjoint(owners)

    def _remove(self, kind: str) -> int:
        added: dict[str, list[Json]] = defaultdict(list)
        shared = set()
        for item in self._api.list(kind, ALL):
            metadata = item["metadata"]
            if self._is_kept(metadata):
                shared.add(metadata.get("namespace", ""))
            else:
                added[metadata.get("namespace", "")].append(metadata)
        for namespace, objects in added.items():
            if namespace in shared:
                in_parallel(
                    lambda one: self._api.delete(kind, one["name"], one.get("namespace"), grace=0), objects
                )
            else:
                options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
                self._api.request("DELETE", self._api.path(kind, namespace=namespace), options)
            for metadata in objects:
                if metadata.get("finalizers"):
                    with contextlib.suppress(Refused):
                        self._api.patch(kind, metadata["name"], {"metadata": {"finalizers": None}}, namespace)
        return sum(map(len, added.values()))
