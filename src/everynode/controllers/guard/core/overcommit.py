"""Keeps the guard's own bindings from over-committing a node.

The guard is a webhook that reviews every pod binding, and it also binds waiting DaemonSet pods itself.

The scheduler assumes a pod on a node some time before it sends the binding. If the guard binds a daemon's pod
in between, both have used the same room. So for a while after each of its own bindings, the guard checks
every binding to that node again. No pod is exempt, since the kubelet would reject it.
"""

import math

from everynode.cache.store import Store
from everynode.controllers.guard.core.node_view import ReviewedNode
from everynode.controllers.guard.core.state import GuardState
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.model.webhooks import BOUND_BY
from everynode.placement.filter_reasons import EXISTING_ANTI_AFFINITY_UNMET, POD_ANTI_AFFINITY_UNMET
from everynode.placement.topology_filters import TopologyFilters
from everynode.placement.topology_index import topology_index_of

OVERCOMMIT_WINDOW = 30.0
"""The scheduler has surely seen our binding this many seconds after we sent it."""
MAX_ASSUMED_POD_AGE = 660.0
"""kube-scheduler can hold an assumed pod this long before it binds it.

Volume binding takes up to 10 minutes.
"""
PAUSED_WINDOW = 2.0
"""While everynode is paused, the guard refuses nothing, except for this long after a binding of its own."""


class OvercommitCheck:
    """Finds the scheduler's bindings that collide with a binding that the guard has made."""

    def __init__(self, cluster: Store, state: GuardState) -> None:
        self._cluster, self._state = cluster, state

    def has_recently_bound(self, node: Node, now: Instant) -> bool:
        """Return True if a guard bound a pod to the node within `OVERCOMMIT_WINDOW`."""
        return now - self._bound_at(node) < OVERCOMMIT_WINDOW

    def has_just_bound(self, node: Node, now: Instant) -> bool:
        """Return True if a guard bound a pod to the node within `PAUSED_WINDOW`."""
        return now - self._bound_at(node) < PAUSED_WINDOW

    def is_violated_by(self, pod: Pod, view: ReviewedNode, now: Instant) -> bool:
        """Return True if the scheduler may have assumed the pod before our binding took its place."""
        bound_at = self._bound_at(view.node)
        existed_then = now - bound_at < MAX_ASSUMED_POD_AGE and pod.created < bound_at + OVERCOMMIT_WINDOW
        if not existed_then and not self.has_recently_bound(view.node, now):
            return False
        return view.overflows(pod) or self._conflicts_with_our_pods(pod, view)

    def _bound_at(self, node: Node) -> Instant:
        return self._state.bound_at.get(node.name, -math.inf)

    def _conflicts_with_our_pods(self, pod: Pod, view: ReviewedNode) -> bool:
        """Return True if anti-affinity bars the pod from the node only because of pods that we bound."""
        ours = [
            each
            for each in view.occupants
            if each.is_daemon and (BOUND_BY in each.annotations or not each.node)
        ]
        if not any(each.requirements.pod_anti_affinity.required for each in (pod, *ours)):
            return False
        filters = TopologyFilters(topology_index_of(self._cluster), pod)
        barred = filters.check(view.node) in (POD_ANTI_AFFINITY_UNMET, EXISTING_ANTI_AFFINITY_UNMET)
        return barred and filters.check(view.node, ours) is None
