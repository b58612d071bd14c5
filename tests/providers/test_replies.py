"""Replies as servers really send them."""

import asyncio
import json

import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities.providers.apis.chat_reply import ChatParser
from perdure.activities.providers.apis.responses import ResponsesParser
from perdure.activities.providers.reply_builder import ReplyBuilder
from perdure.core.model import ModelFailure, ToolSpec
from perdure.sdk.testing.scripted_model import calls, event, raw, says
from support.models import answered, ask, delta, fragment, until

quick = settings(derandomize=True, deadline=None, database=None, max_examples=100)
A, B = '{"x": 1}', '{"x": 2}'
TWO = [("a", {"x": 1}), ("b", {"x": 2})]
TWICE = [("a", {"x": 1}), ("a", {"x": 2})]
ONE = [("a", {"x": 1})]

# fmt: off
STREAMS = {
    "both at index 0": ([fragment("a", A, id="1", index=0), fragment("b", B, id="2", index=0)], TWO),
    "no index": ([fragment("a", A[:3], id="1"), fragment(None, A[3:]), fragment("a", B, id="2")], TWICE),
    "no id": ([fragment("a", A, index=0), fragment("a", B, index=1, id="")], TWICE),
    "neither": ([fragment("a", A), fragment("a", B)], TWICE),
    "neither, names first": ([fragment("a"), fragment(None, A), fragment("a"), fragment(None, B)], TWICE),
    "one id, two indexes": ([fragment("a", A, id="1", index=0), fragment("b", B, id="1", index=1)], TWO),
    "one id, one index": ([fragment("a", A, id="1", index=0), fragment("a", B, id="1", index=0)], TWICE),
    "interleaved": ([fragment("a", "", index=0), fragment("b", "", index=1),
                     fragment(None, A, index=0), fragment(None, B, index=1)], TWO),
    "interleaved by id": ([fragment("a", "", id="1", index=0), fragment("b", "", id="2", index=0),
                           fragment(None, A, id="1", index=0), fragment(None, B, id="2", index=0)], TWO),
    "name on every piece": ([fragment("a", part, id="1", index=0) for part in (A[:3], A[3:], "")], ONE),
    "fresh ids": ([fragment("a", A[:3], id="1", index=0), fragment("", A[3:], id="2", index=0)], ONE),
    "fresh index on every piece": ([fragment("a", "", id="1", index=0), fragment(None, A, index=1)], ONE),
    "repeated whole": ([fragment("a", A, id="1", index=0)] * 2, ONE),
    "placeholder first": ([fragment("a", "{}", id="1", index=0), fragment(None, A, index=0)], ONE),
    "name in pieces": ([fragment("get_", index=0), fragment("time", A, index=0)], [("get_time", {"x": 1})]),
    "no arguments": ([fragment("a", "", id="1"), fragment("b", None, id="2")], [("a", {}), ("b", {})]),
    "object for arguments": ([fragment("a", {"x": 1}, id="1")], ONE),
    "null for arguments": ([fragment("a", "null", id="1")], [("a", {})]),
    "encoded twice": ([fragment("a", json.dumps(A), id="1")], ONE),
    "named parameters": ([delta(tool_calls=[{"function": {"name": "a", "parameters": {"x": 1}}}])], ONE),
    "indexes as text": ([fragment("a", "", index="0"), fragment("b", "", index="1"),
                         fragment(None, A, index="0"), fragment(None, B, index="1")], TWO),
    "legacy function_call": ([delta(function_call={"name": "a", "arguments": A})], ONE),
}
# fmt: on


@pytest.mark.parametrize("case", STREAMS)
async def test_streamed_calls_are_told_apart_and_go_back_as_json_strings(server, case):
    chunks, expected = STREAMS[case]
    server.script = raw(*chunks, delta("stop"))
    reply = await ask(tools=(ToolSpec(name="get_time"),))
    assert [(call.name, call.args) for call in reply.message.calls] == expected
    assert not any(call.problem for call in reply.message.calls)

    await ask(messages=answered(reply.message))
    sent = server.requests[1]["messages"][1]["tool_calls"]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [args for _, args in expected]


@pytest.mark.parametrize(
    ("arguments", "finish", "problem"),
    [
        ('{"order": "A', "length", "cut off"),
        ("", "length", "cut off"),
        ('{"order": ', "stop", "not valid JSON"),
        ("[1]", "stop", "JSON object"),
        ('{"cents": NaN}', "stop", "NaN"),
        ('{"cents": 1e999}', "stop", "too large"),
        ('{"a":' * 65 + "1" + "}" * 65, "stop", "levels deep"),
        ("[" * 100_000, "stop", "levels deep"),
    ],
    ids=lambda value: value[:16],
)
async def test_an_unusable_call_is_marked_and_never_sent_back_broken(server, api, arguments, finish, problem):
    server.script = calls("a", x=1) + calls("refund").but(raw=arguments, finish=finish)
    reply = await ask()
    whole, broken = reply.message.calls
    assert (whole.args, whole.problem, broken.args, reply.finish) == ({"x": 1}, "", {}, finish)
    assert problem in broken.problem

    await ask(messages=answered(reply.message))
    assert server.received[1].request.messages[1].calls[1].args == {}


async def test_calls_in_a_reply_that_a_filter_stopped_do_not_run(server, api):
    server.script = calls("refund", order="A7").but(finish="content_filter")
    reply = await ask()
    assert (reply.finish, reply.message.calls) == ("content_filter", ())


async def test_an_end_marker_does_not_complete_a_call_whose_arguments_never_came(server):
    refund = ToolSpec(name="refund", input_schema={"properties": {"order": {"type": "string"}}})
    server.script = raw(fragment("refund", "", id="1"), "[DONE]")
    with pytest.raises(ModelFailure, match="before the reply was complete"):
        await ask(tools=(refund,))
    assert (await ask(tools=(ToolSpec(name="refund"),))).message.calls[0].args == {}


async def test_chunks_without_choices_or_deltas_lose_nothing(server):
    server.script = raw(
        {"choices": [], "prompt_filter_results": []},
        delta(content="Hel"),
        {"choices": [{"index": 0, "delta": None}]},
        delta("length", content="lo"),
        {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]},
        {"choices": None, "usage": {"prompt_tokens": 7, "completion_tokens": 2}},
    )
    reply = await ask()
    assert (reply.message.content, reply.finish, reply.usage.total_tokens) == ("Hello", "length", 9)


async def test_running_usage_counts_once_and_includes_hidden_reasoning(server):
    def usage(n):
        return {"usage": {"prompt_tokens": 10, "completion_tokens": n, "total_tokens": 40 + n}}

    server.script = raw(
        delta(content="a") | usage(1), delta(content="b") | usage(2), delta("stop") | usage(3)
    )
    usage = (await ask("gemini/test")).usage
    assert (usage.input_tokens, usage.output_tokens, usage.reasoning_tokens, usage.requests) == (
        10,
        33,
        30,
        1,
    )


@pytest.mark.parametrize("extra", [{}, {"delta": None}, {"delta": {"content": ""}}])
async def test_plain_json_in_answer_to_a_stream_request_is_accepted(server, extra):
    call = {"function": {"name": "a", "arguments": ""}}
    body = {"choices": [{"message": {"content": "Hi", "tool_calls": [call, call]}, **extra}]}
    server.script = raw(b"\n\n", json.dumps(body, indent=2).encode())
    pieces = []
    reply = await ask(on_text=pieces.append)
    assert (pieces, len(reply.message.calls)) == (["Hi"], 2)


async def test_thinking_is_not_the_answer_and_a_refusal_is_not_a_normal_finish(server):
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]},
        {"type": "text", "text": "Yes"},
    ]
    server.script = {"parts": raw(delta("stop", content=parts)), "no": raw(delta("stop", refusal="No."))}
    assert (await ask("mistral/parts")).message.content == "Yes"
    refused = await ask("openai/no")
    assert (refused.message.content, refused.finish) == ("No.", "content_filter")


async def test_split_surrogates_are_joined_and_lone_ones_replaced(server):
    server.script = raw(
        *(delta(content=text) for text in ("a\ud83d", "\ude00", "\udc00b\ud83d")),
        fragment("a", '{"\\ud800": "\\udc00"}'),
        delta("stop"),
    )
    pieces = []
    reply = await ask(on_text=pieces.append)
    assert "".join(pieces) == reply.message.content == "a😀\ufffdb\ufffd"
    assert json.loads(reply.encoded())["message"]["calls"][0]["args"] == {"\ufffd": "\ufffd"}


@pytest.mark.parametrize(
    ("model", "reported", "cost"),
    [
        ("openai/gpt-4o", {}, 2.5 + 1.0),
        ("openai/gpt-4o", {"prompt_tokens_details": {"cached_tokens": 1_000_000}}, 1.25 + 1.0),
        ("openrouter/any/model", {"cost": 0.25}, 0.25),
        ("openai/never-heard-of", {}, None),
        ("ollama/gpt-4o", {}, None),
        ("openai/gpt-4o", {"prompt_tokens": None, "completion_tokens": None}, None),
    ],
)
async def test_cost_is_known_or_unknown_but_never_a_false_zero(server, model, reported, cost):
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 100_000, **reported}
    server.script = raw(delta("stop", content="Hi") | {"usage": usage})
    assert (await ask(model)).usage.cost_usd == cost


async def test_a_deployment_is_priced_as_the_model_behind_it(server):
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0}
    server.script = raw(delta("stop", content="Hi") | {"model": "gpt-4o-2024-08-06", "usage": usage})
    assert (await ask("azure/production")).usage.cost_usd == 2.5


async def test_turns_share_one_connection(server, api):
    for _ in range(3):
        await ask()
    assert len({got.port for got in server.received}) == 1


async def test_hundreds_of_streams_are_open_at_once(server):
    async def when_all_are_here(_):
        await until(lambda: len(server.received) == 320)
        return says("Together", piece_delay=0.001)

    server.script = when_all_are_here
    replies = await asyncio.gather(*(ask() for _ in range(320)))
    assert {reply.message.content for reply in replies} == {"Together"}


@quick
@given(
    st.lists(st.text(), max_size=5), st.sampled_from(["\n\n", "\r\n\r\n", "\r\r", "\n"]), st.integers(1, 40)
)
def test_text_survives_any_line_ending_and_any_split_of_the_bytes(pieces, ending, size):
    events = [json.dumps(delta(content=piece), ensure_ascii=False) for piece in pieces]
    events.append('{"choices":\ndata: [{"finish_reason": "stop"}]}')
    body = ("\ufeff: hello\n" + "".join(f"data:{one}{ending}" for one in events)).rstrip().encode()
    reader = ChatParser(draft := ReplyBuilder(len))
    for at in range(0, len(body), size):
        reader.feed(body[at : at + size])
    reader.close()
    assert draft.reply(draft.tokens()).message.content == "".join(pieces)


junk = st.sampled_from([None, True, -1, 1e99, float("nan"), "", "x", "\ud800", "{", [], [1], {}, {"a": []}])


def shaped(**fields):
    return st.fixed_dictionaries({}, optional={name: junk | value for name, value in fields.items()})


function = shaped(name=junk, arguments=junk)
details = st.lists(shaped(type=st.just("reasoning.text"), text=junk), max_size=2)
call = shaped(id=junk, index=junk, function=function, extra_content=junk)
choice = shaped(finish_reason=junk, delta=shaped(content=junk, tool_calls=call, reasoning_details=details))
item = shaped(type=st.sampled_from(["message", "function_call", "reasoning"]), content=junk, arguments=junk)
usage = shaped(prompt_tokens=junk, total_tokens=junk, prompt_tokens_details=junk)


@quick
@given(st.lists(shaped(choices=choice, usage=usage, output=item, type=junk, model=junk), max_size=3))
def test_any_events_give_a_recordable_reply_or_a_classified_failure(events):
    for reader in (
        ChatParser(ReplyBuilder(len), (), ("reasoning_details",)),
        ResponsesParser(ReplyBuilder(len)),
    ):
        try:
            reader.feed(b"".join(map(event, [*events, "[DONE]"])))
            reader.close()
            reply = reader.draft.reply(reader.draft.tokens())
        except ModelFailure as failure:
            assert str(failure).isprintable()
        else:
            assert type(reply).model_validate_json(reply.encoded()) == reply
