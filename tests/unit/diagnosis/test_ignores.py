"""`check --ignore`: which findings an entry accepts, when it is stale, and which files are refused."""

import json

import pytest

from tests.unit.diagnosis.fleet import GPU, OTHER_ZONE, STARVED, fleet

TODAY, YESTERDAY = "2027-01-15", "2027-01-14"


@pytest.fixture
def check(cli, tmp_path):
    def run(content, *arguments):
        (path := tmp_path / "ignore.yaml").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return cli(fleet(), "check", "--ignore", path, *arguments)

    return run


def entries(*fields):
    return "ignore:\n" + "".join(f"  - {{{each}, reason: Known.}}\n" for each in fields)


ACCEPTED = {
    "workload: ds/logs": {STARVED, GPU},
    "workload: daemonset/*": {STARVED, GPU, OTHER_ZONE},
    "workload: deploy/logs": set(),
    "workload: ds/log": set(),
    "namespace: sec": {OTHER_ZONE},
    "workload: ds/logs, namespace: sec": set(),
    "node: gpu-*": {GPU},
    "cause: room-taken": {STARVED, GPU},
    "cause: pod-failing, node: gpu-*": set(),
    f"namespace: obs, expires: {TODAY}": {STARVED, GPU},
    f"namespace: obs, expires: {YESTERDAY}": set(),
    f"namespace: obs, expires: {TODAY}T07:00:00Z": set(),
}


@pytest.mark.parametrize("fields", ACCEPTED)
def test_an_entry_accepts_only_what_matches_all_its_fields(check, fields):
    status, out, _ = check(entries(fields), "-o", "json")
    report, accepted = json.loads(out), ACCEPTED[fields]
    assert {(each["node"], each["reason"]) for each in report["ignored"]} == {(n, "Known.") for n in accepted}
    assert {each["node"] for each in report["findings"]} == {STARVED, GPU, OTHER_ZONE} - accepted
    assert status == bool(report["findings"])
    stale = [(each["entry"], each["expired"]) for each in report["staleIgnores"]]
    # The dump has no Deployments, so it cannot show that an entry for one is stale.
    assert stale == ([] if accepted or "deploy/" in fields else [(1, "expires" in fields)])


@pytest.mark.parametrize("output", ["table", "nodes", "html", "markdown", "junit"])
def test_every_format_counts_ignored_findings_and_names_stale_entries(check, output):
    content = entries(f"namespace: obs, expires: {TODAY}", "namespace: sec", "workload: ds/gone")
    status, out, _ = check(content, "-o", output)
    text = " ".join(out.split())
    assert status == 0
    assert f"2 findings of ds/logs in obs, until {TODAY}: Known." in text
    assert "Ignore entry 3 (workload ds/gone) matches no finding." in text


def test_an_ignored_workload_keeps_its_verdict(check):
    out = check(entries("workload: ds/*"))[1]
    assert out.startswith("3 workloads: 2 degraded and 1 healthy; 3 findings ignored")
    assert "its findings are ignored" in out


STALE_WHEN_NARROWED = {
    "-n obs": [2],
    "-n sec": [],
    "ds/top": [2],
    "ds/logs": [],
    "--node gpu": [3],
    "": [2, 3],
}


@pytest.mark.parametrize("arguments", STALE_WHEN_NARROWED)
def test_an_entry_for_something_that_was_not_judged_is_not_stale(check, arguments):
    content = entries("namespace: sec", "workload: ds/top, namespace: obs", f"node: {GPU}, cause: outranked")
    report = json.loads(check(content, "-o", "json", *arguments.split())[1])
    assert [each["entry"] for each in report["staleIgnores"]] == STALE_WHEN_NARROWED[arguments]


def test_an_entry_for_a_kind_that_was_not_read_is_not_stale(check):
    report = json.loads(check(entries("workload: sts/db", "workload: ds/gone"), "-o", "json")[1])
    assert [each["entry"] for each in report["staleIgnores"]] == [2]


GOOD = "- workload: ds/*\n  reason: Zoë knows.\n"
FORMS = {
    "a bare list": GOOD,
    "json": json.dumps({"ignore": [{"workload": "ds/*", "reason": "Zoë knows."}]}),
    "two documents": f"ignore: []\n---\n{GOOD}",
    "saved on Windows": GOOD.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_other_forms_of_the_file(check, content):
    status, out, _ = check(content)
    assert (status, "Zoë knows." in " ".join(out.split())) == (0, True)


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "ignore:\n"])
def test_an_empty_file_accepts_nothing(check, content):
    assert check(content)[0] == 1


REFUSED = {
    "- workload: ds/logs": "entry 1: has no `reason`",
    "- reason: All is well.": "would accept every finding",
    entries("namespace: obs", "nodes: gpu-1"): "entry 2: unknown field 'nodes'; did you mean node?",
    entries("workload: ds/logs, node: "): "`node` is empty",
    entries("node: [a, b]"): "`node` must be one piece of text",
    entries("node: 'a, b'"): "'a, b' is neither a name nor a pattern",
    entries("workload: logs"): "'logs' is not a workload such as ds/logs",
    entries("cause: roomtaken"): "unknown cause 'roomtaken'; did you mean room-taken?",
    entries("node: a, expires: 01/02/2027"): "'01/02/2027' is not a date such as 2027-01-31",
    entries("node: a, expires: 2027-02-30"): "'2027-02-30' is not a date",
    "- node: a\n  reason: b\n  node: c\n": "line 3: not valid YAML: the key 'node' is repeated",
    "ignored: []": "must have a list of entries",
    "- ds/logs": "entry 1: must have fields",
    "- [": "not valid YAML",
}


@pytest.mark.parametrize("content", REFUSED)
def test_a_doubtful_file_is_refused(check, content):
    status, out, err = check(content)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert REFUSED[content] in err
