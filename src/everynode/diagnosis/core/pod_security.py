"""Finds the host access in a pod template that the baseline and restricted Pod Security levels forbid."""

import msgspec
from msgspec import field

from everynode.model.records import ApiStruct
from everynode.model.templates import Template


class _SecurityContext(ApiStruct, frozen=True):
    privileged: bool | None = None


class _ContainerSecurity(ApiStruct, frozen=True):
    security_context: _SecurityContext | None = None


class _SpecSecurity(ApiStruct, frozen=True):
    host_pid: bool | None = field(default=None, name="hostPID")
    host_ipc: bool | None = field(default=None, name="hostIPC")
    containers: tuple[_ContainerSecurity, ...] = ()
    init_containers: tuple[_ContainerSecurity, ...] = ()


class _TemplateSecurity(ApiStruct, frozen=True):
    spec: _SpecSecurity = _SpecSecurity()


def host_access(template: Template) -> list[str]:
    """Return the names of the forbidden host features that the template uses."""
    try:
        spec = msgspec.json.decode(template.raw, type=_TemplateSecurity).spec
    except msgspec.ValidationError:
        spec = _SpecSecurity()  # A field of the wrong type is not evidence of host access.
    contexts = (each.security_context for each in (*spec.init_containers, *spec.containers))
    uses = {
        "hostNetwork": template.requirements.host_network,
        "hostPID": spec.host_pid,
        "hostIPC": spec.host_ipc,
        "hostPath volumes": any(volume.host_path for volume in template.spec().volumes),
        "hostPort": template.requirements.ports,
        "privileged": any(context and context.privileged for context in contexts),
    }
    return [name for name, used in uses.items() if used]
