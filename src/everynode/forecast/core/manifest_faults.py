"""Finds the mistakes in manifests that do harm whatever nodes the cluster has.

`given.written` names the objects that came from manifests, and `given.replaced` has the objects of the
cluster's dump that those took the place of. Each mistake is returned as a clause for the failure message.
"""

from collections.abc import Iterator
from typing import Any

from everynode.forecast.core.inputs import PlanInput
from everynode.model.daemonsets import EXPECT_NODES, DaemonSet
from everynode.model.policies import PRIORITY_CLASS, RUNTIME_CLASS
from everynode.model.records import Kind, Object
from everynode.model.workloads import Workload
from everynode.placement.admission import BUILT_IN_PRIORITIES
from everynode.placement.daemon_coverage import expected_nodes


def manifest_faults(given: PlanInput) -> list[str]:
    """Return a clause for each mistake that the replaced object did not have. Call this before planning."""
    listed = [kind for kind in (PRIORITY_CLASS, RUNTIME_CLASS) if _is_listed(given, kind)]
    faults: set[str] = set()
    for kind, key in given.written:
        old, new = given.replaced.get((kind, key)), given.cluster.table(kind).get(key)
        faults |= {*_faults(given, new, listed)} - {*_faults(given, old, listed)}
    return sorted(faults)


def _is_listed(given: PlanInput, kind: Kind[Any]) -> bool:
    """Return whether the input has all the cluster's objects of a kind. Manifests alone do not show that."""
    keys = given.cluster.table(kind)
    only_written = all((kind, key) in given.written and (kind, key) not in given.replaced for key in keys)
    return kind not in given.cluster.unavailable and not (keys and only_written)


def _faults(given: PlanInput, record: Object | None, listed: list[Kind[Any]]) -> Iterator[str]:
    if isinstance(record, DaemonSet) and isinstance(expected_nodes(record), ValueError):
        yield f"the {EXPECT_NODES} annotation of {record.key} is not a label selector"
    if isinstance(record, Workload) and listed:
        spec = record.template.spec()
        priority = "" if spec.priority_class_name in BUILT_IN_PRIORITIES else spec.priority_class_name
        for kind in listed:
            name = priority if kind is PRIORITY_CLASS else spec.runtime_class_name
            if name and name not in given.cluster.table(kind):
                yield f"the pods of {record.key} would be refused, because there is no {kind.name} {name}"
