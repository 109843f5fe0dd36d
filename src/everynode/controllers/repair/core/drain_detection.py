"""Detects that someone is draining a node that repair has cordoned, so that the cordon is left in place.

Repair cordons a node to make room for a DaemonSet's pod, and normally uncordons it afterwards. The pods that
it evicts itself are the `victims` of its `CordonRecord`, and do not count as a drain.

`kubectl drain` writes nothing to a node that is already cordoned, so its evictions are the only sign of it.
"""

from dataclasses import dataclass, field

from everynode.cache.store import Store
from everynode.controllers.repair.core.cordon import REPAIR_ANNOTATION, CordonRecord
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant
from everynode.placement.daemon_disruption import active_workloads
from everynode.placement.evictability import Budgets

QUIET_FOR = 3.0
"""After someone else evicts a pod, repair waits this many seconds to see whether more evictions follow."""


@dataclass(slots=True)
class DrainStatus:
    """What the evictions from one cordoned node show so far."""

    new_evictions: set[str] = field(default_factory=set)
    """The UIDs of the pods that were evicted since the node was last checked."""
    undecided_until: Instant | None = None
    """Set while a drain may be starting. If the node is not empty by this time, it is not a drain."""
    drained: bool = False


def _was_evicted(pod: Pod) -> bool:
    return pod.disruption is not None and pod.disruption.reason == "EvictionByEvictionAPI"


class DrainDetector:
    """Follows the evictions that others make from the nodes that repair has cordoned."""

    def __init__(self, cluster: Store) -> None:
        self._cluster = cluster
        self._statuses: dict[str, DrainStatus] = {}
        cluster.subscribe(POD, self._on_pod)
        cluster.subscribe(NODE, self._on_node)

    def check(self, node: Node, record: CordonRecord, now: Instant) -> DrainStatus:
        """Return whether the node is being drained, or until when that is undecided.

        A drain evicts every pod that it can at once, whereas a descheduler evicts only some.
        """
        status = self._statuses.get(node.name, DrainStatus())
        if status.new_evictions.difference(record.victims):
            status.undecided_until = now + QUIET_FOR
        status.new_evictions.clear()
        if status.undecided_until is not None:
            status.drained = status.drained or self._has_no_evictable_pods(node)
            if now >= status.undecided_until:
                status.undecided_until = None
        return status

    def _has_no_evictable_pods(self, node: Node) -> bool:
        budgets = Budgets(self._cluster)
        return all(budgets.objection([pod]) for pod in active_workloads(self._cluster, node))

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is not None and _was_evicted(new) and (old is None or not _was_evicted(old)):
            node = self._cluster.nodes.get(new.node)
            if node is not None and REPAIR_ANNOTATION in node.annotations:
                self._statuses.setdefault(node.name, DrainStatus()).new_evictions.add(new.uid)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old is not None and (new is None or REPAIR_ANNOTATION not in new.annotations):
            self._statuses.pop(old.name, None)
