"""Reads the frames of a traceback, and finds the expression that each was evaluating."""

import ast
import dis
import inspect
import itertools
import linecache
import os
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

_EXPLAIN_FOLDER = os.path.dirname(__file__) + os.sep
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))
# These packages take tensors from the user's code, and raise their own errors about them.
_CONSUMERS = tuple(
    f"-packages{os.sep}{name}{os.sep}" for name in ("triton", "numpy", "matplotlib", "sklearn")
)
# Python freezes runpy into the interpreter, unless it runs with -X frozen_modules=off.
_LAUNCHERS = (os.sep + "contextlib.py", os.sep + "runpy.py", "<frozen runpy>")
# PyTorch wraps a dispatch mode in these files' functions to keep torch.compile out of it.
_MODE_WRAPPERS = (os.sep + "_compile.py", os.sep + "eval_frame.py")
_COLLECTIVES = ("all_reduce", "reduce", "broadcast", "all_gather", "recv", "irecv")
_WEIGHT_LISTS = {"parameters", "named_parameters", "buffers", "named_buffers", "state_dict"}
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
_LONGEST_QUOTE = 100
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def is_library_code(code: types.CodeType) -> bool:
    """True for the code of PyTorch, of tensorferry and of what starts a script. The rest is user code."""
    if code.co_name == "__torch_function__":  # An override acts as a PyTorch operation, whoever wrote it.
        return True
    return is_library_file(code.co_filename)


def is_library_file(name: str) -> bool:
    return (
        name.startswith(_LIBRARIES) or name.endswith(_LAUNCHERS) or any(part in name for part in _CONSUMERS)
    )


def shortened(text: str, most: int = _LONGEST_QUOTE) -> str:
    return text if len(text) <= most else text[: most - 3] + "..."


def describe_line(code: types.CodeType, line: int, text: str | None = None) -> str:
    text = text or linecache.getline(code.co_filename, line).strip()
    place = f"{os.path.basename(code.co_filename)}:{line}"
    if code.co_name != "<module>":
        function = code.co_qualname.rpartition("<locals>.")[2]
        place = f"{function}, {place}"
    return f"{place}: {shortened(text)}" if text else place


@dataclass(frozen=True)
class Binding:
    """A statement that gives a variable a value."""

    line: int
    value: ast.expr | None  # None if the statement has no expression for the value, as in a loop.


@dataclass(eq=False)
class Frame:
    frame: types.FrameType
    instruction: int
    line: int

    @property
    def code(self) -> types.CodeType:
        return self.frame.f_code

    @property
    def is_user_code(self) -> bool:
        return not is_library_code(self.code)

    @cached_property
    def variables(self) -> dict[str, object]:
        snapshot = self.frame.f_locals
        variables = dict(snapshot)
        # Before Python 3.13 the frame keeps this snapshot, which would keep alive a model that the function
        # later deletes, so it is emptied. A fourth reference means that the function holds it from
        # `locals()`.
        is_copy = self.code.co_flags & inspect.CO_OPTIMIZED and type(snapshot) is dict
        if is_copy and sys.getrefcount(snapshot) <= 3:
            for name in (*self.code.co_varnames, *self.code.co_cellvars, *self.code.co_freevars):
                snapshot.pop(name, None)
        return variables

    @cached_property
    def starred(self) -> tuple[str, ...]:
        """The names of `*args` and `**kwargs`."""
        arguments = inspect.getargs(self.code)
        return tuple(name for name in (arguments.varargs, arguments.varkw) if name)

    @cached_property
    def parameters(self) -> tuple[str, ...]:
        return (*inspect.getargs(self.code).args, *self.starred)

    def describe(self) -> str:
        """Returns the frame's location and source line. An expression of several lines is quoted whole."""
        node = self.expression
        is_split = node is not None and node.lineno != node.end_lineno
        return describe_line(self.code, self.line, ast.unparse(node) if node and is_split else None)

    @cached_property
    def _tree(self) -> ast.AST:
        return _parsed("".join(linecache.getlines(self.code.co_filename, self.frame.f_globals)))

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        """The nodes that reach into the frame's line, outer ones first."""
        nodes = [self._tree]
        for node in nodes:
            for child in ast.iter_child_nodes(node):
                first = min(getattr(n, "lineno", 0) for n in (child, *getattr(child, "decorator_list", ())))
                if first <= self.line <= getattr(child, "end_lineno", self.line):
                    nodes.append(child)
        return nodes

    @cached_property
    def _span(self) -> tuple[tuple[int, int], tuple[int, int]] | None:
        return _span(next(itertools.islice(self.code.co_positions(), self.instruction // 2, None)))

    @cached_property
    def expression(self) -> ast.expr | ast.stmt | None:
        """The expression that raised or that called the next frame, or None if there is no source."""
        if self._span is None:
            return None
        start, end = self._span
        found: ast.expr | ast.stmt | None = None
        for node in self._nodes:
            # If a method call is on a later line than its object, its position starts at the method's name.
            if isinstance(node, ast.expr | ast.AugAssign) and (node.end_lineno, node.end_col_offset) == end:
                found = node if (node.lineno, node.col_offset) <= start else found
        assignments = (node for node in self._nodes if isinstance(node, ast.Assign))
        return next((node for node in assignments if found in node.targets), found)

    def loaded_names(self) -> list[ast.expr]:
        """Returns the variables and attributes that the operation's bytecode loads, which needs no source."""
        names: list[ast.expr] = []
        for step in dis.get_instructions(self.code):
            if step.offset > self.instruction or not self._is_within(step):
                continue
            if step.opname == "LOAD_ATTR" and names:
                names[-1] = ast.Attribute(names[-1], step.argval, ast.Load())
            elif step.opname.startswith(("LOAD_FAST", "LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF")):
                loaded = step.argval if isinstance(step.argval, tuple) else [step.argval]
                names += [ast.Name(name, ast.Load()) for name in loaded]
        return names

    def _is_within(self, step: dis.Instruction) -> bool:
        span = _span(tuple(step.positions)) if step.positions else None
        if span is None or self._span is None:
            return step.positions is not None and step.positions.lineno == self.line
        return self._span[0] <= span[0] and span[1] <= self._span[1]

    def bindings(self, name: str, before: int) -> list[Binding]:
        """Returns this function's assignments to the variable that end above line `before`, in order."""
        found = [
            Binding(node.lineno, value)
            for node in self._statements
            for target, value in _bound(node)
            if target == name and _last_line(node) < before
        ]
        return sorted(found, key=lambda binding: binding.line)

    @cached_property
    def written(self) -> set[str]:
        """The variables through which a tensor is changed in place, from the failing line or its loop on."""
        first = min([self.line, *(loop.target.lineno for loop in self._loops)])
        parts: list[ast.AST | None] = [self.expression]
        parts += [node for node in self._statements if node.lineno >= first]
        nodes = (node for part in parts if part is not None for node in ast.walk(part))
        return {name for node in nodes for target in _changed_by(node) if (name := root_variable(target))}

    def iterated(self, targets: set[str] | None = None) -> set[str]:
        """Returns the variables from which the loops around the line take values for the `targets`."""
        found: set[str] = set()
        for loop in reversed(self._loops):  # An inner loop may go through an outer loop's variable.
            if targets is None or not _names_in(loop.target).isdisjoint(targets | found):
                found |= _names_in(loop.iter)
        return found

    @cached_property
    def loop_variables(self) -> set[str]:
        return {name for loop in self._loops for name in _names_in(loop.target)}

    @cached_property
    def beside_weights(self) -> set[str]:
        """The variables of the loops around the line that go through a model's weights."""
        loops = (loop for loop in self._loops if _WEIGHT_LISTS & _attributes_in(loop.iter))
        return {name for loop in loops for name in _names_in(loop.target)}

    def is_local(self, name: str) -> bool:
        """True if assigning to the name on the failing line would change the variable that it reads."""
        if self.code.co_name in _COMPREHENSIONS or self.code.co_name == "<lambda>" or self.inlined_loops:
            return False
        return self.code.co_name == "<module>" or name in (*self.code.co_varnames, *self.code.co_cellvars)

    @cached_property
    def names(self) -> set[str]:
        """The variables in the failing expression."""
        return _names_in(self.expression) if self.expression else set()

    @cached_property
    def inlined_loops(self) -> list[ast.comprehension]:
        """The loops of the comprehensions that were running the failing expression in this very frame."""
        loops: list[ast.comprehension] = []
        for node in self._nodes if sys.version_info >= (3, 12) else ():
            if isinstance(node, ast.Lambda | ast.GeneratorExp) and self._is_inside(node):
                loops.clear()
            elif isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp) and self._is_inside(node):
                loops += node.generators
        return loops

    @property
    def is_conditional(self) -> bool:
        """True if a condition may have kept some rounds of those loops from the failing expression."""
        branches = (node for node in self._nodes if isinstance(node, ast.IfExp | ast.BoolOp))
        return any(loop.ifs for loop in self.inlined_loops) or any(map(self._is_inside, branches))

    def _is_inside(self, node: ast.expr) -> bool:
        """True if the failing expression is part of the node, and not of the iterable that it starts from."""
        first = ast.walk(node.generators[0].iter) if hasattr(node, "generators") else ()
        return self.expression is not node and self.expression in set(ast.walk(node)).difference(first)

    @cached_property
    def _loops(self) -> list[ast.For | ast.comprehension]:
        """The loops and comprehensions around the failing expression, outermost first."""
        loops = [node for node in self._statements if isinstance(node, ast.For)]
        around = [loop for loop in loops if loop.lineno <= self.line <= (loop.end_lineno or 0)]
        inline = [
            loop
            for node in self._nodes
            if isinstance(node, ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp)
            if any(inner is self.expression for inner in ast.walk(node))
            for loop in node.generators
        ]
        return [*sorted(around, key=lambda loop: loop.lineno), *inline]

    @cached_property
    def _statements(self) -> list[ast.stmt]:
        scope = self._tree
        for node in self._nodes:
            if isinstance(node, _SCOPES) and node.lineno <= self.line <= (node.end_lineno or 0):
                scope = node
        statements, pending = [], list(ast.iter_child_nodes(scope))
        while pending:
            if not isinstance(node := pending.pop(), (*_SCOPES, ast.expr)):
                statements += [node] if isinstance(node, ast.stmt) else []
                pending += ast.iter_child_nodes(node)
        return statements


@lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def root_variable(node: ast.AST) -> str | None:
    """Returns the variable that a chain of attributes, subscripts and in-place methods starts with."""
    while isinstance(node, ast.Attribute | ast.Subscript) or (
        isinstance(node, ast.Call) and _is_in_place(node)
    ):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_in_place(call: ast.Call) -> bool:
    return (
        isinstance(call.func, ast.Attribute) and call.func.attr.endswith("_") and call.func.attr[-2:] != "__"
    )


def _changed_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.AugAssign(target):
            return [target]
        case ast.Assign(targets):
            return [target for target in targets if isinstance(target, ast.Attribute | ast.Subscript)]
        case ast.Call(ast.Attribute(owner, name), arguments, keywords):
            outputs = [keyword.value for keyword in keywords if keyword.arg == "out"]
            if name in _COLLECTIVES or (name.startswith("_foreach_") and _is_in_place(node)):
                return arguments[:1]
            return [owner, *outputs] if _is_in_place(node) else outputs
    return []


def _names_in(node: ast.AST) -> set[str]:
    return {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def _attributes_in(node: ast.AST) -> set[str]:
    return {inner.attr for inner in ast.walk(node) if isinstance(inner, ast.Attribute)}


def _span(position: tuple[int | None, ...]) -> tuple[tuple[int, int], tuple[int, int]] | None:
    first, last, start, end = position
    if first is None or last is None or start is None or end is None:
        return None
    return (first, start), (last, end)


def _last_line(statement: ast.stmt) -> int:
    return statement.lineno if isinstance(statement, ast.For) else statement.end_lineno or statement.lineno


def _bound(statement: ast.stmt) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(statement, ast.Assign):
        for target in statement.targets:
            yield from _paired(target, statement.value)
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        yield from _paired(statement.target, statement.value)
    elif isinstance(statement, ast.For):
        yield from _paired(statement.target, None)


def _paired(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple | ast.List):
        parts = value.elts if isinstance(value, ast.Tuple) else []
        for index, part in enumerate(target.elts):
            yield from _paired(part, parts[index] if len(parts) == len(target.elts) else value)


def frames_of(traceback: types.TracebackType | None) -> list[Frame]:
    """Returns the traceback's frames, outermost first, without those that the tracer added."""
    frames: list[Frame] = []
    while traceback is not None:
        frame = Frame(traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)
        if frame.code.co_name == "__torch_dispatch__" and frame.code.co_filename.startswith(_EXPLAIN_FOLDER):
            while frames and frames[-1].code.co_filename.endswith(_MODE_WRAPPERS):
                frames.pop()
            break
        frames.append(frame)
        traceback = traceback.tb_next
    return frames


def callers_of(frame: Frame) -> list[Frame]:
    """Returns the frames above the one that caught an error, outermost first. A traceback lacks them."""
    callers = []
    caller = frame.frame.f_back
    while caller is not None:
        callers.append(Frame(caller, caller.f_lasti, caller.f_lineno))
        caller = caller.f_back
    return callers[::-1]
