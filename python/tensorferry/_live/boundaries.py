"""What an object merely refers to, and so is neither moved nor audited."""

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

_SURROUNDINGS = (data.DataLoader, data.Dataset, data.Sampler, logging.Logger, logging.Handler)

# Told by name, so that no framework has to be imported and a user's own Trainer counts too.
_SURROUNDING_SUFFIXES = ("Trainer", "Logger", "DataModule", "DataLoader", "Dataset", "SummaryWriter")
_SURROUNDING_NAMES = ("Fabric", "Accelerator", "DeviceMesh")

# Compilers keep caches and example inputs that belong to no model.
_MACHINERY = (
    *compat.COMPILER_PACKAGES,
    "torch.fx",
    "torch.jit",
    "torch.utils.hooks",
    "tensorferry._live",  # Above all the list of hooks: a module does not own what they close over.
)


def is_never_entered(cls: type) -> bool:
    if issubclass(cls, torch.nn.Module | torch.Tensor):
        return False
    return issubclass(cls, _NEVER_ENTERED) or str(cls.__module__).startswith(_MACHINERY)


def is_surrounding(cls: type) -> bool:
    """True for what stands around a model. It is entered only if it is itself the object asked about."""
    if issubclass(cls, torch.nn.Module | torch.Tensor):
        return False
    names = [base.__name__ for base in cls.__mro__]
    by_name = any(name.endswith(_SURROUNDING_SUFFIXES) or name in _SURROUNDING_NAMES for name in names)
    return by_name or issubclass(cls, _SURROUNDINGS)


def is_shared_function(function: object) -> bool:
    """True for a function that belongs to a module or a class, and was not made at run time."""
    if type(function) is not types.FunctionType:
        return False
    name = function.__code__.co_qualname
    machinery = str(function.__globals__.get("__name__")).startswith(_MACHINERY)
    return machinery or not ("<locals>" in name or name.endswith("<lambda>"))
