"""Adds to the engine's errors what only a load through PyTorch's interface needs.

Programs that catch the errors of `torch.load` look for certain phrases in them, to learn which class to allow
or when to try again on the CPU. So an error that stands for one of those ends with the phrase.
"""

from typing import TypeVar

from tensorferry import _core
from tensorferry._errors import DamagedFileError, DeviceError, Error, UnsafeFileError
from tensorferry._torch import host, serialization

_Error = TypeVar("_Error", bound=Error)


def _with_line(error: _Error, line: str) -> _Error:
    return type(error)(error.cause, remedy=f"{error.remedy}\n{line}")


def for_unsafe_file(error: UnsafeFileError, document: _core.Document, trusted: list[str]) -> UnsafeFileError:
    try:
        refused = _core.Loader.prepare(document, "placeholder", trusted, False).placeholder_globals()
    except Error:  # The file is crafted, so allowing a class would not help.
        refused = []
    words = "In PyTorch's words: Weights only load failed."
    if not refused:
        return _with_line(error, words)
    blocked = [pair for pair in refused if serialization.is_blocked(pair[0])]
    module, name = (blocked or refused)[0]
    # The name comes from the file, so it may hold control characters.
    full = f"{module}.{name}".removeprefix("builtins.").encode("unicode_escape").decode()[:200]
    if blocked:
        words += (
            f" It has an unsupported GLOBAL {full} whose module {module} is blocked, even if you allow it."
        )
    else:
        words += (
            f" Unsupported global: GLOBAL {full} was not an allowed global by default, so use "
            f"`torch.serialization.add_safe_globals([{full}])` or `safe_globals` to allowlist it."
        )
    return _with_line(error, words)


def require_devices(wanted: list[str], saved: list[str], file: str) -> None:
    try:
        host.require(wanted, saved, file)
    except DeviceError as error:
        present = host.all_accelerators()
        absent = [tag for tag in wanted if host.is_accelerator(tag) and tag not in present]
        kind = host.device_type((absent or wanted)[0]).upper()
        words = f"In PyTorch's words: Attempting to deserialize object on a {kind} device."
        raise _with_line(error, words) from None


def for_wrong_data(error: DamagedFileError) -> DamagedFileError:
    return _with_line(
        error,
        "If its values were changed in place on purpose, as through a shared mapping, pass verify=False.",
    )


def outdated_checksums(file: str) -> str:
    return (
        f"The values of {file} were not checked. They differ from its checksums, as is expected of a file "
        "that has been mapped with MAP_SHARED. Saving it again renews them."
    )
