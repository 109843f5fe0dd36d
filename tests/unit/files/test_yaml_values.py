"""Our builder of YAML values, against PyYAML's own loader."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from everynode.files.yaml_values import yaml_values

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=8)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner))


def values(text):
    return [value for _, value in yaml_values(text.encode())]


@given(VALUES, st.booleans())
def test_what_pyyaml_writes_is_read_back(value, flow):
    twice = [value, value]  # which PyYAML writes with an alias
    assert values(yaml.safe_dump_all([twice, value], default_flow_style=flow)) == [twice, value]


SAME = [
    "{3scale.net/x: , system:masters: , plain}",
    "a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc: {y: 3, <<: [*a, *b]}",
    "a: &a {x: 1}\nb: {<<: *a, x: 2}\n'<<': 3",
    "&k a: &v 0x10\nb: [*k, *v, ~, yes, '1', !!str 1, !!int '1', 1e3, 0.5]",
    "a: |\n  one\n  two\nb: >-\n  one\n  two\nc:",
]


@pytest.mark.parametrize("text", SAME)
def test_anchors_merges_and_tags(text):
    assert values(text) == [yaml.safe_load(text)]


def test_dates_stay_text_and_keys_are_strings():
    assert values("80: 2026-01-31\non: =") == [{"80": "2026-01-31", "on": "="}]
