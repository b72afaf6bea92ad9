"""Real libraries, moved in the middle of a run.

Each object is built three times, and has taken one step. One copy stays on the CPU, one is moved by its own
`to`, and one by `ferry.to`. Their next steps have to agree.
"""

import dataclasses
import importlib
from collections.abc import Callable

import numpy as np
import pytest
import torch
from torch import nn

import tensorferry as ferry

CPU = torch.device("cpu")
SUBJECTS = []


@dataclasses.dataclass
class Run:
    obj: object
    step: Callable  # It takes the object, a device and a dtype, and returns a tensor.
    own_to: Callable = lambda obj, target: obj.to(target)


def subject(*, dtype=torch.bfloat16, tolerance=0.1):
    """Registers a builder, with the lower precision that its library works in and how far that may be off."""

    def register(build):
        SUBJECTS.append(pytest.param(build, dtype, tolerance, id=build.__name__))
        return build

    return register


def imported_uncompiled(name):
    """Imports a library that calls `torch.jit.script` on import, which later PyTorch does not have.

    Each of the two compiles two helpers that hold no state, so leaving those as Python, as PYTORCH_JIT=0
    does, changes nothing about a move. The stand-in is gone again before any of the test runs.
    """
    with pytest.MonkeyPatch.context() as patch:
        if not hasattr(torch.jit, "script"):
            patch.setattr(torch.jit, "script", lambda helper: helper, raising=False)
        return importlib.import_module(name)


def pipeline(scheduler):
    import diffusers

    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(4, block_out_channels=(8,), layers_per_block=1, norm_num_groups=4, **blocks)
    pipe = diffusers.DDPMPipeline(unet, getattr(diffusers, scheduler)())

    def step(pipe, device, dtype):
        pipe.scheduler.set_timesteps(3, device=device)
        image = torch.linspace(-1, 1, 48).view(1, 3, 4, 4).to(device, dtype)
        with torch.no_grad():
            for time in pipe.scheduler.timesteps:
                noise = pipe.unet(pipe.scheduler.scale_model_input(image, time), time).sample
                image = pipe.scheduler.step(noise, time, image).prev_sample
        return image

    return Run(pipe, step)


@subject(dtype=torch.float16)
def diffusers_ddim():
    return pipeline("DDIMScheduler")


@subject(dtype=torch.float16)
def diffusers_dpm_solver():
    return pipeline("DPMSolverMultistepScheduler")


@subject()
def diffusers_ema():
    from diffusers.training_utils import EMAModel

    def step(pair, device, dtype):
        with torch.no_grad():
            pair[0].weight += 1
        pair[1].step(pair[0].parameters())
        return pair[1].shadow_params[0].clone()

    def own_to(pair, target):
        pair[1].to(**{"dtype" if isinstance(target, torch.dtype) else "device": target})
        return pair[0].to(target), pair[1]

    return Run((net := nn.Linear(2, 2), EMAModel(net.parameters())), step, own_to)


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes))


def tokens(device):
    return torch.tensor([[1, 5, 3, 7]], device=device)


def move_with_optimizer(pair, target):
    pair[0].to(target)
    pair[1].load_state_dict(pair[1].state_dict())  # This is how PyTorch itself brings the state along.
    return pair


@subject()
def transformers_with_peft_and_accelerate():
    import accelerate
    import peft

    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    model, optimizer = accelerate.Accelerator(cpu=True).prepare(model, optimizer)

    def step(pair, device, dtype):
        pair[0](tokens(device), labels=tokens(device)).loss.backward()
        pair[1].step()
        pair[1].zero_grad()
        return pair[0](tokens(device)).logits

    return Run((model, optimizer), step, move_with_optimizer)


@subject()
def transformers_generation():
    def step(model, device, dtype):
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(tokens(device), **options).logits[0]

    return Run(llama().eval(), step)


@subject()
def torchmetrics_collection():
    import torchmetrics as tm

    def step(metrics, device, dtype):
        metrics.update(
            torch.tensor([0.25, 0.5, 0.75]).to(device, dtype), torch.tensor([0, 1, 1], device=device)
        )
        return torch.stack([value.float() for value in metrics.compute().values()])

    return Run(tm.MetricCollection([tm.MeanSquaredError(), tm.Accuracy("binary"), tm.AUROC("binary")]), step)


def classify(model, device, dtype):
    with torch.no_grad():
        return model(torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16).to(device, dtype))


@subject()
def timm_with_rotary_tables():
    from timm.models.eva import Eva

    sizes = {"img_size": 16, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 3}
    return Run(Eva(**sizes, use_rot_pos_emb=True, dynamic_img_size=True, head_init_scale=1).eval(), classify)


@subject()
def timm_with_a_cache():
    from timm.models.levit import Attention

    def step(module, device, dtype):
        return module(torch.linspace(-1, 1, 32).view(1, 4, 8).to(device, dtype))

    return Run(nn.Sequential(Attention(8, 4, num_heads=2, resolution=2)).eval(), step)


@subject()
def torch_geometric_graph():
    pyg = imported_uncompiled("torch_geometric")
    edges = pyg.EdgeIndex([[0, 1, 1, 2], [1, 0, 2, 1]], sparse_size=(3, 3), sort_order="row").fill_cache_()
    graph = pyg.data.Data(x=torch.rand(3, 4), edge_index=edges)

    def step(pair, device, dtype):
        edges = pair[1].edge_index
        assert (type(edges), edges.is_sorted_by_row, edges.get_indptr().device) == (
            pyg.EdgeIndex,
            True,
            device,
        )
        return pair[0](pair[1].x, edges)

    def own_to(pair, target):
        return pair[0].to(target), pair[1].apply(lambda x: x.to(target), *["x"] * (target == torch.bfloat16))

    return Run((pyg.nn.SAGEConv(4, 2), graph), step, own_to)


@subject()
def torchao_int8():
    from torchao import quantization

    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    kind = type(model[0].weight)

    def step(model, device, dtype):
        weight = model[0].weight
        parts = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
        assert (type(weight), {part.device for part in parts}) == (kind, {device})
        return model(torch.linspace(-1, 1, 8)[None].to(device, dtype))

    return Run(model, step)


@subject(dtype=torch.float32, tolerance=1e-3)
def gpytorch_regression():
    gpytorch = imported_uncompiled("gpytorch")

    class Process(gpytorch.models.ExactGP):
        def __init__(self, x):
            super().__init__(x, x.sin(), gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[:, 0]), self.kernel(x))

    def step(model, device, dtype):
        return model(torch.tensor([0.3, 0.6]).to(device, model.train_targets.dtype)).mean

    def own_to(model, target):
        return model.train().to(target).eval()  # Its own `to` alone would keep the caches of the first step.

    return Run(Process(torch.linspace(0, 1, 5)).double().eval(), step, own_to)


@subject()
def stable_baselines3_agent():
    import stable_baselines3

    options = {"n_steps": 4, "policy_kwargs": {"net_arch": [4]}, "seed": 0, "device": "cpu"}
    agent = stable_baselines3.A2C("MlpPolicy", "CartPole-v1", **options)

    def step(agent, device, dtype):
        if dtype == torch.float32:  # It always makes float32 observations.
            agent.learn(4)
            agent.predict(np.zeros(4, np.float32))
        return agent.policy.value_net.weight.detach().clone()

    def own_to(agent, target):
        move_with_optimizer((agent.policy, agent.policy.optimizer), target)
        if isinstance(target, torch.device):
            agent.device = agent.rollout_buffer.device = target
        return agent

    return Run(agent, step, own_to)


def result_of(build, move, device=CPU, dtype=torch.float32):
    torch.manual_seed(0)
    run = build()
    run.step(run.obj, CPU, torch.float32)
    obj = move(run)
    torch.manual_seed(1)
    result = run.step(obj, device, dtype)
    assert result.device == device
    return obj, result.detach().cpu()


@pytest.mark.filterwarnings("error:.*(does not convert|kept their|lost precision|now constants|own `to`)")
@pytest.mark.parametrize(("build", "dtype", "tolerance"), SUBJECTS)
def test_a_move_agrees_with_the_librarys_own_and_with_the_cpu(build, dtype, tolerance, device):
    _, expected = result_of(build, lambda run: run.obj)
    moved, ours = result_of(build, lambda run: ferry.to(run.obj, device), device)
    _, own = result_of(build, lambda run: run.own_to(run.obj, device), device)
    torch.testing.assert_close(ours, own)
    if build is not stable_baselines3_agent:  # It draws its actions from the device's own generator.
        torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)
    assert not ferry.audit(moved).strays

    _, ours = result_of(build, lambda run: ferry.to(run.obj, dtype), dtype=dtype)
    _, own = result_of(build, lambda run: run.own_to(run.obj, dtype), dtype=dtype)
    torch.testing.assert_close(ours, own, rtol=0, atol=0)
    assert (ours - expected).abs().max() <= tolerance * expected.abs().max()


def test_audit_lets_a_scheduler_keep_its_tables_on_the_host(device):
    pipe = pipeline("DDIMScheduler").obj.to(device)
    holder = nn.Linear(1, 1, device=device)
    holder.scheduler = pipe.scheduler
    assert not ferry.audit(pipe).strays
    assert not ferry.audit(holder).strays
    assert ferry.to(holder, device, torch.float16).scheduler.alphas_cumprod.dtype == torch.float32


@pytest.mark.parametrize("name", ["DPMSolverMultistepScheduler", "PNDMScheduler", "UniPCMultistepScheduler"])
def test_a_pipeline_moves_between_two_steps_of_an_image(name, device):
    def sample(target):
        torch.manual_seed(0)
        pipe, image = pipeline(name).obj, torch.randn(1, 3, 4, 4)
        pipe.scheduler.set_timesteps(4)
        for number, time in enumerate(pipe.scheduler.timesteps[:4]):
            if number == 2:
                pipe, image = ferry.to((pipe, image), target)
            image = pipe.scheduler.step(pipe.unet(image, time).sample.detach(), time, image).prev_sample
        return image.cpu()

    torch.testing.assert_close(sample(device), sample(CPU), rtol=1e-3, atol=1e-3)


def test_a_model_that_accelerate_has_dispatched(device, other_device):
    import accelerate

    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(1, 2)
    expected = model(x)
    accelerate.dispatch_model(model, {"0": str(other_device), "1": str(device)})
    for target in (device, CPU):
        output = ferry.to(model, target)(x.to(target))
        assert {output.device, *model.hf_device_map.values(), *(p.device for p in model.parameters())} == {
            target
        }
        torch.testing.assert_close(output.cpu(), expected)


def test_a_model_that_accelerate_has_offloaded_is_refused_with_the_way_that_works(device):
    import accelerate

    model, x = nn.Sequential(nn.Linear(2, 2)), torch.ones(1, 2)
    expected = model(x)
    accelerate.cpu_offload(model, device)
    with pytest.raises(ferry.Error, match=r"remove_hook_from_module\(model, recurse=True\)"):
        ferry.to(model, device)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    torch.testing.assert_close(ferry.to(model, device)(x.to(device)).cpu(), expected)
