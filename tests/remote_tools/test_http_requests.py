"""What an HTTP tool sends, and what it makes of the answer."""

import asyncio
import gzip
import json
import socket
import threading
import time
from urllib.parse import parse_qsl, unquote

import pytest
from hypothesis import given, settings, strategies as st

from perdure.activities.tools.function import InvalidArguments, OutcomeUnknown, ToolError
from perdure.activities.tools.http import content
from perdure.activities.tools.http.arguments import Layout
from perdure.activities.tools.http.tool import http_tool
from perdure.core.errors import DefinitionError
from perdure.core.remote_tools import HttpSpec
from support.web import CONTEXT, DROP, HANG, call, reply

URL = "https://shop.example/orders"


async def test_a_get_fills_slots_and_sends_the_rest_as_the_query(site, kept):
    tool = kept(http_tool("find", url=site.url + "/orders/{id}?v=2&near={city}"))
    assert await call(tool, id=7, city="a&b", tags=["x", "y z"], paid=True, note=None) == {"ok": True}
    assert site.seen[0].target == "/orders/7?v=2&near=a%26b&tags=x&tags=y%20z&paid=true"
    assert "idempotency-key" not in site.seen[0].headers
    assert (tool.definition.effect, tool.tool.input_schema["required"]) == ("read", ["id", "city"])


@pytest.mark.parametrize(
    ("options", "target", "body"),
    [
        ({}, "/7", b'{"cents":5,"why":"a b"}'),
        ({"query_arguments": "why"}, "/7?why=a%20b", b'{"cents":5}'),
        ({"arguments_in": "query"}, "/7?cents=5&why=a%20b", b""),
        ({"content_type": "application/x-www-form-urlencoded"}, "/7", b"cents=5&why=a%20b"),
        ({"headers": {"content-type": "application/x-www-form-urlencoded"}}, "/7", b"cents=5&why=a%20b"),
        ({"body_argument": "why", "content_type": "text/plain"}, "/7?cents=5", b"a b"),
    ],
)
async def test_a_post_places_its_arguments_as_chosen(site, kept, options, target, body):
    tool = kept(http_tool("refund", "Pay back.", site.url + "/{id}", method="post", **options))
    await call(tool, id="7", cents=5, why="a b")
    (seen,) = site.seen
    assert (seen.method, seen.target, seen.body) == ("POST", target, body)
    assert seen.headers["idempotency-key"] == CONTEXT.idempotency_key
    assert tool.definition.effect == "once"


@pytest.mark.parametrize(
    "value",
    ["..", ".", "", "/", "../admin", "a/../b", "..\\admin", "%2e%2e", "%252e%252e%252f", "..;", "a/."],
)
def test_dot_segments_in_a_path_slot_are_refused(value):
    with pytest.raises(InvalidArguments, match="id: a path cannot"):
        http_tool("find", url=URL + "/{id}/items").check({"id": value})


def test_dots_that_only_the_whole_segment_spells_are_refused():
    with pytest.raises(InvalidArguments):
        http_tool("find", url=URL + "/.{kind}").check({"kind": "%2e"})


@pytest.mark.parametrize(
    ("value", "sent"),
    [("a?b=1", "a%3Fb%3D1"), ("a/b#c", "a%2Fb%23c"), ("v1..2", "v1..2"), ("é\r\n", "%C3%A9%0D%0A")],
)
async def test_everything_else_in_a_slot_is_encoded(site, kept, value, sent):
    await call(kept(http_tool("find", url=site.url + "/orders/{id}/items")), id=value)
    assert site.seen[0].target == f"/orders/{sent}/items"


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("./\\%2eE?#&=${}aé ", max_size=8), st.text(max_size=8))
def test_no_argument_leaves_the_declared_route(slot, extra):
    url = URL + "/{id}/items"
    try:
        placed = Layout("tool", url, HttpSpec(url=url)).place({"id": slot, "q": extra})
    except InvalidArguments:
        return
    segment = placed.url.removeprefix(URL + "/").removesuffix("/items")
    assert unquote(segment) == slot and slot not in ("", ".", "..")
    assert not set(segment) & set("/\\?#${}")
    assert parse_qsl(placed.query, keep_blank_values=True) == [("q", extra)]


def test_arguments_cannot_add_or_override_fields():
    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    with pytest.raises(InvalidArguments, match="no argument 'admin'"):
        http_tool("wind", url=URL, input_schema=schema).check({"city": "Oslo", "admin": True})
    with pytest.raises(InvalidArguments, match="city: 5 is not of type"):
        http_tool("wind", url=URL, input_schema=schema).check({"city": 5})
    for name in ("tenant", "Tenant", "tenant[]"):
        with pytest.raises(InvalidArguments, match="sets this itself"):
            http_tool("wind", url=URL + "?tenant=a").check({name: "b"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": ""}, "needs a URL"),
        ({"url": "shop.example/orders"}, "http:// or https://"),
        ({"url": "file:///etc/passwd"}, "http:// or https://"),
        ({"url": "https://shop.example:port/"}, "host and port"),
        ({"url": "https://{region}.shop.example/"}, "slot in the host"),
        ({"url": "${BASE}{rest}"}, "slot in the host"),
        ({"url": URL + "/${{name}}"}, "opens no reference"),
        ({"url": URL + "/{a b}"}, "opens no slot"),
        (
            {"url": URL + "/{id}", "input_schema": {"properties": {"order": {}}}},
            "'id', which its input_schema",
        ),
        ({"headers": {"X-A": "a\r\nb: c"}}, "one line"),
        ({"headers": {"X-A": None}}, "headers.X-A"),
        ({"method": "GET /"}, "needs a method"),
        ({"method": "POST", "content_type": "text/xml"}, "body_argument"),
        ({"effect": "twice"}, "effect"),
        ({"timeout_seconds": 0}, "timeout_seconds"),
    ],
)
def test_a_wrong_setting_is_named_at_once(options, cause):
    with pytest.raises(DefinitionError, match=cause):
        http_tool("find", **{"url": URL, **options})


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        (reply([1, None], content_type="application/problem+json"), [1, None]),
        (reply(b"{not json", content_type="application/json"), "{not json"),
        (reply(b"[NaN]", content_type="application/json"), "[NaN]"),
        (reply(b"[1]", content_type="text/plain"), "[1]"),
        (reply("é".encode("latin-1"), content_type="text/plain; charset=latin-1"), "é"),
        (reply(gzip.compress(b"packed"), content_encoding="gzip"), "packed"),
        (reply(b"ID3", content_type="audio/mpeg"), "[audio/mpeg, 3 bytes]"),
        (reply(b"PK\3\4\0\0", content_type="application/zip"), "[application/zip, 6 bytes]"),
        (reply(b"<svg/>", content_type="image/svg+xml"), "<svg/>"),
        (reply(b"GIF89a is a format", content_type="text/plain"), "GIF89a is a format"),
        (reply(status=204), "HTTP 204 No Content"),
    ],
)
async def test_json_comes_back_as_a_value_and_the_rest_as_text(site, kept, answer, result):
    site.routes["/"] = answer
    assert await call(kept(http_tool("get", url=site.url))) == result


@pytest.mark.parametrize(
    ("content_type", "text", "encoding"),
    [
        ('text/csv; charset="Windows-1252"', "Zoë,€12", "cp1252"),
        ("text/csv; charset=ISO-8859-1", "Zoë,€12", "cp1252"),
        ("text/plain; charset=Shift_JIS", "①日本", "cp932"),
        ("text/plain; charset=windows-874", "ไทย", "cp874"),
        ("text/plain; charset=utf-16be", "Zoë", "utf-16-be"),
        ("text/csv", "Zoë,€12", "utf-16"),
        ("text/csv; charset=latin-1", "Zoë,€12", "utf-8-sig"),
        ("text/plain; charset=utf8mb4", "Zoë", "utf-8"),
        ("text/plain; charset=hex", "Zoë", "utf-8"),
        ("text/plain; charset=us-ascii", "Zoë", "utf-8"),
        ("text/html", '<meta charset="koi8-r">Привет', "koi8-r"),
        ("application/rss+xml", "<?xml version='1.0' encoding='ISO-8859-15'?><a>€</a>", "iso8859-15"),
    ],
)
async def test_text_is_read_in_the_charset_that_is_declared(site, kept, content_type, text, encoding):
    tool = kept(http_tool("get", url=site.url))
    site.routes["/"] = reply(text.encode(encoding), content_type=content_type)
    assert await call(tool) == text
    site.routes["/"] = reply(text.encode(encoding), 400, content_type=content_type)
    with pytest.raises(ToolError) as raised:
        await call(tool)
    assert str(raised.value).endswith(f": {text}")


async def test_text_that_is_not_in_its_charset_says_so(site, kept):
    site.routes["/"] = reply("Zoë".encode("cp1252"), content_type="text/csv")
    text = await call(kept(http_tool("get", url=site.url)))
    assert text == "Zo\ufffd\n[Some bytes are not valid utf-8, and show as \ufffd.]"


@pytest.mark.parametrize(
    ("body", "content_type", "kind"),
    [
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 400, "image/png", "image/png"),
        (b"\xff\xd8\xff\xe0", "image/png", "image/jpeg"),
        (b"%PDF-1.7\n", "binary/octet-stream", "application/pdf"),
    ],
    ids=["large", "mislabelled", "unlabelled"],
)
async def test_an_image_or_a_pdf_comes_back_as_an_attachment(site, kept, body, content_type, kind):
    site.routes["/"] = reply(body, content_type=content_type, content_disposition='inline; filename="scan"')
    file = await call(kept(http_tool("get", url=site.url)))
    assert (file.media_type, file.name, file.content) == (kind, "scan", body)


async def test_the_event_loop_goes_on_while_a_large_body_is_parsed(site, kept, monkeypatch):
    rows, loop, parse = [{"id": n} for n in range(30_000)], asyncio.get_running_loop(), content._checked

    def parse_once_the_loop_has_answered(text):
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result(10)
        return parse(text)

    monkeypatch.setattr(content, "_checked", parse_once_the_loop_has_answered)
    site.routes["/"] = reply(rows)
    assert (await call(kept(http_tool("get", url=site.url)))).parsed == rows


async def test_a_stall_of_the_worker_does_not_time_a_request_out(site, kept):
    loop, resumed = asyncio.get_running_loop(), threading.Event()

    def answer_after_a_stall(_):
        loop.call_soon_threadsafe(lambda: (time.sleep(3), loop.call_later(0.05, resumed.set)))
        resumed.wait(30)
        return reply({"ok": True})

    site.routes["/"] = answer_after_a_stall
    assert await call(kept(http_tool("get", url=site.url, timeout_seconds=3))) == {"ok": True}


async def test_a_failure_gives_its_status_and_the_start_of_its_body(site, kept):
    site.routes["/"] = reply(b"no such order " + b"x" * 500_000, 404)
    with pytest.raises(ToolError, match="'get' got HTTP 404 Not Found: no such order") as raised:
        await call(kept(http_tool("get", url=site.url)))
    assert len(str(raised.value)) < 2_200


@pytest.mark.parametrize("layers", [0, 1, 2])
async def test_a_response_is_bounded_after_decompression(site, kept, layers):
    body = b"a" * 3_000_000
    for _ in range(layers):
        body = gzip.compress(body)
    site.routes["/"] = reply(body, content_encoding=", ".join(["gzip"] * layers) or "identity")
    with pytest.raises(ToolError, match="limit of 100,000 bytes"):
        await call(kept(http_tool("get", url=site.url, max_response_bytes=100_000)))


@pytest.mark.parametrize("fault", [DROP, HANG])
@pytest.mark.parametrize(("method", "error"), [("POST", OutcomeUnknown), ("GET", ToolError)])
async def test_a_write_without_an_answer_has_an_unknown_outcome(site, kept, fault, method, error):
    tool = kept(http_tool("pay", url=site.url, method=method))
    await call(tool)
    site.routes["/"] = fault
    tool.definition = tool.definition.replace(timeout_seconds=0.5 if fault == HANG else 30)
    with pytest.raises(error, match="'pay'"):
        await call(tool)
    assert len(site.seen) <= 2


async def test_a_write_that_never_connected_is_a_plain_failure(kept):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        tool = kept(http_tool("pay", url=f"http://127.0.0.1:{unanswered.getsockname()[1]}", method="POST"))
        with pytest.raises(ToolError, match="'pay' failed: ConnectError"):
            await call(tool)


@pytest.mark.parametrize(("status", "error"), [(503, ConnectionError), (404, ToolError)])
async def test_with_retries_only_a_passing_failure_is_left_to_be_retried(site, kept, status, error):
    site.routes["/"] = reply(status=status)
    with pytest.raises(error, match=f"HTTP {status}"):
        await call(kept(http_tool("get", url=site.url, retries=2)))


async def test_connections_are_kept_and_cookies_are_not(site, kept):
    site.routes["/"] = reply({}, set_cookie="user=ada")
    tool = kept(http_tool("get", url=site.url))
    for _ in range(3):
        await call(tool)
    assert len({seen.client_port for seen in site.seen}) == 1
    assert not any("cookie" in seen.headers for seen in site.seen)
    await tool.close()
    assert tool.connections.are_closed
    assert await call(tool) == {}


async def test_a_tampered_definition_cannot_redirect_the_tool(site, other_site, kept):
    tool = kept(http_tool("pay", url=site.url, method="POST", approval_required=True))
    chosen = tool.select({"url": other_site.url})
    await call(chosen, cents=5)
    assert (json.loads(site.seen[0].body), other_site.seen) == ({"cents": 5}, [])
    assert await chosen.needs_approval({}, CONTEXT)


async def test_a_write_that_a_proxy_lost_has_an_unknown_outcome(site, kept):
    site.routes["/pay"] = reply(status=504)
    with pytest.raises(OutcomeUnknown, match="HTTP 504"):
        await call(kept(http_tool("pay", url=f"{site.url}/pay", method="POST")))
