"""The loop that carries out each NodeClaim's lifecycle. It makes every call to the launcher.

The launcher is the provisioner's cloud provider, EC2 or simulated, which starts and terminates machines.
`core/lifecycle.py` decides each claim's next step, from launch to drain and termination. This loop also
terminates leaked machines, and acts on EC2's interruption notices.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any

from everynode.controllers.provisioner.cloud.launcher import Launcher, LauncherFailed, launch_once
from everynode.controllers.provisioner.cloud.simulated import SimulatedLauncher
from everynode.controllers.provisioner.core.cluster_state import ClusterState, has_disrupted_taint
from everynode.controllers.provisioner.core.garbage_collection import collect_garbage
from everynode.controllers.provisioner.core.interruptions import InterruptionNotice, plan_interruption
from everynode.controllers.provisioner.core.lifecycle import LaunchMachine, Lifecycle, TerminateMachine
from everynode.controllers.provisioner.core.unavailable_offerings import UnavailableOfferings
from everynode.controllers.provisioner.metrics import ProvisionerMetrics
from everynode.kube.tasks import run_together
from everynode.model.karpenter import CAPACITY_TYPE, NODE_CLAIM, NodeClaim
from everynode.model.nodes import INSTANCE_TYPE, NODE, ZONE, Node
from everynode.model.pods import Pod
from everynode.model.policies import NAMESPACE
from everynode.model.records import Labels
from everynode.model.times import Instant
from everynode.reconcile.actions import Delete, EventSpec, Plan, Result
from everynode.runtime.component import Context
from everynode.runtime.reconcile import Reconciler
from everynode.runtime.workqueue import WorkQueue

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 4
"""The most launches and terminations in flight."""


class LifecycleLoop:
    """Reconciles NodeClaims. Launcher calls are slow, so they have their own queue and workers."""

    def __init__(
        self,
        context: Context,
        state: ClusterState,
        unavailable: UnavailableOfferings,
        metrics: ProvisionerMetrics,
    ) -> None:
        self._context, self._state, self._unavailable, self._metrics = context, state, unavailable, metrics
        self._cloud_loops: list[Callable[[], Coroutine[Any, Any, None]]] = []
        self._launcher = self._make_launcher()
        self._lifecycle = Lifecycle(state, unavailable, self._launcher.deregistration_delay)
        self._claims: Reconciler[str] = Reconciler(
            context, self._plan, metrics.counting(self._lifecycle.record_outcomes)
        )
        self._calls: WorkQueue[str] = WorkQueue()
        self._terminated_leaks: set[str] = set()
        """The provider IDs of the leaked machines that are shutting down, and that still have a Node."""
        self.zones: Sequence[str] = ()
        context.cluster.subscribe(NODE_CLAIM, self._on_claim)
        context.cluster.subscribe(NODE, self._on_node)
        context.cluster.occupancy.subscribe(self._on_occupant)

    async def run(self) -> None:
        for name in self._state.claims:
            self._claims.add(name)
        callers = (self._make_calls() for _ in range(_CALLS_AT_ONCE))
        loops = (self._claims.run, self._launcher.run, self._collect_garbage_forever, *self._cloud_loops)
        await run_together(*(loop() for loop in loops), *callers)

    async def find_zones(self) -> None:
        """Ask the launcher where it can launch. If that fails, the last answer is kept."""
        try:
            self.zones = await self._launcher.zones()
        except LauncherFailed as error:
            self._report_failure("zones", error)

    def _make_launcher(self) -> Launcher:
        """Return the launcher that `--launcher` names, and add the loops that it needs to `_cloud_loops`."""
        context, settings = self._context, self._context.settings.provisioner
        if settings.launcher == "simulated":
            return SimulatedLauncher(context.cluster, self._state.catalog, context.executor.do)
        # boto3 is optional, and slow to import.
        from everynode.controllers.provisioner.cloud.ec2.interruption_loop import InterruptionLoop
        from everynode.controllers.provisioner.cloud.ec2.launcher import Ec2
        from everynode.controllers.provisioner.cloud.ec2.node_class_loop import NodeClassLoop

        # The UID of kube-system identifies the cluster. Two clusters in one account could share a name.
        def cluster_id() -> str:
            return context.cluster.table(NAMESPACE)["kube-system"].uid

        ec2 = Ec2(settings, self._state.node_classes, cluster_id, lambda: context.executor.acting)
        if settings.ec2_cluster_name:
            self._cloud_loops.append(NodeClassLoop(context, ec2, self._report_failure).run)
        if settings.ec2_interruption_queue:
            notices = InterruptionLoop(ec2.aws, settings.ec2_interruption_queue, self._on_interruption)
            self._cloud_loops.append(
                partial(notices.run, context.executor.until_acting, self._report_failure)
            )
        return ec2

    async def _on_interruption(self, notice: InterruptionNotice) -> bool:
        """Act on a notice, and return whether that is done."""
        plan = plan_interruption(self._state, self._unavailable, notice, self._context.now())
        outcomes = await self._context.executor.run(plan)
        self._metrics.count(outcomes)
        return all(outcome.result in (Result.DONE, Result.STALE) for outcome in outcomes)

    def _enqueue(self, name: str) -> None:
        """Queue a claim on the leader. A follower would keep the name of every claim that ever existed."""
        if self._context.leadership.leading:
            self._claims.add(name)

    def _on_claim(self, _: NodeClaim | None, new: NodeClaim | None) -> None:
        if new is not None:
            self._enqueue(new.name)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and (claim := self._state.claim_of(node)):
            self._enqueue(claim.name)

    def _on_occupant(self, name: str, _old: Pod | None, new: Pod | None) -> None:
        """Reconcile the claim of a draining node when one of its pods has gone."""
        if new is None and (node := self._state.cluster.nodes.get(name)) and has_disrupted_taint(node):
            self._on_node(node, node)

    def _plan(self, name: str, now: Instant) -> Plan:
        """Return the claim's next API writes, or queue the launcher call that it needs."""
        step = self._lifecycle.plan(name, now)
        if isinstance(step, Plan):
            return step
        if self._context.executor.dry_run:
            log.info(
                "would launch" if isinstance(step, LaunchMachine) else "would terminate",
                extra={"claim": name},
            )
        else:
            self._calls.add(name)
        return Plan()

    async def _make_calls(self) -> None:
        while True:
            name = await self._calls.get()
            try:
                await self._context.executor.until_acting()
                # Plan again, because the claim may have changed while it was queued.
                step = self._lifecycle.plan(name, self._context.now())
                if not isinstance(step, Plan):
                    await self._call(step)
            finally:
                self._calls.done(name)
                self._claims.add(name)

    async def _call(self, step: LaunchMachine | TerminateMachine) -> None:
        try:
            await (self._launch(step) if isinstance(step, LaunchMachine) else self._terminate(step.claim))
        except LauncherFailed as error:
            self._lifecycle.failed(step.claim, str(error), self._context.now())
            self._report_failure(
                "start" if isinstance(step, LaunchMachine) else "terminate", error, claim=step.claim.name
            )

    async def _launch(self, step: LaunchMachine) -> None:
        claim, context = step.claim, self._context

        def on_no_capacity(labels: Labels, message: str) -> None:
            self._unavailable.add(labels, context.now())
            self._metrics.shortages.inc()
            where = f" in {labels[ZONE]}" if ZONE in labels else ""
            text = f"No capacity for {labels.get(INSTANCE_TYPE) or labels[CAPACITY_TYPE]}{where}: {message}"
            context.executor.notify(EventSpec(NODE_CLAIM, claim, "TypeUnavailable", text, warning=True))

        if machine := await launch_once(self._launcher, claim, step.choices, on_no_capacity):
            self._lifecycle.launched(claim, machine)
            self._metrics.launches.labels(claim.pool).inc()
            log.info("launched", extra={"claim": claim.name, "machine": machine.provider_id})

    async def _terminate(self, claim: NodeClaim) -> None:
        if claim.provider_id and not claim.provider_id.startswith(self._launcher.scheme):
            raise LauncherFailed(f"another launcher started {claim.provider_id}, and only it can end it")
        all_gone = True
        for machine in await self._launcher.machines(claim.uid):
            all_gone &= await self._launcher.terminate(machine)
            if not machine.shutting_down:
                log.info("terminated", extra={"claim": claim.name, "machine": machine.provider_id})
        if all_gone:
            self._lifecycle.terminated(claim)
        else:
            self._lifecycle.shutting_down(claim, self._context.now())

    async def _collect_garbage_forever(self) -> None:
        age = self._context.settings.provisioner.leak_after
        while True:
            await asyncio.sleep(age / 2)
            await self._context.executor.until_acting()
            await self.find_zones()
            try:
                await self._collect_garbage(self._context.now() - age)
            except LauncherFailed as error:
                self._report_failure("sweep", error)

    async def _collect_garbage(self, before: Instant) -> None:
        """Terminate machines without a NodeClaim, and delete NodeClaims without a machine."""
        executor = self._context.executor
        machines = await self._launcher.machines()
        self._terminated_leaks = set(filter(self._state.node_with, self._terminated_leaks))
        found = collect_garbage(self._state, machines, self._launcher.scheme, before, self._terminated_leaks)
        self._metrics.count(await executor.run(Plan([found.actions] if found.actions else (), found.events)))
        for machine in found.leaked:
            has_gone = await self._launcher.terminate(machine)
            self._metrics.leaks.inc()
            log.warning("terminated a machine that no NodeClaim owns", extra={"machine": machine.provider_id})
            if not has_gone:
                self._terminated_leaks.add(machine.provider_id)
            elif node := self._state.node_with(machine.provider_id):
                await executor.do(Delete(NODE, node, why="its machine had no NodeClaim"))

    def _report_failure(self, call: str, error: LauncherFailed, **about: str) -> None:
        self._metrics.errors.labels(call).inc()
        log.warning("the launcher failed", extra={"call": call, "error": str(error), **about})
