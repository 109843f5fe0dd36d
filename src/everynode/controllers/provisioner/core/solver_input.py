"""Builds the solver's input. Launches and disruptions share it, so that neither undoes the other.

The solver is the provisioner's bin packer: given a `Snapshot` of pods, nodes and NodePools, it places the
pods and chooses new nodes. A disruption command is a decision to remove some nodes, whose pods then need room
too. Nominations say which pods already have a node planned for them, and the launcher is the cloud provider.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.pool_observer import observe, with_observations
from everynode.controllers.provisioner.core.unsupported_labels import launcher_requirements
from everynode.model.karpenter import INITIALIZED, LIFECYCLE_LABELS, NodePool
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.solver.snapshot import Snapshot, UnavailableOffering, take_snapshot


class CloudState(NamedTuple):
    """The launcher's zones and capacity shortages. It is a copy, so that another thread can read it."""

    zones: Sequence[str] = ()
    unavailable: frozenset[UnavailableOffering] = frozenset()
    claims_without_capacity: frozenset[str] = frozenset()


def pods_to_move(state: ClusterState, nodes: Iterable[str]) -> list[Pod]:
    """Return the workloads on these nodes that a controller will create again once they are evicted."""
    found = filter(None, map(state.cluster.nodes.get, sorted(nodes)))
    return [
        pod for node in found for pod in state.workloads_on(node) if pod.active and pod.owner and pod.node
    ]


def pods_needing_nodes(state: ClusterState) -> list[Pod]:
    """Return the pending pods, and the pods on nodes that are being drained or are in a command."""
    return [*state.waiting(), *pods_to_move(state, _leaving_nodes(state))]


def snapshot_for(
    state: ClusterState,
    cloud: CloudState,
    pods: Iterable[Pod],
    nominations: Mapping[str, Iterable[Pod]],
    now: Instant,
    closed: Collection[str] = (),
) -> Snapshot:
    """Return the snapshot for placing these pods. Nodes that are leaving or `closed` get none of them."""
    return take_snapshot(
        state.reservations,
        state.catalog,
        pods,
        now,
        pools=[_as_launchable(state, cloud, pool, now) for pool in state.pools.values()],
        pool_catalogs={name: state.node_classes.catalog_for(pool) for name, pool in state.pools.items()},
        nominated=nominations,
        leaving={*closed, *_leaving_nodes(state), *_failed_to_start(state, now)},
        zones=cloud.zones,
        unavailable=cloud.unavailable,
        startup_timeout=state.launch_timeout,
    )


def _leaving_nodes(state: ClusterState) -> set[str]:
    return {claim.node for claim in state.leaving_claims()}


def _failed_to_start(state: ClusterState, now: Instant) -> Iterator[str]:
    """Yield the names of the nodes and claims that are no longer expected to initialize."""
    for claim in state.claims.values():
        if claim.reached(INITIALIZED) is None and not state.is_starting(claim, now):
            yield claim.node or claim.name


def _as_launchable(state: ClusterState, cloud: CloudState, pool: NodePool, now: Instant) -> NodePool:
    """Return the pool with its observations, and limited to what the launcher can provide."""
    pool = with_observations(pool, observe(state, pool, now), state.node_classes.catalog_for(pool))
    pool = state.node_classes.limit(pool, cloud.zones)
    requirements = (*pool.requirements, *launcher_requirements(state, pool))
    return replace(pool, requirements=requirements, late_labels={**pool.late_labels, **LIFECYCLE_LABELS})
