"""Explains why a pod is unplaced, and why a NodePool can launch no node.

An "offering" is a node that a NodePool could launch, and `rows` is a boolean mask that selects offerings in
the `OfferingTable`. A "group" is a set of interchangeable pods, which all get the same message.
"""

import numpy as np

from everynode.model.quantities import PODS, describe_resources, format_amount, shortfall
from everynode.model.requests import clashing_ports
from everynode.model.selectors import Requirement, Selector
from everynode.model.taints import untolerated
from everynode.placement.daemon_coverage import expected_nodes
from everynode.placement.filter_reasons import NOT_SELECTED
from everynode.solver.groups import PodGroup, label_values
from everynode.solver.offering_table import OfferingTable, filter_static
from everynode.solver.offerings import why_no_offerings
from everynode.solver.plan_state import PlanState
from everynode.solver.problem import Flags
from everynode.solver.snapshot import Snapshot
from everynode.solver.solution import PoolSummary


def summarize_pools(snapshot: Snapshot) -> dict[str, PoolSummary]:
    """Return, by pool name, the daemons that its nodes would run, and any reason why it can launch none."""
    # A pool may leave a label open, such as the capacity type. Try each value that a daemon selects.
    selected = label_values(daemon.requirements for daemon in snapshot.daemons)
    expected = {
        daemon.key: selector
        for daemon in snapshot.daemons
        if isinstance(selector := expected_nodes(daemon.daemonset), Selector)
    }
    for selector in expected.values():
        for key in (*selector.match_labels, *(each.key for each in selector.match_expressions)):
            selected.setdefault(key, set())
    table, summaries = OfferingTable(snapshot, [], also_asked=selected), {}
    for place, pool in enumerate(snapshot.pools):
        rows = table.pool == place
        overheads = {table.offerings[row].overhead.daemons for row in np.flatnonzero(rows).tolist()}
        if not rows.any():
            problem = why_no_offerings(pool, snapshot)
        else:
            problem = "" if (rows & table.holds_daemons).any() else _daemons_too_large(table, rows)
        excluded = frozenset(
            key
            for key, selector in expected.items()
            for row in np.flatnonzero(rows).tolist()
            if key not in table.offerings[row].overhead.daemons and selector.matches(table.node(row).labels)
        )
        summaries[pool.name] = PoolSummary(frozenset().union(*overheads), problem, pool.grows, excluded)
    return summaries


def why_unplaced(snapshot: Snapshot, state: PlanState, group: PodGroup) -> str:
    """Return the message for the group's unplaced pods. Pools with the same reason are listed together."""
    if pin := group.sample.pinned_to:
        exists = any(existing.node.name == pin for existing in snapshot.nodes)
        return f"it can only run on node {pin}, which {'cannot take it' if exists else 'does not exist'}"
    if not snapshot.pools:
        return "no node can take it, and there is no NodePool to launch one from"
    pools_by_reason: dict[str, list[str]] = {}
    for place, pool in enumerate(snapshot.pools):
        rows = state.table.pool == place
        reason = _in_pool(state, group, place, rows) if rows.any() else why_no_offerings(pool, snapshot)
        pools_by_reason.setdefault(reason, []).append(pool.name)
    return "; ".join(f"NodePool {', '.join(names)}: {reason}" for reason, names in pools_by_reason.items())


def _in_pool(state: PlanState, group: PodGroup, pool: int, rows: Flags) -> str:
    """Describe the first test that all the pool's remaining offerings fail."""
    table = state.table
    if not (rows & table.admitting[group]).any():
        return _not_admitted(table, group, rows)
    rows = rows & table.admitting[group]
    if not (rows & table.usable(group)).any():
        return _too_large(table, group, rows)
    rows &= table.usable(group)
    headroom = state.headroom()
    within = rows & table.within(headroom)
    if within.any() and (unmet := table.too_few_values(pool, rows)):
        return f"minValues asks for {unmet[1]} values of {unmet[0]}, and the types that suit have fewer"
    if within.any() and group in state.last_failure:
        return state.last_failure[group].reason.replace("node(s)", "its nodes", 1)
    limits = table.pools[pool].limits
    over = (table.size[rows] > headroom[pool]).any(axis=0)
    reached = {name: limits[name] for name, is_over in zip(table.limited, over, strict=True) if is_over}
    return f"another node for the pod would exceed its limits ({describe_resources(reached or limits)})"


def _not_admitted(table: OfferingTable, group: PodGroup, rows: Flags) -> str:
    """Describe the host port, taint, volume or label that keeps the pods off all these offerings."""
    requirements = group.sample.requirements
    judged = [(row, filter_static(group, table.node(row))) for row in np.flatnonzero(rows).tolist()]
    for row, failure in judged:
        if failure is None:
            taken = table.offerings[row].overhead.ports
            for port in clashing_ports(taken, requirements.ports):
                return f"host port {port} is taken on every node by {taken[port]}"
            if apart := group.apart_from_daemons.intersection(table.offerings[row].overhead.daemons):
                return f"pod anti-affinity keeps it off the nodes that run DaemonSet {min(apart)}"
            if group.beside_daemons:
                return f"its pod affinity needs DaemonSet {min(group.beside_daemons)}, which its nodes lack"
    if taints := untolerated(table.node(judged[0][0]).taints, requirements.tolerations):
        return f"the pod does not tolerate its taint {taints[0]}"
    for _, failure in judged:
        if failure is not None and failure is not NOT_SELECTED:
            return failure.reason.replace("node(s)", "its nodes", 1)
    wanted = [Requirement(key, "In", (value,)) for key, value in requirements.node_selector.items()]
    if requirements.node_affinity is not None and len(requirements.node_affinity.node_selector_terms) == 1:
        wanted += requirements.node_affinity.node_selector_terms[0].match_expressions
    for each in wanted:
        if not any(each.allows(table.node(row).labels.get(each.key)) for row, _ in judged):
            return f"none of its nodes would match the pod's node selector or affinity ({each})"
    return "none of its nodes would match the pod's node selector and affinity"


def _too_large(table: OfferingTable, group: PodGroup, rows: Flags) -> str:
    """Describe the resource that all these offerings lack."""
    requests = group.sample.requirements.requests
    if not (rows & table.holds_daemons).any():
        return _daemons_too_large(table, rows)
    most = dict(
        zip(table.resources, table.room[rows & table.holds_daemons].max(axis=0).tolist(), strict=True)
    )
    for name, amount in requests.items():
        if amount > most[name] and name == PODS:
            return "its daemons take every pod slot of its instance types"
        if amount > most[name]:
            needed, left = format_amount(name, amount), format_amount(name, int(most[name]))
            return (
                f"the pod needs {name} {needed}, and no instance type has more than {left} beside its daemons"
            )
    needs = describe_resources({name: amount for name, amount in requests.items() if name != PODS})
    return f"no instance type has all of {needs} beside its daemons"


def _daemons_too_large(table: OfferingTable, rows: Flags) -> str:
    """Describe what the most expensive of these offerings lacks for its daemons."""
    offering = table.offerings[np.where(rows, table.price, -1).argmax()]
    short = describe_resources(shortfall(offering.overhead.requests, offering.allocatable))
    daemons = ", ".join(offering.overhead.daemons)
    return f"no instance type can hold its daemons ({daemons}): {offering.type.name} is short of {short}"
