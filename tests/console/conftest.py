import pytest

from support.console import Site, chromium, chromium_path, tab


@pytest.fixture(scope="module")
def site(perdure_server):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TEMPORAL_ADDRESS", raising=False)
        patch.delenv("PERDURE_ADDRESS", raising=False)
        patch.setenv("TEMPORAL_CONFIG_FILE", f"{perdure_server['PERDURE_HOME']}/none.toml")
        with Site(perdure_server["PERDURE_HOME"]) as served:
            yield served


# Playwright's blocking API occupies the thread's event loop, so it must be gone before any async test.
@pytest.fixture(scope="module")
def browser():
    if not chromium_path():
        pytest.skip("Install Chromium, or set CHROMIUM to its path.")
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser, site):
    with tab(browser, site.url, reduced_motion="reduce") as opened:
        yield opened
