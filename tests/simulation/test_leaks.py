"""After a churn under ever-new names, every cache, index and timer is back at its earlier size."""

import asyncio
import functools
import types
from collections import Counter, deque
from contextlib import suppress

import pytest

from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.placement.reservation_cache import ReservationCache
from tests.simulation.process import Odds
from tests.simulation.schedules import Failure, Way, arranged_for, run, start_up
from tests.support import objects

_BOUNDED = {
    *(
        "_logged",
        "_read_times",
        "_node_reads",
        "_derived",
        "_by_room",
        "_last_rows",
        "_answers",
        "_questions",
    ),  # the latest so many
    *(
        "totals",
        "results",
        "_results",
        "endings",
        "_metrics",
        "_axes",
        "observations",
    ),  # one entry for each of a few kinds
    "_unused",  # free numbers of rows and domains, which the most nodes at one time limit
    "_history",  # repair's, which each of its plans prunes by age
}
"""Attributes that may grow here, as this churn is too short to fill them."""


def _parts(value):
    if isinstance(value, dict):
        return [("[]", item) for item in value.values()]
    if isinstance(value, list | set | deque | tuple):
        return [("[]", item) for item in value]
    if isinstance(value, types.MethodType):
        return [("", value.__self__)]
    if isinstance(value, functools.partial):
        return [("", value.func), ("", value.args)]
    if not type(value).__module__.startswith(("everynode.", "tests.simulation.guard")):
        return []
    slots = [name for each in type(value).__mro__ for name in vars(each).get("__slots__", ())]
    names = [name for name in (*getattr(value, "__dict__", ()), *slots) if name not in _BOUNDED]
    return [(f".{name}", getattr(value, name, None)) for name in names if not name.startswith("__")]


def sizes_within(roots):
    """How many items the containers hold that can be reached from `roots`, by the path to each."""
    sizes, seen, waiting = Counter(), set(), deque(roots.items())
    while waiting:
        path, value = waiting.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict | list | set | deque):
                sizes[path] += len(value)
            waiting += [(path + step, part) for step, part in _parts(value)]
    return sizes


async def churn(world, rng, first):
    def remove(kind, key):
        with suppress(KeyError):
            world.delete(kind, key)

    last = first + 6
    for turn in range(first, last + 3):
        if turn < last:
            world.create(objects.node(f"n{turn}", labels={"tier": "a", f"label-{turn}": "x"}))
            image = f"{rng.choice(('good', 'good', 'bad'))}-{turn}"
            world.create(objects.deployment(f"web-{turn}", replicas=3, image=image, cpu=f"{600 + turn}m"))
            world.create(objects.pod(f"task-{turn}", cpu=rng.choice(("1", "99")), priority=turn))
            await asyncio.sleep(rng.random() * 15)
            world.create(objects.daemonset(f"agent-{turn}", cpu=f"{200 + turn}m", image=image))
            await asyncio.sleep(rng.random() * 15)
            for kind, name in ((DEPLOYMENT, "web"), (DAEMONSET, "agent")):
                newer = {"spec": {"template": {"spec": objects.pod_spec(f"newer-{turn}", cpu="300m")}}}
                world.patch(kind, f"default/{name}-{turn}", newer)
        await asyncio.sleep(rng.random() * 5)
        for kind, key in ((NODE, "n"), (DEPLOYMENT, "default/web-"), (DAEMONSET, "default/agent-")):
            remove(kind, f"{key}{turn - rng.choice((2, 3))}")
            remove(kind, f"{key}{turn - 3}")
        remove(POD, f"default/task-{turn - 1}")


async def two_churns(world, rng, way):
    process = start_up(world, rng, way)
    process.start()
    sizes = []
    for first in (0, 100):
        process.odds = Odds(conflict=0.1, refusal=0.03, timeout=0.03)
        await churn(world, rng, first)
        process.odds = Odds()
        await asyncio.sleep(2 * 3600)
        assert not world.truth.pods and not world.truth.nodes
        roots = [{"cluster": life.cluster, **life.components} for life in process.lives]
        sizes.append(sum(map(sizes_within, roots), Counter()))
    grown = {path: (sizes[0][path], size) for path, size in sizes[1].items() if size > sizes[0][path]}
    assert not grown, f"leak: {grown}"


def play(way, seed):
    with arranged_for(way):
        run(seed, functools.partial(two_churns, way=way))


@pytest.mark.parametrize("way", [Way.BESIDE, Way.PROVISIONING])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 8))])
def test_nothing_grows(way, seed):
    play(way, seed)


def test_a_planted_leak_is_caught(monkeypatch):
    on_daemonset = ReservationCache._on_daemonset

    def remembering_deleted_ones(reservations, old, new):
        on_daemonset(reservations, old, new)
        if new is None:
            vars(reservations).setdefault("_deleted_daemons", {})[old.uid] = old

    monkeypatch.setattr(ReservationCache, "_on_daemonset", remembering_deleted_ones)
    with pytest.raises(Failure, match=r"leak: .*_deleted_daemons"):
        play(Way.IN_PLACE, 0)
