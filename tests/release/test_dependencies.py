"""A package that the tests need is declared and imported, so that a missing one fails instead of skipping."""

import ast
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.surface import ROOT

IMPORT_PROBES = {"importorskip", "find_spec"}
IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError"}


def names_in(node):
    """Returns every variable, attribute and imported name under an AST node."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name"}
    return {getattr(each, fields[type(each)]) for each in ast.walk(node) if type(each) in fields}


def optional_imports(tree):
    """Returns the names with which the code asks for a module that it could do without."""
    found = names_in(tree) & IMPORT_PROBES
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler) and node.type:
            found |= names_in(node.type) & IMPORT_ERRORS
        elif isinstance(node, ast.Call) and "suppress" in names_in(node.func):
            found |= names_in(node) & IMPORT_ERRORS
    return found


def imported_packages(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def sources():
    files = sorted((ROOT / "tests").rglob("*.py"))
    assert Path(__file__).resolve() in files
    return {str(file.relative_to(ROOT)): ast.parse(file.read_bytes()) for file in files}


def test_no_test_skips_on_an_import(sources):
    found = {name: probes for name, tree in sources.items() if (probes := optional_imports(tree))}
    assert not found, "Import the package plainly. For a recent part of PyTorch, compare torch.__version__."


@pytest.mark.parametrize(
    "code",
    [
        "numpy = pytest.importorskip('numpy')",
        "from pytest import importorskip as needs",
        "pytest.mark.skipif(not importlib.util.find_spec('numpy'), reason='')",
        "try: import numpy\nexcept ImportError: numpy = None",
        "try: import numpy\nexcept (OSError, ModuleNotFoundError): pytest.skip()",
        "with contextlib.suppress(ImportError): import numpy",
    ],
)
def test_each_way_to_skip_on_an_import_is_found(code):
    assert optional_imports(ast.parse(code))


def test_every_imported_package_is_declared(sources):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    required = ["tensorferry", *project["dependency-groups"]["test"], *project["build-system"]["requires"]]
    declared = {canonicalize_name(Requirement(line).name) for line in required}
    # A package that is not installed needs no guard, because importing it fails.
    providers = importlib.metadata.packages_distributions()
    undeclared = {
        package: name
        for name, tree in sources.items()
        for package in imported_packages(tree)
        if package in providers and declared.isdisjoint(map(canonicalize_name, providers[package]))
    }
    assert not undeclared, "Add these to the test group of pyproject.toml."
