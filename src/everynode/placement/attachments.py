"""How many volumes a node can attach."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from everynode.model.pods import Pod
from everynode.model.volumes import CSI_NODE, STORAGE_CLASS, VOLUME, VOLUME_CLAIM
from everynode.state.cluster import Cluster
from everynode.state.storage import claim_keys

Attachments = frozenset[tuple[str, str]]
"""Distinct volumes, each after its driver."""


class Attached(NamedTuple):
    """One node's volumes, and its limit for each driver that has one. It does not follow the cluster."""

    volumes: Attachments
    limits: Mapping[str, int]

    def overflows(self, wanted: Attachments, beside: Iterable[Attachments] = ()) -> bool:
        """A volume that is there already is never one too many."""
        attached = self.volumes.union(*beside)
        counts = Counter(driver for driver, _ in attached | wanted)
        growing = {driver for driver, _ in wanted - attached}
        return any(counts[driver] > self.limits[driver] for driver in growing & self.limits.keys())


def attached_to(cluster: Cluster, node: str, pods: Iterable[Pod]) -> Attached | None:
    """With these pods on the node. None if it has no known limit."""
    csi_node = cluster.table(CSI_NODE).get(node)
    return Attached(attachments_of(cluster, pods), csi_node.limits) if csi_node and csi_node.limits else None


def attachments_of(cluster: Cluster, pods: Iterable[Pod]) -> Attachments:
    table = cluster.table
    found = set()
    for key in (key for pod in pods if pod.claims for key in claim_keys(pod)):
        if (claim := table(VOLUME_CLAIM).get(key)) is None:
            continue
        if (volume := table(VOLUME).get(claim.volume)) is not None:
            found.add((volume.driver, volume.handle))
        elif (storage_class := table(STORAGE_CLASS).get(claim.storage_class)) is not None:
            found.add((storage_class.driver, key))
    return frozenset(found)
