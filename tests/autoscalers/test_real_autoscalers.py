"""Plays the scenarios beside the real Karpenter and cluster-autoscaler, each on a new control plane.

`make test-autoscalers` runs this file. `make test` does not collect it.
"""

import functools
from dataclasses import asdict

import pytest

from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.autoscalers import safeguards
from tests.support.autoscalers import scenarios
from tests.support.autoscalers.cluster_autoscaler import real_cluster_autoscaler
from tests.support.autoscalers.karpenter import real_karpenter
from tests.support.autoscalers.stand_in import stand_in
from tests.support.autoscalers.trial import GUARD, REPAIR, RIGHTSIZE, RIGHTSIZE_ONLY, trial
from tests.support.plane import Plane

pytestmark = pytest.mark.timeout(1800)

FAST, SLOW = 2, 40
SETUPS = {
    "alone": None,
    "guard": GUARD,
    "repair": REPAIR,
    "rightsize": RIGHTSIZE,
    "only-rightsize": RIGHTSIZE_ONLY,
    "defaults": {"guard": {"timeoutSeconds": 10}},
}
boots = pytest.mark.parametrize("boot", [FAST, SLOW], ids=["fast", "slow"])
every_scenario = pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
with_and_without = pytest.mark.parametrize("setup", ["alone", "rightsize"])

# Alone, a race between the scheduler and the DaemonSet controller decides some results. These it does not.
COMPARED_ALONE = {
    scenarios.burst: ("first_type", "evicted"),
    scenarios.added_daemon: ("starved", "causes", "launches", "cost", "evicted"),
    scenarios.limit_range: ("first_type",),
    scenarios.late_label: ("first_type", "starved", "causes", "launches", "cost", "evicted"),
    scenarios.consolidation_and_drift: ("first_type", "survivors"),
    scenarios.hold_until_ready: ("launches", "cost", "ahead_of_daemons"),
}


@functools.cache
def _play(scenario, autoscaler, boot, setup):
    with Plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, audit=False) as plane:
        try:
            with trial(plane, autoscaler, boot, SETUPS[setup], full_size=True) as played:
                return scenario(played), played.autoscaler.name
        finally:
            for process in plane.group.processes:
                if process.name in ("karpenter", "cluster-autoscaler", "everynode"):
                    print(f"--- {process.name}\n{process.logs()[-40_000:]}")


@pytest.fixture
def play(record_property):
    """Return a function that plays a scenario once in a session, and returns its outcome."""

    def play(scenario, autoscaler, boot, setup):
        outcome, name = _play(scenario, autoscaler, boot, setup)
        figures = asdict(outcome) | {"causes": ",".join(sorted(outcome.causes))}
        words = " ".join(f"{key}={value}" for key, value in figures.items() if value != "")
        record_property("figures", f"{scenario.__name__}, {name}, boot {boot} s, {setup}: {words}")
        return outcome

    return play


@every_scenario
@with_and_without
@boots
def test_karpenter(play, scenario, setup, boot):
    outcome = play(scenario, real_karpenter, boot, setup)
    assert outcome.nodes
    assert setup == "alone" or outcome.starved == 0
    if (setup, boot) == ("rightsize", SLOW) and scenario in (scenarios.limit_range, scenarios.late_label):
        assert outcome.boots == 1


@every_scenario
@with_and_without
def test_the_stand_in_agrees(play, scenario, setup):
    real, imitated = (asdict(play(scenario, each, FAST, setup)) for each in (real_karpenter, stand_in))
    compared = COMPARED_ALONE[scenario] if setup == "alone" else ("starved", "causes", "cost", "survivors")
    assert {key: imitated[key] for key in compared} == {key: real[key] for key in compared}


@pytest.mark.parametrize("autoscaler", [real_karpenter, real_cluster_autoscaler])
@boots
def test_the_guard_adds_no_cost_to_a_burst(play, record_property, autoscaler, boot):
    alone, guarded = (play(scenarios.burst, autoscaler, boot, setup) for setup in ("alone", "guard"))
    ratio = guarded.bound_after / alone.bound_after
    record_property("figures", f"  with the guard, binding all pods took {ratio:.2f} times as long")
    # Alone, workloads can take so much of the daemons' room that they fit on fewer nodes.
    assert guarded.cost <= alone.cost or (alone.starved and guarded.nodes == scenarios.BURST_NODES)


@pytest.mark.parametrize("setup", ["alone", "repair"])
@boots
def test_a_daemon_is_added_beside_cluster_autoscaler(play, setup, boot):
    outcome = play(scenarios.added_daemon, real_cluster_autoscaler, boot, setup)
    assert outcome.evicted == (0 if setup == "alone" else outcome.survivors)


@pytest.mark.parametrize(
    ("scenario", "boot", "setup"),
    [
        (scenarios.node_too_small, SLOW, "only-rightsize"),
        (safeguards.tight_limits, SLOW, "rightsize"),
        (safeguards.crash_and_cleanup, SLOW, "rightsize"),
        (safeguards.drift_and_cure, SLOW, "rightsize"),
        (safeguards.consolidation_to_too_small, FAST, "rightsize"),
        (safeguards.consolidation_to_too_small, SLOW, "rightsize"),
        (safeguards.budget_and_bad_release, FAST, "rightsize"),
        (safeguards.hold_without_the_mark, FAST, "defaults"),
        (safeguards.miscount_without_rightsize, FAST, "guard"),
    ],
)
def test_safeguards(play, scenario, boot, setup):
    assert play(scenario, real_karpenter, boot, setup).nodes == 1
