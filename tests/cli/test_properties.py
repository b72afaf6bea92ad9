"""Random nested state, written by PyTorch, goes through the command and is read back by PyTorch."""

import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import assert_same, edited, ferry, listing, load, load_tags, save, tensors_in
from support.strategies import CLASSIC_DTYPES, devices, states, tensors, views


def scatter(state, data):
    """Saves `state` with a random device for each of its base tensors."""
    return save(state, "in.pt", place={f"bases/{i}": data.draw(devices) for i in range(len(state["bases"]))})


@given(states(), devices, st.sampled_from([1, 2, 4, 5]), st.booleans())
def test_moving_to_the_cpu_changes_nothing_else(state, device, protocol, mmap):
    save(state, "in.pt", device, pickle_protocol=protocol)
    assert_same(torch.load(edited("in.pt", "--to", "cpu"), mmap=mmap), state)


@given(states(CLASSIC_DTYPES), devices)
def test_a_legacy_file_becomes_the_same_state(state, device):
    assert_same(torch.load(edited(save(state, "in.pt", device, legacy=True), "--to", "cpu")), state)


@given(states(), st.dictionaries(devices | st.just("cuda"), devices, min_size=1, max_size=4), st.data())
def test_a_map_is_one_hop_and_an_exact_from_wins(state, pairs, data):
    before = load_tags(scatter(state, data))
    out = edited("in.pt", *(f"--map={source}={target}" for source, target in pairs.items()))
    assert load_tags(out) == {
        p: pairs.get(tag, pairs.get(tag.split(":")[0], tag)) for p, tag in before.items()
    }


@given(states(cycles=False), st.data())
def test_a_listed_path_leads_to_the_tensor_that_its_row_describes(state, data):
    rows = listing(scatter(state, data))
    path = data.draw(st.sampled_from(list(rows)))
    out = edited("in.pt", f"--root={path}")
    tensor, row = load(out), rows[path]
    assert (str(tensor.dtype), list(tensor.shape)) == (f"torch.{row['dtype']}", row["shape"])
    assert load_tags(out) == {"<root>": row["device"]}


@given(states(), st.data())
def test_dropping_a_key_is_deleting_it(state, data):
    names = [key for key in ("bases", "again", "cycle") if key in state]
    dropped = data.draw(st.sampled_from(names))
    out = edited(save(state, "in.pt"), "--drop", dropped)
    assert_same(load(out), without_key(load("in.pt"), dropped))


def without_key(state, key):
    del state[key]
    return state


def storage_bytes(state):
    return sum(
        {
            t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors_in(state).values()
        }.values()
    )


@given(st.lists(tensors().flatmap(lambda base: st.lists(views(base), min_size=1, max_size=3)), max_size=3))
def test_compact_keeps_every_value_and_never_grows(state):
    compacted = load(edited(save(state, "in.pt"), "--compact"))
    assert_same(compacted, state, layout=False)
    assert storage_bytes(compacted) <= storage_bytes(state)


@given(
    st.lists(tensors([d for d in CLASSIC_DTYPES if not d.is_complex]).flatmap(views), min_size=1, max_size=5)
)
def test_any_view_reaches_safetensors_with_its_values(values):
    state = {f"t{i}": value for i, value in enumerate(values)}
    ferry("edit", save(state, "in.pt"), "--to", "cpu", "-o", "out.safetensors")
    assert_same(dict(sorted(safetensors.torch.load_file("out.safetensors").items())), state, layout=False)
