"""Judges one updated node: whether the release has harmed it, and since when it has been healthy.

A staged rollout gives a DaemonSet's new revision (the "release") to one wave of nodes at a time. Harm on any
node halts it, and the next wave starts once all have been healthy for the `soak` time. The evidence is the
new pod, the node's readiness, and the readiness of the node's ordinary pods ("workloads").
"""

from collections.abc import Callable
from typing import NamedTuple

from everynode.cache.store import Store
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.rollouts import RolloutState
from everynode.model.times import Instant, format_duration
from everynode.placement.pod_health import POD_GRACE, PodState, pod_health

WORKLOAD_GRACE = 5.0
"""A node's workloads must stay unready for this many seconds before they count against the release."""
_RECHECK = 10.0
"""Seconds by which the deadline is extended at a time, for an unready pod that is not yet overdue."""


class Harm(NamedTuple):
    """Evidence that the new revision has harmed a node, which halts the rollout."""

    reason: str
    """The reason of the `RolloutHalted` condition."""
    message: str


class NodeVerdict(NamedTuple):
    """How an updated node is doing. Exactly one of `harm`, `healthy_since` and `waiting_for` is set."""

    harm: Harm | None = None
    healthy_since: Instant | None = None
    waiting_for: str = ""
    recheck_at: Instant | None = None
    """When to judge the node again if no object changes before then, such as at a deadline."""


class UpdatedNode(NamedTuple):
    """A node that has been given the new revision, and when that happened."""

    node: Node
    pod: Pod | None
    """Its pod of the new revision, if it has one."""
    needs_pod: bool
    """False if the release removes the daemon from this node."""
    updated_at: Instant


def judge_node(
    cluster: Store,
    updated: UpdatedNode,
    is_updated: Callable[[str], bool],
    state: RolloutState,
    soak: float,
    now: Instant,
) -> NodeVerdict:
    """Return the verdict on a node that was Ready when it was updated.

    `is_updated(name)` says whether another node has the new revision. Failures count only from the node's
    update, or from when the rollout was last resumed if that is later.
    """
    node, since = updated.node, max(updated.updated_at, state.resumed_at)
    if not node.ready:
        return NodeVerdict(Harm("NodeNotReady", f"node {node.name} stopped being Ready after its update"))
    verdict = _judge_pod(updated, since, soak, now) if updated.needs_pod else NodeVerdict(healthy_since=since)
    if verdict.harm is not None:
        return verdict
    if unready := _workloads_that_went_unready(cluster, node, since, is_updated):
        proven_at = min(pod.unready_since or now for pod in unready) + WORKLOAD_GRACE
        names = ", ".join(sorted(pod.key for pod in unready)[:3])
        message = f"{len(unready)} pod(s) on node {node.name} stopped being Ready after its update: {names}"
        if now >= proven_at:
            return NodeVerdict(Harm("WorkloadsNotReady", message))
        return NodeVerdict(waiting_for=f"the workloads on node {node.name} to be Ready", recheck_at=proven_at)
    return verdict


def _judge_pod(updated: UpdatedNode, since: Instant, soak: float, now: Instant) -> NodeVerdict:
    """Judge the node's new pod: it is harmful if it fails, restarts, or is not Ready by its deadline.

    `pod_health` decides what failing means, as it does for `everynode wait`.
    """
    pod, name = updated.pod, updated.node.name
    deadline = since + max(soak, POD_GRACE)
    if pod is None or not pod.node:
        what = (
            f"node {name} to get a new pod" if pod is None else f"pod {pod.name} to be bound to node {name}"
        )
        return _waiting(what, since, deadline, now)
    health = pod_health(pod, now)
    restarts = [each for each in pod.last_restarts if (each.running_since or now) >= since]
    if health.state is PodState.FAILING and health.fault is not None:
        words = pod.container_failure.reason if pod.container_failure else pod.reason or health.fault.value
        return NodeVerdict(Harm("PodFailing", f"pod {pod.name} on node {name} is failing: {words}"))
    if restarts:
        last = restarts[0]
        message = (
            f"container {last.container} of pod {pod.name} on node {name} has restarted: "
            f"{last.reason or 'it ended'}, exit code {last.exit_code}"
        )
        return NodeVerdict(Harm("PodRestarted", message))
    if health.up_since is not None:
        return NodeVerdict(healthy_since=max(health.up_since, since))
    # Extend the deadline while the pod is within the time that its probes and init containers allow.
    deadline = deadline if health.state is PodState.SLOW else max(deadline, now + _RECHECK)
    return _waiting(f"pod {pod.name} on node {name} to become Ready", since, deadline, now)


def _waiting(what: str, since: Instant, deadline: Instant, now: Instant) -> NodeVerdict:
    if now < deadline:
        return NodeVerdict(waiting_for=what, recheck_at=deadline)
    return NodeVerdict(Harm("PodNotReady", f"waited {format_duration(int(now - since))} for {what}"))


def _workloads_that_went_unready(
    cluster: Store, node: Node, since: Instant, is_updated: Callable[[str], bool]
) -> list[Pod]:
    """Return the node's workload pods that stopped being Ready after its update, if at least half did.

    In a large wave some pod always fails for reasons of its own, so a minority proves nothing. A pod does not
    count if its owner also has unready pods on nodes that have not been updated.
    """
    were_ready = [
        pod
        for pod in cluster.node_info(node.name).pods.values()
        if pod.is_workload
        and pod.active
        and not pod.requirements.runs_to_completion
        and pod.arrived < since
        and (pod.ready or (pod.unready_since or 0.0) >= since)
    ]
    unready = [
        pod for pod in were_ready if not pod.ready and not _fails_on_old_nodes_too(cluster, pod, is_updated)
    ]
    return unready if 2 * len(unready) >= len(were_ready) else []


def _fails_on_old_nodes_too(cluster: Store, pod: Pod, is_updated: Callable[[str], bool]) -> bool:
    """Return True if a pod of the same owner is unready on a node that the release has not reached."""
    siblings = cluster.owned_by(POD, pod.owner) if pod.owner else ()
    return any(
        each.active and each.started and not each.ready and not is_updated(each.node) for each in siblings
    )
