"""Random edits, faults and orders of events against one Deployment, with room for all its pods."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from everynode.controllers.deployment.core import sizes
from everynode.model.pods import POD
from everynode.reconcile import deployment_verdict
from everynode.reconcile.deployment_rollout import Rollout
from everynode.runtime.manager import import_components
from tests.simulation.endings import check_web
from tests.simulation.faults import Faults
from tests.simulation.process import Process, latency
from tests.simulation.rollouts import DeploymentInvariants
from tests.simulation.schedules import Failure, disturb, run, settings_for, settle
from tests.simulation.surroundings import Surroundings
from tests.simulation.user import WEB_STRATEGIES, User
from tests.support.objects import node, rolling


def bind_every_pod(world, rng):
    def bind(pod):
        if world.latest(POD, pod):
            world.bind(pod, "n1")

    loop = asyncio.get_running_loop()
    world.create(node("n1", cpu="100"))
    world.truth.subscribe(POD, lambda old, new: old or loop.call_later(latency(rng), bind, new))


async def one_deployment(world, rng):
    user, settings = User(world, rng), settings_for({"deployment", "replicaset"})
    Surroundings(world, rng)
    bind_every_pod(world, rng)
    user.create_web(rng.choice((1, 1, 3, 6)), rng.choice((*WEB_STRATEGIES, rolling("50%", "100%"))))
    process = Process(world, rng, settings, import_components(settings))
    faults = Faults(rng, process)
    invariants = DeploymentInvariants(world, process, faults)
    process.start()

    def edit():
        invariants.tighten()
        user.edit_web() if rng.random() < 0.85 else user.lose_pod()

    await disturb(rng, faults, edit, edits=12)
    user.resume_web()
    await settle(process, faults, partial(check_web, world))


def play_all(seeds):
    for seed in seeds:
        run(seed, one_deployment)


def test_bounds_hold_success_is_true_and_writing_stops():
    play_all(range(40))


@pytest.mark.long
def test_the_same_over_many_more_seeds():
    play_all(range(40, 1000))


def put_the_stock_rule_back(patch):
    """Only the creation of a set starts a new verdict."""
    patch.setattr(deployment_verdict, "is_outdated", lambda rollout: False)


def leave_out_the_old_sets(patch):
    roll = sizes._roll
    patch.setattr(sizes, "_roll", lambda of: roll(replace(of, sets=(of.current,) if of.current else ())))


def count_pods_that_are_not_available(patch):
    patch.setattr(sizes, "available_in", lambda each: each.counts.replicas)


def ignore_terminating_pods(patch):
    patch.setattr(sizes, "has_pods", lambda cluster, each: each.replicas or each.counts.replicas)


def never_finish(patch):
    patch.setattr(Rollout, "complete", False)


PLANTED = {
    put_the_stock_rule_back: "false success",
    leave_out_the_old_sets: "surge",
    count_pods_that_are_not_available: "availability",
    ignore_terminating_pods: "overlap",
    never_finish: "verdict: ProgressDeadlineExceeded for a good image",
}


@pytest.mark.parametrize(("plant", "complaint"), PLANTED.items(), ids=[plant.__name__ for plant in PLANTED])
def test_a_planted_bug_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(Failure, match=rf"seed \d+: {complaint}"):
        play_all(range(300))
