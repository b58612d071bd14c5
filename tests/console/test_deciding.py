"""The approval inbox, in a real browser."""

import pytest
from playwright.sync_api import expect

from perdure import Agent, RegexGuardrail, ask_person
from perdure.testing import calls, scripted
from support.console import open_run, press, refunder, tab
from support.processes import pending

BIG = 2**53 + 1
REFUND = calls("refund", order_id="A7", cents=500)


def card_of(page, run):
    pending(run)
    page.goto("#/approvals")
    return page.locator(".approval", has=page.locator(f'a[href$="{run.workflow_id}"]'))


def decision_in(run):
    return next(event for event in run.events() if event.type in ("approved", "rejected"))


def test_a_sub_agents_call_is_approved_while_no_worker_is_up(site, page, ledger):
    page.goto("#/approvals")
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()
    desk = Agent("desk", scripted(calls("transfer_to_billing"), "Bye."), agents=[refunder(ledger, REFUND)])
    with site.worker() as worker:
        run_id = (started := worker.start(desk, "The lamp is broken")).workflow_id
        pending(started)

    card = page.locator(".approval")
    expect(card).to_contain_text("billing wants to run refund")
    expect(card).to_contain_text("The lamp is broken")
    expect(card.locator(".arguments > *")).to_have_text(["order_id", "A7", "cents", "500"])
    expect(page).to_have_title("(1) Approvals · Perdure")
    page.get_by_label("Decide as").fill("night shift")
    press(card, "Approve")
    expect(card.get_by_role("status")).to_have_text("Approved")
    expect(page).to_have_title("Approvals · Perdure")
    card.get_by_role("link").click()
    expect(page.get_by_text("This run waits for a worker on task queue 'perdure-desk'")).to_be_visible()
    assert ledger.entries == []

    with site.worker() as worker:
        assert worker.handle(run_id, desk).wait().is_success
    assert ledger.entries == [["A7", 500]]
    expect(page.get_by_text("Approved by night shift (console)")).to_be_visible()


def test_what_is_shown_and_edited_is_exactly_what_runs(site, page, ledger):
    order = "A\u202e7\u200b\u00a0\U000e0041<b>"
    run = site.runtime.start(refunder(ledger, calls("refund", order_id=order, cents=BIG), name="exact"), "Go")
    card = card_of(page, run)
    expect(card.locator("dd")).to_have_text(["AU+202E7U+200BU+00A0U+E0041<b>", str(BIG)])
    expect(card).to_contain_text("normally invisible")

    press(card, "Edit")
    box = card.get_by_label("Arguments")
    text = box.input_value()
    assert text.isascii()
    box.fill(text.replace(str(BIG), "12,"))
    press(card, "Approve as edited")
    expect(card.get_by_role("alert")).to_contain_text("cannot be read as JSON")
    box.fill(text.replace(str(BIG), str(BIG + 2)))
    press(card, "Approve as edited")

    assert run.wait().is_success
    assert ledger.entries == [[order, BIG + 2]]


def test_a_call_is_rejected_by_keyboard_alone(site, page, ledger):
    run = site.runtime.start(refunder(ledger, REFUND, name="keys"), "Go")
    pending(run)
    open_run(page, run)
    expect(page.locator(".approval")).to_be_visible()
    for key in ("j", "Tab", "Tab", "Tab", "Control+Enter", "Space"):
        page.keyboard.press(key)
    page.get_by_label("Reason").fill("")
    page.keyboard.type("Too late")
    page.keyboard.press("Enter")

    assert run.wait().tool_calls[0].result.endswith("Not approved by console. Too late")
    assert ledger.entries == []
    expect(page.get_by_text("Rejected by console: Too late")).to_be_visible()


def test_no_card_moves_when_another_is_settled(site, page, ledger):
    agent = refunder(ledger, REFUND, name="steady")
    runs = []
    for prompt in "abc":
        pending(run := site.runtime.start(agent, prompt))
        runs.append(run)
    first, second, third = (card_of(page, run) for run in runs)
    expect(third).to_be_visible()
    place = third.evaluate("card => card.offsetTop")

    first.get_by_role("button", name="Approve").dblclick()
    runs[1].reject("No")
    expect(first.get_by_role("status")).to_have_text("Approved")
    expect(second).to_contain_text("No longer waiting")
    assert third.evaluate("card => card.offsetTop") == place

    press(page, "Clear 2 settled")
    expect(page.locator(".approval")).to_have_count(1)
    assert runs[0].wait().is_success
    assert len(runs[2].get_status().pending_approvals) == len(ledger.entries) == 1
    runs[2].cancel()


def test_a_question_is_answered_on_a_phone(site, browser):
    asking = calls("ask_person", question="Which depot? " + "x" * 300, options=["North", "South"])
    run = site.runtime.start(Agent("planner", scripted(asking, "OK"), tools=[ask_person()]), "y" * 300)
    with tab(browser, site.url, viewport={"width": 360, "height": 740}, has_touch=True) as page:
        card = card_of(page, run)
        card.get_by_role("button", name="South").tap()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        card.get_by_role("button", name="Answer").tap()
        assert run.wait().tool_calls[0].result == "South"

        for place, sign in ((f"#/runs/{run.workflow_id}", ".call"), ("#/runs", ".runs td")):
            page.goto(place)
            expect(page.locator(sign).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_text_that_a_guardrail_held_is_replaced(site, page):
    rail = RegexGuardrail("secret", on_fail="human")
    run = site.runtime.start(Agent("writer", scripted("The secret is 7."), guardrails=[rail]), "Tell")
    card = card_of(page, run)
    expect(card.locator(".held")).to_have_text("The secret is 7.")
    press(card, "Edit")
    card.get_by_label("Text to use instead").fill("I cannot say.")
    press(card, "Approve as edited")

    assert run.wait().output == "I cannot say."


def test_a_decision_on_a_whole_turn_shows_every_call(site, page, ledger):
    agent = refunder(ledger, REFUND + calls("refund", order_id="B8", cents=1), name="batch")
    site.runtime.register(agent)
    run = site.runtime.start(agent.compile().definition.replace(approval_scope="turn"), "Go")
    open_run(page, run)
    expect(page.locator(".approval dd")).to_have_text(["A7", "500", "B8", "1"])
    expect(page.locator(".call .pill")).to_have_text(["Needs a decision"] * 2)
    press(page, "Approve all")

    assert run.wait().is_success
    assert sorted(ledger.entries) == [["A7", 500], ["B8", 1]]


def test_the_console_is_behind_the_gateways_credentials(site, browser, ledger):
    run = site.runtime.start(refunder(ledger, REFUND, name="guarded"), "Go")
    with site.gateway(key="ops", secret="open sesame") as url:
        with tab(browser, url) as stranger:
            for path in ("", "assets/main.js", "api/approvals", f"api/runs/{run.workflow_id}/events"):
                assert stranger.request.get(path).status == 401
            verdict = {"id": pending(run)[0].id, "approved": True}
            assert stranger.request.post("api/decisions", data=verdict).status == 401
        with tab(browser, url) as page:
            page.goto(f"{url.replace('//', '//ops:open%20sesame@')}/console/#/runs/{run.workflow_id}")
            press(page, "Approve")
            expect(page.get_by_text("All done.")).to_be_visible()

    assert decision_in(run).by == "console, ops"


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ('{"cents": 1, "cents": 900}', "the key `cents` appears twice"),
        ('{"cents": 9007199254740993.5}', "would become 9007199254740994.0"),
        ('{"cents": NaN}', "would become nan"),
        ('{"cents": 1e999}', "would become inf"),
        ('{"cents": 1e-99999999999999999999}', "would become 0.0"),
        ("[1]", "must be a JSON object"),
        ("null", "must be a JSON object"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(8),
)
def test_an_edit_that_would_not_run_as_it_reads_is_refused(site, typed, complaint):
    code, answer = site.ask("decisions", {"id": "any~1", "approved": True, "args": typed})
    assert (code, complaint in answer["error"]) == (400, True), answer
