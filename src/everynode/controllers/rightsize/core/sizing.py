"""Compares the instance types of a NodeClaim with what its pods and all their daemons need.

rightsize uses the result to replace a claim that Karpenter has sized too small. A miscount is a DaemonSet
whose pod needs more than Karpenter counted for it. A daemon's release is its current revision, which is "bad"
if it is failing or its requests look mistyped. No larger node is bought for such a release.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState, allowed_types
from everynode.controllers.rightsize.core.miscounts import Miscount, Miscounts
from everynode.model.catalog import InstanceType
from everynode.model.karpenter import NodeClaim, NodePool
from everynode.model.nodes import INSTANCE_TYPE, OS, Node
from everynode.model.pods import Pod
from everynode.model.quantities import PODS, Resources, larger, shortfall, total
from everynode.placement.daemon_disruption import release_objection
from everynode.solver.simulated_nodes import claimed_node, real_allocatable, simulated_node

_RECENT_UPDATE = 3600.0
"""For this many seconds after an update, its growth is still checked against the previous revision."""


class TypeFit(NamedTuple):
    """How one instance type would hold a claim's pods and daemons."""

    node: Node
    need: Resources
    """What the pods and the daemons need, in the resources that Karpenter miscounted."""
    workloads: Resources
    """The pods' share of `need`."""
    miscounts: list[Miscount]
    ignored: list[str]
    """For each miscounted daemon that is left out of `need` because its release is bad, the reason."""
    static_pods: Resources
    """What is counted in `need` for static pods."""

    @property
    def short(self) -> Resources:
        return shortfall(self.need, self.node.allocatable)


class ClaimSizing:
    """Works out what one claim's node needs. Make a new one for each decision.

    A NodeClaim does not name its pods. It states only the sum of their requests and of the daemons that
    Karpenter counted. So the need is that sum plus what Karpenter left out. In case Karpenter counted more
    than we assume, the need is capped at the daemons plus the largest of the `waiting` pods.
    """

    def __init__(
        self,
        karpenter: KarpenterState,
        miscounts: Miscounts,
        claim: NodeClaim,
        pool: NodePool,
        waiting: Iterable[Pod],
    ) -> None:
        self._karpenter, self._miscounts, self._claim = karpenter, miscounts, claim
        self._pool = karpenter.with_observed_sizes(pool)
        self._labels = {OS: "linux", **claimed_node(claim, pool, karpenter.catalog).labels}
        self._static_pods = miscounts.static_pods(pool)
        alike = Counter(pod.requirements for pod in waiting)
        self._waiting = [
            (each.requests, count)
            for each, count in alike.items()
            if shortfall(each.requests, claim.requests).keys() <= {PODS}
        ]

    def launched(self) -> TypeFit | None:
        """Return the fit of the machine that Karpenter has launched, or None if there is none yet."""
        allocatable = self._karpenter.allocatable(self._claim)
        return self._fit({}, allocatable) if allocatable else None

    def listed(self) -> dict[InstanceType, TypeFit]:
        """Return the fit of each of the claim's instance types that is in the catalog, cheapest first."""
        found = (self._karpenter.catalog.find(name, self._labels) for name in allowed_types(self._claim))
        return {
            # Karpenter has checked that the claim's requests fit, and knows the node class better than we do.
            each: self._fit(
                {**each.labels, INSTANCE_TYPE: each.name},
                larger(real_allocatable(self._pool, each), self._claim.requests),
            )
            for each in sorted(filter(None, found), key=lambda each: each.price)
        }

    def _fit(self, labels: dict[str, str], allocatable: Resources) -> TypeFit:
        claim, reservations = self._claim, self._karpenter.reservations
        node = simulated_node(claim.name, {**self._labels, **labels}, claim.taints, allocatable)
        node = replace(node, created=claim.created - _RECENT_UPDATE)
        found = self._miscounts.on(node, self._pool, claim.created)
        miscounts, ignored = [], []
        for miscount in found:
            if objection := release_objection(reservations.cluster, miscount.daemon, node):
                ignored.append(f"{miscount.daemon.key}: {objection}")
            else:
                miscounts.append(miscount)
        eligible = reservations.eligible(node)
        daemons = total(daemon.requirements.requests for daemon in eligible)
        counted_daemons = daemons.get(PODS, 0) - sum(each.uncounted.get(PODS, 0) for each in found)
        pods = max(1, claim.requests[PODS] - counted_daemons) if PODS in claim.requests else None
        in_scope = any(self._karpenter.scope.covers_daemonset(daemon.daemonset) for daemon in eligible)
        # With several pods, the guard sends one to another node, which costs less than a larger type.
        static = self._static_pods if pods == 1 and in_scope and not ignored else {}
        fixed, need, workloads = total((daemons, static)), {}, {}
        for name, amount in total((static, *(each.uncounted for each in miscounts))).items():
            need[name] = min(claim.requests.get(name, 0) + amount, self._largest(name, pods) + fixed[name])
            workloads[name] = max(0, need[name] - fixed[name])
        return TypeFit(node, need if self._waiting else {}, workloads, miscounts, ignored, static)

    def _largest(self, resource: str, pods: int | None) -> int:
        """Return the most of a resource that this many of the waiting pods, or all of them, request."""
        left, amount = sum(count for _, count in self._waiting) if pods is None else pods, 0
        for requests, count in sorted(self._waiting, key=lambda each: -each[0].get(resource, 0)):
            amount += min(count, left) * requests.get(resource, 0)
            left -= min(count, left)
        return amount
