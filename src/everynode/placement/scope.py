"""Limits the nodes, DaemonSets and workloads that everynode may act on.

To act is to keep or make room on a node for a DaemonSet's pod, which can mean refusing the binding of an
ordinary pod (a workload) or evicting it. The limits come from flags such as `--node-selector` and
`--trusted-namespace`.
"""

from dataclasses import dataclass

from everynode.cache.store import Store
from everynode.model.daemonsets import DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.policies import NAMESPACE
from everynode.model.selectors import Selector, has_labels

SCOPE_KINDS = (NAMESPACE,)

OWN_LABELS = {"app.kubernetes.io/name": "everynode"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Scope:
    """The operator's selectors and namespace lists. A selector of None matches everything."""

    nodes: Selector | None = None
    namespaces: Selector | None = None
    daemonsets: Selector | None = None
    exempt_namespaces: frozenset[str] = frozenset()
    trusted_namespaces: frozenset[str] = frozenset()
    """The namespaces whose DaemonSets may delay or displace other pods. If empty, all are trusted."""
    own_namespace: str = ""

    def trusts(self, namespace: str) -> bool:
        """Return whether DaemonSets in the namespace may delay or displace other pods."""
        return not self.trusted_namespaces or namespace in self.trusted_namespaces

    def covers_node(self, node: Node) -> bool:
        return self.nodes is None or self.nodes.matches(node.labels)

    def covers_daemonset(self, daemonset: DaemonSet) -> bool:
        """Return whether room may be held or made for the DaemonSet. `exempt_namespaces` is for workloads."""
        if not self.trusts(daemonset.namespace):
            return False
        return self.daemonsets is None or self.daemonsets.matches(daemonset.labels)

    def covers_workload(self, cluster: Store, pod: Pod) -> bool:
        """Return whether the pod may be refused or evicted. An uncached Namespace matches no selector."""
        if pod.namespace in self.exempt_namespaces:
            return False
        if pod.namespace == self.own_namespace and has_labels(pod.labels, OWN_LABELS):
            return False
        if self.namespaces is None:
            return True
        namespace = cluster.table(NAMESPACE).get(pod.namespace)
        return namespace is not None and self.namespaces.matches(namespace.labels)
