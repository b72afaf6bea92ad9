"""Makes `torch.cuda` work on the simulated devices.

PyTorch's operators reach the compiled backend through the dispatcher. Some of its Python code calls the CUDA
runtime directly instead, mostly through `torch._C._cuda_*`. These modules replace those calls, and leave the
Python layer above them as it is wherever they can.
"""

from tensorferry._imports import when_imported
from tensorferry.sim._cuda import (
    compiler,
    data_parallel,
    devices,
    distributed,
    extensions,
    memory,
    profiler,
    refusals,
    streams,
    tensor_types,
)


def install(count: int) -> None:
    # The refusals come first and cover every call. The others then replace the calls that they can serve.
    refusals.install()
    tensor_types.install()
    devices.install(count)
    memory.install()
    streams.install()
    data_parallel.install()
    compiler.install()
    profiler.install()
    extensions.install()
    when_imported("torch.distributed.distributed_c10d", distributed.install)
