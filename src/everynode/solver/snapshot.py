"""The solver's input. It is copied out of the cache, so that the solver can run on another thread.

The solver chooses the cheapest nodes to launch for pending pods. An offering is a node that could be
launched: an instance type with a zone and a capacity type. A `claim` in this module is a Karpenter NodeClaim,
except in `_claim_holder` and `claim_taken`, which are about PersistentVolumeClaims.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.model.catalog import Catalog
from everynode.model.karpenter import (
    INITIALIZED,
    NODE_CLAIM,
    NODE_POOL,
    POOL_LABEL,
    NodeClaim,
    NodePool,
    usage_of,
)
from everynode.model.node_removal import is_being_removed
from everynode.model.node_startup import STARTUP_TIMEOUT
from everynode.model.nodes import INSTANCE_TYPE, ZONE, Node
from everynode.model.pods import Pod
from everynode.model.policies import NAMESPACE
from everynode.model.quantities import Resources, minus, total
from everynode.model.records import Key, Object
from everynode.model.requests import HostPort
from everynode.model.times import Instant
from everynode.placement.attachments import Attached, attached_to
from everynode.placement.daemons import Daemon
from everynode.placement.filters import unsupported_reason
from everynode.placement.node_health import is_starting
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.volumes import Mounts
from everynode.solver.simulated_nodes import claimed_node
from everynode.solver.solution import Unplaced, claim_taken


class UnavailableOffering(NamedTuple):
    """An offering for which the cloud has no capacity at the moment. An empty field matches any value."""

    instance_type: str
    zone: str = ""
    capacity_type: str = ""


class ExistingNode(NamedTuple):
    """A node that exists, or that a NodeClaim is launching."""

    node: Node
    free: Resources
    """The resources that are left for workloads, after the room that is reserved for daemons."""
    ports: tuple[HostPort, ...]
    """The host ports that pods use, or that are reserved for daemons."""
    pods: tuple[Pod, ...]
    open: bool
    """Whether the solver may place more pods on it."""
    nominated: tuple[Pod, ...] = ()
    """The pending pods for which its NodeClaim was launched."""
    attached: Attached = Attached()
    """The volumes that are attached to it. This is left empty if no pending pod has a volume."""
    awaited_daemons: tuple[Key, ...] = ()
    """The DaemonSets for which room is reserved, and that have no pod on the node yet."""
    launching: bool = False
    """Whether it has yet to become Ready, or its NodeClaim has yet to be initialized."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Snapshot:
    """Everything that one run of the solver reads."""

    pods: tuple[Pod, ...]
    nodes: tuple[ExistingNode, ...]
    daemons: tuple[Daemon, ...]
    pools: tuple[NodePool, ...]
    usage: Mapping[str, Resources]
    """By NodePool, the resources that already count against its limits."""
    catalogs: Mapping[str, Catalog]
    """The instance types of each NodePool, by the pool's name."""
    zones: tuple[str, ...]
    unavailable: frozenset[UnavailableOffering]
    namespaces: Mapping[Key, Object]
    mounts: Mapping[Key, Mounts]
    unplaceable: tuple[Unplaced, ...]
    """The pods that no node could help, such as those with a missing PVC. They are not in `pods`."""


def take_snapshot(
    reservations: ReservationCache,
    catalog: Catalog,
    pods: Iterable[Pod],
    now: Instant,
    *,
    pools: Iterable[NodePool] | None = None,
    pool_catalogs: Mapping[str, Catalog] | None = None,
    claims: Iterable[NodeClaim] | None = None,
    nominated: Mapping[str, Iterable[Pod]] | None = None,
    leaving: Collection[str] = (),
    zones: Iterable[str] = (),
    unavailable: Iterable[UnavailableOffering] = (),
    startup_timeout: float = STARTUP_TIMEOUT,
) -> Snapshot:
    """Copy what the solver needs in order to place `pods`.

    A pod that is already on a node is planned as if it had left that node. DaemonSet pods are ignored.

    - `pools` and `claims` default to the cluster's NodePools and NodeClaims.
    - `pool_catalogs` gives, by NodePool name, the catalog of each pool that does not use `catalog`.
    - `nominated` gives, by NodeClaim name, the pods that are planned for it. They are placed on it first.
      For a node that has no NodeClaim, the key is the node's name.
    - `leaving` names the nodes that must get no more pods.
    - `zones` are used by pools that name no zones. They default to the zones of the cluster's nodes.
    """
    cluster = reservations.cluster
    wanted = {pod.key: pod for pod in pods if not pod.is_daemon}
    known = cluster.table(NODE_POOL) if pools is None else {pool.name: pool for pool in pools}
    claims = list(cluster.table(NODE_CLAIM).values() if claims is None else claims)
    mounts = {key: Mounts(cluster, pod) for key, pod in wanted.items() if pod.has_volumes}
    nodes, capacities = [], dict[str, list[Resources]]()
    for node, claim in _nodes_and_claims(reservations, catalog, pool_catalogs or {}, claims):
        if pool := node.labels.get(POOL_LABEL):
            capacities.setdefault(pool, []).append(counted_size(node, catalog))
        if claim is not None and claim.reached(INITIALIZED) is not None and node.name not in cluster.nodes:
            # The Node has gone, but its instance counts against the limits until the NodeClaim goes too.
            continue
        starting = is_starting(cluster, node, now, startup_timeout, claim)
        is_leaving = (
            is_being_removed(node) or node.name in leaving or bool(claim and claim.deleted is not None)
        )
        nominations = (nominated or {}).get(claim.name if claim else node.name, ())
        existing = _existing_node(reservations, node, wanted, starting)
        usable = not is_leaving and (starting or node.readiness is None or node.ready)
        if mounts:
            existing = existing._replace(attached=attached_to(cluster, node.name, existing.pods))
        unready = node.readiness is not None and not node.ready
        nodes.append(
            existing._replace(
                open=usable,
                nominated=tuple(pod for pod in nominations if pod.key in wanted),
                launching=starting and (unready or bool(claim and claim.reached(INITIALIZED) is None)),
            )
        )
    obstacles = {key: each.obstacle for key, each in mounts.items() if each.obstacle}
    obstacles |= {key: why for key, pod in wanted.items() if (why := unsupported_reason(pod, cluster))}
    unplaceable = [Unplaced(wanted.pop(key), why) for key, why in sorted(obstacles.items())]
    holders = {key: _claim_holder(cluster, mounts[key], wanted) for key in mounts.keys() & wanted.keys()}
    unplaceable += [claim_taken(wanted.pop(key), holder) for key, holder in sorted(holders.items()) if holder]
    return Snapshot(
        pods=tuple(wanted.values()),
        nodes=tuple(sorted(nodes, key=lambda existing: existing.node.name)),
        daemons=tuple(reservations.daemons()),
        pools=tuple(known[name] for name in sorted(known)),
        usage={pool: usage_of(each) for pool, each in capacities.items()},
        catalogs={name: (pool_catalogs or {}).get(name, catalog) for name in known},
        zones=tuple(zones) or zones_of(cluster.nodes.values()),
        unavailable=frozenset(unavailable),
        namespaces=dict(cluster.table(NAMESPACE)),
        mounts=mounts,
        unplaceable=tuple(unplaceable),
    )


def counted_size(node: Node, catalog: Catalog | None) -> Resources:
    """Return the resources with which a node counts against its NodePool's limits."""
    listed = catalog and catalog.find(node.labels.get(INSTANCE_TYPE, ""), node.labels)
    return {**(node.capacity or node.allocatable), **(listed.capacity if listed else {})}


def zones_of(nodes: Iterable[Node]) -> tuple[str, ...]:
    """Return the zones that these nodes are in, sorted."""
    return tuple(sorted({node.labels[ZONE] for node in nodes if ZONE in node.labels}))


def _nodes_and_claims(
    reservations: ReservationCache,
    catalog: Catalog,
    pool_catalogs: Mapping[str, Catalog],
    claims: list[NodeClaim],
) -> Iterator[tuple[Node, NodeClaim | None]]:
    """Yield each node with its NodeClaim, if any, and a simulated node for each claim without a node."""
    cluster = reservations.cluster
    unmatched = {claim.name: claim for claim in claims}
    by_node = {claim.node: claim for claim in claims if claim.node}
    by_provider = {claim.provider_id: claim for claim in claims if claim.provider_id}

    def expected(claim: NodeClaim) -> Node:
        return claimed_node(
            claim, cluster.table(NODE_POOL).get(claim.pool), pool_catalogs.get(claim.pool, catalog)
        )

    for node in cluster.nodes.values():
        claim = by_node.get(node.name) or by_provider.get(node.provider_id)
        if claim is not None:
            unmatched.pop(claim.name, None)
            if claim.reached(INITIALIZED) is None:
                # Device plugins report their resources only some time after the node has registered.
                coming = expected(claim)
                reported = {name: amount for name, amount in node.allocatable.items() if amount}
                node = replace(
                    node,
                    allocatable={**coming.allocatable, **reported},
                    labels={**coming.labels, **node.labels},
                )
        yield node, claim
    for claim in unmatched.values():
        yield expected(claim), claim


def _claim_holder(cluster: Store, mounts: Mounts, moving: Collection[Key]) -> Key | None:
    """Return another pod that uses one of these ReadWriteOncePod claims and will keep it, if there is one.

    A terminating pod does not count, because its successor needs a node by the time that it has gone.
    """
    conflicting = (cluster.pods.get(key) for key in mounts.claim_users() if key not in moving)
    return min((pod.key for pod in conflicting if pod is not None and pod.deleted is None), default=None)


def _existing_node(
    reservations: ReservationCache, node: Node, wanted: Mapping[Key, Pod], starting: bool
) -> ExistingNode:
    """Compute a node's free resources and host ports, as if the pods in `wanted` had left it."""
    cluster = reservations.cluster
    occupants = cluster.node_info(node.name).pods
    moving = [occupants[key] for key in occupants.keys() & wanted.keys()]
    room = reservations.of(node, without=moving)
    pods = [pod for key, pod in occupants.items() if key not in wanted]
    nominees = [
        pod
        for pod in cluster.nominees(node.name)
        if pod.key not in wanted and pod.key not in occupants and not pod.is_daemon
    ]
    free = minus(room.for_workloads, total(pod.requirements.requests for pod in nominees))
    pod_requirements = [each.requirements for each in (*pods, *nominees)] + [
        hold.requirements for hold in room.holds
    ]
    ports = [port for requirements in pod_requirements for port in requirements.ports]
    pool = cluster.table(NODE_POOL).get(node.labels.get(POOL_LABEL, ""))
    if starting and pool is not None and not node.ready and not any(pod.is_static for pod in pods):
        # The node's static pods have not appeared yet. Reserve what they use on the pool's other nodes.
        free = minus(free, pool.observations.static_requests)
        ports += pool.observations.static_ports
    # A hold is room reserved for one DaemonSet's pod. `replaces` is set if an older pod is still there.
    awaited = tuple(hold.daemon.key for hold in room.holds if not hold.replaces)
    return ExistingNode(
        reservations.as_initialized(node) if starting else node,
        free,
        tuple(ports),
        (*pods, *nominees),
        True,
        awaited_daemons=awaited,
    )
