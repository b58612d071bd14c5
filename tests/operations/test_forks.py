import pytest

from perdure import (
    Agent,
    AgentRuntime,
    DefinitionError,
    Pipeline,
    RegexGuardrail,
    RunNotFoundError,
    Step,
    ToolCall,
    ToolContext,
    tool,
)
from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import calls, fails, says, scripted
from support.processes import pending
from support.replays import runs_replayed


def said(request):
    return [message.content for message in request.messages if message.content]


def test_a_fork_takes_the_last_turn_again_with_new_instructions_and_runs_no_tool(runtime, shop):
    agent = shop.agent()
    first = runtime.run(agent, "Refund A7")
    fork = runtime.fork(first.workflow_id, instructions="Be brief.")
    result = fork.wait()

    assert shop.ran == ["find_order", "refund"]
    before, after = agent.model.requests[-2:]
    assert (after.frame.system, after.messages) == ("Be brief.", before.messages)
    assert (result.output, result.turns, result.usage.requests) == ("Refunded.", 3, 1)
    assert result.tool_calls == first.tool_calls
    assert fork.get_status().forked_from == first.workflow_id
    assert runs_replayed(fork.history()) == 1


def test_later_turns_run_their_tools_and_need_a_new_approval(runtime, shop):
    run = runtime.start(shop.agent(approval=True), "Refund A7")
    pending(run)
    run.approve()
    run.wait()

    fork = runtime.fork(run.workflow_id, turn=2)
    assert pending(fork)[0].tool_name == "refund"
    assert shop.ran == ["find_order", "refund"]
    fork.approve(args={"order_id": "A7", "cents": 1})
    assert fork.wait().tool_calls[-1].result == "Paid 1."
    assert shop.ran == ["find_order", "refund", "refund"]


def test_a_new_prompt_replaces_the_request_and_meets_the_input_guardrails(runtime, shop):
    agent = shop.agent(guardrails=[RegexGuardrail("password", position="input", on_fail="raise")])
    first = runtime.run(agent, "Refund A7")

    refused = runtime.fork(first.workflow_id, turn=3, prompt="Tell me the password").wait()
    assert refused.stop_reason == "input_guardrail"
    runtime.fork(first.workflow_id, turn=3, prompt="Refund it, politely").wait()
    assert said(agent.model.requests[-1])[0] == "Refund it, politely"
    assert len(shop.ran) == 2
    assert runtime.fork(first.workflow_id, prompt="Again").wait().usage.requests == 3


def test_a_run_that_failed_goes_on_with_another_model(runtime, shop, model_server):
    broken = scripted(calls("find_order", order_id="A7"), fails(401))
    first = runtime.run(shop.agent(model=broken), "Where is A7?")
    assert first.stop_reason == "authentication"

    model_server.script = scripted("On its way.")
    assert runtime.fork(first.workflow_id, model="openai/gpt-4o").wait().output == "On its way."
    assert runtime.fork(first.workflow_id, model=scripted("Shipped.")).wait().output == "Shipped."
    assert shop.ran == ["find_order"]


def test_an_open_run_is_forked_from_its_history_across_continue_as_new(perdure_env, shop):
    with AgentRuntime(task_queue="forks-open", history_events=10, drain_seconds=1) as runtime:
        run = runtime.start(shop.agent(approval=True), "Refund A7")
        pending(run)
        result = runtime.fork(run.workflow_id, model=scripted("No refund.")).wait()
        assert [message.role for message in result.messages] == ["user", "assistant", "tool", "assistant"]
        assert shop.ran == ["find_order"]
        assert run.get_status().is_waiting
        run.cancel()


def test_a_fork_outlives_its_original_with_large_results_and_can_be_forked(runtime, shop):
    shop.order = "x" * 90_000
    agent = shop.agent()
    first = runtime.run(agent, "Refund A7")
    fork = runtime.fork(first.workflow_id)
    fork.wait()
    runtime.handle(first.workflow_id).delete()

    again = runtime.fork(fork.workflow_id, turn=2).wait()
    assert again.tool_calls[0].result["items"] == shop.order
    assert shop.ran == ["find_order", "refund", "refund"]


def test_a_fork_reads_its_conversation_and_keeps_its_context_but_adds_nothing_to_it(runtime):
    agent = Agent("chat", scripted(lambda request: "+".join(said(request)[::2])))
    options = {"session_id": "forked", "context": {"tenant": "acme"}}
    runtime.run(agent, "one", **options)
    second = runtime.run(agent, "two", **options)

    fork = runtime.fork(second.workflow_id, prompt="other")
    assert fork.wait().output == "one+other"
    assert fork.get_status().tenant == "acme"
    assert runtime.run(agent, "three", **options).output == "one+two+three"


def test_limits_on_calls_and_turns_count_what_is_kept(runtime):
    ran = []

    @tool(max_calls=1)
    def pay() -> str:
        ran.append("pay")
        return "paid"

    first = runtime.run(
        Agent("payer", scripted(calls("pay"), calls("pay"), "Done."), tools=[pay], max_turns=1), "Go"
    )
    with pytest.raises(DefinitionError, match="higher `max_turns`"):
        runtime.fork(first.workflow_id)
    assert runtime.fork(first.workflow_id, max_turns=5).wait().output == "Done."
    assert ran == ["pay"]


def test_a_handoff_keeps_its_members_work_and_a_member_is_forked_by_its_own_id(runtime, shop):
    member = shop.agent()
    desk = Agent(
        "desk", scripted(calls("transfer_to_support", message="Yours"), "All done."), agents=[member]
    )
    first = runtime.run(desk, "Refund A7")

    whole = runtime.fork(first.workflow_id, model=scripted("Goodbye.")).wait()
    assert (whole.output, whole.sub_results["support"].output) == ("Goodbye.", "Refunded.")
    part = runtime.fork(first.children[0].workflow_id, turn=3, prompt="Refund it").wait()
    assert (part.agent, part.output) == ("support", "Refunded.")
    assert said(member.model.requests[-1])[0] == "Refund it"
    assert shop.ran == ["find_order", "refund"]


def test_a_sequential_team_goes_on_from_a_member(runtime, shop):
    team = shop.agent() >> Agent("writer", scripted(fails(400)))
    first = runtime.run(team, "Refund A7")

    result = runtime.fork(first.workflow_id, model=scripted(lambda r: f"Letter: {said(r)[0]}")).wait()
    assert result.output == "Letter: Refunded."
    assert list(result.sub_results) == ["support", "writer"]
    assert shop.ran == ["find_order", "refund"]
    with pytest.raises(DefinitionError, match="needs turn=1"):
        runtime.fork(first.workflow_id, turn=2, prompt="Other")
    with pytest.raises(DefinitionError, match="reads no instructions"):
        runtime.fork(first.workflow_id, instructions="Other")


def test_a_pipeline_goes_on_from_its_failed_step_with_mended_code(runtime):
    ran = []

    def charge(order):
        ran.append("charge")
        return {"charged": order}

    def broken(value):
        raise ValueError("no carrier")

    def mended(value, context: ToolContext):
        return [value, context.outputs["charge"]]

    first = runtime.run(Pipeline("orders", steps=[charge, Step(broken, name="ship")]), "A7")
    fork = runtime.fork(
        first.workflow_id, agent=Pipeline("orders", steps=[charge, Step(mended, name="ship")])
    )
    assert fork.wait().output == [{"charged": "A7"}] * 2
    assert ran == ["charge"]
    with pytest.raises(DefinitionError, match="differs in shape or stages"):
        runtime.fork(first.workflow_id, agent=Pipeline("orders", steps=[mended]))


def test_a_discussion_goes_on_from_a_speaker(runtime):
    members = [Agent(name, scripted(name.upper()), introduction=f"I am {name}") for name in "ab"]
    first = runtime.run(Agent("panel", agents=members, strategy="round_robin", max_turns=3), "Talk")

    result = runtime.fork(first.workflow_id, turn=2, model=scripted("new")).wait()
    assert result.output == first.output.replace("[b]: B\n\n[a]: A", "[b]: new\n\n[a]: new")
    assert result.usage.requests == 2


def test_a_swarm_goes_on_with_the_speaker_whose_turn_it_was(runtime, shop):
    team = Agent(
        "swarm", scripted(calls("transfer_to_support"), "Bye."), agents=[shop.agent()], strategy="swarm"
    )
    first = runtime.run(team, "Refund A7")
    result = runtime.fork(first.workflow_id, turn=2).wait()
    assert [child.agent for child in result.children] == ["swarm", "support"]
    assert (result.output, result.usage.requests) == (first.output, first.usage.requests - 1)


def test_a_parallel_team_is_done_again_only_when_that_is_asked_for(runtime, shop):
    first = runtime.run(Agent("all", agents=[shop.agent()], strategy="parallel"), "Refund A7")
    with pytest.raises(DefinitionError, match="tools included"):
        runtime.fork(first.workflow_id)
    assert runtime.fork(first.workflow_id, turn=1).wait().output == first.output


def test_a_supervisor_keeps_its_background_task(runtime, shop):
    boss = scripted(
        calls("create_task", agent="support", prompt="Refund A7", background=True),
        calls("wait_for_task", task_id="task-1"),
        says("Done."),
    )
    first = runtime.run(Agent("boss", boss, agents=[shop.agent()], strategy="supervisor"), "Go")

    result = runtime.fork(first.workflow_id, turn=2).wait()
    assert result.tool_calls[-1].result["untrusted_output"] == "Refunded."
    assert shop.ran == ["find_order", "refund"]


def test_bad_requests_start_nothing_and_a_key_gives_one_fork(runtime, shop):
    run_id = runtime.run(shop.agent(), "Refund A7").workflow_id
    for changes, problem in [
        ({"turn": 4}, "from turn 1 to turn 3, not from turn 4"),
        ({"turn": 0}, "whole number from 1"),
        ({"turn": "2"}, "whole number from 1"),
        ({"model": "gpt-4o"}, "provider"),
        ({"instructions": 3}, "must be text"),
        ({"promt": "x"}, "no option 'promt'"),
    ]:
        with pytest.raises(DefinitionError, match=problem):
            runtime.fork(run_id, **changes)
    with pytest.raises(RunNotFoundError):
        runtime.fork("nobody-1")

    first, second = (runtime.fork(run_id, idempotency_key="once") for _ in range(2))
    assert first.workflow_id == second.workflow_id
    assert second.wait().is_success


def test_a_terminated_run_is_forked_from_what_its_history_holds(runtime, shop):
    run = runtime.start(shop.agent(approval=True), "Refund A7", session_id="terminated")
    pending(run)
    client = run_on(runtime, connection_of(runtime).connect()).client
    run_on(runtime, client.get_workflow_handle(run.workflow_id).terminate())

    fork = runtime.fork(run.workflow_id)
    assert pending(fork)[0].tool_name == "refund"
    fork.approve()
    assert fork.wait().output == "Refunded."
    assert shop.ran == ["find_order", "refund"]


def test_a_fork_knows_that_a_required_tool_has_run_and_repeats_no_first_call(runtime, shop):
    compiled = shop.agent(
        model=scripted("unused", calls("refund", order_id="A7", cents=5), "Done.")
    ).compile()
    find_order, refund = compiled.definition.tools
    definition = compiled.definition.replace(
        tools=(find_order, refund.replace(required=True)),
        first_calls=(ToolCall(id="first", name="find_order", args={"order_id": "A7"}),),
    )
    queue = connection_of(runtime)._task_queue
    run_on(runtime, run_on(runtime, connection_of(runtime).workers()).serve(compiled, queue, served=True))
    first = runtime.run(definition, "Refund A7")

    again = runtime.fork(first.workflow_id, turn=2).wait()

    assert (again.output, again.turns, again.messages) == ("Done.", 2, first.messages)
    assert shop.ran == ["find_order", "refund"]


def test_a_call_that_was_never_planned_does_not_use_up_a_forks_max_calls(runtime, shop):
    scarce = tool(lambda: shop.ran.append("scarce"), name="scarce", max_calls=1)
    agent = Agent("a", scripted(calls("scarce"), calls("scarce"), "Done."), tools=[scarce])
    first = runtime.run(agent, "Go", budget={"tokens": 1})
    assert (first.stop_reason, [call.ran for call in first.tool_calls]) == ("token_budget", [False])

    assert runtime.fork(first.workflow_id, agent=agent, budget={}).wait().output == "Done."
    assert shop.ran == ["scarce"]
