"""The control plane is private, and tests can take it apart."""

import os
import stat

import psutil
import pytest

from everynode.sandbox.api import Api
from everynode.sandbox.programs import ASSETS_VARIABLE, find_programs, kubernetes_version
from tests.support.objects import daemonset, manifest, node, pod
from tests.support.plane import ALL, Refused, eventually, is_ready, settings

pytestmark = pytest.mark.extra


def test_it_runs_the_chosen_version(bare):
    served = bare.request("GET", "/version")["gitVersion"]
    assert served == bare.run(find_programs().path("kube-apiserver"), "--version").stdout.split()[-1]
    assert os.environ.get(ASSETS_VARIABLE) or served.startswith(f"v{kubernetes_version()}")


def test_the_only_open_port_is_the_api_servers_on_loopback(bare):
    listening = {
        tuple(connection.laddr)
        for pid in bare.pids.values()
        for connection in psutil.Process(pid).net_connections("inet")
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening == {("127.0.0.1", bare.control.port)}
    assert stat.S_IMODE(bare.group.folder.stat().st_mode) == 0o700


@pytest.mark.parametrize(("user", "status"), [("stranger", 401), ("system:kube-scheduler", 403)])
def test_only_an_admin_reads_secrets(bare, user, status):
    other = Api(bare.control.port, bare.control.certificate, bare.control.tokens.get(user, "wrong"))
    with pytest.raises(Refused) as refusal:
        other.request("GET", "/api/v1/secrets")
    assert refusal.value.status == status


def test_a_service_account_has_only_its_own_rights(bare):
    kubeconfig = bare.service_account_kubeconfig(bare.namespace, "default")
    refusal = bare.kubectl("--kubeconfig", kubeconfig, "get", "nodes", check=False).stderr
    assert f'"system:serviceaccount:{bare.namespace}:default" cannot list' in refusal


def test_stock_programs_start_mid_test_and_write_under_their_own_names(bare):
    bare.add_nodes([node("n1")])
    bare.create(daemonset("logs"))
    bare.run_stock("daemonset")
    bare.control.start_scheduler()
    eventually(lambda: bare.status("DaemonSet", "logs")["numberReady"], 1)
    bare.control.stop("kube-scheduler")
    bare.run_stock()
    assert "kube-scheduler" not in bare.pids
    writers = {(write.user, write.resource) for write in bare.writes(None) if write.verb == "create"}
    assert ("system:serviceaccount:kube-system:daemon-set-controller", "pods") in writers
    assert ("system:kube-scheduler", "pods/binding") in writers


def test_a_scratch_space_takes_away_only_what_was_added_in_it(bare):
    bare.add_nodes([node("kept")])
    bare.create(pod("kept", nodeName="kept"))
    with bare.scratch():
        bare.add_nodes([node("dead", annotations={settings.DEAD: "true"})])
        stuck = pod("stuck", nodeName="dead")
        stuck["metadata"]["finalizers"] = ["example.test/hold"]
        bare.create_all([stuck, daemonset("logs"), manifest("scheduling.k8s.io/v1", "PriorityClass", "high")])
    left = [
        item["metadata"]["name"] for kind in ("Node", "Pod", "DaemonSet") for item in bare.list(kind, ALL)
    ]
    assert left == ["kept", "kept"]
    assert bare.find("PriorityClass", "high") is None


def test_data_and_kubelets_survive_compaction_and_a_restart_but_history_does_not(bare):
    (joined,) = bare.add_nodes([node("n1")])
    bare.add_nodes([node("n2")])
    bare.compact_etcd()
    bare.control.start_api_server()
    past = {"resourceVersion": joined["metadata"]["resourceVersion"], "resourceVersionMatch": "Exact"}
    with pytest.raises(Refused) as refusal:
        bare.request("GET", "/api/v1/nodes", query=past)
    assert refusal.value.status == 410
    bare.create(pod("web", nodeName="n1"))
    eventually(lambda: is_ready(bare.get("Pod", "web")))
