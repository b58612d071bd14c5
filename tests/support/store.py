"""A payload store that a test can make slow, full or away, for every process at once.

It is a bucket behind as much of S3's HTTP API as Perdure uses, kept as plain files in a folder.
"""

import os
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

FAULTS = ("full", "away", "slow")


class Store:
    """Use it as a context manager, and give `env` to every runtime.

    Every request takes `delay_seconds`. Set `fault`, or use `failing`, for worse:

        full  writes are refused; reads, lists and deletions work
        away  every connection is dropped unanswered
        slow  every request takes `slow_seconds` more
    """

    def __init__(self, folder, delay_seconds=0.0, slow_seconds=3.0):
        self.folder, self.delay_seconds, self.slow_seconds = Path(folder), delay_seconds, slow_seconds
        self.fault = None
        self.counts = Counter()
        """The `writes` and `reads` that succeeded, and the requests that a fault `failed`."""

    def __enter__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.store = self
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        """The variables that select this store, and keep the S3 client from any other setting or address."""
        url = f"http://127.0.0.1:{self._server.server_port}"
        return {
            "PERDURE_PAYLOAD_STORE": "s3://payloads",
            "AWS_ENDPOINT_URL": url,
            "AWS_ENDPOINT_URL_S3": url,
            "AWS_ACCESS_KEY_ID": "test-store-id",
            "AWS_SECRET_ACCESS_KEY": "test-store-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @contextmanager
    def failing(self, fault):
        assert fault in FAULTS
        self.fault = fault
        try:
            yield
        finally:
            self.fault = None

    def keys(self):
        """Every object's key, in order."""
        return sorted(
            Path(parent, name).relative_to(self.folder).as_posix()
            for parent, _, names in os.walk(self.folder)
            for name in names
            if not name.startswith(".part")
        )


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def handle_error(self, *_):
        """A killed client is no error here."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _answer(self):
        store, url = self.server.store, urlsplit(self.path)
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        time.sleep(store.delay_seconds + store.slow_seconds * (store.fault == "slow"))
        key = unquote(url.path).removeprefix("/payloads").lstrip("/")
        if store.fault == "away" or len(body) < size:
            store.counts["failed"] += 1
            self.close_connection = True
        elif store.fault == "full" and self.command == "PUT":
            store.counts["failed"] += 1
            self._refuse(507, "StorageFull", "No space left on device")
        elif key:
            self._object(store, store.folder / key, body)
        else:
            self._bucket(store, dict(parse_qsl(url.query, keep_blank_values=True)), body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def _object(self, store, path, body):
        if self.command == "PUT":
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=store.folder, prefix=".part", delete=False) as part:
                part.write(body)
            os.replace(part.name, path)
            store.counts["writes"] += 1
            self._send(200)
        elif self.command == "DELETE":
            path.unlink(missing_ok=True)
            self._send(204)
        elif path.is_file():
            store.counts["reads"] += self.command == "GET"
            self._send(200, path.read_bytes(), modified=path.stat().st_mtime)
        else:
            self._refuse(404, "NoSuchKey", "The key does not exist")

    def _bucket(self, store, query, body):
        if "delete" in query:
            for key in ElementTree.fromstring(body).iterfind(".//{*}Key"):
                (store.folder / key.text).unlink(missing_ok=True)
            self._send(200, b"<DeleteResult/>")
        elif "versioning" in query:
            self._send(200, b"<VersioningConfiguration/>")
        else:
            tag = "Version" if "versions" in query else "Contents"
            prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
            items = {}
            for key in (key for key in store.keys() if key.startswith(prefix)):  # noqa: SIM118
                if delimiter and delimiter in key[len(prefix) :]:
                    common = escape(key[: key.index(delimiter, len(prefix)) + 1])
                    items[common] = f"<CommonPrefixes><Prefix>{common}</Prefix></CommonPrefixes>"
                else:
                    items[key] = _listed(tag, key, store.folder / key)
            listing = f"<Result><IsTruncated>false</IsTruncated>{''.join(items.values())}</Result>"
            self._send(200, listing.encode())

    def _refuse(self, status, code, message):
        self._send(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())

    def _send(self, status, body=b"", modified=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if modified:
            self.send_header("Last-Modified", formatdate(modified, usegmt=True))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _listed(tag, key, path):
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    modified = datetime.fromtimestamp(status.st_mtime, UTC).isoformat()
    return (
        f"<{tag}><Key>{escape(key)}</Key><Size>{status.st_size}</Size><LastModified>{modified}</LastModified>"
        f"<VersionId>null</VersionId><IsLatest>true</IsLatest></{tag}>"
    )
