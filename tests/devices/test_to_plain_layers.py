"""`ferry.to` takes a shorter way through a model's plain layers, which must make no difference."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn

import tensorferry as ferry


class Passes(nn.Sequential):
    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs)


class KeepsItsFirst(nn.Sequential):
    def to(self, *args, **kwargs):
        for layer in list(self)[1:]:
            layer.to(*args, **kwargs)
        return self


class Rewraps(nn.Sequential):
    def to(self, *args, **kwargs):
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.bias = nn.Parameter(layer.bias.to(*args, **kwargs))
        return super().to(*args, **kwargs)


class Annotates(nn.Sequential):
    def _apply(self, fn):
        self[0].note = torch.ones(2)
        return super()._apply(fn)


def random_tree(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice([nn.Linear, nn.Linear, nn.BatchNorm1d, nn.Identity])(2, 2)
    kind = rng.choice([nn.Sequential] * 4 + [Passes, Passes, KeepsItsFirst, Rewraps, Annotates])
    return kind(*(random_tree(rng, depth - 1) for _ in range(rng.randint(1, 3))))


def random_state(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), random_tree(rng, 3), random_tree(rng, 2))
    modules, weights, buffers = list(model.modules()), list(model.parameters()), list(model.buffers())
    for weight in rng.sample(weights, 2):
        weight.grad = torch.ones_like(weight)
    ties = [
        lambda: rng.choice(weights),
        lambda: rng.choice(weights)[0],
        lambda: rng.choice(weights).detach(),
        lambda: nn.Parameter(rng.choice(weights).detach()),
        lambda: rng.choice(buffers),
        lambda: [model[1]],
    ]
    for number in range(rng.randint(0, 3)):
        setattr(rng.choice(modules), f"tie{number}", rng.choice(ties)())
    if rng.random() < 0.3:
        model.append(rng.choice(modules[1:]))
    return {"model": model, "beside": [rng.choice(ties)() for _ in range(rng.randint(0, 1))], "nothing": []}


def facts(state):
    rows = [(row.path, row.device, row.dtype, row.storage) for row in ferry.audit(state)]
    values = {name: tensor.tolist() for name, tensor in state["model"].state_dict().items()}
    return rows, values, [list(vars(module)) for module in state["model"].modules()]


def outcome(seed, target, **options):
    state = random_state(seed)
    weights = list(state["model"].parameters())
    with warnings.catch_warnings(record=True, action="always") as said:
        ferry.to(state, *target, **options)
    kept = [old is new for old, new in zip(weights, state["model"].parameters(), strict=False)]
    return facts(state), kept, [str(warning.message) for warning in said]


def test_it_agrees_with_a_move_that_visits_every_layer(device):
    for seed in range(60):
        target = [(device,), (torch.float16,), (device, torch.float64)][seed % 3]
        assert outcome(seed, target) == outcome(seed, target, skip="nothing"), seed


class Block(ferry.Movable, nn.Sequential):
    def on_move(self, move):
        self.heard += [(str(move.device), str(move.dtype))]


def outcome_among_movables(seed, target, extra):
    """With an `extra` tensor, none of the Movables is plain."""
    state = random_state(seed)
    blocks = [Block(layer) for layer in state["model"]]
    blocks[0].buffer = blocks[1][0].running_mean if seed % 2 else None
    for block in blocks:
        block.heard, block.extra = [], extra
    state["model"] = nn.Sequential(*blocks)
    with warnings.catch_warnings(record=True, action="always") as said:
        state["model"].to(*target)
    for block in blocks:
        block.extra = None
    return facts(state), [block.heard for block in blocks], [str(warning.message) for warning in said]


def test_a_plain_to_of_movables_does_too(device):
    for seed in range(60):
        target = [(device,), (torch.float16,), (device, torch.float64)][seed % 3]
        assert outcome_among_movables(seed, target, None) == outcome_among_movables(
            seed, target, torch.ones(1)
        ), seed


def test_a_late_failure_changes_nothing(device):
    for seed in range(30):
        state = random_state(seed)
        ferry.on_move(state["model"], lambda *_: 1 / 0)
        before = facts(state)
        with pytest.raises(ZeroDivisionError), warnings.catch_warnings(action="ignore"):
            ferry.to(state, device, torch.float16)
        assert facts(state) == before, seed


def test_a_copy_that_a_modules_own_to_makes_is_an_ordinary_module(device):
    class Copies(nn.Sequential):
        def to(self, *args):
            return nn.Module.to(copy.deepcopy(self), *args)

    original = Copies(nn.Linear(1, 1))
    moved = ferry.to(original, device)
    assert (original[0].weight.device.type, moved[0].weight.device) == ("cpu", device)
    assert vars(moved[0]).keys() == vars(original[0]).keys() == vars(nn.Linear(1, 1)).keys()


def test_what_a_new_model_from_a_modules_own_to_has_left_stays(device):
    class Rebuilds(nn.Sequential):
        def to(self, *args):
            return Rebuilds(nn.Linear(1, 1), nn.Linear(1, 1).to(*args))

    moved, other = ferry.to([Rebuilds(nn.Linear(1, 1)), nn.Sequential(nn.Linear(1, 1))], device)
    assert [layer.weight.device for layer in (*moved, *other)] == [torch.device("cpu"), device, device]
