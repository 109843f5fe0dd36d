"""What is decoded once for all replicas is right for each of them."""

import json
import sys

import pytest

from everynode.model import pod_outline
from everynode.model.pods import POD
from everynode.model.records import Undecodable
from tests.support.objects import container, pod
from tests.support.views import record, stored

SMALL, LARGE = {"cpu": "100m"}, {"cpu": "900m"}
SPREAD = {"topologyKey": "zone", "labelSelector": {}}


def replica(main=(), spec=(), main_status=(), status=(), metadata=()):
    item = stored(pod("p", containers=[container(cpu="100m") | dict(main)]))
    item["metadata"] |= metadata
    item["spec"] |= spec
    reported = {"name": "main", "resources": {"requests": SMALL}, **dict(main_status)}
    item["status"] = {"containerStatuses": [reported], **dict(status)}
    return item


DIFFERENCES = {
    "requests": {"main": {"resources": {"requests": LARGE}}},
    "a host port": {"main": {"ports": [{"hostPort": 80}]}},
    "an init container": {"spec": {"initContainers": [container("init", cpu="900m")]}},
    "a spread constraint": {"spec": {"topologySpreadConstraints": [SPREAD]}},
    "an inline disk": {"spec": {"volumes": [{"name": "data", "gcePersistentDisk": {"pdName": "d"}}]}},
    "actual requests": {"main_status": {"resources": {"requests": LARGE}}},
    "allocated requests": {"main_status": {"allocatedResources": LARGE}},
    "a claimed resource": {
        "status": {"extendedResourceClaimStatus": {"requestMappings": [{"resourceName": "a.test/gpu"}]}}
    },
}


@pytest.mark.parametrize("difference", DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_replica_that_differs_has_its_own_requirements(difference):
    assert record(replica()).requirements is not record(replica(**difference)).requirements


def test_a_replica_that_differs_has_its_own_probes():
    running = {"state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}
    pods = [record(replica({"readinessProbe": {"initialDelaySeconds": n}}, (), running)) for n in (5, 50)]
    assert [each.startup.probe_allowance for each in pods] == [5, 50]


MISTAKES = {
    "$.spec.containers[0].ports[0].hostPort": {"main": {"ports": [{"hostPort": "http"}]}},
    "$.spec.topologySpreadConstraints": {"spec": {"topologySpreadConstraints": SPREAD}},
    "$.status.containerStatuses[0].allocatedResources": {"main_status": {"allocatedResources": []}},
    "$.metadata.labels[...]": {"metadata": {"labels": {"version": 2}}},
    "$.metadata.annotations[...]": {"metadata": {"annotations": {"scrape": True}}},
    "$.metadata.ownerReferences[0].controller": {"metadata": {"ownerReferences": [{"controller": "yes"}]}},
}


@pytest.mark.parametrize(("path", "mistake"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_in_a_shared_value_is_named_by_its_path(path, mistake):
    record(replica())
    with pytest.raises(Undecodable) as raised:
        record(replica(**mistake))
    assert str(raised.value).endswith(f"at `{path}`")


def test_the_cache_is_bounded_and_replicas_still_share_after_it_is_emptied(monkeypatch):
    monkeypatch.setattr(pod_outline, "MAX_SHARED_SPECS", 3)
    first = record(replica())
    for priority in range(10):
        record(replica(spec={"priority": priority}))
    assert len(pod_outline._cache) <= 3
    assert record(replica()).requirements is first.requirements


def test_no_cache_keeps_the_page_that_a_pod_was_read_from():
    page = json.dumps(replica(spec={"priority": 4711, "tolerations": [{"operator": "Exists"}]})).encode()
    references = sys.getrefcount(page)
    assert POD.decode(page).requirements.priority == 4711
    assert sys.getrefcount(page) == references
