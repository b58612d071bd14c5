"""What each provider is sent: options under its own names, roles in its order, and attachments."""

import base64
import json

import pytest

from perdure import DefinitionError, Endpoint
from perdure.core.messages import Attachment, Message, ToolCall, user
from perdure.core.model import ToolSpec
from perdure.core.providers import PROFILES, dialect_for
from perdure.testing import fails, scripted
from support.models import answered, ask, failure_of

TOOLS = (ToolSpec(name="find"),)
SCHEMA = {"type": "object", "properties": {"total": {"type": "integer"}}, "required": ["total"]}
CAPS = {"max_tokens", "max_completion_tokens", "max_output_tokens"}
PNG = Attachment(media_type="image/png", data="AAAA")
PDF = Attachment(media_type="application/pdf", data="BBBB", name="bill.pdf")


def refusal(message, status=400):
    return fails(status, message=message)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        *((f"{p}/gpt-5", "max_completion_tokens") for p in ("openai", "azure_openai", "groq", "bedrock")),
        *((f"{p}/m", "max_tokens") for p in ("openai", "mistral", "ollama", "deepseek", "anthropic", "vllm")),
    ],
)
async def test_an_output_cap_goes_under_the_one_name_that_the_server_honours(server, model, name):
    await ask(model, max_tokens=64)
    assert {cap: server.requests[0][cap] for cap in CAPS & server.requests[0].keys()} == {name: 64}


async def test_unset_options_are_not_sent_and_a_zero_is(server):
    for provider in PROFILES:
        await ask(f"{provider}/m")
        required = ["max_tokens"] if provider == "anthropic" else []
        assert server.requests[-1].keys() - {"stream_options"} == {"model", "stream", "messages", *required}
    await ask("mistral/m", temperature=0)
    assert server.requests[-1]["temperature"] == 0
    assert "stream_options" not in server.requests[-1]


@pytest.mark.parametrize(
    ("model", "complaint", "gone"),
    [
        ("openai/alias", "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.", "max_tokens"),
        ("openai/gpt-5", "extra_forbidden: max_completion_tokens", "max_completion_tokens"),
        ("azure/old", "Unrecognized request argument supplied: stream_options", "stream_options"),
        ("vllm/m", "This model does not support response_format json_schema", "response_format"),
    ],
)
async def test_a_refused_wording_is_changed_once_and_remembered(server, model, complaint, gone):
    server.script = scripted(refusal(complaint), "OK")
    for _ in range(2):
        await ask(model, max_tokens=64, output_schema=SCHEMA)
    assert [gone in body for body in server.requests] == [True, False, False]
    assert [[body[cap] for cap in CAPS & body.keys()] for body in server.requests] == [[64]] * 3


@pytest.mark.parametrize("option", [{"temperature": 0.2}, {"reasoning_effort": "high"}])
async def test_what_the_user_asked_for_is_never_dropped_to_get_through(server, option):
    server.script = refusal(f"Unsupported parameter: '{min(option)}' is not supported with this model.")
    failure = await failure_of("openai/gpt-5", **option)
    assert (failure.kind, len(server.requests)) == ("bad_request", 1)
    assert min(option) in str(failure)


@pytest.mark.parametrize(
    ("provider", "effort", "sent"),
    [
        ("gemini", "low", {"reasoning_effort": "low"}),
        ("openrouter", "low", {"reasoning": {"effort": "low"}}),
        ("deepseek", "max", {"reasoning_effort": "max"}),
        ("deepseek", "none", {"thinking": {"type": "disabled"}}),
        ("anthropic", "low", {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        ("anthropic", "high", {"thinking": {"type": "enabled", "budget_tokens": 4000}}),
    ],
)
async def test_reasoning_effort_is_put_as_each_provider_reads_it(server, provider, effort, sent):
    await ask(f"{provider}/m", reasoning_effort=effort, max_tokens=8000)
    assert {name: v for name, v in server.requests[0].items() if "reason" in name or "think" in name} == sent


async def test_a_claude_that_wants_adaptive_thinking_gets_it(server):
    server.script = scripted(refusal('"thinking.type.enabled" is not supported. Use "adaptive".'), "OK")
    await ask("anthropic/m", reasoning_effort="high")
    body = server.requests[1]
    assert (body["thinking"], body["output_config"]) == ({"type": "adaptive"}, {"effort": "high"})


@pytest.mark.parametrize(
    ("model", "with_tools", "without"),
    [("azure/m", True, True), ("vllm/m", False, True), ("ollama/m", False, True), ("claude/m", False, False)],
)
async def test_a_schema_is_sent_only_where_it_works_and_leaves_calls_possible(
    server, model, with_tools, without
):
    await ask(model, output_schema=SCHEMA, tools=TOOLS)
    await ask(model, output_schema=SCHEMA)
    assert ["response_format" in body for body in server.requests] == [with_tools, without]


async def test_strict_mode_is_asked_for_only_when_the_schema_allows_it(server):
    optional = {"type": "object", "properties": SCHEMA["properties"]}
    for schema in (SCHEMA, optional, {"type": "array", "items": SCHEMA}):
        await ask("azure/m", output_schema=schema)
    assert [body.get("response_format", {}).get("json_schema") for body in server.requests] == [
        {"name": "output", "schema": {**SCHEMA, "additionalProperties": False}, "strict": True},
        {"name": "output", "schema": optional, "strict": False},
        None,
    ]


async def test_azure_is_found_from_its_endpoint_and_named_by_deployment(server, monkeypatch):
    monkeypatch.delenv("AZURE_BASE_URL")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("v1"))
    await ask("azure_openai/production")
    monkeypatch.setenv(
        "AZURE_OPENAI_ENDPOINT", f"{server.url}/deployments/old/chat/completions?api-version=1"
    )
    await ask("azure_openai/old")
    paths = [got.path for got in server.received]
    assert paths == ["/openai/v1/chat/completions", "/v1/deployments/old/chat/completions"]
    assert server.requests[0]["model"] == "production"


@pytest.mark.parametrize("provider", ["openai", "xai", "perplexity"])
def test_responses_is_spoken_at_the_providers_own_address_and_chat_to_a_proxy(provider):
    profile = PROFILES[provider]
    assert dialect_for(profile, "m", None).api == "responses"
    assert dialect_for(profile, "m", "https://proxy.example/v1").api == "chat"


async def test_another_providers_transcript_is_put_in_a_form_that_mistral_accepts(server):
    calls = (ToolCall(id="toolu_01/long+id", name="find"), ToolCall(id="call_0", name="find"))
    said = Message(role="assistant", content="Done.")
    messages = [*answered(Message(role="assistant", calls=calls)), user("More"), user("And"), said, said]
    await ask("mistral/m", [*messages, Message(role="system", content="Be brief.")], tools=TOOLS)
    sent = server.requests[0]["messages"]
    assert "".join(message["role"][0] for message in sent) == "uattauauau"
    ids = [call["id"] for call in sent[1]["tool_calls"]]
    assert ids == [message["tool_call_id"] for message in sent[2:4]]
    assert len(set(ids)) == 2 and all(len(each) == 9 and each.isalnum() for each in ids)
    assert (sent[5]["content"], sent[-1]["content"]) == ("More\n\nAnd", "Be brief.")


async def test_earlier_calls_are_told_in_words_where_a_request_without_tools_may_hold_none(server):
    call = ToolCall(id="call_0", name="find", args={"id": "A7"})
    await ask("anthropic/m", answered(Message(role="assistant", calls=(call,))))
    sent = server.received[0].request.messages
    assert [(message.role, message.calls) for message in sent] == [
        ("user", ()),
        ("assistant", ()),
        ("user", ()),
    ]
    assert '{"id": "A7"}' in sent[1].content and "done" in sent[2].content


async def test_images_and_files_arrive_whole_on_both_apis(server, api):
    linked = Attachment(media_type="image/*", url="https://example.com/a.png")
    note = Attachment(media_type="text/csv", data=base64.b64encode("a,é".encode()).decode(), name="a.csv")
    await ask(messages=[Message(role="user", content="Read:", attachments=(PNG, linked, PDF, note))])
    message = server.received[0].request.messages[0]
    assert (message.content, message.attachments) == ("Read:a.csv:\na,é", (PNG, linked, PDF))


async def test_a_tools_files_stay_in_its_result_or_follow_it_with_its_name(server, api):
    made = (ToolCall(id="c1", name="plot"), ToolCall(id="c2", name="find"))
    *before, first, second = answered(Message(role="assistant", calls=made))
    await ask(messages=[*before, first.replace(attachments=(PNG,)), second.replace(attachments=(PDF,))])
    sent = server.received[0].request.messages[2:]
    if api == "responses":
        assert [(each.call_id, each.attachments) for each in sent] == [("c1", (PNG,)), ("c2", (PDF,))]
    else:
        assert [each.attachments for each in sent] == [(), (), (PNG, PDF)]
        assert sent[2].content.endswith("1. file.png, from plot (call c1)\n2. bill.pdf, from find (call c2)")


@pytest.mark.parametrize("model", ["gemini/m", "anthropic/m", "openai/gpt-5"])
async def test_schemas_are_rewritten_for_the_provider_on_every_api(server, api, model):
    pair = {"type": "array", "prefixItems": [{"type": "number"}] * 2, "maxItems": 2}
    schema = {"type": "object", "properties": {"at": pair}, "required": ["at"]}
    await ask(model, tools=(ToolSpec(name="go", input_schema=schema),))
    await ask(model, output_schema=schema)
    with_tool, with_output = (got.request.frame for got in server.received)
    for sent in (with_tool.tools[0].input_schema, with_output.output_schema):
        assert sent["properties"]["at"]["items"] == {"type": "number"}


@pytest.mark.parametrize(("provider", "part"), [("mistral", "document_url"), ("gemini", "image_url")])
async def test_a_document_goes_in_the_part_that_the_provider_reads(server, provider, part):
    await ask(f"{provider}/m", [Message(role="user", attachments=(PDF,))])
    [sent] = server.requests[0]["messages"][0]["content"]
    assert sent["type"] == part and "data:application/pdf;base64,BBBB" in json.dumps(sent)


@pytest.mark.parametrize(
    ("provider", "attachment", "cause"),
    [
        ("ollama", PDF, "cannot read 'bill.pdf'"),
        ("anthropic", Attachment(media_type="audio/wav", data="CCCC", name="a.wav"), "cannot read 'a.wav'"),
        ("azure", Attachment(media_type="application/pdf", url="https://example.com/a.pdf"), "its path"),
    ],
)
async def test_a_file_that_the_provider_would_not_read_is_refused(server, provider, attachment, cause):
    failure = await failure_of(f"{provider}/m", [Message(role="user", attachments=(attachment,))])
    assert cause in str(failure) and not server.requests


async def test_an_endpoint_adds_its_own_headers_and_fields(server, api):
    headers = {"authorization": "Bearer gateway-pass", "X-Team": "billing"}
    own = Endpoint("openai/m", extra_headers=headers, extra_body={"top_p": 0.5, "temperature": 1})
    server.script = scripted(fails(401, message="gateway-pass is for billing"), "OK")
    assert "[secret] is for billing" in str(await failure_of(own, temperature=0))
    await ask("openai/m")
    first, plain = server.received
    assert (first.headers.getall("Authorization"), first.headers["x-team"]) == (
        [headers["authorization"]],
        "billing",
    )
    assert (first.body["top_p"], first.body["temperature"], "top_p" in plain.body) == (0.5, 1, False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"extra_body": {"stream": False}}, "cannot set 'stream'"),
        ({"extra_body": {"stop": {"a"}}}, "JSON object"),
        ({"extra_headers": {"X-Key": "one\ntwo"}}, "one line"),
        ({"extra_headers": {"X-Key": None}}, "names to text"),
        ({"extra_headers": {"X-Key": "${KEY}"}}, "value itself"),
    ],
)
def test_unusable_extras_are_refused_at_once(options, cause):
    with pytest.raises(DefinitionError, match=cause):
        Endpoint("openai/m", **options)
