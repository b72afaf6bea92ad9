"""Replaces PyTorch's private functions, which have no types."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

private: Any = torch


def binding(name: str) -> Callable[[Function], Function]:
    """Puts the decorated function in the place of `torch._C.NAME`, which a build without CUDA lacks."""

    def replace(function: Function) -> Function:
        setattr(torch._C, name, function)
        return function

    return replace


def answer(value: object) -> Callable[..., Any]:
    """Returns a function that takes any arguments and returns `value`."""
    return lambda *args, **kwargs: value
