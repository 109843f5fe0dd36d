"""The limits within which repair works.

Repair cordons a node that is too full for a DaemonSet's pod, and can evict pods from it. The command
`everynode fix` does the same once, on request. Times are in seconds: `after` is how long the pod must have
been Pending, `timeout` how long a cordon may last, and `retry_after` the wait after a failed repair. `waived`
lists the protections against eviction that the user has turned off.
"""

from collections.abc import Collection
from dataclasses import dataclass

from everynode.model.records import Key
from everynode.placement.evictability import EvictionBlocker


@dataclass(frozen=True, slots=True)
class Policy:
    """The values of the `--repair-*` flags, and then the fields that only `everynode fix` sets."""

    evict: bool
    """If False, repair only cordons a node and waits for its pods to end."""
    after: float
    timeout: float
    retry_after: float
    max_nodes: int
    max_evictions: int
    evictions_per_minute: int
    waived: Collection[EvictionBlocker] = ()
    assume_autoscaler: bool = False
    with_rightsize: bool = False
    """Whether the rightsize component runs in the same process, so that every request gets an answer."""

    fix_id: str = ""
    """Identifies one run of `everynode fix` in the nodes' annotations. It is empty for the component."""
    allow_growth: bool = False
    """Make room even for an update whose requests look mistyped."""
    only_daemonsets: Collection[Key] | None = None
    only_victims: Collection[str] | None = None
    """The UIDs of the pods that the user agreed to evict."""
