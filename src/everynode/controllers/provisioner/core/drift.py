"""Decides whether a NodeClaim still matches its NodePool.

As in Karpenter, a node has drifted if its pool has since been edited so that it would launch a different one,
and the provisioner then replaces it. To tell, each claim stores a hash of its pool as it was at the launch.
"""

from typing import NamedTuple

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.fingerprints import digest
from everynode.model.karpenter import NODE_CLAIM, POOL_HASH, NodeClaim, NodePool
from everynode.model.records import Labels
from everynode.reconcile.actions import Patch
from everynode.solver.offerings import node_requirements_of

_VERSION = "1"
"""Raise this when the hashed fields change. Claims of another version get a new hash, and do not drift."""


class PoolHash(NamedTuple):
    """Hashes of the parts of a NodePool that decide what its nodes are like."""

    template: str
    requirements: str

    @classmethod
    def of(cls, pool: NodePool) -> "PoolHash":
        taints = [sorted(map(str, each)) for each in (pool.taints, pool.startup_taints)]
        times = pool.expire_after, pool.termination_grace
        required = sorted((each.key, each.operator, sorted(each.values)) for each in pool.requirements)
        return cls(
            digest(pool.node_labels, pool.node_annotations, taints, pool.node_class, times), digest(required)
        )

    @classmethod
    def stored_on(cls, claim: NodeClaim) -> "PoolHash | None":
        """Return the hash in the claim's annotation, or None if it has none that this release can compare."""
        version, *hashes = claim.annotations.get(POOL_HASH, "").split("/")
        return cls(*hashes) if version == _VERSION and len(hashes) == len(cls._fields) else None

    def __str__(self) -> str:
        return "/".join((_VERSION, *self))


def pool_drift(pool: NodePool, current: PoolHash, claim: NodeClaim, node_labels: Labels) -> str:
    """Return how the pool has changed in a way that the claim's node does not match, or an empty string."""
    stored = PoolHash.stored_on(claim)
    if stored is None:
        return ""
    if stored.template != current.template:
        return f"the template of NodePool {pool.name} has changed"
    # Check the labels only if the pool's requirements were edited. Otherwise a node that always gets an
    # unexpected label would be replaced again and again.
    if stored.requirements != current.requirements:
        labels = {**node_labels, **claim.labels}
        for requirement in node_requirements_of(pool):
            if not requirement.allows(labels.get(requirement.key)):
                return f"NodePool {pool.name} now requires {requirement}"
    return ""


def adopt_claims(state: ClusterState, pool: NodePool) -> list[Patch]:
    """Return patches that give the pool's hash to claims from an earlier release, which have none.

    Such a claim counts as matching the pool as it is now, so an upgrade replaces no node.
    """
    body = {"metadata": {"annotations": {POOL_HASH: str(PoolHash.of(pool))}}}
    return [
        Patch(NODE_CLAIM, claim, body, why="record its NodePool's hash")
        for claim in state.claims_in[pool.name]
        if claim.ours and claim.deleted is None and PoolHash.stored_on(claim) is None
    ]
