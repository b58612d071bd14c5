"""A real model on a real llama.cpp server. `make live` gets both, and runs these tests."""

import os
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Endpoint
from perdure.activities.providers import endpoint
from support.answers import of_type, shown
from support.processes import eventually

MODEL, KEY = os.environ.get("LLAMA_TEST_MODEL"), "a-key-for-this-test"
TEMPLATE = Path(__file__).parents[1] / "support/smollm-tools.jinja"
QUESTION = "What is the capital of France?"

pytestmark = pytest.mark.skipif(not MODEL, reason="LLAMA_TEST_MODEL names no GGUF file")


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--jinja --offline --host 127.0.0.1 --port {port} -c 2048 -t 1 -np 1 --api-key {KEY}"
    with subprocess.Popen(
        ["llama-server", "-m", MODEL, "--chat-template-file", TEMPLATE, *options.split()]
    ) as process:

        def is_ready():
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                return True
            return process.poll() is not None and pytest.fail("llama-server did not start.")

        try:
            eventually(is_ready)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def agent(address, monkeypatch):
    monkeypatch.setenv("LLAMACPP_BASE_URL", address)
    monkeypatch.setenv("LLAMACPP_API_KEY", KEY)
    return lambda model="llamacpp/small", **options: Agent(
        "live", model, **{"temperature": 0, "max_tokens": 200, **options}
    )


def find_order(order_id: str) -> dict:
    """Look up an order."""
    return {"id": order_id, "state": "arrived broken", "cents": 4200}


def refund(order_id: str, cents: int) -> str:
    """Pay an order back."""
    return f"Refunded {cents} cents for {order_id}."


@pytest.mark.parametrize("way", ["chat", "messages", "responses", "openai client", "anthropic client"])
def test_a_tool_is_called_and_its_result_is_used(runtime, agent, address, monkeypatch, way):
    """The model is small enough to go round in circles if these words change."""
    provider = "anthropic" if way in ("messages", "anthropic client") else "openai"
    url = address if way == "anthropic client" else f"{address}/v1"
    settings = {"base_url": url, "api_key": KEY}
    if "client" in way:
        settings = {"client": (anthropic.Anthropic if "anthropic" in way else openai.AsyncOpenAI)(**settings)}
    if way == "responses":
        monkeypatch.setenv("PERDURE_OPENAI_API", way)
    endpoint._history_of.cache_clear()
    model = Endpoint(f"{provider}/small", **settings)
    desk = agent(model, tools=[find_order, refund], instructions="Help with orders.", max_turns=2)
    events = list(runtime.stream(desk, "What happened to order A7?"))
    result = runtime.handle(events[-1].workflow_id).wait()

    assert [(call.name, call.args) for call in result.tool_calls] == [("find_order", {"order_id": "A7"})]
    assert "broken" in result.output and shown(events).endswith(result.output)
    assert result.usage.requests == 2 and 0 < result.usage.cached_tokens < result.usage.input_tokens
    assert endpoint._history_of(url).has_messages == (provider == "anthropic")


def test_an_answer_streams_and_is_counted(runtime, agent):
    events = list(runtime.stream(agent(), QUESTION))
    done = events[-1]
    assert done.status == "COMPLETED" and "Paris" in done.output
    assert shown(events) == done.output and len(of_type(events, "text_delta")) > 3
    assert done.usage.input_tokens > 10 and done.usage.output_tokens > 3 and done.usage.cost_usd is None


def test_a_conversation_goes_on(runtime, agent):
    first = runtime.run(agent(), QUESTION, session_id="live")
    second = runtime.run(agent(), "And what is the capital of Italy?", session_id="live")
    assert "Rome" in second.output and second.usage.input_tokens > first.usage.total_tokens


def test_an_answer_is_typed(runtime, agent):
    class Capital(BaseModel):
        city: Literal["Paris", "Rome", "Oslo"]
        rank: int = Field(ge=1, le=9)

    assert runtime.run(agent(output_type=Capital), QUESTION).output.city == "Paris"


@pytest.mark.parametrize("name", ["llamacpp/small", "anthropic/small"])
def test_the_servers_own_limits_and_refusals_get_their_names(runtime, agent, address, name):
    model = Endpoint(name, base_url=address, api_key=KEY)
    assert runtime.run(agent(model, max_tokens=3), "Tell a long story.").stop_reason == "max_tokens"
    assert runtime.run(agent(model, compaction=False), "word " * 3000).stop_reason == "context_overflow"
    locked_out = Endpoint(name, base_url=address, api_key="not-the-right-key")
    assert runtime.run(agent(locked_out), QUESTION).stop_reason == "authentication"
