"""The annotation that pauses everynode, and the one with which each leader confirms that it has seen it."""

from everynode.model.leases import Lease
from everynode.model.records import Object

PAUSED = "everynode.io/paused"
"""On everynode's own Namespace: `true` pauses every component."""
HOLDER_STATE = "everynode.io/holder-state"
"""On each of our Leases: `paused` or `active`, a space, and the identity of the replica that wrote it."""


def asks_for_pause(namespace: Object | None) -> bool:
    """Return whether a Namespace has the pause annotation."""
    return namespace is not None and namespace.annotations.get(PAUSED, "").strip().lower() == "true"


def holder_state(identity: str, paused: bool) -> str:
    """Return the value of `HOLDER_STATE` for a replica."""
    return f"{'paused' if paused else 'active'} {identity}"


def holder_is_paused(lease: Lease) -> bool | None:
    """Return whether a Lease's holder is paused, or None if it has not said.

    An older version of everynode keeps the annotations of a Lease that it takes over. So the state counts
    only if the present holder wrote it.
    """
    identity = lease.holder.partition("@")[0]
    states = {holder_state(identity, paused): paused for paused in (True, False)}
    return states.get(lease.annotations.get(HOLDER_STATE, ""))
