"""Short ways to put one request to a model, and to spell what a Chat Completions server sends."""

import asyncio

import pytest

from perdure.activities.providers import endpoint
from perdure.activities.providers.config import API_VARIABLE, IDLE_VARIABLE
from perdure.activities.providers.endpoint import Endpoint
from perdure.core.messages import Message, user
from perdure.core.model import ModelFailure, ModelRequest, RequestConfig
from perdure.core.providers import PROFILES
from perdure.sdk.testing.scripted_model import raw


async def ask(model="openai/test", messages=None, on_text=len, agent="", **frame):
    model = Endpoint(model) if isinstance(model, str) else model
    request = ModelRequest(
        RequestConfig(**frame), [user("Hi")] if messages is None else messages, agent=agent
    )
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


REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}


def reasoned_call(name):
    """A turn on the Responses API that reasons and then calls a tool."""
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": name, "arguments": "{}"}
    output = [REASONING_ITEM | {"status": "completed"}, call]
    return raw({"type": "response.completed", "response": {"output": output}})


def point_at(server, monkeypatch):
    """Make one scripted server the address of every provider, so that nothing can reach a real one."""
    # A port that comes round again must not inherit what an earlier test's server taught.
    endpoint._learned.cache_clear()
    endpoint._history_of.cache_clear()
    for variable in (API_VARIABLE, IDLE_VARIABLE):
        monkeypatch.delenv(variable, raising=False)
    for profile in PROFILES.values():
        for variable in (*profile.key_variables, *profile.url_variables):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv(profile.url_variables[0], server.url)
        monkeypatch.setenv(profile.key_variables[0], f"key-for-{profile.name}-only")
