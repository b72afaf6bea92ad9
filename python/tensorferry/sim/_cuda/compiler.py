"""Keeps `torch.compile` and TorchScript from writing kernels, which only a real GPU could run."""

from typing import Any

from tensorferry._imports import when_imported
from tensorferry.sim._cuda.patching import private
from tensorferry.sim._cuda.refusals import refusal


def _compile(graph: Any, inputs: Any, *args: object, **options: object) -> Any:
    """Traces the forward and backward graphs as Inductor's front end does, and runs their operators."""
    return private._dynamo.lookup_backend("aot_eager")(graph, inputs)


def install() -> None:
    private._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile CUDA source with NVRTC.
    wrapper = private._TorchCompileInductorWrapper
    wrapper.__call__ = lambda self, *args, **options: _compile(*args, **options)
    when_imported("torch._inductor.compile_fx", _replace_inductor)


def _replace_inductor(module: Any) -> None:
    # This is what `backend="inductor"` reaches when it does not come through torch.compile.
    module.compile_fx = _compile
    module.compile_fx_aot = refusal("AOTInductor")
