"""Device mismatches, each planted in a function that takes the device and runs into it.

Every model also holds an innocent tensor on the CPU, `decoy`, that the failing operation does not use.
"""

import collections
import dataclasses

import torch
import torch.nn.functional as F
from torch import nn

BUGS = []


@dataclasses.dataclass
class Bug:
    run: object
    culprit: str  # What the note starts with.
    says: str  # Part of its advice.
    sure: bool  # Without tracing.


def bug(culprit, says="", *, sure=True):
    def register(run):
        BUGS.append(Bug(run, culprit, says, sure))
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
    run(device, lambda self, x: x * self.scale, scale=torch.ones(4))


@bug("banks/1", LEFT)
def in_a_list(device):
    run(device, lambda self, x: x + self.banks[-1], banks=[torch.ones(4), torch.ones(4)])


@bug("tables/b", LEFT)
def in_a_dict(device):
    run(device, lambda self, x: self.tables["b"] + x, tables={"a": torch.ones(4), "b": torch.ones(4)})


@bug("stats/std", LEFT)
def in_a_dataclass(device):
    run(device, lambda self, x: x / self.stats.std, stats=Stats(torch.ones(4), torch.ones(4)))


@bug("range/high", LEFT)
def in_a_named_tuple(device):
    run(device, lambda self, x: torch.minimum(x, self.range.high), range=Pair(torch.ones(4), torch.ones(4)))


@bug("step/shift", LEFT)
def in_a_closure(device):
    shift = torch.ones(4)
    run(device, lambda self, x: x + shift)


@bug("prior/loc", LEFT)
def in_a_distribution(device):
    prior = torch.distributions.Normal(torch.zeros(4), torch.ones(4))
    run(device, lambda self, x: self.prior.log_prob(x), prior=prior)


@bug("table (float32 [9, 4])", LEFT)
def slice_of_an_attribute(device):
    run(device, lambda self, x: x + self.table[: x.size(0)], table=torch.ones(9, 4))


@bug("table", LEFT)
def view_from_an_earlier_line(device):
    def step(self, x):
        row = self.table[3].unsqueeze(0)
        return x + row

    run(device, step, table=torch.ones(9, 4))


@bug("scale", LEFT)
def in_place(device):
    def step(self, x):
        x *= self.scale

    run(device, step, scale=torch.ones(4))


@bug("scale", LEFT)
def beside_harmless_cpu_indices_and_numbers(device):
    attributes = {"order": torch.tensor([1, 0]), "gain": torch.tensor(2.0), "scale": torch.ones(4)}
    run(device, lambda self, x: x[self.order] * self.gain + self.scale, **attributes)


@bug("scale", LEFT)
def beside_an_attribute_that_the_line_moves(device):
    run(device, lambda self, x: self.decoy.to(x.device) + self.scale, scale=torch.ones(4))


@bug("extra", LEFT)
def over_several_lines(device):
    def step(self, x):
        return torch.cat(
            [
                x,
                self.extra,
            ],
        ).sum()

    run(device, step, extra=torch.ones(1, 4))


@bug("scale", LEFT)
def in_a_chain_of_methods(device):
    def step(self, x):
        return (
            self.fc(x)
            .relu()  # A line for each.
            .mul(self.scale)
            .sum()
        )

    run(device, step, scale=torch.ones(4))


@bug("scale", LEFT)
def left_on_the_accelerator(device):
    model = Net(lambda self, x: x * self.scale, scale=torch.ones(4, device=device))
    model(torch.ones(4))


@bug("late", "registered buffer")
def late_buffer(device):
    model = Net(lambda self, x: x + self.late).to(device)
    model.register_buffer("late", torch.ones(4))
    model(torch.ones(4, device=device))


@bug("layers/0/weight", "nn.ModuleList")
def submodule_in_a_plain_list(device):
    run(device, lambda self, x: self.layers[0](x), layers=[nn.Linear(4, 4), nn.Linear(4, 4)])


@bug("head.weight", "registered parameter")
def layer_left_on_the_cpu(device):
    model = Net(lambda self, x: self.head(self.fc(x))).to(device)
    model.head = nn.Linear(4, 2)
    model(torch.ones(2, 4, device=device))


@bug("head.weight", "registered parameter")
def largest_layer_left_on_the_cpu(device):
    model = Net(lambda self, x: self.head(self.fc(x))).to(device)
    model.head = nn.Linear(4, 200)
    model(torch.ones(2, 4, device=device))


@bug("images (float32 [2, 4])", "images = images.to(")
def unmoved_input(device):
    model, images = Net(lambda self, x: self.fc(x)).to(device), torch.ones(2, 4)
    model(images)


@bug("images", "images = images.to(", sure=False)
def unmoved_input_that_forward_changes(device):
    def step(self, x):
        x = x * 2
        return self.fc(x)

    model, images = Net(step).to(device), torch.ones(2, 4)
    model(images)


@bug("batch['extra']", "batch = ferry.to(batch, ")
def half_moved_batch(device):
    model = Net(lambda self, x: self.fc(x["image"]) + x["extra"]).to(device)
    batch = {"ids": torch.ones(4), "image": torch.ones(4, device=device), "extra": torch.ones(4)}
    model(batch)


@bug("labels (int64 [2])", "labels = labels.to(")
def labels_for_a_loss_module(device):
    criterion, labels = nn.CrossEntropyLoss(), torch.tensor([0, 1])
    criterion(run(device, lambda self, x: self.fc(x)), labels)


@bug("labels (int64 [2])", "made with no device")
def labels_for_a_loss_function(device):
    logits = run(device, lambda self, x: self.fc(x))
    labels = torch.tensor([0, 1])
    F.cross_entropy(logits, labels)


@bug("weight", "ferry.to(criterion, ")
def class_weights_of_a_loss(device):
    criterion = nn.CrossEntropyLoss(torch.ones(4))
    criterion(torch.ones(2, 4, device=device), torch.tensor([0, 1], device=device))


@bug("fc.weight", "All the weights of Net are on cpu")
def unmoved_model(device):
    net = Net(lambda self, x: self.fc(x))
    net(torch.ones(2, 4, device=device))


@bug("torch.arange(4)", "made with no device")
def made_inline(device):
    run(device, lambda self, x: x + torch.arange(4))


@bug("noise (float32 [4])", "noise = torch.randn(4)")
def made_on_an_earlier_line(device):
    def step(self, x):
        noise = torch.randn(4)
        y = self.fc(x)
        return y + noise

    run(device, step)


@bug("positions (int64 [2])", "positions = torch.arange(2)")
def made_and_passed_to_a_submodule(device):
    def step(self, x):
        positions = torch.arange(2)
        return x + self.embed(positions)

    run(device, step, embed=nn.Embedding(2, 4))


@bug("torch.zeros(2, 4)", "with no device")
def made_in_the_call_of_a_submodule(device):
    run(device, lambda self, x: self.fc(torch.zeros(2, 4)))


@bug("y (float32", "y = x.cpu()")
def sent_to_the_cpu(device):
    def step(self, x):
        y = x.cpu()
        return self.fc(y)

    run(device, step)


@bug("table", LEFT)
def indexed_from_the_device(device):
    run(device, lambda self, x: self.table[x.long()], table=torch.ones(9))


@bug("order", LEFT)
def indices_for_gather(device):
    run(device, lambda self, x: x.gather(1, self.order), order=torch.zeros(2, 1, dtype=torch.long))


@bug("kernel", LEFT)
def convolution_kernel(device):
    run(device, lambda self, x: F.conv1d(x[None], self.kernel), kernel=torch.ones(1, 2, 3))


@bug("images", "images = images.to(")
def convolution_input(device):
    model, images = nn.Sequential(nn.Conv2d(1, 1, 3), nn.ReLU()).to(device), torch.ones(1, 1, 4, 4)
    model(images)


@bug("hidden/0", LEFT)
def lstm_state(device):
    hidden = (torch.zeros(1, 4), torch.zeros(1, 4))
    run(device, lambda self, x: self.lstm(x, self.hidden), lstm=nn.LSTM(4, 4), hidden=hidden)


@bug("mask", LEFT)
def attention_mask(device):
    attributes = {"attend": nn.MultiheadAttention(4, 2), "mask": torch.zeros(2, 2)}
    run(device, lambda self, x: self.attend(x, x, x, attn_mask=self.mask), **attributes)


@bug("causal", LEFT)
def mask_to_fill(device):
    run(device, lambda self, x: x.masked_fill(self.causal == 0, 0.0), causal=torch.ones(2, 4))


@bug("scale", LEFT, sure=False)
def derived_on_earlier_lines(device):
    def step(self, x):
        doubled = self.scale * 2
        shifted = doubled.exp() + 1
        return x * shifted

    run(device, step, scale=torch.ones(4))


@bug("out (float32 [2, 4])", "out = torch.zeros(2, 4)")
def written_into(device):
    def step(self, x):
        out = torch.zeros(2, 4)
        out[torch.tensor([0, 1])] = x

    run(device, step)


@bug("teacher/weight", "ferry.to(teacher, ", sure=False)
def second_model(device):
    teacher, student = nn.Linear(4, 4), nn.Linear(4, 4).to(device)
    wanted = teacher(torch.ones(4))
    F.mse_loss(student(torch.ones(4, device=device)), wanted)


@bug("scale", "no move can help")
def never_loaded(device):
    run(device, lambda self, x: x * self.scale, scale=torch.ones(4, device="meta"))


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


def step_after_a_move(device, kind, **options):
    model = Net(lambda self, x: self.fc(x))
    opt = kind(model.parameters(), lr=0.1, **options)
    for where in ("cpu", device):
        opt.zero_grad()
        model.to(where)(torch.ones(4, device=where)).sum().backward()
        opt.step()


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def plain_adam(device):
    step_after_a_move(device, torch.optim.Adam, foreach=False)


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def foreach_adam(device):
    step_after_a_move(device, torch.optim.AdamW, foreach=True)


@bug("opt/state/0/exp_avg ", "ferry.to(opt, ")
def fused_adam(device):
    step_after_a_move(device, torch.optim.Adam, fused=True)


@bug("opt/state/0/momentum_buffer", "ferry.to(opt, ")
def sgd_momentum(device):
    step_after_a_move(device, torch.optim.SGD, momentum=0.9)


def gpt2(device):
    import transformers

    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 8, "vocab_size": 16, "n_positions": 8}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config).to(device), torch.ones(1, 4, dtype=torch.long, device=device)


@bug("transformer.h.1.mlp.c_fc.", "registered parameter")
def gpt2_layer(device):
    model, ids = gpt2(device)
    model.transformer.h[1].mlp.cpu()
    model(ids)


@bug("batch['input_ids']", "batch = ferry.to(batch, ")
def gpt2_batch(device):
    model, ids = gpt2(device)
    batch = {"input_ids": ids.cpu()}
    model(**batch)


@bug("positions", "positions = positions.to(")
def gpt2_positions(device):
    model, ids = gpt2(device)
    positions = torch.arange(4)[None]
    model(ids, position_ids=positions)


@bug("lm_head.weight", "registered parameter")
def gpt2_new_head(device):
    model, ids = gpt2(device)
    model.lm_head = nn.Linear(8, 3, bias=False)
    model(ids)


@bug("embeddings.position_ids", "registered buffer")
def bert_buffer(device):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=16, **sizes)).to(device)
    model.embeddings.position_ids = model.embeddings.position_ids.cpu()
    ids = torch.ones(1, 4, dtype=torch.long, device=device)
    model(ids, token_type_ids=ids)
