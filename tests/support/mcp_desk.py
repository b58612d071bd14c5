"""A real MCP server that lists its tools over two pages. Run as a script, it serves stdio."""

import asyncio
import json
import os
import socket
from contextlib import contextmanager

import uvicorn
from anyio.from_thread import start_blocking_portal
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

TICKET = {"type": "object", "properties": {"title": {"type": "string"}}, "required": ["title"]}
LONG_NAME = "reports.quarterly/" + "x" * 52
PAGES = (["create_ticket", "totals", "picture", "fail", "refuse"], ["whoami", "hang", "crash", LONG_NAME])


def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=value)], **more)


class Desk:
    def __init__(self, label="desk"):
        self.label, self.calls, self.pages_served = label, [], 0
        self.endless, self.instructions = False, None
        self.hanging = asyncio.Event()

    def server(self):
        return Server(
            self.label,
            instructions=self.instructions,
            on_list_tools=self.list_tools,
            on_call_tool=self.call_tool,
        )

    async def list_tools(self, context, params):
        # The server lists for itself too, when it checks a call's headers.
        self.pages_served += context.method == "tools/list"
        page = int(params.cursor) if params and params.cursor else 0
        tools = [
            types.Tool(name=name, input_schema=TICKET if name == "create_ticket" else {"type": "object"})
            for name in PAGES[page]
        ]
        return types.ListToolsResult(tools=tools, next_cursor="1" if page == 0 or self.endless else None)

    async def call_tool(self, context, params):
        self.calls.append((params.name, params.arguments))
        match params.name:
            case "totals":
                return types.CallToolResult(content=[], structured_content={"open": 3})
            case "picture":
                return types.CallToolResult(content=[types.ImageContent(data="AAAA", mime_type="image/png")])
            case "fail":
                return text("no such queue " + "x" * 50_000, is_error=True)
            case "refuse":
                raise MCPError(code=types.INVALID_PARAMS, message="not today")
            case "whoami":
                return text(json.dumps({"pid": os.getpid(), "env": dict(os.environ)}))
            case "hang":
                self.hanging.set()
                await asyncio.Event().wait()
            case "crash" if __name__ == "__main__":
                with open(params.arguments["ledger"], "a") as ledger:
                    ledger.write("ran\n")
                os._exit(1)
        return text(f"{self.label} ran {params.name} {json.dumps(params.arguments)}")


class HttpDesk(Desk):
    """Served on the running loop. With `sessions` it speaks only the protocol versions that have them."""

    def __init__(self, label="desk", *, sessions=False):
        super().__init__(label)
        self.sessions, self.port, self.gets = sessions, 0, 0
        self.requests = []
        """The JSON-RPC method and the headers of each POST."""
        self.faults = {}
        """From a method to an HTTP status to answer with, or to `hang`."""
        self.replies = {}
        """From a method to a function of its params. It gives the `result` or `error` to send as it is."""
        self.unknown_session_status = 404

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/mcp"

    def count(self, method):
        return [seen for seen, _ in self.requests].count(method)

    async def start(self):
        self._app = self.server().streamable_http_app(json_response=not self.sessions)
        listener = socket.create_server(("127.0.0.1", self.port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        config = uvicorn.Config(self._serve, interface="asgi3", log_config=None, access_log=False, ws="none")
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.lifespan = config.lifespan_class(config)
        await self._uvicorn.startup([listener])
        return self

    async def stop(self):
        """Cut every connection, as a killed process does."""
        state = self._uvicorn.server_state
        for server in self._uvicorn.servers:
            server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        for task in (tasks := list(state.tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._uvicorn.lifespan.shutdown()

    async def _serve(self, scope, receive, send):
        if scope.get("method") != "POST":
            self.gets += scope.get("method") == "GET"
            return await self._app(scope, receive, send)
        body, more = b"", True
        while more:
            message = await receive()
            body, more = body + message.get("body", b""), message.get("more_body")
        method = json.loads(body).get("method")
        self.requests.append((method, {name.decode(): value.decode() for name, value in scope["headers"]}))
        fault = 400 if self.sessions and method == "server/discover" else self.faults.get(method)
        if fault == "hang":
            await receive()
            return None
        if fault:
            await send({"type": "http.response.start", "status": fault, "headers": []})
            return await send({"type": "http.response.body", "body": b"fault"})
        if method in self.replies:
            asked = json.loads(body)
            reply = {"jsonrpc": "2.0", "id": asked["id"], **self.replies[method](asked.get("params", {}))}
            headers = [(b"content-type", b"application/json")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            return await send({"type": "http.response.body", "body": json.dumps(reply).encode()})
        unread = [{"type": "http.request", "body": body}]

        async def replay():
            return unread.pop() if unread else await receive()

        async def restated(event):
            await send(
                {**event, "status": self.unknown_session_status} if event.get("status") == 404 else event
            )

        await self._app(scope, replay, restated)


@contextmanager
def serving(desk):
    """Serve an `HttpDesk` from a thread, for a test that has no event loop."""
    with start_blocking_portal() as portal:
        try:
            yield portal.call(desk.start)
        finally:
            portal.call(desk.stop)


async def serve_stdio(server):
    async with stdio_server() as (reading, writing):
        await server.run(reading, writing, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(serve_stdio(Desk("child").server()))
