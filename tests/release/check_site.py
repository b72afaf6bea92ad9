"""Checks that a built site documents exactly the names of surface.txt, and loads nothing from a network.

`make docs` runs it last, with the site's folder as its argument.
"""

import re
import sys
import zlib
from collections import Counter
from pathlib import Path

SURFACE = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
REMOTE = re.compile(r"""(?:\bsrc=|<link [^>]*href=|url\(|@import )["']?(?:https?:)?//""")


def cpp_name(declaration):
    """Returns the name that a C++ line of surface.txt declares."""
    declaration = re.sub(r"^template <.*?> (decltype\(auto\))?", "", declaration)
    if named := re.match(r"(?:enum class|class|struct|using|value \d+:) (\w+)", declaration):
        return named[1]
    if declaration.startswith("field") and "operator" not in declaration:
        return re.search(r"(\w+)(?: = .*|\{\})?$", declaration)[1]
    return re.search(r"(operator(?:\(\)|[^(]+)|~?\w+)\(", declaration)[1]


def public_names():
    """Counts each name once for each of its overloads."""
    for line in SURFACE:
        if (python := re.match(r"(?:class )?(tensorferry\.[\w.]+)", line)) and " is a " not in line:
            yield python[1]
        elif line.startswith("ferry::"):
            scope, _, declaration = line.partition(" ")
            # Inherited constructors add no name.
            if declaration != "using Base::Base":
                yield scope + cpp_name(declaration)


def documented_names(site):
    """Reads Sphinx's inventory, which has four lines of header and then a compressed line for each item."""
    inventory = zlib.decompress((site / "objects.inv").read_bytes().split(b"\n", 4)[4]).decode()
    for name, kind in re.findall(r"(?m)^(.+?) (?:py|cpp):(\w+) ", inventory):
        if kind not in ("module", "functionParam", "templateParam"):
            yield name


def problems(site):
    public, documented = Counter(public_names()), Counter(documented_names(site))
    yield from (f"{name} is public, but no page of docs/site lists it." for name in public - documented)
    yield from (f"{name} is in the reference, but not in surface.txt." for name in documented - public)
    for file in (*site.rglob("*.html"), *site.rglob("*.css")):
        if REMOTE.search(file.read_text(encoding="utf-8")):
            yield f"{file} loads something from the network."


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1]))) or None)
