"""The guard under thousands of pending pods.

Each test has a control plane of its own, which is not cleaned.
"""

import pytest

from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.scenarios.room import open_under_backlog
from tests.live.controllers.guard.steps import REFUSALS, REVIEW_TIMEOUT, STARVED
from tests.support.chart import install
from tests.support.plane import Plane, eventually
from tests.support.processes import metric

pytestmark = pytest.mark.load


@pytest.fixture
def plane():
    with Plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, audit=False) as plane:
        yield plane


def start_guard(plane):
    return install(plane, {"guard": {"timeoutSeconds": REVIEW_TIMEOUT}}).run()


def test_daemons_do_not_wait_behind_the_schedulers_queue(plane):
    guard = start_guard(plane)
    outcome = open_under_backlog(plane, nodes=40, backlog=3000)
    assert (outcome.starved_nodes, outcome.overcommitted_nodes, outcome.workloads_bound) == (0, 0, 120)
    assert metric(guard, "everynode_actions_total", component="guard", action="bind", result="done")
    assert metric(guard, "everynode_guard_holds_expired_total") == 0


def test_no_review_that_arrives_in_a_burst_gives_room_away(plane):
    plane.run_stock(*WORKLOAD_CONTROLLERS, lifted=True)
    plane.control.start_scheduler(lifted=True)
    guard = start_guard(plane)
    outcome = open_under_backlog(plane, nodes=100, backlog=2000)
    assert metric(guard, REFUSALS) >= 100
    eventually(lambda: metric(guard, STARVED), outcome.starved_nodes)
    assert metric(guard, STARVED, reason="unreviewed") == outcome.starved_nodes
    assert outcome.overcommitted_nodes <= metric(guard, "everynode_guard_unreviewed_bindings_total")
