"""Follows the advice of `ferry.explain` as a user would, by editing the source of a planted bug."""

import ast
import functools
import inspect
import itertools
import linecache
import re
import traceback

import torch

import tensorferry as ferry
from support import planted_bugs

_MOST_EDITS = 3  # Curing one fault may reveal the next, as when a model is moved and its input is not.
_STATEMENT = re.compile(
    r"(?:with|first:|yourself:|new one:) ((?:\S+ = )?(?:ferry\.\w+|torch\.Generator|\S+\.to)\(.*?\))"
    r"(?:\.$|, or |, before (\w+) is taken)",
    re.MULTILINE,
)
_numbers = itertools.count()


def results_after_advice(bug, device, trace):
    """Returns the result on the device once the advice has been followed, and the result on the CPU."""
    original = source = _shared_source() + inspect.getsource(bug.run)
    if bug.edit:
        original = source = source.replace(f", {bug.edit[0]}", f", {bug.edit[1]}")
    for _ in range(_MOST_EDITS + 1):
        function = _compiled(source, bug.run.__name__)
        try:
            with ferry.explain(trace=trace):
                result = _seeded(function, device)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            notes = getattr(error, "__notes__", None) or [f"No note on {error}"]
            source = _edited(source, notes[0], _frames(error, function))
        else:
            return result.detach().cpu(), _seeded(_compiled(original, bug.run.__name__), "cpu").detach()
    raise AssertionError(f"The advice did not cure it:\n{notes[0]}")


@functools.cache
def _shared_source():
    """Returns the source of all that the planted bugs share."""
    parts = ast.parse(inspect.getsource(planted_bugs)).body
    shared = [part for part in parts if not (isinstance(part, ast.FunctionDef) and part.decorator_list)]
    return "".join(f"{ast.unparse(part)}\n" for part in shared)


def _seeded(function, device):
    torch.manual_seed(0)
    return function(device)


def _compiled(source, name):
    filename = f"planted_{next(_numbers)}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    scope = {"__name__": planted_bugs.__name__}
    exec(compile(source, filename, "exec"), scope)
    return scope[name]


def _frames(error, function):
    steps = traceback.walk_tb(error.__traceback__)
    return [step for step in steps if step[0].f_code.co_filename == function.__code__.co_filename]


def _edited(source, note, frames):
    lines = source.splitlines()
    named_line = int(re.findall(r"planted_\d+\.py:(\d+)", note)[-1]) - 1 if "planted_" in note else None
    if found := re.search(r"Write (.+) there in place of (.+)\.$", note, re.MULTILINE):
        line = lines[named_line].replace('"', "'")
        assert found[2] in line, note
        lines[named_line] = found[1].join(line.rsplit(found[2], 1))
    elif found := re.search(r"Make it with (device=.+)\.$", note, re.MULTILINE):
        factory = r"(torch\.(?:arange|linspace|ones|tensor|zeros)\([^()]*)\)"
        lines[named_line] = re.sub(factory, rf"\1, {found[1]})", lines[named_line], count=1)
    elif found := re.search(r"Put it on (.+) instead", note):
        lines[named_line] = lines[named_line].replace(".cpu()", f".to({found[1]})")
    else:
        found = _STATEMENT.search(note)
        assert found, f"There is no advice to follow in:\n{note}"
        before = _place_for(found[1], ast.parse(source), frames)
        if found[2]:
            stores = (n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Assign))
            earlier = (
                n for n in stores if ast.unparse(n.targets[0]) == found[2] and n.lineno < before.lineno
            )
            before = max(earlier, key=lambda node: node.lineno)
        lines.insert(before.lineno - 1, " " * before.col_offset + found[1])
    return "\n".join(lines) + "\n"


def _place_for(statement, tree, frames):
    """Returns the statement before which the advice goes, in the outermost function that has its variable.

    That is the first one that calls the variable, or else the one that failed, with any loop around it.
    """
    name = re.match(r"(?:ferry\.\w+\()?(\w+)", statement)[1]
    frame, line = next(
        step for step in frames if name in step[0].f_locals and step[0].f_code.co_name != "<lambda>"
    )
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    function = next(
        f for f in functions if f.name == frame.f_code.co_name and f.lineno <= line <= f.end_lineno
    )
    for node in function.body:
        calls = [inner.func for inner in ast.walk(node) if isinstance(inner, ast.Call)]
        if node.end_lineno >= line or any(getattr(called, "id", None) == name for called in calls):
            return node
    raise AssertionError(statement)
