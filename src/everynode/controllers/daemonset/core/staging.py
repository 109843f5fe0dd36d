"""What the DaemonSet controller does differently for a DaemonSet whose rollouts are staged.

A staged rollout updates a few nodes at a time, and halts if the new revision does harm. Its batch is the
nodes that are being updated now, and the last good revision is the one that it started from.

It leaves every deletion of a live pod to the `rollout` component. While a rollout is under way, it gives the
new revision only to the nodes of that component's batch, and the last good revision to all others.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.daemonsets import TEMPLATE_GENERATION_ANNOTATION, DaemonCounts, DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.rollouts import rollout_state
from everynode.placement.daemons import UpdateRevision, revision_with_hash
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.reconcile.daemon_nodes import NodeNeeds


class Staging(NamedTuple):
    """Which nodes of a staged DaemonSet may get the current revision."""

    good: str | None
    """The hash of the last good revision, or None if that is the current one."""
    batch: frozenset[str]
    """The nodes that the `rollout` component is updating now."""

    def may_update(self, node: str) -> bool:
        return self.good is None or node in self.batch

    def restrict(self, needs: NodeNeeds, daemonset: DaemonSet, node: str, pods: Collection[Pod]) -> NodeNeeds:
        """Return a node's needs without its deletions, and without a surge outside the batch."""
        may_surge = daemonset.surges and needs.desired and self.may_update(node)
        return needs._replace(
            removals=(),
            outdated=needs.outdated if may_surge else None,
            create=needs.create and (may_surge or not any(pod.active for pod in pods)),
        )


def staging_of(daemonset: DaemonSet, current: UpdateRevision) -> Staging | None:
    """Return the DaemonSet's `Staging`, or None if the `rollout` component has stored no state on it."""
    if (state := rollout_state(daemonset)) is None:
        return None
    # A batch that was chosen for an earlier template does not apply to this one.
    batch = state.batch if state.revision in current.hashes else ()
    return Staging(None if state.good in current.hashes else state.good, frozenset(batch))


def has_only_misscheduled_pods(daemonset: DaemonSet, counts: DaemonCounts) -> bool:
    """Return True if a staged DaemonSet should run on no node, but still has misscheduled pods.

    Its generation must not be reported as observed yet, because kubectl and Helm would take 0 of 0 desired
    pods for a finished rollout. Beside the stock controller, the admission policy has the same rule.
    """
    all_misscheduled = not counts.desired_number_scheduled and counts.number_misscheduled > 0
    return all_misscheduled and rollout_state(daemonset) is not None


def revision_for_node(
    cluster: Store, daemonset: DaemonSet, hash_: str, staging: Staging | None, node: Node
) -> tuple[DaemonSet, str]:
    """Return the DaemonSet to build the node's new pod from, and its revision hash.

    For a node outside a staged rollout's batch, this is a copy with the last good revision's template.
    """
    if staging is None or staging.good is None or staging.may_update(node.name):
        return daemonset, hash_
    revision = revision_with_hash(cluster, daemonset, staging.good)
    if revision is None or revision.template is None:
        return daemonset, hash_
    # Drop the template generation, because a pod that is labelled with it counts as up to date.
    annotations = {k: v for k, v in daemonset.annotations.items() if k != TEMPLATE_GENERATION_ANNOTATION}
    good = replace(daemonset, template=revision.template, annotations=annotations)
    return (good, staging.good) if eligibility(good, node) is Eligibility.RUN else (daemonset, hash_)
