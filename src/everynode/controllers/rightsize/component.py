"""The rightsize component: it gives NodeClaims and capacity requests to the planners, and runs the plans.

It runs beside Karpenter, and swaps a NodeClaim that is too small for its daemons for a larger one. It also
answers *capacity requests*: annotations on starved nodes, with which repair asks for a new node for the pods
that it must evict.

A node is starved if it is too full for a DaemonSet's pod, and repair is the component that evicts pods from
it. A claim is "marked" while rightsize keeps `karpenter.sh/do-not-disrupt` on it, so that Karpenter does not
consolidate it back to the wrong size.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.rightsize.core.karpenter_state import KarpenterState
from everynode.controllers.rightsize.core.planner import RIGHTSIZE_KINDS, RightsizePlanner
from everynode.errors import CannotRun
from everynode.files.catalog import load_catalog
from everynode.kube.tasks import run_together
from everynode.model.device_classes import DEVICE_CLASS
from everynode.model.karpenter import NODE_CLAIM, NODE_POOL, NodeClaim, NodePool
from everynode.model.nodes import NODE, Node
from everynode.model.rightsize import RIGHTSIZE_ANNOTATION, capacity_answer_of
from everynode.model.times import Instant
from everynode.placement.undersized_launch import claim_of
from everynode.reconcile.actions import EventSpec, Outcome, Plan, Result
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler

log = logging.getLogger(__name__)

_REQUEST_POLL = 0.5
_ACTIONS = {
    "Rightsized": "swapped",
    "CapacityLaunched": "launched",
    "ConsolidationBlocked": "kept",
    "ConsolidationAllowed": "released",
    "RightsizeRemoved": "deleted",
    "RightsizeBlocked": "blocked",
}
"""The `action` label of `everynode_rightsize_claims_total`, by the reason of the Event that it counts."""


class Rightsize(Component):
    """Reconciles NodeClaims with one worker, and answers capacity requests in rounds."""

    kinds = RIGHTSIZE_KINDS
    optional_kinds = (DEVICE_CLASS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings
        self._planner = planner = RightsizePlanner(
            context.reservations,
            load_catalog(settings.provisioner.catalog),
            settings.guard.scope(context.namespace),
            settings.rightsize.rightsize_max_launches,
        )
        self._claims: Reconciler[str] = Reconciler(
            context, self._plan, self._record_outcomes, workers=1, max_backoff=5
        )
        self._pools: Reconciler[str] = Reconciler(
            context, lambda name, _: planner.log.plan_start(name), workers=1
        )
        """Gives each NodePool an empty log of launches, which tells `everynode fix` that rightsize runs."""
        self._totals = Counter(dict.fromkeys(_ACTIONS.values(), 0))
        context.cluster.subscribe(NODE_CLAIM, self._on_claim)
        context.cluster.subscribe(NODE_POOL, self._on_pool)
        context.cluster.subscribe(NODE, self._on_node)
        context.reservations.subscribe(self._on_room)
        context.metrics.register(_RightsizeCollector(context, planner.karpenter, self._totals))

    async def serve(self) -> None:
        if "provisioner" in self.context.settings.components:
            raise CannotRun("rightsize needs Karpenter, which the provisioner replaces: run only one of them")

    async def lead(self) -> None:
        self._on_room(None)
        for pool in self._planner.karpenter.pools:
            self._pools.add(pool)
        await run_together(self._claims.run(), self._pools.run(), self._answer_requests())

    @property
    def _active(self) -> bool:
        """Whether to queue work. Only the leader has workers, and `lead` queues everything when it starts."""
        return self.context.leadership.leading and self.context.synced()

    def _on_claim(self, _: NodeClaim | None, new: NodeClaim | None) -> None:
        if new is not None and self._active:
            self._claims.add(new.name)

    def _on_pool(self, _: NodePool | None, new: NodePool | None) -> None:
        if new is not None and self._active:
            self._pools.add(new.name)

    def _on_node(self, _: Node | None, new: Node | None) -> None:
        if new is not None and RIGHTSIZE_ANNOTATION in new.annotations:
            self._on_claim(None, claim_of(self.context.cluster, new))

    def _on_room(self, node: str | None) -> None:
        """Queue every NodeClaim if `node` is None, which means that a DaemonSet or a NodePool has changed."""
        if node is None and self._active:
            for name in self._planner.karpenter.claims:
                self._claims.add(name)

    def _plan(self, name: str, now: Instant) -> Plan:
        plan = self._planner.plan(name, now)
        if self.context.executor.acting:
            self._report(plan.events)
        return plan

    def _record_outcomes(self, _: str, outcomes: Sequence[Outcome], now: Instant) -> None:
        self._planner.record_outcomes(outcomes, now)
        for outcome in outcomes:
            if outcome.result is Result.DONE:
                self._report(outcome.action.events)

    def _report(self, events: Iterable[EventSpec]) -> None:
        """Log and count one action's Events. Events can be dropped, so the log is the reliable record."""
        for event in {(event.reason, event.message): event for event in events}.values():
            level = logging.WARNING if event.warning else logging.INFO
            log.log(level, event.reason, extra={"component": "rightsize", "why": event.message})
            if action := _ACTIONS.get(event.reason):
                self._totals[action] += 1

    async def _answer_requests(self) -> None:
        while True:
            await asyncio.sleep(_REQUEST_POLL)
            try:
                await self._run_round()
            except Exception:
                # A bug that one request triggers must not stop the other components.
                log.exception("could not answer capacity requests", extra={"component": "rightsize"})
                await asyncio.sleep(10)

    async def _run_round(self) -> None:
        """If a round is due, answer all capacity requests together. The solver runs in a thread."""
        context, capacity = self.context, self._planner.capacity
        if not (context.executor.acting or context.executor.dry_run):
            return
        if (batch := capacity.start_round(context.now())) is not None:
            solution = await asyncio.to_thread(batch.solve)
            for plan in capacity.finish_round(batch, solution, context.now()):
                self._record_outcomes("", await context.executor.run(plan), context.now())


class _RightsizeCollector(Collector):
    def __init__(self, context: Context, karpenter: KarpenterState, totals: Counter[str]) -> None:
        self._context, self._karpenter, self._totals = context, karpenter, totals

    def collect(self) -> Iterator[Metric]:
        claims = CounterMetricFamily(
            "everynode_rightsize_claims", "What rightsize has done with NodeClaims.", labels=["action"]
        )
        for action, number in self._totals.items():
            claims.add_metric([action], number)
        marked = GaugeMetricFamily(
            "everynode_rightsize_marked_claims", "NodeClaims that rightsize keeps Karpenter from disrupting."
        )
        requests = GaugeMetricFamily(
            "everynode_rightsize_capacity_requests", "Starved nodes that ask for capacity.", labels=["state"]
        )
        if self._context.leadership.leading:
            karpenter = self._karpenter
            marked.add_metric([], sum(bool(karpenter.marked(claim)) for claim in karpenter.claims.values()))
            answers = map(capacity_answer_of, karpenter.requesting_nodes())
            states = Counter(
                "new" if each is None else "refused" if each.refusal else "accepted" for each in answers
            )
            for state in ("new", "accepted", "refused"):
                requests.add_metric([state], states[state])
        yield from (claims, marked, requests)


COMPONENT = Rightsize
