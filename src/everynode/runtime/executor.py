"""Sends the writes that planners ask for. Dry runs, the pause and leadership are all enforced here.

A planner is the part of a controller that decides, without I/O, and it returns its writes ("actions") as a
`Plan`. Each component has one executor, which reports how every action ended as an `Outcome`. The pause is an
annotation on everynode's Namespace with which an operator stops these writes.
"""

import asyncio
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

from everynode.kube.client import ApiError, Client, Unreachable, Withheld
from everynode.kube.events import Recorder
from everynode.model.records import read_metadata
from everynode.reconcile.actions import Action, Create, EventSpec, LiveGet, Outcome, Plan, Result
from everynode.runtime.writes import request_for, result_of, subject_of

log = logging.getLogger(__name__)

IN_FLIGHT = 32
"""The most writes that one component has in flight."""
_REPEAT_AFTER = 600.0
_REMEMBERED = 20_000
_POLL = 0.1

Obstacle = Callable[[], str]
"""Returns why nothing may be written at this moment, or an empty string."""


class Executor:
    """Carries out one component's actions, and counts and logs their outcomes."""

    def __init__(
        self, client: Client, component: str, obstacle: Obstacle, *, dry_run: bool = False, qps: float = 0
    ) -> None:
        self.dry_run = dry_run
        self.recorder = Recorder(client, f"everynode-{component}", qps, self._may_write)
        self.totals: Counter[tuple[str, str, Result]] = Counter()
        """The number of actions by their type, their object's kind and their result."""
        self._client, self._component, self._obstacle = client, component, obstacle
        self._slots = asyncio.Semaphore(IN_FLIGHT)
        self._logged: OrderedDict[tuple[str, ...], float] = OrderedDict()

    @property
    def acting(self) -> bool:
        """Whether writes are sent: False in a dry run or a pause, on a follower, or on a stale cache."""
        return self._may_write()

    async def until_acting(self) -> None:
        """Wait until writes are sent again. In a dry run, this never returns."""
        while not self._may_write():  # noqa: ASYNC110 (one of the conditions is the clock)
            await asyncio.sleep(3600 if self.dry_run else _POLL)

    async def run(self, plan: Plan) -> list[Outcome]:
        """Run a plan's steps in order, and return one outcome for each action.

        The actions of one step run concurrently. If one fails, the later steps are skipped. The plan's own
        Events are published whatever the outcomes are.
        """
        for event in plan.events:
            self.notify(event)
        outcomes: list[Outcome] = []
        failed = False
        for step in plan.steps:
            if failed and not self.dry_run:
                outcomes += (Outcome(action, Result.SKIPPED, "an earlier step failed") for action in step)
                continue
            done = [await self.do(step[0])] if len(step) == 1 else await asyncio.gather(*map(self.do, step))
            failed = any(outcome.result is not Result.DONE for outcome in done)
            outcomes += done
        return outcomes

    async def do(self, action: Action, *, urgent: bool = False) -> Outcome:
        """Carry out one action. A failed request is an outcome, not an exception.

        An `urgent` action skips the rate limit and the limit on writes in flight.
        """
        if not self._may_write():
            outcome = self._skipped(action)
        elif urgent:
            outcome = await self._send(action, limited=False)
        else:
            async with self._slots:
                outcome = await self._send(action, limited=True)
        self._record(outcome)
        if outcome.result is Result.DONE:
            for event in action.events:
                self.notify(event)
        return outcome

    def notify(self, event: EventSpec) -> None:
        """Publish an Event if this replica may write. A dry run logs it instead."""
        if self._may_write():
            self.recorder.publish(event, time.time())
        elif self.dry_run and self._should_log("event", event.about.uid, event.reason):
            about = {"kind": event.kind.name, "object": event.about.key, "reason": event.reason}
            log.info("would report", extra={"component": self._component, **about, "why": event.message})

    def _may_write(self) -> bool:
        return not self.dry_run and not self._obstacle()

    def _skipped(self, action: Action) -> Outcome:
        return Outcome(action, Result.SKIPPED, "this is a dry run" if self.dry_run else self._obstacle())

    async def _send(self, action: Action, limited: bool) -> Outcome:
        try:
            body = await self._client.request(*request_for(action), limited=limited, gate=self._may_write)
        except Withheld:
            return self._skipped(action)
        except Unreachable as error:
            return Outcome(action, Result.UNKNOWN, str(error))
        except ApiError as error:
            return Outcome(action, result_of(action, error), error.message, error.causes)
        if isinstance(action, LiveGet):
            fresh = read_metadata(body)
            if fresh.uid != action.target.uid or fresh.deleted is not None:
                return Outcome(action, Result.STALE, f"{fresh.key} is being deleted, or was replaced")
        return Outcome(action, Result.DONE, body=body)

    def _record(self, outcome: Outcome) -> None:
        """Count an outcome and log it."""
        action, result = outcome.action, outcome.result
        # Metrics and logs call a LiveGet "confirm", and dashboards may depend on that label.
        verb = "confirm" if isinstance(action, LiveGet) else type(action).__name__.lower()
        kind, key = subject_of(action)
        self.totals[verb, kind, result] += 1
        if self.dry_run:
            # The random suffix of a new object's name can differ at each attempt, so it is left out.
            same = key.rpartition("-")[0] if isinstance(action, Create) else key
            if isinstance(action, LiveGet) or not self._should_log(verb, kind, same, action.why):
                return
            level, headline = logging.INFO, f"would {verb}"
        elif result in (Result.REFUSED, Result.UNKNOWN) and self._should_log(
            verb, kind, result.value, action.why
        ):
            level, headline = logging.WARNING, f"could not {verb}"
        else:
            level, headline = logging.DEBUG, verb
        if log.isEnabledFor(level):
            details = {"component": self._component, "kind": kind, "object": key, "why": action.why}
            if not self.dry_run:
                details |= {"result": result.value, "error": outcome.message}
            log.log(level, headline, extra=details)

    def _should_log(self, *what: str) -> bool:
        """Return whether to log this: True the first time, and then once every `_REPEAT_AFTER`."""
        now = time.monotonic()
        if what in self._logged and now - self._logged[what] < _REPEAT_AFTER:
            return False
        self._logged[what] = now
        self._logged.move_to_end(what)
        if len(self._logged) > _REMEMBERED:
            self._logged.popitem(last=False)
        return True
