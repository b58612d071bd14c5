"""A call in a near form runs with every kind of tool, and all that checks it sees what will run."""

import json
from typing import Literal

import pytest

from perdure import Agent, AsyncAgentRuntime, Guardrail, ask_person, http_tool, mcp_tool, tool
from perdure.testing import calls, scripted
from support.mcp_desk import HttpDesk
from support.processes import pending
from support.shapes import echo
from support.web import Site, reply


def test_the_guardrail_the_approval_function_and_the_approver_see_what_runs(runtime):
    seen = []

    def check(args: dict) -> bool:
        seen.append(args)
        return True

    @tool(approval_required=lambda cents: cents > 100, guardrails=[Guardrail(check)])
    def pay(cents: int, labels: list[str], speed: Literal["slow", "fast"] = "slow") -> list:
        return [cents, labels, speed]

    meant = {"cents": 500, "labels": ["red"], "speed": "fast"}
    first = calls("pay", cents="500", labels='["red"]', speed="FAST")
    again = calls("pay", arguments={"cents": 500, "labels": "red", "speed": "fast"})
    handle = runtime.start(Agent("clerk", scripted(first, again, "Done."), tools=[pay]), "Go")
    asked = []
    for event in handle.events():
        if event.approval and event.type == "waiting":
            asked.append((event.approval.args, event.approval.is_repeat))
            handle.approve(event.approval.id)

    assert asked == [(meant, False), (meant, True)] and seen == [meant] * 2
    assert [(call.args, call.result) for call in handle.wait().tool_calls] == [(meant, [*meant.values()])] * 2


@pytest.mark.parametrize("schema", [None, {"properties": {"labels": {"type": "array"}}}])
def test_a_value_with_two_meanings_runs_nothing_and_the_model_reads_both(runtime, schema):
    def tag(labels: list[str]) -> str:
        return "Tagged."

    model = scripted(calls("tag", labels="red, blue"), "Sorry.")
    (call,) = runtime.run(Agent("clerk", model, tools=[tool(tag, input_schema=schema)]), "Go").tool_calls
    assert not call.ran and 'labels: it could mean ["red, blue"] or ["red","blue"]' in call.result


async def test_http_and_mcp_servers_get_the_form_that_they_declare(perdure_env):
    site, desk = Site(), await HttpDesk().start()
    site.routes["/tags"] = reply("Tagged.")
    schema = {"type": "object", "properties": {"ids": {"type": "array", "items": {"type": "integer"}}}}
    tools = [
        http_tool("tag", "Tag.", f"{site.url}/tags", method="POST", input_schema=schema),
        mcp_tool(desk.url),
    ]
    model = scripted(calls("tag", ids="['1', 2]") + calls("create_ticket", title=404), "Done.")
    try:
        async with AsyncAgentRuntime() as runtime:
            await runtime.run(Agent("clerk", model, tools=tools), "Go")
    finally:
        site.close()
        await desk.stop()
    assert [json.loads(seen.body) for seen in site.seen] == [{"ids": [1, 2]}]
    assert desk.calls == [("create_ticket", {"title": "404"})]


def test_a_question_an_agent_and_a_task_take_near_forms(runtime):
    turns = (
        calls("ask_person", question="Which?", options='["red", "blue"]'),
        calls("reader", input={"request": 7})
        + calls("create_task", agent="Writer", prompt=8, background="no"),
    )
    tools = [ask_person(), Agent("reader", scripted(echo))]
    members = [Agent("writer", scripted(echo))]
    lead = Agent("lead", scripted(*turns, "Done."), tools=tools, agents=members, strategy="supervisor")
    handle = runtime.start(lead, "Go")
    assert pending(handle)[0].options == ("red", "blue")
    handle.answer("red")
    assert {child.agent: child.messages[0].content for child in handle.wait().children} == {
        "reader": "7",
        "writer": "8",
    }


@pytest.mark.parametrize(
    "given",
    [
        {"input": {"ids": "[1, 2]"}},
        {"input": "{'ids': ['1', 2]}"},
        {"input": [1, 2]},
        {"input": "[1, 2]"},
        {"arguments": {"ids": [1, 2]}},
    ],
)
def test_a_step_of_the_text_protocol_takes_them_too(runtime, given):
    def total(ids: list[int]) -> int:
        return sum(ids)

    steps = ({"step": "TOOL_REQUEST", "functionName": "total", **given}, {"step": "OUTPUT", "text": "Done."})
    agent = Agent("clerk", scripted(*map(json.dumps, steps)), tools=[total], protocol="steps")
    assert [(call.args, call.result) for call in runtime.run(agent, "Go").tool_calls] == [
        ({"ids": [1, 2]}, 3)
    ]


@pytest.mark.parametrize("raw", ["{'ids': [1, 2]}", '```json\n{"ids": [1, 2]}\n```', '[{"ids": [1, 2]}]'])
def test_the_arguments_as_a_whole_may_be_a_literal_a_code_block_or_in_a_list(runtime, raw):
    def total(ids: list[int]) -> int:
        return sum(ids)

    agent = Agent("clerk", scripted(calls("total").but(raw=raw), "Done."), tools=[total])
    assert runtime.run(agent, "Go").tool_calls[0].result == 3
