"""Leaves out burstable, old and very small EC2 types, for pools that do not choose their types.

They are the cheapest in the built-in catalog, so a plan would otherwise choose little else.
"""

from collections.abc import Collection, Mapping, Sequence

from everynode.model.catalog import InstanceType
from everynode.model.ec2_sizing import KARPENTER_AWS
from everynode.model.nodes import INSTANCE_TYPE
from everynode.model.quantities import CPU, MEMORY


def ordinary_types(types: Sequence[InstanceType], asked: Mapping[str, Collection[str]]) -> list[InstanceType]:
    """Return the types that are not burstable, previous-generation or very small, and those that pods need.

    `asked` has the labels that pods select, with their values. Pods need a type if they ask for a value
    that it has and that no ordinary type has.
    """
    wanted = {(key, value) for key, values in asked.items() for value in values}

    def selected(listed: InstanceType) -> set[tuple[str, str]]:
        return wanted & {*listed.labels.items(), (INSTANCE_TYPE, listed.name)}

    met = {label for each in types if _is_ordinary(each) for label in selected(each)}
    return [each for each in types if _is_ordinary(each) or selected(each) - met]


def _is_ordinary(listed: InstanceType) -> bool:
    def label(name: str) -> str:
        return listed.labels.get(f"{KARPENTER_AWS}instance-{name}", "")

    is_old = label("hypervisor") == "xen" or label("family") == "a1"
    is_small = listed.capacity[CPU] < 2000 or listed.capacity[MEMORY] < 4 * 1024**3
    return not (is_old or is_small or label("category") == "t")
