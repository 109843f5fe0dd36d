"""The repair component: it finds starved nodes, and carries out the repair planner's plans for them.

A node is starved if a DaemonSet's pod is Pending because other pods have filled that node. Repair cordons it
until the daemon is bound, and with `--repair=evict` also evicts a few pods ("victims"). The decisions are
made in `core/planner.py`. A candidate is a node that may need a repair, and a blocked node is one that cannot
have it now.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.repair.core.planner import REPAIR_KINDS, Ending, RepairPlanner
from everynode.controllers.repair.core.policy import Policy
from everynode.kube.tasks import run_together
from everynode.model.nodes import NODE, Node
from everynode.model.times import Instant
from everynode.placement.evictability import EvictionBlocker
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS
from everynode.reconcile.actions import EventSpec, Outcome, Plan, Result
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler
from everynode.runtime.settings.repair import RepairSettings
from everynode.runtime.trust_warning import warn_if_all_trusted
from everynode.runtime.workqueue import WorkQueue

log = logging.getLogger(__name__)

_PAUSE_BETWEEN_SEARCHES = 0.1
"""Thousands of nodes can be starved at once, and searching without a pause would slow the guard's reviews."""


def policy_from(settings: RepairSettings, with_rightsize: bool = False) -> Policy:
    """Convert the `--repair-*` flags to the planner's policy."""
    waivers = {
        EvictionBlocker.JOB: settings.repair_evict_jobs,
        EvictionBlocker.LOCAL_STORAGE: settings.repair_evict_local_storage,
    }
    return Policy(
        evict=settings.repair == "evict",
        after=settings.repair_after,
        timeout=settings.repair_timeout,
        retry_after=settings.repair_retry_after,
        max_nodes=settings.repair_max_nodes,
        max_evictions=settings.repair_max_evictions,
        evictions_per_minute=settings.repair_evictions_per_minute,
        waived=frozenset(blocker for blocker, waived in waivers.items() if waived),
        assume_autoscaler=settings.repair_assume_autoscaler,
        with_rightsize=with_rightsize,
    )


class Repair(Component):
    """Reconciles starved nodes with one worker.

    A node under repair is queued for the worker at once. Other starved nodes pass through a slower queue
    first, so that searches for victims never delay an uncordon.
    """

    kinds = REPAIR_KINDS
    optional_kinds = OPTIONAL_ROOM_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        scope = context.settings.guard.scope(context.namespace)
        policy = policy_from(context.settings.repair, "rightsize" in context.settings.components)
        if policy.evict:
            warn_if_all_trusted(context, "repair")
        self._planner = RepairPlanner(context.reservations, scope, policy)
        self._reconciler = Reconciler(context, self._plan, self._record_outcomes, workers=1)
        self._candidates: WorkQueue[str] = WorkQueue()
        context.reservations.subscribe(self._enqueue)
        context.cluster.subscribe(NODE, self._on_node)
        context.metrics.register(_RepairCollector(context, self._planner))

    async def lead(self) -> None:
        self._enqueue(None)
        await run_together(self._reconciler.run(), self._feed_candidates())

    def _on_node(self, _: Node | None, new: Node | None) -> None:
        """Queue a changed node. Its annotation and readiness matter, although neither changes its room."""
        if new is not None:
            self._enqueue(new.name)

    def _enqueue(self, node: str | None) -> None:
        """Queue one node, or with None every node, if it is under repair or may need to be."""
        planner = self._planner
        if not (self.context.synced() and self.context.leadership.leading):
            return
        under_repair = planner.under_repair()
        candidates = planner.with_pending_daemons(), planner.blocked, planner.awaiting_capacity
        for name in list(chain(sorted(under_repair), *candidates)) if node is None else [node]:
            if name in under_repair:
                self._reconciler.add(name)
            elif any(name in each for each in candidates):
                self._candidates.add(name)

    async def _feed_candidates(self) -> None:
        """Pass starved nodes on to the worker, at a limited rate."""
        while True:
            name = await self._candidates.get()
            self._candidates.done(name)
            if self._planner.needs_planning(name):
                self._reconciler.add(name)
                await asyncio.sleep(_PAUSE_BETWEEN_SEARCHES)
            else:
                await asyncio.sleep(0)

    def _plan(self, name: str, now: Instant) -> Plan:
        plan = self._planner.plan(name, now)
        if self.context.executor.acting:
            _log(plan.events)
        if plan.wake_at is None or name in self._planner.under_repair():
            return plan
        self._candidates.add_after(name, plan.wake_at - now)
        return replace(plan, wake_at=None)

    def _record_outcomes(self, name: str, outcomes: Sequence[Outcome], now: Instant) -> None:
        self._planner.record_outcomes(name, outcomes, now)
        _log(event for each in outcomes if each.result is Result.DONE for event in each.action.events)


def _log(events: Iterable[EventSpec]) -> None:
    """Log the nodes' Events. Events can be dropped, and every cordon and eviction must leave a record."""
    for event in events:
        if event.kind is NODE:
            level = logging.WARNING if event.warning else logging.INFO
            log.log(level, event.reason, extra={"component": "repair", "why": event.message})


class _RepairCollector(Collector):
    def __init__(self, context: Context, planner: RepairPlanner) -> None:
        self._context, self._planner = context, planner

    def collect(self) -> Iterator[Metric]:
        planner = self._planner
        yield CounterMetricFamily("everynode_repair_evictions", "Pods evicted by repair.", planner.evictions)
        ended = CounterMetricFamily("everynode_repairs", "Repairs that have ended.", labels=["outcome"])
        for ending in Ending:
            ended.add_metric([ending.name.lower()], planner.endings[ending])
        nodes = GaugeMetricFamily(
            "everynode_repair_nodes",
            "Starved nodes that are cordoned, or cannot be repaired.",
            labels=["state"],
        )
        if self._context.leadership.leading:
            nodes.add_metric(["cordoned"], len(planner.under_repair()))
            nodes.add_metric(["blocked"], len(planner.blocked))
        yield from (ended, nodes)


COMPONENT = Repair
