"""`exclude` and `exclude_frozen`, under plain PyTorch."""

import copy
import gc
import hashlib
import json
import os
import pickle
import warnings
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tensorferry as ferry
from support import assert_same
from support.archives import flip_bit
from support.strategies import CLASSIC_DTYPES, random_tensor

ENTRY = "_frozen_fingerprints"
FROZEN = ["backbone.0.weight", "backbone.0.bias", "backbone.1.weight", "backbone.1.bias"]


class Net(nn.Module):
    def __init__(self, pretrained=0, seed=1, excluding=True):
        super().__init__()
        torch.manual_seed(pretrained)
        self.backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).requires_grad_(False)
        torch.manual_seed(seed)
        self.head = nn.Linear(4, 1)
        self.register_buffer("best_image", torch.rand(seed))
        if excluding:
            self.handles = ferry.exclude(self, "*_image"), ferry.exclude_frozen(self)
            self.handles = self.handles if excluding == "for now" else None

    def forward(self, x):
        return self.head(self.backbone(x))


def trained(net):
    net(torch.randn(8, 4)).square().sum().backward()
    torch.optim.SGD(net.parameters(), 0.1).step()
    net.zero_grad()
    return net


def values(module):
    """All but the image, whatever the state dict leaves out."""
    named = (*module.named_parameters(), *module.named_buffers())
    return [tensor.detach().clone() for name, tensor in named if "image" not in name]


def by_streaming(module, state, **options):
    torch.save(state, "f.pt")
    return ferry.load_into(module, "f.pt", **options)


@pytest.fixture(params=["copying", "assigning", "swapping", "streaming"])
def load(request):
    """Each way of loading a state dict."""
    torch.__future__.set_swap_module_params_on_conversion(request.param == "swapping")

    def plainly(module, state, **options):
        return module.load_state_dict(copy.deepcopy(state), assign=request.param == "assigning", **options)

    yield by_streaming if request.param == "streaming" else plainly
    torch.__future__.set_swap_module_params_on_conversion(False)


def test_only_what_changes_is_saved_and_it_loads_strictly(load):
    source, target = trained(Net()), Net(seed=2)
    image, state = target.best_image.clone(), source.state_dict()
    statistics = [f"backbone.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")]
    assert list(state) == [*statistics, "head.weight", "head.bias", ENTRY]
    assert load(target, state) == ([], [])
    assert_same(values(target), values(source))
    assert torch.equal(target.best_image, image)
    assert [parameter.requires_grad for parameter in target.parameters()] == [False] * 4 + [True] * 2
    assert list(target.state_dict()) == list(state)


def test_an_older_full_checkpoint_loads_whatever_its_image_and_backbone(load):
    source, target = trained(Net(pretrained=5, seed=7, excluding=False)), Net()
    assert load(target, source.state_dict()) == ([], [])
    assert_same(values(target), values(source))
    assert target.best_image.shape == (1,)
    assert "backbone.0.weight" in target.state_dict(), "no new Net would have these values"


@pytest.mark.parametrize("key", ["head.bias", "backbone.1.running_var"])
def test_other_keys_stay_strict(load, key):
    state = Net().state_dict()
    state["other"] = state.pop(key)
    with pytest.raises(RuntimeError, match=key):
        load(Net(), state)
    assert load(Net(), state, strict=False) == ([key], ["other"])


def test_frozen_parameters_are_required_without_their_fingerprints(load):
    state = Net().state_dict()
    del state[ENTRY]
    assert load(Net(), state, strict=False) == (FROZEN, [])


def test_a_fingerprint_of_a_parameter_that_is_gone_is_unexpected(load):
    target = Net()
    target.backbone[0].bias = None
    with pytest.raises(RuntimeError, match=r"backbone\.0\.bias"):
        load(target, Net().state_dict())
    assert load(target, Net().state_dict(), strict=False) == ([], ["backbone.0.bias"])


@pytest.mark.parametrize("strict", [True, False])
def test_a_changed_backbone_is_refused_by_name_and_nothing_is_loaded(load, strict):
    target = Net(seed=2)
    target.backbone[0].bias.data.view(torch.int32)[2] ^= 1
    before = values(target)
    with pytest.raises(
        ferry.Error, match=r"other frozen weights than this module has: backbone\.0\.bias\.\n"
    ):
        load(target, trained(Net()).state_dict(), strict=strict)
    assert_same(values(target), before)


def compile_a_child(net):
    net.backbone = torch.compile(net.backbone, backend="eager")
    return net


WRAPPERS = {
    "parent": lambda net: nn.ModuleDict({"a": nn.Linear(1, 1), "net": net, "net2": nn.Linear(1, 1)}),
    "two parents": lambda net: nn.ModuleList([net, net]),
    "compiled": lambda net: torch.compile(net, backend="eager"),
    "compiled child": compile_a_child,
    "data parallel": nn.DataParallel,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "deep copy": copy.deepcopy,
    "pickled": lambda net: pickle.loads(pickle.dumps(net)),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_exclusions_belong_to_the_module(wrap, load):
    source, target = wrap(trained(Net())), wrap(Net(seed=2))
    state = source.state_dict()
    assert not [key for key in state if "image" in key or ("backbone" in key and "weight" in key)]
    assert load(target, state) == ([], [])
    assert_same(values(target), values(source))
    with pytest.raises(ferry.Error, match=r"0\.weight"):
        load(wrap(Net(pretrained=9)), state)


def test_excluding_through_a_wrapper_reaches_the_model():
    net = Net(excluding=False)
    ferry.exclude(torch.compile(nn.DataParallel(net), backend="eager"), "best_image")
    assert "best_image" not in net.state_dict()


def test_exclusions_of_a_parent_and_a_child_combine(load):
    def make(**options):
        parent = nn.ModuleDict({"net": Net(**options), "extra": nn.PReLU().requires_grad_(False)})
        ferry.exclude_frozen(parent)
        ferry.exclude(parent, "net.backbone.0")
        return parent

    state = make().state_dict()
    assert {key for key in state if ENTRY in key} == {ENTRY, f"net.{ENTRY}"}
    assert load(make(pretrained=3), state) == ([], []), "the parent does not require the part that differs"


def test_handles_take_exclusions_back():
    net = Net(excluding="for now")
    for handle in net.handles:
        handle.remove()
    assert list(net.state_dict()) == list(Net(excluding=False).state_dict())


def tied(frozen=False):
    pair = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3))
    pair[1].weight = pair[0].weight.requires_grad_(not frozen)
    return pair


def test_an_excluded_name_of_a_tied_weight_follows_the_saved_one(load):
    source, target = tied(), tied()
    with warnings.catch_warnings(action="error"):
        ferry.exclude(source, "1.weight"), ferry.exclude(target, "1.weight")
    load(target, source.state_dict())
    assert torch.equal(target[1].weight, source[0].weight)
    assert target[0].weight.data_ptr() == target[1].weight.data_ptr()


def test_tied_frozen_weights_are_left_out_and_stay_tied(load):
    ferry.exclude_frozen(source := tied(frozen=True))
    target = copy.deepcopy(source)
    assert list(source.state_dict()) == ["1.bias", ENTRY]
    load(target, source.state_dict())
    assert target[0].weight is target[1].weight


def test_a_parameter_that_is_trained_and_then_frozen_is_saved(load):
    source, target = trained(Net()).requires_grad_(False), Net()
    ferry.exclude_frozen(source)  # Again, as from a hook that runs at each stage.
    load(target, source.state_dict())
    assert_same(values(target), values(source))
    assert "backbone.0.weight" not in source.state_dict()


def test_a_gradient_shows_training_before_the_call():
    net = Net(excluding=False)
    net(torch.randn(2, 4)).sum().backward()
    ferry.exclude_frozen(net.requires_grad_(False))
    assert "head.weight" in net.state_dict()


def test_a_backbone_that_is_unfrozen_trained_and_refrozen_survives_two_resumes(load):
    source, second, third = trained(Net().requires_grad_(True)), Net(), Net()
    source.backbone.requires_grad_(False)
    load(second, source.state_dict())
    load(third, second.state_dict())
    assert_same(values(third), values(source))


@pytest.mark.parametrize("change", [lambda net: net.backbone[0].weight.data.mul_(2), nn.Module.double])
def test_a_frozen_parameter_that_changes_in_any_way_is_saved(change):
    change(net := Net())
    assert "backbone.0.weight" in net.state_dict()


def test_frozen_parameters_that_have_no_plain_bytes_are_saved():
    kinds = {
        "dense": torch.eye(2),
        "sparse": torch.eye(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.eye(2), 0.5, 0, torch.qint8),
    }
    module = nn.ParameterDict({name: nn.Parameter(t, requires_grad=False) for name, t in kinds.items()})
    ferry.exclude_frozen(module)
    assert set(module.state_dict()) == {"sparse", "quantized", ENTRY}


def test_overwritten_pretrained_values_last_as_long_as_the_checkpoint_that_overwrote_them():
    net, slim, full = Net(), Net().state_dict(), Net(pretrained=4, excluding=False).state_dict()
    net.load_state_dict(full)
    net.load_state_dict(slim)
    assert_same(values(net), values(Net()))
    net.load_state_dict(full)
    del full
    with pytest.raises(ferry.Error, match=r"backbone\.0\.weight"):
        net.load_state_dict(slim)


def test_exclusions_do_not_keep_a_module_alive():
    gc.disable()
    try:
        reference = weakref.ref(Net())
        assert reference() is None
    finally:
        gc.enable()


def test_an_image_that_was_kept_under_inference_mode_does_not_stop_loading(load):
    net = Net()
    with torch.inference_mode():
        net.best_image = torch.ones(1).expand(3, 3)
    assert load(net, Net().state_dict()) == ([], [])
    assert torch.equal(net.best_image, torch.ones(3, 3))


class Noted(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note, self.plain = note, torch.ones(1)
        self.register_buffer("later", None)

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def test_extra_state_empty_buffers_and_former_buffers_can_be_excluded(load):
    ferry.exclude(module := Noted("live"), "_extra_state", "later", "plain")
    assert load(module, {"_extra_state": "old", "later": torch.ones(2), "plain": torch.ones(3)}) == ([], [])
    assert (module.note, module.later) == ("live", None)
    module.later = torch.ones(1)
    assert not module.state_dict()


def test_the_modules_own_load_hooks_still_work(load):
    def rename(module, state, prefix, *_):
        state[prefix + "head.bias"] = state.pop(prefix + "old_bias")

    source, target = trained(Net()), Net(seed=2)
    state = source.state_dict()
    state["old_bias"] = state.pop("head.bias")
    target.register_load_state_dict_pre_hook(rename)
    assert load(target, state) == ([], [])
    assert_same(values(target), values(source))


def test_mistakes_are_pointed_out():
    net = Net(excluding=False)
    with pytest.warns(UserWarning, match=r"learns in head\.weight, head\.bias will not be saved") as caught:
        ferry.exclude(net, "head")
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="no frozen parameters"):
        ferry.exclude_frozen(nn.LazyLinear(2))
    with pytest.raises(ferry.ArgumentError, match=r"(?s)best_imag.*best_image"):
        ferry.exclude(net, "best_imag")
    with pytest.raises(ferry.ArgumentError, match="no selector"):
        ferry.exclude(net)
    with pytest.raises(TypeError, match="module first"):
        ferry.exclude("best_image", net)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_frozen_parameters_on_meta_are_named(load):
    with pytest.warns(UserWarning, match=r"backbone\.0\.weight.* on meta"):
        load(on_meta := Net().to("meta"), Net().state_dict())
    assert on_meta.backbone[0].weight.is_meta


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (b"{", "cannot be read"),
        (b"[]", "cannot be read"),
        (b'{"version":1,"sha256":{"w":3}}', "cannot be read"),
        (b'{"version":2}', "unknown version 2"),
        (3, ENTRY),
    ],
)
def test_an_unreadable_entry_is_refused(load, entry, message):
    entry = torch.tensor(list(entry), dtype=torch.uint8) if isinstance(entry, bytes) else entry
    with pytest.raises(ferry.Error, match=message):
        load(Net(), Net().state_dict() | {ENTRY: entry}, strict=False)


@given(st.lists(st.integers(0, 3), max_size=3), st.sampled_from(CLASSIC_DTYPES), st.booleans())
def test_the_entry_is_as_documented(shape, dtype, reordered):
    tensor = stored = random_tensor(shape, dtype)
    if reordered and shape:
        stored = tensor.transpose(0, -1).contiguous().transpose(0, -1)
    ferry.exclude_frozen(module := nn.ParameterDict({"w": nn.Parameter(stored, requires_grad=False)}))
    data = bytes(tensor.untyped_storage())
    digest = hashlib.sha256(f"{str(dtype)[6:]}{shape}".encode() + data).hexdigest()[:32]
    assert json.loads(bytes(module.state_dict()[ENTRY].tolist())) == {"version": 1, "sha256": {"w": digest}}


@pytest.mark.parametrize("name", ["w", "é\N{GRINNING FACE}", 'a"b\\c/d', "\t\n\x01\x7f"])
def test_the_entry_is_what_the_json_module_writes(name, load):
    module = nn.ParameterDict({key: nn.Parameter(torch.ones(1), requires_grad=False) for key in ("z", name)})
    ferry.exclude_frozen(module)
    digest = hashlib.sha256(b"float32[1]" + bytes(torch.ones(1).untyped_storage())).hexdigest()[:32]
    record = {"version": 1, "sha256": {key: digest for key, _ in module.named_parameters()}}
    assert bytes(module.state_dict()[ENTRY].tolist()) == json.dumps(record, separators=(",", ":")).encode()
    assert load(module, module.state_dict()) == ([], [])


def test_names_that_are_not_valid_unicode_load(load):
    def make(seed):
        net = Net(seed=seed, excluding=False)
        net.register_parameter("\udc80", nn.Parameter(torch.ones(1), requires_grad=False))
        ferry.exclude(net, "best_image"), ferry.exclude_frozen(net)
        return nn.ModuleDict({"\udcff": net})

    source, target = make(1), make(2)
    assert load(target, source.state_dict()) == ([], [])
    assert_same(values(target), values(source))


@pytest.mark.parametrize("name", ["\udc80", "\ud800x\U0001f600", "\uffffd800", "\\udc80"])
def test_any_name_that_the_first_release_fingerprinted_is_still_checked(load, name):
    def make(key, value):
        module = nn.ParameterDict({key: nn.Parameter(torch.full((1,), value), requires_grad=False)})
        ferry.exclude_frozen(module)
        return module

    entry = json.loads(bytes(make("plain", 1.0).state_dict()["_frozen_fingerprints"].tolist()))
    entry["sha256"] = {name: entry["sha256"]["plain"]}
    state = {"_frozen_fingerprints": torch.tensor(list(json.dumps(entry).encode()), dtype=torch.uint8)}
    assert load(make(name, 1.0), state) == ([], [])
    with pytest.raises(ferry.Error, match="frozen"):
        load(make(name, 2.0), state)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.int16])
def test_an_entry_that_was_cast_is_still_checked(dtype, load):
    state = Net().state_dict()
    state[ENTRY] = state[ENTRY].to(dtype)
    assert load(Net(), state) == ([], [])
    with pytest.raises(ferry.Error, match="other frozen weights"):
        load(Net(pretrained=3), state)


def test_the_last_byte_of_a_large_parameter_counts():
    ferry.exclude_frozen(module := nn.Embedding.from_pretrained(torch.zeros(5 * 2**20, 1)))
    state = module.state_dict()
    module.weight[-1] = -0.0
    with pytest.raises(ferry.Error, match="has: weight"):
        module.load_state_dict(state)


def test_the_state_dict_survives_other_tools():
    source = trained(Net())
    state = source.state_dict()
    ferry.save(state, "f.pt")
    safetensors.torch.save_file(state, "f.safetensors")
    cast = {key: value.double() for key, value in state.items()}
    for loaded in (torch.load("f.pt", weights_only=True), safetensors.torch.load_file("f.safetensors"), cast):
        (target := Net(seed=2)).load_state_dict(loaded)
        assert_same(values(target), values(source))
    ferry.load_into(target := Net(seed=2), "f.safetensors")
    assert_same(values(target), values(source))


def test_a_checkpoint_shrinks_with_its_frozen_share():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(20)))
    model[:19].requires_grad_(False)
    ferry.save(model.state_dict(), "full.pt")
    ferry.exclude_frozen(model)
    ferry.save(model.state_dict(), "slim.pt")
    assert os.path.getsize("slim.pt") / os.path.getsize("full.pt") == pytest.approx(0.05, abs=0.002)


def test_load_into_checks_a_childs_fingerprints_before_it_changes_the_parent():
    torch.save({"state_dict": WRAPPERS["parent"](Net()).state_dict()}, "f.pt")
    before = values(target := WRAPPERS["parent"](Net(pretrained=3, seed=2)))
    with pytest.raises(ferry.Error, match=r"net\.backbone\.0\.weight"):
        ferry.load_into(target, "f.pt", root="state_dict")
    assert_same(values(target), before)
    assert ferry.load_into(Net(), "f.pt", root="state_dict/net") == ([], [])
    with pytest.raises(ferry.Error, match="root="):
        ferry.load_into(target, "f.pt")


def test_load_into_verifies_the_entry():
    torch.save(state := Net().state_dict(), "f.pt")
    flip_bit("f.pt", f"data/{len(state) - 1}", 60)
    with pytest.raises(ferry.DamagedFileError, match=ENTRY):
        ferry.load_into(Net(), "f.pt")


def peak_bytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def test_load_into_makes_no_second_copy():
    net = Net()
    net.register_buffer("big", torch.ones(20 * 2**20))
    ferry.save(net.state_dict() | {"best_image": net.big}, "f.pt", durable=False)
    net.big.zero_()
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = peak_bytes()
    ferry.load_into(net, "f.pt")
    assert peak_bytes() - before < net.big.nbytes / 2
    assert net.big.min() == 1
