"""`everynode run` as an operator sees it: start, probes, dry run, pause, stop and crash."""

import json
import socket

import pytest

from everynode.model.pause import PAUSED
from everynode.sandbox.cluster import in_place_of_stock
from tests.support.commands import cli_says
from tests.support.objects import daemonset, deployment, manifest, node, pod
from tests.support.plane import eventually, stays
from tests.support.processes import metric
from tests.support.proxy import Fault

WORKLOADS = in_place_of_stock(["daemonset", "replicaset", "deployment", "scheduler"])


def lines(run, message):
    parsed = map(json.loads, run.logs().splitlines())
    return [line for line in parsed if line["message"] == message]


def bound(plane):
    return sum(bool(each["spec"].get("nodeName")) for each in plane.pods())


def test_it_is_ready_once_synced_watches_only_what_it_needs_and_stops_cleanly(plane, proxy, tmp_path):
    proxy.fault = lambda call: Fault(503) if call.path.endswith("/pods") else None
    arguments = ("--components", "replicaset", "--namespace", plane.namespace)
    kubeconfig = proxy.kubeconfig(tmp_path / "config")
    run = plane.everynode(*arguments, kubeconfig=kubeconfig, leader_elect=True, wait=False)
    eventually(lambda: proxy.injected)
    assert (run.http("/healthz")[0], run.http("/readyz")[0], plane.list("Lease")) == (200, 503, [])

    proxy.fault = None
    run.wait_ready()
    eventually(lambda: metric(run, "everynode_leader", component="replicaset"))
    watched = {call.path.rpartition("/")[2] for call in proxy.calls if call.method == "WATCH"}
    assert watched >= {"pods", "replicasets"}
    assert watched.isdisjoint({"nodes", "daemonsets", "deployments", "events"})
    assert lines(run, "caches synced")[0]["listen"] == f"127.0.0.1:{run.port}"

    assert run.stop() == 0
    assert plane.get("Lease", "everynode-replicaset")["spec"]["holderIdentity"] == ""


def test_a_newer_server_gets_a_warning_and_everything_keeps_working(plane, proxy, tmp_path):
    proxy.git_version, warning = "v1.99.1-eks-1a2b3c", "Kubernetes 1.99 is newer than"
    kubeconfig = proxy.kubeconfig(tmp_path / "config")
    plane.add_nodes([node("n1")])
    plane.create(daemonset("logs"))
    run = plane.everynode(*WORKLOADS, kubeconfig=kubeconfig)
    eventually(lambda: warning in run.logs())

    def succeeds(*command):
        status, output = cli_says(*command, "-n", plane.namespace, "--kubeconfig", kubeconfig)
        assert status == 0, output
        return output

    change = tmp_path / "change.json"
    change.write_text(json.dumps(deployment("web", plane.namespace)))

    assert warning in succeeds("wait", "ds/logs", "--settle=0s")
    assert warning in succeeds("check")
    assert warning in succeeds("fix", "ds/logs", "--dry-run")
    assert warning in succeeds("plan", "--change", change)
    proxy.fault = lambda call: Fault(403) if call.path == "/version" else None
    assert warning not in succeeds("check")


def test_a_dry_run_says_what_it_would_do_once_and_writes_nothing(plane):
    plane.add_nodes([node("n1")])
    plane.create_all([daemonset("logs"), deployment("web"), pod("lone")])
    run = plane.everynode(*WORKLOADS, "--dry-run", leader_elect=True)

    eventually(lambda: lines(run, "would bind") and len(lines(run, "would create")) >= 2)
    for index in range(3):
        plane.patch("Node", "n1", {"metadata": {"labels": {"poke": str(index)}}})
    stays(lambda: len(lines(run, "would bind")), 1, seconds=0.5)
    assert sorted(line["kind"] for line in lines(run, "would create")) == ["ControllerRevision", "ReplicaSet"]
    assert run.stop() == 0
    assert plane.writes(ignore=()) == []


def test_the_pause_annotation_stops_every_write_and_work_resumes_without_it(plane):
    plane.add_nodes([node("n1")])
    run = plane.everynode(*WORKLOADS, "--namespace", plane.namespace)
    plane.annotate("Namespace", plane.namespace, {PAUSED: "true"})
    eventually(lambda: metric(run, "everynode_paused"))

    plane.create_all([daemonset("logs"), deployment("web", replicas=2), pod("lone")])
    eventually(lambda: metric(run, "everynode_cached_objects", kind="Pod"))
    stays(plane.writes, [])
    assert run.http("/readyz")[0] == 200

    plane.annotate("Namespace", plane.namespace, {PAUSED: None})
    eventually(lambda: bound(plane), 4)


def refusal(plane, *arguments, **options):
    run = plane.everynode("--components", "replicaset", *arguments, wait=False, **options)
    assert run.wait() == 2
    (line,) = run.logs().splitlines()
    return line


def test_missing_rights_are_named_by_verb_and_resource(plane):
    line = refusal(plane, kubeconfig=plane.service_account_kubeconfig(plane.namespace, "default"))
    assert 'cannot list resource "' in line


def test_a_namespace_that_does_not_exist_is_named(plane):
    assert "the namespace absent does not exist" in refusal(plane, "--namespace", "absent", leader_elect=True)


def test_a_port_that_is_taken_is_named(plane):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"cannot listen on {address}: Address already in use" in refusal(plane, "--listen", address)


def test_an_object_that_cannot_be_read_is_reported_and_the_rest_go_on(plane):
    spec = {"template": {"spec": {"requirements": []}}, "limits": {"cpu": "-1"}}
    plane.create(manifest("karpenter.sh/v1", "NodePool", "odd", spec=spec))
    plane.add_nodes([node("n1")])
    plane.create(daemonset("logs"))
    run = plane.everynode(*WORKLOADS)

    eventually(lambda: bound(plane), 1)
    assert metric(run, "everynode_undecodable_total", kind="NodePool") == 1
    assert "NodePool odd: cpu cannot be negative" in run.logs()


FAULTY_COMPONENT = """
import asyncio, sys, types
from everynode.model.nodes import NODE
from everynode.runtime.component import Component

class Faulty(Component):
    kinds = (NODE,)

    def __init__(self, context):
        super().__init__(context)
        self.seen = asyncio.Event()
        context.cluster.subscribe(NODE, lambda old, new: {on_node})

    async def lead(self):
        await self.seen.wait()
        1 / 0

sys.modules["everynode.controllers.status.component"] = types.SimpleNamespace(COMPONENT=Faulty)
"""


@pytest.mark.parametrize("on_node", ["self.seen.set()", pytest.param("1 / 0", marks=pytest.mark.long)])
def test_a_crashed_task_fails_the_health_check_frees_its_lease_and_ends_the_process(plane, tmp_path, on_node):
    (tmp_path / "sitecustomize.py").write_text(FAULTY_COMPONENT.format(on_node=on_node))
    arguments = ("--components", "status", "--namespace", plane.namespace)
    run = plane.everynode(*arguments, leader_elect=True, env={"PYTHONPATH": str(tmp_path)})
    eventually(lambda: metric(run, "everynode_leader"))

    plane.create(node("n1"))
    eventually(lambda: (answer := run.http("/healthz"))[0] == 503 and "ZeroDivisionError" in answer[1])
    assert run.wait() == 1
    assert "ZeroDivisionError" in lines(run, "a task crashed")[0]["traceback"]
    assert len(plane.take_tracebacks()) == 1
    assert plane.get("Lease", "everynode-status")["spec"]["holderIdentity"] == ""
