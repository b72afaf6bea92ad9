"""`ferry.to`: everything that an object holds moves, ties hold, and a failure changes nothing."""

import collections
import copy
import gc
import inspect
import logging
import random
import types
import warnings
import weakref

import pytest
import torch
import torch.distributions as D
from torch import nn
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

import tensorferry as ferry
import tensorferry.sim

CPU = torch.device("cpu")
KIB = 1024


def holding(**attributes):
    module = nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def devices_in(*objs):
    return {torch.device(row.device) for row in ferry.audit(*objs) if row.role != "bookkeeping"}


def storage(tensor):
    return tensor.untyped_storage()._cdata


def subclasses(module, base):
    found = {cls for cls in vars(module).values() if inspect.isclass(cls) and issubclass(cls, base)}
    return sorted((cls for cls in found - {base} if cls.__name__[0] != "_"), key=lambda cls: cls.__name__)


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def our_garbage():
    """Not all of it: looking for a GPU driver that is absent leaves a class of ctypes behind."""
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect(0)
    gc.set_debug(0)
    found, gc.garbage[:] = gc.garbage[:], []
    return [obj for obj in found if type(obj).__module__.startswith(("tensorferry", "torch"))]


# Kinds of object


def distribution(cls):
    share, eye = torch.tensor([0.25, 0.75]), torch.eye(2)
    normal = D.Normal(share, share + 1)
    special = {
        "Binomial": (torch.tensor(3.0), share),
        "GeneralizedPareto": (share, share + 1, share / 2),
        "Independent": (normal, 1),
        "LKJCholesky": (2, torch.tensor(1.5)),
        "LowRankMultivariateNormal": (share, eye, share + 1),
        "MixtureSameFamily": (D.Categorical(share), normal),
        "Multinomial": (3, share),
        "MultivariateNormal": (share, eye),
        "NegativeBinomial": (torch.tensor(3.0), share),
        "RelaxedBernoulli": (torch.tensor(0.5), share),
        "RelaxedOneHotCategorical": (torch.tensor(0.5), share),
        "TransformedDistribution": (normal, [D.AffineTransform(share, share), D.ExpTransform()]),
        "Wishart": (torch.tensor(4.0), eye),
    }
    required = [p for p in inspect.signature(cls).parameters.values() if p.default is p.empty]
    return cls(*special.get(cls.__name__, (share, share + 1)[: max(len(required), 1)]))


@pytest.mark.filterwarnings("ignore:Singular sample")
@pytest.mark.parametrize("cls", [c for c in subclasses(D, D.Distribution) if c is not D.ExponentialFamily])
def test_every_distribution_scores_alike_after_a_move(cls, device):
    torch.manual_seed(0)
    moved = distribution(cls)
    sample = moved.sample()
    expected = moved.log_prob(sample)  # This also fills the lazy properties.
    assert ferry.to(moved, device) is moved
    assert devices_in(moved) == {device}
    torch.testing.assert_close(moved.log_prob(sample.to(device)).cpu(), expected)


def training_run(optimizer_class, **options):
    torch.manual_seed(0)
    model = nn.Embedding(4, 3, sparse=optimizer_class is torch.optim.SparseAdam)
    return model, optimizer_class(model.parameters(), **{"lr": 0.05} | options)


def train(model, optimizer, scheduler=None):
    def loss():
        optimizer.zero_grad()
        value = (model(torch.tensor([0, 2, 3], device=model.weight.device)) - 1).pow(4).mean()
        value.backward()
        return value

    for _ in range(2):
        value = optimizer.step(loss)
        if scheduler is not None:
            scheduler.step(*[value.item()] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))


def assert_trains_on_alike(make, device):
    stayed, moved = make(), make()
    for target in (device, CPU, None):
        train(*stayed)
        train(*moved)
        torch.testing.assert_close(moved[0].weight.cpu(), stayed[0].weight)
        if target is not None:
            ferry.to(moved, target)
            assert moved[0].weight.device == target
            assert not ferry.audit(*moved).strays


@pytest.mark.parametrize("cls", subclasses(torch.optim, torch.optim.Optimizer))
def test_every_optimizer_trains_on_alike(cls, device):
    options = {"SGD": {"momentum": 0.9}, "Adam": {"amsgrad": True}, "LBFGS": {"max_iter": 3}}
    if cls is torch.optim.SparseAdam and device.type == "sim":
        device = CPU  # It has no sparse arithmetic.
    assert_trains_on_alike(lambda: training_run(cls, **options.get(cls.__name__, {})), device)


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("cls", subclasses(lr_scheduler, lr_scheduler.LRScheduler))
def test_every_scheduler_trains_on_alike(cls, rate, device):
    def make():
        model, optimizer = training_run(torch.optim.Adam, lr=rate(0.05), foreach=False)
        if cls in (lr_scheduler.ChainedScheduler, lr_scheduler.SequentialLR):
            parts = [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 1)]
            return model, optimizer, cls(optimizer, parts, [3]) if "Seq" in cls.__name__ else cls(parts)
        arguments = {
            "CyclicLR": (0.01, 0.1, 2),
            "ExponentialLR": (0.9,),
            "LambdaLR": (lambda epoch: 0.9**epoch,),
            "MultiplicativeLR": (lambda epoch: 0.9,),
            "MultiStepLR": ([1, 3],),
            "OneCycleLR": (0.1, 10),
            **dict.fromkeys(["CosineAnnealingLR", "CosineAnnealingWarmRestarts", "StepLR"], (3,)),
        }
        return model, optimizer, cls(optimizer, *arguments.get(cls.__name__, ()))

    assert_trains_on_alike(make, device)


def test_an_optimizers_state_dict_keeps_its_counters_on_the_host(device):
    model, optimizer = training_run(torch.optim.NAdam)
    train(model, optimizer)
    state = ferry.to(copy.deepcopy(optimizer.state_dict()), device, torch.float64)["state"][0]
    assert (state["exp_avg"].device, state["exp_avg"].dtype) == (device, torch.float64)
    assert {(state[name].device, state[name].dtype) for name in ("step", "mu_product")} == {
        (CPU, torch.float32)
    }


def test_a_transformers_model_with_its_batch_and_cache(device):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=16, n_positions=8)
    model = transformers.GPT2LMHeadModel(config).eval()
    batch = transformers.BatchEncoding({"input_ids": torch.tensor([[1, 2, 3]])})
    with torch.no_grad():
        cache = model(**batch).past_key_values
        expected = model(**batch, past_key_values=copy.deepcopy(cache)).logits
    model, batch, cache = ferry.to((model, batch, cache), device)
    assert model.device == device
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model(**batch, past_key_values=cache).logits.cpu(), expected)


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.orthogonal,
        nn.utils.spectral_norm,
        *filter(None, [getattr(torch.jit, "script", None)]),  # Later versions have dropped it.
        torch.fx.symbolic_trace,
    ],
)
def test_parametrized_and_traced_modules(wrap, device):
    module, x = wrap(nn.Linear(3, 3)).eval(), torch.rand(2, 3)
    expected = module(x).detach()
    output = ferry.to(module, device, torch.float64)(x.to(device, torch.float64))
    torch.testing.assert_close(output.float().cpu(), expected)
    output.sum().backward()
    assert {parameter.grad.device for parameter in module.parameters()} == {device}


def test_a_tensordict_keeps_its_integers(device):
    import tensordict

    entries = {"x": torch.ones(2), "inner": {"index": torch.arange(2)}}
    old = tensordict.TensorDict(entries, [2], device="cpu")
    new = ferry.to(old, device, torch.float16)
    assert (new["x"].dtype, new["inner", "index"].dtype) == (torch.float16, torch.int64)
    assert devices_in(new) == {new.device, new["inner"].device} == {device}
    assert old.device == old["x"].device


def test_a_metric_goes_on_counting(device):
    import torchmetrics

    metric = torchmetrics.MeanMetric()
    metric.update(torch.tensor([1.0]))
    ferry.to([metric], device)
    metric.update(torch.tensor([3.0], device=device))
    assert (metric.compute().item(), metric.device) == (2, device)


def test_wrapper_subclasses(device):
    module = holding(weight=nn.Parameter(TwoTensor(torch.ones(2), torch.zeros(2))))
    module.extra, weight = TwoTensor(torch.ones(2), torch.zeros(2)), module.weight
    ferry.to(module, device, torch.float64)
    assert module.weight is weight
    assert isinstance(weight, nn.Parameter)
    for tensor in (weight, module.extra):
        assert {(t.device, t.dtype) for t in (tensor, tensor.a, tensor.b)} == {(device, torch.float64)}
        assert (tensor.a.tolist(), tensor.b.tolist()) == ([1, 1], [0, 0])


def test_lazy_modules_materialise_where_they_were_sent(device):
    model = ferry.to(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()), device, torch.float64)
    assert model(torch.ones(4, 3, device=device, dtype=torch.float64)).shape == (4, 2)
    assert devices_in(model) == {device}


@pytest.mark.parametrize("made", [True, False], ids=["made in it", "moved in it"])
def test_inference_mode(made, device):
    with torch.inference_mode(made):
        module = nn.Linear(2, 2)
        module.rows = list(torch.eye(2))
    with torch.inference_mode(not made):
        ferry.to(ferry.to(module, torch.float64), device)
    assert storage(module.rows[0]) == storage(module.rows[1])
    module(module.rows[1]).sum().backward()
    assert module.weight.grad.tolist() == [[0, 1], [0, 1]]


def test_layouts_and_lazy_bits_are_kept(device):
    image, z = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.tensor([1 + 2j, 3j])
    before = [image, image[:, 1], z, z.conj(), z.real, z.conj().imag, torch.ones(0, 2)]
    for old, new in zip(before, ferry.to(list(before), device), strict=True):
        assert (new.device, new.stride()) == (device, old.stride())
        assert torch.equal(new.cpu(), old)


def test_keys_behind_a_read_only_mapping(device):
    ((key, value),) = ferry.to(types.MappingProxyType({torch.ones(1): torch.ones(1)}), device).items()
    assert key.device == value.device == device


# Random graphs

Pair = collections.namedtuple("Pair", "left right")
HOLDERS = [
    (lambda a, b: [a, b], list),
    (lambda a, b: (a, b), list),
    (Pair, list),
    (lambda a, b: collections.deque([a, b]), list),
    (lambda a, b: collections.OrderedDict({1: a, (): b}), lambda x: list(x.values())),
    (lambda a, b: types.SimpleNamespace(a=a, b=b), lambda x: [x.a, x.b]),
    (lambda a, b: holding(a=a, b=b), lambda x: [x.a, x.b]),
    (lambda a, b: lambda: [a, b], lambda x: x()),
]
OPEN = {type(make(0, 0)): read for make, read in HOLDERS}


def random_graph(seed):
    rng = random.Random(seed)
    pool = [nn.Parameter(torch.rand(4, 6)), torch.rand(4, 6), torch.arange(24).view(4, 6)]
    views = [torch.t, torch.detach, lambda t: t[1:], lambda t: t[:, ::2], lambda t: t[:1].expand(3, -1)]
    for _ in range(8):
        pool.append(rng.choice(views)(rng.choice(pool)))
    for _ in range(15):
        pool.append(rng.choice(HOLDERS)[0](rng.choice(pool), rng.choice(pool)))
    for holder in pool:
        if type(holder) is list:
            holder.append(rng.choice(pool))  # Which may close a cycle.
    return rng.sample(pool, len(pool))


def unfold(root):
    """Each object as often as it is referred to, by a walk that shares no code with the product's."""
    found, seen = [root], set()
    for obj in found:
        if id(obj) not in seen and type(obj) in OPEN:
            seen.add(id(obj))
            found += OPEN[type(obj)](obj)
    return found


def pattern(keys):
    numbers = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def structure(objs):
    tensors = [obj for obj in objs if isinstance(obj, torch.Tensor)]
    facts = [(t.tolist(), t.stride(), t.requires_grad, t.is_leaf) for t in tensors]
    return list(map(type, objs)), pattern(map(id, objs)), pattern(map(storage, tensors)), facts


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_structure(seed, device):
    root, dtype = random_graph(seed), [None, torch.float64][seed % 2]
    before = structure(unfold(root))
    after = unfold(ferry.to(root, device, dtype))
    assert structure(after) == before
    kinds = {(t.device, t.dtype) for t in after if isinstance(t, torch.Tensor)}
    assert kinds == {(device, dtype or torch.float32), (device, torch.int64)}


class Refuses:
    def __init__(self):
        self.tensor, self.tries = torch.ones(1), 0

    def to(self, device):
        self.tries += 1
        raise LookupError("no")


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_are_untouched_by_a_late_failure(seed, device):
    root = [*random_graph(seed), refuses := Refuses()]
    objs = unfold(root)
    before = structure(objs)
    with pytest.raises(LookupError):
        ferry.to(root, device, torch.float16)
    assert list(map(id, unfold(root))) == list(map(id, objs))
    assert (structure(objs), devices_in(root), refuses.tries) == (before, {CPU}, 0)


# Failure and memory


def test_running_out_of_memory_changes_nothing_and_keeps_nothing(sim, no_collector):
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(4)))
    used = sim.memory_allocated(2)
    tensorferry.sim.enable(devices=4, memory=used + 150 * KIB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        ferry.to(model, "sim:2")
    assert caught.value.__notes__ == ["tensorferry could not move 2.weight."]
    assert (devices_in(model), sim.memory_allocated(2)) == ({CPU}, used)


@pytest.mark.parametrize("target", ["device", "meta", torch.float64])
def test_a_raising_hook_undoes_the_move_and_its_own_changes(target, device):
    def hook(module, move):
        module.note = "half done"
        module.register_buffer("late", torch.ones(1))
        raise KeyboardInterrupt

    model, optimizer = training_run(torch.optim.Adam)
    train(model, optimizer)
    model.rnn, model.device, model.keyed = nn.LSTM(2, 2), CPU, {torch.ones(1): {torch.ones(1)}}
    ferry.on_move(model, hook)
    grad, address, rows = model.weight.grad, model.weight.data_ptr(), ferry.audit(model, optimizer).tensors
    with pytest.raises(KeyboardInterrupt):
        ferry.to([model, optimizer], device if target == "device" else target)
    assert ferry.audit(model, optimizer).tensors == rows
    assert model.weight.grad is grad
    assert (model.weight.data_ptr(), model.device, hasattr(model, "note")) == (address, CPU, False)
    train(model, optimizer)


def test_offloading_with_a_cast_needs_no_room_on_a_full_device(sim, no_collector):
    before = sim.memory_allocated(2)
    model = nn.Linear(64, 64, device="sim:2")
    model.weight.grad, model.row = torch.ones_like(model.weight), model.weight[3]
    model.extras = [torch.ones(64, 64, device="sim:2").t(), torch.ones(64, 64, device="sim:2")[:, ::2]]
    tensorferry.sim.enable(devices=4, memory=sim.memory_allocated(2))
    ferry.to(model, "cpu", torch.float64)
    assert {(row.device, row.dtype) for row in ferry.audit(model)} == {("cpu", "float64")}
    assert sim.memory_allocated(2) == before


def test_old_tensors_die_at_once_and_leave_no_cycles(device, no_collector):
    kept = []
    model = holding(net=nn.Linear(2, 2), pair=(torch.ones(2), [torch.ones(2)]))
    ferry.on_move(model, lambda module, move: kept.append(move))
    for work in (lambda: ferry.to(model, device, skip="net.bias"), model.half, lambda: kept[0](model)):
        work()
        model.pair = (torch.ones(2), [torch.ones(2)])
        old = [weakref.ref(model.pair[0]), weakref.ref(model.pair[1][0])]
        gc.collect(0)
        ferry.audit(model)
        work()
        assert [reference() for reference in old] == [None, None]
        assert our_garbage() == []


def test_what_has_no_values_is_refused_by_path(device):
    module = holding(net=nn.Linear(2, 2), cache=[torch.ones(2, device="meta")], shard=torch.ones(2))
    module.shard.untyped_storage().resize_(0)
    with pytest.raises(ferry.Error, match="cache/0, on meta"):
        ferry.to(module, device)
    with pytest.raises(ferry.Error, match="shard has been freed"):
        ferry.to(module, device, skip="cache")
    assert module.net.weight.is_cpu


def test_computed_values_and_parted_views_are_reported_by_path(device):
    module = nn.Linear(2, 2)
    module.cache = {"gram": module.weight @ module.weight}
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="cache/gram"):
        ferry.to(module, device)
    assert module.weight.is_cpu
    whole = torch.ones(4)
    with pytest.warns(UserWarning, match="whole, part no longer share") as said:
        ferry.to({"whole": whole, "part": whole[1:]}, device, skip="part")
    assert said[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_tensor_that_parts_from_its_numpy_array_is_reported_by_path(device):
    env = holding(rewards=torch.zeros(4), table=torch.from_numpy(torch.ones(2).numpy()))
    env.array = env.rewards.numpy()[1:]
    ferry.to(env, device, skip="rewards")
    with pytest.warns(UserWarning, match="^rewards no longer share memory with the numpy"):
        ferry.to(env, device)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["sim:9"], ferry.DeviceError),
        (["gpu0"], ferry.ArgumentError),
        ([torch.int32], ferry.ArgumentError),
        ([torch.half, torch.half], ferry.ArgumentError),
    ],
)
def test_bad_targets(arguments, error, sim):
    with pytest.raises(error, match=str(arguments[0])):
        ferry.to(torch.ones(1), *arguments)


# skip, boundaries and register_mover


def test_skip_takes_every_path_that_audit_prints(device):
    def make():
        model, optimizer = training_run(torch.optim.Adam)
        train(model, optimizer)
        optimizer.zero_grad()
        model.inner = nn.Sequential(holding(odd={"a/b": torch.ones(1), 3: Pair(torch.ones(1), None)}))
        return {"model": model, "optimizer": optimizer}

    for row in ferry.audit(make()):
        moved = ferry.to(make(), device, skip=row.path)
        left = {r.path for r in ferry.audit(moved) if r.device == "cpu" and r.role != "bookkeeping"}
        if row.role == "parameter":
            assert left == {row.path, "optimizer/state/0/exp_avg", "optimizer/state/0/exp_avg_sq"}
        else:
            assert left == ({row.path} if row.role != "bookkeeping" else set())


def test_a_skipped_module_keeps_its_records_and_hears_nothing(device):
    model = holding(head=nn.Linear(1, 1), head2=nn.Linear(1, 1))
    model.head.device, model.head.parents = CPU, [model]
    ferry.on_move(model.head, lambda *_: pytest.fail("it was skipped"))
    ferry.to(model, device, skip="head")
    assert (model.head.device, model.head.weight.device, model.head2.weight.device) == (CPU, CPU, device)
    with pytest.raises(ferry.ArgumentError, match="head2"):
        ferry.to(model, "cpu", skip="haed2")
    assert model.head2.weight.device == device


def test_it_stays_out_of_what_the_model_merely_refers_to(device):
    class MyTrainer:
        pass

    tensor = torch.ones(2)
    dataset = torch.utils.data.TensorDataset(tensor)
    others = [MyTrainer(), logging.Logger("x"), types.ModuleType("x"), type("Table", (), {})]
    for other in others:
        other.tensor = tensor
    loader = torch.utils.data.DataLoader(dataset)
    model = ferry.to(holding(own=torch.ones(1), around=[*others, dataset, loader]), device)
    assert model.own.device == device
    assert all(held is tensor for held in (*dataset.tensors, *(other.tensor for other in others)))
    assert ferry.to(others[0], device).tensor.device == device, "unless it is what was asked for"


def test_a_registered_mover_decides_for_its_class_and_subclasses(device):
    class Index:
        def __init__(self, hot):
            self.hot, self.cold = hot, torch.ones(1)

    class Special(Index):
        pass

    def move_index(index, move):
        seen.append((move.device, move.dtype))
        index.hot = move(index.hot)

    seen, shared = [], torch.ones(1)
    ferry.register_mover(Index, move_index)
    index = Special(shared)
    moved = ferry.to([index, index, shared], device)
    assert seen == [(device, None)]
    assert index.hot is moved[2]
    assert (index.hot.device, index.cold.device) == (device, CPU)


def test_a_registered_mover_may_replace_or_hand_back_and_is_undone(device):
    class Slotted:
        __slots__ = ("tensor",)

    class Whole(types.SimpleNamespace):
        pass

    ferry.register_mover(Slotted, lambda obj, move: setattr(obj, "tensor", move(obj.tensor)))
    ferry.register_mover(Whole, lambda obj, move: Whole(tensor=move(obj).tensor, new=True))
    slotted, whole = Slotted(), Whole(tensor=torch.ones(1))
    slotted.tensor = torch.ones(1)
    with pytest.raises(LookupError):
        ferry.to((slotted, whole, Refuses()), device)
    assert devices_in(slotted, whole) == {CPU}
    moved = ferry.to((slotted, whole), device)
    assert (moved[0] is slotted, moved[1].new, devices_in(moved)) == (True, True, {device})
    with pytest.raises(TypeError, match="a class"):
        ferry.register_mover(whole, print)


def test_views_come_back_without_blocking(device):
    def views(where):
        grid, image = torch.arange(40_000.0, device=where).view(200, 200), torch.arange(24.0, device=where)
        flat = torch.arange(6, dtype=torch.int32, device=where)
        return [
            grid[:, 1],
            grid[:, 2],
            image.view(1, 2, 3, 4).permute(0, 3, 1, 2),
            flat,
            flat.view(torch.uint8)[1:],
        ]

    moved = ferry.to(views(device), "cpu", non_blocking=True)
    torch.get_device_module(device).synchronize(device)
    assert [view.tolist() for view in moved] == [view.tolist() for view in views("cpu")]
    assert moved[3].untyped_storage().data_ptr() == moved[4].untyped_storage().data_ptr()
