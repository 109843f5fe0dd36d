"""Matches pods to the nodes that a launch or a disruption planned for them, so that none gets two launches.

A pod stays Pending while its new node boots, and the provisioner must not launch for it again. So each
NodeClaim stores how many pods of each fingerprint (a hash of what a pod needs from a node) it is for, which
survives a restart. A disruption command, which is a decision to remove nodes, stores the same for the pods
that it moves. These nominations are the provisioner's own, and unrelated to a pod's `nominatedNodeName`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.fingerprints import fingerprint
from everynode.model.karpenter import INITIALIZED, NodeClaim
from everynode.model.planned_moves import moves_of
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.daemon_disruption import active_workloads

FILLING_FOR = 15.0
"""How many seconds a scheduler may take to fill a new node. A pod's back-off lasts up to ten seconds."""


def by_fingerprint(pods: Iterable[Pod]) -> dict[str, list[Pod]]:
    """Group pods by fingerprint, oldest first."""
    groups = defaultdict(list)
    for pod in sorted(pods, key=lambda pod: (pod.created, pod.key)):
        groups[fingerprint(pod)].append(pod)
    return dict(groups)


def _is_filling(claim: NodeClaim, now: Instant) -> bool:
    """Return whether the claim's node is so new that the scheduler may still be placing pods on it."""
    initialized = claim.reached(INITIALIZED)
    return claim.deleted is None and initialized is not None and now < initialized + FILLING_FOR


def nominate(state: ClusterState, pods: Iterable[Pod], now: Instant) -> dict[str, list[Pod]]:
    """Return the pods that are still to arrive on each planned node, matched to it by fingerprint.

    The key is the name of the node's NodeClaim, or of the Node if it has none.
    """
    # Pods are taken from the end: first those that are being moved, and then the oldest pending ones.
    left = {
        key: sorted(group, key=lambda pod: not pod.node)[::-1] for key, group in by_fingerprint(pods).items()
    }
    nominations: dict[str, list[Pod]] = defaultdict(list)
    for name, planned in _planned_pods(state, now).items():
        node = state.node_named(name)
        arrived = Counter(map(fingerprint, active_workloads(state.cluster, node) if node else ()))
        for key, count in (planned - arrived).items():
            group = left.get(key, [])
            for _ in range(min(count, len(group))):
                nominations[name].append(group.pop())
    return dict(nominations)


def _planned_pods(state: ClusterState, now: Instant) -> dict[str, Counter[str]]:
    """Return how many pods of each fingerprint each NodeClaim, or Node without one, is planned to have.

    The destinations of commands come first, so that a pending pod does not take a moved pod's place.
    """
    planned: dict[str, Counter[str]] = defaultdict(Counter)
    for leaving in state.leaving_claims():
        for name, totals in moves_of(leaving).items():
            node = state.node_named(name)
            claim = state.claim_of(node) if node else None
            planned[claim.name if claim else name] |= Counter(totals)
    claims = [
        claim for claim in state.claims.values() if state.is_starting(claim, now) or _is_filling(claim, now)
    ]
    # Starting claims are next: their room is certain, but other pods may have filled a running node.
    for claim in sorted(claims, key=lambda claim: (_is_filling(claim, now), claim.created, claim.name)):
        planned[claim.name] |= Counter(claim.plan.pods)
    return planned
