"""Content that a provider refuses fails at most its own run, and the conversation goes on."""

import pytest

from perdure import Agent, AgentRuntime, Attachment, tool
from perdure.core.messages import Message
from perdure.testing import calls, fails, says, scripted
from support.durable import unique
from support.processes import pending
from support.replays import runs_replayed

GOOD = Attachment.from_bytes(b"\x89PNG\r\n\x1a\n whole", name="good.png")
BROKEN = Attachment.from_bytes(b"\x89PNG\r\n\x1a\n cut", name="broken.png")


def files_in(request):
    return [file.content for message in request.messages for file in message.attachments]


def text_in(request):
    return " ".join(message.content for message in request.messages)


def provider(request):
    if BROKEN.content in files_in(request):
        return fails(400, message="You uploaded an unsupported image.")
    if "forbidden" in text_in(request):
        return fails(400, code="content_filter")
    if "taboo" in text_in(request):
        return says("Well", finish="content_filter")
    if len(text_in(request)) > 5_000:
        return fails(400, code="context_length_exceeded")
    return "Answered"


@pytest.mark.parametrize(
    "strategy", [None, pytest.param("sequential", marks=pytest.mark.soak), "round_robin"]
)
@pytest.mark.parametrize(
    ("prompt", "files", "reason"),
    [
        ("Look", [BROKEN], "bad_request"),
        ("Something forbidden", [], "content_filter"),
        ("Something taboo", [], "content_filter"),
        ("long " * 2_000, [], "context_overflow"),
    ],
    ids=["image", "prompt filter", "reply filter", "length"],
)
def test_later_messages_are_answered(runtime, server, strategy, prompt, files, reason):
    server.script, agent = scripted(provider), Agent(unique("chat"), "ollama/m", compaction=False)
    if strategy:
        agent = Agent(unique("team"), agents=[agent], strategy=strategy, max_turns=1)
    runtime.run(agent, "First", attachments=[GOOD], session_id="s")
    refused = runtime.run(agent, prompt, attachments=files, session_id="s")
    assert not refused.is_success and (strategy or refused.stop_reason == reason)

    second = runtime.run(agent, "Hello?", session_id="s")
    assert second.is_success and [problem.kind for problem in second.problems] == ["left_out"]
    asked = len(server.received)
    third = runtime.run(agent, "And now?", session_id="s")
    last = server.received[-1].request
    assert third.is_success and files_in(last) == [GOOD.content] and "Hello?" in text_in(last)
    assert "left out" in text_in(last) and prompt in [message.content for message in third.messages]
    assert (len(server.received) - asked, third.problems) == (1, [])
    assert second.usage.requests == 1 + ("taboo" in prompt)


def test_the_request_itself_is_never_answered_without_its_attachment(runtime):
    agent = Agent("chat", scripted(provider))
    prompt = [Message(role="user", attachments=(BROKEN,)), Message(role="user", content="What is it?")]
    assert (runtime.run(agent, prompt).stop_reason, len(agent.model.requests)) == ("bad_request", 1)


def test_a_broken_image_from_a_tool_or_a_sent_message_does_not_end_the_run(perdure_env):
    @tool(approval_required=True)
    def refund() -> str:
        return "Paid"

    @tool
    def photo() -> Attachment:
        return BROKEN

    def unless_refused(turn):
        return lambda request: turn if provider(request) == "Answered" else provider(request)

    model = scripted(*map(unless_refused, (calls("photo"), calls("refund"), calls("photo"), "Done")))
    with AgentRuntime(history_events=20) as runtime:
        run = runtime.start(Agent("desk", model, tools=[refund, photo]), "Go", attachments=[GOOD])
        pending(run)
        run.send("My receipt", attachments=[BROKEN])
        run.approve()
        result = run.wait()
        assert runs_replayed(run.history())
    assert (result.output, len(model.requests), files_in(model.requests[-1])) == ("Done", 7, [GOOD.content])
    assert "My receipt\n[broken.png (image/png) was left out" in text_in(model.requests[-1])
    assert "broken.png" in str(result.problems[0])


def test_at_a_limit_on_images_the_model_goes_on_seeing_the_newest(runtime):
    @tool
    def screenshot(n: int) -> bytes:
        return GOOD.content + bytes([n])

    def look(request):
        if len(seen := files_in(request)) > 3:
            return fails(400)
        newest = seen[-1][-1] if seen else 0
        return calls("screenshot", n=newest + 1) if newest < 8 else "Done"

    result = runtime.run(Agent("desk", scripted(look), tools=[screenshot]), "Go")
    assert (result.output, len(result.tool_calls)) == ("Done", 8)


def test_a_fallback_that_can_see_an_image_is_preferred_to_leaving_it_out(runtime):
    @tool
    def photo() -> Attachment:
        return GOOD

    blind = scripted(calls("photo"), lambda request: fails(400) if files_in(request) else "Guessed")
    result = runtime.run(Agent("desk", blind, tools=[photo], fallback_models=[scripted("Seen")]), "Go")
    assert (result.output, result.problems) == ("Seen", [])


def test_an_answered_image_whose_address_has_expired_is_left_out(runtime):
    model = scripted("Seen", lambda request: fails(400) if files_in(request) else "Answered")
    agent = Agent(unique("chat"), model)
    runtime.run(agent, "Look", attachments=["https://example.com/a.png"], session_id="s")
    assert runtime.run(agent, "Thanks", session_id="s").output == "Answered"
    assert model.requests[-1].messages[0].content.startswith("Look\n[a.png (image/png) was left out")


def test_reasoning_that_the_provider_no_longer_takes_is_dropped_with_no_problem(runtime):
    model = scripted(lambda request: fails(400) if request.messages[1].native else "Answered")
    stale = Message(role="assistant", content="Hello", native={"openai": {"encrypted_content": "old"}})
    result = runtime.run(Agent("chat", model), ["Hi", stale, "Go on"])
    assert (result.output, result.problems) == ("Answered", [])


def test_a_refusal_with_another_cause_is_reported_and_nothing_is_dropped_for_good(runtime):
    model = scripted(
        lambda request: fails(400, message="Bad temperature") if request.frame.temperature else "Fine"
    )
    agent = Agent(name := unique("chat"), model)
    runtime.run(agent, "Look", attachments=[GOOD], session_id="s")
    failed = runtime.run(Agent(name, model, temperature=1.5), "Again", session_id="s")
    assert (failed.stop_reason, failed.problems) == ("bad_request", []) and "Bad temperature" in failed.error
    assert runtime.run(agent, "Once more", session_id="s").is_success
    assert files_in(model.requests[-1]) == [GOOD.content]


def test_refused_text_does_not_stop_a_summary(runtime):
    agent = Agent(unique("chat"), scripted(provider), context_tokens=1)
    for prompt in ("Hi", "Something forbidden"):
        runtime.run(agent, prompt, session_id="s")
    assert [runtime.run(agent, prompt, session_id="s").output for prompt in ("One", "Two", "Three")] == [
        "Answered"
    ] * 3


def test_only_the_culprit_is_left_out(runtime):
    @tool
    def photo(is_whole: bool) -> Attachment:
        return GOOD if is_whole else BROKEN

    def reply(request):
        if (verdict := provider(request)) != "Answered" or request.messages[-1].content != "Go":
            return fails(402) if request.messages[-1].content == "My order is A7" else verdict
        return calls("photo", is_whole=False) + calls("photo", is_whole=True)

    agent = Agent(unique("chat"), scripted(reply), tools=[photo])
    note = Attachment.from_bytes(b"Size 9", name="size.txt")
    runtime.run(agent, "My order is A7", session_id="s")
    runtime.run(agent, "Look", attachments=[BROKEN, note], session_id="s")
    assert runtime.run(agent, "Go", session_id="s").is_success
    last = agent.model.requests[-1]
    assert "My order is A7" in text_in(last) and files_in(last) == [note.content, GOOD.content]


@pytest.mark.parametrize(
    "first", [says("That is forbidden"), calls("search", query="forbidden")], ids=["reply", "call"]
)
def test_what_the_model_itself_wrote_can_be_left_out(runtime, first):
    def reply(request):
        if any("forbidden" in str(call.args) for message in request.messages for call in message.calls):
            return fails(400, code="content_filter")
        return provider(request)

    @tool
    def search(query: str) -> str:
        return "Nothing"

    agent = Agent(unique("chat"), scripted(first, reply), tools=[search])
    results = [
        runtime.run(agent, prompt, session_id="s") for prompt in ("My order is A7", "Hi", "Hello", "Well?")
    ]
    assert [result.is_success for result in results].count(False) == 1 and results[-1].is_success
    assert "My order is A7" in text_in(agent.model.requests[-1])


def test_a_url_that_could_not_be_fetched_once_costs_no_attachment(runtime):
    agent = Agent(unique("chat"), scripted("Seen", fails(400, message="Timeout while downloading"), "Fine"))
    runtime.run(agent, "Look", attachments=["https://example.com/a.png"], session_id="s")
    assert runtime.run(agent, "Thanks", session_id="s").problems == [] and files_in(agent.model.requests[-1])


def test_an_image_that_a_text_only_server_answers_with_500_is_left_out(runtime, server):
    blind = fails(500, message="image input is not supported - hint: you may need to provide the mmproj")
    server.script = scripted(lambda request: blind if files_in(request) else "Answered")
    agent = Agent(unique("chat"), "llamacpp/m")
    assert runtime.run(agent, "Look", attachments=[GOOD], session_id="s").stop_reason == "bad_request"
    assert runtime.run(agent, "Hello", session_id="s").output == "Answered"
