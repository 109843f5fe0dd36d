"""Staged rollouts: the annotations with which a DaemonSet opts in, and the state that is stored on it."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec

from everynode.model.daemonsets import DaemonSet
from everynode.model.records import ApiStruct
from everynode.model.times import Instant, parse_duration
from everynode.model.workloads import Budget, checked_budget, resolve_budget

WAVES = "everynode.io/rollout-waves"
SOAK = "everynode.io/rollout-soak"
ROLLOUT_PAUSED = "everynode.io/rollout-paused"
ROLLOUT_REQUEST = "everynode.io/rollout-request"
"""`resume`, `promote` or `promote-full`, followed by the revision and the wave that it is meant for."""
ROLLOUT_STATE = "everynode.io/rollout-state"

ROLLOUT_HALTED = "RolloutHalted"
RECONCILING = "Reconciling"
"""The condition that Helm and Flux wait on. It is True for as long as a staged rollout is unfinished."""
ROLLOUT_NOT_ENFORCED = "RolloutNotEnforced"
STAGED_ROLLOUT = "StagedRollout"
"""The reason of our `Reconciling` condition."""

DEFAULT_SOAK = "5m"
_MOST_WAVES = 20
_PREFIX = "everynode.io/rollout-"
_KNOWN = (WAVES, SOAK, ROLLOUT_PAUSED, ROLLOUT_REQUEST, ROLLOUT_STATE)


@dataclass(frozen=True, slots=True)
class Waves:
    """How a DaemonSet asks to be rolled out. If `error` is set, its updates halt before the first wave."""

    sizes: tuple[Budget, ...] = ()
    soak: float = 0.0
    error: str = ""

    def targets(self, nodes: int) -> list[int]:
        """Return how many of these nodes are updated by the end of each wave. The last takes the rest."""
        targets, highest = [], 0
        for size in self.sizes:
            highest = min(nodes, max(highest, resolve_budget(size, nodes, round_up=True)))
            targets.append(highest)
        return [*targets, nodes]


def waves_of(daemonset: DaemonSet) -> Waves | None:
    """Return the DaemonSet's waves, or None if it has not opted in.

    A misspelt annotation opts in too, with an error, because its author expects updates to be staged.
    """
    annotations = daemonset.annotations
    if unknown := [name for name in annotations if name.startswith(_PREFIX) and name not in _KNOWN]:
        return Waves(error=f"{min(unknown)} is not a known annotation")
    if WAVES not in annotations and SOAK not in annotations:
        return None
    if daemonset.on_delete:
        return Waves(error=f"{WAVES} needs the update strategy RollingUpdate")
    return _parse_waves(annotations.get(WAVES, ""), annotations.get(SOAK, DEFAULT_SOAK))


@lru_cache(maxsize=256)
def _parse_waves(waves: str, soak: str) -> Waves:
    try:
        seconds = parse_duration(soak.strip())
    except ValueError as error:
        return Waves(error=f"{SOAK}: {error}")
    words = [word.strip() for word in waves.split(",", _MOST_WAVES)]
    try:
        sizes = tuple(
            checked_budget(int(word) if word.isascii() and word.isdigit() else word) for word in words
        )
    except ValueError:
        sizes = ()
    shares = [int(size[:-1]) for size in sizes if isinstance(size, str)]
    counts = [size for size in sizes if isinstance(size, int)]
    rising = all(each == sorted(set(each)) and 0 not in each for each in (shares, counts))
    if not sizes or not rising or max(shares, default=0) > 100:
        return Waves(error=f"{WAVES}: {waves[:60]!r} is not a rising list of sizes such as 2,10%,50%")
    return Waves(sizes, seconds)


class RolloutState(ApiStruct, frozen=True):
    """How far a DaemonSet's staged rollout has come. Revisions are named by their hash label."""

    good: str
    """The last revision that was rolled out in full."""
    revision: str
    """The revision that this state describes. It equals `good` if no staged rollout is under way."""
    started: Instant = 0.0
    wave: int = 0
    """The index of the wave that is under way, or that is soaking."""
    batch: tuple[str, ...] = ()
    """The nodes of this wave that are being updated now. They are stored before their pods are deleted."""
    halt_reason: str = ""
    halt_message: str = ""
    resumed_at: Instant = 0.0
    """Failures from before this time are ignored, and the soak starts no sooner."""
    promoted_at: Instant = 0.0
    """The nodes that were updated before this time are no longer judged."""
    undone: str = ""
    """The revision that was last rolled back automatically. It halts at once if it is applied again."""

    @property
    def under_way(self) -> bool:
        return self.revision != self.good

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


def rollout_state(daemonset: DaemonSet) -> RolloutState | None:
    """Return the stored state, or None if the DaemonSet has not opted in or has no readable state."""
    stored = daemonset.annotations.get(ROLLOUT_STATE)
    return _decode_state(stored) if stored and waves_of(daemonset) else None


@lru_cache(maxsize=256)
def _decode_state(stored: str) -> RolloutState | None:
    try:
        return msgspec.json.decode(stored, type=RolloutState)
    except (msgspec.MsgspecError, RecursionError):
        return None


def is_paused(daemonset: DaemonSet) -> bool:
    """Return True if the annotation is set to anything but `false`, so that a typing mistake still pauses."""
    return daemonset.annotations.get(ROLLOUT_PAUSED, "false").strip().lower() != "false"
