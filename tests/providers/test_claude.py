"""Anthropic's Messages API: thinking, files, strict output, and proxies that lack it."""

import base64
import json

import pytest
from hypothesis import given, settings, strategies as st
from pydantic import BaseModel, Field

from perdure import Agent, Endpoint
from perdure.activities.providers.apis.messages_request import MessagesWriter
from perdure.core.messages import Attachment, Message, ToolCall, user
from perdure.core.model import ModelRequest, RequestConfig, ToolSpec
from perdure.core.providers import PROFILES, dialect_for
from perdure.testing import calls, fails, raw, says, scripted
from support.claude import claude, fault_in, streamed, text, thought, use
from support.models import answered, ask, delta, failure_of
from support.web import reply

BUDGETED, ADAPTIVE = "anthropic/claude-sonnet-4-5", "anthropic/claude-opus-4-7"
TOOLS = (ToolSpec(name="find"),)
PNG = Attachment(media_type="image/png", data="iVBORw0KGgo=")
PDF = Attachment(media_type="application/pdf", data="JVBERi0x", name="bill.pdf")
INTERLEAVED = (
    thought("Two orders, so two look-ups.", "sig-one"),
    {"type": "redacted_thinking", "data": "sealed"},
    text("Looking."),
    use("toolu_1", order="A7"),
    thought("", "sig-two"),
    text(" And the other."),
    use("toolu_2", order="B8"),
)


def test_a_run_sends_thinking_back_unchanged_and_in_its_order(runtime, model_server):
    def find(order: str) -> str:
        return "shipped"

    claude(model_server, lambda turns: [text("Both shipped.")] if turns else INTERLEAVED)
    result = runtime.run(Agent("desk", BUDGETED, tools=[find], reasoning_effort="low"), "Where are they?")

    assert (result.output, [call.args for call in result.tool_calls]) == (
        "Both shipped.",
        [{"order": "A7"}, {"order": "B8"}],
    )
    last = model_server.received[-1]
    assert (last.path, last.headers["anthropic-version"]) == ("/v1/messages", "2023-06-01")
    assert last.body["messages"][1]["content"] == list(INTERLEAVED)
    assert last.body["thinking"]["type"] == "enabled"


def test_a_script_plays_as_it_does_for_any_other_model(runtime, model_server):
    def find(order: str) -> str:
        return "shipped"

    model_server.script = scripted(
        fails(529), says("Wait.") + calls("find", order="A7"), says("Lost").cut_after(1), "Shipped."
    )
    result = runtime.run(Agent("desk", BUDGETED, instructions="Be brief.", tools=[find]), "Where is A7?")
    seen = model_server.received[-1].request
    assert (result.output, seen.frame.system, seen.frame.tools[0].name) == ("Shipped.", "Be brief.", "find")
    assert [(m.role, m.name, m.content) for m in seen.messages[1:]] == [
        ("assistant", "", "Wait."),
        ("tool", "find", "shipped"),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_own_client_reads_the_model_server(model_server, stream):
    from anthropic import Anthropic

    model_server.script = says("Wait a moment.") + calls("find", order="A7")
    asked = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with Anthropic(base_url=model_server.url.removesuffix("/v1"), api_key="none") as client:
        if stream:
            with client.messages.stream(**asked) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**asked)
    said, call = message.content
    assert (said.text, call.input, message.stop_reason) == ("Wait a moment.", {"order": "A7"}, "tool_use")


@pytest.mark.parametrize(
    ("model", "effort", "cap", "thinking", "level"),
    [
        ("claude-sonnet-4-5", "high", None, {"type": "enabled", "budget_tokens": 16384}, None),
        ("claude-sonnet-4-20250514", "high", 3000, {"type": "enabled", "budget_tokens": 1500}, None),
        ("claude-3-7-sonnet-latest", "low", 1025, {"type": "enabled", "budget_tokens": 1024}, None),
        ("claude-haiku-4-5", "high", 1000, None, None),
        ("claude-haiku-4-5", "none", None, {"type": "disabled"}, None),
        ("claude-opus-4-6", "minimal", 1000, {"type": "adaptive"}, "low"),
        ("us.anthropic.claude-sonnet-5-v1:0", "max", None, {"type": "adaptive"}, "max"),
        ("claude-mythos-preview", "high", None, {"type": "adaptive"}, "high"),
    ],
)
async def test_an_effort_takes_the_form_that_the_model_wants(server, model, effort, cap, thinking, level):
    claude(server, lambda _: [text("OK")])
    await ask(f"anthropic/{model}", reasoning_effort=effort, max_tokens=cap)
    [body] = server.requests
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, level)
    assert cap in (None, body["max_tokens"])


@pytest.mark.parametrize(
    ("effort", "complaint", "field", "value"),
    [
        (
            "low",
            "adaptive thinking is not supported on this model",
            "thinking",
            {"type": "enabled", "budget_tokens": 2048},
        ),
        (
            "none",
            '"thinking.type.disabled" is not supported. Use "between_tools".',
            "thinking",
            {"type": "between_tools"},
        ),
        (
            "none",
            '"thinking.type.disabled" is not supported for this model.',
            "output_config",
            {"effort": "low"},
        ),
        (None, "max_tokens: 64000 > 8192, which is the maximum allowed", "max_tokens", 8192),
        (None, "Your request did not allow prompt caching: unsupported model", "system", [text("Be brief.")]),
    ],
)
async def test_a_model_that_differs_from_its_generation_is_learned(server, effort, complaint, field, value):
    server.script = scripted(fails(400, message=complaint), "OK")
    for _ in range(2):
        await ask(ADAPTIVE, reasoning_effort=effort, system="Be brief.")
    assert [body.get(field) == value for body in server.requests] == [False, True, True]


@pytest.mark.parametrize("native", [{}, {"openai": {"items": [{"encrypted_content": "theirs"}]}}])
async def test_a_turn_that_began_without_thinking_ends_without_it_and_the_next_has_it(server, native):
    claude(server, lambda _: [text("OK")])
    call = ToolCall(id="functions.find:0", name="find")
    messages = answered(Message(role="assistant", calls=(call,), native=native))
    messages.append((await ask(BUDGETED, messages, tools=TOOLS, reasoning_effort="low")).message)
    await ask(BUDGETED, [*messages, user("More")], tools=TOOLS, reasoning_effort="low")
    assert ["thinking" in body for body in server.requests] == [False, True]
    assert "theirs" not in str(server.requests)


async def test_thinking_whose_signature_no_longer_holds_is_left_out_once_and_for_all(server):
    stale = (
        "messages.1.content.0: Invalid `signature` in `thinking` block. It is bound to another conversation."
    )
    server.script = scripted(
        streamed(thought("Old.", "old"), use("toolu_1")),
        fails(400, message=stale),
        streamed(thought("New.", "new"), use("toolu_2")),
        "Done.",
    )
    messages = [user("Hi")]
    for system in ("The first agent.", "The one that it handed off to.", "The one that it handed off to."):
        messages += answered((await ask(ADAPTIVE, messages, system=system, tools=TOOLS)).message)[1:]
    signed = [[word for word in ("'old'", "'new'") if word in str(body)] for body in server.requests]
    assert signed == [[], ["'old'"], [], ["'new'"]]


async def test_thinking_goes_to_no_other_provider_and_survives_an_edit_of_the_text(server):
    server.script = scripted(streamed(*INTERLEAVED), "OK")
    messages = answered((await ask(ADAPTIVE, tools=TOOLS)).message.replace(content="[removed]"))
    await ask("openai/test", messages, tools=TOOLS)
    await ask(ADAPTIVE, messages, tools=TOOLS)
    assert "sig-one" not in str(server.requests[1])
    assert server.requests[2]["messages"][1]["content"] == [
        *INTERLEAVED[:2], text("[removed]"), *INTERLEAVED[3:5], INTERLEAVED[6]
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("stop", "finish"),
    [("max_tokens", "length"), ("refusal", "content_filter")],
)
async def test_a_reply_that_was_stopped_says_so_and_keeps_no_unsigned_thought(server, stop, finish):
    server.script = streamed(thought("Half a", ""), stop=stop)
    got = await ask(ADAPTIVE)
    assert (got.finish, got.message.native, got.model, got.id) == (
        finish,
        {},
        "claude-sonnet-4-5-20250929",
        "msg_01",
    )


async def test_a_stream_that_breaks_off_is_no_reply_and_its_prompt_is_counted(server):
    events = streamed(use("toolu_1", order="A7"), cache_read_input_tokens=90).chunks
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    for ending in ((), (overloaded,), ({"type": "message_stop"},)):
        server.script = raw(*events[:3], *ending)
        failure = await failure_of(ADAPTIVE)
        assert (failure.kind, failure.usage.input_tokens) == ("unavailable", 100)


async def test_images_and_files_go_in_messages_and_in_tool_results(server):
    misnamed = Attachment(media_type="image/jpg", data=PNG.data)
    linked = Attachment(media_type="application/pdf", url="https://example.com/a.pdf", name="a.pdf")
    note = Attachment(media_type="text/csv", data=base64.b64encode(b"a,b").decode(), name="a.csv")
    _, called, result = answered(Message(role="assistant", calls=(ToolCall(id="c1", name="find"),)))
    messages = [
        Message(role="user", attachments=(misnamed, linked)),
        called,
        result.replace(attachments=(PNG, PDF, note)),
    ]
    claude(server, lambda _: [text("OK")])
    await ask(BUDGETED, messages, tools=TOOLS)
    first, _, last = server.received[0].request.messages
    assert (first.attachments, last.role, last.attachments) == ((PNG, linked), "tool", (PNG, PDF))
    assert last.content == "donea.csv:\na,b"


class Refund(BaseModel):
    cents: int = Field(ge=1)
    note: str | None = None


class Tally(BaseModel):
    counts: dict[str, int]


async def test_output_is_strict_unless_that_would_forbid_a_right_answer(server):
    for model, output in [(ADAPTIVE, Refund), (ADAPTIVE, Tally), ("claude/claude-3-5-haiku-latest", Refund)]:
        await ask(model, output_schema=output.model_json_schema(), tools=TOOLS)
    strict, *others = (got.request.frame.output_schema for got in server.received)
    cents = strict["properties"]["cents"]
    assert (strict["additionalProperties"], strict["required"], others) == (False, ["cents"], [None, None])
    assert "minimum" not in cents and "minimum: 1" in cents["description"]


async def test_a_schema_that_is_refused_costs_only_its_own_request_strictness(server):
    server.script = scripted(fails(400, message="Schema is too complex."), "OK")
    for _ in range(2):
        await ask(ADAPTIVE, output_schema=Refund.model_json_schema())
    assert ["output_config" in body for body in server.requests] == [True, False, True]


CHAT_ANSWER = {"choices": [{"message": {"role": "assistant", "content": "Over chat."}}]}


@pytest.mark.parametrize(
    "refusal",
    [
        reply({"detail": "Not Found"}, 404),
        reply({"type": "error", "error": {"type": "not_found_error", "message": "Not found"}}, 404),
        reply({"message": "Missing Authentication Token"}, 403),
        reply({"error": {"message": "Invalid URL (POST /v1/messages)"}}, 400),
        reply("", 405),
        reply("", 501),
        reply("", 302, location="/login"),
        reply(b"<html>The proxy's home page</html>"),
        reply(delta("stop", content="Any path gets this.")),
    ],
)
async def test_a_proxy_with_only_chat_completions_is_found_out_once(server, site, monkeypatch, refusal):
    site.routes |= {"/v1/messages": refusal, "/v1/chat/completions": reply(CHAT_ANSWER)}
    monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{site.url}/v1")
    assert [(await ask(BUDGETED)).message.content for _ in range(2)] == ["Over chat."] * 2
    assert [seen.target for seen in site.seen] == ["/v1/messages", *["/v1/chat/completions"] * 2]
    assert {seen.headers["Authorization"] for seen in site.seen} == {"Bearer key-for-anthropic-only"}


async def test_a_bare_server_error_is_got_round_but_teaches_nothing(server, site):
    site.routes |= {
        "/v1/messages": reply(b"not implemented", 500),
        "/v1/chat/completions": reply(CHAT_ANSWER),
    }
    model = Endpoint(BUDGETED, base_url=site.url)
    assert (await ask(model)).message.content == "Over chat."
    assert (await failure_of(model, [Message(role="user", attachments=(PDF,))])).retryable
    site.routes["/v1/messages"] = reply(b"".join(streamed(text("Over Messages.")).chunks))
    assert (await ask(model)).message.content == "Over Messages."


async def test_a_proxy_with_only_messages_keeps_its_own_error(server, site):
    site.routes |= {
        "/anthropic/v1/messages": reply({"error": "Invalid API key"}, 401),
        "/anthropic/chat/completions": reply("", 404),
    }
    failure = await failure_of(Endpoint(BUDGETED, base_url=f"{site.url}/anthropic"))
    assert failure.kind == "authentication"


async def test_an_address_that_names_chat_completions_gets_it_at_once(server):
    await ask(
        Endpoint(BUDGETED, base_url=f"{server.url}/chat/completions"),
        reasoning_effort="high",
        max_tokens=1000,
    )
    [got] = server.received
    assert got.path == "/v1/chat/completions" and not {"thinking", "cache_control"} & got.body.keys()


SAID = st.sampled_from(["", " \n", "Hello", "\ud83d"])
STEPS = st.tuples(st.sampled_from(["system", "user", "assistant"]), SAID, st.integers(0, 2), st.booleans())


@settings(derandomize=True, deadline=None, database=None, max_examples=80)
@given(st.lists(STEPS, max_size=6), st.sampled_from([None, 1, 1024, 1025, 9000]), st.booleans())
def test_any_transcript_becomes_a_request_that_the_api_accepts(steps, cap, has_tools):
    messages = []
    for at, (role, said, count, has_thought) in enumerate(steps):
        made = tuple(ToolCall(id=f"c:{at}.{n}", name="find") for n in range(count * (role == "assistant")))
        native = {"anthropic": {"blocks": [thought("Hm.", "sig")]}} if has_thought else {}
        messages.append(Message.model_construct(role=role, content=said, calls=made, native=native))
        messages += [
            Message.model_construct(role="tool", call_id=c.id, content=said, is_error=True) for c in made
        ]
    dialect = dialect_for(PROFILES["anthropic"], "claude-sonnet-4-5", None)
    config = RequestConfig(
        system="Be brief.", tools=TOOLS * has_tools, max_tokens=cap, reasoning_effort="high"
    )
    writer = MessagesWriter("anthropic", "claude-sonnet-4-5", "anthropic", dialect, {})
    assert fault_in(json.loads(writer.body(ModelRequest(config, messages)))) is None
