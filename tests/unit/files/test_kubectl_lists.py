"""A List that kubectl wrote gives the same result whole, in pieces, and from several processes."""

import json
import os
import tracemalloc

import pytest
from hypothesis import given

from everynode.errors import CannotRun
from everynode.files import kubectl_lists, parallel_decoding
from everynode.files.dumps import read_dump
from everynode.files.kubectl_lists import kubectl_list
from everynode.model.nodes import NODE
from everynode.model.pods import POD, Pod
from tests.support.objects import node, pod
from tests.support.views import stored
from tests.unit.fuzz.damage import examples, garbled

ITEMS = [
    stored(node("n1", labels={"owner": "zoë"})),
    *(stored(pod(f"p{n}", nodeName="n1")) for n in range(4)),
]


def as_kubectl(items, indent=4):
    listed = {"apiVersion": "v1", "items": items, "kind": "List", "metadata": {"resourceVersion": ""}}
    return (json.dumps(listed, indent=indent, ensure_ascii=False) + "\n").encode()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("lists") / "dump.json"


@pytest.mark.parametrize("piece_size", [1, 700, 2000, 10**6])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("items", [[], ITEMS[:1], ITEMS], ids=len)
def test_every_item_is_read_once_wherever_the_pieces_end(path, monkeypatch, items, newline, piece_size):
    monkeypatch.setattr(kubectl_lists, "PIECE_SIZE", piece_size)
    path.write_bytes(as_kubectl(items).replace(b"\n", newline))
    assert [json.loads(bytes(item)) for item in kubectl_list(str(path)).items()] == items


def outcome(path, **options):
    try:
        dump = read_dump([path], (NODE, POD), **options)
    except CannotRun as error:
        return str(error)
    return [dict(dump.cluster.table(kind)) for kind in (NODE, POD)], dump.warnings, dump.newest


def use_workers(patch, count, part_size=1500):
    patch.setattr(parallel_decoding, "worker_count", lambda: count)
    patch.setattr(parallel_decoding, "PART_SIZE", part_size)
    patch.setattr(parallel_decoding, "LEAST_PARTS", 0)


def assert_same_as_whole(path, data):
    path.write_bytes(data)
    whole = outcome(path, on_skipped=lambda *_: None)
    for workers in (1, 2):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kubectl_lists, "PIECE_SIZE", 700)
            use_workers(patch, workers)
            assert outcome(path) == whole
    return whole


@pytest.mark.parametrize("part_size", [40, 700, 2000, 10**6])
@pytest.mark.parametrize("workers", [2, 3])
def test_workers_decode_every_pod_in_order_and_replicas_still_share(path, monkeypatch, workers, part_size):
    use_workers(monkeypatch, workers, part_size)
    path.write_bytes(as_kubectl(ITEMS))
    first, *pods = parallel_decoding.parsed_items(kubectl_list(str(path)), decode_pods=True)
    assert json.loads(bytes(first)) == ITEMS[0]
    assert pods == [POD.decode(json.dumps(each).encode()) for each in ITEMS[1:]]
    assert len({each.requirements for each in pods if isinstance(each, Pod)}) == 1


def test_a_worker_that_dies_loses_no_pod(path, monkeypatch):
    monkeypatch.setattr(parallel_decoding, "_decode_part", lambda _: os._exit(1))
    (_, pods), _, _ = assert_same_as_whole(path, as_kubectl(ITEMS))
    assert len(pods) == 4


def test_a_later_manifest_or_copy_of_a_pod_replaces_the_earlier_one(path):
    copy, manifest = stored(pod("p0", nodeName="n2")), pod("p1", labels={"from": "manifest"})
    (_, pods), _, _ = assert_same_as_whole(path, as_kubectl([*ITEMS, copy, manifest]))
    assert (pods["default/p0"].node, pods["default/p1"].labels) == ("n2", {"from": "manifest"})


LOOK_ALIKES = {
    "two Lists": as_kubectl(ITEMS[:2]) + as_kubectl(ITEMS[2:]),
    "Windows-1252": as_kubectl(ITEMS).decode().encode("cp1252"),
    "a byte order mark between items": as_kubectl(ITEMS).replace(
        b"\n        },", b"\n        },\xef\xbb\xbf"
    ),
    "inner lists that are indented as the items are": as_kubectl(
        [{**each, "extra": [{}] * 500} for each in ITEMS], indent=0
    ),
}


@pytest.mark.parametrize("data", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_file_that_only_begins_and_ends_like_one_list_is_read_whole(path, data):
    (nodes, pods), _, _ = assert_same_as_whole(path, data)
    assert kubectl_list(str(path))
    assert (nodes["n1"].labels["owner"], len(pods)) == ("zoë", 4)


@pytest.mark.parametrize("kinds", [(NODE,), (NODE, POD)], ids=["no pods", "pods"])
@pytest.mark.parametrize("workers", [1, 2])
def test_an_item_that_shares_a_line_with_one_of_an_unwanted_kind_is_read(path, monkeypatch, workers, kinds):
    use_workers(monkeypatch, workers)
    unwanted = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}}
    path.write_bytes(as_kubectl([unwanted, *ITEMS]).replace(b",\n        {", b", {", 1))
    assert list(read_dump([path], kinds).cluster.nodes) == ["n1"]


@examples(60)
@given(garbled(as_kubectl(ITEMS)))
def test_a_damaged_list_gives_the_same_objects_or_the_same_error(path, data):
    assert_same_as_whole(path, data)


def test_the_file_is_never_in_memory_as_a_whole(path):
    size = path.write_bytes(as_kubectl([{**ITEMS[1], "padding": "x" * 50_000}] * 200))
    tracemalloc.start()
    try:
        assert len(read_dump([path], [POD]).cluster.pods) == 1
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
