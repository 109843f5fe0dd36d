"""Chooses the victims for a pod that fits on no node. Daemons are preempted only as a last resort.

This is the search behind preemption in everynode's scheduler, and `preemptor.py` carries out its result. A
daemon is a DaemonSet's pod, and a workload is an ordinary pod. A hold is room that is kept free on a node for
a daemon that is not bound yet, which only a pod that outranks the daemon (has a higher priority) may take. A
candidate is one node together with its victims.
"""

import math
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from everynode.model.affinity_terms import terms_of
from everynode.model.nodes import Node
from everynode.model.pods import Pod
from everynode.model.records import Key
from everynode.model.times import Instant
from everynode.placement.builtin_filters import filter_resources
from everynode.placement.daemon_reservation import Hold
from everynode.placement.evictability import Budgets
from everynode.placement.filter_reasons import POD_AFFINITY_UNMET
from everynode.placement.filters import CachedNodeView, Filters
from everynode.placement.reservation_cache import ReservationCache
from everynode.placement.unsupported import unsupported_feature

TERMINATION_WINDOW = 60.0
"""A terminating pod is expected to end soon while its grace period ends within this many seconds.

The same margin applies after that time. Beyond it, the pod is taken to be stuck.
"""
_ENOUGH_CANDIDATES = 32
"""The search stops after finding victims on this many nodes."""
_MOST_CANDIDATES = 128
"""It goes on up to this many while every candidate would violate a PodDisruptionBudget."""


class PreemptionTier(Enum):
    """What a pod may do to get room. Each tier also allows what the earlier tiers do."""

    WORKLOADS = auto()
    """Delete workload pods of lower priority."""
    TERMINATING = auto()
    """Wait for terminating pods that will end soon, whatever their priority."""
    DAEMONS = auto()
    """Delete DaemonSet pods of lower priority, or take the room that is held for them."""


@dataclass(frozen=True, slots=True)
class Preemption:
    """One way to make room for the pod on one node."""

    node: Node
    tier: PreemptionTier
    victims: Sequence[Pod]
    """The pods to delete."""
    awaited: Sequence[Pod]
    """The pods that are already terminating, and that it must also wait for."""
    taken: Sequence[Hold]
    """The holds that it overrides, including those of the daemons among the victims."""
    violations: int
    """How many of the victims exceed a PodDisruptionBudget."""

    @property
    def immediate(self) -> bool:
        """True if the pod can be bound now, because it only takes room that is held for daemons."""
        return not self.victims and not self.awaited

    def harm(self, now: Instant) -> tuple[float, ...]:
        """Return a sort key by which the least harmful preemption comes first.

        Harm to daemons counts most, and kube-scheduler's criteria follow. A terminating pod that will not end
        soon counts as a victim.
        """
        pods = [*self.victims, *(pod for pod in self.awaited if not _ends_soon(pod, now))]
        priorities = [pod.requirements.priority for pod in pods]
        top = max(priorities, default=-math.inf)
        first_start = min((_start_time(pod) for pod in pods if pod.requirements.priority == top), default=0.0)
        daemons = sum(pod.is_daemon for pod in self.victims)
        total = sum(priority + 2**31 for priority in priorities)
        return daemons, len(self.taken), self.violations, top, total, len(priorities), -first_start


SearchSteps = Generator[None, None, Preemption | None]
"""A generator that yields after each node, and returns the search's result."""


def _start_time(pod: Pod) -> float:
    return math.inf if pod.started is None else pod.started


def _ends_soon(pod: Pod, now: Instant) -> bool:
    return pod.deleted is not None and abs(pod.deleted - now) < TERMINATION_WINDOW


def _is_stuck(pod: Pod, now: Instant) -> bool:
    """Return whether a pod is long past its grace period, as with a finalizer or a lost kubelet."""
    return pod.deleted is not None and pod.deleted <= now - TERMINATION_WINDOW


class PreemptionSearch:
    """One pod's search for victims."""

    def __init__(self, reservations: ReservationCache, filters: Filters, now: Instant) -> None:
        self.cost = 0
        """An estimate of the work done so far, in checks of one node."""
        self.changed: set[str] = set()
        """The nodes that have changed between steps. The caller adds to it."""
        self._reservations, self._cluster, self._now = reservations, reservations.cluster, now
        self._filters, self._pod = filters, filters.pod
        self._large_enough: list[Node] = []
        """The nodes that would have enough resources without their lower-priority pods."""

    def waits_until(self, node: Node) -> Instant | None:
        """Return until when the pod should wait for terminating pods on its nominated node.

        It is infinity if they all have a lower priority, and None if their end would not let the pod fit.
        """
        outranked, any_rank = (
            self._terminating(node, PreemptionTier.WORKLOADS),
            self._terminating(node, PreemptionTier.TERMINATING),
        )
        preemptions = filter(None, (self.on(node, tier) for tier in PreemptionTier))
        if any_rank and (mildest := next(preemptions, None)) and mildest.immediate:
            # The pod would take the same held room whether or not those pods end, so it need not wait.
            return None
        if outranked and self._fits(node, outranked, self._cannot_override):
            return math.inf
        others = [pod.deleted for pod in any_rank if pod.deleted is not None and not self._outranks(pod)]
        return (
            min(others) + TERMINATION_WINDOW
            if others and self._fits(node, any_rank, self._cannot_override)
            else None
        )

    def steps(self, nodes: Iterable[Node]) -> SearchSteps:
        """Search the nodes tier by tier, and return the least harmful preemption, if any.

        Pass the most promising nodes first, because the search stops once it has enough candidates. The
        cluster may change between steps, so confirm the result by calling `on` in a new search.
        """
        if found := (yield from self._least_harm(nodes, PreemptionTier.WORKLOADS)):
            return found
        if (last_resort := (yield from self._least_harm(self._large_enough, PreemptionTier.DAEMONS))) is None:
            # Do not nominate the pod just to wait: autoscalers ignore a nominated pod.
            return None
        with_terminating = [
            node for name, node in self._cluster.nodes.items() if self._cluster.node_info(name).terminating
        ]
        return (
            (yield from self._least_harm(with_terminating, PreemptionTier.TERMINATING))
            or (yield from self._least_harm(self._changed_nodes(), PreemptionTier.WORKLOADS))
            or last_resort
        )

    def on(self, node: Node, tier: PreemptionTier) -> Preemption | None:
        """Find victims on this node, or return None.

        Evictions can give a hold to a daemon that does not fit now. So first try a set of victims that
        ignores those daemons, then one that leaves room for them.
        """
        unfit = {hold.daemon.key for hold in self._reservations.of(node).unfit}
        return (self._select_victims(node, tier, unfit) if unfit else None) or self._select_victims(
            node, tier, set()
        )

    def _select_victims(
        self, node: Node, tier: PreemptionTier, ignored_daemons: set[Key]
    ) -> Preemption | None:
        """Remove every pod that may be a victim, then put back each one that still fits.

        As in kube-scheduler, the most important pods are put back first: here daemons, then pods that a
        PodDisruptionBudget protects, then the rest by priority.
        """
        now, spared = self._now, set[Key]()
        terminating = [pod for pod in self._terminating(node, tier) if _ends_soon(pod, now)]
        # A terminating pod that will not end soon is treated as a victim, so that it can be put back and the
        # pod does not wait for it needlessly.
        victims = [
            pod
            for pod in self._outranked_on(node)
            if not _ends_soon(pod, now)
            and (tier is PreemptionTier.DAEMONS or not (pod.is_daemon and pod.active))
        ]
        victims.sort(
            key=lambda pod: (not _is_stuck(pod, now), -pod.requirements.priority, _start_time(pod), pod.key)
        )

        def must_respect(hold: Hold) -> bool:
            return (
                tier is not PreemptionTier.DAEMONS or hold.daemon.key in spared or self._cannot_override(hold)
            )

        def fits_without(pods: list[Pod]) -> bool:
            return self._fits(
                node, terminating + pods, lambda h: h.daemon.key not in ignored_daemons and must_respect(h)
            )

        def reprieve(pods: Iterable[Pod]) -> bool:
            before = len(victims)
            for pod in pods:
                if fits_without(others := _all_but(victims, pod)):
                    victims[:] = others
            return len(victims) < before

        if not fits_without(victims):
            affinity_targets = victims if self._fails_pod_affinity(node, terminating + victims) else ()
            if (
                kept := next((p for p in affinity_targets if fits_without(_all_but(victims, p))), None)
            ) is None:
                return None
            victims.remove(kept)
        reprieve([pod for pod in victims if pod.is_daemon and pod.active])
        for hold in (
            self._reservations.of(node, terminating + victims).holds if tier is PreemptionTier.DAEMONS else ()
        ):
            spared.add(hold.daemon.key)
            if hold.daemon.key in ignored_daemons or not fits_without(victims):
                spared.remove(hold.daemon.key)
        violating = self._budgets.violated_by(victims)
        # Repeat, because putting a pod back can end a daemon's hold, which makes room for another pod.
        while reprieve(sorted(victims, key=lambda pod: pod.key not in violating)):
            pass

        for gone in (victims, terminating + victims):
            if self._fits(node, gone, must_respect):
                return self._preemption(node, tier, gone)
        return None

    def _preemption(self, node: Node, tier: PreemptionTier, gone: Sequence[Pod]) -> Preemption:
        victims, awaited = [pod for pod in gone if pod.active], [pod for pod in gone if not pod.active]
        taken = self._reservations.of(node, gone).holds_broken_by(
            self._pod, beside=self._filters.nominees(node)
        )
        return Preemption(node, tier, victims, awaited, taken, len(self._budgets.violated_by(victims)))

    def _changed_nodes(self) -> Iterator[Node]:
        """Yield the nodes that changed during the search, up to the number of nodes in the cluster."""
        for _ in range(len(self._cluster.nodes)):
            if not self.changed:
                return
            if (node := self._cluster.nodes.get(self.changed.pop())) is not None:
                yield node

    def _least_harm(self, nodes: Iterable[Node], tier: PreemptionTier) -> SearchSteps:
        """Collect candidates on these nodes within one tier, and return the least harmful."""
        found: list[Preemption] = []
        for listed in nodes:
            node = self._cluster.nodes.get(listed.name)
            if node is not None and self._may_have_room(node, tier) and (candidate := self.on(node, tier)):
                found.append(candidate)
                harmful = all(each.violations for each in found)
                if len(found) >= (_MOST_CANDIDATES if harmful else _ENOUGH_CANDIDATES):
                    break
            yield
        return min(found, key=lambda candidate: candidate.harm(self._now), default=None)

    def _may_have_room(self, node: Node, tier: PreemptionTier) -> bool:
        """Return whether the node would have enough resources without its lower-priority pods.

        This is much cheaper than a search for victims. It runs only in the WORKLOADS tier, and records the
        nodes that pass, so that the DAEMONS tier searches only those.
        """
        if tier is not PreemptionTier.WORKLOADS:
            return True
        self.cost += 1
        emptied = CachedNodeView(self._cluster, node, [pod.key for pod in self._outranked_on(node)])
        if filter_resources(self._pod.requirements, emptied):
            return False
        self._large_enough.append(node)
        return True

    def _outranks(self, pod: Pod) -> bool:
        """Return whether a pod may be a victim. A static pod may not, as deleting it frees nothing."""
        return pod.requirements.priority < self._pod.requirements.priority and not pod.is_static

    def _outranked_on(self, node: Node) -> list[Pod]:
        """Return the node's pods that may be victims. A running pod with an unsupported feature never is."""
        outranked = filter(self._outranks, self._cluster.node_info(node.name).pods.values())
        return [pod for pod in outranked if not (pod.active and unsupported_feature(pod.requirements))]

    def _terminating(self, node: Node, tier: PreemptionTier) -> list[Pod]:
        """Return the terminating pods on the node that the pod may wait for in this tier."""
        any_priority = tier is not PreemptionTier.WORKLOADS
        return [
            pod
            for pod in self._cluster.node_info(node.name).terminating.values()
            if self._outranks(pod) or (any_priority and not pod.is_static and _ends_soon(pod, self._now))
        ]

    def _fails_pod_affinity(self, node: Node, without: Collection[Pod]) -> bool:
        """Return whether removing these pods would break the pod's required pod affinity."""
        return bool(terms_of(self._pod).affinity) and POD_AFFINITY_UNMET in self._filters.run(node, without)

    def _cannot_override(self, hold: Hold) -> bool:
        return not self._pod.requirements.outranks(hold.requirements)

    def _fits(self, node: Node, without: Collection[Pod], must_respect: Callable[[Hold], bool]) -> bool:
        """Return whether the pod fits without these pods, leaving the holds that it must respect."""
        self.cost += 3
        if self._filters.run(node, without):
            return False
        if not self._reservations.eligible(node):
            return True
        room = self._reservations.of(node, without)
        holds = filter(must_respect, room.holds_against(self._pod))
        return not room.holds_broken_by(self._pod, holds, self._filters.nominees(node))

    @cached_property
    def _budgets(self) -> Budgets:
        return Budgets(self._cluster)


def _all_but(pods: Iterable[Pod], one: Pod) -> list[Pod]:
    return [pod for pod in pods if pod is not one]
