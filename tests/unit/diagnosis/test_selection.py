"""What `check` and `explain` judge, given names, namespaces, a selector or a node."""

import json

import pytest

from everynode.diagnosis.core.targets import find_node
from everynode.errors import CannotRun
from tests.support.views import cluster_of
from tests.unit.diagnosis.fleet import GPU, OTHER_ZONE, STARVED, WELL, fleet

LOGS, AGENT = {("logs", STARVED), ("logs", GPU)}, {("agent", OTHER_ZONE)}
SELECTIONS = {
    "": ("agent logs top", LOGS | AGENT),
    "-n obs": ("logs top", LOGS),
    "-n obs -n sec": ("agent logs top", LOGS | AGENT),
    "-n sec -n empty": ("agent", AGENT),
    "-n empty": ("", set()),
    "ds/top": ("top", set()),
    "ds/top daemonset.apps/agent ds/top": ("agent top", AGENT),
    "-l team=b": ("agent top", AGENT),
    "-l team=b -n obs": ("top", set()),
    "-l team=b ds/logs -n obs": ("logs top", LOGS),
    f"--node {GPU}": ("agent logs top", {("logs", GPU)}),
    "--node ip-10-0-1-23": ("agent logs top", set()),
    "ds/agent --node node/gpu": ("agent", set()),
}


@pytest.mark.parametrize("arguments", SELECTIONS)
def test_check_judges_what_is_selected(cli, arguments):
    names, findings = SELECTIONS[arguments]
    status, out, _ = cli(fleet(), "check", "-o", "json", *arguments.split())
    report = json.loads(out)
    assert sorted(each["name"] for each in report["workloads"]) == names.split()
    assert {(each["name"], each["node"]) for each in report["findings"]} == findings
    assert status == bool(findings)


def test_a_name_outside_the_namespaces_is_an_error(cli):
    status, _, err = cli(fleet(), "check", "ds/agent", "-n", "obs")
    assert (status, "it is in sec: choose with -n" in err) == (2, True)


def test_a_healthy_node_of_a_degraded_workload_says_so(cli):
    status, out, _ = cli(fleet(), "check", "--node", WELL)
    assert (status, out.startswith(f"Node {WELL}: no finding in 3 workloads")) == (0, True)
    assert "no finding on this node" in out


FOUND = {"ip-10-0-1-2": STARVED, "1-23": WELL, "GPU": GPU, "2-7.ec2": OTHER_ZONE, "i-4": STARVED}
NOT_FOUND = {
    "ip-10-0-1": f"is part of the names of 2 nodes: {STARVED} and {WELL}",
    "ip-1": f"there is no node ip-1; did you mean {STARVED} or ",
    "gpu-2": "there is no node gpu-2; did you mean gpu-1",
    "(.*": "there is no node",
}


@pytest.mark.parametrize("text", FOUND)
def test_a_part_of_a_name_finds_the_node(text):
    assert find_node(cluster_of(*fleet()), text).name == FOUND[text]


@pytest.mark.parametrize("text", NOT_FOUND)
def test_a_doubtful_name_gets_suggestions(text):
    with pytest.raises(CannotRun, match=NOT_FOUND[text]):
        find_node(cluster_of(*fleet()), text)


def test_explain_a_node(cli):
    status, out, _ = cli(fleet(), "explain", "node/gpu")
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert status == 1
    assert lines >= {
        "obs/logs missing (room-taken)",
        "sec/agent current and available",
        "- Its labels give pool gpu, zone a, type m5.large.",
        "= free 100m 8Gi 107",
        "room-taken: ds/logs in obs, on gpu-1",
    }
    assert "pod-failing" not in out
    assert cli(fleet(), "explain", f"node/{WELL}")[0] == 0


@pytest.mark.parametrize("subject", ["node/gpu", "ds/logs --node gpu"])
def test_explain_as_json_has_the_report_and_the_sections(cli, subject):
    status, out, _ = cli(fleet(), "explain", *subject.split(), "-o", "json")
    result = json.loads(out)
    assert (status, result["node"], [each["cause"] for each in result["findings"]]) == (
        1,
        GPU,
        ["room-taken"],
    )
    (room,) = (each for each in result["sections"] if each["title"] == "The node's room")
    assert dict(zip(room["columns"], room["rows"][0], strict=True))["CPU"] == "2"


def test_explaining_a_node_refuses_a_mistyped_namespace_as_check_does(cli):
    status, _, error = cli(fleet(), "explain", f"node/{STARVED}", "-n", "obz")
    assert (status, "nothing in namespace obz" in error) == (2, True)
