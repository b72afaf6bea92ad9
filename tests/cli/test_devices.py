import json
import subprocess
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from support import assert_same, ferry, load, load_tags, save, tensors_in

SCREEN = 40


def report(file):
    return json.loads(ferry("devices", "--json", "--", file).stdout)


def strays(file):
    return {stray["path"]: stray["belongs_on"] for stray in report(file)["strays"]}


def paste(command):
    """Runs a suggested command in a shell, and returns the file that it made."""
    before = set(Path().iterdir())
    subprocess.run(["bash", "-c", command], check=True, capture_output=True)
    (made,) = set(Path().iterdir()) - before
    return made


def apply_fixes(file):
    """The result of each command that the text offers, by purpose."""
    lines = ferry("devices", "--", file).stdout.splitlines()
    assert lines[-1].startswith("  ferry edit ")
    offers = [(lines[i - 1], line) for i, line in enumerate(lines) if line.startswith("  ferry edit ")]
    return {purpose.rstrip(":"): paste(command) for purpose, command in offers}


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def training_state():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    return {
        "state_dict": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": torch.get_rng_state(),
    }


def save_training(state, place=None):
    """As a run on cuda:3 would: step counters and RNG state stay on the host."""
    host = {path: "cpu" for path in tensors_in(state) if path == "rng" or path.endswith("/step")}
    return save(state, "model.ckpt", "cuda:3", {**host, **(place or {})})


def test_tensors_and_bytes_per_device_and_section():
    tied = torch.zeros(100)
    state = {
        "model": {"a.weight": tied, "b.weight": tied},
        "extra": [torch.zeros(10)],
        "step": torch.tensor(1),
    }
    save(state, "a.pt", "cuda:3", {"step": "cpu"})
    model, extra = (
        {"path": "model", "tensors": 2, "nbytes": 400},
        {"path": "extra", "tensors": 1, "nbytes": 40},
    )
    assert report("a.pt")["devices"] == [
        {"device": "cuda:3", "tensors": 3, "nbytes": 440, "sections": [model, extra]},
        {
            "device": "cpu",
            "tensors": 1,
            "nbytes": 8,
            "sections": [{"path": "<root>", "tensors": 1, "nbytes": 8}],
        },
    ]
    assert [line.split() for line in ferry("devices", "a.pt").stdout.splitlines()[3:7]] == [
        ["cuda:3", "(all)", "3", "440", "B"],
        ["model", "2", "400", "B"],
        ["extra", "1", "40", "B"],
        ["cpu", "(top", "level)", "1", "8", "B"],
    ]


def test_a_flat_cpu_state_dict_is_one_section_with_nothing_to_fix():
    found = report(save(network().state_dict(), "a.pt"))
    assert [section["path"] for section in found["devices"][0]["sections"]] == ["<root>"]
    assert found["fixes"] == []
    assert ferry("devices", "a.pt").stdout.splitlines()[-1].startswith("Nothing to fix")


def test_a_clean_gpu_file_gets_a_command_for_one_gpu_and_for_none():
    file = save_training(training_state())
    before = load_tags(file)
    assert strays(file) == {}
    made = apply_fixes(file)
    assert list(made) == ["For a host with one GPU", "For a host with no GPU"]
    assert load_tags(made["For a host with one GPU"]) == {p: t.replace(":3", ":0") for p, t in before.items()}
    assert_same(torch.load(made["For a host with no GPU"]), load(file))


def test_a_file_from_the_first_gpu_needs_no_command_for_one_gpu():
    assert list(apply_fixes(save(network().state_dict(), "a.pt", "cuda:0"))) == ["For a host with no GPU"]


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
@pytest.mark.parametrize(
    "path", ["state_dict/1.running_mean", "state_dict/0.bias", "optimizer/state/2/exp_avg", "scratch/0"]
)
def test_a_stray_is_named_and_the_fix_moves_nothing_else(path, device):
    state = {**training_state(), "scratch": [torch.zeros(5000)]}
    healthy = load_tags(save_training(state))
    file = save_training(state, {path: device})
    assert strays(file) == {path: "cuda:3"}
    assert f"{path}  on {device}, belongs on cuda:3" in ferry("devices", file).stdout
    assert load_tags(apply_fixes(file)["To put the strays with their weights"]) == healthy


def test_an_optimizer_left_on_the_cpu_is_moved_without_its_step_counters():
    state = training_state()
    healthy = load_tags(save_training(state))
    file = save_training(state, {"optimizer": "cpu"})
    assert set(strays(file)) == {path for path in healthy if "exp_avg" in path}
    assert load_tags(apply_fixes(file)["To put the strays with their weights"]) == healthy


def test_a_layer_left_on_the_cpu_is_strays():
    save(network().state_dict(), "a.pt", "cuda:0", {"2.weight": "cpu", "2.bias": "cpu"})
    assert strays("a.pt") == {"2.weight": "cuda:0", "2.bias": "cuda:0"}


def test_in_a_split_model_a_buffer_belongs_with_its_own_module():
    state = training_state()
    split = {path: "cuda:1" for path in tensors_in(state) if path.startswith("state_dict/1.")}
    split["optimizer/state/2/exp_avg"] = "cuda:1"
    assert strays(save_training(state, split)) == {}
    split["state_dict/1.running_var"] = "cuda:3"
    assert strays(save_training(state, split)) == {"state_dict/1.running_var": "cuda:1"}


@pytest.mark.parametrize(
    "copy",
    [
        lambda: network().state_dict(),
        network,
        lambda: {"decay": 0.9, "shadow_params": [p.detach() for p in network().parameters()]},
    ],
)
def test_a_whole_second_model_on_the_cpu_is_not_strays_and_hides_none(copy):
    state = {**training_state(), "second": copy()}
    file = save_training(state, {"second": "cpu", "state_dict/1.running_var": "cpu"})
    assert strays(file) == {"state_dict/1.running_var": "cuda:3"}


def test_an_average_under_a_prefix_of_the_same_state_dict_is_not_strays():
    state = nn.ModuleDict({"model": network(), "model_ema": network()}).state_dict()
    assert strays(save(state, "a.pt", "cuda:0", {key: "cpu" for key in state if "ema" in key})) == {}


def test_bookkeeping_and_meta_tensors_are_never_strays():
    host = {
        "callbacks": {"ModelCheckpoint": {"best_k_models": {"epoch=1.ckpt": torch.tensor(0.5)}}},
        "rng_states": {"cuda": [torch.get_rng_state()]},
        "generator_state": torch.Generator().get_state(),
        "packed": {"batch_sizes": torch.tensor([2, 1])},
        "loss": torch.tensor(0.25),
    }
    state = {"state_dict": {**network().state_dict(), "lazy.weight": torch.empty(999, device="meta")}, **host}
    assert strays(save(state, "a.pt", "cuda:3", dict.fromkeys(host, "cpu"))) == {}


def test_a_plain_attribute_of_a_pickled_module_is_a_stray():
    model = network()
    model[2].mask = torch.ones(2)
    assert strays(save(model, "a.pt", "cuda:3", {"_modules/2/mask": "cpu"})) == {"_modules/2/mask": "cuda:3"}


def test_stored_devices_and_strings_follow_the_fix():
    save(
        {"w": torch.zeros(1), "device": torch.device("cuda:3"), "args": {"gpu": "cuda:3", "x": "cudas"}},
        "a.pt",
    )
    found = report("a.pt")
    assert found["device_values"] == [{"path": "device", "device": "cuda:3"}]
    assert found["device_strings"] == [{"path": "args/gpu", "device": "cuda:3"}]
    text = ferry("devices", "a.pt").stdout
    assert "follows --map" in text
    assert "only with --map-strings" in text
    fixed = load(apply_fixes("a.pt")["For a host with one GPU"])
    assert (fixed["device"], fixed["args"]["gpu"]) == (torch.device("cuda:0"), "cuda:0")


@pytest.mark.parametrize("cut", [lambda t: t[3], lambda t: t[:, 3], lambda t: t[::100, ::2].T])
def test_a_small_view_is_reported_and_the_fix_shrinks_the_file(cut):
    view, flat = cut(torch.randn(500, 500)), torch.zeros(10_000)
    save({"view": view, "halves": [flat[:5000], flat[5000:]]}, "a.pt")
    assert report("a.pt")["small_views"] == [{"path": "view", "nbytes": view.nbytes, "storage_nbytes": 10**6}]
    (made,) = apply_fixes("a.pt").values()
    assert made.stat().st_size < 60_000
    assert torch.equal(load(made)["view"], view)
    assert report(made)["fixes"] == []


def test_interleaved_views_that_no_edit_could_shrink_are_not_reported():
    base = torch.zeros(500, 500)
    assert report(save([base[:, 0], base[:, 1]], "a.pt"))["small_views"] == []
    assert report(save([base[0], base[-1]], "a.pt"))["small_views"][0]["nbytes"] == 4000


@pytest.mark.parametrize("name", ["-x.pt", "it's $HOME *.pt", "new\nline\x1b.pt", "zip.safetensors"])
@pytest.mark.posix
def test_the_fix_survives_awkward_names(name):
    keys = ["-rf", "a b=c", "it's", "x/*\n"]
    for key in keys:
        with Path(name).open("wb") as file:
            save({"fc.weight": torch.zeros(9), key: torch.zeros(2)}, file, "cuda:3", {key: "cpu"})
        with apply_fixes(name)["To put the strays with their weights"].open("rb") as made:
            assert set(load_tags(made).values()) == {"cuda:3"}


def test_the_fix_does_not_drag_along_what_a_dot_boundary_would_select():
    state = {"fc.weight": torch.zeros(99), "head": torch.zeros(2), "head.weight": torch.zeros(2)}
    save(state, "a.pt", "cuda:0", {"head": "cpu", "head.weight": "cuda:1"})
    assert strays("a.pt") == {"head": "cuda:0"}
    for made in apply_fixes("a.pt").values():
        assert strays(made) == {}
        assert load_tags(made)["head.weight"] != "cuda:0"


def test_a_storage_that_two_models_want_in_different_places_is_fixed_by_one_device():
    mask = torch.zeros(2)
    state = {name: {"fc.weight": torch.zeros(9), "mask": mask} for name in ("model", "ema")}
    save(state, "a.pt", "cuda:0", {"ema": "cpu"})
    assert strays("a.pt") == {"model/mask": "cuda:0"}
    (made,) = apply_fixes("a.pt").values()
    assert set(load_tags(made).values()) == {"cpu"}


@settings(max_examples=40)
@given(st.data())
@pytest.mark.native
def test_every_offered_command_leaves_no_stray(data):
    state = {**training_state(), "ema": network().state_dict()}
    state["alias"] = state["state_dict"]["1.running_mean"][:2]
    places = st.sampled_from([*tensors_in(state), "ema", "optimizer"])
    place = data.draw(
        st.dictionaries(places, st.sampled_from(["cpu", "cuda:0", "cuda:1", "cuda"]), max_size=6)
    )
    file = save_training(state, place)
    for purpose, made in apply_fixes(file).items():
        assert strays(made) == {}, purpose
        if "one GPU" in purpose:
            assert set(load_tags(made).values()) <= {"cpu", "cuda:0", "cuda"}
        made.unlink()


@pytest.mark.native
def test_thousands_of_everything_fit_one_screen():
    state = {"model": {"fc.weight": torch.zeros(9)}}
    for i in range(3000):
        state[f"s{i}"] = [torch.zeros(2000)[:2], torch.device("cuda", i % 100), f"cuda:{i % 100}"]
    save(state, "a.pt", "cuda:3", {f"s{i}": f"xpu:{i}" for i in range(100)} | {"model": "cuda:0"})
    text = ferry("devices", "a.pt").stdout
    assert len(text.splitlines()) <= SCREEN
    assert "3,000 strays" in text
    assert len(strays("a.pt")) == 3000
    for made in apply_fixes("a.pt").values():
        assert strays(made) == {}


def test_a_file_that_cannot_be_rewritten_gets_the_reason_and_no_command():
    with Path("two.pt").open("wb") as file:
        for _ in range(2):
            save({"w": torch.zeros(1)}, file, "cuda:3", legacy=True)
    assert report("two.pt")["fixes"] == []
    refusal = ferry("edit", "two.pt", "--dry-run", status=1).stderr
    assert ferry("devices", "two.pt").stdout.endswith(refusal.removeprefix("ferry: "))
