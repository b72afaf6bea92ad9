"""Writes python/tensorferry/_core.pyi from the installed extension. `make stub` runs it."""

import importlib
from pathlib import Path

from nanobind.stubgen import StubGen  # type: ignore[import-untyped]

STUB = Path(__file__).resolve().parents[1] / "python/tensorferry/_core.pyi"


def generated() -> str:
    module = importlib.import_module("tensorferry._core")
    generator = StubGen(module, quiet=True)
    generator.put(module)
    return str(generator.get())


if __name__ == "__main__":
    STUB.write_text(generated(), encoding="utf-8")
