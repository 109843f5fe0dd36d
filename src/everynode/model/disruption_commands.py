"""The annotations on NodeClaims in which the provisioner stores the state of its disruption queue."""

from typing import TypeVar

import msgspec

from everynode.model.records import ApiStruct, Object
from everynode.model.times import Instant

COMMAND = "everynode.io/disruption"
BACKOFF = "everynode.io/disruption-backoff"
COOL_DOWN = "everynode.io/cool-down"
VERSION = 1


class DisruptionCommand(ApiStruct, frozen=True):
    """A decision to remove some nodes together, once their pods have room elsewhere."""

    version: int
    id: str
    reason: str
    message: str
    started: Instant
    claims: tuple[str, ...]
    """The NodeClaims to remove. The command is complete only if each that still exists has a copy of it."""
    replacements: tuple[str, ...] = ()
    """The NodeClaims that are launched for it."""


class DisruptionBackoff(ApiStruct, frozen=True):
    """How many commands for a NodeClaim were cancelled, and when the next may start."""

    version: int
    failures: int
    until: Instant
    generation: int
    """The generation of the NodePool. Editing the pool ends the back-off."""


class CoolDown(ApiStruct, frozen=True):
    """Until when a node that has received moved pods is not consolidated."""

    version: int
    until: Instant
    workloads: int
    """How many workloads the node then had. The cool-down does not apply while it has fewer."""


_Stored = TypeVar("_Stored", DisruptionCommand, DisruptionBackoff, CoolDown)


def encode(stored: _Stored) -> str:
    """Return the value of the annotation that stores this."""
    return msgspec.json.encode(stored).decode()


def command_of(claim: Object) -> DisruptionCommand | None:
    """Return the command that removes this NodeClaim, or None if there is none or it cannot be read."""
    return _read(claim.annotations.get(COMMAND), DisruptionCommand)


def backoff_of(claim: Object) -> DisruptionBackoff | None:
    """Return the NodeClaim's back-off, or None if there is none or it cannot be read."""
    return _read(claim.annotations.get(BACKOFF), DisruptionBackoff)


def cool_down_of(claim: Object) -> CoolDown | None:
    """Return the NodeClaim's cool-down, or None if there is none or it cannot be read."""
    return _read(claim.annotations.get(COOL_DOWN), CoolDown)


def _read(text: str | None, struct: type[_Stored]) -> _Stored | None:
    try:
        stored = msgspec.json.decode(text, type=struct) if text else None
    except msgspec.MsgspecError:
        return None
    return stored if stored is not None and stored.version == VERSION else None
