"""Loads for fine-tuning: parts of a file, a new head, `empty_weights` and quantized weights."""

import copy
import threading
import warnings

import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchao import quantization as ao

import tensorferry as ferry
from support import FIXTURES, assert_same

pytestmark = pytest.mark.filterwarnings("error:.*still on meta")

HEAD = ["head.weight", "head.bias"]
TOKENS = torch.tensor([[1, 2, 3]])
TINY = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def net(classes=3, body="body", head="head"):
    layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4))
    return nn.ModuleDict({body: layers, head: nn.Linear(4, classes)})


def saved(module, wrap=lambda state: state):
    torch.save(wrap(module.state_dict()), "f.pt")
    return module


def empty(make, *arguments):
    with ferry.empty_weights():
        return make(*arguments)


def assert_new_head(source, module, body="body", **options):
    """Loads, and checks that the body is the file's and that the head is the module's own."""
    head = copy.deepcopy(module.head.state_dict())
    assert ferry.load_into(module, "f.pt", **options) == (HEAD, [])
    assert_same(module[body].state_dict(), source.body.state_dict())
    assert_same(module.head.state_dict(), head)


@pytest.mark.parametrize("option", [{"drop": "head"}, {"keep": "body"}, {"drop": ["head.w*", "head.bias"]}])
def test_what_is_left_out_on_purpose_is_reported_and_no_error(option):
    assert_new_head(saved(net()), net(5), **option)


def test_selectors_name_the_files_paths_under_a_root_and_a_renaming():
    source = saved(net(head="fc"), lambda state: {"state_dict": {f"net.{k}": v for k, v in state.items()}})
    rename = {"state_dict/net.body": "net.encoder", "state_dict/net.fc": "net.head"}
    options = {"root": "state_dict/net", "rename": rename}
    assert_new_head(source, net(5, "encoder"), "encoder", drop="state_dict/net.fc", **options)
    with pytest.raises(ferry.ArgumentError, match="'fc' matches nothing"):
        ferry.load_into(net(5, "encoder"), "f.pt", drop="fc", **options)


def test_a_renamed_key_may_take_the_place_of_a_dropped_one():
    (source := net()).aux = nn.Linear(4, 5)
    source, module = saved(source), net(5)
    assert ferry.load_into(module, "f.pt", drop="head", rename={"aux": "head"}) == ([], [])
    assert_same(module.head.state_dict(), source.aux.state_dict())


@pytest.mark.parametrize("option", [{"drop": "head"}, {"keep": "body"}, {"mismatched": "skip"}])
def test_a_key_that_the_file_never_had_stays_an_error(option):
    saved(net(), lambda state: {key: value for key, value in state.items() if key != "body.0.bias"})
    with pytest.raises(ferry.Error, match=r"Missing from the file \(1\):\n +body\.0\.bias"):
        ferry.load_into(net(5), "f.pt", **option)


def test_a_part_of_a_whole_module_or_of_a_program():
    torch.save(source := net(), "f.pt")
    assert_new_head(source, net(5), drop="_modules/head")
    with ferry.open(FIXTURES / "traced_cuda3.pt") as program, warnings.catch_warnings(action="ignore"):
        program.edit(state_dict=True, map="cpu")
        program.save("f.pt")
    state, module = torch.load("f.pt"), nn.Module()
    for key, value in state.items():
        owner = module
        for name in key.split(".")[:-1]:
            owner.add_module(name, getattr(owner, name, nn.Module()))
            owner = owner.get_submodule(name)
        owner.register_buffer(key.split(".")[-1], torch.zeros_like(value))
    first, *others = state
    with warnings.catch_warnings(action="ignore"):
        report = ferry.load_into(module, FIXTURES / "traced_cuda3.pt", drop=first.replace(".", "/"))
    assert report == ([first], [])
    assert not module.state_dict()[first].any()
    assert_same([module.state_dict()[key] for key in others], [state[key] for key in others])


def test_other_shapes_are_refused_with_advice_that_cures():
    source = saved(net())
    with pytest.raises(ferry.Error, match='mismatched="skip"'):
        ferry.load_into(net(5), "f.pt")
    with pytest.warns(UserWarning, match=r"head\.weight: \[3, 4\] in the file, but \[5, 4\]") as caught:
        assert_new_head(source, net(5), mismatched="skip")
    assert caught[0].filename == __file__


def test_only_a_shape_is_skipped():
    saved(net(), lambda state: state | {"head.bias": 7})
    with pytest.raises(ferry.Error, match="of type int") as caught:
        ferry.load_into(net(), "f.pt", mismatched="skip")
    assert "skip" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*torch.ao.quantization.* deprecated")
def test_a_module_that_resizes_its_own_buffers_is_not_skipped():
    source, module = net(), net(5)
    source["seen"], module["seen"] = (torch.ao.quantization.PerChannelMinMaxObserver() for _ in range(2))
    source.seen(torch.randn(3, 4))
    with pytest.warns(UserWarning, match="other shapes"):
        assert_new_head(saved(source), module, mismatched="skip")
    assert_same(module.seen.state_dict(), source.seen.state_dict())


@pytest.mark.parametrize(
    "wrong", [{"mismatched": True}, {"rename": ["a"]}, {"rename": {"head": 1}}, {"keep": [3]}, {"root": 0}]
)
def test_wrong_arguments(wrong):
    saved(net())
    with pytest.raises(ferry.ArgumentError):
        ferry.load_into(net(), "f.pt", **wrong)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["same", "dropped", "resized", "renamed"]), min_size=1, max_size=5))
def test_each_layer_is_loaded_or_reported(fates):
    source = saved(nn.ModuleDict({f"{fate}{i}": nn.PReLU(2, i + 1.0) for i, fate in enumerate(fates)}))
    names = {old: old.replace("renamed", "new.") for old in source}
    module = nn.ModuleDict({"new": nn.ModuleDict()})
    for old, new in names.items():
        owner = module.new if "." in new else module
        owner[new.removeprefix("new.")] = nn.PReLU(3 if "resized" in old else 2, 0.0)
    drop, rename = [old for old in names if "dropped" in old], {o: n for o, n in names.items() if o != n}
    with warnings.catch_warnings(action="ignore"):
        report = ferry.load_into(module, "f.pt", drop=drop, rename=rename, mismatched="skip")
    left = [old for old in names if "dropped" in old or "resized" in old]
    assert report == ([f"{old}.weight" for old in left], [])
    for old, new in names.items():
        assert module.get_submodule(new).weight[0] == (0 if old in left else source[old].weight[0])


def llama(vocabulary=20):
    config = transformers.LlamaConfig(**TINY, vocab_size=vocabulary, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def test_llama_runs_when_built_as_the_warning_advises():
    (source := llama()).save_pretrained("llama")
    with torch.device("meta"):
        module = llama()
    with pytest.warns(UserWarning, match=r"inv_freq.*ferry\.empty_weights\(\)"):
        ferry.load_into(module, "llama")
    module = empty(llama)
    assert all(parameter.is_meta for parameter in module.parameters())
    assert ferry.load_into(module, "llama") == ([], [])
    assert module.lm_head.weight is module.model.embed_tokens.weight
    assert torch.equal(module(TOKENS).logits, source(TOKENS).logits)


def test_a_tied_weight_of_another_shape_is_skipped_under_both_keys():
    llama().save_pretrained("llama")
    with pytest.warns(UserWarning, match="embed_tokens"):
        report = ferry.load_into(llama(24), "llama", mismatched="skip")
    assert report == (["model.embed_tokens.weight", "lm_head.weight"], [])


def test_a_timm_model_gets_a_new_head_as_the_warning_advises():
    def make(classes):
        sizes = {"img_size": 16, "patch_size": 2, "embed_dim": 8, "window_size": 4}
        return timm.models.SwinTransformer(**sizes, depths=(2,), num_heads=(2,), num_classes=classes).eval()

    source, module, images = saved(make(7)), empty(make, 3), torch.randn(2, 3, 16, 16)
    with pytest.warns(UserWarning, match=r"other shapes|head\.fc\.bias, still on meta.*reset_parameters"):
        ferry.load_into(module, "f.pt", mismatched="skip")
    module.head.fc.to_empty(device="cpu").reset_parameters()
    assert torch.equal(module.forward_features(images), source.forward_features(images))
    assert module(images).isfinite().all()


class Handmade(nn.Module):
    """It does in its constructor what research code does."""

    def __init__(self, shared):
        super().__init__()
        self.table, self.shared = torch.arange(4.0), shared
        self.register_buffer("mask", torch.eye(4), persistent=False)
        self.first = self.second = scale = nn.Parameter(torch.randn(4))
        scale.requires_grad, scale.no_decay, self.listed = False, True, [scale]
        self.layer = nn.Linear(4, 4)
        self.layer.bias.data = torch.ones(4) * 2
        self.layer.weight.data *= self.mask
        weight = self.layer.weight
        self.beside = [
            torch.ones(4, device=weight.device),
            weight.new_ones(4),
            torch.ones(4).to(weight.device),
        ]
        self.beside.append(torch.ones_like(self.layer.bias))
        self.meant = torch.ones(4, device="meta")
        self.twin = copy.deepcopy(self.layer)
        self.head = nn.Linear(torch.cat([self.table * scale, self.table]).numel(), 1)


def test_only_new_parameters_are_empty_whatever_the_constructor_does():
    module = empty(Handmade, shared := nn.Parameter(torch.ones(2)))
    assert [name for name, parameter in module.named_parameters() if not parameter.is_meta] == ["shared"]
    assert module.shared is shared
    assert module.first is module.second is module.listed[0]
    assert (module.first.requires_grad, module.first.no_decay) == (False, True)
    assert_same([module.table, module.mask], [torch.arange(4.0), torch.eye(4)])
    assert_same(module.beside, [torch.ones(4) for _ in range(4)])
    assert module.meant.is_meta
    assert module.head.in_features == 8


def test_a_real_tensor_is_never_left_with_wrong_values():
    with ferry.empty_weights(), pytest.raises(RuntimeError, match="meta"):
        torch.ones(2).copy_(nn.Parameter(torch.zeros(2)))


def test_a_block_nests_ends_with_an_error_and_leaves_other_threads_alone():
    constructor, made = nn.Parameter.__new__, []
    with ferry.empty_weights():
        with pytest.raises(ZeroDivisionError), ferry.empty_weights():
            divmod(1, 0)
        made.append(nn.PReLU())
        (thread := threading.Thread(target=lambda: made.append(nn.PReLU()))).start()
        thread.join()
    assert [module.weight.is_meta for module in (*made, nn.PReLU())] == [True, False, False]
    assert nn.Parameter.__new__ is constructor


def test_loading_within_the_block_gives_real_weights():
    source = saved(net())
    with ferry.empty_weights():
        ferry.load_into(module := net(), "f.pt")
    assert_same(module.state_dict(), source.state_dict())


def layers(config=None):
    module = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32))
    if config is not None:
        ao.quantize_(module, config)
    return module


INT8, INT4 = ao.Int8WeightOnlyConfig(), ao.IntxWeightOnlyConfig(torch.int4)


@pytest.mark.parametrize("config", [INT8, INT4, ao.Float8WeightOnlyConfig()], ids=["int8", "int4", "float8"])
@pytest.mark.parametrize("built", ["empty", "quantized", "quantized on meta"])
def test_quantized_weights_load(config, built):
    source, x = saved(layers(config)), torch.randn(2, 32)
    module = empty(layers) if built == "empty" else layers(config)
    if built == "quantized on meta":
        module.to("meta")
    assert ferry.load_into(module, "f.pt") == ([], [])
    assert type(module[0].weight) is type(source[0].weight)
    assert isinstance(module[0].weight, nn.Parameter)
    assert torch.equal(module(x), source(x))


@pytest.mark.parametrize(
    ("in_file", "in_module", "advice"),
    [
        (INT8, None, "empty_weights"),
        (INT8, INT4, "empty_weights"),
        (INT8, ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), "other settings"),
        (None, INT8, "Load the file first"),
    ],
)
@pytest.mark.parametrize("hooked", [False, True])
def test_quantized_weights_that_do_not_fit_change_nothing(in_file, in_module, advice, hooked):
    source, module, x = saved(layers(in_file)), layers(in_module), torch.randn(2, 32)
    if hooked:
        module.register_load_state_dict_pre_hook(lambda *_: None)
    before = module(x)
    with pytest.raises(ferry.Error, match=rf"(?s)unchanged.*2\.weight.*{advice}"):
        ferry.load_into(module, "f.pt")
    assert torch.equal(module(x), before)
    ferry.load_into(module := empty(layers), "f.pt")
    assert torch.equal(module(x), source(x))


def test_a_hook_may_dequantize_what_could_not_be_copied():
    def dequantize(module, state, prefix, *_):
        state[prefix + "weight"] = state[prefix + "weight"].dequantize()

    source, module = saved(layers(INT8)), layers()
    for layer in module[::2]:
        layer.register_load_state_dict_pre_hook(dequantize)
    ferry.load_into(module, "f.pt")
    assert torch.equal(module[2].weight, source[2].weight.dequantize())


def test_a_sparse_value_for_a_dense_tensor_changes_nothing():
    saved(net(), lambda state: state | {"head.weight": state["head.weight"].to_sparse()})
    before = copy.deepcopy((module := net()).state_dict())
    with pytest.raises(ferry.Error, match=r"head\.weight: a torch\.sparse_coo tensor in the file"):
        ferry.load_into(module, "f.pt")
    assert_same(module.state_dict(), before)


def test_renaming_a_prefix_away_is_pointed_to_root():
    layer, new = nn.Linear(2, 2), nn.Linear(2, 2)
    ferry.save(layer.state_dict(prefix="module."), "f.pt")
    with pytest.raises(ferry.ArgumentError, match="root='module'"):
        ferry.load_into(new, "f.pt", rename={"module.": ""})
    ferry.load_into(new, "f.pt", root="module")
    assert torch.equal(new.weight, layer.weight)
