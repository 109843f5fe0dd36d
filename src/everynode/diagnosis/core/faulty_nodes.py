"""Groups a report's findings by node, and the nodes by pool, zone and instance type."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from everynode.diagnosis.core.findings import Finding, Report
from everynode.diagnosis.core.wording import natural_order
from everynode.model.nodes import INSTANCE_TYPE, POOL_LABELS, ZONE
from everynode.model.records import Labels

_ZONE_LABELS = (ZONE, "failure-domain.beta.kubernetes.io/zone")
_TYPE_LABELS = (INSTANCE_TYPE, "beta.kubernetes.io/instance-type")


class NodeOrigin(NamedTuple):
    """A node's pool, zone and instance type. Each is empty if no label gives it."""

    pool: str
    zone: str
    instance_type: str

    @classmethod
    def of(cls, labels: Labels) -> "NodeOrigin":
        def first(keys: Sequence[str]) -> str:
            return next((labels[key] for key in keys if labels.get(key)), "")

        return cls(first(POOL_LABELS), first(_ZONE_LABELS), first(_TYPE_LABELS))

    def __str__(self) -> str:
        parts = [
            f"{name} {value}" for name, value in zip(("pool", "zone", "type"), self, strict=True) if value
        ]
        return ", ".join(parts) or "no pool, zone or type label"


class FaultyNodes(NamedTuple):
    """The nodes of one origin that have findings."""

    origin: NodeOrigin
    findings: dict[str, list[Finding]]
    """By node name."""
    total: int
    """The number of nodes of this origin, including those without findings."""


def faulty_nodes(report: Report) -> list[FaultyNodes]:
    """Return the nodes that have findings, grouped by origin. The largest group comes first."""
    groups: dict[NodeOrigin, dict[str, list[Finding]]] = {}
    origins = {name: NodeOrigin.of(labels) for name, labels in report.node_labels.items()}
    for finding in sorted(report.findings, key=lambda each: natural_order(each.node or "")):
        if finding.node is not None:
            origin = origins.setdefault(finding.node, NodeOrigin.of({}))
            groups.setdefault(origin, {}).setdefault(finding.node, []).append(finding)
    totals = Counter(origins.values())
    ranked = sorted(groups, key=lambda origin: (-len(groups[origin]), origin))
    return [FaultyNodes(origin, groups[origin], totals[origin]) for origin in ranked]
