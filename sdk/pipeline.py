"""Agents made of code: a pipeline of steps, or one function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from pydantic import ValidationError

from perdure.activities.tools.identity import innermost
from perdure.activities.tools.python import Callback, FunctionTool
from perdure.activities.tools.signatures import docs_of, problems_in
from perdure.core.definitions import Effect
from perdure.core.errors import DefinitionError
from perdure.sdk.agent import Agent


class Step:
    """One stage of a pipeline: a function of the previous stage's output, or an agent.

    Values pass between stages as JSON, and arrive as the type that the function's parameter names.

    Args:
        validate: A function of the step's input. If it returns a false value, the step fails unrun.
        rollback: Undoes the completed step if the pipeline later fails or is cancelled. It is given
            the step's output, and the step's input if it has a parameter named `input`.
        retries: Further attempts after the function, or its rollback, raises.
    """

    def __init__(
        self,
        run: Callable[..., Any] | Agent,
        *,
        name: str | None = None,
        validate: Callable[..., Any] | None = None,
        rollback: Callable[..., Any] | None = None,
        effect: Effect = "write",
        timeout_seconds: float = 120,
        retries: int = 0,
        task_queue: str | None = None,
    ) -> None:
        if not (isinstance(run, Agent) or callable(run)):
            raise DefinitionError(
                f"A Step takes a function or an agent, not {run!r}. Give its name as name=."
            )
        own_name = run.name if isinstance(run, Agent) else innermost(run).__name__
        self.name = name or ("" if own_name == "<lambda>" else own_name)
        """Empty for a lambda, which the pipeline then numbers."""
        label = self.name or "step"
        options = {"timeout_seconds": timeout_seconds, "retries": retries, "task_queue": task_queue or ""}
        self.agent = run if isinstance(run, Agent) else None
        self.function = None if isinstance(run, Agent) else _work(run, label, "messages", effect, options)
        self.validator = validate and _work(validate, f"{label}.validate", "messages", "read", options)
        self.rollback = rollback and _work(rollback, f"{label}.rollback", "input", "write", options)


@dataclass(eq=False, repr=False, kw_only=True)
class Pipeline(Agent):
    """Steps in a fixed order. On failure or cancellation, completed steps roll back in reverse."""

    steps: Sequence[Step | Agent | Callable[..., Any]] = field(default_factory=list)
    continue_on_error: bool = False
    """Go on past a failed step, with the input that it had. The run still fails, and nothing rolls back."""


@dataclass(eq=False, repr=False, kw_only=True)
class CustomAgent(Agent):
    """What `define_agent` returns."""

    function: Callback


@overload
def define_agent(run: Callable[..., Any], **options: Any) -> CustomAgent: ...
@overload
def define_agent(**options: Any) -> Callable[[Callable[..., Any]], CustomAgent]: ...
def define_agent(
    run: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    description: str | None = None,
    effect: Effect = "write",
    timeout_seconds: float = 120,
    retries: int = 0,
    task_queue: str | None = None,
    **settings: Any,
) -> CustomAgent | Callable[[Callable[..., Any]], CustomAgent]:
    """Make an agent of a function. What it returns is the answer.

    The function may take the request, `messages` (the conversation so far) and a `ToolContext`.
    `settings` are those of `Agent`, such as `guardrails` and `output_type`.
    """

    def make(function: Callable[..., Any]) -> CustomAgent:
        label = name or innermost(function).__name__
        # The run's own deadline comes first, so that running out of time is reported as such.
        options = {"timeout_seconds": timeout_seconds + 5, "retries": retries, "task_queue": task_queue or ""}
        return CustomAgent(
            label,
            description=docs_of(function)[0] if description is None else description,
            function=_work(function, label, "messages", effect, options),
            timeout_seconds=timeout_seconds,
            **settings,
        )

    return make(run) if run else make


def _work(function: Any, name: str, extra: str, effect: Effect, options: dict[str, Any]) -> Callback:
    if not callable(function):
        raise DefinitionError(f"{name!r} must be a function, not {function!r}.")
    if isinstance(function, FunctionTool):
        if function.gate:
            raise DefinitionError(
                f"{name!r} is a tool that needs approval, which only a model's call can ask for. "
                "Give the tool to an agent, and make that agent the step."
            )
        effect = "once" if function.definition.effect == "once" else effect
        function = function.function
    try:
        return Callback(function, name, extras=(extra,), effect=effect, **options)
    except ValidationError as error:
        raise DefinitionError(f"{name!r}: {problems_in(error)}") from None
