"""Runs the components in one process, with a shared cache, leader election and health checks.

A component is a controller that `--components` names, and each has its own Lease. Its `serve` runs on every
replica, and its `lead` for each term: an unbroken period in which this replica holds that Lease. A component
writes only while it leads, its watches work, and no operator has set the pause annotation on everynode's
Namespace.
"""

import asyncio
import functools
import importlib
import logging
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector

from everynode.cache.store import Store
from everynode.errors import CannotRun
from everynode.kube.client import Client
from everynode.kube.credentials import own_namespace
from everynode.kube.informer import Informers
from everynode.kube.lease import Election, Fitness, Leadership, Timings
from everynode.kube.server_version import server_version_warnings
from everynode.kube.tasks import run_together, run_until_first
from everynode.model.pods import POD
from everynode.model.records import Kind
from everynode.placement.reservation_cache import ReservationCache
from everynode.runtime.clock import SteadyClock
from everynode.runtime.component import Component, Context
from everynode.runtime.duplicate_releases import DuplicateReleases
from everynode.runtime.executor import Executor
from everynode.runtime.metrics import QUICK_BUCKETS, CoreCollector
from everynode.runtime.missing_metrics import MissingDaemonMetrics, host_among
from everynode.runtime.pause import Pause
from everynode.runtime.probes import serving_probes
from everynode.runtime.settings import Settings
from everynode.runtime.settings.flags import Address

log = logging.getLogger(__name__)

_TICK = 1.0
_RELEASE_TIMEOUT = 3.0
_LINGER_AFTER_CRASH = 2.0
"""After a crash, /healthz reports it for this many seconds before the process exits."""

Factories = Mapping[str, Callable[[Context], Component]]


class Crashed(Exception):
    """A task ended with an exception, which has been logged."""


def import_components(settings: Settings) -> Factories:
    """Import the class of each component that the settings ask for."""
    return {
        name: importlib.import_module(f"everynode.controllers.{name}.component").COMPONENT
        for name in settings.components
    }


def lease_name(component: str, settings: Settings) -> str:
    """Return the name of a component's Lease. Schedulers with different names have different Leases."""
    name = settings.common.scheduler_name
    return f"everynode-{component}" + (f"-{name}" if component == "scheduler" and name != "everynode" else "")


class Manager:
    """Builds and runs the components. `run()` ends when cancelled, or by raising `CannotRun` or `Crashed`."""

    def __init__(self, client: Client, settings: Settings, factories: Factories | None = None) -> None:
        factories, common = factories or import_components(settings), settings.common
        self.cluster = Store()
        self.metrics = CollectorRegistry()
        self.address: Address | None = None
        """The address of /healthz, /readyz and /metrics, once they are being served."""
        self._client, self._settings = client, settings
        self._namespace = common.namespace or own_namespace() or "kube-system"
        self._pause = Pause(self.cluster, self._namespace)
        self._reservations = functools.cache(
            lambda: ReservationCache(self.cluster, frozenset(common.temporary_taint))
        )
        self._clock = SteadyClock()
        self._crash = ""

        # A dry run must not take a Lease from the replicas that really act.
        self._election: Election | None = None
        self._leases = {lease_name(name, settings): name for name in factories}
        if common.leader_elect and not common.dry_run:
            timings = Timings(common.lease_duration, common.lease_renew_deadline, common.lease_retry)
            self._election = Election(
                client, self._namespace, self._leases, timings, settings.release, lambda: self._pause.on
            )

        self.components = {name: make(self._context(name)) for name, make in factories.items()}
        kinds = [kind for component in self.components.values() for kind in component.kinds]
        optional = [kind for component in self.components.values() for kind in component.optional_kinds]
        self._missing_metrics: MissingDaemonMetrics | None = None
        # These metrics have no Lease of their own, so they share the context of one of the components.
        if host := host_among(self.components):
            self._missing_metrics = MissingDaemonMetrics(self.components[host].context)
            optional += self._missing_metrics.optional_kinds
        self.informers: Informers = Informers(client, self.cluster, [*kinds, self._pause.kind], optional)

        contexts = [component.context for component in self.components.values()]
        self.metrics.register(CoreCollector(self.informers, list(dict.fromkeys(kinds + optional)), contexts))
        elected = {lease: self.components[name].context for lease, name in self._leases.items()}
        self._duplicates = DuplicateReleases(client, self.metrics, elected)
        ProcessCollector(registry=self.metrics)
        self._lag = Histogram(
            "everynode_loop_lag_seconds",
            "How late a timer fires, sampled each second.",
            buckets=QUICK_BUCKETS,
            registry=self.metrics,
        )

    def _context(self, name: str) -> Context:
        """Build the named component's `Context`, with its own executor and leadership."""
        common, election = self._settings.common, self._election
        lease = lease_name(name, self._settings)
        leadership = election.leadership(lease) if election else Leadership(needs_election=False)

        def cache_is_current() -> bool:
            stale = self.informers.stale_kinds
            return not stale or stale.isdisjoint(self._kinds_read_by(name))

        def why_not_write() -> str:
            if not leadership.leading:
                return "this replica does not lead"
            if self._pause.on:
                return "everynode is paused"
            return "" if cache_is_current() else "a watch is broken, so the cache may be behind"

        return Context(
            name=name,
            settings=self._settings,
            namespace=self._namespace,
            cluster=self.cluster,
            client=self._client,
            executor=Executor(self._client, name, why_not_write, dry_run=common.dry_run, qps=common.qps),
            leadership=leadership,
            metrics=self.metrics,
            shared_reservations=self._reservations,
            synced=lambda: self.informers.has_synced(self._kinds_read_by(name)),
            current=cache_is_current,
            paused=lambda: self._pause.on,
            now=self._clock.now,
        )

    def _kinds_read_by(self, name: str) -> tuple[Kind[Any], ...]:
        component = self.components[name]
        return (*component.kinds, *component.optional_kinds, self._pause.kind)

    def _fitness(self, lease: str) -> Fitness:
        """Return whether this replica can lead a component, judging only by the kinds that it reads."""
        name = self._leases[lease]
        failing_for = self.informers.failing_for(self._kinds_read_by(name))
        if failing_for >= self._settings.common.lease_renew_deadline:
            return Fitness.UNFIT
        current = self.components[name].context.current()
        return Fitness.HEALTHY if current and not failing_for else Fitness.IMPAIRED

    def unready(self) -> str:
        """Return why /readyz should fail, or an empty string."""
        if self._crash or not self.informers.synced.is_set():
            return self._crash or "the caches are not synced yet"
        waiting = [name for name, component in self.components.items() if not component.ready()]
        return f"not ready: {', '.join(waiting)}" if waiting else ""

    async def run(self) -> None:
        """Serve the health checks and metrics, and run the components until cancelled."""
        listen = self._settings.common.listen
        async with serving_probes(listen, lambda: self._crash, self.unready, self.metrics) as self.address:
            try:
                await self._run_tasks()
            except Crashed:
                await asyncio.sleep(_LINGER_AFTER_CRASH)
                raise

    async def _run_tasks(self) -> None:
        """Run the watches, the election and every component, and release the Leases at the end."""
        tasks: dict[str, Callable[[], Coroutine[Any, Any, None]]] = {
            "watches": self.informers.run,
            "election": self._run_election,
            "timers": self._tick,
            "start-up log": self._log_start,
        }
        if self._election:
            tasks["duplicate releases"] = self._duplicates.run
        if self._missing_metrics:
            tasks["missing daemons"] = functools.partial(
                self._lead_each_term, self._missing_metrics, quiet=True
            )
        for name, component in self.components.items():
            tasks[f"{name} (serving)"] = component.serve
            tasks[f"{name} (leading)"] = functools.partial(self._lead_each_term, component)
            tasks[f"{name} (events)"] = component.context.executor.recorder.run
        try:
            await run_together(*(self._supervise(name, task) for name, task in tasks.items()))
        finally:
            if self._election and self.informers.has_synced([self._pause.kind]):
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._election.release(), _RELEASE_TIMEOUT)

    async def _supervise(self, name: str, task: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a task. Pass on a `CannotRun`, and turn any other exception into `Crashed`."""
        try:
            await task()
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            if isinstance(cause, CannotRun):
                raise cause from None
            self._crash = f"the task {name} crashed: {cause!r}"
            log.exception("a task crashed", extra={"task": name})
            raise Crashed(self._crash) from error

    async def _run_election(self) -> None:
        await self._wait_for_namespace()
        if self._election:
            await self._election.run(self._fitness)

    async def _wait_for_namespace(self) -> None:
        """Wait until our own Namespace, which has the pause annotation, has been read. It must exist."""
        await self.informers.wait_for_sync([self._pause.kind])
        if not self.cluster.table(self._pause.kind):
            raise CannotRun(f"the namespace {self._namespace} does not exist; name another with --namespace")

    async def _log_start(self) -> None:
        await self._wait_for_namespace()
        await self.informers.synced.wait()
        started = {"components": list(self.components), "listen": self.address, "namespace": self._namespace}
        log.info("caches synced", extra=started | {"dryRun": self._settings.common.dry_run})
        for warning in await server_version_warnings(self._client):
            log.warning(warning)

    async def _lead_each_term(self, component: Component, quiet: bool = False) -> None:
        """Run `component.lead()` each time that this replica wins its Lease, until it loses it again."""
        context = component.context
        kinds = self._kinds_read_by(context.name)

        async def lead() -> None:
            if self._election:
                await self.informers.catch_up(kinds)
            await component.lead()
            await asyncio.Future()  # If `lead` returns, stay the leader until the Lease is lost.

        await self._wait_for_namespace()
        await self.informers.wait_for_sync(kinds)
        context.leadership.check_now()
        while True:
            await context.leadership.won()
            if not quiet:
                log.info("leading", extra={"component": context.name})
            await run_until_first(context.leadership.lost(), lead())
            if not quiet:
                log.warning("no longer leading", extra={"component": context.name})

    async def _tick(self) -> None:
        """Each second, measure the event loop's lag and expire assumed pods."""
        was_current = False
        while True:
            due = time.monotonic() + _TICK
            await asyncio.sleep(_TICK)
            lag = max(0.0, time.monotonic() - due)
            self._lag.observe(lag)
            # An assumed pod must keep its room until the pod watch has had a chance to show its binding.
            current = POD not in self.informers.stale_kinds
            if was_current and current and lag < _TICK:
                self.cluster.ledger.expire(self._clock.now())
            was_current = current
