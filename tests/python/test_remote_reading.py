"""Reading over HTTP and from the hub, with the real clients and servers that misbehave."""

import email.utils
import gc
import io
import itertools
import json
import os
import pathlib
import random
import signal
import socket
import threading
import time

import fsspec
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint
import werkzeug

import tensorferry as ferry
from support import assert_same
from support.servers import serve_files, serving, serving_files, serving_hub
from tensorferry._io.remote import requests, web

MIB = 2**20


def weights(count=3, size=4000, value=None):
    return {f"w{i}": torch.full([size // 4], float(i if value is None else value)) for i in range(count)}


def saved(state, kind="pt"):
    if kind == "safetensors":
        return safetensors.torch.save(state)
    torch.save(state, buffer := io.BytesIO(), _use_new_zipfile_serialization=kind != "legacy")
    return buffer.getvalue()


def shards(value):
    files = {
        f"model-{i}.safetensors": saved({f"w{i}": torch.full([999], value)}, "safetensors") for i in (0, 1)
    }
    index = {"weight_map": {f"w{i}": f"model-{i}.safetensors" for i in (0, 1)}}
    return {**files, "model.safetensors.index.json": json.dumps(index).encode()}


def at_request(number, action):
    """Returns a `before` that calls `action` at one request."""
    count = itertools.count(1)
    return lambda request: action(request) if next(count) == number else None


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)


@pytest.fixture(scope="module")
def _server():
    files = {}
    with serving_files(files) as (address, traffic):
        yield files, address, traffic


@pytest.fixture
def site(_server):
    files, _, traffic = _server
    files.clear()
    files["a.pt"] = saved(weights())
    traffic.reset()
    return _server


@pytest.mark.parametrize("cache", ["", "simplecache::", "filecache::"])
@pytest.mark.parametrize("status", [400, 401, 403, 404, 410, 429, 500, 502, 503])
def test_only_a_missing_file_is_not_found(site, cache, status):
    _, address, traffic = site
    traffic.before = lambda _: werkzeug.Response(status=status)
    with pytest.raises(OSError, match=f"{address}/a.pt") as raised:
        ferry.load(f"{cache}{address}/a.pt")
    expected = {404: FileNotFoundError, 410: FileNotFoundError, 401: PermissionError, 403: PermissionError}
    assert type(raised.value) is expected.get(status, OSError)
    if not cache:
        assert len(traffic.requests) == (requests.ATTEMPTS if status >= 429 else 1)


@pytest.mark.parametrize("start", ["http", "simplecache::http", "webhdfs"])
def test_a_server_that_is_down_is_no_missing_file(start):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match="out of reach") as raised:
            ferry.load(f"{start}://127.0.0.1:{closed.getsockname()[1]}/a.pt")
    assert not isinstance(raised.value, FileNotFoundError)


def test_a_redirect_loop_is_no_missing_file(site):
    _, address, traffic = site
    traffic.before = lambda request: werkzeug.utils.redirect(request.path)
    with pytest.raises(OSError, match="TooManyRedirects") as raised:
        ferry.load(f"{address}/a.pt")
    assert type(raised.value) is OSError


@pytest.mark.parametrize("fault", ["503", "429", "short", "elsewhere"])
def test_a_passing_failure_of_any_request_is_overcome(site, fault):
    files, address, traffic = site

    def fail(request):
        if fault.isdigit():
            return werkzeug.Response(status=int(fault))
        start, end = request.range.ranges[0]
        start += fault == "elsewhere"
        headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(files['a.pt'])}"}
        return werkzeug.Response(files["a.pt"][start : end - 1 + 2 * (fault == "elsewhere")], 206, headers)

    ferry.load(f"{address}/a.pt")
    for number in range(1 if fault.isdigit() else 2, len(traffic.requests) + 1):
        traffic.before = at_request(number, fail)
        assert_same(ferry.load(f"{address}/a.pt"), weights())


def test_a_silent_server_is_asked_again(site, monkeypatch):
    _, address, traffic = site
    monkeypatch.setattr(web, "STALL_SECONDS", 0.5)
    loaded = threading.Event()
    traffic.before = at_request(2, lambda _: loaded.wait(60) and None)
    try:
        assert_same(ferry.load(f"{address}/a.pt"), weights())
    finally:
        loaded.set()


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(site, form):
    _, address, traffic = site
    times = []

    def before(_):
        times.append(time.time())
        when = "1" if form == "seconds" else email.utils.formatdate(times[0] + 2, usegmt=True)
        return len(times) == 1 and werkzeug.Response(status=429, headers={"Retry-After": when})

    traffic.before = before
    ferry.inspect(f"{address}/a.pt")
    assert times[1] - times[0] >= 1
    traffic.before = lambda _: werkzeug.Response(status=503, headers={"Retry-After": "3600"})
    with pytest.raises(OSError, match="in 3600 s"):
        ferry.inspect(f"{address}/a.pt")


def test_retries_leave_the_users_random_numbers_alone(site):
    _, address, traffic = site
    traffic.before = at_request(1, lambda _: werkzeug.Response(status=503))
    state = random.getstate()
    ferry.inspect(f"{address}/a.pt")
    assert random.getstate() == state


@pytest.mark.parametrize("login", ["in the URL", "in a header"])
def test_a_redirect_is_followed_once_and_again_when_it_expires(site, login, monkeypatch):
    _, cdn, cdn_traffic = site
    signature, logins = [1], []

    @werkzeug.Request.application
    def origin(request):
        assert request.authorization
        return werkzeug.utils.redirect(f"{cdn}/a.pt?signature={signature[0]}")

    def check(request):
        logins.append(request.authorization)
        return request.args["signature"] != str(signature[0]) and werkzeug.Response(status=403)

    with serving(origin) as (address, traffic):
        if login == "in a header":
            monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"Authorization": "Bearer testing"}})
        url = (
            f"{address}/a.pt" if login == "in a header" else f"{address}/a.pt".replace("//", "//me:testing@")
        )
        cdn_traffic.before = check
        checkpoint = ferry.open(url)
        assert (len(traffic.requests), len(cdn_traffic.requests) > 1) == (1, True)
        signature[0] = 2
        assert not checkpoint.verify().damage
        assert (len(traffic.requests), any(logins)) == (2, False)


@pytest.mark.parametrize("change", ["replaced", "replaced and restored", "removed"])
def test_every_range_is_of_one_version(site, change):
    files, address, traffic = site
    old, new = (saved(weights(value=value), "safetensors") for value in (0, 1))

    def act(request):
        other = {} if change == "removed" else {"b": new}
        if change != "replaced and restored":
            files.clear()
            files.update(other)
        return serve_files(other, request)

    files["b"] = old
    traffic.before = at_request(2, act)
    with pytest.raises(ferry.Error, match=f"{address}/b was replaced or removed"):
        ferry.load(f"{address}/b")


@pytest.mark.parametrize("call", ["load", "save"])
def test_ctrl_c_works_while_a_server_stalls(site, call):
    files, address, traffic = site
    files["a.pt"] = saved(weights(4, 4 * MIB))
    checkpoint, first, resumed, answered = (
        ferry.open(f"{address}/a.pt"),
        threading.Lock(),
        threading.Event(),
        [],
    )

    def stall(request):
        start, end = request.range.ranges[0]
        if end - start > MIB:
            if first.acquire(blocking=False):
                os.kill(os.getpid(), signal.SIGINT)
            answered.append(resumed.wait(60))

    traffic.before = stall
    try:
        with pytest.raises(KeyboardInterrupt):
            ferry.load(f"{address}/a.pt") if call == "load" else checkpoint.save("out.pt")
        assert not answered
    finally:
        traffic.before = None
        resumed.set()


@pytest.mark.parametrize("kind", ["pt", "safetensors", "legacy"])
@pytest.mark.parametrize("size", [20_000, 100_000])
def test_little_more_than_the_needed_bytes_is_fetched(site, kind, size):
    files, address, traffic = site
    state = weights(40, size)
    files["b"], url = saved(state, kind), f"{address}/b"
    module = torch.nn.ParameterDict({key: torch.zeros_like(value) for key, value in state.items()})
    calls = {
        "load": (40, lambda: ferry.load(url)),
        "every other": (20, lambda: ferry.load(url, keep=list(state)[::2])),
        "load_into": (40, lambda: ferry.load_into(module, url)),
        "save": (40, lambda: ferry.open(url).save("out.pt")),
    }
    for name, (tensors, call) in calls.items():
        traffic.reset()
        call()
        assert traffic.served <= 1.1 * tensors * size, name
        assert tensors < 40 or kind == "legacy" or len(traffic.requests) < 12, name
    assert_same(dict(module.state_dict()), dict(sorted(state.items())), layout=False)
    assert not ferry.open("out.pt").diff(io.BytesIO(files["b"])).changes


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(torch.t, id="transposed"),
        pytest.param(lambda weight: weight[:, :900], id="columns"),
        pytest.param(lambda weight: weight[100:], id="rows"),
        pytest.param(lambda weight: weight.view(20, -1).t(), id="long rows"),
    ],
)
def test_a_view_is_fetched_once_though_it_is_verified_and_then_rearranged(site, view):
    files, address, traffic = site
    state = {"w": view(torch.rand(1200, 1200))}
    files["b"], url = saved(state), f"{address}/b"
    for call in (
        lambda: ferry.open(url).save("a.safetensors"),
        lambda: ferry.open(url).diff("a.safetensors"),
    ):
        traffic.reset()
        call()
        assert traffic.served < 1.1 * len(files["b"])
        assert len(traffic.requests) < 15
    assert_same(safetensors.torch.load_file("a.safetensors"), state, layout=False)


def test_threads_share_what_they_fetch_of_a_transposed_tensor_without_a_checksum(site):
    files, address, traffic = site
    files["b"] = saved(state := {"w": torch.rand(1800, 1800).t()}, "legacy")
    ferry.open(f"{address}/b").save("a.safetensors")
    assert traffic.served < 1.1 * len(files["b"])
    assert safetensors.torch.load_file("a.safetensors")["w"].equal(state["w"])


def test_pytorchs_unpickler_gets_a_verified_copy_of_a_url(site):
    files, address, traffic = site
    options = {"weights_only": False, "errors": "replace", "mmap": True}
    assert_same(ferry.load(f"{address}/a.pt", **options), weights())
    assert traffic.served <= len(files["a.pt"]) + 512
    pathlib.Path("a.pt").write_bytes(files["a.pt"])
    assert_same(ferry.load(f"file://{os.getcwd()}/a.pt", **options), weights())
    files["a.pt"] = files["a.pt"].replace(torch.ones(9).numpy().tobytes(), bytes(36), 1)
    with pytest.raises(ferry.DamagedFileError, match=f"{address}/a.pt is damaged"):
        ferry.load(f"{address}/a.pt", **options)


def test_load_into_keeps_a_large_file_on_disk_between_its_two_passes(site):
    files, address, traffic = site
    files["b"] = saved({"weight": (weight := torch.rand(2500, 2500))})
    ferry.load_into(module := torch.nn.Linear(2500, 2500, bias=False, device="meta"), f"{address}/b")
    assert traffic.served < 1.01 * len(files["b"])
    assert module.weight.equal(weight)


@pytest.mark.parametrize(
    "name", ["", "/", "/model.safetensors.index.json", "/model.safetensors.index.json?s=1"]
)
def test_shards_load_over_http(site, name):
    files, address, traffic = site
    files.update({f"my model/{key}": data for key, data in shards(1.0).items()})
    traffic.before = lambda request: "?" in name and "s" not in request.args and werkzeug.Response(status=403)
    url = f"{address}/my%20model{name}"
    assert_same(ferry.load(url), weights(2, 3996, 1), layout=False)
    del files["my model/model-1.safetensors"]
    with pytest.raises(ferry.DamagedFileError, match=r"model-1\.safetensors is missing"):
        ferry.load(url)


def test_an_outage_of_one_file_fails_its_whole_folder(site):
    files, address, traffic = site
    files.update({"run/a.pt": files["a.pt"], "run/b.pt": files["a.pt"]})
    assert ferry.load(f"{address}/run").keys() == {"a.pt", "b.pt"}
    traffic.before = lambda request: "b.pt" in request.path and werkzeug.Response(status=503)
    with pytest.raises(OSError, match=r"run/b\.pt.*503"):
        ferry.load(f"{address}/run")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_loads_over_http(site):
    files, address, traffic = site
    torch.distributed.checkpoint.save(state := weights(5, 100_000), checkpoint_id="step", no_dist=True)
    files.update({str(path): path.read_bytes() for path in pathlib.Path("step").iterdir()})
    assert_same(ferry.load(f"{address}/step"), state, layout=False)
    assert traffic.served < 1.1 * 500_000


def test_an_index_cannot_name_a_url(site):
    _, address, traffic = site
    pathlib.Path("a.index.json").write_text(json.dumps({"weight_map": {"w0": f"{address}/a.pt"}}))
    with pytest.raises(ferry.Error, match="URL"):
        ferry.load("a.index.json")
    assert not traffic.requests


@pytest.mark.parametrize("cache", ["simplecache", "filecache", "blockcache"])
def test_a_cache_spares_the_second_download_and_notices_another_size(site, cache, monkeypatch):
    files, address, traffic = site
    monkeypatch.setitem(fsspec.config.conf, cache, {"cache_storage": os.path.abspath("cache")})
    url = f"{cache}::{address}/a.pt"
    assert_same(ferry.load(url), weights())
    traffic.reset()
    assert_same(ferry.load(url), weights())
    assert traffic.served == 0
    files["a.pt"] = saved(weights(4))
    for _ in range(2):
        gc.collect()  # A block cache records its blocks when the last stream closes.
        assert_same(ferry.load(url), weights(4))


@pytest.fixture
def hub(site):
    files, cdn, cdn_traffic = site
    commits = []

    def push(content):
        files.update({f"{len(commits)}/{name}": data for name, data in content.items()})
        commits.append(content)

    with serving_hub(commits, cdn) as (_, traffic):
        yield push, traffic, cdn_traffic


def test_the_hub_is_asked_once_for_each_file_and_only_headers_are_read(hub):
    push, traffic, cdn_traffic = hub
    push({"model.safetensors": saved(state := weights(3, 3 * MIB), "safetensors")})
    logins = []
    cdn_traffic.before = lambda request: logins.append(request.authorization)
    ferry.open("hf://me/net").device_report()
    assert cdn_traffic.served < 1000
    traffic.reset()
    assert_same(ferry.load("hf://me/net/model.safetensors"), state, layout=False)
    assert cdn_traffic.served < 1.01 * 9 * MIB
    assert (sum("/resolve/" in request for request in traffic.requests), any(logins)) == (1, False)


def test_all_shards_come_from_one_commit(hub):
    push, _, cdn_traffic = hub
    push(shards(0.0))
    cdn_traffic.before = at_request(1, lambda _: push(shards(1.0)))
    assert_same(ferry.load("hf://me/net"), weights(2, 3996, 0), layout=False)
    assert_same(ferry.load("hf://me/net"), weights(2, 3996, 1), layout=False)


def test_the_hubs_refusals_and_outages_are_no_missing_files(hub):
    push, traffic, _ = hub
    push({"a.pt": saved(weights())})
    with pytest.raises(FileNotFoundError, match=r"hf://me/net/b\.pt"):
        ferry.load("hf://me/net/b.pt")
    with pytest.raises(PermissionError, match="hf://me/private"):
        ferry.load("hf://me/private/a.pt")
    traffic.before = at_request(1, lambda _: werkzeug.Response(status=503))
    assert_same(ferry.load("hf://me/net/a.pt"), weights())
    traffic.before = lambda _: werkzeug.Response(status=503)
    with pytest.raises(OSError, match="busy") as raised:
        ferry.load("hf://me/net/a.pt")
    assert type(raised.value) is OSError


def test_a_file_url_may_have_a_name_that_is_not_utf_8():
    name = os.fsdecode(b"caf\xe9.pt")
    ferry.save(weights(), f"file://{os.getcwd()}/{name}")
    assert os.listdir() == [name]
    assert_same(ferry.load(f"file://{os.getcwd()}/{name}"), weights())
