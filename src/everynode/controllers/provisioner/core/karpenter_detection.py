"""Detects a running Karpenter. Two provisioners would launch twice, and remove each other's nodes."""

from everynode.model.leases import Lease
from everynode.model.times import Instant


def is_held_by_karpenter(old: Lease | None, new: Lease, now: Instant) -> bool:
    """Return whether Karpenter's Lease is unexpired or was just renewed.

    A renewal shows despite clock skew.
    """
    return bool(new.holder) and (new.expires > now or (old is not None and new.expires > old.expires))
