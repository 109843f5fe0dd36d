"""`everynode fix` beside the stock controllers and scheduler."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess

import pytest

from everynode.controllers.repair.core.cordon import REPAIR_ANNOTATION
from everynode.sandbox.control_plane import WORKLOAD_CONTROLLERS
from everynode.sandbox.everynode_run import PYTHON_MODULE
from tests.live.controllers.repair.starving import AT_ONCE, OPEN, OURS, evicted, has_daemon, starve, state
from tests.support import objects
from tests.support.plane import eventually, is_ready, settings, stays
from tests.support.proxy import Fault, Proxy

LABELLED = {"matchExpressions": [{"key": "app", "operator": "Exists"}]}


@pytest.fixture(scope="module")
def module_plane(start_plane):
    return start_plane(stock=WORKLOAD_CONTROLLERS, scheduler=True, lifted=True)


@pytest.fixture
def start_fix(plane):
    """Start `everynode fix ds/logs` on a terminal, and type `answer` into it, if there is one."""
    started = []

    def start(answer, *flags):
        keyboard, terminal = pty.openpty()
        process = subprocess.Popen(
            [*PYTHON_MODULE, "everynode", "fix", "ds/logs", "-n", plane.namespace, *flags],
            env={**os.environ, **plane.environment()},
            stdin=terminal,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        process.type = lambda line: os.write(keyboard, f"{line}\n".encode())
        if answer:
            process.type(answer)
        started.append((process, keyboard, terminal))
        return process

    yield start
    for process, *descriptors in started:
        process.kill()
        process.communicate()
        for descriptor in descriptors:
            os.close(descriptor)


def fix(plane, *flags):
    return plane.cli("fix", "ds/logs", *flags)


def test_it_shows_the_pods_asks_and_repairs_every_node(plane, start_fix):
    starve(plane, nodes=("n1", "n2"))
    shown = fix(plane, "--dry-run")
    assert shown.returncode == 0
    assert re.search(r"n1 +cpu 100m +\S+/small-n1-\S+ +spare", shown.stdout)
    unasked = fix(plane)
    assert (unasked.returncode, "--yes" in unasked.stderr) == (2, True)
    assert start_fix("n").wait(90) == 1
    assert (evicted(plane), state(plane)) == ([], OPEN)

    agreed = start_fix("y")
    output, _ = agreed.communicate(timeout=120)
    assert agreed.returncode == 0, output
    assert "Repaired 2 nodes." in output
    assert (evicted(plane), state(plane, "n1"), state(plane, "n2")) == (["small", "small"], OPEN, OPEN)
    eventually(lambda: has_daemon(plane, "n1") and has_daemon(plane, "n2"))
    again = fix(plane)
    assert (again.returncode, "No node lacks room" in again.stdout) == (0, True)


def test_a_budget_that_allows_no_eviction_holds_and_no_cordon_stays(plane):
    starve(plane)
    spec = {"maxUnavailable": 0, "selector": LABELLED}
    plane.create(objects.manifest("policy/v1", "PodDisruptionBudget", "strict", "default", spec=spec))
    result = fix(plane, "--yes")
    assert result.returncode == 1
    assert f"disruption budget {plane.namespace}/strict" in " ".join(result.stdout.split())
    assert (evicted(plane), state(plane), has_daemon(plane)) == ([], OPEN, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["Ctrl-C", "SIGTERM"])
def test_an_interrupt_leaves_no_cordon(plane, start_fix, number):
    starve(plane, pod_annotations={settings.STOP_AFTER: settings.NEVER}, terminationGracePeriodSeconds=3600)
    process = start_fix("y")
    eventually(lambda: (state(plane), evicted(plane)), (OURS, ["small"]))
    process.send_signal(number)
    assert process.wait(60) == 128 + number
    assert state(plane) == OPEN


def test_it_repairs_the_cluster_that_it_showed_if_the_kubeconfig_changes_at_the_prompt(
    plane, start_fix, tmp_path
):
    starve(plane)
    kubeconfig = tmp_path / "kubeconfig"
    kubeconfig.write_bytes(plane.kubeconfig.read_bytes())
    process = start_fix("", "--kubeconfig", kubeconfig)
    assert process.stdout.readline().startswith("Evicting 1 pod")
    with Proxy(plane) as other_cluster:
        other_cluster.kubeconfig(kubeconfig)
        process.type("y")
        assert (process.wait(90), evicted(plane), other_cluster.calls) == (0, ["small"], [])


def test_without_the_api_server_it_names_only_the_nodes_that_are_still_cordoned(plane, start_fix, tmp_path):
    never_stop = {"pod_annotations": {settings.STOP_AFTER: settings.NEVER}}
    starve(plane, nodes=("n1", "n2"), terminationGracePeriodSeconds=3600, **never_stop)
    with Proxy(plane) as proxy:
        process = start_fix("y", "--kubeconfig", proxy.kubeconfig(tmp_path / "kubeconfig"))
        eventually(lambda: (state(plane, "n1"), evicted(plane)), (OURS, ["small"]))
        (victim,) = plane.pods("app=small-n1", node="n1")
        plane.delete("Pod", victim["metadata"]["name"], grace=0)
        assert any(line.startswith("Repaired n1") for line in process.stdout)
        eventually(lambda: (state(plane, "n2"), evicted(plane)), (OURS, ["small", "small"]))
        proxy.fault = lambda _: Fault(503)
        process.send_signal(signal.SIGINT)
        assert process.wait(90) == 2
    (command,) = re.findall(r"run `(kubectl [^`]*)`", " ".join(process.stdout.read().split()))
    assert command == "kubectl uncordon n2"
    plane.kubectl(*shlex.split(command)[1:])
    assert not any(node["spec"].get("unschedulable") for node in plane.list("Node"))


def test_it_takes_over_from_a_waiting_repair_component_which_leaves_it_alone(plane, start_fix):
    starve(plane, pod_annotations={settings.STOP_AFTER: settings.NEVER}, terminationGracePeriodSeconds=3600)
    plane.everynode("--components", "repair", *AT_ONCE)
    eventually(lambda: state(plane), OURS)
    process = start_fix("y")
    eventually(lambda: evicted(plane), ["small"])
    stays(lambda: "fix" in json.loads(plane.get("Node", "n1")["metadata"]["annotations"][REPAIR_ANNOTATION]))
    (victim,) = plane.pods("app=small-n1", node="n1")
    plane.delete("Pod", victim["metadata"]["name"], grace=0)
    assert process.wait(90) == 0
    assert (state(plane), evicted(plane)) == (OPEN, ["small"])


def test_a_mistyped_request_is_rolled_back_and_a_modest_one_is_repaired(plane):
    def set_request(cpu):
        plane.kubectl("set", "resources", "ds/logs", f"--requests=cpu={cpu}")
        eventually(lambda: any(not pod["spec"].get("nodeName") for pod in plane.pods("app=logs")))

    def nodes_running(cpu):
        pods = filter(is_ready, plane.pods("app=logs"))
        return sum(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == cpu for pod in pods)

    starve(plane, nodes=("n1", "n2"), sizes={"large": "1500m", "small": "250m"}, wait=False)
    eventually(lambda: nodes_running("200m"), 3)
    repair = plane.everynode("--components", "repair", "--repair", "evict", *AT_ONCE)
    set_request("1500m")
    eventually(lambda: "kubectl rollout undo" in repair.logs())
    refused = fix(plane, "--yes")
    assert (refused.returncode, evicted(plane)) == (1, [])
    repair.kill()
    (command,) = re.findall(r"^  (kubectl rollout undo .*=\d+)$", refused.stdout, re.MULTILINE)
    plane.kubectl(*shlex.split(command)[1:])
    eventually(lambda: nodes_running("200m"), 3)

    set_request("400m")
    repaired = fix(plane, "--yes")
    assert repaired.returncode == 0, repaired.stdout
    assert evicted(plane) == ["small", "small"]
    eventually(lambda: nodes_running("400m"), 3)
