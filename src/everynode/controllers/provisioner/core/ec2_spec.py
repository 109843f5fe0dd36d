"""Parses the EC2NodeClass fields that the EC2 launcher uses, and lists the fields that it ignores."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import field

from everynode.model.node_classes import NodeClass
from everynode.model.quantities import Quantity
from everynode.model.records import Json

AL2023, BOTTLEROCKET, CUSTOM = "al2023", "bottlerocket", "custom"
BOTTLEROCKET_KUBELET_SETTINGS = {
    "clusterDNS": "cluster-dns-ip",
    "cpuCFSQuota": "cpu-cfs-quota-enforced",
    "evictionHard": "eviction-hard",
    "evictionMaxPodGracePeriod": "eviction-max-pod-grace-period",
    "evictionSoft": "eviction-soft",
    "evictionSoftGracePeriod": "eviction-soft-grace-period",
    "imageGCHighThresholdPercent": "image-gc-high-threshold-percent",
    "imageGCLowThresholdPercent": "image-gc-low-threshold-percent",
    "kubeReserved": "kube-reserved",
    "maxPods": "max-pods",
    "systemReserved": "system-reserved",
}
"""The kubelet fields that Bottlerocket can be given, each with its name in `settings.kubernetes`."""
_KUBELET_FIELDS: Mapping[str, Collection[str]] = {
    BOTTLEROCKET: BOTTLEROCKET_KUBELET_SETTINGS,
    # A custom image configures its own kubelet, so only the fields that size a node have an effect.
    CUSTOM: ("maxPods", "podsPerCore", "kubeReserved", "systemReserved", "evictionHard"),
}
"""The kubelet fields of the image families that do not take all of them."""


class _Fields(msgspec.Struct, rename="camel", frozen=True):
    """The base of the spec's structs. Unknown fields are found by encoding one and comparing the result."""


class SelectorTerm(_Fields, frozen=True):
    """Selects subnets or security groups. A resource must match every field that is set."""

    id: str = ""
    name: str = ""
    tags: dict[str, str] = {}


class AmiTerm(SelectorTerm, frozen=True):
    alias: str = ""
    owner: str = ""
    ssm_parameter: str = ""


class EbsVolume(_Fields, frozen=True):
    delete_on_termination: bool | None = None
    encrypted: bool | None = None
    iops: int | None = None
    kms_key_id: str | None = field(default=None, name="kmsKeyID")
    snapshot_id: str | None = field(default=None, name="snapshotID")
    throughput: int | None = None
    volume_initialization_rate: int | None = None
    volume_size: Quantity | None = None
    volume_type: str | None = None


class BlockDeviceMapping(_Fields, frozen=True):
    device_name: str
    ebs: EbsVolume = EbsVolume()
    root_volume: bool = False
    """Marks the volume that holds ephemeral storage. Only the sizing reads it."""


class MetadataOptions(_Fields, frozen=True):
    http_endpoint: str = "enabled"
    http_protocol_ipv6: str = field(default="disabled", name="httpProtocolIPv6")
    http_put_response_hop_limit: int = 1
    http_tokens: str = "required"


class ConnectionTracking(_Fields, frozen=True):
    tcp_established_timeout: int | None = None
    udp_stream_timeout: int | None = None
    udp_timeout: int | None = None


class Ec2Spec(_Fields, frozen=True):
    """The fields of an EC2NodeClass's spec that the launcher uses."""

    subnet_selector_terms: tuple[SelectorTerm, ...]
    security_group_selector_terms: tuple[SelectorTerm, ...]
    ami_selector_terms: tuple[AmiTerm, ...]
    ami_family: str = ""
    role: str = ""
    instance_profile: str = ""
    block_device_mappings: tuple[BlockDeviceMapping, ...] = ()
    instance_store_policy: str = ""
    kubelet: dict[str, Any] = {}
    user_data: str = ""
    tags: dict[str, str] = {}
    metadata_options: MetadataOptions = MetadataOptions()
    associate_public_ip_address: bool | None = field(default=None, name="associatePublicIPAddress")
    ip_prefix_count: int | None = None
    connection_tracking: ConnectionTracking = ConnectionTracking()
    detailed_monitoring: bool = False
    context: str = ""

    @property
    def alias(self) -> tuple[str, str]:
        """The family and version of the image's alias, or two empty strings."""
        family, _, version = next(
            filter(None, (each.alias for each in self.ami_selector_terms)), ""
        ).partition("@")
        return family, version

    @property
    def family(self) -> str:
        """The family that decides the format of the user data, in lower case."""
        return (self.ami_family or self.alias[0]).lower()


def launch_spec(node_class: NodeClass) -> Ec2Spec:
    """Return the spec to launch from, or raise `ValueError` with what is wrong with it."""
    try:
        spec = msgspec.convert(node_class.spec, Ec2Spec)
    except msgspec.ValidationError as error:
        raise ValueError(str(error).replace("`$", "`spec")) from None
    if problem := next(_problems(spec), ""):
        raise ValueError(problem)
    return msgspec.structs.replace(spec, kubelet=_usable_kubelet(spec, node_class))


def unhonoured_fields(node_class: NodeClass, spec: Ec2Spec) -> list[str]:
    """Return the paths of the fields that the EC2NodeClass sets and the launcher ignores."""
    return sorted(set(_missing(node_class.spec, msgspec.to_builtins(spec), "spec")))


def _problems(spec: Ec2Spec) -> Iterator[str]:
    # A term that says nothing would select everything in the account, or every public image.
    selectors = {
        "subnetSelectorTerms": [term.id or term.tags for term in spec.subnet_selector_terms],
        "securityGroupSelectorTerms": [
            term.id or term.name or term.tags for term in spec.security_group_selector_terms
        ],
        "amiSelectorTerms": [
            term.id or term.name or term.tags or term.alias or term.ssm_parameter
            for term in spec.ami_selector_terms
        ],
    }
    for name, terms in selectors.items():
        if not terms or not all(terms):
            yield f"spec.{name} needs at least one term, and each term must select something"
    if bool(spec.role) == bool(spec.instance_profile):
        yield "exactly one of spec.role and spec.instanceProfile must be set"
    if not spec.family:
        yield "spec.amiFamily is needed unless an image is selected by its alias"
    if spec.family not in (AL2023, BOTTLEROCKET, CUSTOM):
        yield f"the image family {spec.family} is not supported; use AL2023, Bottlerocket or Custom"
    family, version = spec.alias
    if family and (family not in (AL2023, BOTTLEROCKET) or not version):
        yield "an alias must be al2023@VERSION or bottlerocket@VERSION"


def _usable_kubelet(spec: Ec2Spec, node_class: NodeClass) -> Json:
    """Return the kubelet settings without CEL expressions, and without those that the family cannot take."""
    usable = {
        name: value
        for name, value in spec.kubelet.items()
        if name != "registerWithTaints" and name in _KUBELET_FIELDS.get(spec.family, spec.kubelet)
    }
    if usable.pop("maxPods", None) is not None and node_class.sizing.max_pods is not None:
        usable["maxPods"] = node_class.sizing.max_pods
    for name in usable.keys() & {"kubeReserved", "systemReserved"}:
        usable[name] = {
            resource: str(amount)
            for resource, amount in usable[name].items()
            if f"spec.kubelet.{name}.{resource}" not in node_class.unhonoured
        }
    return usable


def _missing(written: object, kept: object, path: str) -> Iterator[str]:
    if isinstance(written, dict) and isinstance(kept, dict):
        for name, value in written.items():
            yield from _missing(value, kept[name], f"{path}.{name}") if name in kept else [f"{path}.{name}"]
    elif isinstance(written, list) and isinstance(kept, list | tuple):
        for item, kept_item in zip(written, kept, strict=True):
            yield from _missing(item, kept_item, path)
