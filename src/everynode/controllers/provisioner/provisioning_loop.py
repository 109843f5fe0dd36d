"""The loop that waits for a batch of pending pods, runs the solver on it, and creates the NodeClaims.

A batch closes once the pending pods have stopped changing for `--batch-idle`, or after `--batch-max`. The
solver is the bin packer that chooses the nodes to launch, and one such round is a pass. `lifecycle_loop.py`
then launches a machine for each NodeClaim.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from everynode.controllers.provisioner.core.batcher import Batcher
from everynode.controllers.provisioner.core.cluster_state import ClusterState, is_waiting
from everynode.controllers.provisioner.core.provisioning import (
    Provisioning,
    SolverInput,
    build_input,
    solve_input,
)
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.controllers.provisioner.metrics import ProvisionerMetrics
from everynode.controllers.provisioner.pass_runner import PassRunner
from everynode.model.daemonsets import DAEMONSET
from everynode.model.disruption_commands import COMMAND
from everynode.model.karpenter import INITIALIZED, NODE_CLAIM, NODE_POOL, NodeClaim
from everynode.model.nodes import NODE
from everynode.model.pods import POD, Pod
from everynode.model.records import Object
from everynode.model.times import Instant
from everynode.reconcile.actions import Result
from everynode.runtime.component import Context
from everynode.solver.solution import Solution

log = logging.getLogger(__name__)

_RECHECK_AFTER = 10.0
"""While pods are pending, a pass runs at least this often, because back-offs expire without an event."""
_RETRY_AFTER = 0.5


class ProvisioningLoop:
    """Runs a provisioning pass whenever a batch of pending pods closes."""

    def __init__(
        self, context: Context, provisioning: Provisioning, passes: PassRunner, metrics: ProvisionerMetrics
    ) -> None:
        settings, cluster = context.settings.provisioner, context.cluster
        self._context = context
        self._provisioning = provisioning
        self._passes = passes
        self._metrics = metrics
        self._batcher = Batcher(settings.batch_idle, settings.batch_max)
        self._triggered = asyncio.Event()
        cluster.subscribe(POD, self._on_pod)
        cluster.subscribe(NODE_CLAIM, self._on_claim)
        for kind in (NODE_POOL, DAEMONSET, NODE):
            cluster.subscribe(kind, self._on_spec)

    def trigger(self) -> None:
        """Ask for a pass, once the batch window closes."""
        self._batcher.trigger(self._context.now())
        self._triggered.set()

    async def run(self, cloud: Callable[[], CloudState], after_each: Callable[[], None]) -> None:
        """Run passes for as long as this replica leads, and call `after_each` after each one."""
        context = self._context
        self.trigger()
        while True:
            await self._until_due()
            if not context.executor.dry_run:
                await context.executor.until_acting()
            try:
                async with self._passes.turn:
                    self._batcher.close()
                    again = await self._run_pass(cloud())
            except Exception:
                # A bug that one pod triggers must not stop the other loops, or a guard in the same process.
                log.exception("could not plan launches", extra={"component": context.name})
                again = _RECHECK_AFTER
            if again is not None:
                self._batcher.recheck_at(context.now() + again)
            after_each()

    async def _until_due(self) -> None:
        while (due := self._batcher.due) is None or due > self._context.now():
            self._triggered.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if due is None else due - self._context.now()):
                    await self._triggered.wait()

    async def _run_pass(self, cloud: CloudState) -> float | None:
        """Run one pass. Return the seconds until the next is needed even if nothing changes, or None."""
        provisioning, now = self._provisioning, self._context.now
        if (resends := provisioning.creates.resends(now())) is not None:
            await self._passes.execute([resends])
            return _RETRY_AFTER
        solved = await self._passes.plan(partial(self._solve, cloud=cloud, now=now()))
        if solved is None:
            provisioning.record_idle()
            return None
        outcomes = await self._passes.execute(provisioning.apply_solution(*solved, now()))
        return _RETRY_AFTER if any(each.result is Result.STALE for each in outcomes) else _RECHECK_AFTER

    def _solve(
        self, state: ClusterState, cloud: CloudState, now: Instant
    ) -> tuple[SolverInput, Solution] | None:
        """Build the solver's input and solve it. This runs on the planning thread."""
        solver_input = build_input(state, cloud, now)
        if solver_input is None:
            return None
        with self._metrics.solving.time():
            return solver_input, solve_input(solver_input)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if (old is not None and is_waiting(old)) != (new is not None and is_waiting(new)):
            self.trigger()

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old is not None and (new is None or _progress(old) != _progress(new)):
            self.trigger()

    def _on_spec(self, old: Object | None, new: Object | None) -> None:
        if old is None or new is None or old.generation != new.generation:
            self.trigger()


def _progress(claim: NodeClaim) -> tuple[object, ...]:
    """Return the facts about a claim that decide whether its node can take pods."""
    return claim.deleted, claim.reached(INITIALIZED), COMMAND in claim.annotations
