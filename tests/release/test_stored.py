"""What any release wrote opens whole in this one. Never write a release's folder again."""

import datetime
import pickle

import pytest
import torch

import tensorferry
from support import assert_same, ferry, load
from support.stored import RELEASES, everything, fine_tune, weights

every_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda folder: folder.name)


def test_this_release_has_its_folder():
    assert (RELEASES / tensorferry.__version__).is_dir(), "run `python -m support.stored` in tests/"


@every_release
def test_a_checkpoint(release):
    ferry("verify", release / "everything.pt")
    assert_same(tensorferry.load(release / "everything.pt", "cpu"), everything())
    assert_same(load(release / "everything.pt"), everything())
    assert {row.device for row in tensorferry.inspect(release / "everything.pt")} == {"cuda:3", "meta"}


@every_release
@pytest.mark.parametrize("name", ["tied.safetensors", "torch_shards", "safetensors_shards", "libtorch.pt"])
def test_weights_keep_their_values_and_ties(release, name):
    assert_same(dict(sorted(tensorferry.load(release / name).items())), dict(sorted(weights().items())))


@every_release
def test_fingerprints_still_tell_backbones_apart(release):
    model = fine_tune(0.0)
    tensorferry.load_into(model, release / "excluded.pt")
    assert model.head.bias.item() == 2.0
    model.backbone.bias += 1
    with pytest.raises(tensorferry.Error, match=r"backbone\.bias"):
        model.load_state_dict(torch.load(release / "excluded.pt"))


@every_release
def test_a_pickled_module_keeps_its_hooks_and_exclusions(release):
    model = tensorferry.load(release / "module.pt", weights_only=False)
    assert_same(model.state_dict(), fine_tune(2.0).state_dict())
    assert tensorferry.load(release / "everything.pt", model.device_map)["parameter"].is_cpu
    model.double()
    assert (model.head.moved_to, model.noise.scale.dtype, model.noise.dtype) == (torch.float64,) * 3


@every_release
def test_pickled_results_and_plugins(release):
    objects = pickle.loads((release / "objects.pkl").read_bytes())
    assert isinstance(objects["keys"], tensorferry.KeyReport)
    assert objects["keys"].missing_keys == ["missing"]
    assert objects["row"] == tensorferry.inspect(release / "tied.safetensors").tensors[0]
    assert objects["error"].cause == "No such device."
    objects["plugin"].save_checkpoint(objects["placeholders"] | {"scratch": 1}, "out.pt")
    assert torch.load("out.pt", weights_only=False) == {
        "optimizer": torch.optim.SGD,
        "day": datetime.date(2020, 1, 2),
    }
