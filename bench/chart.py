"""Draws docs/speed.svg from the tables of docs/benchmarks.md."""

import math
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
LABELS = {
    "save L": "Save 1 GiB, flushed to disk",
    "load L, warm, safetensors": "Load 1 GiB of safetensors",
    "load L, warm, torch zip": "Load 1 GiB of torch zip",
    "load L, cold, safetensors": "Load 1 GiB of safetensors, uncached",
    "load L, cold, torch zip": "Load 1 GiB of torch zip, uncached",
    "load_into L, cold": "Fill a 1 GiB module, uncached",
    "load_into L, warm": "Fill a 1 GiB module",
    "load 1 MB": "Load 1 MB",
    "save 1 KB, durable=False": "Save 1 KB, not flushed",
}
WIDTH, LEFT, EVEN, DOUBLING, ROW, TOP = 760, 270, 365, 85, 28, 44
LEAD, LOSS = "#2f6fb7", "#bc4c00"


def ratios() -> dict[str, str]:
    """Returns each job's speedup over its fastest rival."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in lines if line.startswith("|")]
    return {job: next(row[4] for row in rows if row[0] == job).removesuffix("x") for job in LABELS}


def text(x: float, y: float, words: str, anchor: str = "start", colour: str = "#1f2328") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def position(ratio: float) -> float:
    return EVEN + DOUBLING * math.log2(ratio)


def main() -> None:
    bottom = TOP + ROW * len(LABELS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 30}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(LEFT, 24, "Times faster than the fastest rival (logarithmic scale)"),
    ]
    for tick in (0.5, 1, 2, 4, 8, 16):
        parts.append(f'<path d="M{position(tick):.0f} {TOP - 6}V{bottom}" stroke="#d0d7de"/>')
        parts.append(text(position(tick), bottom + 18, f"{tick}x", "middle", "#59636e"))
    for row, (job, ratio) in enumerate(ratios().items()):
        y, (start, end) = TOP + row * ROW, sorted((EVEN, position(float(ratio))))
        colour = LOSS if start < EVEN else LEAD
        parts.append(f'<rect x="{start:.0f}" y="{y}" width="{end - start:.0f}" height="18" fill="{colour}"/>')
        parts += [text(LEFT - 10, y + 14, LABELS[job], "end"), text(end + 6, y + 14, f"{ratio}x")]
    (DOCS / "speed.svg").write_text("\n".join([*parts, "</svg>\n"]), encoding="utf-8")


if __name__ == "__main__":
    main()
