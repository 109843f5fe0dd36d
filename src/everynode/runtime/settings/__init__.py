"""The settings of `everynode run`. Each field of each group is one flag."""

from dataclasses import dataclass, field

from everynode.runtime.settings.common import COMPONENTS, CommonSettings
from everynode.runtime.settings.guard import GuardSettings
from everynode.runtime.settings.provisioner import ProvisionerSettings
from everynode.runtime.settings.repair import RepairSettings
from everynode.runtime.settings.rightsize import RightsizeSettings


@dataclass(frozen=True, slots=True)
class Settings:
    """All the flags of `everynode run`, in groups."""

    common: CommonSettings = field(default_factory=CommonSettings)
    guard: GuardSettings = field(default_factory=GuardSettings)
    repair: RepairSettings = field(default_factory=RepairSettings)
    rightsize: RightsizeSettings = field(default_factory=RightsizeSettings)
    provisioner: ProvisionerSettings = field(default_factory=ProvisionerSettings)

    @property
    def release(self) -> str:
        """The name of this installation, which its replicas share."""
        return self.common.release or self.guard.webhook_name

    @property
    def components(self) -> list[str]:
        """The names of the components to run. `--repair` implies the `repair` component."""
        wanted = self.common.components | ({"repair"} if self.repair.repair else set())
        return [name for name in COMPONENTS if name in wanted]
