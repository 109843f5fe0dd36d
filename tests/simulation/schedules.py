"""One schedule: a seed picks a cluster, its users' edits, the faults, and the order of every event."""

import asyncio
import random
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path
from unittest import mock

from msgspec.structs import replace

from everynode.controllers.provisioner.cloud import simulated
from everynode.model.daemonsets import DAEMONSET
from everynode.reconcile import deployment_verdict
from everynode.runtime.manager import import_components
from everynode.runtime.settings import (
    CommonSettings,
    GuardSettings,
    ProvisionerSettings,
    RepairSettings,
    Settings,
)
from tests.simulation import endings
from tests.simulation.clock import VirtualLoop
from tests.simulation.faults import Faults
from tests.simulation.guard import SimulatedGuard, Webhook, idle_loops_slowed
from tests.simulation.guard_invariants import GuardInvariants
from tests.simulation.machines import POOL, MachineInvariants, check_machines
from tests.simulation.node_disruption import NodeDisruptionInvariants
from tests.simulation.process import Process
from tests.simulation.replicas import Replicas
from tests.simulation.rollouts import DaemonSetInvariants, DeploymentInvariants
from tests.simulation.rooms import DisruptionInvariants, RoomInvariants
from tests.simulation.stock import BlindScheduler
from tests.simulation.surroundings import Surroundings
from tests.simulation.user import GuardUser, User
from tests.simulation.world import World

CONTROLLERS = frozenset({"daemonset", "replicaset", "deployment"})
EDITS = 8
SETTLES_WITHIN = 700
"""Seconds. The longest wait of ours is five minutes, for a write that a cut watch never showed."""
QUIET = 70
"""Seconds without a request. That is longer than any deadline in a schedule."""


class Failure(AssertionError):
    """Its message has the seed. `python -m tests.simulation.soak --seed N` traces that schedule."""


class Way(Enum):
    IN_PLACE = "in place of the stock controllers"
    BESIDE = "beside the stock control plane"
    PROVISIONING = "in place of the stock controllers, with the provisioner"

    @classmethod
    def of(cls, seed):
        return (cls.IN_PLACE, cls.BESIDE, cls.IN_PLACE, cls.BESIDE, cls.PROVISIONING)[seed % 5]


@dataclass(frozen=True)
class Focus:
    """Fixes some of what a seed would choose, so that a certain kind of bug shows within a few seeds."""

    habits: tuple = ()
    """The names of the user's edits."""
    faults: tuple | None = None
    daemons: str = ""
    """Beside stock: one of `DAEMON_KINDS`."""
    backlog: float | None = None
    """Beside stock: the length of the scheduler's queue, in seconds."""


UNFOCUSED = Focus()


def settings_for(components, rng=None, missing_after=30):
    """With `rng`, repair runs too. Every wait is short enough to run out within a schedule."""
    repair = RepairSettings()
    if rng is not None:
        repair = RepairSettings(
            repair=rng.choice(("wait", "evict", "evict")),
            repair_timeout=40,
            repair_retry_after=90,
            repair_max_nodes=1,
            repair_assume_autoscaler=rng.random() < 0.6,
        )
    common = CommonSettings(frozenset(components), "default-scheduler", missing_after=missing_after)
    provisioner = ProvisionerSettings(
        Path(__file__).with_name("catalog.csv"), launch_timeout=120, unhealthy_after=60
    )
    return Settings(common, GuardSettings(max_hold=20, max_ready_hold=40), repair, provisioner=provisioner)


def in_place_of_stock(world, rng, *more):
    settings = settings_for({*CONTROLLERS, "scheduler", *more}, rng)
    return Process(world, rng, settings, import_components(settings))


@dataclass(frozen=True)
class StockPlane:
    controllers: Process
    scheduler: BlindScheduler
    webhook: Webhook


def beside_stock(world, rng):
    """Our own workload controllers play the stock ones, without our DaemonSet conditions."""
    plain = settings_for(CONTROLLERS, missing_after=1e9)
    unconditional = {DAEMONSET: lambda daemonset: replace(daemonset, conditions=())}
    controllers = Process(world, rng, plain, import_components(plain), unconditional)
    controllers.start()
    settings = settings_for({"status"}, rng)
    replicas = Replicas(world, rng, settings, {**import_components(settings), "guard": SimulatedGuard})
    webhook = replicas.webhook = Webhook(replicas)
    replicas.beside = StockPlane(controllers, BlindScheduler(world, rng, webhook), webhook)
    return replicas


def stock_verdicts():
    """The stock rule: only the creation of a ReplicaSet starts a new verdict."""
    return mock.patch.object(deployment_verdict, "is_outdated", lambda rollout: False)


async def until(check, seconds):
    """Wait for a check to pass. It is looked at less and less often, as most waits are short."""
    pause = 2.0
    while True:
        await asyncio.sleep(pause)
        try:
            return check()
        except AssertionError:
            if (seconds := seconds - pause) < 0:
                raise
        pause = min(1.5 * pause, 37)


async def disturb(rng, faults, edit, edits=EDITS):
    for _ in range(edits):
        for step in rng.sample((edit, faults.strike, faults.strike), 3):
            await asyncio.sleep(rng.choice((0.001, 0.02, 0.3, 2, 12)) * rng.random())
            step()
        if rng.random() < 0.15:
            await asyncio.sleep(70)
    await asyncio.sleep(rng.random() * 5)
    faults.stop()


async def settle(process, faults, check):
    """It comes right, and from then on nothing is written, not even by a process that starts afresh."""

    def settled():
        assert process.idle and time.monotonic() - process.last_request > QUIET, (
            "settling: the writes never stop"
        )
        check()

    await asyncio.sleep(QUIET)
    await until(settled, SETTLES_WITHIN + faults.lateness)
    requests = process.requests
    with idle_loops_slowed():
        await asyncio.sleep(400)
        fired = process.fired.copy()
        process.crash()
        await asyncio.sleep(1000)
    check()
    assert process.requests == requests, "settling: a settled cluster was written to"
    return fired


def start_up(world, rng, way):
    """The process under test, not yet started."""
    Surroundings(world, rng)
    if way is Way.BESIDE:
        return beside_stock(world, rng)
    if way is Way.IN_PLACE:
        return in_place_of_stock(world, rng)
    world.create(POOL)
    return in_place_of_stock(world, rng, "provisioner")


async def _whole_cluster(world, rng, way, focus):
    guarded = way is Way.BESIDE
    user = GuardUser(world, rng, focus.habits, focus.daemons) if guarded else User(world, rng, focus.habits)
    process = start_up(world, rng, way)
    if focus.backlog is not None:
        process.beside.scheduler.backlog = focus.backlog
    room = (GuardInvariants if guarded else RoomInvariants)(world, process)
    user.populate()
    faults = Faults(rng, process, process.beside if guarded else None, focus.faults)
    disruption, machines = (
        DisruptionInvariants(world, user, process.settings.repair),
        MachineInvariants(world, process),
    )
    if way is Way.PROVISIONING:
        NodeDisruptionInvariants(world, process)
    if not guarded:
        DaemonSetInvariants(world, process, faults)
        user.before_each_act.append(DeploymentInvariants(world, process, faults).tighten)
    process.start()

    def ended():
        endings.check_daemons(world)
        endings.check_web(world)
        endings.check_nothing_is_held(world, process)
        check_machines(world)

    await asyncio.sleep(rng.choice((0, 15, 15)))
    await disturb(rng, faults, user.act)
    await until(partial(endings.check_nothing_waits_in_vain, world), SETTLES_WITHIN + faults.lateness)
    user.make_way()
    fired = await settle(process, faults, ended)
    work = {"cordons": disruption.cordons, "evictions": disruption.evictions, "launches": machines.launches}
    return fired + room.counts + Counter(work, requests=process.requests)


def run(seed, story):
    """Play `story(world, rng)` on virtual time."""
    loop = VirtualLoop()
    try:
        return loop.play(story(World(loop.true_time), random.Random(seed)))
    except Exception as error:
        first_line = str(error).partition("\n")[0] if isinstance(error, AssertionError) else repr(error)
        raise Failure(f"seed {seed}: {first_line}") from error


@contextmanager
def arranged_for(way):
    # Five looks a second for booted machines would be most of a schedule's work.
    with mock.patch.object(simulated, "_POLL", 7), stock_verdicts() if way is Way.BESIDE else nullcontext():
        yield


def play(seed, focus=UNFOCUSED):
    """Return counts of the faults that struck, and of the work done."""
    with arranged_for(way := Way.of(seed)):
        return run(seed, partial(_whole_cluster, way=way, focus=focus))
