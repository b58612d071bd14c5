"""A server that cuts a long prompt in silence is found out by its token counts. This one is a stand-in."""

import re

import pytest

from perdure import Agent, Endpoint, tool
from perdure.testing import calls, raw, says, scripted
from support.durable import unique

SENTENCE = "The warehouse confirmed that the parcel left on Tuesday, and it has not been scanned since. "


def cutting(context, *, drops_messages=False, cuts=None):
    """A server that reads the end of what does not fit. Ollama first drops the oldest messages."""

    def reply(request):
        def count(text):
            return 4 + len(re.findall(r"\w{1,7}|[^\w\s]", text))

        sizes, system = [count(message.content) for message in request.messages], count(request.frame.system)
        whole = system + sum(sizes)
        while drops_messages and len(sizes) > 1 and system + sum(sizes) > context:
            del sizes[0]
        read = min(system + sum(sizes), context)
        if cuts is not None:
            cuts.append(whole > read)
        choice = {"delta": {"content": "Whole" if read == whole else "Cut"}, "finish_reason": "stop"}
        usage = {"prompt_tokens": read, "completion_tokens": 1}
        return raw({"id": "chatcmpl-1", "choices": [choice], "usage": usage}, "[DONE]")

    return scripted(reply)


@pytest.mark.parametrize(
    ("model", "context", "sentences"),
    [
        ("ollama/m", 2_048, 110),
        ("ollama/m", 3_000, 400),
        ("llamacpp/m", 2_048, 400),
        ("openai/qwen", 4_095, 900),
    ],
)
def test_a_question_that_was_cut_is_a_named_stop(runtime, server, model, context, sentences):
    server.script = cutting(context)
    endpoint = Endpoint(model, base_url=server.url)
    result = runtime.run(Agent("reader", endpoint, instructions="Answer in French."), SENTENCE * sentences)

    assert (result.stop_reason, result.output) == ("context_overflow", None)
    assert result.usage.input_tokens == context * len(server.received)
    assert f"read {context} tokens" in result.error and ("OLLAMA_" in result.error) == ("ollama" in model)


def test_a_conversation_is_compacted_as_soon_as_its_oldest_message_is_dropped(runtime, server):
    server.script, agent = (
        cutting(2_000, drops_messages=True, cuts=(cuts := [])),
        Agent(unique("chat"), "ollama/m"),
    )
    answers = [runtime.run(agent, f"{n}. {SENTENCE * 12}", session_id="s").output for n in range(16)]

    assert answers == ["Whole"] * 16 and 0 < sum(cuts) <= 4


@pytest.mark.parametrize(
    "text",
    [
        SENTENCE * 200,
        "x" * 50_000,
        "1234567890" * 900,
        "我们的订单还没有发货。" * 500,
        "| -- " * 3_000,
        " " * 9_000 + "Hi",
    ],
    ids=["prose", "one word", "digits", "Chinese", "punctuation", "spaces"],
)
def test_a_prompt_that_was_read_whole_is_never_taken_for_cut(runtime, server, text):
    server.script = cutting(10**6)
    assert runtime.run(Agent("reader", "ollama/m"), text).output == "Whole"


@pytest.mark.parametrize(
    ("model", "tokens"), [("ollama/m", 10), ("ollama/m", 1_000), ("openai/claude-proxy", 333)]
)
def test_a_made_up_count_and_a_proxy_that_omits_cached_tokens_are_not_judged(runtime, server, model, tokens):
    @tool
    def read() -> str:
        return SENTENCE * 400

    server.script = scripted(calls("read"), says("Done", input_tokens=tokens))
    assert (
        runtime.run(Agent("reader", Endpoint(model, base_url=server.url), tools=[read]), "Go").output
        == "Done"
    )


def test_a_count_that_is_a_power_of_two_by_chance_is_no_cut(runtime, server):
    server.script = cutting(10**6)
    result = runtime.run(Agent("reader", "ollama/m"), "word " * 1_016)
    assert (result.output, result.usage.requests, result.usage.input_tokens) == ("Whole", 2, 2 * 1_024 + 30)
