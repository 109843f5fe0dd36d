"""A manifest's field in the wrong style is reported, and a user's own keys are not."""

import json

import pytest

from everynode.files.dumps import read_dump
from everynode.files.field_names import misspelt_fields
from everynode.model.deployments import DEPLOYMENT


def in_pod(**spec):
    return {"spec": {"template": {"spec": spec}}}


@pytest.mark.parametrize(
    ("manifest", "path", "name"),
    [
        ({"Spec": {"Replicas": 3}}, "Spec", "spec"),
        ({"spec": {"Replicas": 3}}, "spec.Replicas", "replicas"),
        (in_pod(nodeselector={"a": "b"}), "spec.template.spec.nodeselector", "nodeSelector"),
        (in_pod(host_network=True), "spec.template.spec.host_network", "hostNetwork"),
        (
            in_pod(containers=[{}, {"resources": {"Requests": {"cpu": "1"}}}]),
            "spec.template.spec.containers[1].resources.Requests",
            "requests",
        ),
    ],
)
def test_a_field_in_the_wrong_style_is_found(manifest, path, name):
    assert list(misspelt_fields(manifest)) == [(path, name)]


@pytest.mark.parametrize(
    "manifest",
    [
        {"metadata": {"labels": {"Type": "a"}, "annotations": {"node-name": "b"}}},
        in_pod(nodeSelector={"Type": "gpu"}),
        in_pod(volumes=[{"csi": {"volumeAttributes": {"Protocol": "nfs"}}}]),
        {"spec": {"tags": {"Namespace": "a"}}},
    ],
)
def test_the_keys_that_a_user_chooses_may_have_any_style(manifest):
    assert list(misspelt_fields(manifest)) == []


def test_the_reader_ignores_such_a_field_as_kubernetes_does_and_says_so(tmp_path):
    path = tmp_path / "web.json"
    header = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}}
    path.write_text(json.dumps({**header, "spec": {"Replicas": 30}}))

    dump = read_dump([path], [DEPLOYMENT])

    assert dump.cluster.table(DEPLOYMENT)["default/web"].replicas == 1
    assert dump.warnings == [f"{path}, line 1: spec.Replicas is not a field and is ignored; write replicas"]
