"""What a caller sees when a provider fails, or its model makes a mistake."""

import json

import pytest

from perdure import Agent, Budget, ConfigurationError, Endpoint, tool
from perdure.activities.providers.config import IDLE_VARIABLE
from perdure.testing import calls, fails, raw, says, scripted, stalls
from support.answers import of_type, shown
from support.processes import eventually


@pytest.fixture
def paid():
    return []


@pytest.fixture
def clerk(paid):
    @tool
    def refund(order: str = "every order") -> str:
        paid.append(order)
        return f"Paid {order}"

    return lambda model="openai/m", **options: Agent("clerk", model, tools=[refund], **options)


def test_a_key_with_a_line_break_is_named_and_the_corrected_one_works(runtime, server, clerk, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-half\nsecond-half")
    with pytest.raises(ConfigurationError, match="OPENAI_API_KEY holds a line break") as caught:
        runtime.run(clerk(), "Hi")
    assert "half" not in str(caught.value) and not server.requests
    monkeypatch.setenv("OPENAI_API_KEY", "sk-in-one-piece\n")
    assert runtime.run(clerk(), "Hi").output == "OK"
    assert server.received[0].headers["authorization"] == "Bearer sk-in-one-piece"


def test_a_key_that_breaks_during_a_run_is_named_in_its_error(runtime, server, monkeypatch):
    """A separate worker meets the fault, so no client could refuse the start."""

    def rotate() -> str:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-first-half\nsecond-half")
        return "Rotated"

    server.script = calls("rotate")
    result = runtime.run(Agent("clerk", "openai/m", tools=[rotate]), "Hi")
    assert (result.stop_reason, len(server.requests)) == ("authentication", 1)
    assert "OPENAI_API_KEY holds a line break" in result.error and "half" not in result.error


def test_a_lasting_failure_ends_the_run_after_one_request_and_keeps_its_work(runtime, server, clerk, paid):
    for failure, reason in [
        (fails(429, code="insufficient_quota", message="Top up."), "billing"),
        (fails(401, message="Who are you?"), "authentication"),
        (fails(404, message="No such model."), "bad_request"),
        (says("I will").error_after(1, code="insufficient_quota", message="Out midway."), "billing"),
    ]:
        server.script = scripted(calls("refund", order="A7"), failure)
        del server.received[:], paid[:]
        result = runtime.run(clerk(), "Refund A7")
        assert (result.status, result.stop_reason, result.output) == ("FAILED", reason, None)
        assert failure.message in result.error
        assert [call.result for call in result.tool_calls] == ["Paid A7"]
        assert (paid, len(server.requests), result.usage.requests) == (["A7"], 2, 1 + bool(failure.text))


def test_retries_wait_as_asked_then_back_off_and_add_no_requests(runtime, server, clerk):
    server.script = scripted(fails(429, retry_after=1.5), fails(503), "Done")
    assert runtime.run(clerk(), "Hi").output == "Done"
    first, second, third = (got.at for got in server.received)
    assert second - first >= 1.5 and third - second >= 0.5


def test_a_long_wait_shows_in_status_and_an_endless_one_fails_at_once(runtime, server, clerk):
    server.script = fails(429, retry_after=600, message="Slow down.")
    handle = runtime.start(clerk(), "Hi")
    assert "attempt 2 at " in eventually(lambda: "Slow" in (why := handle.get_status().waiting_for) and why)
    handle.cancel()
    server.script = fails(429, retry_after=3 * 3600)
    result = runtime.run(clerk(), "Hi")
    assert (result.stop_reason, len(server.requests)) == ("rate_limit", 2)
    assert "10800 s" in result.error


@pytest.mark.parametrize("fault", ["error_after", "cut_after", "stall_after"])
def test_a_broken_stream_is_no_answer_and_its_calls_never_run(
    runtime, server, clerk, paid, monkeypatch, fault
):
    """All of the call's arguments arrive, but not the end of the reply."""
    turns = iter([getattr(says("Paying") + calls("refund", order="A7"), fault)(9), "Not paid."])
    monkeypatch.setenv(IDLE_VARIABLE, "1")

    def next_turn(request):
        monkeypatch.setenv(IDLE_VARIABLE, "60")  # Only the first attempt is hurried.
        return next(turns)

    server.script = next_turn
    stream = runtime.stream(clerk(), "Refund A7")
    events = list(stream)
    assert shown(events) == stream.handle.wait().output == "Not paid."
    assert (paid, of_type(events, "tool_call"), len(server.requests)) == ([], [], 2)
    assert (events[-1].usage.requests, events[-1].usage.lost_requests) == (2, 1)


def test_a_call_cut_off_by_the_output_limit_does_not_run(runtime, server, clerk, paid):
    """The tool would run with no arguments, and then refund everything."""
    cut = [calls("refund").but(raw=text, finish="length") for text in ('{"order": "A', "")]
    server.script = scripted(*cut, calls("refund", order="A7"), "Done")
    result = runtime.run(clerk(), "Refund A7")
    assert (result.output, paid) == ("Done", ["A7"])
    assert all("cut off" in call.result for call in result.tool_calls[:2])
    sent = [call for message in server.requests[-1]["messages"] for call in message.get("tool_calls", ())]
    assert [json.loads(call["function"]["arguments"]) for call in sent] == [{}, {}, {"order": "A7"}]


@pytest.mark.parametrize(("finish", "reason"), [("length", "max_tokens"), ("content_filter",) * 2])
def test_an_answer_that_was_stopped_is_not_a_success(runtime, finish, reason):
    result = runtime.run(Agent("poet", scripted(says("Roses are", finish=finish))), "Hi")
    assert (result.is_success, result.stop_reason) == (False, reason)


def test_a_call_that_the_provider_rejects_is_tried_again_with_the_reason(runtime, server, clerk, paid):
    rejected = fails(400, code="tool_use_failed", message="missing properties: 'order'")
    server.script = scripted(rejected, calls("refund", order="A7"), "Done")
    assert runtime.run(clerk("groq/m"), "Refund A7").output == "Done"
    assert ["missing properties" in json.dumps(body) for body in server.requests] == [False, True, False]

    server.script = rejected
    result = runtime.run(clerk("groq/m"), "Refund A7")
    assert (result.stop_reason, len(server.requests) - 3, paid) == ("model_mistake", 3, ["A7"])


def test_a_fallback_takes_over_a_turn_and_the_first_model_gets_the_next(runtime, server, clerk, paid):
    first = scripted(says("Half a").error_after(1, code="insufficient_quota"), "Unused", "Done")
    server.script = {
        "first": first,
        "second": fails(429, retry_after=60),
        "third": calls("refund", order="A7"),
    }
    stream = runtime.stream(clerk("openai/first", fallback_models=["groq/second", "mistral/third"]), "Hi")
    events = list(stream)
    assert [body["model"] for body in server.requests] == ["first", "second", "third", "first"]
    assert [event.name for event in of_type(events, "fallback")] == ["groq/second", "mistral/third"]
    assert [event.name for event in of_type(events, "message")] == ["mistral/third", "openai/first"]
    assert shown(events[: events.index(of_type(events, "fallback")[0])]) == ""
    assert (events[-1].output, paid) == ("Done", ["A7"])


def test_a_model_that_asked_for_a_wait_is_passed_over_until_then(runtime, server, clerk):
    server.script = {"first": fails(429, retry_after=3600), "second": scripted(calls("refund"), "Done")}
    assert runtime.run(clerk("openai/first", fallback_models=["groq/second"]), "Hi").output == "Done"
    assert [body["model"] for body in server.requests] == ["first", "second", "second"]


def test_when_every_model_fails_the_error_names_each(runtime, server, clerk):
    server.script = {"first": fails(503, message="Down."), "second": fails(401, message="Who?")}
    result = runtime.run(
        clerk(Endpoint("openai/first", retry_seconds=1), fallback_models=["groq/second"]), "Hi"
    )
    assert result.stop_reason == "unavailable"
    assert "GROQ_API_KEY" in result.error and "Down. (gave up after 2 attempts)" in result.error


def test_cost_adds_up_and_one_unknown_price_makes_it_unknown(runtime, server):
    server.script = says("OK", input_tokens=1_000_000, output_tokens=0)
    known, unknown = Agent("known", "openai/gpt-4o"), Agent("unknown", "ollama/llama3")
    assert runtime.run(known, "Hi").usage.cost_usd == 2.5
    usage = runtime.run(known >> unknown, "Hi").usage
    assert (usage.cost_usd, usage.priced_usd, usage.total_tokens) == (None, 2.5, 2_000_000)
    assert runtime.run(unknown, "Hi", budget=Budget(cost_usd=1)).stop_reason == "cost_unmeasurable"


def test_cancelling_closes_the_models_connection_and_logs_no_traceback(runtime, server, clerk, caplog):
    server.script = stalls()
    handle = runtime.start(clerk(), "Hi")
    eventually(lambda: server.open_streams)
    handle.cancel()
    assert handle.wait().status == "CANCELLED"
    eventually(lambda: server.disconnects)
    runtime.shutdown()
    assert [record.getMessage() for record in caplog.records if record.exc_info] == []


def test_an_empty_reply_is_asked_for_again_and_is_never_an_answer(runtime, clerk, paid):
    def reluctant(request):
        return "Paid." if "empty reply" in request.messages[-1].content else " \n"

    result = runtime.run(clerk(scripted(calls("refund", order="A7"), reluctant)), "Hi")
    assert (result.output, paid, result.usage.total_tokens) == ("Paid.", ["A7"], 45)
    assert [message.role for message in result.messages] == ["user", "assistant", "tool", "assistant"]

    result = runtime.run(clerk(scripted("")), "Hi")
    assert (result.stop_reason, result.output, result.usage.total_tokens) == ("model_mistake", None, 45)
    assert "empty reply" in result.error

    result = runtime.run(clerk(scripted(""), fallback_models=[scripted("Hello")]), "Hi")
    assert (result.output, result.usage.total_tokens) == ("Hello", 45)


def test_tokens_that_a_provider_reports_for_a_failed_attempt_count(runtime, server, clerk):
    broken = {
        "choices": [{"delta": {}, "finish_reason": "MALFORMED_FUNCTION_CALL"}],
        "usage": {"prompt_tokens": 1000, "completion_tokens": 200},
    }
    server.script = scripted(raw(broken, fault=True), calls("refund"), "Done")
    result = runtime.run(clerk("openai/gpt-4o"), "Hi", budget=Budget(tokens=1000))
    assert (result.stop_reason, result.usage.total_tokens, result.usage.requests) == ("token_budget", 1215, 2)
