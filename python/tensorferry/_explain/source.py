"""The frames of a traceback, with the expression that each was evaluating."""

import ast
import itertools
import linecache
import os
import types
from dataclasses import dataclass
from functools import cached_property

import torch

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))


def is_library_code(code: types.CodeType) -> bool:
    """True for PyTorch's and ours. The user's line is the innermost one outside those."""
    return code.co_filename.startswith(_LIBRARIES) or code.co_filename.endswith("contextlib.py")


def describe_line(code: types.CodeType, line: int) -> str:
    text = linecache.getline(code.co_filename, line).strip()
    name = code.co_qualname.rpartition("<locals>.")[2]
    return f"{name}, {os.path.basename(code.co_filename)}:{line}" + (f": {text}" if text else "")


@dataclass(eq=False)
class Frame:
    frame: types.FrameType
    instruction: int
    line: int

    @property
    def code(self) -> types.CodeType:
        return self.frame.f_code

    @cached_property
    def variables(self) -> dict[str, object]:
        return dict(self.frame.f_locals)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        code = self.code
        starred = sum(bool(code.co_flags & flag) for flag in (0x04, 0x08))  # *args and **kwargs
        return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]

    @cached_property
    def _tree(self) -> ast.AST | None:
        try:
            return ast.parse("".join(linecache.getlines(self.code.co_filename, self.frame.f_globals)))
        except (SyntaxError, ValueError):
            return None

    @cached_property
    def expression(self) -> ast.AST | None:
        """The operation that raised, or the call that did. None without the source."""
        first, last, start, end = next(
            itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        )
        if self._tree is None or None in (first, last, start, end):
            return None
        found = None
        for node in ast.walk(self._tree):
            # A method call on a later line than its object is recorded from the method's name on.
            is_operation = isinstance(node, ast.expr | ast.AugAssign | ast.Assign)
            if (
                is_operation
                and (node.end_lineno, node.end_col_offset) == (last, end)
                and (node.lineno, node.col_offset) <= (first, start)
            ):  # type: ignore[attr-defined, operator]
                found = node
        if isinstance(found, ast.Subscript) and isinstance(found.ctx, ast.Store):
            assignments = (
                node
                for node in ast.walk(self._tree)
                if isinstance(node, ast.Assign) and found in node.targets
            )
            return next(assignments, found)
        return found

    def assignment(self, name: str, before: int) -> ast.Assign | ast.AnnAssign | None:
        """The last statement of the function above line `before` that gives the variable a value."""
        found = None
        for node in ast.walk(self._tree) if self._tree else ():
            if (
                not isinstance(node, ast.Assign | ast.AnnAssign)
                or not self.code.co_firstlineno <= node.lineno < before
            ):
                continue
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [
                part.id
                for target in targets
                for part in ast.walk(target)
                if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
            ]
            if name in names and (found is None or node.lineno > found.lineno):
                found = node
        return found


def frames_of(traceback: types.TracebackType | None) -> list[Frame]:
    """Outermost first."""
    frames = []
    while traceback is not None:
        frames.append(Frame(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames
