import json
import logging
import re
import socket
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from perdure import Agent, AgentRuntime, RegexGuardrail, RunIdFilter, tool
from perdure.testing import calls, fails, replay, says, scripted
from support.processes import eventually, pending


@pytest.fixture
def provider(monkeypatch, perdure_env):
    """The global provider can be set only once, and would trace every later test."""
    provider = TracerProvider()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return provider


@pytest.fixture
def spans(provider):
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    return exporter.get_finished_spans


def tree(spans, parent=None):
    below = sorted(
        (s for s in spans if (s.parent and s.parent.span_id) == parent), key=lambda s: s.start_time
    )
    return [
        (span.name, inner) if (inner := tree(spans, span.context.span_id)) else span.name for span in below
    ]


def exported(spans):
    return json.dumps([span.to_json() for span in spans])


def test_a_team_is_one_trace_through_a_restart_and_continue_as_new_with_nothing_doubled(
    provider, spans, shop
):
    member = shop.agent(approval=True)
    desk = Agent("desk", scripted(calls("transfer_to_support"), "Goodbye."), agents=[member])
    options = {"task_queue": "traced", "history_events": 10, "drain_seconds": 1}
    with AgentRuntime(**options) as first, provider.get_tracer("app").start_as_current_span("request"):
        run = first.start(desk, "Refund A7", session_id="ada@example.com")
        pending(run)
    with AgentRuntime(desk, **options) as second:
        run = second.handle(run.workflow_id)
        run.approve()
        run.wait()
        assert replay(run.history()) > 2

    chat = "chat model"
    inner = ("invoke_agent support", [chat, "execute_tool find_order", chat, "execute_tool refund", chat])
    assert tree(spans()) == [("request", [("invoke_agent desk", [chat, inner, chat])])]
    assert len(spans()) == 10
    assert len({span.context.trace_id for span in spans()}) == 1
    by_name = {span.name: span for span in spans()}
    root = by_name["invoke_agent desk"]
    assert root.start_time <= min(span.start_time for span in spans() if span.name == chat)
    assert root.attributes["gen_ai.usage.input_tokens"] == 50
    assert root.attributes["perdure.run_id"] == run.workflow_id
    assert by_name[chat].attributes["gen_ai.provider.name"] == "scripted"
    assert by_name["execute_tool refund"].attributes["gen_ai.tool.name"] == "refund"
    assert re.findall("A7\\W|mugs|Goodbye|Refunded|Help|ada@", exported(spans())) == []


def test_failures_retries_and_a_tools_own_spans_are_filed_with_no_text(provider, spans, runtime):
    @tool(effect="read")
    def look_up() -> str:
        with provider.get_tracer("app").start_as_current_span("query"):
            time.sleep(0.7)  # Too slow for a local activity, so a regular one finishes the call.
        raise ValueError("private detail")

    model = scripted(fails(500), calls("look_up"), fails(401, message="private detail"))
    runtime.run(Agent("finder", model, tools=[look_up]), "Go")

    chat = "chat model"
    assert tree(spans()) == [("invoke_agent finder", [chat, chat, ("execute_tool look_up", ["query"]), chat])]
    errors = [span.attributes["error.type"] for span in spans() if not span.status.is_ok]
    assert errors == ["unavailable", "tool_error", "authentication", "authentication"]
    assert "private" not in exported(spans())


def test_a_span_names_the_providers_response(spans, runtime, model_server):
    runtime.run(Agent("greeter", "openai/gpt-4o"), "Hi")
    [chat] = [span.attributes for span in spans() if span.name.startswith("chat")]
    assert (chat["gen_ai.response.model"], chat["gen_ai.response.id"]) == ("gpt-4o", "scripted-0")


def test_a_cancelled_run_has_its_span(spans, runtime, shop):
    run = runtime.start(shop.agent(approval=True), "Refund A7")
    pending(run)
    run.cancel()
    run.wait()
    assert spans()[-1].attributes["perdure.stop_reason"] == "cancelled"


def test_content_is_there_when_asked_for_except_what_a_guardrail_blocked(spans, shop):
    with AgentRuntime(task_queue="traced-content", trace_content=True) as runtime:
        runtime.run(shop.agent(), "Refund A7")
        by_name = {span.name: span.attributes for span in spans()}
        rail = RegexGuardrail("hunter2", on_fail="retry")
        runtime.run(Agent("leaky", scripted("It is hunter2", "No."), guardrails=[rail]), "Password?")

    assert json.loads(by_name["execute_tool refund"]["gen_ai.tool.call.arguments"]) == {
        "order_id": "A7",
        "cents": 500,
    }
    assert by_name["execute_tool refund"]["gen_ai.tool.call.result"] == "Paid 500."
    assert json.loads(by_name["invoke_agent support"]["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "Refund A7"}]}
    ]
    assert "Refunded." in by_name["chat model"]["gen_ai.output.messages"]
    assert "hunter2" not in exported(spans())


def test_sampling_keeps_or_drops_a_trace_whole(provider, spans, runtime, shop):
    provider.sampler = sampling.ParentBased(sampling.TraceIdRatioBased(0.5))
    agent, sizes = shop.agent(), set()
    while sizes != {0, 6}:
        before = len(spans())
        runtime.run(agent, "Refund A7")
        sizes.add(len(spans()) - before)
        assert sizes <= {0, 6}


def test_with_everything_off_a_history_has_no_headers(runtime, shop):
    run = runtime.handle(runtime.run(shop.agent(), "Refund A7").workflow_id)
    assert "perdure-trace" not in run.history().to_json()


def test_a_worker_exports_to_a_collector_and_serves_metrics_by_settings_alone(processes, monkeypatch):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            )
            self.send_response(200)
            self.end_headers()

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    monkeypatch.setenv("PERDURE_METRICS_ADDRESS", str(port))
    processes.write(
        "metered.py",
        """
        from perdure.testing import calls, says, scripted
        from support.shop import Shop

        model = scripted(calls("refund", order_id="A7", cents=5), says("Done.", cost_usd=0.002))
        agent = Shop().agent("metered", model=model)
        """,
    )
    with HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{collector.server_port}"
        worker = processes.worker("metered", "agent", OTEL_EXPORTER_OTLP_ENDPOINT=endpoint)
        with AgentRuntime(worker=False) as client:  # It shares the setting, and must not take the port.
            eventually(
                lambda: any(entry.definition.name == "metered" for entry in client.agents()), every=0.3
            )
            assert client.run("metered", "Refund A7").is_success
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            lines = page.read().decode().splitlines()
        worker.signal()
        assert worker.wait() == 0
        collector.shutdown()

    def value(name, *labels):
        [line] = [
            line for line in lines if line.startswith(name + "{") and all(part in line for part in labels)
        ]
        return float(line.rpartition(" ")[2])

    assert value("perdure_runs_total", 'agent="metered"', 'stop_reason="end_turn"', 'root="true"') == 1
    assert value("perdure_tokens_total", 'type="input"') == 20
    assert value("perdure_cost_nanodollars_total") == 2_000_000
    assert value("perdure_model_call_seconds_bucket", 'outcome="ok"', 'le="600"') == 2
    assert value("perdure_tool_call_seconds_count", 'tool="refund"') == 1
    assert any(line.startswith("temporal_activity_schedule_to_start_latency") for line in lines)
    sent = [
        s.name
        for batch in received
        for r in batch.resource_spans
        for scope in r.scope_spans
        for s in scope.spans
    ]
    assert sorted(sent) == ["chat model", "chat model", "execute_tool refund", "invoke_agent metered"]


def test_what_a_tool_logs_carries_its_run_id(runtime, caplog):
    log = logging.getLogger("shop")

    @tool(effect="read")
    def plain() -> str:
        log.warning("in a thread")
        return ""

    async def awaited() -> str:
        log.warning("on the loop")
        return ""

    caplog.handler.addFilter(tagged := RunIdFilter())
    run_id = runtime.run(
        Agent("logger", scripted(calls("plain"), calls("awaited"), says("Hi")), tools=[plain, awaited]), "Go"
    ).workflow_id
    log.warning("outside")
    caplog.handler.removeFilter(tagged)
    assert [record.run_id for record in caplog.records if record.name == "shop"] == [run_id, run_id, "-"]
