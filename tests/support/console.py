"""A gateway with a namespace of its own, and a real browser for its console."""

import os
import secrets
import shutil
from contextlib import ExitStack, contextmanager

from playwright.sync_api import expect, sync_playwright

from perdure import AgentRuntime
from perdure.gateway.server import serving
from perdure.gateway.settings import GatewaySettings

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
        self._settings = {"home": home, "namespace": f"console-{secrets.token_hex(4)}", "drain_seconds": 1}
        self._held = ExitStack()

    def __enter__(self):
        self.runtime = self._held.enter_context(self.worker())
        self.url = self._held.enter_context(self.gateway())
        return self

    def __exit__(self, *_):
        self._held.close()

    def worker(self):
        return AgentRuntime(**self._settings)

    @contextmanager
    def gateway(self, port=0, **settings):
        with AgentRuntime(**self._settings) as runtime:
            served = serving(runtime.inner, GatewaySettings(port=port, **settings))
            url = runtime.call(served.__aenter__())
            try:
                yield url
            finally:
                runtime.call(served.__aexit__(None, None, None))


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
