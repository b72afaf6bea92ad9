"""Real servers on loopback, which count what they serve and fail on request."""

import contextlib
import os
import threading
from dataclasses import dataclass, field

import pytest
import werkzeug


@dataclass
class Traffic:
    """`before` sees each request first, and may return a response to send in place of the server's."""

    requests: list = field(default_factory=list)
    served: int = 0
    before: object = None

    def reset(self):
        self.requests, self.served, self.before = [], 0, None


@contextlib.contextmanager
def serving(app):
    """Yields a WSGI application's address and its traffic."""
    traffic, lock = Traffic(), threading.Lock()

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
            try:
                yield traffic
            finally:
                s3fs.S3FileSystem.clear_instance_cache()
