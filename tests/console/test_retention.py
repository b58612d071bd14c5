"""The page of a run whose earlier histories have passed retention."""

import pytest
from playwright.sync_api import expect

from perdure import Agent, tool
from perdure.testing import calls, scripted
from support.console import open_run, press
from support.processes import pending
from support.retention import closed_histories, expire


@pytest.mark.soak
def test_it_says_which_turns_have_gone_and_still_takes_a_decision(site, page):
    look, pay = tool(lambda: "Seen.", name="look"), tool(lambda: "Paid.", name="pay", approval_required=True)
    agent = Agent("patient", scripted(calls("look"), calls("pay"), "All done."), tools=[look, pay])
    with site.worker(history_events=10) as runtime:
        run = runtime.start(agent, "Pay for A7.")
        pending(run)
        expire(runtime, closed_histories(run))

        open_run(page, run)
        expect(page.locator(".opening")).to_contain_text("Pay for A7.")
        expect(page.locator(".opening")).to_contain_text("1 turn no longer shown")
        press(page, "Approve")
        expect(page.get_by_text("All done.")).to_be_visible()
