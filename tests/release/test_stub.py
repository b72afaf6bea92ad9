"""The extension's type stub is the one that its bindings generate."""

import ast
import runpy

from support.surface import ROOT

SCRIPT = runpy.run_path(str(ROOT / "scripts/write_stub.py"))


def definitions(stub):
    """The formatter rearranges imports and docstrings, so those are left out."""
    return [
        ast.unparse(node)
        for node in ast.parse(stub).body
        if not isinstance(node, ast.Import | ast.ImportFrom | ast.Expr)
    ]


def test_the_stub_is_up_to_date():
    committed = SCRIPT["STUB"].read_text(encoding="utf-8")
    assert definitions(committed) == definitions(SCRIPT["generated"]()), "run `make stub`"


def test_every_argument_has_a_name():
    functions = [
        node for node in ast.walk(ast.parse(SCRIPT["generated"]())) if isinstance(node, ast.FunctionDef)
    ]
    assert functions
    assert [function.name for function in functions if function.args.posonlyargs] == []
