"""The `scheduler` component: it runs the scheduling loop and sends its writes, many at a time.

This is everynode's alternative to kube-scheduler. It differs mainly in that it keeps room free on each node
for the DaemonSet pods that belong there, even before they exist. The decisions are made in `core/`, without
I/O. A "decision" here is a binding or a preemption, and a "report" tells a pod why it is unschedulable.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.scheduler.core.cycle import SchedulingError, SchedulingLoop
from everynode.controllers.scheduler.core.scheduler import Scheduler
from everynode.controllers.scheduler.core.tasks import Task
from everynode.model.karpenter import NODE_CLAIM
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.times import Instant
from everynode.placement.filters import FILTER_KINDS
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ROOM_KINDS
from everynode.runtime.component import Component, Context

log = logging.getLogger(__name__)

_DECISIONS_IN_FLIGHT = 32
"""How many bindings and preemptions may be in flight at once.

This is enough for etcd to batch the writes, and few enough that a high-priority pod never waits long behind
them.
"""
_REPORTS_IN_FLIGHT = 8
"""How many writes of `PodScheduled=False` may be in flight at once."""
_TIME_SLICE = 0.01
"""The seconds of scheduling after which the loop yields to other asyncio tasks."""


class SchedulerComponent(Component):
    """Schedules pods while this replica is the leader."""

    kinds = (*ROOM_KINDS, *FILTER_KINDS, DISRUPTION_BUDGET)
    optional_kinds = (*OPTIONAL_ROOM_KINDS, NODE_CLAIM)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._work = asyncio.Event()
        self._scheduler = Scheduler(
            context.reservations, context.settings.common.scheduler_name, self._work.set
        )
        context.metrics.register(_Metrics(self._scheduler))

    async def lead(self) -> None:
        """Schedule pods for as long as this replica leads, with a bounded number of writes in flight."""
        executor, loop = self.context.executor, self._scheduler.begin()
        decisions: set[asyncio.Task[None]] = set()
        reports: set[asyncio.Task[None]] = set()

        async def execute(task: Task, in_flight: set[asyncio.Task[None]]) -> None:
            outcomes = await executor.run(task.plan)
            # A dry run keeps its assumed pods, so that later pods are placed as they really would be.
            if not executor.dry_run:
                task.record_outcomes(outcomes, self.context.now())
            in_flight.discard(asyncio.current_task())
            # Wait until half of the slots are free: one wake-up per finished write would cost more.
            if len(in_flight) <= _DECISIONS_IN_FLIGHT // 2:
                self._work.set()

        try:
            async with asyncio.TaskGroup() as running:
                while True:
                    if not executor.dry_run:
                        await executor.until_acting()
                    self._work.clear()
                    now, slice_ends = self.context.now(), time.monotonic() + _TIME_SLICE
                    loop.catch_up(now)
                    while len(decisions) < _DECISIONS_IN_FLIGHT and (step := _advance(loop, now)):
                        if isinstance(step, Task):
                            decisions.add(running.create_task(execute(step, decisions)))
                        if time.monotonic() > slice_ends:
                            self._work.set()
                            break
                    while len(reports) < _REPORTS_IN_FLIGHT and (report := loop.reporter.next(now)):
                        reports.add(running.create_task(execute(report, reports)))
                    await self._wait_for_work(loop)
        finally:
            self._scheduler.end()

    async def _wait_for_work(self, loop: SchedulingLoop) -> None:
        """Sleep until a change or a timer gives the loop something to do."""
        if self._work.is_set():
            await asyncio.sleep(0)
            return
        when = loop.wake_at
        with suppress(TimeoutError):
            async with asyncio.timeout(None if when is None else when - self.context.now()):
                await self._work.wait()


def _advance(loop: SchedulingLoop, now: Instant) -> Task | bool:
    """Advance the loop. If one pod causes an exception, log it and carry on."""
    try:
        return loop.advance(now)
    except SchedulingError as error:
        log.exception("could not judge a pod", extra={"component": "scheduler", "object": str(error)})
        return True


class _Metrics(Collector):
    """Exports the number of pending pods and of scheduling attempts."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> Iterator[Metric]:
        loop = self._scheduler.loop
        waiting = 0 if loop is None else len(loop.queue)
        yield GaugeMetricFamily("everynode_scheduler_pending_pods", "Pods that wait for a node.", waiting)
        attempts = CounterMetricFamily(
            "everynode_scheduler_attempts",
            "Tries to place a pod. Pods that are alike fail as one.",
            labels=["result"],
        )
        for result in ("placed", "preempting", "unschedulable"):
            attempts.add_metric([result], self._scheduler.results[result])
        yield attempts


COMPONENT = SchedulerComponent
