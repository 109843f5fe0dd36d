"""Updates the conditions of NodePools, NodeClaims and EC2NodeClasses."""

from collections.abc import Iterable, Sequence

from everynode.model.records import Condition
from everynode.model.times import Instant

HONOURED = "FieldsHonoured"


def fields_condition(unhonoured: Sequence[str], remarks: Sequence[str] = ()) -> Condition:
    """Return the condition that names the fields of a spec that everynode ignores, with any `remarks`."""
    ignored = [f"everynode does not act on {', '.join(unhonoured)}."] if unhonoured else []
    if message := " ".join((*ignored, *remarks)):
        return Condition(HONOURED, "False", "FieldsNotHonoured", message)
    return Condition(HONOURED, "True", HONOURED)


def merge_conditions(
    old: Sequence[Condition], wanted: Iterable[Condition], now: Instant
) -> tuple[Condition, ...]:
    """Return the old conditions updated with the wanted ones. A merge patch must send the whole list.

    A condition's transition time changes only when its status does.
    """
    conditions = {each.type: each for each in old}
    for new in wanted:
        was = conditions.get(new.type)
        since = was.since if was is not None and was.status == new.status else None
        conditions[new.type] = Condition(new.type, new.status, new.reason, new.message, since or int(now))
    return tuple(conditions.values())
