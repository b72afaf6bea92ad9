"""Looks up names, attributes and items without running any call, property or overloaded operator."""

import ast
import builtins
import inspect
import types
from collections import UserDict, deque
from typing import Any

import torch
from torch import nn

from tensorferry._explain.source import Frame
from tensorferry._live.containers import instance_dict
from tensorferry._torch import compat

UNKNOWN: Any = object()


def is_a(value: object, kind: Any) -> bool:
    """Works like `isinstance`, but does not run a proxy's `__class__` property."""
    return issubclass(type(value), kind)


def is_module(value: Any) -> bool:
    return is_a(value, nn.Module) and compat.is_initialised(value)


def weights_of(module: Any) -> list[torch.Tensor]:
    """Returns a module's parameters without calling `parameters()`, which a subclass may override."""
    weights, pending, seen = [], [module], set()
    while pending:
        if is_module(inner := pending.pop()) and id(inner) not in seen:
            seen.add(id(inner))
            parameters, _, children = compat.module_tables(inner)
            weights += [weight for _, weight in parameters.items() if weight is not None]
            pending += [child for _, child in children.items()][::-1]
    return weights


def value_of(node: ast.AST | None, frame: Frame) -> Any:
    """Evaluates a node with the frame's current variables. Returns UNKNOWN if that would run code."""
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), operand) if type(number := value_of(operand, frame)) is int:
            return -number
        case ast.Name(name):
            scopes = (frame.variables, frame.frame.f_globals, vars(builtins))
            return next((scope[name] for scope in scopes if name in scope), UNKNOWN)
        case ast.Attribute(owner, name):
            return _attribute(value_of(owner, frame), name)
        case ast.Subscript(owner, key):
            return _item(value_of(owner, frame), value_of(key, frame))
    return UNKNOWN


def entries(value: Any) -> dict[Any, Any] | None:
    """Returns the dict that holds the items of a dict or a UserDict, and None for anything else."""
    if is_a(value, UserDict):
        value = instance_dict(value).get("data")
    return value if is_a(value, dict) else None


def elements(value: Any) -> list[Any] | None:
    bases: tuple[Any, ...] = (list, tuple, deque)
    return next((list(base.__iter__(value)) for base in bases if is_a(value, base)), None)


def _attribute(obj: Any, name: str) -> Any:
    if obj is UNKNOWN:
        return UNKNOWN
    for table in compat.module_tables(obj) if is_module(obj) else ():
        if name in table:
            return table[name]
    if is_a(obj, torch.Tensor) and name == "grad" and obj.is_leaf:
        return obj.grad
    if is_a(obj, tuple) and name in (fields := getattr(type(obj), "_fields", ())):
        return tuple.__getitem__(obj, fields.index(name))
    found = inspect.getattr_static(obj, name, UNKNOWN)
    if type(found) is types.MemberDescriptorType and not is_a(obj, type):
        try:
            return found.__get__(obj)
        except AttributeError:
            return UNKNOWN
    is_own = dict.get(instance_dict(obj), name, UNKNOWN) is found
    return found if is_own or not hasattr(type(found), "__get__") else UNKNOWN


def _item(obj: Any, key: Any) -> Any:
    if type(key) not in (int, str):
        return UNKNOWN
    if (mapping := entries(obj)) is not None:
        return dict.get(mapping, key, UNKNOWN)
    if is_a(obj, nn.ModuleDict | nn.ParameterDict | nn.ParameterList):
        return _attribute(obj, str(key))
    is_layers = is_a(obj, nn.ModuleList | nn.Sequential)
    items = list(compat.module_tables(obj)[2].values()) if is_layers else elements(obj) or []
    return items[key] if type(key) is int and -len(items) <= key < len(items) else UNKNOWN
