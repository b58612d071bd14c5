"""A call that gives no answer ends promptly, once, with the right kind."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from perdure.activities.providers import reply_builder, sse
from perdure.activities.providers.endpoint import Endpoint
from perdure.sdk.testing.scripted_model import calls, event, fails, raw, says, scripted, stalls
from support.models import ask, delta, failure_of, fragment, until


@asynccontextmanager
async def answering(handler):
    """A model at a loopback server whose every response comes from `handler`."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield Endpoint(
            "openai/test", base_url=f"http://127.0.0.1:{runner.addresses[0][1]}", api_key="own-key-1"
        )
    finally:
        await runner.cleanup()


async def failure_for(status, body="", headers=None):
    async def handler(_):
        return web.Response(
            status=status, text=body if isinstance(body, str) else json.dumps(body), headers=headers
        )

    async with answering(handler) as model:
        return await failure_of(model)


@pytest.mark.parametrize(
    ("status", "code", "message", "kind"),
    [
        (429, "insufficient_quota", "", "billing"),
        (429, None, "You exceeded your current quota, please check your plan.", "billing"),
        (429, "RESOURCE_EXHAUSTED", "You exceeded your current quota. Please retry in 3.5s.", "rate_limit"),
        (429, "rate_limit_error", "Insufficient balance, please recharge.", "billing"),
        (400, "invalid_request_error", "Your credit balance is too low.", "billing"),
        (402, None, "", "billing"),
        (401, None, "", "authentication"),
        (403, None, "", "authentication"),
        (400, "INVALID_ARGUMENT", "API key not valid.", "authentication"),
        (429, None, "Too many tokens, please wait.", "rate_limit"),
        (429, "rate_limit_exceeded", "Request too large for m on tokens per min", "context_overflow"),
        (400, "context_length_exceeded", "", "context_overflow"),
        (400, None, "prompt is too long: 210000 tokens > 200000 maximum", "context_overflow"),
        (400, None, "The input token count (9) exceeds the maximum number of tokens", "context_overflow"),
        (500, None, "the request exceeds the available context size", "context_overflow"),
        (413, None, "", "context_overflow"),
        (400, "content_filter", "", "content_filter"),
        (400, "tool_use_failed", "The rate limit tool was called wrongly", "model_mistake"),
        (400, "json_validate_failed", "", "model_mistake"),
        (500, None, "error parsing tool call: raw=", "model_mistake"),
        (400, None, "Invalid schema for function 'get_rate_limit'.", "bad_request"),
        (404, "model_not_found", "", "bad_request"),
        (408, None, "", "unavailable"),
        (503, None, "", "unavailable"),
        (529, "overloaded_error", "", "unavailable"),
    ],
)
async def test_an_error_is_classified_by_its_content_after_one_request(server, status, code, message, kind):
    server.script = fails(status, code=code, message=message)
    failure = await failure_of()
    assert (failure.kind, len(server.requests)) == (kind, 1)
    assert message in str(failure)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (400, [{"error": {"code": 400, "message": "API key expired."}}], "authentication"),
        (400, {"object": "error", "message": "The maximum context length is 8 tokens."}, "context_overflow"),
        (
            400,
            {"error": {"message": "Provider error", "metadata": {"raw": "prompt is too long"}}},
            "context_overflow",
        ),
        (400, {"detail": "Insufficient credits"}, "billing"),
        (502, "<html>Bad gateway \x1b[2J</html>", "unavailable"),
        (500, "[" * 100_000, "unavailable"),
        (200, {"error": {"code": 402, "message": "Top up."}}, "billing"),
        (200, {"error": "model is overloaded"}, "unavailable"),
        (200, "<html>Sign in</html>", "unavailable"),
        (200, "", "unavailable"),
        (200, {"choices": []}, "unavailable"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_an_error_body_of_any_shape_gives_one_short_printable_line(server, status, body, kind):
    failure = await failure_for(status, body)
    assert failure.kind == kind
    assert str(failure).isprintable() and len(str(failure)) < 1_600


@pytest.mark.parametrize(
    ("headers", "body", "seconds"),
    [
        ({"Retry-After": "7"}, "", 7),
        ({"Retry-After": "10800"}, "", 10_800),
        ({"Retry-After": "2", "retry-after-ms": "1500"}, "", 1.5),
        ({"Retry-After": "Fri, 01 Jan 2021 00:01:00 GMT", "Date": "Fri, 01 Jan 2021 00:00:00 GMT"}, "", 60),
        ({"Retry-After": "Fri, 01 Jan 2021 00:01:00 GMT"}, "", 0),
        ({}, "Please try again in 1m2.5s.", 62.5),
        ({"Retry-After": "inf"}, "", None),
        ({"Retry-After": "soon"}, "", None),
    ],
)
async def test_the_wait_that_a_server_asks_for_is_passed_on(server, headers, body, seconds):
    assert (await failure_for(429, body, headers)).retry_after == seconds


async def test_three_attempts_are_exactly_three_requests(server, api):
    server.script = scripted(fails(429, retry_after=7), fails(503), "Done")
    assert [(await failure_of()).retry_after for _ in range(2)] == [7, None]
    assert (await ask()).message.content == "Done"
    assert len(server.requests) == 3


async def test_a_redirect_is_not_followed(server):
    failure = await failure_for(307, headers={"Location": f"{server.url}/chat/completions"})
    assert (failure.kind, server.requests) == ("bad_request", [])


async def test_a_refused_connection_names_the_address_and_the_setting(server, monkeypatch):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}/v1"
        monkeypatch.setenv("OLLAMA_BASE_URL", url)
        failure = await failure_of("ollama/test")
    assert failure.kind == "unavailable"
    assert url in str(failure) and "OLLAMA_BASE_URL" in str(failure)


@pytest.mark.parametrize(
    ("turn", "kind"),
    [
        (says("Half of a sentence").cut_after(1), "unavailable"),
        (says("Half of a sentence").drop_after(1), "unavailable"),
        (calls("refund", order="A7").cut_after(99), "unavailable"),
        (says("Half of a sentence").error_after(1), "unavailable"),
        (says("Half of a sentence").error_after(1, code="insufficient_quota"), "billing"),
        (calls("refund", order="A7").error_after(1, code="tool_use_failed"), "model_mistake"),
    ],
)
async def test_a_stream_that_breaks_off_is_not_an_answer(server, api, turn, kind):
    server.script = turn
    assert (await failure_of()).kind == kind


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        (b'event: error\ndata: {"type": "overloaded_error"}\n\n', "unavailable"),
        (b"event: error\ndata: rate limit reached\n\n", "rate_limit"),
        (b'error: {"code": 400, "message": "exceeds the context size"}\n\n', "context_overflow"),
        (b'{"error": {"code": 401}}\n', "authentication"),
        ({"choices": [{"error": {"code": 429}, "finish_reason": "error"}]}, "rate_limit"),
        ({"x_groq": {"error": "over capacity"}}, "unavailable"),
        (delta("insufficient_system_resource"), "unavailable"),
        (delta("abort"), "unavailable"),
        (delta("function_call_filter: MALFORMED_FUNCTION_CALL"), "model_mistake"),
        (b'data: {"choices": [{"delta": {"content": "lost\n\n', "unavailable"),
    ],
)
async def test_an_end_marker_does_not_hide_an_error_before_it(server, ending, kind):
    server.script = raw(delta(content="Half"), ending, "[DONE]")
    assert (await failure_of()).kind == kind


async def test_a_finish_reason_does_not_cover_a_call_that_starts_after_it(server):
    server.script = raw(fragment("a", "{}", id="1"), delta("tool_calls"), fragment("refund", "", id="2"))
    assert (await failure_of()).kind == "unavailable"


@pytest.mark.parametrize(
    "turn",
    [stalls(), says("Half of a sentence").stall_after(1), says("Late", delay=600)]
    + [raw(*[ping] * 60_000).but(piece_delay=0.01) for ping in (delta(content=""), {"type": "ping"})],
    ids=["comments", "text-then-comments", "no-headers", "empty-deltas", "pings"],
)
async def test_a_stream_without_progress_is_ended_and_closed(server, monkeypatch, turn):
    monkeypatch.setenv("PERDURE_MODEL_IDLE_SECONDS", "0.15")
    server.script = turn
    failure = await failure_of()
    assert failure.kind == "unavailable" and "PERDURE_MODEL_IDLE_SECONDS" in str(failure)
    await until(lambda: server.open_streams == 0)


async def test_a_slow_stream_that_thinks_calls_or_speaks_is_left_alone(server, monkeypatch):
    monkeypatch.setenv("PERDURE_MODEL_IDLE_SECONDS", "1")
    kinds = (delta(reasoning="."), fragment("a", " ", index=0), delta(content="."))
    turns = [raw(*[chunk] * 30, delta("stop")).but(piece_delay=0.05) for chunk in kinds]
    server.script = {str(number): turn for number, turn in enumerate(turns)}
    replies = await asyncio.gather(*(ask(f"groq/{number}") for number in range(3)))
    assert [reply.finish for reply in replies] == ["stop"] * 3


async def test_a_connection_left_open_after_the_end_marker_does_not_hold_the_answer(server):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(event(delta("stop", content="Hi")) + event("[DONE]"))
        await asyncio.Event().wait()

    async with answering(handler) as model:
        assert (await ask(model)).message.content == "Hi"


async def test_cancelling_closes_the_connection(server, api):
    server.script = says("Half of a sentence").stall_after(1)
    pieces = []
    task = asyncio.create_task(ask(on_text=pieces.append))
    await until(lambda: pieces)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    await until(lambda: (server.disconnects, server.open_streams) == (1, 0))


@pytest.mark.parametrize(
    ("status", "chunk"),
    [
        (200, event(delta(content="x" * 999))),
        (200, event(fragment("a", "{}"))),
        (200, b"x" * 999),
        (400, b"x" * 999),
    ],
    ids=["text", "calls", "one-line", "error-body"],
)
async def test_an_endless_reply_is_refused(server, monkeypatch, status, chunk):
    monkeypatch.setattr(reply_builder, "MAX_REPLY_CHARS", 50_000)
    monkeypatch.setattr(sse, "_MAX_EVENT_BYTES", 50_000)

    async def handler(request):
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        while True:
            await response.write(chunk * 10)
            await asyncio.sleep(0)

    async with answering(handler) as model:
        assert (await failure_of(model)).kind == "bad_request"
