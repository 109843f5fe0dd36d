"""Backs off after the API server refuses a write, and keeps its message for the workload's status."""

from dataclasses import dataclass

from everynode.model.backoff import exponential_backoff
from everynode.model.policies import NAMESPACE, RESOURCE_QUOTA, SERVICE_ACCOUNT
from everynode.model.times import Instant
from everynode.placement.admission import ADMISSION_KINDS
from everynode.reconcile.actions import Action, Create, Outcome, Result

REFUSAL_KINDS = (RESOURCE_QUOTA, SERVICE_ACCOUNT, NAMESPACE, *ADMISSION_KINDS)
"""The kinds in which a change can make the API server accept a pod that it refused before."""

_FIRST_RETRY, _LAST_RETRY = 0.25, 30.0


def refusal_text(outcome: Outcome) -> str | None:
    """Return why a write was refused, or None if it was not, or if its namespace is being deleted.

    A generated pod name is replaced by its prefix, so that the message is the same on every try.
    """
    if outcome.result is not Result.REFUSED or "NamespaceTerminating" in outcome.causes:
        return None
    metadata = outcome.action.body["metadata"] if isinstance(outcome.action, Create) else {}
    if "generateName" in metadata:
        return outcome.message.replace(metadata["name"], metadata["generateName"])
    return outcome.message


@dataclass(slots=True)
class WriteBackoff:
    """A back-off that several of a workload's writes share, since all would be refused for one reason."""

    refused: Action | None = None
    """The last write that was refused, until the back-off is cleared."""
    message: str | None = None
    """The API server's reason for refusing it."""
    _tried_at: Instant = 0.0
    _failures: int = 0

    @property
    def retry_at(self) -> Instant:
        if not self._failures:
            return self._tried_at
        return self._tried_at + exponential_backoff(
            self._failures - 1, first=_FIRST_RETRY, longest=_LAST_RETRY
        )

    def waits(self, now: Instant) -> bool:
        """Return whether it is too early to try again."""
        # If the clock has been set back, try again at once instead of waiting longer.
        return self._tried_at <= now < self.retry_at

    def failed(self, refused: Action, message: str | None, now: Instant) -> None:
        """Record a refusal, which doubles the delay."""
        self.refused, self.message = refused, message
        self._tried_at, self._failures = now, self._failures + 1

    def shorten(self) -> None:
        """Cut the delay to half a second at most, after a change that may have removed the cause.

        The next try can still fail, because admission has its own caches. So the delays start again from
        short ones.
        """
        self._failures = min(self._failures, 2)

    def clear(self) -> None:
        self.refused, self.message, self._failures = None, None, 0
