"""Decides whether the guard may bind pods itself. It may only while every other binding is being reviewed.

The guard is a webhook that reviews pod bindings, and that also binds DaemonSet pods. If a review times out,
the API server lets that binding through, and it could overfill a node together with one of the guard's own.

Two signals rule that out. A probe is a dry-run binding that the leading replica sends to the API server, and
it has "come back" if its review reached the guard. The heartbeat is a local timer, whose gaps show that the
process was too stalled to answer. `probe.py` produces both.
"""

import math
from dataclasses import dataclass

from everynode.model.webhooks import WEBHOOK_TIMEOUT

_PROBE_VALIDITY = 2.0
"""A probe that came back permits bindings for this many seconds after it was sent."""
_STALL_SHARE = 0.4
"""The process counts as stalled after a gap in its heartbeat of this share of the webhook's timeout.

A follower gives up on the leader soon after that, and then admits bindings that the leader does not count.
"""


@dataclass(slots=True)
class WebhookHealth:
    """The evidence that reviews reach this replica in time. Its times may come from any one steady clock."""

    timeout: float = WEBHOOK_TIMEOUT
    """The webhook's `timeoutSeconds`."""
    doubted_at: float = -math.inf
    """The last moment at which a binding may have passed unreviewed."""
    proven_at: float = -math.inf
    """When the last probe that came back was sent."""
    heartbeat_at: float = -math.inf

    def heartbeat(self, now: float) -> None:
        """Call this several times a second. A gap means that the process stalled while reviews timed out."""
        if self._has_stalled(now):
            self.doubted_at = now
        self.heartbeat_at = now

    @property
    def quiet_at(self) -> float:
        """The time by which the API server has given up on any review that we missed."""
        return self.doubted_at + self.timeout

    def allows_binding(self, now: float) -> bool:
        """Return True if a recent probe came back after the last review that we may have missed."""
        proven = self.quiet_at <= self.proven_at and now - self.proven_at < _PROBE_VALIDITY
        return proven and not self._has_stalled(now)

    def _has_stalled(self, now: float) -> bool:
        return now - self.heartbeat_at > _STALL_SHARE * self.timeout
