"""The demo: which scenarios run under which setups, and how each outcome reads in the table."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from everynode.sandbox.cluster import OUR_COMPONENTS, Sandbox, in_place_of_stock
from everynode.sandbox.control_plane import CORE_CONTROLLERS, WORKLOAD_CONTROLLERS
from everynode.sandbox.programs import Programs
from everynode.sandbox.scenarios.burst import burst
from everynode.sandbox.scenarios.false_success import false_success
from everynode.sandbox.scenarios.late_crash import late_crash
from everynode.sandbox.scenarios.quota import quota
from everynode.sandbox.scenarios.room import RoomOutcome, join, open_under_backlog, update
from everynode.sandbox.waiting import wait_for


class Setup(Enum):
    """The programs that run during a scenario. Each setup is a column of the demo's table."""

    STOCK = "stock"
    PRIORITY = "stock + PriorityClass"
    BESIDE = "stock + everynode"
    OURS = "everynode"


class Reading(NamedTuple):
    """One measurement in the demo's table. `fault` marks a bad result."""

    label: str
    text: str
    fault: bool = False


@dataclass(frozen=True, slots=True)
class Scenario:
    """A scenario's title, the setups that it runs under, and the function that runs it."""

    title: str
    setups: tuple[Setup, ...]
    play: Callable[[Sandbox, Setup], list[Reading]]


Results = dict[str, dict[Setup, list[Reading]]]


def _share(label: str, faulty: int, out_of: int) -> Reading:
    return Reading(label, f"{faulty} of {out_of}", faulty > 0)


def _room_readings(outcome: RoomOutcome) -> list[Reading]:
    return [
        _share("nodes without a daemon", outcome.starved_nodes, outcome.nodes),
        Reading("workload pods killed", str(outcome.workloads_killed), outcome.workloads_killed > 0),
        _share("nodes over-committed", outcome.overcommitted_nodes, outcome.nodes),
        Reading("waiting pods placed", str(outcome.workloads_bound)),
        Reading("at rest after", f"{outcome.seconds:.1f} s"),
    ]


def _join(sandbox: Sandbox, setup: Setup) -> list[Reading]:
    return _room_readings(join(sandbox, priority_class=setup is Setup.PRIORITY))


def _backlog(sandbox: Sandbox, _: Setup) -> list[Reading]:
    return _room_readings(open_under_backlog(sandbox))


def _update(sandbox: Sandbox, setup: Setup) -> list[Reading]:
    return _room_readings(update(sandbox, priority_class=setup is Setup.PRIORITY))


def _quota(sandbox: Sandbox, _: Setup) -> list[Reading]:
    outcome = quota(sandbox)
    counts = (outcome.desired, outcome.unavailable)
    return [
        Reading("desired, unavailable", "{}, {}".format(*counts), counts != (1, 1)),
        Reading("status gives the reason", "yes" if outcome.reason_shown else "no", not outcome.reason_shown),
        Reading("Ready, once lifted, in", f"{outcome.recovery_seconds:.1f} s"),
    ]


def _false_success(sandbox: Sandbox, _: Setup) -> list[Reading]:
    outcome = false_success(sandbox)
    failed, everyone = outcome.report_failure, outcome.deployments
    return [
        _share("claim success", outcome.claim_success, everyone),
        Reading("report the failure", f"{failed} of {everyone}", failed < everyone),
    ]


def _late_crash(sandbox: Sandbox, setup: Setup) -> list[Reading]:
    outcome = late_crash(sandbox, staged=setup is not Setup.STOCK)
    reached = f"{outcome.reached} of {outcome.nodes}"
    return [
        Reading("nodes with the bad agent", reached, outcome.reached > outcome.first_wave),
        Reading("status says halted", "yes" if outcome.halted else "no", not outcome.halted),
    ]


def _burst(sandbox: Sandbox, _: Setup) -> list[Reading]:
    outcome = burst(sandbox)
    return [
        Reading("workload pods Ready", str(outcome.workloads_ready)),
        _share("nodes without a daemon", outcome.starved_nodes, outcome.nodes),
        _share("nodes without a workload", outcome.idle_nodes, outcome.nodes),
        Reading("all Ready after", f"{outcome.seconds:.1f} s"),
    ]


_WITHOUT_PRIORITY = (Setup.STOCK, Setup.BESIDE, Setup.OURS)
SCENARIOS = {
    "join": Scenario("Join: nodes arrive while 150 pods wait", tuple(Setup), _join),
    "backlog": Scenario(
        "Backlog: 40 nodes arrive together while 3,000 pods wait", (Setup.STOCK, Setup.BESIDE), _backlog
    ),
    "update": Scenario("Update: a daemon changes on full nodes while 200 pods wait", tuple(Setup), _update),
    "quota": Scenario("Quota: the daemon's pod is refused", (Setup.STOCK, Setup.OURS), _quota),
    "false-success": Scenario(
        "False success: images good, bad, good, bad", _WITHOUT_PRIORITY, _false_success
    ),
    "late-crash": Scenario(
        "Late crash: a daemon's new image crashes after 15 seconds", _WITHOUT_PRIORITY, _late_crash
    ),
    "burst": Scenario("Burst: workloads arrive at a cluster with no nodes", (Setup.OURS,), _burst),
}


def run_demo(names: Sequence[str], programs: Programs, progress: Callable[[str], None]) -> Results:
    """Run the named scenarios one at a time, so that none slows another."""
    results: Results = {name: {} for name in names}
    runs = [(setup, name) for setup in Setup for name in names if setup in SCENARIOS[name].setups]
    progress("Starting etcd and the API server")
    with Sandbox(controllers=(), programs=programs) as sandbox:
        for setup, group in itertools.groupby(runs, key=lambda run: run[0]):
            with _set_up(sandbox, setup):
                for _, name in group:
                    started = time.monotonic()
                    with sandbox.scratch():
                        readings = results[name][setup] = SCENARIOS[name].play(sandbox, setup)
                    sandbox.group.check()
                    headline = next((reading for reading in readings if reading.fault), readings[0])
                    progress(
                        f"[{runs.index((setup, name)) + 1}/{len(runs)}] {name}, {setup.value}: "
                        f"{headline.label} {headline.text} ({time.monotonic() - started:.0f} s)"
                    )
    return results


@contextmanager
def _set_up(sandbox: Sandbox, setup: Setup) -> Iterator[None]:
    """Start the setup's programs afresh, so that none inherits a back-off or a spent rate limit."""
    if setup is Setup.OURS:
        sandbox.control.stop("kube-scheduler")
        sandbox.control.start_controllers(CORE_CONTROLLERS)
    else:
        sandbox.control.start_controllers((*CORE_CONTROLLERS, *WORKLOAD_CONTROLLERS))
        sandbox.control.start_scheduler()
    arguments = {
        Setup.BESIDE: ["--components", "guard,status,rollout"],
        Setup.OURS: in_place_of_stock((*OUR_COMPONENTS, "rollout")),
    }.get(setup)
    # Leaving `scratch` also deletes the guard's webhook and the rollouts' admission policy.
    with sandbox.scratch():
        run = sandbox.everynode(*arguments) if arguments else None
        if setup is Setup.BESIDE:
            # Otherwise the policy would seem to belong to the first scenario, and be deleted after it.
            wait_for(lambda: sandbox.list("ValidatingAdmissionPolicyBinding"), "the admission policy")
        yield
        if run:
            run.stop()
