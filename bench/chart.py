"""Draws docs/speed.svg from the tables of docs/benchmarks.md."""

import math
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABELS = {
    "ferry ls L": "List 1 GiB, as a command",
    "ferry edit M": "Remap 50,000 tensors, as a command",
    "load M": "Load 50,000 tensors",
    "save M": "Save 50,000 tensors",
    "load L": "Load 1 GiB",
    "save L": "Save 1 GiB, flushed to disk",
}
WIDTH, LEFT, DECADE, ROW, TOP = 740, 285, 135, 28, 44


def ratios() -> dict[str, str]:
    """Returns each job's speedup over PyTorch, which is in the job's first row of the tables."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("|")]
    return {job: next(row[4] for row in rows if row[0] == job).removesuffix("x") for job in LABELS}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1f2328") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def main() -> None:
    bottom = TOP + ROW * len(LABELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(LEFT, 24, "Times faster than PyTorch (logarithmic scale)"),
    ]
    for power in range(4):
        x = LEFT + power * DECADE
        parts.append(f'<path d="M{x} {TOP - 6}V{bottom}" stroke="#d0d7de"/>')
        parts.append(text(x, bottom + 18, f"{10**power}x", "middle", "#59636e"))
    for row, (job, ratio) in enumerate(ratios().items()):
        y, length = TOP + row * ROW, DECADE * math.log10(float(ratio))
        parts.append(f'<rect x="{LEFT}" y="{y}" width="{length:.0f}" height="18" fill="#2f6fb7"/>')
        parts += [text(LEFT - 10, y + 14, LABELS[job], "end"), text(LEFT + length + 6, y + 14, f"{ratio}x")]
    (DOCS / "speed.svg").write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
