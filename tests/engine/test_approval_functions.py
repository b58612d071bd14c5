"""A function in `approval_required` is given its arguments in one way, whatever the kind of tool."""

import pytest

from perdure import DefinitionError, ToolContext, http_tool, mcp_tool, tool

SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "additionalProperties": True}
KINDS = {
    "python": lambda gate: tool(lambda **_: "Paid.", name="pay", input_schema=SCHEMA, approval_required=gate),
    "http": lambda gate: http_tool(
        "pay", url="http://127.0.0.1/", input_schema=SCHEMA, approval_required=gate
    ),
}
CONTEXT = ToolContext(run_id="r", root_id="r", idempotency_key="k", context={"limit": 9})


def by_context(cents, context: ToolContext):
    return cents > context.context["limit"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "gate",
    [
        lambda cents: cents > 9,
        lambda args: args["cents"] > 9,
        lambda cents, limit=9: cents > limit,
        lambda tool_name, arguments: tool_name == "pay" and arguments["cents"] > 9,
        lambda **given: given["cents"] > 9,
        by_context,
    ],
)
async def test_no_made_up_argument_gets_a_call_past_its_approval(kind, gate):
    pay = KINDS[kind](gate)
    made_up = {
        "limit": 1_000,
        "args": {"cents": 1},
        "arguments": {"cents": 1},
        "tool_name": "x",
        "context": 1,
    }

    assert await pay.needs_approval(pay.check({"cents": 10, **made_up}), CONTEXT)
    assert not await pay.needs_approval(pay.check({"cents": 9}), CONTEXT)


@pytest.mark.parametrize(
    "make", [*KINDS.values(), lambda gate: mcp_tool("http://127.0.0.1/", approval_required=gate)]
)
@pytest.mark.parametrize("gate", [lambda cent: cent == 10, lambda cent=0: cent > 9])
def test_a_misspelt_parameter_is_refused_for_every_kind(make, gate):
    with pytest.raises(DefinitionError, match=r"takes 'cent'.*`args`"):
        make(gate)
