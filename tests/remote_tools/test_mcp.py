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
from perdure.activities.tools.mcp.results import result_value
from perdure.activities.tools.mcp.toolset import mcp_tool
from perdure.core.errors import DefinitionError
from support import mcp_desk
from support.mcp_desk import PAGES, text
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
    assert await call(elsewhere, title="Jam") == 'desk ran create_ticket {"title": "Jam"}'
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
    assert await call(member(server, "picture")) == "[image: image/png, 3 bytes]"
    with pytest.raises(ToolError, match=r"'helpdesk'.*no such queue") as raised:
        await call(member(server, "fail"))
    assert len(str(raised.value)) < 2_100
    with pytest.raises(ToolError, match=r"'helpdesk'.*not today"):
        await call(member(server, "refuse"))
    await call(member(server, "totals"))
    assert (desk.count("server/discover"), len(desk.calls)) == (1, 12)


@pytest.mark.parametrize(
    ("result", "value"),
    [
        (text("5", structured_content={"result": 5}), "5"),
        (text('{ "a": 1 }', structured_content={"a": 1}), '{ "a": 1 }'),
        (text("Found one.", structured_content={"a": 1}), 'Found one.\n{"a": 1}'),
        (text("", structured_content={"a": 1}), {"a": 1}),
        (text("a", structured_content={"result": ["a"]}), ["a"]),
        (
            types.CallToolResult(content=[types.ResourceLink(name="log", uri="file:///a")]),
            "[link: log, file:///a]",
        ),
    ],
)
def test_structured_content_is_never_lost_or_doubled(result, value):
    assert result_value(result) == value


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
    ],
)
def test_a_wrong_setting_is_named_at_once(options, cause):
    with pytest.raises(DefinitionError, match=cause):
        mcp_tool(**options)
