"""Runs the passes of the provisioning and disruption loops: the planning on a thread, and then the writes.

A pass is one round of planning for the whole cluster, in which the provisioner decides which nodes to launch
(provisioning) or to remove (disruption). It can take seconds, and would otherwise block the event loop that
the other components share.
"""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from everynode.cache.store import Store
from everynode.cache.store_copy import StoreContents, contents_of, update_copy
from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.model.records import Kind
from everynode.reconcile.actions import Outcome, Plan, Result
from everynode.runtime.executor import Executor

T = TypeVar("T")


class PassRunner:
    """Plans on a thread, against a private copy of the cache.

    The copy shares the cache's immutable objects.
    """

    def __init__(
        self,
        state: ClusterState,
        kinds: Sequence[Kind[Any]],
        executor: Executor,
        record_outcomes: Callable[[Sequence[Outcome]], None],
    ) -> None:
        self.turn = asyncio.Lock()
        """Held from a pass's planning to its last write, so that two cannot both use up a pool's limit."""
        self._source, self._kinds = state.cluster, kinds
        self._executor, self._record_outcomes = executor, record_outcomes
        self._copy = state.for_store(Store())
        # A planning thread cannot be cancelled. If we lose the Lease and regain it, the old one may still be
        # running.
        self._copy_in_use = threading.Lock()

    async def plan(self, planner: Callable[[ClusterState], T]) -> T:
        """Call `planner` on another thread with the cluster as the cache shows it now."""
        return await asyncio.to_thread(self._plan, contents_of(self._source, self._kinds), planner)

    async def execute(self, plans: Iterable[Plan]) -> list[Outcome]:
        """Carry out independent plans, and return the outcomes of all their actions."""
        done = await asyncio.gather(*map(self._execute, plans))
        return [outcome for outcomes in done for outcome in outcomes]

    def _plan(self, contents: StoreContents, planner: Callable[[ClusterState], T]) -> T:
        with self._copy_in_use:
            update_copy(self._copy.cluster, contents)
            return planner(self._copy)

    async def _execute(self, plan: Plan) -> list[Outcome]:
        # If this task is cancelled in mid-plan, the writes may still have happened.
        outcomes = [Outcome(action, Result.UNKNOWN, "interrupted") for action in plan.actions]
        try:
            outcomes = await self._executor.run(plan)
        finally:
            self._record_outcomes(outcomes)
        return outcomes
