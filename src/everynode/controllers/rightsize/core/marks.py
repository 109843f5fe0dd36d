"""Builds the writes that set and remove rightsize's annotations, and that delete a NodeClaim.

rightsize corrects nodes that Karpenter sizes too small for their DaemonSet pods. Its "mark" on a NodeClaim or
node is `karpenter.sh/do-not-disrupt`, which keeps Karpenter from undoing that, and an annotation of its own.
That one records the purpose, the claims that this one replaces, and how much a smaller node would have left
for workloads (`smaller_node_holds`).
"""

from everynode.cache.store import Store
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL, NodeClaim
from everynode.model.nodes import NODE, Node
from everynode.model.records import Labels
from everynode.model.rightsize import (
    LAUNCH_LOG,
    RIGHTSIZE_ANNOTATION,
    MarkPurpose,
    RightsizeMark,
    encode_annotation,
    mark_of,
    without_capacity_request,
)
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.reconcile.actions import Delete, EventSpec, Patch


def mark_annotations(
    present: Labels, purpose: MarkPurpose, replaces: tuple[str, ...], smaller_node_holds: dict[str, int]
) -> dict[str, str]:
    """Return the annotations to add to `present`. Someone else's do-not-disrupt annotation stays theirs."""
    ours = DO_NOT_DISRUPT not in present
    mark = RightsizeMark(1, purpose, ours, replaces, smaller_node_holds)
    return {RIGHTSIZE_ANNOTATION: encode_annotation(mark), **({DO_NOT_DISRUPT: "true"} if ours else {})}


def unmark(marked: NodeClaim | Node, why: str, events: tuple[EventSpec, ...] = ()) -> Patch:
    """Return the patch that removes the mark, and also the do-not-disrupt annotation if that is ours."""
    body = {"metadata": {"annotations": _without_mark(marked)}}
    return Patch(NODE if isinstance(marked, Node) else NODE_CLAIM, marked, body, why=why, events=events)


def restore_mark(node: Node | None) -> list[Patch]:
    """Return the patch that puts back our do-not-disrupt annotation, if the marked node has lost it.

    That can happen if the guard annotated the new node before Karpenter copied the claim's annotations to it.
    The guard then takes the annotation for its own, and removes it when its hold ends.
    """
    mark = mark_of(node) if node else None
    if node is None or mark is None or not mark.owns_do_not_disrupt or DO_NOT_DISRUPT in node.annotations:
        return []
    body = {"metadata": {"annotations": {DO_NOT_DISRUPT: "true"}}}
    return [Patch(NODE, node, body, why="keep it from being consolidated")]


def _without_mark(marked: NodeClaim | Node) -> dict[str, None]:
    if (mark := mark_of(marked)) is None:
        return {}
    return dict.fromkeys((RIGHTSIZE_ANNOTATION, *([DO_NOT_DISRUPT] if mark.owns_do_not_disrupt else ())))


def cleanup_patches(cluster: Store) -> list[Patch]:
    """Return the patches that remove everything that rightsize, or a request to it, has stored."""
    removals = [
        *(
            (NODE_POOL, p, {LAUNCH_LOG: None})
            for p in cluster.table(NODE_POOL).values()
            if LAUNCH_LOG in p.annotations
        ),
        *((NODE_CLAIM, claim, _without_mark(claim)) for claim in cluster.table(NODE_CLAIM).values()),
        *(
            (NODE, node, _without_mark(node) | without_capacity_request(node))
            for node in cluster.nodes.values()
        ),
    ]
    return [
        Patch(kind, target, {"metadata": {"annotations": keys}}, why=f"remove {', '.join(keys)}")
        for kind, target, keys in removals
        if keys
    ]


def delete_with_event(claim: NodeClaim, why: str) -> Delete:
    """Return the deletion of a claim, with the Event that gives the reason."""
    event = EventSpec(NODE_CLAIM, claim, "RightsizeRemoved", f"Deleted NodeClaim {claim.name}: {why}")
    return Delete(NODE_CLAIM, claim, unchanged=True, why=why, events=(event,))
