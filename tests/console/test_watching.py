"""Runs and their pages, in a real browser."""

import asyncio
import re
import threading

from playwright.sync_api import expect

from perdure import Agent, Pipeline, tool
from perdure.testing import calls, fails, raw, says, scripted
from support.console import figure, open_run, press, refunder, tab
from support.processes import pending
from support.shape_scenarios import SCENARIOS

MARKUP = '<img src=x onerror="alert(1)"><script>alert(2)</script>[a](javascript:alert(3))'
REFUND = calls("refund", order_id="A7", cents=500)


@tool(effect="read")
def echo(text: str) -> str:
    """Say it back."""
    return text


def test_a_new_user_starts_approves_prices_and_forks_a_run(site, page, ledger):
    page.goto(site.url)
    expect(page.get_by_text("No runs yet")).to_be_visible()
    press(page, "Start a run")
    expect(page.get_by_role("dialog")).to_contain_text("No worker has served an agent yet")
    press(page, "Close")

    priced = REFUND.but(input_tokens=1200, output_tokens=34, cost_usd=0.0125)
    site.runtime.register(refunder(ledger, priced))
    page.get_by_role("link", name="Agents").click()
    expect(page.locator(".node.gated")).to_contain_text("refund")
    press(page, "Start")
    dialog = page.get_by_role("dialog")
    press(dialog, "Start")
    expect(dialog.get_by_role("alert")).to_contain_text("is empty")
    dialog.get_by_label("Request", exact=True).fill("Refund A7")
    page.keyboard.press("Control+Enter")
    press(page, "Approve")

    expect(page.locator(".heading .pill")).to_have_text("Completed")
    expect(figure(page, "Cost")).to_have_text("$0.0125")
    expect(figure(page, "Tokens")).to_have_text("1,249")
    run_id = page.url.rpartition("/")[2]
    link = page.get_by_role("link", name="Open in Temporal")
    expect(link).to_have_attribute("href", re.compile(f"/namespaces/console-.*/workflows/{run_id}$"))

    press(page, "Fork from turn 2")
    dialog.get_by_label("Instructions").fill("Be brief.")
    press(dialog, "Fork")
    expect(page.get_by_text("1 turn kept from the original run")).to_be_visible()
    expect(page.locator(".entry", has_text="All done.")).to_contain_text("Turn 2")
    fork = site.runtime.handle(page.url.rpartition("/")[2]).input()
    assert (fork.fork.run_id, fork.agent.instructions) == (run_id, "Be brief.")
    assert ledger.entries == [["A7", 500]]


def test_a_conversation_goes_on_with_its_tenant(site, page):
    agent = Agent("chat", scripted("First.", "Second."))
    site.runtime.register(agent)
    open_run(page, site.runtime.run(agent, "Hi", session_id="s1", context={"tenant": "acme"}))
    press(page, "Continue")
    page.get_by_label("Request", exact=True).fill("Again")
    press(page, "Start")

    expect(page.get_by_text("Second.")).to_be_visible()
    page.get_by_role("link", name="s1").click()
    expect(page.locator(".request a")).to_have_text(["Again", "Hi"])
    page.get_by_label("Search runs").fill("AGAIN")
    expect(page.locator(".request a")).to_have_text(["Again"])
    press(page, "Failed")
    page.reload()
    expect(page.get_by_text("No run matches")).to_be_visible()
    press(page, "Clear the filters")
    expect(page.get_by_role("link", name="Hi", exact=True)).to_be_visible()


def test_markup_from_users_models_and_tools_stays_text(site, page):
    model = scripted(says(MARKUP) + calls("echo", text=MARKUP), f"{MARKUP}\u202e\x1b[2J")
    agent = Agent("<i>agent</i>", model, tools=[echo], description=MARKUP)
    site.runtime.register(agent)
    run = site.runtime.run(agent, MARKUP, session_id=MARKUP, context={"tenant": MARKUP})
    made = page.locator("main :is(img, script, i, a[href^=javascript])")

    for place in ("#/agents", "#/runs", f"#/runs/{run.workflow_id}"):
        page.goto(place)
        expect(page.get_by_text(MARKUP).first).to_be_visible()
        expect(made).to_have_count(0)
    page.locator(".call summary").click()
    expect(page.locator(".call pre").last).to_have_text(MARKUP)
    expect(page.get_by_text(f"{MARKUP}U+202EU+001B[2J")).to_be_visible()
    for name in ("Timeline", "Structure"):
        page.get_by_role("tab", name=name).click()
        expect(page.get_by_role("tabpanel")).to_contain_text("<i>agent</i>")
        expect(made).to_have_count(0)
    assert (
        page.evaluate("() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }")
        == "TypeError"
    )


def test_cached_tokens_are_shown(site, page):
    usage = {"prompt_tokens": 2000, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 1500}}
    answer = raw({"choices": [{"delta": {"content": "Hello."}, "finish_reason": "stop"}], "usage": usage})
    open_run(page, site.runtime.run(Agent("thrifty", scripted(answer)), "Go"))

    expect(page.get_by_text("2,000 in (1,500 cached), 5 out")).to_be_visible()
    expect(page.get_by_text("2,005 tokens (1,500 cached)")).to_be_visible()


def test_sub_agents_have_their_own_branch_lane_and_cost(site, page):
    def load(request):
        return request

    left = Agent(
        "left", scripted(calls("echo", text="ping"), says("From the left.", cost_usd=0.25)), tools=[echo]
    )
    right = Agent("right", scripted(says("From the right.", cost_usd=1.0)))
    team = Agent("team", agents=[left, right], strategy="parallel")
    open_run(page, site.runtime.run(Pipeline("line", steps=[load, team]), "Go"))

    expect(page.locator(".tree button")).to_have_text(
        [
            "line45 tokens · $1.25",
            "team45 tokens · $1.25",
            "left30 tokens · $0.2500",
            "right15 tokens · $1.00",
        ]
    )
    page.locator(".tree button", has_text="right").click()
    expect(page.locator(".entry:visible")).to_have_count(1)
    page.get_by_role("tab", name="Transcript").press("ArrowRight")
    expect(page.locator(".lane.of-whole .name")).to_have_text(["line", "team", "left", "right"])
    press(page, "echo")
    expect(page.locator(".entry:focus")).to_contain_text("ping")
    page.get_by_role("tab", name="Structure").click()
    expect(page.locator(".node strong")).to_have_text(["line", "load", "team", "left", "echo", "right"])


def test_a_run_is_paused_steered_and_cancelled(site, page, ledger):
    def reply(request):
        return says(f"You said: {request.messages[-1].content}") + REFUND

    run = site.runtime.start(refunder(ledger, REFUND, reply, name="steered"), "Go")
    open_run(page, run)
    press(page, "Pause")
    page.get_by_label("Message").fill("Halve it")
    press(page, "Send")
    expect(page.locator(".entry", has_text="Halve it")).to_be_visible()
    press(page, "Resume")
    press(page, "Approve")
    expect(page.get_by_text("You said: Halve it")).to_be_visible()

    press(page, "Cancel")
    page.get_by_label("Reason").fill("Wrong order")
    press(page, "Cancel the run")
    assert "Wrong order" in run.wait().error
    expect(page.locator(".heading .pill")).to_have_text("Cancelled")
    expect(page.locator(".approval:not(.settled)")).to_have_count(0)
    expect(page.get_by_label("Message")).to_be_hidden()
    assert len(ledger.entries) == 1


def test_a_reply_shows_while_it_is_written(site, page):
    seen = threading.Event()

    class Slow:
        name = "slow/model"

        async def complete(self, request, on_text):
            on_text("Half a ")
            while not seen.is_set():
                await asyncio.sleep(0.02)
            return await scripted("Half a reply.").complete(request, lambda _: None)

    open_run(page, site.runtime.start(Agent("typist", Slow()), "Go", stream=True))
    try:
        expect(page.locator(".entry", has_text="Thinking")).to_contain_text("Half a")
    finally:
        seen.set()
    expect(page.locator(".entry", has_text="Turn 1").locator(".prose")).to_have_text("Half a reply.")


def test_the_page_rides_out_a_restart_of_the_gateway(site, browser, ledger):
    run = site.runtime.start(refunder(ledger, says("Checking.") + REFUND, name="patient"), "Go")
    pending(run)
    with tab(browser, site.url) as page:
        with site.gateway() as url:
            page.goto(f"{url}/console/#/runs/{run.workflow_id}")
            expect(page.get_by_text("Checking.")).to_be_visible()
        press(page, "Approve")
        expect(page.locator(".approval").get_by_role("alert")).to_contain_text("The gateway does not answer")
        with site.gateway(port=int(url.rpartition(":")[2])):
            press(page, "Approve")
            expect(page.get_by_text("All done.")).to_be_visible()
            expect(page.get_by_text("Checking.")).to_have_count(1)
            expect(page.get_by_text("does not answer")).to_have_count(0)
    assert len(ledger.entries) == 1


def test_a_long_run_is_shown_a_window_at_a_time(site, page):
    burst = sum(
        (calls("echo", text=f"item {n}.") for n in range(1, 200)), calls("echo", text="z" * 5000 + "end")
    )
    open_run(page, site.runtime.run(Agent("busy", scripted(burst, "Finished."), tools=[echo]), "Go"))

    expect(page.get_by_text("Finished.")).to_be_visible()
    expect(page.get_by_text("53 earlier entries")).to_be_visible()
    expect(figure(page, "Tool calls")).to_have_text("200")
    page.get_by_label("Find in this run").fill("ZZZ")
    expect(page.locator(".call")).to_have_count(1)
    page.locator(".call summary").click()
    whole = page.request.get(page.get_by_role("link", name="Open all 5,003 characters").get_attribute("href"))
    assert (whole.text(), whole.headers["content-type"]) == ("z" * 5000 + "end", "text/plain; charset=utf-8")
    page.get_by_label("Find in this run").fill("")
    press(page, "Go to the start")
    expect(page.get_by_text("53 later entries")).to_be_visible()


def test_failures_and_wrong_addresses_say_what_happened(site, page):
    open_run(page, site.runtime.run(Agent("broken", scripted(fails(401, message="Bad key."))), "Go"))
    expect(page.locator(".entry", has_text="Failed: authentication")).to_contain_text("Bad key.")
    for place in ("#/runs/nothing-1", "#/runs/a%2Fb", "#/runs/%"):
        page.goto("#/constructor")
        expect(page.get_by_text("There is no such page")).to_be_visible()
        page.goto(place)
        expect(page.get_by_text("There is no such run")).to_be_visible()
    page.goto("#/runs?status=lost")
    expect(page.get_by_role("alert")).to_contain_text("There is no status 'lost'")


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    def is_dark():
        colour = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
        return int(re.search(r"\d+", colour)[0]) < 128

    page.emulate_media(color_scheme="dark")
    page.goto("#/agents")
    assert is_dark()
    press(page, "Theme: system")
    page.reload()
    assert not is_dark()


def test_every_shape_of_agent_is_drawn_with_its_true_totals(site, page):
    def size(result):
        return 1 + sum(map(size, result.children))

    for play in SCENARIOS.values():
        result = site.runtime.handle(play(site.runtime)).wait()
        open_run(page, result)
        expect(page.locator(".crumbs")).to_contain_text(result.workflow_id)
        expect(page.locator(".run > .columns .loading")).to_be_hidden()
        expect(figure(page, "Tokens")).to_have_text(f"{result.usage.total_tokens:,}")
        expect(page.locator(".tree li")).to_have_count(size(result))
        for name in ("Transcript", "Timeline", "Structure"):
            page.get_by_role("tab", name=name).dispatch_event("click")
            assert not re.search("undefined|NaN|Running|Thinking", page.locator("main").inner_text())


def test_a_run_that_completed_with_problems_says_so(site, page):
    once = tool(lambda: "Sent.", name="send", max_calls=1)
    run = site.runtime.start(
        Agent("clerk", scripted(calls("send") + calls("send"), "Done."), tools=[once]), "Go"
    )
    run.wait()
    open_run(page, run)

    expect(page.locator(".notice.warn")).to_contain_text("send may be called at most 1 times")
    expect(page.locator(".heading")).to_contain_text("with problems")
