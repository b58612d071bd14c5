"""OpenTelemetry spans for runs, model calls and function calls.

A run can start and end in different processes, so its span is never held open. The span's id is derived
from the run's, so any worker can use it as a parent, and the worker that ends the run exports it.
"""

import contextvars
import functools
import hashlib
import json
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NoReturn

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from temporalio import activity, worker, workflow
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

from perdure.activities.attempts import DECLINED
from perdure.core import names
from perdure.core.activity_io import Call, CallResult, ModelCall
from perdure.core.base import tidy
from perdure.core.messages import user
from perdure.core.runs import RunInput, RunLabel, RunOutcome
from perdure.worker.telemetry import span_attributes as attributes
from perdure.worker.telemetry.run_interceptor import RunInterceptor, error_type

_W3C = TraceContextTextMapPropagator()

_run_span: contextvars.ContextVar[SpanContext | None] = contextvars.ContextVar("perdure_span", default=None)


def find_tracer(*, has_collector: bool) -> Tracer | None:
    """A tracer of the program's own provider or, if it has none, of one that exports to the collector."""
    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        exporters = tidy(os.environ.get("OTEL_TRACES_EXPORTER", "")) or "otlp"
        if not has_collector or "otlp" not in exporters:
            return None
        provider = _exporting(os.getpid())
    tracer = provider.get_tracer("perdure")
    if not isinstance(tracer, Tracer):  # OTEL_SDK_DISABLED
        return None
    if not isinstance(tracer.id_generator, _Ids):
        tracer.id_generator = _Ids(tracer.id_generator)
    return tracer


@functools.cache
def _exporting(pid: int) -> TracerProvider:
    asked = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL"
    )
    protocol = "grpc" if tidy(asked or "") == "grpc" else "http"
    exporter = import_module(
        f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter"
    ).OTLPSpanExporter()
    resource = Resource.create()
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "perdure"}))
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


class _Ids(IdGenerator):
    """Gives a run's span the ids that its calls already name as their parent."""

    def __init__(self, usual: IdGenerator) -> None:
        self._usual = usual

    def generate_span_id(self) -> int:
        return span.span_id if (span := _run_span.get()) else self._usual.generate_span_id()

    def generate_trace_id(self) -> int:
        return span.trace_id if (span := _run_span.get()) else self._usual.generate_trace_id()


class Tracing(worker.Interceptor):
    """A worker interceptor that creates spans. With `content`, they carry prompts, arguments and results."""

    def __init__(self, tracer: Tracer, *, content: bool) -> None:
        self.tracer, self.content = tracer, content

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Activity(next, self)

    def workflow_interceptor_class(self, input: worker.WorkflowInterceptorClassInput) -> type[RunInterceptor]:
        return type("TracedRun", (_Run,), {"tracing": self})


def _carried(headers: Mapping[str, Payload]) -> dict[str, str]:
    """The trace context in a workflow's or an activity's headers. Empty if it is absent or malformed."""
    payload = headers.get(names.TRACE_HEADER) or headers.get(names.CALLER_TRACE_HEADER)
    try:
        carrier = json.loads(payload.data) if payload else {}
        return {name: value for name, value in carrier.items() if type(value) is str}
    except (ValueError, AttributeError):
        return {}


class _Run(RunInterceptor):
    """Derives a run's span context when its workflow starts, and exports the span when the run ends."""

    tracing: Tracing
    below: Mapping[str, Payload] = {}
    """Headers for activities and children."""
    after: Mapping[str, Payload] = {}
    """Headers for the same run once it has continued as new."""

    def init(self, outbound: worker.WorkflowOutboundInterceptor) -> None:
        self.next.init(_Commands(outbound, self))

    async def execute_workflow(self, input: worker.ExecuteWorkflowInput) -> Any:
        if workflow.info().workflow_type == names.RUN_WORKFLOW:
            self._begin(input.args[0], _carried(input.headers))
        return await super().execute_workflow(input)

    def _begin(self, given: RunInput, carried: dict[str, str]) -> None:
        info = workflow.info()
        self._name, self._parent = f"invoke_agent {given.agent.name}", _W3C.extract(carried, Context())
        started = carried.get("started", "")
        self._started = (
            int(started) if started.isdecimal() else int(info.workflow_start_time.timestamp() * 1e9)
        )
        parent = trace.get_current_span(self._parent).get_span_context()
        own = hashlib.sha256(info.first_execution_run_id.encode()).digest()
        trace_id = parent.trace_id if parent.is_valid else int.from_bytes(own[:16])
        sampled = self.tracing.tracer.sampler.should_sample(self._parent, trace_id, self._name)
        flags = TraceFlags(
            TraceFlags.SAMPLED if sampled.decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT
        )
        self._span = SpanContext(trace_id, int.from_bytes(own[16:24]), False, flags, sampled.trace_state)
        below: dict[str, str] = {}
        _W3C.inject(below, trace.set_span_in_context(NonRecordingSpan(self._span), Context()))
        self.below = {names.TRACE_HEADER: PayloadConverter.default.to_payload(below)}
        after = {name: carried[name] for name in _W3C.fields & carried.keys()} | {
            "started": str(self._started)
        }
        self.after = {names.TRACE_HEADER: PayloadConverter.default.to_payload(after)}

    def ended(self, given: RunInput, outcome: RunOutcome) -> None:
        content = self.tracing.content
        if content and given.progress:  # The prompt is in the payload store, and the label has its beginning.
            label = workflow.memo_value(names.LABEL_MEMO, RunLabel(agent=""), type_hint=RunLabel)
            given = given.replace(prompt=(user(label.prompt),) if label.prompt else ())
        token = _run_span.set(self._span)
        try:
            span = self.tracing.tracer.start_span(
                self._name,
                self._parent,
                attributes=attributes.of_run(given, outcome, content=content),
                start_time=self._started,
            )
        finally:
            _run_span.reset(token)
        if not outcome.is_success:
            _fail(span, outcome.stop_reason.value, outcome.error if content else "")
        span.end()


class _Commands(worker.WorkflowOutboundInterceptor):
    """Adds the run's trace context to the headers of activities, children and continue-as-new."""

    def __init__(self, next: worker.WorkflowOutboundInterceptor, run: _Run) -> None:
        super().__init__(next)
        self._run = run

    def start_activity(self, input: worker.StartActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = {**input.headers, **self._run.below}
        return self.next.start_activity(input)

    def start_local_activity(self, input: worker.StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        input.headers = {**input.headers, **self._run.below}
        return self.next.start_local_activity(input)

    async def start_child_workflow(
        self, input: worker.StartChildWorkflowInput
    ) -> workflow.ChildWorkflowHandle[Any, Any]:
        input.headers = {**input.headers, **self._run.below}
        return await self.next.start_child_workflow(input)

    def continue_as_new(self, input: worker.ContinueAsNewInput) -> NoReturn:
        input.headers = {**input.headers, **self._run.after}
        self.next.continue_as_new(input)


class _Activity(worker.ActivityInboundInterceptor):
    """Wraps each call in a span. If an attempt ran nothing, its span is not ended, so it is not exported."""

    def __init__(self, next: worker.ActivityInboundInterceptor, tracing: Tracing) -> None:
        super().__init__(next)
        self._tracing = tracing

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        work, content = input.args[0] if input.args else None, self._tracing.content
        if not (span := self._start(work, input.headers)):
            return await self.next.execute_activity(input)
        try:
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                result = await self.next.execute_activity(input)
        except BaseException as error:
            if (kind := error_type(error)) != DECLINED:
                _fail(span, kind, str(error) if content else "")
                span.end()
            raise
        if isinstance(work, ModelCall):
            span.set_attributes(attributes.of_reply(work, result, content=content))
            span.end()
        elif isinstance(work, Call):
            self._finish(span, work, result)
        return result

    def _start(self, work: object, headers: Mapping[str, Payload]) -> Span | None:
        content, info = self._tracing.content, activity.info()
        if isinstance(work, ModelCall):
            found, kind = attributes.of_model_call(work, content=content), SpanKind.CLIENT
            name = f"chat {found['gen_ai.request.model']}"
        elif isinstance(work, Call) and (work.role == "tool" or work.function.kind != "builtin"):
            found, kind = attributes.of_call(work, content=content), SpanKind.INTERNAL
            name = f"{found.get('gen_ai.operation.name', work.role)} {work.tool_name or work.function.name}"
        else:
            return None
        found |= {"perdure.run_id": info.workflow_id or "", "perdure.attempt": info.attempt}
        return self._tracing.tracer.start_span(name, _W3C.extract(_carried(headers), Context()), kind, found)

    def _finish(self, span: Span, call: Call, outcome: CallResult) -> None:
        content = self._tracing.content
        if outcome.is_final:
            span.set_attributes(attributes.of_result(call, outcome, content=content))
            if outcome.status != "ok":
                kind = "tool_error" if outcome.status == "error" else "outcome_unknown"
                _fail(span, kind, outcome.value.text if content else "")
            span.end()


def _fail(span: Span, kind: str, description: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR, attributes.text(description) or None)
