"""Caches each node's daemon reservations, and drops an entry when something that it depends on changes.

A node's reservations, also called its room, say what is free on it and how much of that is kept for DaemonSet
pods that are not bound yet. `daemon_reservation.py` computes them. Components read them here, and subscribe
to learn when they change. A daemon's rank is its turn for room: highest priority first, and then the oldest.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

from everynode.cache.store import Store
from everynode.model.daemonsets import CONTROLLER_REVISION, DAEMONSET, ControllerRevision, DaemonSet
from everynode.model.device_classes import DEVICE_CLASS
from everynode.model.karpenter import NODE_POOL, POOL_LABEL, NodePool
from everynode.model.nodes import NODE, Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import POD, Pod
from everynode.model.records import Key, Object
from everynode.placement.admission import ADMISSION_KINDS
from everynode.placement.daemon_reservation import NodeReservations, eligible_daemons, room_on
from everynode.placement.daemons import Daemon, RevisionLabels, build_daemon
from everynode.placement.eligibility import as_initialized, initialize_alike

ROOM_KINDS = (NODE, POD, DAEMONSET, CONTROLLER_REVISION, *ADMISSION_KINDS)
"""The kinds that the reservations are computed from."""
OPTIONAL_ROOM_KINDS = (NODE_POOL, DEVICE_CLASS)

RoomListener = Callable[[str | None], None]
"""Called with the name of a node whose reservations may have changed, or with None for all nodes.

It runs while the store is being updated, so it should only record the name.
"""


class ReservationCache:
    """The daemon reservations of every node in a store.

    Create one per store, before any subscriber that reads it. Subscribers run in order, and would otherwise
    see stale reservations.
    """

    def __init__(self, cluster: Store, temporary_taints: Collection[str] = frozenset()) -> None:
        self.cluster = cluster
        self._temporary_taints = temporary_taints
        self._pod_samples: dict[str, Counter[tuple[RevisionLabels, PodRequirements]]] = {}
        """For each DaemonSet's UID, how many pods have each pair of revision labels and requirements."""
        self._daemons: dict[Key, Daemon] = {}
        self._ranked: list[Daemon] | None = None
        self._eligible: dict[str, list[Daemon]] = {}
        self._reservations: dict[str, NodeReservations] = {}
        self._listeners: list[RoomListener] = []
        for pod in cluster.pods.values():
            self._count_sample(pod, 1)
        self._rebuild_daemons()
        cluster.subscribe(NODE, self._on_node)
        cluster.subscribe(POD, self._on_pod)
        cluster.subscribe(DAEMONSET, self._on_daemonset)
        cluster.subscribe(CONTROLLER_REVISION, self._on_revision)
        cluster.subscribe(NODE_POOL, self._on_pool)
        for kind in (*ADMISSION_KINDS, DEVICE_CLASS):
            cluster.subscribe(kind, lambda _old, _new: self._rebuild_daemons())
        cluster.occupancy.subscribe(self._on_occupant)

    def for_store(self, cluster: Store) -> "ReservationCache":
        """Return a cache with the same settings for another store."""
        return ReservationCache(cluster, self._temporary_taints)

    def subscribe(self, listener: RoomListener) -> None:
        self._listeners.append(listener)

    def daemons(self) -> Sequence[Daemon]:
        """Return all daemons in rank order.

        Each `daemonset` has the current spec, but maybe an old status.
        """
        if self._ranked is None:
            self._ranked = sorted(self._daemons.values(), key=lambda daemon: daemon.rank)
        return self._ranked

    def daemon(self, daemonset: DaemonSet) -> Daemon:
        return self._daemons[daemonset.key]

    def as_initialized(self, node: Node) -> Node:
        """Return the node as it will be once it has finished starting."""
        pool = self.cluster.table(NODE_POOL).get(node.labels.get(POOL_LABEL, ""))
        return as_initialized(node, pool, self._temporary_taints)

    def eligible(self, node: Node) -> Sequence[Daemon]:
        """Return the daemons that should run on a node, in rank order. The node may be a simulated one."""
        if self.cluster.nodes.get(node.name) is not node:
            return eligible_daemons(self.as_initialized(node), self.daemons())
        eligible = self._eligible.get(node.name)
        if eligible is None:
            eligible = self._eligible[node.name] = eligible_daemons(self.as_initialized(node), self.daemons())
        return eligible

    def of(self, node: Node, without: Collection[Pod] = ()) -> NodeReservations:
        """Return the node's reservations, or what they would be `without` some of its pods."""
        if without or self.cluster.nodes.get(node.name) is not node:
            return room_on(self.cluster, node, self.eligible(node), without)
        room = self._reservations.get(node.name)
        if room is None or room.node is not node:
            room = self._reservations[node.name] = room_on(self.cluster, node, self.eligible(node))
        return room

    def _invalidate(self, node: str | None) -> None:
        """Drop the entries of one node, or with None of all nodes, and tell the listeners."""
        if node is None:
            self._ranked = None
            self._eligible.clear()
            self._reservations.clear()
        else:
            self._reservations.pop(node, None)
        for listener in self._listeners:
            listener(node)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (old is None or new is None or not old.admits_like(new)) and (node := new or old):
            self._eligible.pop(node.name, None)
            self._invalidate(node.name)

    def _on_occupant(self, node: str, old: Pod | None, new: Pod | None) -> None:
        if (
            old is None
            or new is None
            or old.requirements is not new.requirements
            or old.deleted != new.deleted
        ):
            self._invalidate(node)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        versions = [pod for pod in (old, new) if pod is not None and pod.is_daemon]
        if not versions:
            return
        # Count the new version first, so that an unchanged sample never drops to zero in between.
        for pod, sign in ((new, 1), (old, -1)):
            if pod is not None and self._count_sample(pod, sign):
                self._rebuild_owner_of(pod)
        for node in {pod.target for pod in versions if pod.target}:
            self._invalidate(node)

    def _count_sample(self, pod: Pod, sign: int) -> bool:
        """Add or remove a DaemonSet pod's sample. Return True if the set of distinct samples changed."""
        if pod.owner is None or not pod.is_daemon:
            return False
        samples = self._pod_samples.setdefault(pod.owner.uid, Counter())
        sample = RevisionLabels.of(pod.labels), pod.requirements
        samples[sample] += sign
        if samples[sample]:
            return sign > 0 and samples[sample] == 1
        del samples[sample]
        if not samples:
            del self._pod_samples[pod.owner.uid]
        return True

    def _on_daemonset(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new is not None:
            self._rebuild_daemon(new)
        elif old is not None:
            del self._daemons[old.key]
            self._invalidate(None)

    def _on_revision(self, old: ControllerRevision | None, new: ControllerRevision | None) -> None:
        for revision in filter(None, (old, new)):
            self._rebuild_owner_of(revision)

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if not old or not new or not initialize_alike(old, new):
            self._invalidate(None)

    def _rebuild_daemons(self) -> None:
        for daemonset in self.cluster.daemonsets.values():
            self._rebuild_daemon(daemonset)

    def _rebuild_owner_of(self, record: Object) -> None:
        if (daemonset := self.cluster.owner_of(record, DAEMONSET)) is not None:
            self._rebuild_daemon(daemonset)

    def _rebuild_daemon(self, daemonset: DaemonSet) -> None:
        """Build a DaemonSet's `Daemon` again, and invalidate every node if it has really changed."""
        daemon = build_daemon(self.cluster, daemonset, self._pod_samples.get(daemonset.uid, ()))
        known = self._daemons.get(daemonset.key)
        if known is None or _daemon_inputs(known) != _daemon_inputs(daemon):
            self._daemons[daemonset.key] = daemon
            self._invalidate(None)


def _daemon_inputs(daemon: Daemon) -> tuple[object, ...]:
    """Return the parts of a daemon that reservations depend on."""
    daemonset = daemon.daemonset
    spec = daemonset.generation, daemonset.template, daemonset.labels, daemonset.deleted
    return spec, daemon.requirements, daemon.update_revision, daemon.refused
