"""Each scenario shows its fault under the stock programs, so that its absence elsewhere means something."""

import pytest

from everynode.sandbox.scenarios.false_success import false_success
from everynode.sandbox.scenarios.room import join, update
from tests.live.sandbox.steps import join_slowly

pytestmark = pytest.mark.extra


def test_joining_nodes_are_starved(stock):
    outcome = join_slowly(stock)
    assert outcome.starved_nodes > 0
    assert (outcome.workloads_killed, outcome.rejected_pods, outcome.overcommitted_nodes) == (0, 0, 0)


def test_an_update_loses_the_daemons_room(stock):
    outcome = update(stock, nodes=4, backlog=20)
    assert outcome.starved_nodes > 0
    assert outcome.workloads_bound >= outcome.starved_nodes


@pytest.mark.long
def test_a_priority_class_saves_the_daemons_by_killing_workloads(stock):
    outcome = join(stock, priority_class=True)
    assert outcome.starved_nodes == 0
    assert outcome.workloads_killed > 0


@pytest.mark.long
def test_failed_rollouts_claim_success(stock):
    assert false_success(stock).claim_success > 0


def test_pods_forced_onto_a_full_node_count_as_rejected_and_overcommitting(stock):
    def force(manifest):
        if manifest["metadata"]["name"] == "backlog-0":
            manifest["spec"]["nodeName"] = "node-1"

    outcome = update(stock, nodes=1, backlog=2, edit=force)
    assert (outcome.rejected_pods, outcome.overcommitted_nodes) == (1, 1)
