"""`gc` removes the payload files that nothing refers to, and no others."""

import asyncio
import json
import time

import pytest
from temporalio.api.common.v1 import GrpcStatus
from temporalio.api.errordetails.v1 import NamespaceNotFoundFailure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import DescribeNamespaceResponse, ListWorkflowExecutionsResponse
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import Replayer, Worker
from typer.testing import CliRunner

from perdure import Agent, AgentRuntime, ConfigurationError, DefinitionError, UnavailableError, tool
from perdure.activities.storage.blobs import Blobs
from perdure.activities.storage.folders import folder_name
from perdure.cli.main import app
from perdure.core import names
from perdure.sdk.client import references, unused
from perdure.sdk.client.internals import connection_of, run_on
from perdure.temporal import PerdurePlugin
from perdure.testing import calls, scripted
from perdure.worker.embedded.lease import running_server
from perdure.worker.settings import Settings
from perdure.workflows import conversation_workflow
from support.erasing import (
    PADDING,
    age,
    client_of,
    executions,
    exists,
    expire,
    files,
    holds,
    renew_scheduler,
    trigger,
)
from support.processes import eventually, pending
from support.servers import StockServer
from support.their_workflows import HandleTicket, Ticket

pytestmark = pytest.mark.usefixtures("store")


def leave(runtime, *scopes):
    """Write the files that expired runs with these ids would have left, and return their folders."""
    blobs = run_on(runtime, connection_of(runtime).connect()).blobs
    for scope in scopes:
        run_on(runtime, blobs.put(scope, b"left"))
    return tuple(sorted(map(folder_name, scopes)))


def perdure(*words, code=0):
    result = CliRunner().invoke(app, list(words), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


@pytest.fixture
def chat(runtime, name):
    """A served agent whose catalog entry is in the store. Other tests lack that store, so the entry ends."""
    agent = Agent(name, scripted("OK"), instructions=PADDING)
    runtime.register(agent)
    yield agent
    run_on(runtime, client_of(runtime).get_workflow_handle(names.catalog_id("served", name)).terminate())


def test_only_the_files_of_an_expired_run_go(store, runtime, shop, name, chat):
    original = runtime.run(chat, "original" + PADDING).workflow_id
    fork = runtime.fork(original).wait().workflow_id
    said = runtime.run(chat, "said" + PADDING, session_id="s")
    waiting = runtime.start(shop.agent(f"{name}-desk", approval=True), "Refund A7" + PADDING)
    runtime.schedule(chat, "due" + PADDING, name=name, every="500w")
    pending(waiting)
    expire(runtime, original, said.workflow_id)
    expired = tuple(sorted(map(folder_name, (original, said.workflow_id))))
    assert runtime.gc().removed == (), "They are too recent."

    age(store)
    before = files(store)
    assert (runtime.gc(dry_run=True).removed, files(store)) == (expired, before)
    report = runtime.gc()
    assert (report.removed, report.in_use) == (expired, 5)
    assert files(store) == {path for path in before if not path.startswith(expired)}

    with AgentRuntime(worker=False) as other:
        assert other.handle(fork).wait().messages[0].content == "original" + PADDING
        assert other.run(name, "More", session_id="s").messages[0].content == "said" + PADDING
    waiting.approve()
    assert waiting.wait().output == "Refunded."
    runtime.delete_schedule(name)


def test_the_command_reports_and_leaves_what_is_not_ours(store, runtime, tmp_path):
    [folder] = leave(runtime, "desk-1")
    [recent] = leave(runtime, "desk-2")
    (outside := tmp_path / "outside").mkdir()
    (store / folder_name("linked")).symlink_to(outside)
    others = {"notes.txt", f"photos/{'0' * 64}", f"{folder}/notes.txt", f"{folder}/deep/{'0' * 64}"}
    for path in (*others, f"{recent}/.abandon1", f"../outside/{'0' * 64}"):
        (store / path).parent.mkdir(exist_ok=True)
        (store / path).write_text("x")
    age(store)
    leave(runtime, "desk-2")
    (store / recent / ".writing1").write_text("x")

    assert perdure("gc", "--dry-run").splitlines() == [
        folder,
        "Would remove 1 folder and 2 files, 0.0 MB.",
        "Kept 1 folder written to within 1d.",
    ]
    assert json.loads(perdure("gc", "--json"))["bytes"] == len("left") + len("x")
    assert {path for path in files(store) if not path.startswith((recent, "linked"))} == others
    assert [path.name for path in (store / recent).glob(".????????")] == [".writing1"]
    assert len(list(outside.iterdir())) == 1
    assert "from 600 s" in perdure("gc", "--older-than", "1m", code=2)
    with pytest.raises(DefinitionError):
        runtime.gc(older_than=0)


def test_another_namespace_removes_nothing_of_ours(store, runtime, name):
    ours = leave(runtime, "desk-1", "both-1")
    age(store)
    before = files(store)
    with AgentRuntime(worker=False, namespace=name) as other:
        assert (other.gc().foreign, files(store)) == (2, before)
        with pytest.raises(ConfigurationError, match="also uses the payload store"):
            other.gc(unmarked=True)

        leave(other, "both-1")
        age(store)
        assert other.gc().removed == ()
    assert runtime.gc().removed == ours


def test_unmarked_folders_go_only_on_request_and_never_for_an_empty_namespace(store, runtime, name):
    run_id = runtime.run(Agent(name, scripted("OK")), PADDING).workflow_id
    lost = ("desk-1", "desk-daily-2027-01-01T09:00:00Z", "their workflow/" * 9)
    for scope in lost:
        asyncio.run(Blobs.at(store).put(scope, b"left"))
    for mark in store.glob("*/.namespace-*"):  # As the first release wrote the store.
        mark.unlink()
    age(store)

    with AgentRuntime(worker=False, namespace=name) as empty:
        assert empty.gc().removed == ()
        with pytest.raises(ConfigurationError, match="Nothing shows that the namespace"):
            empty.gc(unmarked=True)
    assert "Kept 3 folders with no namespace's mark" in perdure("gc")
    eventually(lambda: executions(runtime, f"WorkflowId = '{run_id}'"))
    assert runtime.gc(unmarked=True).removed == tuple(sorted(map(folder_name, lost)))
    assert runtime.handle(run_id).wait().messages[0].content == PADDING


def test_what_temporals_lists_lack_is_asked_for_by_id(store, runtime, shop, name, monkeypatch):
    agent = Agent(name * 5, scripted("OK"))
    runtime.run(agent, PADDING)
    runtime.schedule(agent, PADDING, name=(schedule := name * 6), every="500w")
    trigger(runtime, schedule).wait()  # Its id is too long for a folder's name.
    waiting = runtime.start(shop.agent(name, approval=True), "Refund A7" + PADDING)
    pending(waiting)
    lost = leave(runtime, "desk-1")
    age(store)

    async def nothing(*_):
        for each in ():
            yield each

    with monkeypatch.context() as patched:
        patched.setattr(unused, "listed", nothing)
        patched.setattr(references, "schedule_ids", lambda _: asyncio.sleep(0, []))
        assert runtime.gc().removed == lost

        lost, later = leave(runtime, "desk-2"), time.time() + 3 * 86_400
        patched.setattr("perdure.sdk.client.garbage.time", type("Clock", (), {"time": lambda: later}))
        with pytest.raises(UnavailableError, match=f"list of workflows lacks {waiting.workflow_id}"):
            runtime.gc()
        assert (store / lost[0]).exists()
    waiting.cancel()
    waiting.wait()
    runtime.delete_schedule(schedule)


def test_a_stalled_server_that_answers_not_found_is_asked_again(store, runtime, name, monkeypatch):
    run_id = runtime.run(Agent(name, scripted("OK")), PADDING).workflow_id
    age(store)
    status = GrpcStatus(code=RPCStatusCode.NOT_FOUND)
    status.details.add().Pack(NamespaceNotFoundFailure())
    service, stalled = client_of(runtime).service_client._inner, []
    answer = service._rpc_call

    async def stalling(rpc, req, *args, **options):
        if rpc == "describe_workflow_execution" and len(stalled) < 2:
            stalled.append(req.execution.workflow_id)
            raise RPCError("Namespace not found.", RPCStatusCode.NOT_FOUND, status.SerializeToString())
        if rpc == "list_workflow_executions":
            return ListWorkflowExecutionsResponse()
        return await answer(rpc, req, *args, **options)

    monkeypatch.setattr(service, "_rpc_call", stalling)
    assert (runtime.gc().in_use, stalled) == (1, [run_id, run_id])


def test_a_namespace_that_archives_histories_is_refused(store, runtime, monkeypatch):
    [folder] = leave(runtime, "desk-1")
    age(store)
    archiving = DescribeNamespaceResponse(config={"history_archival_state": "ARCHIVAL_STATE_ENABLED"})
    service = client_of(runtime).workflow_service
    monkeypatch.setattr(service, "describe_namespace", lambda *_, **__: asyncio.sleep(0, archiving))

    with pytest.raises(ConfigurationError, match="archives histories"):
        runtime.gc()
    assert (store / folder).exists()


@pytest.mark.soak
def test_the_result_that_a_schedule_hands_on_outlives_its_run(store, name, monkeypatch):
    answers = iter(("first" + PADDING, "OK"))
    agent = Agent(name, scripted(lambda _: next(answers)))
    with AgentRuntime(worker=False, task_queue=name) as client:
        client.schedule(agent, "Go" + PADDING, name=name, every="500w")
        with AgentRuntime(agent, task_queue=name):
            (first := trigger(client, name)).wait()
        second = trigger(client, name)
        expire(client, first.workflow_id)
        renew_scheduler(client, name)
        age(store)
        with monkeypatch.context() as patched:  # As when later runs have all failed and expired.
            patched.setattr(references, "latest_runs", lambda _: [])
            patched.setattr(references, "first_event", lambda *_: asyncio.sleep(0, HistoryEvent()))
            assert client.gc().removed == ()
        client.delete_schedule(name)
        age(store)
        assert client.gc().removed == ()

        with AgentRuntime(agent, task_queue=name):
            assert second.wait(20).output == "OK"
        expire(client, second.workflow_id)
        age(store)
        client.gc()
        assert files(store) == set()


@pytest.mark.soak
@pytest.mark.parametrize("continues", [False, True])
async def test_a_users_workflow_and_its_agent_keep_each_others_files(store, name, continues):
    """A run's result is filed under its parent, unless the run has continued as new."""
    step = tool(lambda: "Done.", name="step")
    agent = Agent(name, scripted(calls("step"), calls("step"), "answer" + PADDING), tools=[step])
    plugin = PerdurePlugin(agent, history_events=10 if continues else None)
    client = await Client.connect(
        Settings().address or running_server().address,
        namespace=Settings().namespace or "default",
        plugins=[plugin],
    )
    async with Worker(client, task_queue=name, workflows=[HandleTicket]):
        parent = await client.start_workflow(HandleTicket.run, Ticket(name, "Go"), id=name, task_queue=name)
        run_id = (await parent.result()).workflow_id

    with AgentRuntime(worker=False) as runtime:
        for each in executions(runtime, f"WorkflowId = '{run_id if continues else name}'"):
            expire(runtime, each.id, temporal_run=each.run_id)
        age(store)
        assert runtime.gc().removed == ()
        if continues:
            replayer = Replayer(workflows=[HandleTicket], plugins=[PerdurePlugin()])
            await replayer.replay_workflow(await parent.fetch_history())
        else:
            assert runtime.handle(run_id).wait().output == "answer" + PADDING
        expire(runtime, name if continues else run_id)
        assert runtime.gc().removed and files(store) == set()


@pytest.mark.soak
def test_a_run_keeps_the_files_of_a_conversation_whose_workflow_is_gone(store, runtime, name):
    run_id = runtime.run(Agent(name, scripted("said" + PADDING)), "Go", session_id="s").workflow_id
    expire(runtime, conversation := names.conversation_id(name, name, "", "s"))
    age(store)

    assert runtime.gc().removed == ()
    expire(runtime, run_id)
    assert folder_name(conversation) in runtime.gc().removed


@pytest.mark.soak
def test_a_conversation_is_erased_though_no_history_names_its_first_runs(store, runtime, name, monkeypatch):
    monkeypatch.setattr(conversation_workflow, "_HISTORY_EVENTS", 5)
    agent = Agent(name, scripted("OK"))
    run_ids = [runtime.run(agent, text + PADDING, session_id="s").workflow_id for text in "abc"]
    query = f"WorkflowId = '{names.conversation_id(name, name, '', 's')}' AND ExecutionStatus != 'Running'"
    for each in eventually(lambda: len(closed := executions(runtime, query)) == 3 and closed):
        expire(runtime, each.id, temporal_run=each.run_id)
    expire(runtime, *run_ids)
    age(store)

    runtime.delete_conversation(agent, "s")
    assert files(store) == set()


@pytest.mark.soak
def test_it_works_through_a_rate_limit_after_real_retention(store, tmp_path, name):
    limits = {"frontend.namespaceRPS": 25, "frontend.namespaceRPS.visibility": 2}
    with (
        StockServer(tmp_path / "server", limits, retention_seconds=2) as server,
        AgentRuntime(address=server.address) as runtime,
    ):
        agent = Agent(name, scripted("OK"))
        runtime.run(agent, "kept" + PADDING, session_id="s")
        erased, collected = (
            runtime.run(agent, text + PADDING).workflow_id for text in ("erased", "collected")
        )
        eventually(lambda: not (exists(runtime, erased) or exists(runtime, collected)), every=0.5)
        eventually(lambda: not executions(runtime, f"WorkflowId = '{collected}'"), every=1)
        assert runtime.handle(erased).delete() == 1 and not holds(store, "erased padding")

        lost = leave(runtime, *(f"desk-{number}" for number in range(400)))
        age(store)
        assert {*lost, folder_name(collected)} <= set(runtime.gc().removed)
        assert runtime.run(agent, "More", session_id="s").messages[0].content == "kept" + PADDING


def test_the_command_refuses_a_directory_that_does_not_exist(store, runtime):
    assert f"{store} does not exist" in perdure("gc", code=3)
