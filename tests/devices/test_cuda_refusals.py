"""What needs a real GPU raises one clear error on simulated CUDA, and what does not is left to work."""

import ctypes
import importlib
import pickle
import subprocess
import sys
import sysconfig
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.utils.cpp_extension

from support.processes import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulation")]

REFUSED = "cannot be simulated: it needs a real GPU"


def on_gpu(*shape):
    return torch.ones(shape, device="cuda")


CALLS = {
    "CUDA graph": torch.cuda.CUDAGraph,
    "A CUDA graph": lambda: torch.cuda.make_graphed_callables(torch.relu, (on_gpu(1),)),
    "NVML": torch.cuda.utilization,
    "NVML, which": torch.cuda.list_gpu_processes,
    "The CUDA driver": lambda: ctypes.CDLL("libcuda.so.1"),
    "cudaStreamCreate": lambda: torch.cuda.cudart().cudaStreamCreate(0),
    "history": torch.cuda.memory._record_memory_history,
    "source code": lambda: torch.cuda.jiterator._create_jit_fn(
        "template <typename T> T f(T x) { return x; }"
    )(on_gpu(1)),
    "cudnn_convolution": lambda: torch.cudnn_convolution(
        on_gpu(1, 1, 1, 1), on_gpu(1, 1, 1, 1), [0, 0], [1, 1], [1, 1], 1, False, False, False
    ),
    "quantized": lambda: torch.quantize_per_tensor(on_gpu(1), 1.0, 0, torch.qint8),
    "another process": lambda: pickle.loads(ForkingPickler.dumps(on_gpu(1))),
    "extension mine": lambda: torch.utils.cpp_extension.load("mine", ["mine.cpp", "kernel.cu"]),
}


@pytest.mark.parametrize(("what", "call"), CALLS.items(), ids=CALLS)
def test_one_clear_error(what, call):
    with pytest.raises(NotImplementedError, match=f"{what}.* {REFUSED}") as caught:
        call()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_no_binding_reaches_the_real_runtime():
    """Each is replaced by Python, apart from the settings and the facts about the build."""
    native = [name for name, value in vars(torch._C).items() if isinstance(value, type(len))]
    left = [name for name in native if name.startswith(("_cuda_", "_nccl_"))]
    assert all(
        word in ("tunableop", "get", "set", "getCompiledVersion", "getArchFlags")
        for word in (n.split("_")[2] for n in left)
    )


TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def double(pointer):
    tl.store(pointer, 2 * tl.load(pointer))

values = torch.ones(1, device="cuda")
double[(1,)](values)
print(values.item())
"""


@pytest.mark.skipif(not hasattr(torch._C, "_cudart"), reason="Triton comes with the CUDA build")
def test_triton_is_refused_and_its_interpreter_works(monkeypatch):
    Path("with_triton.py").write_text(TRITON)
    monkeypatch.syspath_prepend(".")
    with pytest.raises(NotImplementedError, match=f"(?s)Triton kernel {REFUSED}.*TRITON_INTERPRET=1"):
        importlib.import_module("with_triton")
    assert run_python("import with_triton", TRITON_INTERPRET=1) == "2.0\n"


# nvcc marks a library by this section. The function stands for a launch that fails with no error.
EXTENSION = """
#include <Python.h>
__attribute__((section(".nv_fatbin"), used)) static const char kernels[] = "code for a GPU";
int launch(void) { return 0; }
static PyObject* call(PyObject* self, PyObject* argument) { Py_RETURN_NONE; }
static PyMethodDef functions[] = {{"scale", call, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast_kernels", 0, -1, functions};
PyObject* PyInit_fast_kernels(void) { return PyModule_Create(&module); }
"""


def test_a_compiled_extension_loads_but_gets_no_device_tensor(monkeypatch):
    command = [
        "c++",
        "-xc",
        "-shared",
        "-fPIC",
        f"-I{sysconfig.get_path('include')}",
        "-",
        "-o",
        "fast_kernels.so",
    ]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    monkeypatch.syspath_prepend(".")
    module = importlib.import_module("fast_kernels")
    del sys.modules["fast_kernels"]
    assert module.scale(torch.ones(1)) is None
    with pytest.raises(
        NotImplementedError, match=f"extension fast_kernels, in its function scale, {REFUSED}"
    ):
        module.scale([on_gpu(1)])
    with pytest.raises(NotImplementedError, match=f"in its function launch, {REFUSED}"):
        ctypes.CDLL("./fast_kernels.so").launch()


def test_a_cuda_kernel_in_python_runs_as_it_is():
    @torch.library.custom_op("ferry_tests::twice", mutates_args=(), device_types="cuda")
    def twice(values: torch.Tensor) -> torch.Tensor:
        return 2 * values

    ctypes.CDLL(None)  # Loading a library makes the backend look at the new operators.
    assert twice(on_gpu(1)).tolist() == [2]


def test_the_profiler_says_what_it_lacks():
    with (
        pytest.warns(UserWarning, match="only the CPU's times"),
        torch.autograd.profiler.profile(use_device="cuda") as profile,
    ):
        on_gpu(1).neg()
    assert "aten::neg" in profile.key_averages().table()


def test_a_forked_worker_cannot_use_cuda():
    rows = on_gpu(2)
    loader = torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(RuntimeError, match="Cannot re-initialize CUDA in forked subprocess"):
        next(iter(loader))
    assert len(list(torch.utils.data.DataLoader(rows.cpu(), num_workers=1, pin_memory=True))) == 2
