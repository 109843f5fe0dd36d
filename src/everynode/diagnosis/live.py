"""Reads a live cluster: once for `check` and `explain`, and continuously for `wait`."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from everynode.cache.store import Store
from everynode.diagnosis.core.context import DIAGNOSIS_KINDS, DiagnosisContext
from everynode.diagnosis.core.findings import Assessment, Subject
from everynode.diagnosis.core.report import subjects_in
from everynode.diagnosis.core.selection import require_kind
from everynode.diagnosis.core.targets import find_target
from everynode.diagnosis.core.waiting import REQUIRED_KINDS, RolloutWait, Waited, WaitOutcome, WaitTargets
from everynode.errors import CannotRun
from everynode.kube.client import connect
from everynode.kube.informer import Informers
from everynode.kube.rbac_scope import informers_within_rights
from everynode.kube.server_version import server_version_warnings
from everynode.kube.tasks import run_together, run_until_first
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT, REPLICASET
from everynode.model.events import POD_WARNING, STATEFULSET_EVENT
from everynode.model.leases import GUARD_LEASE
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.policies import PRIORITY_CLASS, RESOURCE_QUOTA, SERVICE_ACCOUNT
from everynode.model.records import Kind, Object, Undecodable
from everynode.model.replicated import STATEFULSET
from everynode.model.webhooks import WEBHOOK_CONFIGURATION
from everynode.placement.reservation_cache import ROOM_KINDS, ReservationCache

T = TypeVar("T")

_EVERYWHERE = (*ROOM_KINDS, GUARD_LEASE)
"""The kinds to read in all namespaces, because a pod or daemon of any namespace uses a node's room."""
_FOR_DAEMONSETS = [
    kind
    for kind in DIAGNOSIS_KINDS
    if kind
    not in (DEPLOYMENT, REPLICASET, STATEFULSET, STATEFULSET_EVENT, WEBHOOK_CONFIGURATION, GUARD_LEASE)
]
_FOR_REPLICAS = [NODE, POD_WARNING, RESOURCE_QUOTA, SERVICE_ACCOUNT, PRIORITY_CLASS]
_EVIDENCE_KINDS: dict[str, Sequence[Kind[Object]]] = {
    DAEMONSET.name: _FOR_DAEMONSETS,
    DEPLOYMENT.name: _FOR_REPLICAS,
    STATEFULSET.name: [*_FOR_REPLICAS, STATEFULSET_EVENT],
}
"""For each kind of workload, the kinds that `wait` also watches if RBAC allows it."""
_POLL_INTERVAL = 0.2
_MIN_SYNC_TIMEOUT = 30.0
"""Seconds that the first lists may take, even if the user's timeout is shorter."""
_MAX_WARNINGS = 5


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, even if this thread already has an event loop, as in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)


async def read_cluster(
    cluster: Store, namespaces: Sequence[str], kubeconfig: str | Path | None, context: str | None
) -> tuple[list[str], str]:
    """List the cluster into `cluster`. Return any warnings, and the kubeconfig context's namespace."""
    skipped: list[Undecodable] = []
    async with connect(kubeconfig, context) as client:
        informer_sets, narrowed = await informers_within_rights(
            client, cluster, DIAGNOSIS_KINDS, namespaces, _EVERYWHERE, skipped.append
        )
        await run_together(*(informers.list_once() for informers in informer_sets))
        warnings = [*await server_version_warnings(client), *_warnings(cluster, skipped, narrowed)]
        return warnings, client.credentials.namespace


def _warnings(cluster: Store, skipped: list[Undecodable], narrowed: list[Kind[Any]]) -> list[str]:
    """Return notes on the objects that could not be decoded and the pods that could not be listed."""
    warnings = [f"Skipped an object that cannot be read: {error}" for error in skipped[:_MAX_WARNINGS]]
    if POD in narrowed and cluster.nodes:
        warnings.append(
            "Pods of other namespaces may not be listed, so nodes may have less room than is shown."
        )
    return warnings


@dataclass(frozen=True, slots=True)
class WaitTimes:
    """The values of `--timeout`, `--grace` and `--settle`, in seconds."""

    timeout: float
    grace: float
    settle: float


async def wait_for_rollouts(
    targets_in: Callable[[str], WaitTargets],
    times: WaitTimes,
    progress: Callable[[Assessment], None] | None,
    kubeconfig: str | Path | None,
    context: str | None,
) -> Waited:
    """Watch the cluster until the wait ends. `targets_in` is given the kubeconfig context's namespace."""
    watch = _RolloutWatch(times, progress)
    skipped: list[Undecodable] = []
    async with connect(kubeconfig, context) as client:
        targets = targets_in(client.credentials.namespace or "default")
        kinds = dict.fromkeys(
            kind for name in targets.kinds for kind in (*REQUIRED_KINDS[name], *_EVIDENCE_KINDS[name])
        )
        everywhere = _EVERYWHERE if DAEMONSET in kinds else ()
        try:
            async with asyncio.timeout(max(times.timeout, _MIN_SYNC_TIMEOUT)):
                informer_sets, narrowed = await informers_within_rights(
                    client, watch.cluster, kinds, targets.namespaces, everywhere, skipped.append
                )
                untested = await server_version_warnings(client)
        except TimeoutError:
            raise CannotRun(f"{client.credentials.server} did not answer in time") from None
        await run_until_first(watch.follow(targets, informer_sets), *(each.run() for each in informer_sets))
    waited = watch.result
    notes = (*untested, *_warnings(watch.cluster, skipped, narrowed), *waited.report.notes)
    return replace(waited, report=replace(waited.report, notes=notes))


class _RolloutWatch:
    """Passes the cache to a `RolloutWait` several times a second, and reports each change in progress."""

    result: Waited
    """Set by `follow`."""

    def __init__(self, times: WaitTimes, progress: Callable[[Assessment], None] | None) -> None:
        self.cluster = Store()
        self._reservations = ReservationCache(self.cluster)
        self._times, self._progress = times, progress
        self._began, self._began_monotonic = time.time(), time.monotonic()
        self._reported: dict[tuple[str, str], tuple[object, ...]] = {}

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began_monotonic

    async def follow(self, targets: WaitTargets, informer_sets: list[Informers]) -> None:
        """Return once the wait has passed, has failed or is out of time."""
        await self._await_sync(informer_sets)
        timeout, wait = self._times.timeout, RolloutWait(targets, self._times.grace)
        if not timeout:
            self._require(targets.named)
        while True:
            elapsed, up_to_date = self._elapsed, all(each.healthy for each in informer_sets)
            self.result = wait.observe(self._context(), elapsed, up_to_date=up_to_date)
            self._report_changes(self.result.report.workloads)
            if self.result.outcome is not WaitOutcome.TIMED_OUT or elapsed >= timeout:
                return
            # On a large cluster, judging takes at most a quarter of the time, so that the watches keep up.
            pause = max(_POLL_INTERVAL, 3 * (self._elapsed - elapsed))
            await asyncio.sleep(min(pause, timeout - elapsed))

    def _context(self) -> DiagnosisContext:
        settle = self._times.settle
        return DiagnosisContext(self._reservations, time.time(), wait_began=self._began, settle=settle)

    async def _await_sync(self, informer_sets: list[Informers]) -> None:
        try:
            async with asyncio.timeout(max(self._times.timeout - self._elapsed, _MIN_SYNC_TIMEOUT)):
                for informers in informer_sets:
                    await informers.synced.wait()
        except TimeoutError:
            raise CannotRun("the cluster could not be read before the timeout") from None

    def _require(self, subjects: Sequence[Subject]) -> None:
        """Raise `CannotRun` unless these workloads exist. Without a timeout, they have no time to appear."""
        context = self._context()
        known = subjects_in(context)
        for subject in subjects:
            require_kind(context, subject, known)
            find_target(subject, known)

    def _report_changes(self, workloads: Sequence[Assessment]) -> None:
        for each in workloads:
            state = (
                each.desired,
                each.available,
                each.updated,
                each.waiting_for,
                each.rolled_out,
                each.verdict,
            )
            if self._progress is not None and self._reported.get((each.kind, each.key)) != state:
                self._reported[each.kind, each.key] = state
                self._progress(each)
