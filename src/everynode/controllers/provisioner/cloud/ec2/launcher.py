"""The `Launcher` for EC2. It launches each claim from its EC2NodeClass, or else from a launch template."""

from collections.abc import Callable, Sequence
from functools import partial

from everynode.controllers.provisioner.cloud.ec2.api import Aws
from everynode.controllers.provisioner.cloud.ec2.fleet import FleetLauncher
from everynode.controllers.provisioner.cloud.ec2.instances import SCHEME, Instances
from everynode.controllers.provisioner.cloud.ec2.launch_templates import LaunchTemplates
from everynode.controllers.provisioner.cloud.ec2.resolver import Resolver
from everynode.controllers.provisioner.cloud.ec2.run_instances import TemplateLauncher
from everynode.controllers.provisioner.cloud.launcher import (
    LauncherFailed,
    OnNoCapacity,
    launch_first_available,
)
from everynode.controllers.provisioner.core.node_classes import NodeClasses
from everynode.model.karpenter import NodeClaim
from everynode.model.machines import Machine
from everynode.model.records import Labels
from everynode.runtime.settings.provisioner import ProvisionerSettings


class Ec2:
    """Launches, lists and terminates this cluster's instances."""

    scheme = SCHEME
    deregistration_delay = 5.0

    def __init__(
        self,
        settings: ProvisionerSettings,
        node_classes: NodeClasses,
        cluster_id: Callable[[], str],
        may_act: Callable[[], bool],
    ) -> None:
        services = ["ec2"]
        services += ("eks", "iam", "ssm") if settings.ec2_cluster_name else ()
        services += ("sqs",) if settings.ec2_interruption_queue else ()
        self.aws = aws = Aws(services, may_act)
        self.resolver = Resolver(aws, settings.ec2_cluster_name, cluster_id)
        self.templates = LaunchTemplates(aws, cluster_id)
        self._node_classes, self._instances = node_classes, Instances(aws, cluster_id)
        self._from_class = FleetLauncher(aws, self._instances, self.resolver, self.templates)
        self._from_template = TemplateLauncher(
            aws, self._instances, settings.ec2_launch_template, settings.ec2_subnet
        )

    async def launch(
        self, claim: NodeClaim, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
    ) -> Machine | None:
        if obstacle := self._node_classes.obstacle(claim):
            raise LauncherFailed(obstacle)
        if node_class := self._node_classes.of(claim):
            return await self._from_class.launch(claim, node_class, choices, on_no_capacity)
        return await launch_first_available(
            partial(self._from_template.launch, claim), choices, on_no_capacity
        )

    async def machines(self, claim_uid: str = "") -> list[Machine]:
        return await self._instances.of(claim_uid)

    async def terminate(self, machine: Machine) -> bool:
        return await self._instances.terminate(machine)

    async def zones(self) -> Sequence[str]:
        return await self._from_template.zones()

    async def run(self) -> None:
        """Do nothing, because instances boot and register by themselves."""
