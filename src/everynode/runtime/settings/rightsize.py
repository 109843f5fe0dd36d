"""The flags of the rightsize component.

rightsize runs beside Karpenter. It replaces a NodeClaim that is too small for its DaemonSet pods with a
larger one, and launches nodes for the pods that the repair component is about to evict.
"""

from dataclasses import dataclass

from everynode.errors import CannotRun
from everynode.runtime.settings.flags import count, flag

_HIGHEST_CAP = 1000
"""Each launch is an entry in an annotation, and an object's annotations are limited to 256 KiB."""


@dataclass(frozen=True, slots=True)
class RightsizeSettings:
    """The `--rightsize-*` flags. The component also reads `--catalog`, and the guard's selectors."""

    rightsize_max_launches: int = flag(
        "20", "The most NodeClaims that rightsize creates in one NodePool in any hour.", "N", count
    )

    def __post_init__(self) -> None:
        if not 1 <= self.rightsize_max_launches <= _HIGHEST_CAP:
            raise CannotRun(f"--rightsize-max-launches must be from 1 to {_HIGHEST_CAP}")
