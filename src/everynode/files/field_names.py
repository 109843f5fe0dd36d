"""Find the fields of a manifest that have the right letters in the wrong style, such as `Replicas`.

Kubernetes does not read such a field, and neither do we. It is reported, because its author expects it to
count. Other unknown fields cannot be told from valid ones, because the model declares only those that we use.
"""

from collections.abc import Iterator
from typing import Any

# The fields that decide how many pods there are, where they may run and what they need.
FIELDS = """
    metadata namespace spec replicas parallelism completions suspend paused selector template
    strategy updateStrategy rollingUpdate maxSurge maxUnavailable partition type volumeClaimTemplates
    containers initContainers resources restartPolicy ports hostPort protocol hostNetwork
    nodeName priorityClassName runtimeClassName schedulerName schedulingGates preemptionPolicy
    tolerations taints startupTaints key operator value values effect requirements minValues
    affinity nodeAffinity podAffinity podAntiAffinity requiredDuringSchedulingIgnoredDuringExecution
    nodeSelectorTerms matchExpressions matchFields labelSelector namespaceSelector namespaces topologyKey
    topologySpreadConstraints maxSkew minDomains whenUnsatisfiable matchLabelKeys
    volumes persistentVolumeClaim claimName storageClassName unschedulable kubelet maxPods
""".split()  # noqa: SIM905
# The user chooses the keys of these fields, so any style is right inside them.
MAPS = ("annotations", "labels", "limits", "matchLabels", "nodeSelector", "overhead", "requests")

_NAME_BY_LETTERS = {name.lower(): name for name in (*FIELDS, *MAPS)}


def misspelt_fields(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the path of each field that is in the wrong style, and the name that it should have."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from misspelt_fields(item, f"{path}[{index}]")
    elif isinstance(value, dict):
        for key, item in value.items():
            name = _NAME_BY_LETTERS.get(key.lower().replace("_", "").replace("-", ""))
            inner = f"{path}.{key}" if path else key
            if name and name != key:
                yield inner, name
            elif name and name not in MAPS:
                yield from misspelt_fields(item, inner)
