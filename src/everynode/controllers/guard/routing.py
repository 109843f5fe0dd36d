"""Decides which replica answers a review: the leader if it can be reached, and otherwise this one.

A review is an AdmissionReview, in which the API server asks the guard whether a pod may be bound or
preempted. The Service sends it to any replica, but only the leader knows every binding that has just been
admitted. So a follower forwards it, and decides more cautiously by itself if no answer comes in time.
"""

import time
from collections.abc import Callable

from everynode.controllers.guard.metrics import GuardMetrics
from everynode.controllers.guard.probe import WebhookProbe
from everynode.controllers.guard.reviews import Reviews
from everynode.controllers.guard.webhook.forwarding import Forwarder
from everynode.controllers.guard.webhook.server import ReviewCall
from everynode.kube.lease import Leadership
from everynode.model.admission_review import write_answer

# These deadlines are shares of the webhook's timeout, counted from when the review was received.
_LEADER_LOOKUP = 0.35
_FORWARD = 0.5
_FOLLOWER_LOOKUP = 0.75


class ReviewRouter:
    """Forwards each review to the leader, or has this replica decide it.

    `timeout` returns the seconds for which the API server waits for an answer.
    """

    def __init__(
        self,
        leadership: Leadership,
        reviews: Reviews,
        probe: WebhookProbe,
        forwarder: Forwarder,
        metrics: GuardMetrics,
        timeout: Callable[[], float],
    ) -> None:
        self._leadership, self._reviews, self._probe = leadership, reviews, probe
        self._forwarder, self._metrics, self._timeout = forwarder, metrics, timeout

    async def answer(self, call: ReviewCall) -> bytes | None:
        """Return the answer's body, or None for a forwarded review if this replica does not lead."""
        if call.review.binding is None and call.review.victim is None:
            answer = write_answer(call.review)
        elif self._leadership.leading:
            answer = await self._decide(call, _LEADER_LOOKUP)
        elif call.forwarded:
            return None
        else:
            answer = await self._forward(call) or await self._decide(call, _FOLLOWER_LOOKUP)
        self._metrics.review_seconds.observe(time.monotonic() - call.received)
        return answer

    async def _forward(self, call: ReviewCall) -> bytes | None:
        deadline = call.received + _FORWARD * self._timeout()
        answer = await self._forwarder.ask(self._leadership.leader_address, call, deadline)
        self._metrics.forwards["answered" if answer else "failed"].inc()
        if answer is None:
            self._leadership.check_now()  # a leader that is stopping has released its Lease
        return answer

    async def _decide(self, call: ReviewCall, share: float) -> bytes:
        binding, victim, refusal = call.review.binding, call.review.victim, ""
        if not call.authenticated:
            self._metrics.reviews["unauthenticated"].inc()
        if binding is not None:
            deadline = call.received + share * self._timeout()
            refusal = self._probe.refusal_of(binding) if call.authenticated else ""
            refusal = refusal or await self._reviews.refusal_of_binding(binding, deadline, call.authenticated)
        elif victim is not None and call.authenticated:
            refusal = self._reviews.refusal_of_preemption(victim)
        return write_answer(call.review, refusal)
