"""Describes what programs may rely on, one promise per line. Run as a module, it writes `RECORD`."""

import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import tempfile
import typing
from pathlib import Path

import torch

from support.declarations import declarations

ROOT = Path(__file__).resolve().parents[2]
RECORD = ROOT / "tests/release/surface.txt"
MODULES = ("tensorferry", "tensorferry.sim", "tensorferry.lightning", "tensorferry.distributed")
BUILT_BY_USERS = ("DeviceMap", "ExplainDevices", "FerryIO")
DOCUMENTED = ("Placeholder._name", "Placeholder._args", "Placeholder._state")
PROTOCOLS = (
    "__call__",
    "__enter__",
    "__exit__",
    "__iter__",
    "__len__",
    "__contains__",
    "__getitem__",
    "__setitem__",
)


def _signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def _field_lines(name, cls):
    """The rows of a report have no public class, but their fields are promises all the same."""
    for field in dataclasses.fields(cls):
        yield f"{name}.{field.name}"
        for row in filter(dataclasses.is_dataclass, typing.get_args(field.type)):
            yield from _field_lines(f"{name}.{field.name}", row)


def _class_lines(name, cls):
    bases = [base.__name__ for base in cls.__bases__ if base is not object and base.__name__[0] != "_"]
    yield f"class {name}" + (_signature(cls) if cls.__name__ in BUILT_BY_USERS else "")
    yield from (f"{name} is a {base}" for base in bases)
    if dataclasses.is_dataclass(cls):
        yield from _field_lines(name, cls)
    yield from (f"{name}.{member}" for member in inspect.get_annotations(cls) if not member.startswith("_"))
    for member, value in vars(cls).items():
        if not member.startswith("_") or member in PROTOCOLS or f"{cls.__name__}.{member}" in DOCUMENTED:
            yield f"{name}.{member}" + (_signature(value) if inspect.isfunction(value) else "")


def python_lines():
    for module in map(importlib.import_module, MODULES):
        for name in {*module.__all__, *(name for name in dir(module) if not name.startswith("_"))}:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from _class_lines(full, value)
            else:
                yield full + (_signature(value) if callable(value) else "")


def _ferry(*words):
    return subprocess.run(["ferry", *map(str, words)], capture_output=True, text=True, check=False).stdout


def command_lines():
    yield from (f"ferry {word}" for word in ("help", "--help", "--version") if _ferry(word))
    for command in re.findall(r"(?m)^  (\w+)  ", _ferry("--help")):
        yield f"ferry {command}"
        for spellings, value in re.findall(
            r"(?m)^ +((?:-\w, )?--[\w-]+)( [A-Z=]+)?  ", _ferry("help", command)
        ):
            yield from (f"ferry {command} {flag}{value}" for flag in spellings.split(", "))


def _fields(value, path=""):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: " + {str: "string", bool: "boolean"}.get(type(value), "number")


def json_lines():
    """From files that have every kind of finding."""
    example = ROOT / "examples/model.ckpt"
    with tempfile.TemporaryDirectory() as folder:
        a, b, c = (Path(folder, f"{name}.pt") for name in "abc")
        shared = [torch.ones(1), "x" * 100_000]
        torch.save({"first": shared, "again": shared, "epoch": 3, "name": "x", "path": Path("x")}, c)
        torch.save({"view": torch.zeros(1000)[:1], "device": "cuda:3"}, a)
        torch.save({"view": torch.ones(1)}, b)
        runs = {
            "ls": [["ls", example]],
            "ls --depth": [["ls", example, "--depth", 1], ["ls", c, "--depth", 1, "--fold"]],
            "devices": [["devices", example], ["devices", a], ["devices", c]],
            "diff": [["diff", a, b]],
            "edit": [
                [
                    "edit",
                    example,
                    "--drop=**/*_image",
                    "--to=cpu",
                    "--cast=f16",
                    "--set=epoch=1",
                    "-o",
                    f"{b}2",
                ],
                ["edit", a, "--to=cpu", "--map-strings", "--untie", "--root=<root>", "--dry-run"],
            ],
            "ls --stats": [["ls", example, "--stats", "--fold"]],
            "ls --by-dtype": [["ls", example, "--by-dtype"]],
            "show": [["show", c, "--depth", 1]],
            "check": [["check", c, "--only", "cuda", "--weights-only"]],
            "verify": [["verify", example, Path(folder, "absent.pt")]],
        }
        for name, commands in runs.items():
            for words in commands:
                yield from (
                    f"ferry {name} --json {line}" for line in _fields(json.loads(_ferry(*words, "--json")))
                )


def header_lines():
    for file in (ROOT / "include").rglob("*.h"):
        yield f"#include <{file.relative_to(ROOT / 'include')}>"
        yield from declarations(file.read_text(encoding="utf-8"))


def surface():
    parts = (python_lines, command_lines, json_lines, header_lines)
    return [line for part in parts for line in sorted(set(part()))]


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n")
