"""Carries out `everynode fix`: it runs the repair planner for some nodes, until they are repaired.

The command makes room on nodes that are too full for a DaemonSet's pod ("starved"), by cordoning each and
evicting the pods that the user agreed to in a `FixPreview`. It runs in the user's own process with its own
watches, so nothing need be installed in the cluster.
"""

import asyncio
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from everynode.cache.store import Store
from everynode.controllers.repair.core.capacity_requests import withdraw
from everynode.controllers.repair.core.cordon import cordon_record_of, release
from everynode.controllers.repair.core.fix_preview import (
    FixPreview,
    NodeFix,
    daemons_short_of_room,
    is_fixed,
    stalled_update,
)
from everynode.controllers.repair.core.planner import REPAIR_KINDS, RepairPlanner
from everynode.controllers.repair.core.policy import Policy
from everynode.errors import CannotRun
from everynode.kube.client import ApiError, Client, RequestFailed
from everynode.kube.informer import Informers
from everynode.kube.tasks import run_together, run_until_first
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import NODE
from everynode.model.rightsize import capacity_request_of
from everynode.model.times import format_duration
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ReservationCache
from everynode.placement.scope import Scope
from everynode.reconcile.actions import EventSpec, Evict, Outcome, Result
from everynode.runtime.executor import Executor
from everynode.runtime.writes import request_for

_POLL = 0.2
_UNCORDON_ATTEMPTS = 8
_UNCORDON_REQUEST_TIMEOUT = 10.0
_UNCORDON_SECONDS = 30.0
"""No attempt to uncordon a node begins later than this after the first."""
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class FixRun:
    """One run of `everynode fix`. `policy.timeout` limits the time without a repaired node.

    A signal does not cancel the run, because a cordon that is being written could then land after the last
    uncordon. It only stops new writes. The run then lifts its cordons, as it does however else it ends.
    """

    def __init__(
        self, client: Client, scope: Scope, policy: Policy, preview: FixPreview, say: Callable[[str], None]
    ) -> None:
        self.repaired: list[str] = []
        self.failed = dict(preview.blocked)
        """The nodes that still lack room, each with the reason."""
        self.stopped_by: signal.Signals | None = None
        self._client, self._policy, self._say = client, policy, say
        self._cluster = Store()
        self._reservations = ReservationCache(self._cluster)
        self._informers = Informers(client, self._cluster, REPAIR_KINDS, OPTIONAL_ROOM_KINDS)
        self._planner = RepairPlanner(self._reservations, scope, policy)
        self._executor = Executor(client, "fix", self._why_not_write)
        self._pending = {fix.node: fix for fix in preview.fixes}
        self._total = len(self._pending)
        self._next_plan_at: dict[str, float] = {}
        self._last_warning: dict[str, str] = {}
        self._maybe_cordoned: set[str] = set()
        """The nodes that may still have this run's cordon or capacity request."""
        self._last_progress = time.monotonic()

    async def run(self) -> None:
        """Repair the nodes, and lift this run's cordons however that ends."""
        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            loop.add_signal_handler(number, self._stop, number)
        try:
            await run_until_first(self._repair_all(), self._informers.run(), self._executor.recorder.run())
        finally:
            await self._lift_cordons(sorted(self._maybe_cordoned))

    def _stop(self, number: signal.Signals) -> None:
        self.stopped_by = number

    def _why_not_write(self) -> str:
        if self.stopped_by:
            return "it was interrupted"
        return "" if self._informers.healthy else "a watch is broken, so the cache may be behind"

    async def _repair_all(self) -> None:
        while self._pending and not self.stopped_by:
            if time.monotonic() > self._last_progress + self._policy.timeout:
                break
            for fix in list(self._pending.values()):
                if self._informers.synced.is_set() and self._executor.acting:
                    await self._advance(fix)
            await asyncio.sleep(_POLL)
        timed_out = f"no node was repaired for {format_duration(self._policy.timeout)}"
        for name in self._pending:
            self.failed[name] = self._why_not_write() or self._last_warning.get(name, timed_out)
        if not self.stopped_by:
            self._add_newly_starved()

    async def _advance(self, fix: NodeFix) -> None:
        """Take the node's next step, or record that its repair is over."""
        name, now = fix.node, time.time()
        under_repair = name in self._planner.under_repair()
        if is_fixed(self._reservations, fix) and not (under_repair and name in self._maybe_cordoned):
            del self._pending[name]
            self.repaired.append(name)
            if not ((node := self._cluster.nodes.get(name)) and capacity_request_of(node)):
                self._maybe_cordoned.discard(name)
            self._last_progress = time.monotonic()
            self._say(f"Repaired {name} ({len(self.repaired)} of {self._total})")
        elif daemonset := stalled_update(self._reservations, fix, self.failed):
            await self._give_up(name, f"the update of {daemonset} is stuck on another node")
        elif under_repair or now >= self._next_plan_at.get(name, 0.0):
            plan = self._planner.plan(name, now)
            self._next_plan_at[name] = plan.wake_at or 0.0
            if plan.actions:
                self._maybe_cordoned.add(name)
            outcomes = await self._executor.run(plan)
            self._planner.record_outcomes(name, outcomes, time.time())
            done = (event for each in outcomes if each.result is Result.DONE for event in each.action.events)
            self._show(name, [*plan.events, *done])
            await self._handle_refusals(name, outcomes)
            await asyncio.sleep(0)

    def _show(self, name: str, events: Sequence[EventSpec]) -> None:
        for event in events:
            if event.kind is NODE:
                self._say(event.message)
                if event.warning:
                    self._last_warning[name] = event.message.partition(": ")[2]

    async def _handle_refusals(self, name: str, outcomes: Sequence[Outcome]) -> None:
        """Give up on a node if a write was refused, unless by a disruption budget, which may recover."""
        for outcome in outcomes:
            if outcome.result is not Result.REFUSED:
                continue
            if isinstance(outcome.action, Evict) and "DisruptionBudget" in outcome.causes:
                self._last_warning[name] = f"a disruption budget protects {outcome.action.pod.key}"
                self._say(f"Waiting on {name}: {self._last_warning[name]}")
            else:
                await self._give_up(name, f"the API server refused: {outcome.message}")

    async def _give_up(self, name: str, why: str) -> None:
        del self._pending[name]
        self.failed[name] = why
        await self._lift_cordons([name])

    def _add_newly_starved(self) -> None:
        """Count as failed the nodes that lack room now, but did not when the user agreed to the plan."""
        for name, node in self._cluster.nodes.items():
            starved = daemons_short_of_room(self._reservations, node, self._policy.only_daemonsets or ())
            if starved and not is_being_removed(node):
                self.failed.setdefault(name, "it ran out of room after the plan was made; run this again")

    async def _lift_cordons(self, names: Sequence[str]) -> None:
        """Lift this run's cordons. Nothing is printed until that is done, since the output may be closed."""
        lifted, errors = [], {}

        async def lift(name: str) -> None:
            try:
                if await self._lift_cordon(name):
                    lifted.append(name)
            except RequestFailed as error:
                errors[name] = error

        await run_together(*map(lift, names))
        if failed := sorted(errors):
            raise CannotRun(
                f"could not uncordon {', '.join(failed)} ({errors[failed[0]]}); "
                f"run `kubectl uncordon {' '.join(failed)}`"
            )
        with suppress(OSError):
            for name in sorted(lifted):
                self._say(f"Uncordoned {name}")

    async def _lift_cordon(self, name: str) -> bool:
        """Lift this run's cordon if a fresh read of the node shows it, and return whether it did.

        This run's capacity request is removed too.
        """
        send = partial(self._client.request, timeout=_UNCORDON_REQUEST_TIMEOUT)
        deadline = time.monotonic() + _UNCORDON_SECONDS
        for attempts_left in reversed(range(_UNCORDON_ATTEMPTS)):
            try:
                node = NODE.decode(await send("GET", NODE.path("", name)))
                record = cordon_record_of(node)
                if record is None or record.fix_id != self._policy.fix_id:
                    if (request := capacity_request_of(node)) and request.fix_id == self._policy.fix_id:
                        await send(*request_for(withdraw(node, "everynode fix is ending")))
                    return False
                await send(*request_for(release(node, "everynode fix is ending")))
                return True
            except RequestFailed as error:
                if isinstance(error, ApiError) and error.code == 404:
                    return False
                if not attempts_left or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_POLL)
        return False
