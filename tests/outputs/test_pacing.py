"""A provider's rate limit or outage makes runs slower, and a wrong address still fails at once."""

import asyncio
import heapq
import itertools
import socket
import time

import pytest
from hypothesis import given, settings, strategies as st

from perdure import Agent, AgentRuntime, AsyncAgentRuntime, DefinitionError, Endpoint
from perdure.activities import backoff
from perdure.activities.providers import endpoint
from perdure.core.pace import LONGEST_DEFERRAL_SECONDS, Pace
from perdure.testing import ModelServer, fails, says, scripted
from support.durable import unique


class Bucket:
    """Allows `rate` requests a second, and as many at once."""

    def __init__(self, rate):
        self.rate, self.left, self.at = rate, rate, None

    def allows(self, now):
        self.left = min(self.rate, self.left + (now - (now if self.at is None else self.at)) * self.rate)
        self.at, is_allowed = now, self.left >= 1
        self.left -= is_allowed
        return is_allowed


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr(backoff, "delay", lambda *_: 0.02)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("runs", [60, pytest.param(1_000, marks=pytest.mark.soak)])
async def test_no_run_fails_under_a_rate_limit_and_few_requests_are_refused(perdure_env, server, runs):
    bucket = Bucket(10)
    server.script = lambda _: "OK" if bucket.allows(time.monotonic()) else fails(429)
    agent, began = Agent("clerk", "openai/m"), time.monotonic()
    async with AsyncAgentRuntime(task_queue=unique("limited"), retry_seconds=900) as runtime:
        results = await asyncio.gather(*(runtime.run(agent, "Hi") for _ in range(runs)))

    print(f"{runs} runs took {time.monotonic() - began:.0f} s and {len(server.requests)} requests.")
    assert [(each.output, each.usage.requests - each.usage.lost_requests) for each in results] == [
        ("OK", 1)
    ] * runs
    assert len(server.requests) < 2.5 * runs


def test_an_endpoints_limits_hold_across_runs_and_for_each_key_apart(runtime, server):
    busy = []

    async def reply(_):
        busy.append(server.open_streams)
        return says("OK", delay=0.1)

    server.script = reply
    narrow = Agent("narrow", Endpoint("openai/m", max_concurrency=2))
    assert all(run.wait().is_success for run in [runtime.start(narrow, "Hi") for _ in range(14)])
    assert max(busy) <= 2 and len(busy) == 14

    slow = Agent("slow", Endpoint("openai/m", api_key=lambda c: f"key-of-{c.tenant}", requests_per_minute=1))
    runs = [runtime.start(slow, "Hi", context={"tenant": tenant}) for tenant in "ab"]
    assert all(run.wait().is_success for run in runs)
    with pytest.raises(TimeoutError, match="queue of requests, under the limits set on its Endpoint"):
        runtime.start(slow, "Hi", context={"tenant": "a"}).wait(1.5)
    assert len(busy) == 16


def test_an_outage_is_retried_for_a_time_and_not_a_number_of_times(runtime, server, no_backoff):
    server.script = scripted(*[fails(503)] * 12, "Back.")
    patient = Endpoint("openai/m", retry_seconds=90)  # A stock server puts a second between attempts.
    assert runtime.run(Agent("clerk", patient), "Hi").output == "Back."

    server.script = fails(503, message="Down.")
    result = runtime.run(Agent("clerk", Endpoint("openai/m", retry_seconds=0.3)), "Hi")
    assert result.stop_reason == "unavailable" and "Down. (gave up after" in result.error


def test_retries_end_at_the_runs_deadline(perdure_env, server):
    server.script = fails(429)
    with AgentRuntime(retry_seconds=900) as runtime:
        assert runtime.run(Agent("clerk", "openai/m", timeout_seconds=1), "Hi").stop_reason == "timeout"


def test_an_address_is_given_up_quickly_only_if_it_has_never_answered(runtime, no_backoff):
    endpoint._history_of.cache_clear()  # Another test may have had this port.
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    agent = Agent("clerk", Endpoint("vllm/m", base_url=f"http://127.0.0.1:{port}/v1", retry_seconds=900))
    assert "Cannot reach" in (error := runtime.run(agent, "Hi").error) and "after 6 attempts" in error

    with ModelServer(port=port):
        assert runtime.run(agent, "Hi").is_success
    run = runtime.start(agent, "Hi")
    with pytest.raises(TimeoutError, match="Cannot reach"):
        run.wait(1.5)
    with ModelServer(port=port):
        assert run.wait().is_success


def test_replies_that_keep_breaking_off_are_not_paid_for_without_end(runtime, server, no_backoff):
    server.script = says("It is half an answer").cut_after(2)
    result = runtime.run(Agent("clerk", "openai/m"), "Hi")

    assert (result.stop_reason, len(server.requests), result.usage.requests) == ("unavailable", 6, 6)


@pytest.mark.parametrize(
    "limit", [{"requests_per_minute": 0}, {"max_concurrency": 1.5}, {"retry_seconds": "long"}]
)
def test_a_limit_that_makes_no_sense_is_named(limit):
    with pytest.raises(DefinitionError, match=next(iter(limit))):
        Endpoint("openai/m", **limit)


@pytest.mark.parametrize("latency", [0.001, 0.1, 2])
@pytest.mark.parametrize("rate", [1, 3, 10, 40])
def test_a_burst_drains_near_any_limit_with_few_refusals(rate, latency):
    """A minute's worth of calls arrive together, and each comes back when it is told to."""
    pace, bucket, calls, refused, now = Pace(), Bucket(rate), int(60 * rate), 0, 0.0
    due = [(n / 1_000, "arrive", 0, 0) for n in range(calls)]
    while due:
        now, step, reserved_at, sent_at = heapq.heappop(due)
        if step == "refused":
            pace.refused(reserved_at, sent_at, now)
            refused += now > 10
            heapq.heappush(due, (now + 1, "arrive", 0, 0))
        elif step == "send":
            pace.sent(now)
            if not bucket.allows(now):
                heapq.heappush(due, (now + latency, "refused", reserved_at, now))
        elif (wait := pace.reserve(now, 0.0, patience=3)) is None:
            heapq.heappush(due, (now + pace.defer(now, 0.0), "arrive", 0, 0))
        else:
            heapq.heappush(due, (now + wait, "send", now, 0))

    assert now < 100 and refused < 0.8 * calls
    assert pace.learned_gap(now + 101) == 0


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.floats(0, 2), min_size=2, max_size=50), st.floats(0.01, 5))
def test_a_stated_limit_is_never_passed_however_requests_arrive(pauses, gap):
    pace, starts = Pace(), []
    for now in itertools.accumulate(pauses):
        if (wait := pace.reserve(now, gap, patience=3)) is None:
            assert 0 < pace.defer(now, gap) <= LONGEST_DEFERRAL_SECONDS + 1e-9
        else:
            starts.append(now + wait)

    assert all(later - earlier >= gap - 1e-9 for earlier, later in itertools.pairwise(starts))
