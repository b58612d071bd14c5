"""Runs that are started by name get the definition of a live worker, the newest if there are several."""

import time

import pytest
from temporalio.common import WorkflowIDConflictPolicy

from perdure import Agent, AgentRuntime
from perdure.core import names
from perdure.sdk.client import presence
from perdure.sdk.client.catalog import Entry
from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import scripted
from support.durable import client_of
from support.processes import eventually
from support.servers import StockServer

pytestmark = pytest.mark.usefixtures("perdure_env")


def worker(version, **settings):
    return AgentRuntime(Agent("desk", scripted("Done."), instructions=version), drain_seconds=1, **settings)


def given(client):
    """The version that a new run gets."""
    handle = client.start("desk", "Go")
    assert [entry.definition.instructions for entry in client.agents()] == [handle.input().agent.instructions]
    return handle.input().agent.instructions


def roll_out_and_back(**settings):
    with AgentRuntime(worker=False, **settings) as client:
        with worker("old", **settings):
            assert given(client) == "old"
            new = worker("new", **settings)
            assert given(client) == "new"
        with new:
            with worker("old", **settings):
                assert given(client) == "new"
            assert given(client) == "new"
            back = worker("old", **settings)
        with back:
            assert given(client) == "old"
        assert given(client) == "new"


def test_a_restarted_old_worker_does_not_win_and_a_rollback_does():
    roll_out_and_back()


def test_a_version_is_not_made_new_by_a_new_encryption_key():
    first, second = "a1" * 32, "b2" * 32
    rotated = {"encryption_keys": f"{second},{first}"}
    with (
        worker("old", encryption_keys=f"{first},{second}"),
        worker("new", **rotated),
        worker("old", **rotated),
        AgentRuntime(worker=False, encryption_keys=second) as client,
    ):
        assert given(client) == "new"


def test_a_live_version_outlasts_any_number_of_dead_ones(monkeypatch):
    monkeypatch.setattr("perdure.sdk.client.catalog._VERSIONS_KEPT", 2)
    with worker("steady") as client:
        for version in ("bad", "worse", "worst"):
            worker(version).shutdown()
        assert given(client) == "steady"


def test_an_entry_that_an_earlier_release_overwrote_is_put_right(monkeypatch):
    monkeypatch.setattr(presence, "RENEW_SECONDS", 0.2)
    with worker("new") as client:
        [entry] = client.agents()
        catalog_id = run_on(client, connection_of(client).catalog._id("served", "desk"))
        old = Entry(definition=entry.definition.replace(instructions="old"), queue=entry.queue, app=entry.app)
        overwriting = client_of(client).start_workflow(
            names.CATALOG_WORKFLOW,
            old,
            id=catalog_id,
            task_queue=names.CATALOG_QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.TERMINATE_EXISTING,
            memo={names.DIGEST_MEMO: "old"},
        )
        run_on(client, overwriting)
        eventually(lambda: client.agents() == [entry])


@pytest.mark.soak
@pytest.mark.timeout(300)
def test_on_a_stock_server_a_killed_version_is_given_up_and_idling_is_free(processes, tmp_path):
    processes.write(
        "release.py",
        """
        from perdure import Agent
        from perdure.testing import scripted
        desk = Agent("desk", scripted("Done."), instructions="newest")
        """,
    )
    with StockServer(tmp_path / "server") as server:
        roll_out_and_back(address=server.address)
        with worker("old", address=server.address) as client:
            newest = processes.worker("release", "desk", **server.env)
            eventually(lambda: client.agents()[0].definition.instructions == "newest")
            eventually(lambda: not client.runs(status="running"))
            billed = server.actions()
            for _ in range(40):
                assert client.agents()[0].definition.instructions == "newest"
                time.sleep(1)
            assert server.actions() == billed
            newest.kill()
            eventually(lambda: client.agents()[0].definition.instructions == "old")
