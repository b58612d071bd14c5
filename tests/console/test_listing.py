"""Lists of runs and of approvals. Temporal's list follows the runs by a moment, so each check waits."""

import pytest

from perdure import Agent, DefinitionError
from perdure.sdk.client.internals import connection_of, run_on
from perdure.sdk.history import listing
from perdure.sdk.history.reader import HistoryReader
from perdure.testing import calls, fails, scripted
from support.console import refunder
from support.processes import eventually, pending

REFUND = calls("refund", order_id="A7", cents=500)


@pytest.fixture(scope="module")
def ask(site):
    """Call a function of the listing module."""
    reader = HistoryReader(run_on(site.runtime, connection_of(site.runtime).connect()).client)
    return lambda function, *args, **options: run_on(site.runtime, function(reader, *args, **options))


@pytest.fixture(scope="module")
def prompts(ask):
    return lambda indexed=False, **wanted: [
        run.prompt for run in ask(listing.page, listing.Filter(**wanted), indexed=indexed).runs
    ]


def test_filters_pick_root_runs_by_every_field(site, prompts):
    team = Agent("o'brien", agents=[Agent("member", scripted("OK"))], strategy="sequential")
    site.runtime.run(team, "Große Lampe", session_id="s-1", context={"tenant": "acme"})
    site.runtime.run(Agent("bill", scripted(fails(401))), "two")
    last = site.runtime.run(Agent("bill-ing", scripted("OK")), "three")

    eventually(lambda: prompts(status="completed") == ["three", "Große Lampe"] and prompts(status="Failed"))
    assert prompts() == ["three", "two", "Große Lampe"]
    assert prompts(agent="bill") == prompts(status=" failed ") == ["two"]
    assert prompts(agent="o'brien") == prompts(session_id="s-1") == prompts(tenant="acme") == ["Große Lampe"]
    assert prompts(text="lampe  GROSSE") == ["Große Lampe"]
    assert prompts(text=last.workflow_id[-8:]) == ["three"]
    assert prompts(agent="member") == prompts(agent="' OR 1=1 --") == prompts(status="timed out") == []


@pytest.mark.parametrize("options", [{"limit": 2}, {"limit": 1}, {"limit": 50, "scan": 3}], ids=str)
def test_pages_give_each_run_once_and_in_order(site, ask, prompts, monkeypatch, options):
    monkeypatch.setattr(listing, "_LARGEST_PAGE", 4)
    agent = Agent("paged", agents=[Agent("member", scripted("OK"))], strategy="sequential")
    for number in range(5):
        site.runtime.run(agent, str(number), idempotency_key=str(number))
    eventually(lambda: prompts(agent="paged", status="completed") == list("43210"))

    pages = [ask(listing.page, listing.Filter(agent="paged"), **options)]
    while pages[-1].next:
        pages.append(ask(listing.page, listing.Filter(agent="paged"), after=pages[-1].next, **options))
    assert len(pages) > 2
    assert [run.prompt for page in pages for run in page.runs] == list("43210")


def test_a_run_that_ends_between_pages_hides_no_other(site, ask, prompts, ledger):
    runs = [site.runtime.start(refunder(ledger, REFUND, name="moving"), prompt) for prompt in "abc"]
    eventually(lambda: prompts(agent="moving") == list("cba"))
    first = ask(listing.page, listing.Filter(agent="moving"), limit=1)
    runs[2].cancel()
    eventually(lambda: prompts(agent="moving") == list("bac"))

    rest = ask(listing.page, listing.Filter(agent="moving"), after=first.next)
    assert [run.prompt for run in rest.runs[:2]] == ["b", "a"]
    for run in runs:
        run.cancel()
        run.wait()


@pytest.mark.parametrize("indexed", [True, False])
def test_a_sub_agents_approval_marks_its_root_until_it_is_decided(site, ask, prompts, ledger, indexed):
    desk = Agent(f"desk{indexed}", agents=[refunder(ledger, REFUND)], strategy="sequential")
    with site.worker() as worker:
        asked = [pending(worker.start(desk, prompt))[0] for prompt in "abc"]
    eventually(lambda: prompts(indexed, status="waiting") == list("cba"))
    inbox = ask(listing.inbox, indexed=indexed, limit=2)
    assert (inbox.approvals, inbox.more) == (asked[:2], 1)

    # With no worker up, the memo and the index still say that the first one waits.
    site.runtime.handle(asked[0].run_id).approve(asked[0].id)
    inbox = ask(listing.inbox, indexed=indexed, limit=2)
    assert (inbox.approvals, inbox.more) == (asked[1:], 0)
    assert ask(listing.inbox, indexed=indexed).approvals == asked[1:]
    assert prompts(indexed, status="waiting") == list("cb")
    assert [run.is_waiting for run in site.runtime.runs(agent=desk.name)] == [True, True, False]
    for approval in asked[1:]:
        site.runtime.handle(approval.run_id).reject("No", approval.id)


@pytest.mark.parametrize("after", ["nonsense", "é:1", "AAAA:1"])
def test_a_wrong_cursor_is_refused_at_once(ask, after):
    with pytest.raises(DefinitionError, match="not a place in the list"):
        ask(listing.page, listing.Filter(), after=after)
