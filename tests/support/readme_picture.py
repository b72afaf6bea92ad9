"""Run as a module, it takes the README's screenshot. `make picture` does that."""

import io
import subprocess
import tempfile
from pathlib import Path

from PIL import Image

from support.browser import Browser
from support.manual import ROOT


def main():
    browser = Browser()
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "model.html")
        subprocess.run(["ferry", "devices", "model.ckpt", "--html", page], cwd=ROOT / "examples", check=True)
        picture = Image.open(io.BytesIO(browser.open(page, 1200, 760).screenshot()))
    browser.close()
    picture.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
        ROOT / "docs/devices.png", optimize=True
    )


if __name__ == "__main__":
    main()
