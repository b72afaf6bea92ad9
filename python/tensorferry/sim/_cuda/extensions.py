"""Keeps compiled CUDA extensions away from simulated tensors.

Launching a kernel without a GPU can fail with no error at all, and leave its output unwritten. So each native
library is examined as it is loaded. Loading always succeeds, since many packages carry kernels that a
program never calls.
"""

import ctypes
import functools
import importlib.machinery
import os
import struct
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tensorferry._imports import when_imported
from tensorferry.sim._cuda.refusals import NotSimulatedError, refusal
from tensorferry.sim._library import library

_DRIVERS = {"libcuda.so": "The CUDA driver", "libnvidia-ml.so": "NVML"}


class _DriverRefusedError(NotSimulatedError, OSError):
    """A program that probes for the driver expects an OSError from a host that has none."""


def has_device_code(path: str) -> bool:
    """True for a 64-bit ELF file that has the section in which nvcc stores code for GPUs."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        header = file.read(64)
        if not header.startswith(b"\x7fELF\x02\x01"):
            return False
        table, entry_size, names_index = struct.unpack_from("<Q10xH2xH", header, 40)
        file.seek(table + entry_size * names_index + 24)
        start, size = struct.unpack("<QQ", file.read(16).ljust(16, b"\0"))
        file.seek(start)
        return b".nv_fatbin\0" in file.read(min(size, 2**20))


def _guarded(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in tree_leaves((args, kwargs))):
            raise NotSimulatedError(
                f"The compiled CUDA extension {module}, in its function {function.__name__},"
            )
        return function(*args, **kwargs)

    return guarded


def _examine_module(module: types.ModuleType) -> None:
    holds_kernels = has_device_code(str(module.__file__))
    library().route_new_operators(holds_kernels)
    for name, value in list(vars(module).items()) if holds_kernels else ():
        if isinstance(value, types.BuiltinFunctionType):
            setattr(module, name, _guarded(value, module.__name__))


def _refuse_to_build(cpp_extension: Any) -> None:
    compile_and_load = cpp_extension._jit_compile

    @functools.wraps(compile_and_load)
    def checked(name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(cpp_extension._is_cuda_file, [sources] if isinstance(sources, str) else sources)):
            raise NotSimulatedError(f"The compiled CUDA extension {name}")
        return compile_and_load(name, sources, *args, **kwargs)

    cpp_extension._jit_compile = checked


def install() -> None:
    # Unless it is told not to, transformers downloads compiled kernels for every model that is on a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    loader: Any = importlib.machinery.ExtensionFileLoader
    foreign: Any = ctypes.CDLL
    execute, open_library, find_function = loader.exec_module, foreign.__init__, foreign.__getitem__

    def exec_module(self: Any, module: types.ModuleType) -> None:
        execute(self, module)
        _examine_module(module)

    def __init__(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        path = os.fsdecode(name or "")
        for prefix, what in _DRIVERS.items():
            if os.path.basename(path).startswith(prefix):
                raise _DriverRefusedError(what)
        open_library(self, name, *args, **kwargs)
        self._has_device_code = has_device_code(path)
        library().route_new_operators(self._has_device_code)

    def __getitem__(self: Any, name: Any) -> Any:
        function = find_function(self, name)
        # Such a function takes addresses, so there is no telling whether they are a device's.
        if vars(self).get("_has_device_code"):
            return refusal(f"The compiled CUDA library {self._name}, in its function {name},")
        return function

    loader.exec_module, foreign.__init__, foreign.__getitem__ = exec_module, __init__, __getitem__
    for name, module in list(sys.modules.items()):
        # Lazy modules compute their attributes, so only what is stored is read.
        is_native = isinstance(module, types.ModuleType) and isinstance(
            vars(module).get("__loader__"), loader
        )
        if is_native and not name.startswith("torch."):
            _examine_module(module)
    when_imported("torch.utils.cpp_extension", _refuse_to_build)
