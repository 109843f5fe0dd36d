"""Builds repair's Events. Each is published on the node and on every DaemonSet that the repair is for.

Repair makes room on a starved node: one that is too full for the pod of a DaemonSet that belongs on it. The
node is "blocked" while repair cannot do so, for example because none of its pods may be evicted.
"""

from collections.abc import Collection, Sequence

from everynode.cache.store import Store
from everynode.model.daemonsets import DAEMONSET
from everynode.model.nodes import NODE, Node
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.reconcile.actions import EventSpec

REMIND_AFTER = 1800.0
"""`RepairBlocked` is repeated after this many seconds, because the API server drops Events after an hour."""


def events_for(
    cluster: Store, node: Node, daemons: Sequence[Key], reason: str, message: str, warning: bool = False
) -> tuple[EventSpec, ...]:
    """Return one Event for the node, and one for each of the DaemonSets that still exists."""
    daemonsets = filter(None, map(cluster.daemonsets.get, daemons))
    on_daemonsets = (EventSpec(DAEMONSET, each, reason, message, warning) for each in daemonsets)
    return EventSpec(NODE, node, reason, message, warning), *on_daemonsets


class BlockedNodes:
    """Tracks the starved nodes that cannot be repaired now, and the last Event published for each."""

    def __init__(self, cluster: Store) -> None:
        self._cluster = cluster
        self._last_event: dict[str, tuple[str, Instant]] = {}
        self.names: Collection[str] = self._last_event.keys()

    def report(self, node: Node, daemons: Sequence[Key], why: str, now: Instant) -> tuple[EventSpec, ...]:
        """Return the `RepairBlocked` Events, or none if the same message was published recently."""
        message = f"Cannot make room for {', '.join(daemons)} on {node.name}: {why}"
        last_message, published = self._last_event.get(node.name, ("", 0.0))
        if message == last_message and now < published + REMIND_AFTER:
            return ()
        self._last_event[node.name] = message, now
        return events_for(self._cluster, node, daemons, "RepairBlocked", message, warning=True)

    def forget(self, node: str) -> None:
        self._last_event.pop(node, None)
