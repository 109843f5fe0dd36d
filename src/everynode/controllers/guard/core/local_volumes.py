"""Finds the pods that a volume ties to one node.

For a `WaitForFirstConsumer` claim, the scheduler binds the volume first and the pod afterwards. If the volume
is local and the pod then cannot have that node, the pod is Pending for good.

The guard, which refuses bindings to keep room free for DaemonSet pods, therefore lets such a pod through. It
also leaves room for that pod when it binds a daemon's pod itself.
"""

from everynode.cache.store import Store
from everynode.cache.volumes import claim_keys
from everynode.model.nodes import HOSTNAME, Node
from everynode.model.pods import POD, Pod
from everynode.model.volumes import VOLUME, VOLUME_CLAIM, Volume

LOCAL_VOLUME_KINDS = (VOLUME_CLAIM, VOLUME)

_NODE_KEY_ENDINGS = ("hostname", "node", "nodename", "nodeid", "metadata.name")
"""The endings of topology keys that name one node, such as `topology.topolvm.io/node`."""


def node_of_volume(volume: Volume) -> str | None:
    """Return the name or host name of the only node that can mount the volume, or None if it is not local."""
    terms = volume.node_affinity.node_selector_terms if volume.node_affinity else ()
    if len(terms) != 1:
        return None
    for rule in (*terms[0].match_expressions, *terms[0].match_fields):
        if rule.operator == "In" and len(rule.values) == 1 and rule.key.lower().endswith(_NODE_KEY_ENDINGS):
            return rule.values[0]
    return None


class LocalVolumes:
    """Indexes of the local volumes, and of the claims and pods that wait for a volume."""

    def __init__(self, cluster: Store) -> None:
        self._cluster = cluster
        self._by_node = cluster.index(VOLUME, node_of_volume)
        self._by_class = cluster.index(
            VOLUME, lambda each: each.storage_class if node_of_volume(each) else None
        )
        self._provisioning = cluster.index(
            VOLUME_CLAIM, lambda claim: None if claim.bound else claim.selected_node or None
        )
        self._pending = cluster.index(POD, lambda pod: (pod.claims and pod.active and not pod.node) or None)

    def may_be_tied(self, pod: Pod) -> bool:
        """Return True if a pod that is being bound has a local volume, or if we cannot rule that out."""
        claims, volumes = self._cluster.table(VOLUME_CLAIM), self._cluster.table(VOLUME)
        for key in claim_keys(pod):
            if (claim := claims.get(key)) is None or VOLUME in self._cluster.unavailable:
                return True
            # The scheduler has waited for the volume, so only a lagging watch can hide it from us.
            volume = volumes.get(claim.volume)
            if node_of_volume(volume) if volume else self._by_class[claim.storage_class]:
                return True
        return False

    def pods_tied_to(self, node: Node) -> list[Pod]:
        """Return the pending pods whose volumes are bound to the node, or are being provisioned for it."""
        claims = {volume.claim for volume in self._volumes_on(node) if volume.claim}
        claims.update(claim.key for claim in self._provisioning[node.name])
        if not claims:
            return []
        return [pod for pod in self._pending_pods() if not claims.isdisjoint(claim_keys(pod))]

    def may_be_claimed_soon(self, node: Node) -> bool:
        """Return True if the node has a free local volume of a class for which a pending pod waits."""
        classes = {volume.storage_class for volume in self._volumes_on(node) if not volume.claim}
        if not classes:
            return False
        claims = self._cluster.table(VOLUME_CLAIM)
        wanted = (claims.get(key) for pod in self._pending_pods() for key in claim_keys(pod))
        return any(claim and not claim.bound and claim.storage_class in classes for claim in wanted)

    def _volumes_on(self, node: Node) -> list[Volume]:
        names = {node.name, node.labels.get(HOSTNAME, node.name)}
        return [volume for name in names for volume in self._by_node[name]]

    def _pending_pods(self) -> list[Pod]:
        return list(self._pending[True])
