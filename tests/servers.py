"""Stand-ins on loopback for the services that a job talks to."""

import logging
import os
import threading
import time
from contextlib import contextmanager
from unittest.mock import patch

from werkzeug.serving import make_server


@contextmanager
def serving(app):
    """Yield the address at which a WSGI application answers."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
        server.server_close()


class Store:
    """moto's S3 API. From its `breaks_at`th write on, it refuses all writes, or drops every connection."""

    def __init__(self):
        from moto.server import create_backend_app

        self.app = create_backend_app("s3")
        self.latency, self.bytes_per_second = 0.0, float("inf")
        self.reset()

    def reset(self, breaks_at=None, vanishes=False):
        self.written, self.breaks_at, self.vanishes = [], breaks_at, vanishes

    def __call__(self, environ, start_response):
        writes = environ["REQUEST_METHOD"] not in ("GET", "HEAD")
        self.written += [environ["PATH_INFO"]] * writes
        time.sleep(self.latency + int(environ.get("CONTENT_LENGTH") or 0) / self.bytes_per_second)
        if self.breaks_at and len(self.written) >= self.breaks_at and (writes or self.vanishes):
            if self.vanishes:
                environ["werkzeug.socket"].shutdown(2)
            start_response("403 Forbidden", [("Content-Type", "application/xml")])
            return [b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"]
        return self.app(environ, start_response)


def s3_environment(address):
    """Made-up keys, and no address but this one."""
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    return keys | {"AWS_ENDPOINT_URL": address, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}


@contextmanager
def s3():
    """Yield a store with one empty bucket, `s3://logs`, to which this process's drivers go."""
    import s3fs

    store = Store()
    with serving(store) as address, patch.dict(os.environ, s3_environment(address)):
        s3fs.S3FileSystem.clear_instance_cache()
        store.environment = s3_environment(address)
        store.files = s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)
        store.files.mkdir("logs")
        try:
            yield store
        finally:
            store.reset()
            store.files.rm("logs", recursive=True)
            s3fs.S3FileSystem.clear_instance_cache()
