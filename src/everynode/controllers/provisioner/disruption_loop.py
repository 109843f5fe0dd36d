"""The loop that runs disruption passes, and carries out their writes.

Disruption is the provisioner's removal or replacement of nodes that are, for example, empty, drifted or
under-used. A pass plans that once for the whole cluster. As in Karpenter, a command is one decision to remove
some nodes and launch their replacements. The search for nodes to consolidate is slow, and so runs between two
passes.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from everynode.controllers.provisioner.core.disruption.queue import DisruptionQueue
from everynode.controllers.provisioner.core.disruption.search import Search
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.controllers.provisioner.metrics import ProvisionerMetrics
from everynode.controllers.provisioner.pass_runner import PassRunner
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL
from everynode.model.nodes import NODE, Node
from everynode.model.times import Instant
from everynode.reconcile.actions import Result, earliest
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_PASS_EVERY = 60.0
"""A pass runs at least this often, because a budget's schedule counts in minutes."""
_RETRY_AFTER = 2.0
_SHORTEST_REST, _LONGEST_REST, _REST_FACTOR = 0.25, 10.0, 4
"""After a pass, the loop rests four times as long as the pass took, so that launches get most of the CPU."""


class DisruptionLoop:
    """Runs a pass soon after each change that could start or advance a command."""

    def __init__(
        self, context: Context, queue: DisruptionQueue, passes: PassRunner, metrics: ProvisionerMetrics
    ) -> None:
        self._context, self._queue, self._passes, self._metrics = context, queue, passes, metrics
        self._triggered = asyncio.Event()
        context.cluster.subscribe(NODE, self._on_node)
        context.reservations.subscribe(self.trigger)
        for kind in (NODE_POOL, NODE_CLAIM):
            context.cluster.subscribe(kind, self.trigger)

    def trigger(self, *_: object) -> None:
        self._triggered.set()

    async def run(self, cloud: Callable[[], CloudState]) -> None:
        """Run passes for as long as this replica leads."""
        context = self._context
        while True:
            if not context.executor.dry_run:
                await context.executor.until_acting()
            began = context.now()
            try:
                wake_at, search = await self._run_pass(cloud)
                if search is not None:
                    # The search runs without the `turn` lock, so that it does not delay launches.
                    with self._metrics.disruption_planning.time():
                        self._queue.record_search(await asyncio.to_thread(search.run), context.now())
                    wake_at, _ = await self._run_pass(cloud)
            except Exception:
                # A bug that one node triggers must not stop launches, or a guard in the same process.
                log.exception("could not plan disruptions", extra={"component": context.name})
                wake_at = None
            rest = _REST_FACTOR * (context.now() - began)
            await asyncio.sleep(min(max(rest, _SHORTEST_REST), _LONGEST_REST))
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    min((wake_at or began + _PASS_EVERY) - context.now(), _PASS_EVERY)
                ):
                    await self._triggered.wait()

    async def _run_pass(self, cloud: Callable[[], CloudState]) -> tuple[Instant | None, Search | None]:
        """Run one pass. Return when the next is needed even if nothing changes, and the search to run."""
        queue, now = self._queue, self._context.now
        async with self._passes.turn:
            self._triggered.clear()
            if (resends := queue.pending_writes(now())) is not None:
                await self._passes.execute([resends])
                return now() + _RETRY_AFTER, None
            with self._metrics.disruption_planning.time():
                result = await self._passes.plan(queue.planner(cloud(), now()))
            outcomes = await self._passes.execute(queue.apply(result, now()))
        acted = outcomes and all(outcome.result is Result.DONE for outcome in outcomes)
        unfinished = (result.writes or result.new_commands) and not acted
        retry = unfinished and not self._context.executor.dry_run
        return earliest(result.wake_at, now() + _RETRY_AFTER if retry else None), result.search

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if old is None or new is None or _watched(old) != _watched(new):
            self.trigger()


def _watched(node: Node) -> tuple[object, ...]:
    """Return the fields of a node, apart from its room, whose change can start or cancel a command."""
    return node.ready, node.failed_checks, node.annotations
