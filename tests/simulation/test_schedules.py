"""The whole of everynode under faults. `soak.py` plays the same schedules in their thousands."""

import asyncio
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from everynode.runtime.clock import SteadyClock
from tests.simulation import guard_plants  # noqa: F401 (it adds to PLANTED)
from tests.simulation.faults import FIRED
from tests.simulation.plants import PLANTED
from tests.simulation.schedules import Failure, Way, play, run

SEEDS = range(150)
WORK = {
    Way.IN_PLACE: ("bindings",),
    Way.BESIDE: (
        *(
            "bindings",
            "bindings by the guard",
            "daemons bound from behind a backlog",
            "starved nodes counted",
        ),
        *("bindings refused", "bindings refused until Ready", "bindings refused as an over-commit"),
        *("forwarded review", "review judged by a follower"),
        *("lost review", "lost forward", "frozen leader", "stepped down"),
    ),
    Way.PROVISIONING: ("bindings", "launches"),
}


def seeds_of(way, seeds):
    return [seed for seed in seeds if Way.of(seed) is way]


def fails_with(complaint, seed, focus):
    try:
        play(seed, focus)
    except Failure as failure:
        return str(failure).startswith(f"seed {seed}: {complaint}")
    return False


@pytest.mark.parametrize("way", Way)
def test_every_invariant_holds_and_every_fault_strikes(way):
    counts = sum(map(play, seeds_of(way, SEEDS)), Counter())
    assert [name for name in (*FIRED, *WORK[way]) if not counts[name]] == []


@pytest.mark.extra
@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_a_planted_bug_is_caught(monkeypatch, plant):
    way, complaint, focus = PLANTED[plant]
    with monkeypatch.context() as patch:
        plant(patch)
        seed = next((seed for seed in seeds_of(way, range(2500)) if fails_with(complaint, seed, focus)), None)
    assert seed is not None, "no schedule noticed"
    assert not fails_with(complaint, seed, focus), "that schedule fails without the bug too"


def test_a_seed_plays_the_same_in_any_process():
    def trace(hash_seed):
        command = [sys.executable, "-m", "tests.simulation.soak", "--seed", "4"]
        environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)

    first = trace("1")
    assert "FAULT" in first and first == trace("2")


@pytest.mark.parametrize("step", [3600, -3600])
def test_the_planners_clock_takes_a_step_gradually_and_then_agrees(step):
    async def story(world, rng):
        loop = asyncio.get_running_loop()
        clock, loop.skew = SteadyClock(loop.time), step
        before = clock.now()
        await asyncio.sleep(10)
        assert 8.9 < clock.now() - before < 11.1
        await asyncio.sleep(10 * abs(step))
        assert clock.now() == pytest.approx(time.time(), abs=1e-3)

    run(0, story)
