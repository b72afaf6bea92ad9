"""ferry.load_into, judged by load_state_dict."""

import ast
import copy
import io
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations

import support
import tensorferry as ferry
from support import archives, assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(weight_norm|torch.ao.quantization|torch.jit).* deprecated"),
    pytest.mark.filterwarnings("error:.*still on meta"),
]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5)
        self.head.weight = self.embed.weight
        self.embed.register_buffer("scale", torch.randn(2))
        self.head.register_buffer("scale", self.embed.scale)


class Extra(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.extra = {"seen": torch.randn(2), "name": "x"}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


class Marked(nn.Parameter):
    pass


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(4, 2))


def holding(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def on_meta(make):
    with torch.device("meta"):
        return make()


def saved(module, file="f.pt"):
    torch.save(module.state_dict(), file)
    return module


def assert_holds(module, state):
    assert_same(dict(module.state_dict()), dict(state), layout=False)


def assert_loads_as_in_torch(module, strict=True):
    judge = copy.deepcopy(module)
    expected = judge.load_state_dict(support.load("f.pt"), strict=strict)
    assert ferry.load_into(module, "f.pt", strict=strict) == tuple(expected)
    assert_same(module.state_dict(), judge.state_dict())


def refusal(module, kind=ferry.Error, **options):
    """The message of a load that must fail and change nothing."""
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(kind) as caught:
        ferry.load_into(module, "f.pt", **options)
    assert_same(module.state_dict(), before)
    return str(caught.value)


MODULES = {
    "conv and batch norm": net,
    "tied": Tied,
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "instance norm": lambda: nn.InstanceNorm1d(3, affine=True, track_running_stats=True),
    "channels_last": lambda: net().to(memory_format=torch.channels_last),
    "extra state": Extra,
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
    "older weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
    "older spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(3, 2)),
    "shared child": lambda: nn.Sequential(child := nn.Linear(2, 2), child),
    "odd buffers": lambda: holding(a=torch.randn(0, 2), b=torch.randn(()), c=torch.randn(9) > 0, d=None),
    "nothing": nn.ReLU,
}


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("kind", MODULES)
def test_the_module_gets_the_saved_state(kind, meta, device):
    source = saved(MODULES[kind]())
    module = on_meta(MODULES[kind]) if meta else MODULES[kind]()
    assert ferry.load_into(module, "f.pt", device=device) == ([], [])
    assert_same(module.state_dict(keep_vars=True), source.state_dict(keep_vars=True))


@pytest.mark.parametrize("meta", [False, True])
def test_an_lstm_computes_with_the_loaded_weights(meta):
    source, x = saved(MODULES["lstm"]()), torch.randn(2, 3)
    module = on_meta(MODULES["lstm"]) if meta else MODULES["lstm"]()
    ferry.load_into(module, "f.pt")
    assert torch.equal(module(x)[0], source(x)[0])


def test_tensors_keep_their_identity_and_autograd_notices():
    saved(nn.Linear(2, 2))
    module = nn.Linear(2, 2)
    weight, address = module.weight, module.weight.data_ptr()
    stale = (weight * weight).sum()
    ferry.load_into(module, "f.pt")
    assert module.weight is weight
    assert weight.data_ptr() == address
    with pytest.raises(RuntimeError, match="inplace"):
        stale.backward()


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_there_is_no_second_copy(dtype):
    source = saved(holding(big=torch.arange(40 * 2**20, dtype=torch.float32)))
    module = holding(big=torch.ones_like(source.big, dtype=dtype))
    module.register_load_state_dict_post_hook(lambda *_: None)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = memory("VmHWM")
    ferry.load_into(module, "f.pt")
    assert memory("VmHWM") - before < source.big.nbytes / 2
    assert torch.equal(module.big, source.big.to(dtype))


def test_meta_parameters_keep_their_class_flags_attributes_and_shared_storage():
    def make():
        flat = torch.randn(6)
        module = nn.ParameterDict(
            {"a": nn.Parameter(flat[:4]), "b": nn.Parameter(flat[2:], requires_grad=False)}
        )
        module["c"] = Marked(torch.randn(2))
        module["a"].no_decay = module["c"].no_decay = True
        return module

    source, module = saved(make()), on_meta(make)
    ferry.load_into(module, "f.pt")
    assert_same(module.state_dict(keep_vars=True), source.state_dict(keep_vars=True))


def test_a_tied_weight_may_be_saved_once():
    source, module = Tied(), on_meta(Tied)
    safetensors.torch.save_model(source, "f.safetensors")
    assert ferry.load_into(module, "f.safetensors") == ([], [])
    assert_same(module.state_dict(keep_vars=True), source.state_dict(keep_vars=True))


def test_the_last_of_two_values_for_a_tied_weight_wins():
    torch.save({key: torch.randn_like(value) for key, value in Tied().state_dict().items()}, "f.pt")
    assert_loads_as_in_torch(Tied())


def test_a_transformers_model_built_on_meta():
    import transformers

    config = transformers.GPT2Config(
        n_layer=2, n_head=2, n_embd=8, vocab_size=20, bos_token_id=0, eos_token_id=0
    )
    source = transformers.GPT2LMHeadModel(config).eval()
    source.save_pretrained("model")
    module = on_meta(lambda: transformers.GPT2LMHeadModel(config)).eval()
    ferry.load_into(module, "model/model.safetensors")
    assert module.lm_head.weight is module.transformer.wte.weight
    tokens = torch.tensor([[1, 2, 3]])
    assert torch.equal(module(tokens).logits, source(tokens).logits)


def test_tensors_left_on_meta_are_named():
    def make():
        module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
        module[0].register_buffer("cache", torch.ones(2), persistent=False)
        module.mask = torch.ones(2)
        return module

    saved(make()[:1])
    with pytest.warns(UserWarning, match=r"f\.pt has no values for mask, 0\.cache, 1\.weight, still on meta"):
        ferry.load_into(on_meta(make), "f.pt", strict=False)


@pytest.mark.parametrize("meta", [False, True])
def test_a_file_older_than_batch_norms_counter(meta):
    state = net().state_dict()
    torch.save({key: value for key, value in state.items() if "num_batches" not in key}, "f.pt")
    module = on_meta(net) if meta else net()
    assert ferry.load_into(module, "f.pt") == ([], [])
    assert_holds(module, state)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("meta", [False, True])
def test_lazy_modules_take_the_files_shapes(meta, device):
    def make():
        return nn.Sequential(nn.LazyConv2d(4, 2), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2))

    source, x = saved(net()), torch.randn(2, 3, 2, 2)
    module = on_meta(make) if meta else make()
    ferry.load_into(module, "f.pt", device=device)
    assert torch.equal(module(x), source(x))


@pytest.mark.parametrize(
    "stored", [torch.float64, torch.bfloat16, torch.int16, torch.bool, torch.float8_e5m2]
)
@pytest.mark.parametrize("wanted", [torch.float32, torch.float16, torch.int64])
def test_values_are_cast_to_the_modules_dtype(stored, wanted):
    saved(holding(a=(torch.randn(7) * 9).to(stored), b=torch.ones(3, dtype=torch.int8), c=torch.randn(2, 3)))
    assert_loads_as_in_torch(
        holding(a=torch.ones(7, dtype=wanted), b=torch.zeros(3), c=torch.ones(3, 2, dtype=wanted).t())
    )


@pytest.mark.parametrize("legacy", [False, True])
def test_views_in_the_file_and_tags_of_absent_devices(legacy):
    base, z = torch.randn(4, 6), torch.randn(3, dtype=torch.complex64)
    state = {"a": base.t(), "b": base[1:3], "c": base[:, 2], "d": base[0].expand(2, 6), "e": z.conj()}
    state["f"] = z.clone().conj().imag
    support.save(state, "f.pt", "cuda:3", legacy=legacy)
    assert_loads_as_in_torch(holding(**{k: torch.zeros(t.shape, dtype=t.dtype) for k, t in state.items()}))


def test_sparse_buffers_and_scalars_of_old_files():
    torch.save({"a": torch.eye(3).to_sparse(), "b": torch.tensor([2.0])}, "f.pt")
    assert_loads_as_in_torch(holding(a=torch.zeros(3, 3).to_sparse(), b=torch.tensor(0.0)))


def test_a_file_object():
    source, module = saved(net()), net()
    ferry.load_into(module, io.BytesIO(Path("f.pt").read_bytes()))
    assert_holds(module, source.state_dict())


def test_hooks_run_once_and_may_change_values():
    calls = []

    def double(module, state, prefix, metadata, *_):
        calls.append(metadata["version"])
        state[prefix + "weight"] = state[prefix + "weight"] * 2

    source, module = saved(net()), net()
    module[3].register_load_state_dict_pre_hook(double)
    module.register_load_state_dict_post_hook(lambda *_: calls.append("post"))
    ferry.load_into(module, "f.pt")
    assert calls == [1, "post"]
    assert torch.equal(module[3].weight, source[3].weight * 2)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("meta", [False, True])
def test_a_hook_may_rename_the_keys_of_an_older_file(meta, strict):
    def make():
        return nn.Sequential(nn.Linear(3, 3), MODULES["weight_norm"]())

    source, x = saved(nn.Sequential(nn.Linear(3, 3), MODULES["older weight_norm"]())), torch.randn(3)
    module = on_meta(make) if meta else make()
    assert ferry.load_into(module, "f.pt", strict=strict) == ([], [])
    assert torch.equal(module(x), source(x))


def test_a_hook_may_swap_or_discard_values():
    def meddle(module, state, *_):
        state["a"], state["b"] = state["b"], state["a"]
        del state["c"]

    def make():
        module = holding(a=torch.randn(2), b=torch.randn(2), c=torch.randn(2))
        module.register_load_state_dict_pre_hook(meddle)
        return module

    saved(make())
    assert_loads_as_in_torch(make(), strict=False)
    with pytest.raises(ferry.Error, match="discarded c"):
        ferry.load_into(make(), "f.pt")


def test_an_observer_may_resize_its_buffers():
    source = torch.ao.quantization.PerChannelMinMaxObserver()
    source(torch.randn(3, 4))
    saved(source)
    assert_loads_as_in_torch(torch.ao.quantization.PerChannelMinMaxObserver())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"parametrizations.weight.original1": torch.ones(9)}, "Wrong shapes"),
        ({"bias": torch.ones(2, device="meta")}, "meta tensor"),
        ({"surplus": torch.ones(1)}, "surplus"),
    ],
)
def test_what_no_hook_mends_is_refused_before_any_change(change, named):
    torch.save(MODULES["weight_norm"]().state_dict() | change, "f.pt")
    assert named in refusal(MODULES["weight_norm"]())


def test_quantized_modules():
    def make():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))

    source, module, x = saved(make()), make(), torch.randn(2, 4)
    ferry.load_into(module, "f.pt")
    assert torch.equal(module(x), source(x))


def test_a_compiled_wrapper():
    source, module = saved(torch.compile(net(), backend="eager")), torch.compile(net(), backend="eager")
    ferry.load_into(module, "f.pt")
    assert_holds(module, source.state_dict())
    assert 'root="_orig_mod"' in refusal(net())
    saved(net())
    assert "load into its submodule _orig_mod" in refusal(module)


def test_a_scripted_module():
    from torch.jit._script import script

    source, module = saved(net()), script(net())
    ferry.load_into(module, "f.pt", device="cpu")
    assert_holds(module, source.state_dict())


def test_all_mismatches_are_listed_at_once():
    state = net().state_dict() | {"0.weight": torch.ones(1, 2), "3.bias": 7, "surplus": torch.ones(1)}
    del state["1.bias"]
    torch.save(state, "f.pt")
    message = refusal(net())
    for part in (
        "f.pt",
        "0.weight: [1, 2] in the file, but [4, 3, 2, 2]",
        "3.bias: of type int",
        "1.bias",
        "surplus",
    ):
        assert part in message
    assert "0.weight" in refusal(net(), strict=False)


def test_only_batch_norms_counter_may_be_missing():
    torch.save({key: value for key, value in net().state_dict().items() if "tracked" not in key}, "f.pt")
    module = net()
    assert ferry.load_into(module, "f.pt") == ([], [])
    module.register_buffer("my_num_batches_tracked", torch.zeros(()))
    assert "my_num_batches_tracked" in refusal(module)


def test_strict_false_reports_what_torch_reports():
    torch.save({"surplus": torch.ones(1), **net()[:2].state_dict()}, "f.pt")
    assert_loads_as_in_torch(net(), strict=False)


def test_strict_false_warns_when_nothing_at_all_is_loaded():
    torch.save({"state_dict": net().state_dict()}, "f.pt")
    with pytest.warns(UserWarning, match="nothing was loaded"):
        ferry.load_into(net(), "f.pt", strict=False)


@pytest.mark.parametrize(
    ("prefix", "nest", "root"),
    [
        ("module.", False, None),
        ("module.model.", False, None),
        ("module.model.", False, "module"),
        ("", True, None),
        ("model.", True, None),
        ("model.", True, "state_dict"),
        ("model.net.", True, "state_dict/model"),
        ("model.", True, "state_dict/"),
        ('a/b."c.', True, None),
        ('a/b."c.', True, 'state_dict/"a/b"'),
        ("a.b=c.", False, "a"),
    ],
)
def test_the_suggested_root_works(prefix, nest, root):
    source, module = net(), net()
    state = source.state_dict(prefix=prefix)
    torch.save({"epoch": 1, "untrusted": Extra, "state_dict": state} if nest else state, "f.pt")
    suggested = ast.literal_eval(re.search('root=(".*")', refusal(module, root=root))[1])
    ferry.load_into(module, "f.pt", root=suggested)
    assert_holds(module, source.state_dict())


def test_a_damaged_file_names_the_tensor_and_changes_nothing():
    saved(net())
    archives.flip_bit("f.pt", "data/7")
    assert "3.weight" in refusal(net(), ferry.DamagedFileError)
    assert "3.weight" in refusal(on_meta(net), ferry.DamagedFileError)


def test_extra_state_runs_none_of_the_files_code():
    source = Extra()
    source.extra = Tied
    saved(source)
    assert "Tied" in refusal(Extra(), ferry.UnsafeFileError)


def test_a_freed_storage_is_refused():
    saved(net())
    module = net()
    module[3].weight.untyped_storage().resize_(0)
    with pytest.raises(ferry.Error, match=r"3\.weight has no memory"):
        ferry.load_into(module, "f.pt")


def test_wrong_arguments():
    torch.save([net().state_dict()], "f.pt")
    assert "not a state dict" in refusal(net())
    saved(net())
    message = refusal(net(), ferry.DeviceError, device="cuda:99")
    assert re.search(r"(?s)cuda:99.*This host has.*device=", message)
    assert "map_location" not in message
    assert "real device" in refusal(net(), ferry.ArgumentError, device="meta")
    assert "absent" in refusal(net(), ferry.ArgumentError, root="absent")
    with pytest.raises(TypeError, match="a module and then a file"):
        ferry.load_into("f.pt", net())


def test_a_file_that_is_written_to_between_verifying_and_filling_is_noticed():
    class Rewriting(nn.LazyLinear):
        """A lazy parameter gets its memory between the two passes."""

        def __init__(self):
            super().__init__(2, bias=False)
            materialize = self.weight.materialize

            def rewrite(shape):
                torch.save({"weight": torch.zeros(2, 2)}, "in.pt")
                materialize(shape)

            self.weight.materialize = rewrite

    torch.save({"weight": torch.ones(2, 2)}, "in.pt")
    os.utime("in.pt", (0, 0))  # The test is quicker than the clock of a file system.
    with pytest.raises(ferry.DamagedFileError, match="written to while it was being loaded"):
        ferry.load_into(Rewriting(), "in.pt")


@pytest.mark.parametrize("damaged", ["data/0", "data/1", "data/2"])
def test_damage_leaves_a_module_on_meta_as_it_was(damaged):
    """The first two values are verified as they are read, with and without a cast. The third is a view."""
    state = {"weight": torch.rand(3), "bias": torch.rand(3).double(), "running_mean": torch.rand(9)[::3]}
    torch.save(state, "f.pt")
    archives.flip_bit("f.pt", damaged, 4)
    module = nn.BatchNorm1d(3, device="meta")
    module.running_var = torch.ones(3)
    before = [id(tensor) for tensor in module.state_dict(keep_vars=True).values()]
    with pytest.raises(ferry.DamagedFileError, match=list(state)[int(damaged[-1])]):
        ferry.load_into(module, "f.pt", strict=False)
    assert [id(tensor) for tensor in module.state_dict(keep_vars=True).values()] == before


def test_a_module_on_meta_reads_its_values_once():
    class Counting(io.BytesIO):
        total = 0

        def readinto(self, buffer):
            self.total += (count := super().readinto(buffer))
            return count

    torch.save((layer := nn.Linear(1000, 1000)).state_dict(), file := Counting())
    file.seek(0)
    ferry.load_into(module := nn.Linear(1000, 1000, device="meta"), file)
    assert_same(module.state_dict(), layer.state_dict())
    assert 1 < file.total / layer.weight.nbytes < 1.1
