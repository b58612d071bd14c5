"""The task protocol: a client's polls, results, failures and leases."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure.testing import calls, scripted
from support.processes import eventually
from support.store import Store
from support.wire import agent, tool


def echo(request):
    return request.messages[-1].content


@pytest.fixture(autouse=True)
def script(model_server):
    model_server.script = scripted(calls("pay", order="A7"), echo)


def test_a_call_waits_for_a_client_and_its_result_reaches_the_model_once(wire):
    started = wire.ok("POST", "/agent/start", {"agentConfig": agent("desk", "pay"), "prompt": "Pay A7"})
    run = started["executionId"]
    assert started == {
        **dict.fromkeys(("executionId", "workflowId"), run),
        **dict.fromkeys(("agentName", "workflowName"), "desk"),
        "requiredWorkers": ["pay"],
    }
    task = wire.take("pay")
    assert task["inputData"] == {"order": "A7", "_agent_state": {}}
    assert (task["taskType"], task["taskDefName"], task["workflowInstanceId"]) == ("pay", "pay", run)
    assert wire.poll("pay") == []

    wire.finish(task, {"paid": 5})
    wire.finish(task, {"paid": "again"})
    wire.finish(task, status="FAILED")

    status = wire.ended(run)
    assert status["output"] == {"result": '{"paid": 5}', "finishReason": "STOP"}
    assert status["toolCalls"] == [{"name": "pay", "args": {"order": "A7"}, "result": {"paid": 5}}]
    assert status["tokenUsage"] == {"promptTokens": 20, "completionTokens": 10, "totalTokens": 30}
    assert [message["role"] for message in status["messages"]] == ["user", "tool_call", "tool", "assistant"]
    wire.finish(task, {"paid": "after the end"})


def test_a_failure_is_retried_as_the_task_definition_says_and_then_told_to_the_model(gateway):
    wire, other = gateway(), gateway()
    other.register("pay", retryCount=1)
    run = wire.start(agent("desk", "pay"))
    first = wire.take("pay")
    other.finish(first, status="FAILED", reasonForIncompletion="bank closed")
    second = wire.take("pay")
    wire.finish(first, status="FAILED", reasonForIncompletion="a repeat, which must not end the retry")
    wire.finish(second, status="FAILED", reasonForIncompletion="still closed")

    assert (first["retryCount"], second["retryCount"]) == (0, 1)
    status = wire.ended(run)
    assert (status["status"], status["output"]["result"]) == ("COMPLETED", "Error: still closed")
    assert [event["type"] for event in wire.events(run)].count("error") == 0


def test_a_terminal_failure_is_not_retried(wire):
    run = wire.start(agent("desk", "pay"))
    wire.finish(wire.take("pay"), status="FAILED_WITH_TERMINAL_ERROR", reasonForIncompletion="no such order")
    assert wire.ended(run)["output"]["result"] == "Error: no such order"


@pytest.mark.parametrize("fate", ["fails", "is lost"])
def test_an_approved_call_goes_to_one_client_whatever_the_task_definition_says(wire, fate):
    wire.register("pay", retryCount=5, responseTimeoutSeconds=1 if fate == "is lost" else 60)
    run = wire.start(agent("desk", tool("pay", approvalRequired=True)))
    wire.waiting(run)
    assert wire.poll("pay") == []
    wire.ok("POST", f"/agent/{run}/respond", {"approved": True})
    task = wire.take("pay")
    if fate == "fails":
        wire.finish(task, status="FAILED", reasonForIncompletion="bank closed")

    handed_out = []
    eventually(lambda: handed_out.extend(wire.poll("pay")) or wire.status(run)["isComplete"])
    assert handed_out == []
    expected = "Error: bank closed" if fate == "fails" else "Outcome unknown: its client was lost"
    assert wire.status(run)["output"]["result"].startswith(expected)


def test_a_silent_client_loses_its_task_and_a_late_result_still_counts(wire):
    wire.register("pay", responseTimeoutSeconds=1, retryDelaySeconds=600)
    run = wire.start(agent("desk", "pay"))
    task = wire.take("pay")
    eventually(lambda: "its client was lost" in wire.status(run).get("waitingFor", ""))
    wire.finish(task, {"result": "late"})
    assert wire.ended(run)["output"]["result"] == "late"


def test_a_client_that_extends_its_lease_keeps_its_task_until_the_tools_own_limit(gateway):
    wire, other = gateway(), gateway()
    wire.register("pay", responseTimeoutSeconds=1)
    run = wire.start(agent("desk", tool("pay", timeoutSeconds=4)))
    task = wire.take("pay")

    def extend():
        body = {"taskId": task["taskId"], "status": "IN_PROGRESS", "extendLease": True}
        assert other.ok("POST", "/tasks", body) == task["taskId"]
        if wire.poll("pay"):
            pytest.fail("The task was handed out again.")
        return wire.status(run).get("output")

    assert eventually(extend)["result"].startswith("Outcome unknown: it timed out after 4 s")


def test_a_task_that_arrives_after_its_client_left_is_not_spent(wire):
    wire.register("pay", retryCount=0)
    run = wire.start(agent("desk", tool("pay", approvalRequired=True)))
    wire.waiting(run)
    assert wire.poll("pay") == []
    wire.ok("POST", f"/agent/{run}/respond", {"approved": True})
    eventually(lambda: "No client is polling for 'pay'" in wire.status(run).get("waitingFor", ""))

    wire.finish(wire.take("pay"), {"result": "paid"})
    assert wire.ended(run)["output"]["result"] == "paid"


def test_a_cancelled_run_hands_out_nothing_more(wire):
    run = wire.start(agent("desk", "pay"))
    eventually(lambda: "pay" in wire.status(run).get("waitingFor", ""))
    wire.ok("DELETE", f"/workflow/{run}", reason="Not needed")
    assert wire.ended(run)["status"] == "TERMINATED"
    assert wire.poll("pay", timeout=300) == []


def test_results_that_json_or_history_cannot_hold_as_sent_are_kept(wire, model_server):
    model_server.script = scripted(calls("pay", n=1) + calls("pay", n=2), "Done")
    run = wire.start(agent("desk", "pay"))
    large = "é" * 2_500_000
    for _ in range(2):
        task = wire.take("pay")
        output = (
            {"ratio": float("nan"), "cut": "a\ud83d"} if task["inputData"]["n"] == 1 else {"result": large}
        )
        body = json.dumps({"taskId": task["taskId"], "status": "COMPLETED", "outputData": output})
        assert wire.post("/api/tasks", content=body, headers={"content-type": "application/json"}).is_success
    assert [call["result"] for call in wire.ended(run)["toolCalls"]] == [
        {"ratio": None, "cut": "a\ufffd"},
        large,
    ]


def test_stateful_tools_share_state_within_their_own_domain(wire, model_server):
    model_server.script = scripted(calls("note"), calls("note"), "Done")
    run = wire.start(agent("desk", tool("note", stateful=True)), runId="mine")
    assert wire.ok("GET", f"/workflow/{run}", includeTasks="false")["taskToDomain"] == {"note": "mine"}
    eventually(lambda: "note" in wire.status(run).get("waitingFor", ""))
    assert wire.poll("note") == wire.poll("note", domain="theirs") == []

    wire.finish(wire.take("note", domain="mine"), {"result": 1, "_state_updates": {"seen": ["a"]}})
    second = wire.take("note", domain="mine")
    assert second["inputData"]["_agent_state"] == {"seen": ["a"]}
    wire.finish(second, {"result": 2})
    assert [call["result"] for call in wire.ended(run)["toolCalls"]] == [1, 2]


def test_a_tool_gets_only_offered_secrets_and_history_never_does(gateway, runtime, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "bank-token-value")
    wire = gateway(client_secrets="BANK_TOKEN")
    greedy = agent("desk", tool("pay", config={"credentials": ["OPENAI_API_KEY"]}))
    assert "OPENAI_API_KEY" in wire.refused("/agent/start", {"agentConfig": greedy, "prompt": "Go"})
    body = {"agentConfig": agent("desk", "pay"), "prompt": "Go", "credentials": ["OPENAI_API_KEY"]}
    assert "credentials" in wire.refused("/agent/start", body)

    run = wire.start(agent("desk", tool("pay", config={"credentials": ["BANK_TOKEN"]})))
    task = wire.take("pay")
    assert task["runtimeMetadata"] == {"BANK_TOKEN": "bank-token-value"}
    wire.finish(task, {"result": "used bank-token-value"})
    assert wire.ended(run)["output"]["result"] == "used [secret]"


def test_an_update_cannot_complete_work_that_no_client_holds(wire):
    run = wire.start(agent("desk", "pay"))
    task = wire.take("pay")
    assert "no task" in wire.refused("/tasks", {"taskId": "task-1", "status": "COMPLETED"}, status=404)
    assert "status" in wire.refused("/tasks", {"taskId": task["taskId"], "status": "DONE"})
    wire.finish({**task, "taskId": task["taskId"] + "9"}, {"result": "from an attempt that never was"})
    wire.finish(task, {"result": "real"})
    assert wire.ended(run)["output"]["result"] == "real"


def test_an_outage_of_the_store_costs_a_client_neither_its_approved_task_nor_its_result(
    perdure_env, tmp_path, monkeypatch, model_server, request
):
    large = "x" * 40_000
    model_server.script = scripted(calls("pay", order=large), "Done.")
    with Store(tmp_path / "bucket") as store, ThreadPoolExecutor() as pool:
        for name, value in store.env.items():
            monkeypatch.setenv(name, value)
        wire = request.getfixturevalue("wire")
        run = wire.start(agent("desk", tool("pay", approvalRequired=True)))
        wire.waiting(run)
        wire.ok("POST", f"/agent/{run}/respond", {"approved": True})
        runtime = request.getfixturevalue("runtime")
        eventually(lambda: "a client" in runtime.handle(run).get_status().waiting_for)
        with store.failing("away"):
            eventually(lambda: wire.poll("pay", timeout=500) == [] and store.counts["failed"] >= 3)
        task = wire.take("pay")
        with store.failing("full"):
            failed, finishing = store.counts["failed"], pool.submit(wire.finish, task, {"receipt": large})
            eventually(lambda: store.counts["failed"] > failed + 1)
        finishing.result()

        assert task["inputData"]["order"] == large
        assert wire.ended(run)["toolCalls"][0]["result"] == {"receipt": large}


def test_a_client_gets_arguments_in_the_form_that_it_declared(wire, model_server):
    model_server.script = scripted(calls("pay", orders="[7]"), echo)
    schema = {"type": "object", "properties": {"orders": {"type": "array", "items": {"type": "string"}}}}
    run = wire.start(agent("desk", tool("pay", inputSchema=schema)))
    wire.finish(task := wire.take("pay"))
    assert task["inputData"]["orders"] == ["7"] and wire.ended(run)["status"] == "COMPLETED"
