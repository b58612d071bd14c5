"""`perdure worker`, and `perdure run` as a worker, in real processes."""

import json
import signal
import subprocess
import sys

from perdure.testing import calls, scripted
from support.processes import eventually, pending

SLOW = """
import logging, os, time
from perdure import Agent, tool
from perdure.testing import calls, scripted
from support.processes import Ledger

@tool(effect="once")
def ship() -> str:
    "Ship."
    Ledger("ledger.jsonl").add("began")
    logging.getLogger("shop").info("Shipping \\x1b[2J")
    while not os.path.exists("go"):
        time.sleep(0.05)
    Ledger("ledger.jsonl").add("ended")
    return "shipped"

agent = Agent("NAME", scripted(calls("ship"), lambda request: request.messages[-1].content), tools=[ship])
"""
ENDLESS = """
from perdure import Agent
from perdure.testing import says, scripted
agent = Agent("NAME", scripted(says("word " * 9000, piece_delay=0.05)))
"""


def started(processes, *args):
    return processes.start("-m", "perdure.cli", *args)


def said(process, text):
    def found():
        assert text in process.output, process.output
        return True

    eventually(found)


def test_sigterm_waits_for_a_running_tool_and_the_next_worker_ends_the_run(
    processes, cli, write, ledger, name
):
    write("app.py", SLOW)
    worker = started(processes, "worker", "app.py")
    said(worker, f"Serving {name} on perdure-{name}")
    run_id = cli("run", name, "Go", "--detach").stdout.strip()
    said(worker, f"INFO shop [{run_id}] Shipping \\x1b[2J")
    worker.signal()
    said(worker, "Stopping")
    worker.signal()
    write("go", "")
    assert worker.wait() == 0, worker.output
    assert "Traceback" not in worker.output

    started(processes, "worker", "app:agent")
    assert "Answer: shipped" in cli("show", run_id, "--follow").stdout
    assert ledger.entries == ["began", "ended"]


def test_a_second_ctrl_c_does_not_wait(terminal, cli, write, ledger, name):
    write("app.py", SLOW)
    screen = terminal("worker", "app.py")
    screen.expect("Serving")
    run_id = cli("run", name, "Go", "--detach").stdout.strip()
    screen.expect("Shipping")
    screen.type("\x03")
    screen.expect("Stopping")
    screen.type("\x03")
    assert screen.wait() == 130
    cli("cancel", run_id)


def test_agent_files_use_a_workers_tools_with_their_approvals(
    processes, model_server, cli, write, shop, ledger, name, runtime
):
    model_server.script = scripted(calls("pay", order="A7", cents=1), "Paid.")
    write("served.yaml", "name: servedNAME\nmodel: openai/gpt-4o\ntools: [pay]")
    write("other.json", '{"name": "otherNAME", "model": "openai/gpt-4o", "tools": ["NAME.pay"]}')
    started(processes, "worker", "shop.py", "served.yaml")

    def listed():
        return {a["name"]: a for a in json.loads(cli("agents", "--json").stdout) if name in a["name"]}

    eventually(lambda: [agent["has_worker"] for agent in listed().values()] == [True, True])
    assert listed()[name]["tools"] == ["look_up", "pay"]
    assert f"served{name}" in cli("agents").stdout
    assert "pay" in cli("plan", "other.json", "--mermaid").stdout
    publisher = started(processes, "worker", "other.json")
    assert (publisher.wait(), "can now be run by name" in publisher.output) == (0, True)
    for paid, target in enumerate((f"served{name}", "other.json", f"other{name}")):
        run_id = cli("run", target, "Go", "--detach").stdout.strip()
        pending(runtime.handle(run_id))
        assert len(ledger.entries) == paid
        cli("approve", run_id)
        assert "Answer: Paid." in cli("show", run_id, "--follow").stdout
    assert ledger.entries == [["A7", 1]] * 3


def test_with_no_terminal_a_run_says_how_to_approve_and_outlives_sigterm(processes, cli, shop, ledger):
    args = ("run", "shop.py", "Refund 007", "--idempotency-key", "k", "--quiet")
    first = started(processes, *args)
    approval_id = first.line("  perdure approve ").split()[0]
    first.signal(signal.SIGTERM)
    assert first.wait() == 143, first.output
    cli("approve", approval_id)
    assert cli(*args).stdout == "Result: paid 500\n"
    assert ledger.entries == [["007", 500]]


def test_closing_the_pipe_cancels_the_run(perdure_env, write, runtime):
    write("app.py", ENDLESS)
    command = [sys.executable, "-m", "perdure.cli", "run", "app.py", "Go", "--events"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        run_id = json.loads(run.stdout.readline())["workflow_id"]
        run.stdout.close()
        assert "Traceback" not in run.stderr.read()
    assert runtime.handle(run_id).get_status().status == "CANCELLED"
