"""The ways in which a request to the API server can fail."""

import msgspec

from everynode.errors import CannotRun
from everynode.model.records import ApiStruct, Encoded


class RequestFailed(CannotRun):
    """The base class of request failures. If it is not caught, the command ends with its message."""


class Unreachable(RequestFailed):
    """The API server gave no answer. A write may or may not have taken effect."""


class Withheld(RequestFailed):
    """The request was not sent, because the caller's `gate` returned False. Nothing was changed."""


class _StatusCause(ApiStruct, frozen=True):
    reason: str = ""
    field: str = ""


class _Details(ApiStruct, frozen=True):
    causes: tuple[_StatusCause, ...] | None = None


class _ErrorStatus(ApiStruct, frozen=True):
    code: int = 0
    reason: str = ""
    message: str = ""
    details: _Details | None = None


class ApiError(RequestFailed):
    """The API server answered with an error. `message` is the server's own text."""

    def __init__(self, code: int, body: Encoded, request: str, retry_after: float | None = None) -> None:
        try:
            status = msgspec.json.decode(body, type=_ErrorStatus)
        except (msgspec.MsgspecError, ValueError):
            # Load balancers and proxies answer in text or HTML.
            status = _ErrorStatus(message=" ".join(bytes(body)[:200].decode(errors="replace").split()))
        causes = (status.details.causes if status.details else None) or ()
        self.code = code or status.code
        self.reason = status.reason
        self.message = status.message or f"HTTP {self.code}"
        self.causes = tuple(cause.reason for cause in causes)
        self.fields = tuple(cause.field for cause in causes if cause.field)
        self.retry_after = retry_after
        advice = " (the server does not accept these credentials)" if self.code == 401 else ""
        super().__init__(f"{request} failed with {self.code}: {self.message}{advice}")
