"""Agents from YAML and JSON files."""

import dataclasses
import json

import pytest

from perdure import (
    Agent,
    DefinitionError,
    ModelGuardrail,
    RegexGuardrail,
    agent_tool,
    ask_person,
    max_messages,
    text_mention,
    tool,
    tool_result,
)
from perdure.sdk.agent_files.loader import load_agent
from perdure.sdk.agent_files.schema import AgentFields
from perdure.testing import calls, scripted

M = "openai/gpt-4o"
BASE = f"name: desk\nmodel: {M}\n"


@tool
def find(order: str) -> str:
    """Find an order."""
    return f"found {order}"


def test_a_file_defines_the_same_agent_as_python_does(write):
    write("team/billing.json", json.dumps({"name": "billing", "model": M, "tools": ["find", "ask_person"]}))
    path = write(
        "team/desk.yaml",
        """
        x-shared: &shared {model: openai/gpt-4o, temperature: 2e-1}
        name: desk
        <<: *shared
        strategy: swarm
        termination:
          any: [{text_mention: DONE}, {all: [{max_messages: 9}, {tool_result: find}]}]
        handoffs:
          billing: {tool_result: {tool: find, contains: late}}
        allowed_transitions: {desk: billing}
        guardrails:
          - {patterns: '\\d{16}', on_fail: fix}
          - {model: openai/gpt-4o, policy: Be kind.}
        agents:
          - billing.json
          - name: sales
            <<: *shared
            output_type: {type: object, required: [no]}
            tools:
              - {agent: billing.json, name: ask_billing, approval_required: true}
        """,
    )
    billing = Agent("billing", M, tools=[find, ask_person()])
    sales = Agent(
        "sales",
        M,
        temperature=0.2,
        output_type={"type": "object", "required": ["no"]},
        tools=[agent_tool(billing, name="ask_billing", approval_required=True)],
    )
    desk = Agent(
        "desk",
        M,
        temperature=0.2,
        strategy="swarm",
        termination=text_mention("DONE") | (max_messages(9) & tool_result("find")),
        handoffs={"billing": tool_result("find", contains="late")},
        allowed_transitions={"desk": ["billing"]},
        guardrails=[RegexGuardrail(r"\d{16}", on_fail="fix"), ModelGuardrail(M, "Be kind.")],
        agents=[billing, sales],
    )
    assert load_agent(path, tools=[find]).compile().definition == desk.compile().definition


def test_every_field_of_an_agent_can_be_written_in_a_file():
    assert set(AgentFields.model_fields) == {field.name for field in dataclasses.fields(Agent)}


def test_a_team_from_a_file_runs(write, runtime, model_server):
    model_server.script = {"a": scripted(calls("find", order="A7"), "First."), "b": scripted("Second.")}
    members = "[{name: one, model: openai/a, tools: find}, {name: two, model: openai/b}]"
    result = runtime.run(
        load_agent(write("a.yml", f"name: t\nstrategy: sequential\nagents: {members}"), [find]), "Go"
    )
    assert (result.output, result.tool_calls[0].result) == ("Second.", "found A7")


@pytest.mark.parametrize(
    ("text", "field", "value"),
    [
        ("maxTurns: '7'", "max_turns", 7),
        ("Max-Turns: 010", "max_turns", 10),
        ("max_tokens: 4000.0", "max_tokens", 4000),
        ("max_turns:", "max_turns", 25),
        ("compaction: No", "compaction", False),
        ("description: no", "description", "no"),
        ("instructions: Be brief.  # Why not?", "instructions", "Be brief."),
        ("instructions: 'Refund #12'", "instructions", "Refund #12"),
        ("tools: a, b", "tools", ["a", "b"]),
        ("tools:\n- a\n-\n", "tools", ["a"]),
        ("metadata: {at: 1:30, 2: 2026-01-02}", "metadata", {"at": "1:30", "2": "2026-01-02"}),
        ("strategy: Round Robin\nagents: {name: a, model: openai/x}", "strategy", "round_robin"),
        ("---\n", "name", "desk"),
    ],
)
def test_values_are_read_as_people_mean_them(write, text, field, value):
    assert getattr(load_agent(write("a.yaml", BASE + text)), field) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", [".yaml", ".JSON"])
def test_files_saved_on_windows_are_read(folder, encoding, suffix):
    text = json.dumps({"name": "café", "model": M}, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (path := folder / f"a{suffix}").write_bytes(text.encode(encoding))
    assert load_agent(path).name == "café"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instruction: x", "unknown field `instruction`. Did you mean `instructions`?"),
        (
            "agents: [{name: a, model: openai/x}, {name: b, max_turns: many}]",
            "`agents[1].max_turns` must be a whole",
        ),
        ("agents: [{model: openai/x}]", "`agents[0].name` is missing"),
        ("agents: [billing]", "`agents[0]` must be an agent's fields, or a .yaml or .json file"),
        ("agents: [none.yaml]", "there is no such file"),
        ("agents: [a.yaml]", "include each other"),
        ("agents: [{name: b}]", "Agent 'b': it has no `model`"),
        ("strategy: circle", "`strategy` must be 'handoff'"),
        ("max_tokens: 4.000", "Write 4 or 4000"),
        ("max_tokens: 4,000", "in digits only"),
        ("max_turns: true", "`max_turns` must be a number"),
        ("temperature: 0,5", "`temperature` must be a number such as 0.5"),
        ("temperature: 7", "`temperature` must be from 0 to 2"),
        ("description: 1.10", "must be text (put it in quotes)"),
        ("tools: [a, a]", "holds the name 'a' 2 times"),
        ("tools: [{name: a, approval_required: false}]", "`tools[0]` must be a tool's name"),
        ("guardrails: [{patterns: '('}]", "`guardrails[0]` is wrong"),
        ("termination: DONE", "`termination` must be one rule"),
        ("output_type: {type: nothing}", "`output_type`"),
        ("model: openai/x", "line 3: `model` is given twice"),
        ("max_turns: 1\nmaxTurns: 2", "gives `max_turns` twice"),
        ("instructions: Refund order #12 only", "line 3: the # would cut this text short"),
        ("instructions: Note: be brief", 'line 3: a ": " is not allowed'),
        ("tools:\n\t- a", "line 4: YAML allows no tab"),
        ("max_turns:\xa05\ntools: a", "line 3: replace the no-break space"),
        ("---\nname: other", "line 4: a second document"),
        ("description: !!python/name:os.getcwd", "line 3: could not determine a constructor"),
        ("metadata: &m {again: *m}", "an alias holds itself"),
        ("metadata: " + "[" * 5000 + "]" * 5000, "levels deep"),
        (
            "x-0: &a0 {a: 1}\n"
            + "".join(f"x-{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40)),
            "200,000",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_names_the_file_and_the_field_or_line(write, text, message):
    with pytest.raises(DefinitionError) as raised:
        load_agent(path := write("a.yaml", BASE + text))
    assert str(raised.value).startswith(str(path))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"[]", "must be a mapping of fields"),
        (b'{"name": "a",\n}', "no comments or last commas"),
        (b'{"name": "a", "name": "b"}', "`name` appears twice"),
        (b'{\n"name": "caf\xe9"}', "line 2: this is not UTF-8"),
        (b'```json\n{"name": "a"}\n```', "Markdown fence"),
        (b" " * 5_000_000, "4 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_says_why(folder, data, message):
    (path := folder / "a.json").write_bytes(data)
    with pytest.raises(DefinitionError, match=message):
        load_agent(path)


def test_a_fault_in_an_included_file_names_that_file(write):
    write("parts/b.yaml", "name: b\nmodel: gpt")
    with pytest.raises(DefinitionError, match=r"^parts/b\.yaml: Agent 'b': `model`"):
        load_agent(write("a.yaml", BASE + r"agents: [parts\b.yaml]").name)


def test_two_tools_of_one_name_are_told_apart_by_their_agent(write):
    other = tool(lambda: "other", name="find", description="Another.")
    holders = [Agent("eu", M, tools=[find]), Agent("us", M, tools=[other])]
    with pytest.raises(DefinitionError, match=r"eu\.find, us\.find"):
        load_agent(write("a.yaml", BASE + "tools: [find]"), holders)
    assert load_agent(write("a.yaml", BASE + "tools: [us.find]"), holders).tools == [other]
