"""Plans the patches that keep Karpenter from removing a node that is held until a daemon is Ready.

Karpenter ignores a pod whose binding was refused. It would take the held node for an empty one, remove it,
and launch another for the same pod.

A DaemonSet with `everynode.io/hold-until-ready` makes the guard refuse workloads on a new node until its pod
is Ready there. Until then the node is "held", and afterwards it has "opened". To mark it is to set
`karpenter.sh/do-not-disrupt`, with a second annotation that records that the guard did so.
"""

from everynode.cache.store import Store
from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.node_view import ReviewedNode
from everynode.controllers.guard.core.readiness import ReadinessPolicy
from everynode.model.karpenter import POOL_LABEL, UNREGISTERED
from everynode.model.nodes import NODE, Node
from everynode.model.times import Instant
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.reconcile.actions import EventSpec, Patch

HELD_ANNOTATION = "everynode.io/held"
"""On a node: the guard set its `karpenter.sh/do-not-disrupt` annotation, and will remove it."""
RETRY_AFTER = 30.0
"""After the API server has refused a node's patch, that node is left alone for this many seconds."""


def unmark(node: Node) -> Patch:
    body = {"metadata": {"annotations": {HELD_ANNOTATION: None, DO_NOT_DISRUPT: None}}}
    return Patch(NODE, node, body, why=f"remove the guard's {DO_NOT_DISRUPT}")


def _mark(node: Node) -> Patch:
    body = {"metadata": {"annotations": {HELD_ANNOTATION: "true", DO_NOT_DISRUPT: "true"}}}
    return Patch(NODE, node, body, why=f"set {DO_NOT_DISRUPT} while the node waits for a daemon")


class NodeMarks:
    """Compares the nodes that the guard holds with those that it has marked."""

    def __init__(self, cluster: Store, readiness: ReadinessPolicy) -> None:
        self._cluster, self._readiness = cluster, readiness
        self._refused_at: dict[str, Instant] = {}
        self._marked = cluster.index(NODE, lambda node: HELD_ANNOTATION in node.annotations or None)

    def plan(self, now: Instant) -> list[Patch]:
        """Return the patches that mark the held nodes of NodePools, and unmark the nodes that have opened."""
        held = {node.name: node for node in self._readiness.held_nodes(now)}
        patches = [
            *(_mark(node) for node in held.values() if _needs_mark(node)),
            *(unmark(node) for node in self._marked[True] if node.name not in held),
        ]
        self._refused_at = {uid: at for uid, at in self._refused_at.items() if now < at + RETRY_AFTER}
        return [patch for patch in patches if patch.target.uid not in self._refused_at]

    def record_refusal(self, patch: Patch, answer: str, now: Instant) -> list[EventSpec]:
        """Remember that the API server refused the patch, and return the Events that say so."""
        node = patch.target
        assert isinstance(node, Node)
        self._refused_at[node.uid] = now
        self._readiness.unmarkable.add(node.uid)
        awaited = self._readiness.awaited(ReviewedNode(node, self._cluster, exact=True), now)
        return events.mark_refused(node, awaited, patch.why, answer)


def _needs_mark(node: Node) -> bool:
    # At registration, Karpenter copies its NodeClaim's annotations. One of those may be the user's own mark.
    registered = all(taint.key != UNREGISTERED for taint in node.taints)
    return POOL_LABEL in node.labels and registered and DO_NOT_DISRUPT not in node.annotations
