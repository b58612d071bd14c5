"""Decisions that come late, twice, or with an edit that cannot run."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel

from perdure import Agent, AgentRuntime, AlreadyDecidedError, ApprovalError, Budget, guardrail, tool
from perdure.core import names
from perdure.sdk.client.internals import run_on
from perdure.testing import calls, rerun, scripted
from support.durable import client_of
from support.processes import eventually, pending

ARGS = {"day": "2027-02-27", "amount": "42.00", "to": {"name": "Shop", "note": "Broken"}}


class Payee(BaseModel):
    name: str
    note: str = ""


@guardrail(on_fail="retry")
def not_to_self(args: dict) -> bool:
    return args["to"]["name"] != "Self"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def billing(perdure_env, paid):
    @tool(approval_required=True, guardrails=[not_to_self])
    def refund(day: date, amount: Decimal, to: Payee) -> str:
        paid.append(amount)
        return "Paid."

    return Agent("billing", scripted(calls("refund", **ARGS), "Done."), tools=[refund])


@pytest.fixture
def team(billing):
    middle = Agent("middle", agents=[billing], strategy="sequential")
    return Agent("team", agents=[middle], strategy="sequential")


@pytest.fixture
def client(perdure_env):
    with AgentRuntime(worker=False) as runtime:
        yield runtime


def left_waiting(client, agent, **options):
    """A run's handle and its approval, once its only worker has gone."""
    with AgentRuntime() as runtime:
        (approval,) = pending(handle := runtime.start(agent, "Go", **options))
    return client.handle(handle.workflow_id), approval


def signal_approval(client, approval):
    run = client_of(client).get_workflow_handle(approval.run_id)
    run_on(client, run.signal(names.DECIDE_SIGNAL, {"id": approval.id, "approved": True}))


@pytest.mark.parametrize("order", ["cancel first", "approve first"])
@pytest.mark.parametrize("cancelled", ["", ".1-middle"])
def test_nothing_runs_below_a_run_that_was_cancelled_with_no_worker_up(
    client, team, billing, paid, order, cancelled
):
    handle, approval = left_waiting(client, team)
    if order == "approve first":
        handle.approve(approval.id)
    client.handle(handle.workflow_id + cancelled).cancel()
    if order == "cancel first":
        assert client.approvals() == handle.get_status().pending_approvals == []
        with pytest.raises(ApprovalError, match="has been cancelled"):
            handle.approve(approval.id)
        signal_approval(client, approval)
    with AgentRuntime(team):
        result = handle.wait()

    assert (result.status, paid, len(billing.model.requests)) == ("CANCELLED", [], 1)
    assert not result.tool_calls[0].ran


def test_a_root_that_was_paused_with_no_worker_up_holds_an_approved_call(client, team, paid):
    handle, approval = left_waiting(client, team)
    handle.pause()
    handle.approve(approval.id)
    eventually(lambda: handle.get_status().status == "PAUSED")
    with AgentRuntime(team):
        eventually(lambda: client.handle(approval.run_id).get_status().status == "PAUSED")
        assert paid == []
        handle.resume()
        assert handle.wait().is_success and len(paid) == 1


def test_a_root_says_that_it_waits_for_a_paused_sub_agent(runtime, team):
    (approval,) = pending(handle := runtime.start(team, "Go"))
    runtime.handle(approval.run_id).pause()

    assert eventually(lambda: handle.get_status().holdups) == [
        f"resume(), since its sub-agent {approval.run_id} is paused"
    ]


def test_a_run_past_its_deadline_takes_no_decision(client, team, paid):
    handle, approval = left_waiting(client, team, budget=Budget(seconds=8))
    eventually(lambda: datetime.now(UTC) > approval.deadline)
    assert client.approvals() == []
    with pytest.raises(ApprovalError, match="ran out of time"):
        handle.approve(approval.id)
    signal_approval(client, approval)
    with AgentRuntime(team):
        assert (handle.wait().status, paid) == ("TIMED_OUT", [])


def test_an_edit_that_cannot_run_is_refused_and_the_request_stays_open(runtime, billing, paid):
    handle = runtime.start(billing, "Go")
    (approval,) = pending(handle)
    for edit, cause in [
        ({"day": "2027-02-30"}, "day: .*valid date"),
        ({"amount": "21,00"}, "amount"),
        ({"to": {"name": "Shop", "noet": "Half"}}, "to.noet: there is no such field"),
        ({"to": {"name": "Self"}}, "not_to_self"),
    ]:
        with pytest.raises(ApprovalError, match=cause):
            handle.approve(args=ARGS | edit)
        assert [(each.id, each.args) for each in pending(handle)] == [(approval.id, ARGS)]
    handle.approve(args=ARGS | {"amount": "21.00"})

    assert handle.wait().is_success and paid == [21]
    assert [event.args["amount"] for event in handle.events() if event.type == "approved"] == ["21.00"]
    assert rerun(billing, handle.history()).is_success and paid == [21]


def test_an_edit_made_with_no_worker_up_returns_to_the_inbox_with_its_cause(client, billing, paid):
    handle, approval = left_waiting(client, billing)
    handle.approve(approval.id, args=ARGS | {"day": "2027-02-30"}, by="finance")
    with pytest.raises(AlreadyDecidedError, match="No worker has checked that edit"):
        handle.reject(approval.id)
    with AgentRuntime(billing):
        (again,) = eventually(client.approvals)
        assert again.prompt.startswith("An edit by finance was refused") and "valid date" in again.edit_error
        handle.reject("Never mind.", again.id)
        assert handle.wait().is_success and paid == []


def test_a_models_misspelt_nested_key_is_refused_before_anyone_is_asked(runtime, billing):
    billing.model = scripted(calls("refund", **ARGS | {"to": {"name": "Shop", "noet": "Half"}}), "Done.")

    assert "to.noet" in runtime.run(billing, "Go").tool_calls[0].result


def test_a_second_decision_learns_the_first_and_a_repeat_succeeds(client, team, paid):
    handle, approval = left_waiting(client, team)
    before = datetime.now(UTC)

    def decide_again():
        assert client.handle(handle.workflow_id).approve(approval.id, by="finance") == approval
        for other in (lambda: handle.approve(approval.id, by="audit"), lambda: handle.reject(approval.id)):
            with pytest.raises(
                AlreadyDecidedError, match=r"already approved by finance at 20.* UTC"
            ) as raised:
                other()
            assert before < raised.value.decision.at < datetime.now(UTC)

    decide_again()
    with AgentRuntime(team):
        handle.wait()
    decide_again()
    assert len(paid) == 1


def test_a_message_that_is_sent_again_with_its_key_is_read_once(billing):
    billing.model = scripted(calls("refund", **ARGS), calls("refund", **ARGS), "Done.")
    with AgentRuntime(history_events=10) as runtime:
        handle = runtime.start(billing, "Go")
        for _ in range(2):
            (approval,) = pending(handle)
            handle.send("Hurry.", idempotency_key="m1")
            handle.approve(approval.id)
        said = [message.content for message in handle.wait().messages]
        handle.send("Hurry.", idempotency_key="m1")

        assert said.count("Hurry.") == 1
        assert [event.content for event in handle.events() if event.type == "user_message"] == ["Hurry."]
