"""URLs, against moto's S3 server and an HTTP server on loopback."""

import gc
import io
import os
import re
import traceback
import uuid
import zipfile
from pathlib import Path

import fsspec
import pytest
import safetensors.torch
import torch
import werkzeug
from torch import nn

import tensorferry as ferry
from support import FIXTURES, assert_same
from support.processes import run_python
from support.servers import serving, serving_s3

MIB = 2**20


def weights(count=3, size=1000, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {f"w{i}": torch.rand(size // 4, generator=generator) for i in range(count)}


def stock_bytes(state, suffix=".pt"):
    if suffix == ".safetensors":
        return safetensors.torch.save(state)
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def put(url, data):
    system, path = fsspec.url_to_fs(url)
    system.pipe_file(path, data)
    return url


def get(url):
    system, path = fsspec.url_to_fs(url)
    return system.cat_file(path)


def names_in(url):
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return sorted(os.path.basename(name) for name in system.find(path))


def pending_uploads(bucket):
    system, name = fsspec.url_to_fs(bucket)
    return system.list_multipart_uploads(name)


@pytest.fixture(scope="module")
def _s3_server():
    with serving_s3() as traffic:
        yield traffic


@pytest.fixture
def traffic(_s3_server):
    _s3_server.reset()
    yield _s3_server
    _s3_server.reset()


@pytest.fixture
def bucket(traffic):
    url = f"s3://b{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(url)
    return url


@pytest.fixture
def small_parts(bucket, monkeypatch):
    """The least that S3 allows."""
    monkeypatch.setitem(fsspec.config.conf["s3"], "default_block_size", 5 * MIB)


@pytest.fixture(params=["s3", "memory", "file", "local"])
def folder(request, tmp_path):
    """memory:// renames by copying, and local:// by a rename of its own."""
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return f"{request.param}://{tmp_path}"


@pytest.fixture(params=["ranges", "no ranges", "no length"])
def web(request):
    """Serves the working folder."""

    @werkzeug.Request.application
    def app(asked):
        if not (path := Path(asked.path[1:])).is_file():
            return werkzeug.Response(status=404)
        data = path.read_bytes()
        response = werkzeug.Response(iter([data]) if request.param == "no length" else data)
        if request.param == "ranges":
            response.make_conditional(asked, accept_ranges=True, complete_length=len(data))
        return response

    with serving(app) as (address, traffic):
        yield address, traffic, request.param


@pytest.mark.parametrize("name", ["a.pt", "epoch=1 [best] é.ckpt"])
def test_every_call_takes_a_url(folder, name):
    url, model, other = f"{folder}/{name}", nn.Linear(3, 2), nn.Linear(3, 2)
    ferry.save(weights(), url)
    assert_same(torch.load(io.BytesIO(get(url))), weights())
    future = ferry.save_async(model.state_dict(), url)
    assert_same(ferry.load(url), model.state_dict())  # It waits for the save.
    future.result()
    ferry.load_into(other, url)
    assert_same(other.state_dict(), model.state_dict())
    assert [entry.path for entry in ferry.inspect(url)] == ["weight", "bias"]
    assert names_in(folder) == [name]


def test_safetensors_both_ways(folder):
    ferry.save(weights(), url := f"{folder}/a.safetensors")
    assert_same(dict(sorted(safetensors.torch.load(get(url)).items())), weights(), layout=False)
    put(url, stock_bytes(weights(seed=1), ".safetensors"))
    assert_same(ferry.load(url), weights(seed=1), layout=False)


def test_old_formats_and_mmap_load_as_they_do_from_disk(bucket):
    path = FIXTURES / "t11_training_cuda3.pth.tar"
    url = put(f"{bucket}/old.pt", path.read_bytes())
    assert_same(ferry.load(url, "cpu", mmap=True), ferry.load(path, "cpu"))


def test_a_cache_can_be_chained(bucket):
    url = put(f"{bucket}/a.pt", stock_bytes(weights()))
    assert_same(ferry.load(f"simplecache::{url}"), weights())


def test_a_path_class_brings_its_own_options(tmp_path):
    class Located:
        storage_options = {"auto_mkdir": True}  # noqa: RUF012

        def __str__(self):
            return f"local://{tmp_path}/new/a.pt"

    ferry.save(weights(), Located())
    assert_same(torch.load("new/a.pt"), weights())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
@pytest.mark.parametrize(("count", "size"), [(4, 4 * MIB), (64, MIB // 4), (2000, 8192)])
def test_only_what_is_needed_is_fetched(bucket, traffic, suffix, count, size):
    state = weights(count, size)
    url = put(f"{bucket}/a{suffix}", data := stock_bytes(state, suffix))

    def within(most_bytes, most_requests, call):
        traffic.reset()
        result = call()
        assert traffic.served <= most_bytes
        assert len(traffic.requests) <= most_requests
        return result

    index = 4096 + 200 * count
    assert len(list(within(index, 8, lambda: ferry.inspect(url)))) == count
    part = within(index + size, 10, lambda: ferry.load(url, keep="w2"))
    assert_same(part, {"w2": state["w2"]}, layout=False)
    whole = within(index + len(data), 16, lambda: ferry.load(url))
    assert all(torch.equal(whole[key], state[key]) for key in state)


@pytest.mark.parametrize("padding", [0, 400, 5000])
def test_records_are_found_behind_headers_of_any_length(padding):
    state = weights() | {"empty": torch.zeros(0), "large": torch.rand(MIB)}
    with zipfile.ZipFile(io.BytesIO(stock_bytes(state))) as plain, zipfile.ZipFile("a.pt", "w") as padded:
        for name in plain.namelist():
            entry = zipfile.ZipInfo(name)
            entry.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
            padded.writestr(entry, plain.read(name))
    assert_same(ferry.load(put("memory://padded.pt", Path("a.pt").read_bytes())), torch.load("a.pt"))


@pytest.mark.usefixtures("small_parts")
def test_a_large_file_is_uploaded_in_parts(bucket, traffic):
    ferry.save(state := weights(3, 6 * MIB), url := f"{bucket}/a.pt")
    assert sum("partNumber" in request for request in traffic.requests) > 1
    assert_same(torch.load(io.BytesIO(get(url))), state)
    assert not pending_uploads(bucket)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize(
    ("size", "step"),
    [
        (100, r"PUT .*a.pt"),
        (6 * MIB, r"POST .*uploads"),
        (6 * MIB, r"PUT .*partNumber=2"),
        (6 * MIB, r"POST .*uploadId"),
    ],
)
def test_a_refused_upload_leaves_the_old_object(bucket, traffic, size, step):
    url = put(f"{bucket}/a.pt", b"old")
    refusal = werkzeug.Response("<Error><Code>AccessDenied</Code><Message>No</Message></Error>", 403)
    traffic.before = lambda request: re.match(step, f"{request.method} {request.full_path}") and refusal
    with pytest.raises(PermissionError, match=f"(?s){url}.*credentials"):
        ferry.save(weights(3, size), url)
    traffic.reset()
    gc.collect()
    assert get(url) == b"old"
    assert not pending_uploads(bucket)


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("protocol", ["s3", "memory", "local"])
@pytest.mark.parametrize("after", [0, 8 * MIB])
def test_an_interrupted_upload_leaves_the_old_file(bucket, tmp_path, monkeypatch, protocol, after):
    folder = bucket if protocol == "s3" else f"{protocol}://{tmp_path}"
    url = put(f"{folder}/a.pt", b"old")
    system = type(fsspec.filesystem(protocol))
    real_open = system.open

    def open_to_be_interrupted(*arguments, **options):
        stream = real_open(*arguments, **options)
        real_write = stream.write

        def write(data):
            real_write(data)
            if stream.tell() > after:
                raise KeyboardInterrupt

        stream.write = write
        return stream

    with monkeypatch.context() as patch:
        patch.setattr(system, "open", open_to_be_interrupted)
        with pytest.raises(KeyboardInterrupt):
            ferry.save(weights(3, 4 * MIB), url)
    gc.collect()
    assert get(url) == b"old"
    assert names_in(folder) == ["a.pt"]
    assert not pending_uploads(bucket)


def test_a_background_upload_finishes_at_exit(bucket):
    run_python(f"""
        import torch, tensorferry as ferry
        ferry.save_async(torch.arange(2**20), "{bucket}/a.pt")
    """)
    assert_same(ferry.load(f"{bucket}/a.pt"), torch.arange(2**20))


def test_what_is_missing_is_named(bucket):
    for url in (f"{bucket}/none.pt", f"{bucket}-none/a.pt", "memory://none/a.pt"):
        for read in (ferry.load, ferry.inspect):
            with pytest.raises(FileNotFoundError, match=url):
                read(url)
    url = f"{bucket}-none/a.pt"
    with pytest.raises(FileNotFoundError, match=f"(?s){url}.*bucket"):
        ferry.save(weights(), url)
    with pytest.raises(FileNotFoundError, match=url):
        ferry.save_async(weights(), url).result()
    put(f"{bucket}/run/a.pt", b"x")
    with pytest.raises(ferry.DamagedFileError, match=f"{bucket}/run/a.pt is truncated"):
        ferry.load(f"{bucket}/run")  # A folder opens as it does on a disk.
    with pytest.raises(ferry.Error, match=r"s33://b/a\.pt"):
        ferry.save_async(weights(), "s33://b/a.pt")


def test_damage_is_named(bucket):
    data = stock_bytes(weights())
    at = data.index(weights()["w1"].numpy().tobytes())
    header = data.rindex(b"PK\3\4", 0, at)
    for damaged in (data[: len(data) // 2], *(data[:i] + bytes(4) + data[i + 4 :] for i in (at, header))):
        url = put(f"{bucket}/a.pt", damaged)
        with pytest.raises(ferry.DamagedFileError, match=url):
            ferry.load(url)
    with pytest.raises(ferry.Error, match=f"{url}.*empty"):
        ferry.load(put(url, b""))


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_an_object_replaced_during_a_load_is_never_mixed(bucket, traffic, suffix):
    url = put(f"{bucket}/a{suffix}", stock_bytes(weights(3, MIB), suffix))
    traffic.reset()
    ferry.load(url)
    last = sum(request.startswith("GET") for request in traffic.requests)
    traffic.reset()

    def replace_before_the_last_range(request):
        if request.method == "GET" and sum(r.startswith("GET") for r in traffic.requests) == last - 1:
            traffic.before = None
            put(url, stock_bytes(weights(3, MIB, seed=1), suffix))

    traffic.before = replace_before_the_last_range
    with pytest.raises(ferry.Error, match=f"{url} was replaced"):
        ferry.load(url)


def test_http(web):
    address, traffic, kind = web
    torch.save(state := weights(8, MIB), "a.pt")
    assert_same(ferry.load(f"{address}/a.pt?signature=1", keep="w3"), {"w3": state["w3"]})
    if kind != "no length":
        assert traffic.served < (1.5 if kind == "ranges" else 8.5) * MIB
    with pytest.raises(OSError, match=f"Cannot write {address}/a.pt.*not support"):
        ferry.save(state, f"{address}/a.pt")


def test_errors_hold_no_secrets(web):
    address, traffic, _ = web
    url = address.replace("://", "://user:hunter2@") + "/a.pt?signature=hunter2"
    traffic.before = lambda request: werkzeug.Response(status=403)
    with pytest.raises(OSError, match=f"{address}/a.pt.*403") as refused:
        ferry.load(url)
    traffic.reset()
    Path("a.pt").write_bytes(stock_bytes(weights())[:500])
    with pytest.raises(ferry.DamagedFileError, match=f"{address}/a.pt") as damaged:
        ferry.load(url)
    for error in (refused.value, damaged.value):
        assert "hunter2" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("background", [False, True])
def test_lightning_keeps_the_best_on_s3_and_resumes(bucket, background):
    import lightning.pytorch as lightning

    from tensorferry.lightning import FerryIO

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            self.log("score", float(self.current_epoch))
            return -self.weight

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def fit(epochs, resume=None):
        best = lightning.callbacks.ModelCheckpoint(
            f"{bucket}/run", "{epoch}", monitor="score", mode="max", save_top_k=2, save_last=True
        )
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            plugins=[FerryIO(background=background)],
            callbacks=[best],
            logger=False,
            enable_progress_bar=False,
        ).fit(Model(), [torch.zeros(1)], ckpt_path=resume)

    fit(3)
    assert names_in(bucket) == ["epoch=1.ckpt", "epoch=2.ckpt", "last.ckpt"]
    fit(4, resume=f"{bucket}/run/last.ckpt")
    assert names_in(bucket) == ["epoch=2.ckpt", "epoch=3.ckpt", "last.ckpt"]
    assert ferry.load(f"{bucket}/run/last.ckpt")["state_dict"]["weight"] == 4


def test_ferry_io_removes_only_what_it_is_told_to(folder):
    from tensorferry.lightning import FerryIO

    plugin = FerryIO()
    for name in ("a1.ckpt", "a[1].ckpt", "sharded/0.ckpt"):
        plugin.save_checkpoint(weights(), f"{folder}/new/{name}")
    for name in ("a[1].ckpt", "sharded", "none.ckpt"):
        plugin.remove_checkpoint(f"{folder}/new/{name}")
    assert names_in(folder) == ["a1.ckpt"]


def test_ferry_io_creates_no_bucket(bucket):
    from tensorferry.lightning import FerryIO

    with pytest.raises(FileNotFoundError, match=f"{bucket}-typo"):
        FerryIO().save_checkpoint(weights(), f"{bucket}-typo/run/a.ckpt")
