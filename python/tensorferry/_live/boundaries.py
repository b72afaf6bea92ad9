"""Decides where a walk stops. An object does not own all that it refers to, such as its class or a logger."""

import enum
import logging
import threading
import types
import weakref

import torch
from torch.utils import data

from tensorferry._torch import compat

_NEVER_ENTERED = (
    *(type, types.ModuleType, enum.Enum, BaseException, threading.Thread),
    *(types.FrameType, types.TracebackType, types.CodeType, types.BuiltinFunctionType),
    *(weakref.ref, weakref.ProxyType, weakref.CallableProxyType, weakref.WeakSet),
    *(weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
    *(type(None), bool, int, float, complex, str, bytes, bytearray, range),
    *(torch.dtype, torch.device, torch.Size, torch.Generator),
)

_INFRASTRUCTURE = (data.DataLoader, data.Dataset, data.Sampler, logging.Logger, logging.Handler)

# These are recognised by name, so that no framework has to be imported and a user's own Trainer counts too.
_INFRASTRUCTURE_SUFFIXES = ("Trainer", "Logger", "DataModule", "DataLoader", "Dataset", "SummaryWriter")
_INFRASTRUCTURE_NAMES = ("Fabric", "Accelerator", "DeviceMesh")

# Compilers keep caches and example inputs that belong to no model.
_INTERNAL_PACKAGES = (
    *compat.COMPILER_PACKAGES,
    "torch.fx",
    "torch.jit",
    "torch.distributed.fsdp",  # FSDP keeps its own records of a module's parameters.
    "torch.utils.hooks",
    "tensorferry._live",  # This covers the list of move hooks, whose closures a module does not own.
)


def is_never_entered(cls: type) -> bool:
    if issubclass(cls, torch.nn.Module | torch.Tensor):
        return False
    return issubclass(cls, _NEVER_ENTERED) or str(cls.__module__).startswith(_INTERNAL_PACKAGES)


def is_infrastructure(cls: type) -> bool:
    """True for trainers, data loaders, loggers and the like. A walk enters one only if it is a root."""
    if issubclass(cls, torch.nn.Module | torch.Tensor):
        return False
    names = [base.__name__ for base in cls.__mro__]
    by_name = any(name.endswith(_INFRASTRUCTURE_SUFFIXES) or name in _INFRASTRUCTURE_NAMES for name in names)
    return by_name or issubclass(cls, _INFRASTRUCTURE)


def is_shared_function(function: object) -> bool:
    """True for a function that a Python module or a class defines, as opposed to a closure or a lambda."""
    if type(function) is not types.FunctionType:
        return False
    name = function.__code__.co_qualname
    is_internal = str(function.__globals__.get("__name__")).startswith(_INTERNAL_PACKAGES)
    return is_internal or not ("<locals>" in name or name.endswith("<lambda>"))
