"""The code blocks of the README and the manual. As a script, it writes the C++ ones for tests/libtorch."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGES[page].read_text(encoding="utf-8"))


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


def write_cpp(folder):
    """Types go to types.inc. Each other block becomes a scope of steps.inc, with a sim device for the GPU."""
    types, steps = [], []
    for page in pages_with("cpp"):
        for block in blocks(page, "cpp"):
            code = re.sub(r"(?m)^#include .*\n", "", block).replace("torch::kCUDA", 'torch::Device("sim:0")')
            (types if code.startswith("struct") else steps).append(code)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"types": "".join(types), "steps": "".join(f"{{\n{s}}}\n" for s in steps)}.items():
        file = folder / f"{name}.inc"
        if not file.exists() or file.read_text() != text:  # A new time would compile the tests again.
            file.write_text(text)


if __name__ == "__main__":
    write_cpp(Path(sys.argv[1]))
