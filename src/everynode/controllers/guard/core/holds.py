"""Decides which of a node's reservations the guard holds.

A reservation is the room (resources, a pod slot and host ports) that a DaemonSet's next pod needs on a node.
The room rule, in `placement/daemon_reservation.py`, computes one for each daemon that is missing or about to
grow. To hold it is to refuse the binding of any workload that would take it.

A refused pod returns to the same node again and again, so a hold that helps no daemon can cost it a minute.
The guard therefore holds room only for a daemon that is in scope and whose next pod is about to be bound.

The room rule returns a `Hold` for each reservation: in `holds` if it fits on the node, and in `unfit` if not.
A hold is `missing` if the daemon has no running pod there, and otherwise is for a rollout's next revision.
Its `pod` is the daemon's pending pod, `replaces` has the old pods that will go, and `delta` is the room that
it needs beyond theirs. A `view` is the node under review, together with its pods.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

from msgspec.structs import replace

from everynode.controllers.guard.core.daemon_history import STOCK_SCHEDULER, DaemonHistory
from everynode.controllers.guard.core.node_view import BLANK_POD, ReviewedNode, with_unlimited
from everynode.controllers.guard.core.state import GuardState
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import is_extended
from everynode.model.records import key_of
from everynode.model.templates import Template
from everynode.model.times import Instant
from everynode.model.volumes import VOLUME_CLAIM
from everynode.placement.daemon_reservation import Hold, NodeReservations, room_on
from everynode.placement.filter_reasons import POD_AFFINITY_UNMET
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.placement.topology_filters import TopologyFilters
from everynode.placement.topology_index import topology_index_of

DEVICE_WAIT = 300.0
"""Seconds after a node becomes Ready in which a device plugin may still register a resource there."""
UNSEEN_DEVICE_WAIT = 30.0
"""The same for a resource that no node has ever had. It is shorter, since the name may be mistyped."""
_FAILURES_THAT_ROOM_CANNOT_FIX = (
    "volume",
    "free storage",
    "resourceclaim",
    "cannot allocate all claims",
    "required features",
)


class HoldPolicy:
    """Narrows the room rule's reservations to those that are worth delaying a workload for."""

    def __init__(
        self, reservations: ReservationCache, scope: Scope, state: GuardState, history: DaemonHistory
    ) -> None:
        self.reservations, self.scope, self.state = reservations, scope, state
        self._cluster, self._history = reservations.cluster, history
        # This index takes long to build in a large cluster, which would stall the first review that needs it.
        self._topology = topology_index_of(reservations.cluster)

    def all_reservations(self, view: ReviewedNode, without: Collection[Pod] = ()) -> NodeReservations:
        """Return what the room rule reserves on the node for every daemon, were the pods `without` gone."""
        # The cached result applies only if the view's pods come from the cache, and not from a fresh read.
        if view.store is self._cluster:
            return self.reservations.of(view.node, without)
        return room_on(view.store, view.node, self.reservations.eligible(view.node), without)

    def held_on(self, view: ReviewedNode, now: Instant, without: Collection[Pod] = ()) -> NodeReservations:
        """Return what the guard holds on the node, whether or not the holds have expired."""
        room = self.all_reservations(view, without)
        wanted = (*room.holds, *room.unfit)
        if not wanted:
            return room
        useful = [hold for hold in wanted if self._is_useful(hold, view, wanted, now)]
        devices = self._devices_to_come(view.node, useful, now)
        if len(useful) == len(wanted) and not devices:
            return room
        # Compute the holds again, since a daemon that is now left out may have kept another from fitting.
        daemons = sorted((hold.daemon for hold in useful), key=lambda daemon: daemon.rank)
        return room_on(view.store, with_unlimited(view.node, devices), daemons, without)

    def _is_useful(self, hold: Hold, view: ReviewedNode, wanted: Sequence[Hold], now: Instant) -> bool:
        """Return True if the daemon is in scope, and nothing but room is known to keep its next pod away."""
        daemonset = hold.daemon.daemonset
        if not self.scope.covers_node(view.node) or not self.scope.covers_daemonset(daemonset):
            return False
        if not hold.missing:
            return self._history.is_rolling_towards(hold.daemon, view.node.name, now)
        return not (
            self._history.keeps_failing(daemonset, view.node.name)
            or not self._history.scheduler_exists(hold.requirements.scheduler_name)
            or self._lacks_a_claim(hold)
            or (hold.pod is not None and self._is_stuck(hold.pod, now))
            or self._is_barred_by_other_pods(hold, view.node, wanted)
        )

    def _lacks_a_claim(self, hold: Hold) -> bool:
        """Return True if the template names a PersistentVolumeClaim that is missing or being deleted."""
        if VOLUME_CLAIM in self._cluster.unavailable:
            return False
        daemonset, claims = hold.daemon.daemonset, self._cluster.table(VOLUME_CLAIM)
        found = (claims.get(key_of(daemonset.namespace, name)) for name in _claims_in(daemonset.template))
        return any(claim is None or claim.deleted is not None for claim in found)

    def _is_stuck(self, pod: Pod, now: Instant) -> bool:
        """Return True if something other than room is known to keep the daemon's pod from being bound."""
        record = self.state.pods.get(pod.uid)
        if record is not None and record.binding_is_denied:
            return True
        if pod.unscheduled is None:
            # No scheduler has reported on the pod. The stock one may have a backlog, but another may be down.
            ignored = now - pod.created > self.state.timers.max_hold
            return ignored and pod.requirements.scheduler_name != STOCK_SCHEDULER
        # The guard does not judge volumes, resource claims or node features, so it believes the scheduler.
        message = pod.unscheduled.message.lower()
        names_one = any(words in message for words in _FAILURES_THAT_ROOM_CANNOT_FIX)
        return pod.unschedulable and names_one and "waiting for" not in message

    def _is_barred_by_other_pods(self, hold: Hold, node: Node, wanted: Sequence[Hold]) -> bool:
        """Return True if pod affinity, anti-affinity or spread rules the node out for the daemon."""
        filters = TopologyFilters(self._topology, _next_pod(hold))
        failure = filters.check(node, hold.replaces)
        if failure is POD_AFFINITY_UNMET:
            # It may be waiting for another daemon that is on its way to this node.
            coming = [_next_pod(other) for other in wanted if other is not hold]
            failure = filters.check(node, hold.replaces, coming)
        return failure is not None

    def _devices_to_come(self, node: Node, holds: Sequence[Hold], now: Instant) -> set[str]:
        """Return the extended resources that the daemons need, and that a device plugin may yet register."""
        return {
            name
            for hold in holds
            for name in hold.delta
            if is_extended(name)
            and not node.allocatable.get(name)
            and now - ready_since(node)
            < (DEVICE_WAIT if self._history.some_node_has_listed(name) else UNSEEN_DEVICE_WAIT)
        }


def ready_since(node: Node) -> Instant:
    """Return when the node became Ready, or when it was created if that is not known."""
    return (node.readiness.since if node.ready and node.readiness else None) or node.created


def _next_pod(hold: Hold) -> Pod:
    """Return the daemon's pending pod, or else the pod that its template would make."""
    daemonset = hold.daemon.daemonset
    return hold.pod or replace(
        BLANK_POD,
        namespace=daemonset.namespace,
        name=f"{daemonset.name}-",
        labels=daemonset.template.labels,
        requirements=hold.requirements,
    )


@lru_cache(maxsize=256)
def _claims_in(template: Template) -> tuple[str, ...]:
    sources = (volume.persistent_volume_claim for volume in template.spec().volumes)
    return tuple(source.claim_name for source in sources if source)
