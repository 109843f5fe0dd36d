"""The base class of the components that replace a stock workload controller.

These are everynode's own DaemonSet, ReplicaSet and Deployment controllers, and "stock" means those of
kube-controller-manager. Each supplies a planner, which decides one object's writes without any I/O. This
class runs it on the leader.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from everynode.errors import CannotRun
from everynode.kube.tasks import run_together
from everynode.model.records import Key, Kind
from everynode.model.times import Instant
from everynode.model.workloads import Workload
from everynode.reconcile.actions import Outcome, Plan
from everynode.reconcile.foreign_writer import foreign_writer_behind
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler


class Planner(Protocol):
    """What `WorkloadController` needs from a controller's decision logic."""

    def start_over(self) -> None: ...

    def plan(self, key: Key, now: Instant) -> Plan: ...

    def record_outcomes(self, key: Key, outcomes: Sequence[Outcome], now: Instant) -> None: ...


class WorkloadController(Component):
    """Runs the planner that `make_planner(wake)` returns. The planner calls `wake` to queue a key.

    It stops the process if another controller writes the status of an object of `kind`.
    """

    def __init__(
        self, context: Context, kind: Kind[Workload], make_planner: Callable[[Callable[[Key], None]], Planner]
    ) -> None:
        super().__init__(context)
        self._kind = kind
        self._planner = make_planner(self._wake)
        self._reconciler = Reconciler(context, self._planner.plan, self._planner.record_outcomes)
        self._conflict: asyncio.Future[str] | None = None
        context.cluster.subscribe(kind, self._check_for_foreign_writer)

    async def lead(self) -> None:
        self._conflict = asyncio.get_running_loop().create_future()
        try:
            self._planner.start_over()
            await run_together(self._reconciler.run(), self._stop_on(self._conflict))
        finally:
            self._conflict = None

    def _wake(self, key: Key) -> None:
        # A follower would keep the key of every workload that ever existed. `start_over` queues them all.
        if self.context.leadership.leading:
            self._reconciler.add(key)

    def _check_for_foreign_writer(self, old: Workload | None, new: Workload | None) -> None:
        # A dry run or a paused process is expected to run beside the stock controller.
        watching = not self.context.executor.dry_run and not self.context.paused()
        if new is None or self._conflict is None or self._conflict.done() or not watching:
            return
        if writer := foreign_writer_behind(old, new):
            name = self.context.name
            self._conflict.set_result(
                f"another controller, {writer[:128]!r}, is writing the status of {self._kind.name} "
                f"{new.key}: switch it off (kube-controller-manager --controllers=*,-{name}), "
                f"or leave {name} out of --components"
            )

    @staticmethod
    async def _stop_on(conflict: asyncio.Future[str]) -> None:
        raise CannotRun(await conflict)
