"""The flags of the provisioner.

The provisioner launches and removes nodes for Karpenter's NodePools, in place of Karpenter. Its launcher is
the cloud provider, and a batch is the pending pods for which it chooses nodes together.
"""

from dataclasses import dataclass
from pathlib import Path

from everynode.errors import CannotRun
from everynode.model.node_startup import STARTUP_TIMEOUT
from everynode.model.times import format_duration
from everynode.runtime.settings.flags import duration_flag, flag, one_of


@dataclass(frozen=True, slots=True)
class ProvisionerSettings:
    """The flags of the provisioner. Durations are in seconds."""

    catalog: Path | None = flag(None, "The instance types that may be launched, as CSV.", "FILE", Path)
    launcher: str = flag(
        "simulated", "What turns a NodeClaim into a machine.", "simulated|ec2", one_of("simulated", "ec2")
    )
    batch_idle: float = duration_flag(
        "1s", "Launch once no pod has started or stopped waiting for this long."
    )
    batch_max: float = duration_flag("10s", "The longest that a pod waits for others to join its batch.")
    launch_timeout: float = duration_flag(
        format_duration(STARTUP_TIMEOUT), "Give up on a NodeClaim that has no working node by then."
    )
    replace_after: float = duration_flag(
        "30s", "Replace a node once a daemon's pod has had no room on it for this long."
    )
    unhealthy_after: float = duration_flag(
        "30m", "Replace a node that has been unhealthy for this long. 0 turns this off."
    )
    leak_after: float = duration_flag("2m", "Terminate a machine of ours that is this old and has no claim.")
    ec2_launch_template: str = flag(
        "", "The launch template of --launcher ec2, by name or ID.", "NAME[:VERSION]"
    )
    ec2_subnet: tuple[str, ...] = flag(
        (), "A subnet to launch in, in place of the launch template's. Repeatable.", "ID"
    )
    ec2_cluster_name: str = flag(
        "", "The cluster's name. With it, pools launch from their EC2NodeClass.", "NAME"
    )
    ec2_interruption_queue: str = flag("", "The SQS queue of interruption notices, by name or URL.", "QUEUE")

    def __post_init__(self) -> None:
        if self.launcher == "ec2" and not (self.ec2_launch_template or self.ec2_cluster_name):
            raise CannotRun("--launcher ec2 needs --ec2-cluster-name or --ec2-launch-template")
        if self.launcher != "ec2" and (self.ec2_cluster_name or self.ec2_interruption_queue):
            raise CannotRun("--ec2-cluster-name and --ec2-interruption-queue need --launcher ec2")
        for name in ("launch_timeout", "leak_after"):
            if getattr(self, name) < 1:
                raise CannotRun(f"--{name.replace('_', '-')} must be at least 1s")
