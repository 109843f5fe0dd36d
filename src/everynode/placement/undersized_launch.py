"""Recognises a node that Karpenter launched too small, by comparing its NodeClaim with what runs there.

A NodeClaim's requests are the sum that Karpenter planned for: the pending pods and the "overhead" of
DaemonSet pods. If a daemon does not fit, and that sum left out some overhead or exceeds the node's real
allocatable, the cause is reported as `undersized-at-launch`. `shortage` says what the daemon lacks.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from everynode.cache.derived import cached_on_store
from everynode.cache.store import Store
from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import PODS, Resources, minus, shortfall, total
from everynode.placement.daemons import Daemon
from everynode.placement.node_shortfall import NodeShortfall, requests_of
from everynode.placement.reservation_cache import ReservationCache

_MOST_SUMS = 2000

_claims_by_node = cached_on_store(
    lambda cluster: cluster.index(NODE_CLAIM, lambda claim: claim.node or claim.provider_id or None)
)


class LaunchOverhead(NamedTuple):
    """What an autoscaler had to leave room for when it launched a node."""

    daemons: list[Daemon]
    """The node's daemons that existed at the time."""
    static_pods: list[Pod]

    @property
    def parts(self) -> list[Resources]:
        """The requests of each daemon and each static pod."""
        return [each.requirements.requests for each in self.daemons] + [
            pod.requirements.requests for pod in self.static_pods
        ]

    @property
    def requests(self) -> Resources:
        return total(self.parts)


def claim_of(cluster: Store, node: Node) -> NodeClaim | None:
    """Return the NodeClaim that the node was launched for, if there is one."""
    claims = _claims_by_node(cluster)
    return next(iter(claims[node.name] or claims[node.provider_id]), None)


def launch_overhead(reservations: ReservationCache, claim: NodeClaim, node: Node) -> LaunchOverhead:
    daemons = [daemon for daemon in reservations.eligible(node) if daemon.daemonset.created <= claim.created]
    pods = reservations.cluster.node_info(node.name).pods.values()
    return LaunchOverhead(daemons, [pod for pod in pods if pod.is_static])


def undersized_claim(reservations: ReservationCache, shortage: NodeShortfall) -> NodeClaim | None:
    """Return the node's NodeClaim if it shows a miscount. A node of the right size can still fill up."""
    claim = claim_of(reservations.cluster, shortage.node)
    if claim is None or not claim.requests or shortage.hold.daemon.daemonset.created > claim.created:
        return None
    return (
        claim if _miscounted(claim, shortage, launch_overhead(reservations, claim, shortage.node)) else None
    )


def is_within_claim(requests: Resources, claim: NodeClaim) -> bool:
    """Return whether the claim planned for at least these requests. It may leave out the number of pods."""
    return not shortfall(requests, claim.requests).keys() - ({PODS} - claim.requests.keys())


def _miscounted(claim: NodeClaim, shortage: NodeShortfall, overhead: LaunchOverhead) -> bool:
    """Return whether the claim left out some overhead, or overestimated the node's allocatable."""
    need, allocatable, workloads = overhead.requests, shortage.node.allocatable, shortage.workloads
    scarce = shortage.short.keys() - ({PODS} - claim.requests.keys())
    if (
        shortfall(need, claim.requests).keys() & scarce
        or shortfall(claim.requests, allocatable).keys() & scarce
    ):
        return True
    carried = requests_of(workloads)
    if not is_within_claim(carried, claim) or not shortfall(total((carried, need)), allocatable):
        return False
    if any(shortfall(total((pod.requirements.requests, need)), allocatable) for pod in workloads):
        return True
    # Either the claim left out some overhead, or more workloads came than were planned. To tell which, see
    # which combination of requests adds up to the claim's.
    resources = sorted({*scarce, *({PODS} & claim.requests.keys())})
    some_overhead = _subset_sums(overhead.parts, resources)
    some_workloads = _subset_sums([pod.requirements.requests for pod in workloads], resources)
    if _vector(minus(claim.requests, carried), resources) in some_overhead:
        return _vector(minus(claim.requests, need), resources) not in some_workloads
    counted_pods = claim.requests.get(PODS, 0)
    as_planned = counted_pods == len(workloads) or counted_pods >= len(workloads) + len(overhead.daemons)
    return as_planned and all(pod.created <= claim.created for pod in workloads)


def _vector(requests: Resources, resources: Sequence[str]) -> tuple[int, ...]:
    return tuple(requests.get(name, 0) for name in resources)


def _subset_sums(parts: Sequence[Resources], resources: Sequence[str]) -> set[tuple[int, ...]]:
    """Return the sums of the subsets of `parts`, stopping once there are about _MOST_SUMS."""
    sums = {_vector({}, resources)}
    for part in parts:
        if len(sums) < _MOST_SUMS:
            vector = _vector(part, resources)
            sums |= {tuple(map(add, each, vector)) for each in sums}
    return sums
