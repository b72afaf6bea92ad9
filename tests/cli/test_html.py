"""`ferry devices --html` writes its page safely. test_html_page.py looks at the page in a browser."""

import copy
import dataclasses
import os
import pickle
import re
import resource
import shutil
from pathlib import Path

import pytest
import torch

import tensorferry
from support import ferry, save
from support.manual import ROOT


@pytest.fixture(autouse=True)
def _example():
    shutil.copyfile(ROOT / "examples/model.ckpt", "model.ckpt")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(*words, status=2, **options):
    before = files()
    done = ferry("devices", *words, status=status, **options)
    assert files() == before
    return done.stderr


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_report_is_printed_as_well(flags):
    Path("page.html").write_text("An older page.")
    done = ferry("devices", "model.ckpt", *flags, "--html", "page.html")
    assert done.stdout == ferry("devices", "model.ckpt", *flags).stdout
    assert done.stderr == "Wrote page.html.\n"
    assert Path("page.html").read_text().startswith("<!doctype html>")


def test_every_front_end_gives_the_same_page():
    page = ferry("devices", "model.ckpt", "--html", "/dev/stdout").stdout
    with tensorferry.open("model.ckpt") as checkpoint:
        report = checkpoint.device_report()
        assert checkpoint.save_html("page.html") == report
    assert Path("page.html").read_text() == report.to_html() == page
    assert tensorferry.inspect("model.ckpt").to_html() == page


def test_a_report_is_still_plain_data():
    report = tensorferry.open("model.ckpt").device_report()
    assert pickle.loads(pickle.dumps(report)) == copy.deepcopy(report) == report
    assert dataclasses.asdict(report)["tensors"] == 34


@pytest.mark.posix
def test_the_input_is_never_replaced():
    os.rename("model.ckpt", "model.html")
    os.symlink("model.html", "link.html")
    os.link("model.html", "twin.html")
    for out in ("model.html", "./model.html", "link.html", "twin.html"):
        assert f"{out} is a file of the input" in refused("model.html", "--html", out)
    with open("model.html") as file:
        assert "is a file of the input" in refused("-", "--html", "model.html", stdin=file)
    with pytest.raises(tensorferry.ArgumentError, match="is a file of the input"):
        tensorferry.open("model.html").save_html("link.html")


def test_no_file_of_a_folder_is_replaced():
    ferry("convert", "model.ckpt", "shards", "--root", "state_dict", "--max-shard-size", "16KB")
    save({"lr": torch.ones(1)}, "shards/optimizer.pt")
    for file in Path("shards").iterdir():
        assert "is a file of the input" in refused("shards", "--html", file)


def test_another_checkpoint_is_not_taken_for_the_output():
    save({"w": torch.ones(1)}, "other.pt")
    assert "Choose a name that ends in .html" in refused("--html", "other.pt", "model.ckpt")
    Path("empty").touch()
    ferry("devices", "model.ckpt", "--html", "empty")
    assert Path("empty").stat().st_size > 0


@pytest.mark.posix
def test_a_failure_leaves_the_old_page():
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    Path("page.html").write_text("An older page.")
    Path("cut.ckpt").write_bytes(Path("model.ckpt").read_bytes()[:5000])
    assert "page.html" in refused("model.ckpt", "--html", "page.html", status=1, preexec_fn=limit_file_size)
    assert "cut.ckpt" in refused("cut.ckpt", "--html", "page.html", status=1)
    assert "missing" in refused("model.ckpt", "--html", "missing/page.html", status=1)
    assert "/dev/stdout" in refused("model.ckpt", "--html", "-")


def test_the_page_names_nothing_outside_itself():
    page = tensorferry.inspect("model.ckpt").to_html()
    assert not re.search(r"https?:|url\(|@import|\b(src|href)=", page)
