"""Adds the directive `python-api`, which documents the public names that it is given.

Griffe reads the package's source without importing it, so the site needs neither PyTorch nor a compiler.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

import griffe
from docutils import nodes  # type: ignore[import-untyped]
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

SOURCE = Path(__file__).resolve().parents[2] / "python"
# These members are public in spite of their underscore.
PUBLIC = re.compile(r"[a-z]\w*|__(call|enter|exit|iter|len|contains|getitem|setitem)__|_name|_args|_state")
API_NAME = re.compile(r"`((?:(?:tensor)?ferry\.|(?=[A-Z]))([\w.]+))`")


@functools.cache
def package() -> griffe.Object | griffe.Alias:
    return griffe.load("tensorferry", search_paths=[SOURCE], allow_inspection=False)


def find(path: str) -> griffe.Object:
    found: griffe.Object | griffe.Alias = package()[path.removeprefix("tensorferry.")]
    return found.final_target if isinstance(found, griffe.Alias) else found


def linked(text: str) -> str:
    """Turns `Class`, `Class.member` and `ferry.function` into links, where they name a part of the API."""
    return API_NAME.sub(r"{py:obj}`\1 <tensorferry.\2>`", text)


def prose(name: str, item: griffe.Object) -> Iterator[str]:
    """Yields the docstring as Markdown, with its `Args` and `Returns` as fields."""
    if item.docstring is None:
        place = f"{item.filepath}:{item.lineno}"
        logging.getLogger(__name__).warning(f"{name} has no docstring.", location=place)
        return
    for section in item.docstring.parse("google", warn_missing_types=False):
        if isinstance(section, griffe.DocstringSectionParameters):
            fields = [(f"param {each.name.lstrip('*')}", each.description) for each in section.value]
        elif isinstance(section, griffe.DocstringSectionReturns):
            fields = [("returns", " ".join(each.description for each in section.value))]
        else:
            yield linked(section.value)
            continue
        yield "\n".join(f":{label}: {linked(' '.join(text.split()))}" for label, text in fields)


def signature(function: griffe.Function, return_type: bool = True) -> str:
    return re.sub(r"^\w+\((self(, )?)?", "(", function.signature(return_type=return_type))


def directive(head: str, options: str, body: list[str], depth: int) -> str:
    fence = "`" * (9 - depth)  # An outer fence has to be longer than those within it.
    return f"{fence}{head}\n{options}\n\n" + "\n\n".join([*body, fence])


def entry(name: str, item: griffe.Object, depth: int = 0) -> str:
    """Returns the directive for one item, with those of its members inside it."""
    body = list(prose(name, item))
    if isinstance(item, griffe.Class):
        # A class shows its constructor only if its docstring explains the arguments.
        is_built_by_users = any(part.startswith(":param") for part in body)
        arguments = signature(item["__init__"], return_type=False) if is_built_by_users else ""
        if bases := [f"`{base}`" for base in item.bases if re.fullmatch(r"[A-Za-z][\w.]*", str(base))]:
            body.insert(1, linked(f"It derives from {' and '.join(bases)}."))
        return directive(f"{{py:class}} {name}{arguments}", "", [*body, *members(name, item, 1)], depth)
    if isinstance(item, griffe.Function):
        kind = "method" if depth else "function"
        return directive(f"{{py:{kind}}} {name}{signature(item)}", "", body, depth)
    assert isinstance(item, griffe.Attribute)
    options = [f':type: "{item.annotation}"'] if item.annotation else []
    options += [":no-contents-entry:"] if depth > 1 else []
    return directive(f"{{py:attribute}} {name}", "\n".join(options), body, depth)


def members(name: str, cls: griffe.Object, depth: int) -> Iterator[str]:
    for key, member in cls.members.items():
        # `Error` assigns the `args` that every exception has.
        if isinstance(member, griffe.Object) and PUBLIC.fullmatch(key) and f"{name}.{key}" != "Error.args":
            yield entry(f"{name}.{key}", member, depth)
            # The rows of a report have no public class, so their fields are listed under the report's own.
            for row in row_classes(member) if "dataclass" in cls.labels else ():
                yield directive("{container} rows", "", list(members(f"{name}.{key}", row, depth + 1)), depth)


def row_classes(field: griffe.Object) -> Iterator[griffe.Object]:
    """Yields the classes of this package that a field's type mentions."""
    if isinstance(field, griffe.Attribute) and isinstance(field.annotation, griffe.Expr):
        for part in field.annotation.iterate(flat=True):
            if isinstance(part, griffe.ExprName) and part.canonical_path.startswith("tensorferry."):
                yield find(part.canonical_path)


class PythonApi(SphinxDirective):
    has_content = True

    def run(self) -> list[nodes.Node]:
        module = self.env.ref_context["py:module"]
        entries = [entry(name, find(f"{module}.{name}")) for name in " ".join(self.content).split()]
        return self.parse_text_to_nodes("\n\n".join(entries))


def setup(app: Sphinx) -> None:
    app.add_directive("python-api", PythonApi)
