"""Raises one kind of error for everything that needs a real GPU."""

import os
import types
from collections.abc import Callable
from typing import Any, NoReturn

from tensorferry._errors import Error
from tensorferry._imports import when_imported
from tensorferry.sim._cuda.patching import private

_OFF_OR_REAL = "Turn that part of the program off, or run it on a real GPU."

# These bindings only read or write a setting, or describe how PyTorch was built.
_HARMLESS = (
    "_cuda_tunableop",
    "_cuda_get_c",
    "_cuda_set_c",
    "_cuda_getCompiledVersion",
    "_cuda_getArchFlags",
)


class NotSimulatedError(Error, NotImplementedError):
    """The compiled backend raises a plain NotImplementedError in the same words."""

    def __init__(self, what: str, remedy: str = _OFF_OR_REAL) -> None:
        super().__init__(f"{what} cannot be simulated: it needs a real GPU.", remedy=remedy)
        self._arguments = what, remedy

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments


def refusal(what: str, remedy: str = _OFF_OR_REAL) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotSimulatedError(what, remedy)

    return refuse


def unless_off(what: str) -> Callable[..., None]:
    """Returns a function that lets its first argument switch a feature off, but not on."""
    return lambda wanted, *args, **kwargs: refusal(what)() if wanted else None


def install() -> None:
    for name, value in list(vars(private._C).items()):
        is_cuda_call = name.startswith(("_cuda_", "_nccl_")) and isinstance(value, types.BuiltinFunctionType)
        if is_cuda_call and not name.startswith(_HARMLESS):
            setattr(private._C, name, refusal(f"torch._C.{name}"))

    private._C._cuda_set_sync_debug_mode = unless_off("Warning of each synchronization")
    private._C._cuda_record_memory_history = unless_off("Recording the allocator's history")
    cuda = private.cuda
    graphs = refusal("A CUDA graph")
    for owner in (cuda.CUDAGraph, cuda.graph, getattr(private.accelerator, "Graph", cuda.CUDAGraph)):
        owner.__new__ = graphs
    cuda.make_graphed_callables = cuda.graphs.make_graphed_callables = graphs
    cuda.graph_pool_handle = cuda.graphs.graph_pool_handle = graphs
    cuda.MemPool.__new__ = refusal("A CUDA memory pool")
    cuda.ExternalStream.__new__ = refusal("An external CUDA stream")
    cuda._compile_kernel = private._C._cuda_jiterator_compile_and_launch_kernel = refusal("CUDA source code")
    cuda._get_pynvml_handler = cuda.list_gpu_processes = cuda.memory.list_gpu_processes = refusal(
        "NVML, which reports a GPU's load, power and processes,",
        "For memory, call torch.cuda.mem_get_info() or torch.cuda.memory_allocated().",
    )
    # A queue pickles on a thread that drops what it cannot send, so the receiver is the one that refuses.
    private.UntypedStorage._share_cuda_ = lambda self: (
        self.device.index,
        os.urandom(16),
        self.nbytes(),
        *[0] * 5,
    )
    private.UntypedStorage._new_shared_cuda = refusal(
        "Sharing a CUDA tensor with another process", "Send tensor.cpu(), and move it in the other process."
    )
    when_imported("triton", _refuse_triton)
    when_imported("triton.backends.nvidia.driver", _refuse_tritons_driver)


def _refuse_triton(triton: Any) -> None:
    launch = refusal("A Triton kernel", "Set TRITON_INTERPRET=1 to have Triton interpret it on the CPU.")
    triton.runtime.JITFunction.run = launch


def _refuse_tritons_driver(driver: Any) -> None:
    driver.CudaDriver.__init__ = refusal("Triton's driver, which tunes and times kernels,")
