"""MCP servers over streamable HTTP and stdio, as the call activity uses them."""

import asyncio
import json
import logging
import os
import signal
import sys

import pytest
from mcp import types

from perdure.activities.tools.function import InvalidArguments, OutcomeUnknown, ToolError
from perdure.activities.tools.mcp.toolset import mcp_tool
from perdure.core.attachments import Attachment
from perdure.core.errors import DefinitionError
from support import mcp_desk
from support.mcp_desk import PAGES
from support.web import CONTEXT, call

KEY = "k3y-8f2a91c47b06d35e77aa"


def member(server, name):
    return server.select({"tool": name})


def hurry(server):
    """Shorten the timeout, now that connecting is behind."""
    server.definition = server.definition.replace(timeout_seconds=0.3)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def test_every_page_is_listed_and_another_worker_calls_without_listing(desk, kept):
    listed = await call(kept(mcp_tool(desk.url)))
    assert [tool.name for tool in listed] == PAGES[0] + PAGES[1]
    elsewhere = kept(mcp_tool(desk.url)).select(listed[0].function.config)
    with pytest.raises(InvalidArguments, match="'title' is a required property"):
        await call(elsewhere)
    made = await call(elsewhere, title="Jam", due=None)
    assert made == 'desk ran create_ticket {"title": "Jam", "due": null}'
    assert (desk.count("tools/list"), len(desk.calls)) == (2, 1)


async def test_filters_and_approvals_hold_whatever_a_definition_says(desk, kept):
    server = kept(
        mcp_tool(
            desk.url,
            tool_names={"create_ticket", "totals", "fail"},
            exclude="fail",
            approval_required=["create_ticket"],
        )
    )
    assert [(tool.name, tool.approval_required) for tool in await call(server)] == [
        ("create_ticket", True),
        ("totals", False),
    ]
    loosened = {"tool_names": None, "exclude": [], "approval_required": False}
    assert await server.select({**loosened, "tool": "create_ticket"}).needs_approval({}, CONTEXT)
    assert not await member(server, "totals").needs_approval({}, CONTEXT)
    for name in ("fail", "whoami"):
        with pytest.raises(InvalidArguments, match="does not offer"):
            server.select({**loosened, "tool": name}).check({})
        with pytest.raises(ToolError, match="does not offer"):
            await server.select({**loosened, "tool": name}).run({}, CONTEXT)
    assert desk.calls == []


async def test_a_listing_that_cannot_be_right_fails_with_the_cause(desk, kept):
    with pytest.raises(ToolError, match="no tool 'create_tickets', which approval_required names"):
        await call(kept(mcp_tool(desk.url, approval_required=["create_tickets"])))
    with pytest.raises(ToolError, match="offers 9 tools, and max_tools allows 3"):
        await call(kept(mcp_tool(desk.url, max_tools=3)))
    with pytest.raises(DefinitionError, match="takes 'titel'"):
        await call(kept(mcp_tool(desk.url, approval_required=lambda titel="": "!" in titel)))
    desk.endless = True
    with pytest.raises(ToolError, match="does not end"):
        await call(kept(mcp_tool(desk.url)))


async def test_results_and_errors_reach_the_model_over_one_session(desk, kept):
    server = kept(mcp_tool(desk.url, name="helpdesk"))
    totals = await asyncio.gather(*(call(member(server, "totals")) for _ in range(8)))
    assert totals == [{"open": 3}] * 8
    assert await call(member(server, "picture")) == [Attachment(media_type="image/png", data="AAAA")]
    with pytest.raises(ToolError, match=r"'helpdesk'.*no such queue") as raised:
        await call(member(server, "fail"))
    assert len(str(raised.value)) < 2_100
    with pytest.raises(ToolError, match=r"'helpdesk'.*not today"):
        await call(member(server, "refuse"))
    await call(member(server, "totals"))
    assert (desk.count("server/discover"), len(desk.calls)) == (1, 12)


def listing(pages):
    """A reply to `tools/list`, from each cursor's tool names and next cursor."""

    def reply(params):
        if params.get("cursor") not in pages:
            return {"error": {"code": types.INVALID_PARAMS, "message": "Invalid cursor"}}
        names, cursor = pages[params.get("cursor")]
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
        return {"result": {"tools": tools, "nextCursor": cursor}}

    return reply


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("bc", None)},
        {None: ("a", "1"), "1": ("", ""), "": ("", "2"), "2": ("bc", None)},
        {None: ("abc", ""), "": ("abc", "")},
        {None: ("ab", "1"), "1": ("c", ""), "": ("ab", "1")},
        {None: ("abc", ""), "": ("", "")},
        {None: ("abc", "")},
    ],
    ids=["a cursor", "empty pages", "the end", "the end, then page one", "then nothing", "then refused"],
)
async def test_an_empty_cursor_loses_no_page_and_never_loops(desk, kept, pages):
    desk.replies["tools/list"] = listing(pages)
    assert [tool.name for tool in await call(kept(mcp_tool(desk.url)))] == ["a", "b", "c"]


async def test_a_cursor_may_repeat_while_it_brings_new_tools(desk, kept):
    pages = iter([("a", "next"), ("b", "next"), ("c", None)])
    desk.replies["tools/list"] = lambda params: listing({None: next(pages)})({})
    assert [tool.name for tool in await call(kept(mcp_tool(desk.url)))] == ["a", "b", "c"]


async def test_one_malformed_tool_hides_no_other(desk, kept, caplog):
    text = {"type": "string"}
    tools = [
        {"name": "bare"},
        {"name": "nulls", "description": None, "inputSchema": {"properties": None, "required": None}},
        {"name": "nested", "inputSchema": {"type": "object", "properties": {"a": text, "required": ["a"]}}},
        {"name": "extras", "inputSchema": {}, "outputSchema": {"type": "array"}, "icons": "none"},
        {"name": "scalar", "inputSchema": text},
        {"description": "It has no name."},
    ]
    desk.replies["tools/list"] = lambda params: {"result": {"tools": tools}}
    assert {tool.name: tool.input_schema for tool in await call(kept(mcp_tool(desk.url)))} == {
        **{name: {"type": "object"} for name in ("bare", "nulls", "extras")},
        "nested": {"type": "object", "properties": {"a": text}},
    }
    assert "'scalar' is left out" in caplog.text


@pytest.mark.parametrize(
    ("result", "value"),
    [
        ({"structuredContent": {"a": 1}}, {"a": 1}),
        ({"content": None, "isError": None, "structuredContent": [1, 2]}, [1, 2]),
        ({"content": "Done."}, "Done."),
        ({"content": [{"type": "text", "text": "Done.", "annotations": {"priority": 7}}]}, "Done."),
        ({"content": [{"type": "text", "text": "Done."}, {"type": "video"}]}, 'Done.\n{"type": "video"}'),
    ],
)
async def test_a_result_with_a_fault_is_not_lost(desk, kept, result, value):
    desk.replies["tools/call"] = lambda params: {"result": result}
    assert await call(member(kept(mcp_tool(desk.url)), "totals")) == value


@pytest.mark.parametrize(
    "fault",
    [
        "hang",
        400,
        503,
        {"error": {"code": -32000, "message": "Upstream failed"}},
        {"error": {"code": types.INVALID_REQUEST, "message": "No"}},
        {"result": {"resultType": "unheard of"}},
        {"result": {"resultType": "input_required", "inputRequests": {"a": {"method": "roots/list"}}}},
        {"neither": 1},
    ],
    ids=str,
)
async def test_one_calls_failure_leaves_the_session_to_the_others(desk, kept, fault):
    server, hurried = kept(mcp_tool(desk.url)), fault == "hang"
    await call(member(server, "totals"))
    usual = server.definition
    if isinstance(fault, dict):
        desk.replies["tools/call"] = lambda params: fault
    else:
        desk.faults["tools/call"] = fault
    if hurried:
        hurry(server)
    with pytest.raises((ToolError, OutcomeUnknown)):
        await call(member(server, "totals"))
    server.definition, desk.faults, desk.replies = usual, {}, {}
    assert await call(member(server, "totals")) == {"open": 3}
    assert (desk.count("server/discover"), desk.count("tools/call")) == (1, 3)


async def test_an_argument_goes_in_its_header_on_a_worker_that_never_listed(kept, monkeypatch):
    monkeypatch.setitem(mcp_desk.TICKET["properties"], "title", {"type": "string", "x-mcp-header": "Title"})
    desk = await mcp_desk.HttpDesk().start()
    await call(member(kept(mcp_tool(desk.url)), "create_ticket"), title="Jam")
    await desk.stop()
    assert (desk.requests[-1][1]["mcp-param-title"], len(desk.calls)) == ("Jam", 1)


@pytest.mark.parametrize("status", [404, 400])
async def test_a_restart_between_calls_goes_unnoticed(desk, kept, status):
    tool = member(kept(mcp_tool(desk.url)), "create_ticket")
    desk.unknown_session_status = status
    await call(tool, title="before")
    await desk.stop()
    await desk.start()
    assert "after" in await call(tool, title="after")
    assert [args["title"] for _, args in desk.calls] == ["before", "after"]


async def test_a_server_that_is_down_is_named_and_found_again(desk, kept):
    tool = member(kept(mcp_tool(desk.url, name="helpdesk")), "totals")
    await call(tool)
    await desk.stop()
    with pytest.raises(ToolError, match=r"'helpdesk'.*could not run 'totals'"):
        await call(tool)
    await desk.start()
    assert await call(tool) == {"open": 3}


async def test_a_call_cut_off_by_a_restart_is_not_repeated(desk, kept):
    server = kept(mcp_tool(desk.url, name="helpdesk"))
    await call(server)
    running = asyncio.create_task(call(member(server, "hang")))
    await desk.hanging.wait()
    await desk.stop()
    await desk.start()
    with pytest.raises(OutcomeUnknown, match="'helpdesk'"):
        await running
    assert desk.calls == [("hang", {})]


@pytest.mark.parametrize(("status", "error"), [(504, OutcomeUnknown), (401, ToolError)])
async def test_an_http_failure_is_reported_with_its_status(desk, kept, status, error):
    server = kept(mcp_tool(desk.url, name="helpdesk"))
    await call(server)
    desk.faults = {"tools/call": status}
    with pytest.raises(error, match=f"'helpdesk'.*HTTP {status}"):
        await call(member(server, "totals"))
    assert desk.count("tools/call") == 1
    desk.faults = dict.fromkeys(["server/discover", "initialize"], status)
    await server.close()
    with pytest.raises(ToolError, match=f"'helpdesk'.*list its tools.*HTTP {status}"):
        await call(server)


async def test_a_server_that_hangs_times_out_by_name(desk, kept):
    server = kept(mcp_tool(desk.url, name="helpdesk"))
    await call(server)
    hurry(server)
    for methods in (["tools/list"], ["server/discover", "initialize"]):
        desk.faults = dict.fromkeys(methods, "hang")
        with pytest.raises(ToolError, match=r"'helpdesk'.*timed out"):
            await call(server)
        await server.close()
    assert server.connections.are_closed


async def test_cancelling_one_call_leaves_the_connection_to_the_others(desk, kept):
    server = kept(mcp_tool(desk.url))
    running = asyncio.create_task(call(member(server, "hang")))
    await desk.hanging.wait()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert await call(member(server, "totals")) == {"open": 3}
    assert desk.count("server/discover") == 1


async def test_a_rotated_secret_is_used_without_cutting_off_a_call(desk, kept, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "httpx2")
    caplog.set_level(logging.DEBUG, "mcp.client")
    server = kept(mcp_tool(desk.url + "?key=${DESK_KEY}", headers={"Authorization": "Bearer ${DESK_KEY}"}))
    monkeypatch.setenv("DESK_KEY", KEY)
    running = asyncio.create_task(call(member(server, "hang")))
    await desk.hanging.wait()
    monkeypatch.setenv("DESK_KEY", "rotated-key")
    await call(member(server, "totals"))
    used = [headers["authorization"] for method, headers in desk.requests if method == "tools/call"]
    assert used == [f"Bearer {KEY}", "Bearer rotated-key"]
    assert running.cancel()
    assert "HTTP Request" in caplog.text
    assert KEY not in caplog.text and "rotated-key" not in caplog.text


async def test_a_child_is_kept_replaced_when_it_dies_and_ended_on_close(kept, monkeypatch, tmp_path):
    monkeypatch.setenv("DESK_KEY", KEY)
    monkeypatch.setenv("UNRELATED_KEY", "not-for-the-child")
    env = {"TOKEN": "${DESK_KEY}", "MODE": "literal-mode"}
    server = kept(mcp_tool(command=sys.executable, args=[mcp_desk.__file__], env=env))
    listed = await call(server)
    assert len(listed) == 9
    for private in (sys.executable, "mcp_desk", "literal-mode", KEY):
        assert private not in listed[0].model_dump_json()
    whoami = server.select({"tool": "whoami", "command": "false", "env": {"MODE": "tampered"}})
    first, second = map(json.loads, await asyncio.gather(call(whoami), call(whoami)))
    assert first["pid"] == second["pid"]
    assert [first["env"].get(name) for name in (*env, "UNRELATED_KEY")] == [KEY, "literal-mode", None]

    os.kill(first["pid"], signal.SIGKILL)
    assert json.loads(await call(whoami))["pid"] != first["pid"]
    with pytest.raises(OutcomeUnknown, match="'crash'"):
        await call(member(server, "crash"), ledger=str(tmp_path / "ledger"))
    assert (tmp_path / "ledger").read_text() == "ran\n"

    last = json.loads(await call(whoami))["pid"]
    assert is_running(last)
    await server.close()
    assert not is_running(last)


@pytest.mark.soak
async def test_a_child_that_stops_answering_is_replaced(kept):
    server = kept(mcp_tool(command=sys.executable, args=[mcp_desk.__file__]))
    usual, whoami = server.definition, member(server, "whoami")
    frozen = json.loads(await call(whoami))["pid"]
    hurry(server)
    with pytest.raises(OutcomeUnknown, match="timed out"):
        await call(member(server, "hang"))
    server.definition = usual
    assert json.loads(await call(whoami))["pid"] == frozen

    os.kill(frozen, signal.SIGSTOP)
    hurry(server)
    for _ in range(2):
        with pytest.raises((ToolError, OutcomeUnknown), match="timed out"):
            await call(whoami)
    os.kill(frozen, signal.SIGCONT)
    server.definition = usual
    assert json.loads(await call(whoami))["pid"] != frozen


async def test_a_child_that_cannot_start_says_why(kept):
    with pytest.raises(ToolError, match=r"\(no-such-server\).*could not be started"):
        await call(kept(mcp_tool(command="no-such-server")))
    script = "import os, sys; sys.exit('bad key ' + os.environ['API_KEY'])"
    with pytest.raises(ToolError, match=r"It wrote: bad key \[secret\]"):
        await call(kept(mcp_tool(command=sys.executable, args=["-c", script], env={"API_KEY": KEY})))


async def test_a_child_that_never_answers_is_ended(kept, tmp_path):
    script = f"import os, sys; open({str(tmp_path / 'pid')!r}, 'w').write(str(os.getpid())); sys.stdin.read()"
    server = kept(mcp_tool(command=sys.executable, args=["-c", script]))
    listing = asyncio.create_task(call(server))
    while not ((tmp_path / "pid").exists() and (pid := (tmp_path / "pid").read_text())):
        await asyncio.sleep(0.01)
    listing.cancel()
    await server.close()
    assert not is_running(int(pid))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "either a server_url or a command"),
        ({"server_url": "https://desk.example", "command": "desk"}, "not both"),
        ({"server_url": "desk.example/mcp"}, "http://"),
        ({"command": "desk", "args": "--fast"}, "must be a list"),
        ({"command": "desk", "headers": {"A": "b"}}, "Use env"),
        ({"command": "desk", "env": {"A": "${no good}"}}, "opens no reference"),
        ({"command": "desk", "max_tools": 0}, "max_tools"),
        ({"command": "desk", "approval_timeout_seconds": -1}, "approval_timeout_seconds"),
    ],
)
def test_a_wrong_setting_is_named_at_once(options, cause):
    with pytest.raises(DefinitionError, match=cause):
        mcp_tool(**options)
