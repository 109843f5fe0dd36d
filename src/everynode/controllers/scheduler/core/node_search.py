"""Finds the best node for a pod among thousands, or explains why there is none.

The filters' fast paths rule out most nodes at once. The chosen node is then checked with the filters
themselves, and against the room that is held for daemons.

A fast path is a filter's NumPy version, which works on arrays with one row per node. A hold is room that is
kept free on a node for a DaemonSet's pod that is not bound yet. A plan is the provisioner's record of which
pods it launched a node for, and a slot is a place in that plan that no pod has filled.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import NamedTuple

import numpy as np

from everynode.controllers.scheduler.core.planned_slots import PlannedSlots
from everynode.controllers.scheduler.core.scores import scores
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold
from everynode.placement.filter_interface import NodeFilter
from everynode.placement.filter_reasons import (
    NOT_SELECTED,
)
from everynode.placement.filters import Filters
from everynode.placement.node_arrays import NodeArrays

_MOST_DAEMONS_NAMED = 8
_PLANNED_FOR_POD = 1000.0
"""The bonus for a node that the provisioner planned this pod for. It outweighs all other scores together."""
_PLANNED_FOR_OTHERS = -2.0
"""The penalty for a node that is planned for other pods. It offsets the high score of an empty node."""


@dataclass(slots=True)
class FitError:
    """Why no node fits a pod, with the number of nodes for each reason."""

    nodes: int
    reasons: Counter[str] = field(default_factory=Counter)
    held_nodes: int = 0
    """How many nodes pass the filters, but hold the room for a daemon."""
    held_for: set[str] = field(default_factory=set)
    """The keys of those DaemonSets."""
    resolvable: list[int] = field(default_factory=list)
    """The rows of the nodes on which preemption might help."""
    nodes_checked: int = 0
    """How many nodes had to be checked one by one."""

    @property
    def message(self) -> str:
        """The message for the PodScheduled condition, in kube-scheduler's format."""
        if not self.nodes:
            return "no nodes available to schedule pods"
        parts = [f"{count} {reason}" for reason, count in self.reasons.items() if count]
        if self.held_nodes:
            names = sorted(self.held_for)
            more = f" and {len(names) - _MOST_DAEMONS_NAMED} more" if len(names) > _MOST_DAEMONS_NAMED else ""
            daemons = " and ".join(names[:_MOST_DAEMONS_NAMED]) + more
            parts.append(f"{self.held_nodes} node(s) had room held for DaemonSet {daemons}")
        return f"0/{self.nodes} nodes are available: {', '.join(sorted(parts))}."


class KeptOut(NamedTuple):
    """The result for a pod that fits only on new nodes that are reserved for other pods until `until`."""

    until: Instant
    message: str
    nodes_checked: int


class NodeSearch:
    """Searches all nodes for one pod. Refresh the arrays first, unless the pod is pinned to a node."""

    def __init__(self, arrays: NodeArrays, filters: Filters) -> None:
        self._arrays = arrays
        self._filters = filters
        self._pod: Pod = filters.pod
        self._nodes_checked = 0

    def best(self) -> Node | None:
        """Return the nominated node if the pod fits there, or else the best scored node that fits."""
        pod, nodes = self._pod, self._arrays.reservations.cluster.nodes
        if self._filters.mounts and self._filters.mounts.obstacle:
            return None
        first = nodes.get(pod.pinned_to or pod.nominated_node)
        if first is not None and self.admits(first):
            return first
        return None if pod.pinned_to or not nodes else next(filter(self.admits, self._ranked()), None)

    def planned(self, slots: PlannedSlots, now: Instant) -> Node | KeptOut | None:
        """Return the best node like `best`, but prefer one that the provisioner launched for this pod.

        Return `KeptOut` if the pod fits only on nodes that are still reserved for other pods.
        """
        pod, nodes = self._pod, self._arrays.reservations.cluster.nodes
        if pod.pinned_to or pod.nominated_node or not nodes:
            return self.best()
        own, waits = slots.open_for(pod), []
        extra = ((slots.unfilled(), _PLANNED_FOR_OTHERS), (own, _PLANNED_FOR_POD))
        for node in filter(self.admits, self._ranked(extra)):
            if (until := slots.closed_until(node, pod, now)) is None:
                return node
            waits.append(until)
        if not waits:
            return None
        message = f"0/{len(nodes)} nodes are available: the nodes that fit were just launched for other pods."
        return KeptOut(min(waits), message, self._nodes_checked)

    def admits(self, node: Node) -> bool:
        """Return whether the pod passes all filters on the node, and takes no room held for a daemon."""
        self._nodes_checked += 1
        return not self._filters.run(node) and not self._broken_holds(node)

    def fit_error(self) -> FitError:
        """Return why the pod fits nowhere. Call this after `best` has returned None."""
        rows = self._arrays.rows
        fit_error = FitError(len(rows.row_of))
        if not self._pod.pinned_to:
            undecided = self._count_in_bulk(fit_error) if fit_error.nodes else []
        else:
            row = rows.row_of.get(self._pod.pinned_to)
            undecided = [] if row is None else [row]
            fit_error.reasons[NOT_SELECTED.reason] = fit_error.nodes - len(undecided)
        for row in undecided:
            node = rows.nodes[row]
            assert node is not None
            statuses = self._filters.run(node)
            for status in statuses:
                fit_error.reasons[status.reason] += 1
            if not statuses:
                fit_error.held_nodes += 1
                fit_error.held_for.update(hold.daemon.key for hold in self._broken_holds(node))
            if all(status.resolvable for status in statuses):
                fit_error.resolvable.append(row)
        fit_error.nodes_checked = self._nodes_checked + len(undecided)
        return fit_error

    def _broken_holds(self, node: Node) -> Sequence[Hold]:
        """Return the node's holds for which this pod and the nominated pods would leave too little."""
        room = self._arrays.reservations.of(node)
        return room.holds_broken_by(self._pod, beside=self._filters.nominees(node)) if room.holds else ()

    def _ranked(self, extra: Sequence[tuple[Collection[str], float]] = ()) -> Iterator[Node]:
        """Yield the nodes that no filter's fast path rules out, best score first.

        `extra` has names of nodes, with what to add to the score of each.
        """
        arrays, info = self._arrays, self._filters.info
        masks = [
            mask for each in self._filters.applicable if (mask := each.feasible(info, arrays)) is not None
        ]
        rows = reduce(and_, masks).nonzero()[0]
        if not len(rows):
            return
        score = scores(arrays, self._pod, rows) if len(rows) > 1 else np.zeros(1)
        for names, amount in extra if len(rows) > 1 else ():
            named = np.zeros(arrays.rows.size)
            named[[row for row in map(arrays.rows.row_of.get, names) if row is not None]] = amount
            score += named[rows]
        yield from self._nodes_at([rows[score.argmax()]])
        yield from self._nodes_at(rows[np.argsort(-score, kind="stable")[1:]].tolist())

    def _nodes_at(self, rows: list[int]) -> Iterator[Node]:
        return filter(None, map(self._arrays.rows.nodes.__getitem__, rows))

    def _count_in_bulk(self, fit_error: FitError) -> list[int]:
        """Count the nodes whose first failing filter the fast paths can name, and return the other rows."""
        arrays, info, requirements = self._arrays, self._filters.info, self._pod.requirements
        remaining = arrays.derived("exists", lambda _node: True, np.bool_).copy()
        # The arrays leave out nominated pods, so the nodes that have any are checked one by one.
        row_of = arrays.rows.row_of
        nominated = [row_of[name] for name in self._filters.nominated_nodes() if name in row_of]
        for row in nominated:
            remaining[row] = False
        resolvable = np.zeros_like(remaining)
        for each in self._filters.applicable:
            failures = each.failures(info, arrays)
            for status, rows in [(status, rows & remaining) for status, rows in failures]:
                if count := int(np.count_nonzero(rows)):
                    fit_error.reasons[status.reason] += count
                    remaining[rows] = False
                    resolvable[rows] = status.resolvable
            if isinstance(each, NodeFilter):
                for _, rows in failures:
                    resolvable[rows] = False  # whichever filter failed first, no eviction can help here
            if not each.fast_path_is_complete:
                break  # the remaining nodes may fail this filter before they fail a later one
        if requirements.preempts:
            has_victims = arrays.lowest_priority < requirements.priority
            fit_error.resolvable += np.flatnonzero(resolvable & has_victims).tolist()
        return sorted({*remaining.nonzero()[0].tolist(), *nominated})
