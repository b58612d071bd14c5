"""What an MCP server tells the model, asks of a person, or hands back as a task."""

import json
import logging
import sys

import pytest

from perdure import Agent, AgentRuntime, ApprovalError, mcp_tool
from perdure.core.questions import MAX_ROUNDS
from perdure.testing import calls, replay, scripted
from support import mcp_asker
from support.console import Site
from support.durable import unique
from support.mcp_asker import STATE, Asker, form, link, relay
from support.mcp_desk import HttpDesk, serving
from support.processes import TESTS, eventually, pending

SEAT = form(seat={"type": "string", "enum": ["aisle", "window"]})
PARTY = form("Who comes?", name={"type": "string"}, size={"type": "integer", "minimum": 1})
WORKER = """
    import os
    from perdure import Agent, mcp_tool
    from perdure.testing import scripted
    from support.mcp_asker import relay

    agent = Agent(os.environ["AGENT"], scripted(relay), tools=[mcp_tool(os.environ["DESK"])])
"""


@pytest.fixture(params=[False, True], ids=["input_required", "elicitation"])
def asker(request):
    with serving(Asker(sessions=request.param)) as started:
        yield started


@pytest.fixture
def stateless():
    with serving(Asker()) as started:
        yield started


def start(runtime, server, *rounds, **options):
    tool = mcp_tool(server.url, name="travel", **options) if isinstance(server, HttpDesk) else server
    return runtime.start(Agent("booker", scripted(relay), tools=[tool]), json.dumps(rounds))


def accepted(**content):
    return {"action": "accept", "content": content}


def next_question(handle, *seen):
    def fresh():
        return [each for each in handle.get_status().pending_approvals if each not in seen]

    return eventually(fresh)[0]


def test_instructions_reach_the_model_once_and_stay_fixed_for_the_run(runtime):
    desk = HttpDesk()
    desk.instructions = "Ask for totals first."
    with serving(desk):
        tools = [mcp_tool(desk.url, tool_names=[name], name=name) for name in ("totals", "create_ticket")]
        model = scripted(calls("totals"), calls("totals"), "Done.")
        with AgentRuntime(task_queue=unique("notes"), history_events=20) as often_new:
            often_new.run(Agent("clerk", model, instructions="Be brief.", tools=tools), "Go").unwrap()
    [system] = {request.frame.system for request in model.requests}
    assert system.startswith("Be brief.") and system.count("Ask for totals first.") == 1
    assert "totals, create_ticket" in system and desk.count("server/discover") == 2


def test_a_person_answers_several_rounds_of_an_approved_call_which_runs_once(runtime, asker, caplog):
    caplog.set_level(logging.DEBUG, "mcp.client")
    handle = start(runtime, asker, PARTY, approval_required=True)
    [approval] = pending(handle)
    edited = {"rounds": [SEAT, PARTY, link("https://pay.example/a?b=c"), form("Sure?")]}
    handle.approve(approval.id, args=edited)

    seat = next_question(handle, approval)
    assert (seat.kind, seat.tool_name, seat.options) == ("question", "ask", ("aisle", "window"))
    assert "'travel'" in seat.prompt and "> Which seat?" in seat.prompt
    with pytest.raises(ApprovalError, match="seat must be one of aisle, window"):
        handle.answer("roof", seat.id)
    handle.answer("Window", seat.id)
    party = next_question(handle, seat)
    with pytest.raises(ApprovalError, match="size must be a whole number, at least 1"):
        handle.answer('{"name": "Zoë", "size": 0}', party.id)
    handle.approve(party.id, args={"name": "Zoë", "size": 2})
    page = next_question(handle, party)
    assert "a page on pay.example:\nhttps://pay.example/a?b=c\n" in page.prompt
    handle.approve(page.id)
    handle.reject("Too dear.", next_question(handle, page).id)

    result = handle.wait()
    assert json.loads(result.output) == [
        accepted(seat="window"),
        accepted(name="Zoë", size=2),
        {"action": "accept"},
        {"action": "decline"},
    ]
    assert asker.calls == asker.finished == [edited]
    assert any("Too dear." in message.content for message in result.messages)
    recording, events = handle.history(), list(handle.events())
    kept = [event.SerializeToString() for history in recording.histories for event in history.events]
    assert STATE.encode() not in b"".join((*kept, *recording.payloads.values(), caplog.text.encode()))
    assert [event.type for event in events].count("tool_result") == 1
    assert replay(recording) >= 1


@pytest.mark.soak
def test_the_wait_for_a_person_does_not_count_against_the_timeout(runtime, asker):
    handle = start(runtime, asker, SEAT, timeout_seconds=2, effect="read")
    [question] = pending(handle)
    with pytest.raises(TimeoutError):
        handle.wait(timeout=2.2 if asker.sessions else 0.1)
    handle.answer("aisle", question.id)
    assert json.loads(handle.wait().output) == [accepted(seat="aisle")]
    assert len(asker.calls) == 1


def test_a_sub_agents_question_shows_in_the_root_and_may_expire(runtime, asker):
    tool = mcp_tool(asker.url, approval_timeout_seconds=0.2)
    team = Agent("team", agents=[Agent("booker", scripted(relay), tools=[tool])], strategy="sequential")
    handle = runtime.start(team, json.dumps([SEAT]))
    assert json.loads(handle.wait().output) == [{"action": "cancel"}]
    assert {"waiting", "expired"} <= {event.type for event in handle.events()}


def test_a_cancelled_run_withdraws_its_question_and_sends_no_answer(runtime, asker):
    handle = start(runtime, asker, SEAT)
    [question] = pending(handle)
    handle.cancel()
    result = handle.wait()
    with pytest.raises(ApprovalError, match="not pending"):
        handle.answer("aisle", question.id)
    assert (result.status, asker.count("tools/call")) == ("CANCELLED", 1)
    assert result.tool_calls[0].ran


@pytest.mark.soak
def test_a_server_cannot_ask_without_end(runtime, asker):
    handle, seen = start(runtime, asker, *[form("Again?")] * 30), []
    for _ in range(MAX_ROUNDS):
        seen.append(next_question(handle, *seen))
        handle.answer("yes", seen[-1].id)
    [call] = handle.wait().tool_calls
    assert call.is_error and str(MAX_ROUNDS) in call.result and not asker.finished


@pytest.mark.parametrize("url", ["javascript:alert(1)", "https://a.example\\@b.example/"])
def test_a_link_that_is_no_plain_web_address_is_never_shown(runtime, asker, url):
    handle = start(runtime, asker, link(url))
    assert "not a plain http" in handle.wait().tool_calls[0].result
    assert "waiting" not in [event.type for event in handle.events()]


def test_a_link_is_shown_with_its_real_host_and_never_fetched(runtime, stateless):
    address = stateless.url.replace("//", "//bank.example@")
    handle = start(runtime, stateless, link(address), link("https://bаnk.example/"))  # noqa: RUF001
    [first] = pending(handle)
    assert "a page on 127.0.0.1:" in first.prompt and "before the @" in first.prompt
    handle.answer("yes")
    second = next_question(handle, first)
    assert "a page on xn--" in second.prompt and "imitate" in second.prompt
    handle.answer("no", second.id)
    assert json.loads(handle.wait().output) == [{"action": "accept"}, {"action": "decline"}]
    assert stateless.gets == 0


@pytest.mark.parametrize(("effect", "began"), [("once", 1), ("write", 2)])
def test_a_call_whose_state_has_expired_begins_again_only_if_it_may(runtime, stateless, effect, began):
    stateless.forgets = 1
    handle = start(runtime, stateless, SEAT, effect=effect)
    handle.answer("aisle", pending(handle)[0].id)
    output = handle.wait().output
    assert ("A new call would ask again" if effect == "once" else '"seat": "aisle"') in output
    assert len(stateless.calls) == began and STATE not in output


def test_a_question_that_its_server_gives_up_leaves_the_inbox(runtime):
    with serving(Asker(sessions=True)) as asker:
        asker.patience = 1
        handle = start(runtime, asker, SEAT)
        assert handle.wait().output == "Nobody answered."
    [question] = [event.approval for event in handle.events() if event.type == "waiting"]
    with pytest.raises(ApprovalError, match="no longer waits"):
        handle.answer("aisle", question.id)


@pytest.mark.soak
def test_runs_that_share_a_child_each_get_their_own_question(runtime):
    server = mcp_tool(command=sys.executable, args=[mcp_asker.__file__], env={"PYTHONPATH": str(TESTS)})

    def asking(name):
        question = {**form(f"For {name}?", word={"type": "string"}), "after": 0.05}
        return start(runtime, server, question, question)

    handles = {"first": asking("first")}
    pending(handles["first"])
    handles |= {name: asking(name) for name in "abcd"}
    seen = []
    for _ in range(2):
        seen += (questions := [next_question(handle, *seen) for handle in handles.values()])
        for (name, handle), question in zip(handles.items(), questions, strict=True):
            assert f"For {name}?" in question.prompt
            handle.answer(name, question.id)
    for name, handle in handles.items():
        assert json.loads(handle.wait().output) == [accepted(word=name)] * 2


@pytest.mark.soak
def test_two_first_questions_at_once_on_a_child_never_reach_the_wrong_run(runtime):
    server = mcp_tool(command=sys.executable, args=[mcp_asker.__file__], env={"PYTHONPATH": str(TESTS)})
    start(runtime, server).wait()
    handles = {name: start(runtime, server, {**form(f"For {name}?"), "after": 2}) for name in "ab"}
    for name, handle in handles.items():
        for event in handle.events():
            if event.type == "waiting":
                assert f"For {name}?" in event.approval.prompt
                handle.answer("yes", event.approval_id)
    refused, answered = sorted(handle.wait().output for handle in handles.values())
    assert "cannot tell which" in refused and json.loads(answered) == [accepted()]


def test_a_question_that_could_be_another_tenants_is_not_shown(runtime):
    server = mcp_tool(command=sys.executable, args=[mcp_asker.__file__], env={"PYTHONPATH": str(TESTS)})
    agent, prompt = Agent("booker", scripted(relay), tools=[server]), json.dumps([form("Go on?")])
    pending(north := runtime.start(agent, prompt, context={"tenant": "north"}))
    assert "cannot tell which" in runtime.run(agent, prompt, context={"tenant": "south"}).output
    north.answer("yes")
    assert json.loads(north.wait().output) == [accepted()]


def test_a_question_outlives_its_worker_and_is_answered_from_the_cli(runtime, stateless, processes):
    processes.write("booker.py", WORKER)
    name, queue = unique("booker"), unique("booking")
    worker = processes.worker("booker", "agent", task_queue=queue, AGENT=name, DESK=stateless.url)
    with AgentRuntime(worker=False, task_queue=queue) as client:
        agent = Agent(name, scripted(relay), tools=[mcp_tool(stateless.url)])
        handle = client.start(agent, json.dumps([SEAT]))
        [question] = pending(handle)
        worker.kill()
        assert processes.start("-m", "perdure.cli", "answer", question.id, "aisle").wait() == 0
        processes.worker("booker", "agent", task_queue=queue, AGENT=name, DESK=stateless.url)
        assert json.loads(handle.wait().output) == [accepted(seat="aisle")]
    assert (len(stateless.calls), stateless.count("tools/call")) == (1, 2)


@pytest.mark.soak
def test_a_call_that_was_kept_open_ends_as_unknown_with_its_worker(runtime, processes):
    processes.write("booker.py", WORKER)
    name, queue = unique("booker"), unique("booking")
    with serving(Asker(sessions=True)) as asker, AgentRuntime(worker=False, task_queue=queue) as client:
        env = {"AGENT": name, "DESK": asker.url, "PERDURE_TOOL_TAKEOVER_SECONDS": "5"}
        worker = processes.worker("booker", "agent", task_queue=queue, **env)
        handle = client.start(Agent(name, scripted(relay), tools=[mcp_tool(asker.url)]), json.dumps([SEAT]))
        pending(handle)
        worker.kill()
        processes.worker("booker", "agent", task_queue=queue, **env)
        assert handle.wait().output.startswith("Outcome unknown")
        assert (len(asker.calls), handle.get_status().pending_approvals) == (1, [])


@pytest.mark.soak
def test_the_console_answers_a_servers_question(stateless, tmp_path):
    with Site(tmp_path) as site:
        handle = start(site.runtime, stateless, SEAT)
        [question] = pending(handle)
        assert "Which seat?" in json.dumps(site.ask("approvals"))
        for answer, status in (("roof", 400), ("aisle", 200)):
            assert site.ask("decisions", {"id": question.id, "approved": True, "answer": answer})[0] == status
        assert json.loads(handle.wait().output) == [accepted(seat="aisle")]


class Task:
    """The replies of a server that makes a task of each call, which asks once and then has `ending`."""

    def __init__(self, desk, ending):
        self.ending, self.updates, self.polls = ending, [], 0
        created = {"resultType": "task", "taskId": STATE, "status": "working"}
        desk.replies |= {"tools/call": lambda params: {"result": created}, "tasks/get": self.get}
        desk.replies |= dict.fromkeys(("tasks/update", "tasks/cancel"), self.update)

    def update(self, params):
        self.updates.append(params.get("inputResponses"))
        self.polls = 0
        return {"result": {"resultType": "complete"}}

    def get(self, params):
        self.polls += 1
        if self.polls == 2:
            return {"error": {"code": -32603, "message": "Busy"}}
        asked = {"seat": {"method": "elicitation/create", "params": SEAT}}
        is_over = self.updates and self.polls > 2  # A poll just after an update may not show it yet.
        state = self.ending if is_over else {"status": "input_required", "inputRequests": asked}
        return {"result": {"resultType": "complete", "taskId": STATE, "pollIntervalMs": 10, **state}}


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ({"status": "completed", "result": {"content": [{"type": "text", "text": "Booked."}]}}, "Booked."),
        ({"status": "failed", "error": {"code": -32603, "message": "Sold out"}}, "failed: Sold out"),
        ({"status": "cancelled"}, "Outcome unknown"),
        ({"status": "working"}, "timed out"),
    ],
    ids=["completed", "failed", "cancelled", "endless"],
)
def test_a_task_is_followed_to_its_end(runtime, stateless, ending, said):
    task = Task(stateless, ending)
    handle = start(runtime, stateless, timeout_seconds=1.5 if said == "timed out" else 60)
    handle.answer("aisle", pending(handle)[0].id)
    assert said in handle.wait().output
    assert task.updates == [{"seat": accepted(seat="aisle")}, *[None] * (said == "timed out")]
    assert stateless.count("tools/call") == 1
    assert {headers["mcp-name"] for method, headers in stateless.requests if "tasks/" in method} == {STATE}


def test_a_reply_with_only_state_is_followed_and_several_questions_are_asked_at_once(runtime, stateless):
    both = {
        key: {"method": "elicitation/create", "params": each} for key, each in (("a", SEAT), ("b", PARTY))
    }
    replies, sent = iter([{"requestState": STATE}, {"inputRequests": both}]), []

    def reply(params):
        sent.append((params.get("requestState"), params.get("inputResponses")))
        more = next(replies, None)
        return {"result": {"resultType": "input_required", **more} if more else {"content": "Booked."}}

    stateless.replies["tools/call"] = reply
    handle = start(runtime, stateless)
    for question in pending(handle, 2):
        handle.answer("aisle", question.id) if question.options else handle.reject("", question.id)
    assert handle.wait().output == "Booked."
    answers = {"a": accepted(seat="aisle"), "b": {"action": "decline"}}
    assert sent == [(None, None), (STATE, None), (None, answers)]
