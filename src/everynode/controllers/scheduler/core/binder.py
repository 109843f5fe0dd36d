"""Binds a pod to its chosen node: assume the pod, bind its WaitForFirstConsumer claims, send the Binding.

This is the binding cycle of everynode's scheduler, which starts once `cycle.py` has chosen a node. An assumed
pod is entered in the cache's ledger, so that it counts against its node before the watch shows it there. A
`Provision` pairs a claim with the existing volume chosen for it, or with None if one must be provisioned.
Nothing is sent from here: the writes are returned as a `Task`.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

from everynode.cache.store import Store
from everynode.cache.volumes import storage_of
from everynode.controllers.scheduler.core.reporter import SCHEDULER_ERROR, not_scheduled
from everynode.controllers.scheduler.core.tasks import Task, Timers
from everynode.model.backoff import exponential_backoff
from everynode.model.nodes import Node
from everynode.model.pods import POD, Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.model.volumes import BOUND_BY_CONTROLLER, SELECTED_NODE, VOLUME, VOLUME_CLAIM
from everynode.placement.filter_reasons import FilterStatus
from everynode.placement.filters import filter_node
from everynode.placement.volumes import Mounts, Provision
from everynode.reconcile.actions import Action, Bind, EventSpec, Outcome, Patch, Plan, Result

_ASSUME_TTL = 60.0
_VOLUME_TIMEOUT = 600.0
_LONGEST_BACKOFF = 10.0
_MOST_RESENDS = 3


class _BindingStage(Enum):
    """How far a binding has come."""

    WRITING = auto()
    """The volume writes or the Binding are in flight."""
    AWAITING_VOLUMES = auto()
    """The claims have yet to become Bound."""
    RESENDING = auto()
    """The Binding got no clear answer, and will be sent again at the deadline."""
    SENT = auto()
    """The Binding may have been stored. The pod stays assumed until the watch shows it or it expires."""
    BACKING_OFF = auto()
    """The attempt has failed, and the pod returns to the queue after a delay."""


@dataclass(slots=True, eq=False)
class _Attempt:
    """One attempt to bind a pod to a node."""

    pod: Pod
    node: str
    provisions: Sequence[Provision]
    why: str
    stage: _BindingStage = _BindingStage.WRITING
    resends: int = 0
    deadline: Instant = 0.0


class PodBinder:
    """Tracks each pod from the choice of its node until the watch shows it bound, or it is requeued."""

    def __init__(self, cluster: Store, timers: Timers, requeue: Callable[[Key], object]) -> None:
        self._cluster = cluster
        self._storage = storage_of(cluster)
        self._timers = timers
        self._requeue = requeue
        self._attempts: dict[Key, _Attempt] = {}
        self._awaiting_volumes: dict[Key, _Attempt] = {}
        self._failures: dict[Key, int] = {}
        self._due: OrderedDict[Key, None] = OrderedDict()
        """The pods whose attempts `next` should look at."""
        self._failure_reports: list[Task] = []

    def __contains__(self, key: Key) -> bool:
        return key in self._attempts

    def start(self, pod: Pod, node: Node, mounts: Mounts | None, now: Instant, why: str = "it fits") -> Task:
        """Assume the pod on the node, and return the first writes: for its volumes, or else the Binding."""
        provisions = mounts.provisions(node) if mounts else []
        assert not isinstance(provisions, FilterStatus)
        attempt = self._attempts[pod.key] = _Attempt(pod, node.name, provisions, why)
        self._cluster.ledger.assume(pod, node.name, now + _ASSUME_TTL)
        if not provisions:
            return self._bind(attempt)
        self._awaiting_volumes[pod.key] = attempt
        for claim, volume in provisions:
            if volume is None:
                self._storage.assumed_nodes[claim.key] = node.name
            else:
                self._storage.assumed_volumes[volume.name] = claim.key
        writes = [write for each in provisions if (write := _volume_write(each, node.name))]
        return Task(Plan([writes] if writes else ()), partial(self._record_volume_outcomes, attempt))

    def resume(self, pod: Pod) -> None:
        """Resend a Binding from before this replica last lost the lead, instead of letting it expire."""
        assumed = self._cluster.ledger.get(pod)
        node = assumed and self._cluster.nodes.get(assumed.node)
        # Skip a pod with claims: it may have been waiting for its volumes, with no Binding sent yet.
        if node and not pod.claims and filter_node(pod.requirements, node) is None:
            self._attempts[pod.key] = _Attempt(
                pod, node.name, (), "it has room", _BindingStage.RESENDING, resends=1
            )
            self.recheck(pod.key)

    def forget(self, key: Key) -> None:
        """Drop the attempt of a pod that is now bound or gone."""
        self._failures.pop(key, None)
        if (attempt := self._attempts.pop(key, None)) is not None and attempt.provisions:
            self._forget_assumed_volumes(attempt)

    def stop(self) -> None:
        """Drop all attempts, when this replica stops leading."""
        for key in list(self._attempts):
            self.forget(key)

    def recheck(self, key: Key) -> None:
        """Have `next` look at this pod's attempt again."""
        self._due[key] = None

    def storage_changed(self, claim: Key | None = None) -> bool:
        """Recheck the pods that wait for this claim, or for any claim if None.

        Return True if there are any.
        """
        keys = [
            key
            for key, attempt in self._awaiting_volumes.items()
            if claim is None or any(each.claim.key == claim for each in attempt.provisions)
        ]
        self._due.update(dict.fromkeys(keys))
        return bool(keys)

    def next(self, now: Instant) -> Task | None:
        """Return the next write of any attempt, or None.

        Call this until it returns None before placing a pod, because it also renews assumed pods that have
        expired.
        """
        while self._due:
            key, _ = self._due.popitem(last=False)
            attempt = self._attempts.get(key)
            if attempt is None:
                self._requeue(key)
            elif attempt.stage is not _BindingStage.BACKING_OFF and (task := self._advance(attempt, now)):
                return task
        return self._failure_reports.pop() if self._failure_reports else None

    def _advance(self, attempt: _Attempt, now: Instant) -> Task | None:
        """Move an attempt on if it can be, and return its Binding if that is now due."""
        ledger = self._cluster.ledger
        if ledger.get(attempt.pod) is None:
            if attempt.stage in (_BindingStage.SENT, _BindingStage.RESENDING):
                self._fail(attempt, now)
                return None
            ledger.assume(attempt.pod, attempt.node, now + _ASSUME_TTL)
        if attempt.stage is _BindingStage.RESENDING and attempt.deadline <= now:
            return self._bind(attempt)
        if attempt.stage is not _BindingStage.AWAITING_VOLUMES:
            return None
        if error := self._volume_error(attempt, now):
            self._fail(attempt, now, f"binding volumes: {error}")
            return None
        return self._bind(attempt) if self._volumes_bound(attempt) else None

    def _bind(self, attempt: _Attempt) -> Task:
        attempt.stage, pod = _BindingStage.WRITING, attempt.pod
        if attempt.provisions:
            self._forget_assumed_volumes(attempt)
        event = EventSpec(POD, pod, "Scheduled", f"Successfully assigned {pod.key} to {attempt.node}")
        bind = Bind(pod, attempt.node, why=f"{attempt.why} on {attempt.node}", events=(event,))
        return Task(Plan([[bind]]), partial(self._record_binding_outcome, attempt))

    def _record_binding_outcome(self, attempt: _Attempt, outcomes: Sequence[Outcome], now: Instant) -> None:
        """Resend a Binding without a clear answer, and fail only if it was certainly not stored."""
        outcome, key = outcomes[0], attempt.pod.key
        if self._attempts.get(key) is not attempt:
            return
        if outcome.result is Result.UNKNOWN and attempt.resends < _MOST_RESENDS:
            delay = exponential_backoff(attempt.resends, first=1.0, longest=_LONGEST_BACKOFF)
            attempt.stage, attempt.deadline = _BindingStage.RESENDING, now + delay
            attempt.resends += 1
            self._timers.at(attempt.deadline, partial(self.recheck, key))
        elif attempt.resends or outcome.result not in (Result.REFUSED, Result.SKIPPED):
            attempt.stage = _BindingStage.SENT
        else:
            self._fail(attempt, now, _refusal_message("Binding rejected", outcome))

    def _record_volume_outcomes(self, attempt: _Attempt, outcomes: Sequence[Outcome], now: Instant) -> None:
        key = attempt.pod.key
        if self._attempts.get(key) is not attempt:
            return
        failure = next((each for each in outcomes if each.result is not Result.DONE), None)
        if failure is not None:
            self._fail(attempt, now, _refusal_message("binding volumes", failure))
            return
        attempt.stage, attempt.deadline = _BindingStage.AWAITING_VOLUMES, now + _VOLUME_TIMEOUT
        self._timers.at(attempt.deadline, partial(self.recheck, key))
        self.recheck(key)

    def _volumes_bound(self, attempt: _Attempt) -> bool:
        claims, volumes = self._cluster.table(VOLUME_CLAIM), self._cluster.table(VOLUME)
        latest = [claims[each.claim.key] for each in attempt.provisions]
        return all(claim.bound and claim.volume in volumes for claim in latest)

    def _volume_error(self, attempt: _Attempt, now: Instant) -> str:
        """Return why the pod's claims will not become usable on its node, or an empty string."""
        node = self._cluster.nodes.get(attempt.node)
        if node is None:
            return f"node {attempt.node} is gone"
        for before, volume in attempt.provisions:
            claim = self._cluster.table(VOLUME_CLAIM).get(before.key)
            if claim is None or claim.uid != before.uid:
                return f'persistentvolumeclaim "{before.name}" is gone'
            if claim.bound:
                continue
            if volume is None and claim.version != before.version and claim.selected_node != node.name:
                return f'provisioning failed for persistentvolumeclaim "{claim.name}"'
            latest = volume and self._cluster.table(VOLUME).get(volume.name)
            if volume and (not latest or (latest.version != volume.version and latest.claim != claim.key)):
                return f'persistentvolume "{volume.name}" is no longer to be had'
        if not self._volumes_bound(attempt):
            return "timed out waiting for the claims to be bound" if now >= attempt.deadline else ""
        found = Mounts(self._cluster, attempt.pod).provisions(node)
        return found.reason if isinstance(found, FilterStatus) else ""

    def _fail(self, attempt: _Attempt, now: Instant, message: str = "") -> None:
        """End an attempt that bound nothing. Free its room now, and requeue the pod after a back-off."""
        key = attempt.pod.key

        def backoff_over() -> None:
            if self._attempts.get(key) is attempt:
                del self._attempts[key]
                self._requeue(key)

        attempt.stage = _BindingStage.BACKING_OFF
        self._forget_assumed_volumes(attempt)
        self._cluster.ledger.forget(attempt.pod)
        failures = self._failures[key] = self._failures.get(key, 0) + 1
        self._timers.at(
            now + exponential_backoff(failures - 1, first=1.0, longest=_LONGEST_BACKOFF), backoff_over
        )
        if message and (patch := not_scheduled(self._cluster.pods[key], SCHEDULER_ERROR, message, now)):
            self._failure_reports.append(Task(Plan([[patch]]), lambda _outcomes, _now: None))

    def _forget_assumed_volumes(self, attempt: _Attempt) -> None:
        """Remove the volumes and selected nodes that `start` assumed for the pod's claims."""
        if self._awaiting_volumes.pop(attempt.pod.key, None) is None:
            return
        for claim, volume in attempt.provisions:
            if volume is None:
                self._storage.assumed_nodes.pop(claim.key, None)
            else:
                self._storage.assumed_volumes.pop(volume.name, None)


def _refusal_message(what: str, outcome: Outcome) -> str:
    """Return the message for the pod's status if the API server refused the write.

    Other failures get an empty message, and are retried without a report.
    """
    return f"{what}: {outcome.message}" if outcome.result is Result.REFUSED else ""


def _volume_write(provision: Provision, node: str) -> Action | None:
    """Return the write that starts binding or provisioning a claim, or None if it is already made."""
    claim, volume = provision
    if volume is None:
        selecting = {"metadata": {"annotations": {SELECTED_NODE: node}}}
        why = f"its pod is to run on {node}"
        return None if claim.selected_node == node else Patch(VOLUME_CLAIM, claim, selecting, why=why)
    if volume.claim:
        return None
    reference = {"apiVersion": "v1", "kind": VOLUME_CLAIM.name, "uid": claim.uid}
    reference |= {"namespace": claim.namespace, "name": claim.name}
    body = {"metadata": {"annotations": {BOUND_BY_CONTROLLER: "yes"}}, "spec": {"claimRef": reference}}
    return Patch(VOLUME, volume, body, why=f"the pod of {claim.key} is to run on {node}")
