"""The chart on a real API server, through the real Helm."""

import json
import re

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import chart, objects
from tests.support.chart import CHART, EVERYTHING, FIRST_CHART, NAME, ROOT, alerts_in, only, render
from tests.support.plane import Refused, eventually, free_port
from tests.support.processes import metric, metrics

RESTRICTED = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
ORDINARY_PRIORITY = {"priorityClassName": "", "priorityClassQuota": False}
WEBHOOK = "ValidatingWebhookConfiguration"

_SYSTEM_CLASSES = {"scopeName": "PriorityClass", "operator": "In", "values": ["system-cluster-critical"]}
_API = {"apiVersion": "apiserver.config.k8s.io/v1"}
_LIMITED = {"limitedResources": [{"resource": "pods", "matchScopes": [_SYSTEM_CLASSES]}]}
QUOTA_AS_ON_GKE = {
    **_API,
    "kind": "AdmissionConfiguration",
    "plugins": [
        {"name": "ResourceQuota", "configuration": {**_API, "kind": "ResourceQuotaConfiguration", **_LIMITED}}
    ],
}
"""A pod of a system priority class is refused unless its namespace has a quota for the class."""


@pytest.fixture(scope="module")
def module_plane(start_plane, tmp_path_factory):
    admission = tmp_path_factory.mktemp("admission") / "configuration.json"
    admission.write_text(json.dumps(QUOTA_AS_ON_GKE))
    plane = start_plane(kubelets=False, api_server_flags=[f"--admission-control-config-file={admission}"])
    for kind in ("ServiceMonitor", "PrometheusRule"):
        plane.create(schemaless_definition(kind))
        eventually(lambda kind=kind: plane.serves(kind))
    return plane


def schemaless_definition(kind):
    plural, group = f"{kind.lower()}s", "monitoring.coreos.com"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    return objects.manifest(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec
    )


def rehearse(plane, manifest, namespace):
    path = plane.path(manifest["kind"], namespace=namespace)
    plane.request("POST", path, manifest, {"dryRun": "All", "fieldValidation": "Strict"})


def pod_in(manifests):
    template = only(manifests, "Deployment")["spec"]["template"]
    spec = {**template["spec"], "serviceAccountName": "default"}
    return objects.manifest("v1", "Pod", NAME, spec=spec, **template["metadata"])


@pytest.mark.parametrize(
    "values",
    [{}, {"dryRun": True}, {**EVERYTHING, **ORDINARY_PRIORITY, "hostNetwork": False}],
    ids=["default", "dry run", "everything"],
)
def test_the_server_accepts_every_object_and_the_pod_under_restricted_pod_security(plane, values):
    namespace = plane.new_namespace(labels=RESTRICTED)
    manifests = render(values, namespace)
    for manifest in (*manifests, pod_in(manifests)):
        rehearse(plane, manifest, namespace)


def test_the_host_network_is_all_that_needs_a_privileged_namespace(plane):
    pod = pod_in(render(EVERYTHING | ORDINARY_PRIORITY))
    rehearse(plane, pod, plane.namespace)
    with pytest.raises(Refused, match=r'"restricted:latest": host namespaces \([^)]*\), hostPort \([^)]*\)$'):
        rehearse(plane, pod, plane.new_namespace(labels=RESTRICTED))


@pytest.mark.parametrize("provider", ["eks", "gke", "aks"])
def test_the_server_accepts_a_quick_starts_objects_and_its_pod_once_a_quota_covers_it(plane, provider):
    values = yaml.safe_load((ROOT / "examples" / "install" / f"{provider}.yaml").read_text())
    namespace = plane.new_namespace(labels=RESTRICTED)
    manifests = render(values, namespace)
    for manifest in manifests:
        rehearse(plane, manifest, namespace)
    # Pod Security comes before the quota, so this refusal also shows that the pod is restricted.
    assert "insufficient quota to match these scopes" in plane.refusal_of(pod_in(manifests), namespace)
    if provider == "gke":
        assert [port["port"] for port in only(manifests, "Service")["spec"]["ports"]] == [8080, 10250]
        plane.create(only(manifests, "ResourceQuota"))
        eventually(lambda: plane.refusal_of(pod_in(manifests), namespace), "")


@pytest.mark.parametrize("reuse", [True, False], ids=["reused values", "the same file"])
def test_a_release_of_the_first_chart_upgrades_and_keeps_the_selectors_that_aks_added(plane, reuse):
    namespace, name = plane.new_namespace(labels=RESTRICTED), f"{NAME}-{'reused' if reuse else 'given'}"
    values = {"repair": {"mode": "wait"}, "guard": {"port": 9443}, "podLabels": {"team": "a"}}

    def helm(verb, chart, *options):
        plane.helm(verb, name, chart, "--namespace", namespace, *options, stdin=json.dumps(values))
        return plane.get("Deployment", name, namespace)["spec"]

    def without_arguments(deployment):
        del deployment["template"]["spec"]["containers"][0]["args"]
        return deployment

    before = helm("install", FIRST_CHART, "--values=-")
    # The first chart did not opt out, so on AKS its webhook has this selector, under another field manager.
    selector = {"matchExpressions": [{"key": "control-plane", "operator": "NotIn", "values": ["true"]}]}
    added = json.dumps({"webhooks": [{"name": "guard.everynode.io", "namespaceSelector": selector}]})
    plane.kubectl("patch", WEBHOOK, name, "--field-manager=admissionsenforcer", "--patch", added)

    after = helm("upgrade", CHART, "--reuse-values" if reuse else "--values=-")
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert version != "0.1.0", "nodes would keep the old image, which does not know the new flags"
    expected = json.loads(json.dumps(before).replace("0.1.0", version))
    assert without_arguments(after) == without_arguments(expected)
    installed = plane.helm("get", "manifest", name, "--namespace", namespace).stdout
    manifests = render(values, namespace, name)
    assert list(filter(None, yaml.safe_load_all(installed))) == manifests
    assert plane.get(WEBHOOK, name)["webhooks"][0]["namespaceSelector"] == selector
    # This is the comparison that Argo CD's server-side diff makes. It fails if there is a difference.
    webhook = json.dumps(only(manifests, WEBHOOK))
    plane.kubectl("diff", "--server-side", "--filename=-", stdin=webhook)
    removal = json.dumps({"webhooks": [{"name": "guard.everynode.io", "namespaceSelector": None}]})
    plane.kubectl("patch", WEBHOOK, name, "--patch", removal)  # as the quick start for AKS says
    assert plane.get(WEBHOOK, name)["webhooks"][0]["namespaceSelector"] == {}
    plane.helm("uninstall", name, "--namespace", namespace)


def test_a_release_from_dry_run_through_an_upgrade_to_its_uninstall(plane):
    namespace, port = plane.new_namespace(labels=RESTRICTED), free_port()

    def upgrade(**values):
        values |= {"guard": {"port": port}, "metrics": {"alerts": {"enabled": True}}}
        command = ("upgrade", "--install", NAME, CHART, "--namespace", namespace, "--values", "-")
        assert "PodSecurity" not in plane.helm(*command, stdin=json.dumps(values)).stderr
        return render(values, namespace)

    def certificate():
        bindings, preemptions = (each["clientConfig"] for each in plane.get(WEBHOOK, NAME)["webhooks"])
        assert bindings == preemptions
        return (
            bindings["caBundle"],
            bindings["service"]["path"],
            plane.get("Secret", f"{NAME}-webhook", namespace)["data"],
        )

    upgrade(dryRun=True)
    assert plane.find(WEBHOOK, NAME) is None

    manifests = upgrade(repair={"mode": "wait"})
    # No pod runs here. This leads the API server to our process, still under the Service's name.
    loopback = {"spec": {"type": "ExternalName", "externalName": "localhost"}}
    plane.patch("Service", NAME, loopback, namespace)
    release = chart.Release(plane, namespace, manifests, plane.service_account_kubeconfig(namespace, NAME))
    eventually(lambda: release.may("patch", "nodes"))
    eventually(lambda: release.may("create", "leases.coordination.k8s.io", namespace=namespace))
    run = release.run("--webhook-listen", f"127.0.0.1:{port}")
    eventually(lambda: metric(run, "everynode_guard_reviews_arriving"), 1)
    assert not [write for write in plane.writes(release.user, ()) if write.code == 403 and not write.dry_run]

    suffixes = {"counter": "_total", "histogram": "_bucket"}
    families = text_string_to_metric_families(metrics(run))
    exported = {family.name + suffixes.get(family.type, "") for family in families}
    named = {name for alert in alerts_in(manifests) for name in re.findall(r"everynode_\w+", alert["expr"])}
    assert {"everynode_repair_nodes", "everynode_missing_daemons"} < named <= exported

    # Once the guard is gone, nothing could put back what Helm had removed.
    eventually(certificate)
    run.stop()
    before = certificate()
    manifests = upgrade(replicas=3)
    assert plane.get("Deployment", NAME, namespace)["spec"]["replicas"] == 3
    assert certificate() == before
    ours = yaml.safe_dump_all(only(manifests, kind) for kind in (WEBHOOK, "Secret"))
    plane.kubectl("apply", "--server-side", "--filename", "-", "--namespace", namespace, stdin=ours)
    assert certificate() == before

    plane.helm("uninstall", NAME, "--namespace", namespace)
    left = [each for each in manifests if plane.find(each["kind"], each["metadata"]["name"], namespace)]
    assert left == []
