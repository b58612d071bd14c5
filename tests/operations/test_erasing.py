"""Deleting a run, a conversation or a schedule erases it, however much of its history has expired."""

import asyncio
import secrets

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker
from typer.testing import CliRunner

from perdure import (
    Agent,
    AgentRuntime,
    PerdureError,
    RunNotFoundError,
    ScheduleNotFoundError,
    StoreError,
    agent_tool,
    tool,
)
from perdure.cli.main import app
from perdure.core import names
from perdure.sdk.client import deletion
from perdure.sdk.client.internals import run_on
from perdure.temporal import PerdurePlugin, run_agent
from perdure.testing import calls, scripted
from perdure.worker.embedded.lease import running_server
from perdure.worker.settings import Settings
from support.erasing import (
    PADDING,
    client_of,
    executions,
    exists,
    expire,
    files,
    holds,
    renew_scheduler,
    schedule_id,
    trigger,
)
from support.processes import eventually, pending

pytestmark = pytest.mark.usefixtures("store")


def test_a_run_whose_history_has_expired_is_still_erased(store, runtime, name):
    agent = Agent(name, scripted("OK"))
    kept = runtime.run(agent, "kept" + PADDING).workflow_id
    before = files(store)
    run_id = runtime.run(agent, "private" + PADDING).workflow_id
    expire(runtime, run_id)

    assert runtime.handle(run_id).delete() == 1
    assert files(store) == before
    assert runtime.handle(kept).wait().messages[0].content == "kept" + PADDING
    with pytest.raises(RunNotFoundError):
        runtime.handle(run_id).delete()


@pytest.mark.soak
def test_a_sub_agent_is_erased_when_the_history_that_started_it_has_expired(store, runtime, name):
    helper = Agent("helper", scripted("private" + PADDING))
    agent = Agent(name, scripted(calls("helper", request="Go"), "OK"), tools=[agent_tool(helper)])
    result = runtime.run(agent, "Go")
    [child] = eventually(lambda: executions(runtime, f"WorkflowId STARTS_WITH '{result.workflow_id}.'"))
    expire(runtime, result.workflow_id)

    assert runtime.handle(result.workflow_id).delete() == 2
    assert files(store) == set()
    eventually(lambda: not exists(runtime, child.id))


def test_the_id_of_a_conversation_or_a_schedule_is_no_run_to_delete(store, runtime, name):
    agent = Agent(name, scripted("said" + PADDING))
    runtime.run(agent, "Go", session_id="s")
    runtime.schedule(agent, "due" + PADDING, name=name, every="500w")
    before = files(store)

    described = run_on(runtime, client_of(runtime).get_schedule_handle(schedule_id(name)).describe())
    for other in (names.conversation_id(name, name, "", "s"), described.schedule.action.id):
        with pytest.raises(RunNotFoundError):
            runtime.handle(other).delete()
    assert files(store) == before
    runtime.delete_schedule(name)


@pytest.mark.soak
def test_a_conversation_is_erased_with_the_files_of_its_expired_runs(store, runtime, name):
    agent = Agent(name, scripted("OK"))
    run_ids = [runtime.run(agent, text + PADDING, session_id="s").workflow_id for text in ("one", "two")]
    expire(runtime, *run_ids)

    runtime.delete_conversation(agent, "s")
    assert files(store) == set()
    conversation = names.conversation_id(name, name, "", "s")
    eventually(lambda: not executions(runtime, f"WorkflowId = '{conversation}'"))


def test_a_schedule_is_erased_with_its_history_and_replaced_versions(store, runtime, name):
    agent = Agent(name, scripted("OK"))
    runtime.schedule(agent, "first" + PADDING, name=name, every="500w")
    former = renew_scheduler(runtime, name)
    runtime.schedule(agent, "second" + PADDING, name=name, every="500w")
    scheduler = f"temporal-sys-scheduler:{schedule_id(name)}"
    assert exists(runtime, scheduler) and holds(store, "first padding")

    runtime.delete_schedule(name)
    assert files(store) == set()
    eventually(lambda: not exists(runtime, scheduler) and not exists(runtime, scheduler, former))


@pytest.mark.soak
def test_a_schedule_that_was_deleted_in_temporal_still_loses_its_history(runtime, name):
    runtime.schedule(Agent(name, scripted("OK")), "private", name=name, every="500w")
    run_on(runtime, client_of(runtime).get_schedule_handle(schedule_id(name)).delete())

    with pytest.raises(ScheduleNotFoundError):
        runtime.delete_schedule(name)
    eventually(lambda: not exists(runtime, f"temporal-sys-scheduler:{schedule_id(name)}"))


def test_a_schedules_prompt_stays_until_the_last_run_that_has_it_is_deleted(store, runtime, name):
    agent = Agent(name, scripted("OK"))
    runtime.schedule(agent, "used" + PADDING, name=name, every="500w")
    runs = []
    for _ in range(2):
        runs.append(trigger(runtime, name))
        runs[-1].wait()
    runtime.schedule(agent, "idle" + PADDING, name=name, every="500w")

    runtime.delete_schedule(name)
    assert not holds(store, "idle padding")
    for run in runs:
        assert run.input().prompt[0].content == "used" + PADDING
        run.delete()
    assert not holds(store, "padding")


@pytest.mark.parametrize("has_expired", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_deleting_a_scheduled_run_erases_its_answer_and_does_not_block_the_next(store, name, has_expired):
    """Temporal hands each scheduled run the result of the one before."""
    answers = iter(("private" + PADDING, "OK"))
    agent = Agent(name, scripted(lambda _: next(answers)))
    with AgentRuntime(worker=False, task_queue=name) as client:
        client.schedule(agent, "Go", name=name, every="500w")
        with AgentRuntime(agent, task_queue=name):
            (first := trigger(client, name)).wait()
        second = trigger(client, name)
        if has_expired:
            expire(client, first.workflow_id)

        first.delete()
        assert not holds(store, "private padding")
        with AgentRuntime(agent, task_queue=name):
            assert second.wait(20).output == "OK"
        client.delete_schedule(name)


@workflow.defn(sandboxed=False)
class Lingering:
    @workflow.run
    async def run(self, agent: str) -> None:
        workflow.upsert_memo({"run": (await run_agent(agent, "Go")).workflow_id})
        await workflow.wait_condition(lambda: False)


@pytest.mark.soak
async def test_a_result_that_an_open_workflow_needs_for_replay_is_not_erased(store, name):
    step = tool(lambda: "Done.", name="step")
    agent = Agent(name, scripted(calls("step"), calls("step"), "answer" + PADDING), tools=[step])
    client = await Client.connect(
        Settings().address or running_server().address,
        namespace=Settings().namespace or "default",
        plugins=[PerdurePlugin(agent, history_events=10)],
    )
    async with Worker(client, task_queue=name, workflows=[Lingering]):
        parent = await client.start_workflow(Lingering.run, name, id=name, task_queue=name)
        while not (run_id := await (await parent.describe()).memo_value("run", "")):
            await asyncio.sleep(0.05)

    with AgentRuntime(worker=False) as runtime:
        with pytest.raises(PerdureError, match="needs the file with its result"):
            runtime.handle(run_id).delete()
        await parent.terminate()
        assert (runtime.handle(run_id).delete(), files(store)) == (1, set())


def test_an_open_run_is_not_erased(store, runtime, shop, name):
    run = runtime.start(shop.agent(name, approval=True), "Refund A7" + PADDING)
    with pytest.raises(PerdureError, match="has not ended"):
        run.delete()
    assert holds(store, "A7 padding")
    run.cancel()
    run.wait()


def test_runs_under_a_dropped_key_block_nothing_and_can_be_erased(store, name, caplog):
    old, new = secrets.token_hex(32), secrets.token_hex(32)
    agent = Agent(name, scripted("said" + PADDING))
    with AgentRuntime(encryption_keys=old) as before:
        before.run(agent, "Go" + PADDING, session_id="old")
    with AgentRuntime(encryption_keys=new) as after:
        eventually(
            lambda: executions(after, f"WorkflowId STARTS_WITH '{name}-' AND ExecutionStatus != 'Running'")
        )
        assert after.runs(agent=name) == [] and "Left out 1 runs" in caplog.text
        after.run(agent, "Go", session_id="new")
        assert after.delete_conversation(agent, "new") == 1
        assert files(store)
        assert (after.delete_conversation(agent, "old"), files(store)) == (1, set())


def test_an_open_team_under_a_dropped_key_is_cancelled_and_erased(store, shop, name):
    team = Agent(name, agents=[shop.agent("clerk", approval=True)], strategy="sequential")
    with AgentRuntime(encryption_keys=secrets.token_hex(32), drain_seconds=1) as before:
        run = before.start(team, "Refund A7" + PADDING)
        [asked] = pending(run)
    with AgentRuntime(worker=False) as after:
        eventually(lambda: executions(after, f"WorkflowId = '{asked.run_id}'"))
        assert asked not in after.approvals()
        with pytest.raises(PerdureError, match="Cancel it first"):
            after.handle(run.workflow_id).delete()
        assert CliRunner().invoke(app, ["cancel", run.workflow_id]).exit_code == 0
        assert (after.handle(run.workflow_id).delete(), files(store)) == (2, set())
        running = f"WorkflowId STARTS_WITH '{run.workflow_id}' AND ExecutionStatus = 'Running'"
        eventually(lambda: not executions(after, running))


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_nothing_is_deleted_through_a_store_that_lacks_the_files(store, name, tmp_path, is_encrypted):
    keys = secrets.token_hex(32) if is_encrypted else None
    agent = Agent(name, scripted("OK"))
    with AgentRuntime(encryption_keys=keys) as runtime:
        run_id = runtime.run(agent, "Go" + PADDING).workflow_id
        runtime.run(agent, "Go" + PADDING[:20_000], session_id="s")
        with AgentRuntime(worker=False, encryption_keys=keys, payload_store=tmp_path / "typo") as wrong:
            for delete in (wrong.handle(run_id).delete, lambda: wrong.delete_conversation(agent, "s")):
                with pytest.raises(StoreError, match="typo has none of the files"):
                    delete()
        assert (runtime.handle(run_id).delete(), runtime.delete_conversation(agent, "s")) == (1, 1)
        runtime.delete_conversation(agent, "s")  # A repeat, while the histories may still be there.
        assert files(store) == set()


def test_a_run_whose_history_outlasts_its_files_is_gone_and_its_deletion_ends(
    store, runtime, name, monkeypatch
):
    agent = Agent(name, scripted("said" + PADDING))
    run = runtime.start(agent, "Go" + PADDING, idempotency_key="k")
    run.wait()
    with monkeypatch.context() as patch:
        patch.setattr(deletion, "_delete", lambda *_: asyncio.sleep(0))  # Temporal has yet to remove it.
        run.delete()

    for read in (run.get_status, run.wait, run.input, run.history, lambda: list(run.events())):
        with pytest.raises(RunNotFoundError, match="has been deleted"):
            read()
    with pytest.raises(PerdureError, match="still removing it"):
        runtime.start(agent, "Go", idempotency_key="k")
    assert run.delete() == 1
