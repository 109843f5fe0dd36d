"""The Deployment and ReplicaSet controllers on a real API server, with the stock ones as the reference.

The scripts all run at once, first under the stock controllers and then under ours. Tests read the results.
"""

from types import SimpleNamespace

import pytest

from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from tests.live.controllers.deployment import beyond_stock, like_stock
from tests.live.controllers.deployment.stage import (
    SUCCEEDED,
    Stage,
    image_of,
    is_observed,
    name_of,
    verdict_of,
)
from tests.support.plane import eventually, stays
from tests.support.processes import metric


@pytest.fixture(scope="module")
def played(start_plane, request):
    selected = {
        item.callspec.params.get("script")
        for item in request.session.items
        if hasattr(item, "callspec") and item.module is request.module
    }

    def chosen(scripts):
        return {name: script for name, script in scripts.items() if name in selected or not selected}

    plane = start_plane(stock=WORKLOAD_CONTROLLERS, lifted=True)
    with Stage(plane) as stage:
        stock = stage.play(chosen(like_stock.SCRIPTS))
        plane.run_stock(lifted=True)
        process = plane.everynode("--components", ",".join(WORKLOAD_CONTROLLERS), "--qps", "0")
        ours = stage.play(chosen(like_stock.SCRIPTS | beyond_stock.SCRIPTS))
        yield SimpleNamespace(plane=plane, process=process, stock=stock, ours=ours)


def finished(futures):
    return [future.result() for future in futures.values() if not future.exception()]


@pytest.mark.parametrize("script", like_stock.SCRIPTS)
def test_it_goes_as_under_the_stock_controllers(played, script):
    ours, stock = (side[script].result().trace for side in (played.ours, played.stock))
    assert ours == stock, f"ours:  {ours}\nstock: {stock}"


@pytest.mark.parametrize("script", beyond_stock.SCRIPTS)
def test_ours_alone(played, script):
    played.ours[script].result()


def test_no_success_ever_named_a_set_that_was_not_current(played):
    successes = 0
    for web in finished(played.ours):
        made = {(name_of(change.object), image_of(change.object)) for change in web.changes("ReplicaSet")}
        for deployment in (change.object for change in web.changes("Deployment")):
            if is_observed(deployment) and verdict_of(deployment).get("reason") == SUCCEEDED:
                successes += 1
                assert (verdict_of(deployment)["message"].split('"')[1], image_of(deployment)) in made
    assert successes


def test_taking_over_what_stock_left_touched_no_pod_and_no_set(played):
    left = {web.namespace for web in finished(played.stock) if web.all("Deployment")}
    assert left
    touched = {write.resource for write in played.plane.writes() if write.namespace in left}
    assert touched <= {"deployments/status", "replicasets/status"}


def test_writing_stops_and_no_plan_failed(played):
    def is_quiet_for_a_while():
        played.plane.forget_writes()
        stays(lambda: [write for write in played.plane.writes() if write.resource != "events"], [], seconds=2)

    eventually(is_quiet_for_a_while, None)
    assert metric(played.process, "everynode_plan_errors_total") == 0
