"""Whatever crashes, and however the watches lag, rightsize leaks no claim and keeps to its cap."""

import random

import pytest

from everynode.controllers.rightsize.core import launches, marked_claims
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.rightsize import CAPACITY_ANSWER, CAPACITY_REQUEST, RIGHTSIZE_ANNOTATION
from everynode.placement.evictability import DO_NOT_DISRUPT
from everynode.reconcile.actions import Create, Delete
from tests.support import objects
from tests.unit.controllers.rightsize.scenes import LIMIT_RANGE, claim, pool, waiting
from tests.unit.controllers.rightsize.test_capacity import Starved

CAP = 4
LARGE_ONLY = objects.daemonset("logs", "obs", nodeSelector={INSTANCE_TYPE: "m.16"})
SEEDS = range(15)


class Crash(Exception):
    pass


class Faulty(Starved):
    """Two starved nodes, and undersized claims that keep coming. Any write can be a process's last."""

    def __init__(self, seed):
        self.random, self.crash_rate, self.crashes = random.Random(seed), 0.0, 0
        manifests = pool(after="Never"), LIMIT_RANGE, LARGE_ONLY
        super().__init__(*manifests, nodes=2, cap=CAP, policy={"with_rightsize": True})
        self.crash_rate, self.lagging = 0.3, True

    def apply(self, action):
        roll = self.random.random()
        if roll >= self.crash_rate / 2:
            if isinstance(action, Delete) and action.target.name in self.names("NodeClaim"):
                assert not self._runs_workloads(action.target.name), "a node with workloads was deleted"
            result = super().apply(action)
        if roll < self.crash_rate:
            raise Crash
        return result

    def _runs_workloads(self, node):
        pods = (self.stored["Pod", name] for name in self.names("Pod"))
        return any(
            p["spec"].get("nodeName") == node and p["metadata"]["namespace"] == "default" for p in pods
        )

    def remove(self, kind, name):
        super().remove(kind, name)
        if kind == "NodeClaim" and ("Node", name) in self.stored:
            super().remove("Node", name)

    def reconcile(self):
        try:
            for name in list(self.planner.karpenter.claims):
                self.step(name)
            self.repair()
            for plan in self.capacity_plans():
                self.run(plan)
        except Crash:
            self.crashes += 1
            self.restart()

    def act_as_karpenter(self, number):
        """Make a claim that is too small, or move one of ours on: launch it, boot it or give up on it."""
        choice, name = self.random.random(), self.random.choice(self.ours() or [None])
        if choice < 0.25:
            self.put(
                waiting(f"large-{number}"), claim(f"small-{number}", pods=3, cpu="15500m", created=self.now)
            )
        elif name is None or ("Node", name) in self.stored:
            return
        elif choice < 0.4:
            self.remove("NodeClaim", name)
        elif choice < 0.7:
            self.launch(name)
        elif choice < 0.8:
            self.start(name)


def play(seed):
    scene = Faulty(seed)
    for number in range(30):
        scene.act_as_karpenter(number)
        scene.catch_up(scene.random.choice(["NodeClaim", "NodePool", "Node", "Pod", None]))
        scene.reconcile()
        scene.now += scene.random.choice([0.1, 1, 6])
    created = [action for _, action in scene.writes if isinstance(action, Create)]
    assert len(created) <= CAP, "the cap was exceeded"

    # Nothing needs a node any longer, so every claim of ours and every mark must go.
    scene.crash_rate, scene.lagging = 0.0, False
    for name in scene.names("Pod"):
        scene.remove("Pod", name)
    for _ in range(8):
        scene.now += 200
        scene.reconcile()
    assert not scene.ours(), "a claim was leaked"
    left = {key for kind, name in scene.stored for key in scene.annotations(kind, name)}
    assert left.isdisjoint({RIGHTSIZE_ANNOTATION, DO_NOT_DISRUPT, CAPACITY_REQUEST, CAPACITY_ANSWER})
    return scene.crashes, [action.why.split()[0] for action in created]


def test_a_crash_between_any_two_writes_leaks_no_claim_and_keeps_the_cap():
    crashes, created = zip(*map(play, SEEDS), strict=True)
    assert min(crashes) > 0
    assert max(map(len, created)) == CAP
    assert {why for whys in created for why in whys} == {"replace", "take"}


PLANTED = {
    "the cap was exceeded": (launches, "_recent", lambda pool, now: []),
    "a claim was leaked": (marked_claims, "claim_is_starting", lambda *_: True),
}


@pytest.mark.parametrize(("complaint", "plant"), PLANTED.items(), ids=PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, complaint, plant):
    monkeypatch.setattr(*plant)
    with pytest.raises(AssertionError, match=complaint):
        for seed in SEEDS:
            play(seed)
