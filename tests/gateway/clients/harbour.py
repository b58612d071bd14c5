"""A program on Conductor's Python SDK. It knows nothing of Perdure, and prints what each scenario gave."""

import json
import sys
import time
from pathlib import Path

from conductor.ai.agents import Agent, AgentRuntime, Guardrail, GuardrailResult, tool


@tool
def tide_height(port: str) -> dict:
    """Give the tide's height at a port."""
    return {"port": port, "metres": 4.2}


@tool(approval_required=True)
def open_sluice(gate: str) -> str:
    """Open a gate. It stays under way while the file `hold` exists."""
    with Path("opened").open("a") as opened:
        opened.write(f"{gate}\n")
    while Path("hold").exists():
        time.sleep(0.05)
    return "open"


def no_shouting(content: str) -> GuardrailResult:
    return GuardrailResult(passed=not content.isupper(), message="Do not shout.")


pilot = Agent(name="pilot", model="openai/tides", instructions="Report tides.", tools=[tide_height])
clerk = Agent(name="clerk", model="openai/echo", instructions="Keep the log.")
keeper = Agent(name="keeper", model="openai/sluice", tools=[open_sluice])


def outcome(result):
    return {
        "status": result.status,
        "output": result.output,
        "calls": [[call["name"], call["args"], call["result"]] for call in result.tool_calls],
        "tokens": result.token_usage and result.token_usage.total_tokens,
        "finish": result.finish_reason,
        "error": result.error,
    }


def waiting(runtime):
    handle = runtime.start(keeper, "Open the north gate")
    while not handle.get_status().is_waiting:
        time.sleep(0.05)
    return handle


def scenarios(runtime):
    yield "run", outcome(runtime.run(pilot, "Tide at Brest?"))
    stream = runtime.stream(pilot, "Tide at Brest?")
    yield "stream", {"events": [event.type for event in stream], **outcome(stream.get_result())}

    for name, act in [
        ("approve", lambda handle: handle.approve()),
        ("reject", lambda handle: handle.reject("Too risky")),
        ("cancel", lambda handle: handle.cancel("Not needed")),
    ]:
        act(handle := waiting(runtime))
        yield name, outcome(handle.join())

    for strategy in ("handoff", "sequential", "parallel"):
        model = {"model": "openai/desk"} if strategy == "handoff" else {}
        team = Agent(name=strategy, agents=[pilot, clerk], strategy=strategy, **model)
        yield strategy, outcome(runtime.run(team, "Tide at Brest?"))

    rail = Guardrail(no_shouting, on_fail="retry")
    yield (
        "guardrail",
        outcome(runtime.run(Agent(name="crier", model="openai/loud", guardrails=[rail]), "Hello")),
    )

    planned = runtime.plan(pilot)
    yield "plan", {"name": planned["workflowDef"]["name"], "workers": planned["requiredWorkers"]}
    (deployed,) = runtime.deploy(Agent(name="deployed_py", model="openai/tides", tools=[tide_height]))
    yield "deploy", outcome(runtime.run(deployed.registered_name, "Tide at Brest?"))

    runtime.run(clerk, "I am Ada", session_id="visit")
    query = {"agentName": "clerk", "freeText": "visit", "status": "COMPLETED"}
    while not runtime.client.list_executions(query)["results"]:
        time.sleep(0.05)
    yield "session", outcome(runtime.run(clerk, "Who am I?", session_id="visit"))


def through_restarts(runtime):
    handle = waiting(runtime)
    yield "waiting", handle.execution_id
    yield "result", outcome(handle.join())


if __name__ == "__main__":
    with AgentRuntime() as agent_runtime:
        for scenario, found in globals()[sys.argv[1]](agent_runtime):
            print(f"{scenario}: {json.dumps(found)}", flush=True)
