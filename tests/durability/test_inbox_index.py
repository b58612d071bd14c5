"""The inbox finds every waiting approval, whether or not its run sets the search attribute."""

from dataclasses import replace

import pytest
from temporalio.common import SearchAttributeKey

from perdure import Agent, tool
from perdure.core import names
from perdure.sdk.client.internals import connection_of, run_on
from perdure.testing import calls, scripted
from support.durable import client_of
from support.processes import eventually, pending


def payer(*turns):
    pay = tool(lambda: "Paid.", name="pay", approval_required=True)
    look = tool(lambda: "Seen.", name="look")
    return Agent("payer", scripted(*turns, "Done."), tools=[pay, look])


def believing(runtime, monkeypatch, *, indexed):
    link = connection_of(runtime)
    monkeypatch.setattr(link, "_connection", replace(run_on(runtime, link.connect()), indexed=indexed))


def test_runs_from_before_the_attribute_was_registered_are_in_the_inbox(runtime, monkeypatch):
    agent = payer(calls("pay"))
    with monkeypatch.context() as earlier:
        believing(runtime, earlier, indexed=False)
        runs = [
            runtime.start(agent, "Go"),
            runtime.start(Agent("team", agents=[agent], strategy="sequential"), "Go"),
        ]
        pending(runs[0])
        runs.append(runtime.fork(runs[0].workflow_id, turn=1))
    runs.append(runtime.start(agent, "Go"))
    asked = {pending(run)[0].id for run in runs}

    eventually(lambda: {approval.id for approval in runtime.approvals()} == asked, seconds=10)
    assert {run.workflow_id for run in runtime.runs(status="waiting")} == {run.workflow_id for run in runs}
    runs[0].approve()
    runs[0].wait()
    assert len(runtime.approvals()) == 3


@pytest.mark.parametrize("turns", [(), (calls("pay"),), (calls("look"), calls("look"))])
def test_a_run_that_waits_for_nobody_says_so_and_costs_the_inbox_nothing(runtime, monkeypatch, turns):
    link = connection_of(runtime)
    monkeypatch.setattr(link, "settings", link.settings.model_copy(update={"history_events": 10}))
    run = runtime.start(payer(*turns), "Go")
    if turns == (calls("pay"),):
        run.approve(pending(run)[0].id)
    run.wait()
    query = f"WorkflowId = '{run.workflow_id}' AND ExecutionStatus = 'Completed'"
    query += f" AND {names.WAITING_ATTRIBUTE} = false"
    eventually(lambda: run_on(runtime, client_of(runtime).count_workflows(query)).count, seconds=10)


def test_a_run_starts_where_the_attribute_is_not_known_yet(runtime, monkeypatch):
    """A server with Elasticsearch takes up to a minute to learn of it."""
    monkeypatch.setattr("perdure.workflows.waiting_attribute.WAITING", SearchAttributeKey.for_bool("Unknown"))
    run = runtime.start(payer(calls("pay")), "Go")
    assert eventually(runtime.approvals) == pending(run)
    assert not run.input().options.indexed
