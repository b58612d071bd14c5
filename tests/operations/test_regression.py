import asyncio

import pytest
from pydantic import BaseModel

from perdure import (
    Agent,
    AgentRuntime,
    DefinitionError,
    Pipeline,
    RegexGuardrail,
    Step,
    ask_person,
    mcp_tool,
    tool,
)
from perdure.testing import Divergence, calls, fails, rerun, says, scripted
from support.mcp_desk import HttpDesk
from support.processes import pending
from support.shop import Shop


@pytest.fixture
def recorded(runtime, tmp_path):
    """A refund that was approved with an edit."""
    run = runtime.start(Shop().agent(approval=True), "Refund A7")
    pending(run)
    run.approve(args={"order_id": "A7", "cents": 400})
    run.wait()
    run.history().save(path := tmp_path / "refund.json")
    return path


def divergence(*args, **options):
    with pytest.raises(Divergence) as caught:
        rerun(*args, **options)
    return str(caught.value)


def record(runtime, agent, prompt, **options):
    return runtime.handle(runtime.run(agent, prompt, **options).workflow_id).history()


def test_an_unchanged_agent_passes_with_no_model_call_and_no_effect(recorded, shop):
    agent = shop.agent(approval=True)
    result = rerun(agent, recorded)
    assert (result.output, result.tool_calls[-1].result) == ("Refunded.", "Paid 400.")
    assert (shop.ran, agent.model.requests) == (["find_order"], [])

    rerun(agent, recorded, live=False)
    rerun(agent, recorded, live=["refund"])
    assert shop.ran == ["find_order", "refund"]


def test_each_change_is_shown_where_it_first_matters(recorded, shop):
    said = divergence(shop.agent(approval=True, instructions="Help, but never refund."), recorded)
    assert "at agent 'support', model call 1: its instructions changed" in said
    assert said.endswith("-Help.\n+Help, but never refund.")

    said = divergence(Shop("3 mugs").agent(approval=True), recorded)
    assert "tool 'find_order': its result changed" in said
    assert '- "items": "2 mugs"\n+ "items": "3 mugs"' in said

    assert "it needed approval, and now does not" in divergence(shop.agent(), recorded)
    assert "its tools changed" in divergence(shop.agent(tools=shop.tools()[:1]), recorded)
    assert "+max_turns" in divergence(shop.agent(approval=True, max_turns=2), recorded)
    blocked = shop.agent(approval=True, guardrails=[RegexGuardrail("Refunded", on_fail="raise")])
    assert "+output_guardrail" in divergence(blocked, recorded)
    assert "refund" not in shop.ran


def test_chosen_changes_are_let_through_and_a_real_model_needs_no_key(recorded, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    agent = Shop("3 mugs").agent(approval=True, instructions="New.", model="openai/gpt-4o")
    assert rerun(agent, recorded, ignore=["instructions", "model"], mask=r"\d mugs").is_success
    with pytest.raises(DefinitionError, match="`ignore` holds 'prompt'"):
        rerun(agent, recorded, ignore="prompt")
    with pytest.raises(DefinitionError, match="`live` names 'refnud'"):
        rerun(agent, recorded, live=["refnud"])


def test_a_new_need_for_approval_is_a_divergence_and_not_a_wait(runtime, shop):
    recording = record(runtime, shop.agent(), "Refund A7")
    assert "now asks a person" in divergence(shop.agent(approval=True), recording)


def test_a_team_with_large_results_and_fallbacks_is_repeated_across_continue_as_new(perdure_env):
    class Reply(BaseModel):
        text: str

    def desk(shop, **member):
        backup = scripted(calls("transfer_to_support"), '{"text": "Done"}')
        return Agent(
            "desk",
            scripted(fails(401)),
            fallback_models=[backup],
            agents=[shop.agent(**member)],
            output_type=Reply,
        )

    shop = Shop("x" * 60_000)
    with AgentRuntime(task_queue="recorded-team", history_events=10, drain_seconds=1) as runtime:
        run = runtime.handle(runtime.run(desk(shop), "Refund A7").workflow_id)
        recording = run.history()
        run.delete()

    assert rerun(desk(shop), recording, live=False).output == Reply(text="Done")
    said = divergence(desk(shop, temperature=0.5), recording)
    assert "agent 'support' (sub-run 1-support), model call 1: its settings changed" in said
    assert "xxy" in divergence(desk(Shop("x" * 59_999 + "y")), recording)


def test_a_conversation_an_answer_and_a_sent_message_are_played_back(runtime):
    agent = Agent(
        "chat",
        scripted("Hello.", calls("ask_person", question="Which?"), says("Blue.")),
        tools=[ask_person()],
    )
    runtime.run(agent, "Hi", session_id="recorded")
    run = runtime.start(agent, "Paint it", session_id="recorded")
    pending(run)
    run.send("Matt, please")
    run.answer("Blue")
    first = run.wait()

    assert rerun(agent, run.history()).messages == first.messages


def test_a_pipelines_steps_are_held_back_and_their_order_is_checked(runtime):
    ran = []

    def charge(order):
        ran.append("charge")
        return {"charged": order}

    def ship(value):
        ran.append("ship")
        return "shipped"

    recording = record(runtime, Pipeline("orders", steps=[charge, ship]), "A7")
    assert rerun(Pipeline("orders", steps=[charge, Step(ship)]), recording).output == "shipped"
    assert "step 'ship': its input changed" in divergence(Pipeline("orders", steps=[ship, charge]), recording)
    assert ran == ["charge", "ship"]


def test_a_tool_with_its_own_queue_is_not_sent_to_its_workers(runtime):
    ran = []

    @tool(task_queue="recorded-payments")
    def pay() -> str:
        ran.append("pay")
        return "paid"

    agent = Agent("payer", scripted(calls("pay"), "Done."), tools=[pay])
    assert rerun(agent, record(runtime, agent, "Go")).is_success
    assert ran == ["pay"]


def test_a_run_that_did_not_end_by_itself_is_refused(runtime, shop):
    run = runtime.start(agent := shop.agent(approval=True), "Refund A7")
    pending(run)
    with pytest.raises(DefinitionError, match="ended by itself"):
        rerun(agent, run.history())
    run.cancel()


async def test_an_mcp_server_is_listed_but_its_tools_are_not_called(runtime):
    desk = await HttpDesk().start()
    agent = Agent(
        "mcp", scripted(calls("totals"), "Three."), tools=[mcp_tool(desk.url, task_queue="recorded-mcp")]
    )
    recording = await asyncio.to_thread(record, runtime, agent, "Go")
    result = await asyncio.to_thread(rerun, agent, recording)
    await desk.stop()
    assert (result.tool_calls[0].result, len(desk.calls)) == ({"open": 3}, 1)


def test_a_conversation_that_was_compacted_is_repeated_and_so_is_its_fork(runtime):
    model = scripted(lambda request: says(f"Read {len(request.messages)}.", input_tokens=900))
    agent = Agent("long", model, context_tokens=500)
    for _ in range(4):
        last = runtime.handle(runtime.run(agent, "word " * 400, session_id="compacted").workflow_id)
    assert "compaction" in [event.type for event in last.events()]
    fork = runtime.fork(last.workflow_id)

    assert fork.wait().output == last.wait().output
    assert rerun(agent, last.history()).output == rerun(agent, fork.history()).output == last.wait().output
