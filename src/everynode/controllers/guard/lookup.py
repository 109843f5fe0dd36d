"""Finds the pod and the node that a review names.

A review is the API server's request that the guard admit or refuse one pod binding. The scheduler's view of
the pod and the node can be newer than our cache, so this module may wait briefly for the watch, or read them
from the API server, within the review's deadline. The ledger is the list of admitted bindings that the watch
has not shown yet, and only the leading replica has all of them.

`Lookup.find` stops as soon as the cache is healthy and agrees with the scheduler's choice of node:

1. Wait a moment for the watch to catch up.
2. Read the pod if the cache lacks it. If that fails, a "placeholder" of unknown size stands in for it.
3. Read the node and its pods. If that fails too, use the cache and mark the evidence as `unverified`.

The node with its pods is called a `view`. It is `exact` if it is sure to include the whole ledger.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

import msgspec

from everynode.controllers.guard.core.node_view import ReviewedNode, could_be_scheduled, placeholder_for
from everynode.controllers.guard.core.policies import GuardPolicies
from everynode.kube.client import ApiError, RequestFailed
from everynode.model.admission_review import Binding
from everynode.model.nodes import NODE, Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Undecodable
from everynode.runtime.component import Context

READS_PER_SECOND = 100
_WATCH_GRACE = 0.03
"""A healthy watch usually shows a change this soon after the scheduler's does, which saves a read."""
_POLL = 0.01
_READ_TIMEOUT = 1.0
"""Seconds.

The client takes the timeout of a longer request for a dead connection, and restarts every watch.
"""
_SHARED_FOR = 0.25
"""The reviews that arrive within this time of each other share one read of their node."""


class NoSuchObject(Exception):
    """The API server has no such pod or node, so the binding cannot matter."""


class Evidence(NamedTuple):
    """The pod and the node by which a binding is judged."""

    pod: Pod
    """A placeholder if the pod could not be found in time."""
    view: ReviewedNode | None
    """None if the node could not be found in time."""
    unverified: bool = False
    """True if the cache is stale or contradicted, and no read of the node came in time."""
    unreadable: bool = False
    """True if that read has failed, and is not just slow or waiting for its turn."""


class _NodeRead(NamedTuple):
    node: Node
    pods: list[Pod]


class _ReadFailure(Enum):
    NOT_FOUND = "not found"
    ERROR = "error"


class _PodList(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


class Lookup:
    """Uses the cache where it can, and reads from the API server where the cache is stale or contradicted.

    What it reads never enters the cache, where it could overtake the watch.
    """

    def __init__(self, context: Context, policies: GuardPolicies) -> None:
        self.has_ledger = False
        """True while this replica leads, and its cache has caught up with what the last leader admitted."""
        self._context, self._cluster, self._policies = context, context.cluster, policies
        self._read_times: deque[float] = deque(maxlen=READS_PER_SECOND)
        self._node_reads: dict[str, tuple[float, asyncio.Task[_NodeRead | _ReadFailure]]] = {}
        """By node, the start time and the task of a recent read, which reviews share."""

    def in_cache(self, binding: Binding, fresh_pod: Pod | None = None) -> Evidence:
        """Return what the cache says, however stale that may be."""
        node = self._cluster.nodes.get(binding.node)
        exact = self.has_ledger and self._context.leadership.leading and self._context.current()
        pod = self._cached_pod(binding) or fresh_pod or placeholder_for(binding)
        return Evidence(pod, ReviewedNode(node, self._cluster, exact) if node else None)

    async def find(self, binding: Binding, deadline: float) -> Evidence:
        """Return the best evidence that can be had by the deadline, or raise `NoSuchObject`.

        Usually the cache is enough, and nothing is awaited.
        """
        grace_ends = min(deadline, time.monotonic() + _WATCH_GRACE)
        while time.monotonic() < grace_ends:
            if self._cache_suffices(binding) or not self._context.current():
                break
            await asyncio.sleep(_POLL)
        pod = self._cached_pod(binding) or await self._read_pod(binding, deadline)
        evidence = self.in_cache(binding, pod)
        if self._can_trust(evidence):
            return evidence
        read = self._start_node_read(binding.node)
        if read is not None:
            await asyncio.wait([read], timeout=max(0.0, deadline - time.monotonic()))
        evidence = self.in_cache(binding, pod)
        if self._can_trust(evidence):
            return evidence
        return self._with_read(evidence, read.result() if read and read.done() else None)

    def _with_read(self, cached: Evidence, result: _NodeRead | _ReadFailure | None) -> Evidence:
        """Return the evidence of a read, or else that of the cache, which still knows of our own bindings."""
        if result is _ReadFailure.NOT_FOUND:
            raise NoSuchObject
        if not isinstance(result, _NodeRead):
            view = cached.view and ReviewedNode(cached.view.node, self._cluster, exact=False)
            return Evidence(cached.pod, view, unverified=True, unreadable=result is _ReadFailure.ERROR)
        for pod in result.pods:
            self._policies.state.note_bound(pod)
        return Evidence(cached.pod, ReviewedNode.from_read(self._cluster, result.node, result.pods))

    def _cached_pod(self, binding: Binding) -> Pod | None:
        pod = self._cluster.pods.get(binding.key)
        # Without a UID to go by, a pod that is bound already may be an older one of the same name.
        return None if pod is None or (pod.uid != binding.pod_uid if binding.pod_uid else pod.node) else pod

    def _cache_suffices(self, binding: Binding) -> bool:
        return self._cached_pod(binding) is not None and self._can_trust(self.in_cache(binding))

    def _can_trust(self, evidence: Evidence) -> bool:
        """Return True if the cached node is healthy, and agrees with the scheduler's choice of it."""
        pod, view = evidence.pod, evidence.view
        if pod.node:
            return True
        if view is None or not self._context.current() or not could_be_scheduled(view.store, pod, view.node):
            return False
        return not self._policies.reviewer.contradicts_cache(pod, view, self._context.now())

    async def _read_pod(self, binding: Binding, deadline: float) -> Pod | None:
        """Read the pod within half of the time that is left, so that the node can still be read."""
        timeout = min(_READ_TIMEOUT, (deadline - time.monotonic()) / 2)
        # Half of the reads are kept for nodes, since one read of a node serves many reviews.
        if timeout > 2 * _POLL and self._may_read(share=0.5):
            with suppress(RequestFailed, Undecodable):
                pod = await self._context.client.get(
                    POD, binding.namespace, binding.pod, timeout=timeout, limited=False, retries=0
                )
                if pod is None or binding.pod_uid not in ("", pod.uid):
                    raise NoSuchObject
                return pod
        return None

    def _start_node_read(self, name: str) -> asyncio.Task[_NodeRead | _ReadFailure] | None:
        """Return a read of the node that has just begun, or None if the rate limit allows none."""
        now = time.monotonic()
        self._node_reads = {
            node: (began, read)
            for node, (began, read) in self._node_reads.items()
            if now - began < _SHARED_FOR or not read.done()
        }
        if name not in self._node_reads and self._may_read(share=1):
            self._node_reads[name] = now, asyncio.create_task(self._read_node(name))
        return self._node_reads[name][1] if name in self._node_reads else None

    async def _read_node(self, name: str) -> _NodeRead | _ReadFailure:
        """Read a node and its pods from the API server."""
        client = self._context.client
        # Version 0 is served from the API server's own cache, which is indexed by node, and never from etcd.
        params = {"fieldSelector": f"spec.nodeName={name}", "resourceVersion": "0"}
        node, listed = await asyncio.gather(
            client.request("GET", NODE.path(name=name), timeout=_READ_TIMEOUT, limited=False, retries=0),
            client.request("GET", POD.path(), None, params, timeout=_READ_TIMEOUT, limited=False, retries=0),
            return_exceptions=True,
        )
        if isinstance(node, ApiError) and node.code == 404:
            return _ReadFailure.NOT_FOUND
        if isinstance(node, bytes) and isinstance(listed, bytes):
            with suppress(Undecodable, msgspec.MsgspecError):
                items = msgspec.json.decode(listed, type=_PodList).items or ()
                return _NodeRead(NODE.decode(node), [POD.decode(bytes(item)) for item in items])
        return _ReadFailure.ERROR

    def _may_read(self, share: float) -> bool:
        """Count one read, if fewer than this share of `READS_PER_SECOND` were begun in the last second."""
        now, allowed = time.monotonic(), int(share * READS_PER_SECOND)
        if len(self._read_times) >= allowed and now - self._read_times[-allowed] < 1:
            return False
        self._read_times.append(now)
        return True
