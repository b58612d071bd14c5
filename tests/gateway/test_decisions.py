"""Approvals and questions over the wire."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.service import RPCError

from perdure import Agent, AgentRuntime, tool as python_tool
from perdure.sdk.client.internals import run_on
from perdure.testing import calls, scripted
from support.durable import client_of
from support.processes import eventually, pending
from support.wire import agent, tool, unique

PAY = tool("pay", approvalRequired=True)


def test_one_decision_covers_a_turn_and_its_extra_keys_reach_the_model(wire, model_server):
    model_server.script = scripted(
        calls("look") + calls("pay", cents=5), lambda asked: asked.messages[-1].content
    )
    run = wire.start(agent("desk", "look", PAY))
    assert wire.waiting(run)["toolCalls"] == [
        {"name": "look", "args": {}},
        {"name": "pay", "args": {"cents": 5}},
    ]
    assert (wire.status(run)["status"], wire.status(run)["isWaiting"], wire.poll("look")) == (
        "RUNNING",
        True,
        [],
    )

    wire.ok("POST", f"/agent/{run}/respond", {"approved": True, "output": {}, "note": "Only this once"})
    for name in ("look", "pay"):
        wire.finish(wire.take(name), {})
    assert wire.ended(run)["output"]["result"] == "Feedback from the reviewer: note: Only this once"


def test_a_rejection_completes_the_run_and_neither_tool_nor_model_runs_again(wire, model_server):
    model_server.script = calls("pay")
    run = wire.start(agent("desk", PAY))
    wire.waiting(run)
    wire.ok("POST", f"/agent/{run}/respond", {"approved": False, "reason": "Too risky"})
    ended = wire.ended(run)
    assert ended["output"] == {"result": None, "finishReason": "rejected", "rejectionReason": "Too risky"}
    assert (ended["status"], ended["toolCalls"], len(model_server.requests)) == ("COMPLETED", [], 1)
    assert [event["type"] for event in wire.events(run)] == ["thinking", "waiting", "done"]


def test_a_repeated_approval_does_not_approve_a_later_call_that_nobody_saw(gateway, model_server, runtime):
    model_server.script = scripted(calls("pay", n=1), calls("pay", n=2), "Done")
    wire, other = gateway(), gateway()
    run = wire.start(agent("desk", PAY))
    respond = ("POST", f"/agent/{run}/respond", {"approved": True})
    pending(runtime.handle(run))
    wire.ok(*respond)
    wire.finish(wire.take("pay"), {})
    pending(runtime.handle(run))
    for each in (wire, other):
        assert "no client has been shown" in str(each.refused(*respond[1:]))
    assert "already approved" in wire.refused(respond[1], {"approved": False})
    assert other.waiting(run)["parameters"] == {"n": 2}
    wire.ok(*respond)
    assert wire.take("pay")["inputData"]["n"] == 2


def test_only_one_valid_decision_applies_and_none_is_saved(gateway, model_server):
    model_server.script = scripted(calls("pay", n=1), calls("pay", n=2), "Done")
    wire, other = gateway(), gateway()
    run = wire.start(agent("desk", PAY))
    path, first = f"/agent/{run}/respond", wire.waiting(run)["approvalId"]
    for body in ({}, {"approved": "perhaps"}, {"approved": [True]}, {"message": "go on"}):
        assert "approved" in wire.refused(path, body)
    assert "cannot edit" in wire.refused(path, {"approved": True, "args": {"n": 0}})
    assert "not pending" in wire.refused(path, {"approved": True, "approvalId": f"{run}~unknown"})
    assert "not an approval of" in wire.refused(path, {"approved": True, "approvalId": "other~1"})

    with ThreadPoolExecutor() as pool:
        sent = pool.map(lambda each: each.post(f"/api{path}", json={"approved": True}), [wire, other] * 3)
        assert [response.status_code for response in sent] == [200] * 6
    assert "already approved" in wire.refused(path, {"approved": False})
    wire.finish(wire.take("pay"), {})

    assert wire.waiting(run)["parameters"] == {"n": 2}
    wire.ok("POST", path, {"approved": True, "approvalId": first})
    assert wire.poll("pay") == []
    wire.ok("POST", path, {"approved": "no"})
    assert len(wire.ended(run)["toolCalls"]) == 1
    assert "already rejected" in wire.refused(path, {"approved": True})


def test_a_decision_after_expiry_is_refused(wire, runtime):
    paid = []

    @python_tool(approval_required=True, approval_timeout_seconds=0.2)
    def pay() -> None:
        """Pay."""
        paid.append(1)

    name = unique("desk")
    runtime.register(Agent(name=name, model=scripted(calls("pay"), "Done"), tools=[pay]))
    run = wire.start(None, name=name)
    (asked,) = (event["pendingTool"] for event in wire.events(run) if event["type"] == "waiting")
    assert "expired" in wire.refused(
        f"/agent/{run}/respond", {"approved": True, "approvalId": asked["approvalId"]}
    )
    assert (wire.ended(run)["finishReason"], paid) == ("rejected", [])


def test_members_are_answered_at_their_own_ids_and_at_the_teams_only_when_one_waits(wire, model_server):
    model_server.script = scripted(calls("pay"), "Paid")
    run = wire.start(agent("panel", strategy="parallel", agents=[agent("a", PAY), agent("b", PAY)]))
    eventually(lambda: len(wire.ok("GET", f"/workflow/{run}")["tasks"]) == 4)
    assert "waits for 2 decisions" in wire.refused(f"/agent/{run}/respond", {"approved": True})

    member = next(event["executionId"] for event in wire.events(run) if event["type"] == "waiting")
    for target in (member, run):
        wire.ok("POST", f"/agent/{target}/respond", {"approved": True})
        wire.finish(wire.take("pay"), {})
    assert wire.ended(run)["subResults"] == {"a": "Paid", "b": "Paid"}


def test_a_person_picks_the_speaker_and_answers_a_question(wire, model_server):
    model_server.script = scripted(
        calls("ask", question="Which port?"), lambda asked: asked.messages[-1].content
    )
    asking = agent("b", tool("ask", toolType="human"))
    run = wire.start(agent("panel", strategy="manual", maxTurns=1, agents=[agent("a"), asking]))
    path = f"/agent/{run}/respond"
    assert wire.waiting(run)["options"] == ["a", "b"]
    assert "one of a, b" in wire.refused(path, {"selected": "c"})
    wire.ok("POST", path, {"selected": "b"})
    assert wire.waiting(run)["prompt"] == "Which port?"
    wire.ok("POST", path, {"message": "Brest"})
    assert wire.ended(run)["output"]["result"].endswith("[b]: Brest")


def test_a_person_mends_an_answer_that_a_guardrail_held(wire, model_server):
    model_server.script = "Call 555-0100"
    rail = {"name": "phone", "guardrailType": "regex", "patterns": ["555"], "onFail": "human"}
    run = wire.start(agent(guardrails=[rail]))
    assert wire.waiting(run)["parameters"] == {"content": "Call 555-0100"}
    wire.ok("POST", f"/agent/{run}/respond", {"edited_output": "Call us"})
    assert wire.ended(run)["output"]["result"] == "Call us"
    assert [event["type"] for event in wire.events(run)] == ["thinking", "guardrail_fail", "waiting", "done"]


def is_gone(runtime, temporal_run):
    with suppress(RPCError):
        return not run_on(runtime, temporal_run.describe())
    return True


@pytest.mark.parametrize("is_retained", [True, False])
def test_a_repeated_approval_pays_no_unseen_call_after_continue_as_new(wire, is_retained):
    name = unique("desk")
    pay = python_tool(lambda n: n, name="pay", input_schema={"properties": {"n": {}}}, approval_required=True)
    desk = Agent(name, scripted(calls("pay", n=1), calls("pay", n=2), "Done"), tools=[pay])
    with AgentRuntime(history_events=10) as rolling:
        handle = rolling.start(desk, "Go")
        respond = (f"/agent/{handle.workflow_id}/respond", {"approved": True})
        pending(handle)
        wire.ok("POST", *respond)
        eventually(lambda: pending(handle)[0].args == {"n": 2})

        assert len(handle.history().histories) > 1
        if not is_retained:
            client, given = client_of(rolling), handle.history().histories[0]
            first = client.get_workflow_handle(handle.workflow_id, run_id=given.run_id)
            execution = WorkflowExecution(workflow_id=first.id, run_id=first.run_id)
            request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
            run_on(rolling, client.workflow_service.delete_workflow_execution(request))
            eventually(lambda: is_gone(rolling, first))
        assert "no client has been shown" in str(wire.refused(*respond))


def test_no_client_is_given_an_approved_call_once_its_run_is_paused(wire, model_server, runtime):
    model_server.script = scripted(calls("pay"), "Done")
    run = wire.start(agent("desk", PAY))
    wire.waiting(run)
    wire.ok("POST", f"/agent/{run}/respond", {"approved": True})
    eventually(lambda: "a client of the gateway" in runtime.handle(run).get_status().waiting_for)
    runtime.handle(run).pause()

    assert wire.poll("pay", timeout=1000) == []
    runtime.handle(run).resume()
    wire.finish(wire.take("pay"), {})
    assert wire.ended(run)["status"] == "COMPLETED"
