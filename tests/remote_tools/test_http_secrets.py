"""Secrets reach the declared origin, and no definition, error, log or other host."""

import base64
import logging

import pytest

from perdure.activities import redaction
from perdure.activities.tools.function import OutcomeUnknown, ToolError
from perdure.activities.tools.http.tool import http_tool
from perdure.activities.tools.mcp.toolset import mcp_tool
from support.web import DROP, call, reply

KEY = "k3y-8f2a91c47b06d35e77aa"


async def test_references_are_read_at_each_call(site, kept, monkeypatch):
    url = "${SHOP_URL}/bot${SHOP_KEY}/orders?key=${SHOP_KEY}"
    tool = kept(http_tool("get", url=url, headers={"Authorization": "Bearer ${SHOP_KEY}"}))
    monkeypatch.setenv("SHOP_URL", site.url)
    with pytest.raises(ToolError, match="needs the secret SHOP_KEY"):
        await call(tool)
    for key in ("first:secret\n", "second&secret"):
        monkeypatch.setenv("SHOP_KEY", key)
        await call(tool)
    assert [(seen.target, seen.headers["authorization"]) for seen in site.seen] == [
        ("/botfirst:secret/orders?key=first%3Asecret", "Bearer first:secret"),
        ("/botsecond%26secret/orders?key=second%26secret", "Bearer second&secret"),
    ]
    assert redaction.scrub(f"{site.url} first:secret") == f"{site.url} [secret]"
    assert tool.definition.config["headers"] == {"Authorization": "Bearer ${SHOP_KEY}"}


async def test_references_in_arguments_stay_text(site, kept, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", KEY)
    tool = kept(
        http_tool(
            "put", url=site.url + "/{a}", method="PUT", query_arguments="b", headers={"K": "${SHOP_KEY}"}
        )
    )
    await call(tool, a="${SHOP_KEY}", b="${SHOP_KEY}", c="${SHOP_KEY}")
    assert site.seen[0].target == "/%24%7BSHOP_KEY%7D?b=%24%7BSHOP_KEY%7D"
    assert site.seen[0].body == b'{"c":"${SHOP_KEY}"}'


async def test_a_secret_with_a_line_break_is_refused_without_being_shown(site, kept, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "first\r\nX-Admin: yes")
    with pytest.raises(ToolError, match="header K") as raised:
        await call(kept(http_tool("get", url=site.url, headers={"K": "${SHOP_KEY}"})))
    assert "Admin" not in str(raised.value) and not site.seen


@pytest.mark.parametrize("make", [lambda url, **more: http_tool("t", url=url, **more), mcp_tool])
@pytest.mark.parametrize(
    ("url", "header"),
    [
        ("https://ada:KEY@shop.example/", ""),
        ("https://KEY@shop.example/", ""),
        ("https://shop.example/?apiKey=KEY&v=2", ""),
        ("https://shop.example/?code=KEY", ""),
        ("https://shop.example/hooks/KEY/send", ""),
        ("https://shop.example/#KEY", ""),
        ("https://shop.example/", "KEY"),
        ("https://shop.example/", "Bearer KEY"),
        ("https://shop.example/", "KEY:${OTHER}"),
    ],
)
def test_literals_stay_out_of_the_definition(make, url, header):
    first, rotated = (
        make(url.replace("KEY", key), headers={"X-Own": header.replace("KEY", key)})
        for key in (KEY, KEY[::-1])
    )
    assert KEY not in first.definition.model_dump_json() + repr(first)
    assert first.definition.origin == rotated.definition.origin
    assert first.headers == {"X-Own": header.replace("KEY", KEY)}


@pytest.mark.parametrize(
    "make",
    [
        lambda key: http_tool("t", url="https://shop.example", headers={"Authorization": key}),
        lambda key: http_tool("t", url=f"https://shop.example?key={key}"),
        lambda key: mcp_tool("https://shop.example", headers={"X-Tenant": key}),
        lambda key: mcp_tool(command="desk", env={"TOKEN": key}),
    ],
)
def test_one_tenants_tool_is_never_taken_for_anothers(make):
    ada, again, bob = (make(key).definition for key in ("ada", "ada", "bob"))
    assert ada == again
    assert (ada.origin, ada.variant != bob.variant) == (bob.origin, True)


def test_credentials_are_masked_in_results_and_ordinary_values_are_not():
    headers = {
        "Authorization": "Bearer plainwords",
        "Cookie": "theme=x; sid=cookievalue",
        "X-Own": KEY,
        "Accept": "application/json",
        "X-Units": "nautical-miles",
        "X-Tenant-Id": "6f1c2a9e-77b0-4c1d-9d55-0a1b2c3d4e5f",
    }
    http_tool("get", url="https://shop.example/?sort_key=created_at&token=querytoken", headers=headers)
    assert redaction.scrub_error(f"plainwords cookievalue {KEY} querytoken").split() == ["[secret]"] * 4
    ordinary = f"application/json nautical-miles created_at {headers['X-Tenant-Id']}"
    assert redaction.scrub_error(ordinary) == ordinary


async def test_errors_and_logs_hold_no_secret(site, kept, caplog):
    caplog.set_level(logging.DEBUG)
    site.routes[f"/{KEY}"] = lambda seen: reply(f"{seen.target} {seen.headers}".encode(), 401)
    url = site.url.replace("//", "//ada:p%40ssword@") + f"/{KEY}?key=s3cr3t"
    with pytest.raises(ToolError, match="HTTP 401") as raised:
        await call(kept(http_tool("get", url=url, headers={"X-Own": "unremarkable"})))
    basic = base64.b64encode(b"ada:p@ssword").decode()
    assert site.seen[0].headers["authorization"] == f"Basic {basic}"
    assert "HTTP Request" in caplog.text
    for secret in (KEY, "s3cr3t", "ssword", basic, "unremarkable"):
        assert secret not in f"{raised.value} {caplog.text}"


async def test_headers_follow_a_redirect_only_until_it_leaves_the_origin(site, other_site, kept):
    site.routes["/a"] = reply(status=302, location="/b")
    site.routes["/b"] = reply(status=307, location=other_site.url + "/c")
    other_site.routes["/c"] = reply(status=302, location=site.url + "/d")
    headers = {"Authorization": f"Bearer {KEY}", "X-Own": KEY, "Cookie": f"sid={KEY}"}
    assert await call(kept(http_tool("get", url=site.url + "/a", headers=headers))) == {"ok": True}
    assert [str(seen.headers).count(KEY) for seen in site.seen + other_site.seen] == [3, 3, 0, 0]


@pytest.mark.parametrize(("method", "query"), [("GET", f"?key={KEY}"), ("POST", "")])
async def test_neither_a_secret_in_the_url_nor_a_body_goes_to_another_origin(
    site, other_site, kept, method, query
):
    site.routes["/"] = lambda seen: reply(status=307, location=other_site.url + seen.target)
    with pytest.raises(ToolError, match="redirected to http://127"):
        await call(kept(http_tool("get", url=f"{site.url}/{query}", method=method)))
    assert other_site.seen == []


async def test_a_redirect_loop_ends(site, kept):
    site.routes["/"] = reply(status=302, location="/")
    with pytest.raises(ToolError, match="more than 5 times"):
        await call(kept(http_tool("get", url=site.url)))


async def test_a_write_whose_redirect_fails_is_not_reported_as_undone(site, kept):
    site.routes = {"/": reply(status=303, location="/receipt"), "/receipt": DROP}
    with pytest.raises(OutcomeUnknown):
        await call(kept(http_tool("pay", url=site.url, method="POST")))
