"""A stand-in for Claude that refuses what the Messages API refuses, and bills as its prompt cache does."""

import hashlib
import json
import re

from perdure.testing import fails, raw

LOOKBACK = 20
SMALLEST_CACHED = 1024
THOUGHTS = ("thinking", "redacted_thinking")


def text(said):
    return {"type": "text", "text": said}


def use(call_id, name="find", **args):
    return {"type": "tool_use", "id": call_id, "name": name, "input": args}


def thought(said, signature):
    return {"type": "thinking", "thinking": said, "signature": signature}


def streamed(*blocks, stop=None, model="claude-sonnet-4-5-20250929", **usage):
    """A turn that streams these content blocks, each in two pieces."""
    counts = {"input_tokens": 10, "output_tokens": 5, **usage}
    start = {"id": "msg_01", "model": model, "content": [], "usage": counts | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        opening, deltas = dict(block), []
        for name, kind in (("text",) * 2, ("thinking",) * 2, ("signature",) * 2, ("input", "input_json")):
            if name in block:
                whole, field = (
                    (json.dumps(block[name]), "partial_json") if name == "input" else (block[name], name)
                )
                opening[name] = type(block[name])()
                halves = [whole] if name == "signature" else [whole[:3], whole[3:]]
                deltas += [{"type": f"{kind}_delta", field: half} for half in halves]
        events.append({"type": "content_block_start", "index": index, "content_block": opening})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    stop = stop or ("tool_use" if any(block["type"] == "tool_use" for block in blocks) else "end_turn")
    output = {"output_tokens": counts["output_tokens"]}
    return raw(
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": output},
        {"type": "message_stop"},
    )


def blocks_of(content):
    return [text(content)] if isinstance(content, str) else content or []


def unmarked(value):
    """JSON without its cache breakpoints."""
    if isinstance(value, dict):
        return {name: unmarked(part) for name, part in value.items() if name != "cache_control"}
    return [unmarked(part) for part in value] if isinstance(value, list) else value


def fault_in(body):
    """Why the Messages API would refuse this request, or None."""
    messages, thinking = body["messages"], body.get("thinking", {})
    if json.dumps(body).count('"cache_control"') > 4:
        return "A maximum of 4 blocks with cache_control may be provided."
    if thinking.get("type") == "enabled" and not 1024 <= thinking["budget_tokens"] < body["max_tokens"]:
        return "`max_tokens` must be greater than `thinking.budget_tokens`."
    if [message["role"] for message in messages] != (["user", "assistant"] * len(messages))[
        : len(messages) | 1
    ]:
        return "Roles must alternate, from a user's message to a user's."
    asked, opening = [], None
    for message in messages:
        blocks = blocks_of(message["content"])
        if not blocks or any(block["type"] == "text" and not block["text"].strip() for block in blocks):
            return "Text content blocks must contain non-whitespace text."
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if answered != asked or any(block["type"] != "tool_result" for block in blocks[: len(asked)]):
            return "Each tool_use needs its tool_result, at the start of the next message."
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]+", each) for each in asked):
            return "tool_use.id: String should match pattern."
        if message["role"] == "assistant":
            opening = (opening or blocks[0]["type"]) if asked else None
    if thinking.get("type") == "enabled" and opening not in (None, *THOUGHTS):
        return "When `thinking` is enabled, a final `assistant` message must start with a thinking block."
    return None


class PromptCache:
    """Prefixes that end at a breakpoint are written, and a later one finds them within `LOOKBACK` blocks."""

    def __init__(self):
        self._written = set()

    def usage(self, body):
        """The prompt's tokens as the Messages API counts them, at four characters each."""
        blocks = [*body.get("tools", ()), *blocks_of(body.get("system"))]
        for message in body["messages"]:
            blocks += [*blocks_of(message["content"]), *message.get("tool_calls", ())]
        prefixes, sizes, running = [], [0], hashlib.sha256()
        for block in blocks:
            running.update(encoded := json.dumps(unmarked(block)).encode())
            prefixes.append(running.hexdigest())
            sizes.append(sizes[-1] + len(encoded) // 4)
        marks = [
            at
            for at, each in enumerate(blocks)
            if "cache_control" in each and sizes[at + 1] >= SMALLEST_CACHED
        ]
        near = (at for mark in marks for at in range(max(0, mark - LOOKBACK + 1), mark + 1))
        read = max((sizes[at + 1] for at in near if prefixes[at] in self._written), default=0)
        self._written.update(prefixes[at] for at in marks)
        kept = sizes[marks[-1] + 1] if marks else 0
        return {
            "input_tokens": sizes[-1] - kept,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": kept - read,
        }


def claude(server, reply, **usage):
    """Make a `ModelServer` check each request, and answer with the blocks of `reply(turns so far)`."""
    cache = PromptCache()

    def step(request):
        body = server.requests[-1]
        if fault := fault_in(body):
            return fails(400, code="invalid_request_error", message=fault)
        turns = sum(message.role == "assistant" for message in request.messages)
        return streamed(*reply(turns), **cache.usage(body), **usage)

    server.script = step
