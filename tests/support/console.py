"""A gateway with a namespace of its own, and a real browser for its console."""

import json
import os
import secrets
import shutil
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from playwright.sync_api import expect, sync_playwright

from perdure import Agent, AgentRuntime, tool
from perdure.gateway.server import serving
from perdure.gateway.settings import GatewaySettings
from perdure.sdk.client.internals import async_runtime, run_on
from perdure.testing import scripted

PATIENCE_MS = 60_000
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]


class Site:
    """`runtime` works on runs, and the gateway at `url` sees them through a runtime of its own."""

    def __init__(self, home):
        self._settings = {
            "temporal_ui": "http://ui.test",
            "home": home,
            "namespace": f"console-{secrets.token_hex(4)}",
            "drain_seconds": 1,
        }
        self._held = ExitStack()

    def __enter__(self):
        self.runtime = self._held.enter_context(self.worker())
        self.url = self._held.enter_context(self.gateway())
        return self

    def __exit__(self, *_):
        self._held.close()

    def worker(self, **options):
        return AgentRuntime(**self._settings, **options)

    def ask(self, path, body=None):
        """The status and JSON with which the console's API answers."""
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"{self.url}/console/api/{path}", data, {"Content-Type": "application/json"})
        try:
            with build_opener(ProxyHandler({})).open(request) as answer:
                return answer.status, json.load(answer)
        except HTTPError as refusal:
            return refusal.code, json.load(refusal)

    @contextmanager
    def gateway(self, port=0, **settings):
        with AgentRuntime(**self._settings) as runtime:
            served = serving(async_runtime(runtime), GatewaySettings(port=port, **settings))
            url = run_on(runtime, served.__aenter__())
            try:
                yield url
            finally:
                run_on(runtime, served.__aexit__(None, None, None))


def chromium_path():
    return os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=QUIET)


@contextmanager
def tab(browser, url, **options):
    """A page that fails the test if a script throws, breaks the policy or reaches for another host."""
    context = browser.new_context(base_url=f"{url}/console/", **options)
    context.set_default_timeout(PATIENCE_MS)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda sent: "127.0.0.1:" in sent.url or faults.append(sent.url))
    try:
        yield page
    finally:
        context.close()
    assert not faults


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def open_run(page, run):
    page.goto(f"#/runs/{run.workflow_id}")


def figure(page, label):
    return page.locator(".figure", has=page.get_by_text(label, exact=True)).locator("dd").first


def refunder(ledger, *turns, name="billing", **options):
    """An agent whose refunds need approval, and are written to the ledger."""

    @tool(approval_required=True)
    def refund(order_id: str, cents: int) -> str:
        """Pay an order back."""
        ledger.add([order_id, cents])
        return "Paid."

    return Agent(name, scripted(*turns, "All done."), tools=[refund], **options)
