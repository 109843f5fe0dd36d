"""Tracks a controller's own writes until its watches show them.

Until then the cache is out of date, and a plan that was made from it alone would repeat the writes.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import partial

from everynode.cache.store import Store
from everynode.model.backoff import exponential_backoff
from everynode.model.records import Key, Kind, Object, key_of
from everynode.model.times import Instant
from everynode.reconcile.actions import Create, Delete, Outcome, Patch, Result, earliest

Write = Create | Delete | Patch
_Target = tuple[Kind[Object], Key]

GIVE_UP_AFTER = 300.0
"""How long to wait for a write to show. A broken watch can miss an object that came and went."""
LONGEST_SILENCE = 60.0
"""The longest time for which a watch can be dead before we notice."""
_STALE_WAIT = 5.0
"""How long to wait for the cache to catch up after a write has failed its precondition."""
_FIRST_RESEND, _LAST_RESEND = 1.0, 30.0


@dataclass(slots=True)
class Pending:
    """A write that the watch has not shown yet."""

    owner: Object
    """The object for which the write was planned, as it was at that time."""
    action: Write
    slot: str
    """A label by which the planner finds related writes again, such as a node's name or `STATUS_SLOT`."""
    expires: Instant
    resend_at: Instant | None = None
    resends: int = 0


def _target(action: Write) -> _Target:
    """Return the kind and key of the object that a write concerns."""
    if isinstance(action, Create):
        metadata = action.body["metadata"]
        return action.kind, key_of(metadata.get("namespace", ""), metadata["name"])
    return action.kind, action.target.key


def _is_visible(action: Write, new: Object | None) -> bool:
    """Return whether this state of the target shows the write, or makes it irrelevant."""
    if isinstance(action, Create):
        return new is not None
    if isinstance(action, Delete):
        return new is None or new.deleted is not None
    return new is None or new.version != action.target.version


class Expectations:
    """The pending writes of one planner, at most one for each target object.

    `ended(pending, seen)` is called when a write stops being pending. `seen` is True if the watch showed it.
    """

    def __init__(
        self, cluster: Store, kinds: Iterable[Kind[Object]], ended: Callable[[Pending, bool], None]
    ) -> None:
        self._cluster = cluster
        self._ended = ended
        self._by_target: dict[_Target, Pending] = {}
        self._by_owner: dict[str, dict[_Target, Pending]] = {}
        for kind in kinds:
            cluster.subscribe(kind, partial(self._observe, kind))

    def expect(self, owner: Object, action: Write, now: Instant, slot: str = "") -> None:
        """Record a write as pending. Call this while planning: the watch event can precede the response."""
        target = _target(action)
        if (earlier := self._by_target.get(target)) is not None:
            self._end(earlier, seen=False)
        pending = self._by_target[target] = Pending(owner, action, slot, now + GIVE_UP_AFTER)
        self._by_owner.setdefault(owner.uid, {})[target] = pending

    def of(self, owner: Object) -> Collection[Pending]:
        """Return an owner's pending writes."""
        return self._by_owner.get(owner.uid, {}).values()

    def awaits(self, kind: Kind[Object], key: Key) -> bool:
        """Return whether a write to this object is pending."""
        return (kind, key) in self._by_target

    def is_taken(self, kind: Kind[Object], key: Key) -> bool:
        """Return whether an object with this name exists, or a write to that name is pending."""
        return key in self._cluster.table(kind) or self.awaits(kind, key)

    def record_outcomes(self, outcomes: Iterable[Outcome], now: Instant) -> None:
        """Record the API server's answers to pending writes."""
        for outcome in outcomes:
            action = outcome.action
            pending = self._by_target.get(_target(action)) if isinstance(action, Write) else None
            if pending is not None and pending.action is action:
                self._record_result(pending, outcome.result, now)

    def _record_result(self, pending: Pending, result: Result, now: Instant) -> None:
        """Decide whether to send a write again, wait for the watch, or stop expecting it."""
        if result is Result.UNKNOWN or (result is Result.SKIPPED and pending.resends):
            # Sending the same write again is harmless, whereas planning a new one could create a second
            # object.
            delay = exponential_backoff(pending.resends, first=_FIRST_RESEND, longest=_LAST_RESEND)
            pending.resend_at = now + delay
        elif result is Result.DONE or (result is Result.EXISTS and pending.resends):
            pending.expires = now + GIVE_UP_AFTER
        elif pending.resends:
            # The resend may have failed because an earlier try succeeded. Only the watch can tell.
            pending.expires = now + LONGEST_SILENCE
        elif result is Result.STALE:
            # The cache is behind, so wait for the watch before planning this write again.
            pending.expires = now + _STALE_WAIT
        else:
            self._end(pending, seen=False)

    def resends(self, owner: Object, now: Instant) -> list[Write]:
        """Return the writes with an unknown result that are due to be sent again. Drop the expired ones."""
        due = []
        for pending in list(self.of(owner)):
            if pending.expires <= now:
                self._end(pending, seen=False)
            elif pending.resend_at is not None and pending.resend_at <= now:
                pending.resend_at = None
                pending.resends += 1
                due.append(pending.action)
        return due

    def wake_at(self, owner: Object) -> Instant | None:
        """Return when one of the owner's writes is next due to be sent again or to expire."""
        return earliest(*(earliest(pending.resend_at, pending.expires) for pending in self.of(owner)))

    def forget(self, owner: Object) -> None:
        """Drop an owner's pending writes, without calling `ended`."""
        for target in self._by_owner.pop(owner.uid, {}):
            del self._by_target[target]

    def _observe(self, kind: Kind[Object], old: Object | None, new: Object | None) -> None:
        if self._by_target and (record := new or old):
            pending = self._by_target.get((kind, record.key))
            if pending is not None and _is_visible(pending.action, new):
                self._end(pending, seen=True)

    def _end(self, pending: Pending, *, seen: bool) -> None:
        target = _target(pending.action)
        del self._by_target[target]
        of_owner = self._by_owner[pending.owner.uid]
        del of_owner[target]
        if not of_owner:
            del self._by_owner[pending.owner.uid]
        self._ended(pending, seen)
