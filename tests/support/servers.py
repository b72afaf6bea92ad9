"""Real servers on loopback, which count what they serve and fail on request."""

import contextlib
import json
import os
import re
import threading
import urllib.parse
from dataclasses import dataclass, field

import pytest
import werkzeug


@dataclass
class Traffic:
    """`before` sees each request first, and may return a response to send in place of the server's."""

    requests: list = field(default_factory=list)
    served: int = 0
    before: object = None
    app: object = None

    def reset(self):
        self.requests, self.served, self.before = [], 0, None


@contextlib.contextmanager
def serving(app):
    """Yields a WSGI application's address and its traffic."""
    traffic, lock = Traffic(app=app), threading.Lock()

    def counting(environ, start_response):
        request = werkzeug.Request(environ)
        instead = traffic.before and traffic.before(request)
        if instead:
            request.get_data()  # A client that is cut off while it sends would retry.
        body = b"".join((instead or app)(environ, start_response))
        with lock:
            traffic.requests.append(f"{request.method} {request.full_path}")
            traffic.served += len(body)
        return [body]

    server = werkzeug.serving.make_server("127.0.0.1", 0, counting, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", traffic
    finally:
        server.shutdown()
        thread.join()


@contextlib.contextmanager
def serving_s3():
    """Yields moto's traffic. Meanwhile S3 clients, in child processes too, know of no other address."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("AWS_", "FSSPEC_", "BOTO_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        import fsspec.config
        import moto.server
        import s3fs

        with serving(moto.server.create_backend_app("s3")) as (address, traffic):
            patch.setenv("AWS_ENDPOINT_URL", address)
            patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": address})
            s3fs.S3FileSystem.clear_instance_cache()
            fsspec.get_filesystem_class("simplecache").clear_instance_cache()  # Each holds an S3 client.
            try:
                yield traffic
            finally:
                s3fs.S3FileSystem.clear_instance_cache()


def serve_files(files, request, *, etag=True, ranges=True):
    """Answers as a static web server does, from a dict of paths to bytes."""
    path = request.path[1:]
    if path not in files:
        folder = path.rstrip("/") + "/"
        names = {"".join(name[len(folder) :].partition("/")[:2]) for name in files if name.startswith(folder)}
        if names and not path.endswith("/"):
            return werkzeug.utils.redirect(f"/{folder}")
        page = "".join(f'<a href="{urllib.parse.quote(name)}">' for name in names)
        return werkzeug.Response(f'<a href="../">{page}', 200 if names else 404, mimetype="text/html")
    data = files[path]
    response = werkzeug.Response(data)
    if etag:
        response.set_etag(str(id(data)))
    return response.make_conditional(request, accept_ranges=ranges, complete_length=len(data))


@contextlib.contextmanager
def serving_files(files, **options):
    app = werkzeug.Request.application(lambda request: serve_files(files, request, **options))
    with serving(app) as served:
        yield served


def as_json(value, status=200):
    return werkzeug.Response(json.dumps(value), status, mimetype="application/json")


@contextlib.contextmanager
def serving_hub(commits, cdn):
    """Serves `hf://me/net` to the hub's real client. Each commit is a dict of files, and the last is `main`.

    As on the real hub, a file is a redirect to its content on another host, which is `cdn` here.
    """

    @werkzeug.Request.application
    def app(request):
        found = re.fullmatch(
            r"(?:/api/models)?/me/net(?:/(revision|tree|resolve)/(\w+)/?(.*))?", request.path
        )
        if not found:
            response = as_json({"error": "Invalid username or password."}, 401)
            response.headers["X-Error-Code"] = "RepoNotFound"
            return response
        verb, revision, path = found.groups()
        number = len(commits) - 1 if revision in (None, "main") else int(revision)
        if verb == "resolve":
            return werkzeug.utils.redirect(f"{cdn}/{number}/{path}?signature=a%2Fb")
        if verb != "tree":
            return as_json({"id": "me/net", "sha": f"{number:040}"})
        files = commits[number].items()
        return as_json([{"type": "file", "path": k, "size": len(v), "oid": str(id(v))} for k, v in files])

    import fsspec.config
    import huggingface_hub.constants

    with serving(app) as (address, traffic), pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        patch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setitem(fsspec.config.conf, "hf", {"endpoint": address, "token": "testing"})
        yield address, traffic


@contextlib.contextmanager
def serving_hdfs(files, *, can_overwrite):
    """Serves a dict of files by WebHDFS. Its RENAME answers 200 to a target that exists, and does nothing.

    A name node takes an option to overwrite, which gateways ignore.
    """

    @werkzeug.Request.application
    def app(request):
        path, asked = request.path.removeprefix("/webhdfs/v1"), request.args
        match asked["op"]:
            case "CREATE" | "APPEND" if "node" not in asked:
                return werkzeug.utils.redirect(f"{request.url}&node=1", 307)
            case "CREATE":
                files[path] = request.get_data()
            case "RENAME":
                is_free = asked["destination"] not in files or (can_overwrite and "renameoptions" in asked)
                if not is_free or path not in files:
                    return as_json({"boolean": False})
                files[asked["destination"]] = files.pop(path)
            case "DELETE":
                files.pop(path, None)
            case "MKDIRS":
                pass
            case _ if path not in files:
                return as_json(
                    {"RemoteException": {"exception": "FileNotFoundException", "message": path}}, 404
                )
            case "APPEND":
                files[path] += request.get_data()
            case "GETFILESTATUS":
                status = {"type": "FILE", "length": len(files[path]), "fileId": id(files[path])}
                return as_json({"FileStatus": status})
            case "OPEN":
                return werkzeug.Response(files[path][int(asked["offset"]) :][: int(asked["length"])])
        return as_json({"boolean": True})

    with serving(app) as (address, traffic):
        yield address.replace("http", "webhdfs"), traffic
