"""What one guard replica remembers between reviews. Its size is bounded by the cluster's pods and nodes.

A review is the API server's request to admit or refuse one pod binding. The guard refuses a pod to keep room
free for a DaemonSet's pod, which is called a hold, and this state limits how long holds and delays last. Each
admitted binding goes into the cache's ledger, where it counts against its node until the watch shows the pod
bound or gone.

To "admit" a binding is to let it through, and it may still fail afterwards. So an entry in the ledger has no
expiry of its own. If the watch stays silent, `overdue_admissions` lists the entry, the worker reads the pod
from the API server, and `confirm_or_drop` drops the entry unless the pod is, or may yet be, on that node.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from everynode.cache.store import Store
from everynode.controllers.guard.core.hold_timers import HoldTimers
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.model.webhooks import BOUND_BY, GUARD
from everynode.placement.scope import Scope

BINDING_LIFETIME = 35.0
"""The API server gives up on a create request after 34 s, so an older admitted binding can no longer land."""
_WATCH_DELAY = 2.0
"""A healthy watch shows a pod within this time of its admission, unless a new list has skipped the pod."""
_SCHEDULER_BACKOFF = 10.0
"""The longest that kube-scheduler waits before it puts a refused pod back in its queue."""
_REPEATED_REFUSALS = 3
_UNDERSIZED_RETENTION = 3600.0
_RETENTION = 900.0
"""Seconds for which bindings and vanished pods are remembered. No rule looks back further than this."""


@dataclass(slots=True)
class PodAdmissionState:
    """The guard's answers so far for one pod that the watch has not shown bound."""

    pod: Pod
    refused_at: Instant | None = None
    """The time of its latest refusal."""
    refused_on: str = ""
    """The node of that refusal."""
    delayed: float = 0.0
    """The seconds that refusals had cost it up to the latest one."""
    unschedulable_at: Instant | None = None
    """When, after that refusal, the scheduler found no room for it on any node."""
    admitted_at: Instant = -math.inf
    admitted_to: str = ""
    """The node of its latest admitted binding, or an empty string if it has had none."""
    bindable_since: Instant | None = None
    """For a daemon's pod: since when the guard could have bound it."""
    bind_failed_at: Instant = -math.inf
    """For a daemon's pod: when the API server last refused the guard's own binding of it."""
    bind_failures: int = 0

    @property
    def binding_is_denied(self) -> bool:
        """True if the API server has refused the guard's binding of this pod several times."""
        return self.bind_failures >= _REPEATED_REFUSALS


class GuardState:
    """The hold timers, each pending pod's admission record, and the nodes on which the guard has bound."""

    def __init__(self, cluster: Store, max_hold: float, scope: Scope) -> None:
        self.timers = HoldTimers(max_hold)
        self.pods: dict[str, PodAdmissionState] = {}
        """By pod UID."""
        self.bound_at: dict[str, Instant] = {}
        """For each node, when a guard last bound a daemon's pod to it."""
        self.awaiting_ready: dict[str, set[str]] = {}
        """For each node, the keys of the DaemonSets for whose readiness a workload has been refused."""
        self.undersized_nodes: dict[Hashable, dict[str, Instant]] = {}
        """For a pool and a size of pod, the nodes on which that pod could never fit beside the daemons.

        Each node's UID maps to the time of the last such refusal. After a few nodes the pod is admitted, so
        that an autoscaler does not launch them for ever.
        """
        self._cluster, self._scope = cluster, scope

    def of(self, pod: Pod) -> PodAdmissionState:
        """Return the pod's record, which is created on first use."""
        record = self.pods.get(pod.uid)
        if record is None:
            record = self.pods[pod.uid] = PodAdmissionState(pod)
        return record

    def delay(self, pod: Pod, now: Instant) -> float:
        """Return the seconds for which refusals have kept the pod waiting.

        Once the hold is over, only the scheduler's back-off counts. Beyond that, the pod waits for capacity
        or in the scheduler's queue. If that time counted too, every pod of an old backlog would be admitted
        into the holds of the next node.
        """
        record = self.pods.get(pod.uid)
        if record is None or record.refused_at is None:
            return 0.0
        until = now
        if not self.timers.still_running(record.refused_on, record.refused_at, now):
            until = min(record.unschedulable_at or now, record.refused_at + _SCHEDULER_BACKOFF)
        return record.delayed + max(0.0, until - record.refused_at)

    def note_admission(self, pod: Pod, node: str, now: Instant) -> None:
        """Count the pod on the node until the watch, or a read after `BINDING_LIFETIME`, shows its fate."""
        record = self.of(pod)
        record.pod, record.admitted_at, record.admitted_to = pod, now, node
        self._cluster.ledger.assume(pod, node, math.inf)

    def note_refusal(self, pod: Pod, node: str, now: Instant) -> None:
        """Record that the pod's binding to this node was refused."""
        record = self.of(pod)
        record.delayed = self.delay(pod, now)
        record.refused_at, record.refused_on, record.unschedulable_at = now, node, None

    def note_waiting(self, pod: Pod, now: Instant) -> None:
        """Update the record of a pod that has changed and is still unbound."""
        if (record := self.pods.get(pod.uid)) is None:
            return
        # Record only the first time after each refusal. From then on the pod waits for capacity, and that
        # must not count as a delay that the guard caused.
        if pod.unschedulable and record.unschedulable_at is None:
            record.unschedulable_at = now
        entry = self._cluster.ledger.get(pod)
        if entry is not None and entry.pod.requirements is not pod.requirements:
            # The pod was admitted before its size was known.
            self.note_admission(pod, entry.node, record.admitted_at)

    def note_bound(self, pod: Pod) -> None:
        """If another replica bound this pod, record when, so that the overcommit check survives failover.

        Anybody can write the annotation, so it counts only on the kind of pod that a guard binds.
        """
        if pod.annotations.get(BOUND_BY) == GUARD and pod.is_daemon and self._scope.trusts(pod.namespace):
            self.bound_at[pod.node] = max(pod.arrived, self.bound_at.get(pod.node, -math.inf))

    def overdue_admissions(self, now: Instant) -> list[PodAdmissionState]:
        """Return the admissions that the watch should have settled by now.

        A pod that came and went during a broken watch is never shown, and its entry would keep out the pod
        that replaces it. So a pod that the cache lacks is overdue much sooner.
        """
        cached = self._cluster.pods
        return [
            record
            for record in self.pods.values()
            if record.admitted_to
            and now - record.admitted_at >= (BINDING_LIFETIME if record.pod.key in cached else _WATCH_DELAY)
            and self._cluster.ledger.get(record.pod) is not None
        ]

    def confirm_or_drop(self, record: PodAdmissionState, latest: Pod | None, read_at: Instant) -> None:
        """Stop counting an overdue admission if the read begun at `read_at` shows that it takes no room."""
        if latest is not None and not latest.terminal and read_at - record.admitted_at < BINDING_LIFETIME:
            return  # its binding may still land
        is_bound = latest is not None and latest.uid == record.pod.uid and latest.node == record.admitted_to
        if latest is None or not is_bound or latest.terminal:
            self._cluster.ledger.forget(record.pod)

    def sweep(self, now: Instant) -> None:
        """Forget what is too old to matter, and the pods whose deletion the watch never showed."""
        for uid, record in list(self.pods.items()):
            cached = self._cluster.pods.get(record.pod.key)
            in_use = (cached is not None and cached.uid == uid) or self._cluster.ledger.get(record.pod)
            if not in_use and now - max(record.admitted_at, record.refused_at or 0.0) > _RETENTION:
                del self.pods[uid]
        self.bound_at = {node: when for node, when in self.bound_at.items() if now - when < _RETENTION}
        self.undersized_nodes = {
            launch: nodes
            for launch, nodes in self.undersized_nodes.items()
            if now - max(nodes.values()) < _UNDERSIZED_RETENTION
        }
