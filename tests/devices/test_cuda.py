"""The everyday calls of `torch.cuda`. A real GPU is the judge of what simulated CUDA has to answer."""

import os
import pickle
import subprocess
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorferry as ferry
from support import assert_same
from support.training import QUIET, batches, fine_tune, weights

pytestmark = pytest.mark.gpu

MIB = 2**20


@pytest.fixture
def gpu():
    return torch.device("cuda", torch.cuda.device_count() - 1)


def test_a_tensor_is_truly_on_cuda(gpu):
    values = torch.ones(2).cuda(gpu.index)
    assert (values.is_cuda, values.device, values.type()) == (True, gpu, "torch.cuda.FloatTensor")
    assert torch.accelerator.current_accelerator().type == "cuda"
    assert torch.accelerator.device_count() == gpu.index + 1


def test_properties(gpu):
    properties = torch.cuda.get_device_properties(gpu)
    assert torch.cuda.get_device_name(gpu) == properties.name
    assert torch.cuda.get_device_capability(gpu) == (properties.major, properties.minor)
    free, total = torch.cuda.mem_get_info(gpu)
    assert 0 < free <= total == properties.total_memory
    assert torch.backends.cudnn.version() > 7000
    with pytest.raises(AssertionError, match="Invalid device id"):
        torch.cuda.get_device_properties(gpu.index + 1)


def test_both_modules_share_the_current_device(gpu):
    with torch.cuda.device(gpu):
        assert torch.accelerator.current_device_index() == torch.cuda.current_device() == gpu.index
    assert torch.cuda.current_device() == 0
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(gpu.index + 1)


def test_memory_statistics(gpu):
    torch.ones(1, device=gpu)
    torch.cuda.reset_peak_memory_stats(gpu)
    before = torch.cuda.memory_stats(gpu)
    held = torch.empty(1, device=gpu), torch.empty(MIB, dtype=torch.uint8, device=gpu)
    after = torch.cuda.memory_stats(gpu)
    assert after["allocation.all.current"] - before["allocation.all.current"] == len(held)
    assert torch.cuda.memory_allocated(gpu) - before["allocated_bytes.all.current"] == 512 + MIB
    del held
    torch.cuda.empty_cache()
    assert torch.cuda.max_memory_allocated(gpu) - torch.cuda.memory_allocated(gpu) == 512 + MIB
    assert torch.cuda.max_memory_reserved(gpu) >= torch.cuda.max_memory_allocated(gpu)
    assert "Allocated memory" in torch.cuda.memory_summary(gpu)


def test_a_fraction_of_the_memory(gpu):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved(gpu) + 64 * MIB
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info(gpu)[1], gpu)
    try:
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\. Tried to allocate 256"):
            torch.empty(256 * MIB, dtype=torch.uint8, device=gpu)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, gpu)
    assert torch.empty(256 * MIB, dtype=torch.uint8, device=gpu).is_cuda


def test_the_current_stream(gpu):
    side = torch.cuda.Stream(gpu)
    assert side != torch.cuda.current_stream(gpu) == torch.cuda.default_stream(gpu)
    with torch.cuda.stream(side):
        assert (torch.cuda.current_stream(), torch.cuda.current_device()) == (side, gpu.index)
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        event = side.record_event()
    assert torch.cuda.current_stream(gpu) == torch.cuda.default_stream(gpu)
    event.synchronize()
    assert event.query()
    with pytest.raises((ValueError, RuntimeError), match="enable_timing"):
        event.elapsed_time(event)


def test_the_state_of_random_numbers(gpu):
    torch.manual_seed(5)
    state = torch.cuda.get_rng_state(gpu)
    first = torch.rand(3, device=gpu)
    assert (len(state), state.view(torch.int64)[0], state.view(torch.int64)[1] % 4) == (16, 5, 0)
    assert not torch.equal(first, torch.rand(3, device=gpu))
    torch.cuda.set_rng_state(state, gpu)
    assert torch.equal(first, torch.rand(3, device=gpu))
    with torch.random.fork_rng([gpu]):
        inside = torch.rand(3, device=gpu)
    assert torch.equal(inside, torch.rand(3, device=gpu))


def test_a_seed_or_a_state_of_its_own_leaves_the_cpu_alone(gpu):
    torch.manual_seed(0)
    on_cpu = torch.get_rng_state()
    drawn = []
    for offset in (0, 400, 400):
        torch.cuda.set_rng_state(torch.tensor([7, offset]).view(torch.uint8), gpu)
        drawn.append(nn.functional.dropout(torch.ones(64, device=gpu)).tolist())
    torch.cuda.manual_seed_all(7)
    assert drawn[0] == nn.functional.dropout(torch.ones(64, device=gpu)).tolist() != drawn[1] == drawn[2]
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_generator_is_copied_and_has_an_offset(gpu):
    generator = torch.Generator(gpu).manual_seed(1)
    torch.rand(3, device=gpu, generator=generator)
    twin, offset = pickle.loads(pickle.dumps(generator)), generator.get_offset()
    drawn = [torch.rand(3, device=gpu, generator=source).tolist() for source in (generator, twin)]
    assert drawn == 2 * [torch.rand(3, device=gpu, generator=generator.set_offset(offset)).tolist()]


def test_memory_is_pinned_in_place():
    values, runtime = torch.ones(1024), torch.cuda.cudart()
    torch.ones(1).pin_memory()
    torch.cuda.check_error(runtime.cudaHostRegister(values.data_ptr(), values.nbytes, 0))
    assert values.is_pinned()
    torch.cuda.check_error(runtime.cudaHostUnregister(values.data_ptr()))
    assert not values.is_pinned()


def test_dtypes_that_the_cpu_lacks(gpu):
    counts = torch.tensor([0, 2, 2], device=gpu).histc(3, 0, 2)
    assert (counts.dtype, counts.tolist()) == (torch.int64, [1, 0, 2])
    values = torch.arange(8.0).view(1, 2, 2, 2)
    result = nn.functional.avg_pool3d(values.to(gpu, torch.float16), 2)
    assert (result.dtype, result.item()) == (torch.float16, 3.5)


def test_checkpointing_replays_dropout(gpu):
    values = torch.ones(64, device=gpu, requires_grad=True)
    result = checkpoint(nn.functional.dropout, values, use_reentrant=False)
    torch.rand(1, device=gpu)
    result.sum().backward()
    assert torch.equal(values.grad, result)


@pytest.mark.filterwarnings("ignore:.*(DtypeTensor|set_default_tensor_type)")
def test_the_legacy_tensor_types():
    made = (
        torch.cuda.LongTensor([[1, 2]]),
        torch.cuda.FloatTensor(2, 3),
        torch.ones(1).type(torch.cuda.HalfTensor),
    )
    assert [(t.is_cuda, t.dtype, t.shape) for t in made] == [
        (True, torch.int64, (1, 2)),
        (True, torch.float32, (2, 3)),
        (True, torch.float16, (1,)),
    ]
    assert [isinstance(t, torch.cuda.FloatTensor) for t in made] == [False, True, False]
    torch.set_default_tensor_type(torch.cuda.DoubleTensor)
    try:
        assert torch.ones(1).type() == "torch.cuda.DoubleTensor"
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).type() == "torch.FloatTensor"


def test_bare_storages(gpu):
    storage = torch.UntypedStorage([1, 2], device=gpu)
    assert (storage.resize_(8).device, storage.nbytes(), storage.cpu().tolist()[:2]) == (gpu, 8, [1, 2])
    assert torch.UntypedStorage(3, device=gpu).resize_(0).nbytes() == 0


def test_data_parallel_gives_the_gradients_of_one_device():
    torch.manual_seed(0)
    model, rows = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(8, 3)
    expected = torch.autograd.grad(model(rows).square().sum(), list(model.parameters()))
    seen = set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.device.index))
    nn.DataParallel(model.cuda())(rows).square().sum().backward()
    assert seen == set(range(min(torch.cuda.device_count(), 8)))
    torch.testing.assert_close([weight.grad.cpu() for weight in model.parameters()], list(expected))


def test_softmax_widens_half_precision_under_autocast(gpu):
    values = torch.randn(2, 5, device=gpu, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cuda"):
        result = values.log_softmax(1)
    result[:, 0].sum().backward()
    wide = values.detach().cpu().float().requires_grad_()
    wide.log_softmax(1)[:, 0].sum().backward()
    assert result.dtype == torch.float32
    torch.testing.assert_close(values.grad.cpu(), wide.grad.half())


@pytest.mark.filterwarnings("ignore")
def test_torchscript_goes_on_working_once_it_optimises(gpu):
    from torch.jit._trace import trace

    values = torch.arange(4.0, device=gpu)
    traced = trace(lambda x: (x * 2 + 1).relu(), values)
    assert [traced(values).tolist() for _ in range(4)] == [[1, 3, 5, 7]] * 4


def test_a_save_waits_for_a_side_stream(gpu):
    side, values = torch.cuda.Stream(gpu), torch.zeros(4 * MIB, device=gpu)
    side.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        values += 1
        ferry.save(values, "now.pt")
        torch.cuda._sleep(10**8)
        values += 1
        later = ferry.save_async(values, "later.pt")
    later.result()
    assert [torch.load(name, "cpu").unique().tolist() for name in ("now.pt", "later.pt")] == [[1], [2]]


def test_a_load_on_a_side_stream_is_ready_for_any_stream(gpu):
    torch.save(expected := torch.arange(10 * MIB, dtype=torch.int32), "a.pt")
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        torch.cuda._sleep(10**8)
        loaded = ferry.load("a.pt", gpu)
    assert torch.equal(loaded.cpu(), expected)


def test_lightning_resumes_through_our_plugin(gpu):
    import lightning.pytorch as pl

    from tensorferry.lightning import FerryIO

    def fit(epochs, resume=None):
        model = fine_tune(pl)()
        trainer = pl.Trainer(
            accelerator="gpu",
            devices=[gpu.index],
            max_epochs=epochs,
            plugins=FerryIO(background=True),
            **QUIET,
        )
        with warnings.catch_warnings(action="ignore"), torch.cuda.device(0):
            trainer.fit(model, batches(), ckpt_path=resume)
        return model, trainer.checkpoint_callback.best_model_path

    _, path = fit(2)
    assert str(gpu) in {row.device for row in ferry.inspect(path).tensors}
    assert_same(weights(fit(4, path)[0]), weights(fit(4)[0]))


def test_libtorch(is_simulated):
    """The program is tests/libtorch/cuda_test.cpp, which `make test` and `make test-gpu` build."""
    folder = os.path.dirname(os.environ["FERRY_LIBTORCH_TESTS"])
    command = [os.path.join(folder, "ferry_cuda_test"), *(["--simulate"] if is_simulated else [])]
    gpu = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    saved = torch.load("trained.pt", "cpu")["state_dict"]
    assert {row.device for row in ferry.inspect("trained.pt").tensors} == {gpu}
    torch.testing.assert_close(saved["weight"], torch.full([1, 1], 2.0), atol=1e-3, rtol=0)
