"""The sentences, tables and JSON that report what consolidation would save."""

from collections import Counter

from everynode.diagnosis.core.wording import count, listing
from everynode.forecast.change_report import HOURS_A_MONTH
from everynode.forecast.core.savings import ProposedMove, Savings
from everynode.model.karpenter import CAPACITY_TYPE
from everynode.model.records import Json

MOVE_COLUMNS = ("Remove", "Launch", "Pods", "Saves hourly")
_MOST_NAMED = 3


def savings_summary(savings: Savings) -> str:
    """Return the sentences on the saving, and on the nodes and pods that it takes."""
    unfinished = "" if savings.complete else " The search stopped early, so more may be possible."
    if not savings.moves:
        return f"Consolidation finds no node to remove.{unfinished}"
    removed = sum(len(move.removed) for move in savings.moves)
    launched = sum(len(move.launched) for move in savings.moves)
    steps = [
        f"removing {count(removed, 'node')}",
        *([f"launching {launched:,}"] if launched else []),
        f"moving {count(sum(move.pods for move in savings.moves), 'pod')}",
    ]
    if not savings.saving:
        return f"Consolidation would save an unknown amount, by {listing(steps)}.{unfinished}"
    amount = f"{savings.saving:,.4f} an hour, {savings.saving * HOURS_A_MONTH:,.2f} a month"
    share = f"{savings.saving / savings.hourly_cost:.0%} of what the NodePools' nodes cost"
    return f"Consolidation would save {amount}, which is {share}, by {listing(steps)}.{unfinished}"


def move_cells(move: ProposedMove) -> list[str]:
    """Return a row under `MOVE_COLUMNS`."""
    types = Counter(offering.type.name for offering in move.launched.values())
    launched = [f"{number} × {name}" for name, number in types.most_common()]
    return [
        listing([node.name for node in move.removed], _MOST_NAMED),
        listing(launched, _MOST_NAMED) if launched else "nothing",
        f"{move.pods:,}",
        "unknown" if any(node.price is None for node in move.removed) else f"{move.saving:,.4f}",
    ]


def blocked_entries(savings: Savings) -> list[str]:
    return [f"{node}: {why}" for node, why in savings.blocked.items()]


def savings_json(savings: Savings) -> Json:
    return {
        "hourlyCostBefore": round(savings.hourly_cost, 6),
        "hourlyCostAfter": round(savings.hourly_cost - savings.saving, 6),
        "hourlySaving": round(savings.saving, 6),
        "complete": savings.complete,
        "moves": [_move_json(move) for move in savings.moves],
        "blocked": [{"node": node, "message": why} for node, why in savings.blocked.items()],
        "notes": savings.notes,
    }


def _move_json(move: ProposedMove) -> Json:
    return {
        "remove": [
            {"node": each.name, "instanceType": each.instance_type, "price": each.price}
            for each in move.removed
        ],
        "launch": [
            {
                "node": name,
                "pool": offering.pool.name,
                "instanceType": offering.type.name,
                "zone": offering.zone or None,
                "capacityType": offering.labels.get(CAPACITY_TYPE),
                "price": offering.type.price,
            }
            for name, offering in move.launched.items()
        ],
        "destinations": [{"node": name, "pods": pods} for name, pods in move.destinations.items()],
        "hourlySaving": round(move.saving, 6),
    }
