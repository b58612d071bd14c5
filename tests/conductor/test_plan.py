"""The WorkflowDef: its wiring, its form in Conductor's own classes, and its scripts run in Node."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from conductor.client.configuration.configuration import Configuration
from conductor.client.http.api_client import ApiClient

import perdure
from perdure import Agent, AgentRuntime, DefinitionError, http_tool, mcp_tool, tool
from perdure.adapters.conductor import to_agent_config, to_workflow_def
from perdure.core.definitions import AgentDef

MODEL = "openai/gpt-4o"
KEYED = {"Authorization": "Bearer ${WIND_KEY}"}
TRAP = "${workflow.secrets.WIND_KEY}"
REFERENCE = re.compile(r"(?<!\$)\$\{([^}]*)\}")


def tide(port: str) -> dict:
    """Give the tide."""


@tool(approval_required=True)
def sluice(gate: str) -> str:
    """Open a gate."""


pilot = Agent("pilot", MODEL, instructions="Steer.", tools=[tide], max_turns=3)
clerk = Agent("the-clerk", MODEL, instructions=f"Write {TRAP}.", temperature=0.5)
keeper = Agent("keeper", MODEL, tools=[tide, sluice], timeout_seconds=90)
wind = http_tool("wind", "Wind.", "https://wind.example.com/{port}?unit=kn", headers=KEYED)
log = http_tool("log", "Log.", "https://wind.example.com/log", method="POST")
forecaster = Agent("forecaster", MODEL, tools=[wind, log])
charts = mcp_tool("https://charts.example.com/mcp", headers=KEYED, max_tools=3)
librarian = Agent("librarian", MODEL, tools=[tide, charts])
handoff = Agent("desk", MODEL, agents=[pilot, clerk])
sequential = Agent("line", agents=[pilot, clerk], strategy="sequential")
parallel = Agent("fan", agents=[pilot, clerk], strategy="parallel")
swarm = Agent("swarm", MODEL, agents=[forecaster, clerk], strategy="swarm")
supervisor = Agent("boss", MODEL, agents=[pilot], strategy="supervisor")
nested = Agent("1 port", MODEL, agents=[sequential, parallel, keeper, librarian, swarm, supervisor])
ALL = [clerk, pilot, keeper, forecaster, librarian, handoff, sequential, parallel, swarm, supervisor, nested]


def tasks_in(tasks):
    for task in tasks:
        yield task
        lists = [
            task.get("loopOver", []),
            *task.get("decisionCases", {}).values(),
            *task.get("forkTasks", []),
        ]
        for inner in (*lists, task.get("defaultCase", [])):
            yield from tasks_in(inner)


def workflows_in(definition):
    yield definition
    for task in tasks_in(definition["tasks"]):
        if "subWorkflowParam" in task:
            yield from workflows_in(task["subWorkflowParam"]["workflowDefinition"])


def outline(agent):
    return [task["taskReferenceName"] for task in tasks_in(to_workflow_def(agent)["tasks"])]


@pytest.mark.parametrize("agent", ALL, ids=repr)
def test_every_reference_names_something_that_comes_before_it(agent):
    for definition in workflows_in(to_workflow_def(agent)):
        known = {f"workflow.input.{name}" for name in definition["inputParameters"]}
        known |= {f"workflow.variables.{name}" for name in definition.get("variables", ())}
        known.add("workflow.secrets.WIND_KEY")
        for task in tasks_in(definition["tasks"]):
            name, inputs = task["taskReferenceName"], task["inputParameters"]
            inside = {each["taskReferenceName"] for each in tasks_in([task])} if "loopOver" in task else set()
            for path in REFERENCE.findall(json.dumps(inputs)):
                assert path in known | inside or path.partition(".output")[0] in known, (name, path)
            code = task.get("expression") or task.get("loopCondition") or inputs.get("expression", "")
            assert "${" not in code and set(re.findall(r"\$\.(\w+)", code)) <= inputs.keys()
            assert name not in known and set(task.get("joinOn", ())) <= known
            known.add(name)
            known |= {f"workflow.variables.{key}" for key in inputs if task["type"] == "SET_VARIABLE"}
        for path in REFERENCE.findall(json.dumps(definition["outputParameters"])):
            assert path.partition(".output")[0] in known


@pytest.mark.parametrize("agent", ALL, ids=repr)
def test_conductors_own_class_loads_all_of_it(agent):
    def kept(ours, theirs):
        if isinstance(ours, dict):
            return all(kept(value, theirs.get(key)) for key, value in ours.items())
        if isinstance(ours, list):
            return all(kept(*pair) for pair in zip(ours, theirs, strict=True))
        return ours == theirs

    definition = to_workflow_def(agent)
    client = ApiClient(Configuration(server_api_url="http://127.0.0.1/api"))
    assert kept(
        definition, client.sanitize_for_serialization(client.deserialize_class(definition, "WorkflowDef"))
    )


def test_plan_needs_no_server(tmp_path):
    with AgentRuntime(home=tmp_path / "home") as runtime:
        plan = runtime.plan(keeper)
    assert not (tmp_path / "home").exists()
    assert (plan["name"], plan["timeoutSeconds"], plan["timeoutPolicy"]) == ("keeper", 90, "TIME_OUT_WF")


def test_tasks_have_the_names_that_conductor_gives_them():
    loop = "init_state loop llm tool_router enrich_tools fork fork_join merge_state set_state"
    assert outline(pilot) == [f"pilot_{name}" for name in loop.split()]
    assert outline(sequential) == ["line_step_0_pilot", "line_step_0_pilot_coerce", "line_step_1_the_clerk"]
    capabilities = to_workflow_def(handoff)["metadata"]["agent_capabilities"]
    assert capabilities == ["multi-agent-handoff", "simple", "tool-calling"]


def unescaped(carried):
    return json.loads(json.dumps(carried).replace("$${", "${"))


@pytest.mark.parametrize(
    "agent",
    [
        swarm,
        Agent("guarded", MODEL, guardrails=[perdure.RegexGuardrail("x")]),
        Agent("gated", MODEL, gate=perdure.text_mention("NO")) >> clerk,
        Agent("limited", MODEL, tools=[tool(tide, max_calls=1)]),
    ],
    ids=repr,
)
def test_any_other_shape_is_one_task_that_carries_its_config(agent):
    [task] = to_workflow_def(agent)["tasks"]
    assert unescaped(task["inputParameters"]["agentConfig"]) == to_agent_config(agent)


@pytest.mark.parametrize("agent", [supervisor, perdure.Pipeline("steps", steps=[tide, pilot])], ids=repr)
def test_what_no_config_can_carry_is_one_task_with_its_definition(agent):
    [task] = to_workflow_def(agent)["tasks"]
    carried = AgentDef.model_validate(unescaped(task["inputParameters"]["definition"]))
    assert (carried.shape, [child.name for child in carried.children]) == (
        agent.compile().definition.shape,
        ["pilot"],
    )


def test_a_literal_credential_stays_out_of_the_plan():
    keyed = http_tool("wind", "Wind.", "https://wind.example.com", headers={"X-Api-Key": "hunter2hunter2"})
    holder = Agent("holder", MODEL, tools=[keyed])
    for agent in (holder, Agent("turns", agents=[holder], strategy="round_robin")):
        assert "hunter2" not in json.dumps(to_workflow_def(agent))


def test_a_plan_that_would_double_at_every_level_is_refused():
    agent = clerk
    for level in range(15):
        agent = Agent(f"level{level}", MODEL, agents=[agent])
    with pytest.raises(DefinitionError, match="Nest fewer"):
        to_workflow_def(agent)


class Execution:
    def __init__(self, agent, hosted=True, **answers):
        given = {
            "definition": to_workflow_def(agent),
            "prompt": "Hello",
            "answers": answers,
            "hosted": hosted,
        }
        command = ["node", str(Path(__file__).with_name("interpreter.js"))]
        done = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        self.output, self.ran = json.loads(done.stdout).values()

    def inputs(self, name):
        return [task["inputs"] for task in self.ran if name in (task["name"], task["type"])]


def asks(*calls):
    listed = [
        {"name": name, "taskReferenceName": f"call_{number}", "inputParameters": args}
        for number, (name, args) in enumerate(calls)
    ]
    return {"toolCalls": listed, "finishReason": "TOOL_CALLS"}


def says(result):
    return {"result": result, "finishReason": "STOP", "toolCalls": []}


@pytest.mark.parametrize("hosted", [False, True])
def test_the_loop_runs_tools_and_carries_their_state(hosted):
    run = Execution(
        pilot,
        hosted,
        pilot_llm=[
            asks(("tide", {"port": "A"}), ("tide", {"port": "B"})),
            asks(("tide", {"port": TRAP})),
            says("Go."),
        ],
        tide=[
            {"_state_updates": {"seen": ["A"], "last": 1}},
            {"_state_updates": {"seen": ["A", "B"], "last": 2}},
        ],
    )
    assert run.output == {"result": "Go.", "finishReason": "STOP", "rejectionReason": None}
    assert run.inputs("SIMPLE")[2] == {"port": TRAP, "_agent_state": {"seen": ["A", "B"], "last": 2}}


def test_the_loop_stops_at_max_turns_and_runs_no_task_that_is_not_a_tool():
    run = Execution(pilot, pilot_llm=[asks(("constructor", {}))])
    assert (len(run.inputs("pilot_llm")), run.inputs("SIMPLE")) == (3, [])
    assert "no tool named constructor" in run.inputs("call_0")[0]["error"]


def decided(reply, **more):
    turns = [asks(("sluice", {"gate": "north"})), asks(("tide", {"port": "A"})), says("Open.")]
    return Execution(keeper, keeper_llm=turns, keeper_approval_human=[reply], sluice=[{}], tide=[{}], **more)


def test_an_approved_call_runs_with_no_retry_and_the_model_reads_the_feedback():
    run = decided({"approved": "Yes", "output": {}, "note": "Slowly."})
    assert len(run.inputs("HUMAN")) == 1
    assert [task["retries"] for task in run.ran if task["type"] == "SIMPLE"] == [0, 2]
    assert (
        run.inputs("keeper_llm")[1]["messages"][-1]["message"] == "Feedback from the reviewer: note: Slowly."
    )


def test_a_rejection_ends_the_run():
    run = decided({"approved": False, "reason": "Flood."})
    assert run.output == {"result": None, "finishReason": "rejected", "rejectionReason": "Flood."}
    assert run.inputs("SIMPLE") == []


@pytest.mark.parametrize(
    ("reading", "calls"), [('{"approved": true}', 2), ({"approved": False}, 0), ("Eh?", 0)]
)
def test_an_unclear_reply_approves_only_if_the_model_says_that_it_does(reading, calls):
    run = decided({"message": "Go on then."}, keeper_approval_normalizer=[says(reading)])
    assert len(run.inputs("SIMPLE")) == calls


def test_http_calls_place_their_arguments_as_data():
    calls = asks(
        ("wind", {"port": "a/b", "days": [1, "&2"]}), ("log", {"text": TRAP}), ("wind", {"port": ".."})
    )
    run = Execution(forecaster, forecaster_llm=[calls, says("Calm.")], wind=[{}], log=[{}])
    get, post = (inputs["http_request"] for inputs in run.inputs("HTTP"))
    assert get["uri"] == "https://wind.example.com/a%2Fb?unit=kn&days=1&days=%262"
    assert (get["headers"], "body" in get) == ({"Authorization": "Bearer the-wind-key"}, False)
    assert (post["method"], post["body"]) == ("POST", {"text": TRAP})


@pytest.mark.parametrize(("listed", "offered"), [("ab", ["tide", "a", "b"]), ("abcd", ["b"])])
def test_mcp_tools_are_listed_narrowed_and_called(listed, offered):
    run = Execution(
        librarian,
        librarian_list_mcp_0=[{"tools": [{"name": name} for name in listed]}],
        librarian_mcp_filter=[says({"tools": ["b", "unknown"]})],
        librarian_llm=[asks(("b", {"sea": "North"})), says("Found.")],
        b=[{}],
    )
    assert [each["name"] for each in run.inputs("librarian_llm")[0]["tools"]] == offered
    assert run.inputs("CALL_MCP_TOOL") == [
        {
            "mcpServer": "https://charts.example.com/mcp",
            "method": "b",
            "arguments": {"sea": "North"},
            "headers": {"Authorization": "Bearer the-wind-key"},
        }
    ]


def test_a_handoff_team_builds_a_transcript_until_done():
    run = Execution(
        handoff,
        desk_router_llm=[says(" The-Clerk.\n"), says("nobody"), says("done")],
        the_clerk_llm=[says("Posted.")],
        pilot_llm=[says("High.")],
        desk_final=[says("All set.")],
    )
    assert run.output == {"result": "All set."}
    assert run.inputs("desk_final")[0]["messages"][-1]["message"].split("\n\n") == [
        *("Hello", "[coordinator -> the-clerk]", "[the-clerk]: Posted."),
        *("[coordinator -> pilot]", "[pilot]: High."),
    ]


@pytest.mark.parametrize(("first", "prompt"), [({"metres": [4]}, '{"metres":[4]}'), (None, "")])
def test_a_sequence_passes_each_result_on_as_text(first, prompt):
    run = Execution(sequential, pilot_llm=[says(first)], the_clerk_llm=[says("Posted.")])
    assert run.output == {"result": "Posted."}
    messages = run.inputs("the_clerk_llm")[0]["messages"]
    assert [message["message"] for message in messages] == [f"Write {TRAP}.", prompt]


def test_a_parallel_team_joins_its_results_in_order():
    run = Execution(parallel, pilot_llm=[says("High.")], the_clerk_llm=[says("Posted.")])
    assert run.output == {
        "result": "[pilot]: High.\n\n[the-clerk]: Posted.",
        "subResults": {"pilot": "High.", "the-clerk": "Posted."},
    }
