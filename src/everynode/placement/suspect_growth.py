"""Recognises a DaemonSet update whose requests grew so much that they are probably mistyped.

Such an update stalls on the first full node, which limits the damage. Making room for it would let it move on
to the next node, and so evict pods across the whole cluster. The right remedy is to roll it back.
"""

from dataclasses import dataclass

from everynode.cache.store import Store
from everynode.model.daemonsets import CONTROLLER_REVISION, REVISION_HASH, DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import POD
from everynode.model.quantities import CPU, MEMORY, format_amount
from everynode.placement.admission import admitted_requirements
from everynode.placement.daemons import matching_revisions, rollback_command

SUSPECT_FACTOR = 3
ALWAYS_MODEST = {CPU: 500, MEMORY: 512 * 2**20}
"""A request may grow by this much without suspicion, however small it was."""


@dataclass(frozen=True, slots=True)
class SuspectGrowth:
    """A request of a DaemonSet that has grown so much that it is probably mistyped."""

    daemonset: DaemonSet
    resource: str
    before: int
    after: int
    revision: int
    """The number of the ControllerRevision to roll back to."""

    @property
    def description(self) -> str:
        before, after = (format_amount(self.resource, amount) for amount in (self.before, self.after))
        return (
            f"an update of {self.daemonset.key} raised its {self.resource} request from {before} to {after}"
        )

    @property
    def rollback_command(self) -> str:
        return rollback_command(self.daemonset, self.revision)


def suspect_growth(cluster: Store, daemonset: DaemonSet, node: Node) -> SuspectGrowth | None:
    """Return the growth to roll back, given a node on which the DaemonSet's new pod does not fit.

    Growth is suspect if a CPU or memory request has at least tripled, and by more than `ALWAYS_MODEST`. The
    template is compared with every revision that still has pods, so a second edit does not hide the first.
    It is also compared with the previous revision if the node is older than the update, because the update
    may have deleted all the old pods.
    """
    current = matching_revisions(cluster, daemonset)
    older = [each for each in cluster.owned_by(CONTROLLER_REVISION, daemonset) if each not in current]
    older.sort(key=lambda revision: revision.number, reverse=True)
    node_predates_update = all(node.created <= revision.created for revision in current)
    requests = admitted_requirements(cluster, daemonset.namespace, daemonset.template).requests
    for revision in older:
        if revision.template is None:
            continue
        earlier = admitted_requirements(cluster, daemonset.namespace, revision.template).requests
        for resource, modest in ALWAYS_MODEST.items():
            before, after = earlier.get(resource, 0), requests.get(resource, 0)
            if after < SUSPECT_FACTOR * before or after - before <= modest:
                continue
            if (revision is older[0] and node_predates_update) or _has_pods(
                cluster, daemonset, revision.hash
            ):
                return SuspectGrowth(daemonset, resource, before, after, revision.number)
    return None


def _has_pods(cluster: Store, daemonset: DaemonSet, revision_hash: str) -> bool:
    pods = cluster.owned_by(POD, daemonset)
    return any(pod.active and pod.labels.get(REVISION_HASH) == revision_hash for pod in pods)
