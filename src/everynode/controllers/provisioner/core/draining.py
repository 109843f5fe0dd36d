"""Drains a node before its machine is terminated: load balancers, pods in order, and then volumes.

The provisioner starts a drain whenever one of its NodeClaims is deleted, and `lifecycle.py` asks this module
for each step. A daemon is a DaemonSet's pod, and a pod is "protected" if it has
`karpenter.sh/do-not-disrupt`.
"""

import math
from collections.abc import Sequence

import msgspec

from everynode.cache.volumes import storage_of
from everynode.controllers.provisioner.core.cluster_state import (
    DISRUPTED_TAINT,
    ClusterState,
    has_disrupted_taint,
    without_disrupted_taint,
)
from everynode.controllers.provisioner.core.removals import RENEWALS
from everynode.model.disruption_commands import command_of
from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import key_of
from everynode.model.taints import untolerated
from everynode.model.times import Instant
from everynode.model.volumes import VOLUME_CLAIM
from everynode.placement.evictability import Budgets, EvictionBlocker, is_protected
from everynode.reconcile.actions import Delete, EventSpec, Evict, Outcome, Patch, Plan, Result

EXCLUDE_FROM_LOAD_BALANCERS = "node.kubernetes.io/exclude-from-external-load-balancers"
STUCK_AFTER = 60.0
"""A drain stops waiting for a pod this many seconds after its grace period. Its kubelet is probably dead."""
CRITICAL_PRIORITY = 2_000_000_000
"""The priority of `system-cluster-critical`. `system-node-critical` is higher."""
DETACH_TIMEOUT = 300.0
"""A drained machine is terminated after this many seconds even if its volumes are still attached."""
_POLL = 5.0


def taint_disrupted(node: Node, why: str) -> Patch:
    taints = [*node.taints, DISRUPTED_TAINT]
    return Patch(NODE, node, {"spec": {"taints": msgspec.to_builtins(taints)}}, why=why)


def untaint(node: Node, why: str) -> Patch:
    taints = list(without_disrupted_taint(node).taints)
    return Patch(NODE, node, {"spec": {"taints": msgspec.to_builtins(taints)}}, why=why)


class Drain:
    """Plans the drain of one deleted NodeClaim's node. After a restart, only its waits start again."""

    def __init__(self, state: ClusterState, began: Instant, deregistration_delay: float) -> None:
        self._state, self._began, self._deregistration_delay = state, began, deregistration_delay
        self._excluded_at: Instant | None = None
        self._drained_at: Instant | None = None
        self._refusal, self._retry_at = "", 0.0

    def plan(self, claim: NodeClaim, node: Node, now: Instant) -> Plan | None:
        """Return the next step, or None once the machine may be terminated."""
        deadline = math.inf if claim.termination_grace is None else self._began + claim.termination_grace
        if now >= deadline:
            return None
        if patch := _close(node):
            return Plan([[patch]])
        pods = [
            pod
            for pod in self._state.cluster.node_info(node.name).pods.values()
            if _must_leave(pod, node, self._began, now)
        ]
        # Daemons stay until the workloads have gone, even if that cuts their own grace periods short.
        workloads = [pod for pod in pods if not pod.is_daemon]
        last_chances = [
            (deadline - pod.grace_period, pod) for pod in workloads or pods if pod.deleted is None
        ]
        if overdue := [pod for when, pod in last_chances if when <= now]:
            return Plan([[_force_out(claim, pod) for pod in overdue]], wake_at=min(deadline, now + _POLL))
        wake_at = min(deadline, now + _POLL, *(when for when, _ in last_chances))

        self._excluded_at = self._excluded_at or now
        if not workloads and node.ready and (objection := self._objection_for_returned_pods(node)):
            return Plan(events=[_blocked(claim, objection)], wake_at=wake_at)
        deregistered_at = self._excluded_at + self._deregistration_delay
        if not workloads and node.ready and now < deregistered_at:
            # Until then, kube-proxy may still be passing on a load balancer's traffic to other nodes.
            return Plan(wake_at=min(wake_at, deregistered_at))
        return (
            self._evict(claim, pods, now, wake_at) if pods else self._await_detach(claim, node, now, wake_at)
        )

    def record_outcomes(self, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Record any refused eviction, so that the drain reports it and retries a little later."""
        for outcome in outcomes:
            if isinstance(outcome.action, Evict) and outcome.result is Result.REFUSED:
                self._refusal, self._retry_at = (
                    f"Pod {outcome.action.pod.key}: {outcome.message}",
                    now + _POLL,
                )

    def _objection_for_returned_pods(self, node: Node) -> str:
        """Return why the workloads that came back to the drained node cannot all be lost with its machine."""
        cluster = self._state.cluster
        returned = [pod for pod in cluster.node_info(node.name).pods.values() if pod.is_workload]
        objection = Budgets(cluster).objection(returned) if returned else None
        return f"A pod that tolerates the node's taint has come back, and {objection}." if objection else ""

    def _evict(self, claim: NodeClaim, pods: Sequence[Pod], now: Instant, wake_at: Instant) -> Plan:
        """Evict the first group of pods that has not gone yet.

        The groups are ordinary workloads, critical workloads, ordinary daemons and critical daemons, in that
        order. A pod can therefore use the node's DNS, logging and network until it has stopped.
        """
        if now < self._retry_at:
            return Plan(events=[_blocked(claim, self._refusal)], wake_at=min(wake_at, self._retry_at))
        first = min(map(_drain_group, pods))
        running = [pod for pod in pods if _drain_group(pod) == first and pod.deleted is None]
        blockers = {pod.key: blocker for pod in running if (blocker := _blocker(claim, pod, now))}
        why = f"NodeClaim {claim.name} is deleted"
        evictions = [Evict(pod, why=why) for pod in running if pod.key not in blockers]
        events = [_blocked(claim, f"Pod {key} {blocker.value}.") for key, blocker in blockers.items()]
        return Plan([evictions] if evictions else (), events[:1], wake_at)

    def _await_detach(self, claim: NodeClaim, node: Node, now: Instant, wake_at: Instant) -> Plan | None:
        """Return a plan that waits for a drained node's volumes to detach, or None if the wait is over."""
        self._drained_at = self._drained_at or now
        # Only a working kubelet can unmount a volume. Without one, terminating the machine is what frees it.
        volumes = _volumes_to_detach(self._state, node) if node.ready else []
        if not volumes or now >= self._drained_at + DETACH_TIMEOUT:
            return None
        event = EventSpec(NODE_CLAIM, claim, "AwaitingDetach", f"Volume {volumes[0]} is still attached.")
        return Plan(events=[event], wake_at=wake_at)


def _close(node: Node) -> Patch | None:
    """Return the patch that taints the node and takes it out of load balancers, or None if that is done."""
    why = "its NodeClaim is deleted"
    body = {} if has_disrupted_taint(node) else taint_disrupted(node, why).body
    if EXCLUDE_FROM_LOAD_BALANCERS not in node.labels:
        body["metadata"] = {"labels": {EXCLUDE_FROM_LOAD_BALANCERS: "true"}}
    return Patch(NODE, node, body, why=why) if body else None


def _blocker(claim: NodeClaim, pod: Pod, now: Instant) -> EvictionBlocker | None:
    """Return why the drain does not evict the pod, or None if it does."""
    if is_protected(pod, now):
        return EvictionBlocker.DO_NOT_DISRUPT
    # A terminationGracePeriod lets drift and expiry start despite a pod that nothing would replace. That pod
    # gets the whole period.
    is_bare = pod.is_workload and pod.owner is None
    command = command_of(claim) if is_bare and claim.termination_grace is not None else None
    is_renewal = command is not None and any(command.reason == each.value for each in RENEWALS)
    return EvictionBlocker.OWNERLESS if is_renewal else None


def _force_out(claim: NodeClaim, pod: Pod) -> Delete:
    """Return the deletion of a pod that must start to stop now, to meet the node's terminationGracePeriod."""
    why = f"The terminationGracePeriod of NodeClaim {claim.name} leaves no more time to wait for an eviction."
    return Delete(POD, pod, why=why, events=(EventSpec(POD, pod, "DrainTimedOut", why, warning=True),))


def _blocked(claim: NodeClaim, why: str) -> EventSpec:
    return EventSpec(NODE_CLAIM, claim, "DrainBlocked", why, warning=True)


def _volumes_to_detach(state: ClusterState, node: Node) -> list[str]:
    """Return the PersistentVolumes that are still attached to the node although no pod there uses them.

    If the machine is terminated first, their pods may have to wait minutes for a forced detach.
    """
    storage, claims = storage_of(state.cluster), state.cluster.table(VOLUME_CLAIM)
    mounted = (key_of(pod.namespace, name) for pod in storage.mounting(node.name) for name in pod.claims)
    in_use = {claims[key].volume for key in mounted if key in claims}
    return sorted({each.volume for each in storage.attachments(node.name) if each.volume} - in_use)


def _drain_group(pod: Pod) -> tuple[bool, bool]:
    return pod.is_daemon, pod.requirements.priority >= CRITICAL_PRIORITY


def _must_leave(pod: Pod, node: Node, began: Instant, now: Instant) -> bool:
    if pod.is_static or (pod.deleted is not None and now >= pod.deleted + STUCK_AFTER):
        return False
    # The replacement of a pod that tolerates the taint can come straight back, so evicting might never end.
    tolerates = not untolerated((DISRUPTED_TAINT,), pod.requirements.tolerations)
    if pod.is_daemon:
        # Only a working kubelet can stop a daemon gracefully.
        return node.ready and not tolerates
    return is_protected(pod, now) or not (tolerates and pod.created >= began)
