"""Plans the patches that remove everynode's cordons from nodes, and what it stored on other objects.

`everynode cleanup` sends them when everynode is uninstalled. They undo repair's cordons, the
`karpenter.sh/do-not-disrupt` "marks" of the guard and of rightsize, our conditions on DaemonSets, and the
stored state of staged rollouts.
"""

from everynode.cache.store import Store
from everynode.controllers.guard.core.node_marks import HELD_ANNOTATION, unmark
from everynode.controllers.repair.core.cordon import REPAIR_ANNOTATION, cordon_is_ours, release
from everynode.controllers.rightsize.core.marks import cleanup_patches
from everynode.controllers.rollout.core.planner import opt_out_patch
from everynode.model.daemonsets import DAEMONSET
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL
from everynode.model.nodes import NODE
from everynode.reconcile.actions import Patch
from everynode.reconcile.conditions import condition_changes, status_patch
from everynode.reconcile.daemonset_conditions import OUR_CONDITIONS, OUR_REASONS

CLEANUP_KINDS = (NODE, DAEMONSET)
OPTIONAL_CLEANUP_KINDS = (NODE_POOL, NODE_CLAIM)


def plan_cleanup(cluster: Store, keep_rollouts: bool = False) -> list[Patch]:
    """Return the patches. Deployments need none, because we write only the stock conditions on them."""
    patches = []
    for _, node in sorted(cluster.nodes.items()):
        if cordon_is_ours(node):
            patches.append(release(node, "uncordon"))
        elif REPAIR_ANNOTATION in node.annotations:
            kept = ", and keep someone else's cordon" if node.cordoned else ""
            patches.append(release(node, f"remove the annotation {REPAIR_ANNOTATION}{kept}"))
        if HELD_ANNOTATION in node.annotations:
            patches.append(unmark(node))
    for _, daemonset in sorted(cluster.daemonsets.items()):
        ours = [c.type for c in daemonset.conditions if c.type in OUR_CONDITIONS and c.reason in OUR_REASONS]
        if ours:
            changes = condition_changes(daemonset, dict.fromkeys(ours))
            patches.append(status_patch(DAEMONSET, daemonset, {}, changes, f"remove {', '.join(ours)}"))
        if not keep_rollouts and (patch := opt_out_patch(daemonset)):
            patches.append(patch)
    return patches + cleanup_patches(cluster)
