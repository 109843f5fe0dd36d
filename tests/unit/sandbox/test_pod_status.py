"""When a simulated kubelet sends a stopped pod's final delete."""

import json

import pytest

from everynode.sandbox.pod_status import BOUND_POD, needs_final_delete
from tests.support import objects
from tests.support.views import T0, stored

CASES = {
    "within its grace period": (30, [], True),
    "within its grace period, with a finalizer": (30, ["example.test/keep"], True),
    "only a finalizer keeps it": (0, ["example.test/keep"], False),
    "the API server died before it removed the pod": (0, [], True),
}


@pytest.mark.parametrize(("grace", "finalizers", "want"), CASES.values(), ids=CASES)
def test_needs_final_delete(grace, finalizers, want):
    pod = stored(objects.pod("web", nodeName="n"), deleted=T0)
    pod["metadata"] |= {"deletionGracePeriodSeconds": grace, "finalizers": finalizers}
    assert needs_final_delete(BOUND_POD.decode(json.dumps(pod).encode())) is want
