"""The command on TorchScript and exported programs. PyTorch has to run what it writes."""

import io
import json
import pickle
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.export.pt2_archive._package import load_pt2, package_pt2
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry
from support import FIXTURES, ferry, listing, paths, refused
from support.archives import flip_bit, records, write_zip
from support.programs import SAMPLES, Centred, example, loaded, make, run, script, trace

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::UserWarning", "ignore::DeprecationWarning"
)

NAMES = {
    "scripted": "m.pt",
    "traced": "m.pt",
    "frozen": "m.pt",
    "lstm": "m.pt",
    "lite": "m.ptl",
    "exported": "m.pt2",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Copies a program of that kind into the working folder, making it only once."""
    folder = tmp_path_factory.mktemp("programs")

    def copy(kind):
        name = NAMES.get(kind, "m.pt")
        if not (file := folder / f"{kind}-{name}").exists():
            make(kind, file)
        return shutil.copyfile(file, name)

    return copy


def report(file):
    return json.loads(ferry("devices", file, "--json").stdout)


def places(file, field="device_values"):
    return {value["path"]: value["device"] for value in report(file)[field]}


def moved(file, *args):
    out = f"moved-{Path(file).name}"
    ferry("edit", file, *args, "-o", out)
    return out


def changes(a, b, *args, status):
    found = json.loads(ferry("diff", a, b, *args, "--json", status=status).stdout)["changes"]
    return [change for change in found if change["change"] != "device"]


def replaced(file, old, new, ending):
    """Returns a copy of an archive with `old` replaced in the records that have that ending."""
    contents = records(file)
    changed = {
        name: data.replace(old, new) if name.endswith(ending) else data for name, data in contents.items()
    }
    assert changed != contents
    return write_zip(f"other-{Path(file).name}", changed)


def contents_naming(file, word):
    """The records with that word in them. The quoted Python source in debug records does not count."""
    return [name for name, data in records(file).items() if word in data and "debug" not in name]


# Moving


@pytest.mark.parametrize("name", SAMPLES)
def test_each_suggested_fix_works_on_a_program_from_a_gpu(name):
    shutil.copyfile(FIXTURES / name, name)
    one_gpu, no_gpu = (shlex.split(fix["command"]) for fix in report(name)["fixes"])
    for command in (one_gpu, no_gpu):
        assert not ferry(*command[1:]).stderr
    assert tensorferry.open(one_gpu[-1]).devices() == ["cuda:0"]
    assert "Nothing to fix" in ferry("devices", no_gpu[-1]).stdout
    output = loaded(no_gpu[-1])(torch.tensor(SAMPLES[name]["input"]))
    torch.testing.assert_close(output, torch.tensor(SAMPLES[name]["output"]))
    assert not changes(name, no_gpu[-1], status=0)
    # The scripted one adds the length of "trained on cuda:3" to its output.
    assert contents_naming(no_gpu[-1], b"cuda") == (["data.pkl"] if "scripted" in name else [])


@pytest.mark.parametrize("kind", NAMES)
def test_there_and_back(made, kind):
    file = made(kind)
    there = moved(file, "--to", "cuda:12")
    assert {row["device"] for row in listing(there).values()} == {"cuda:12"}
    # Only the scripted module keeps its note, which shares the tags' memo slot.
    assert contents_naming(there, b"cpu") == (["data.pkl"] if kind == "scripted" else [])
    back = moved(there, "--map", "cuda=cpu")
    assert torch.equal(run(back), run(file))
    ferry("verify", there, back)
    code = [name for name in records(file) if name.endswith((".py", ".json"))]
    assert [records(back)[name] for name in code] == [records(file)[name] for name in code]


class Wandering(nn.Module):
    """It names devices in every way that a script can, and has text that only looks like one."""

    spares: list[torch.device]

    def __init__(self):
        super().__init__()
        self.target, self.label, self.spares = "cuda:3", "cuda:3", [torch.device("cuda:1")]

    def forward(self, x, first: torch.device = torch.device("cuda:3"), second: str = "cuda:2"):  # noqa: B008
        parts = [x.cuda(), x.to("cuda:3"), x.to(self.target), x.to(first), x.to(second), x.to(self.spares[0])]
        parts.append(torch.ones(x.cuda().cuda().shape, device="cuda"))
        return torch.stack(parts), [self.label, 'torch.device("cuda:3")', "cuda:3"]


def test_devices_in_code_have_their_place_and_text_stays():
    script(Wandering()).save("m.pt")
    found = places("m.pt")
    assert (found.pop("target"), found.pop("spares/0")) == ("cuda:3", "cuda:1")
    assert sorted(found.values()) == ["cuda"] * 4 + ["cuda:2"] + ["cuda:3"] * 2
    for place, device in found.items():
        name, line = re.fullmatch(r"<code>/(.*):(\d+)(?:#\d)?", place).groups()
        assert device in records("m.pt")[f"code/{name}"].decode().splitlines()[int(line) - 1]
    assert list(places("m.pt", "device_strings").values()) == ["cuda:3"] * 2

    out = moved("m.pt", "--to", "cpu")
    parts, texts = run(out)
    assert torch.equal(parts[:6], example().expand(6, 2, 4))
    assert texts == ["cuda:3", 'torch.device("cuda:3")', "cuda:3"]
    assert not changes("m.pt", out, status=0)


def send_to_a_device_that_is_named_by_text(x, label: str, where: str):
    return x.to(where), label


class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.home, self.label = "cuda:3", "cuda:3"

    def forward(self) -> str:
        return self.home


class Roundabout(nn.Module):
    """Its strings reach `to` in every indirect way. Those that it returns never do."""

    maybe: str | None

    def __init__(self):
        super().__init__()
        self.keeper, self.other, self.handed, self.maybe, self.later = (
            Keeper(),
            Keeper(),
            "cuda:1",
            "cuda:2",
            "",
        )
        self.several, self.config = ["cuda:0", "cuda:1"], {"device": "cuda:3", "trained on": "cuda:3"}

    def place(self, x, where: str):
        return x.to(where)

    def forward(self, x):
        self.later = "cuda:2"
        sent, label = send_to_a_device_that_is_named_by_text(x, "cuda:5", "cuda:3")
        first, note = "cuda:1", "cuda:7"
        if x.dim() > 0:
            first, note = "cuda:0", "cuda:6"
        parts = [sent, self.place(x, self.handed), x.to(self.keeper()), x.to(self.other.home), x.to(first)]
        parts += [x.to(self.config["device"]), x.to(self.later)]
        for where in self.several:
            parts.append(x.to(where))
        maybe = self.maybe
        if maybe is not None:
            parts.append(x.to(maybe))
        return torch.stack(parts), [label, note, self.keeper.label, self.config["trained on"]]


@pytest.mark.parametrize("file", ["m.pt", "m.ptl"])
def test_a_string_follows_the_map_however_it_becomes_a_device(file):
    module = script(Roundabout())
    module._save_for_lite_interpreter(file) if file.endswith(".ptl") else module.save(file)
    parts, texts = run(moved(file, "--to", "cpu"))
    assert torch.equal(parts, example().expand(10, 2, 4))
    assert texts == ["cuda:5", "cuda:6", "cuda:3", "cuda:3"]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.rank = 3

    def forward(self, x):
        parts = [x.to(torch.device("cuda", self.rank)), x.to(f"cuda:{self.rank}")]
        return torch.stack(
            [parts[0], parts[1], x.to("cuda:" + str(self.rank)), x.to("mps")]
        ), f"cuda:{self.rank}"


def test_a_device_whose_index_is_computed():
    module = script(Counting())
    module.save("m.pt")
    assert sorted(places("m.pt").values()) == ["cuda"] * 3 + ["mps"]
    parts, text = run(moved("m.pt", "--to", "cpu"))
    assert torch.equal(parts, example().expand(4, 2, 4))
    assert text == "cuda:3"
    # A device that stays keeps its index.
    assert loaded(moved("m.pt", "--map", "mps=cpu")).code == loaded("m.pt").code.replace('"mps"', '"cpu"')
    module._save_for_lite_interpreter("m.ptl")
    assert "cannot be rewritten" in refused("m.ptl", "--to", "cpu")


class Waiting(nn.Module):
    def forward(self, x):
        torch.cuda.synchronize()
        return x


class Pinning(nn.Module):
    def forward(self, x):
        return x.pin_memory()


@pytest.mark.parametrize(("module", "operator"), [(Waiting, "cuda.synchronize"), (Pinning, "pin_memory")])
def test_code_that_needs_a_gpu_without_naming_one(module, operator):
    script(module()).save("m.pt")
    torch.save({"program": Path("m.pt").read_bytes()}, "held.pt")
    for file in ("m.pt", "held.pt"):
        assert not report(file)["fixes"]
        assert operator in ferry("devices", file).stdout
        assert operator in refused(file, "--to", "cpu")


def test_a_map_swaps_devices_and_place_reaches_code():
    script(Wandering()).save("m.pt")
    swap = {"cuda:1": "cuda:3", "cuda:3": "cuda:1"}
    out = moved("m.pt", "--map", "cuda:1=cuda:3", "--map", "cuda:3=cuda:1")
    assert places(out) == {place: swap.get(device, device) for place, device in places("m.pt").items()}
    out = moved("m.pt", "--place", "<code>=cpu")
    assert {place for place, device in places(out).items() if device != "cpu"} == {"target", "spares/0"}


def test_a_device_that_is_left_or_a_host_that_moves_is_warned_of():
    class Mixed(nn.Linear):
        def forward(self, x):
            return x.to("cpu") if x.dim() == 0 else x.to("cuda:1")

    script(Mixed(1, 1)).save("m.pt")
    on_gpu = moved("m.pt", "--place", "weight=cuda:3", "--place", "bias=cuda:3")
    assert re.search(
        r"still names .*cuda:1 at <code>/", ferry("edit", on_gpu, "--map", "cuda:3=cpu", "--dry-run").stderr
    )
    assert "names the CPU beside" in ferry("edit", on_gpu, "--to", "cuda:0", "--dry-run").stderr
    assert not ferry("edit", on_gpu, "--map", "cuda=cuda:0", "--dry-run").stderr
    torch.save({"program": Path(on_gpu).read_bytes()}, "held.pt")
    assert "cuda:1 at program/<code>/" in ferry("edit", "held.pt", "--map", "cuda:3=cpu", "--dry-run").stderr


def test_errors_still_point_at_the_right_line_of_python():
    class Failing(nn.Module):
        def forward(self, x):
            far = torch.zeros(1, device="privateuseone:11") + torch.ones(1, device="privateuseone:11")
            y = x @ x
            return y.relu() + far

    script(Failing()).save("m.pt")
    with pytest.raises(RuntimeError, match=r"y = x @ x\n +~~~~~ <--- HERE"):
        run(moved("m.pt", "--to", "cpu"))


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["cpu", "cuda", "cuda:0", "cuda:127", "mps", "xpu:1"]), min_size=1, max_size=3)
)
def test_edits_compose(made, devices):
    for file in (made("lite"), made("exported")):
        checkpoint = tensorferry.open(file)
        for device in devices:
            checkpoint.edit(map=device)
        checkpoint.save("out")
        written = tensorferry.open("out")
        assert (written.format, written.devices()) == (checkpoint.format, [devices[-1]])
        assert not written.diff(checkpoint).changes
        assert written.diff(file).equal


@pytest.mark.parametrize("kind", ["traced", "exported"])
@pytest.mark.parametrize("folder", ["", "a/b/"])
def test_a_program_that_was_zipped_again(made, kind, folder):
    file = made(kind)
    again = write_zip(f"again-{file}", records(file), folder=folder, compression=zipfile.ZIP_DEFLATED)
    assert torch.equal(run(moved(moved(again, "--to", "cuda"), "--to", "cpu")), run(file))


def test_extra_files_are_kept_and_compared():
    script(nn.Identity()).save("a.pt", _extra_files={"labels.txt": "cuda:3"})
    script(nn.Identity()).save("b.pt", _extra_files={"labels.txt": "cuda:4"})
    assert records(moved("a.pt", "--to", "cpu"))["extra/labels.txt"] == b"cuda:3"
    assert [change["path"] for change in changes("a.pt", "b.pt", status=1)] == ["<code>/extra/labels.txt"]


def test_programs_within_a_checkpoint_move_with_it_and_are_never_broken():
    held = {name: (FIXTURES / name).read_bytes() for name in SAMPLES}
    torch.save(held | {"w": torch.ones(1)}, "m.pt")
    assert places("m.pt")["traced_cuda3.pt/<code>/__torch__.py:12"] == "cuda:3"
    out = moved("m.pt", "--to", "cpu", "--drop", "w")
    for name, content in torch.load(out).items():
        Path(name).write_bytes(content)
        output = loaded(name)(torch.tensor(SAMPLES[name]["input"]))
        torch.testing.assert_close(output, torch.tensor(SAMPLES[name]["output"]))
    assert "would break" in refused("m.pt", "--cast", "half")

    other = replaced(FIXTURES / "traced_cuda3.pt", b"torch.mul(", b"torch.div(", ".py")
    torch.save(held | {"traced_cuda3.pt": Path(other).read_bytes(), "w": torch.ones(1)}, "other.pt")
    (change,) = changes("m.pt", "other.pt", status=1)
    assert change["path"].startswith("traced_cuda3.pt/<code>/")
    torch.save({"compiled": Path(compiled("cuda:3")).read_bytes()}, "m.pt")
    assert "AOTInductor" in refused("m.pt", "--to", "cpu")


def test_a_flatbuffer_is_named_with_a_way_to_convert_it():
    torch.jit.save_jit_module_to_flatbuffer(script(nn.Linear(2, 2)), "m.ff")
    assert "torch.jit.jit_module_from_flatbuffer" in refused("m.ff")
    torch.jit.jit_module_from_flatbuffer("m.ff").save("m.pt")
    assert paths("m.pt") == ["weight", "bias"]


# Exported programs


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.tied = self.weight
        self.register_buffer("whole", torch.randn(12).bfloat16())
        self.register_buffer("view", self.whole[2:10:2])
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("unsaved", torch.ones(4), persistent=False)

    def forward(self, x, device):
        x = x.masked_fill(x > 2, float("-inf")) @ self.tied + self.view + self.unsaved
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(4, device=x.device), lambda x: x * 2, (x,))


@pytest.mark.parametrize("protocol", [2, 4])
def test_ties_views_subgraphs_and_dynamic_shapes(protocol):
    model = Varied()
    program = torch.export.export(
        model, (example(), "cpu"), dynamic_shapes=({0: torch.export.Dim.AUTO}, None)
    )
    torch.export.save(program, "m.pt2", pickle_protocol=protocol)
    rows = listing("m.pt2")
    assert rows["tied"]["storage"] == rows["weight"]["storage"]
    assert rows["view"]["storage"] == rows["whole"]["storage"]
    there = moved("m.pt2", "--to", "cuda:1")
    assert b'"type": "cpu"' not in records(there)["models/model.json"]
    x = torch.rand(5, 4)
    assert torch.equal(loaded(moved(there, "--to", "cpu"))(x, "cpu"), model(x, "cpu"))
    ferry("convert", "m.pt2", "w.pt", "--state-dict")
    weights = torch.load("w.pt")
    weights.pop("unsaved", None)  # Some versions export it as state.
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)


def test_a_tensor_that_leaves_its_graph_behind_is_warned_of():
    file, sample = FIXTURES / "exported_cuda3.pt2", SAMPLES["exported_cuda3.pt2"]
    rule = ["--place", f"{paths(file)[0]}=cpu"]
    assert "still expects them there" in ferry("edit", file, *rule, "--dry-run").stderr
    assert not ferry("edit", file, *rule, "--map", "cuda:3=cpu", "-o", "m.pt2").stderr
    torch.testing.assert_close(loaded("m.pt2")(torch.tensor(sample["input"])), torch.tensor(sample["output"]))


def test_an_autocast_region_follows_the_tensors_that_it_acted_on():
    class Mixed(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    torch.export.save(torch.export.export(Mixed(4, 4), (example(),)), "m.pt2")
    there = moved("m.pt2", "--to", "cuda:3")
    assert b'"as_string": "cuda"' in records(there)["models/model.json"]
    assert not changes("m.pt2", there, status=0)
    assert torch.equal(run(moved(there, "--map", "cuda:3=cpu")), run("m.pt2"))
    idle = replaced("m.pt2", b'"as_string": "cpu"', b'"as_string": "xpu"', "model.json")
    assert list(places(moved(idle, "--to", "cuda"), "device_strings").values()) == ["xpu"]


def test_a_program_exported_for_a_gpu_with_fake_tensors():
    with FakeTensorMode(allow_non_fake_inputs=True):
        model, x = nn.Linear(4, 4, device="cuda:3").requires_grad_(False), torch.empty(2, 4, device="cuda:3")
    torch.export.save(torch.export.export(model, (x,)), "m.pt2")
    assert places("m.pt2")["<sample_inputs>/0/0"] == "cuda:3"
    out = moved("m.pt2", "--to", "cpu")
    assert not contents_naming(out, b"cuda")
    assert run(out).shape == (2, 4)


def test_pickled_weights_and_devices_among_the_inputs():
    model = nn.Linear(4, 4)
    model.bias = nn.Parameter(TwoTensor(torch.randn(4), torch.randn(4)))
    torch.export.save(torch.export.export(model, (example(),)), "m.pt2")
    inputs = io.BytesIO()
    torch.save(((example(), torch.device("cuda:3"), "cuda:3"), {}), inputs)
    write_zip("m.pt2", records("m.pt2") | {"data/sample_inputs/model.pt": inputs.getvalue()})
    there = moved("m.pt2", "--to", "cuda:1")
    assert not contents_naming(there, b"cpu")
    program = torch.export.load(moved(there, "--to", "cpu"))
    assert program.example_inputs[0][1:] == (torch.device("cpu"), "cuda:3")
    bias = program.state_dict["bias"]
    assert bias.is_cpu
    assert torch.equal(bias.b, model.bias.b)


def test_several_models_in_one_archive(made):
    program = torch.export.load(made("exported"))
    package_pt2("two.pt2", exported_programs={"encode": program, "decode": program})
    assert {"encode/layer.weight", "decode/shift", "<constants>/decode/mean"} <= set(paths("two.pt2"))
    both = load_pt2(moved(moved("two.pt2", "--to", "cuda"), "--to", "cpu")).exported_programs
    assert torch.equal(both["decode"].module()(example()), run("m.pt2"))
    assert "--root decode" in refused("two.pt2", "--state-dict")
    assert paths(moved("two.pt2", "--state-dict", "--root", "decode")) == paths(
        moved("m.pt2", "--state-dict")
    )


def test_the_flat_archive_of_older_versions(made):
    from torch._export.serde.serialize import serialize

    parts = serialize(torch.export.load(made("exported")))
    contents = {
        "serialized_exported_program.json": parts.exported_program,
        "serialized_state_dict.pt": parts.state_dict,
        "serialized_constants.pt": parts.constants,
        "serialized_example_inputs.pt": parts.example_inputs,
        "version": b"8.2",
    }
    there = moved(write_zip("old.pt2", contents, folder=""), "--to", "cuda:1")
    assert b"cpu" not in Path(there).read_bytes()
    assert torch.equal(run(moved(there, "--to", "cpu")), run("m.pt2"))


def test_bare_infinities_of_older_versions(made):
    file = replaced(made("exported"), b'"as_float": 2.5', b'"as_float": -Infinity', ".json")
    assert b"-Infinity" in records(moved(file, "--to", "cuda"))["models/model.json"]
    assert len(changes("m.pt2", file, status=1)) == 1


def test_an_opaque_record_is_named_as_not_examined(made):
    write_zip("o.pt2", records(made("exported")) | {"data/constants/opaque_obj_0": pickle.dumps(object)})
    assert "opaque_obj_0" in report("o.pt2")["unexamined"][0]


# Refusals


def compiled(device):
    """An archive as AOTInductor lays it out. Compiling a real one takes half a minute."""
    weight = io.BytesIO()
    tensorferry.save(torch.arange(8.0), weight, map_location=device)
    metadata = json.dumps({"AOTI_DEVICE_KEY": device.partition(":")[0]})
    contents = {
        "archive_format": b"pt2",
        "data/aotinductor/model/c.wrapper.so": b"\x7fELF",
        "data/aotinductor/model/c.wrapper_metadata.json": metadata.encode(),
        "data/aotinductor/model/weights_config.json": b'{"fc.weight": ["weight_0", [2, 3], [3, 1], 2]}',
        "data/weights/weight_0": weight.getvalue(),
    }
    return write_zip("aoti.pt2", contents)


def test_compiled_code_is_reported_and_keeps_its_type_of_device():
    file = compiled("cuda:3")
    text = ferry("devices", file).stdout
    assert "AOTInductor compiled for cuda" in text
    assert "Nothing to fix" not in text
    assert "compiled code" in report(file)["unexamined"][0]
    (fix,) = report(file)["fixes"]
    ferry(*shlex.split(fix["command"])[1:])
    assert listing(fix["command"].split()[-1])["fc.weight"]["device"] == "cuda:0"
    for edit in (["--to", "cpu"], ["--map", "cuda:3=xpu"], ["--place", "fc.weight=cpu"]):
        assert "AOTInductor" in refused(file, *edit)
    assert torch.load(moved(file, "--state-dict", "--to", "cpu"), weights_only=True)[
        "fc.weight"
    ].tolist() == [[2, 3, 4], [5, 6, 7]]
    assert "AOTInductor compiled for cpu" in refused(compiled("cpu"), "--to", "cuda:0")


@pytest.mark.parametrize("kind", ["dynamic", "frozen_dynamic", "static"])
def test_packed_weights_stay_on_the_cpu(made, kind):
    file = made(kind)
    assert "quantized" in {row["kind"] for row in listing(file).values()}
    assert "cannot move from cpu to cuda" in refused(file, "--to", "cuda:0")
    assert torch.equal(run(moved(file, "--to", "cpu")), run(file))


def test_an_operator_of_one_device_type_is_refused():
    file = replaced(FIXTURES / "traced_cuda3.pt", b"torch.matmul(", b"torch.cudnn_convolution_relu(", ".py")
    assert "cudnn_convolution_relu" in refused(file, "--to", "cpu")
    assert [fix["purpose"] for fix in report(file)["fixes"]] == ["For a host with one GPU"]


@pytest.mark.parametrize(("kind", "layer"), [("traced", "layer"), ("exported", "layer.weight")])
def test_what_would_break_a_program_is_refused_and_works_on_its_state_dict(made, kind, layer):
    file = made(kind)
    for edit in (
        ["--drop", "shift"],
        ["--keep", layer],
        ["--cast", "half"],
        ["--rename", f"{layer}=other"],
        ["--root", "layer"],
    ):
        assert re.search(r"(?s)would break it.*--state-dict", refused(file, *edit))
        assert not refused(file, *edit, "--dry-run").startswith("Dry run")
        assert paths(moved(file, *edit, "--state-dict"))
    assert "--state-dict" in refused(file, out="m.safetensors")
    assert "--state-dict" in ferry("convert", file, "shards/", "--max-shard-size", "1KB", status=1).stderr
    ferry("convert", file, "shards/", "--max-shard-size", "1KB", "--state-dict")


@pytest.mark.parametrize(("kind", "record"), [("traced", "data/0"), ("exported", "data/weights/weight_1")])
def test_damaged_weights_are_named_and_never_copied(made, kind, record):
    flip_bit(file := made(kind), record)
    assert re.search("shift|layer", ferry("verify", file, status=1).stdout)
    assert "damaged" in refused(file, "--to", "cuda")
    assert "ferry edit --state-dict --drop" in ferry("verify", file, status=1).stderr
    damaged = [path for damage in tensorferry.open(file).verify().damage for path in damage.paths]
    ferry("verify", moved(file, "--state-dict", "--drop", *damaged))


# Comparing


@pytest.mark.parametrize(
    ("kind", "old", "new", "ending"),
    [("traced", b"torch.sub(", b"torch.mul(", ".py"), ("exported", b"aten.sub.", b"aten.mul.", "model.json")],
)
def test_code_is_compared(made, kind, old, new, ending):
    file = made(kind)
    other = replaced(file, old, new, ending)
    (change,) = changes(file, other, status=1)
    assert (change["change"], change["path"][:7]) == ("code", "<code>/")
    assert old.decode() in change["a"]
    assert new.decode() in change["b"]
    assert changes(file, other, "<code>", status=1) == [change]
    assert not changes(file, other, "shift", status=0)


@pytest.mark.parametrize("kind", ["traced", "frozen", "lite", "exported"])
def test_making_a_program_again_changes_nothing(made, kind):
    file = made(kind)
    assert not changes(file, make(kind, f"again-{file}"), status=0)


def test_the_order_of_the_constants_of_a_class_is_no_difference():
    """It depends on the hash seed of the process that scripted the module."""
    script(nn.Linear(2, 3)).save("m.pt")
    one, other = b"  in_features : Final[int] = 2\n", b"  out_features : Final[int] = 3\n"
    order = [one, other] if any(one + other in code for code in records("m.pt").values()) else [other, one]
    assert not changes("m.pt", replaced("m.pt", b"".join(order), b"".join(order[::-1]), ".py"), status=0)
    assert len(changes("m.pt", replaced("m.pt", one, one.replace(b"2", b"5"), ".py"), status=1)) == 1


def test_variants_of_one_class_are_told_apart():
    for name, slopes in {"a.pt": (0.1, 0.2), "b.pt": (0.2, 0.1)}.items():
        trace(nn.Sequential(*map(nn.LeakyReLU, slopes)), example()).save(name)
    assert [change["change"] for change in changes("a.pt", "b.pt", status=1)] == ["code"] * 2


# State dicts


@pytest.mark.parametrize("kind", ["scripted", "traced", "lstm", "static", "exported"])
def test_the_state_dict_of_a_program(made, kind):
    file = made(kind)
    warning = ferry("convert", file, "w.pt", "--state-dict").stderr
    expected = torch.export.load(file).state_dict if kind == "exported" else loaded(file).state_dict()
    weights = torch.load("w.pt")
    assert list(weights) == list(expected) or kind == "exported"
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=0)
    assert not any(isinstance(w, nn.Parameter) or w.requires_grad for w in weights.values())
    assert ("leaves out" in warning) == (kind != "lstm")
    assert not [name for name in records("w.pt") if name.endswith((".py", ".json"))]


@pytest.mark.parametrize("kind", ["frozen", "dynamic"])
def test_a_program_with_no_named_weights_has_no_state_dict(made, kind):
    assert "empty state dict" in refused(made(kind), "--state-dict")


@pytest.mark.parametrize("legacy", [False, True])
def test_the_state_dict_of_a_whole_pickled_module(legacy):
    model = nn.Sequential(nn.Sequential(Centred(), nn.BatchNorm1d(4)), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0][0].layer.weight
    model[1].register_buffer("unsaved", torch.ones(1), persistent=False)
    model.append(model[0])
    torch.save(
        {"model": nn.DataParallel(model), "epoch": 3}, "m.pt", _use_new_zipfile_serialization=not legacy
    )
    assert "--root model" in refused("m.pt", "--state-dict")
    done = ferry("convert", "m.pt", "w.pt", "--state-dict", "--root", "model", "--strip-prefix", "module.")
    assert re.search("leaves out .*mean", done.stderr)
    weights = torch.load("w.pt")
    assert list(weights) == list(model.state_dict())
    torch.testing.assert_close(weights, model.state_dict(), rtol=0, atol=0)
    assert weights["1.weight"].data_ptr() == weights["0.0.layer.weight"].data_ptr()
    ferry("diff", "w.pt", moved("w.pt", "--state-dict"))
