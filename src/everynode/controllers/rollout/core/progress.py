"""Tracks each node's progress in a staged rollout, and reassesses only the nodes that changed.

A staged rollout gives a DaemonSet's new revision (the "release") to one wave of nodes at a time, and each
wave must stay healthy for the `soak` time unless a user promotes it. The last good revision is the one that
it started from, and the batch is the nodes that are being updated now. `waves.py` decides the next step from
what this module records.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from everynode.cache.store import Store
from everynode.controllers.rollout.core.evidence import NodeVerdict, UpdatedNode, judge_node
from everynode.model.daemonsets import REVISION_HASH, DaemonSet
from everynode.model.node_removal import is_being_removed
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.rollouts import RolloutState
from everynode.model.taints import NETWORK_UNAVAILABLE, NOT_READY, UNREACHABLE
from everynode.model.times import Instant
from everynode.placement.daemons import UpdateRevision, revision_with_hash
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.placement.pod_health import POD_GRACE, PodState, pod_health
from everynode.reconcile.actions import FIELD_MANAGER, earliest
from everynode.reconcile.daemon_nodes import PodRemoval, assess


@dataclass(frozen=True, slots=True)
class RolloutView:
    """A DaemonSet, with the revision, rollout state and settings that are needed to assess its nodes."""

    daemonset: DaemonSet
    current: UpdateRevision
    state: RolloutState
    soak: float
    own_controller: bool
    """True if everynode's DaemonSet controller manages it, and so gives new nodes the last good revision."""


class NodeProgress(NamedTuple):
    """Where one node stands in a DaemonSet's staged rollout."""

    node: Node
    old: Pod | None = None
    """The node's pod of an older revision, which the rollout must replace or remove."""
    new: Pod | None = None
    """The node's pod of the current revision."""
    surplus: tuple[PodRemoval, ...] = ()
    """Pods to delete for reasons that are no part of the update, such as a node that lost its label."""
    is_removal: bool = False
    """True if the release takes the daemon off this node."""
    is_broken: bool = False
    """True if the old pod was not working before the rollout, so that replacing it risks nothing."""
    in_waves: bool = False
    """True if the node counts towards the sizes of the waves."""
    updated: bool = False
    """True if the node is in the waves and has been given the new revision."""
    unavailable: bool = False
    """True if the node counts against `maxUnavailable`."""
    verdict: NodeVerdict | None = None
    """None unless the node is updated, and its health counts for or against the release."""
    recheck_at: Instant | None = None

    @property
    def alive(self) -> bool:
        return self.node.ready and not is_being_removed(self.node)


class RolloutProgress:
    """The `NodeProgress` of every node that concerns one DaemonSet."""

    def __init__(self, cluster: Store) -> None:
        self.nodes: dict[str, NodeProgress] = {}
        self._cluster = cluster
        self._changed: set[str] = set()
        self._computed_for: tuple[object, ...] = ()
        self._batch: frozenset[str] = frozenset()
        self._podless_since: dict[str, Instant] = {}

    def touch(self, node: str) -> None:
        self._changed.add(node)

    @property
    def recheck_at(self) -> Instant | None:
        return earliest(*(each.recheck_at for each in self.nodes.values()))

    def refresh(self, view: RolloutView, now: Instant) -> None:
        """Assess the nodes that have changed, or all of them if the DaemonSet or its rollout has."""
        state, daemonset = view.state, view.daemonset
        times = state.started, state.resumed_at, state.promoted_at
        inputs = daemonset.generation, view.current, view.soak, view.own_controller, state.good, times
        if inputs != self._computed_for:
            self._computed_for = inputs
            self._changed.update(self._cluster.nodes, self.nodes)
        self._changed.update(self._batch.symmetric_difference(state.batch))
        self._batch = frozenset(state.batch)
        self._changed.update(name for name, each in self.nodes.items() if (each.recheck_at or now + 1) <= now)

        revision = revision_with_hash(self._cluster, daemonset, state.good)
        good = replace(daemonset, template=revision.template) if revision and revision.template else daemonset
        changed, self._changed = sorted(self._changed), set()
        for name in changed:
            self.nodes.pop(name, None)
            if (node := self._cluster.nodes.get(name)) and (progress := self._assess(view, good, node, now)):
                self.nodes[name] = progress
            if name not in self.nodes or not self.nodes[name].updated or self.nodes[name].new is not None:
                self._podless_since.pop(name, None)
        # Nodes are judged last, since a verdict looks at which other nodes are updated.
        self._judge(view, (self.nodes[name] for name in changed if name in self.nodes), now)

    def _assess(self, view: RolloutView, good: DaemonSet, node: Node, now: Instant) -> NodeProgress | None:
        """Return the node's progress, or None if the DaemonSet has nothing to do with the node."""
        daemonset, state = view.daemonset, view.state
        pods = self._cluster.daemon_pods(daemonset, node.name)
        needs = assess(daemonset, view.current, node, pods, now)
        had_daemon, wanted = (
            eligibility(each, _without_not_ready_taints(node)) for each in (good, daemonset)
        )
        if not pods and Eligibility.RUN not in (had_daemon, wanted):
            return None

        released = {pod.uid for pod in needs.to_release}
        live = sorted(
            (pod for pod in pods if pod.deleted is None and pod.uid not in released),
            key=lambda pod: (pod.terminal, not pod.ready, pod.created, pod.name),
        )
        new = next((pod for pod in live if view.current.covers(pod)), None)
        old = next((pod for pod in live if pod.active and not view.current.covers(pod)), None)
        if wanted is Eligibility.BARRED and had_daemon is Eligibility.BARRED:
            # The node itself became ineligible, so its pod is surplus and is no part of the update.
            old = None
        # A node that the last good revision did not select is outside the waves, and is updated last. A node
        # that is tainted after its update stays in the waves, because the release may have caused the taint.
        tainted_since = new is not None and wanted is Eligibility.KEEP
        in_waves = had_daemon is Eligibility.RUN or tainted_since
        is_removal = wanted is not Eligibility.RUN and not tainted_since
        if view.own_controller:
            reached = new is not None or (old is None and (is_removal or node.name in self._batch))
        else:
            reached = new is not None or old is None
            has_joined_since = state.under_way and old is None and node.created > state.started
            in_waves = in_waves and not has_joined_since
        return NodeProgress(
            node,
            old,
            new,
            tuple(each for each in needs.removals if each.pod is not old),
            is_removal=is_removal,
            is_broken=old is not None and _is_broken(old, state, now),
            in_waves=in_waves,
            updated=in_waves and reached,
            unavailable=needs.desired and not needs.serves,
            recheck_at=needs.wake_at,
        )

    def _judge(self, view: RolloutView, nodes: Iterable[NodeProgress], now: Instant) -> None:
        """Give a verdict to each updated node, unless it was already down or its wave was promoted."""
        state = view.state
        for each in list(nodes) if state.under_way else ():
            if not each.updated or is_being_removed(each.node):
                continue
            updated_at = self._updated_at(each, now)
            readiness = each.node.readiness
            died_at = None if each.node.ready else (readiness and readiness.since) or 0.0
            was_dead = died_at is not None and died_at < max(updated_at, state.resumed_at)
            if was_dead:
                # Restart the wait for its pod when the node comes back.
                self._podless_since.pop(each.node.name, None)
            if was_dead or updated_at < state.promoted_at:
                continue
            updated = UpdatedNode(each.node, each.new, not each.is_removal, updated_at)
            verdict = judge_node(self._cluster, updated, self._is_updated, state, view.soak, now)
            recheck_at = earliest(each.recheck_at, verdict.recheck_at)
            self.nodes[each.node.name] = each._replace(verdict=verdict, recheck_at=recheck_at)

    def _updated_at(self, each: NodeProgress, now: Instant) -> Instant:
        """Return when the node was updated: its new pod's creation time, or when we first saw it podless."""
        if each.new is not None:
            return each.new.created
        return self._podless_since.setdefault(each.node.name, float(int(now)))

    def _is_updated(self, node: str) -> bool:
        return node in self.nodes and (self.nodes[node].updated or self.nodes[node].new is not None)


def is_run_by_everynode(daemonset: DaemonSet) -> bool:
    """Return True if everynode's DaemonSet controller was the last to write the DaemonSet's counters."""
    writers = daemonset.status_writers
    return bool(writers) and max(writers, key=lambda manager: writers[manager]) == FIELD_MANAGER


def _without_not_ready_taints(node: Node) -> Node:
    """Return the node without the taints that it has for being down, which make every DaemonSet skip it."""
    if node.ready:
        return node
    down = (NOT_READY, UNREACHABLE, NETWORK_UNAVAILABLE)
    return replace(node, taints=tuple(taint for taint in node.taints if taint.key not in down))


def _is_broken(pod: Pod, state: RolloutState, now: Instant) -> bool:
    """Return True if an old pod is failing, or was not Ready when the rollout began.

    A pod of the last good revision that was still starting then, such as on a new node, is not broken.
    """
    if pod.node and pod_health(pod, now).state is PodState.FAILING:
        return True
    if pod.ready or not state.under_way:
        return not pod.ready
    was_starting = pod.labels.get(REVISION_HASH) == state.good and state.started < pod.created + POD_GRACE
    return not was_starting and (pod.unready_since or pod.created) < state.started
