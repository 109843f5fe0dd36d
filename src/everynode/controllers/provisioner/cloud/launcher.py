"""The interface of a launcher, which starts and terminates machines.

A launcher is to everynode's provisioner what a cloud provider is to Karpenter: it gets a machine for each
NodeClaim. A claim's "choices" are the label sets that its node may have, one for each acceptable instance
type and zone. There is a launcher for EC2 and a simulated one.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from everynode.model.karpenter import NodeClaim
from everynode.model.machines import Machine
from everynode.model.records import Labels


class LauncherFailed(Exception):
    """A launcher call failed, and may or may not have taken effect. Making it again is safe."""


class NoCapacity(LauncherFailed):
    """The cloud has no capacity for this offering. Nothing was launched, so another can be tried."""


OnNoCapacity = Callable[[Labels, str], None]
"""Called with the labels of a choice that cannot be launched just now, and the reason."""


class Launcher(Protocol):
    """What the provisioner needs from a cloud."""

    scheme: str
    """The prefix of its provider IDs, such as `aws:///`."""
    deregistration_delay: float
    """How many seconds a drain waits for the cloud's load balancers to deregister a node."""

    async def launch(
        self, claim: NodeClaim, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
    ) -> Machine | None:
        """Launch a machine with the labels of one of the choices, which are in order of preference.

        Return None if none was launched for lack of capacity. The choices that remain can then be tried.
        """

    async def machines(self, claim_uid: str = "") -> list[Machine]:
        """Return the machines that this cluster owns, or those of one claim, until they have shut down."""

    async def terminate(self, machine: Machine) -> bool:
        """Terminate the machine if this cluster owns it. Return whether it is known to have gone."""

    async def zones(self) -> Sequence[str]:
        """Return the zones in which it can launch, or nothing if it does not limit them."""

    async def run(self) -> None:
        """Do any background work. It may return at once."""


async def launch_once(
    launcher: Launcher, claim: NodeClaim, choices: Sequence[Labels], on_no_capacity: OnNoCapacity
) -> Machine | None:
    """Return the claim's machine if it has one, and otherwise launch it."""
    # An earlier attempt may have launched a later choice, and its response may have been lost.
    if earlier := [each for each in await launcher.machines(claim.uid) if not each.shutting_down]:
        return min(earlier, key=lambda machine: (machine.launched, machine.provider_id))
    return await launcher.launch(claim, choices, on_no_capacity)


async def launch_first_available(
    launch: Callable[[Labels], Awaitable[Machine]], choices: Sequence[Labels], on_no_capacity: OnNoCapacity
) -> Machine | None:
    """Call `launch` for each choice in turn, until one does not raise `NoCapacity`."""
    for labels in choices:
        try:
            return await launch(labels)
        except NoCapacity as error:
            on_no_capacity(labels, str(error))
    return None
