import json
import re

from hypothesis import given, settings, strategies as st

from perdure.core import names, turns
from perdure.core.base import encodable, printable, slug
from perdure.core.definitions import FunctionDef, ToolDef
from perdure.core.messages import Message, ToolCall
from perdure.core.runs import Peer, Value

quick = settings(max_examples=100, derandomize=True, database=None, deadline=None)
TOOLS = {
    name: ToolDef(name=name, input_schema={}, function=FunctionDef(name=name), max_calls=limit)
    for name, limit in (("free", None), ("scarce", 2))
}
TARGETS = {"to_a": Peer(name="a"), "to_b": Peer(name="b")}
call_lists = st.lists(
    st.builds(
        ToolCall,
        id=st.sampled_from(["", "call_0", "call_1", "x" * 300]),
        name=st.sampled_from([*TOOLS, *TARGETS, "unknown"]),
        problem=st.sampled_from(["", "", "broken"]),
    ),
    max_size=8,
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@quick
@given(st.lists(call_lists, max_size=4), st.randoms())
def test_however_turns_go_every_call_has_one_result_and_limits_hold(replies, random):
    transcript, used, counts, scarce = [], set(), {}, 0
    for number, asked in enumerate(replies):
        calls = turns.with_unique_ids(asked, used, str(number))
        used.update(call.id for call in calls)
        actions, counts = turns.plan(calls, TOOLS, TARGETS, counts)
        assert [action.call for action in actions] == list(calls)
        assert sum(isinstance(action, turns.Transfer) for action in actions) <= 1
        assert all(isinstance(action, turns.Refuse) for action in actions if action.call.problem)
        scarce += sum(isinstance(action, turns.Use) and action.tool.name == "scarce" for action in actions)
        finished = {call.id: turns.result_for(call, Value()) for call in calls if random.random() < 0.5}
        transcript += turns.whole_turn(Message(role="assistant", calls=calls), finished)
    ids = [call.id for message in transcript for call in message.calls]
    assert ids == [message.call_id for message in transcript if message.role == "tool"]
    assert len(set(ids)) == len(ids) == sum(map(len, replies)) and scarce <= 2


@quick
@given(st.lists(st.text(max_size=80) | st.sampled_from(["free", "a b", "a_b"]), max_size=8))
def test_listed_tools_get_unique_legal_names(listed):
    renamed = [
        tool.name for tool in turns.with_legal_names((TOOLS["free"].replace(name=n) for n in listed), TOOLS)
    ]
    assert len({*renamed, *TOOLS}) == len(listed) + len(TOOLS)
    assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in renamed)


@quick
@given(
    st.text(min_size=1), st.lists(st.tuples(st.integers(1, 12), st.text(min_size=1)), min_size=1, max_size=5)
)
def test_a_runs_id_tells_its_root_its_ancestors_and_its_approvals(root, path):
    ids = [names.run_id_for(root, "1f2e")]
    for number, agent in path:
        sibling = names.child_id(ids[-1], number * 10 + 1, agent)
        ids.append(names.child_id(ids[-1], number, agent))
        assert names.launch_number(ids[-1]) == number
        assert not names.is_within(sibling, ids[-1]) and not names.is_within(ids[-2], ids[-1])
    assert names.root_of(ids[-1]) == ids[0]
    assert all(names.is_within(ids[-1], ancestor) for ancestor in ids)
    assert names.run_of(names.approval_id(ids[-1], "ab")) == ids[-1]


@quick
@given(st.text(), st.text())
def test_different_names_keep_different_slugs(first, second):
    assert (slug(first) == slug(second)) == (first == second)


@quick
@given(json_values)
def test_a_value_survives_history(value):
    assert Value.model_validate_json(Value.of(value).encoded()).parsed == value


@quick
@given(st.text(st.characters() | st.sampled_from("\ud800\udfff\x1b\x9b\r\u202e")))
def test_any_text_can_be_stored_and_printed(text):
    assert json.loads(Value(text=encodable(text)).encoded()).get("text", "") == encodable(text)
    assert not set(printable(text)) & set("\x1b\x9b\r\u202e\x07")


@settings(derandomize=True, max_examples=200, database=None)
@given(st.lists(st.sampled_from(["read", "write", "once", "concurrent"]), max_size=12))
def test_a_call_follows_exactly_the_earlier_ones_that_it_could_race_with(kinds):
    def use(index, kind):
        function = FunctionDef(name=kind, effect=kind.replace("concurrent", "once"))
        tool = ToolDef(name=kind, function=function, concurrent=kind == "concurrent")
        return turns.Use(ToolCall(id=str(index), name=kind), tool)

    direct, follows = turns.predecessors([use(*each) for each in enumerate(kinds)]), {}
    for index, kind in enumerate(kinds):
        follows[index] = {n for each in map(int, direct.get(str(index), ())) for n in (each, *follows[each])}
        ordered = [n for n in range(index) if "concurrent" not in (kind, kinds[n])]
        last_effect = max((n for n in ordered if kinds[n] != "read"), default=-1)
        assert follows[index] == {n for n in ordered if kind != "read" or n <= last_effect}
