"""Finds the AMIs that an EC2NodeClass selects: the newest for each architecture and accelerator type."""

from collections.abc import Iterator, Sequence

from everynode.controllers.provisioner.cloud.ec2.api import Aws, filters
from everynode.controllers.provisioner.core.ec2_spec import AL2023, AmiTerm, Ec2Spec, SelectorTerm
from everynode.model.ec2_sizing import ACCELERATOR_COUNT, GPU_COUNT
from everynode.model.node_classes import Ami
from everynode.model.records import Json
from everynode.model.selectors import Requirement
from everynode.model.times import Instant, parse_instant
from everynode.solver.simulated_nodes import ARCH

_ARCHITECTURES = {"x86_64": "amd64", "arm64": "arm64"}
_NO_GPU = Requirement(GPU_COUNT, "DoesNotExist")
_VARIANTS = {
    "standard": (_NO_GPU, Requirement(ACCELERATOR_COUNT, "DoesNotExist")),
    "nvidia": (Requirement(GPU_COUNT, "Exists"),),
    "neuron": (Requirement(ACCELERATOR_COUNT, "Exists"),),
}
_PARAMETERS_PER_CALL = 10

_Requirements = tuple[Requirement, ...]


async def find_images(aws: Aws, spec: Ec2Spec, kubernetes_version: str, now: Instant) -> tuple[Ami, ...]:
    """Return the selected images, newest first. A deprecated one is used only if there is no other."""
    parameters = dict(_alias_parameters(*spec.alias, kubernetes_version))
    parameters |= {term.ssm_parameter: () for term in spec.ami_selector_terms if term.ssm_parameter}
    ids = await _read_parameters(aws, list(parameters))
    described = await _describe(aws, Filters=filters({"image-id": list(ids.values())})) if ids else []
    by_id = {image["ImageId"]: image for image in described}
    found = [(by_id[ids[name]], needs) for name, needs in parameters.items() if ids.get(name) in by_id]
    for term in spec.ami_selector_terms:
        if not (term.alias or term.ssm_parameter):
            images = await _describe(aws, Filters=term_filters(term, "image-id", "name"), **_owners(term))
            found += [(image, ()) for image in images]

    def is_deprecated(image: Json) -> bool:
        return bool(image.get("DeprecationTime")) and parse_instant(image["DeprecationTime"]) <= now

    found.sort(
        key=lambda each: (not is_deprecated(each[0]), each[0].get("CreationDate", ""), each[0]["ImageId"]),
        reverse=True,
    )
    newest: dict[_Requirements, Ami] = {}
    for image, needs in found:
        if (arch := _ARCHITECTURES.get(image.get("Architecture", ""))) and image["State"] == "available":
            requirements = (Requirement(ARCH, "In", (arch,)), *needs)
            newest.setdefault(requirements, Ami(image["ImageId"], image.get("Name", ""), requirements))
    return tuple(newest.values())


def term_filters(term: SelectorTerm, id_filter: str, name_filter: str) -> list[Json]:
    """Return the `Filters` of a Describe call for a selector term. A tag set to `*` need only exist."""
    named = {name: [value] for name, value in ((id_filter, term.id), (name_filter, term.name)) if value}
    tags = [
        {"tag-key": [key]} if value == "*" else {f"tag:{key}": [value]} for key, value in term.tags.items()
    ]
    return [each for values in (named, *tags) for each in filters(values)]


def _owners(term: AmiTerm) -> Json:
    # Anyone can publish an image under any name, so a search by name is limited to trusted owners. Tags are
    # private to the account and IDs are unique, so those searches need no limit.
    owners = [term.owner] if term.owner else ["self", "amazon"] if term.name else []
    return {"Owners": owners} if owners else {}


def _alias_parameters(family: str, version: str, kubernetes: str) -> Iterator[tuple[str, _Requirements]]:
    """Yield the public SSM parameters that hold an alias's images, each with the instances that it is for."""
    for arch in _ARCHITECTURES if family else ():
        if family == AL2023:
            for variant, needs in _VARIANTS.items():
                release = f"amazon-eks-node-al2023-{arch}-{variant}-{kubernetes}-{version}"
                folder = f"/aws/service/eks/optimized-ami/{kubernetes}/amazon-linux-2023/{arch}/{variant}"
                yield f"{folder}/{'recommended' if version == 'latest' else release}/image_id", needs
        else:
            for suffix, needs in (("", (_NO_GPU,)), ("-nvidia", _VARIANTS["nvidia"])):
                folder = f"/aws/service/bottlerocket/aws-k8s-{kubernetes}{suffix}/{arch}"
                yield f"{folder}/{version.removeprefix('v')}/image_id", needs


async def _read_parameters(aws: Aws, names: Sequence[str]) -> dict[str, str]:
    """Return the value of each SSM parameter that exists, under the name or ARN by which it was asked for."""
    values: dict[str, str] = {}
    for start in range(0, len(names), _PARAMETERS_PER_CALL):
        response = await aws.read("ssm.get_parameters", Names=names[start : start + _PARAMETERS_PER_CALL])
        for each in response["Parameters"]:
            spellings = {each.get(key, "") + (each.get("Selector") or "") for key in ("Name", "ARN")}
            values |= dict.fromkeys(spellings.intersection(names), each["Value"])
    return values


async def _describe(aws: Aws, **request: object) -> list[Json]:
    return await aws.items("ec2.describe_images", "Images", IncludeDeprecated=True, **request)
