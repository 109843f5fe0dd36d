"""The guard's metrics. None has a label for a pod or a node.

The guard is the webhook that reviews pod bindings, and refuses those that would take room which is held (kept
free) for a DaemonSet's pod. A waiver is a reason to admit such a binding anyway, and a node is starved if a
daemon no longer fits on it. A follower is a replica that does not lead.
"""

from collections.abc import Callable, Iterator, Sized

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.guard.core.review import RefusalReason, Waiver
from everynode.controllers.guard.core.starved_nodes import StarvedNodes

_REVIEW_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 0.5, 1)
_DELAY_BUCKETS = (1, 2.5, 5, 10, 30, 60, 120, 300)


class GuardMetrics:
    """The counters and histograms that the guard updates as it works."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, registry=registry)

        def each(family: Counter, *values: str) -> dict[str, Counter]:
            """Create a series for each value now, so that its first increase shows in a rate."""
            return {value: family.labels(value) for value in values}

        reviews = counter("everynode_guard_reviews", "Reviews that this replica answered itself.", "result")
        self.reviews = each(reviews, "admitted", "refused", "malformed", "unauthenticated")
        self.refusals = each(
            counter("everynode_guard_refusals", "Bindings refused.", "reason"), *RefusalReason
        )
        waivers = counter(
            "everynode_guard_waivers", "Bindings admitted into held room, or in doubt.", "reason"
        )
        self.waivers = each(waivers, *Waiver)
        forwards = counter(
            "everynode_guard_forwards",
            "Reviews passed to the leader. This replica decides those that fail.",
            "result",
        )
        self.forwards = each(forwards, "answered", "failed")
        preemptions = counter("everynode_guard_preemption_reviews", "Preemptions reviewed.", "result")
        self.preemptions = each(preemptions, "admitted", "refused")
        self.would_refuse = counter(
            "everynode_guard_would_refuse", "Bindings that took held room in a dry run or a pause."
        )
        self.unreviewed = counter(
            "everynode_guard_unreviewed_bindings", "Bindings that the leader saw only in its watch."
        )
        self.saved = counter(
            "everynode_guard_saved_nodes", "Nodes whose daemons were bound in room that a refusal had kept."
        )
        self.expired = counter(
            "everynode_guard_holds_expired", "Holds that ran out.", "namespace", "daemonset"
        )
        self.review_seconds = Histogram(
            "everynode_guard_review_seconds",
            "Time from receiving a review to answering it.",
            buckets=_REVIEW_BUCKETS,
            registry=registry,
        )
        self.delay_seconds = Histogram(
            "everynode_guard_delay_seconds",
            "For how long refusals kept a pod waiting, once it is bound or gone.",
            buckets=_DELAY_BUCKETS,
            registry=registry,
        )


class GuardCollector(Collector):
    """Reads the guard's state at scrape time. What only the leader knows is left out on a follower."""

    def __init__(
        self,
        starved: StarvedNodes,
        ledger: Sized,
        leading: Callable[[], bool],
        arriving: Callable[[], bool | None],
        expiry: Callable[[], float | None],
        connections: Callable[[], int],
    ) -> None:
        self._leading, self._arriving, self._expiry = leading, arriving, expiry
        self._starved, self._ledger, self._connections = starved, ledger, connections

    def collect(self) -> Iterator[Metric]:
        if (expiry := self._expiry()) is not None:
            name = "everynode_guard_certificate_expiry_timestamp_seconds"
            yield GaugeMetricFamily(name, "When the certificate that this replica serves expires.", expiry)
        yield GaugeMetricFamily(
            "everynode_guard_connections", "Open connections to the webhook.", self._connections()
        )
        starved = CounterMetricFamily(
            "everynode_guard_starved_nodes",
            "Nodes that were starved in spite of the guard.",
            labels=["reason"],
        )
        for reason, nodes in self._starved.totals.items():
            starved.add_metric([reason], nodes)
        yield starved
        if not self._leading():
            return
        text = "Admitted bindings that the watch has not shown yet."
        yield GaugeMetricFamily("everynode_guard_ledger_entries", text, len(self._ledger))
        if (arriving := self._arriving()) is not None:
            text = "1 if the last probe came back through the API server in time."
            yield GaugeMetricFamily("everynode_guard_reviews_arriving", text, arriving)
