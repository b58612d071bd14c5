"""Agents made of code: a pipeline of steps, or one function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict, TypeVar, Unpack, overload

from pydantic import ValidationError

from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.python.fingerprints import innermost
from perdure.activities.tools.python.signatures import docs_of, problems_in
from perdure.activities.tools.python.tool import Callback, FunctionTool
from perdure.core.base import JsonObject
from perdure.core.definitions import Effect
from perdure.core.errors import DefinitionError
from perdure.sdk.agents.agent import Agent
from perdure.sdk.parts.conditions import Predicate

Made = TypeVar("Made", bound=Callback)

_RUNNING = ("effect", "timeout_seconds", "retries", "task_queue")
_TEN_YEARS = 10 * 365 * 86_400


class StepOptions(TypedDict, total=False):
    effect: Effect
    timeout_seconds: float
    retries: int
    task_queue: str | None
    approval_required: bool | Callable[..., Any]
    approval_timeout_seconds: float | None


class Step:
    """One stage of a pipeline: a function of the previous stage's output, or an agent.

    Values pass between stages as JSON, and arrive as the type that the function's parameter names.

    Args:
        validate: A function of the step's input. Unless it returns a true value, the step fails unrun.
        rollback: Undoes the completed step if the pipeline later fails or is cancelled. It is given
            the step's output, and the step's input if it has a parameter named `input`.
        options: As for `tool`, and a tool that is made a step brings its own. `approval_required` may be
            a function of the step's input. Timeout, retries and queue cover `validate` and `rollback` too.
    """

    def __init__(
        self,
        run: Callable[..., Any] | Agent,
        *,
        name: str | None = None,
        validate: Callable[..., Any] | None = None,
        rollback: Callable[..., Any] | None = None,
        **options: Unpack[StepOptions],
    ) -> None:
        if not (isinstance(run, Agent) or callable(run)):
            raise DefinitionError(
                f"A Step takes a function or an agent, not {run!r}. Give its name as name=."
            )
        own_name = run.name if isinstance(run, Agent | FunctionTool) else innermost(run).__name__
        self.name = name or ("" if own_name == "<lambda>" else own_name)
        """Empty for a lambda, which the pipeline then numbers."""
        label = self.name or "step"
        if unknown := options.keys() - StepOptions.__annotations__.keys():
            known = ", ".join(("name", "validate", "rollback", *StepOptions.__annotations__))
            raise DefinitionError(f"Step {label!r} has no option {min(unknown)!r}. Its options are {known}.")
        shared = {key: value for key, value in options.items() if key in _RUNNING and key != "effect"}
        self.agent = run if isinstance(run, Agent) else None
        if self.agent and (idle := options.keys() - (shared.keys() if validate or rollback else set())):
            raise DefinitionError(
                f"Step {label!r} is an agent, so `{min(idle)}` would do nothing. "
                "Set it on the agent or its tools."
            )
        self.function = None if self.agent else _work(run, label, "messages", dict(options))
        self.validator = (
            None if validate is None else _made(Predicate, validate, f"{label}.validate", "messages", shared)
        )
        self.rollback = None if rollback is None else _work(rollback, f"{label}.rollback", "input", shared)
        if self.rollback and self.rollback.gate:
            raise DefinitionError(
                f"The rollback of step {label!r} needs approval, which an ending run cannot wait for. "
                "Give it a function that needs none."
            )


class Stage(Callback):
    """The function of a step or a custom agent. Like a tool's, its need for approval binds every run."""

    gate: Predicate | bool = False

    def check(self, args: JsonObject) -> dict[str, Any]:
        return {"own": super().check(args), "given": args}

    async def needs_approval(self, args: dict[str, Any], context: ToolContext) -> bool:
        if isinstance(self.gate, bool):
            return self.gate
        return await self.gate.run(self.gate.check(args["given"]), context)

    async def run(self, args: dict[str, Any], context: ToolContext) -> Any:
        return await super().run(args["own"], context)


@dataclass(eq=False, repr=False, kw_only=True)
class Pipeline(Agent):
    """Steps in a fixed order. On failure or cancellation, completed steps roll back in reverse."""

    steps: Sequence[Step | Agent | Callable[..., Any]] = field(default_factory=list)
    continue_on_error: bool = False
    """Go on past a failed step, with the input that it had. The run still fails, and nothing rolls back."""


@dataclass(eq=False, repr=False, kw_only=True)
class CustomAgent(Agent):
    """What `define_agent` returns."""

    function: Stage


@overload
def define_agent(run: Callable[..., Any], **options: Any) -> CustomAgent: ...
@overload
def define_agent(**options: Any) -> Callable[[Callable[..., Any]], CustomAgent]: ...
def define_agent(
    run: Callable[..., Any] | None = None, *, name: str | None = None, **options: Any
) -> CustomAgent | Callable[[Callable[..., Any]], CustomAgent]:
    """Make an agent of a function. What it returns is the answer.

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
            # The run's own deadline comes first, so that running out of time is reported as such.
            own["timeout_seconds"] = seconds + 5
        return CustomAgent(label, function=_work(function, label, "messages", own), **settings)

    return make if run is None else make(run)


def _work(function: Any, name: str, extra: str, options: dict[str, Any]) -> Stage:
    options = dict(options)
    gate = options.pop("approval_required", False)
    expiry = options.pop("approval_timeout_seconds", None)
    if isinstance(function, FunctionTool):
        if function.guardrails or callable(function.gate):
            raise DefinitionError(
                f"{name!r} is a tool with checks of a model's arguments, which a step would skip. "
                "Make its `.function` the step, with `validate` or `approval_required`."
            )
        inherited = {key: getattr(function.definition, key) for key in _RUNNING}
        options = inherited | options | ({"effect": "once"} if inherited["effect"] == "once" else {})
        gate, expiry = function.gate or gate, expiry or function.tool.approval_timeout_seconds
        function = function.function
    if not (isinstance(gate, bool) or callable(gate)):
        raise DefinitionError(f"{name!r}: `approval_required` must be True, False or a function.")
    if not (expiry is None or (isinstance(expiry, int | float) and 0 < expiry <= _TEN_YEARS)):
        raise DefinitionError(f"{name!r}: `approval_timeout_seconds` must be above 0 and under ten years.")
    stage = _made(Stage, function, name, extra, {"effect": "write", **options})
    stage.gate = gate if isinstance(gate, bool) else Predicate(gate, f"{name}.approval_required")
    approval = {"gated": gate is True, "approval_timeout_seconds": expiry}
    config = stage.definition.config | {key: value for key, value in approval.items() if value}
    stage.definition = stage.definition.replace(config=config)
    return stage


def _made(kind: type[Made], function: Any, name: str, extra: str, options: dict[str, Any]) -> Made:
    if not callable(function):
        raise DefinitionError(f"{name!r} must be a function, not {function!r}.")
    try:
        return kind(function, name, extras=(extra,), **{k: v for k, v in options.items() if v is not None})
    except ValidationError as error:
        raise DefinitionError(f"{name!r}: {problems_in(error)}") from None
