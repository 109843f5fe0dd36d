"""The reconcile loop: take a key from the queue, plan, execute, and give the planner the outcomes.

A planner is the part of a controller that decides, without I/O. It returns a `Plan` of writes ("actions"),
which the component's executor sends. The executor skips them in a dry run, while everynode is paused, on a
stale cache, or if this replica does not lead.
"""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from everynode.errors import CannotRun
from everynode.kube.tasks import run_together
from everynode.model.times import Instant
from everynode.reconcile.actions import Outcome, Plan, Result
from everynode.runtime.component import Context
from everynode.runtime.metrics import reconcile_metrics
from everynode.runtime.workqueue import WorkQueue

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)


class Reconciler(Generic[K]):
    """Workers that reconcile the keys of a work queue. Call `add` to queue a key, and `run` in `lead`.

    After each plan that has actions, `record_outcomes` is called with one outcome for each. A key is queued
    again at its plan's `wake_at`, after a back-off if an action failed, and when writes resume if its actions
    were skipped.
    """

    def __init__(
        self,
        context: Context,
        plan: Callable[[K, Instant], Plan],
        record_outcomes: Callable[[K, Sequence[Outcome], Instant], object] | None = None,
        *,
        workers: int = 16,
        max_backoff: float = 30.0,
    ) -> None:
        self.queue: WorkQueue[K] = WorkQueue(max_backoff)
        self.add = self.queue.add
        self._context = context
        self._plan = plan
        self._record_outcomes = record_outcomes
        self._workers = workers
        self._skipped: set[K] = set()
        self._has_skipped = asyncio.Event()
        self._metrics = reconcile_metrics(context.metrics).of(context.name, self.queue)

    async def run(self) -> None:
        await run_together(self._resume(), *(self._work() for _ in range(self._workers)))

    async def _resume(self) -> None:
        """Queue the keys whose actions were skipped, once the executor may write again."""
        while True:
            await self._has_skipped.wait()
            await self._context.executor.until_acting()
            self._has_skipped.clear()
            while self._skipped:
                self.add(self._skipped.pop())

    async def _work(self) -> None:
        while True:
            key = await self.queue.get()
            try:
                await self._reconcile(key)
            except CannotRun:
                raise
            except Exception:
                # A bug that one object triggers must not stop the controller for all the others.
                log.exception("could not reconcile", extra={"component": self._context.name, "object": key})
                self._metrics.errors.inc()
                self.queue.add_after(key, 10.0)
            finally:
                self.queue.done(key)
            await asyncio.sleep(0)

    async def _reconcile(self, key: K) -> None:
        """Plan for one key, execute the plan, and queue the key again if that is needed."""
        context = self._context
        with self._metrics.planning.time():
            plan = self._plan(key, context.now())
        if plan.wake_at is not None:
            self.queue.add_after(key, plan.wake_at - context.now())
        try:
            outcomes = await context.executor.run(plan)
        except BaseException:
            # Most likely we lost the lead during the plan, so any of its writes may have been sent.
            self._report(key, [Outcome(action, Result.UNKNOWN, "interrupted") for action in plan.actions])
            self.queue.retry(key)
            raise
        self._report(key, outcomes)

        results = {outcome.result for outcome in outcomes} - {Result.DONE}
        self._skipped.discard(key)
        if not results:
            self.queue.forget(key)
        elif results != {Result.SKIPPED}:
            self.queue.retry(key)
        elif not context.executor.dry_run:
            self._skipped.add(key)
            self._has_skipped.set()

    def _report(self, key: K, outcomes: Sequence[Outcome]) -> None:
        if outcomes and self._record_outcomes:
            self._record_outcomes(key, outcomes, self._context.now())
