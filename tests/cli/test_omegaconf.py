"""Showing and setting the values of an OmegaConf config. The classes here pickle as OmegaConf's do."""

import sys
import types

import pytest
import torch

from support import advised, ferry


@pytest.fixture(autouse=True)
def config(monkeypatch):
    module = types.ModuleType("omegaconf.nodes")
    monkeypatch.setitem(sys.modules, "omegaconf", types.ModuleType("omegaconf"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for name in ("AnyNode", "DictConfig"):
        setattr(module, name, type(name, (), {"__module__": module.__name__}))

    def wrap(value, parent):
        node = module.DictConfig() if isinstance(value, dict) else module.AnyNode()
        node._parent = parent
        if isinstance(value, dict):
            node._content = {key: wrap(item, node) for key, item in value.items()}
        else:
            node._val = value
        return node

    torch.save({"cfg": wrap({"lr": 0.1, "model": {"name": "vit"}}, None)}, "a.pt")


def test_show_gives_each_value_one_line():
    rows = [line.strip("│├└ ").split() for line in ferry("show", "a.pt").stdout.splitlines()]
    assert ["lr", "0.1"] in rows
    assert ["name", '"vit"'] in rows
    assert not any("_parent" in row for row in rows)
    assert "_parent" in ferry("show", "a.pt", "--all").stdout


def test_a_value_changes_within_its_node():
    advice = advised(ferry("edit", "a.pt", "--set", "cfg/lr=1", "-o", "b.pt", status=1).stderr, "Try ")
    for rule in (advice, ["--set", "**/lr=1"]):
        assert "from 0.1 to 1.0" in ferry("edit", "a.pt", *rule, "-o", "b.pt").stdout
        loaded = torch.load("b.pt", weights_only=False)["cfg"]
        assert vars(loaded._content["lr"]) == {"_parent": loaded, "_val": 1.0}


@pytest.mark.parametrize("rule", ["new=1", "_content/new=1", "_content/model={}", "_content/lr=[1]"])
def test_what_would_break_the_config_is_refused(rule):
    assert "OmegaConf" in ferry("edit", "a.pt", "--set", f"cfg/{rule}", "-o", "b.pt", status=1).stderr
