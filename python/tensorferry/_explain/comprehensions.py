"""Finds the values that a comprehension's variables had when it raised.

From Python 3.12 on, a comprehension runs in its function's frame, and an error takes its variables with it. A
module that it called still has its arguments. Otherwise its loops are read again, without running any code,
to find the round that failed. Where that is in doubt, the variables stay unknown.
"""

import ast
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import nn

from tensorferry._explain.operands import ExpressionReader, devices_of, without_cpu_scalars
from tensorferry._explain.source import Frame
from tensorferry._explain.values import UNKNOWN, elements, is_a, is_module, value_of, weights_of
from tensorferry._torch import compat

_MAX_STEPS = 5000


def restore_variables(frame: Frame, callee: Frame | None) -> None:
    """Adds the variables to the frame's. Known or not, they hide the function's own of the same names."""
    loops = frame.inlined_loops
    targets = (node for loop in loops for node in ast.walk(loop.target))
    unknown = {node.id: UNKNOWN for node in targets if isinstance(node, ast.Name)}
    if not unknown:
        return
    frame.variables.update(unknown)
    found = {name: value for name, value in _passed(frame, callee).items() if name in unknown}
    if not found and not frame.is_conditional:
        found = _failing_round(frame, list(unknown))
    frame.variables.update(unknown | found)


def _passed(frame: Frame, callee: Frame | None) -> dict[str, object]:
    """Returns the variables that the failing expression has handed to PyTorch's `Module.__call__`."""
    call = frame.expression
    if callee is None or callee.code is not nn.Module.__call__.__code__ or not isinstance(call, ast.Call):
        return {}
    given = callee.variables
    plain = itertools.takewhile(lambda part: not isinstance(part, ast.Starred), call.args)
    pairs = [(call.func, given["self"]), *zip(plain, elements(given["args"]) or (), strict=False)]
    return {node.id: value for node, value in pairs if isinstance(node, ast.Name)}


def _failing_round(frame: Frame, names: list[str]) -> dict[str, object]:
    """Returns the variables of the first round that mixes devices, if all such rounds mix them alike.

    Some mixtures are allowed, such as indices on the CPU, so of two different ones either may have failed.
    """
    firsts: dict[object, dict[str, object]] = {}
    for is_whole in itertools.islice(_steps(frame.inlined_loops, frame), _MAX_STEPS):
        operands = without_cpu_scalars(ExpressionReader(frame).operands()) if is_whole else []
        if len(devices_of(operands)) > 1:
            mixture = tuple((operand.device, operand.is_cpu_scalar) for operand in operands)
            firsts.setdefault(mixture, {name: frame.variables[name] for name in names})
    return firsts.popitem()[1] if len(firsts) == 1 else {}


def _steps(loops: list[ast.comprehension], frame: Frame) -> Iterator[bool]:
    """Assigns each loop's items in turn. Yields True when the innermost loop has got one."""
    for item in _items(loops[0].iter, frame) or ():
        _assign(loops[0].target, item, frame)
        yield len(loops) == 1
        if len(loops) > 1:
            yield from _steps(loops[1:], frame)


def _assign(target: ast.expr, value: object, frame: Frame) -> None:
    if isinstance(target, ast.Name):
        frame.variables[target.id] = value
    elif isinstance(target, ast.Tuple | ast.List):
        parts = _iterated(value, "__iter__") or []
        for index, part in enumerate(target.elts):
            _assign(part, parts[index] if len(parts) == len(target.elts) else UNKNOWN, frame)


def _items(node: ast.expr, frame: Frame) -> list[Any] | None:
    """Returns what a loop over the expression goes through, or None if only running code would tell."""
    match node:
        case ast.Call(function, parts) if value_of(function, frame) is zip:
            columns = [_items(part, frame) for part in parts]
            rows = zip(*(itertools.repeat(UNKNOWN) if c is None else c for c in columns), strict=False)
            return list(itertools.islice(rows, _MAX_STEPS)) if any(columns) else None
        case ast.Call(function, [part], []) if value_of(function, frame) is enumerate:
            return list(enumerate(_items(part, frame) or ())) or None
        case ast.Call(ast.Attribute(owner, "keys" | "values" | "items" | "parameters" as method), [], []):
            return _iterated(value_of(owner, frame), method)
    return _iterated(value_of(node, frame), "__iter__")


def _iterated(value: Any, method: str) -> list[Any] | None:
    """Returns what the method yields, unless the value's class has its own."""

    def inherits(base: type, name: str = method) -> bool:
        return is_a(value, base) and inspect.getattr_static(value, name, None) is vars(base).get(
            name, UNKNOWN
        )

    if is_module(value) and method == "parameters":
        is_usual = inherits(nn.Module) and inherits(nn.Module, "named_parameters")
        return list({id(weight): weight for weight in weights_of(value)}.values()) if is_usual else None
    if inherits(nn.ModuleList) or inherits(nn.Sequential):
        return list(compat.module_tables(value)[2].values())
    base = next(filter(inherits, (list, tuple, dict, OrderedDict)), None)
    return None if base is None else list(itertools.islice(getattr(base, method)(value), _MAX_STEPS))
