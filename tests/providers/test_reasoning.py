"""Reasoning goes back to the provider that made it, to nobody else, and is never the answer."""

import json

import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities.providers.config import API_VARIABLE
from perdure.activities.providers.endpoint import Endpoint
from perdure.activities.providers.thinking import ThinkingFilter
from perdure.core.messages import Message, ToolCall
from perdure.core.model import ToolSpec
from perdure.testing import fails, raw, says, scripted
from support.models import REASONING_ITEM, answered, ask, delta, failure_of, fragment, reasoned_call

TOOLS = (ToolSpec(name="find"),)
CALL = (fragment("find", "{}", index=0, id="call00001"), delta("tool_calls"))
WANTS_RESPONSES = "Function tools with reasoning_effort are not supported here. Use /v1/responses."


def thought(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def detail(**fields):
    return [{"type": "reasoning.text", "index": 0, **fields}]


async def second_request(server, first_model, second_model=None):
    """The body of the turn after a call, with the reply read back from history's JSON."""
    reply = (await ask(first_model, tools=TOOLS)).message
    assert reply.content == ""
    await ask(
        second_model or first_model, answered(Message.model_validate_json(reply.encoded())), tools=TOOLS
    )
    return server.requests[-1]


THINKERS = {
    "deepseek": ("reasoning_content", "Hm", "m.", "Hmm."),
    "vllm": ("reasoning", "Hm", "m.", "Hmm."),
    "mistral": ("content", [thought("Hm")], [thought("m.")], [thought("Hmm.")]),
    "openrouter": (
        "reasoning_details",
        detail(text="Hm"),
        detail(text="m.", signature="s1"),
        detail(text="Hmm.", signature="s1"),
    ),
}


@pytest.mark.parametrize("provider", THINKERS)
async def test_reasoning_goes_back_whole_to_its_provider_and_to_no_other(server, provider):
    field, first, second, whole = THINKERS[provider]
    server.script = scripted(raw(delta(**{field: first}), delta(**{field: second}), *CALL), "OK")
    assert (await second_request(server, f"{provider}/m"))["messages"][1][field] == whole
    for other in ("groq/m", "llamacpp/m", Endpoint(f"{provider}/m", base_url=server.url)):
        assert "Hm" not in json.dumps(await second_request(server, f"{provider}/m", other))


async def test_a_provider_that_demands_reasoning_gets_a_stand_in_for_anothers_calls(server):
    calls = (ToolCall(id="a", name="find"), ToolCall(id="b", name="find"))
    for model in ("deepseek/m", "gemini/m"):
        await ask(model, answered(Message(role="assistant", calls=calls)), tools=TOOLS)
    deepseek, gemini = (body["messages"][1] for body in server.requests)
    assert deepseek["reasoning_content"] == ""
    assert ["extra_content" in call for call in gemini["tool_calls"]] == [True, False]


async def test_responses_stores_nothing_and_carries_reasoning_items_forward(server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, "responses")
    server.script = scripted(reasoned_call("find"), "OK")
    body = await second_request(server, "openai/gpt-5")
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert body["input"][1:] == [
        REASONING_ITEM,
        {"type": "function_call", "call_id": "call_1", "name": "find", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "done"},
    ]
    assert "sealed" not in json.dumps(await second_request(server, "openai/gpt-5", "azure/gpt-5"))


async def test_responses_options_go_under_its_own_names(server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, "responses")
    await ask("openai/gpt-4o", system="Be brief.", max_tokens=64, reasoning_effort="low", tools=TOOLS)
    body = server.requests[0]
    assert (body["instructions"], body["max_output_tokens"]) == ("Be brief.", 64)
    assert (body["reasoning"], body["tools"][0]["strict"]) == ({"effort": "low"}, False)
    assert "include" not in body


async def test_reasoning_that_another_account_cannot_decrypt_costs_one_turn_its_items(server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, "responses")
    refused = fails(400, code="invalid_encrypted_content", message="It could not be verified.")
    server.script = scripted(reasoned_call("find"), refused, "OK")
    assert "sealed" not in json.dumps(await second_request(server, "openai/gpt-5"))
    assert "sealed" in json.dumps(await second_request(server, "openai/gpt-5"))


async def test_a_forced_api_is_not_left_and_the_refusal_is_shown(server, monkeypatch):
    monkeypatch.setenv(API_VARIABLE, "chat")
    server.script = fails(400, message=WANTS_RESPONSES)
    assert "/v1/responses" in str(await failure_of("openai/gpt-6", tools=TOOLS))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("\n<think>Is it {1}?</think>\n\nYes.", "Yes."),
        ("<think>No end", "<think>No end"),
        (" <thin", " <thin"),
        ("Write <think>x</think>.", "Write <think>x</think>."),
        (" <b>Yes</b>", " <b>Yes</b>"),
        ("<reasoning>We</reasoning><reasoning> add.</reasoning>\n<reasoning>\n</reasoning>4", "4"),
        ("<thinking> It is a sum. </thinking> Four.", "Four."),
        ("<thought>Add.</thought>[4]", "[4]"),
        ("[THINK]Add.[/THINK]<b>4</b>", "<b>4</b>"),
        ("◁think▷Add.◁/think▷4", "4"),
        ("<seed:think>Add.</seed:think>4", "4"),
        ("<|channel>thought\nAdd.<channel|>4", "4"),
        ("<|channel|>analysis<|message|>Add.<|end|><|start|>assistant<|channel|>final<|message|>4", "4"),
        ("<think>Add.</think>It ends at\n</think>\nThat is all.", "It ends at\n</think>\nThat is all."),
    ],
)
async def test_thinking_that_opens_the_text_is_neither_streamed_nor_the_answer(server, api, text, answer):
    server.script, pieces = says(text, piece_chars=3), []
    assert (await ask(on_text=pieces.append)).message.content == "".join(pieces) == answer


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("They want a sum.\n</think>\n\nFour.", "Four."),
        ("2 + 2 = 4</think>4", "4"),
        ("Easy. </think> Four.", "Four."),
        ("\n</think>\n\nFour.", "Four."),
        ('Is it {"sum": 5}? No.</seed:think>{"sum": 4}', '{"sum": 4}'),
        ("They ask what `</think>` is.\n</think>\nIt is `</think>`.", "It is `</think>`."),
    ],
)
async def test_thinking_that_the_servers_template_opened_is_cut_from_the_answer(server, api, text, answer):
    server.script = says(text, piece_chars=3)
    assert (await ask()).message.content == answer


async def test_thinking_that_the_template_opened_is_cut_before_a_call_too(server):
    server.script = raw(delta(content="Look it up.</think>"), fragment("find", "{}"), delta("tool_calls"))
    message = (await ask("vllm/m")).message
    assert (message.content, len(message.calls)) == ("", 1)


async def test_an_answer_that_talks_about_the_tags_is_kept_whole(server):
    for text in (
        "The tag </think> ends the reasoning.",
        "Split the text at </think>\nThen trim it.",
        "</think> is the closing tag.",
        "Use `</think>` or '</reasoning>' (</thought>) here.",
        "It ends with this tag:\n\n</think>\n\nThe answer follows.",
        "For example\n```\nHmm.\n</think>\nYes.\n```",
        '{"sample": "He said \\"hm</think>Yes"}',
        "<doc><reasoning>Cheap.</reasoning><pick>A</pick></doc>",
        "<think> and </think> enclose the reasoning.",
        "<reasoning>...</reasoning> is what Bedrock sends.",
        "</think>",
    ):
        server.script = says(text, piece_chars=3)
        assert (await ask("vllm/m")).message.content == text


def test_an_ordinary_answer_is_passed_on_piece_by_piece():
    pieces = ["If", " a ", "<", " b, ", "</", "think", "ing", " helps."]
    assert list(map(ThinkingFilter().answer_in, pieces)) == pieces


@settings(max_examples=200, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "<", " ", "a", "</", "think>", "[THINK]", "[/THINK]"])),
    st.integers(1, 9),
)
def test_how_text_is_split_does_not_change_what_counts_as_thinking(parts, size):
    def filtered(pieces):
        inline = ThinkingFilter()
        return "".join(map(inline.answer_in, pieces)) + inline.unclosed()

    text = "".join(parts)
    assert filtered(text[at : at + size] for at in range(0, len(text), size)) == filtered([text])
