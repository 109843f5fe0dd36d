"""Keeps every node's free resources in NumPy arrays, so that a pod can be compared with all nodes at once.

everynode's scheduler filters and scores on these arrays. A hold is room that a node keeps free for a
DaemonSet's pod (a daemon) that is not bound yet, and that other pods may not use.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from itertools import islice
from operator import and_

import numpy as np
from numpy.typing import DTypeLike

from everynode.model.nodes import Node
from everynode.model.pod_requirements import PodRequirements
from everynode.model.pods import Pod
from everynode.model.quantities import CPU, MEMORY
from everynode.model.requests import HostPort
from everynode.placement.daemon_reservation import Hold
from everynode.placement.node_index import Mask, Numbers, padded
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.topology_index import topology_index_of

_MOST_DERIVED = 512
"""The most arrays that `derived` caches."""
_MOST_BY_ROOM = 128
"""The most arrays that `by_room` caches."""
_MOST_PATCHED = 128
"""After more row writes than this, a `by_room` array is computed again instead of being patched."""
_HIGHEST = 2**62
"""A number above every priority. It is the lowest priority of a node without pods."""

At = int | slice | Numbers
"""An index into the arrays: one row, or several."""


class NodeArrays:
    """Arrays with one row per node, numbered by the `NodeIndex`.

    A change in the cluster only marks a row as stale. Call `refresh` until it returns True before reading.
    """

    def __init__(self, reservations: ReservationCache) -> None:
        self.reservations = reservations
        self.topology_index = topology_index_of(reservations.cluster)
        self.rows = self.topology_index.rows
        self.free: dict[str, Numbers] = {}
        """The free amount of each resource. A resource that no node has is left out."""
        self.unheld: dict[str, Numbers] = {}
        """The amount of each resource that is free and not held for a daemon."""
        self.per_allocatable = {name: np.zeros(0) for name in (CPU, MEMORY)}
        """One divided by allocatable. Multiplying an amount by it gives a share of the node."""
        self.scored_use = {name: np.zeros(0) for name in (CPU, MEMORY)}
        """What pods and holds use, for scoring. A container without requests counts as a small default."""
        self.lowest_priority: Numbers = np.zeros(0, np.int64)
        """The lowest priority among the node's pods and holds."""
        self.lowest_workload_priority: Numbers = np.zeros(0, np.int64)
        """The lowest priority among the node's pods that are not daemons."""
        self.port_rows: dict[HostPort, set[int]] = {}
        """The rows on which each host port is in use."""
        self._ports_of: dict[int, set[HostPort]] = {}
        self._derived: OrderedDict[Hashable, tuple[Numbers, int]] = OrderedDict()
        self._by_room: OrderedDict[Hashable, tuple[Numbers, int]] = OrderedDict()
        self._writes = 0
        self._last_rows: deque[int] = deque(maxlen=_MOST_PATCHED)
        """The rows of the latest writes, newest first."""
        self._stale: set[str] = set()
        self._all_stale = True
        reservations.subscribe(self._mark_stale)

    def _mark_stale(self, node: str | None) -> None:
        if node is None:
            self._all_stale = True
        elif node in self.reservations.cluster.nodes:
            self._stale.add(node)
        else:
            self._stale.discard(node)

    def refresh(self, most: int) -> bool:
        """Update up to `most` stale rows. Return True if none is left."""
        if len(self.lowest_priority) != self.rows.size:
            self._by_room.clear()
            self.lowest_priority = padded(self.lowest_priority, self.rows.size)
            self.lowest_workload_priority = padded(self.lowest_workload_priority, self.rows.size)
            for table in (self.free, self.unheld, self.per_allocatable, self.scored_use):
                table.update({name: padded(array, self.rows.size) for name, array in table.items()})
        if self._all_stale:
            self._all_stale = False
            self._stale.update(self.rows.row_of)
        for _ in range(min(most, len(self._stale))):
            if (node := self.rows.get(self._stale.pop())) is not None:
                self._write_row(self.rows.row_of[node.name], node)
        return not self._stale

    def derived(self, key: Hashable, value_of: Callable[[Node], object], dtype: DTypeLike) -> Numbers:
        """Return `value_of(node)` for every node, as an array with 0 in the rows that have no node.

        The array is cached under `key`, and a row is computed again only when its Node object changes.
        """
        rows = self.rows
        known = self._derived.pop(key, None)
        array, seen = known or (np.zeros(0, dtype), 0)
        if seen != rows.revision:
            array = padded(array, rows.size)
            for row in np.flatnonzero(rows.changed_at > seen).tolist():
                node = rows.nodes[row]
                array[row] = 0 if node is None else value_of(node)
        self._derived[key] = array, rows.revision
        if len(self._derived) > _MOST_DERIVED:
            self._derived.popitem(last=False)
        return array

    def by_room(self, key: Hashable, values_at: Callable[[At], Numbers]) -> Numbers:
        """Return an array that depends on the nodes' free room. `values_at` computes it for given rows.

        The array is cached under `key`, and only the rows that have changed are computed again. Between two
        pods of the same size, that is usually a single row.
        """
        known = self._by_room.pop(key, None)
        if known is None or (behind := self._writes - known[1]) > _MOST_PATCHED:
            array = values_at(slice(None))
        else:
            array = known[0]
            if behind:
                at = (
                    self._last_rows[0]
                    if behind == 1
                    else np.fromiter(islice(self._last_rows, behind), np.intp)
                )
                array[at] = values_at(at)
        self._by_room[key] = array, self._writes
        if len(self._by_room) > _MOST_BY_ROOM:
            self._by_room.popitem(last=False)
        return array

    def has_room_for(self, requirements: PodRequirements, *, leave_holds: bool) -> Mask:
        """Return the rows with enough of each requested resource. The caller must not modify the mask.

        With `leave_holds`, room that is held for daemons does not count as free.
        """
        room = self.unheld if leave_holds else self.free
        if not requirements.requests.keys() <= room.keys():
            return np.zeros(self.rows.size, bool)

        def suffices(at: At) -> Mask:
            return reduce(and_, [room[name][at] >= amount for name, amount in requirements.requests.items()])

        return self.by_room(("fits", requirements.size, leave_holds), suffices)

    def _write_row(self, row: int, node: Node) -> None:
        """Write one node's free resources, priorities and host ports into its row of each array."""
        self._writes += 1
        self._last_rows.appendleft(row)
        room, load = self.reservations.of(node), self.reservations.cluster.node_info(node.name)
        free, unheld = room.free, room.for_workloads
        for name in node.allocatable.keys() - self.free.keys():
            self._by_room.clear()
            self.free[name] = np.zeros(self.rows.size, np.int64)
            self.unheld[name] = np.zeros(self.rows.size, np.int64)
        for name, array in self.free.items():
            array[row] = max(free.get(name, 0), 0)
            self.unheld[name][row] = max(unheld.get(name, 0), 0)

        for name, array in self.scored_use.items():
            used = sum([pod.requirements.scored_requests.get(name, 0) for pod in load.pods.values()])
            array[row] = used + free.get(name, 0) - unheld.get(name, 0)
            self.per_allocatable[name][row] = 1 / (node.allocatable.get(name, 0) or 1)
        self._write_priorities(row, load.pods.values(), room.holds)
        if load.ports or row in self._ports_of:
            self._write_ports(row, set(load.ports))

    def _write_priorities(self, row: int, pods: Iterable[Pod], holds: Iterable[Hold]) -> None:
        lowest = workload = _HIGHEST
        for pod in pods:
            if (priority := pod.requirements.priority) < workload:
                lowest = min(lowest, priority)
                workload = workload if pod.is_daemon else priority
        for hold in holds:
            lowest = min(lowest, hold.requirements.priority)
        self.lowest_priority[row], self.lowest_workload_priority[row] = lowest, workload

    def _write_ports(self, row: int, ports: set[HostPort]) -> None:
        before = self._ports_of.pop(row, set())
        for port in before - ports:
            self.port_rows[port].remove(row)
            if not self.port_rows[port]:
                del self.port_rows[port]
        for port in ports - before:
            self.port_rows.setdefault(port, set()).add(row)
        if ports:
            self._ports_of[row] = ports
