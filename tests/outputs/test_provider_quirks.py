"""Whole runs against servers that refuse schemas, word errors their own way or reason in the text."""

import json
from typing import Annotated, Literal

import httpx2
import pytest
from pydantic import BaseModel, Field

from perdure import Agent, Budget, Message, ModelReply, Usage, http_tool, tool
from perdure.activities.providers.config import REDIRECT_VARIABLE
from perdure.testing import calls, fails, raw, says, scripted
from support.answers import shown
from support.schema_rules import RULES, refusal
from support.web import Site, reply


class Stop(BaseModel):
    name: Annotated[str, Field(max_length=5_000)]
    then: "Stop | None" = None


@pytest.fixture
def site():
    yield (started := Site())
    started.close()


def refusing(provider, server):
    """Route requests through a check of their tools' schemas, and on to the scripted server."""

    def answer(seen):
        for declared in json.loads(seen.body).get("tools", ()):
            declared = declared.get("function", declared)
            if reason := refusal(provider, declared.get("parameters") or declared["input_schema"]):
                return reply({"error": {"message": f"Invalid schema for a tool: {reason}"}}, 400)
        url = server.url.removesuffix("/v1") + "/v1/" + seen.target.rpartition("/v1/")[2]
        passed = httpx2.post(url, json=json.loads(seen.body), trust_env=False)
        return reply(passed.content, passed.status_code, content_type=passed.headers["content-type"])

    return dict.fromkeys(("/v1/chat/completions", "/v1/responses", "/v1/messages"), answer)


@pytest.mark.parametrize("provider", RULES)
def test_a_tool_whose_schema_is_refused_is_offered_and_checked_in_full(
    runtime, server, site, monkeypatch, provider
):
    @tool(effect="read")
    def route(start: tuple[float, float], leg: tuple[str, int], stop: Stop, lanes: Literal[1, 2] = 1) -> str:
        return f"{start} {leg} {stop.then.name}"

    either = {
        "properties": {"$id": {"type": ["integer", "null"], "enum": [1]}},
        "anyOf": [{"required": ["$id"]}],
    }
    unused = http_tool("find", url=site.url, input_schema={"type": "object", **either})
    assert refusal(provider, either | {"type": "object"})
    site.routes = refusing(provider, server)
    monkeypatch.setenv(REDIRECT_VARIABLE, f"{site.url}/v1")
    given = {"start": [1.5, 2.5], "stop": {"name": "A", "then": {"name": "B"}}}
    server.script = scripted(
        calls("route", **given, leg=[3, "x"]), calls("route", **given, leg=["x", 3]), "Done"
    )

    model = f"{provider}/{'gpt-5' if provider == 'openai' else 'm'}"
    result = runtime.run(Agent("guide", model, tools=[route, unused]), "Go")

    assert result.unwrap() == "Done"
    refused, ran = (message.content for message in result.messages if message.role == "tool")
    assert refused.startswith("Not run: invalid arguments") and "leg" in refused
    assert ran == "(1.5, 2.5) ('x', 3) B"
    assert len(site.seen) == 3


@pytest.mark.parametrize(
    ("message", "compacts"),
    [("Range of input length should be [1, 1200]", True), ("Too many tokens, please wait.", False)],
)
def test_a_full_context_is_compacted_and_throttling_is_waited_out(runtime, server, message, compacts):
    refusals = [fails(400, message=message, retry_after=0.01)]

    @tool(effect="read")
    def page(n: int) -> str:
        return "text " * 400

    def step(request):
        pages = sum(each.role == "tool" for each in request.messages)
        if not refusals:
            return "Done"
        return calls("page", n=pages) if pages < 4 else refusals.pop()

    server.script = scripted(step)
    handle = runtime.start(Agent("reader", "vllm/m", tools=[page]), "Read")
    assert handle.wait().unwrap() == "Done"
    assert ("compaction" in [event.type for event in handle.events()]) == compacts


@pytest.mark.parametrize(
    "thought", ['Not {"name": "wrong"}.\n</think>\n', '<reasoning>Not {"name": "wrong"}.</reasoning>']
)
def test_reasoning_is_in_neither_the_typed_output_nor_the_recorded_events(runtime, server, thought):
    server.script = says(thought + '{"name": "right"}', piece_chars=4)
    handle = runtime.start(Agent("guide", "bedrock/m", output_type=Stop), "Go")
    assert handle.wait().unwrap() == Stop(name="right")
    assert "wrong" not in repr(list(handle.events(tokens=False)))


def test_a_viewer_ends_with_the_answer_alone_when_the_template_opened_the_tag(runtime, server):
    server.script = says("They greet me.\n</think>\nHello.", piece_chars=4)
    events = list(runtime.stream(Agent("guide", "vllm/m"), "Hi"))
    assert shown(events) == events[-1].output == "Hello."


def test_a_picture_from_an_http_tool_reaches_the_model_as_one(runtime, site):
    site.routes["/"] = reply(picture := b"\x89PNG\r\n\x1a\n" + bytes(range(256)), content_type="image/png")
    model = scripted(calls("chart"), "Done")
    runtime.run(Agent("viewer", model, tools=[http_tool("chart", url=site.url)]), "Look").unwrap()
    assert [each.content for each in model.requests[-1].messages[-1].attachments] == [picture]


def test_large_json_stays_a_value_and_its_secrets_are_masked_however_escaped(runtime, site, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "tide/4417+quay")
    row = r'{"key": "tide\/4417\u002Bquay", "note": "\\u00e9 \u00e9 \ud83d\udce6 \u0022\n"}'
    site.routes["/"] = reply(f"[{','.join([row] * 5_000)}]".encode(), content_type="application/json")
    agent = Agent("viewer", scripted(calls("rows"), "Done"), tools=[http_tool("rows", url=site.url)])
    assert runtime.run(agent, "Look").tool_calls[0].result == [json.loads(row) | {"key": "[secret]"}] * 5_000


@pytest.mark.parametrize("lasting", [fails(401), fails(402), fails(400, code="context_length_exceeded")])
def test_a_throttled_model_is_asked_again_when_its_fallback_fails(runtime, lasting):
    agent = Agent("desk", scripted(fails(429), fails(429), "Done"), fallback_models=[scripted(lasting)])
    assert runtime.run(agent, "Go").output == "Done"


@pytest.mark.parametrize(
    ("instructions", "is_kept"), [("Explain in <reasoning> tags.", True), ("Judge.", False)]
)
def test_a_tag_that_was_asked_for_stays_in_the_answer(runtime, server, instructions, is_kept):
    server.script = scripted("<reasoning>Clause 4 is void.</reasoning>No")
    output = runtime.run(
        Agent("judge", "anthropic/claude-sonnet-4-5", instructions=instructions), "Go"
    ).output
    assert output == "<reasoning>Clause 4 is void.</reasoning>" * is_kept + "No"


def test_a_context_that_fills_during_the_reply_is_compacted(runtime, server):
    full = raw(
        {"choices": [{"delta": {"content": "Half"}, "finish_reason": "model_context_window_exceeded"}]}
    )
    server.script = scripted(lambda request: full if len(request.messages) > 2 else "Whole")
    assert (
        runtime.run(Agent("desk", "groq/m"), ["Hi", {"role": "assistant", "content": "Hello"}, "Go"]).output
        == "Whole"
    )


@pytest.mark.parametrize(
    ("usage", "reason"),
    [
        (Usage(), "cost_unmeasurable"),
        (Usage(priced_usd=float("nan")), "error"),
        (Usage(priced_usd=0), "end_turn"),
    ],
)
def test_a_custom_model_cannot_slip_past_a_cost_budget(runtime, usage, reason):
    class Own:
        name = "own/model"

        async def complete(self, request, on_text):
            return ModelReply(message=Message(role="assistant", content="Hi \ud800"), usage=usage)

    assert runtime.run(Agent("desk", Own()), "Go", budget=Budget(cost_usd=1)).stop_reason == reason
