import pytest

from everynode.model.times import format_instant
from everynode.placement.node_health import is_starting
from tests.support.views import T0, cluster_of, record
from tests.unit.controllers.provisioner.scenes import claim, node

TIMEOUT = 120
UNREACHABLE = ["node.kubernetes.io/unreachable:NoSchedule"]


def failed_at(when):
    manifest = node(ready=False)
    manifest["spec"]["taints"] = []
    manifest["status"]["conditions"] = [
        {"type": "Ready", "status": "False", "lastTransitionTime": format_instant(when)}
    ]
    return manifest


NODES = {
    "new, with no claim": (node(ready=False), None, TIMEOUT - 1, True),
    "past the timeout": (node(ready=False), None, TIMEOUT, False),
    "its claim is not initialized": (node(ready=False), claim(stages=2), TIMEOUT - 1, True),
    "its claim has timed out": (node(ready=False, created=T0 + 60), claim(stages=2), TIMEOUT, False),
    "it was initialized, and then failed": (node(ready=False), claim(), 0, False),
    "it has no claim, was Ready, and then failed": (failed_at(T0 + 60), None, 70, False),
    "unreachable": (node(taints=UNREACHABLE), claim(stages=2), 0, False),
}


@pytest.mark.parametrize(("manifest", "its_claim", "age", "want"), NODES.values(), ids=NODES)
def test_which_nodes_are_starting(manifest, its_claim, age, want):
    its_claim = its_claim and record(its_claim)
    assert is_starting(cluster_of(manifest), record(manifest), T0 + age, TIMEOUT, its_claim) == want
