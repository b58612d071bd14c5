"""Agents made of code: a pipeline of steps, or one function."""

from collections.abc import Callable
from typing import Any, overload

from perdure.activities.tools.python.fingerprints import innermost
from perdure.activities.tools.python.signatures import docs_of
from perdure.core.errors import DefinitionError
from perdure.sdk.agents.agent import Agent
from perdure.sdk.parts.steps import CodeAgent, StepOptions, step_function


class Pipeline(CodeAgent, Agent[Any]):
    """An agent that runs `steps` in order, passing each step's output to the next.

    On failure or cancellation, completed steps roll back in reverse order.
    """


class CustomAgent(CodeAgent, Agent[Any]):
    """An agent that consists of one function. Create it with `define_agent`."""


@overload
def define_agent(run: Callable[..., Any], **options: Any) -> CustomAgent: ...
@overload
def define_agent(**options: Any) -> Callable[[Callable[..., Any]], CustomAgent]: ...
def define_agent(
    run: Callable[..., Any] | None = None, *, name: str | None = None, **options: Any
) -> CustomAgent | Callable[[Callable[..., Any]], CustomAgent]:
    """Turn a function into an agent, whose answer is the function's return value.

    The function may take the request, `messages` (the conversation so far) and a `ToolContext`.
    `options` are those of `Step`, such as `approval_required`, and of `Agent`, such as `guardrails`.
    `timeout_seconds` limits the whole run, as for any agent. Without it, the function gets 120 s.
    """

    def make(function: Callable[..., Any]) -> CustomAgent:
        if not callable(function):
            raise DefinitionError(f"define_agent takes a function, not {function!r}. Give a name as name=.")
        label = name or innermost(function).__name__
        if options.get("termination"):
            raise DefinitionError(f"Agent {label!r} is one function, with no turns for `termination` to end.")
        settings = {"description": docs_of(function)[0], **options}
        own = {key: settings.pop(key) for key in StepOptions.__annotations__ if key in settings}
        if (seconds := own.pop("timeout_seconds", None)) is not None:
            settings["timeout_seconds"] = seconds
        if isinstance(seconds, int | float):
            # The run's deadline must expire first, so that it ends as a timeout and not as an error.
            own["timeout_seconds"] = seconds + 5
        return CustomAgent(label, function=step_function(function, label, "messages", own), **settings)

    return make if run is None else make(run)
