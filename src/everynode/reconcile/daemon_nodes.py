"""Decides what one DaemonSet needs done on one node, and what that node adds to its status counters.

everynode's DaemonSet controller and its staged rollouts both use this. The "budget" is the rolling update's
`maxUnavailable` or `maxSurge`, which the caller applies across all nodes. `current.covers(pod)` says whether
a pod is of the current revision.
"""

from collections.abc import Collection
from typing import NamedTuple

from everynode.model.daemonsets import DaemonCounts, DaemonSet
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.times import Instant
from everynode.placement.daemons import UpdateRevision
from everynode.placement.eligibility import Eligibility, eligibility
from everynode.reconcile.actions import earliest
from everynode.reconcile.controller_ref import no_longer_matches


class PodRemoval(NamedTuple):
    """A pod to delete, with the reason."""

    pod: Pod
    why: str


class NodeNeeds(NamedTuple):
    """The result of assessing one node for one DaemonSet."""

    counts: DaemonCounts = DaemonCounts()
    to_release: tuple[Pod, ...] = ()
    """Pods that no longer match the selector."""
    removals: tuple[PodRemoval, ...] = ()
    """Pods to delete whatever the update's budget."""
    finished: tuple[Pod, ...] = ()
    """Failed or Succeeded pods, to delete once the node's back-off allows."""
    create: bool = False
    """True if the node needs a new pod whatever the update's budget."""
    outdated: Pod | None = None
    """An old pod that is Ready, to replace when the budget allows. It may not be available yet."""
    spends: bool = False
    """True if the node counts against the budget.

    With `maxSurge`, that is a node with more than one pod. Without it, that is a node with no available pod.
    """
    serves: bool = False
    """True if the node has an available pod that is not about to be deleted."""
    wake_at: Instant | None = None

    @property
    def desired(self) -> bool:
        """True if the node should have a pod."""
        return bool(self.counts.desired_number_scheduled)


def assess(
    daemonset: DaemonSet, current: UpdateRevision, node: Node | None, all_pods: Collection[Pod], now: Instant
) -> NodeNeeds:
    """Return what the DaemonSet needs on a node that has these of its pods. `node` is None if it is gone."""
    to_release = tuple(pod for pod in all_pods if pod.deleted is None and no_longer_matches(daemonset, pod))
    pods = [
        pod
        for pod in all_pods
        if not no_longer_matches(daemonset, pod) and not (pod.terminal and pod.deleted)
    ]
    pods.sort(key=lambda pod: (not pod.node, pod.created, pod.name))
    undeleted = [pod for pod in pods if pod.deleted is None]
    if node is None:
        # The pod garbage collector deletes the pods that were bound to the node.
        unbound = (pod for pod in undeleted if pod.pinned_to and not pod.node)
        return NodeNeeds(
            to_release=to_release, removals=tuple(PodRemoval(pod, "its node is gone") for pod in unbound)
        )

    eligible = eligibility(daemonset, node)
    desired = eligible is Eligibility.RUN
    counts = _counts(daemonset, current, desired, pods, now)
    if eligible is Eligibility.BARRED:
        removals = tuple(PodRemoval(pod, "the daemon may not run on its node") for pod in undeleted)
        return NodeNeeds(counts, to_release, removals)

    live = [pod for pod in undeleted if not pod.terminal]
    finished = tuple(pod for pod in undeleted if pod.terminal)
    if daemonset.surges:
        needs = _with_surge(daemonset, current, desired, live, now)
    else:
        needs = _without_surge(daemonset, current, desired, live, now)
        needs = needs._replace(create=desired and not pods)
    soon = (when for pod in pods if (when := pod.available_at(daemonset.min_ready_seconds)) and when > now)
    return needs._replace(
        counts=counts,
        to_release=to_release,
        finished=finished,
        # A finished pod stays until its back-off ends, and that is what delays its replacement.
        create=needs.create and not finished,
        outdated=None if finished and daemonset.surges else needs.outdated,
        wake_at=earliest(*soon),
    )


def _counts(
    daemonset: DaemonSet, current: UpdateRevision, desired: bool, pods: list[Pod], now: Instant
) -> DaemonCounts:
    """Return what a node adds to the status counters.

    As in the stock controller, only its first pod counts.
    """
    if not desired:
        return DaemonCounts(number_misscheduled=int(bool(pods)))
    if not pods:
        return DaemonCounts(desired_number_scheduled=1, number_unavailable=1)
    first = pods[0]
    available = first.available(daemonset.min_ready_seconds, now)
    return DaemonCounts(
        desired_number_scheduled=1,
        current_number_scheduled=1,
        number_ready=int(first.ready),
        number_available=int(available),
        number_unavailable=int(not available),
        updated_number_scheduled=int(current.covers(first)),
    )


def _duplicates(pods: list[Pod]) -> tuple[PodRemoval, ...]:
    """Return removals for all pods but the first."""
    return tuple(PodRemoval(pod, "its node has another pod of this daemon") for pod in pods[1:])


def _without_surge(
    daemonset: DaemonSet, current: UpdateRevision, desired: bool, live: list[Pod], now: Instant
) -> NodeNeeds:
    """Assess a node's live pods when an old pod must be deleted before its replacement is created."""
    if len(live) != 1:
        return NodeNeeds(removals=_duplicates(live), spends=desired)
    pod = live[0]
    available = pod.available(daemonset.min_ready_seconds, now)
    if daemonset.on_delete or current.covers(pod):
        return NodeNeeds(spends=desired and not available, serves=available)
    if pod.ready:
        return NodeNeeds(outdated=pod, spends=desired and not available, serves=available)
    return NodeNeeds(removals=(PodRemoval(pod, "it is outdated and not Ready"),), spends=desired)


def _with_surge(
    daemonset: DaemonSet, current: UpdateRevision, desired: bool, live: list[Pod], now: Instant
) -> NodeNeeds:
    """Assess a node's live pods when a new pod starts beside the old one."""
    new = [pod for pod in live if current.covers(pod)]
    old = [pod for pod in live if not current.covers(pod)]
    new_available = bool(new) and new[0].available(daemonset.min_ready_seconds, now)
    old_available = bool(old) and old[0].available(daemonset.min_ready_seconds, now)
    if len(new) > 1 or len(old) > 1:
        # Two quick updates can leave two old pods. Keep the one that is Ready.
        old.sort(key=lambda pod: not pod.ready)
        return NodeNeeds(removals=_duplicates(new) + _duplicates(old), spends=desired)
    if not old:
        return NodeNeeds(create=desired and not new, serves=new_available)
    if not new:
        return NodeNeeds(outdated=old[0], serves=old_available) if old[0].ready else NodeNeeds(create=desired)
    if new_available:
        return NodeNeeds(
            removals=(PodRemoval(old[0], "its replacement is available"),), spends=desired, serves=True
        )
    removals = () if old[0].ready else (PodRemoval(old[0], "it is outdated and not Ready"),)
    return NodeNeeds(removals=removals, spends=desired, serves=old_available)
