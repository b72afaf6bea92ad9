"""Finds the values that a comprehension's variables had when it raised.

From Python 3.12 on, a comprehension runs in its function's frame, and an error takes its variables with it.
So its loops are read again, without running any code, up to the first round whose operands mix devices.
"""

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from tensorferry._explain.operands import ExpressionReader, devices_of, without_cpu_scalars
from tensorferry._explain.source import Frame
from tensorferry._explain.values import UNKNOWN, elements, entries, is_a, is_module, value_of, weights_of
from tensorferry._torch import compat

_MAX_ROUNDS = 10_000


def restore_variables(frame: Frame) -> None:
    """Adds the variables to the frame's, if a round can be found. They hide the function's own either way."""
    loops = frame.inlined_loops
    for loop in loops:
        _assign(loop.target, UNKNOWN, frame)
    # Which rounds a condition has let through is not known.
    if not loops or any(loop.ifs for loop in loops):
        return
    for _ in itertools.islice(_rounds(loops, frame), _MAX_ROUNDS):
        if len(devices_of(without_cpu_scalars(ExpressionReader(frame).operands()))) > 1:
            return
    for loop in loops:
        _assign(loop.target, UNKNOWN, frame)


def _rounds(loops: list[ast.comprehension], frame: Frame) -> Iterator[None]:
    for item in _items(loops[0].iter, frame) or ():
        _assign(loops[0].target, item, frame)
        yield from _rounds(loops[1:], frame) if loops[1:] else [None]


def _assign(target: ast.expr, value: object, frame: Frame) -> None:
    if isinstance(target, ast.Name):
        frame.variables[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        parts = elements(value) or []
        for index, part in enumerate(target.elts):
            _assign(part, parts[index] if len(parts) == len(target.elts) else UNKNOWN, frame)


def _items(node: ast.expr, frame: Frame) -> list[Any] | None:
    """Returns what a loop over the expression goes through, or None if only running code would tell."""
    match node:
        case ast.Call(function, parts) if value_of(function, frame) is zip:
            columns = [_items(part, frame) for part in parts]
            rows = zip(*(itertools.repeat(UNKNOWN) if c is None else c for c in columns), strict=False)
            return list(rows) if any(columns) else None
        case ast.Call(function, [part], []) if value_of(function, frame) is enumerate:
            return list(enumerate(_items(part, frame) or ())) or None
        case ast.Call(ast.Attribute(owner, "parameters"), [], []) if is_module(
            model := value_of(owner, frame)
        ):
            return list({id(weight): weight for weight in weights_of(model)}.values())
        case ast.Call(ast.Attribute(owner, "keys" | "values" | "items" as view), [], []):
            mapping = entries(value_of(owner, frame))
            return None if mapping is None else list(getattr(dict, view)(mapping))
    value = value_of(node, frame)
    if is_a(value, nn.ModuleList | nn.Sequential):
        return list(compat.module_tables(value)[2].values())
    return elements(value) if (mapping := entries(value)) is None else list(dict.keys(mapping))
