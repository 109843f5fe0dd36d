"""One process that acts as the kubelet of every Node in a sandbox, whoever created the Node.

Run it as `python -m everynode.sandbox.kubelets KUBECONFIG`.
"""

import asyncio
import contextlib
import ipaddress
import itertools
import logging
import math
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from everynode.cache.store import Store
from everynode.kube.client import STRATEGIC_PATCH, ApiError, Client, RequestFailed, connect
from everynode.kube.informer import Informers
from everynode.kube.tasks import run_together
from everynode.model.events import EVENT
from everynode.model.nodes import NODE, Node
from everynode.model.records import Json, Key
from everynode.model.times import Instant
from everynode.runtime.workqueue import WorkQueue
from everynode.sandbox import node_status, pod_status, settings
from everynode.sandbox.node_status import delay, is_set
from everynode.sandbox.pod_events import warning_events
from everynode.sandbox.pod_status import BOUND_POD, BoundPod
from everynode.sandbox.restarts import ContainerRun

log = logging.getLogger(__name__)

_WORKERS = 16
_ORPHAN_SECONDS = 5.0
"""How long a pod may be bound to a node that does not exist before it is deleted."""
_FIRST_ADDRESS = ipaddress.ip_address("10.128.0.1")


class _SyncQueue(WorkQueue[Key]):
    """A queue of nodes or pods to sync. Every write has a precondition, so an extra sync is harmless."""

    def __init__(self, sync: Callable[[Key], Awaitable[None]]) -> None:
        super().__init__(max_backoff=2.0)
        self._sync = sync

    def is_due(self, when: Instant, key: Key) -> bool:
        """Return whether the time `when` has come. If it has not, queue the key again for that time."""
        remaining = when - time.time()
        if 0 < remaining < math.inf:
            self.add_after(key, remaining)
        return remaining <= 0

    async def work(self) -> None:
        while True:
            key = await self.get()
            try:
                await self._sync(key)
                self.forget(key)
            except RequestFailed as error:
                # After a 404 or a 409, the watch brings a newer version and queues the key again.
                if not (isinstance(error, ApiError) and error.code in (404, 409)):
                    log.warning("%s: %s", key, error)
                    self.retry(key)
            except ValueError as error:
                log.error("%s is left as it is: %s", key, error)
            finally:
                self.done(key)


@dataclass(slots=True)
class _PodRuntime:
    """What a kubelet remembers about a pod that the pod's API object does not show."""

    address: str
    orphaned_from: Instant
    admitted: Instant | None = None
    rejection: Json | None = None
    stop_requested: Instant | None = None
    run: ContainerRun | None = None
    """The latest run of its crashing containers, if they run between their crashes."""


class Kubelets:
    """Watches nodes and bound pods, and writes the statuses that real kubelets would write."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._cluster = cluster = Store()
        self._pods = cluster.table(BOUND_POD)
        self._pods_on = cluster.index(BOUND_POD, lambda pod: pod.node)
        self._runtimes: dict[str, _PodRuntime] = {}
        self._first_seen: dict[str, Instant] = {}
        self._addresses = (str(_FIRST_ADDRESS + offset) for offset in itertools.count())
        self._node_queue = _SyncQueue(self._sync_node)
        self._pod_queue = _SyncQueue(self._sync_pod)
        cluster.subscribe(NODE, self._node_changed)
        cluster.subscribe(BOUND_POD, self._pod_changed)

    async def run(self) -> None:
        workers = [queue.work() for queue in (self._node_queue, self._pod_queue) for _ in range(_WORKERS)]
        await run_together(Informers(self._client, self._cluster, (NODE, BOUND_POD)).run(), *workers)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new is not None:
            self._first_seen.setdefault(new.name, time.time())
            self._node_queue.add(new.name)
            if old is None or old.annotations != new.annotations:
                for pod in self._pods_on[new.name]:
                    self._admit(pod)
        elif old is not None:
            del self._first_seen[old.name]
            for pod in self._pods_on[old.name]:
                self._runtimes[pod.uid].orphaned_from = time.time()
                self._pod_queue.add(pod.key)

    def _pod_changed(self, old: BoundPod | None, new: BoundPod | None) -> None:
        if new is not None:
            if old is None:
                self._runtimes[new.uid] = _PodRuntime(next(self._addresses), time.time() + _ORPHAN_SECONDS)
            self._admit(new)
        elif old is not None:
            del self._runtimes[old.uid]

    def _admit(self, pod: BoundPod) -> None:
        """Queue a pod for a sync, and admit or reject it if that has not been decided yet.

        The decision is made here, so that pods get a node's room in the order in which they were bound.
        """
        self._pod_queue.add(pod.key)
        runtime, node = self._runtimes[pod.uid], self._cluster.nodes.get(pod.node)
        if pod.deleted is not None and runtime.stop_requested is None:
            runtime.stop_requested = time.time()
        if runtime.admitted or runtime.rejection or not pod.active or node is None:
            return
        if is_set(node, settings.DEAD) or is_set(node, settings.IGNORE):
            return
        if not is_set(pod, settings.IGNORE):
            running = [
                other.requirements
                for other in self._pods_on[pod.node]
                if self._runtimes[other.uid].admitted and not other.terminal
            ]
            runtime.rejection = pod_status.rejection(pod.requirements, running, node_status.allocatable(node))
        if runtime.rejection is None:
            runtime.admitted = time.time()

    async def _sync_node(self, name: Key) -> None:
        """Bring a node's Ready condition up to date, or if that is right, its taints."""
        node = self._cluster.nodes.get(name)
        if node is None or is_set(node, settings.IGNORE):
            return
        if is_set(node, settings.DEAD):
            ready = "Unknown"
        else:
            ready = str(
                self._node_queue.is_due(self._first_seen[name] + delay(node, settings.READY_AFTER), name)
            )
        if patch := node_status.status_patch(node, ready, time.time()):
            await self._patch(NODE.path(name=name, subresource="status"), patch)
        elif patch := node_status.taints_patch(node, ready, time.time()):
            await self._patch(NODE.path(name=name), patch)

    async def _sync_pod(self, key: Key) -> None:
        """Make the one change, if any, that a pod needs next."""
        pod = self._pods.get(key)
        if pod is None or is_set(pod, settings.IGNORE):
            return
        runtime, node = self._runtimes[pod.uid], self._cluster.nodes.get(pod.node)
        if node is None:
            due = self._pod_queue.is_due(runtime.orphaned_from, key)
            # The watch of nodes may be behind that of pods.
            if due and await self._client.get(NODE, "", pod.node) is None:
                await self._terminate(pod, runtime, pod_status.FAILED)
        elif is_set(node, settings.IGNORE):
            return
        elif is_set(node, settings.DEAD):
            if pod.ready:
                await self._write_status(pod, pod_status.unreachable_status(time.time()))
        elif runtime.rejection and not pod.terminal:
            await self._write_status(pod, runtime.rejection)
        elif runtime.stop_requested:
            runs = runtime.admitted and not pod.terminal
            stopping = min(delay(pod, settings.STOP_AFTER), pod.grace_period) if runs else 0
            if self._pod_queue.is_due(runtime.stop_requested + stopping, key):
                await self._terminate(pod, runtime, pod_status.SUCCEEDED)
        elif runtime.admitted and not pod.terminal:
            await self._sync_containers(pod, runtime, runtime.admitted)

    async def _sync_containers(self, pod: BoundPod, runtime: _PodRuntime, admitted: Instant) -> None:
        """Report the stage that an admitted pod is in or, if that is reported, its next crash or restart."""
        runtime.run = (
            (runtime.run or ContainerRun(admitted)) if pod_status.runs_between_crashes(pod) else None
        )
        delay_over = self._pod_queue.is_due(admitted + delay(pod, settings.READY_AFTER), pod.key)
        stage = pod_status.desired_stage(pod, delay_over, runtime.run)
        if pod.started is None or stage != pod_status.reported_stage(pod):
            await self._write_stage(pod, runtime, stage)
        elif runtime.run:
            due = runtime.run.changes_at(delay(pod, settings.CRASH_AFTER))
            if self._pod_queue.is_due(due, pod.key):
                runtime.run = runtime.run.next_state(time.time())
                self._pod_queue.add(pod.key)

    async def _terminate(self, pod: BoundPod, runtime: _PodRuntime, final_stage: pod_status.Stage) -> None:
        """Delete a pod that has stopped. One with finalizers first gets its final phase."""
        if pod.finalizers and not pod.terminal:
            # A finalizer keeps the pod in the API, and its owner waits to see its final phase.
            await self._write_stage(pod, runtime, final_stage)
        elif pod_status.needs_final_delete(pod):
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid}}
            await self._client.request("DELETE", BOUND_POD.path(pod.namespace, pod.name), options)

    async def _write_stage(self, pod: BoundPod, runtime: _PodRuntime, stage: pod_status.Stage) -> None:
        await self._write_status(
            pod, pod_status.status(pod, stage, runtime.address, runtime.run, time.time())
        )

    async def _write_status(self, pod: BoundPod, status: Json) -> None:
        """Publish the warnings that go with a status, and then write it, so that its readers find them."""
        for event in warning_events(pod, status, time.time()):
            with contextlib.suppress(ApiError):  # it exists already, or its namespace is being deleted
                await self._client.request("POST", EVENT.path(pod.namespace), event)
        patch = {"metadata": {"resourceVersion": pod.version}, "status": status}
        await self._patch(BOUND_POD.path(pod.namespace, pod.name, "status"), patch)

    async def _patch(self, path: str, patch: Json) -> None:
        await self._client.request("PATCH", path, patch, content_type=STRATEGIC_PATCH)


async def _serve(kubeconfig: str) -> None:
    async with connect(kubeconfig) as client:
        await Kubelets(client).run()


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(_serve(sys.argv[1]))
