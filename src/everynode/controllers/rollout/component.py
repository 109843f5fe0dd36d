"""The `rollout` component, which updates the DaemonSets that opt in one wave at a time.

A wave is a group of nodes, which must stay healthy for a while before the next is updated, and the rollout
halts if they do not. The component updates a node by deleting its old pod. So that Kubernetes' own ("stock")
DaemonSet controller does not do so first, a ValidatingAdmissionPolicy denies its deletions, and `PolicyGate`
maintains that policy.
"""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from everynode.controllers.rollout.core.planner import RolloutPlanner
from everynode.controllers.rollout.gate import PolicyGate
from everynode.kube.tasks import run_together
from everynode.model.daemonsets import DaemonSet
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.placement.reservation_cache import OPTIONAL_ROOM_KINDS, ROOM_KINDS
from everynode.reconcile.actions import Plan
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler

_COALESCE = 0.05
"""The delay before a plan, in seconds. A plan visits every node, so changes are handled in batches."""


class RolloutController(Component):
    """Runs the rollout planner, and keeps the admission policy in place beside the stock controller."""

    kinds = ROOM_KINDS
    optional_kinds = OPTIONAL_ROOM_KINDS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        reservations = context.reservations
        # Our own DaemonSet controller leaves deletions to this component, so only the stock one needs the
        # policy. The gate must subscribe before the planner does: the planner forgets that a deletion was its
        # own as soon as it sees the event.
        beside_stock = "daemonset" not in context.settings.components and not context.executor.dry_run
        self._gate = PolicyGate(context, self._wake, self._is_our_deletion) if beside_stock else None
        self._planner = RolloutPlanner(
            reservations,
            self._wake,
            auto_undo=context.settings.common.rollout_auto_undo,
            unenforced=self._unenforced,
        )
        self._reconciler = Reconciler(context, self._plan, self._planner.record_outcomes, workers=4)
        context.metrics.register(_RolloutCollector(context, self._planner))

    async def lead(self) -> None:
        self._planner.start_over()
        await run_together(self._reconciler.run(), *([self._gate.run()] if self._gate else []))

    def _plan(self, key: Key, now: Instant) -> Plan:
        daemonset = self.context.cluster.daemonsets.get(key)
        if daemonset and self._gate and self._gate.is_changing(daemonset):
            return Plan()
        return self._planner.plan(key, now)

    def _wake(self, key: Key) -> None:
        # A follower queues nothing, since `start_over` queues every DaemonSet on taking the lead.
        if self.context.leadership.leading:
            self._reconciler.queue.add_after(key, _COALESCE)

    def _is_our_deletion(self, pod: Pod) -> bool:
        return self._planner.is_deleting(pod)

    def _unenforced(self, daemonset: DaemonSet) -> str:
        return self._gate.unenforced(daemonset) if self._gate else ""


class _RolloutCollector(Collector):
    """Reads the rollouts' state at scrape time. Only the leader reports it."""

    def __init__(self, context: Context, planner: RolloutPlanner) -> None:
        self._context, self._planner = context, planner

    def collect(self) -> Iterator[Metric]:
        labels = ["namespace", "daemonset"]
        halted = GaugeMetricFamily(
            "everynode_rollout_halted", "1 while a staged rollout is halted.", labels=[*labels, "reason"]
        )
        wave = GaugeMetricFamily(
            "everynode_rollout_wave", "The present wave, or 0 between rollouts.", labels=labels
        )
        new_nodes = GaugeMetricFamily(
            "everynode_rollout_new_nodes",
            "Nodes that got an unproven revision outside the waves.",
            labels=labels,
        )
        enforced = GaugeMetricFamily(
            "everynode_rollout_enforced", "0 if the stock controller can bypass the waves.", labels=labels
        )
        for key, summary in self._planner.summaries().items() if self._context.leadership.leading else ():
            names, state = key.split("/"), summary.state
            if state.halt_reason:
                halted.add_metric([*names, state.halt_reason], 1)
            wave.add_metric(names, summary.wave if state.under_way else 0)
            new_nodes.add_metric(names, summary.new_nodes)
            enforced.add_metric(names, not self._planner.unenforced(self._context.cluster.daemonsets[key]))
        yield from (halted, wave, new_nodes, enforced)


COMPONENT = RolloutController
