"""`everynode status`, `pause` and `resume`, against a running process."""

from tests.support import objects
from tests.support.plane import eventually
from tests.support.processes import freeze, metric, thaw
from tests.support.proxy import Fault, Proxy


def run(plane, *arguments):
    result = plane.cli(*arguments)
    return result.returncode, " ".join(f"{result.stdout} {result.stderr}".split())


def is_annotated(plane, namespace):
    return "everynode.io/paused" in plane.get("Namespace", namespace)["metadata"].get("annotations", {})


def test_status_reports_no_outage_to_a_user_who_may_not_list_leases(bare, tmp_path):
    container = objects.container("everynode", args=["run", "--components=status"])
    deployment = objects.deployment("everynode", containers=[container])
    deployment["metadata"]["labels"] = {"app.kubernetes.io/name": "everynode"}
    bare.create(deployment)
    status, text = run(bare, "status", "-n", bare.namespace)
    assert (status, "NOBODY leads status" in text) == (1, True)

    with Proxy(bare) as proxy:
        proxy.fault = lambda call: Fault(403) if call.path.endswith("/leases") else None
        kubeconfig = proxy.kubeconfig(tmp_path / "kubeconfig")
        status, text = run(bare, "status", "-n", bare.namespace, "--kubeconfig", kubeconfig)
    assert (status, "Leaders Not known." in text, "NOBODY" in text) == (2, True, False)
    assert text.endswith("because Leases could not be listed")


def test_a_pause_is_confirmed_only_by_a_leader_that_has_paused(bare):
    assert run(bare, "status")[0] == 1
    assert run(bare, "pause") == (
        2,
        "everynode: found no Deployment or Lease of everynode; name its namespace with -n",
    )

    namespace = bare.new_namespace()
    bare.add_nodes([objects.node("n1", unschedulable=True)])
    process = bare.everynode("--components=status", f"--namespace={namespace}", leader_elect=True)
    eventually(lambda: bare.find("Lease", "everynode-status", namespace))
    status, text = run(bare, "status")
    assert (status, text.startswith(f"everynode in namespace {namespace} ")) == (0, True)
    assert "leads status." in text
    assert text.endswith("Paused No. Cordoned nodes: 1 By others n1")

    status, text = run(bare, "pause")
    assert (status, "is now paused" in text, metric(process, "everynode_paused")) == (0, True, 1)
    assert "YES, and every leader confirms it" in run(bare, "status", "-n", namespace)[1]

    freeze(process)
    try:
        # Its Lease still says "paused", but a frozen process proves nothing.
        status, text = run(bare, "pause", "--timeout", "1s")
        assert (status, "Could not confirm" in text, "nobody has renewed" in text) == (1, True, True)
    finally:
        thaw(process)

    status, text = run(bare, "resume")
    assert (status, is_annotated(bare, namespace), metric(process, "everynode_paused")) == (0, False, 0), text

    process.stop()
    status, text = run(bare, "pause")
    assert (status, "No replica holds a Lease" in text, is_annotated(bare, namespace)) == (1, True, True)
