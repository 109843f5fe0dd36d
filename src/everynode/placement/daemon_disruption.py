"""Decides whether workloads may be disrupted to make room for a DaemonSet's pod.

Repair, `everynode fix`, rightsize and the provisioner's replacement of nodes all use these rules.

A workload is a pod that is neither a DaemonSet's nor static. A daemon is starved if its pod belongs on a node
and does not fit there, and a `Hold` describes the room that it needs. A daemon's "release" is its current
revision. The operator's `Scope` says which namespaces' DaemonSets are trusted to displace other pods.
"""

from collections.abc import Collection, Sequence

from everynode.cache.store import Store
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.rollouts import rollout_state
from everynode.placement.daemon_reservation import Hold, NodeReservations, room_on
from everynode.placement.daemons import Daemon
from everynode.placement.filters import Filters
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope
from everynode.placement.suspect_growth import suspect_growth
from everynode.placement.unsupported import unsupported_feature


def trusted_reservations(
    reservations: ReservationCache, scope: Scope, node: Node, without: Collection[Pod] = ()
) -> NodeReservations:
    """Return the node's reservations, with nothing reserved for DaemonSets in untrusted namespaces.

    Daemons get room by priority and then by age. An untrusted one could come first, and pods would then be
    evicted to make room for it as well.
    """
    if not scope.trusted_namespaces:
        return reservations.of(node, without)
    trusted = (daemon for daemon in reservations.eligible(node) if scope.trusts(daemon.daemonset.namespace))
    return room_on(reservations.cluster, node, trusted, without)


def is_worth_repairing(node: Node) -> bool:
    """Return whether the node is Ready and is not being removed."""
    return node.ready and not is_being_removed(node)


def starved_daemons(room: NodeReservations) -> list[Hold]:
    """Return the daemons whose pods do not fit on the node, and that a scheduler has failed to place.

    A daemon without a pod does not count: it may await a late label that the node never gets. Nor does
    one whose pod is already preempting other pods.
    """
    return [
        hold
        for hold in room.unfit
        if hold.pod is not None and hold.pod.unscheduled is not None and not hold.pod.nominated_node
    ]


def active_workloads(cluster: Store, node: Node) -> list[Pod]:
    """Return the node's pods that are not daemon pods, static pods, terminating or finished."""
    return [pod for pod in cluster.node_info(node.name).pods.values() if pod.active and pod.is_workload]


def fit_without(
    reservations: ReservationCache, scope: Scope, node: Node, daemons: Sequence[Hold], gone: Collection[Pod]
) -> bool:
    """Return whether the daemons would fit once the pods in `gone` and all terminating pods had left."""
    unfit = {hold.daemon.key for hold in trusted_reservations(reservations, scope, node, gone).unfit}
    leaving = [*gone, *reservations.cluster.node_info(node.name).terminating.values()]
    return not any(
        hold.daemon.key in unfit
        or (hold.pod is not None and Filters(reservations.cluster, hold.pod).run(node, leaving))
        for hold in daemons
    )


def disruption_objection(
    reservations: ReservationCache, scope: Scope, node: Node, hold: Hold, *, allow_growth: bool = False
) -> str | None:
    """Return why no workload should be disrupted for this starved daemon, or None if they may be.

    To ask about replacing the node, pass it with the allocatable of the largest possible replacement.
    """
    cluster = reservations.cluster
    if why := hold.daemon.unsupported or unsupported_feature(hold.requirements):
        return f"everynode cannot tell whether the daemon's pod could run there: {why}"
    if objection := release_objection(cluster, hold.daemon, node, allow_growth=allow_growth):
        return objection
    if not fit_without(reservations, scope, node, [hold], active_workloads(cluster, node)):
        return "the daemon's pod could not run there even if every workload left"
    return None


def release_objection(
    cluster: Store, daemon: Daemon, node: Node, *, allow_growth: bool = False
) -> str | None:
    """Return why the daemon's current revision looks broken, or None. No room is made for a broken one."""
    state = rollout_state(cluster.daemonsets[daemon.key])
    if state is not None and state.under_way and state.halt_reason:
        return f"the daemon's rollout is halted ({state.halt_message})"
    if not allow_growth and (growth := suspect_growth(cluster, daemon.daemonset, node)):
        return (
            f"{growth.description}, which looks like a mistake; roll it back with `{growth.rollback_command}`"
        )
    if failure := _failure_elsewhere(cluster, daemon):
        return f"the daemon's pod fails wherever it has room ({failure})"
    return None


def _failure_elsewhere(cluster: Store, daemon: Daemon) -> str | None:
    """Return why the daemon's up-to-date pods fail, unless one of them is Ready.

    Without this check, a mistyped image would cost a workload on every full node.
    """
    failure = None
    for pod in cluster.owned_by(POD, daemon.daemonset):
        if pod.active and daemon.update_revision.covers(pod):
            if pod.ready:
                return None
            failure = failure or (pod.container_failure and pod.container_failure.reason)
    return failure
