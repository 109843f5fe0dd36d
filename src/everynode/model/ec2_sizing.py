"""Computes an EC2 node's allocatable as Karpenter estimates it.

Allocatable is the node's capacity, less the kubelet's two reservations and its hard eviction threshold.
Catalogs state it for the default settings. A node class is therefore applied by adding back what the defaults
take, and subtracting what the class's settings take.
"""

import re
from math import ceil

from everynode.model.catalog import InstanceType
from everynode.model.node_classes import STORAGE, Sizing
from everynode.model.quantities import CPU, MEMORY, PODS, Resources

KARPENTER_AWS = "karpenter.k8s.aws/"
"""The prefix of the labels of Karpenter's AWS provider."""
GPU_COUNT = f"{KARPENTER_AWS}instance-gpu-count"
ACCELERATOR_COUNT = f"{KARPENTER_AWS}instance-accelerator-count"
TENANCY = f"{KARPENTER_AWS}instance-tenancy"

_ZONE = re.compile(r"([a-z]{2}(?:-[a-z]+)+-[0-9]+)[a-z]")
_MIB = 1024**2
_VM_MEMORY_OVERHEAD = 0.075
"""The share of an instance's memory that the operating system never sees."""
_ARM_MEMORY_OVERHEAD_MIB = 64
_WINDOWS_MAX_PODS = 110
_CPU_RESERVATION = ((0, 1000, 60), (1000, 2000, 10), (2000, 4000, 5), (4000, 2**31, 2.5))
"""For each range of a node's millicores, how many millicores of each core the kubelet reserves."""


def region_of(zone: str) -> str:
    """Return the region of an availability zone such as `us-east-1a`, or an empty string."""
    return found[1] if (found := _ZONE.fullmatch(zone)) else ""


def default_allocatable(cpus: int, memory_mib: int, max_pods: int, *, arm: bool) -> dict[str, int]:
    """Return the allocatable of an instance of this size under a node class that sets nothing."""
    memory_mib -= _ARM_MEMORY_OVERHEAD_MIB if arm else 0
    capacity = {
        CPU: cpus * 1000,
        MEMORY: (memory_mib - ceil(memory_mib * _VM_MEMORY_OVERHEAD)) * _MIB,
        STORAGE: Sizing().family.default_disk,
    }
    return {**_less_reservations(capacity, Sizing(), max_pods), PODS: max_pods}


def allocatable_under(sizing: Sizing, listed: InstanceType) -> Resources:
    """Return the allocatable of a catalog's instance type under a node class's settings."""
    if sizing == Sizing():
        return listed.allocatable
    stated, family, millicores = listed.allocatable, sizing.family, listed.capacity[CPU]
    pods = _WINDOWS_MAX_PODS if family.windows_build else stated[PODS]
    pods = pods if sizing.max_pods is None else sizing.max_pods
    if sizing.pods_per_core > 0 and family.has_pods_per_core:
        pods = min(pods, sizing.pods_per_core * millicores // 1000)

    disk = sizing.disk or family.default_disk
    local_gb = listed.labels.get(f"{KARPENTER_AWS}instance-local-nvme", "")
    if sizing.uses_local_disks and local_gb.isdecimal():
        disk = int(local_gb) * 1000**3
    defaults = _reservations({CPU: millicores, MEMORY: 0, STORAGE: 0}, Sizing(), stated[PODS])
    capacity = {CPU: millicores, MEMORY: stated[MEMORY] + defaults[MEMORY], STORAGE: disk}
    sized = _less_reservations(capacity, sizing, pods if family.reserves_by_max_pods else stated[PODS])
    # A user's catalog may state another CPU reservation than Karpenter's. Keep the difference.
    sized[CPU] = max(0, sized[CPU] + stated[CPU] + defaults[CPU] - millicores)
    return {**stated, **sized, PODS: pods}


def _less_reservations(capacity: Resources, sizing: Sizing, pods: int) -> dict[str, int]:
    reserved = _reservations(capacity, sizing, pods)
    return {name: max(0, amount - reserved[name]) for name, amount in capacity.items()}


def _reservations(capacity: Resources, sizing: Sizing, pods: int) -> dict[str, int]:
    """Return the sum of kubeReserved, systemReserved and the eviction threshold, for each resource."""
    cpu = sum(
        int(max(0, min(capacity[CPU], end) - start) * rate / 1000) for start, end, rate in _CPU_RESERVATION
    )
    kube = {CPU: cpu, MEMORY: (255 + 11 * pods) * _MIB, STORAGE: 1024 * _MIB, **sizing.kube_reserved}
    eviction = {MEMORY: 100 * _MIB, STORAGE: ceil(capacity[STORAGE] / 10), **sizing.eviction_amounts}
    eviction |= {
        name: ceil(capacity[name] * part / 100) for name, part in sizing.eviction_percentages.items()
    }
    return {
        name: kube[name] + sizing.system_reserved.get(name, 0) + eviction.get(name, 0) for name in capacity
    }
