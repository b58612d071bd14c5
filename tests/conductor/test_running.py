"""Configs from the real client, run on Temporal, with that client's own workers answering their tasks."""

import asyncio
import inspect
import secrets

import pytest
from conductor.ai import agents as theirs
from conductor.ai.agents.config_serializer import AgentConfigSerializer
from conductor.ai.agents.runtime import _worker_entries as entries
from conductor.client.http.models import Task
from temporalio import activity
from temporalio.worker import Worker

from perdure import AsyncAgentRuntime, StopReason
from perdure.adapters.conductor import from_agent_config, task_input, task_outcome
from perdure.core import names
from perdure.core.activity_io import Call, CallResult
from perdure.sdk.client.internals import connection_of
from perdure.testing import calls, fails, scripted

MODEL = "openai/gpt-4o"


@theirs.tool
def tide(port: str, context: theirs.ToolContext) -> str:
    """Give the tide."""
    context.state["asked"] = [*context.state.get("asked", []), port]
    return f"High at {' and '.join(context.state['asked'])}"


@pytest.fixture
async def run(perdure_env, model_server):
    """Run one of the client's agents. `run.tasks` lists each task's name and input."""
    queue = f"wire-{secrets.token_hex(6)}"
    workers = {"tide": entries.ToolWorkerEntry.for_callable(tide._tool_def.func, "tide")}

    @activity.defn(name=names.CALL_ACTIVITY)
    async def bridge(call: Call) -> CallResult:
        given = task_input(call, messages=call.transcript.tail if call.transcript else ())
        start.tasks.append((call.function.name, given))
        worker = workers[call.function.name]
        if call.role == "tool":
            done = worker(Task(task_id="1", workflow_instance_id="1", input_data=dict(given)))
            return task_outcome(call, done.status.name, done.output_data, done.reason_for_incompletion or "")
        inspect.signature(worker).bind(**given)
        return task_outcome(call, "COMPLETED", await worker(**given))

    async def start(agent, prompt="Hello", session_id=None, **more_workers):
        workers.update(more_workers)
        definition = from_agent_config(AgentConfigSerializer().serialize(agent), queue_for=lambda _: queue)
        return await asyncio.wait_for(runtime.run(definition, prompt, session_id=session_id), 90)

    start.tasks = []
    async with AsyncAgentRuntime(task_queue=f"{queue}-agents", drain_seconds=1) as runtime:
        client = (await connection_of(runtime).connect()).client
        async with Worker(client, task_queue=queue, activities=[bridge]):
            yield start


def script(server, *turns, **by_model):
    server.script = by_model or scripted(*turns)


def asked(server, index=-1):
    return [(message.role, message.content) for message in server.received[index].request.messages]


def member(name, **options):
    return theirs.Agent(name=name, model=f"openai/{name}", **options)


async def test_a_clients_tool_keeps_its_state_between_calls(run, model_server):
    script(model_server, calls("tide", port="Hull"), calls("tide", port="Leith"), "Sail.")
    result = await run(theirs.Agent(name="pilot", model=MODEL, tools=[tide]))
    assert result.output == "Sail."
    assert [call.result for call in result.tool_calls] == ["High at Hull", "High at Hull and Leith"]


async def test_a_clients_guardrail_sends_the_answer_back(run, model_server):
    def quiet(text):
        return theirs.GuardrailResult(passed=not text.isupper(), message="Do not shout.")

    script(model_server, "SAIL", "Sail.")
    agent = theirs.Agent(name="pilot", model=MODEL, guardrails=[theirs.Guardrail(quiet, on_fail="retry")])
    result = await run(agent, quiet=entries.GuardrailEntry(quiet, "quiet", "retry", 3))
    assert result.output == "Sail."
    assert "Do not shout." in asked(model_server)[-1][1]


async def test_a_clients_router_picks_the_member(run, model_server):
    def pick(prompt):
        return "clerk" if "notice" in prompt else "pilot"

    script(model_server, pilot="Tide.", clerk="Notice.")
    members = [member("pilot"), member("clerk")]
    team = theirs.Agent(name="desk", model=MODEL, agents=members, strategy="router", router=pick)
    result = await run(team, "A notice", desk_router_fn=entries.RouterEntry(pick, ["pilot", "clerk"]))
    assert result.output == "Notice."


async def test_a_clients_gate_ends_a_sequence_by_saying_not_to_go_on(run, model_server):
    def go_on(output):
        return "fine" in output["result"]

    script(model_server, a="All fine.", b="Storm.", c="Unreached.")
    team = member("a", gate=go_on) >> member("b", gate=go_on) >> member("c")
    result = await run(team, a_gate=entries.GateEntry(go_on), b_gate=entries.GateEntry(go_on))
    assert (result.output, list(result.sub_results)) == ("Storm.", ["a", "b"])


async def test_stop_when_sees_the_messages(run, model_server):
    def enough(context):
        return sum(message["role"] == "tool" for message in context["messages"]) == 2

    script(model_server, calls("tide", port="Hull"))
    agent = theirs.Agent(name="pilot", model=MODEL, tools=[tide], stop_when=enough)
    result = await run(agent, pilot_stop_when=entries.StopWhenEntry(enough))
    assert (result.stop_reason, len(result.tool_calls)) == (StopReason.TERMINATION, 2)


async def test_handoff_conditions_are_judged_for_the_agent_that_spoke(run, model_server):
    rules = [
        theirs.OnCondition(target="pilot", condition=lambda context: "tide" in context["result"]),
        theirs.OnCondition(target="clerk", condition=lambda context: "tide" in context["result"]),
    ]
    script(model_server, desk="Ask about the tide.", pilot="The tide is high.", clerk="Posted.")
    members = [member("pilot"), member("clerk")]
    team = member("desk", agents=members, strategy="swarm", handoffs=rules, synthesize=False)
    places = {"desk": "0", "pilot": "1", "clerk": "2"}
    result = await run(team, desk_handoff_check=entries.HandoffCheckEntry(rules, places, {}, None))
    assert result.output.endswith("[pilot]: The tide is high.\n\n[clerk]: Posted.")


async def test_callbacks_come_in_order_with_what_the_model_said(run, model_server):
    heard = []

    class Listener(theirs.CallbackHandler):
        def on_agent_start(self, **given): ...
        def on_model_start(self, **given): ...
        def on_tool_start(self, **given): ...
        def on_tool_end(self, messages):
            heard.append(messages[-1]["message"])

        def on_model_end(self, **given): ...
        def on_agent_end(self, llm_result):
            heard.append(llm_result)

    script(model_server, calls("tide", port="Hull"), "Sail.")
    moments = [f"{when}_{what}" for when in ("before", "after") for what in ("agent", "model", "tool")]
    workers = {f"pilot_{moment}": entries.CallbackEntry(moment, [Listener()], None, "") for moment in moments}
    await run(theirs.Agent(name="pilot", model=MODEL, tools=[tide], callbacks=[Listener()]), **workers)
    assert [name.removeprefix("pilot_") for name, _ in run.tasks] == [
        *("before_agent", "before_model", "after_model", "before_tool", "tide", "after_tool"),
        *("before_model", "after_model", "after_agent"),
    ]
    assert heard == ["High at Hull", "Sail."]


async def test_memory_comes_before_the_prompt_and_only_once_in_a_conversation(run, model_server):
    memory = theirs.ConversationMemory()
    memory.add_user_message("I am Ada.")
    memory.add_tool_call("tide", {"port": "Hull"})
    memory.add_tool_result("tide", "Low")
    memory.add_assistant_message("Wait.")
    agent, session = theirs.Agent(name="pilot", model=MODEL, memory=memory), secrets.token_hex(4)
    remembered = [("user", "I am Ada."), ("assistant", ""), ("tool", "Low"), ("assistant", "Wait.")]
    first = await run(agent, "Now?", session)
    assert asked(model_server) == [*remembered, ("user", "Now?")]
    assert first.tool_calls == []
    await run(agent, "And now?", session)
    assert asked(model_server) == [*remembered, ("user", "Now?"), ("assistant", "OK"), ("user", "And now?")]


async def test_a_member_without_contents_gets_only_the_request(run, model_server):
    memory = theirs.ConversationMemory(messages=[{"role": "user", "message": "A secret."}])
    members = [member("open"), member("fresh", include_contents="none")]
    await run(theirs.Agent(name="desk", agents=members, strategy="parallel", memory=memory))
    seen = {sent.body["model"]: [m.content for m in sent.request.messages] for sent in model_server.received}
    assert seen == {"open": ["A secret.", "Hello"], "fresh": ["Hello"]}


async def test_prefilled_calls_run_before_the_first_turn(run, model_server):
    agent = theirs.Agent(name="pilot", model=MODEL, tools=[tide], prefill_tools=[tide.call(port="Hull")])
    assert (await run(agent)).output == "OK"
    assert asked(model_server, 0) == [("user", "Hello"), ("assistant", ""), ("tool", "High at Hull")]


async def test_an_answer_is_sent_back_until_required_tools_are_called(run, model_server):
    script(model_server, "A guess.", calls("tide", port="Hull"), "Sail.")
    result = await run(theirs.Agent(name="pilot", model=MODEL, tools=[tide], required_tools=["tide"]))
    assert (result.output, [call.name for call in result.tool_calls]) == ("Sail.", ["tide"])


@pytest.mark.parametrize(("reruns", "reason"), [(1, StopReason.END_TURN), (0, StopReason.BAD_REQUEST)])
async def test_an_agent_tool_is_run_again_and_ends_the_run_if_it_is_not_optional(
    run, model_server, reruns, reason
):
    script(
        model_server,
        desk=scripted(calls("pilot", request="Tide?"), "Sail."),
        pilot=scripted(fails(400), "High."),
    )
    helper = theirs.agent_tool(member("pilot"), retry_count=reruns, optional=False)
    result = await run(member("desk", tools=[helper]))
    assert result.stop_reason == reason
    assert sum(sent.body["model"] == "pilot" for sent in model_server.received) == 1 + reruns
