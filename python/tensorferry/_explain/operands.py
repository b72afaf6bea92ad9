"""Finds the tensors that an expression used, without running any of it."""

import ast
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorferry._explain.source import Frame, describe_line, root_variable, shortened
from tensorferry._explain.values import UNKNOWN, elements, entries, is_a, is_module, value_of, weights_of
from tensorferry._live.containers import instance_dict
from tensorferry._live.conversion import storage_id, views_a_storage

_FACTORY_NAMES = """arange as_tensor bartlett_window blackman_window empty eye from_numpy full hamming_window
    hann_window linspace logspace ones rand randint randn randperm tensor tril_indices triu_indices zeros
    Tensor FloatTensor DoubleTensor LongTensor IntTensor BoolTensor ByteTensor"""
_FACTORIES = {id(getattr(torch, name)) for name in _FACTORY_NAMES.split()}

# These attributes and functions return a fact about a tensor, so its device does not affect the result.
_METADATA_ATTRIBUTES = {"device", "dtype", "shape", "ndim", "size", "dim", "numel", "item", "tolist"}
_METADATA_FUNCTIONS = {id(function) for function in (len, int, float, bool, range)}
# These methods use only the shape of their argument.
_SHAPED_LIKE = {"expand_as", "view_as", "reshape_as"}

_LONGEST_NAME = 60
_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor that went into an operation, or the call that made one."""

    text: str
    device: torch.device
    tensor: torch.Tensor | None = None
    variable: str | None = None  # The variable that `text` starts with.
    # The text of the argument that was computed from this tensor, or None if this tensor is the argument.
    within: str | None = None
    created_at: str | None = None  # The source line on which a factory made it without a `device`.
    placed_at: str | None = None  # The source line that explicitly put it on its device.
    weight: torch.Tensor | None = None  # A weight of the layer that produced it.
    guessed: bool = False  # True if it went through code that may have moved it, or may not have used it.

    @property
    def is_cpu_scalar(self) -> bool:
        """True for a 0-dimensional CPU tensor, which PyTorch accepts beside tensors on any device."""
        return self.tensor is not None and self.device == _CPU and self.tensor.dim() == 0

    def shares_memory(self, other: "Operand") -> bool:
        a, b = self.tensor, other.tensor
        if a is None or b is None:
            return False
        return a is b or (views_a_storage(a) and views_a_storage(b) and storage_id(a) == storage_id(b))


def devices_of(operands: Iterable[Operand]) -> list[torch.device]:
    return list(dict.fromkeys(operand.device for operand in operands))


def without_cpu_scalars(operands: list[Operand]) -> list[Operand]:
    """Drops the CPU scalars, unless the remaining operands are all on one device."""
    rest = [operand for operand in operands if not operand.is_cpu_scalar]
    return rest if len(devices_of(rest)) > 1 else operands


def tensors_in(value: Any, text: str, depth: int = 4) -> Iterator[Operand]:
    """Yields `value` if it is a tensor, or else the tensors nested in it, as in a batch."""
    if is_a(value, torch.Tensor):
        yield Operand(text, value.device, value)
    elif depth > 0:
        for suffix, item in _parts(value):
            yield from tensors_in(item, text + suffix, depth - 1)


def _parts(value: Any) -> Iterable[tuple[str, object]]:
    if (mapping := entries(value)) is not None:
        items = dict.items(mapping)
        return ((f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in items)
    if (sequence := elements(value)) is not None:
        return ((f"[{index}]", item) for index, item in enumerate(sequence[:10_000]))
    is_record = is_a(value, torch.distributions.Distribution | types.SimpleNamespace)
    if is_record or (hasattr(type(value), "__dataclass_fields__") and not is_module(value)):
        return ((f".{name}", item) for name, item in instance_dict(value).items())
    return ()


def text_of(node: ast.AST) -> str:
    return shortened(ast.unparse(node), _LONGEST_NAME)


def _guessed(operands: list[Operand]) -> list[Operand]:
    return [replace(operand, guessed=True) for operand in operands]


class ExpressionReader:
    """Finds the operands of expressions, using the current values of a frame's variables."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def operands(self) -> list[Operand]:
        """Returns the operands of the operation at which the frame stopped."""
        if self._frame.expression is None:
            return _guessed([found for name in self._frame.loaded_names() for found in self.sources(name)])
        operands = []
        for part in self._arguments(self._frame.expression):
            is_plain = self._value(part) is not UNKNOWN
            operands += [
                found if is_plain or found.text == text_of(part) else replace(found, within=text_of(part))
                for found in self.sources(part)
            ]
        return operands

    def arguments(self) -> list[tuple[str, object]]:
        """Returns the text and the value of each argument of the failing operation, where that is known."""
        parts = self._arguments(self._frame.expression) if self._frame.expression else []
        return [(text_of(part), value) for part in parts if (value := self._value(part)) is not UNKNOWN]

    def unknown_calls(self) -> list[str]:
        """Returns the text of each argument that a call has computed from no tensor that can be seen."""
        parts = self._arguments(self._frame.expression) if self._frame.expression else []
        return [text_of(part) for part in parts if not self.sources(part) and self._has_a_call(part)]

    def _has_a_call(self, node: ast.AST) -> bool:
        functions = (inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call))
        return any(
            getattr(function, "attr", "") not in _METADATA_ATTRIBUTES
            and id(self._value(function)) not in _METADATA_FUNCTIONS
            for function in functions
        )

    def sources(self, node: ast.AST) -> list[Operand]:
        """Returns the tensors and calls that decide the device of an expression's value."""
        if (value := self._value(node)) is not UNKNOWN:
            return [
                replace(found, variable=root_variable(node)) for found in tensors_in(value, text_of(node))
            ]
        match node:
            case ast.Attribute(_, name) if name in _METADATA_ATTRIBUTES:
                return []
            case ast.Attribute(owner) | ast.Subscript(owner):
                found = self.sources(owner)
                return found if len(found) == 1 else _guessed(found)
            case ast.Call():
                return self._call_sources(node)
            case ast.IfExp(_, body, orelse):
                return _guessed(self.sources(body) + self.sources(orelse))
            case ast.ListComp() | ast.GeneratorExp():
                loops = [loop.iter for loop in node.generators]
                return _guessed([found for part in (node.elt, *loops) for found in self.sources(part)])
            case ast.Lambda():
                return []
        return self._combined(node)

    def _combined(self, node: ast.AST) -> list[Operand]:
        """Returns the sources of a subexpression that did not raise.

        If it mixed CPU and accelerator operands, its result is on the accelerator, so the CPU ones are
        dropped.
        """
        found = [operand for part in self._arguments(node) for operand in self.sources(part)]
        if isinstance(node, ast.List | ast.Tuple | ast.Dict):
            return found
        return [operand for operand in found if operand.device != _CPU] or found

    def _arguments(self, node: ast.AST) -> list[ast.AST]:
        match node:
            case ast.Call(function, arguments, keywords):
                receiver = [function.value] if isinstance(function, ast.Attribute) else []
                unpacked = [part.value if isinstance(part, ast.Starred) else part for part in arguments]
                parts = [*receiver, *unpacked, *(keyword.value for keyword in keywords)]
                return [item for part in parts for item in _listed(part)]
            case ast.Assign([ast.Subscript(target, index), *_], value):
                # CPU indices can index a tensor on any device.
                counts = any(found.device != _CPU for found in self.sources(index))
                return [target, *([index] if counts else []), value]
        return list(ast.iter_child_nodes(node))

    def _call_sources(self, call: ast.Call) -> list[Operand]:
        function, text = self._value(call.func), text_of(call)
        method = call.func.attr if isinstance(call.func, ast.Attribute) else ""
        if method in _METADATA_ATTRIBUTES or id(function) in _METADATA_FUNCTIONS:
            return []
        if method in _SHAPED_LIKE or method.startswith("new_"):
            plain = not any(keyword.arg == "device" for keyword in call.keywords)
            if plain and isinstance(call.func, ast.Attribute):
                return self.sources(call.func.value)
        where = describe_line(self._frame.code, call.lineno)
        if (target := self._target(call, method)) is not None:
            return [] if target is UNKNOWN else [Operand(text, target, placed_at=where)]
        if id(function) in _FACTORIES:
            return self._factory_sources(call, method, where)
        if is_module(function) and (weights := weights_of(function)):
            first = next(weight for weight in weights if weight.device == weights[-1].device)
            return [Operand(text, first.device, weight=first)]
        is_torch_op = hasattr(torch.Tensor, method) or hasattr(torch, method)
        is_torch_op = is_torch_op or hasattr(torch.nn.functional, method)
        return self._combined(call) if is_torch_op else _guessed(self._combined(call))

    def _factory_sources(self, call: ast.Call, name: str, where: str) -> list[Operand]:
        if any(keyword.arg is None for keyword in call.keywords):  # `**options` may include a device.
            return []
        copied = self.sources(call.args[0]) if name in ("tensor", "as_tensor") and call.args else []
        return copied or [Operand(text_of(call), torch.get_default_device(), created_at=where)]

    def _target(self, call: ast.Call, method: str) -> Any:
        """Returns the device that the call asks for, None if it asks for none, or UNKNOWN."""
        if method == "cpu":
            return _CPU
        if method == "cuda":
            index = self._value(call.args[0]) if call.args else None
            if index is None and torch.cuda.is_available():
                index = torch.cuda.current_device()
            return torch.device("cuda", index) if type(index) is int else UNKNOWN
        named = [keyword.value for keyword in call.keywords if keyword.arg == "device"]
        given = named or (call.args[:1] if method in ("to", "type_as") else [])
        return self._device(given[0]) if given else None

    def _device(self, node: ast.expr) -> Any:
        value = self._value(node)
        if isinstance(node, ast.Attribute) and value is UNKNOWN:
            if node.attr == "dtype":
                return None
            owner = self._value(node.value)
            value = owner if node.attr == "device" and is_a(owner, torch.Tensor) else UNKNOWN
        if is_a(value, torch.Tensor):
            return value.device
        if type(value) in (str, torch.device):
            device = torch.device(value)
            return device if device.index is not None or device.type in ("cpu", "meta") else UNKNOWN
        return None if value is None or type(value) is torch.dtype else UNKNOWN

    def _value(self, node: ast.AST) -> Any:
        return value_of(node, self._frame)


def _listed(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.List | ast.Tuple) else [node]
