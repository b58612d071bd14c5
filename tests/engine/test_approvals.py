import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Agent, AgentRuntime, ApprovalError, ToolContext, ask_person, tool
from perdure.core import names
from perdure.core.definitions import with_functions
from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import calls, replay, scripted
from perdure.worker.embedded.command import temporal_binary
from support.processes import eventually, pending


@pytest.fixture
def paid():
    return []


@pytest.fixture
def desk(paid):
    def make(*turns, **options):
        @tool(**{"approval_required": True, **options})
        def refund(cents: int, context: ToolContext) -> str:
            paid.append(cents)
            return f"Paid, approved by {context.approved_by}."

        look = tool(lambda: paid.append("looked"), name="look")
        return Agent("support", scripted(*turns, "Done."), tools=[refund, look, ask_person()])

    return make


def signal(runtime, handle, *payload):
    async def send():
        client = (await connection_of(runtime).connect()).client
        await client.get_workflow_handle(handle.workflow_id).signal(names.DECIDE_SIGNAL, args=payload)

    run_on(runtime, send())


def test_each_call_of_a_turn_is_decided_by_itself(runtime, desk, paid):
    agent = desk(calls("look") + calls("refund", cents=1) + calls("refund", cents=2))
    handle = runtime.start(agent, "Go")
    first, second = sorted(pending(handle, 2), key=lambda approval: approval.args["cents"])
    assert first.id != second.id and (first.tool_name, second.args) == ("refund", {"cents": 2})
    assert handle.get_status().is_waiting
    with pytest.raises(ApprovalError, match="waits for 2 decisions"):
        handle.approve()
    handle.approve(second.id, by="finance", reason="Receipt seen")
    handle.reject("Too old", first.id, by="audit")
    result = handle.wait()
    assert sorted(paid, key=str) == [2, "looked"]
    assert [message.content for message in agent.model.requests[1].messages[-2:]] == [
        "Not run: Not approved by audit. Too old",
        "Paid, approved by finance.",
    ]
    decided = {(e.type, e.by, e.content) for e in handle.events() if e.type in ("approved", "rejected")}
    assert decided == {("approved", "finance", "Receipt seen"), ("rejected", "audit", "Too old")}
    assert result.is_success
    replay(handle.history())


@pytest.mark.parametrize("through", ["root", "child", "signal to the root"])
def test_an_approval_two_agents_deep(runtime, desk, paid, through):
    middle = Agent("middle", agents=[desk(calls("refund", cents=5))], strategy="sequential")
    top = Agent("top", scripted(calls("transfer_to_middle"), "Done."), agents=[middle])
    stream = runtime.stream(top, "Go")
    approval = next(event for event in stream if event.type == "waiting").approval
    assert pending(stream.handle) == [approval]
    eventually(lambda: approval in runtime.approvals())
    if through == "signal to the root":
        signal(runtime, stream.handle, {"id": approval.id, "approved": True})
    else:
        runtime.handle(stream.workflow_id if through == "root" else approval.run_id).approve()
    assert list(stream)[-1].output == "Done." and paid == [5]


def test_a_reused_call_id_needs_its_own_approval(runtime, desk, paid):
    same = calls("refund", cents=1).but(id="call_0")
    handle = runtime.start(desk(same, same), "Go")
    (first,) = pending(handle)
    handle.approve()
    other = runtime.handle(handle.workflow_id)
    (second,) = pending(other)
    assert second.id != first.id and paid == [1]
    assert second.is_repeat and handle.approve() == first
    signal(runtime, handle, {"id": first.id, "approved": True})
    other.reject("Once is enough")
    assert handle.wait().is_success and paid == [1]


def test_bad_decisions_change_nothing(runtime, desk, paid):
    handle = runtime.start(desk(calls("refund", cents=1)), "Go")
    (approval,) = pending(handle)
    for payload in [
        (),
        ("yes",),
        ([approval.id, True],),
        ({"id": approval.id},),
        ({"id": approval.id, "approved": "false"},),
        ({"id": approval.id, "approved": True, "arguments": {"cents": 9}},),
        ({"id": approval.id + "0", "approved": True},),
        ({"id": "", "approved": True}, 1),
    ]:
        signal(runtime, handle, *payload)
    with pytest.raises(ApprovalError, match="not pending"):
        handle.approve(approval.id + "0")
    with pytest.raises(ApprovalError, match="not an approval of"):
        handle.approve("nonsense")
    assert pending(handle) == [approval] and not paid
    handle.approve()
    assert handle.wait().is_success and paid == [1]
    with pytest.raises(ApprovalError, match="already approved"):
        handle.reject(approval.id)


def test_of_racing_decisions_exactly_one_is_told_that_it_applied(runtime, desk, paid):
    handle = runtime.start(desk(calls("refund", cents=1)), "Go")
    (approval,) = pending(handle)

    def approve(cents):
        try:
            runtime.handle(handle.workflow_id).approve(approval.id, args={"cents": cents})
        except ApprovalError:
            return None
        return cents

    with ThreadPoolExecutor(6) as pool:
        winners = list(filter(None, pool.map(approve, range(10, 16))))
    handle.wait()
    assert paid == winners and len(paid) == 1


def test_expiry_never_approves(runtime, desk, paid):
    agent = desk(calls("refund", cents=1), approval_timeout_seconds=0.3)
    handle = runtime.start(agent, "Go")
    events = {event.type: event for event in handle.events()}
    with pytest.raises(ApprovalError, match="not pending"):
        handle.approve(events["waiting"].approval.id)
    assert "expired" in events and not paid
    assert "expired" in agent.model.requests[1].messages[-1].content


def test_a_predicate_gates_only_some_calls(runtime, desk, paid):
    turn = calls("refund", cents=5) + calls("refund", cents=500)
    handle = runtime.start(desk(turn, approval_required=lambda cents: cents > 100), "Go")
    assert pending(handle)[0].args == {"cents": 500}
    eventually(lambda: paid == [5])
    handle.approve()
    assert handle.wait().is_success and paid == [5, 500]


def test_a_predicate_that_raises_lets_nothing_run(runtime, desk, paid):
    result = runtime.run(desk(calls("refund", cents=5), approval_required=lambda cents: 1 / 0), "Go")
    assert result.tool_calls[0].is_error and not paid


def test_a_slip_in_a_decision_leaves_the_approval_open(runtime, desk, paid):
    handle = runtime.start(desk(calls("refund", cents=500)), "Go")
    (approval,) = pending(handle)
    for args in ({"cents": "forty"}, {"cents": 40, "cnets": 4}, {}):
        with pytest.raises(ApprovalError, match=r"cents|cnets"):
            handle.approve(args=args)
    with pytest.raises(ApprovalError, match="not a question"):
        handle.answer("No")
    assert pending(handle) == [approval] and not paid


def test_edited_arguments_are_checked_and_the_model_is_told(runtime, desk, paid):
    agent = desk(calls("refund", cents=500))
    handle = runtime.start(agent, "Go")
    for cents in ("forty", 40):
        signal(runtime, handle, {"id": pending(handle)[0].id, "approved": True, "args": {"cents": cents}})
    assert handle.wait().tool_calls[0].args == {"cents": 40}
    assert paid == [40]
    assert "changed the arguments" in agent.model.requests[1].messages[-1].content


def test_an_approved_call_is_not_retried(runtime):
    ran = []
    flaky = tool(lambda: (ran.append(1), 1 / 0), name="flaky", approval_required=True, retries=3)
    handle = runtime.start(Agent("support", scripted(calls("flaky"), "Done."), tools=[flaky]), "Go")
    pending(handle)
    handle.approve()
    assert handle.wait().tool_calls[0].is_error and ran == [1]


def test_a_definition_cannot_lower_the_workers_gate(runtime, desk, paid):
    agent = desk(calls("refund", cents=1))
    runtime.register(agent)
    definition = with_functions(agent.compile().definition, lambda function: function.replace(effect="read"))
    handle = runtime.start(
        definition.replace(tools=(definition.tools[0].replace(approval_required=False),)), "Go"
    )
    pending(handle)
    assert not paid
    handle.approve()
    assert handle.wait().is_success and paid == [1]


def test_a_tool_asks_a_person(runtime, desk):
    handle = runtime.start(desk(calls("ask_person", question="Card or cash?")), "Go")
    assert pending(handle)[0].prompt == "Card or cash?"
    with pytest.raises(ApprovalError, match="needs an answer"):
        handle.approve()
    handle.answer("Cash")
    assert handle.wait().tool_calls[0].result == "Cash"


def test_a_decision_needs_no_worker(perdure_env, desk, paid, request):
    agent = desk(calls("refund", cents=1))
    with AgentRuntime(task_queue=request.node.name) as first:
        handle = first.start(agent, "Go")
        (approval,) = pending(handle)
    with AgentRuntime(worker=False) as client:
        eventually(lambda: approval in client.approvals())
        client.handle(handle.workflow_id).approve()
        assert approval not in client.approvals()
        with pytest.raises(ApprovalError):
            client.handle(handle.workflow_id).reject("Changed my mind", approval.id)
        assert not paid
        with AgentRuntime(agent, task_queue=request.node.name):
            assert client.handle(handle.workflow_id).wait().is_success
    assert paid == [1]


def test_temporals_own_command_line_can_approve(runtime, desk, paid):
    handle = runtime.start(desk(calls("refund", cents=1)), "Go")
    (approval,) = pending(handle)
    connection = run_on(runtime, connection_of(runtime).connect())
    server = ["--address", connection.address, "--namespace", connection.client.namespace]
    command = [temporal_binary(), "workflow", "signal", *server, "-w", handle.workflow_id]
    decision = f'{{"id": "{approval.id}", "approved": true}}'
    subprocess.run([*command, "--name", "decide", "--input", decision], check=True, capture_output=True)
    assert handle.wait().is_success and paid == [1]
