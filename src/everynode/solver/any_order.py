"""Decides whether evicted pods are sure to find a node, in whatever order and place they are scheduled.

kube-scheduler does not know our packing. It takes the pods as they come, and gives each one any node that
passes the filters. A pod is left without a node only if the other pods can block every node that it could
use. The checks here prove that they cannot. They may refuse pods that would in fact always fit, but they
never accept pods that might not.

Consolidation asks this about the pods of the nodes that it would remove. A "group" is a set of pods that no
scheduling rule can tell apart, and an "open" node is one that may get more pods. A "domain" is the nodes that
share a value of a topology key, such as a zone. In the arrays, `kind` is the index of a group, and `place` is
the index of an open node.

The proof looks at the last pod of each group to be scheduled, and assumes the worst of all the others:

1. List the open nodes on which the pod passes the filters now (`_usable`).
2. Show that the other pods are too few or too small to block all of those nodes (`_cannot_be_blocked`).
3. If several moving pods compete for domains through spread or anti-affinity, do step 2 for each domain
   instead. Then show that the domains that pass it allow all of those pods (`_domains_take`).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import inf

import numpy as np

from everynode.model.nodes import HOSTNAME
from everynode.model.pods import Pod
from everynode.placement.attachments import Attached
from everynode.placement.builtin_filters import NodeResourcesFit
from everynode.placement.filter_interface import NodeFilter
from everynode.solver.groups import PodGroup, groups_of
from everynode.solver.offering_table import OfferingTable, filter_static
from everynode.solver.plan_state import PlanState
from everynode.solver.problem import Flags, Floats, Indexes
from everynode.solver.snapshot import Snapshot


def order_dependent(groups: Sequence[PodGroup]) -> list[PodGroup]:
    """Return the groups whose pods may not pass the filters on their planned nodes until others have moved.

    Those are pods with affinity to another moving pod, and pods that share a spread or anti-affinity term
    with moving pods of another workload, unless its topology key is the hostname.
    """
    matched = {term for group in groups for term in group.matched_by}
    concerned = defaultdict[object, set[object]](set)
    for group in groups:
        for term in group.domain_terms:
            # Groups that have the same terms, and are selected by the same terms, count as one workload.
            concerned[term].add((group.terms, group.matched_by))
    return [
        group
        for group in groups
        if any((term.query, term.key) in matched for term in group.terms.affinity)
        or any(term in matched and len(concerned[term]) > 1 for term in group.domain_terms)
    ]


def fits_in_any_order(snapshot: Snapshot) -> bool:
    """Return whether the snapshot's pods are certain to fit on its open nodes, without a launch."""
    groups = groups_of(snapshot)
    if snapshot.unplaceable or order_dependent(groups):
        return False
    return not groups or all(map(_WorstCase(snapshot, groups).always_fits, groups))


class _WorstCase:
    """Asks, for one pod at a time, whether the other pods could take all the room that it can use."""

    def __init__(self, snapshot: Snapshot, groups: Sequence[PodGroup]) -> None:
        self._groups = groups
        self._state = PlanState(snapshot, OfferingTable(replace(snapshot, pools=()), groups), groups)
        self._open = self._state.open_nodes()
        self._need = np.array([self._state.table.need[group] for group in groups])
        """group × resource: the requests of one pod."""
        self._counts = np.array([len(group.pods) for group in groups], dtype=float)
        by_rules: dict[object, Flags] = {}
        for group in groups:
            if group.node_rules not in by_rules:
                passes = [not filter_static(group, each.node) for each in self._open.nodes]
                by_rules[group.node_rules] = np.array(passes, dtype=bool)
        self._admitted = np.array([by_rules[group.node_rules] for group in groups])
        """group × node: whether the node's labels and taints allow the group's pods."""

    def always_fits(self, group: PodGroup) -> bool:
        """Return whether the last of the group's pods finds a node, wherever all other pods have gone."""
        # `own` has the terms that select these pods, except those whose topology key is the hostname.
        # `replicas` counts the moving pods that those terms select, which compete for the same domains.
        own = group.domain_terms & group.matched_by
        replicas = sum(len(each.pods) for each in self._groups if own & each.matched_by) if own else 1
        usable = self._usable(group, hostname_only=replicas > 1)
        if replicas == 1:
            return self._cannot_be_blocked(group, usable)
        # The proof below handles only one topology key.
        if len(group.domain_keys) > 1:
            return False
        by_domain = defaultdict[str | None, list[int]](list)
        for place in usable.tolist():
            by_domain[self._open.nodes[place].node.labels.get(group.domain_keys[0])].append(place)
        # Take one node from each domain in which the other pods cannot block every node.
        safe = [each[0] for each in by_domain.values() if self._cannot_be_blocked(group, np.array(each))]
        return self._domains_take(group, replicas, safe)

    def _usable(self, group: PodGroup, *, hostname_only: bool) -> Indexes:
        """Return the open nodes on which one of the group's pods passes the filters now.

        With `hostname_only`, spread and affinity over other topology keys are left for the caller to check.
        """
        nodes, kind = self._open, self._groups.index(group)
        usable = self._admitted[kind] & (nodes.free >= self._need[kind]).all(axis=1)
        for blocked in self._state.topology_filters(group).blocked_domains() if group.has_topology else ():
            if not hostname_only or blocked.topology_key.key == HOSTNAME:
                # Look up each node's domain, and drop the nodes whose domain the rule forbids.
                usable &= ~blocked.closed[blocked.topology_key.by_row[nodes.topology_rows]]
        # The arrays cover labels, taints and resources. Any other filter is run on each remaining node.
        unchecked = [each for each in group.filters if not isinstance(each, NodeFilter | NodeResourcesFit)]
        if unchecked or group.sample.pinned_to:
            # Assume that the volumes of all other groups get attached to the node first.
            others = (each.mounts for each in self._groups if each is not group)
            volumes = Attached().plus(each.attachments for each in others if each).present
            for place in np.flatnonzero(usable).tolist():
                planned = nodes.nodes[place]
                usable[place] = planned.admits(group) and not (
                    group.mounts and planned.attached.plus([volumes]).check(group.mounts.attachments)
                )
        return np.flatnonzero(usable)

    def _cannot_be_blocked(self, group: PodGroup, places: Indexes) -> bool:
        """Return whether the other pods are too few or too small to keep the pod off all of these nodes."""
        kind = self._groups.index(group)
        # By group, the other pods that may use at least one of these nodes.
        others = self._counts * self._admitted[:, places].any(axis=1)
        others[kind] = self._counts[kind] - 1
        # A clashing pod can block a node whatever its size, as with a host port or anti-affinity.
        clashing = [
            each in group.clashes or (each is group and group.most_per_node < inf) for each in self._groups
        ]
        asked = self._need[kind] > 0
        slack = self._open.free[places][:, asked] - self._need[kind][asked]
        return _outlasts(slack, self._need[others > 0][:, asked], others[others > 0], int(others @ clashing))

    def _domains_take(self, group: PodGroup, pods: int, places: Sequence[int]) -> bool:
        """Return whether spread and anti-affinity allow this many pods in the domains of these nodes.

        If so, at least one of those domains is still allowed for the last pod, wherever the others went.
        """
        topology, filters = self._state.topology(), self._state.topology_filters(group)
        nodes, placed = [self._open.nodes[place].node for place in places], list[Pod]()
        # Put stand-in pods in the simulated topology one at a time, and take them out again afterwards.
        while len(placed) < pods:
            rules = [each for each in filters.blocked_domains() if each.topology_key.key != HOSTNAME]
            allowed = (
                n for n in nodes if not any(each.closed[each.topology_key.domain(n)] for each in rules)
            )
            if (node := next(allowed, None)) is None:
                break
            placed.append(self._state.placeholder(group))
            topology.place(placed[-1], node.name)
        for placeholder in placed:
            topology.lift(placeholder)
        return len(placed) == pods


def _outlasts(slack: Floats, need: Floats, counts: Floats, clashing: int) -> bool:
    """Return whether some node keeps its `slack` of every resource, however these pods are spread over them.

    `slack` (node × resource) is what each node could give to other pods and still fit the pod in question.
    `need` (group × resource) is what one pod of each group requests, and `counts` is how many pods each group
    has. `clashing` is the number of those pods that can each block a node alone.

    The proof gives every pod a weight, and finds for each node the least weight of pods that can use up its
    slack of any one resource. If those sum to more than all pods weigh, they cannot block all nodes. Any
    weights give a valid proof, so several are tried: one for each pod, each resource, and all resources.
    """
    if len(slack) <= clashing:
        return False
    demand = counts @ need
    # A node with room for all the other pods at once can be blocked only by a clashing pod.
    if (slack >= demand).all(axis=1).sum() > clashing:
        return True
    shares = need / np.maximum(demand, 1)
    pod_count = np.ones(len(need))
    for weights in (pod_count, *shares.T, shares.sum(axis=1)):
        # `per_unit` is the least weight that takes one unit of each resource. A node is blocked once one unit
        # more than its slack is taken. The factor just below 1 keeps rounding errors on the safe side.
        per_unit = np.where(need > 0, weights[:, None] / np.maximum(need, 1), inf).min(axis=0, initial=inf)
        to_block = np.where(slack < demand, (slack + 1) * per_unit, inf).min(axis=1) * (1 - 1e-12)
        if weights is pod_count:
            to_block = np.ceil(to_block)
        # At worst, the clashing pods block the nodes that would take the most weight to fill.
        if np.sort(to_block)[: len(slack) - clashing].sum() > weights @ counts:
            return True
    return False
