"""Read a Python function: its parameters, its docstring, and the schema that they make."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.activities.tools.executor import run_user
from perdure.activities.tools.function import Tool, ToolContext, UnboundTool
from perdure.activities.tools.python.docstrings import joined, remarks_in, split
from perdure.activities.tools.python.fingerprints import innermost, layers, namesake
from perdure.core.base import JsonObject
from perdure.core.errors import DefinitionError

UNTYPED = inspect.Parameter.empty
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_CONTEXT_TYPES = (
    *("RunContextWrapper", "RunContext", "ToolContext", "ToolRuntime", "RunnableConfig"),
    *("InjectedToolArg", "InjectedState", "InjectedStore"),
)
_FRAMEWORKS = (
    *("agents", "pydantic_ai", "langchain", "langchain_core", "langgraph", "google", "mcp", "fastmcp"),
    *("llama_index", "workflows", "strands", "agno", "semantic_kernel", "conductor", "agentspan"),
)


@dataclass(frozen=True)
class Signature:
    """A user function's parameters, and how to call it."""

    parameters: tuple[inspect.Parameter, ...]
    """The named parameters other than the context, with their annotations resolved."""
    context: str | None
    """The parameter that takes the `ToolContext`."""
    returns: Any
    is_async: bool
    is_variadic: bool
    positional: tuple[inspect.Parameter, ...]
    fixed: dict[str, Any]
    """Keywords that `functools.partial` has filled. A model neither sees nor sets them."""

    def call(self, function: Callable[..., Any], values: dict[str, Any], context: ToolContext) -> Any:
        """Call the function with values by parameter name, and with the context if it takes one."""
        values = {**values, self.context: context} if self.context else dict(values)
        return function(*[values.pop(p.name, p.default) for p in self.positional], **values)

    async def run(self, function: Callable[..., Any], values: dict[str, Any], context: ToolContext) -> Any:
        """`call`, on a thread or on the user's event loop."""
        return await run_user(lambda: self.call(function, values, context), is_async=self.is_async)


def caller_names() -> dict[str, Any]:
    """The locals of the user's calling frame, where a postponed annotation may find its class."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "perdure":
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def declared_by(function: Callable[..., Any]) -> inspect.Signature:
    """The signature, even if its annotations name things that do not exist yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def wraps_tool(function: object) -> bool:
    """Whether a decorator or a partial has been put around a tool."""
    return any(isinstance(layer, Tool | UnboundTool) for layer in list(layers(function))[1:])


def signature_of(
    function: Callable[..., Any], owner: str, names: dict[str, Any], *, may_yield: bool = False
) -> Signature:
    """Inspect a function, or raise `DefinitionError`. `names` helps to resolve postponed annotations."""
    if wraps_tool(function):
        raise DefinitionError(
            f"{owner} wraps a tool, whose approval and other settings would be skipped. "
            "Put @tool above other decorators, or wrap the tool's `.function` and make a tool of that."
        )
    inner = innermost(function)
    if not may_yield and (inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)):
        raise DefinitionError(f"{owner} is a generator. Return its whole result instead.")
    try:
        declared = declared_by(function)
    except ValueError:  # Some built-ins, such as `int`, do not say.
        declared = inspect.Signature([inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)])

    def resolved(annotation: Any) -> Any:
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        return typing.get_type_hints(holder, getattr(inner, "__globals__", {}), names, include_extras=True)[
            "it"
        ]

    partials = [layer for layer in layers(function) if isinstance(layer, functools.partial)]
    fixed = {name: value for partial in reversed(partials) for name, value in partial.keywords.items()}
    named = []
    for parameter in declared.parameters.values():
        if parameter.kind in _VARIADIC or parameter.name in fixed:
            continue
        try:
            named.append(parameter.replace(annotation=resolved(parameter.annotation)))
        except NameError as error:
            raise DefinitionError(
                f"{owner}: the type of parameter {parameter.name!r} cannot be found ({error}). "
                "Import it at run time, above the function."
            ) from None
        if foreign := _foreign_context(named[-1].annotation):
            raise DefinitionError(
                f"{owner}: parameter {parameter.name!r} is another framework's {foreign}, which the model "
                "would fill in. Make it perdure.ToolContext, and read its `context` or `services`."
            )
    try:
        returns = resolved(declared.return_annotation)
    except NameError:
        returns = UNTYPED
    context = next((p.name for p in named if _is_context(p.annotation)), None)
    return Signature(
        parameters=tuple(p for p in named if p.name != context),
        context=context,
        returns=returns,
        is_async=is_async(function),
        is_variadic=any(p.kind in _VARIADIC for p in declared.parameters.values()),
        positional=tuple(p for p in named if p.kind is p.POSITIONAL_ONLY),
        fixed=fixed,
    )


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _foreign_context(annotation: Any) -> str:
    """The name of another framework's context type in an annotation, or ""."""
    kind = typing.get_origin(annotation) or annotation
    for base in getattr(kind, "__mro__", None) or type(kind).__mro__:
        is_theirs = base.__module__.partition(".")[0] in _FRAMEWORKS
        if base is ToolContext:
            return ""
        if base.__name__ in _CONTEXT_TYPES or (is_theirs and base.__name__.endswith(("Context", "Runtime"))):
            return str(base.__name__)
    return next(filter(None, map(_foreign_context, typing.get_args(annotation))), "")


def _is_context(annotation: Any) -> bool:
    """Whether it is `ToolContext`, perhaps with its services' type, optional or annotated."""
    return any(
        (typing.get_origin(each) or each) is ToolContext
        for each in (annotation, *typing.get_args(annotation))
    )


def docs_of(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The docstring without its parameters, and their notes by name, in Google, NumPy or Sphinx style."""
    described = function if inspect.isroutine(function) else innermost(function)
    text = inspect.getdoc(described if described.__doc__ else namesake(function)) or ""
    code = getattr(innermost(function), "__code__", None)
    return split(text, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ())


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def arguments_model(
    signature: Signature, notes: dict[str, str], owner: str
) -> tuple[type[BaseModel], JsonObject]:
    """A model that validates a call's arguments, and its JSON Schema.

    Fields are numbered and aliased, so that a parameter may have any name, even `schema` or `_id`.
    """
    if signature.is_variadic:
        raise DefinitionError(f"{owner} takes *args or **kwargs. Name its parameters, or pass input_schema=.")
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(signature.parameters):
        if parameter.annotation is UNTYPED:
            raise DefinitionError(
                f"{owner}: parameter {parameter.name!r} has no type hint. "
                f"Add one, such as `{parameter.name}: str`, "
                "or pass input_schema=."
            )
        annotation = typing.Annotated[parameter.annotation, Field(alias=parameter.name)]  # type: ignore[name-defined]
        fields[f"p{index}"] = (annotation, ... if parameter.default is UNTYPED else parameter.default)
    try:
        model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_Untitled)
    except PydanticUserError as error:
        raise DefinitionError(
            f"{owner} has a parameter that a model cannot fill in as JSON ({error.message.split('. ')[0]}). "
            "Use a JSON type, a dataclass or a pydantic model; "
            "give live objects through ToolContext.services."
        ) from None
    for parameter, field in zip(signature.parameters, model.model_fields.values(), strict=True):
        if text := joined(notes.get(parameter.name), *remarks_in(parameter.annotation), field.description):
            schema["properties"].get(field.alias, {})["description"] = text
    return model, {
        key: value for key, value in schema.items() if key not in ("title", "additionalProperties")
    }


def has_validators(schema: Any) -> bool:
    """Whether validating by this pydantic core schema calls Python functions."""
    if isinstance(schema, dict):
        calls = str(schema.get("type")).startswith("function-") or schema.get("post_init")
        return bool(calls or schema.get("custom_init")) or any(map(has_validators, schema.values()))
    return isinstance(schema, list | tuple) and any(map(has_validators, schema))


def values_of(signature: Signature, arguments: BaseModel) -> dict[str, Any]:
    """The validated arguments by parameter name. A plain default is left to the function itself."""
    return {
        parameter.name: getattr(arguments, f"p{index}")
        for index, parameter in enumerate(signature.parameters)
        if f"p{index}" in arguments.model_fields_set or isinstance(parameter.default, FieldInfo)
    }
