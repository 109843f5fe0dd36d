"""Turns a node's shortfall into the figures and words that findings show.

A `NodeShortfall` describes a daemon that does not fit on a node. `hold` is the room that its pod needs,
`short` is what is lacking, and `ahead` is the room reserved for other missing daemons that rank before it.
"""

from collections.abc import Iterable

from everynode.diagnosis.core.findings import Shortage
from everynode.model.quantities import format_amount, minus, total
from everynode.placement.node_shortfall import NodeShortfall, requests_of


def shortages_of(shortage: NodeShortfall) -> tuple[Shortage, ...]:
    """Return, for each lacking resource, what the daemon needs and who has the node's allocatable."""
    workloads = requests_of(shortage.workloads)
    reserved = (each.delta for each in shortage.ahead)
    daemons = total((minus(requests_of(shortage.occupants), workloads), *reserved))
    columns = shortage.hold.requirements.requests, shortage.node.allocatable, daemons, workloads
    return tuple(Shortage(name, *(each.get(name, 0) for each in columns)) for name in sorted(shortage.short))


def describe_shortages(shortages: Iterable[Shortage]) -> str:
    """Return words such as `needs cpu 200m, with 100m free: short by 100m`."""
    return "; ".join(map(_describe, shortages))


def _describe(shortage: Shortage) -> str:
    amounts = shortage.needs, abs(shortage.free), shortage.short_by
    needs, free, short_by = (format_amount(shortage.resource, amount) for amount in amounts)
    room = f"with {free} free" if shortage.free >= 0 else f"on a node that is overcommitted by {free}"
    return f"needs {shortage.resource} {needs}, {room}: short by {short_by}"
