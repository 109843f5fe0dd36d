"""Translates changes in the cache into work for the scheduling loop.

The cost of handling a change does not depend on the size of the cluster.

The loop, in `cycle.py`, sets unschedulable pods aside until something changes that could help them. Each
change is passed to it as a trigger, which names one node or volume claim, and as a broader `ClusterEvent`. A
node's room is what is free on it after its pods and its missing DaemonSet pods are counted, and its occupants
are its bound and assumed pods.
"""

from collections import Counter
from collections.abc import Callable

from everynode.controllers.scheduler.core.cycle import ClusterEvent, SchedulingLoop
from everynode.controllers.scheduler.core.queue import Trigger
from everynode.model.device_classes import DEVICE_CLASS
from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, Object
from everynode.model.volumes import VOLUME, VOLUME_ATTACHMENT, VOLUME_CLAIM, Volume, VolumeAttachment
from everynode.placement.filters import FILTER_KINDS
from everynode.placement.node_arrays import NodeArrays
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.topology_index import counted_alike


class Scheduler:
    """Keeps the node arrays up to date on every replica, and owns a `SchedulingLoop` on the leader."""

    def __init__(self, reservations: ReservationCache, name: str, wake: Callable[[], None]) -> None:
        """`wake` is called when a change has given the loop something to do."""
        self.loop: SchedulingLoop | None = None
        self.results: Counter[str] = Counter()
        """The number of scheduling attempts, by result."""
        self._arrays, self._name, self._wake = NodeArrays(reservations), name, wake
        cluster = reservations.cluster
        reservations.subscribe(self._on_room)
        cluster.subscribe(POD, self._on_pod)
        cluster.subscribe(NODE, self._on_node)
        cluster.occupancy.subscribe(self._on_occupant)
        cluster.subscribe(NODE_CLAIM, self._on_node_claim)
        cluster.subscribe(VOLUME_CLAIM, self._on_claim)
        cluster.subscribe(VOLUME, self._on_volume)
        cluster.subscribe(VOLUME_ATTACHMENT, self._on_attachment)
        for kind in (*FILTER_KINDS, DEVICE_CLASS):
            if kind not in (VOLUME_CLAIM, VOLUME, VOLUME_ATTACHMENT):
                cluster.subscribe(kind, lambda _old, _new: self._changed(None, ClusterEvent.RULES))

    def begin(self) -> SchedulingLoop:
        """Start a term as leader, and return its loop."""
        self.loop = SchedulingLoop(self._arrays, self._name, self.results)
        return self.loop

    def end(self) -> None:
        """End the term. Assumed pods are left to expire, because their Bindings may still arrive."""
        if self.loop is not None:
            self.loop.binder.stop()
        self.loop = None

    def _changed(self, trigger: Trigger | None, shared: ClusterEvent) -> None:
        if self.loop is not None and self.loop.changed(trigger, shared):
            self._wake()

    def _on_room(self, node: str | None) -> None:
        """Handle a change in one node's room, or in the daemons of all nodes if `node` is None."""
        self._changed(node, ClusterEvent.RULES if node is None else ClusterEvent.ANY_NODE)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        """Update the queue, and retry other pods if this one has given up a nomination."""
        loop, pod = self.loop, old or new
        if loop is None or pod is None:
            return
        if (not pod.node and loop.update_pod(pod.key)) or loop.preemptor.nominating:
            self._wake()
        if (nominated_node := _nomination(old)) and nominated_node != _nomination(new):
            self._changed(nominated_node, ClusterEvent.ANY_NODE)

    def _on_occupant(self, node: str, old: Pod | None, new: Pod | None) -> None:
        """Handle an assumed pod that has expired, or a change to a bound pod that can affect other pods."""
        if self.loop is None:
            return
        self.loop.slots.on_occupant(node)
        if old is None:
            return
        if new is None and not old.node:
            self.loop.binder.recheck(old.key)
            self._wake()
        elif new is not None and not counted_alike(old, new):
            self._changed(node, ClusterEvent.ANY_NODE)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if self.loop is not None:
            self.loop.slots.on_node(old, new)
        if new is None:
            self._storage_changed(None)

    def _on_node_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if self.loop is not None and self.loop.slots.on_claim(old, new):
            self.loop.changed(None, ClusterEvent.PLANS)
            self._wake()

    def _on_claim(self, old: Object | None, new: Object | None) -> None:
        if claim := new or old:
            self._storage_changed(claim.key)
            self._changed((VOLUME_CLAIM, claim.key), ClusterEvent.ANY_NODE)

    def _on_volume(self, old: Volume | None, new: Volume | None) -> None:
        for volume in filter(None, (old, new)):
            self._storage_changed(volume.claim or None)
        self._changed(None, ClusterEvent.RULES)

    def _on_attachment(self, old: VolumeAttachment | None, new: VolumeAttachment | None) -> None:
        if old is not None and new is None:
            self._changed(old.node, ClusterEvent.ANY_NODE)

    def _storage_changed(self, claim: Key | None) -> None:
        """Recheck the bindings that wait for this claim, or for any claim if it is None."""
        if self.loop is not None and self.loop.binder.storage_changed(claim):
            self._wake()


def _nomination(pod: Pod | None) -> str:
    """Return the node to which a pending pod is nominated, or an empty string."""
    return pod.nominated_node if pod is not None and not pod.node and pod.active else ""
