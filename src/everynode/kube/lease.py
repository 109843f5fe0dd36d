"""Leader election, with one Lease for each component.

No component has two leaders, and replicas that run different components do not block each other. A "term" is
the time for which one replica leads without a break.

Components that run in one process share a cache, so they should have the same leader. Each replica therefore
tries the Leases in order of name, and records in each Lease that it holds the names of the others that it
wants. A replica does not take a Lease that the holder of an earlier one wants.
"""

import asyncio
import logging
import math
import random
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

import msgspec

from everynode.kube.client import ApiError, Client, RequestFailed
from everynode.model.leases import RELEASE
from everynode.model.pause import HOLDER_STATE, holder_state
from everynode.model.records import Json

log = logging.getLogger(__name__)

CANDIDACY = "everynode.io/candidate-for"
"""An annotation on a Lease: the names of all the Leases that its holder wants, separated by commas."""
_SHORTEST_WAIT = 0.1
_RELEASED: Json = {"holderIdentity": "", "leaseDurationSeconds": 1}


class Fitness(Enum):
    """Whether a replica is able to do the job that a Lease stands for."""

    HEALTHY = auto()
    """It may take the Lease."""
    IMPAIRED = auto()
    """It may keep the Lease if it holds it, but may not take it."""
    UNFIT = auto()
    """It must give the Lease up."""


@dataclass(frozen=True, slots=True)
class Timings:
    """The values of --lease-duration, --lease-renew-deadline and --lease-retry, in seconds."""

    duration: float = 15.0
    renew_deadline: float = 10.0
    retry: float = 2.0


def elapsed() -> float:
    """Return the time on a monotonic clock that, on Linux, also runs while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Leadership:
    """Whether this replica leads one component. Without an election, it always does."""

    def __init__(self, *, needs_election: bool, check_now: Callable[[], None] = lambda: None) -> None:
        self.address = ""
        """Where this replica listens. It is published in the Lease at the next renewal."""
        self.leader_address = ""
        """The `address` of the leader, if that is another replica and it has published one."""
        self.check_now = check_now
        """Call this to have the Lease checked at once, for example when the leader stops answering."""
        self._until = -math.inf if needs_election else math.inf
        """When the current term ends, on the `elapsed` clock."""
        self._changed = asyncio.Event()

    @property
    def leading(self) -> bool:
        """Whether this replica leads now. It reads the clock, so it is right even after a freeze."""
        return elapsed() < self._until

    async def won(self) -> None:
        """Wait until this replica leads."""
        while not self.leading:
            await self._changed.wait()

    async def lost(self) -> None:
        """Wait until the current term ends, even if another term has begun by the time this task runs."""
        while self.leading:
            changed = self._changed
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._until - elapsed(), 3600)):
                    await changed.wait()
            if changed.is_set():
                return

    def extend(self, until: float) -> None:
        """Set when the term ends, on the `elapsed` clock. A time in the past ends it now."""
        was_leading, self._until = self.leading, until
        if was_leading != self.leading:
            self._changed.set()
            self._changed = asyncio.Event()


class LeaseLock:
    """One Lease as we last read or wrote it, and our `Leadership` of it."""

    def __init__(self, name: str, check_now: Callable[[], None]) -> None:
        self.name = name
        self.leadership = Leadership(needs_election=True, check_now=check_now)
        self.lease: Json | None = None
        self._seen_changing = -math.inf

    def observe(self, lease: Json | None) -> None:
        """Store the Lease as it was just read or written, and note the time if its spec has changed."""
        # Expiry is measured on our own clock from the last change that we saw: other clocks may be wrong.
        if lease and (not self.lease or lease.get("spec") != self.lease.get("spec")):
            self._seen_changing = elapsed()
        self.lease = lease

    @property
    def spec(self) -> Json:
        return (self.lease or {}).get("spec") or {}

    @property
    def holder(self) -> str:
        return str(self.spec.get("holderIdentity") or "").partition("@")[0]

    @property
    def holder_address(self) -> str:
        return str(self.spec.get("holderIdentity") or "").partition("@")[2]

    @property
    def holder_wants(self) -> list[str]:
        """The names of the Leases that the holder is a candidate for."""
        annotations = (self.lease or {}).get("metadata", {}).get("annotations") or {}
        return str(annotations.get(CANDIDACY, "")).split(",")

    @property
    def vacant(self) -> bool:
        """Whether the Lease has no holder, or has not changed for its whole duration."""
        return not self.holder or elapsed() >= self._seen_changing + self.spec.get("leaseDurationSeconds", 0)


class Election:
    """One replica's part in the election for the named Leases.

    `run()` takes and renews them until it is cancelled. Call `release()` afterwards, so that another replica
    need not wait for them to expire. Each Lease that this replica holds records `release_name`, and whether
    the replica is `paused`.
    """

    def __init__(
        self,
        client: Client,
        namespace: str,
        names: Iterable[str],
        timings: Timings,
        release_name: str = "",
        paused: Callable[[], bool] = lambda: False,
    ) -> None:
        self.identity = f"{socket.gethostname()}_{secrets.token_hex(6)}"
        self._client, self._timings, self._release_name = client, timings, release_name
        self._path = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._paused = paused
        self._check_requested = asyncio.Event()
        self._locks = {name: LeaseLock(name, self._check_requested.set) for name in sorted(names)}
        self._candidate_for: list[str] = []
        """The Leases that this replica is fit to take or keep in this round."""

    def leadership(self, name: str) -> Leadership:
        return self._locks[name].leadership

    async def run(self, fitness: Callable[[str], Fitness] = lambda _: Fitness.HEALTHY) -> None:
        """Take, renew and give up Leases for ever. `fitness` is asked about each Lease in every round."""
        has_worked = False
        while True:
            self._check_requested.clear()
            try:
                await self._round({name: fitness(name) for name in self._locks})
                has_worked = True
            except RequestFailed as error:
                code = error.code if isinstance(error, ApiError) else 0
                if code in (403, 404, 422) and not has_worked:
                    raise
                if code != 409:
                    log.warning("could not reach the Lease", extra={"error": str(error)})
            await self._wait_for_next_round()

    async def _wait_for_next_round(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._timings.retry * random.uniform(0.8, 1)):
                await asyncio.sleep(_SHORTEST_WAIT)
                await self._check_requested.wait()

    async def release(self) -> None:
        """Give up every Lease. Call this only after the last write. If it fails, the Leases just expire."""
        for lock in self._locks.values():
            lock.leadership.extend(-math.inf)
        with suppress(RequestFailed):
            # In reverse order, so that the replica that gets the first Lease finds the others free.
            for lock in reversed(self._locks.values()):
                await self._read(lock)
                if lock.holder == self.identity:
                    await self._write(lock, _RELEASED)

    async def _round(self, fitness: Mapping[str, Fitness]) -> None:
        """Renew, take or give up each Lease, in order of name."""
        self._candidate_for = [
            name
            for name, lock in self._locks.items()
            if fitness[name] is Fitness.HEALTHY
            or (fitness[name] is Fitness.IMPAIRED and lock.holder == self.identity)
        ]
        # The Leases that the holder of an earlier Lease wants. We do not take these, and give up any we hold.
        left_to_others: set[str] = set()
        for name, lock in self._locks.items():
            wanted = name in self._candidate_for and name not in left_to_others
            if wanted and lock.holder == self.identity and await self._renew(lock):
                continue
            await self._read(lock)
            ours = lock.holder == self.identity
            if wanted and (ours or (lock.vacant and fitness[name] is Fitness.HEALTHY)):
                await self._hold(lock)
                continue
            if ours:
                await self._step_down(lock, fitness[name])
                continue
            lock.leadership.extend(-math.inf)
            lock.leadership.leader_address = "" if lock.vacant else lock.holder_address
            if not lock.vacant:
                left_to_others.update(lock.holder_wants)

    async def _step_down(self, lock: LeaseLock, fitness: Fitness) -> None:
        """Stop leading, and release the Lease once none of our writes is likely to be in flight.

        An unfit leader releases it at once, because its writes have been blocked since its watch broke. Any
        other leader releases it in the next round.
        """
        may_be_writing = lock.leadership.leading and fitness is not Fitness.UNFIT
        lock.leadership.extend(-math.inf)
        if not may_be_writing:
            await self._write(lock, _RELEASED)
            unfit = fitness is Fitness.UNFIT
            why = "a watch that it needs stays broken" if unfit else "another replica leads the related ones"
            log.warning("gave up a Lease", extra={"lease": lock.name, "why": why})

    async def _renew(self, lock: LeaseLock) -> bool:
        """Renew a Lease without reading it first. Return False if it was changed or deleted meanwhile."""
        try:
            await self._hold(lock)
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return False
        return True

    async def _hold(self, lock: LeaseLock) -> None:
        """Take or renew the Lease, with the resourceVersion that we last saw as the precondition."""
        leadership, started = lock.leadership, elapsed()
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec: Json = {
            "holderIdentity": f"{self.identity}@{leadership.address}"
            if leadership.address
            else self.identity,
            "leaseDurationSeconds": math.ceil(self._timings.duration),
            "renewTime": stamp,
        }
        if lock.holder != self.identity:
            spec |= {"acquireTime": stamp, "leaseTransitions": lock.spec.get("leaseTransitions", -1) + 1}
        await self._write(lock, spec)
        leadership.leader_address = ""
        # The term counts from before the request, so it ends before any other replica sees the Lease expire.
        leadership.extend(started + self._timings.renew_deadline)

    async def _read(self, lock: LeaseLock) -> None:
        """Read the Lease from the API server into `lock`."""
        try:
            lock.observe(await self._request("GET", f"{self._path}/{lock.name}"))
        except ApiError as error:
            if error.code != 404:
                raise
            # If another replica held the deleted Lease, its term is still running, so keep waiting for it.
            if lock.holder == self.identity or lock.vacant:
                lock.observe(None)

    async def _write(self, lock: LeaseLock, spec: Json) -> None:
        """Create or update the Lease with these fields of its spec, and with our annotations."""
        metadata = dict((lock.lease or {}).get("metadata") or {"name": lock.name})
        ours = {CANDIDACY: ",".join(self._candidate_for), RELEASE: self._release_name}
        ours[HOLDER_STATE] = holder_state(self.identity, self._paused())
        metadata["annotations"] = {**metadata.get("annotations", {}), **ours}
        body = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
        method, path = ("PUT", f"{self._path}/{lock.name}") if lock.lease else ("POST", self._path)
        lock.observe(await self._request(method, path, body | {"spec": lock.spec | spec}))

    async def _request(self, method: str, path: str, body: Json | None = None) -> Json:
        timeout = self._timings.renew_deadline / 2
        answer = await self._client.request(method, path, body, timeout=timeout, limited=False, retries=0)
        lease: Json = msgspec.json.decode(answer)
        return lease
