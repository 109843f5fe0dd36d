"""Reading what people really have."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import tarfile
import tracemalloc
import zipfile

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from everynode.errors import CannotRun
from everynode.files import sources
from everynode.files.dumps import read_dump
from everynode.model.daemonsets import DAEMONSET
from everynode.model.deployments import DEPLOYMENT
from everynode.model.leases import GUARD_LEASE
from everynode.model.nodes import NODE
from everynode.model.pods import POD
from everynode.model.times import format_instant
from everynode.placement.reservation_cache import ReservationCache
from tests.support.objects import daemonset, deployment, manifest, node, pod
from tests.support.views import T0, daemon_pod, stored

KINDS = (NODE, POD, DAEMONSET, DEPLOYMENT)
LOGS = stored(daemonset("logs", cpu="200m"))
NODES = [stored(node("n1", labels={"owner": "zoë"}))]
PODS = [daemon_pod(LOGS, "n1"), stored(pod("web", cpu="1", nodeName="n1"), created=T0 + 50)]
OBJECTS = [*NODES, *PODS, LOGS]
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
JSON = json.dumps(LIST, indent=4, ensure_ascii=False)
YAML = yaml.safe_dump(LIST, allow_unicode=True)


def bare(items):
    return [
        {key: value for key, value in item.items() if key not in ("kind", "apiVersion")} for item in items
    ]


def typed(items):
    return json.dumps(
        {"kind": f"{items[0]['kind']}List", "apiVersion": items[0]["apiVersion"], "items": bare(items)}
    )


BUNDLE = {
    "bundle/cluster-resources/nodes.json": json.dumps(bare(NODES)),
    "bundle/cluster-resources/pods/default.json": typed(PODS),
    "bundle/cluster-resources/pods/logs/default/web/main.log": '{"kind": "Pod", oops',
    "bundle/cluster-resources/pods-errors.json": '["forbidden"]',
    "bundle/cluster-resources/daemonsets/default.json": json.dumps({"items": bare([LOGS])}),
    "bundle/cluster-resources/deployments-not-collected.json": "",
    "bundle/cluster-resources/._nodes.json": "\0\5\26\7",
    "bundle/version.yaml": "not: [valid",
}
LOG_BLOCK = """
==== START logs for container c of pod a/b ====
{"kind": x
==== END logs for container c of pod a/b ====
"""


def zipped(files, method=zipfile.ZIP_DEFLATED):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def tarred(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


FORBIDDEN = 'Error from server (Forbidden): secrets is forbidden: User "a" cannot list resource "secrets"'
GKE = "W0101 12:00:00.123 1 gcp.go:120] WARNING: deprecated\nTo learn more, consult https://a.test\n"
FORMS = {
    "JSON in a fence": f"```json\n{JSON}\n```",
    "YAML in a fence": f"```yaml\n{YAML}```\n",
    "JSON before an error": f"{JSON}\n{FORBIDDEN}",
    "YAML before an error": f"{YAML}{FORBIDDEN}\n",
    "json": JSON,
    "yaml": YAML,
    "yaml documents": "---\n# comment\n---\n" + yaml.safe_dump_all(OBJECTS),
    "json documents joined as yaml": "\n---\n".join(map(json.dumps, OBJECTS)),
    "concatenated json": "".join(map(json.dumps, OBJECTS)),
    "json lines": "\n".join(map(json.dumps, OBJECTS)) + "\n",
    "array": json.dumps(OBJECTS),
    "cluster-info dump": typed(NODES) + "\n" + typed([LOGS]) + LOG_BLOCK + typed(PODS) + LOG_BLOCK,
    "byte order mark": codecs.BOM_UTF8 + JSON.encode(),
    "powershell": JSON.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": YAML.encode("utf-16-be"),
    "windows code page": YAML.replace("\n", "\r\n").encode("cp1252"),
    "warning above json": "Warning: v1 Endpoints is deprecated in v1.33+\n" + JSON,
    "log line above yaml": "E0131 12:00:00.000000 1 memcache.go:287] couldn't get: a: b\n" + YAML,
    "appended yaml lists": "".join(yaml.safe_dump({**LIST, "items": [each]}) for each in OBJECTS),
    "appended yaml objects": "".join(yaml.safe_dump(each) for each in OBJECTS),
    "a warning of two lines above json": GKE + JSON,
    "a warning above each appended list": "".join(
        GKE + yaml.safe_dump({**LIST, "items": [each]}) for each in OBJECTS
    ),
    "a plugin's words above yaml": "Opening a browser: please log in\n  and come back\n" + YAML,
    "a plugin's words between json": "".join(f"Token was renewed\n{json.dumps(o)}\n" for o in OBJECTS),
    "old kubectl's closing line": f"{JSON}\nCluster info dumped to standard output\n",
    "the same after yaml": f"{YAML}Cluster info dumped to standard output\n",
    "carriage returns alone": f"# from prod\n{YAML}".replace("\n", "\r"),
    "any words after json": f"{JSON}\nConnection to bastion closed.",
    "joined files with a mark each": "".join(f"\ufeff{json.dumps(each)}\n" for each in OBJECTS),
    "beside a chart's own files": "apiVersion: v2\nname: app\n---\nspec: {replicas: 2}\n---\n" + YAML,
    "comment above json": "# from prod\n" + JSON,
    "gzip": gzip.compress(JSON.encode()),
    "zip": zipped(BUNDLE),
    "zip with bzip2": zipped(BUNDLE, zipfile.ZIP_BZIP2),
    "zip with LZMA": zipped(BUNDLE, zipfile.ZIP_LZMA),
    "tar": tarred(BUNDLE),
    "tar.gz": gzip.compress(tarred(BUNDLE)),
    "tar.bz2": bz2.compress(tarred(BUNDLE)),
    "tar.xz": lzma.compress(tarred(BUNDLE)),
}


def read(folder, *contents):
    paths = [folder / f"input{index}" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_dump(paths, KINDS)


def assert_whole(dump):
    cluster = dump.cluster
    assert cluster.nodes["n1"].labels["owner"] == "zoë"
    assert cluster.node_info("n1").used == {"cpu": 1200, "pods": 2}
    assert len(cluster.owned_by(POD, cluster.daemonsets["default/logs"])) == 1
    assert (dump.newest, dump.manifests, list(cluster.unavailable)) == (T0 + 50, set(), [DEPLOYMENT])


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_cluster(tmp_path, content):
    assert_whole(read(tmp_path, content))


def test_a_folder_is_read_and_what_is_skipped_is_named(tmp_path):
    for name, text in BUNDLE.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    dump = read_dump([tmp_path], KINDS)
    assert_whole(dump)
    assert ["version.yaml" in warning for warning in dump.warnings] == [True]


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(YAML.encode())))
    assert_whole(read_dump(["-"], KINDS))


def test_an_empty_typed_list_shows_that_there_are_none(tmp_path):
    dump = read(tmp_path, JSON, '{"kind": "DeploymentList", "apiVersion": "apps/v1", "items": null}')
    assert not dump.cluster.unavailable


LATER = format_instant(T0 + 9000)
LATE_STATUSES = [
    {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": LATER}]},
    {"conditions": [{"type": "DisruptionTarget", "status": "True", "lastTransitionTime": LATER}]},
    {"containerStatuses": [{"state": {"running": {"startedAt": LATER}}}]},
    {"containerStatuses": [{"lastState": {"terminated": {"finishedAt": LATER}}}]},
    {"initContainerStatuses": [{"state": {"terminated": {"finishedAt": LATER}}}]},
    {"startTime": LATER},
]
LEASE = manifest("coordination.k8s.io/v1", "Lease", "n1", "kube-node-lease", spec={"renewTime": LATER})


@pytest.mark.parametrize("late", [stored(LEASE), *(stored(pod("p"), status=each) for each in LATE_STATUSES)])
def test_the_newest_timestamp_is_found(tmp_path, late):
    (path := tmp_path / "dump.json").write_text(json.dumps([*OBJECTS, late]))
    assert read_dump([path], (*KINDS, GUARD_LEASE)).newest == T0 + 9000


MANIFEST = """
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: logs
  annotations:
  labels: {released: 2026-01-31}
spec:
  updateStrategy:
  template:
    spec:
      tolerations:
      affinity: null
      containers:
        - &main {name: a, resources: {requests: {cpu: 0.25}, limits: null}}
        - {<<: *main, name: b}
---
apiVersion: example.test/v1
kind: Deployment
spec: {replicas: many}
"""


def test_a_manifest_replaces_the_dumped_object_and_outdates_its_pods(tmp_path):
    dump = read(tmp_path, MANIFEST, JSON)
    cluster = dump.cluster
    assert dump.manifests == {(DAEMONSET, "default/logs")}
    assert cluster.daemonsets["default/logs"].labels == {"released": "2026-01-31"}
    assert ReservationCache(cluster).of(cluster.nodes["n1"]).held == {"cpu": 300}


def changed(**fields):
    """Return good objects, followed by a Deployment in which `fields` are replaced or, if None, removed."""
    broken = {key: value for key, value in {**deployment("web"), **fields}.items() if value is not None}
    return yaml.safe_dump_all([*OBJECTS, broken])


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
BAD = {
    "empty": ("", "input0: has no Kubernetes objects"),
    "a table": ("NAME READY\nweb 1/1\n", "has no Kubernetes objects"),
    "binary": (b"\x7fELF\0\0\0\1", "is not a text file"),
    "cut short": (JSON[:-40], r"line \d+: not valid JSON: it is cut short"),
    "broken json": ('Warning: x\n{\n"a": 1\n"b": 2}', "line 4: not valid JSON"),
    "words above broken json": ('Token was renewed\n{\n"a": 1\n"b": 2}', "line 4: not valid JSON"),
    "words amid yaml": ("Read this\nspec: {}\nkind: Pod\n", "line 2: not valid YAML"),
    "a bad appended object": (
        YAML + "apiVersion: v1\nkind: Pod\n",
        f"line {len(YAML.splitlines()) + 1}: Pod",
    ),
    "broken yaml": ("kind: Pod\nmetadata:\n\tname: x\n", "line 3: not valid YAML"),
    "a tab": ("kind: Pod\nmetadata:\n\tname: x\n", "indent with spaces"),
    "a no-break space": ("kind:\N{NO-BREAK SPACE}Pod\nmetadata: {name: p}\n", "replace the no-break space"),
    "no space after a colon": ("kind: Pod\nmetadata: {name: p, namespace:shop}\n", "a key has no value"),
    "a decimal comma": (
        "kind: Pod\nmetadata: {name: p}\nspec: {overhead: {cpu: 0,5}}\n",
        "line 3: not valid YAML: a key has no value",
    ),
    "a helm template": ("kind: Pod\nmetadata:\n  {{- toYaml . }}\n  a: b\n", "render templates first"),
    "a bad quantity": (
        JSON.replace('"1"', '"1 core"'),
        "line 1, item 3: Pod default/web: '1 core' is not a quantity",
    ),
    "a wrong type": (
        "---\nkind: Pod\nmetadata: {name: p}\nspec: {containers: 3}",
        r"line 2: Pod p: .*spec.containers",
    ),
    "a kind in lower case": (changed(kind="deployment"), "no kind 'deployment'; write Deployment"),
    "a mistyped kind": (changed(kind="Deploymnet"), "has no kind 'Deploymnet'; did you mean Deployment"),
    "a mistyped Node": (
        changed(kind="Node.", apiVersion="v1"),
        "'v1' has no kind 'Node.'; did you mean Node",
    ),
    "a mistyped Pod": (changed(kind="Pods", apiVersion="v1"), "did you mean Pod"),
    "no kind": (changed(kind=None), "line [0-9]+: the object web has no kind"),
    "no kind or version": (changed(kind=None, apiVersion=None), "the object web has no kind"),
    "no kind in a list": (
        json.dumps({**LIST, "items": [*OBJECTS, *bare([deployment("web")])]}),
        "item 5: the object web has no kind",
    ),
    "no group": (changed(apiVersion="v1"), "'v1' has no Deployment; write apiVersion: apps/v1"),
    "a mistyped group": (changed(apiVersion="app/v1"), "write apiVersion: apps/v1"),
    "no name": ("kind: Pod", "Pod has no metadata.name"),
    "deep json": ("[" * 100_000, "nested deeper than the limit"),
    "deep yaml": ("a: " + "[" * 200 + "]" * 200, "nested deeper than the limit"),
    "very deep yaml": ("a: " + "[" * 100_000, "nested deeper than the limit|maximum nesting depth"),
    "alias expansion": (LAUGHS, "aliases expand to more than the limit"),
    "an alias of itself": ("a: &a [*a]", "aliases expand to more than the limit"),
    "a python tag": ("a: !!python/object:os.system x", "not valid YAML"),
    "a damaged archive": (gzip.compress(tarred(BUNDLE))[:-300], "cannot be read"),
    "a damaged list in a bundle": (
        zipped({"pods.json": typed(PODS)[:-9]}),
        "pods.json, line 1: not valid JSON",
    ),
}


@pytest.mark.parametrize(("content", "want"), BAD.values(), ids=BAD)
def test_bad_input_is_named(tmp_path, content, want):
    with pytest.raises(CannotRun, match=want):
        read(tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CannotRun, match=r"absent\.json: cannot be read: No such file"):
        read_dump([tmp_path / "absent.json"], KINDS)


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(sources.LARGEST_FILE + 1)
    with pytest.raises(CannotRun, match="larger than the limit of 4 GiB"):
        read_dump([tmp_path], KINDS)


@pytest.mark.parametrize(
    "pack", [lambda text: zipped({"a.json": text}), lambda text: gzip.compress(text.encode())]
)
def test_an_archive_that_explodes_is_refused(tmp_path, pack):
    with pytest.raises(CannotRun, match="unpacks to over 500 times its size"):
        read(tmp_path, pack(" " * 70_000_000))


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_member_that_understates_its_size_is_not_unpacked(tmp_path, method):
    size, data = 24_000_000, io.BytesIO()
    with zipfile.ZipFile(data, "w", method) as archive:
        archive.writestr("a.json", bytes(size))
        archive.getinfo("a.json").file_size = 100
    tracemalloc.start()
    try:
        with pytest.raises(CannotRun, match="cannot be read: Bad CRC-32"):
            read(tmp_path, data.getvalue())
        assert tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()


PADDED = {
    "blank lines above": lambda: "\n" * 30_000_000 + YAML,
    "blank lines below": lambda: JSON + " \r\n" * 10_000_000,
    "comments above": lambda: "#\n" * 1_000_000 + JSON,
    "byte order marks": lambda: codecs.BOM_UTF8 * 3_000_000 + JSON.encode(),
}


@pytest.mark.parametrize("content", PADDED.values(), ids=PADDED)
def test_padding_takes_no_more_memory_than_a_few_copies_of_the_file(tmp_path, content):
    data = content()
    tracemalloc.start()
    try:
        assert_whole(read(tmp_path, data))
        assert tracemalloc.get_traced_memory()[1] < 4 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("header", [tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE])
def test_a_huge_tar_header_is_refused_unread(tmp_path, header):
    member = tarfile.TarInfo("long")
    member.type, member.size = header, 1536 * 1024**2
    with pytest.raises(CannotRun, match="tar header larger than the limit"):
        read(tmp_path, gzip.compress(member.tobuf(tarfile.GNU_FORMAT) + bytes(4096)))


def test_many_large_tar_headers_count_towards_the_unpacked_size(tmp_path):
    member = gzip.compress(tarfile.TarInfo("x" * 1_000_000).tobuf(tarfile.GNU_FORMAT))
    with pytest.raises(CannotRun, match="unpacks to over 500 times its size"):
        read(tmp_path, member * 100)


def assert_read_or_refused(folder, content):
    try:
        dump = read(folder, content)
    except CannotRun as error:
        assert "input0" in str(error)
    else:
        reservations = ReservationCache(dump.cluster)
        assert all(reservations.of(each).node is each for each in dump.cluster.nodes.values())


@settings(max_examples=400)
@given(st.sampled_from(list(FORMS)), st.data())
def test_only_clear_errors_come_out_of_damaged_bytes(tmp_path_factory, form, data):
    content = bytearray(FORMS[form] if isinstance(FORMS[form], bytes) else FORMS[form].encode())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(content)))
        content[start : start + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=4))
    assert_read_or_refused(tmp_path_factory.getbasetemp(), bytes(content))


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


ODD_VALUES = [
    None,
    True,
    -1,
    10**30,
    1e308,
    "",
    "0001-01-01T00:00:00Z",
    "9999-12-31T23:59:59Z",
    [],
    [None],
    [[]],
    {},
]


@settings(max_examples=400)
@given(st.data())
def test_only_clear_errors_come_out_of_odd_values(tmp_path_factory, data):
    content = json.loads(json.dumps([*OBJECTS, daemonset("logs"), {**PODS[0], "metadata": {"name": "m"}}]))
    for _ in range(data.draw(st.integers(1, 3))):
        spots = list(places(content))
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        holder[key] = json.loads(json.dumps(data.draw(st.sampled_from(ODD_VALUES))))
    assert_read_or_refused(tmp_path_factory.getbasetemp(), json.dumps(content))
