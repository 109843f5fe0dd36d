"""The provisioner component: it connects the provisioner's loops, and refuses to run beside Karpenter.

The provisioner does Karpenter's job with Karpenter's own NodePools and NodeClaims: it launches nodes for
pending pods, and sizes them to hold their DaemonSet pods too. Disruption is the removal or replacement of
working nodes. The catalog is its table of instance types, and a pass is one round of planning for the whole
cluster.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from everynode.controllers.provisioner.core.cluster_state import ClusterState
from everynode.controllers.provisioner.core.default_types import default_types
from everynode.controllers.provisioner.core.disruption.context import DisruptionRules
from everynode.controllers.provisioner.core.disruption.queue import DisruptionQueue
from everynode.controllers.provisioner.core.expected_pods import EXPECTED_POD_KINDS
from everynode.controllers.provisioner.core.karpenter_detection import is_held_by_karpenter
from everynode.controllers.provisioner.core.pools import plan_pool_update
from everynode.controllers.provisioner.core.provisioning import Provisioning
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.controllers.provisioner.core.unavailable_offerings import UnavailableOfferings
from everynode.controllers.provisioner.disruption_loop import DisruptionLoop
from everynode.controllers.provisioner.lifecycle_loop import LifecycleLoop
from everynode.controllers.provisioner.metrics import ProvisionerCollector, ProvisionerMetrics
from everynode.controllers.provisioner.pass_runner import PassRunner
from everynode.controllers.provisioner.provisioning_loop import ProvisioningLoop
from everynode.errors import CannotRun
from everynode.files.catalog import load_catalog
from everynode.kube.tasks import run_together
from everynode.model.device_classes import DEVICE_CLASS
from everynode.model.karpenter import (
    NODE_CLAIM,
    NODE_POOL,
    POOL_LABEL,
    NodePool,
)
from everynode.model.leases import KARPENTER_LEASE, Lease
from everynode.model.node_classes import EC2_NODE_CLASS
from everynode.model.nodes import NODE
from everynode.model.policies import DISRUPTION_BUDGET
from everynode.model.records import Kind, Object
from everynode.placement.filters import FILTER_KINDS
from everynode.placement.reservation_cache import ROOM_KINDS
from everynode.reconcile.actions import Outcome
from everynode.runtime.component import Component, Context
from everynode.runtime.reconcile import Reconciler
from everynode.runtime.trust_warning import warn_if_all_trusted

_DEBOUNCE = 0.25
"""The seconds from a change until its pool is reconciled, so that one pass handles many changes."""


class Provisioner(Component):
    """Runs four loops: launches, the lifecycle of NodeClaims, NodePool status, and disruption."""

    kinds: Sequence[Kind[Any]] = (
        *ROOM_KINDS,
        *FILTER_KINDS,
        DISRUPTION_BUDGET,
        NODE_POOL,
        NODE_CLAIM,
        KARPENTER_LEASE,
    )
    optional_kinds = (DEVICE_CLASS, *EXPECTED_POD_KINDS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings, cluster = context.settings.provisioner, context.cluster
        catalog = load_catalog(settings.catalog) if settings.catalog else default_types(load_catalog())
        self._state = state = ClusterState(
            context.reservations, catalog, settings.launch_timeout, bool(settings.ec2_cluster_name)
        )
        if state.node_classes.enabled:
            self.kinds = (*self.kinds, EC2_NODE_CLASS)
        unavailable, metrics = UnavailableOfferings(), ProvisionerMetrics(context.metrics)
        self._unavailable, self._metrics = unavailable, metrics
        warn_if_all_trusted(context, "provisioner")
        self._provisioning = provisioning = Provisioning(state)
        self._disruption = DisruptionQueue(
            state, _disruption_rules(context), provisioning.creates, context.now
        )
        passes = PassRunner(
            state, (*self.kinds, *self.optional_kinds), context.executor, self._record_outcomes
        )
        self._provisioning_loop = ProvisioningLoop(context, provisioning, passes, metrics)
        self._disruption_loop = DisruptionLoop(context, self._disruption, passes, metrics)
        self._lifecycle_loop = LifecycleLoop(context, state, unavailable, metrics)
        self._pool_updates: Reconciler[str] = Reconciler(
            context, lambda name, now: plan_pool_update(state, name, now), workers=1
        )
        self._karpenter: Lease | None = None
        self._karpenter_seen = asyncio.Event()
        context.metrics.register(
            ProvisionerCollector(state, provisioning, self._disruption, lambda: context.leadership.leading)
        )
        cluster.subscribe(KARPENTER_LEASE, self._on_lease)
        cluster.subscribe(NODE_POOL, self._on_pool)
        cluster.subscribe(EC2_NODE_CLASS, self._on_node_class)
        cluster.subscribe(NODE_CLAIM, self._on_node_or_claim)
        cluster.subscribe(NODE, self._on_node_or_claim)
        context.reservations.subscribe(self._on_room)

    async def serve(self) -> None:
        """Stop the process as soon as a running Karpenter is seen."""
        await self._karpenter_seen.wait()
        assert self._karpenter is not None
        raise CannotRun(
            f"Karpenter is running: {self._karpenter.holder} holds the Lease {self._karpenter.key}. "
            "The provisioner replaces it, so stop one of the two"
        )

    async def lead(self) -> None:
        if self._karpenter is None:
            self._provisioning.start_term()
            self._disruption.start_term()
            self._enqueue_all()
            await self._lifecycle_loop.find_zones()
            await run_together(
                self._provisioning_loop.run(self._cloud_state, self._disruption_loop.trigger),
                self._disruption_loop.run(self._cloud_state),
                self._lifecycle_loop.run(),
                self._pool_updates.run(),
            )

    def _cloud_state(self) -> CloudState:
        return CloudState(
            self._lifecycle_loop.zones,
            frozenset(self._unavailable.at(self.context.now())),
            frozenset(self._unavailable.claims_without_capacity),
        )

    def _record_outcomes(self, outcomes: Sequence[Outcome]) -> None:
        """Record the outcomes of a provisioning or disruption pass."""
        now = self.context.now()
        self._disruption.record_outcomes(outcomes, now)
        self._metrics.count(outcomes)
        for event in self._provisioning.record_outcomes(outcomes, now):
            self.context.executor.notify(event)

    def _on_lease(self, old: Lease | None, new: Lease | None) -> None:
        if new is not None and is_held_by_karpenter(old, new, self.context.now()):
            self._karpenter = new
            self._karpenter_seen.set()

    def _on_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if pool := new or old:
            self._enqueue(pool.name)

    def _on_node_class(self, _old: Object | None, _new: Object | None) -> None:
        self._enqueue_all()
        self._provisioning_loop.trigger()
        self._disruption_loop.trigger()

    def _on_node_or_claim(self, old: Object | None, new: Object | None) -> None:
        if (changed := new or old) and POOL_LABEL in changed.labels:
            self._enqueue(changed.labels[POOL_LABEL])

    def _on_room(self, node: str | None) -> None:
        if node is None:
            self._enqueue_all()
        else:
            self._on_node_or_claim(None, self._state.cluster.nodes.get(node))

    def _enqueue_all(self) -> None:
        for pool in self._state.pools:
            self._enqueue(pool)

    def _enqueue(self, pool: str) -> None:
        # Only the leader has workers for the queue. `lead` queues every pool when this replica takes over.
        if self.context.leadership.leading:
            self._pool_updates.queue.add_after(pool, _DEBOUNCE)


def _disruption_rules(context: Context) -> DisruptionRules:
    common, settings = context.settings.common, context.settings.provisioner
    return DisruptionRules(
        context.settings.guard.scope(context.namespace),
        settings.replace_after,
        settings.unhealthy_after,
        frozenset([common.scheduler_name] if "scheduler" in common.components else ()),
    )


COMPONENT = Provisioner
