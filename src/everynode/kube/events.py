"""Publishes Kubernetes Events in the background. Repeats raise a count, and floods are dropped.

A "series" is the repeats of one message about one object. It is created as one Event, whose count is then
patched. Two limits apply: a token bucket for each object and reason, and an overall rate of requests.
"""

import asyncio
import logging
import secrets
import socket
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from everynode.kube.client import MERGE_PATCH, ApiError, Client, RequestFailed
from everynode.kube.limiter import TokenBucket
from everynode.kube.tasks import run_together
from everynode.model.records import Json
from everynode.model.times import Instant, format_instant
from everynode.reconcile.actions import EventSpec

log = logging.getLogger(__name__)

BURST = 25
"""The writes allowed for one object and reason. After that, one is allowed every `REFILL_SECONDS`."""
REFILL_SECONDS = 300.0
QUEUE_LIMIT = 4096
_REMEMBERED = 1024
_SERIES_SECONDS = 600.0
"""A message that repeats after a longer gap than this becomes a new Event."""
_SENDERS = 32
"""The same as a component's limit on writes in flight, so that Events keep up with those writes."""
_LONGEST_MESSAGE = 1024


@dataclass(slots=True)
class _RepeatedEvent:
    """One Event object, which counts the repeats of one message about one object."""

    first: Instant
    last: Instant
    count: int = 0
    name: str = ""
    """The Event's name. It is empty until the Event has been created."""
    sending: bool = False


class Recorder:
    """Queues Events, which `run()` sends. They have their own rate limit, apart from the client's."""

    def __init__(
        self, client: Client, source: str, qps: float = 0, gate: Callable[[], bool] | None = None
    ) -> None:
        self.totals: Counter[str] = Counter()
        """The number of Events that were `sent`, were `dropped` by a limit, or `failed`."""
        self._client, self._source, self._gate = client, source, gate
        self._bucket = TokenBucket(qps)
        self._instance = socket.gethostname()
        # These two are keyed by hashes, so that they do not keep deleted objects or messages in memory.
        self._series: OrderedDict[int, _RepeatedEvent] = OrderedDict()
        self._refilled_at: OrderedDict[int, Instant] = OrderedDict()
        """For each object and reason, when its bucket will be full again. Each write puts that later."""
        # Warnings have their own queue, so that a burst of routine events cannot crowd them out.
        self._warnings: OrderedDict[int, tuple[EventSpec, _RepeatedEvent]] = OrderedDict()
        self._routine: OrderedDict[int, tuple[EventSpec, _RepeatedEvent]] = OrderedDict()
        self._queued = asyncio.Semaphore(0)

    def publish(self, event: EventSpec, now: Instant) -> None:
        """Queue an Event, or count it as a repeat. This never waits or fails."""
        self._forget_old(now)
        key = hash((event.about.uid, event.reason, event.message))
        queue = self._warnings if event.warning else self._routine
        known = self._series.pop(key, None)
        series = queue[key][1] if key in queue else known or _RepeatedEvent(now, now)
        series.count += 1
        series.last = now
        self._series[key] = series
        if key in queue:
            return
        if len(queue) >= QUEUE_LIMIT or not self._take_token(event, now):
            self.totals["dropped"] += 1
            return
        queue[key] = event, series
        self._queued.release()

    def _forget_old(self, now: Instant) -> None:
        series, refills = self._series, self._refilled_at
        while len(series) > _REMEMBERED or (
            series and next(iter(series.values())).last < now - _SERIES_SECONDS
        ):
            series.popitem(last=False)
        while len(refills) > _REMEMBERED or (refills and next(iter(refills.values())) <= now):
            refills.popitem(last=False)

    def _take_token(self, event: EventSpec, now: Instant) -> bool:
        """Take a token from the bucket of the Event's object and reason. Return False if it is empty."""
        key = hash((event.about.uid, event.reason))
        refilled_at = max(now, self._refilled_at.pop(key, now))
        allowed = refilled_at - now <= (BURST - 1) * REFILL_SECONDS
        self._refilled_at[key] = refilled_at + REFILL_SECONDS * allowed
        return allowed

    async def run(self) -> None:
        await run_together(*(self._send_queued() for _ in range(_SENDERS)))

    async def _send_queued(self) -> None:
        """Send the queued Events for ever, warnings first, within the rate limit."""
        while True:
            await self._queued.acquire()
            _, (event, series) = (self._warnings or self._routine).popitem(last=False)
            # Another sender has this series, and will see the raised count when its write returns.
            if series.sending:
                continue
            series.sending, sent = True, 0
            try:
                while sent != series.count:
                    await self._bucket.take()
                    sent = series.count
                    await self._send(event, series)
                    self.totals["sent"] += 1
                    # Repeats may have come while that write was in flight.
                    if sent != series.count and not self._take_token(event, series.last):
                        break
            except RequestFailed as error:
                self.totals["failed"] += 1
                refused = isinstance(error, ApiError) and error.code == 403 and not error.causes
                level = logging.WARNING if refused and self.totals["failed"] % 100 == 1 else logging.DEBUG
                log.log(level, "could not publish an event", extra={"error": str(error)})
                await asyncio.sleep(0)
            finally:
                series.sending = False

    async def _send(self, event: EventSpec, series: _RepeatedEvent) -> None:
        path = f"/api/v1/namespaces/{event.about.namespace or 'default'}/events"
        if series.name:
            try:
                update = {"count": series.count, "lastTimestamp": format_instant(series.last)}
                return await self._write("PATCH", f"{path}/{series.name}", update, MERGE_PATCH)
            except ApiError as error:
                if error.code != 404:  # Events expire.
                    raise
        name = f"{event.about.name[:200].rstrip('.-')}.{time.time_ns():x}{secrets.token_hex(2)}"
        await self._write("POST", path, self._event(event, series, name), "application/json")
        series.name = name
        return None

    async def _write(self, method: str, path: str, body: Json, content_type: str) -> None:
        await self._client.request(
            method, path, body, None, content_type, limited=False, retries=2, gate=self._gate
        )

    def _event(self, event: EventSpec, series: _RepeatedEvent, name: str) -> Json:
        about = event.about
        return {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": name},
            "involvedObject": {
                "apiVersion": event.kind.api_version,
                "kind": event.kind.name,
                "namespace": about.namespace,
                "name": about.name,
                "uid": about.uid,
            },
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_LONGEST_MESSAGE],
            "count": series.count,
            "firstTimestamp": format_instant(series.first),
            "lastTimestamp": format_instant(series.last),
            "source": {"component": self._source},
            "reportingComponent": self._source,
            "reportingInstance": self._instance,
        }
