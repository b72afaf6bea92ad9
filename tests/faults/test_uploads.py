"""Whichever request of an upload fails, readers get the whole old checkpoint or the whole new one.

A killed writer sends no more requests, so what the server holds before each one is what a kill would leave.
"""

import contextlib
import io
import itertools
import json
import uuid

import fsspec
import pytest
import torch
import werkzeug

import tensorferry as ferry
from support.servers import serving_hdfs, serving_s3
from tensorferry._io.remote import requests

OLD, NEW = 1.0, 2.0


def saved(value):
    torch.save({"a": torch.full([9], value), "b": torch.full([9], value)}, buffer := io.BytesIO())
    return buffer.getvalue()


def value_of(*files):
    state = {key: tensor for data in files for key, tensor in torch.load(io.BytesIO(data)).items()}
    assert state.keys() == {"a", "b"}
    (value,) = torch.cat(list(state.values())).unique().tolist()
    return value


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(requests, "FIRST_PAUSE_SECONDS", 0)


class Target:
    """A URL whose server's files can be seen without a request."""

    def __init__(self, url, traffic, files, **options):
        self.url, self.traffic, self.files, self.options = url, traffic, files, options

    def save(self, value):
        ferry.open(io.BytesIO(saved(value))).save(self.url, **self.options)

    def value(self):
        files = {name.rpartition("/")[2]: data for name, data in self.files().items()}
        if not self.options:
            return value_of(files.get("a.pt") or files["a.pt.ferry-old"])
        shards = json.loads(files["pytorch_model.bin.index.json"])["weight_map"].values()
        return value_of(*(files[name] for name in shards))

    def is_tidy(self):
        return len(self.files()) == (3 if self.options else 1)


@pytest.fixture(scope="module")
def s3():
    with serving_s3() as traffic:
        fsspec.config.conf["s3"]["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
        yield traffic


UNCACHED = ["hdfs", "hdfs gateway", "s3", "shards on s3"]


@pytest.fixture(params=UNCACHED)
def target(request):
    cache = "simplecache::" if "cached" in request.param else ""
    if "hdfs" in request.param:
        files = {}
        with serving_hdfs(files, can_overwrite="gateway" not in request.param) as (address, traffic):
            yield Target(f"{cache}{address}/run/a.pt", traffic, files.copy)
        return
    import moto.s3.models

    traffic, bucket = request.getfixturevalue("s3"), f"b{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(bucket)
    keys = moto.s3.models.s3_backends["123456789012"]["aws"].buckets[bucket].keys
    name, options = ("model", {"max_shard_size": 40}) if "shards" in request.param else ("a.pt", {})
    yield Target(f"{cache}s3://{bucket}/{name}", traffic, lambda: {k: keys[k].value for k in keys}, **options)
    traffic.reset()


def at_every_request(target, fault):
    """Yields the error of a save, or None, with the fault at its first request, its second, and so on."""
    target.traffic.reset()
    for step in itertools.count(1):
        if step == 1 or target.value() != OLD:
            target.save(OLD)
        count, hit, error = itertools.count(1), [], None

        def before(request, step=step, count=count, hit=hit):
            # A sharded save also asks about each name, which tests/python covers as any other read.
            if (not target.options or request.method not in ("GET", "HEAD")) and next(count) == step:
                hit.append(request)
                return fault(request)

        target.traffic.before = before
        try:
            target.save(NEW)
        except OSError as raised:
            error = raised
        target.traffic.reset()
        if not hit:
            assert step > 1
            return
        yield error


def refusal(status):
    return werkzeug.Response(f"<Error><Code>{status}</Code></Error>", status)


@pytest.mark.parametrize("target", [*UNCACHED, "cached hdfs gateway", "cached s3"], indirect=True)
def test_a_kill_leaves_the_old_or_the_new(target, request):
    target.save(OLD)
    assert ferry.load(target.url)["a"][0] == OLD
    seen = []
    target.traffic.before = lambda _: seen.append(target.files())
    target.save(NEW)
    target.traffic.reset()
    assert (target.value(), target.is_tidy(), ferry.load(target.url)["a"][0]) == (NEW, True, NEW)
    values = [Target(target.url, None, files.copy, **target.options).value() for files in seen]
    assert values == sorted(values)
    assert values[0] == OLD
    if "gateway" not in request.node.name and not target.options:
        assert all(any(name.endswith("a.pt") for name in files) for files in seen)


@pytest.mark.filterwarnings("ignore:.*could not be removed")
def test_a_refused_request_is_an_error_or_changes_nothing(target):
    for error in at_every_request(target, lambda _: refusal(403)):
        assert not isinstance(error, FileNotFoundError)
        assert target.value() == NEW or error
        if not target.options:
            assert ferry.load(target.url)["a"][0] == target.value()
            assert not [name for name in target.files() if name.endswith(".tmp")]


@pytest.mark.filterwarnings("ignore:.*could not be removed")
@pytest.mark.parametrize(
    ("target", "takes_effect"),
    [("hdfs gateway", False), ("hdfs gateway", True), ("s3", False), ("shards on s3", True)],
    indirect=["target"],
)
def test_a_passing_failure_is_overcome(target, takes_effect):
    def fail(request):
        if takes_effect:  # Only the answer is lost.
            werkzeug.test.run_wsgi_app(target.traffic.app, request.environ, buffered=True)
            request.get_data = lambda: b""
        return refusal(503)

    for error in at_every_request(target, fail):
        assert (error, target.value()) == (None, NEW)


def test_pytorchs_own_writer_starts_again_too():
    files = {"/a.pt": saved(OLD)}
    with serving_hdfs(files, can_overwrite=False) as (address, traffic):
        appends = itertools.count()
        traffic.before = lambda request: request.method == "POST" and next(appends) == 1 and refusal(503)
        ferry.save({"a": torch.ones(2**21)}, f"{address}/a.pt", _use_new_zipfile_serialization=False)
    assert list(files) == ["/a.pt"]
    assert torch.load(io.BytesIO(files["/a.pt"]), weights_only=False)["a"].equal(torch.ones(2**21))


def test_a_save_that_died_between_two_renames_is_no_missing_file():
    files = {"/a.pt.ferry-old": saved(OLD), "/a.pt.ferry-0.tmp": saved(NEW)}
    with serving_hdfs(files, can_overwrite=False) as (address, _):
        with pytest.raises(ferry.Error, match="a save died") as raised:
            ferry.load(f"{address}/a.pt")
        assert ferry.load(raised.value.remedy.split()[-1])["a"][0] == OLD
        ferry.save(3, f"{address}/a.pt")
        assert "/a.pt.ferry-old" not in files


@pytest.mark.parametrize("size", [2**20, 10**12, 5 * 2**40])
def test_the_parts_of_any_size_of_file_fit_s3s_limit(s3, monkeypatch, size):
    class Planned(BaseException):
        pass

    def stop(stream, data):
        raise Planned(stream.blocksize)

    monkeypatch.setattr("s3fs.core.S3File.write", stop)
    # Safetensors holds every element of an expanded tensor, so this file is that large.
    with pytest.raises(Planned) as planned, contextlib.suppress(UserWarning):
        ferry.save({"w": torch.zeros(1, dtype=torch.uint8).expand(size)}, "s3://bucket/a.safetensors")
    (part,) = planned.value.args
    assert size / 10_000 < part <= max(size / 8000, fsspec.filesystem("s3").default_block_size)
