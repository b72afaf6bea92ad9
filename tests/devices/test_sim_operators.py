"""Every operator that PyTorch describes for its own tests gives the CPU's results on a simulated device.

By default a few samples of each are tried. With FERRY_ALL_SAMPLES=1 all of them are.
"""

import itertools
import os

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

pytestmark = [pytest.mark.usefixtures("simulation"), pytest.mark.filterwarnings("ignore")]

SAMPLES = None if os.environ.get("FERRY_ALL_SAMPLES") else 8

# None of these has a CPU kernel to borrow. docs/sim.md lists them.
KNOWN_DIFFERENCES = {
    "jiterator_unary": "compiles CUDA source",
    "jiterator_binary": "compiles CUDA source",
    "jiterator_binary_return_by_ref": "compiles CUDA source",
    "jiterator_2inputs_2outputs": "compiles CUDA source",
    "jiterator_4inputs_with_extra_args": "compiles CUDA source",
    "torch.ops.aten._flash_attention_forward": "is a kernel for CUDA alone",
    "torch.ops.aten._efficient_attention_forward": "is a kernel for CUDA alone",
}
if torch.__version__ < "2.7":
    KNOWN_DIFFERENCES["torch._scaled_mm"] = "has no CPU kernel yet"
if torch.__version__.startswith("2.11."):
    KNOWN_DIFFERENCES["torch._scaled_mm_v2"] = "has no CPU kernel yet"

# Their values are whatever the memory held, so all but the values are compared.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


def case(op):
    reason = KNOWN_DIFFERENCES.get(op.full_name)
    return pytest.param(op, id=op.full_name, marks=[pytest.mark.xfail(reason=reason)] if reason else [])


def dtype_for(op):
    """float32, unless the CPU has the operator only for others, as for bitwise_and."""
    supported = op.supported_dtypes("cpu")
    choices = (torch.float32, torch.int64, torch.complex64, *sorted(supported, key=str))
    return next((dtype for dtype in choices if dtype in supported), torch.float32)


def on_cpu(value):
    """A copy with the same strides and offset, which some operators look at."""
    if not isinstance(value, torch.Tensor):
        return (
            "cpu"
            if isinstance(value, str | torch.device) and str(value).startswith(("sim", "cuda"))
            else value
        )
    if value.layout != torch.strided or value.is_conj() or value.is_cpu:
        return value.to("cpu", copy=True)
    geometry = value.storage_offset(), value.shape, value.stride()
    return torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu(), *geometry)


def run(op, args, kwargs):
    torch.manual_seed(0)
    return tree_leaves(op(*args, **kwargs))


@pytest.mark.parametrize("op", [case(op) for op in op_db])
def test_forward_matches_the_cpu(op, device):
    torch.manual_seed(0)
    # `sample_inputs` would read the source of the whole stack, which takes longer than the test.
    samples = list(itertools.islice(op.sample_inputs_func(op, str(device), dtype_for(op), False), SAMPLES))
    # The samples for CUDA include LU without pivoting, which the CPU lacks.
    samples = [
        sample
        for sample in samples
        if sample.kwargs.get("pivot", True) and not (op.name == "lu" and sample.args[:1] == (False,))
    ]
    assert samples
    for sample in samples:
        args, kwargs = (sample.input, *sample.args), sample.kwargs
        if op.is_factory_function or op.name == "randint":
            kwargs = {**kwargs, "device": str(device)}
        expected = run(op, *tree_map(on_cpu, (args, kwargs)))
        for ours, theirs in zip(run(op, args, kwargs), expected, strict=True):
            if isinstance(theirs, torch.Tensor):
                assert ours.device == home(op, args, kwargs, device)
                assert (ours.shape, ours.dtype, ours.layout) == (theirs.shape, theirs.dtype, theirs.layout)
                ours = ours.cpu()
            if op.name not in UNINITIALISED:
                torch.testing.assert_close(ours, theirs, equal_nan=True)


def home(op, args, kwargs, device):
    """Where the results belong: on the device that the call names, or else with its arguments."""
    named = kwargs.get("device")
    if op.name == "to" and isinstance(args[1], str | torch.device | torch.Tensor):
        named = getattr(args[1], "device", args[1])
    return torch.empty(0, device=named or device).device


def test_the_known_differences_are_few_and_real():
    assert set(KNOWN_DIFFERENCES) <= {op.full_name for op in op_db}
    with_cpu_kernels = [op for op in op_db if op.supported_dtypes("cpu") and "jiterator" not in op.name]
    in_float32 = [op.full_name for op in with_cpu_kernels if dtype_for(op) == torch.float32]
    assert len(set(in_float32) & set(KNOWN_DIFFERENCES)) <= len(in_float32) / 100
