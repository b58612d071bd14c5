"""The rules for submitted definitions.

Forbidden addresses appear only in pure checks and before a backend that cannot connect. Where a
request is really made, loopback stands in for them.
"""

from ipaddress import IPv4Address, ip_network

import httpcore2
import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities import redaction
from perdure.activities.tools.function import ToolError
from perdure.activities.tools.http.tool import http_tool
from perdure.activities.tools.network import addresses
from perdure.activities.tools.network.addresses import HostPatterns, is_forbidden
from perdure.activities.tools.network.transport import GuardedBackend, Refused
from perdure.activities.tools.outbound import OutboundPolicy
from perdure.core.definitions import FunctionDef
from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.core.remote_tools import HttpSpec, McpSpec
from support.web import call, reply


def http(url, **headers):
    return HttpSpec(url=url, headers=headers).function("wind")


def mcp(url, **headers):
    return McpSpec(server_url=url, headers=headers).function("charts")


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.sampled_from([0xA9FE, 0xA9FD, 0x7F00, 0x0A00]), st.integers(0, 0xFFFF))
def test_link_local_addresses_are_forbidden_in_every_spelling(high, low):
    number = high << 16 | low
    a, b, c, d = (address := IPv4Address(number)).packed
    spellings = [f"{address}", f"{address}.", f"{number}", f"{number:#x}", f"0{number:o}", f"{a}.{b}.{low}"]
    spellings += [
        f"0{a:o}.0{b:o}.0{c:o}.0{d:o}",
        f"0X{a:X}.{b}.{c}.{d}",
        f"[::ffff:{address}]",
        f"::{address}",
    ]
    spellings += [f"::FFFF:{high:x}:{low:x}", f"64:ff9b::{address}", f"2002:{high:x}:{low:x}::1"]
    assert {is_forbidden(spelling) for spelling in spellings} == {high == 0xA9FE}


def test_metadata_services_are_forbidden_and_ordinary_hosts_are_not():
    forbidden = ["fe80::1%eth0", "fd00:ec2::254", "100.100.100.200", "Metadata.Google.Internal."]
    assert all(map(is_forbidden, forbidden))
    assert not any(map(is_forbidden, ["localhost", "::1", "10.0.0.1", "metadata.example", ""]))


@pytest.mark.parametrize(
    ("pattern", "host", "port", "matches"),
    [
        ("API.shop.example", "api.shop.example.", 443, True),
        ("shop.example", "badshop.example", 443, False),
        ("*.shop.example", "a.b.shop.example", 80, True),
        ("*.shop.example", "badshop.example", 80, False),
        ("*.shop.example", "a.shop.example.other.example", 80, False),
        ("localhost:8080", "localhost", 8081, False),
        (" https://shop.example/ ", "shop.example", 443, True),
        ("https://shop.example", "shop.example", 80, False),
        ("::1", "::1", 80, True),
    ],
)
def test_host_patterns_match_whole_names(pattern, host, port, matches):
    assert HostPatterns([pattern]).match(host, port) is matches


@pytest.mark.parametrize("pattern", ["", "*shop.example", "a.example,b.example", "shop.example/orders"])
def test_an_ambiguous_host_pattern_is_refused(pattern):
    with pytest.raises(ConfigurationError, match="not a host pattern"):
        HostPatterns([pattern])


class NoNetwork(httpcore2.AsyncNetworkBackend):
    def __init__(self):
        self.asked = []

    async def connect_tcp(self, host, *args):
        self.asked.append(host)
        raise httpcore2.ConnectError("no network")


async def test_the_checked_address_is_the_one_connected_to():
    answers = [["127.0.0.2", "127.0.0.3"], ["127.0.0.2", "::ffff:169.254.1.1"]]

    async def rebinding(host, port):
        return answers.pop(0)

    backend = GuardedBackend(network := NoNetwork(), rebinding)
    with pytest.raises(httpcore2.ConnectError):
        await backend.connect_tcp("shop.example", 80)
    with pytest.raises(Refused, match="resolves to a link-local"):
        await backend.connect_tcp("shop.example", 80)
    assert network.asked == ["127.0.0.2", "127.0.0.3"]


@pytest.mark.parametrize("make", [http, mcp])
@pytest.mark.parametrize(
    ("url", "headers", "cause"),
    [
        ("https://a.shop.example/", {"K": "${OPENAI_API_KEY}"}, "OPENAI_API_KEY, which the operator has not"),
        ("https://a.shop.example/?k=${HOME}", {}, "HOME, which the operator has not"),
        ("https://b.shop.example/", {"K": "${A_KEY}"}, "only for a.shop.example"),
        ("https://${ANY_KEY}.shop.example/", {}, "host from a secret"),
        ("${ANY_KEY}/orders", {}, "host from a secret"),
        ("https://a.shop.example/", {"Authorization": "Bearer hunter22"}, r"literal credential.*\$\{NAME\}"),
        ("https://a.shop.example/", {"Authorization": "hunter22 ${A_KEY}"}, "literal credential"),
        ("https://ada:hunter22@a.shop.example/", {}, "literal credential in its URL"),
        ("https://a.shop.example/?api_key=hunter22", {}, "literal credential in its URL"),
        ("https://a.shop.example/", {"Host": "other.example"}, "header host"),
        ("https://other.example/", {}, "not one of the allowed hosts"),
        ("https://${A_KEY}:${A_KEY}@other.example/a.shop.example", {}, "not one of the allowed hosts"),
        ("http://0xa9fe0101/", {}, "link-local"),
        ("ftp://a.shop.example/", {}, "http:// or https://"),
    ],
)
def test_a_submission_that_breaks_a_rule_is_refused(make, url, headers, cause):
    policy = OutboundPolicy({"A_KEY": ["a.shop.example"], "ANY_KEY": None}, ["*.shop.example"])
    policy.check(make("https://a.shop.example/?v=2", K="Bearer ${A_KEY}", L="${ANY_KEY}", Units="knots"))
    for step in (policy.check, policy.resolve):
        with pytest.raises(DefinitionError, match=cause) as raised:
            step(make(url, **headers))
        assert "hunter22" not in str(raised.value)


def test_a_submission_can_neither_start_a_command_nor_pose_as_a_workers_object():
    policy = OutboundPolicy()
    with pytest.raises(DefinitionError, match="cannot start"):
        policy.check(FunctionDef(name="sh", kind="mcp", config={"command": "true"}))
    with pytest.raises(DefinitionError, match="url: Field required"):
        policy.check(FunctionDef(name="wind", kind="http"))
    held = http_tool("wind", url="https://shop.example").definition
    with pytest.raises(DefinitionError, match="object on a worker"):
        policy.check(held)
    assert policy.resolve(held) is None
    assert policy.resolve(FunctionDef(name="refund")) is None


async def test_an_allowed_literal_is_sent_and_cannot_censor_other_results(site, kept):
    policy = kept(OutboundPolicy(allow_literal_credentials=True))
    await call(policy.resolve(http(site.url, Authorization="Bearer approved")))
    assert site.seen[0].headers["authorization"] == "Bearer approved"
    assert redaction.scrub("approved") == "approved"


async def test_a_redirect_reaches_only_allowed_hosts(site, other_site, kept):
    site.routes["/"] = reply(status=307, location=other_site.url)
    policy = kept(OutboundPolicy(allowed_hosts=[f"127.0.0.1:{site.port}"]))
    with pytest.raises(ToolError, match="not one of the allowed hosts"):
        await call(policy.resolve(http(site.url)))
    with pytest.raises(ToolError, match="not followed"):
        await call(policy.resolve(mcp(site.url)))
    assert other_site.seen == []


@pytest.mark.parametrize("make", [http, mcp])
async def test_a_name_that_resolves_to_a_forbidden_address_is_not_reached(
    site, other_site, kept, monkeypatch, make
):
    monkeypatch.setattr(addresses, "FORBIDDEN_NETWORKS", (ip_network("127.0.0.0/8"),))
    monkeypatch.setenv("HTTP_PROXY", other_site.url)
    with pytest.raises(ToolError, match="localhost resolves to a link-local"):
        await call(kept(OutboundPolicy()).resolve(make(f"http://localhost:{site.port}")))
    assert site.seen == other_site.seen == []


async def test_a_submitted_server_is_listed_on_one_worker_and_called_on_another(desk, kept, monkeypatch):
    monkeypatch.setenv("DESK_KEY", "offered-key")
    first, second = (kept(OutboundPolicy(["DESK_KEY"])) for _ in range(2))
    listed = await call(first.resolve(mcp(desk.url, Authorization="Bearer ${DESK_KEY}")))
    ticket, totals = (tool.function for tool in listed[:2])
    assert second.resolve(ticket) is second.resolve(totals)
    assert await call(second.resolve(totals).select(totals.config)) == {"open": 3}
    assert desk.requests[-1][1]["authorization"] == "Bearer offered-key"


async def test_tools_that_leave_the_cache_still_work_and_hold_no_connection(site):
    policy = OutboundPolicy(max_cached=2)
    tools = []
    for number in range(4):
        tools.append(policy.resolve(http(f"{site.url}/{number}")))
        await call(tools[-1])
    assert policy.resolve(http(f"{site.url}/3")) is tools[3]
    assert policy.resolve(http(f"{site.url}/0")) is not tools[0]
    await policy.close()
    assert all(tool.connections.are_closed for tool in tools)
    assert await call(tools[0]) == {"ok": True}
