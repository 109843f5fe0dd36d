"""Delays launches while the scheduler is still placing pods on existing nodes.

No scheduler follows our packing of existing nodes. Until it has finished, we cannot tell which pods it will
leave Pending, and a new node may turn out not to be needed.
"""

from collections.abc import Iterable

from everynode.model.pods import Pod
from everynode.model.times import Instant

LAUNCH_DELAY = 30.0
"""The longest delay. Without one, a pod that only seems to fit would postpone launches for ever."""


class LaunchDelay:
    """Tracks for how long launches have waited for the scheduler to place the pods that fit."""

    def __init__(self) -> None:
        self._placeable_since: dict[str, Instant] = {}
        self._waiting_since: Instant | None = None

    def should_wait(self, placeable: Iterable[Pod], now: Instant) -> bool:
        """Return whether to postpone this pass's launches, given the pending pods that fit existing nodes."""
        self._placeable_since = {pod.uid: self._placeable_since.get(pod.uid, now) for pod in placeable}
        since = now if self._waiting_since is None else self._waiting_since
        waits = now < since + LAUNCH_DELAY and any(
            now < each + LAUNCH_DELAY for each in self._placeable_since.values()
        )
        self._waiting_since = since if waits else None
        return waits
