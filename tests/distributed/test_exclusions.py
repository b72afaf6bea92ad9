"""Exclusions on a sharded model, together with the distributed save and load."""

import io

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict

import tensorferry as ferry
from support.ranks import on_ranks
from support.sharding import Transformer, assert_equal, gathered, with_fsdp
from tensorferry.distributed import load, save


def tuned(seed=0, *, excludes=True):
    model = with_fsdp(Transformer(seed))
    model.layers[0].requires_grad_(False)
    if excludes:
        ferry.exclude_frozen(model)
    return model


def weights(model):
    return gathered(dict(model.named_parameters()))


@on_ranks(2)
def test_a_module_takes_a_file_with_any_share_of_its_frozen_weights(rank):
    model = tuned()
    with torch.no_grad():
        model.gain.add_(1)
        save({"model": model}, "slim.pt")
        slim = weights(model)
        model.layers[0].linear1.weight.add_(1)
    save({"model": model}, "changed.pt")
    save({"model": Transformer(1)}, "whole.pt")
    assert "layers.0.linear1.weight" not in torch.load("slim.pt")["model"]
    expected = {"slim.pt": slim, "changed.pt": weights(model), "whole.pt": weights(Transformer(1))}
    for file, values in expected.items():
        new = tuned()
        assert load({"model": new}, file) == ([], [])
        assert_equal(weights(new), values)
    for state, file in (
        (get_model_state_dict(tuned()), "changed.pt"),
        (get_model_state_dict(tuned()), "whole.pt"),
        (tuned(excludes=False), "slim.pt"),
    ):
        with pytest.raises(ferry.Error, match="exclude_frozen on it, and pass the module itself"):
            load({"model": state}, file)


@on_ranks(2)
def test_other_frozen_weights_are_refused_before_anything_changes(rank):
    save(tuned(), "slim.pt")
    model = tuned(1)
    with pytest.raises(ferry.Error, match=r"slim\.pt was saved beside other frozen weights"):
        load(model, "slim.pt", strict=False)
    assert_equal(weights(model), weights(Transformer(1)))


@on_ranks(2)
def test_an_excluded_entry_of_an_older_file_is_ignored(rank):
    save(Transformer(), "older.pt")
    ferry.exclude(model := with_fsdp(Transformer(1)), "offsets")
    assert load(model, "older.pt") == ([], [])
    assert_equal(weights(model), weights(Transformer()))
    assert_equal(model.offsets, Transformer(1).offsets)


@on_ranks(2, timeout=20)
def test_no_rank_waits_to_hash_with_one_that_has_failed(rank):
    save(model := tuned(), "slim.pt")
    with pytest.raises(FileNotFoundError, match="absent"):
        load(model, ["slim.pt", "absent.pt"][rank])
    with pytest.raises(ferry.Error, match="is not a path"):
        save(model, ["slim.pt", io.BytesIO()][rank])


@on_ranks(2)
def test_frozen_weights_on_meta_are_to_be_loaded_and_not_initialised(rank):
    save(tuned(), "slim.pt")
    save(Transformer(), "pretrained.pt")
    for fill in (load, ferry.load_into):
        with ferry.empty_weights(), pytest.warns(UserWarning, match="no frozen parameters with values"):
            model = tuned(1)
        with pytest.warns(UserWarning, match=r"still on meta. Load the pretrained weights first[^.]*.$"):
            fill(model, "slim.pt")
        fill(model, "pretrained.pt")
        fill(model, "slim.pt")
        assert_equal(weights(model), weights(Transformer()))
