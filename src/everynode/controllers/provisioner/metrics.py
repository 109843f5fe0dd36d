"""The provisioner's metrics.

The provisioner launches and removes nodes in place of Karpenter, and its launcher is the part that calls the
cloud. A command is one decision to remove ("disrupt") some nodes. A pod is "capped" while launches for it are
in back-off, because earlier ones did not get it scheduled.
"""

import collections
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.disruption.commands import CANCELLED
from everynode.controllers.provisioner.core.disruption.queue import DisruptionQueue
from everynode.controllers.provisioner.core.provisioning import Provisioning
from everynode.controllers.provisioner.core.removals import RemovalReason
from everynode.model.disruption_commands import command_of
from everynode.model.karpenter import INITIALIZED, LAUNCHED, NODE_CLAIM, REGISTERED, NodeClaim
from everynode.model.times import Instant
from everynode.reconcile.actions import Delete, Outcome, Result

RecordOutcomes = Callable[[str, Sequence[Outcome], Instant], None]


class ProvisionerMetrics:
    """The counters and the histograms, which the loops update."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, registry=registry)

        self.launches = counter("everynode_provisioner_launches", "Machines launched.", "pool")
        self.shortages = counter(
            "everynode_provisioner_shortages", "Times that an instance type had no capacity."
        )
        self.errors = counter(
            "everynode_provisioner_launcher_errors", "Failed calls to the launcher, shortages aside.", "call"
        )
        self.leaks = counter("everynode_provisioner_leaks", "Machines terminated for having no NodeClaim.")
        self._removals = counter(
            "everynode_provisioner_removals", "NodeClaims that the provisioner deleted.", "reason"
        )
        for removal in RemovalReason:
            self._removals.labels(removal.value)
        self._cancelled = counter(
            "everynode_provisioner_disruptions_cancelled", "Nodes whose disruption was cancelled.", "reason"
        )
        self.disruption_planning = Histogram(
            "everynode_provisioner_disruption_seconds",
            "Time taken to plan one disruption pass, or to run one search for consolidation.",
            registry=registry,
        )
        self.solving = Histogram(
            "everynode_provisioner_solve_seconds", "Time taken to plan one batch.", registry=registry
        )

    def count(self, outcomes: Sequence[Outcome]) -> None:
        """Count the NodeClaims that were deleted, and those whose disruption was cancelled, by reason."""
        for action in (outcome.action for outcome in outcomes if outcome.result is Result.DONE):
            for event in action.events:
                if isinstance(action, Delete) and event.kind is NODE_CLAIM:
                    self._removals.labels(event.reason).inc()
                elif event.reason == CANCELLED and (command := command_of(event.about)):
                    self._cancelled.labels(command.reason).inc()

    def counting(self, record: RecordOutcomes) -> RecordOutcomes:
        """Wrap a reconciler's outcome callback, so that it also counts deleted NodeClaims."""

        def both(key: str, outcomes: Sequence[Outcome], now: Instant) -> None:
            record(key, outcomes, now)
            self.count(outcomes)

        return both


class ProvisionerCollector(Collector):
    """The gauges, which are computed at each scrape, on the leader only."""

    def __init__(
        self,
        state: ClusterState,
        provisioning: Provisioning,
        disruption: DisruptionQueue,
        leading: Callable[[], bool],
    ) -> None:
        self._state, self._provisioning, self._leading = state, provisioning, leading
        self._disruption = disruption

    def collect(self) -> Iterator[Metric]:
        claims = GaugeMetricFamily(
            "everynode_provisioner_claims", "NodeClaims, by how far they have got.", labels=["pool", "stage"]
        )
        pods = GaugeMetricFamily(
            "everynode_provisioner_stuck_pods", "Pods that nothing is launched for.", labels=["reason"]
        )
        disruptions = GaugeMetricFamily(
            "everynode_provisioner_disruptions",
            "Nodes that are due for removal, by how far that has got.",
            labels=["pool", "reason", "stage"],
        )
        if self._leading():
            for labels, count in self._disruptions().items():
                disruptions.add_metric(labels, count)
            stages = collections.Counter(
                (claim.pool, _stage(claim)) for claim in self._state.claims.values() if claim.ours
            )
            for pool_and_stage, count in stages.items():
                claims.add_metric(pool_and_stage, count)
            pods.add_metric(["unplaceable"], self._provisioning.unplaced)
            pods.add_metric(["capped"], self._provisioning.capped)
        yield from (claims, pods, disruptions)

    def _disruptions(self) -> dict[tuple[str, str, str], int]:
        in_commands = collections.Counter(
            (claim.pool, command.reason, "draining" if claim.deleted else "started")
            for claim in self._state.leaving_claims()
            if (command := command_of(claim))
        )
        return {
            **{(*key, "waiting"): count for key, count in self._disruption.waiting.items()},
            **in_commands,
        }


def _stage(claim: NodeClaim) -> str:
    if claim.deleted is not None:
        return "terminating"
    return next(
        (stage.lower() for stage in (INITIALIZED, REGISTERED, LAUNCHED) if claim.reached(stage)), "new"
    )
