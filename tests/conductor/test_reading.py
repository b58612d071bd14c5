"""`from_agent_config`: every dialect, and a named refusal for whatever cannot be honoured."""

import json

import pytest
from conductor.ai import agents as theirs
from conductor.ai.agents.config_serializer import AgentConfigSerializer
from hypothesis import given, settings, strategies as st

from perdure import DefinitionError
from perdure.activities.tools.outbound import OutboundPolicy
from perdure.adapters.conductor import (
    external_names,
    from_agent_config,
    required_workers,
    to_workflow_def,
)
from perdure.adapters.conductor.tasks import wire_messages
from perdure.core import limits

MODEL = "openai/gpt-4o"
URL = "https://charts.example.com/api"
TIDE = {"name": "tide", "inputSchema": {"type": "object"}}


def agent(name="desk", **fields):
    return {"name": name, "model": MODEL, **fields}


def with_tool(**fields):
    return agent(tools=[TIDE | fields])


def http(**config):
    return with_tool(toolType="http", config={"url": URL, **config})


def team(**fields):
    return agent(agents=[agent("pilot"), agent("clerk")], **fields)


def refusal(config, **options):
    with pytest.raises(DefinitionError) as refused:
        from_agent_config(config, **options)
    return str(refused.value)


def test_null_and_the_servers_defaults_mean_the_same_as_nothing():
    noisy = agent(maxTurns=0, timeoutSeconds=0, external=False, tools=None, router=None, strategy="parallel")
    definition = from_agent_config(noisy)
    assert definition == from_agent_config(agent())
    assert (definition.max_turns, definition.timeout_seconds, definition.approval_scope) == (25, None, "turn")


def test_dialects_of_one_tool_give_one_definition():
    def mcp(**config):
        return from_agent_config(with_tool(toolType="mcp", config=config))

    assert mcp(serverUrl=URL, headers={}, toolNames=["a"]) == mcp(server_url=URL, tool_names=["a"])
    spelt_out = http(method="GET", accept=["application/json"], contentType="application/json")
    assert from_agent_config(http(method="get")) == from_agent_config(spelt_out)


def test_a_team_without_a_model_is_not_taken_for_an_external_agent():
    config = {"name": "line", "external": True, "strategy": "sequential", "agents": [agent()]}
    assert from_agent_config(config).shape == "sequential"
    assert external_names(agent(agents=[config])) == []


def test_external_agents_are_listed_and_then_filled_in():
    named = {"name": "billing", "external": True, "maxTurns": 25, "timeoutSeconds": 0}
    as_tool = {"name": "ask", "toolType": "agent_tool", "config": {"agentConfig": named | {"name": "legal"}}}
    config = agent(agents=[named], tools=[as_tool])
    assert external_names(config) == ["billing", "legal"]
    known = {name: from_agent_config(agent(name, instructions="Help.")) for name in external_names(config)}
    assert from_agent_config(config, external=known.get).children == (known["billing"], known["legal"])
    assert refusal(config).startswith("agentConfig.agents[0].external: no agent named 'billing'")


def test_only_the_clients_functions_are_required_workers_and_each_gets_its_queue():
    config = agent(
        tools=[TIDE | {"guardrails": [{"name": "sane", "taskName": "sane_task"}]}, *http()["tools"]],
        guardrails=[{"name": "cards", "guardrailType": "regex", "patterns": ["4"]}],
        stopWhen={"taskName": "desk_stop_when"},
        termination={"type": "max_message", "maxMessages": 3},
    )
    config["tools"][1]["name"] = "wind"
    definition = from_agent_config(config, queue_for=lambda name: f"wire-{name}")
    assert sorted(required_workers(definition)) == ["desk_stop_when", "sane_task", "tide"]
    assert [tool.function.task_queue for tool in definition.tools] == ["wire-tide", ""]


def test_typescripts_retry_settings_are_honoured_even_when_zero():
    function = from_agent_config(with_tool(retryCount=0, timeoutSeconds=7)).tools[0].function
    assert (function.retries, function.timeout_seconds) == (0, 7)
    assert from_agent_config(with_tool()).tools[0].function.retries == 2


def test_approval_on_an_mcp_entry_covers_all_its_tools():
    [server] = from_agent_config(
        with_tool(toolType="mcp", approvalRequired=True, config={"server_url": URL})
    ).toolsets
    assert server.function.config["approval_required"] is True


def test_the_clients_default_for_max_tools_sets_no_limit():
    def limit(most):
        config = with_tool(toolType="mcp", config={"server_url": URL, "max_tools": most})
        return from_agent_config(config).toolsets[0].function.config.get("max_tools")

    assert (limit(64), limit(5)) == (None, 5)


def test_in_a_swarm_a_speaker_left_out_of_the_transitions_hands_over_to_nobody():
    definition = from_agent_config(team(strategy="swarm", allowedTransitions={"desk": ["pilot"]}))
    assert definition.allowed_transitions == {"desk": ("pilot",), "pilot": (), "clerk": ()}


def test_model_options_are_honoured():
    definition = from_agent_config(
        agent(
            instructions="Help.", enablePlanning=True, thinkingConfig={"enabled": True, "budgetTokens": 4096}
        )
    )
    assert definition.reasoning_effort == "medium"
    assert definition.instructions.startswith("Help.\n\n") and "plan" in definition.instructions
    routed = from_agent_config(team(strategy="router", router=agent("chooser", temperature=0)))
    assert routed.temperature == 0


def test_retry_on_an_input_guardrail_ends_the_run_as_it_does_in_the_client():
    [rail] = from_agent_config(agent(guardrails=[{"position": "input", "onFail": "retry"}])).guardrails
    assert rail.on_fail == "raise"


def test_commands_and_code_that_the_client_runs_itself_are_its_own_tools():
    coder = theirs.Agent(name="coder", model=MODEL, local_code_execution=True, cli_allowed_commands=["ls"])
    definition = from_agent_config(AgentConfigSerializer().serialize(coder))
    assert required_workers(definition) == ["coder_execute_code", "coder_run_command"]


def remembered(*messages):
    return from_agent_config(agent(memory={"messages": list(messages)})).memory


def test_typescripts_memory_is_read_and_survives_a_round_trip():
    memory = remembered(
        {"role": "user", "content": "Tide?"},
        {"role": "tool", "name": "tide", "args": {"port": "Hull"}},
        {"role": "tool", "name": "tide", "result": {"metres": 4}},
    )
    _, call, result = memory
    assert (call.calls[0].args, result.call_id) == ({"port": "Hull"}, call.calls[0].id)
    assert result.content == '{"metres": 4}'
    assert remembered(*wire_messages(memory)) == memory


def test_half_a_tool_exchange_in_memory_becomes_text():
    memory = remembered(
        {"role": "tool", "message": "Low", "toolCallId": "gone"},
        {"role": "tool_call", "tool_calls": [{"name": "tide", "input": {}}]},
    )
    assert [(message.role, message.calls) for message in memory] == [("user", ()), ("assistant", ())]
    assert "Low" in memory[0].content and "tide" in memory[1].content


def test_an_unknown_key_is_tolerated_and_named_in_the_log(caplog):
    assert from_agent_config(agent(colour="teal")) == from_agent_config(agent())
    assert "colour" in caplog.text


def regex(pattern):
    return agent(guardrails=[{"guardrailType": "regex", "patterns": [pattern]}])


REFUSED = [
    ("", []),
    (".name", agent(name=7)),
    (".model", {"name": "desk"}),
    (".model", agent(model="gpt-4o")),
    (".external", {"name": "desk", "external": True}),
    (".maxTurns", agent(maxTurns="many")),
    (".maxTurns", agent(maxTurns=True)),
    (".maxTokens", agent(maxTokens=0)),
    (".timeoutSeconds", agent(timeoutSeconds=-1)),
    (".max_turns", agent(max_turns=2)),
    (".baseUrl", agent(baseUrl=URL)),
    (".router.baseUrl", team(strategy="router", router=agent(baseUrl=URL))),
    (".router.tools", team(strategy="router", router=with_tool())),
    (".instructions", agent(instructions={"type": "prompt_template", "name": "greeting"})),
    (".strategy", agent(strategy="plan_execute", planner=agent())),
    (".strategy", team(strategy="vote")),
    (".synthesize", team(synthesize=False)),
    (".outputType.schema", agent(outputType={"schema": {"$schema": 7}})),
    (".planSource", agent(planSource={"tool": "plans"})),
    (".maskedFields", agent(maskedFields=["card"])),
    (".cliConfig", agent(cliConfig={"enabled": True})),
    (".codeExecution", agent(codeExecution={"enabled": True})),
    ("._framework", agent(_framework="skill")),
    (".outputType.schema", agent(outputType={"className": "Notice"})),
    (".requiredTools[0]", agent(requiredTools=["tide"])),
    (".prefillTools[0].toolName", agent(prefillTools=[{"toolName": "tide"}])),
    (
        ".callbacks[0].position",
        team(strategy="parallel", callbacks=[{"position": "after_tool", "taskName": "t"}]),
    ),
    (
        ".termination.conditions[0].type",
        agent(termination={"type": "or", "conditions": [{"type": "unknown"}]}),
    ),
    (".guardrails[0].patterns[0]", regex("(")),
    (".guardrails[0].patterns[0]", regex("((a{999}){999}){999}")),
    (".guardrails[0].policy", agent(guardrails=[{"guardrailType": "llm", "model": MODEL}])),
    (".memory.messages[0].role", agent(memory={"messages": [{"role": "narrator"}]})),
    (".tools[0].toolType", with_tool(toolType="cli")),
    (".tools[0].toolType", with_tool(toolType="generate_image")),
    (".tools[0].approval_required", with_tool(approval_required=True)),
    (".tools[0].aprovalRequired", with_tool(aprovalRequired=True)),
    (".tools[0].needsApproval", with_tool(needsApproval=True)),
    (".tools[0].config.approvalRequired", with_tool(config={"approvalRequired": True})),
    (".approvalRequired", agent(approvalRequired=True)),
    (".tools[0].inputSchema", with_tool(inputSchema={"type": "thing"})),
    (".tools[0].config.url", with_tool(toolType="http")),
    (".tools[0].config", http(url="file:///etc/hosts")),
    (".tools[0].config.command", with_tool(toolType="mcp", config={"command": "charts"})),
    (".agents[0].tools[0].name", agent(agents=[agent("pilot", tools=[{}])])),
]


@pytest.mark.parametrize(("path", "config"), REFUSED, ids=[path for path, _ in REFUSED])
def test_a_refusal_names_the_field(path, config):
    assert refusal(config).startswith(f"agentConfig{path}: ")


@pytest.mark.parametrize(
    ("field", "member"),
    [
        ("agents", agent(agents=[agent("twin"), agent("twin")])),
        ("tools", team(strategy="sequential", tools=[TIDE])),
        ("allowedTransitions", team(strategy="swarm", allowedTransitions={"desk": ["nobody"]})),
        ("temperature", agent(temperature=9)),
    ],
)
def test_the_engines_own_refusals_use_the_wires_spelling(field, member):
    message = refusal(agent("root", agents=[member]))
    assert message.startswith("agentConfig.agents[0]: ") and f"`{field}`" in message


def test_a_literal_credential_is_refused_unquoted_unless_payloads_are_encrypted():
    config = http(headers={"Authorization": "Bearer hunter2hunter2"})
    assert "${NAME}" in refusal(config) and "hunter2" not in refusal(config)
    assert from_agent_config(config, policy=OutboundPolicy(allow_literal_credentials=True)).tools


def test_a_policy_limits_secrets_and_hosts_at_any_depth():
    inner = http(headers={"Authorization": "Bearer ${OPENAI_API_KEY}"})
    config = with_tool(toolType="agent_tool", config={"agentConfig": inner})
    message = refusal(config, policy=OutboundPolicy(["CHART_KEY"]))
    assert message.startswith("agentConfig.tools[0].config.agentConfig.tools[0].config: ")
    assert "OPENAI_API_KEY" in message
    assert "refused" in refusal(http(), policy=OutboundPolicy(allowed_hosts=["wind.example.com"]))


def test_depth_is_refused_just_past_its_limit():
    def nested(levels):
        return (
            with_tool(toolType="agent_tool", config={"agentConfig": nested(levels - 1)})
            if levels
            else agent()
        )

    assert len(list(from_agent_config(nested(limits.MAX_DEPTH)).walk())) == limits.MAX_DEPTH + 1
    assert "levels deep" in refusal(nested(limits.MAX_DEPTH + 1))
    endless = agent()
    endless["agents"] = [endless]
    assert "levels deep" in refusal(endless)
    assert external_names(endless) == []


def test_what_json_cannot_hold_is_refused_or_mended():
    assert "not JSON" in refusal(agent(temperature=float("nan")))
    assert from_agent_config(agent(instructions="a\ud800")).encoded()


WHOLE = team(
    strategy="swarm",
    tools=[
        TIDE
        | {"guardrails": [{"guardrailType": "regex", "patterns": ["a"]}], "config": {"credentials": ["K"]}},
        {"name": "wind", "toolType": "http", "inputSchema": {"properties": {}}, "config": {"url": URL}},
        {"name": "charts", "toolType": "mcp", "config": {"server_url": URL, "headers": {"A": "b"}}},
        {"name": "ask", "toolType": "agent_tool", "config": {"agentConfig": agent("legal")}},
    ],
    handoffs=[{"target": "pilot", "type": "on_condition"}],
    termination={"type": "and", "conditions": [{"type": "token_usage", "maxTotalTokens": 9}]},
    memory={"messages": [{"role": "tool_call", "tool_calls": [{"name": "tide"}]}, {"role": "tool"}]},
    outputType={"schema": {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object"}},
    gate={"text": "NO"},
    timeoutSeconds=5,
)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@settings(max_examples=250, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, len(list(places(WHOLE))) - 1),
    st.sampled_from([None, True, -1, 10**400, 1.5, "", "é ${", [], [[]], [None], {}, {"a": None}]),
)
def test_any_damaged_config_either_compiles_or_is_refused_by_path(place, junk):
    config = json.loads(json.dumps(WHOLE))
    holder, key = list(places(config))[place]
    holder[key] = junk
    try:
        definition = from_agent_config(config)
    except DefinitionError as error:
        assert str(error).startswith("agentConfig")
    else:
        assert type(definition).model_validate_json(definition.encoded()) == definition
        assert to_workflow_def(definition)["tasks"]
