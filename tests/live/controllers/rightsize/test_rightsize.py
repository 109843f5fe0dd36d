"""The rightsize process on a real API server. tests/live/autoscalers plays its swaps and repairs in full."""

from everynode.model.karpenter import POOL_LABEL
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.rightsize import LAUNCH_LOG, RIGHTSIZE_ANNOTATION
from everynode.placement.evictability import DO_NOT_DISRUPT
from tests.support import objects
from tests.support.autoscalers.pools import node_pool, write_catalog
from tests.support.autoscalers.scenarios import node_too_small
from tests.support.autoscalers.stand_in import stand_in
from tests.support.autoscalers.trial import RIGHTSIZE_ONLY, trial
from tests.support.plane import eventually
from tests.support.processes import metric


def annotations(item):
    return item["metadata"].get("annotations", {})


def test_fix_replaces_a_node_that_cannot_hold_its_daemon_and_its_one_pod(stock):
    with trial(stock, stand_in, 0.5, RIGHTSIZE_ONLY) as played:
        assert node_too_small(played).nodes == 1


def test_a_dry_run_and_a_pause_swap_nothing_and_cleanup_removes_the_marks(stock):
    limits = [{"type": "Container", "defaultRequest": {"cpu": "1"}}]
    stock.create(objects.manifest("v1", "LimitRange", "defaults", spec={"limits": limits}))
    stock.create_all([objects.daemonset("logs"), objects.pod("large", cpu="15"), node_pool()])
    requirements = [{"key": INSTANCE_TYPE, "operator": "In", "values": ["m.16", "m.32"]}]
    spec = {"requirements": requirements, "resources": {"requests": {"cpu": "15", "pods": "2"}}}
    stock.create(
        objects.manifest("karpenter.sh/v1", "NodeClaim", "small", None, {POOL_LABEL: "default"}, spec=spec)
    )
    catalog = write_catalog(stock.group.folder)
    flags = ("--components=rightsize", f"--catalog={catalog}", f"--namespace={stock.namespace}")

    dry = stock.everynode(*flags, "--dry-run")
    eventually(lambda: "replace small, which is too small" in dry.logs())
    dry.stop()
    stock.annotate("Namespace", stock.namespace, {"everynode.io/paused": "true"})
    run = stock.everynode(*flags)
    # One patch would start the pool's log of launches, and the other would add the swap to it.
    eventually(lambda: metric(run, "everynode_actions_total", kind="NodePool", result="skipped") >= 2)
    assert not stock.writes()

    stock.annotate("Namespace", stock.namespace, {"everynode.io/paused": None})
    eventually(lambda: metric(run, "everynode_rightsize_claims_total", action="swapped"), 1)
    eventually(lambda: metric(run, "everynode_rightsize_marked_claims"), 1)
    (cure,) = eventually(lambda: stock.events("logs", "DaemonMiscounted"))
    assert "write requests that add up to cpu 1" in cure["message"]

    run.stop()
    stock.cli("cleanup", check=True)
    left = [annotations(each) for kind in ("NodePool", "NodeClaim") for each in stock.list(kind)]
    assert len(left) == 3
    assert {LAUNCH_LOG, RIGHTSIZE_ANNOTATION, DO_NOT_DISRUPT}.isdisjoint(key for each in left for key in each)
