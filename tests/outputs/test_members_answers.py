"""What becomes of a member's answer that is very long, or that its team's guardrail refuses."""

import json
import re

import pytest

from perdure import Agent, Pipeline, RegexGuardrail, Step
from perdure.testing import calls, says, scripted

CARD = "4111-2222"
LONG = "a" * 60_000 + "NEEDLE" + "z" * 60_000


def team(shape, member, *turns, **settings):
    task = {"agent": "member", "prompt": "Go"}
    first, fields = {
        "tool": (calls("member", request="Go"), {"tools": [member]}),
        "handoff": (calls("transfer_to_member"), {"agents": [member]}),
        "task": (calls("create_task", **task), {"agents": [member], "strategy": "supervisor"}),
    }[shape]
    return Agent("lead", scripted(first, *turns), **fields, **settings)


@pytest.mark.parametrize(("shape", "session"), [("tool", None), ("handoff", "s1"), ("task", None)])
def test_a_very_long_answer_is_previewed_and_paged_like_a_tools_result(runtime, shape, session):
    def read_on(request):
        preview = request.messages[-1].content
        assert len(preview) < 20_000
        return calls("read_result", result_id=re.search(r'result_id="(\w+)"', preview)[1], offset=55_000)

    member = Agent("member", scripted(says(LONG, piece_chars=50_000)))
    result = runtime.run(team(shape, member, read_on, "Done"), "Go", session_id=session)

    assert "NEEDLE" in result.tool_calls[-1].result
    assert (result.output, result.sub_results["member"].output) == ("Done", LONG)


@pytest.mark.parametrize("on_fail", ["raise", "fix"])
@pytest.mark.parametrize("shape", ["tool", "handoff", "task", "sequential", "pipeline"])
def test_refused_text_is_nowhere_in_the_result(runtime, shape, on_fail):
    member, rails = Agent("member", scripted(CARD)), [RegexGuardrail(CARD, on_fail=on_fail)]
    if shape == "sequential":
        lead = Agent("lead", agents=[member], strategy=shape, guardrails=rails)
    elif shape == "pipeline":
        lead = Pipeline("lead", steps=[member, Step(lambda text: text, name="pass_on")], guardrails=rails)
    else:
        lead = team(shape, member, CARD, guardrails=rails)

    result = runtime.handle(runtime.run(lead, "Go").workflow_id).wait()

    assert CARD not in json.dumps(result.to_dict())
    assert result.output == ("[removed]" if on_fail == "fix" else None)
    assert result.sub_results["member"].is_success


def test_members_answers_stay_in_the_result_once_the_guardrail_has_passed(runtime):
    lead = team("tool", Agent("member", scripted("Fine")), "Done", guardrails=[RegexGuardrail(CARD)])

    result = runtime.run(lead, "Go")

    assert (result.sub_results["member"].output, result.tool_calls[0].result) == ("Fine", "Fine")
