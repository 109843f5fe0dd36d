"""Decides whether a NodeClaim may be launched in another zone than the one that the solver chose.

The solver, which chooses the provisioner's new nodes, plans each for one zone. If that zone has no capacity,
another will do as well, provided that no pod, DaemonSet or price depends on the zone.
"""

from collections.abc import Iterable

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.affinity_terms import terms_of
from everynode.model.karpenter import NodeClaim
from everynode.model.nodes import ZONE
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.solver.groups import label_values
from everynode.solver.simulated_nodes import OLDER_NAMES


def depends_on_zone(pod: Pod) -> bool:
    """Return whether the pod has a volume, or any rule or preference that mentions zones."""
    terms = terms_of(pod)
    groups = (terms.spread, terms.soft_spread, terms.affinity, terms.anti_affinity, terms.preferred)
    by_topology = _names_zones(term.key for group in groups for term in group)
    return pod.has_volumes or by_topology or _selects_zones(pod.requirements)


def other_zones(state: ClusterState, claim: NodeClaim) -> list[str]:
    """Return the zones, apart from the planned one, in which the claim's node would do just as well."""
    node_class = state.node_classes.of(claim)
    if (
        node_class is None
        or _names_zones(state.node_classes.catalog_for(claim).label_keys)  # Prices may differ by zone.
        or any(_selects_zones(daemon.requirements) for daemon in state.reservations.daemons())
    ):
        return []
    required = [each for each in claim.requirements if OLDER_NAMES.get(each.key, each.key) == ZONE]
    return [
        zone
        for zone in sorted(node_class.zone_ids)
        if zone != claim.labels.get(ZONE) and all(each.allows(zone) for each in required)
    ]


def _selects_zones(requirements: PodRequirements) -> bool:
    preferred = (
        each.key for term in requirements.preferred_nodes for each in term.preference.match_expressions
    )
    return _names_zones((*label_values([requirements]), *preferred))


def _names_zones(keys: Iterable[str]) -> bool:
    """Return whether any label key is about zones, such as a zone ID or a storage driver's own key."""
    return any("zone" in key for key in keys)
