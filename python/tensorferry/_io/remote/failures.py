"""Says what a client's exception means: a missing file, a refusal, or a passing outage.

Each client wraps its failures differently, and fsspec reports any failure over HTTP as a missing file. So the
whole chain of causes is examined, and an HTTP status in it decides. No client is imported, since each is
optional.
"""

import contextlib
import email.utils
import errno
import os
import re
import socket
import ssl
import time
from collections.abc import Iterator, Mapping

from tensorferry import _core
from tensorferry._errors import Error

# A user's name is kept if it has no password, except over HTTP, where it is often a token.
_SECRETS = re.compile(
    r"(?<=://)[^/?:]*:[^/?]*@|(?:(?<=http://)|(?<=https://))[^/?]*@|\?(?:(?!::)[^\s'\"])*", re.IGNORECASE
)

_PASSING_STATUSES = {408, 425, 429, *range(500, 600)} - {501, 505, 507}
_PASSING_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, socket.EAI_AGAIN}
_PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "EOFError"),  # Python's. requests and botocore have the first too.
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("TransportError", "Timeout", "ChunkedEncodingError"),  # httpx and requests
    *("HTTPClientError", "IncompleteReadError"),  # botocore
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
    *("error_temp", "NoValidConnectionsError"),  # ftplib and paramiko
}
_LASTING_CLASSES = {"SSLCertVerificationError", "OfflineModeIsEnabled", "UnsupportedProtocol"}


def without_secrets(text: str) -> str:
    return _SECRETS.sub("", text)


class Replaced(Exception):
    """A request has met another version of the file than the earlier ones did."""


def replaced_error(name: str) -> Error:
    return Error(f"{printable(name)} was replaced or removed while it was read.", remedy="Load it again.")


def printable(text: str) -> str:
    return _core.escaped(text)


class Failure(Exception):
    """Wraps what a client raised, which sets it apart from what a signal handler or a callback raises."""

    def __init__(self, error: Exception) -> None:
        super().__init__()
        self.error = error
        self._chain = list(_causes(error))
        responses = (response for cause in self._chain if (response := _response(cause)))
        first = next(responses, None)
        self.status = first[0] if first else None
        self._headers: Mapping[str, str] = first[1] if first else {}

    @property
    def is_passing(self) -> bool:
        if self.status is not None:
            return self.status in _PASSING_STATUSES
        classes = {cls.__name__ for cause in self._chain for cls in type(cause).__mro__}
        system_errors = [cause for cause in self._chain if isinstance(cause, OSError)]
        if classes & _LASTING_CLASSES or any(cause.errno == socket.EAI_NONAME for cause in system_errors):
            return False
        return bool(classes & _PASSING_CLASSES) or any(
            # paramiko has no other sign of a connection that was dropped while it was idle.
            cause.errno in _PASSING_ERRNOS or cause.args == ("Socket is closed",)
            for cause in system_errors
        )

    def is_missing(self, path: str) -> bool:
        """Returns True only if the server has said that there is no such file."""
        if self.status is not None:
            return self.status in (404, 410)
        if not isinstance(self.error, FileNotFoundError) or self.is_passing:
            return False
        if any(type(cause).__module__.startswith(("aiohttp", "ssl")) for cause in self._chain):
            return False
        # What is missing may be a local file that the client needs, such as a key.
        other = self.error.filename
        return not isinstance(other, str) or other.strip("/") in path or not os.path.isabs(other)

    @property
    def retry_after(self) -> float:
        """Returns the seconds that the server has asked to be left alone, which may be given as a date."""
        value = {key.lower(): value for key, value in self._headers.items()}.get("retry-after", "").strip()
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
            return float(value)
        with contextlib.suppress(ValueError, OverflowError):
            if date := email.utils.parsedate_tz(value):
                return max(email.utils.mktime_tz(date) - time.time(), 0)
        return 0

    def as_os_error(self, action: str, name: str, path: str) -> OSError:
        cause = self.error.__cause__ or self.error
        detail = f"{type(cause).__name__}: {' '.join(str(cause).split())}".removesuffix(": ")
        code, remedy = errno.EIO, "Check the connection and the credentials, then try again."
        if self.is_missing(path):
            code, remedy = errno.ENOENT, "Check the URL, and that its bucket or folder exists."
        elif self.status in (401, 403) or isinstance(self.error, PermissionError):
            code = errno.EACCES
            remedy = "Check the credentials, and what they allow. Some servers answer so to a wrong name too."
        elif isinstance(self.error, NotImplementedError):
            code, detail, remedy = errno.ENOTSUP, "its file system does not support that", "Use another one."
        else:
            if self.is_passing:
                wait = f"in {self.retry_after:.0f} s, as it asks" if self.retry_after else "later"
                remedy = f"The server is busy or out of reach. Try again {wait}."
            if isinstance(self.error, OSError) and not any(isinstance(c, ssl.SSLError) for c in self._chain):
                own = self.error.errno
                code = own if isinstance(own, int) and own > errno.ENOENT else code
        message = f"Cannot {action} {printable(name)} ({printable(without_secrets(detail))})."
        return OSError(code, f"{message}\n  {remedy}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _response(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """Returns the status and the headers of the HTTP response that an exception stands for."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        facts = response.get("ResponseMetadata", {})
        status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders")
    elif hasattr(response, "status_code"):  # requests, httpx and Azure
        status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
    else:  # aiohttp has a `status`, and gcsfs and urllib have a `code`.
        status = getattr(error, "status" if hasattr(error, "status") else "code", None)
        headers = getattr(error, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and 400 <= status < 600 else None
