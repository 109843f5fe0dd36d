"""How long `karpenter.sh/do-not-disrupt` protects a pod."""

import pytest

from everynode.model.times import format_instant
from everynode.placement.evictability import DO_NOT_DISRUPT, EvictionBlocker, eviction_blocker
from tests.support import objects
from tests.support.views import T0, record, stored

CASES = {
    "true never runs out": ("true", 10**8, True),
    "within its duration": ("1h30m", 5399, True),
    "after its duration": ("1h30m", 5400, False),
    "the pod has not started": ("1s", None, True),
    "false": ("false", 0, False),
    "no duration": ("yes", 10**8, True),
    "a unit that Karpenter does not know": ("1d", 10**8, True),
    "zero": ("0s", None, False),
    "negative": ("-5m", 0, True),
}


@pytest.mark.parametrize(("value", "age", "protected"), CASES.values(), ids=CASES)
def test_do_not_disrupt(value, age, protected):
    status = {} if age is None else {"startTime": format_instant(T0 - age)}
    pod = objects.pod("web", annotations={DO_NOT_DISRUPT: value})
    pod = record(stored(pod, created=T0 - 10**9, owner=objects.replicaset("web"), status=status))
    assert eviction_blocker(pod, T0) is (EvictionBlocker.DO_NOT_DISRUPT if protected else None)
