"""The pass that ReplicaSets and Deployments share: claim the children, change them, then write the status.

A pass is one reconcile of an owner by everynode's own controller for it. The children are a ReplicaSet's pods
or a Deployment's ReplicaSets, and to claim them is to adopt matching orphans and release those that no longer
match.

Children are changed only after the watch has shown every earlier change to them, so each pass starts from
what really exists. The DaemonSet planner waits per node instead, and so has a pass of its own.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic

from everynode.cache.store import Store
from everynode.model.records import Key, Kind, Object, R
from everynode.model.times import Instant
from everynode.reconcile.actions import Action, Outcome, Patch, Plan, earliest
from everynode.reconcile.controller_ref import adoptions, no_longer_matches, release
from everynode.reconcile.expectations import Pending, Write
from everynode.reconcile.workload_planner import W, WorkloadPlanner, WorkloadState
from everynode.reconcile.write_backoff import WriteBackoff

MOST_PER_PASS = 500

_STATUS_DELAY = 1.0
"""How long a status write waits for pending changes to the children, which would make it out of date."""
_CHILD_SLOT = "child"


@dataclass(slots=True)
class OwnerState(WorkloadState):
    """What a planner remembers about one ReplicaSet or Deployment between passes."""

    backoff: WriteBackoff = field(default_factory=WriteBackoff)
    status_delayed_since: Instant | None = None


class OwnerPlanner(WorkloadPlanner[W, OwnerState], Generic[W, R]):
    """Plans for a workload of type `W` whose children are all of type `R`."""

    def __init__(
        self,
        cluster: Store,
        wake: Callable[[Key], None],
        kind: Kind[W],
        child_kind: Kind[R],
        policy_kinds: Iterable[Kind[Object]],
    ) -> None:
        super().__init__(cluster, wake, kind, (child_kind,), policy_kinds)
        self._child_kind = child_kind
        cluster.subscribe(child_kind, self._on_child)

    @abstractmethod
    def _child_writes(self, owner: W, now: Instant) -> Iterator[Write]:
        """Yield the writes that the children need. Each is recorded as expected before the next is taken."""

    @abstractmethod
    def _in_steps(self, writes: Sequence[Write]) -> list[Sequence[Action]]:
        """Divide the writes into steps, which are sent one after another."""

    @abstractmethod
    def _status(self, owner: W, state: OwnerState, now: Instant) -> tuple[Patch | None, Instant | None]:
        """Return the status write that is due, if any, and when to check again."""

    def _is_claimable(self, child: R) -> bool:
        """Return False for a child that should be neither adopted nor released."""
        return True

    def _needs_pass(self, old: R, new: R) -> bool:
        """Return whether a child's update needs a pass. One that changes its labels or owner always does."""
        return True

    def _pending_child_writes(self, owner: W) -> list[Pending]:
        return [pending for pending in self._expectations.of(owner) if pending.slot == _CHILD_SLOT]

    def plan(self, key: Key, now: Instant) -> Plan:
        """Return the workload's next writes: adoptions or changes to its children, and its status."""
        owner = self._workloads.get(key)
        if owner is None:
            return Plan()
        state = self._state(owner)
        resends = self._expectations.resends(owner, now)
        steps: list[Sequence[Action]] = []
        retry_at = None
        if owner.deleted is None and not self._pending_child_writes(owner):
            if state.may_claim:
                patches = self._owner_reference_patches(owner)
                steps, retry_at = self._claim(owner, patches, state.backoff, now, _CHILD_SLOT, MOST_PER_PASS)
            if not state.may_claim:
                steps = self._change_children(owner, state, now)
        status, status_at = self._status_when_due(owner, state, now)
        if first := [*resends, *status, *(steps[0] if steps else ())]:
            steps = [first, *steps[1:]]
        if state.backoff.waits(now):
            retry_at = state.backoff.retry_at
        wake_at = earliest(status_at, retry_at, self._expectations.wake_at(owner))
        return Plan(steps, state.take_events(), wake_at)

    def _new_state(self, workload: W) -> OwnerState:
        return OwnerState(workload.generation)

    def _on_new_generation(self, state: OwnerState) -> None:
        state.backoff.clear()

    def _record_child_outcomes(
        self, workload: W, state: OwnerState, outcomes: Sequence[Outcome], now: Instant
    ) -> None:
        self._update_backoff(workload, state.backoff, outcomes, now)

    def _owner_reference_patches(self, owner: W) -> list[Patch]:
        """Return the patches that release children which no longer match, and adopt orphans which do."""
        kind, children = self._child_kind, self._cluster.table(self._child_kind)
        unmatched = [
            child for child in self._cluster.owned_by(kind, owner) if no_longer_matches(owner, child)
        ]
        patches = [release(owner, kind, child) for child in unmatched if child.deleted is None]
        patches += adoptions(self._cluster, self._kind, owner, kind)
        return [patch for patch in patches if self._is_claimable(children[patch.target.key])]

    def _change_children(self, owner: W, state: OwnerState, now: Instant) -> list[Sequence[Action]]:
        """Return the steps that change the children. The back-off ends once no write is needed."""
        wanted = self._child_writes(owner, now)
        if state.backoff.waits(now) and next(wanted, None) is not None:
            return []
        writes = self._expect(owner, wanted, now, _CHILD_SLOT, MOST_PER_PASS)
        if not writes:
            state.backoff.clear()
        return self._in_steps(writes)

    def _status_when_due(
        self, owner: W, state: OwnerState, now: Instant
    ) -> tuple[list[Patch], Instant | None]:
        """Return the status write, unless it should wait for earlier writes, and when to check again."""
        if self._pending_child_writes(owner):
            if state.status_delayed_since is None:
                state.status_delayed_since = now
            if state.status_delayed_since <= now < state.status_delayed_since + _STATUS_DELAY:
                return [], state.status_delayed_since + _STATUS_DELAY
        if self._expectations.awaits(self._kind, owner.key):
            return [], None
        state.status_delayed_since = None
        patch, wake_at = self._status(owner, state, now)
        if patch is None:
            return [], wake_at
        self._expect_status(owner, patch, now)
        return [patch], wake_at

    def _on_child(self, old: R | None, new: R | None) -> None:
        may_change_owner = old is None or new is None or (old.labels, old.owner) != (new.labels, new.owner)
        if not may_change_owner and old is not None and new is not None and not self._needs_pass(old, new):
            return
        for child in (old, new):
            if child is None:
                continue
            if owner := self._cluster.owner_of(child, self._kind):
                if may_change_owner and no_longer_matches(owner, child):
                    self._request_claim(owner)
                else:
                    self._wake(owner.key)
            elif may_change_owner:
                self._wake_adopters(child)
