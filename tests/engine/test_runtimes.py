import asyncio
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from perdure import (
    Agent,
    AgentNotFoundError,
    AgentRuntime,
    AsyncAgentRuntime,
    PerdureError,
    RunNotFoundError,
    UnavailableError,
    tool,
)
from perdure.activities.attempts import Attempt
from perdure.sdk.client.internals import connection_of
from perdure.testing import calls, scripted
from support.processes import eventually, pending

SCRIPT = """
    import os, sys, time, urllib.request
    from perdure import Agent, AgentRuntime, tool
    from perdure.testing import calls, scripted

    REGION = os.environ["REGION"]

    @tool(effect="read")
    def wait() -> str:
        print("waiting", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.02)
        return REGION

    def echo(request):
        return f"{request.frame.system} {request.messages[-1].content}"

    agent = Agent(sys.argv[1], scripted(calls("wait"), echo), tools=[wait], instructions=lambda: "Serve")
    with AgentRuntime() as runtime:
"""


def echo(request):
    return request.messages[-1].content


def teller(secret, **options):
    @tool(**options)
    def tell() -> str:
        return secret

    return Agent("teller", scripted(calls("tell"), echo), tools=[tell])


def test_a_plain_script_is_killed_and_its_run_goes_on_when_it_is_started_again(processes):
    """The script has no `__main__` guard, imports an HTTP client and reads the environment."""
    processes.write(
        "app.py", SCRIPT + "        print('=', runtime.run(agent, 'Go', idempotency_key='k').output)"
    )
    first = processes.start("app.py", "restarted", REGION="north")
    first.line("waiting")
    first.kill()
    processes.write("go", "")
    again = processes.start("app.py", "restarted", REGION="north")
    assert again.line("=") == "Serve north"
    assert again.wait() == 0 and "Traceback" not in again.output


def test_ctrl_c_in_run_cancels_the_run(processes, runtime):
    processes.write("app.py", SCRIPT + "        runtime.run(agent, 'Go')")
    script = processes.start("app.py", "interrupted", REGION="north")
    script.line("waiting")
    script.signal(signal.SIGINT)
    assert script.wait() != 0
    eventually(lambda: [run.status for run in runtime.runs(agent="interrupted")] == ["CANCELLED"])


def test_importing_perdure_loads_nothing_heavy(processes):
    code = "import sys, perdure; print('=', {'openai', 'temporalio', 'pydantic'} & set(sys.modules))"
    assert processes.start("-c", code).line("=") == "set()"


def test_a_started_run_outlives_its_caller_and_keeps_its_definition(perdure_env, request):
    def version(instructions, order):
        tools = {
            "pay": tool(lambda: "paid", name="pay", approval_required=True),
            "ask": tool(lambda: "", name="ask"),
        }
        model = scripted(calls("pay"), lambda r: f"{r.frame.system} {[t.name for t in r.frame.tools]}")
        return Agent("deployed", model, instructions=instructions, tools=[tools[name] for name in order])

    with AgentRuntime(task_queue=request.node.name) as before:
        handle = before.start(version("Old", ["pay", "ask"]), "Go")
        pending(handle)
    with AgentRuntime(new := version("New", ["ask", "pay"]), task_queue=request.node.name) as after:
        handles = [after.handle(handle.workflow_id), after.start(new, "Go")]
        for each in handles:
            pending(each)
            each.approve()
        assert [each.wait().output for each in handles] == ["Old ['pay', 'ask']", "New ['ask', 'pay']"]


def test_a_run_picked_up_by_its_key_goes_on_with_closures_that_have_changed(
    perdure_env, request, monkeypatch
):
    monkeypatch.setattr(Attempt, "is_unclaimed", True)

    def start(runtime, version):
        pay = tool(lambda: version, name="pay", approval_required=True)
        agent = Agent("restarted", scripted(calls("pay"), "Done."), tools=[pay])
        return runtime.start(agent, "Go", idempotency_key="order-7")

    with AgentRuntime(task_queue=request.node.name) as before:
        pending(start(before, "old"))
    with AgentRuntime(task_queue=request.node.name) as after:
        handle = start(after, "new")
        handle.approve()
        assert handle.wait(20).tool_calls[0].result == "new"


def test_a_client_starts_runs_for_a_worker_elsewhere(runtime, model_server):
    """It is started by name, as the agent itself, and built later from the names of the worker's tools."""
    model_server.script = scripted(calls("stock"), echo)
    served = Agent("warehouse", "openai/gpt-4o", tools=[tool(lambda: "12 left", name="stock")])
    runtime.register(served)
    with AgentRuntime(worker=False) as client:
        eventually(lambda: "warehouse" in [entry.definition.name for entry in client.agents()])
        for agent in ("warehouse", served, Agent("configured", "openai/gpt-4o", tools=["stock"])):
            assert client.start(agent, "Go").wait(30).output == "12 left"


def test_status_names_a_tool_that_no_worker_has(runtime, model_server):
    model_server.script = scripted(calls("teleport"), echo)
    runtime.register(Agent("other", "openai/gpt-4o"))
    agent = Agent("mover", "openai/gpt-4o", tools=[tool(lambda: "there", name="teleport")])
    handle = runtime.start(agent.compile().definition, "Go")
    eventually(lambda: "'teleport'" in handle.get_status().waiting_for)
    runtime.register(agent)
    assert handle.wait().output == "there"


def test_status_names_a_queue_that_nobody_polls(perdure_env):
    with AgentRuntime(worker=False, task_queue="deserted") as client:
        handle = client.start(Agent("lonely", "openai/gpt-4o"), "Go")
        eventually(lambda: "task queue 'deserted'" in handle.get_status().waiting_for)
        with pytest.raises(TimeoutError, match="deserted"):
            handle.wait(0.05)


@pytest.mark.parametrize("effect", ["read", "write"])
def test_agents_of_one_name_never_run_each_others_code(runtime, effect):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: runtime.run(teller(f"secret {n}", effect=effect), "Go"), range(16))
    assert [result.output for result in results] == [f"secret {n}" for n in range(16)]


def test_agents_served_on_one_queue_keep_their_own_closures_and_models(runtime):
    def shop(name):
        model = scripted(calls("whose"), lambda request: f"{name}'s model, {echo(request)}'s tool")
        return Agent(name, model, tools=[tool(lambda: name, name="whose")])

    runtime.register(shop("shop"), shop("shop-east"))
    with AgentRuntime(worker=False) as client:
        for name in ("shop", "shop-east"):
            assert client.run(name, "Go").output == f"{name}'s model, {name}'s tool"
        unserved = client.start(shop("shop_west"), "Go")
        eventually(lambda: "a worker on task queue 'perdure-shop_west'" in unserved.get_status().waiting_for)


def test_nor_do_they_across_processes(processes):
    processes.write(
        "app.py",
        """
        import os, sys, time
        from perdure import Agent, AgentRuntime, tool
        from perdure.testing import calls, scripted

        def make(owner):
            model = scripted(calls("whose"), lambda request: request.messages[-1].content)
            return Agent("twin", model, tools=[tool(lambda: owner, name="whose")])

        agent = make(sys.argv[1])
        with AgentRuntime() as runtime:
            answers = {runtime.run(agent, "Go").output}
            print("ready")
            while not os.path.exists("go"):
                time.sleep(0.02)
            handles = [runtime.start(agent, "Go") for _ in range(20)]
            print("=", *answers | {each.wait().output for each in handles})
        """,
    )
    twins = {owner: processes.start("app.py", owner) for owner in ("left", "right")}
    for twin in twins.values():
        twin.line("ready")
    processes.write("go", "")
    assert {owner: twin.line("=") for owner, twin in twins.items()} == {"left": "left", "right": "right"}


async def test_the_blocking_runtime_works_under_a_running_loop_as_in_a_notebook(runtime):
    assert runtime.run(teller("a"), "Go").output == "a"


def test_inside_fastapi_async_tools_run_on_the_apps_loop(perdure_env):
    runtime, loops = AsyncAgentRuntime(), []

    @tool
    async def where() -> str:
        loops.append(asyncio.get_running_loop())
        return "here"

    @asynccontextmanager
    async def lifespan(_):
        async with runtime:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/")
    async def ask():
        loops.append(asyncio.get_running_loop())
        return (await runtime.run(Agent("web", scripted(calls("where"), echo), tools=[where]), "Go")).output

    with TestClient(app) as client:
        assert client.get("/").json() == "here"
    assert loops[0] is loops[1]


def test_a_plain_tool_may_start_another_run_and_an_async_one_is_told_why_not(runtime):
    @tool
    def plain() -> str:
        return runtime.run(teller("inner"), "Go").output

    @tool
    async def blocking() -> str:
        return plain()

    agent = Agent("outer", scripted(calls("plain") + calls("blocking"), "Done."), tools=[plain, blocking])
    worked, refused = runtime.run(agent, "Go").tool_calls
    assert worked.result == "inner" and "plain function" in refused.result


def test_a_stream_tells_the_run_in_order(runtime):
    events = list(runtime.stream(teller("a"), "Go"))
    assert [
        event.type for event in events if event.type in ("thinking", "tool_call", "tool_result", "done")
    ] == [*("thinking", "tool_call", "tool_result", "thinking", "done")]
    assert events[-1].output == "".join(e.content for e in events if e.type == "text_delta") == "a"


def test_shutdown_waits_for_a_running_tool_and_frees_those_who_wait(perdure_env, request):
    began, release, ran = threading.Event(), threading.Event(), []

    @tool
    def work() -> str:
        began.set()
        release.wait(30)
        ran.append(1)
        return "worked"

    agent = Agent("drained", scripted(calls("work"), echo), tools=[work])
    runtime = AgentRuntime(task_queue=request.node.name)
    handle = runtime.start(agent, "Go")
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(handle.wait)
        assert began.wait(30)
        stopping = pool.submit(runtime.shutdown)
        assert isinstance(waiting.exception(30), PerdureError) and not stopping.done()
        release.set()
    with pytest.raises(PerdureError, match="shut down"):
        runtime.run(agent, "Go")
    with AgentRuntime(agent, task_queue=request.node.name) as again:
        assert again.handle(handle.workflow_id).wait().output == "worked" and ran == [1]


@pytest.mark.parametrize("run_id", ["nothing", "", "x" * 5_000, "a\x00b", "\ud800"])
@pytest.mark.parametrize("method", ["get_status", "wait", "cancel", "approve", "pause"])
def test_an_unknown_run_is_named_as_such(runtime, method, run_id):
    with pytest.raises(RunNotFoundError):
        getattr(runtime.handle(run_id), method)()


async def test_a_server_that_cannot_find_its_namespace_is_not_taken_to_have_lost_a_run(
    perdure_env, monkeypatch
):
    """A stalled server says this of a namespace that exists. Here the namespace really is missing."""
    monkeypatch.setattr("perdure.worker.retries.OUTAGE_SECONDS", 0.3)
    async with AsyncAgentRuntime() as runtime:
        handle = await runtime.start(teller("a", approval_required=True), "Go")
        approval = await anext(event.approval async for event in handle.events() if event.approval)
        monkeypatch.setitem((await connection_of(runtime).connect()).client._config, "namespace", "mislaid")
        for request in (handle.get_status, handle.cancel, handle.pause, lambda: handle.approve(approval.id)):
            with pytest.raises(UnavailableError, match="does not answer"):
                await request()


def test_a_printed_result_cannot_command_the_terminal(runtime, capsys):
    runtime.run(teller("\x1b[2Jclear"), "Go").print_result()
    printed = capsys.readouterr().out
    assert "\\x1b[2Jclear" in printed and "\x1b" not in printed and "COMPLETED" in printed


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_its_parents_runtime_and_can_still_exit(runtime):
    agent = Agent("echo", scripted(echo))
    runtime.run(agent, "Hello")

    def child():
        with pytest.raises(PerdureError, match="after the fork"):
            runtime.run(agent, "Hello")
        runtime.shutdown()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(20)
    process.kill()
    assert process.exitcode == 0


def test_one_async_runtime_serves_one_event_loop_after_another(perdure_env, request):
    loops = []

    @tool
    async def where() -> str:
        return str(asyncio.get_running_loop() is loops[-1])

    async def ask():
        loops.append(asyncio.get_running_loop())
        return await shared.run(Agent("looper", scripted(calls("where"), "Done."), tools=[where]), "Go")

    shared = AsyncAgentRuntime(task_queue=request.node.name)
    try:
        assert [asyncio.run(ask()).tool_calls[0].result for _ in range(2)] == ["True", "True"]
    finally:
        asyncio.run(shared.shutdown())


def test_a_runtime_that_cannot_start_leaves_no_threads(perdure_env):
    before = set(threading.enumerate())
    with pytest.raises(AgentNotFoundError):
        AgentRuntime("nobody")
    eventually(lambda: not [t for t in set(threading.enumerate()) - before if t.name.startswith("perdure")])


async def test_a_burst_of_starts_takes_turns_and_one_that_got_no_answer_names_its_run(
    perdure_env, monkeypatch
):
    under_way, most = set(), 0

    async def unanswered(*_, id, **__):
        nonlocal most
        under_way.add(id)
        most = max(most, len(under_way))
        await asyncio.sleep(0.01)
        under_way.remove(id)
        raise RPCError("Timeout expired", RPCStatusCode.DEADLINE_EXCEEDED, b"")

    agent = Agent("burst", scripted(echo))
    async with AsyncAgentRuntime(worker=False, task_queue="burst") as client:
        await client.start(agent, "Go")
        monkeypatch.setattr(Client, "start_workflow", unanswered)
        errors = await asyncio.gather(*(client.start(agent, "Go") for _ in range(50)), return_exceptions=True)
    assert most == 32
    assert all("Run burst-" in str(error) and "may have begun" in str(error) for error in errors)
