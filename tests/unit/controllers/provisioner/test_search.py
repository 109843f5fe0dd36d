"""The search for consolidation runs between passes, while the cluster may change."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from everynode.controllers.provisioner.component import Provisioner
from everynode.controllers.provisioner.core.disruption import search
from everynode.controllers.provisioner.core.disruption.candidates import SETTLED_AFTER
from everynode.controllers.provisioner.core.solver_input import CloudState
from everynode.controllers.provisioner.disruption_loop import DisruptionLoop
from everynode.controllers.provisioner.metrics import ProvisionerMetrics
from everynode.controllers.provisioner.pass_runner import PassRunner
from everynode.solver.moves import ConsolidationResult
from tests.support.views import T0, stored
from tests.unit.controllers.provisioner.scenes import Scene, claim, node, pool, workload

NOW = T0 + SETTLED_AFTER
OVERSIZED = [claim(types=("large",)), node("n", "large", cpu="8"), workload(cpu="1")]


def consolidating(**spec):
    disruption = {"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "1"}]}
    return stored(pool(disruption=disruption, **spec))


def edited(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"generation": 2}}


KEPT = {"karpenter.sh/do-not-disrupt": "true"}
LIMITED = consolidating(limits={"cpu": 100})
CHANGES = {
    "nothing": (LIMITED, [], True),
    "a launch in a pool without limits": (consolidating(), [claim("new", stages=1)], True),
    "a launch that may have used up the limits": (LIMITED, [claim("new", stages=1)], False),
    "the pool is edited": (LIMITED, [edited(LIMITED)], False),
    "the node is marked": (LIMITED, [claim(types=("large",), annotations=KEPT)], False),
    "a pod comes to the node": (LIMITED, [workload("more", cpu="1")], False),
    "another node uses up the budget": (consolidating(), [claim("o"), node("o", ready=False)], False),
}


@pytest.mark.parametrize(("general", "changes", "starts"), CHANGES.values(), ids=CHANGES)
def test_a_move_starts_only_if_it_is_still_valid_after_the_search(general, changes, starts):
    scene = Scene(general, *OVERSIZED)
    scene.carry_out(scene.plan_disruption(NOW, during_search=lambda: scene.put(*changes)), NOW)
    started = [event.about.name for event in scene.events if event.reason == "DisruptionStarted"]
    assert ("n" in started) == starts


async def test_launches_are_planned_while_a_search_runs(monkeypatch):
    scene, loop = Scene(consolidating(), *OVERSIZED), asyncio.get_running_loop()
    searching, finish = asyncio.Event(), threading.Event()

    def slow_search(_given):
        loop.call_soon_threadsafe(searching.set)
        finish.wait()
        return ConsolidationResult((), {}, frozenset())

    async def run(_plan):
        return []

    monkeypatch.setattr(search, "consolidate", slow_search)
    executor = SimpleNamespace(dry_run=True, run=run)
    context = SimpleNamespace(
        cluster=scene.cluster, reservations=scene.state.reservations, executor=executor, now=lambda: NOW
    )
    passes = PassRunner(scene.state, Provisioner.kinds, executor, lambda _outcomes: None)
    disruption = DisruptionLoop(context, scene.disruption, passes, ProvisionerMetrics(CollectorRegistry()))
    task = asyncio.create_task(disruption.run(CloudState))
    try:
        async with asyncio.timeout(60):
            await searching.wait()
            async with passes.turn:
                assert await passes.plan(lambda state: list(state.claims)) == ["n"]
    finally:
        task.cancel()
        finish.set()
