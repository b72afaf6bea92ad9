"""Tells a device mismatch by its message. PyTorch's wording differs by operator, backend and version."""

import re

_MISMATCH = re.compile(
    r"\b(on|at|in|have|has|be|expected) (the )?same (type of )?device"
    r"|not on the expected device"
    r"|expected device \S+ but got"
    r"|to (be on|have) device \S+ but (got|found)"
    r"|but expected (it|them) to be on"
    r"|to have \w+ DeviceType, but got"
    r"|object of device type \w+ but got device type"
    r"|assign a gradient (with|located on) device"
    r"|two different devices"
    r"|Placeholder storage has not been allocated",
    re.IGNORECASE,
)

# A convolution has one message for another device and another dtype.
_TYPES = re.compile(r"Input type \((\S+)\) and \w+ type \((\S+)\) should be the same")
_BACKEND = re.compile(r"torch\.(\w+)\.\w+Tensor|([A-Za-z]+?)(?:Float|Half|Double|BFloat16|Byte|Long)Type")

_BAD_GRADIENT = re.compile(
    r"Function (\S+) returned an invalid gradient at index (\d+) - expected device (\S+) but got (\S+)"
)


def is_mismatch(message: str) -> bool:
    if types := _TYPES.search(message):
        return _backend(types[1]) != _backend(types[2])
    return _MISMATCH.search(message) is not None


def _backend(tensor_type: str) -> str:
    """From names such as torch.FloatTensor, torch.cuda.HalfTensor and MPSFloatType."""
    found = _BACKEND.fullmatch(tensor_type)
    return (found[1] or found[2]).lower() if found else "cpu"


def bad_gradient(message: str) -> tuple[str, ...] | None:
    """The backward node, the gradient's number, the device expected and the one found."""
    found = _BAD_GRADIENT.search(message)
    return found.groups() if found else None


def named_devices(message: str) -> set[str]:
    return set(re.findall(r"\b(?:cpu|meta|[a-z]+:\d+)\b", message))
