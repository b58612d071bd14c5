"""A long run reads its prompt from the cache, and every kind of token has its price."""

import pytest

from perdure import Agent, Endpoint, tool
from perdure.cli.terminal.wording import spent
from perdure.core.activity_io import Turn
from perdure.core.messages import Message, ToolCall, user
from perdure.core.model import ToolSpec
from perdure.core.usage import Usage
from perdure.testing import raw
from perdure.worker.telemetry.span_attributes import of_reply
from support.claude import PromptCache, claude, streamed, text, use
from support.models import answered, ask, delta

SONNET = "anthropic/claude-sonnet-4-5"
TOOLS = (ToolSpec(name="find"),)


def filler(tokens):
    return "word" * tokens


@pytest.mark.parametrize("model", [SONNET, "openrouter/anthropic/claude-sonnet-4.5"])
async def test_each_turn_reads_all_of_the_one_before_however_many_blocks_it_adds(server, model):
    messages = [user("Begin.")]
    for turn, count in enumerate([1, 30, 0, 2, 1]):
        await ask(model, messages, system=filler(2000), tools=TOOLS)
        made = tuple(ToolCall(id=f"c{turn}_{n}", name="find") for n in range(count))
        messages = [*messages, *answered(Message(role="assistant", content="Well.", calls=made))[1:]]
        messages += [] if count else [user("Go on.")]
    await ask(model, [user("Another run.")], system=filler(2000), tools=TOOLS)

    cache = PromptCache()
    *turns, other = [cache.usage(body) for body in server.requests]
    assert [each["cache_read_input_tokens"] for each in turns[1:]] == [
        sum(each.values()) for each in turns[:-1]
    ]
    assert other["cache_read_input_tokens"] > 2000
    assert max(str(body).count("cache_control") for body in server.requests) <= 4


async def test_only_claude_gets_breakpoints_and_an_endpoint_may_change_them(server):
    hour = {"type": "ephemeral", "ttl": "1h"}
    await ask("openrouter/openai/gpt-5", system="Be brief.")
    await ask(Endpoint(SONNET, extra_body={"cache_control": None}), system="Be brief.", tools=TOOLS)
    await ask(Endpoint(SONNET, extra_body={"cache_control": hour}), system="Be brief.")
    *plain, longer = server.requests
    assert "cache_control" not in str(plain) and "cache_control" not in longer
    assert (
        longer["system"][0]["cache_control"] == longer["messages"][0]["content"][0]["cache_control"] == hour
    )


@pytest.mark.soak
def test_the_price_of_fifty_turns_with_and_without_the_cache(runtime, model_server):
    @tool(effect="read")
    def find(page: int) -> str:
        return filler(1800)

    def reply(turns):
        return [use(f"toolu_{turns}", page=turns)] if turns < 49 else [text("Done.")]

    costs = []
    for model in (Endpoint(SONNET, extra_body={"cache_control": None}), SONNET):
        claude(model_server, reply, output_tokens=200)
        agent = Agent("reader", model, instructions=filler(9000), tools=[find], max_turns=50)
        usage = runtime.run(agent, "Read it all.").usage
        print(usage.requests, "requests,", spent(usage))
        costs.append(usage.cost_usd)
    assert usage.requests == 50 and costs[1] < costs[0] / 5


async def test_reads_and_both_kinds_of_write_have_their_own_prices(server):
    server.script = streamed(
        text("OK"),
        input_tokens=1000,
        output_tokens=100,
        cache_read_input_tokens=50_000,
        cache_creation_input_tokens=30_000,
        cache_creation={"ephemeral_5m_input_tokens": 20_000, "ephemeral_1h_input_tokens": 10_000},
    )
    usage = (await ask(SONNET)).usage
    assert (usage.input_tokens, usage.cached_tokens, usage.cache_write_tokens) == (81_000, 50_000, 30_000)
    assert usage.cost_usd == pytest.approx(
        (1000 * 3 + 100 * 15 + 50_000 * 0.3 + 20_000 * 3.75 + 10_000 * 6) / 1e6
    )


@pytest.mark.parametrize(
    "written", [{"prompt_tokens_details": {"cache_write_tokens": 900}}, {"cache_creation_input_tokens": 900}]
)
async def test_writes_are_priced_over_chat_completions_too(server, written):
    server.script = raw(delta("stop", content="OK") | {"usage": {"prompt_tokens": 1000, **written}})
    usage = (await ask(Endpoint(SONNET, base_url=f"{server.url}/chat/completions"))).usage
    assert (usage.input_tokens, usage.cost_usd) == (1000, pytest.approx((100 * 3 + 900 * 3.75) / 1e6))


@pytest.mark.parametrize(
    ("stated", "cost"),
    [
        ({"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.025, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}, 0.525),
        ({"cost": 0, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0, "is_byok": True}, 0.003),
        ({"cost": 0, "is_byok": False}, 0),
    ],
)
async def test_openrouter_costs_its_fee_and_what_the_users_own_key_was_billed(server, stated, cost):
    server.script = raw(delta("stop", content="OK") | {"usage": {"prompt_tokens": 1000, **stated}})
    assert (await ask("openrouter/anthropic/claude-sonnet-4.5")).usage.cost_usd == pytest.approx(cost)


async def test_a_span_names_the_response_and_counts_its_cache(server):
    server.script = streamed(text("OK"), cache_read_input_tokens=70, cache_creation_input_tokens=20)
    found = of_reply(None, Turn(**dict(await ask(SONNET))), content=False)
    assert (found["gen_ai.response.model"], found["gen_ai.response.id"]) == (
        "claude-sonnet-4-5-20250929",
        "msg_01",
    )
    parts = ("", "cache_read.", "cache_creation.")
    assert [found[f"gen_ai.usage.{part}input_tokens"] for part in parts] == [100, 70, 20]


def test_the_command_line_shows_cached_tokens():
    usage = Usage(input_tokens=9000, output_tokens=100, cached_tokens=8000, priced_usd=0.01)
    assert spent(usage) == "9,100 tokens (8,000 cached), $0.0100"
