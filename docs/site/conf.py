"""Configures the site that `make docs` builds. Its source folder is the repository's root."""

import re
import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
sys.path.insert(0, str(HERE))

project = html_title = "tensorferry"
extensions = ["myst_parser", "breathe", "python_api", "cpp_api"]
root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "SECURITY.md", "docs/*.md", "docs/site/*.md"]
exclude_patterns = [".*", "build", "shared"]

# Headings get the anchors that they have in the repository, and text stays as it was typed.
myst_heading_anchors = 6
myst_enable_extensions = ["fieldlist"]
smartquotes = False
highlight_language = "none"

maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"

breathe_projects = {project: str(ROOT / "build/docs/xml")}
breathe_default_project = project
breathe_show_include = False

html_theme = "furo"
html_copy_source = html_show_copyright = False
html_static_path = ["style.css"]
html_css_files = ["style.css"]


def navigation(readme: str) -> str:
    """Returns the sidebar. The manual's pages come in the order of the README's table, and then others."""
    listed = re.findall(r"\]\((docs/[\w-]+\.md)", readme.rpartition("## Manual")[2])
    present = sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))
    groups = {
        "Manual": list(dict.fromkeys(listed + present)),
        "API reference": [f"docs/site/{page}.md" for page in ("python", "cpp", "libtorch")],
        "Project": [page for page in ("CONTRIBUTING.md", "SECURITY.md") if (ROOT / page).exists()],
    }
    return "".join(
        "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])
        for caption, pages in groups.items()
    )


def site_link(page: Path, link: str) -> str:
    """Returns a link's target on the site, which cannot show a folder as the repository does."""
    target = (page.parent / link).resolve()
    if not target.is_dir():
        return link
    if target.is_relative_to(ROOT / "include"):
        return "/docs/site/cpp.md"
    archive = Path("build/docs/folders") / target.relative_to(ROOT)
    shutil.make_archive(str(ROOT / archive), "zip", target.parent, target.name)
    return f"/{archive}.zip"


def adapt_page(app: Sphinx, name: str, source: list[str]) -> None:
    source[0] = re.sub(
        r"(?<=\]\()[\w.][\w./-]*(?=\))", lambda link: site_link(ROOT / name, link[0]), source[0]
    )
    if name == root_doc:
        source[0] += navigation(source[0])


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copyfile(app.outdir / f"{root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", adapt_page)
    app.connect("build-finished", add_index)
