"""Failures that random schedules found, each cut down to its cause.

A seed would not keep them: any change to a planner changes what a seed plays.
"""

import asyncio
from functools import partial

from everynode.model.daemonsets import CONTROLLER_REVISION
from everynode.model.deployments import REPLICASET
from everynode.model.karpenter import NODE_CLAIM
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.reconcile.actions import Create, Delete
from everynode.sandbox.manifests import image_patch
from tests.simulation.faults import LONGEST_STALL
from tests.simulation.machines import MachineInvariants
from tests.simulation.process import Odds
from tests.simulation.schedules import Way, arranged_for, run, start_up
from tests.simulation.user import image_of
from tests.simulation.world import merged
from tests.support.objects import IMAGE, daemonset, node, replicaset


def on_virtual_time(way):
    """Makes a test of a coroutine that takes the world and a running everynode."""

    async def story(test, world, rng):
        process = start_up(world, rng, way)
        process.start()
        await asyncio.sleep(1)
        await test(world, process)

    def decorate(test):
        def play():
            with arranged_for(way):
                run(0, partial(story, test))

        return play

    return decorate


@on_virtual_time(Way.IN_PLACE)
async def test_a_revision_that_shows_after_its_rollback_is_still_outnumbered(world, process):
    logs = world.create(daemonset("logs"))
    await asyncio.sleep(5)
    (first,) = world.truth.owned_by(CONTROLLER_REVISION, logs)
    # As the last leader's write would, for an update that has since been undone.
    late = {"metadata": {"name": "logs-other"}, "revision": 2, "data": image_patch("other")}
    world.create(merged(world.manifest(CONTROLLER_REVISION, first.key), late))
    await asyncio.sleep(5)
    revisions = world.truth.owned_by(CONTROLLER_REVISION, logs)
    assert {image_of(each): each.number for each in revisions} == {"other": 2, IMAGE: 3}


@on_virtual_time(Way.IN_PLACE)
async def test_a_step_of_the_clock_does_not_end_the_wait_for_a_write(world, process):
    world.create(node("n1", cpu="1"))
    await asyncio.sleep(15)
    process.life.stall(POD, 30)
    world.create(daemonset("logs"))
    await asyncio.sleep(5)
    asyncio.get_running_loop().skew = 400
    world.patch(NODE, "n1", {"metadata": {"labels": {"wake": "up"}}})
    await asyncio.sleep(5)
    assert len(world.truth.pods) == 1


@on_virtual_time(Way.PROVISIONING)
async def test_a_claim_whose_node_was_deleted_still_counts_against_the_limit(world, process):
    MachineInvariants(world, process)
    world.create(replicaset("batch", replicas=9, cpu="900m"))
    await asyncio.sleep(60)
    first = set(world.truth.table(NODE_CLAIM))
    for name in first:
        world.remove(NODE, name)
    await asyncio.sleep(60)
    assert first and world.truth.nodes and first.isdisjoint(world.truth.nodes)


@on_virtual_time(Way.IN_PLACE)
async def test_a_cordon_that_the_watch_has_not_shown_still_counts_against_the_cap(world, process):
    for name in ("n1", "n2"):
        world.create(node(name))
    world.create(replicaset("batch", replicas=4, cpu="1"))
    await asyncio.sleep(20)
    world.create(node("spare", cpu="10"))
    await asyncio.sleep(20)
    process.life.stall(NODE, LONGEST_STALL)
    world.create(daemonset("logs", cpu="200m"))
    await asyncio.sleep(LONGEST_STALL - 1)
    assert sum(each.cordoned for each in world.truth.nodes.values()) == 1


@on_virtual_time(Way.IN_PLACE)
async def test_a_refused_resend_does_not_prove_that_the_first_try_failed(world, process):
    def lose_the_answer_and_then_refuse(life, author, action):
        if isinstance(action, Create) and action.kind is POD:
            tries.append(action)
            if len(tries) == 1:
                world.apply(action, author)
            process.odds = {1: Odds(timeout=1), 2: Odds(refusal=1)}.get(len(tries), Odds())
        else:
            process.odds = Odds()

    tries = []
    world.create(node("n1"))
    await asyncio.sleep(15)
    process.on_send.append(lose_the_answer_and_then_refuse)
    process.life.stall(POD, LONGEST_STALL)
    world.create(daemonset("logs"))
    await asyncio.sleep(LONGEST_STALL - 1)
    assert len(tries) >= 2 and len(world.truth.pods) == 1


@on_virtual_time(Way.IN_PLACE)
async def test_a_delete_that_finds_its_own_work_done_takes_no_second_pod(world, process):
    def lose_the_first_answer(life, author, action):
        process.odds = Odds()
        if isinstance(action, Delete):
            victims.append(action.target.name)
            if len(victims) == 1:
                world.remove(POD, action.target.key)
                process.odds = Odds(timeout=1)

    victims = []
    world.create(node("n1"))
    batch = world.create(replicaset("batch", replicas=3))
    await asyncio.sleep(30)
    process.on_send.append(lose_the_first_answer)
    process.life.stall(POD, LONGEST_STALL)
    world.patch(REPLICASET, batch.key, {"spec": {"replicas": 2}})
    await asyncio.sleep(LONGEST_STALL - 1)
    assert victims == [victims[0]] * 2
