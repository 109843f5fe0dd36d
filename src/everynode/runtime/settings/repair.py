"""The flags of the repair component.

Repair makes room on a starved node, which is one too full for the pod of a DaemonSet that belongs on it. It
cordons the node until that pod is bound, and can also evict other pods.
"""

from dataclasses import dataclass

from everynode.errors import CannotRun
from everynode.runtime.settings.flags import count, duration_flag, flag, one_of


@dataclass(frozen=True, slots=True)
class RepairSettings:
    """The `--repair` and `--repair-*` flags."""

    repair: str | None = flag(
        None,
        "Repair starved nodes: wait cordons one until enough pods end, evict moves pods. "
        "Turns on the repair component, whose default is wait.",
        "wait|evict",
        one_of("wait", "evict"),
    )
    repair_after: float = duration_flag(
        "5s", "How old a starved daemon's pod must be before a repair starts."
    )
    repair_timeout: float = duration_flag("10m", "The longest that a repair keeps a node cordoned.")
    repair_retry_after: float = duration_flag(
        "30m", "How long a node is left alone after a failed repair, and its evictions are counted."
    )
    repair_max_nodes: int = flag("2", "The most nodes under repair at once.", "N", count)
    repair_max_evictions: int = flag("5", "The most pods evicted from one node.", "N", count)
    repair_evictions_per_minute: int = flag("10", "The most pods evicted in any minute.", "N", count)
    repair_evict_jobs: bool = flag(
        False, "Let repair evict the pods of Jobs, and others that run to completion."
    )
    repair_evict_local_storage: bool = flag(False, "Let repair evict pods with emptyDir or hostPath volumes.")
    repair_assume_autoscaler: bool = flag(
        False, "An autoscaler adds nodes for pending pods. Karpenter's NodePools are found without this."
    )

    def __post_init__(self) -> None:
        for name in ("max_nodes", "max_evictions", "evictions_per_minute"):
            if not getattr(self, f"repair_{name}"):
                raise CannotRun(f"--repair-{name.replace('_', '-')} must be at least 1")
        if self.repair_timeout < 2:
            raise CannotRun("--repair-timeout must be at least 2s")
