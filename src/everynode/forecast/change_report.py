"""The sentences, tables and JSON that report the result of `everynode plan --change`."""

from collections import Counter
from collections.abc import Sequence

from everynode.diagnosis.core.wording import count, listing
from everynode.forecast.core.change import Change, DaemonChange
from everynode.forecast.core.forecast import MovedPod, UnplacedWorkload
from everynode.model.quantities import CPU, MEMORY
from everynode.model.records import Json

HOURS_A_MONTH = 730
DAEMON_COLUMNS = ("DaemonSet", "Nodes", "Gained", "Lost", "Reserved CPU", "Reserved memory")

_MOST_NAMED = 8


def _cpus(millicores: int) -> str:
    return f"{millicores / 1000:+,.3f}".rstrip("0").rstrip(".") if millicores else "0"


def _memory(amount: int) -> str:
    if abs(amount) >= 1024**3:
        return f"{amount / 1024**3:+,.1f}".removesuffix(".0") + " GiB"
    return f"{amount / 1024**2:+,.0f} MiB" if amount else "0"


def daemon_cells(each: DaemonChange) -> list[str]:
    """Return a row under `DAEMON_COLUMNS`."""
    same = each.nodes_before == each.nodes_after
    nodes = f"{each.nodes_after:,}" if same else f"{each.nodes_before:,} to {each.nodes_after:,}"
    growth = _cpus(each.growth(CPU)), _memory(each.growth(MEMORY))
    return [each.daemon, nodes, f"{len(each.gained):,}", f"{len(each.lost):,}", *growth]


def change_summary(change: Change) -> list[str]:
    """Return sentences on the reservations, the pods to move, the further nodes and the cost."""
    sentences = []
    cpu, memory = (sum(each.growth(name) for each in change.daemons) for name in (CPU, MEMORY))
    if cpu or memory:
        amounts = listing([*([f"{_cpus(cpu)} CPU"] if cpu else []), *([_memory(memory)] if memory else [])])
        worth = sum(each.reserved_cost for each in change.daemons) * HOURS_A_MONTH
        priced = f", which is worth {worth:+,.2f} a month at the nodes' prices" if worth else ""
        sentences.append(f"The daemons' reservations on the existing nodes change by {amounts}{priced}.")
    if moved := change.after.moved:
        sentences.append(f"{count(len(moved), 'pod')} would have to move to make room for daemons.")
    if further := change.further_nodes:
        nodes = count(abs(further), "more node" if further > 0 else "fewer node")
        sentences.append(f"The cluster would need {nodes}.")
    elif change.newly_unplaced or (change.newly_starved and not moved):
        sentences.append("No more nodes would be launched.")
    else:
        sentences.append("The cluster would need no more nodes.")
    difference = round(change.cost_after - change.cost_before, 6)
    subject = "The cost of the nodes that have a price" if change.unpriced_nodes else "The cost"
    if not change.has_prices:
        sentences += ["The cost is unknown, because no node has a price."] if change.unpriced_nodes else []
    elif difference:
        costs = f"from {change.cost_before:,.4f} to {change.cost_after:,.4f} an hour"
        sentences.append(f"{subject} goes {costs}: {difference * HOURS_A_MONTH:+,.2f} a month.")
    else:
        sentences.append(f"{subject} stays at {change.cost_after:,.4f} an hour.")
    if change.old_faults:
        sentences.append(f"The verdict ignores {count(change.old_faults, 'fault')} from before the change.")
    return sentences


def lost_entries(change: Change) -> list[str]:
    return [f"{each.daemon}: {listing(each.lost, _MOST_NAMED)}" for each in change.daemons if each.lost]


def moved_entries(moved: Sequence[MovedPod]) -> list[str]:
    """Return a line for each workload that has pods to move, the one with the most first."""
    pods = Counter(each.workload for each in moved)
    return [f"{workload} ({count(number, 'pod')})" for workload, number in pods.most_common()]


def unplaced_json(unplaced: Sequence[UnplacedWorkload]) -> list[Json]:
    return [{"workload": key, "count": pods, "message": why} for key, pods, why in unplaced]


def change_json(change: Change) -> Json:
    return {
        "failures": [*change.after.missing_input, *change.failures],
        "daemons": [_daemon_json(each) for each in change.daemons],
        "newlyStarved": [each._asdict() for each in change.newly_starved],
        "newlyUnplaced": unplaced_json(change.newly_unplaced),
        "podsToMove": [each._asdict() for each in change.after.moved],
        "furtherNodes": change.further_nodes,
        "hourlyCostBefore": round(change.cost_before, 6),
        "hourlyCostAfter": round(change.cost_after, 6),
        "unpricedNodes": change.unpriced_nodes,
    }


def _daemon_json(each: DaemonChange) -> Json:
    def reserved(millicores: int, memory: int) -> Json:
        return {"cpu": millicores / 1000, "memory": memory}

    return {
        "daemon": each.daemon,
        "nodesBefore": each.nodes_before,
        "nodesAfter": each.nodes_after,
        "nodesGained": each.gained,
        "nodesLost": each.lost,
        "reservedBefore": reserved(each.reserved_before[CPU], each.reserved_before[MEMORY]),
        "reservedAfter": reserved(each.reserved_after[CPU], each.reserved_after[MEMORY]),
        "reservedHourlyCostChange": round(each.reserved_cost, 6),
    }
