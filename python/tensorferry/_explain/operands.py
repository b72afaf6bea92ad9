"""The tensors that an expression used, found without running any of it: no call, and no property."""

import ast
import builtins
import inspect
import types
from collections import UserDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from tensorferry import _compat
from tensorferry._explain.source import Frame, describe_line
from tensorferry._live.containers import instance_dict

_UNKNOWN = object()

_FACTORY_NAMES = """arange as_tensor bartlett_window blackman_window empty eye from_numpy full hamming_window
    hann_window linspace logspace ones rand randint randn randperm tensor tril_indices triu_indices zeros
    Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor ByteTensor"""
_FACTORIES = [getattr(torch, name) for name in _FACTORY_NAMES.split()]

# These say something about a tensor without using its values.
_DESCRIPTIONS = {
    "device",
    "dtype",
    "shape",
    "ndim",
    "size",
    "dim",
    "numel",
    "item",
    "tolist",
    "requires_grad",
}


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that went into an operation, or the call that made one."""

    text: str
    device: torch.device
    tensor: torch.Tensor | None = None
    made: str | None = None  # Where a factory was called without a device.
    sent: str | None = None  # Where it was put on its device on purpose.
    variable: str | None = None

    @property
    def is_number(self) -> bool:
        """A CPU tensor without dimensions may meet a tensor anywhere."""
        return self.tensor is not None and self.tensor.is_cpu and self.tensor.dim() == 0


def tensors_in(value: object, text: str, depth: int = 3) -> Iterator[Operand]:
    """The tensor, or those in a batch."""
    if isinstance(value, torch.Tensor):
        yield Operand(text, value.device, value)
    elif depth > 0 and isinstance(value, dict | UserDict):
        for key, item in dict.items(value.data if isinstance(value, UserDict) else value):
            yield from tensors_in(item, f"{text}[{key!r}]" if isinstance(key, str | int) else text, depth - 1)
    elif depth > 0 and isinstance(value, list | tuple):
        for index, item in enumerate(value[:10_000]):
            yield from tensors_in(item, f"{text}[{index}]", depth - 1)
    elif depth > 0 and (
        isinstance(value, torch.distributions.Distribution | types.SimpleNamespace)
        or hasattr(type(value), "__dataclass_fields__")
    ):
        for name, item in instance_dict(value).items():
            yield from tensors_in(item, f"{text}.{name}", depth - 1)


class Reader:
    """Reads expressions with the values that a frame's variables have now."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def operands(self, node: ast.AST | None) -> list[Operand]:
        """Those of the operation itself, which for a call are its object and its arguments."""
        if isinstance(node, ast.Call):
            receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            parts = [part for part in receiver if not isinstance(self._value(part), nn.Module)]
            parts += [*node.args, *(keyword.value for keyword in node.keywords)]
            return [operand for part in parts for operand in self.sources(part)]
        return (
            [operand for part in ast.iter_child_nodes(node) for operand in self.sources(part)] if node else []
        )

    def sources(self, node: ast.AST) -> list[Operand]:
        """What decides the device of an expression's value."""
        value = self._value(node)
        if value is not _UNKNOWN:
            variable = node.id if isinstance(node, ast.Name) else None
            return [replace(operand, variable=variable) for operand in tensors_in(value, ast.unparse(node))]
        if isinstance(node, ast.Attribute):
            return [] if node.attr in _DESCRIPTIONS else self.sources(node.value)
        if isinstance(node, ast.Subscript):
            return self.sources(node.value) if isinstance(node.ctx, ast.Load) else self.operands(node)
        if isinstance(node, ast.Call):
            return self._call_sources(node)
        if isinstance(node, ast.IfExp):
            return self.sources(node.body) + self.sources(node.orelse)
        return [] if isinstance(node, ast.Lambda | ast.comprehension) else self.operands(node)

    def _call_sources(self, call: ast.Call) -> list[Operand]:
        function, text = self._value(call.func), ast.unparse(call)
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        where = describe_line(self._frame.code, call.lineno)
        named = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
        if method in _DESCRIPTIONS or function in (len, int, float, range):
            return []
        if method in ("cpu", "cuda") and function is _UNKNOWN:
            return [Operand(text, torch.device(method), sent=where)]
        if named or method in ("to", "type_as"):
            targets = [self._device(part) for part in named or call.args]
            if device := next((target for target in targets if isinstance(target, torch.device)), None):
                return [Operand(text, device, sent=where)]
            if _UNKNOWN in targets:
                return []
        if any(function is factory for factory in _FACTORIES):
            return [Operand(text, torch.empty(0).device, made=where)]
        if isinstance(function, nn.Module) and (weight := next(function.parameters(), None)) is not None:
            return [Operand(text, weight.device)]
        return self.operands(call)

    def _device(self, node: ast.expr) -> object:
        """The device that an argument of `to` names, None if it is something else, or _UNKNOWN."""
        describes = isinstance(node, ast.Attribute) and isinstance(self._value(node.value), torch.Tensor)
        if isinstance(node, ast.Attribute) and describes and node.attr == "dtype":
            return None
        value = self._value(node.value if isinstance(node, ast.Attribute) and describes else node)
        if isinstance(value, torch.Tensor):
            return value.device
        return (
            torch.device(value)
            if isinstance(value, str | torch.device)
            else value
            if value is _UNKNOWN
            else None
        )

    def _value(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Constant):
            return node.value
        if (
            isinstance(node, ast.UnaryOp)
            and isinstance(node.op, ast.USub)
            and type(number := self._value(node.operand)) is int
        ):
            return -number
        if isinstance(node, ast.Name):
            scopes = (self._frame.variables, self._frame.frame.f_globals, vars(builtins))
            return next((scope[node.id] for scope in scopes if node.id in scope), _UNKNOWN)
        if isinstance(node, ast.Attribute):
            return _attribute(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return _item(self._value(node.value), self._value(node.slice))
        return _UNKNOWN


def _attribute(obj: Any, name: str) -> Any:
    if obj is _UNKNOWN:
        return _UNKNOWN
    if isinstance(obj, nn.Module):
        for table in _compat.module_tables(obj):
            if name in table:
                return table[name]
    if isinstance(obj, torch.Tensor) and name == "grad" and obj.is_leaf:
        return obj.grad
    if isinstance(obj, tuple) and name in getattr(type(obj), "_fields", ()):
        return getattr(obj, name)
    found = inspect.getattr_static(obj, name, _UNKNOWN)
    if type(found) is types.MemberDescriptorType:
        return getattr(obj, name, _UNKNOWN)
    is_own = name in instance_dict(obj)
    return found if is_own or not hasattr(type(found), "__get__") else _UNKNOWN


def _item(obj: Any, key: Any) -> Any:
    if type(key) not in (int, str):
        return _UNKNOWN
    if isinstance(obj, dict | UserDict):
        return dict.get(obj.data if isinstance(obj, UserDict) else obj, key, _UNKNOWN)
    if type(obj) in (list, tuple, deque) or isinstance(obj, nn.ModuleList | nn.Sequential | nn.ParameterList):
        return obj[key] if type(key) is int and -len(obj) <= key < len(obj) else _UNKNOWN
    return (
        _attribute(obj, key)
        if isinstance(obj, nn.ModuleDict | nn.ParameterDict) and isinstance(key, str)
        else _UNKNOWN
    )
