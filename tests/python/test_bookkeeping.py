"""`--cast`, `ferry.to` and the roles in a file agree on which tensors are bookkeeping."""

import copy
import inspect

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.optim import lr_scheduler

import tensorferry as ferry
from support import edited, load, save
from support import ferry as command

OPTIMIZERS = [
    cls
    for cls in vars(torch.optim).values()
    if inspect.isclass(cls) and issubclass(cls, torch.optim.Optimizer) and cls is not torch.optim.Optimizer
]

SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9, eta_min=torch.tensor(0.001)),
    "cyclic": lambda optimizer: lr_scheduler.CyclicLR(optimizer, torch.tensor(0.01), torch.tensor(0.1), 2),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, torch.tensor(0.1), 9),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=torch.tensor(0.001)),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer, 1)]),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.StepLR(optimizer, 1), lr_scheduler.ExponentialLR(optimizer, 0.9)], [3]
    ),
}


def new_run(optimizer_class, make_scheduler=lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)):
    torch.manual_seed(0)
    model = nn.Embedding(4, 3, sparse=optimizer_class is torch.optim.SparseAdam)
    for name in ("mu", "eta", "lr", "mu_product", "base_lrs"):  # These only share a name with bookkeeping.
        model.register_buffer(name, torch.tensor(0.3))
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(optimizer_class.__name__, {})
    rate = 3.21 if optimizer_class is torch.optim.Adadelta else 0.0123  # A step has to show in bfloat16.
    optimizer = optimizer_class(model.parameters(), lr=torch.tensor(rate), **options)
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


def train(run):
    def loss():
        run["optimizer"].zero_grad()
        value = (run["model"](torch.tensor([0, 2, 3])) - 1).pow(2).mean()
        value.backward()
        return value

    for _ in range(2):
        value = run["optimizer"].step(loss)
        run["scheduler"].step(*[value.item()] * isinstance(run["scheduler"], lr_scheduler.ReduceLROnPlateau))
    run["optimizer"].zero_grad()
    return run


def state_of(run):
    return copy.deepcopy({name: part.state_dict() for name, part in run.items()})


def flattened(value, prefix=""):
    """Returns the tensors under dotted keys, as safetensors files and distributed checkpoints hold them."""
    if isinstance(value, torch.Tensor):
        return {prefix.removesuffix("."): value.detach().clone()}
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple)
        else ()
    )
    return {
        key: tensor for name, item in items for key, tensor in flattened(item, f"{prefix}{name}.").items()
    }


def dtypes(value):
    return {key: tensor.dtype for key, tensor in flattened(value).items()}


def cast(value):
    return load(edited(save(value, "in.pt"), "--cast", "bf16"))


def resumed(optimizer_class, state):
    run = new_run(optimizer_class)
    run["model"].bfloat16()
    for name, part in run.items():
        part.load_state_dict(state[name])
    return train(run)["model"].weight


@pytest.mark.filterwarnings("ignore:Optimizer.load_state_dict currently casts")
@pytest.mark.parametrize("optimizer_class", OPTIMIZERS)
def test_a_cast_file_has_the_dtypes_of_a_cast_run_and_resumes(optimizer_class):
    run = train(new_run(optimizer_class))
    before, pickled = state_of(run), cast(run)
    after = state_of(ferry.to(run, torch.bfloat16))
    expected = dtypes(after)
    scalars = {"step", "mu_product", "eta", "mu", "t", "lr", "initial_lr", "base_lrs", "_last_lr"}
    for key, dtype in expected.items():
        is_kept = not key.startswith("model.") and not scalars.isdisjoint(key.split("."))
        assert dtype == (dtypes(before)[key] if is_kept else torch.bfloat16), key

    assert dtypes(cast(before)) == expected
    assert dtypes(state_of(pickled)) == expected
    assert dtypes(ferry.to(copy.deepcopy(before), torch.bfloat16)) == expected
    safetensors.torch.save_file(flattened(before), "in.safetensors")
    command("edit", "in.safetensors", "--cast", "bf16", "-o", "out.safetensors")
    assert dtypes(safetensors.torch.load_file("out.safetensors")) == expected
    for part in before:
        assert dtypes(cast(flattened(before[part]))) == dtypes(after[part])

    weight = resumed(optimizer_class, cast(before))
    assert not torch.equal(weight, after["model"]["weight"])
    assert torch.equal(weight, resumed(optimizer_class, after))


@pytest.mark.parametrize("make_scheduler", SCHEDULERS.values(), ids=SCHEDULERS)
def test_the_rates_of_a_scheduler_keep_their_dtype(make_scheduler):
    run = train(new_run(torch.optim.Adam, make_scheduler))
    before = {"schedule": state_of(run)["scheduler"]}
    assert set(dtypes(before).values()) == {torch.float32}
    live = {"schedule": state_of(ferry.to(run, torch.bfloat16))["scheduler"]}
    assert dtypes(cast(before)) == dtypes(cast(flattened(before))) == dtypes(live) == dtypes(before)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("optimizer_class", [torch.optim.NAdam, torch.optim.ASGD])
def test_the_optimizer_state_of_a_distributed_checkpoint(optimizer_class, flatten):
    run = train(new_run(optimizer_class))

    def state():
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        return {"app": get_optimizer_state_dict(run["model"], run["optimizer"], options=options)}

    from_file = cast(state())
    ferry.to(run, torch.bfloat16)
    assert dtypes(from_file) == dtypes(state())
    assert set(dtypes(from_file).values()) == {torch.float32, torch.bfloat16}


def test_settings_that_differ_between_groups_and_defaults():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    betas = torch.tensor(0.9), torch.tensor(0.999)  # In bfloat16, the second would be 1.
    groups = [{"params": part.parameters(), "lr": torch.tensor(0.5)} for part in (first, second)]
    optimizer = torch.optim.Adam(groups, lr=torch.tensor(0.1), betas=betas)
    for result in (cast(optimizer), ferry.to(optimizer, torch.bfloat16)):
        for key, dtype in dtypes([result.defaults, result.param_groups]).items():
            assert dtype == (torch.bfloat16 if ".params." in key else torch.float32), key


@pytest.mark.parametrize("owner", ["filter", "state", "optimizer", "scheduler"])
@pytest.mark.parametrize("wrap", [torch.Tensor.clone, nn.Parameter], ids=["buffers", "parameters"])
def test_a_models_own_tensors_are_cast_whatever_their_names(owner, wrap):
    inner = nn.Module()
    for name in ("mu", "eta", "lr", "mu_product", "base_lrs"):
        (inner.register_parameter if wrap is nn.Parameter else inner.register_buffer)(
            name, wrap(torch.ones(1))
        )
    model = nn.ModuleDict({owner: inner})
    results = [cast(model).state_dict(), cast(model.state_dict()), cast({"model": inner.state_dict()})]
    results += [cast(inner.state_dict()), ferry.to(model, torch.bfloat16).state_dict()]
    assert set(dtypes(results).values()) == {torch.bfloat16}


def test_a_step_counter_beside_the_model_keeps_counting():
    state = {
        "global_step": torch.tensor(1001.0),
        "trainer.step": torch.tensor(1001.0),
        "loss": torch.tensor(0.5),
    }
    expected = {"global_step": torch.float32, "trainer.step": torch.float32, "loss": torch.bfloat16}
    assert dtypes(cast(state)) == expected


def test_a_live_module_or_batch_with_a_tensor_named_step_is_cast():
    module = nn.Module()
    module.register_buffer("step", torch.tensor(0.5))
    module.global_step = torch.tensor(0.5)
    batch = ferry.to((module, {"step": torch.tensor(0.5)}), torch.bfloat16)[1]
    assert ferry.to(module.state_dict(), torch.float64)["step"].dtype == torch.float64
    assert {module.step.dtype, module.global_step.dtype, batch["step"].dtype} == {torch.bfloat16}


def test_the_bookkeeping_of_a_flattened_run_is_no_stray():
    flat = flattened(state_of(train(new_run(torch.optim.NAdam))))
    on_host = {key for key, tensor in flat.items() if tensor.dim() == 0 and not key.startswith("model.")}
    save(flat, "in.pt", "cuda:0", dict.fromkeys([*on_host, "model.mu"], "cpu"))
    inventory = ferry.inspect("in.pt")
    assert {row.path for row in inventory if row.role == "bookkeeping"} == on_host
    assert [row.path for row in inventory.strays] == ["model.mu"]


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("anything", torch.get_rng_state(), "bookkeeping"),
        ("cuda_rng", torch.zeros(16, dtype=torch.uint8), "bookkeeping"),
        ("gen_states", [torch.zeros(16, dtype=torch.uint8)], "bookkeeping"),
        ("RandomState", torch.zeros(16, dtype=torch.uint8), "bookkeeping"),
        ("mask", torch.zeros(16, dtype=torch.uint8), "unregistered"),
    ],
)
def test_rng_state_is_recognised_alike_live_and_in_a_file(name, values, role):
    state = {"model": nn.Linear(1, 1), name: values}
    for inventory in (ferry.audit(state), ferry.inspect(save(state, "in.pt"))):
        assert inventory.tensors[-1].role == role
