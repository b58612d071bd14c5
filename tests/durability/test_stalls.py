"""A stall is not a failure: work in flight goes on, once, and everything that was paid for is counted."""

import asyncio
import ctypes
import threading
import time
from contextlib import ExitStack

import pytest
from pydantic import BaseModel, field_serializer, field_validator

from perdure import Agent, AgentRuntime, AsyncAgentRuntime, Pipeline, Step, tool
from perdure.activities.attempts import Attempt
from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import calls, says, scripted
from support.durable import Gate, recorded, results_in, unique
from support.network import Network
from support.processes import eventually, pending
from support.scenarios import lost_in_delivery
from support.servers import StockServer


@pytest.fixture
def distant(runtime):
    """Makes a worker that reaches the test's server through a network of its own."""
    address, queue = run_on(runtime, connection_of(runtime).connect()).address, unique("stalls")
    with ExitStack() as held:

        def worker(*agents, **settings):
            network = held.enter_context(Network(address, 0.02))
            settings = {"model_takeover_seconds": 4, "drain_seconds": 1, **settings}
            held.enter_context(AgentRuntime(*agents, address=network.address, task_queue=queue, **settings))
            return network

        worker.client = held.enter_context(AgentRuntime(worker=False, task_queue=queue))
        yield worker


def thinker(gate):
    async def think(_):
        await gate.hold()
        return says("Thought.", input_tokens=100, output_tokens=10, cost_usd=0.25)

    return Agent(unique("thinker"), scripted(think))


@pytest.mark.parametrize(
    ("seconds", "workers"), [(5, 2), *(pytest.param(30, n, marks=pytest.mark.soak) for n in (1, 3))]
)
def test_nothing_is_aborted_repeated_or_unknown_through_a_stall(distant, seconds, workers):
    """Half of the work ends during the stall, and half after it."""
    during, after, log = Gate(), Gate(), []

    def acting(name, **options):
        async def act(early: bool) -> str:
            log.append((name, early, "debit"))
            await (during if early else after).hold()
            log.append((name, early, "credit"))
            return "Done."

        return tool(act, name=name, **options)

    def follow(request):
        name, when = request.messages[0].content.split()
        return results_in(request)[0].content if results_in(request) else calls(name, early=when == "early")

    tools = [acting("pay", approval_required=True), acting("send"), acting("save", effect="write")]
    desk, thinkers = Agent("desk", scripted(follow), tools=tools), [thinker(during), thinker(after)]
    networks = [distant(desk, *thinkers) for _ in range(workers)]
    jobs = [f"{name} {when}" for name in ("pay", "send", "save") for when in ("early", "late")]
    runs = [distant.client.start(desk, job) for job in jobs]
    for run in runs[:2]:
        run.approve(pending(run)[0].id)
    thoughts = [distant.client.start(agent, "Think") for agent in thinkers]
    eventually(lambda: len(log) == 6 and all(agent.model.requests for agent in thinkers))
    for network in networks:
        network.stall()
    during.open()
    time.sleep(seconds)
    for network in networks:
        network.resume()
    time.sleep(3)
    after.open()

    assert [run.wait().output for run in runs] == ["Done."] * 6
    assert len(log) == len(set(log)) == 12
    for agent, run in zip(thinkers, thoughts, strict=True):
        usage = run.wait().usage
        assert len(agent.model.requests) == usage.requests == 1 + usage.lost_requests
        assert workers > 1 or not usage.lost_requests
    assert not after.cancelled.is_set() or workers > 1


def test_a_worker_that_still_has_a_model_call_does_not_ask_again(distant):
    agent = thinker(gate := Gate())
    network = distant(agent)
    run = distant.client.start(agent, "Think")
    gate.wait()
    with network.stalled():
        eventually(lambda: "attempt 2" in run.get_status().waiting_for)
    time.sleep(2)
    gate.open()

    assert (run.wait().usage.requests, len(agent.model.requests)) == (1, 1)
    assert recorded(run.history(), "activity_task_started")[0].attempt > 1


@pytest.mark.soak
def test_a_call_that_another_worker_had_to_repeat_is_counted_twice(distant):
    agent = thinker(gate := Gate())
    network = distant(agent)
    run = distant.client.start(agent, "Think")
    gate.wait()
    with network.stalled():
        distant(agent)
        eventually(lambda: len(agent.model.requests) == 2)
        gate.open()
        usage = run.wait().usage

    assert (usage.requests, usage.lost_requests, usage.input_tokens, usage.cost_usd) == (2, 1, 200, 0.5)


def test_a_write_that_outlasts_its_timeout_goes_on_and_its_late_result_counts(distant):
    gate, begun = Gate(), []

    @tool(effect="write")
    async def save() -> str:
        begun.append(1)
        await gate.hold()
        return "Saved."

    agent = Agent("desk", scripted(calls("save"), "Done."), tools=[save])
    network = distant(agent, tool_takeover_seconds=4)
    run = distant.client.start(agent, "Go")
    gate.wait()
    with network.stalled():
        eventually(lambda: "attempt 2" in run.get_status().waiting_for)
        gate.open()

    assert (run.wait().tool_calls[0].result, begun, gate.cancelled.is_set()) == ("Saved.", [1], False)


def test_a_slow_read_runs_once_whichever_worker_is_given_its_activity(distant):
    begun = []

    @tool(effect="read")
    def search(n: int) -> int:
        begun.append(n)
        time.sleep(2)
        return n

    turn = sum((calls("search", n=n) for n in range(1, 24)), calls("search", n=0))
    agent = Agent("desk", scripted(turn, "Done."), tools=[search])
    distant(agent, model_takeover_seconds=10), distant(agent, model_takeover_seconds=10)

    assert [call.result for call in distant.client.run(agent, "Go").tool_calls] == list(range(24))
    assert sorted(begun) == list(range(24))


@pytest.mark.parametrize("effect", ["read", pytest.param("write", marks=pytest.mark.soak)])
def test_a_tool_that_holds_the_interpreter_lock_runs_once_and_harms_no_other(runtime, effect):
    gate, ran = Gate(), []

    @tool(effect=effect)
    def crunch() -> str:
        ran.append(1)
        ctypes.PyDLL(None).sleep(6)
        return "Crunched."

    pay = tool(gate.hold, name="pay")
    neighbours = [thinker(gate), Agent("payer", scripted(calls("pay"), "Paid."), tools=[pay])]
    runs = [runtime.start(agent, "Go") for agent in neighbours]
    eventually(lambda: all(agent.model.requests for agent in neighbours))
    result = runtime.run(Agent("busy", scripted(calls("crunch"), "Done."), tools=[crunch]), "Go")
    gate.open()
    thought, paid = (run.wait() for run in runs)

    assert (result.tool_calls[0].result, ran, result.usage.requests) == ("Crunched.", [1], 2)
    assert (thought.usage.requests, paid.problems, gate.cancelled.is_set()) == (1, [], False)


def test_no_code_of_the_users_runs_on_the_loop_that_sends_heartbeats(runtime):
    threads = {}

    def note(what, value=None):
        threads[what] = threading.current_thread().name
        return value

    class Order(BaseModel):
        id: str
        check = field_validator("id")(lambda value: note("validator", value))
        write = field_serializer("id")(lambda value: note("serialiser", value))

    def pack(order: Order) -> Order:
        return order

    def is_large(order: Order) -> bool:
        note("gate", threads["validator"])
        return threads["validator"] == "perdure-worker"

    writer = Agent("writer", scripted(lambda _: note("model", '{"id": "A7"}')))
    result = runtime.start(
        Pipeline("orders", steps=[writer, Step(pack, approval_required=is_large)]), "Go"
    ).wait(30)

    assert result.is_success and threads.keys() == {"model", "validator", "serialiser", "gate"}
    assert "perdure-worker" not in threads.values()


def test_tools_that_time_out_and_stay_blocked_leave_a_bounded_number_of_threads(runtime, monkeypatch):
    monkeypatch.setattr("perdure.activities.tools.executor.MAX_STUCK", 2)
    release = threading.Event()

    @tool(timeout_seconds=0.02)
    def hang(n: int) -> bool:
        return release.wait()

    turn = sum((calls("hang", n=n) for n in range(1, 5)), calls("hang", n=0))
    agent = Agent("desk", scripted(turn, "Done."), tools=[hang])
    try:
        results = [call.result for call in runtime.run(agent, "Go").tool_calls]
    finally:
        release.set()
    eventually(lambda: not any(thread.name == "perdure-tool" for thread in threading.enumerate()))

    assert ["still blocked" in result for result in results] == [False] * 2 + [True] * 3
    assert runtime.run(agent, "Go").tool_calls[0].result is True


CRASHING = """
    import os, perdure
    from perdure.testing import calls, scripted

    @perdure.tool(effect="read")
    def parse() -> str:
        print("crashing", flush=True)
        os._exit(9)

    agent = perdure.Agent("parser", scripted(calls("parse"), lambda r: r.messages[-1].content), tools=[parse])
"""


@pytest.mark.soak
def test_a_read_that_crashes_its_workers_is_counted_shown_and_given_up(processes):
    processes.write("crashing.py", CRASHING)
    queue, seen = unique("crashing"), set()
    workers = [processes.worker("crashing", "agent", task_queue=queue, PERDURE_MODEL_TAKEOVER_SECONDS="3")]
    with AgentRuntime(worker=False, task_queue=queue) as client:
        eventually(lambda: client.agents())
        run = client.start("parser", "Go")
        while not (status := run.get_status()).is_complete:
            seen.add(status.waiting_for)
            if workers[-1].popen.poll() is not None:
                workers.append(
                    processes.worker(
                        "crashing", "agent", task_queue=queue, PERDURE_MODEL_TAKEOVER_SECONDS="3"
                    )
                )
            time.sleep(0.2)

    assert "5 workers were lost" in status.output and len(workers) == 7
    assert any("attempt 3" in line and "parse" in line for line in seen)


@pytest.mark.soak
@pytest.mark.timeout(400)
async def test_under_a_namespaces_rate_limit_streams_and_payments_are_only_slower(perdure_env, tmp_path):
    paid = []

    @tool
    async def pay(order: int) -> str:
        await asyncio.sleep(10)
        paid.append(order)
        return "Paid."

    async def read(agent, prompt):
        run = await client.start(agent, prompt, stream=True)
        assert [event async for event in run.events()][-1].type == "done"
        return await run.wait()

    writer = Agent("writer", scripted(says("word " * 200, piece_delay=0.05)))
    payer = Agent(
        "payer", scripted(lambda r: calls("pay", order=int(r.messages[0].content)), "Done."), tools=[pay]
    )
    with StockServer(tmp_path, {"frontend.namespaceRPS": 25}) as server:
        began = time.monotonic()
        async with (
            AsyncAgentRuntime(writer, payer, address=server.address, task_queue="limited"),
            AsyncAgentRuntime(worker=False, address=server.address, task_queue="limited") as client,
        ):
            runs = [*(read(writer, "Go") for _ in range(36)), *(read(payer, str(n)) for n in range(4))]
            results = await asyncio.gather(*runs)

    print(f"They took {time.monotonic() - began:.0f} s.")
    assert all(result.is_success and not result.problems for result in results)
    assert (sorted(paid), len(writer.model.requests), len(payer.model.requests)) == ([0, 1, 2, 3], 36, 8)


def test_a_once_call_that_is_cut_off_past_its_timeout_still_gives_its_result(distant):
    gate, paid = Gate(), []

    @tool
    async def pay() -> str:
        paid.append(1)
        await gate.hold()
        return "Paid."

    agent = Agent("desk", scripted(calls("pay"), "Done."), tools=[pay])
    network = distant(agent, tool_takeover_seconds=3)
    run = distant.client.start(agent, "Go")
    gate.wait()
    time.sleep(1)
    with network.stalled():
        eventually(lambda: recorded(run.history(), "activity_task_timed_out"))
    eventually(lambda: len(recorded(run.history(), "activity_task_scheduled")) > 2)
    gate.open()
    result = run.wait()

    assert (result.tool_calls[0].result, paid, result.problems) == ("Paid.", [1], [])
    assert [event.type for event in run.events()].count("tool_result") == 1


@pytest.mark.parametrize("is_known", [True, False])
def test_a_once_call_that_never_reached_its_worker_runs_only_if_that_worker_says_so(perdure_env, is_known):
    with AgentRuntime(task_queue=unique("lost"), tool_takeover_seconds=3) as runtime:
        run, paid = lost_in_delivery(runtime, is_known=is_known)
        [call] = run.wait().tool_calls

    assert (call.result.startswith("Outcome unknown"), paid) == (not is_known, [1] * is_known)


def test_a_starting_worker_lends_no_agents_model_to_another(perdure_env, monkeypatch):
    monkeypatch.setattr(Attempt, "is_unclaimed", True)
    first, last = (Agent(name, scripted(f"I am {name}.")) for name in ("first", "last"))
    with AgentRuntime(first, task_queue=(queue := unique("shared"))) as worker:
        with AgentRuntime(worker=False, task_queue=queue) as client:
            run = worker.handle(client.start(last, "Go").workflow_id)
        eventually(lambda: "No worker" in run.get_status().waiting_for)
        worker.register(last)

        assert run.wait().output == "I am last."


def test_a_once_call_that_never_reached_a_worker_which_has_since_stopped_runs_on_another(runtime):
    settings = {"task_queue": unique("left"), "tool_takeover_seconds": 6}
    address = run_on(runtime, connection_of(runtime).connect()).address
    with AgentRuntime(address=address, **settings) as leaving, AgentRuntime(**settings) as staying:
        run, paid = lost_in_delivery(
            leaving, then=lambda agent: (leaving.shutdown(), staying.register(agent))
        )

        assert (staying.handle(run.workflow_id).wait().tool_calls[0].result, paid) == ("Paid.", [1])


def test_an_event_loop_that_another_run_blocks_uses_up_no_calls_timeout(runtime):
    gate = Gate()

    @tool
    async def block() -> None:
        time.sleep(4)

    pay = tool(gate.hold, name="pay", timeout_seconds=3)
    paying = runtime.start(Agent("payer", scripted(calls("pay"), "Paid."), tools=[pay]), "Go")
    gate.wait()
    runtime.run(Agent("rude", scripted(calls("block"), "Done."), tools=[block]), "Go")
    gate.open()

    assert not paying.wait().tool_calls[0].is_error
