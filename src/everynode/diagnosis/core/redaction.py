"""Hides a workload's environment values in quoted messages, because webhooks and kubelets may echo them."""

from functools import lru_cache
from typing import Protocol

import msgspec

from everynode.diagnosis.core.wording import quoted
from everynode.model.records import ApiStruct
from everynode.model.templates import Template

_SHORTEST_SECRET = 6
"""Shorter values are not hidden, because ones such as `true` or `8080` occur in ordinary text."""


class HasTemplate(Protocol):
    """A workload of any kind."""

    @property
    def key(self) -> str: ...

    @property
    def template(self) -> Template: ...


class _Variable(ApiStruct, frozen=True):
    value: object = None


class _ContainerEnv(ApiStruct, frozen=True):
    env: tuple[_Variable, ...] | None = None


class _SpecEnv(ApiStruct, frozen=True):
    containers: tuple[_ContainerEnv, ...] = ()
    init_containers: tuple[_ContainerEnv, ...] = ()


class _TemplateEnv(ApiStruct, frozen=True):
    spec: _SpecEnv = _SpecEnv()


def redact_env(message: str, about: HasTemplate) -> str:
    """Return the message on one line, with the workload's literal environment values replaced.

    A value is kept if it is part of the workload's name, service account, priority class or images.
    """
    requirements = about.template.requirements
    names = " ".join(
        (about.key, requirements.service_account, requirements.priority_class, *requirements.images)
    )
    for value in _environment_values(about.template):
        if value not in names:
            message = message.replace(value, "[hidden]")
    return quoted(message)


@lru_cache(maxsize=256)
def _environment_values(template: Template) -> list[str]:
    """Return the template's literal environment values, longest first, because one may contain another."""
    try:
        spec = msgspec.json.decode(template.raw, type=_TemplateEnv).spec
    except msgspec.ValidationError:
        return []
    values = {str(each.value) for c in (*spec.containers, *spec.init_containers) for each in c.env or ()}
    return sorted((value for value in values if len(value) >= _SHORTEST_SECRET), key=len, reverse=True)
