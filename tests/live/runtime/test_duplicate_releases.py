"""Two releases of one component in different namespaces, under the chart's own roles."""

from tests.support.chart import install
from tests.support.plane import eventually
from tests.support.processes import metric

SHORT_LEASE = ("--lease-duration", "3s", "--lease-renew-deadline", "2s", "--lease-retry", "300ms")
STATUS = {"components": ["status"]}


def duplicates(run):
    return metric(run, "everynode_duplicate_releases", component="status")


def test_a_release_in_another_namespace_is_reported_for_as_long_as_it_renews_its_lease(plane):
    new, old = (install(plane, STATUS, release=name) for name in ("new", "old"))
    # The roles of earlier versions of the chart do not allow listing Leases.
    rules = [
        rule
        for rule in plane.get("ClusterRole", "old-everynode")["rules"]
        if "leases" not in rule["resources"]
    ]
    plane.patch("ClusterRole", "old-everynode", {"rules": rules})
    eventually(lambda: not old.may("list", "leases.coordination.k8s.io", "everynode-status"))
    new_run, old_run = new.run(*SHORT_LEASE), old.run(*SHORT_LEASE)

    eventually(lambda: duplicates(new_run), 1)
    (event,) = eventually(lambda: plane.events("everynode-status", "DuplicateRelease", new.namespace))
    assert f"also by 'old-everynode' in namespace {old.namespace}" in event["message"]

    eventually(lambda: "would go unnoticed" in old_run.logs())
    eventually(lambda: metric(old_run, "everynode_leader"), 1)
    assert duplicates(old_run) == 0

    old_run.kill()
    eventually(lambda: duplicates(new_run), 0)
    assert plane.get("Lease", "everynode-status", old.namespace)["spec"]["holderIdentity"]
