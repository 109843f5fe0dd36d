"""Deletes a NodeClaim with a reason. The deletion starts the node's drain and the machine's termination."""

from enum import Enum

from everynode.model.karpenter import NODE_CLAIM, NodeClaim
from everynode.reconcile.actions import Delete, EventSpec


class RemovalReason(Enum):
    """Why a NodeClaim is deleted. The value is the reason of its Event."""

    EMPTY = "Empty"
    UNDERUTILIZED = "Underutilized"
    DRIFTED = "Drifted"
    EXPIRED = "Expired"
    UNHEALTHY = "Unhealthy"
    TOO_SMALL = "TooSmall"
    NO_CAPACITY = "NoCapacity"
    TIMED_OUT = "TimedOut"
    GONE = "Gone"
    INTERRUPTED = "Interrupted"

    @property
    def in_budgets(self) -> str:
        """The reason under which NodePool budgets count this removal. Karpenter's CRD allows only three."""
        return "Drifted" if self in (RemovalReason.EXPIRED, RemovalReason.TOO_SMALL) else self.value


RENEWALS = (RemovalReason.DRIFTED, RemovalReason.EXPIRED)
_ROUTINE = (RemovalReason.EMPTY, RemovalReason.UNDERUTILIZED, *RENEWALS)


def delete_claim(claim: NodeClaim, removal: RemovalReason, why: str) -> Delete:
    """Return a deletion that fails if the claim has changed, since it may just have been launched."""
    event = EventSpec(NODE_CLAIM, claim, removal.value, why, warning=removal not in _ROUTINE)
    return Delete(NODE_CLAIM, claim, unchanged=True, why=why, events=(event,))
