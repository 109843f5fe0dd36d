"""Remembers the offerings for which the cloud had no capacity, so that they are skipped for a while.

An offering is an instance type in one zone with one capacity type, such as spot. The provisioner leaves these
out both when it chooses new nodes and when it launches them.
"""

from collections import deque

from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.nodes import INSTANCE_TYPE, ZONE
from everynode.model.records import Labels
from everynode.model.times import Instant
from everynode.solver.snapshot import UnavailableOffering

UNAVAILABLE_FOR = 180.0


def offering_of(labels: Labels) -> UnavailableOffering:
    """Return the instance type, zone and capacity type of these labels. One that is missing means any."""
    return UnavailableOffering(*(labels.get(key, "") for key in (INSTANCE_TYPE, ZONE, CAPACITY_TYPE)))


class UnavailableOfferings:
    """The offerings that recently had no capacity, each until it may be tried again."""

    def __init__(self) -> None:
        self._expiry: dict[UnavailableOffering, Instant] = {}
        self.claims_without_capacity: deque[str] = deque(maxlen=4096)
        """The names of the latest claims that were deleted because none of their types had capacity."""

    def add(self, labels: Labels, now: Instant) -> None:
        self._expiry[offering_of(labels)] = now + UNAVAILABLE_FOR

    def at(self, now: Instant) -> set[UnavailableOffering]:
        """Return the offerings that are unavailable at this time."""
        return {offering for offering, expiry in self._expiry.items() if now < expiry}
