"""Answers the reviews that are not forwarded to the leader, and watches for their pods to be bound.

A review is the API server's request to admit or refuse a pod binding, or the marking of a preemption victim.
The guard refuses a binding that would take room which a DaemonSet's pod needs, and a waiver is a reason to
admit it anyway. `core/review.py` has the rules, and this module adds the lookups, metrics and Events. A
review is authenticated if it came to the webhook's secret path, and only then is it recorded.

The ledger counts each admitted binding against its node until the watch shows it, like kube-scheduler's
assumed pods. A daemon is starved on a node if it no longer fits there. This module notes how a pod got past
the guard, so that a starved node can be counted with its reason.

`context.synced()` is true once the cache has been filled, and `context.current()` while no watch is broken.
A "bypass" is a way in which a pod reached a node without a verdict, such as a pause of everynode.
"""

import logging
from collections.abc import Callable

from everynode.controllers.guard.core import events
from everynode.controllers.guard.core.node_view import ReviewedNode, is_placeholder
from everynode.controllers.guard.core.policies import GuardPolicies
from everynode.controllers.guard.core.review import Admit, Refuse, Verdict, Waiver
from everynode.controllers.guard.core.starved_nodes import Bypass
from everynode.controllers.guard.lookup import Evidence, Lookup, NoSuchObject
from everynode.controllers.guard.metrics import GuardMetrics
from everynode.model.admission_review import Binding
from everynode.model.pods import POD, Pod
from everynode.model.times import Instant
from everynode.runtime.component import Context

log = logging.getLogger(__name__)

_ERRORS_LOGGED_EVERY = 1000


class Reviews:
    """Looks up what a review names, has it judged, and counts the verdict.

    `on_refusal` is called with the node's name after each recorded refusal. `on_unreviewed` is called when
    the watch shows the leader a binding that it did not admit.
    """

    def __init__(
        self,
        context: Context,
        policies: GuardPolicies,
        metrics: GuardMetrics,
        on_refusal: Callable[[str], None],
        on_unreviewed: Callable[[], None],
    ) -> None:
        self.lookup = Lookup(context, policies)
        self._context, self._policies, self._metrics = context, policies, metrics
        self._reviewer, self._state = policies.reviewer, policies.state
        self._on_refusal, self._on_unreviewed = on_refusal, on_unreviewed
        self._errors = 0
        context.cluster.subscribe(POD, self._on_pod)

    async def refusal_of_binding(self, binding: Binding, deadline: float, authenticated: bool = True) -> str:
        """Return why the binding is refused, or an empty string. An exception admits the binding."""
        counted = authenticated and not binding.dry_run
        try:
            verdict = await self._decide(binding, deadline, authenticated, counted)
        except Exception:
            self._log_error(binding.key)
            verdict = Admit(Waiver.ERROR)
        if counted:
            self._count(binding, verdict)
        if isinstance(verdict, Admit):
            return ""
        log.debug("refused a binding", extra={"pod": binding.key, "why": verdict.message})
        return verdict.message

    def refusal_of_preemption(self, victim: Pod) -> str:
        """Return why the scheduler may not preempt the pod, or an empty string."""
        context = self._context
        if context.executor.dry_run or context.paused() or not context.current():
            return ""
        try:
            needless = self._policies.preemptions.is_needless(victim, context.now())
        except Exception:
            self._log_error(victim.key)
            return ""
        self._metrics.preemptions["refused" if needless else "admitted"].inc()
        return events.PREEMPTION_REFUSAL if needless else ""

    async def _decide(self, binding: Binding, deadline: float, authenticated: bool, counted: bool) -> Verdict:
        """Look up the pod and the node, and judge the binding. With `counted`, also record the verdict."""
        context = self._context
        if context.executor.dry_run:
            return Admit()
        if not context.synced():
            return Admit(Waiver.UNKNOWN)
        if authenticated and not context.paused():
            try:
                evidence = await self.lookup.find(binding, deadline)
            except NoSuchObject:
                return Admit()
        else:
            # Anybody can send an unauthenticated review, so it must cost the API server nothing.
            evidence = self.lookup.in_cache(binding)
            # There is no `view` if the cache lacks the node, and only a placeholder if it lacks the pod.
            if not authenticated and (evidence.view is None or is_placeholder(evidence.pod)):
                return Admit()
        # From here on nothing is awaited, so the check and the entry in the ledger are one step.
        pod, now = evidence.pod, context.now()
        if pod.node or not pod.active or pod.requirements.gates:
            return Admit()  # the API server will reject this binding itself
        verdict = self._judge(evidence, binding.node, now)
        if counted:
            for event in self._reviewer.record(pod, binding.node, evidence.view, verdict, now):
                context.executor.notify(event)
        return verdict

    def _judge(self, evidence: Evidence, node: str, now: Instant) -> Verdict:
        """Return the verdict, given what the lookup has found.

        `view` is the node with its pods, or None if it was not found. `unverified` means that the cache is in
        doubt and no read of the node came in time, and `unreadable` that this read failed.
        """
        pod, view, unverified, unreadable = evidence
        if self._context.paused():
            return self._reviewer.judge_during_pause(pod, view, now) if view else Admit()
        if view is not None:
            verdict = self._reviewer.judge(pod, view, now)
            return Admit(Waiver.UNKNOWN) if unverified and verdict == Admit() else verdict
        if unreadable or not self._context.current():
            return Admit(Waiver.UNKNOWN)
        return self._reviewer.judge_unknown_node(pod, node, now)

    def _count(self, binding: Binding, verdict: Verdict) -> None:
        self._metrics.reviews["refused" if isinstance(verdict, Refuse) else "admitted"].inc()
        if isinstance(verdict, Refuse):
            self._metrics.refusals[verdict.reason].inc()
            self._on_refusal(binding.node)
        elif verdict.waiver:
            self._metrics.waivers[verdict.waiver].inc()
            self._policies.starved.note_waiver(binding.node, verdict.waiver)

    def _log_error(self, pod: str) -> None:
        if self._errors % _ERRORS_LOGGED_EVERY == 0:
            log.exception("admitting a request after an error", extra={"pod": pod})
        self._errors += 1

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is None:
            self._stop_tracking(old)
        elif not new.node:
            self._state.note_waiting(new, self._context.now())
        elif old is None or not old.node:
            self._state.note_bound(new)
            # The pod counts as reviewed only if this replica admitted it to the node that it is now on.
            reviewed = self._stop_tracking(new) == new.node
            if self._context.synced():
                self._on_arrival(new, reviewed, created_on_node=old is None and new.bound_at is None)

    def _stop_tracking(self, pod: Pod | None) -> str:
        """Forget a pod that is bound or gone, and return the node to which it was last admitted."""
        if pod is None or (record := self._state.pods.get(pod.uid)) is None:
            return ""
        if record.refused_at is not None:
            self._metrics.delay_seconds.observe(self._state.delay(pod, self._context.now()))
        del self._state.pods[pod.uid]
        return record.admitted_to

    def _on_arrival(self, pod: Pod, reviewed: bool, created_on_node: bool) -> None:
        """Account for a pod that the watch shows on a node for the first time."""
        context, starved = self._context, self._policies.starved
        if not context.leadership.leading:
            return
        if created_on_node:
            starved.note_arrival(pod, Bypass.CREATED_ON_NODE)
            return
        if context.executor.dry_run or context.paused():
            starved.note_arrival(pod, Bypass.DRY_RUN if context.executor.dry_run else Bypass.PAUSED)
            self._judge_in_hindsight(pod)
        elif not reviewed:
            starved.note_arrival(pod, Bypass.UNREVIEWED)
        if not reviewed and not context.executor.dry_run:
            self._metrics.unreviewed.inc()
            self._on_unreviewed()

    def _judge_in_hindsight(self, pod: Pod) -> None:
        """Count and log a pod's binding if the guard would have refused it, but for a dry run or a pause.

        The binding is taken from the watch, because a dry run registers no webhook.
        """
        node = self._context.cluster.nodes.get(pod.node)
        if node is None or not self._context.current():
            return
        view = ReviewedNode(node, self._context.cluster, exact=True)
        verdict = self._reviewer.judge_holds(pod, view, self._context.now())
        if isinstance(verdict, Refuse):
            self._metrics.would_refuse.inc()
            daemons = [each.daemon.key for each in verdict.holds] + [each.key for each in verdict.awaited]
            log.info(
                "would refuse", extra={"component": "guard", "pod": pod.key, "node": pod.node, "for": daemons}
            )
