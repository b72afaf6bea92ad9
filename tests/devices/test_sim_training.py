"""Training on a device gives what it gives on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def assert_matches(actual, expected, device):
    """Within 1e-5 on sim. CUDA has numerics of its own."""
    tolerance = 1e-5 if device.type == "sim" else 5e-2
    assert {tensor.device for tensor in actual} == {device}
    torch.testing.assert_close(actual, expected, check_device=False, rtol=0, atol=tolerance)


def trained(model, device, make_optimizer, shape, steps):
    """The losses, and then the state."""
    torch.manual_seed(1)
    model = copy.deepcopy(model).to(device)
    optimizer, losses = make_optimizer(model.parameters()), []
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(torch.randn(shape).to(device))
        loss = nn.functional.cross_entropy(logits, torch.randint(3, shape[:1]).to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        losses.append(loss.detach())
    return [*losses, *model.state_dict().values()]


def assert_trains_alike(model, device, make_optimizer, shape, steps):
    expected = trained(model, "cpu", make_optimizer, shape, steps)
    assert not torch.equal(expected[steps], next(model.parameters()))
    assert_matches(trained(model, device, make_optimizer, shape, steps), expected, device)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_a_cnn(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.GELU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )
    assert_trains_alike(model, device, torch.optim.AdamW, (8, 3, 12, 12), steps=20)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_transformer(device, dropout):
    if dropout and device.type != "sim":
        pytest.skip("CUDA has random numbers of its own")
    layers = [nn.TransformerEncoderLayer(16, 4, 32, dropout, batch_first=True) for _ in range(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(5 * 16, 3))
    assert_trains_alike(model, device, torch.optim.AdamW, (4, 5, 16), steps=20)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, form) for name in ("SGD", "Adam", "AdamW") for form in ("plain", "foreach", "fused")),
        *(
            (name, form)
            for name in ("Adagrad", "RMSprop", "NAdam", "Adafactor")
            for form in ("plain", "foreach")
        ),
    ],
)
def test_optimizers(device, name, form):
    def make(parameters):
        options = {"fused": True} if form == "fused" else {"foreach": form == "foreach"}
        return getattr(torch.optim, name)(parameters, lr=0.01, **options)

    assert_trains_alike(nn.Linear(4, 3), device, make, (5, 4), steps=3)


class Packed(nn.LSTM):
    def forward(self, values):
        packed = nn.utils.rnn.pack_padded_sequence(values, torch.tensor([1, 2, 2, 1]), enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(super().forward(packed)[0])[0]


class Attention(nn.MultiheadAttention):
    def forward(self, x):
        mask = torch.ones(2, 2, dtype=torch.bool, device=x.device).triu(1)
        causal = nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)
        return (
            causal,
            super().forward(x, x, x, attn_mask=mask, need_weights=False)[0],
            super().forward(x, x, x),
        )


LAYERS = {
    "conv": lambda: nn.Conv1d(4, 4, 3, groups=2, padding=1, padding_mode="reflect"),
    "transposed conv": lambda: nn.ConvTranspose2d(2, 3, 2, stride=2),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2)),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "layer norm": lambda: nn.LayerNorm(6),
    "rms norm": lambda: nn.RMSNorm(6),
    "attention": lambda: Attention(6, 2),
    "rnn": lambda: nn.RNN(6, 3),
    "gru": lambda: nn.GRU(6, 3, bidirectional=True),
    "lstm": lambda: nn.LSTM(6, 3, num_layers=2, proj_size=2),
    "lstm without bias": lambda: nn.LSTM(6, 3, bias=False),
    "packed lstm": lambda: Packed(6, 3),
}


@pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
def test_layers_forward_and_backward(device, make):
    def run(layer, values):
        outputs = tree_leaves(layer(values.requires_grad_()))
        sum(output.sin().sum() for output in outputs).backward()
        with torch.inference_mode():
            outputs += tree_leaves(layer.eval()(values))
        return [*outputs, values.grad, *(p.grad for p in layer.parameters()), *layer.buffers()]

    layer, values = make(), torch.randn(2, 4, 6)
    assert_matches(run(copy.deepcopy(layer).to(device), values.to(device)), run(layer, values), device)


def test_a_transformer_for_inference_with_padding(device):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    values, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        expected = model(values, src_key_padding_mask=padding)
        actual = model.to(device)(values.to(device), src_key_padding_mask=padding.to(device))
    assert_matches([actual[~padding]], [expected[~padding]], device)


def test_sparse_gradients(device):
    def run(table):
        table(torch.tensor([0, 2, 2], device=table.weight.device)).sum().backward()
        torch.optim.SparseAdam(table.parameters(), lr=0.5).step()
        return [table.weight]

    table = nn.Embedding(4, 2, sparse=True)
    assert_matches(run(copy.deepcopy(table).to(device)), run(table), device)


def test_recomputation_repeats_random_numbers(device):
    values = torch.ones(64, device=device, requires_grad=True)
    result = checkpoint(nn.Dropout(), values, use_reentrant=False)
    result.sum().backward()
    assert torch.equal(values.grad, result)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_has_cudas_policies(device, dtype):
    layer, values = nn.Conv1d(2, 2, 1, device=device), torch.rand(2, 2, 2, device=device)
    with torch.autocast(device.type, dtype):
        low = layer(values)
        assert {low.dtype, (values @ values).dtype, low.relu().dtype} == {dtype}
        full = [low.sum(), low.softmax(0), low.exp(), low.norm(), torch.addcmul(low, low, values)]
        assert {result.dtype for result in (*full, values.cpu() @ values.cpu())} == {torch.float32}
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            nn.functional.binary_cross_entropy(values, values)
    full[0].backward()
    assert layer.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True])
def test_the_gradient_scaler_skips_a_step_that_overflows(device, fused):
    layer = nn.Linear(2, 2, device=device)
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    scaler, moved = torch.amp.GradScaler(device.type, init_scale=2.0**16), []
    for _ in range(2):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device.type):
            loss = layer(torch.ones(2, device=device)).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, layer.weight))
    assert (moved, scaler.get_scale()) == ([False, True], 2.0**15)


def test_a_language_model_of_transformers(device):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, tie_word_embeddings=True, **sizes)

    def run(model):
        tokens = torch.arange(3, 11, device=model.device).reshape(2, 4)
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        text = model.generate(tokens, attention_mask=tokens != 3, max_new_tokens=3, pad_token_id=0)
        return [loss, text, *(p.grad for p in model.parameters())]

    model = transformers.LlamaForCausalLM(config)
    assert_matches(run(copy.deepcopy(model).to(device)), run(model), device)
