"""Swarm, round_robin, random and manual: members take turns on one transcript."""

import re
from itertools import pairwise

import pytest

from perdure import (
    Agent,
    ApprovalError,
    RegexGuardrail,
    define_agent,
    max_messages,
    stop_message,
    text_mention,
    token_usage,
    tool_result,
)
from perdure.testing import calls, says, scripted
from support.processes import pending
from support.replays import runs_replayed
from support.shapes import around, last, speaker


def team(strategy, members="abc", **settings):
    agents = [speaker(each) if isinstance(each, str) else each for each in members]
    return Agent("team", agents=agents, strategy=strategy, **settings)


def order(result):
    return "".join(child.agent for child in result.children)


def lookup() -> str:
    return "out of stock"


def test_members_take_turns_and_see_each_others_answers_but_not_their_tools(runtime):
    first = speaker("a", calls("lookup"), "None left.", tools=[lookup], introduction="I check stock.")
    second = speaker("b")

    result = runtime.run(team("round_robin", [first, second], max_turns=3), "Any lamps?")

    lines = ["[a]: I check stock.", "Any lamps?", "[a]: None left.", "[b]: I am b.", "[a]: None left."]
    assert (result.output, result.stop_reason) == ("\n\n".join(lines), "end_turn")
    assert [message.content for message in second.model.requests[0].messages] == lines[:3]


@pytest.mark.parametrize(
    ("rule", "spoken"),
    [
        (text_mention("am B"), "ab"),
        (text_mention("am B", case_sensitive=True) | stop_message("I am c."), "abc"),
        (max_messages(5), "abca"),
        (token_usage(30), "ab"),
        (text_mention("am a") & max_messages(3), "abca"),
        (lambda text: re.search(r"\bc\.", text), "abc"),
        (lambda text, turn: turn == 5, "abcab"),
    ],
)
def test_a_termination_rule_ends_the_turns(runtime, rule, spoken):
    result = runtime.run(team("round_robin", termination=rule), "Talk")

    assert (result.is_success, result.stop_reason, order(result)) == (True, "termination", spoken)


def test_allowed_transitions_narrow_the_rotation_and_a_dead_end_ends_it(runtime):
    result = runtime.run(team("round_robin", allowed_transitions={"a": ["c"], "c": ["b"], "b": []}), "Talk")

    assert (result.is_success, order(result)) == (True, "acb")


def test_random_speakers_keep_to_allowed_transitions_and_replay(runtime):
    allowed = {"a": ["b", "c"], "b": ["a", "c"], "c": ["a", "b"]}
    handle = runtime.start(team("random", allowed_transitions=allowed, max_turns=16), "Talk")
    spoken = order(handle.wait())

    assert len(spoken) == 16 and all(later in allowed[earlier] for earlier, later in pairwise(spoken))
    assert spoken != ("abc" * 6)[:16]
    assert runs_replayed(handle.history()) == 17


def test_a_person_names_each_speaker_among_those_allowed_or_ends_the_talk(runtime):
    handle = runtime.start(team("manual", allowed_transitions={"b": ["c"]}), "Talk")
    assert pending(handle)[0].options == ("a", "b", "c")
    handle.answer("b")
    [second] = pending(handle)

    with pytest.raises(ApprovalError, match="must be one of c"):
        handle.answer("a", second.id)
    handle.send("Be brief.")
    handle.answer("c", second.id)
    handle.reject("Enough.", pending(handle)[0].id)

    result = handle.wait()
    assert (result.is_success, result.error) == (True, None)
    assert result.output == "Talk\n\n[b]: I am b.\n\nBe brief.\n\n[c]: I am c."


def test_code_can_take_part_and_reads_the_discussion(runtime):
    counter = define_agent(lambda messages: f"{len(messages)} so far", name="counter")

    result = runtime.run(team("round_robin", ["a", counter], max_turns=4), "Talk")

    assert [child.output for child in result.children[1::2]] == ["2 so far", "4 so far"]


def test_a_teams_output_guardrail_keeps_a_blocked_discussion_from_the_caller(runtime):
    guarded = team("round_robin", [speaker("a", "The code is 4471.")], max_turns=1)
    guarded.guardrails = [RegexGuardrail(["code is"], on_fail="raise")]
    handle = runtime.start(guarded, "Talk", stream=True)

    assert handle.wait().stop_reason == "output_guardrail"
    assert "4471." not in repr(handle.wait().messages) + repr(list(handle.events()))


def opener(turn, closing="In sum: done."):
    """A swarm's own model, which speaks first and also writes the closing answer."""
    return scripted(lambda request: closing if last(request).startswith("Write the final") else turn)


def test_a_swarm_passes_the_word_by_transfer_and_its_parent_sums_up(runtime):
    first = speaker("a", says("Over to b.") + calls("transfer_to_b"))
    swarm = team(
        "swarm", [first, "b", "c"], model=opener(calls("transfer_to_a")), allowed_transitions={"a": ["b"]}
    )

    result = runtime.run(swarm, "Help")

    assert (result.output, order(result)) == ("In sum: done.", "teamab")
    assert [tool.name for tool in first.model.requests[0].frame.tools] == ["transfer_to_b"]
    assert [m.content for m in swarm.model.requests[-1].messages[1:-1]] == ["[a]: Over to b.", "[b]: I am b."]


def test_a_swarm_whose_parent_answers_at_once_makes_one_call(runtime):
    result = runtime.run(team("swarm", model=scripted("Hello.")), "Hi")

    assert (result.output, result.usage.requests) == ("Hello.", 1)


def test_a_transfer_that_is_not_allowed_is_refused(runtime):
    model = scripted(calls("transfer_to_c"), "I will do it myself.")

    result = runtime.run(team("swarm", model=model, allowed_transitions={"team": ["a"]}), "Help")

    assert order(result) == "team" and "no tool named 'transfer_to_c'" in last(model.requests[1])


def test_handoff_rules_pick_the_next_speaker_when_nobody_was_named(runtime):
    checker = around("sequential", speaker("clerk", calls("lookup"), "Sorry.", tools=[lookup]), "a")
    rules = {"a": text_mention("stock"), "b": tool_result("lookup", contains="out of")}
    swarm = team(
        "swarm", [checker, "b"], model=scripted("Check the stock."), handoffs=rules, synthesize=False
    )

    assert (
        runtime.run(swarm, "Help").output == "Help\n\n[team]: Check the stock.\n\n[a]: Sorry.\n\n[b]: I am b."
    )


def test_two_agents_that_keep_handing_off_to_each_other_end_at_the_limit(runtime):
    ping, pong = (
        speaker(own, says("Not mine.") + calls(f"transfer_to_{other}")) for own, other in ("ab", "ba")
    )

    result = runtime.run(
        team("swarm", [ping, pong], model=opener(calls("transfer_to_a")), max_turns=6), "Help"
    )

    assert (result.is_success, result.stop_reason, order(result)) == (False, "max_turns", "teamababa")
    assert (result.usage.total_tokens, result.messages[-1].content) == (90, "[a]: Not mine.")


def test_a_discussion_that_never_meets_its_termination_rule_is_no_success(runtime):
    result = runtime.run(team("round_robin", termination=text_mention("APPROVED"), max_turns=2), "Talk")

    assert (result.is_success, result.stop_reason) == (False, "max_turns")
    assert result.output.endswith("[b]: I am b.")


def test_a_closing_reply_without_text_is_no_answer(runtime):
    result = runtime.run(team("swarm", model=scripted(calls("transfer_to_a"))), "Talk")

    assert (result.stop_reason, result.output) == ("model_mistake", None)
