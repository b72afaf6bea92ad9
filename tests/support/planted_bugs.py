"""Device mismatches, each planted in a function that takes the device and runs into it.

Once the advice has been followed, the function returns what it returns on the CPU.

Every model also holds an innocent tensor on the CPU, `decoy`, that the failing operation does not use.
"""

import collections
import dataclasses
import io

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import tensorferry as ferry

BUGS = []


@dataclasses.dataclass
class Bug:
    run: object
    culprit: str  # What the note starts with.
    says: str  # Part of its advice.
    sure: bool  # Without tracing.
    edit: tuple | None  # The old and the new source, for advice that is in words.


def bug(culprit, says="", *, sure=True, edit=None):
    def register(run):
        BUGS.append(Bug(run, culprit, says, sure, edit))
        return run

    return register


class Net(nn.Module):
    def __init__(self, step, **attributes):
        super().__init__()
        self.decoy = torch.ones(4)
        self.fc = nn.Linear(4, 4)
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def run(device, step, **attributes):
    model = Net(step, **attributes).to(device)
    return model(torch.ones(2, 4, device=device))


@dataclasses.dataclass
class Stats:
    mean: torch.Tensor
    std: torch.Tensor


Pair = collections.namedtuple("Pair", "low high")
LEFT = "It is a plain attribute, so Module.to() left it behind."


@bug("scale (float32 [4])", LEFT)
def attribute(device):
    return run(device, lambda self, x: x * self.scale, scale=torch.ones(4))


@bug("banks/1", LEFT)
def in_a_list(device):
    return run(device, lambda self, x: x + self.banks[-1], banks=[torch.ones(4), torch.ones(4)])


@bug("tables/b", LEFT)
def in_a_dict(device):
    return run(device, lambda self, x: self.tables["b"] + x, tables={"a": torch.ones(4), "b": torch.ones(4)})


@bug("stats/std", LEFT)
def in_a_dataclass(device):
    return run(device, lambda self, x: x / self.stats.std, stats=Stats(torch.ones(4), torch.ones(4)))


@bug("range/high", LEFT)
def in_a_named_tuple(device):
    return run(
        device, lambda self, x: torch.minimum(x, self.range.high), range=Pair(torch.ones(4), torch.ones(4))
    )


@bug("step/shift", LEFT)
def in_a_closure(device):
    shift = torch.ones(4)
    return run(device, lambda self, x: x + shift)


@bug("prior/loc", LEFT)
def in_a_distribution(device):
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
    return run(device, lambda self, x: self.prior.log_prob(x), prior=prior)


@bug("table (float32 [9, 4])", LEFT)
def slice_of_an_attribute(device):
    return run(device, lambda self, x: x + self.table[: x.size(0)], table=torch.ones(9, 4))


@bug("table", LEFT)
def view_from_an_earlier_line(device):
    def step(self, x):
        row = self.table[3].unsqueeze(0)
        return x + row

    return run(device, step, table=torch.ones(9, 4))


@bug("scale", LEFT)
def in_place(device):
    def step(self, x):
        x *= self.scale
        return x

    return run(device, step, scale=torch.ones(4))


@bug("scale", LEFT)
def beside_harmless_cpu_indices_and_numbers(device):
    attributes = {"order": torch.tensor([1, 0]), "gain": torch.tensor(2.0), "scale": torch.ones(4)}
    return run(device, lambda self, x: x[self.order] * self.gain + self.scale, **attributes)


@bug("scale", LEFT)
def beside_an_attribute_that_the_line_moves(device):
    return run(device, lambda self, x: self.decoy.to(x.device) + self.scale, scale=torch.ones(4))


@bug("extra", LEFT)
def over_several_lines(device):
    def step(self, x):
        return torch.cat(
            [
                x,
                self.extra,
            ],
        ).sum()

    return run(device, step, extra=torch.ones(1, 4))


@bug("scale", LEFT)
def in_a_chain_of_methods(device):
    def step(self, x):
        return (
            self.fc(x)
            .relu()  # A line for each.
            .mul(self.scale)
            .sum()
        )

    return run(device, step, scale=torch.ones(4))


@bug("scale", LEFT)
def left_on_the_accelerator(device):
    model = Net(lambda self, x: x * self.scale, scale=torch.ones(4, device=device))
    return model(torch.ones(4))


@bug("late", "registered buffer")
def late_buffer(device):
    model = Net(lambda self, x: x + self.late).to(device)
    model.register_buffer("late", torch.ones(4))
    return model(torch.ones(4, device=device))


@bug("layers/0/weight", "nn.ModuleList")
def submodule_in_a_plain_list(device):
    return run(device, lambda self, x: self.layers[0](x), layers=[nn.Linear(4, 4), nn.Linear(4, 4)])


@bug("head.weight", "registered parameter")
def layer_left_on_the_cpu(device):
    model = Net(lambda self, x: self.head(self.fc(x))).to(device)
    model.head = nn.Linear(4, 2)
    return model(torch.ones(2, 4, device=device))


@bug("head.weight", "ferry.audit calls fc.weight the stray")
def largest_layer_left_on_the_cpu(device):
    model = Net(lambda self, x: self.head(self.fc(x))).to(device)
    model.head = nn.Linear(4, 200)
    return model(torch.ones(2, 4, device=device))


@bug("images (float32 [2, 4])", "images = images.to(")
def unmoved_input(device):
    model, images = Net(lambda self, x: self.fc(x)).to(device), torch.ones(2, 4)
    return model(images)


@bug("images", "images = images.to(", sure=False)
def unmoved_input_that_forward_changes(device):
    def step(self, x):
        x = x * 2
        return self.fc(x)

    model, images = Net(step).to(device), torch.ones(2, 4)
    return model(images)


@bug("batch['extra']", "batch = ferry.to(batch, ")
def half_moved_batch(device):
    model = Net(lambda self, x: self.fc(x["image"]) + x["extra"]).to(device)
    batch = {"ids": torch.ones(4), "image": torch.ones(4, device=device), "extra": torch.ones(4)}
    return model(batch)


@bug("labels (int64 [2])", "labels = labels.to(")
def labels_for_a_loss_module(device):
    criterion, labels = nn.CrossEntropyLoss(), torch.tensor([0, 1])
    return criterion(run(device, lambda self, x: self.fc(x)), labels)


@bug("labels (int64 [2])", "made with no device")
def labels_for_a_loss_function(device):
    logits = run(device, lambda self, x: self.fc(x))
    labels = torch.tensor([0, 1])
    return F.cross_entropy(logits, labels)


@bug("weight", "ferry.to(criterion, ")
def class_weights_of_a_loss(device):
    criterion = nn.CrossEntropyLoss(torch.ones(4))
    return criterion(torch.ones(2, 4, device=device), torch.tensor([0, 1], device=device))


@bug("fc.weight", "All the weights of Net are on cpu")
def unmoved_model(device):
    net = Net(lambda self, x: self.fc(x))
    return net(torch.ones(2, 4, device=device))


@bug("torch.arange(4)", "made with no device")
def made_inline(device):
    return run(device, lambda self, x: x + torch.arange(4))


@bug("noise (float32 [4])", "noise = torch.linspace(0, 1, 4)")
def made_on_an_earlier_line(device):
    def step(self, x):
        noise = torch.linspace(0, 1, 4)
        y = self.fc(x)
        return y + noise

    return run(device, step)


@bug("positions (int64 [2])", "positions = torch.arange(2)")
def made_and_passed_to_a_submodule(device):
    def step(self, x):
        positions = torch.arange(2)
        return x + self.embed(positions)

    return run(device, step, embed=nn.Embedding(2, 4))


@bug("torch.zeros(2, 4)", "with no device")
def made_in_the_call_of_a_submodule(device):
    return run(device, lambda self, x: self.fc(torch.zeros(2, 4)))


@bug("y (float32", "y = x.cpu()")
def sent_to_the_cpu(device):
    def step(self, x):
        y = x.cpu()
        return self.fc(y)

    return run(device, step)


@bug("table", LEFT)
def indexed_from_the_device(device):
    return run(device, lambda self, x: self.table[x.long()], table=torch.ones(9))


@bug("order", LEFT)
def indices_for_gather(device):
    return run(device, lambda self, x: x.gather(1, self.order), order=torch.zeros(2, 1, dtype=torch.long))


@bug("kernel", LEFT)
def convolution_kernel(device):
    return run(device, lambda self, x: F.conv1d(x[None], self.kernel), kernel=torch.ones(1, 2, 3))


@bug("images", "images = images.to(")
def convolution_input(device):
    model, images = nn.Sequential(nn.Conv2d(1, 1, 3), nn.ReLU()).to(device), torch.ones(1, 1, 4, 4)
    return model(images)


@bug("hidden/0", LEFT)
def lstm_state(device):
    hidden = (torch.zeros(1, 4), torch.zeros(1, 4))
    return run(device, lambda self, x: self.lstm(x, self.hidden)[0], lstm=nn.LSTM(4, 4), hidden=hidden)


@bug("mask", LEFT)
def attention_mask(device):
    attributes = {"attend": nn.MultiheadAttention(4, 2), "mask": torch.zeros(2, 2)}
    return run(device, lambda self, x: self.attend(x, x, x, attn_mask=self.mask)[0], **attributes)


@bug("causal", LEFT)
def mask_to_fill(device):
    return run(device, lambda self, x: x.masked_fill(self.causal == 0, 0.0), causal=torch.ones(2, 4))


@bug("scale", LEFT, sure=False)
def derived_on_earlier_lines(device):
    def step(self, x):
        doubled = self.scale * 2
        shifted = doubled.exp() + 1
        return x * shifted

    return run(device, step, scale=torch.ones(4))


@bug("out (float32 [2, 4])", "out = torch.zeros(2, 4)")
def written_into(device):
    def step(self, x):
        out = torch.zeros(2, 4)
        out[torch.tensor([0, 1])] = x
        return out

    return run(device, step)


@bug("teacher/weight", "ferry.to(teacher, ", sure=False)
def second_model(device):
    teacher, student = nn.Linear(4, 4), nn.Linear(4, 4).to(device)
    wanted = teacher(torch.ones(4))
    return F.mse_loss(student(torch.ones(4, device=device)), wanted)


@bug(
    "scale",
    "no move can help",
    edit=('scale=torch.ones(4, device="meta")', "scale=torch.ones(4, device=device)"),
)
def never_loaded(device):
    return run(device, lambda self, x: x * self.scale, scale=torch.ones(4, device="meta"))


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


@bug("scale", LEFT)
def custom_backward(device):
    model = Net(lambda self, x: Scaled.apply(self.fc(x), self.scale), scale=torch.ones(4)).to(device)
    model(torch.ones(4, device=device)).sum().backward()
    return model.fc.weight.grad


def step_after_a_move(device, kind, **options):
    model = Net(lambda self, x: self.fc(x))
    opt = kind(model.parameters(), lr=0.1, **options)
    model(torch.ones(4)).sum().backward()
    opt.step()
    opt.zero_grad()
    model.to(device)(torch.ones(4, device=device)).sum().backward()
    opt.step()
    return model.fc.weight


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def plain_adam(device):
    return step_after_a_move(device, torch.optim.Adam, foreach=False)


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def foreach_adam(device):
    return step_after_a_move(device, torch.optim.AdamW, foreach=True)


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def fused_adam(device):
    return step_after_a_move(device, torch.optim.Adam, fused=True)


@bug("opt/state/0/momentum_buffer", "ferry.to(opt, ")
def sgd_momentum(device):
    return step_after_a_move(device, torch.optim.SGD, momentum=0.9)


def gpt2(device):
    import transformers

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).to(device).eval(), torch.ones(
        1, 4, dtype=torch.long, device=device
    )


@bug("transformer.h.1.mlp.c_fc.", "registered parameter")
def gpt2_layer(device):
    model, ids = gpt2(device)
    model.transformer.h[1].mlp.cpu()
    return model(ids).logits


@bug("batch['input_ids']", "batch = ferry.to(batch, ")
def gpt2_batch(device):
    model, ids = gpt2(device)
    batch = {"input_ids": ids.cpu()}
    return model(**batch).logits


@bug("positions", "positions = positions.to(")
def gpt2_positions(device):
    model, ids = gpt2(device)
    positions = torch.arange(4)[None]
    return model(ids, position_ids=positions).logits


@bug("lm_head.weight", "registered parameter")
def gpt2_new_head(device):
    model, ids = gpt2(device)
    model.lm_head = nn.Linear(8, 3, bias=False)
    return model(ids).logits


@bug("embeddings.position_ids", "registered buffer")
def bert_buffer(device):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=16, **sizes)).to(device).eval()
    model.embeddings.position_ids = model.embeddings.position_ids.cpu()
    ids = torch.ones(1, 4, dtype=torch.long, device=device)
    return model(ids, token_type_ids=ids).last_hidden_state


@bug("norm.weight", 'ferry.to(model, "cpu")')
def one_layer_built_on_the_device(device):
    model = Net(lambda self, x: self.norm(self.fc(x)), norm=nn.LayerNorm(4, bias=False, device=device))
    return model(torch.ones(2, 4))


class Average:
    def __init__(self, model):
        self.shadows = [torch.zeros_like(weight) for weight in model.parameters()]

    @torch.no_grad()
    def update(self, model):
        for shadow, weight in zip(self.shadows, model.parameters(), strict=True):
            shadow.lerp_(weight, 0.5)


@bug("average/shadows/0", "ferry.to(average, ")
def moving_average_in_a_helper(device):
    model = nn.Linear(4, 4)
    average = Average(model)
    model.to(device)
    average.update(model)
    return average.shadows[0]


@bug("shadows/weight", "ferry.to(shadows, ")
def moving_average_in_a_dict(device):
    model = nn.Linear(4, 4)
    shadows = {name: torch.zeros_like(value) for name, value in model.state_dict().items()}
    weights = model.to(device).state_dict()
    for name, shadow in shadows.items():
        change = weights[name] - shadow
        shadow += change / 2
    return shadows["weight"]


def shadowed(device):
    model = nn.Linear(4, 4)
    shadows = [torch.zeros_like(weight) for weight in model.parameters()]
    return model.to(device).requires_grad_(False), shadows


@bug("shadows/0", "ferry.to(shadows, ")
def moving_average_in_a_comprehension(device):
    model, shadows = shadowed(device)
    [shadow.lerp_(weight, 0.5) for shadow, weight in zip(shadows, model.parameters(), strict=True)]
    return shadows[0]


@bug("scales/b", "ferry.Movable")
def a_late_round_of_a_comprehension(device):
    def step(self, x):
        scale = self.decoy  # The comprehension's variable hides this one.
        return sum({name: x * scale for _, (name, scale) in enumerate(self.scales.items())}.values()) + len(
            scale
        )

    return run(device, step, scales={"a": torch.ones(4, device=device), "b": torch.ones(4)})


@bug("scales/1/0", "ferry.Movable")
def nested_comprehensions(device):
    def step(self, x):
        return torch.stack([torch.stack([x * scale for scale in group]) for group in self.scales])

    return run(device, step, scales=[[torch.ones(4, device=device)], [torch.ones(4)]])


@bug("shadows/0", "ferry.to(shadows, ")
def moving_average_through_a_function(device):
    def blend(old, new):
        old.lerp_(new, 0.5)

    model, shadows = shadowed(device)
    for shadow, weight in zip(shadows, model.parameters(), strict=True):
        blend(shadow, weight)
    return shadows[0]


@bug("anchors/0", "ferry.to(anchors, ")
def penalty_against_old_weights(device):
    (model, anchors), loss = shadowed(device), 0
    for weight, anchor in zip(model.parameters(), anchors, strict=True):
        loss = loss + (weight - anchor).square().sum()
    return loss


@bug("state/mean", "before mean is taken from it")
def alias_that_is_written_later(device):
    state, x = {"mean": torch.zeros(4)}, torch.ones(4, device=device)
    mean = state.get("mean")
    change = x - mean
    mean += change / 2
    return state["mean"]


@bug("stats/mean", "ferry.to(stats, ")
def sum_in_a_dataclass(device):
    stats, x = Stats(torch.zeros(4), torch.ones(4)), torch.ones(4, device=device)
    stats.mean += x
    return stats.mean


@bug("image (float32 [4])", "in place with ferry.to(image, ")
def input_that_is_being_optimised(device):
    model, image = nn.Linear(4, 4).to(device), torch.zeros(4, requires_grad=True)
    step = torch.optim.SGD([image], 0.1).step
    model(image).sum().backward()
    step()
    return image


OFFSETS = torch.ones(4)


@bug("OFFSETS (float32 [4])", "Write OFFSETS.to(")
def global_table(device):
    x = torch.ones(4, device=device)
    return x + OFFSETS


@bug("0.weight", "ferry.to(model, ", sure=False)
def first_layer_and_input_left_on_the_cpu(device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 9).to(device)), torch.ones(4)
    return model(x)


@bug("first.weight", 'ferry.to(model, "cpu")', sure=False)
def stray_layer_that_fetches_its_input(device):
    def step(self, x):
        hidden = self.first(x.to(self.first.weight.device))
        return self.fc(hidden)

    first = nn.Linear(1, 4)
    model = Net(step, first=first.to(device))
    return model(torch.ones(1))


class Normaliser:
    def __init__(self):
        self.mean, self.std = torch.ones(4), torch.full((4,), 2.0)

    def __call__(self, x):
        return (x - self.mean) / self.std


@bug("normalise/mean", "ferry.to(normalise, ")
def statistics_in_a_helper(device):
    normalise = Normaliser()
    return normalise(torch.zeros(4, device=device))


@bug("Trainer/totals/0", "self.totals = ferry.to(self.totals, ")
def totals_in_a_trainer(device):
    class Trainer:
        def fit(self):
            self.totals, self.decoy = [torch.zeros(4)], torch.ones(4)
            for total in self.totals:
                total += torch.ones(4, device=device)
            return self.totals[0]

    return Trainer().fit()


@bug("metrics/error/sum_squared_error", "ferry.to(metrics, ")
def metrics_in_a_dict(device):
    import torchmetrics

    metrics = {"error": torchmetrics.MeanSquaredError(num_outputs=4), "r2": torchmetrics.R2Score()}
    predictions, targets = torch.arange(8.0, device=device).view(2, 4), torch.eye(2, 4, device=device)
    for metric in metrics.values():
        metric.update(predictions, targets)
    return metrics["error"].compute()


@bug("sum_squared_error", "This MeanSquaredError was not moved")
def unmoved_metric(device):
    import torchmetrics

    error = torchmetrics.MeanSquaredError(num_outputs=4)
    error.update(torch.ones(2, 4, device=device), torch.eye(2, 4, device=device))
    return error.compute()


class Forgetful:
    def __init__(self):
        self.scale, self.shift = torch.ones(4), torch.ones(4)

    def to(self, device):
        self.scale = self.scale.to(device)
        return self


@bug("affine/shift", "Forgetful.to leaves it there")
def left_by_its_holders_own_to(device):
    affine = Forgetful().to(device)
    return run(device, lambda self, x: x * self.affine.scale + self.affine.shift, affine=affine)


@bug("lengths (int64 [2])", "Write lengths.cpu()")
def lengths_of_a_packed_sequence(device):
    lengths = torch.tensor([3, 2], device=device)
    return nn.utils.rnn.pack_padded_sequence(torch.ones(3, 2, 4, device=device), lengths).data


@bug("mask (bool [3, 2])", "Write mask.sum(0).cpu()")
def lengths_from_a_mask(device):
    x, mask = torch.ones(3, 2, 4, device=device), torch.ones(3, 2, dtype=torch.bool, device=device)
    return nn.utils.rnn.pack_padded_sequence(x, mask.sum(0)).data


@bug("scores (float32 [4])", "Write scores.detach().cpu()")
def converted_to_numpy(device):
    scores = torch.ones(4, device=device)
    return torch.from_numpy(scores.detach().numpy())


@bug("losses[0]", 'Write ferry.to(losses, "cpu")')
def list_given_to_numpy(device):
    losses = [torch.ones((), device=device), torch.zeros((), device=device)]
    return torch.tensor(np.mean(losses))


@bug("state['rng'] (uint8", "RNG state has to be on the CPU")
def rng_state_on_the_device(device):
    state = {"rng": torch.get_rng_state().to(device)}
    torch.set_rng_state(state["rng"])
    return torch.rand(4)


@bug("The generator model.source is on cpu", "model.source = torch.Generator(")
def generator_of_a_module(device):
    def step(self, x):
        return x + 0 * torch.randn(4, generator=self.source, device=x.device)

    return run(device, step, source=torch.Generator().manual_seed(7))


@bug("The generator seeded is on cpu", "manual_seed(7)")
def generator_passed_down(device):
    def draw(generator):
        return torch.empty(4, device=device).uniform_(1, 2, generator=generator).floor()

    seeded = torch.Generator().manual_seed(7)
    return draw(seeded)


@bug("weight (float32 [4, 4]) is on meta, as are 1 more", "ferry.load_into(model, path, device=")
def built_on_meta(device):
    path = io.BytesIO()
    ferry.save(nn.Linear(4, 4).state_dict(), path)
    path.seek(0)
    model = nn.Linear(4, 4, device="meta")
    if torch.device(device).type == "cpu":
        ferry.load_into(model, path, device=device)
    model.to(device)
    return model(torch.ones(4, device=device))


@bug("view (float32 [0]) is on cpu", "set_ copies nothing")
def storage_on_another_device(device):
    view, flat = torch.empty(0), torch.ones(4, device=device)
    return view.set_(flat.untyped_storage())


@bug("images / 255 (float32 [4])", "Write (images / 255).to(")
def input_computed_in_the_call(device):
    model, images = nn.Linear(4, 4).to(device), torch.ones(4)
    return model(images / 255)


@bug("arange (int64 [4])", "Move the exported graph with ferry.to(model, ")
def device_in_an_exported_graph(device):
    source = Net(lambda self, x: self.fc(x + torch.arange(4, device=x.device)))
    model = torch.export.export(source, (torch.ones(4),)).module().to(device)
    return model(torch.ones(4, device=device))
