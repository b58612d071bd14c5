"""Read a Python function: its parameters, its docstring, and the schema that they make."""

import functools
import inspect
import operator
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from numbers import Number
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from perdure.activities.tools.function import ToolContext
from perdure.activities.tools.identity import innermost
from perdure.core.base import Json, JsonObject
from perdure.core.errors import DefinitionError

UNTYPED = inspect.Parameter.empty
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    parameters: tuple[inspect.Parameter, ...]
    """The named parameters other than the context, with their annotations resolved."""
    context: str | None
    """The parameter that takes the `ToolContext`."""
    returns: Any
    is_async: bool
    is_variadic: bool
    positional: tuple[inspect.Parameter, ...]

    def call(self, function: Callable[..., Any], values: dict[str, Any], context: ToolContext) -> Any:
        values = {**values, self.context: context} if self.context else dict(values)
        return function(*[values.pop(p.name, p.default) for p in self.positional], **values)


def caller_names() -> dict[str, Any]:
    """The locals of the user's calling frame, where a postponed annotation may find its class."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "perdure":
        frame = frame.f_back
    return dict(frame.f_locals) if frame else {}


def signature_of(function: Callable[..., Any], owner: str, names: dict[str, Any]) -> Signature:
    inner = innermost(function)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise DefinitionError(f"{owner} is a generator. Return its whole result instead.")
    try:
        declared = inspect.signature(function)
    except ValueError:  # Some built-ins, such as `int`, do not say.
        declared = inspect.Signature([inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)])

    def resolved(annotation: Any) -> Any:
        holder = type("Holder", (), {"__annotations__": {"it": annotation}})
        return typing.get_type_hints(holder, getattr(inner, "__globals__", {}), names, include_extras=True)[
            "it"
        ]

    named = []
    for parameter in declared.parameters.values():
        try:
            named += (
                []
                if parameter.kind in _VARIADIC
                else [parameter.replace(annotation=resolved(parameter.annotation))]
            )
        except NameError as error:
            raise DefinitionError(
                f"{owner}: the type of parameter {parameter.name!r} cannot be found ({error}). "
                "Import it at run time, above the function."
            ) from None
    try:
        returns = resolved(declared.return_annotation)
    except NameError:
        returns = UNTYPED
    context = next(
        (p.name for p in named if ToolContext in (p.annotation, *typing.get_args(p.annotation))), None
    )
    return Signature(
        parameters=tuple(p for p in named if p.name != context),
        context=context,
        returns=returns,
        is_async=inspect.iscoroutinefunction(function)
        or inspect.iscoroutinefunction(type(function).__call__),
        is_variadic=len(named) < len(declared.parameters),
        positional=tuple(p for p in named if p.kind is p.POSITIONAL_ONLY),
    )


def docs_of(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The docstring's prose and its notes on parameters, in Google, NumPy or Sphinx style."""
    text = inspect.getdoc(function if inspect.isroutine(function) else innermost(function)) or ""
    if "\n" not in text:
        return text, {}
    import griffe

    styles: tuple[griffe.DocstringStyle, ...] = ("google", "numpy", "sphinx")
    sections = max((griffe.Docstring(text).parse(style, warnings=False) for style in styles), key=len)
    prose = "\n\n".join(s.value for s in sections if isinstance(s, griffe.DocstringSectionText))
    listed = (p for s in sections if isinstance(s, griffe.DocstringSectionParameters) for p in s.value)
    notes = {parameter.name: parameter.description for parameter in listed}
    return (prose.strip(), notes) if notes else (text, {})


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
        note: dict[str, Any] = {"description": notes[parameter.name]} if parameter.name in notes else {}
        annotation = typing.Annotated[parameter.annotation, Field(alias=parameter.name, **note)]  # type: ignore[name-defined]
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
    return model, {
        key: value for key, value in schema.items() if key not in ("title", "additionalProperties")
    }


def values_of(signature: Signature, arguments: BaseModel) -> dict[str, Any]:
    """The validated arguments by parameter name. A plain default is left to the function itself."""
    return {
        parameter.name: getattr(arguments, f"p{index}")
        for index, parameter in enumerate(signature.parameters)
        if f"p{index}" in arguments.model_fields_set or isinstance(parameter.default, FieldInfo)
    }


def flags_read_as_numbers(given: JsonObject, arguments: BaseModel) -> Iterator[str]:
    """Where validation took `true` for 1. It may take "5" for 5, which is what the model meant."""
    if paths := list(_flags(given, ())):
        read = arguments.model_dump(by_alias=True, warnings=False)
        for path in paths:
            with suppress(LookupError, TypeError):
                value = functools.reduce(operator.getitem, path, read)
                if isinstance(value, Number) and not isinstance(value, bool):
                    yield ".".join(map(str, path))


def _flags(value: Json, path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    if isinstance(value, bool):
        yield path
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flags(item, (*path, key))


def problems_in(error: ValidationError) -> str:
    found = error.errors(include_url=False)
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in found[:10])
