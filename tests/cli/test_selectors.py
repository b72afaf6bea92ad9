"""How paths are printed, and what selectors select."""

import collections

import pytest
import torch

from support import edited, ferry, listing, load, load_tags, paths, refused, save

WEIGHTS = ["encoder.0.weight", "encoder.0.bias", "encoder2.weight", "decoder.weight", "best_image"]
MOMENTS = ["optimizer/0/state/3/exp_avg", "optimizer/0/state/30/exp_avg"]


def in_state_dict(*indices):
    return [f"state_dict/{WEIGHTS[i]}" for i in indices]


def distinct(keys):
    """Each key's tensor has its position as its length."""
    return {key: torch.zeros(position) for position, key in enumerate(keys)}


@pytest.fixture
def model():
    moments = {index: {"exp_avg": torch.ones(1)} for index in (3, 30)}
    return save({"state_dict": distinct(WEIGHTS), "optimizer": [{"state": moments}]}, "in.pt")


@pytest.mark.parametrize(
    ("selector", "selected"),
    [
        ("state_dict", in_state_dict(0, 1, 2, 3, 4)),
        ("state_dict/encoder", in_state_dict(0, 1)),
        ("state_dict/encoder.0", in_state_dict(0, 1)),
        ("state_dict/encoder.0.bias", in_state_dict(1)),
        ("state_dict/encoder*", in_state_dict(0, 1, 2)),
        ("state_dict/*.weight", in_state_dict(0, 2, 3)),
        ("*/*_image", in_state_dict(4)),
        ("state_dict/**/best_image", in_state_dict(4)),
        ("**/exp_avg", MOMENTS),
        ("optimizer/*/state/3", MOMENTS[:1]),
        ("optimizer/[0]/state/[30]", MOMENTS[1:]),
        ("optimizer/**/3*", MOMENTS),
        ('"state_dict"/"best_image"', in_state_dict(4)),
        ("**", in_state_dict(0, 1, 2, 3, 4) + MOMENTS),
    ],
)
def test_a_selector_means_the_same_to_every_flag(model, selector, selected):
    assert paths(model, selector) == selected
    assert list(load_tags(edited(model, "--keep", selector))) == selected
    placed = load_tags(edited(model, "--place", f"{selector}=cuda:1"))
    assert [path for path, tag in placed.items() if tag == "cuda:1"] == selected
    if selector != "**":
        assert list(load_tags(edited(model, "--drop", selector))) == [p for p in placed if p not in selected]


def test_several_selectors_give_their_union_in_file_order(model):
    assert paths(model, "optimizer", "**/best_image", "**/exp_avg") == in_state_dict(4) + MOMENTS


@pytest.mark.parametrize("selector", ["state_dict/enc", "*/exp_avg", "exp_avg", 'optimizer/"0"', '"*"'])
def test_near_misses_match_nothing(model, selector):
    assert model in ferry("ls", model, selector, status=1).stderr


@pytest.mark.parametrize("flag", ["--keep {}", "--drop {}", "--place {}=cpu", "--root {}"])
def test_no_match_offers_the_nearest_paths(model, flag):
    message = refused(model, *flag.format("state_dict/best_imgae").split())
    assert "state_dict/best_imgae" in message
    assert "state_dict/best_image" in message


def test_one_selector_without_a_match_fails_the_whole_edit(model):
    assert "nowhere" in refused(model, "--drop", "optimizer", "--drop", "nowhere")


@pytest.mark.parametrize("selector", ['state_dict/"open', "a//b", ""])
def test_bad_syntax_is_wrong_usage(model, selector):
    assert refused(model, "--drop", selector, status=2)


def test_quotes_protect_special_characters():
    save(distinct(["a/b", "a*", "ab", "k=v", 'say "/"', ""]), "in.pt")
    assert paths("in.pt") == ['"a/b"', '"a*"', "ab", '"k=v"', r'"say \"/\""', '""']
    assert paths("in.pt", '"a*"') == ['"a*"']
    assert load_tags(edited("in.pt", "--place", '"k=v"=cuda:1'))["k=v"] == "cuda:1"


def test_an_integer_and_its_string_are_told_apart_only_where_both_occur():
    save({"both": distinct([3, "3"]), "apart": distinct([3, "4"])}, "in.pt")
    assert paths("in.pt") == ["both/3", 'both/"3"', "apart/3", "apart/4"]
    assert list(load(edited("in.pt", "--drop", "both/[3]"))["both"]) == ["3"]
    assert list(load(edited("in.pt", "--drop", 'both/"3"'))["both"]) == [3]


def test_every_printed_path_names_one_thing():
    keys = [
        "a",
        "a/b",
        "*",
        "**",
        "=",
        '"',
        "\\",
        "",
        " ",
        "[3]",
        3,
        "3",
        "03",
        -1,
        "-x",
        2**47,
        2**70,
        "<root>",
    ]
    keys += ["<key 0>", "\x1b[2J", "a\nb", "\0", "é層", "\u202e", None, 0.5, (1, 2), b"k", torch.float16]
    rows = listing(save(distinct(keys), "in.pt"))
    assert [row["shape"] for row in rows.values()] == [[position] for position in range(len(keys))]
    for path, row in rows.items():
        assert path.isprintable()
        assert list(load(edited("in.pt", f"--root={path}")).shape) == row["shape"], path


def test_a_tensor_that_is_a_key():
    save({"state": {torch.ones(1): {"exp_avg": torch.ones(2)}}}, "in.pt")
    assert paths("in.pt") == ["state/<key 0>", "state/<value 0>/exp_avg"]
    assert paths("in.pt", "state/<value 0>") == ["state/<value 0>/exp_avg"]


def test_a_container_is_expanded_once_but_a_tensor_is_listed_at_every_key():
    weight = torch.ones(1)
    shared = collections.OrderedDict(w=weight)
    save({"z": {"deep": shared}, "again": shared, "tied": weight}, "in.pt")
    assert paths("in.pt") == ["z/deep/w", "tied"]


def test_attributes_are_ordinary_segments():
    save(torch.nn.Sequential(torch.nn.Linear(1, 1)), "in.pt")
    assert paths("in.pt", "**/weight") == ["_modules/0/_parameters/weight"]
