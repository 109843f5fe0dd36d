"""A List that kubectl wrote is read in pieces, with the same result as if it were read whole."""

import json
import tracemalloc

import pytest
from hypothesis import given

from everynode.errors import CannotRun
from everynode.files import kubectl_lists
from everynode.files.dumps import read_dump
from everynode.files.kubectl_lists import kubectl_list
from everynode.model.nodes import NODE
from everynode.model.pods import POD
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


def assert_same_as_whole(path, data):
    path.write_bytes(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kubectl_lists, "PIECE_SIZE", 700)
        in_pieces = outcome(path)
    assert in_pieces == outcome(path, on_skipped=lambda *_: None)
    return in_pieces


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
