"""Set up traces, metrics and logs. A feature that is off adds no interceptor and imports nothing."""

import logging
import os
import sys
from typing import Any

from temporalio import activity, client, worker
from temporalio.converter import PayloadConverter
from temporalio.runtime import Runtime

from perdure.activities.attempts import logger
from perdure.core import names
from perdure.core.base import tidy
from perdure.core.errors import how_to_install
from perdure.worker.settings import Settings


class RunIdFilter(logging.Filter):
    """A logging filter that sets each record's `run_id` to the run whose function logged it, or `-`.

    Add it to a handler, and put `%(run_id)s` in that handler's format.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        """Set `record.run_id` unless it is already set. No record is dropped."""
        if not hasattr(record, "run_id"):
            own = activity.info().workflow_id if activity.in_activity() else None
            record.run_id = own or getattr(record, "temporal_workflow", {}).get("workflow_id") or "-"
        return True


def interceptors(settings: Settings, runtime: Runtime) -> list[worker.Interceptor]:
    """The worker interceptors for whichever of metrics and tracing are enabled."""
    found: list[worker.Interceptor] = []
    if settings.metrics_address:
        from perdure.worker.telemetry.metrics import Metrics

        found.append(Metrics(runtime.metric_meter))
    has_collector = any(
        tidy(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")) for name in ("ENDPOINT", "TRACES_ENDPOINT")
    )
    if has_collector or "opentelemetry.sdk.trace" in sys.modules:
        try:
            from perdure.worker.telemetry.tracing import Tracing, find_tracer

            if tracer := find_tracer(has_collector=has_collector):
                found.append(Tracing(tracer, content=settings.trace_content))
        except ImportError as error:
            logger.warning("No traces are sent: %s. %s", error, how_to_install("otel"))
    return found


class CallerTrace(client.Interceptor):
    """Makes a run part of the trace in which it was started. Baggage stays out of history."""

    def intercept_client(self, next: client.OutboundInterceptor) -> client.OutboundInterceptor:
        return _Starter(next)


class _Starter(client.OutboundInterceptor):
    async def start_workflow(self, input: client.StartWorkflowInput) -> client.WorkflowHandle[Any, Any]:
        if "opentelemetry.trace" in sys.modules and input.workflow == names.RUN_WORKFLOW:
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            carrier: dict[str, str] = {}
            TraceContextTextMapPropagator().inject(carrier)
            if carrier:
                input.headers = {
                    names.CALLER_TRACE_HEADER: PayloadConverter.default.to_payload(carrier),
                    **input.headers,
                }
        return await self.next.start_workflow(input)
