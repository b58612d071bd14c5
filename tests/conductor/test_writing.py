"""`to_agent_config` against the real Python client, building each agent with both."""

import json
from typing import Annotated, Any, Literal, Optional

import pytest
from conductor.ai import agents as theirs
from conductor.ai.agents.config_serializer import AgentConfigSerializer
from conductor.ai.agents.gate import TextGate
from pydantic import BaseModel, Field

import perdure as ours
from perdure import Agent, DefinitionError, tool
from perdure.adapters.conductor import from_agent_config, to_agent_config

MODEL = "openai/gpt-4o"
URL = "https://charts.example.com/mcp"
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}


class Notice(BaseModel):
    port: str
    safe: bool = True


def tide(port: str) -> dict:
    """Give the tide."""


def book(
    berth: int,
    crew: list[str],
    stores: dict[str, float],
    notice: Notice,
    extra: Any,
    depth: Annotated[float, Field(gt=0)] = 2.0,
    side: Literal["port", "starboard"] = "port",
    note: Optional[str] = None,  # noqa: UP045 - the client tells the two spellings apart
    tug: bool | None = None,
) -> list[dict]:
    """Book a berth.

    Args:
        berth: Its number.
    """


def ring() -> None: ...


def polite(text: str) -> bool:
    return True


def pair(sdk, **options):
    pilot = sdk.Agent(name="pilot", model=MODEL, instructions="Steer.", tools=[sdk.tool(tide)], **options)
    return [pilot, sdk.Agent(name="clerk", model="anthropic/claude-sonnet-4-5")]


def one(sdk, **options):
    return sdk.Agent(name="desk", model=MODEL, **options)


def spelt(sdk, our_way, their_way):
    return our_way if sdk is ours else their_way


def secrets(sdk):
    return spelt(sdk, {}, {"credentials": ["WIND_KEY"]})


AGENTS = {
    "bare": one,
    "options": lambda sdk: one(
        sdk,
        instructions="Greet.",
        temperature=0,
        max_tokens=256,
        max_turns=3,
        timeout_seconds=90,
        reasoning_effort="low",
        metadata={"team": None},
        **spelt(
            sdk,
            {"context_tokens": 9000, "max_messages": 12},
            {"context_window_budget": 9000, "memory": theirs.ConversationMemory(max_messages=12)},
        ),
    ),
    "instructions by function": lambda sdk: one(sdk, instructions=lambda: "Worked out."),
    "tools of many types": lambda sdk: one(sdk, tools=[sdk.tool(f) for f in (tide, book, ring)]),
    "tool options": lambda sdk: one(
        sdk, tools=[sdk.tool(name="ebb", approval_required=True, timeout_seconds=30, max_calls=2)(tide)]
    ),
    "tool guardrails": lambda sdk: one(
        sdk,
        tools=[sdk.tool(guardrails=[sdk.Guardrail(polite, position="input"), sdk.RegexGuardrail("x")])(tide)],
    ),
    "http": lambda sdk: one(
        sdk,
        tools=[
            sdk.http_tool("wind", "Wind.", "https://wind.example.com/now"),
            sdk.http_tool(
                "log",
                "Log it.",
                "https://wind.example.com/log",
                method="post",
                headers={"X-Units": "knots", "Authorization": "Bearer ${WIND_KEY}"},
                input_schema=SCHEMA,
                **secrets(sdk),
            ),
        ],
    ),
    "mcp": lambda sdk: one(
        sdk,
        tools=[
            sdk.mcp_tool("https://charts.example.com/mcp"),
            sdk.mcp_tool(
                "https://buoys.example.com/mcp",
                name="buoys",
                description="Buoys.",
                headers={"X-Key": "${WIND_KEY}"},
                tool_names=["find"],
                max_tools=5,
                **secrets(sdk),
            ),
        ],
    ),
    "agents as tools": lambda sdk: one(
        sdk,
        tools=[
            sdk.agent_tool(pair(sdk)[0]),
            sdk.agent_tool(pair(sdk)[1], name="write", description="Write."),
        ],
    ),
    "typed output": lambda sdk: one(sdk, output_type=Notice),
    "guardrails": lambda sdk: one(
        sdk,
        guardrails=[
            sdk.Guardrail(polite, position="input"),
            sdk.RegexGuardrail([r"\d{16}"], name="cards", on_fail="retry", max_retries=1),
            sdk.RegexGuardrail("^OK", mode="allow", message="Say OK."),
            spelt(sdk, ours.ModelGuardrail, theirs.LLMGuardrail)(MODEL, "Be kind.", max_tokens=50),
        ],
    ),
    "termination": lambda sdk: one(
        sdk,
        termination=spelt(
            sdk,
            (ours.text_mention("OVER") & ours.max_messages(8)) | ours.stop_message() | ours.token_usage(900),
            (theirs.TextMentionTermination("OVER") & theirs.MaxMessageTermination(8))
            | theirs.StopMessageTermination()
            | theirs.TokenUsageTermination(max_total_tokens=900),
        ),
    ),
    "stop when": lambda sdk: one(
        sdk,
        **spelt(
            sdk,
            {"termination": ours.stop_message() | polite},
            {"termination": theirs.StopMessageTermination(), "stop_when": polite},
        ),
    ),
    "handoff": lambda sdk: one(sdk, agents=pair(sdk), tools=[sdk.tool(ring)]),
    "chain": lambda sdk: pair(sdk)[0] >> pair(sdk)[1] >> one(sdk),
    **{
        strategy: lambda sdk, strategy=strategy: sdk.Agent(
            name="desk", agents=pair(sdk, introduction="I steer."), strategy=strategy
        )
        for strategy in ("sequential", "parallel", "round_robin", "random", "manual")
    },
    "text gate": lambda sdk: pair(sdk, gate=spelt(sdk, ours.text_mention("NO"), TextGate("NO", False)))[0],
    "function gate": lambda sdk: pair(sdk, gate=polite)[0],
    "router agent": lambda sdk: one(
        sdk,
        agents=pair(sdk),
        strategy="router",
        router=sdk.Agent(name="chooser", model=MODEL, instructions="Pick."),
    ),
    "router function": lambda sdk: one(sdk, agents=pair(sdk), strategy="router", router=polite),
    "swarm": lambda sdk: one(
        sdk,
        agents=pair(sdk),
        strategy="swarm",
        synthesize=False,
        allowed_transitions={"desk": ["pilot"], "pilot": ["clerk"]},
        handoffs=spelt(
            sdk,
            {
                "clerk": ours.text_mention("notice"),
                "pilot": ours.tool_result("tide", contains="high"),
                "desk": polite,
            },
            [
                theirs.OnTextMention(target="clerk", text="notice"),
                theirs.OnToolResult(target="pilot", tool_name="tide", result_contains="high"),
                theirs.OnCondition(target="desk", condition=polite),
            ],
        ),
    ),
}


def clients_config(name):
    return json.loads(json.dumps(AgentConfigSerializer().serialize(AGENTS[name](theirs))))


@pytest.mark.parametrize("name", AGENTS)
def test_the_config_equals_the_python_clients(name):
    assert to_agent_config(AGENTS[name](ours)) == clients_config(name)


@pytest.mark.parametrize("name", AGENTS)
def test_a_clients_config_is_written_back_as_it_was_read(name):
    config = clients_config(name)
    expected = clients_config(name)
    if name == "tool guardrails":  # On a tool, either position checks the call's arguments.
        expected["tools"][0]["guardrails"][1]["position"] = "input"
    assert to_agent_config(from_agent_config(config)) == expected


def test_the_order_of_tools_and_a_routers_own_settings_are_kept_at_any_depth():
    def build(sdk):
        mixed = sdk.Agent(name="mixed", model=MODEL, tools=[sdk.mcp_tool(URL), sdk.tool(tide)])
        holder = sdk.Agent(name="holder", model=MODEL, tools=[sdk.mcp_tool(URL), sdk.agent_tool(mixed)])
        chooser = sdk.Agent(name="chooser", model=MODEL, temperature=0, max_turns=1)
        return one(sdk, agents=[holder], strategy="router", router=chooser)

    assert to_agent_config(build(ours)) == AgentConfigSerializer().serialize(build(theirs))


def test_full_schemas_keep_what_the_client_cannot_describe():
    [written] = to_agent_config(one(ours, tools=[book]), full_schemas=True)["tools"]
    assert written["inputSchema"]["properties"]["side"]["enum"] == ["port", "starboard"]
    assert written["description"] == "Book a berth."


def test_a_schema_and_a_description_that_were_written_out_are_kept():
    schema = {"type": "object", "properties": {"port": {"enum": ["Hull"]}}}
    [written] = to_agent_config(one(ours, tools=[tool(tide, input_schema=schema, description="Ebb.")]))[
        "tools"
    ]
    assert (written["inputSchema"], written["description"]) == (schema, "Ebb.")


def test_hints_are_left_out():
    hinted = one(ours, tools=[tool(tide, effect="read", retries=3)])
    assert to_agent_config(hinted) == to_agent_config(one(ours, tools=[tide]))


def test_changing_the_config_leaves_the_agent_alone():
    agent = one(ours, tools=[ours.agent_tool(pair(ours)[1])])
    before = json.dumps(to_agent_config(agent))
    to_agent_config(agent)["tools"][0]["inputSchema"]["properties"].clear()
    assert json.dumps(to_agent_config(agent)) == before


def with_tool(made):
    return {"tools": [made]}


UNCARRIED = {
    "supervisor": {"agents": pair(ours), "strategy": "supervisor"},
    "fallback_models": {"fallback_models": ["openai/gpt-4o-mini"]},
    "protocol": {"protocol": "steps"},
    "compaction": {"compaction": False},
    "output_repairs": {"output_type": Notice, "output_repairs": 0},
    "instructions": {"instructions": lambda context: "Hello"},
    "position": {"guardrails": [ours.Guardrail(polite, position="tool")]},
    "termination": {"termination": ours.max_messages(3) & polite},
    "tool_result": {"termination": ours.tool_result("tide")},
    "gate": {"gate": ours.max_messages(3)},
    "handoffs": {"agents": pair(ours), "strategy": "swarm", "handoffs": {"clerk": ours.max_messages(3)}},
    "min_confidence": {"agents": pair(ours), "strategy": "router", "min_confidence": 0.5},
    "patterns": {"agents": pair(ours), "strategy": "router", "patterns": {"pilot": ["tide"]}},
    "once": with_tool(tool(tide, effect="once")),
    "task_queue": with_tool(tool(tide, task_queue="deep")),
    "approval_required": with_tool(tool(tide, approval_required=lambda port: True)),
    "`approval_required` of tool 'wind'": with_tool(
        ours.http_tool("wind", "Wind.", URL, approval_required=lambda **args: True)
    ),
    "approval_timeout_seconds": with_tool(tool(tide, approval_required=True, approval_timeout_seconds=5)),
    "arguments_in": with_tool(ours.http_tool("wind", "Wind.", URL, method="POST", arguments_in="query")),
    "command": with_tool(ours.mcp_tool(command="charts")),
    "exclude": with_tool(ours.mcp_tool(URL, exclude=["sink"])),
}


@pytest.mark.parametrize("feature", UNCARRIED)
def test_a_feature_that_the_format_lacks_is_refused_by_name(feature):
    team = Agent("harbour", agents=[one(ours, **UNCARRIED[feature])], strategy="sequential")
    with pytest.raises(DefinitionError, match=rf"^Agent 'desk': Conductor's .*{feature}"):
        to_agent_config(team)


def test_a_pipeline_and_a_model_with_its_own_key_are_refused():
    with pytest.raises(DefinitionError, match="`steps`"):
        to_agent_config(ours.Pipeline("line", steps=[polite]))
    with pytest.raises(DefinitionError, match="`model`") as refused:
        to_agent_config(Agent("desk", ours.Endpoint(MODEL, api_key="sk-own-key-123456")))
    assert "sk-own" not in str(refused.value)


def test_header_values_that_a_definition_left_on_its_worker_are_not_guessed():
    agent = one(ours, tools=[ours.http_tool("wind", "Wind.", URL, headers={"X-Units": "knots"})])
    with pytest.raises(DefinitionError, match="`headers`"):
        to_agent_config(agent.compile().definition)
