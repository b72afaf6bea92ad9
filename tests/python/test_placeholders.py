"""Stand-ins for untrusted classes can be browsed and edited, and `save` writes back what they stand for."""

import collections
import copy
import enum
import fractions
import functools
import pickle

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
from support import FIXTURES, assert_same, load, save

Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    class Inner:
        pass


class Slotted:
    __slots__ = ("weight",)


class Stateful:
    def __getstate__(self):
        return [self.weight]

    def __setstate__(self, state):
        (self.weight,) = state


class Keyword:
    def __new__(cls, *, size):
        return super().__new__(cls)

    def __getnewargs_ex__(self):
        return (), {"size": 1}


def set_weight(target, state):
    target.weight = state


class WithSetter:
    def __reduce__(self):
        return WithSetter, (), self.weight, None, None, set_weight


class Items(list):
    pass


class Pairs(dict):
    pass


class Subclass(torch.Tensor):
    pass


def weighted(holder):
    holder.weight = torch.arange(3.0)
    return holder


def cycle():
    parent = Plain(children=[])
    parent.children.append(Plain(parent=parent))
    return parent


def tied():
    base = torch.arange(4.0)
    return [base, Plain(same=base, view=base[1:]), base[2:].as_subclass(Subclass)]


def tagged():
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.colour = Colour.RED
    return parameter


VALUES = {
    "plain": lambda: weighted(Plain(_name="its own", append=1, __special__=2)),
    "nested class": Plain.Inner,
    "enum": lambda: {Colour.RED: Colour.BLUE, Colour.BLUE: [Colour.RED]},
    "namedtuple": lambda: Point(torch.ones(1), Point(1, 2)),
    "slots": lambda: weighted(Slotted()),
    "own state": lambda: weighted(Stateful()),
    "keywords": lambda: weighted(Keyword(size=1)),
    "setter": lambda: weighted(WithSetter()),
    "list subclass": lambda: weighted(Items([1, torch.ones(1)])),
    "dict subclass": lambda: weighted(Pairs({0: "a", "b": torch.ones(1)})),
    "cycle": cycle,
    "ties": tied,
    "names": lambda: [Plain, Plain.Inner, torch.nn.functional.relu, {Plain: 1}],
    "library": lambda: [
        fractions.Fraction(1, 3),
        collections.deque([1], 2),
        functools.partial(max, 1),
        range(3),
    ],
    "factory": lambda: collections.defaultdict(Plain, a=1),
    "object array": lambda: np.array([None, "a"]),
    "numpy inside": lambda: Plain(array=np.arange(3), scalar=np.float32(1)),
    "tensor subclass": lambda: weighted(torch.ones(2).as_subclass(Subclass)),
    "trainable subclass": lambda: torch.ones(2).as_subclass(Subclass).requires_grad_(),
    "attribute of a tensor": tagged,
    "wrapper": lambda: TwoTensor(torch.ones(2), torch.zeros(2)),
    "module": lambda: torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
}


def stand_in(value, **options):
    return ferry.load(save(value, "in.pt", **options), unknown="placeholder")


def written(value):
    ferry.save(value, "out.pt")
    return load("out.pt")


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("name", VALUES)
def test_written_back_unchanged(name, protocol):
    loaded = stand_in(VALUES[name](), pickle_protocol=protocol)
    with pytest.raises(ferry.UnsafeFileError):
        ferry.load("in.pt")
    assert_same(written(loaded), load("in.pt"))
    assert_same(ferry.load("in.pt", weights_only=False), load("in.pt"))


@pytest.mark.parametrize("name", ["plain", "cycle", "dict subclass", "tensor subclass", "wrapper", "module"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_stand_for_the_same(name, duplicate):
    assert_same(written(duplicate(stand_in(VALUES[name]()))), load("in.pt"))


def test_distributed_tensor():
    source = FIXTURES / "dtensor_rank0.pt"
    loaded = ferry.load(source, unknown="placeholder")
    ferry.save(loaded, "out.pt")
    assert ferry.inspect("out.pt").tensors == ferry.inspect(source).tensors
    # Whether it is a placeholder depends on whether anything has imported DTensor, which then trusts itself.
    assert_same(loaded["rows"]._local_tensor, ferry.load(source, root="rows/_local_tensor"))


def test_attributes_can_be_read_and_changed():
    loaded = stand_in(Plain(lr=0.1, scratch=torch.ones(9), inner=weighted(Slotted())))
    assert isinstance(loaded, ferry.Placeholder)
    assert loaded._name == f"{__name__}.Plain"
    assert repr(loaded) == f"<Placeholder for {__name__}.Plain: 'lr', 'scratch', 'inner'>"
    assert {"lr", "scratch", "inner"} < set(dir(loaded))
    assert_same(loaded.inner.weight, torch.arange(3.0))
    loaded.lr = 0.2
    del loaded.scratch
    assert_same(written(loaded), Plain(lr=0.2, inner=weighted(Slotted())))


def test_items_can_be_read_and_changed():
    items, pairs, point = stand_in([Items([1, 2]), Pairs(a=1), Point(3, 4)])
    assert (list(items), list(pairs), list(point)) == ([1, 2], ["a"], [3, 4])
    assert (len(items), len(pairs), pairs["a"], point[1]) == (2, 1, 1, 4)
    items[0], items[-1], pairs["b"] = 5, 6, 7
    with pytest.raises(IndexError):
        items[2] = 0
    assert_same(written([items, pairs]), [Items([5, 6]), Pairs(a=1, b=7)])
    assert stand_in(Plain()), "an object without items is still true"


def test_module_is_browsed_like_the_real_one():
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "norm": torch.nn.BatchNorm1d(2)})
    loaded = ferry.load(save(model, "in.pt", "cuda:3"), "cpu", unknown="placeholder")
    assert_same([loaded.head.weight, loaded.norm.running_var], [model.head.weight, model.norm.running_var])
    with pytest.raises(AttributeError, match=r"ModuleDict.*'state_dict'(?s:.*)add_safe_globals"):
        loaded.state_dict()


def test_tensor_subclass_holds_its_data():
    subclass, wrapper = stand_in([VALUES["tensor subclass"](), VALUES["wrapper"]()])
    assert_same([subclass[0], subclass.weight, wrapper.b], [torch.ones(2), torch.arange(3.0), torch.zeros(2)])


def test_trusted_and_allowlisted_classes_are_still_built():
    with torch.serialization.safe_globals([Plain]):
        loaded = stand_in(Plain(colour=Colour.RED, size=torch.Size([1])))
    assert (type(loaded), type(loaded.colour), type(loaded.size)) == (Plain, ferry.Placeholder, torch.Size)


def test_file_cannot_answer_pythons_protocols():
    loaded = stand_in(Plain(__deepcopy__=dict, __array_interface__={}))
    assert not hasattr(loaded, "__array_interface__")
    assert isinstance(copy.deepcopy(loaded), ferry.Placeholder)
    assert not callable(stand_in(Plain))
