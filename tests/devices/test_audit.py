"""`ferry.audit`: which tensors a model holds, which `Module.to` misses, and which are out of place."""

import copy
import hashlib
import html
import json
import random
import re

import pytest
import torch
from torch import nn

import tensorferry as ferry


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    model[1].register_buffer("scratch", torch.ones(2), persistent=False)
    model[0].masks = [torch.ones(5, dtype=torch.bool)]
    model.helpers = [nn.Linear(1, 1, bias=False)]
    return model


def stepped(model):
    optimizer = torch.optim.Adam(model[0].parameters(), lr=torch.tensor(0.1), foreach=False)
    model[0](torch.ones(3, device=model[0].weight.device)).sum().backward()
    optimizer.step()
    return optimizer


def strays(*objs):
    return {row.path: torch.device(row.belongs_on) for row in ferry.audit(*objs).strays}


def test_roles_sizes_and_what_is_saved(model):
    rows = {row.path: row for row in ferry.audit(stepped(model), model)}
    expected = {
        "0.weight": ("parameter", True),
        "0.weight/grad": ("gradient", False),
        "0.masks/0": ("unregistered", False),
        "1.running_mean": ("buffer", True),
        "1.scratch": ("buffer", False),
        "helpers/0/weight": ("unregistered", False),
        "optimizer/state/1/exp_avg": ("optimizer_state", True),
        "optimizer/state/1/step": ("bookkeeping", True),
        "optimizer/param_groups/0/lr": ("bookkeeping", True),
    }
    assert {path: (rows[path].role, rows[path].saved) for path in expected} == expected
    weight = rows["0.weight"]
    assert (weight.device, weight.dtype, weight.shape, weight.nbytes) == ("cpu", "float32", (2, 3), 24)


def test_pytorch_agrees_on_what_is_saved_and_what_is_missed(model, device):
    model.tied = model[0].weight
    rows = ferry.audit(model)
    assert {row.path for row in rows if row.saved} == set(model.state_dict())
    assert not rows.strays
    unregistered = {row.path for row in rows if row.role == "unregistered"}
    assert strays(model.to(device)) == dict.fromkeys(unregistered, device)
    assert not strays(ferry.to(model, device))


def saved_paths(model):
    return {row.path for row in ferry.audit(model) if row.saved}


def saved_keys(model):
    return {key for key in model.state_dict() if not key.endswith("_frozen_fingerprints")}


WRAPPERS = {
    "alone": lambda model: model,
    "in a parent": lambda model: nn.ModuleDict({"twin": nn.Sequential(nn.Linear(1, 1)), "net": model}),
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "copied": copy.deepcopy,
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_excluded_tensors_are_not_saved(model, wrap):
    model.tied = model[0].weight
    model[0].bias.requires_grad_(False)
    everything = saved_keys(model)
    with (
        ferry.exclude(model, "tied", "*.running_*"),
        ferry.exclude(model[1], "num_batches_tracked"),
        ferry.exclude_frozen(model),
    ):
        assert saved_keys(model) == {"0.weight", "1.weight", "1.bias"}
        wrapped = wrap(model)
        assert saved_paths(wrapped) == saved_keys(wrapped)
    assert saved_paths(model) == everything


def test_a_parameter_that_is_unfrozen_or_frozen_late_is_saved(model):
    model[0].requires_grad_(False)
    ferry.exclude_frozen(model)
    model[0].bias.requires_grad_(True)
    model[1].requires_grad_(False)
    assert saved_paths(model) == saved_keys(model) >= {"0.bias", "1.weight"}
    assert "0.weight" not in saved_paths(model)
    model.to("meta")
    assert saved_paths(model) == saved_keys(model) >= {"0.weight"}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight[1, 2].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.add_(0),
        lambda layer: layer.load_state_dict(nn.Linear(3, 2).state_dict()),
        nn.Module.double,
    ],
)
def test_a_frozen_parameter_that_was_changed_or_cast_is_saved(model, change):
    model[0].requires_grad_(False)
    ferry.exclude_frozen(model)
    change(model[0])
    assert saved_paths(model) == saved_keys(model)


def test_a_lazy_module_has_rows():
    assert {"weight", "running_mean"} <= {row.path for row in ferry.audit(nn.LazyBatchNorm1d())}


def test_it_runs_no_state_dict_hook_and_reads_no_frozen_weight(model, monkeypatch):
    ferry.exclude_frozen(model.requires_grad_(False))
    model.register_state_dict_pre_hook(lambda *_: pytest.fail("a hook ran"))
    monkeypatch.setattr(hashlib, "sha256", lambda *_: pytest.fail("a weight was hashed"))
    assert saved_paths(model) == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


def test_optimizer_state_that_was_left_behind(model, device):
    optimizer = stepped(model)
    ferry.to(model, device)
    names = [f"optimizer/state/{index}/{name}" for index in "01" for name in ("exp_avg", "exp_avg_sq")]
    assert strays(model, optimizer) == dict.fromkeys(names, device)
    assert not strays(model, ferry.to(optimizer, device))


def test_a_model_split_over_accelerators_has_no_strays_but_real_ones(device, other_device):
    model = nn.Sequential(nn.Linear(2, 2, device=device), nn.Linear(2, 2, device=other_device))
    model[1].mask = torch.ones(2, device=other_device)
    assert not strays(model)
    model[0].mask = torch.ones(2, device=other_device)
    model.append(nn.Linear(1, 1, bias=False))
    assert strays(model).keys() == {"0.mask", "2.weight"}
    assert strays(model)["0.mask"] == device


def test_a_second_model_has_a_home_and_a_name_of_its_own(device):
    rows = ferry.audit(nn.Linear(1, 1, False, device), nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    assert [row.path for row in rows] == ["weight", "Linear/weight", "Linear2/weight"]
    assert not rows.strays


def strays_in_file(obj, path="saved.pt"):
    torch.save(obj, path)
    return {row.path: torch.device(row.belongs_on) for row in ferry.inspect(path).strays}


@pytest.mark.parametrize("name", ["ema", "model_ema", "EMA2", "averaged"])
def test_a_copy_of_the_weights_is_a_model_of_its_own(name, device):
    model = nn.ModuleDict({"net": nn.Linear(9, 9, device=device), name: nn.Sequential(nn.BatchNorm1d(2))})
    assert strays(model) == strays_in_file(model.state_dict()) == {}
    model[name][0].running_var = torch.ones(2, device=device)
    model["schema"] = nn.Linear(1, 1, bias=False)
    expected = {f"{name}.0.running_var": torch.device("cpu"), "schema.weight": device}
    assert strays(model) == strays_in_file(model.state_dict()) == expected


@pytest.mark.parametrize("name", ["swa_model", "teacher", "shadow"])
def test_a_teacher_on_the_cpu_is_a_stray_in_a_live_model_but_not_in_a_file(name, device):
    model = nn.ModuleDict({"net": nn.Linear(9, 9, device=device), name: nn.Linear(1, 1, bias=False)})
    assert (strays(model), strays_in_file(model.state_dict())) == ({f"{name}.weight": device}, {})
    model[name] = torch.optim.swa_utils.AveragedModel(model[name])
    assert not strays(model)


def test_rng_state_in_a_buffer_stays_on_the_host_and_is_no_stray(model, device):
    model.register_buffer("rng_state", torch.get_rng_state())
    assert not strays(ferry.to(model, device))
    assert model.rng_state.is_cpu


def test_explain_names_a_copy_that_is_called_on_the_wrong_device(device):
    model = nn.ModuleDict({"student": nn.Linear(9, 9, device=device), "teacher": nn.Linear(2, 2)})
    batch = torch.ones(1, 2, device=device)
    with pytest.raises(RuntimeError) as caught, ferry.explain(model):
        model["teacher"](batch)
    note = "\n".join(caught.value.__notes__)
    assert "teacher.weight" in note
    assert f'ferry.to(model, "{device}")' in note
    assert ferry.to(model, device)["teacher"](batch).device == device


MODULE_NAMES = [
    "0",
    "encoder",
    "head",
    "ema",
    "model_ema",
    "averaged",
    "schema",
    "net",
    "model",
    "state",
    "generator",
    "optimizer",
    "scheduler",
]
BUFFER_NAMES = ["running_mean", "mask", "mu", "eta", "lr", "base_lrs", "scale", "rng_state"]


def random_module(rng, devices, home, depth):
    """Builds a tree in which most tensors are on their parent's device. Every weight has a weight's name."""

    def anywhere(usual, chance):
        return rng.choice(devices) if rng.random() < chance else usual

    module, home = nn.Module(), anywhere(home, 0.3)
    for name in rng.sample(["weight", "bias"], rng.randint(0, 2)):
        values = torch.zeros(rng.choice([1, 4, 30]), device=anywhere(home, 0.15))
        module.register_parameter(name, nn.Parameter(values))
    for name in rng.sample(BUFFER_NAMES, rng.randint(0, 2)):
        if name == "rng_state":
            values = torch.get_rng_state()
        else:
            dtype, shape = rng.choice([torch.float32, torch.uint8]), rng.choice([(), (1,), (5,)])
            values = torch.zeros(shape, dtype=dtype, device=anywhere(home, 0.3))
        module.register_buffer(name, values)
    for name in rng.sample(MODULE_NAMES, rng.randint(1, 3) if depth else 0):
        module.add_module(name, random_module(rng, devices, home, rng.randrange(depth)))
    if (weights := list(module.parameters())) and rng.random() < 0.2:
        module.weight_tied = rng.choice(weights)
    if rng.random() < 0.3:
        module.plain = torch.zeros(rng.choice([(), (5,)]), device=anywhere(home, 0.5))
    return module


def as_dotted(path):
    return re.sub('_(modules|parameters|buffers)/|"', "", path).replace("/", ".")


def test_strays_are_the_same_live_and_in_a_file(device, other_device):
    devices, with_strays = [torch.device("cpu"), device, other_device], 0
    for seed in range(200):
        model = random_module(random.Random(seed), devices, device, depth=3)
        if not list(model.parameters()):  # A file without a weight's name is taken to hold only weights.
            continue
        live = strays(model)
        with_strays += bool(live)
        saved = {path: home for path, home in live.items() if not path.endswith("plain")}
        assert strays_in_file(model.state_dict()) == saved, seed
        nested = strays_in_file({"state_dict": model.state_dict(), "epoch": 3})
        assert nested == {f"state_dict/{path}": home for path, home in saved.items()}, seed
        pickled = {as_dotted(path): home for path, home in strays_in_file(model).items()}
        assert pickled == live, seed
    assert 50 < with_strays < 190


def test_a_dtype_that_the_engine_lacks_is_an_error_that_names_it():
    class FromTheFuture(torch.Tensor):
        dtype = "torch.float3"

    with pytest.raises(ferry.Error, match="float3 is unknown to tensorferry") as caught:
        ferry.audit([torch.ones(1).as_subclass(FromTheFuture)])
    assert "update tensorferry" in caught.value.remedy


def test_every_kind_of_tensor_has_a_row():
    whole = torch.ones(4)
    tensors = [
        torch.eye(2).to_sparse_csr(),
        torch.quantize_per_tensor(whole, 1, 0, torch.qint8),
        torch.nested.nested_tensor([whole, whole[1:]]),
        torch.nested.nested_tensor([whole, whole[1:]], layout=torch.jagged),
        torch.ones(2, device="meta"),
        nn.UninitializedParameter(),
        whole,
        whole[1:],
    ]
    rows = ferry.audit(tensors).tensors
    assert [row.kind for row in rows] == ["sparse", "quantized", "nested", "nested", "meta", *["dense"] * 3]
    assert rows[2].shape == rows[3].shape == (2, None)
    assert (rows[-1].storage, rows[-1].nbytes) == (rows[-2].storage, 12)
    assert len(ferry.audit()) == len(ferry.audit(nn.ReLU())) == 0


def test_it_runs_none_of_the_objects_code():
    class Touchy:
        def __getattr__(self, name):
            pytest.fail(f"{name} was asked for")

        boom = property(lambda self: pytest.fail("a property ran"))

    touchy = Touchy()
    touchy.tensor = torch.ones(1)
    assert [row.path for row in ferry.audit([touchy])] == ["0/tensor"]


@pytest.mark.parametrize("name", ["\x1b[2Jx", "a\nb", "\u202eevil", "\udc80", "<script>alert(1)</script>"])
def test_names_are_escaped(name):
    inventory = ferry.audit({name: torch.ones(1)})
    text, markup = repr(inventory), inventory._repr_html_()
    assert all(line.isprintable() for line in text.split("\n"))
    assert text.count("\n") == repr(ferry.audit({"a": torch.ones(1)})).count("\n")
    assert markup.count("<") == ferry.audit({"a": torch.ones(1)})._repr_html_().count("<")
    assert text in html.unescape(markup)
    assert len(json.loads(inventory.to_json())["tensors"]) == 1


def test_the_page_offers_a_move_only_if_it_moves_just_the_strays(model, device, other_device):
    def commands(*objects):
        (data,) = re.findall(r'(?s)"application/json">(.*?)</script>', ferry.audit(*objects).to_html())
        return [fix["command"] for fix in json.loads(data)["fixes"]]

    objects = [model, stepped(model)]
    model.to(device)
    (command,) = commands(*objects)
    eval(command, {"ferry": ferry, "objects": objects})
    assert (strays(*objects), commands(*objects), model[0].masks[0].device) == ({}, [], torch.device(device))
    model[1].to(other_device)
    model[0].masks[0] = model[0].masks[0].cpu()
    assert strays(model)
    assert commands(model) == []


def test_the_table_shows_path_device_and_role(model, device):
    lines = str(ferry.audit(model.to(device))).splitlines()
    assert any({"0.masks/0", "cpu", "bool", "unregistered"} <= set(line.split()) for line in lines)
