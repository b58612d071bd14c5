"""A real model on a real llama.cpp server. `docs/models.md` says how to get both.

Set LLAMA_TEST_MODEL to a GGUF file, and have `llama-server` on PATH.
"""

import os
import socket
import subprocess
import urllib.request
from contextlib import suppress
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Endpoint
from support.answers import of_type, shown
from support.processes import eventually

MODEL, KEY = os.environ.get("LLAMA_TEST_MODEL"), "a-key-for-this-test"
QUESTION = "What is the capital of France?"

pytestmark = pytest.mark.skipif(not MODEL, reason="LLAMA_TEST_MODEL names no GGUF file")


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--jinja --offline --host 127.0.0.1 --port {port} -c 2048 -t 1 -np 1 --api-key {KEY}"
    with subprocess.Popen(["llama-server", "-m", MODEL, *options.split()]) as process:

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


def test_tools_and_earlier_calls_are_accepted(runtime, agent):
    def capital_of(country: str) -> str:
        """Look up a capital."""
        return "Paris"

    call = {"id": "call_1", "name": "capital_of", "args": {"country": "France"}}
    prompt = [
        QUESTION,
        {"role": "assistant", "content": "", "calls": [call]},
        {"role": "tool", "call_id": "call_1", "content": "Paris"},
    ]
    assert "Paris" in runtime.run(agent(tools=[capital_of]), prompt).output


def test_the_servers_own_limits_and_refusals_get_their_names(runtime, agent, address):
    assert runtime.run(agent(max_tokens=3), "Tell a long story.").stop_reason == "max_tokens"
    assert runtime.run(agent(compaction=False), "word " * 3000).stop_reason == "context_overflow"
    locked_out = Endpoint("llamacpp/small", base_url=address, api_key="not-the-right-key")
    assert runtime.run(agent(locked_out), QUESTION).stop_reason == "authentication"


def test_the_responses_api_gives_the_same_answer(runtime, agent, address, monkeypatch):
    monkeypatch.setenv("PERDURE_OPENAI_API", "responses")
    events = list(runtime.stream(agent(Endpoint("openai/small", base_url=address, api_key=KEY)), QUESTION))
    assert "Paris" in shown(events) == events[-1].output and events[-1].usage.output_tokens > 3
