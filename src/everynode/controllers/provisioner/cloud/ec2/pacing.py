"""Spaces out the calls of one AWS operation while AWS throttles it."""

_FIRST_GAP, _LONGEST_GAP = 0.25, 10.0
_RECOVERY = 0.8
"""Each call that gets through shortens the gap by this factor."""
_SHORTEST_GAP = 0.05


class Pacer:
    """A rate limiter that adds no delay until a call is throttled, and then spaces calls out.

    All callers share one gap between calls, because AWS applies its rate limit to the whole account.
    """

    def __init__(self) -> None:
        self._gap = 0.0
        self._next = 0.0

    def reserve(self, now: float) -> float:
        """Take the next turn, and return how many seconds to wait for it."""
        turn = max(now, self._next)
        self._next = turn + self._gap
        return turn - now

    def throttled(self, now: float) -> None:
        self._gap = min(max(2 * self._gap, _FIRST_GAP), _LONGEST_GAP)
        self._next = max(self._next, now + self._gap)

    def accepted(self) -> None:
        self._gap = self._gap * _RECOVERY if self._gap > _SHORTEST_GAP else 0.0
