"""Keeps a `Store` in sync with the API server, with a paged list and then a watch of each kind.

A `Reflector` handles one kind, as in client-go, and `Informers` runs several. Each reflector repeats this:

1. If it has no resourceVersion, it lists the kind, and drops the cached objects that have gone.
2. It watches from that version until the server ends the watch.
3. After a failure it backs off. If the version has expired (410), it forgets it, and so lists again.

A kind is "stale" until it is first listed, and while its watch is broken. An "optional" kind may be absent or
forbidden. It is then recorded as "unavailable" instead of stale, and is tried again from time to time.
"""

import asyncio
import logging
import math
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from everynode.cache.store import Store
from everynode.kube.client import ApiError, Client, RequestFailed, Unreachable
from everynode.kube.tasks import run_together
from everynode.model.backoff import exponential_backoff
from everynode.model.records import ApiStruct, Key, Kind, Object, R, Undecodable, key_of

log = logging.getLogger(__name__)

PAGE_SIZE = 500
WATCH_SECONDS = 30
"""Each watch asks for a random timeout between this and 1.5 times this.

The server ends a watch with a bookmark, so the next one is cheap to start. A connection that stays silent for
longer than its timeout must be dead.
"""
_LIST_TIMEOUT = 65.0
_SLICE = 0.002
"""The longest that an informer runs without yielding to other tasks, in seconds."""
_LONGEST_BACKOFF = 5.0
_ABSENT_RETRY = 30.0
_FORBIDDEN_GRACE = 5.0
"""Seconds for which a 403 counts as temporary, if we were allowed to watch that kind before."""
_LIST_RESTARTS = 3
_SHORTEST_WATCH = 1
"""The shortest timeout that a watch can have, in seconds.

A watch that ends on time has delivered every change from before it started. `catch_up` relies on that.
"""
_LATE = 3.0
"""A watch that ends this many seconds after its timeout was lagging, so it may have missed changes."""

Report = Callable[[Undecodable], None]


class _Version(ApiStruct, frozen=True):
    namespace: str = ""
    name: str = ""
    resource_version: str = ""
    continue_: str = msgspec.field(default="", name="continue")


class _Versioned(ApiStruct, frozen=True):
    metadata: _Version = _Version()


class _Page(ApiStruct, frozen=True):
    metadata: _Version
    items: list[msgspec.Raw] | None = None


class _WatchEvent(ApiStruct, frozen=True):
    type: str
    object: msgspec.Raw


_read_page = msgspec.json.Decoder(_Page).decode
_read_event = msgspec.json.Decoder(_WatchEvent).decode
_read_versioned = msgspec.json.Decoder(_Versioned).decode


def _page_from(client: Client, body: bytes) -> _Page:
    try:
        return _read_page(body)
    except (msgspec.MsgspecError, ValueError):
        raise Unreachable(
            f"{client.credentials.server} does not answer like a Kubernetes API server"
        ) from None


def _log_undecodable(error: Undecodable) -> None:
    log.warning("skipping an object that cannot be read: %s", error)


class _TimeSlicer:
    """Yields to other tasks during a long run of work."""

    def __init__(self) -> None:
        self._until = time.monotonic() + _SLICE

    async def yield_if_due(self) -> None:
        if time.monotonic() >= self._until:
            await asyncio.sleep(0)
            self._until = time.monotonic() + _SLICE


class Reflector:
    """Lists and watches one kind, and applies the results to the `Store`."""

    def __init__(self, informers: "Informers", kind: Kind[Object], optional: bool) -> None:
        self.kind = kind
        self.listed = asyncio.Event()
        self._informers = informers
        self._client, self._cluster = informers.client, informers.cluster
        self._optional = optional
        self._path = kind.path(informers.namespace)
        self._selector = {"fieldSelector": kind.field_selector} if kind.field_selector else {}
        self._version = ""
        """The resourceVersion to watch from, or an empty string if the kind must be listed first."""
        self._complete_to = -math.inf
        """The cache is known to have every change that was made before this time."""
        self._wanted_to = -math.inf
        """When `catch_up` was last called. Watches are kept short until `_complete_to` reaches this."""
        self._watching: asyncio.Timeout | None = None
        """A timeout around the running watch. It has no deadline until `catch_up` sets one to end it."""
        self._has_watched = False
        self._forbidden_since = math.inf
        """When the present run of 403 answers began."""

    async def catch_up(self) -> None:
        """Replace the current watch with short ones, and wait until one of them has ended on time."""
        asked = self._wanted_to = time.monotonic()
        if self._watching and not self._watching.expired():
            self._watching.reschedule(0)
        while self._complete_to < asked and self.kind not in self._cluster.unavailable:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    async def list(self) -> None:
        """List the kind into the store. If an optional kind cannot be listed, record why."""
        started = time.monotonic()
        try:
            await self._list_with_restarts()
        except ApiError as error:
            # A custom resource whose conversion webhook is down answers 500 for as long as that lasts.
            if not self._optional or error.code == 401 or self._server_may_be_starting(error):
                raise
            self._cluster.unavailable[self.kind] = _absent(self.kind) if error.code == 404 else error.message
            self._version = ""
            self._mark_recovered()
            if error.code in (403, 404):
                await self._drop_all_but(set())
        else:
            self._cluster.unavailable.pop(self.kind, None)
            self._complete_to = started
        self._informers.stale_kinds.discard(self.kind)
        self.listed.set()

    async def _list_with_restarts(self) -> None:
        for restarts_left in reversed(range(_LIST_RESTARTS + 1)):
            try:
                return await self._list_pages()
            except ApiError as error:
                if error.code != 410 or not restarts_left:
                    raise
        return None

    async def _list_pages(self) -> None:
        """List the kind page by page into the store, and drop the cached objects that have gone."""
        self._informers.lists[self.kind] += 1
        table, seen, slicer = self._cluster.table(self.kind), set[Key](), _TimeSlicer()
        relist = bool(table)
        params = {"limit": str(self._informers.page_size), **self._selector}
        while True:
            # The first page of the first list keeps the client's default timeout, which is shorter.
            timeout = _LIST_TIMEOUT if self.listed.is_set() or "continue" in params else None
            body = await self._client.request("GET", self._path, None, params, timeout=timeout, limited=False)
            page = _page_from(self._client, body)
            for item in page.items or ():
                if relist:
                    meta = _read_versioned(item).metadata
                    known = table.get(key := key_of(meta.namespace, meta.name))
                    if known is None or known.version != meta.resource_version:
                        self._put(item)
                    seen.add(key)
                else:
                    self._put(item)
                await slicer.yield_if_due()
            if not page.metadata.continue_:
                break
            params["continue"] = page.metadata.continue_
        if relist:
            await self._drop_all_but(seen)
        self._version = page.metadata.resource_version

    async def _drop_all_but(self, keep: set[Key]) -> None:
        slicer = _TimeSlicer()
        # Informers for other namespaces may share the store.
        prefix = f"{self._informers.namespace}/" if self._informers.namespace and self.kind.namespaced else ""
        for index, key in enumerate(tuple(self._cluster.table(self.kind))):
            if key not in keep and key.startswith(prefix):
                self._cluster.remove(self.kind, key)
            elif index % 256:
                continue  # Keeping an object is cheap, so read the clock only now and then.
            await slicer.yield_if_due()

    def _put(self, item: msgspec.Raw) -> str:
        """Store one object and return its resourceVersion. If it is undecodable, keep the cached one."""
        try:
            # Decode a copy, because a `Raw` field in the object would keep the whole page in memory.
            record = self.kind.decode(bytes(item))
        except Undecodable as error:
            self._informers.undecodable[self.kind] += 1
            self._informers.report(error)
            return _read_versioned(item).metadata.resource_version
        self._cluster.put(self.kind, record)
        return record.version

    async def run(self) -> None:
        """List and watch for ever, retrying after failures."""
        failures = 0
        while True:
            started = time.monotonic()
            try:
                if not self._version:
                    await self.list()
                if self.kind in self._cluster.unavailable:
                    await asyncio.sleep(self._informers.absent_retry)
                else:
                    await self._watch()
                    # A server that ends every watch at once must not make us spin.
                    await asyncio.sleep(max(0.0, started + 0.2 - time.monotonic()))
                failures = 0
            except RequestFailed as error:
                if self._is_fatal(error):
                    raise
                # A watch that lasted for a while before it failed starts the back-off afresh.
                failures = 1 if time.monotonic() - started > 2 * _LONGEST_BACKOFF else failures + 1
                await self._recover(error, failures)

    def _is_fatal(self, error: RequestFailed) -> bool:
        """Return whether to give up. An error before anything has worked is most likely a setup mistake."""
        if isinstance(error, ApiError):
            has_worked = self.listed.is_set() if self._optional else self._has_watched
            return error.code in (400, 401, 403, 404) and not has_worked
        return not self._informers.reached

    def _server_may_be_starting(self, error: ApiError) -> bool:
        """Return whether this is a new 403 for a kind that we were allowed to watch before.

        An API server that has just restarted forbids everything until it has loaded its RBAC rules.
        """
        if error.code != 403 or not self._has_watched:
            return False
        self._forbidden_since = min(self._forbidden_since, time.monotonic())
        return time.monotonic() < self._forbidden_since + _FORBIDDEN_GRACE

    async def _recover(self, error: RequestFailed, failures: int) -> None:
        """Mark the kind stale, decide whether it must be listed again, and wait before the retry."""
        self._informers.stale_kinds.add(self.kind)
        self._informers.failing_since.setdefault(self.kind, time.monotonic())
        delay = exponential_backoff(failures, first=0.05, longest=_LONGEST_BACKOFF) * random.uniform(0.5, 1)
        if isinstance(error, ApiError):
            delay = max(delay, error.retry_after or 0)
            if error.code == 410 or "ResourceVersionTooLarge" in error.causes:
                self._version = ""
            elif (
                self._optional
                and (error.code in (403, 404) or failures > _LIST_RESTARTS)
                and not self._server_may_be_starting(error)
            ):
                # If the kind can be listed but not watched, fall back to listing it again and again.
                self._version = ""
                self._informers.stale_kinds.discard(self.kind)
                self._mark_recovered()
                delay = self._informers.absent_retry if error.code == 403 else delay
        log.warning("watch interrupted", extra={"kind": self.kind.name, "error": str(error)})
        await asyncio.sleep(delay)

    async def _watch(self) -> None:
        """Run one watch, which `catch_up` may cut short. If it ends on time, advance `_complete_to`."""
        started, seconds = time.monotonic(), _SHORTEST_WATCH
        if self._complete_to >= self._wanted_to:
            seconds = max(_SHORTEST_WATCH, round(self._informers.watch_seconds * random.uniform(1, 1.5)))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as self._watching:
                    await self._watch_for(seconds)
                # A watch that ended far too early or too late may not have delivered every change.
                if seconds / 2 < time.monotonic() - started < seconds + _LATE:
                    self._complete_to = started
        finally:
            self._watching = None

    async def _watch_for(self, seconds: int) -> None:
        params = {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
        params |= {"resourceVersion": self._version, **self._selector}
        async with self._client.stream(self._path, params, silence=seconds + 5) as chunks:
            self._informers.stale_kinds.discard(self.kind)
            self._has_watched, self._forbidden_since = True, math.inf
            # A watch can open and then fail at once, every time. So count the kind as recovered only once its
            # watch has stayed open for a while.
            recovery = asyncio.get_running_loop().call_later(_SHORTEST_WATCH, self._mark_recovered)
            try:
                await self._apply_stream(chunks)
            finally:
                recovery.cancel()
            self._mark_recovered()

    def _mark_recovered(self) -> None:
        self._informers.failing_since.pop(self.kind, None)

    async def _apply_stream(self, chunks: AsyncIterator[bytes]) -> None:
        partial, slicer = b"", _TimeSlicer()
        async for chunk in chunks:
            *lines, partial = (partial + chunk).split(b"\n")
            for line in lines:
                if line:
                    self._apply(line)
                    await slicer.yield_if_due()

    def _apply(self, line: bytes) -> None:
        try:
            event = _read_event(line)
        except (msgspec.MsgspecError, ValueError):
            raise Unreachable(f"the watch of {self.kind.plural} was garbled") from None
        if event.type in ("ADDED", "MODIFIED"):
            self._version = self._put(event.object)
        elif event.type == "ERROR":
            raise ApiError(0, event.object, f"WATCH {self._path}")
        else:
            meta = _read_versioned(event.object).metadata
            key = key_of(meta.namespace, meta.name)
            if event.type == "DELETED" and key in self._cluster.table(self.kind):
                self._cluster.remove(self.kind, key)
            self._version = meta.resource_version


class Informers:
    """The reflectors of several kinds. `run()` keeps `cluster` up to date until it is cancelled.

    An optional kind that cannot be listed is recorded in `cluster.unavailable`, and tried again later. If
    `namespace` is set, namespaced kinds are read only there. `run()` raises `CannotRun` if the server is
    unreachable or refuses us at the start. Later failures are retried for ever.
    """

    def __init__(
        self,
        client: Client,
        cluster: Store,
        kinds: Iterable[Kind[Any]],
        optional: Iterable[Kind[Any]] = (),
        *,
        namespace: str = "",
        report: Report = _log_undecodable,
        page_size: int = PAGE_SIZE,
        watch_seconds: float = WATCH_SECONDS,
        absent_retry: float = _ABSENT_RETRY,
    ) -> None:
        self.client, self.cluster, self.namespace, self.report = client, cluster, namespace, report
        self.page_size, self.watch_seconds, self.absent_retry = page_size, watch_seconds, absent_retry
        self.synced = asyncio.Event()
        """Set once every kind has been listed."""
        self.lists: Counter[Kind[Any]] = Counter()
        self.undecodable: Counter[Kind[Any]] = Counter()
        required = dict.fromkeys(kinds)
        every = {**required, **dict.fromkeys(optional)}
        self.kinds = tuple(every)
        self.stale_kinds = set(every)
        """The kinds that have not been listed yet, or whose watch is broken at this moment."""
        self.failing_since: dict[Kind[Any], float] = {}
        """When each kind began to fail, on the monotonic clock. It is removed once a watch stays open."""
        self._reflectors = {kind: Reflector(self, kind, optional=kind not in required) for kind in every}

    @property
    def healthy(self) -> bool:
        """Whether every kind has been listed, and no watch is broken."""
        return not self.stale_kinds

    @property
    def reached(self) -> bool:
        """Whether the API server has answered any request."""
        return any(code for _, code in self.client.answers)

    def failing_for(self, kinds: Iterable[Kind[Any]]) -> float:
        """Return the longest time, in seconds, for which the watch of one of these kinds has been failing."""
        now = time.monotonic()
        return max((now - self.failing_since.get(kind, now) for kind in kinds), default=0.0)

    def has_synced(self, kinds: Iterable[Kind[Any]]) -> bool:
        """Return whether each of these kinds has been listed once."""
        return all(self._reflectors[kind].listed.is_set() for kind in kinds)

    async def wait_for_sync(self, kinds: Iterable[Kind[Any]]) -> None:
        """Wait until each of these kinds has been listed once."""
        for kind in kinds:
            await self._reflectors[kind].listed.wait()

    async def catch_up(self, kinds: Iterable[Kind[Any]]) -> None:
        """Wait until the cache shows every change to these kinds from before this call.

        That takes about a second. A new leader needs it, because its watches may be lagging, or may have died
        unnoticed, at the moment when the old leader stops.
        """
        await run_together(*(self._reflectors[kind].catch_up() for kind in kinds))

    async def list_once(self) -> None:
        """List every kind, without watching."""
        await run_together(*(reflector.list() for reflector in self._reflectors.values()))

    async def run(self) -> None:
        """List and watch every kind until cancelled."""
        await run_together(self._announce_sync(), *(each.run() for each in self._reflectors.values()))

    async def _announce_sync(self) -> None:
        await self.wait_for_sync(self._reflectors)
        self.synced.set()


async def load(
    client: Client,
    cluster: Store,
    kinds: Iterable[Kind[Any]],
    optional: Iterable[Kind[Any]] = (),
    *,
    namespace: str = "",
    report: Report = _log_undecodable,
) -> None:
    """List each kind once, without watching. The arguments are those of `Informers`."""
    await Informers(client, cluster, kinds, optional, namespace=namespace, report=report).list_once()


def unreadable_kinds(cluster: Store) -> dict[Kind[Any], str]:
    """Return why each optional kind could not be listed, except for those that the server lacks."""
    return {kind: why for kind, why in cluster.unavailable.items() if why != _absent(kind)}


def _absent(kind: Kind[Any]) -> str:
    return f"the server has no {kind.plural}"


async def list_from_server_cache(client: Client, kind: Kind[R]) -> list[R]:
    """Return the readable objects of a kind in every namespace, in one request that spares etcd.

    The answer comes from the API server's watch cache, so it can be a little out of date.
    """
    params = {"resourceVersion": "0", "fieldSelector": kind.field_selector}
    page = _page_from(
        client, await client.request("GET", kind.path(), None, params, limited=False, retries=0)
    )
    objects = []
    for item in page.items or ():
        with suppress(Undecodable):
            objects.append(kind.decode(bytes(item)))
    return objects
