"""rightsize's view of Karpenter's NodePools, NodeClaims and nodes.

rightsize runs beside Karpenter, and replaces a NodeClaim ("claim") that is too small for its DaemonSet pods.
The catalog is everynode's table of instance types. A workload is a pod that is neither a daemon's nor static,
and a capacity request is an annotation with which the repair component asks for a new node.
"""

from functools import reduce

from msgspec.structs import replace

from everynode.model.catalog import Catalog
from everynode.model.karpenter import INITIALIZED, NODE_CLAIM, NODE_POOL, NodeClaim, NodePool, usage_of
from everynode.model.nodes import INSTANCE_TYPE, NODE, Node
from everynode.model.pods import Pod
from everynode.model.quantities import Resources, larger
from everynode.model.rightsize import CAPACITY_REQUEST, RIGHTSIZE_ANNOTATION
from everynode.model.times import Instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.scope import Scope

_NEW_FOR = 30.0
"""A claim without workloads counts as new until this many seconds after its node was initialized."""
_AWS_GROUPS = ("karpenter.k8s.aws", "eks.amazonaws.com")


def allowed_types(claim: NodeClaim) -> tuple[str, ...]:
    """Return the instance types that the claim's requirements list."""
    lists = (each for each in claim.requirements if each.key == INSTANCE_TYPE and each.operator == "In")
    return next((each.values for each in lists), ())


class KarpenterState:
    """Indexes that connect pools, claims and nodes, and the catalog that gives their sizes."""

    def __init__(self, reservations: ReservationCache, catalog: Catalog, scope: Scope) -> None:
        cluster = reservations.cluster
        self.reservations, self.cluster, self.catalog, self.scope = reservations, cluster, catalog, scope
        self.pools, self.claims = cluster.table(NODE_POOL), cluster.table(NODE_CLAIM)
        self._claims_in = cluster.index(NODE_CLAIM, lambda claim: None if claim.deleted else claim.pool)
        self._nodes = cluster.index(NODE, lambda node: node.provider_id or None)
        self._requesting = cluster.index(NODE, lambda node: CAPACITY_REQUEST in node.annotations or None)

    def node_of(self, claim: NodeClaim) -> Node | None:
        return self.cluster.nodes.get(claim.node) or next(iter(self._nodes[claim.provider_id]), None)

    def workloads_on(self, claim: NodeClaim) -> list[Pod]:
        """Return the workload pods on the claim's node, including terminating and assumed ones."""
        node = self.node_of(claim)
        pods = self.cluster.node_info(node.name).pods.values() if node else ()
        return [pod for pod in pods if pod.is_workload]

    def is_new(self, claim: NodeClaim, now: Instant) -> bool:
        """Return whether the claim has only just been made, so that deleting it would disrupt nothing."""
        initialized = claim.reached(INITIALIZED)
        return (initialized is None or now < initialized + _NEW_FOR) and not self.workloads_on(claim)

    def marked(self, claim: NodeClaim) -> list[NodeClaim | Node]:
        """Return those of the claim and its node that have rightsize's annotation."""
        both = (claim, self.node_of(claim))
        return [each for each in both if each is not None and RIGHTSIZE_ANNOTATION in each.annotations]

    def requesting_nodes(self) -> list[Node]:
        """Return the nodes that have a capacity request, by name."""
        return sorted(self._requesting[True], key=lambda node: node.name)

    def usage(self, pool: NodePool, without: NodeClaim | None = None) -> Resources:
        """Return what counts against the pool's limits. As for Karpenter, claims being deleted do not."""
        return usage_of([self._size(claim) for claim in self._claims_in[pool.name] if claim is not without])

    def _size(self, claim: NodeClaim) -> Resources:
        """Return the claim's capacity. Until it is launched, that is the most of any type that it allows."""
        names = [claim.labels[INSTANCE_TYPE]] if INSTANCE_TYPE in claim.labels else allowed_types(claim)
        listed = filter(None, (self.catalog.find(name, claim.labels) for name in names))
        return reduce(larger, (each.capacity for each in listed), claim.capacity)

    def with_observed_sizes(self, pool: NodePool) -> NodePool:
        """Return the pool with the allocatable that its own nodes show, which overrides the catalog's."""
        observed = {}
        for claim in self._claims_in[pool.name]:
            if claim.allocatable and INSTANCE_TYPE in claim.labels:
                observed[claim.labels[INSTANCE_TYPE]] = dict(self.allocatable(claim))
        return replace(pool, observations=replace(pool.observations, allocatable=observed))

    def allocatable(self, claim: NodeClaim) -> Resources:
        """Return what a launched claim's node reports, and Karpenter's estimate for the rest."""
        node = self.node_of(claim)
        reported = node.allocatable if node else {}
        return {**claim.allocatable, **{name: amount for name, amount in reported.items() if amount}}

    def proven_types(self, pool: NodePool) -> Catalog:
        """Return the catalog's types that are listed in the claims that Karpenter launched for the pool."""
        launched = (claim for claim in self._claims_in[pool.name] if claim.provider_id)
        names = {name for claim in launched for name in allowed_types(claim)}
        return Catalog((each for each in self.catalog.types if each.name in names), self.catalog.source)

    def catalog_describes(self, pool: NodePool) -> bool:
        """Return whether the catalog's types are those of the pool's cloud, so that they can be launched."""
        names = {claim.labels.get(INSTANCE_TYPE, "") for claim in self._claims_in[pool.name]} - {""}
        if names:
            return any(self.catalog.find(name, {}) for name in names)
        return not self.catalog.built_in or pool.node_class.get("group") in _AWS_GROUPS
