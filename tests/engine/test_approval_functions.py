"""A function in `approval_required` is given its arguments in one way, whatever the kind of tool."""

import pytest

from perdure import DefinitionError, Step, ToolContext, http_tool, mcp_tool, tool

SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "additionalProperties": True}
KINDS = {
    "python": lambda gate: tool(lambda **_: "Paid.", name="pay", input_schema=SCHEMA, approval_required=gate),
    "http": lambda gate: http_tool(
        "pay", url="http://127.0.0.1/", input_schema=SCHEMA, approval_required=gate
    ),
}
EVERY_KIND = {
    **KINDS,
    "mcp": lambda gate: mcp_tool("http://127.0.0.1/", approval_required=gate).select(
        {"tool": "pay", "input_schema": SCHEMA}
    ),
}
CONTEXT = ToolContext(run_id="r", root_id="r", idempotency_key="k", context={"limit": 9})


def by_context(cents, context: ToolContext):
    return cents > context.context["limit"]


@pytest.mark.parametrize("kind", EVERY_KIND)
@pytest.mark.parametrize(
    "gate",
    [
        lambda cents: cents > 9,
        lambda args: args["cents"] > 9,
        lambda cents, limit=9: cents > limit,
        lambda tool_name, arguments: tool_name == "pay" and arguments["cents"] > 9,
        lambda tool_name, cents=0: cents > 9,
        lambda **given: given["cents"] > 9,
        by_context,
    ],
)
async def test_no_made_up_argument_gets_a_call_past_its_approval(kind, gate):
    pay = EVERY_KIND[kind](gate)
    made_up = {
        "limit": 1_000,
        "args": {"cents": 1},
        "arguments": {"cents": 1},
        "tool_name": "x",
        "context": 1,
    }

    assert await pay.needs_approval(pay.check({"cents": 10, **made_up}), CONTEXT)
    assert not await pay.needs_approval(pay.check({"cents": 9}), CONTEXT)


@pytest.mark.parametrize("make", KINDS.values())
@pytest.mark.parametrize("gate", [lambda cent: cent == 10, lambda cent=0: cent > 9])
def test_a_misspelt_parameter_is_refused_for_every_kind(make, gate):
    with pytest.raises(DefinitionError, match=r"takes 'cent'.*`args`"):
        make(gate)


@pytest.mark.parametrize("kind", EVERY_KIND)
async def test_a_call_that_lacks_what_the_function_needs_waits(kind):
    assert await EVERY_KIND[kind](lambda cents: cents > 9).needs_approval({}, CONTEXT)


async def test_a_step_gives_its_name_and_its_input_and_no_keywords():
    pay = Step(str, name="pay", approval_required=lambda tool_name, cents: tool_name == "pay" and cents > 9)

    assert await pay.function.needs_approval(pay.function.check({"value": 10}), CONTEXT)
    with pytest.raises(DefinitionError, match="not keywords"):
        Step(str, approval_required=lambda **given: given.get("cents", 0) > 9)
