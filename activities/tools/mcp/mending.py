"""Mend a server's replies, in place of the `mcp` package's validation.

The package refuses a whole reply for one fault. That would hide every tool for the sake of one, or lose
the result of a call that has taken effect.
"""

import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from mcp import Client, types
from pydantic import RootModel, TypeAdapter, ValidationError

from perdure.core.base import Json, JsonObject
from perdure.core.json_values import too_deep

logger = logging.getLogger("perdure.mcp")

_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_Reply = RootModel[JsonObject]
_BLOCK_KEYS = ("type", "text", "data", "mimeType", "resource", "uri", "name", "description")
_AS_SENT = "perdure/asSent"
_UNREAD_CHARS = 2_000


async def send(client: Client, request: types.Request[Any, Any]) -> JsonObject:
    """Send a request and return its reply as the server sent it."""
    reply = (await client.session.send_request(request, _Reply)).root
    return dict(reply.get(_AS_SENT, reply))


async def mend_reply(message: Any, forward: Callable[[Any], Awaitable[JsonObject]]) -> JsonObject:
    """A middleware for the package's client. It mends a list, and carries a call's reply past validation."""
    reply = await forward(message)
    if message.method == "tools/list" and isinstance(listed := reply.get("tools") or [], list):
        tools = [mended for tool in listed if (mended := _tool(tool))]
        return {**reply, "tools": tools, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    if message.method == "tools/call":
        return {"resultType": "complete", "content": [], _AS_SENT: reply}
    return reply


def tool_result(reply: JsonObject) -> types.CallToolResult:
    """A tool's result, from whatever the server made of one."""
    content = reply.get("content") or []
    return types.CallToolResult(
        content=[_block(block) for block in (content if isinstance(content, list) else [content])],
        structured_content=reply.get("structuredContent"),
        is_error=reply.get("isError") in (True, "true"),
    )


def _block(given: Json) -> types.ContentBlock:
    """A valid content block. One that cannot be read, perhaps of a later version, becomes text."""
    if isinstance(given, dict):
        block = {key: given[key] for key in _BLOCK_KEYS if given.get(key) is not None}
        if block.get("type") in ("image", "audio"):
            block.setdefault("mimeType", "application/octet-stream")
        with suppress(ValidationError):
            return _BLOCK.validate_python(block)
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)[:_UNREAD_CHARS]
    return types.TextContent(text=text)


def _tool(given: Json) -> JsonObject | None:
    """The parts of a listed tool that are used, or None if it could never be called."""
    tool = given if isinstance(given, dict) else {}
    schema = tool.get("inputSchema") or {}
    if not (
        isinstance(tool.get("name"), str)
        and isinstance(schema, dict)
        and "object" in str(schema.get("type") or "object")
        and not too_deep(schema)
    ):
        logger.warning(
            "The MCP tool %.200r is left out: it lacks a name or a usable schema.", tool.get("name")
        )
        return None
    schema = {key: value for key, value in schema.items() if value is not None} | {"type": "object"}
    if not isinstance(required := schema.pop("required", None), list):
        required = []
    if isinstance(properties := schema.pop("properties", None), dict):
        schema["properties"] = {k: v for k, v in properties.items() if isinstance(v, dict | bool)}
    if required := [name for name in required if isinstance(name, str)]:
        schema["required"] = required
    mended = {key: tool[key] for key in ("name", "title", "description") if isinstance(tool.get(key), str)}
    match tool.get("execution"):
        case {"taskSupport": "required"}:
            mended["execution"] = {"taskSupport": "required"}
    return {**mended, "inputSchema": schema}
