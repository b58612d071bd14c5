"""Short ways to put one request to a model, and to spell what a Chat Completions server sends."""

import asyncio

import pytest

from perdure.activities.providers.endpoint import Endpoint
from perdure.core.messages import Message, user
from perdure.core.model import Frame, ModelFailure, ModelRequest


async def ask(model="openai/test", messages=None, on_text=len, agent="", **frame):
    model = Endpoint(model) if isinstance(model, str) else model
    request = ModelRequest(Frame(**frame), [user("Hi")] if messages is None else messages, agent=agent)
    return await model.complete(request, on_text)


async def failure_of(*args, **options):
    with pytest.raises(ModelFailure) as caught:
        await ask(*args, **options)
    return caught.value


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def answered(message):
    """A transcript in which this assistant message has had a result for each call."""
    results = (
        Message(role="tool", call_id=call.id, name=call.name, content="done") for call in message.calls
    )
    return [user("Hi"), message, *results]


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def fragment(name=None, arguments=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])
