"""Exports the metrics about nodes that lack a daemon, once for each process, whichever components it runs.

A daemon is a DaemonSet's pod, and its cause is everynode's fixed name for why a node lacks it, such as
`room-taken`. `placement/missing_counts.py` does the counting. This has no Lease of its own, so it runs on the
leader of another component, its "host".
"""

import asyncio
from collections.abc import Collection, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.model.karpenter import NODE_CLAIM
from everynode.placement.missing_counts import MissingDaemonCounts
from everynode.runtime.component import Component, Context

HOSTS = ("daemonset", "status", "guard")
"""The components that can export these metrics, in order of preference."""

_COUNT_EVERY = 1.0
_NODES_AT_ONCE = 10
"""How many nodes are classified before other tasks, such as the guard's reviews, get a turn."""


def host_among(components: Collection[str]) -> str | None:
    """Return the component whose leader exports the metrics, or None if the process has no such component."""
    return next((name for name in HOSTS if name in components), None)


class MissingDaemonMetrics(Component, Collector):
    """Exports the metrics.

    It shares the context of one component in `HOSTS`, and counts only on its leader.
    """

    optional_kinds = (NODE_CLAIM,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counts = MissingDaemonCounts(context.reservations)
        context.metrics.register(self)

    async def lead(self) -> None:
        """Recount the missing daemons at intervals, except while the cache is stale."""
        context, counts = self.context, self._counts
        counts.suspend()
        while True:
            if context.current():
                for key in list(context.cluster.daemonsets):
                    unfinished = True
                    while unfinished:
                        unfinished = counts.recount(key, context.now(), _NODES_AT_ONCE)
                        await asyncio.sleep(0)
                counts.accrue(context.now())
            else:
                counts.suspend()
            await asyncio.sleep(_COUNT_EVERY)

    def collect(self) -> Iterator[Metric]:
        if not self.context.leadership.leading:
            return
        missing = GaugeMetricFamily(
            "everynode_missing_daemons",
            "Nodes that should have a working pod of the DaemonSet, and have none.",
            labels=["namespace", "daemonset", "cause"],
        )
        for key, causes in self._counts.nodes.items():
            for cause, nodes in causes.items():
                missing.add_metric([*key.split("/"), cause], nodes)
        seconds = CounterMetricFamily(
            "everynode_missing_daemon_node_seconds",
            "The time that nodes have spent without a working pod of the DaemonSet, summed.",
            labels=["namespace", "daemonset"],
        )
        for key, total in self._counts.node_seconds.items():
            seconds.add_metric(key.split("/"), total)
        yield from (missing, seconds)
