"""The loop that keeps each EC2NodeClass's status up to date, and deletes unused launch templates."""

import asyncio
import logging
from collections.abc import Callable

from everynode.controllers.provisioner.cloud.ec2.launch_templates import UNUSED_FOR
from everynode.controllers.provisioner.cloud.ec2.launcher import Ec2
from everynode.controllers.provisioner.cloud.launcher import LauncherFailed
from everynode.controllers.provisioner.core.ec2_spec import launch_spec, unhonoured_fields
from everynode.controllers.provisioner.core.node_class_status import (
    failed_status,
    invalid_status,
    resolved_status,
)
from everynode.kube.tasks import run_together
from everynode.model.node_classes import EC2_NODE_CLASS, NodeClass
from everynode.reconcile.actions import Plan, Result
from everynode.runtime.component import Context
from everynode.runtime.workqueue import WorkQueue

log = logging.getLogger(__name__)

_REFRESH_EVERY = 60.0


class NodeClassLoop:
    """Looks up the subnets, security groups and images that each EC2NodeClass selects.

    It does so when the spec changes, and also once a minute, because AWS resources cannot be watched.
    """

    def __init__(self, context: Context, ec2: Ec2, on_failure: Callable[[str, LauncherFailed], None]) -> None:
        self._context, self._ec2, self._on_failure = context, ec2, on_failure
        self._classes = context.cluster.table(EC2_NODE_CLASS)
        self._queue: WorkQueue[str] = WorkQueue(_REFRESH_EVERY)
        context.cluster.subscribe(EC2_NODE_CLASS, self._on_class)

    async def run(self) -> None:
        for name in self._classes:
            self._queue.add(name)
        await run_together(self._resolve_forever(), self._delete_templates_forever())

    def _on_class(self, old: NodeClass | None, new: NodeClass | None) -> None:
        if (
            new is not None
            and (old is None or old.generation != new.generation)
            and self._context.leadership.leading
        ):
            self._queue.add(new.name)

    async def _resolve_forever(self) -> None:
        while True:
            name = await self._queue.get()
            try:
                await self._context.executor.until_acting()
                if node_class := self._classes.get(name):
                    await self._reconcile(node_class)
            except Exception:
                # A bug that one node class triggers must not stop the other loops.
                log.exception("could not resolve an EC2NodeClass", extra={"object": name})
                self._queue.add_after(name, _REFRESH_EVERY)
            finally:
                self._queue.done(name)

    async def _reconcile(self, node_class: NodeClass) -> None:
        plan, answered = await self._resolve(node_class)
        outcomes = await self._context.executor.run(plan)
        if answered and all(outcome.result is Result.DONE for outcome in outcomes):
            self._queue.forget(node_class.name)
            self._queue.add_after(node_class.name, _REFRESH_EVERY)
        else:
            self._queue.retry(node_class.name)

    async def _resolve(self, node_class: NodeClass) -> tuple[Plan, bool]:
        """Return the plan for the class's status, and whether AWS answered every call."""
        now = self._context.now
        try:
            spec = launch_spec(node_class)
            selected = await self._ec2.resolver.resolve(spec, now())
        except ValueError as error:
            return invalid_status(node_class, str(error), now()), True
        except LauncherFailed as error:
            self._on_failure("nodeclass", error)
            return failed_status(node_class, str(error), now()), False
        return resolved_status(node_class, selected, unhonoured_fields(node_class, spec), now()), True

    async def _delete_templates_forever(self) -> None:
        while True:
            await asyncio.sleep(UNUSED_FOR / 4)
            await self._context.executor.until_acting()
            try:
                await self._ec2.templates.delete_unused(self._context.now())
            except LauncherFailed as error:
                self._on_failure("sweep", error)
