"""Adds the directive `cpp-api`, which documents one header's declarations in the order of the source.

Breathe's own `doxygenfile` sorts them by kind, and cannot tell apart two headers of the same name.
"""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from docutils import nodes  # type: ignore[import-untyped]
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.docutils import SphinxDirective

XML = Path(__file__).resolve().parents[2] / "build/docs/xml"


def declarations() -> Iterator[tuple[ElementTree.Element, str]]:
    """Yields Doxygen's record of each declaration at namespace scope, with its full name."""
    for file in XML.glob("namespaceferry*.xml"):
        namespace = ElementTree.parse(file).getroot()
        for inner in namespace.iter("innerclass"):
            yield ElementTree.parse(XML / f"{inner.get('refid')}.xml").getroot()[0], inner.text or ""
        for member in namespace.iter("memberdef"):
            # A function's parameters tell its overloads apart.
            parameters = "".join(member.findtext("argsstring", "").rpartition(")")[:2])
            yield member, f"{namespace.findtext('*/compoundname')}::{member.findtext('name')}{parameters}"


def check_enumerators(record: ElementTree.Element, name: str) -> None:
    """Warns of enumerators without a comment, which Doxygen 1.9.4 lets pass. PyTorch's dtypes need none."""
    for value in record.iter("enumvalue"):
        if name != "ferry::DType" and value.find("*/para") is None:
            logging.getLogger(__name__).warning(f"{name}::{value.findtext('name')} has no doc comment.")


class CppApi(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        header, entries = f"tensorferry/{self.arguments[0]}", {}
        for record, name in declarations():
            if (place := record.find(f"location[@file='{header}']")) is not None:
                check_enumerators(record, name)
                kind = record.attrib["kind"]
                options = ":members:\n:protected-members:\n" if kind in ("class", "struct") else ""
                entries[int(place.attrib["line"])] = f"```{{doxygen{kind}}} {name}\n{options}```"
        text = [f"```cpp\n#include <{header}>\n```", *(entries[line] for line in sorted(entries))]
        return self.parse_text_to_nodes("\n\n".join(text))


def setup(app: Sphinx) -> None:
    app.add_directive("cpp-api", CppApi)
