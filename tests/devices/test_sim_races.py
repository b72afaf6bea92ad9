"""A `non_blocking` copy that is used before it is waited for is caught, and no other is."""

import random

import pytest
import torch

import tensorferry as ferry
from tensorferry._torch import host, staging

pytestmark = pytest.mark.usefixtures("simulation")

EARLY = "used before its non_blocking copy"
OVERWRITTEN = "overwritten while a non_blocking copy"

# Older versions cannot make a storage refuse access for a while. There the values read as NaN.
refuses_access = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a later PyTorch")


@pytest.fixture
def backend(device):
    module = getattr(torch, device.type)
    with module.device(device):
        yield module
        module.synchronize()


def download(device):
    return torch.arange(4.0, device=device).to("cpu", non_blocking=True)


@refuses_access
@pytest.mark.parametrize(
    "use",
    [torch.sum, torch.Tensor.numpy, torch.Tensor.tolist, repr, lambda t: t[1:].clone(), torch.Tensor.zero_],
)
def test_a_download_is_used_too_early(device, backend, use):
    values = download(device)
    assert (values.is_pinned(), values[1:].shape) == (True, (3,))
    with pytest.raises(RuntimeError, match=f"{EARLY} from {device}"):
        use(values)
    backend.synchronize()
    assert values.tolist() == [0, 1, 2, 3]


def by_event(backend, device):
    event = backend.Event()
    event.record()
    event.synchronize()


def by_another_stream(backend, device):
    other = backend.Stream()
    other.wait_stream(backend.current_stream())
    other.synchronize()


@pytest.mark.parametrize(
    "wait",
    [
        lambda backend, device: backend.current_stream().synchronize(),
        lambda backend, device: backend.current_stream().query(),
        lambda backend, device: torch.ones(1, device=device).item(),
        lambda backend, device: torch.ones(1, device=device).cpu(),
        lambda backend, device: torch.ones(1).to(device),
        lambda backend, device: torch.ones(1, device=device).nonzero(),
        by_event,
        by_another_stream,
    ],
)
def test_each_way_to_wait(device, backend, wait):
    values = download(device)
    wait(backend, device)
    assert values.tolist() == [0, 1, 2, 3]


@refuses_access
def test_waiting_for_something_else_does_not_help(device, other_device, backend):
    earlier = backend.Event()
    earlier.record()
    values = download(device)
    earlier.synchronize()
    backend.Stream().synchronize()
    backend.synchronize(other_device)
    with pytest.raises(RuntimeError, match=EARLY):
        values.tolist()


def test_a_part_of_a_buffer_reads_as_nan_and_the_rest_is_free(device, backend):
    buffer = torch.zeros(4, pin_memory=True)
    buffer[:2].copy_(torch.ones(2, device=device), non_blocking=True)
    buffer[2:] = 5
    assert buffer.isnan().tolist() == [True, True, False, False]
    backend.synchronize()
    assert buffer.tolist() == [1, 1, 5, 5]


@pytest.mark.parametrize("then", ["waits", "copies again"])
def test_a_pinned_buffer_is_reused_too_early(device, backend, then):
    buffer = torch.zeros(4, pin_memory=True)
    buffer.to(device, non_blocking=True)
    buffer.numpy()[3] = 1
    with pytest.raises(RuntimeError, match=f"{OVERWRITTEN} to {device}"):
        backend.synchronize() if then == "waits" else buffer.to(device, non_blocking=True)


def test_another_device_does_not_wait_for_a_download(device, other_device, backend):
    with pytest.raises(RuntimeError, match="copy on another stream or device"):
        download(device).to(other_device, non_blocking=True)


def test_each_reader_of_a_buffer_has_to_be_waited_for(device, other_device, backend):
    buffer = torch.ones(4, pin_memory=True)
    buffer.to(device, non_blocking=True), buffer.to(other_device, non_blocking=True)
    backend.synchronize(other_device)
    buffer.zero_()
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        backend.synchronize(device)


def test_what_is_no_race(device, backend, monkeypatch):
    assert download(device).to(device, non_blocking=True).tolist() == [0, 1, 2, 3]
    pageable = torch.ones(4)
    uploaded = pageable.to(device, non_blocking=True)
    assert pageable.zero_().copy_(uploaded, non_blocking=True).tolist() == [1] * 4
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert download(device).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", range(10))
def test_a_copy_is_done_exactly_when_a_chain_of_waits_leads_to_it(device, backend, seed):
    choose = random.Random(seed)
    streams = [backend.Stream() for _ in range(3)]
    before = [set() for _ in streams]  # These are the copies that each stream comes after.
    buffer, done, events = torch.zeros(41, pin_memory=True), set(), []
    for step in range(40):
        index = choose.randrange(3)
        action = choose.choice(["copy", "copy", "record", "wait", "synchronize"])
        if action == "copy":
            with backend.stream(streams[index]):
                buffer[step : step + 1].copy_(torch.ones(1, device=device), non_blocking=True)
            before[index].add(step)
        elif action == "record":
            events.append((streams[index].record_event(), set(before[index])))
        elif action == "wait" and events:
            event, copies = choose.choice(events)
            streams[index].wait_event(event)
            before[index] |= copies
        elif action == "synchronize":
            streams[index].synchronize()
            done |= before[index]
        assert set((buffer == 1).nonzero().flatten().tolist()) == done


def test_our_staging_would_be_caught_if_it_did_not_wait(device, backend, monkeypatch):
    monkeypatch.setattr(staging, "STAGING_BYTES", 4096)
    torch.save(values := torch.arange(5000), "a.pt")
    assert torch.equal(ferry.load("a.pt", device).cpu(), values)
    monkeypatch.setattr(host, "synchronize", lambda device: None)
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        ferry.load("a.pt", device)
