"""The page of `ferry devices --html` and of a notebook, as a reader meets it in headless Chromium."""

import copy
import io
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image, ImageStat

import tensorferry
from support import ferry, listing, save
from support.browser import PROGRAM, Browser
from support.manual import ROOT

SELECTED = ".row[aria-selected=true]"
BOX = "e.getBoundingClientRect().toJSON()"


@pytest.fixture(scope="module")
def chromium():
    if "FERRY_CHROMIUM" not in os.environ and not shutil.which(PROGRAM):
        pytest.skip("The HTML page was not tested: install `chromium`, or name a browser in FERRY_CHROMIUM.")
    browser = Browser()
    yield browser
    browser.close()


@pytest.fixture
def show(chromium):
    """Opens the page of a file, or the given markup. No page may cause an error or load anything."""
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")

    def show(file="model.ckpt", markup=None, **options):
        if markup is None:
            ferry("devices", file, "--html", "page.html")
        else:
            Path("page.html").write_text(markup, encoding="utf-8")
        return chromium.open("page.html", **options)

    yield show
    assert chromium.complaints == []
    assert chromium.requests == [Path("page.html").resolve().as_uri()]


def leaf_paths(page):
    return page.each(".row:not([aria-expanded])", "e.title")


def headings(page, frame=None):
    return page.each("h2", "e.lastChild.textContent", frame)


def test_it_says_what_the_command_says(show):
    page = show()
    assert page.each("h1, #facts") == ["model.ckpt", "torch-zip · 34 tensors · 50.7 KiB"]
    assert page.each("#legend button") == ["cuda:338.7 KiB", "cpu12.0 KiB"]
    assert headings(page) == ["1 stray", "How to fix it", "1 stored torch.device value", "Not examined"]
    assert page.each(".urgent li") == ["state_dict/worst_imageon cpu, belongs on cuda:3"]
    assert page.each(".cell.stray") == ["worst_image12.0 KiBcpu"]
    assert sorted(page.each("#map .mark")) == ["!", "i"]


@pytest.mark.posix
def test_the_copied_commands_fix_the_file(show):
    page = show(shutil.copyfile("model.ckpt", "it's  <mine>.ckpt"))
    page.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    page.click(".purpose button")
    commands = page.each(".command")
    assert page.evaluate("navigator.clipboard.readText()") == commands[0]
    assert page.evaluate("getSelection().toString()") == commands[0]
    for command in commands:
        subprocess.run(command, shell=True, check=True, stdout=subprocess.DEVNULL)
    fixed = list(Path().glob("*mine>-*.ckpt"))
    assert len(fixed) == 3
    assert not any(tensorferry.inspect(file).strays for file in fixed)


@pytest.mark.parametrize("seed", range(3))
def test_areas_follow_bytes_and_every_storage_counts_once(show, seed):
    draw = random.Random(seed)
    state = {f"t{i}": torch.zeros(draw.randrange(500, 9000)) for i in range(draw.randrange(3, 20))}
    sizes = {key: tensor.nbytes for key, tensor in state.items()} | {"left": 4000, "right": 12000}
    flat = torch.zeros(4000)
    page = show(save(state | {"tied": state["t0"], "left": flat[:1000], "right": flat[1000:]}, "a.pt"))
    size = ferry("devices", "a.pt").stdout.splitlines()[0].split(", ")[-1]
    assert page.each("#facts")[0].endswith(f"{len(sizes) + 1} tensors · {size}")
    (whole,) = page.each("#map", BOX)
    cells = page.each(".cell", BOX)
    for nbytes, box in zip(sorted(sizes.values(), reverse=True), cells, strict=True):
        expected = nbytes / sum(sizes.values()) * whole["width"] * whole["height"]
        assert abs((box["width"] + 1) * (box["height"] + 1) - expected) <= box["width"] + box["height"] + 3
        assert box["right"] <= whole["right"] + 1
        assert box["bottom"] <= whole["bottom"] + 1
        covered = [c for c in cells if c["x"] <= box["x"] < c["right"] and c["y"] <= box["y"] < c["bottom"]]
        assert covered == [box]


def test_sizes_are_rounded_as_the_command_rounds_them(show):
    sizes = [0, 1023, 1024, 1280, 1792, 1024 * 1024 - 1, 1310720]
    page = show(save({f"t{size}": torch.zeros(size, dtype=torch.uint8) for size in sizes}, "a.pt"))
    printed = [" ".join(line.split()[4:6]) for line in ferry("ls", "a.pt").stdout.splitlines()[1:-1]]
    assert page.each(".row .size") == printed


def test_data_outside_tensors_takes_its_share(show):
    state = {
        "state_dict": {"weight": torch.ones(6)},
        "hyper_parameters": {"set": np.zeros(100_000), "lr": 0.1},
    }
    page = show(save(state, "a.pt"))
    size = ferry("devices", "a.pt").stdout.splitlines()[0].split(", and ")[1]
    assert page.each("#facts") == [f"torch-zip · 1 tensor · 24 B · {size}"]
    assert "1 large value" in headings(page)
    assert page.each(".cell") == ["hyper_parameters/set781.2 KiBnot tensors"]
    assert leaf_paths(page) == ["state_dict/weight", "hyper_parameters/set", "<small values>"]
    page = show(markup=tensorferry.open("a.pt").inventory("hyper_parameters").to_html())
    assert leaf_paths(page) == ["hyper_parameters/set"]


def test_a_stray_of_four_bytes_is_marked_and_can_be_clicked(show):
    state = {"net.weight": torch.zeros(500_000), "net.scale": torch.ones(1)}
    page = show(save(state, "a.pt", "cuda:0", {"net.scale": "cpu"}))
    page.click("#map .mark.stray")
    assert page.each(SELECTED, "e.title") == ["net.scale"]
    assert "stray: on cpu, belongs on cuda:0" in page.each("#detail")[0]


def test_the_keyboard_reaches_everything(show):
    page = show()

    def selected_after(*keys):
        page.press(*keys)
        (row,) = page.each(SELECTED, "[e.id, e.title]")
        assert page.evaluate("document.activeElement.getAttribute('aria-activedescendant')") == row[0]
        return row[1]

    page.press("Tab", "Tab", "Enter")  # The second button of the legend is the CPU's.
    assert page.each("#matches") == ["9 found, 12.0 KiB"]
    page.press("Enter")
    assert selected_after("Tab", "Tab", "Tab") == "state_dict"
    assert selected_after("ArrowLeft", "ArrowDown") == "optimizer_states/0/state"
    assert selected_after("ArrowRight", "ArrowRight", "ArrowRight") == "optimizer_states/0/state/0/step"
    page.press("Enter")
    assert page.each("#crumbs button") == ["Everything", "optimizer_states/0/state", "0"]
    assert page.each(".cell .name") == ["exp_avg", "exp_avg_sq"]
    page.press("Escape")
    assert page.each("#crumbs button")[-1] == "optimizer_states/0/state"
    assert selected_after("End") == "hyper_parameters/device"
    assert page.each("#crumbs button") == ["Everything"]
    assert selected_after("Home") == "state_dict"
    assert selected_after("Tab", "Enter") == "state_dict/worst_image"  # This follows the stray's link.


def test_a_search_narrows_the_tree_and_dims_the_map(show):
    page = show()
    page.press(*"/ENCODER*bias")
    assert leaf_paths(page) == [p for p in listing("model.ckpt") if "encoder" in p and "bias" in p] != []
    page.press(*"x")
    assert (page.each("#matches"), leaf_paths(page)) == (["None found"], [])
    page.click("#clear")
    page.press(*"stray", "Enter")
    assert leaf_paths(page) == page.each(SELECTED, "e.title") == ["state_dict/worst_image"]
    assert page.each(".cell:not(.dimmed) .name") == ["worst_image"]


def test_a_click_zooms_in_and_out(show):
    page = show()
    page.click(".frame", "state_dict")
    assert page.each("#crumbs button") == ["Everything", "state_dict"]
    page.click(".cell", "best_image")
    assert page.each(SELECTED, "e.title") == ["state_dict/best_image"]
    page.click("#crumbs button", "Everything")
    assert "optimizer_states/0/state" in page.each(".frame .name")


AWKWARD_KEYS = [
    "</script><script>document.title = 'changed'</script>",
    "<!--<script>",
    "<img src=x onerror=\"document.title = 'changed'\">",
    "</title></noscript></pre>'&amp;",
    "{{script}}",
    "__proto__",
    "constructor.a",
    "\u202egpj.exe\u2066",
    "\udc80\x00\r\n\u2028",
    "שלום.😀",
    "",
    "..a..b.",
]


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.posix
def test_the_text_of_a_file_stays_text(show, in_notebook):
    name = os.fsdecode(b"<img src=x>&lt;'\"\xff.pt")
    state = {"weight": torch.ones(99)} | {key: torch.ones(2) for key in AWKWARD_KEYS}
    with open(name, "wb") as file:
        save(state, file, "</script><b>", {"weight": "cuda:0"})
    inventory = tensorferry.inspect(name)
    page = show(markup=inventory._repr_html_() if in_notebook else inventory.to_html(), height=1500)
    frame = 0 if in_notebook else None
    page.settle()
    assert page.each("title, h1", frame=frame) == ["<img src=x>&lt;'\"\\xff.pt"] * 2
    assert page.each(".row", "e.title", frame) == list(listing(name))
    assert page.each("#legend strong", frame=frame) == ["</script><b>", "cuda:0"]
    assert page.each("img, b, script", "e.localName", frame) == ["script", "script"]
    assert all(text.isprintable() for text in page.each(".row, .cell, li", frame=frame))


def test_the_policy_stops_markup_that_got_in(chromium):
    page = tensorferry.inspect(ROOT / "examples/model.ckpt").to_html()
    extra = "<script>document.title = 'changed'</script><style>h1 { display: none }</style>"
    Path("page.html").write_text(page.replace("<header>", extra + "<header>"))
    chromium.open("page.html")
    assert chromium.evaluate("document.title").endswith("model.ckpt")
    assert chromium.each("h1", "e.checkVisibility()") == [True]
    assert chromium.evaluate("fetch('data:,').then(() => 'loaded', () => 'refused')") == "refused"


def test_extreme_keys_and_files_without_bytes_are_shown(show):
    deep = ".".join("x" * 50_000)
    page = show(
        save({deep: torch.ones(1), deep + ".y": torch.ones(1), "z" * 1_000_000: torch.ones(1)}, "a.pt")
    )
    assert len(leaf_paths(page)) == 3
    assert leaf_paths(show(save(torch.ones(1), "a.pt"))) == ["<root>"]
    for state in ({}, {"weight": torch.ones(9, device="meta")}):
        page = show(save(state, "a.pt"))
        page.press("/", "Enter", "Tab", "End", "Enter")
        assert (page.each("#map p"), leaf_paths(page)) == (["There are no bytes to draw."], list(state))
        assert page.complaints == []


@pytest.mark.native
def test_fifty_thousand_tensors_need_few_elements(show):
    keys = [f"layers.{i // 1000}.experts.{i % 1000}.w" for i in range(25_000)]
    keys += [f"t{i}" for i in range(25_000)]
    safetensors.numpy.save_file(dict.fromkeys(keys, np.zeros(1, np.float32)), "big.safetensors")
    page = show("big.safetensors")
    page.click(".row", "layers")
    assert page.each(".row", "e.title")[:4] == ["layers", *(f"layers.{i}.experts" for i in range(3))]
    assert Path("page.html").stat().st_size < 3_000_000
    page.press("/", "t", "Enter", "End")
    assert page.each("#matches") == ["50,000 found, 195.3 KiB"]
    assert page.each(SELECTED, "e.title") == ["t9999"]
    assert len(page.each("*", "0")) < 2000


def test_a_long_list_of_findings_continues_in_the_tree(show):
    state = {"weight": torch.ones(99), "loose": {f"t{i}": torch.ones(2) for i in range(9)}}
    page = show(save(state, "a.pt", "cpu", {"weight": "cuda:0"}))
    page.click(".urgent button", "Show all 9")
    assert leaf_paths(page) == [f"loose/t{i}" for i in range(9)]


def test_a_folder_has_its_strays_marked_and_its_gaps_named(show):
    os.makedirs("run/inner")
    for name in ("run/a.ckpt", "run/inner/pytorch_model.bin", "run/inner/b of c.ckpt"):
        shutil.copyfile("model.ckpt", name)
    save({"w": torch.ones(1)}, "run/clean.pt")
    Path("run/net.onnx").write_bytes(b"\x08\x07")
    report = json.loads(ferry("devices", "run", "--json").stdout)
    page = show("run", height=1200)
    page.press(*"/stray")
    assert leaf_paths(page) == [path for path in listing("run") if path.endswith("worst_image")]
    assert len(leaf_paths(page)) == len(report["strays"]) == 3
    assert f"{report['unexamined'][0]}." in page.each("li")


def test_a_verdict_covers_only_what_was_examined(show):
    assert headings(show(save({"w": torch.ones(1)}, "a.pt")))[0] == "No strays"
    inventories = [tensorferry.inspect(io.BytesIO(Path("a.pt").read_bytes())), tensorferry.inspect("a.pt")]
    shutil.copyfile("model.ckpt", "a.pt")  # The second inventory is now out of date.
    for inventory in inventories:
        page = show(markup=inventory.to_html())
        assert (headings(page), leaf_paths(page)) == (
            ["No strays in what was examined", "Not examined"],
            ["w"],
        )


def test_a_copied_report_is_drawn_by_section(show):
    page = show(markup=copy.copy(tensorferry.open("model.ckpt").device_report()).to_html())
    assert page.each("#facts") == ["torch-zip · 34 tensors · 50.7 KiB"]
    assert headings(page)[:2] == ["1 stray", "How to fix it"]


def test_a_notebook_shows_several_and_keeps_its_own_look(show):
    model = torch.nn.Linear(2, 2)
    model.mask = torch.ones(2)
    results = [tensorferry.inspect("model.ckpt"), tensorferry.open("model.ckpt").device_report()]
    outputs = "".join(result._repr_html_() for result in [*results, tensorferry.audit(model)])
    notebook = "<!doctype html><meta charset=utf-8><style>.row { display: none }</style><h1 id=map>Mine</h1>"
    look = "Array.from(getComputedStyle(e), name => getComputedStyle(e).getPropertyValue(name))"
    alone = show(markup=notebook, height=2400).each("h1", look)
    page = show(markup=notebook + outputs, height=2400)
    assert page.each("h1", look) == alone
    assert page.each("iframe", "e.contentDocument") == [None] * 3
    assert headings(page, 0) == headings(page, 1) != []
    assert headings(page, 2) == ["No strays", "1 unregistered tensor", "Not examined"]
    assert page.each(".row", "e.checkVisibility() && e.title", 2) == ["weight", "bias", "mask"]
    assert page.each("pre")[:2] == [repr(result) for result in results]


# The canvas turns any CSS colour into sRGB, and the formula is that of WCAG 2.
CONTRAST = """(() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = colour => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const pixel = canvas.getImageData(0, 0, 1, 1).data;
    const [r, g, b] = Array.from(pixel, v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let behind = e;
  while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
  const ratio = luminance(getComputedStyle(e).color) / luminance(getComputedStyle(behind).backgroundColor);
  return Math.max(ratio, 1 / ratio);
})()"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_is_readable_in_both_schemes_and_without_colour(show, scheme):
    devices = {f"part{i}.weight": f"cuda:{i}" for i in range(8)} | {"part0.mask": "cpu"}
    page = show(save({key: torch.ones(99) for key in devices}, "a.pt", place=devices), scheme=scheme)
    page.click(".row")
    assert min(page.each("body :is(h1, h2, p, li, span, code, button, kbd, strong)", CONTRAST)) >= 4.5
    grey = Image.open(io.BytesIO(page.screenshot())).convert("L")
    assert (ImageStat.Stat(grey).mean[0] < 128) == (scheme == "dark")
    patterns = set()
    for box in page.each("#legend .swatch", BOX):
        swatch = grey.crop((box["x"] + 3, box["y"] + 3, box["x"] + 19, box["y"] + 19))
        darkest, lightest = swatch.getextrema()
        assert lightest - darkest >= 20 or not patterns  # Only the first device is plain.
        patterns.add(bytes(2 * value > darkest + lightest for value in swatch.tobytes()))
    assert len(patterns) == len(devices)


@pytest.mark.parametrize("width", [320, 830])
def test_a_narrow_window_does_not_scroll_sideways(show, width):
    page = show(shutil.copyfile("model.ckpt", "long_name_" * 12))
    page.resize(width, 700)
    page.press(*"/weight", "Enter", "Enter")
    page.settle()
    assert page.each("html, #findings, .card", "e.scrollWidth <= e.clientWidth") == [True] * 8
    assert max(page.each(".cell", f"{BOX}.right")) <= page.each("#map", f"{BOX}.right")[0] + 1
