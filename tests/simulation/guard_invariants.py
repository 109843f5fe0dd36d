"""What docs/guard.md promises of each review and each binding, checked against the true cluster."""

import math
import time
from collections import Counter, defaultdict

from everynode.controllers.guard.core.readiness import HOLD_UNTIL_READY
from everynode.model.daemonsets import DAEMONSET
from everynode.model.pods import POD
from tests.simulation.daemon_truth import SLEW, DaemonTruth
from tests.simulation.guard_deadlines import GuardDeadlines
from tests.simulation.rooms import cpu, has_no_claim_against, known_daemonsets, needed, pods_of
from tests.simulation.surroundings import overflows, pods_on

_RECENTLY_BOUND, _LONGEST_OVERCOMMIT_CHECK = 30, 660
_UNSETTLED = 45
"""Seconds for which an admitted binding that never landed may stay in a ledger."""
_IN_FLIGHT = 1
"""Seconds by which a replica's read, or a timestamp, may be older than the verdict that rests on it."""


class GuardInvariants:
    def __init__(self, world, replicas):
        self._world, self._truth, self._settings = world, world.truth, replicas.settings.guard
        self.counts = Counter()
        self._daemons = DaemonTruth(world)
        self._deadlines = GuardDeadlines(world, replicas, self._daemons, self.counts)
        self._answers = {}
        """By pod UID: when its latest review ended, and the `Judgement`, or None if that review was lost."""
        self._admitted = defaultdict(dict)
        """By node and pod UID: each pod that a replica or a lost review has let through, and when."""
        self._bypassed = set()
        """The UIDs of pods whose review was lost, or that a follower had to admit under a waiver."""
        self._guard_binds, self._guard_bound_at = {}, {}
        world.truth.subscribe(POD, self._on_pod)
        replicas.webhook.on_judgement.append(self._on_judgement)
        replicas.webhook.on_answer.append(self._on_answer)
        replicas.on_bind.append(self._on_guard_bind)

    def _on_guard_bind(self, life, bind):
        self._guard_binds[bind.pod.uid] = set(life.cluster.node_info(bind.node).pods)
        self._guard_bound_at[bind.node] = time.monotonic()

    def _on_answer(self, binding, judgement):
        self._answers[binding.pod_uid] = (judgement.at if judgement else time.monotonic()), judgement
        if judgement is None or (not judgement.led and not judgement.refusal and self._has_waiver(judgement)):
            self._bypassed.add(binding.pod_uid)

    def _has_waiver(self, judgement):
        pod, node = self._truth.pods.get(judgement.binding.key), self._truth.nodes.get(judgement.binding.node)
        if pod is None or node is None or pod.is_daemon:
            return False
        return self._deadlines.may_have_waited_enough(pod) or any(
            not self._is_held_against(pod, each, node, judgement)
            for each in self._daemons.daemonsets_of(node)
        )

    def _is_held_against(self, pod, daemonset, node, judgement):
        return not (
            has_no_claim_against(pod, daemonset)
            or self._is_given_up(daemonset, node, judgement.life)
            or self._deadlines.may_have_expired(daemonset, node)
        )

    def _on_judgement(self, judgement):
        pod = self._truth.pods.get(judgement.binding.key)
        node = self._truth.nodes.get(judgement.binding.node)
        if pod is None or node is None or pod.node:
            return  # the verdict comes too late to matter
        if not judgement.refusal:
            self._admitted[node.name][pod.uid] = pod, judgement.at
            if not pod.is_daemon:
                self._check_hold_until_ready(pod, node, judgement)
        elif "until it is Ready" in judgement.refusal:
            self.counts["bindings refused until Ready"] += 1
            self._check_that_the_hold_until_ready_ends(node, judgement)
        elif "has just gone to a daemon" in judgement.refusal:
            self.counts["bindings refused as an over-commit"] += 1
            self._check_overcommit_refusal(pod, node, judgement)
            self._deadlines.note_delay(pod, node)
        else:
            self.counts["bindings refused"] += 1
            self._check_that_room_is_owed(pod, node, judgement)
            self._deadlines.note_refusal(pod, node, judgement)

    def _check_that_room_is_owed(self, pod, node, judgement):
        since = judgement.at - judgement.lag - _IN_FLIGHT
        owed = self._daemons.has_owed_room(node.name, since) or judgement.known.node is None
        # No read of the node can tell a replica that a DaemonSet has been deleted.
        named = (each for each in judgement.known.daemonsets.values() if each.key in judgement.refusal)
        owed = owed or (judgement.lag and any(self._world.latest(DAEMONSET, each) is None for each in named))
        assert owed or self._guard_has_bound(node, _RECENTLY_BOUND, judgement), (
            f"needless refusal: {pod.name} was kept off {node.name}, which owes no room"
        )

    def _check_overcommit_refusal(self, pod, node, judgement):
        counted = {each.uid: each for each in (*judgement.known.occupants, *judgement.present, pod)}
        full = overflows(node, [each.requirements for each in counted.values()])
        assert self._guard_has_bound(node, _LONGEST_OVERCOMMIT_CHECK, judgement) and (
            full or judgement.lag
        ), f"needless refusal: {pod.name} would not have over-committed {node.name}"

    def _guard_has_bound(self, node, seconds, judgement):
        # Another replica learns the time from a timestamp on the pod, so its clock's error counts too.
        error = abs(judgement.life.now() - self._world.now) + 3 * _IN_FLIGHT
        return judgement.at - self._guard_bound_at.get(node.name, -math.inf) < seconds / (1 - SLEW) + error

    def _check_hold_until_ready(self, pod, node, judgement):
        life, daemons = judgement.life, self._daemons
        if life.now() >= node.created + self._settings.max_ready_hold:
            return
        for each in known_daemonsets(self._truth, judgement.known, node):
            if HOLD_UNTIL_READY not in each.annotations or (node.name, each.uid) in daemons.ready_since:
                continue
            placed = any(own.active for own in pods_of(each, judgement.present))
            placeable = (placed and not judgement.lag) or self._fitted(node, pod, judgement, [each])
            given_up = self._is_given_up(each, node, life) or daemons.may_be_failing_everywhere(each)
            assert given_up or not placeable, (
                f"hold until Ready: {pod.name} was let onto {node.name} before {each.name} was Ready"
            )

    def _check_that_the_hold_until_ready_ends(self, node, judgement):
        life = judgement.life
        assert life.now() < node.created + self._settings.max_ready_hold + _IN_FLIGHT, (
            f"endless hold: {node.name} is still closed after its deadline"
        )
        for each in self._daemons.daemonsets_of(node):
            ready_since = self._daemons.ready_since.get((node.name, each.uid), math.inf)
            shown = life.listed_at < ready_since < judgement.at - judgement.lag
            same = each.key in judgement.known.daemonsets and not judgement.lag
            assert not (shown and same and each.key in judgement.refusal), (
                f"endless hold: {node.name} is still closed although {each.name} has been Ready"
            )

    def _on_pod(self, old, new):
        if old is None or old.node or new is None or (node := self._truth.nodes.get(new.node)) is None:
            return
        self.counts["bindings by the guard" if self._world.author == "guard" else "bindings"] += 1
        pods = pods_on(self._truth, node.name)
        judgement = self._answers[new.uid][1]
        if overflows(node, [pod.requirements for pod in pods]):
            excused = self._raced_a_review_that_the_leader_missed(new, node, pods)
            assert excused, f"over-commit: {new.name} does not fit on {node.name}"
        elif judgement and not new.is_daemon:
            self._check_room(new, node, pods, judgement)

    def _raced_a_review_that_the_leader_missed(self, pod, node, pods):
        if self._world.author == "guard":
            return any(
                self._bypassed_the_leader(each) for each in pods if each.key not in self._guard_binds[pod.uid]
            )
        return self._bypassed_the_leader(pod) and node.name in self._guard_bound_at

    def _bypassed_the_leader(self, pod):
        return pod.uid in self._bypassed

    def _check_room(self, pod, node, pods, judgement):
        """Room that the daemons had is still theirs, whichever replica answered, and however it lagged."""
        owed = known_daemonsets(self._truth, judgement.known, node)
        if self._deadlines.may_have_waited_enough(pod) or not self._fitted(node, pod, judgement, owed):
            return
        held = [
            (each, self._held_size(each, node, judgement))
            for each in owed
            if self._is_held_against(pod, each, node, judgement)
        ]
        # A binding that overtook this one answers for itself, and one that nobody was told of cannot count.
        seen = {each.uid for each in judgement.known.occupants}
        staying = [
            each
            for each in pods
            if each.active
            and self._answers[each.uid][0] <= judgement.at
            and (each.uid in seen or not self._bypassed_the_leader(each))
        ]
        assert not held or needed(held, staying, together=max) <= node.allocatable["cpu"], (
            f"room: {pod.name} took what the daemons need on {node.name}"
        )

    def _fitted(self, node, pod, judgement, daemonsets):
        """Return True if the node had room for its daemons before this pod came."""
        recent = [each for each, at in self._admitted[node.name].values() if judgement.at - at < _UNSETTLED]
        unsettled = [each for each in recent if (latest := self._world.latest(POD, each)) and not latest.node]
        before = [*judgement.present, *pods_on(self._truth, node.name), *unsettled]
        # A cache that lags unnoticed is believed unless the scheduler's choice contradicts it.
        cached = {each.uid: each for each in (*judgement.known.occupants, pod)}.values()
        if not judgement.broken and not overflows(node, [each.requirements for each in cached]):
            before += cached
        others = {each.uid: each for each in before if each.uid != pod.uid}.values()
        every = {each.uid: each for each in (*self._daemons.daemonsets_of(node), *daemonsets)}.values()
        claims = [(each, self._daemons.largest_size(each, node.name)) for each in every]
        return needed(claims, others, together=sum) <= node.allocatable["cpu"]

    def _held_size(self, daemonset, node, judgement):
        """Return the millicores to hold. Room for growth is held only while the rollout moves."""
        pending = self._daemons.pending_pod(daemonset, node.name)
        size = cpu(daemonset.template.requirements)
        size = min(size, cpu(pending.requirements)) if pending else size
        if self._daemons.is_rolling(daemonset, judgement.life):
            return size
        old = pods_of(daemonset, (*judgement.present, *judgement.known.occupants))
        return min([size, *(cpu(each.requirements) for each in old if each.active)])

    def _is_given_up(self, daemonset, node, life):
        denied = self._deadlines.is_denied(self._daemons.pending_pod(daemonset, node.name))
        return denied or self._daemons.keeps_failing(daemonset, node.name, life)
