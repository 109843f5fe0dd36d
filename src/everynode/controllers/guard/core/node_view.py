"""What the guard knows of a node, and of a pod, at the moment at which it judges a binding.

The guard is the webhook that refuses a binding if it would take room that a DaemonSet's pod needs. Its count
of a node's pods includes the ledger: the bindings that it has admitted and that the watch has not shown yet.
Such pods are "assumed", as in kube-scheduler. Only the leading replica sees all of them.
"""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.admission_review import Binding
from everynode.model.device_classes import DEVICE_CLASS
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.quantities import LARGEST_AMOUNT, is_extended, shortfall
from everynode.placement.filters import filter_node, filter_resources_and_ports
from everynode.placement.unsupported import dra_backed_resources

BLANK_POD = POD.decode(b"{}")
_UNKNOWN_REQUIREMENTS = dataclasses.replace(BLANK_POD.requirements)


@dataclass(frozen=True, slots=True)
class ReviewedNode:
    """A node, and the store that holds its pods."""

    node: Node
    store: Store
    """The cache, or a store of this node alone that was filled by a fresh read."""
    exact: bool
    """True if every admitted binding is counted. Only a leader with a healthy cache can know that."""

    @classmethod
    def from_read(cls, cache: Store, node: Node, pods: Iterable[Pod]) -> "ReviewedNode":
        """Return the view of a node whose pods were read from the API server, with our ledger added."""
        store = Store()
        for device_class in cache.table(DEVICE_CLASS).values():
            store.put(DEVICE_CLASS, device_class)
        for pod in pods:
            store.put(POD, pod)
        for pod in cache.node_info(node.name).pods.values():
            if not pod.node:
                store.ledger.assume(pod, node.name, 0.0)
        return cls(node, store, exact=False)

    @property
    def occupants(self) -> Collection[Pod]:
        """The pods that count against the node, both bound and assumed."""
        return self.store.node_info(self.node.name).pods.values()

    @property
    def has_unknown_pods(self) -> bool:
        """True if a binding was admitted to the node for a pod whose size is still unknown."""
        return any(map(is_placeholder, self.occupants))

    @property
    def has_assumed_daemon(self) -> bool:
        """True if a daemon's pod counts on the node only because its binding was admitted."""
        return any(pod.is_daemon and not pod.node for pod in self.occupants)

    def entries_of(self, pod: Pod) -> list[Pod]:
        """Return the pod as it is already counted on the node, in a list that is empty if it is not.

        It is already counted if its binding is a retry of one that was admitted, and must not count twice.
        """
        occupant = self.store.node_info(self.node.name).pods.get(pod.key)
        return [occupant] if occupant is not None and occupant.uid == pod.uid else []

    def overflows(self, pod: Pod) -> bool:
        """Return True if the kubelet would reject the pod for lack of resources or ports."""
        gone = {each.key for each in self.entries_of(pod)}
        node = as_the_kubelet_counts(self.store, self.node, pod)
        return bool(filter_resources_and_ports(self.store, pod.requirements, node, gone))


def placeholder_for(binding: Binding) -> Pod:
    """Return a stand-in of unknown size for a pod that is not cached, and could not be read in time."""
    uid = binding.pod_uid or binding.key
    return replace(
        BLANK_POD, namespace=binding.namespace, name=binding.pod, uid=uid, requirements=_UNKNOWN_REQUIREMENTS
    )


def is_placeholder(pod: Pod) -> bool:
    """Return True if the pod came from `placeholder_for`, so that its requests are unknown."""
    return pod.requirements is _UNKNOWN_REQUIREMENTS


def with_unlimited(node: Node, resources: Collection[str]) -> Node:
    """Return the node as if it had any amount of these resources."""
    if not resources:
        return node
    return replace(node, allocatable={**node.allocatable, **dict.fromkeys(resources, LARGEST_AMOUNT)})


def as_the_kubelet_counts(cluster: Store, node: Node, pod: Pod) -> Node:
    """Return the node with no limit on extended resources that the pod requests and the node does not list.

    The kubelet ignores such a resource, since DRA or a scheduler extender accounts for it. A node that has
    moved from a device plugin to DRA goes on listing the resource, with an amount of zero.
    """
    requests = pod.requirements.requests
    unlisted = [name for name in requests if is_extended(name) and name not in node.allocatable]
    moved = [
        name for name in dra_backed_resources(pod.requirements, cluster) if not node.allocatable.get(name)
    ]
    return with_unlimited(node, unlisted + moved)


def could_be_scheduled(cluster: Store, pod: Pod, node: Node) -> bool:
    """Return True if a scheduler could choose this version of the node for the pod, were the node empty."""
    if pod.pinned_to not in ("", node.name) or filter_node(pod.requirements, node) is not None:
        return False
    return not shortfall(pod.requirements.requests, as_the_kubelet_counts(cluster, node, pod).allocatable)
