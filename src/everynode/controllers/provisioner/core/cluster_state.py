"""The provisioner's indexes of NodePools, NodeClaims, nodes and pending pods.

The provisioner launches and removes nodes in place of Karpenter, and all of its planners read the cluster
through this module. A claim is `ours` if everynode created it. A disruption command is a stored decision to
remove some nodes. A workload is a pod that is neither a DaemonSet's nor static, and the ledger lists the pods
whose bindings the watch has not shown yet.
"""

from collections.abc import Collection

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.controllers.provisioner.core.node_classes import NodeClasses
from everynode.model.catalog import Catalog
from everynode.model.disruption_commands import command_of
from everynode.model.karpenter import (
    DISRUPTED,
    INITIALIZED,
    NODE_CLAIM,
    NODE_POOL,
    POOL_LABEL,
    NodeClaim,
    NodePool,
)
from everynode.model.node_startup import claim_is_starting
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.quantities import Resources
from everynode.model.taints import NO_SCHEDULE, Taint
from everynode.model.times import Instant
from everynode.placement.reservation_cache import ReservationCache

DISRUPTED_TAINT = Taint(DISRUPTED, effect=NO_SCHEDULE)
"""The taint that the provisioner puts on a node before it removes the node."""


def is_waiting(pod: Pod) -> bool:
    """Return whether a scheduler has failed to place the pod, and a new node could take it.

    `SchedulerError` counts, because that is what a pod shows while the guard refuses its binding.
    """
    return (
        not pod.target
        and pod.unscheduled is not None
        and pod.unscheduled.reason in ("Unschedulable", "SchedulerError")
        and pod.active
        and not pod.nominated_node
        and pod.is_workload
    )


def has_disrupted_taint(node: Node) -> bool:
    """Return whether the node has the provisioner's own taint. See also `is_being_removed`."""
    return any(taint.key == DISRUPTED_TAINT.key for taint in node.taints)


def without_disrupted_taint(node: Node) -> Node:
    return replace(node, taints=tuple(taint for taint in node.taints if taint.key != DISRUPTED_TAINT.key))


class ClusterState:
    """The provisioner's view of the cache: which pools, claims and nodes belong together."""

    def __init__(
        self,
        reservations: ReservationCache,
        catalog: Catalog,
        launch_timeout: float,
        node_classes: bool = False,
    ) -> None:
        """With `node_classes`, pools launch from their EC2NodeClass."""
        cluster = reservations.cluster
        self.launch_timeout = launch_timeout
        self.reservations, self.cluster, self.catalog = reservations, cluster, catalog
        self.node_classes = NodeClasses(cluster, catalog, node_classes)
        self.pools = cluster.table(NODE_POOL)
        self.claims = cluster.table(NODE_CLAIM)
        self.claims_in = cluster.index(NODE_CLAIM, lambda claim: claim.pool)
        self.nodes_in = cluster.index(NODE, lambda node: node.labels.get(POOL_LABEL))
        self.static_pods_on = cluster.index(
            POD, lambda pod: pod.node if pod.is_static and pod.active else None
        )
        self._claims = cluster.index(NODE_CLAIM, lambda claim: claim.provider_id or None)
        self._nodes = cluster.index(NODE, lambda node: node.provider_id or None)
        self._waiting = cluster.index(POD, lambda pod: is_waiting(pod) or None)

    def for_store(self, cluster: Store) -> "ClusterState":
        """Return a view with the same settings of another store."""
        return ClusterState(
            self.reservations.for_store(cluster), self.catalog, self.launch_timeout, self.node_classes.enabled
        )

    def node_named(self, name: str) -> Node | None:
        """Return the Node of the NodeClaim that has this name, or else the Node that has it."""
        claim = self.claims.get(name)
        return self.node_with(claim.provider_id) if claim else self.cluster.nodes.get(name)

    def node_with(self, provider_id: str) -> Node | None:
        """Return the newest node that has this provider ID."""
        return max(self._nodes[provider_id], key=lambda node: node.created, default=None)

    def claim_of(self, node: Node) -> NodeClaim | None:
        return next(iter(self._claims[node.provider_id]), None)

    def is_starting(self, claim: NodeClaim, now: Instant) -> bool:
        """Return whether the claim's node is still starting.

        Another autoscaler's claim counts only once it has a machine.
        """
        return (
            claim.deleted is None
            and claim_is_starting(claim, now, self.launch_timeout)
            and (claim.ours or bool(claim.provider_id))
        )

    def has_started(self, node: Node) -> bool:
        """Return whether the node's NodeClaim, if it has one, is initialized."""
        claim = self.claim_of(node)
        return claim is None or claim.reached(INITIALIZED) is not None

    def is_initialized(self, node: Node) -> bool:
        """Return whether the node has started and is Ready."""
        return node.ready and self.has_started(node)

    def is_unedited(self, pool: NodePool) -> bool:
        """Return whether the NodePool still exists and its spec has not changed since `pool` was read."""
        current = self.pools.get(pool.name)
        return (
            current is not None
            and current.deleted is None
            and (current.uid, current.generation) == (pool.uid, pool.generation)
        )

    def leaving_claims(self) -> list[NodeClaim]:
        """Return our NodeClaims that are being drained, or that a disruption command is to remove."""
        return [each for each in self.claims.values() if each.ours and (each.deleted or command_of(each))]

    def capacities(self, pool: str) -> list[Resources]:
        """Return the capacity of each of the pool's machines, whoever launched it."""
        unclaimed = [node for node in self.nodes_in[pool] if self.claim_of(node) is None]
        launched = [claim for claim in self.claims_in[pool] if claim.provider_id]
        return [node.capacity for node in unclaimed] + [claim.capacity for claim in launched]

    def workloads_on(self, node: Node) -> list[Pod]:
        """Return the node's workload pods, including terminating and assumed ones."""
        return [pod for pod in self.cluster.node_info(node.name).pods.values() if pod.is_workload]

    def waiting(self) -> Collection[Pod]:
        """Return the pending pods that need a node."""
        return [pod for pod in self._waiting[True] if self.cluster.ledger.get(pod) is None]
