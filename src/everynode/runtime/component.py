"""The base class of components, and the context that each one is given.

A component is a part of `everynode run` that can be turned on by itself, such as `guard` or `scheduler`. All
share one process and one cache, and each has its own Lease. Its executor sends its writes, and withholds them
while an operator has paused everynode. The reservations say how much room each node must keep for its
DaemonSet pods.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry

from everynode.cache.store import Store
from everynode.kube.client import Client
from everynode.kube.lease import Leadership
from everynode.model.records import Kind
from everynode.model.times import Instant
from everynode.placement.reservation_cache import ReservationCache
from everynode.runtime.executor import Executor
from everynode.runtime.settings import Settings


@dataclass(frozen=True, slots=True, kw_only=True)
class Context:
    """What a component works with. `executor` and `leadership` are its own, and the rest is shared."""

    name: str
    settings: Settings
    namespace: str
    """The namespace that everynode runs in."""
    cluster: Store
    client: Client
    executor: Executor
    leadership: Leadership
    metrics: CollectorRegistry
    shared_reservations: Callable[[], ReservationCache]
    synced: Callable[[], bool]
    """Returns whether each kind that this component reads has been listed once."""
    current: Callable[[], bool]
    """Returns whether those kinds have been listed, and none of their watches is broken."""
    paused: Callable[[], bool]
    now: Callable[[], Instant] = time.time

    @property
    def reservations(self) -> ReservationCache:
        """The shared `ReservationCache`, which is built on first use.

        A component that needs it must first read this in its constructor, before it subscribes to the store.
        Subscribers run in order, so an earlier one would see stale reservations.
        """
        return self.shared_reservations()


class Component:
    """One of the things that `--components` names.

    It is constructed inside the event loop and before the first list, so its subscriptions see every object.
    An exception from `serve` or `lead` ends the process, with status 2 if it is a `CannotRun`.
    """

    kinds: Sequence[Kind[Any]] = ()
    """The kinds that it reads. Its constructor may set this, because the informers are created afterwards."""
    optional_kinds: Sequence[Kind[Any]] = ()
    """The kinds that it can do without, if they are absent or forbidden. See `Store.unavailable`."""

    def __init__(self, context: Context) -> None:
        self.context = context

    async def serve(self) -> None:
        """Do the work that each replica does, leader or not.

        It starts before the first list, and may return early.
        """

    async def lead(self) -> None:
        """Do the leader's work.

        It starts with a synced cache when this replica takes the lead, and is cancelled when it loses it.
        """

    def ready(self) -> bool:
        """Return whether this component lets /readyz succeed."""
        return True
