"""One rule says which requests go through a proxy."""

import base64
import os

import pytest

from perdure import http_tool, mcp_tool
from perdure.activities.tools.function import ToolError
from perdure.activities.tools.network.proxies import proxy_for
from perdure.core.errors import ConfigurationError
from support.web import call, reply

PROXY = "http://proxy.test:3128"
REMOTE = "http://shop.test"


@pytest.fixture(autouse=True)
def env(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda **variables: [monkeypatch.setenv(name, value) for name, value in variables.items()]


def address_for(url):
    return proxy.address if (proxy := proxy_for(url)) else None


def test_this_machine_is_never_reached_through_a_proxy(env):
    env(ALL_PROXY=PROXY)
    here = ["localhost", "LocalHost.", "app.localhost", "127.0.0.1", "127.8.9.1", "127.1", "2130706433"]
    here += ["0x7f.0.0.1", "[::1]", "[0:0:0:0:0:0:0:1]", "[::ffff:127.0.0.1]", "0.0.0.0", "[::]"]
    assert [host for host in here if address_for(f"http://{host}:8000/v1")] == []
    elsewhere = ["localhost.shop.test", "127.0.0.1.shop.test", "notlocalhost", "192.0.2.1", "[2001:db8::]"]
    assert [host for host in elsewhere if address_for(f"http://{host}/") != PROXY] == []


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"HTTPS_PROXY": PROXY}, PROXY),
        ({"HTTP_PROXY": PROXY}, None),
        ({"all_proxy": " proxy.test:3128/ "}, PROXY),
        ({"https_proxy": PROXY, "HTTPS_PROXY": "http://other.test"}, PROXY),
        ({"HTTPS_PROXY": PROXY, "ALL_PROXY": "socks4://other.test"}, PROXY),
        ({"HTTPS_PROXY": "", "ALL_PROXY": PROXY}, PROXY),
    ],
)
def test_the_variable_for_the_scheme_comes_first(env, variables, expected):
    env(**variables)
    assert address_for("https://shop.test/") == expected


@pytest.mark.parametrize(
    ("entries", "exempt", "proxied"),
    [
        ("shop.test", "api.SHOP.test.", "workshop.test"),
        ("a.test, .shop.test", "shop.test", "shop.test.example"),
        ("a.test *.shop.test", "api.shop.test", "b.test"),
        ("shop.test:443", "shop.test", "shop.test:8443"),
        ("https://shop.test,http://a.test", "shop.test", "a.test"),
        ("192.0.2.0/25", "192.0.2.7", "192.0.2.200"),
        ("192.0.2.7:443", "192.0.2.7", "192.0.2.70"),
        ("2001:db8::/64,[bad,:,.", "[2001:db8::7]", "[2001:db8:1::7]"),
        ("[2001:db8::7]", "[2001:db8:0::7]", "shop.test"),
        ("bücher.test", "xn--bcher-kva.test", "bucher.test"),
    ],
)
def test_no_proxy_names_domains_ports_and_networks(env, entries, exempt, proxied):
    env(HTTPS_PROXY=PROXY, no_proxy=entries)
    assert (address_for(f"https://{exempt}/"), address_for(f"https://{proxied}/")) == (None, PROXY)
    env(no_proxy=f"{entries},*")
    assert address_for(f"https://{proxied}/") is None


@pytest.mark.parametrize("setting", ["ftp://ann:{}@proxy.test", "http://ann:{}", "ann:{}@proxy.test:port"])
async def test_an_unusable_proxy_is_named_without_its_password(env, kept, site, setting):
    env(HTTP_PROXY=setting.format("tide-4417"))
    with pytest.raises(ConfigurationError, match="HTTP_PROXY is not a proxy's address"):
        proxy_for(REMOTE)
    with pytest.raises(ToolError, match="HTTP_PROXY is not") as raised:
        await call(kept(http_tool("stock", "Stock.", REMOTE)))
    assert "4417" not in str(raised.value)
    assert await call(kept(http_tool("stock", "Stock.", site.url))) == {"ok": True}


async def test_tools_on_this_machine_are_reached_directly(env, kept, site, other_site, desk):
    env(HTTP_PROXY=other_site.url)
    assert await call(kept(http_tool("stock", "Stock.", site.url))) == {"ok": True}
    assert await call(kept(mcp_tool(desk.url)))
    assert other_site.seen == []


async def test_each_redirect_takes_its_own_route_and_only_the_proxy_sees_its_password(
    env, kept, site, other_site
):
    env(HTTP_PROXY=f"ann:ti#de/44@17@127.0.0.1:{other_site.port}")
    site.routes["/first"] = reply(status=302, location=f"{REMOTE}/second")
    other_site.routes[f"{REMOTE}/second"] = reply(status=302, location=f"{site.url}/third")
    assert await call(kept(http_tool("stock", "Stock.", f"{site.url}/first"))) == {"ok": True}
    login = "Basic " + base64.b64encode(b"ann:ti#de/44@17").decode()
    seen = [(each.target, each.headers["proxy-authorization"]) for each in (*site.seen, *other_site.seen)]
    assert seen == [("/first", None), ("/third", None), (f"{REMOTE}/second", login)]


async def test_a_proxy_that_refuses_is_named_and_its_password_is_not(env, kept, other_site):
    env(ALL_PROXY=f"http://ann:tide-4417@127.0.0.1:{other_site.port}")
    other_site.routes[f"{REMOTE}/"] = lambda seen: reply(
        f"tide-4417 is wrong: {seen.headers['proxy-authorization']}".encode(), 407
    )
    with pytest.raises(ToolError, match=r"HTTP 407.*: \[secret\] is wrong: Basic \[secret\]"):
        await call(kept(http_tool("stock", "Stock.", f"{REMOTE}/")))
    with pytest.raises((ToolError, ConnectionError), match=f"proxy {other_site.url}, which ALL_PROXY sets"):
        await call(kept(http_tool("stock", "Stock.", "https://shop.test/")))
