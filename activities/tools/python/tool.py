"""Python functions as things a worker can run: tools, and callbacks that take one value."""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_json

from perdure.activities.tools.executor import run_user
from perdure.activities.tools.function import Function, InvalidArguments, Tool, ToolContext, UnboundTool
from perdure.activities.tools.python.fingerprints import namesake, origin_of, variant_of
from perdure.activities.tools.python.signatures import (
    UNTYPED,
    arguments_model,
    caller_names,
    docs_of,
    false_numbers,
    has_validators,
    problems_in,
    signature_of,
    values_of,
)
from perdure.activities.tools.schemas import schema_checker
from perdure.core.base import JsonObject
from perdure.core.definitions import Effect, FunctionDef, ToolDef
from perdure.core.errors import DefinitionError

P = ParamSpec("P")
R = TypeVar("R")

_ALL_ARGUMENTS = ("args", "arguments", "_")
"""Names under which an approval function takes all of a call's arguments as one dict."""


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` returns. It can still be called as the plain function."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        input_schema: JsonObject | None = None,
        approval_required: bool | Callable[..., Any] = False,
        approval_timeout_seconds: float | None = None,
        timeout_seconds: float = 120,
        effect: Effect = "write",
        retries: int = 0,
        task_queue: str | None = None,
        guardrails: Sequence[Any] = (),
        max_calls: int | None = None,
        formerly: str | Sequence[str] = (),
        doc: str | None = None,
    ) -> None:
        self.function = function
        self.name = name or namesake(function).__name__
        self.guardrails = guardrails
        self.formerly = (formerly,) if isinstance(formerly, str) else tuple(formerly)
        self.__doc__, self.__name__, self.__wrapped__ = function.__doc__, self.name, function
        owner = f"Tool {self.name!r}"
        if effect not in ("read", "write", "once"):
            raise DefinitionError(f'{owner}: `effect` must be "read", "write" or "once", not {effect!r}.')
        if not (isinstance(approval_required, bool) or callable(approval_required)):
            raise DefinitionError(f"{owner}: `approval_required` must be True, False or a function.")
        names = caller_names()
        self.signature = signature_of(function, owner, names)
        self.gate = approval_required
        self._gate_signature = signature_of(self.gate, owner, names) if callable(self.gate) else None
        prose, notes = docs_of(function)
        if input_schema is None:
            self._model, input_schema = arguments_model(self.signature, notes, owner)
            self._problems = None
            self.has_validators = has_validators(self._model.__pydantic_core_schema__)
        else:
            self._problems = schema_checker(input_schema, f"{owner}: `input_schema`")
        try:
            self.definition = FunctionDef(
                name=self.name,
                origin=origin_of(function),
                variant=variant_of(function),
                effect=effect,
                timeout_seconds=timeout_seconds,
                retries=retries,
                task_queue=task_queue or "",
            )
            self.tool = ToolDef(
                name=self.name,
                description="\n\n".join(filter(None, [prose if description is None else description, doc])),
                input_schema=input_schema,
                function=self.definition,
                approval_required=approval_required is True,
                approval_timeout_seconds=approval_timeout_seconds,
                max_calls=max_calls,
            )
        except ValidationError as error:
            raise DefinitionError(f"{owner}: {problems_in(error)}") from None
        self._check_gate(owner)

    def _check_gate(self, owner: str) -> None:
        """Refuse a misspelt parameter, which would leave every call unapproved or none."""
        if not self._gate_signature:
            return
        own = [parameter.name for parameter in self.signature.parameters]
        known = dict.fromkeys((*own, *self._declared, *self.signature.fixed))
        taken = self._gate_signature.parameters
        strays = [p for p in taken if p.name not in (*known, *_ALL_ARGUMENTS)]
        if wrong := [p.name for p in strays if p.default is UNTYPED or p is taken[0]]:
            raise DefinitionError(
                f"{owner}: `approval_required` takes {wrong[0]!r}, which is not one of the tool's parameters "
                f"({', '.join(known)}). Use their names, or `args` for a dict of them all."
            )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def check(self, args: JsonObject) -> dict[str, Any]:
        if self._problems is None:
            # `note: str = None` shows the model a default of null, which it may send back.
            unset = [p.name for p in self.signature.parameters if p.default is None]
            args = {name: value for name, value in args.items() if value is not None or name not in unset}
            try:
                arguments = self._model.model_validate_json(to_json(args))
            except ValidationError as error:
                raise InvalidArguments(problems_in(error)) from None
            for problem in false_numbers(args, arguments):
                raise InvalidArguments(problem)
            return values_of(self.signature, arguments)
        if problems := self._problems(args):
            raise InvalidArguments(problems)
        names = [parameter.name for parameter in self.signature.parameters]
        if self._takes_all and self._takes_all not in args:
            return {self._takes_all: args}
        is_closed = not self.signature.is_variadic
        if extra := [n for n in args if n in self.signature.fixed or (is_closed and n not in names)]:
            raise InvalidArguments(f"there is no parameter {extra[0][:100]!r}")
        return args

    @property
    def _takes_all(self) -> str:
        """The name of a lone parameter that a raw schema does not mention. It gets all the arguments."""
        names = [parameter.name for parameter in self.signature.parameters]
        is_lone = self._problems and len(names) == 1 and not self.signature.is_variadic
        return names[0] if is_lone and names[0] not in self._declared else ""

    @property
    def _declared(self) -> JsonObject:
        properties: JsonObject = self.tool.input_schema.get("properties", {})
        return properties

    async def needs_approval(self, args: dict[str, Any], context: ToolContext) -> bool:
        gate, signature = self.gate, self._gate_signature
        if not (callable(gate) and signature):
            return bool(gate)
        defaults = {p.name: p.default for p in self.signature.parameters if p.default is not UNTYPED}
        whole = args.get(self._takes_all)
        known = {**defaults, **self.signature.fixed, **args, **(whole if isinstance(whole, dict) else {})}
        offered = {**{name: known for name in _ALL_ARGUMENTS if name not in self._declared}, **known}
        values = {p.name: offered[p.name] for p in signature.parameters if p.name in offered}
        values |= known if signature.is_variadic else {}
        return bool(
            await run_user(lambda: signature.call(gate, values, context), is_async=signature.is_async)
        )

    async def run(self, args: dict[str, Any], context: ToolContext) -> Any:
        signature = self.signature
        result = await run_user(
            lambda: _drawn(signature.call(self.function, args, context)), is_async=signature.is_async
        )
        if isinstance(result, Iterator):
            return await run_user(lambda: _drawn(result), is_async=False)
        return result


def _drawn(result: Any) -> Any:
    """A lazy result, such as a cursor, does its work as it is read: on the tool's thread and in its time."""
    return list(result) if isinstance(result, Iterator) else result


class MethodTool(UnboundTool, Generic[P, R]):
    """`@tool` on a method. It becomes a `FunctionTool` when it is read from an instance."""

    def __init__(self, method: Callable[Concatenate[Any, P], R], options: dict[str, Any]) -> None:
        self._method, self._options = method, options
        self._attribute, self.__wrapped__ = "", method

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = name

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None and not isinstance(self._method, classmethod | staticmethod):
            return self
        bound = FunctionTool(self._method.__get__(instance, owner), **self._options)
        # One tool per instance, so that what it captured is fingerprinted once.
        getattr(instance, "__dict__", {})[self._attribute] = bound
        return bound


class Callback(Function):
    """A function that the engine calls: instructions, a guardrail, a router, a step or a condition.

    Its first parameter takes the value. A parameter named after another of the call's arguments,
    such as `messages`, takes that one. Values are converted to the annotated types.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, *, extras: Sequence[str] = (), **options: Any
    ) -> None:
        self.function = function
        self._signature = signature_of(function, repr(name), caller_names())
        names = [parameter.name for parameter in self._signature.parameters]
        rest = [parameter for parameter in self._signature.parameters if parameter.name not in extras]
        if len(rest) > 1 and (unfilled := next((p for p in rest[1:] if p.default is UNTYPED), None)):
            raise DefinitionError(
                f"{name!r} has a parameter {unfilled.name!r} that nothing would fill. It may take one value, "
                f"a ToolContext{''.join(f', `{extra}`' for extra in extras)}, and parameters with defaults."
            )
        self._sources = {**{n: n for n in names if n in extras}, **{p.name: "value" for p in rest[:1]}}
        wants = ["context"] * bool(self._signature.context) + ["messages"] * (
            "messages" in self._sources.values()
        )
        self.definition = FunctionDef(
            name=name,
            origin=origin_of(function),
            variant=variant_of(function),
            config={"wants": wants} if wants else {},
            **{"effect": "read", **options},
        )

    @functools.cached_property
    def _adapters(self) -> dict[str, TypeAdapter[Any]]:
        try:
            return {
                parameter.name: TypeAdapter(parameter.annotation)
                for parameter in self._signature.parameters
                if self._sources.get(parameter.name, "messages") != "messages"
                and parameter.annotation is not UNTYPED
            }
        except PydanticUserError as error:
            raise InvalidArguments(f"a parameter's type cannot be read from JSON ({error.message})") from None

    def typed(self, returned: Any) -> Any:
        """What the function returned, read back from JSON as its annotated type where that fits."""
        if self._signature.returns is UNTYPED:
            return returned
        try:
            return TypeAdapter(self._signature.returns).validate_json(json.dumps(returned))
        except (PydanticUserError, ValidationError):
            return returned

    def check(self, args: JsonObject) -> dict[str, Any]:
        values = {name: args[source] for name, source in self._sources.items() if source in args}
        return {
            name: _converted(self._adapters[name], v) if name in self._adapters else v
            for name, v in values.items()
        }

    async def run(self, args: dict[str, Any], context: ToolContext) -> Any:
        signature = self._signature
        # Instructions are given no value, so a lone parameter there can only want the context.
        args = {**{p.name: context for p in signature.parameters[:1] if p.default is UNTYPED}, **args}
        return await run_user(
            lambda: signature.call(self.function, args, context), is_async=signature.is_async
        )


def _converted(adapter: TypeAdapter[Any], value: Any) -> Any:
    """The value as the annotated type. Text may also be that type's JSON, as a prompt or an answer is."""
    try:
        return adapter.validate_json(json.dumps(value))
    except ValidationError as error:
        problem = problems_in(error)
    try:
        if isinstance(value, str):
            return adapter.validate_json(value)
    except ValidationError as error:
        problem = problem if error.errors()[0]["type"] == "json_invalid" else problems_in(error)
    raise InvalidArguments(problem)
