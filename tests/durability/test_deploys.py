"""A run finishes on the definition it started with, whatever is deployed while it waits."""

import runpy
import textwrap

from perdure import Agent, AgentRuntime
from perdure.sdk.client import start
from perdure.testing import scripted
from support.durable import unique
from support.processes import eventually, pending

COMMON = """
from perdure import Agent, tool
from perdure.testing import calls, scripted

def follow(request):
    results = [message.content for message in request.messages if message.role == "tool"]
    if steps := request.messages[0].content.split()[len(results):]:
        return calls(steps[0], order="A7")
    return f"{request.frame.system} {[spec.name for spec in request.frame.tools][0]}: {results[-1]}"
"""

FIRST = """
@tool(approval_required=True)
def refund(order: str): return "refunded"
@tool
def cancel(order: str): return "cancelled"
@tool
def ship(order: str): return "shipped"
@tool
def track(order: str): return "tracked"
@tool
def fax(order: str): return "faxed"

desk = Agent("desk", scripted(follow), instructions="old", tools=[refund, cancel, ship, track, fax])
"""

SECOND = """
@tool
def refund(order: str): return "refunded in full"
@tool(approval_required=True)
def cancel(order: str): return "cancelled"
@tool
def ship(order: str, carrier: str): return "shipped"
@tool(name="track", formerly="shop:track")
def follow_parcel(order: str): return "followed"

desk = Agent("desk", scripted(follow), instructions="new", tools=[follow_parcel, ship, cancel, refund])
"""


def release(folder, source):
    folder.mkdir()
    (folder / "shop.py").write_text(textwrap.dedent(COMMON + source))
    return runpy.run_path(str(folder / "shop.py"), run_name="shop")["desk"]


def test_changed_code_strands_no_waiting_run(perdure_env, tmp_path):
    """It covers each kind of change that a tool can undergo."""
    queue, old = unique("deploy"), release(tmp_path / "1", FIRST)
    with AgentRuntime(worker=False, task_queue=queue) as client:
        with AgentRuntime(old, task_queue=queue):
            runs = {
                then: client.start(old, f"refund {then}") for then in ("", "cancel", "ship", "track", "fax")
            }
            approvals = {then: pending(run)[0] for then, run in runs.items()}
        new = release(tmp_path / "2", SECOND)
        with AgentRuntime(new, task_queue=queue):
            assert client.run(new, "refund").output == "new track: refunded in full"
            for then, run in runs.items():
                run.approve(approvals[then].id)

            assert runs[""].wait().output == "old refund: refunded in full"
            assert runs["track"].wait().output == "old refund: followed"
            assert "invalid arguments. carrier" in runs["ship"].wait().output
            # The new worker's gate is a floor under the old definition.
            assert pending(runs["cancel"])[0].tool_name == "cancel"
            runs["cancel"].approve()
            assert runs["cancel"].wait().output == "old refund: cancelled"
            eventually(lambda: "has 'fax' from shop:fax" in runs["fax"].get_status().waiting_for)
            with AgentRuntime(old, task_queue=queue):
                assert runs["fax"].wait().output == "old refund: faxed"


def test_a_run_from_a_later_version_waits_for_a_worker_that_can_read_it(runtime, monkeypatch):
    monkeypatch.setattr(start, "FORMAT", start.FORMAT + 1)
    handle = runtime.start(Agent("desk", scripted("done")), "Go")
    eventually(lambda: "Upgrade Perdure" in handle.get_status().waiting_for)

    monkeypatch.setattr("perdure.workflows.agent_workflow.FORMAT", start.FORMAT)
    assert handle.wait().output == "done"
