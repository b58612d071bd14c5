"""A worker's health check over HTTP, for Docker and Kubernetes. It asks Temporal nothing."""

import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from perdure.core.errors import ConfigurationError

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>.+)\]|(?P<host>[^:]*)):)?(?P<port>\d{1,5})")
_REQUEST_SECONDS = 10


@contextmanager
def serving_health(address: str | None, problem: Callable[[], str]) -> Iterator[None]:
    """Answer `GET /health` at `IP:PORT`, or at a port on loopback: 200, or 503 with what `problem` says."""
    if not address:
        yield
        return
    if not (found := _ADDRESS.fullmatch(address.strip())) or not 0 < int(found["port"]) < 65536:
        raise ConfigurationError(
            f"PERDURE_HEALTH_ADDRESS must be a port or IP:PORT, such as 0.0.0.0:8081, not {address[:100]!r}."
        )

    class Handler(BaseHTTPRequestHandler):
        timeout = _REQUEST_SECONDS

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/health":
                self._answer(HTTPStatus.NOT_FOUND, "Ask for /health.")
            elif text := problem():
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, text)
            else:
                self._answer(HTTPStatus.OK, "Healthy.")

        def _answer(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

        def log_message(self, *_: object) -> None:
            """Probes come every few seconds, and would drown the worker's log."""

    class Server(ThreadingTCPServer):
        address_family = socket.AF_INET6 if found and found["ipv6"] else socket.AF_INET
        allow_reuse_address = daemon_threads = True

        def handle_error(self, *_: object) -> None:
            """A probe that has given up is no error of the worker's."""

    try:
        server = Server((found["ipv6"] or found["host"] or "127.0.0.1", int(found["port"])), Handler)
    except OSError as error:
        raise ConfigurationError(
            f"Cannot serve the health check on {address}: {error.strerror}. "
            "Give each worker its own free IP:PORT in PERDURE_HEALTH_ADDRESS."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="perdure-health", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
