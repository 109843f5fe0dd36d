"""`everynode sandbox` and `everynode demo`, as a user runs them."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from everynode.sandbox.everynode_run import PYTHON_MODULE
from everynode.sandbox.programs import ASSETS_VARIABLE, find_programs
from tests.support.plane import eventually, run_cli

pytestmark = pytest.mark.extra

EXAMPLES = Path(__file__).parents[3] / "examples" / "sandbox"


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The folder in which sandboxes keep their files, which must be empty again at the end."""
    folder = tmp_path / "temp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    eventually(lambda: list(folder.iterdir()), [])


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def started(*arguments, until):
    """Yields the process and its output up to `until`. All its descendants must end with the block."""
    command = [*PYTHON_MODULE, "everynode", *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            output = ""
            while until not in output:
                line = process.stdout.readline()
                assert line, output
                output += line
            family = psutil.Process(process.pid).children(recursive=True)
            assert {"etcd", "kube-apiserver"} <= {member.name() for member in family}
            yield process, output
            eventually(lambda: list(filter(alive, family)), [])
        finally:
            process.kill()


def test_files_are_applied_and_the_command_decides_the_output_and_status(temp, tmp_path):
    home = tmp_path / "home"
    (home / ".kube").mkdir(parents=True)
    (home / ".kube" / "config").write_text("mine")
    # As Windows PowerShell saves it, under a name that kubectl would split.
    agents = tmp_path / 'agents, "v2".yaml'
    agents.write_text((EXAMPLES / "agents.yaml").read_text(), encoding="utf-16", newline="\r\n")
    script = """kubectl rollout status daemonset/logs >&2 && kubectl rollout status deployment/web >&2 &&
        kubectl get daemonset logs -o jsonpath={.status.numberReady}; exit 7"""
    env = {
        "HOME": str(home),
        "KUBECONFIG": str(home / ".kube" / "config"),
        ASSETS_VARIABLE: str(find_programs().folder),
    }
    result = run_cli("sandbox", "--nodes", 2, "-f", agents, "--", "sh", "-c", script, env=env)
    assert (result.returncode, result.stdout) == (7, "2"), result.stderr
    assert "No container runs" in result.stderr
    assert {path.name: path.read_text() for path in (home / ".kube").iterdir()} == {"config": "mine"}


def test_the_printed_lines_reach_the_sandbox_and_ctrl_c_leaves_nothing(temp):
    with started("sandbox", "--stock", "-f", EXAMPLES / "odd-nodes.yaml", until="Ctrl-C") as (
        process,
        output,
    ):
        printed = "\n".join(line for line in output.splitlines() if line.startswith("  "))

        def nodes():
            return subprocess.run(["sh", "-c", printed], capture_output=True, text=True, check=True).stdout

        # The files have been applied by now, but the kubelet of a node in them may have yet to report.
        eventually(lambda: re.search(r"^dead +NotReady", nodes(), re.MULTILINE))
        assert re.findall(r"^(node-\d) +Ready", nodes(), re.MULTILINE) == ["node-1", "node-2", "node-3"]
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 0


LINGERING = ("sandbox", "--stock", "--nodes", "0", "--", "sh", "-c", "sleep 600 & echo lingering; wait")


def test_a_kill_leaves_nothing_not_even_the_commands_children(temp):
    with started(*LINGERING, until="lingering") as (process, _):
        process.kill()


@pytest.mark.long
def test_sigterm_is_passed_to_the_command(temp):
    with started(*LINGERING, until="lingering") as (process, _):
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.long
def test_the_death_of_a_program_stops_the_sandbox_with_one_line(temp):
    with started(*LINGERING, until="lingering") as (process, _):
        next(child for child in psutil.Process(process.pid).children() if child.name() == "etcd").kill()
        assert process.wait(60) == 2
        assert re.fullmatch(r"everynode: etcd ended with status -9: .*\n", process.stdout.read())


@pytest.mark.long
def test_a_command_can_read_the_terminal_and_outlive_ctrl_c(temp):
    script = (
        'trap "echo caught" INT; echo asking; until read answer; do :; done; kubectl get "$answer" -o name'
    )
    ours, theirs = pty.openpty()
    on_terminal = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [*PYTHON_MODULE, "everynode", "sandbox", "--stock", "--", "sh", "-c", script]
    with subprocess.Popen([sys.executable, "-c", on_terminal, *command], stdin=theirs) as process:
        os.close(theirs)
        try:
            for awaited, typed in ((b"asking", b"\x03"), (b"caught", b"nodes\n"), (b"node/node-3", b"")):
                shown = b""
                while awaited not in shown:
                    shown += os.read(ours, 4096)
                os.write(ours, typed)
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.long
def test_a_manifest_that_the_server_refuses_stops_the_sandbox(temp):
    result = run_cli(
        "sandbox", "--stock", "-f", "-", "--", "echo", "ran", stdin="apiVersion: v1\nkind: Teapot\n"
    )
    assert (result.returncode, result.stdout) == (2, "")
    assert re.fullmatch(r"everynode: cannot apply -: .*Teapot.*\n", result.stderr)


@pytest.mark.long
def test_the_example_pool_launches_nodes_for_the_example_workload(temp):
    files = ("-f", EXAMPLES / "nodepool.yaml", "-f", EXAMPLES / "agents.yaml")
    result = run_cli("sandbox", "--nodes", 0, *files, "--", "kubectl", "rollout", "status", "deployment/web")
    assert result.returncode == 0, result.stderr


def test_the_demo_prints_what_each_setup_did(temp):
    result = run_cli("demo", "--only", "quota")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"stock +everynode\n.*\n +status gives the reason +no +yes\n", result.stdout)
    assert "[2/2] quota, everynode" in result.stderr


@pytest.mark.long
def test_ctrl_c_ends_the_demo_and_leaves_nothing(temp):
    with started("demo", "--only", "update", until="[1/4]") as (process, _):
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.long
def test_the_whole_demo_finds_no_fault_where_everynode_runs(temp):
    result = run_cli("demo", timeout=590)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^([A-Z][a-z ]+):", result.stdout, re.MULTILINE) == [
        "Join",
        "Backlog",
        "Update",
        "Quota",
        "False success",
        "Late crash",
        "Burst",
    ]
