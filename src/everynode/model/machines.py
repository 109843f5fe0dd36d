"""The cloud instances that are launched for NodeClaims."""

from dataclasses import dataclass, field

from everynode.model.records import Labels
from everynode.model.times import Instant


@dataclass(frozen=True, slots=True)
class Machine:
    """A cloud instance that was launched for a NodeClaim."""

    provider_id: str
    """The `spec.providerID` that its Node has, or will have."""
    claim_uid: str
    labels: Labels
    """The labels that the launch decided: the instance type, and the zone if there is one."""
    launched: Instant
    annotations: Labels = field(default_factory=dict)
    """What else the launcher wants recorded on the NodeClaim."""
    shutting_down: bool = False
    """Whether it has been terminated, but may still be running its pods."""
