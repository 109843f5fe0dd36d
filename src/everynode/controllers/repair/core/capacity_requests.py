"""Asks the rightsize component for new nodes, so that an evicted pod need not wait for one to boot.

Repair evicts pods from a starved node, which is one too full for a DaemonSet's pod. If those pods fit nowhere
else, it makes a capacity request, and rightsize answers by creating Karpenter NodeClaims for them, or by
refusing.

The request and its answer are annotations on the starved node. Repair does not wait for a particular new
node: it keeps planning, and evicts as soon as the pods have room anywhere.
"""

from collections.abc import Collection

from everynode.cache.store import Store
from everynode.controllers.repair.core.events import events_for
from everynode.controllers.repair.core.policy import Policy
from everynode.controllers.repair.core.victims import EvictionPlan
from everynode.model.karpenter import NODE_POOL
from everynode.model.nodes import NODE, Node
from everynode.model.rightsize import (
    CAPACITY_REQUEST,
    LAUNCH_LOG,
    CapacityRequest,
    capacity_answer_of,
    capacity_request_of,
    encode_annotation,
    without_capacity_request,
)
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec, Patch

ANSWER_WITHIN = 60.0
"""If a request has no answer after this many seconds, rightsize is presumed to have been switched off."""
_MINUTES_AHEAD = 5
"""Capacity is requested for as many nodes as can be repaired in this many minutes, so little stands idle."""


def rightsize_runs(cluster: Store, policy: Policy) -> bool:
    """Return whether there are NodePools, and a rightsize component that can be asked to launch in them."""
    return any(
        policy.with_rightsize or LAUNCH_LOG in pool.annotations for pool in cluster.table(NODE_POOL).values()
    )


def withdraw(node: Node, why: str, events: tuple[EventSpec, ...] = ()) -> Patch:
    """Return the patch that removes the node's request and its answer."""
    return Patch(
        NODE, node, {"metadata": {"annotations": without_capacity_request(node)}}, why=why, events=events
    )


class CapacityRequests:
    """The requests of one repair planner."""

    def __init__(self, cluster: Store, policy: Policy) -> None:
        self._cluster, self._policy = cluster, policy
        self._index = cluster.index(
            NODE, lambda node: node.name if CAPACITY_REQUEST in node.annotations else None
        )
        self.nodes: Collection[str] = self._index.groups()
        """The names of the nodes that have a request, whoever made it."""

    def is_ours(self, node: Node) -> bool:
        request = capacity_request_of(node)
        return request is not None and request.fix_id == self._policy.fix_id

    def comes_first(self, node: Node, now: Instant) -> bool:
        """Return whether the node's pods must have room before they are evicted.

        If not, an autoscaler is left to launch a node for them afterwards.
        """
        request, answer = capacity_request_of(node), capacity_answer_of(node)
        if not rightsize_runs(self._cluster, self._policy):
            return False
        if answer is not None:
            return not (answer.refusal and self._policy.assume_autoscaler)
        if request is None or self._policy.with_rightsize:
            return True
        return not request.since + ANSWER_WITHIN <= now < request.deadline

    def has_run_out(self, node: Node, now: Instant) -> bool:
        """Return whether rightsize accepted our request, and its deadline has passed."""
        request, answer = capacity_request_of(node), capacity_answer_of(node)
        return bool(
            request and answer and not answer.refusal and self.is_ours(node) and now >= request.deadline
        )

    def ask(self, node: Node, plan: EvictionPlan, now: Instant) -> Patch | None:
        """Return the patch that makes or updates the node's request, or None if there is nothing to write."""
        policy, present = self._policy, capacity_request_of(node)
        live = present if present is not None and now < present.deadline else None
        if (live and not self.is_ours(node)) or (present is None and not self._has_free_slot()):
            return None
        daemons, pods = tuple(hold.daemon.key for hold in plan.daemons), plan.without_destination
        request = CapacityRequest(
            1,
            live.since if live else int(now),
            live.deadline if live else int(now + policy.timeout),
            daemons,
            tuple(sorted(pod.uid for pod in pods)),
            policy.fix_id,
            policy.allow_growth,
        )
        if request == live:
            return None
        message = (
            f"Asked rightsize for a new node for {', '.join(pod.key for pod in pods)}, "
            f"before evicting anything from {node.name}"
        )
        body = {"metadata": {"annotations": {CAPACITY_REQUEST: encode_annotation(request)}}}
        events = events_for(self._cluster, node, daemons, "RepairAwaitsCapacity", message)
        return Patch(NODE, node, body, why="ask for capacity before evicting", events=events)

    def _has_free_slot(self) -> bool:
        answers = (capacity_answer_of(node) for name in self.nodes for node in self._index[name])
        waiting = sum(answer is None or not answer.refusal for answer in answers)
        return waiting < _MINUTES_AHEAD * self._policy.evictions_per_minute
