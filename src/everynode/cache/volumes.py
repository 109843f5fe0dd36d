"""Indexes of PersistentVolumes and their claims, and the volume bindings that the scheduler assumes."""

from collections.abc import Collection

from everynode.cache.derived import cached_on_store
from everynode.cache.store import Store
from everynode.model.pods import Pod
from everynode.model.records import Key, key_of
from everynode.model.volumes import (
    STORAGE_CAPACITY,
    VOLUME,
    VOLUME_ATTACHMENT,
    StorageCapacity,
    Volume,
    VolumeAttachment,
)


def claim_keys(pod: Pod) -> list[Key]:
    """Return the keys of the pod's PersistentVolumeClaims, each once."""
    return [key_of(pod.namespace, name) for name in dict.fromkeys(pod.claims)]


class Storage:
    """The storage indexes of one `Store`. Get it with `storage_of`."""

    def __init__(self, cluster: Store) -> None:
        self.assumed_volumes: dict[str, Key] = {}
        """Assumed bindings: the claim that our scheduler is binding each PersistentVolume to."""
        self.assumed_nodes: dict[Key, str] = {}
        """Assumed `selected-node` annotations: the node that our scheduler chose for each claim."""
        self._unclaimed = cluster.index(VOLUME, lambda each: None if each.claim else each.storage_class)
        self._claimed = cluster.index(VOLUME, lambda each: each.claim or None)
        self._capacities = cluster.index(STORAGE_CAPACITY, lambda each: each.storage_class)
        self._attachments = cluster.index(VOLUME_ATTACHMENT, lambda each: each.node)
        self._users: dict[Key, set[tuple[Key, str]]] = {}
        """By claim, the key and the node of each pod that mounts it."""
        self._mounting: dict[str, dict[Key, Pod]] = {}
        """By node, the pods there that have volumes."""
        for node in {*cluster.nodes, *(pod.node for pod in cluster.pods.values() if pod.has_volumes)}:
            for pod in cluster.node_info(node).pods.values():
                self._on_pod_change(node, None, pod)
        cluster.occupancy.subscribe(self._on_pod_change)

    def unclaimed(self, storage_class: str) -> Collection[Volume]:
        """Return the PersistentVolumes of a StorageClass that have no claimRef."""
        return self._unclaimed[storage_class]

    def naming(self, claim: Key) -> Collection[Volume]:
        """Return the PersistentVolumes whose claimRef has this claim's namespace and name."""
        return self._claimed[claim]

    def capacities(self, storage_class: str) -> Collection[StorageCapacity]:
        return self._capacities[storage_class]

    def attachments(self, node: str) -> Collection[VolumeAttachment]:
        return self._attachments[node]

    def users(self, claim: Key) -> Collection[tuple[Key, str]]:
        """Return the key and the node of each bound or assumed pod that mounts the claim."""
        return self._users.get(claim, ())

    def mounting(self, node: str) -> Collection[Pod]:
        """Return the pods on the node that have claims or inline disks."""
        return self._mounting.get(node, {}).values()

    def _on_pod_change(self, node: str, old: Pod | None, new: Pod | None) -> None:
        if old is not None and old.has_volumes and old.key in self._mounting.get(node, ()):
            del self._mounting[node][old.key]
            if not self._mounting[node]:
                del self._mounting[node]
            for claim in claim_keys(old):
                self._users[claim].remove((old.key, node))
                if not self._users[claim]:
                    del self._users[claim]
        if new is not None and new.has_volumes:
            self._mounting.setdefault(node, {})[new.key] = new
            for claim in claim_keys(new):
                self._users.setdefault(claim, set()).add((new.key, node))


storage_of = cached_on_store(Storage)
