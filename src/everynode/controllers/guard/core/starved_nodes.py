"""Counts the nodes that are starved in spite of the guard, by the reason why the guard did not prevent it.

A node is starved if a DaemonSet's pod belongs on it but does not fit beside its other pods. The guard tries
to prevent that by refusing bindings. A waiver is a reason for which it admitted one anyway, and a bypass is a
way in which a pod got past it. The totals are exported as `everynode_guard_starved_nodes_total`.

A node's reservations are the room that its daemons' next pods need. They are in `holds` if they fit, and in
`unfit` if not. `first_of_term` marks the first count after this replica became the leader.
"""

from collections import Counter
from enum import StrEnum

from everynode.controllers.guard.core.holds import HoldPolicy
from everynode.controllers.guard.core.node_view import ReviewedNode
from everynode.controllers.guard.core.review import Waiver
from everynode.model.causes import Cause
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.quantities import PODS
from everynode.model.times import Instant
from everynode.placement.daemon_reservation import Hold
from everynode.placement.missing_daemons import missing_cause


class Bypass(StrEnum):
    """The ways in which a pod can take a daemon's room without the guard having judged it."""

    UNREVIEWED = "unreviewed"
    CREATED_ON_NODE = "created-on-node"
    PAUSED = "paused"
    DRY_RUN = "dry-run"
    BEFORE_LEADING = "before-leading"


_CAUSES = (Cause.ADDED_LATER, Cause.NODE_TOO_SMALL, Cause.PORT_CLASH, Cause.ROOM_TAKEN)
REASONS = tuple(str(reason) for reason in (*Waiver, *Bypass, *_CAUSES))


class StarvedNodes:
    """Counts a node each time that one of its missing daemons stops fitting, after all had fitted.

    Its reason is the waiver or bypass by which a pod last took a daemon's room there. If there was none, it
    is the cause that `everynode check` would give.
    """

    def __init__(self, holds: HoldPolicy) -> None:
        self.totals: Counter[str] = Counter(dict.fromkeys(REASONS, 0))
        self.current: dict[str, str] = {}
        """The reason of each node that is starved now."""
        self._holds, self._reservations, self._cluster = holds, holds.reservations, holds.reservations.cluster
        self._noted: dict[str, str] = {}
        """By node, the waiver or bypass by which a pod last took a daemon's room."""
        self._changed: set[str] = set()
        """The nodes whose room has changed since they were last counted."""
        self._everything_changed = True
        self._reservations.subscribe(self._on_room)

    def note_waiver(self, node: str, waiver: Waiver) -> None:
        """Remember the waiver by which a pod was admitted, as the reason if the node is then starved."""
        self._noted[node] = waiver

    def note_arrival(self, pod: Pod, bypass: Bypass) -> None:
        """Remember the bypass, if a pod that this replica did not judge has taken a daemon's room."""
        node = self._cluster.nodes.get(pod.node)
        if node is not None:
            room = self._reservations.of(node)
            # This first test is the cheap one, and rules out nearly every node.
            if not (room.holds or room.unfit) or not self._reservations.of(node, [pod]).holds_broken_by(pod):
                return
        self._noted[pod.node] = bypass

    def changed(self) -> list[str]:
        """Return the nodes to `recount`. The caller paces that work, so that reviews are not delayed."""
        if self._everything_changed:
            self._changed.update(self.current, self._noted, self._cluster.nodes)
            self._everything_changed = False
        return list(self._changed)

    def recount(self, name: str, now: Instant, first_of_term: bool = False) -> None:
        """Update whether one node is starved, and add it to the totals if it has just become so."""
        self._changed.discard(name)
        node = self._cluster.nodes.get(name)
        unfit = self._unfit(node, now) if node else []
        if node is None or not unfit:
            self.current.pop(name, None)
            if node is None or not (self._reservations.of(node).holds or self._reservations.of(node).unfit):
                self._noted.pop(name, None)
        elif name not in self.current:
            reason = self._noted.pop(name, None) or self._unnoted_reason(node, unfit, first_of_term)
            self.current[name] = str(reason)
            self.totals[reason] += 1

    def sweep(self) -> None:
        """Forget the notes on nodes that no longer exist. A follower takes notes, but never recounts."""
        self._noted = {name: reason for name, reason in self._noted.items() if name in self._cluster.nodes}
        self._changed &= {*self._cluster.nodes, *self.current}

    def _unfit(self, node: Node, now: Instant) -> list[Hold]:
        """Return the missing daemons that do not fit, less those that only wait for a device to register."""
        unfit = [hold for hold in self._reservations.of(node).unfit if hold.missing]
        # A Node object can be created before its kubelet has reported what it has.
        if not unfit or PODS not in node.allocatable:
            return []
        view = ReviewedNode(node, self._cluster, exact=True)
        held = {hold.daemon.key for hold in self._holds.held_on(view, now).holds}
        if held:
            self._changed.add(node.name)  # Check again: the wait for a device can expire without an event.
        return [hold for hold in unfit if hold.daemon.key not in held]

    def _unnoted_reason(self, node: Node, unfit: list[Hold], first_of_term: bool) -> str:
        if first_of_term:
            return Bypass.BEFORE_LEADING
        return missing_cause(self._reservations, unfit[0].daemon.daemonset, node)

    def _on_room(self, name: str | None) -> None:
        if name is None:
            self._everything_changed = True
        else:
            self._changed.add(name)
