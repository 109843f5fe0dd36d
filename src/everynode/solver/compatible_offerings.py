"""Decides which offerings each waiting pod may be packed onto.

The packing knows nothing about NodePool weights or zones, so these are settled here. A pod is limited to the
pools of the highest weight that can take it. If an affinity or spread term concerns the pod, it is also
limited to one topology domain, such as a zone. To choose that domain, the pods are placed one at a time on a
simulated node in each domain, under the real topology filters.

An "offering" is a node that a NodePool could launch, and `rows` is a boolean mask that selects offerings in
the `OfferingTable`. A "group" is a set of interchangeable pods.
"""

from dataclasses import dataclass

from everynode.model.nodes import HOSTNAME, Node
from everynode.placement.filter_reasons import POD_AFFINITY_UNMET, FilterStatus
from everynode.placement.topology_filters import TopologyFilters
from everynode.solver.fit_existing import ExistingCapacity
from everynode.solver.groups import PodGroup
from everynode.solver.offering_table import OfferingTable
from everynode.solver.plan_state import PlanState
from everynode.solver.problem import Flags


@dataclass(frozen=True, eq=False, slots=True)
class CompatibleOfferings:
    """A group of pods, and the rows of the offering table that they may be packed onto."""

    group: PodGroup
    rows: Flags


PodQueue = list[tuple[CompatibleOfferings, int]]
"""Numbers of pods with their offerings, in the order of placement.

Every prefix of a queue satisfies its pods' topology spread, so pods can be dropped from the end.
"""


@dataclass(slots=True)
class _DomainChoice:
    """The offerings in one combination of topology domains, and a simulated node that represents them."""

    compatible: CompatibleOfferings
    node: Node
    rank: tuple[float, float]
    """Lower is better: the negated weight of the pool, and then the lowest price."""
    pods: int = 0
    """How many pods have been assigned here. Among choices of equal rank, the one with the fewest wins."""


def compatible_offerings(state: PlanState) -> PodQueue:
    """Return the waiting pods that a new node could take, each with the offerings that it may use."""
    table, queue, simulated = state.table, PodQueue(), list[Node]()
    within = table.within(state.headroom())
    for group, pods in state.waiting.items():
        if not pods:
            continue
        rows = table.usable(group) & within
        if not (group.domain_keys or group.needs_colocation):
            queue += [(compatible, pods)] if (compatible := _in_preferred_pools(table, group, rows)) else []
        elif choices := _domain_choices(state, group, rows):
            # Add one simulated node that stays empty: a node that is launched for other pods can bring the
            # minimum of a spread down to zero.
            empty = state.add_to_topology(table.cheapest(choices[0].compatible.rows))
            simulated += [*(choice.node for choice in choices), empty]
            queue += _distribute(state, group, choices)
    for node in simulated:
        state.topology().remove_node(node.name)
    return queue


def _in_preferred_pools(table: OfferingTable, group: PodGroup, rows: Flags) -> CompatibleOfferings | None:
    """Narrow the rows to the pools of the highest weight, among those whose `minValues` can be met."""
    for pool in range(len(table.pools)):
        if table.too_few_values(pool, rows):
            rows = rows & (table.pool != pool)
    return (
        CompatibleOfferings(group, rows & (table.weight == table.weight[rows].max())) if rows.any() else None
    )


def _domain_choices(state: PlanState, group: PodGroup, rows: Flags) -> list[_DomainChoice]:
    """Split the rows by the values of the group's topology keys, and add a node of each to the topology."""
    table, choices = state.table, []
    for domain in table.domains(group.domain_keys):
        if compatible := _in_preferred_pools(table, group, rows & domain):
            row = table.cheapest(compatible.rows)
            choices.append(
                _DomainChoice(compatible, state.add_to_topology(row), (-table.weight[row], table.price[row]))
            )
    return choices


def _distribute(state: PlanState, group: PodGroup, choices: list[_DomainChoice]) -> PodQueue:
    """Assign each of the group's waiting pods to the best domain that the topology filters allow.

    Assigning a pod to one zone can make an existing node in another zone acceptable for the next pod, so the
    existing nodes are tried again before each pod.
    """
    capacity, filters, queue = ExistingCapacity(state, group), state.topology_filters(group), PodQueue()
    for _ in range(state.waiting[group]):
        if capacity.take(1):
            continue
        for choice in sorted(choices, key=lambda choice: (choice.rank, choice.pods)):
            if not (failure := _filter_new_node(filters, choice.node)):
                break
            state.last_failure[group] = failure
        else:
            break
        choice.pods += 1
        state.topology().place(state.placeholder(group), choice.node.name)
        queue.append((choice.compatible, 1))
        if group.needs_colocation:
            # The other pods must follow this one, so they wait until it has a node.
            break
    return queue


def _filter_new_node(filters: TopologyFilters, node: Node) -> FilterStatus | None:
    """Run the topology filters for a simulated node that represents all new nodes of a domain.

    Anti-affinity and spread over hostnames are skipped, because the packing enforces them.
    """
    for blocked in filters.blocked_domains():
        domain = blocked.topology_key.domain(node)
        if blocked.closed[domain] and (
            blocked.topology_key.key != HOSTNAME or blocked.status is POD_AFFINITY_UNMET
        ):
            return blocked.status_in(domain)
    return None
