"""A real HTTP server on loopback that records requests and answers from a table of routes."""

import json
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from perdure.activities.tools.function import ToolContext

CONTEXT = ToolContext(run_id="run", root_id="run", idempotency_key="run/call-1")
DROP, HANG = "drop", "hang"


async def call(function, **args):
    """Check and run a function as the engine does."""
    return await function.run(function.check(args), CONTEXT)


@dataclass
class Seen:
    method: str
    target: str
    headers: Message
    body: bytes
    client_port: int


def reply(body=b"", status=200, **headers):
    if not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"content_type": "application/json", **headers}
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


class Site:
    """`routes` maps a path to a `reply`, `DROP`, `HANG`, or a function of the request that gives one."""

    def __init__(self):
        self.routes, self.seen = {}, []
        self._ended = threading.Event()
        site = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def answer(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                site.seen.append(
                    seen := Seen(self.command, self.path, self.headers, body, self.client_address[1])
                )
                route = site.routes.get(self.path.partition("?")[0], reply({"ok": True}))
                route = route(seen) if callable(route) else route
                if route in (DROP, HANG):
                    site._ended.wait(0 if route == DROP else None)
                    self.close_connection = True
                    return
                status, headers, content = route
                self.send_response(status)
                for name, value in {"content-length": len(content), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *args: None
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()

    def close(self):
        self._ended.set()
        self._server.shutdown()
        self._server.server_close()
