"""Decides whether a NodeClaim's node can still be expected to finish starting."""

from everynode.model.karpenter import INITIALIZED, NodeClaim
from everynode.model.times import Instant

STARTUP_TIMEOUT = 15 * 60.0
"""How many seconds a node has to start, unless the provisioner's `--launch-timeout` says otherwise."""


def claim_is_starting(claim: NodeClaim, now: Instant, timeout: float) -> bool:
    """Return whether the NodeClaim is not yet initialized, and still has time to become so."""
    return claim.reached(INITIALIZED) is None and now < claim.created + timeout
