"""Count runs, model calls and tool calls, beside the metrics that Temporal's SDK serves."""

import time
from typing import Any

from temporalio import activity, worker, workflow
from temporalio.common import MetricMeter

from perdure.activities.attempts import DECLINED
from perdure.core import names
from perdure.core.activity_io import Call, ModelCall
from perdure.core.runs import RunInput, RunOutcome
from perdure.worker.telemetry.run_interceptor import RunInterceptor, error_type

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 600)
BUCKETS = {"perdure_model_call_seconds": _SECONDS, "perdure_tool_call_seconds": _SECONDS}


class Metrics(worker.Interceptor):
    """A worker interceptor that records run counts, token usage, cost and the durations of calls."""

    def __init__(self, meter: MetricMeter) -> None:
        self.runs = meter.create_counter("perdure_runs_total", "Runs that have ended")
        self.tokens = meter.create_counter("perdure_tokens_total", "Tokens that models reported")
        self.cost = meter.create_counter("perdure_cost_nanodollars_total", "Cost of the priced model calls")
        self.models = meter.create_histogram_float("perdure_model_call_seconds", "Attempts of model calls")
        self.tools = meter.create_histogram_float("perdure_tool_call_seconds", "Attempts of tool calls")

    def intercept_activity(
        self, next: worker.ActivityInboundInterceptor
    ) -> worker.ActivityInboundInterceptor:
        return _Activity(next, self)

    def workflow_interceptor_class(self, input: worker.WorkflowInterceptorClassInput) -> type[RunInterceptor]:
        runs = self.runs

        class Counted(RunInterceptor):
            def ended(self, given: RunInput, outcome: RunOutcome) -> None:
                reason = outcome.stop_reason
                labels = {"agent": outcome.agent, "status": reason.status.value, "stop_reason": reason.value}
                is_root = names.root_of(run_id := workflow.info().workflow_id) == run_id
                runs.add(1, {**labels, "root": str(is_root).lower()})

        return Counted


class _Activity(worker.ActivityInboundInterceptor):
    def __init__(self, next: worker.ActivityInboundInterceptor, metrics: Metrics) -> None:
        super().__init__(next)
        self._metrics = metrics

    async def execute_activity(self, input: worker.ExecuteActivityInput) -> Any:
        work, started = input.args[0] if input.args else None, time.monotonic()
        try:
            result = await self.next.execute_activity(input)
        except BaseException as error:
            if (kind := error_type(error)) != DECLINED:
                self._time(work, kind, started)
            raise
        if isinstance(work, ModelCall):
            self._time(work, "ok", started)
            labels, usage = {"agent": work.agent, "model": work.model.name}, result.usage
            for kind in ("input", "output", "cached", "reasoning"):
                self._metrics.tokens.add(max(0, getattr(usage, f"{kind}_tokens")), {**labels, "type": kind})
            self._metrics.cost.add(max(0, round(usage.priced_usd * 1e9)), labels)
        elif activity.info().activity_type == names.CALL_ACTIVITY and result.is_final:
            self._time(work, result.status, started)
        return result

    def _time(self, work: object, outcome: str, started: float) -> None:
        seconds = time.monotonic() - started
        if isinstance(work, ModelCall):
            labels = {"agent": work.agent, "model": work.model.name, "outcome": outcome}
            self._metrics.models.record(seconds, labels)
        elif isinstance(work, Call) and work.role in ("tool", "step"):
            labels = {"agent": work.agent, "tool": work.tool_name or work.function.name, "outcome": outcome}
            self._metrics.tools.record(seconds, labels)
