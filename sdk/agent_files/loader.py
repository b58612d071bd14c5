"""Agents from YAML and JSON files.

A file holds no code, command or address. It can only name tools that a worker already has,
and each keeps the approval and effect settings that its author gave it.
"""

import functools
import operator
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from perdure.activities.tools.function import Tool, Toolset
from perdure.core import limits
from perdure.core.definitions import ToolDef
from perdure.core.errors import DefinitionError
from perdure.sdk.agent_files import schema as fields
from perdure.sdk.agent_files.parser import read_document
from perdure.sdk.agent_files.schema import FieldError
from perdure.sdk.agents.agent import Agent
from perdure.sdk.compiler import compile_agent
from perdure.sdk.parts import conditions
from perdure.sdk.parts.base import AgentTool
from perdure.sdk.parts.guardrails import Guardrail, ModelGuardrail, RegexGuardrail
from perdure.sdk.parts.tools import ask_person

SUFFIXES = (".yaml", ".yml", ".json")


def load_agent(path: str | os.PathLike[str], tools: Iterable[Any] = ()) -> Agent[Any]:
    """Load and validate an agent from a YAML or JSON file.

    An invalid file raises `DefinitionError`, which names the file and the field.

    Args:
        tools: Where to look first for the tools that the file names: tools, functions, agents that hold
            them, or modules of those. Any other name is looked up among the tools that workers serve, when
            the agent runs.
    """
    return _Files(tools).load(Path(os.path.expanduser(path)))


class _Files:
    """Loads one agent file and the files that it includes, each only once."""

    def __init__(self, tools: Iterable[Any]) -> None:
        self._offered = list(_offers([tools] if isinstance(tools, ModuleType) else list(tools), "", set()))
        self._loaded: dict[str, Agent[Any]] = {}
        self._open: list[Path] = []

    def load(self, path: Path) -> Agent[Any]:
        if (real := os.path.realpath(path)) in self._loaded:
            return self._loaded[real]
        if real in map(os.path.realpath, self._open) or len(self._open) > limits.MAX_DEPTH:
            raise DefinitionError(
                f"{' -> '.join(map(str, (*self._open, path)))}: these files include each other, "
                f"or are more than {limits.MAX_DEPTH} levels deep."
            )
        if (document := read_document(path)) is None:
            raise DefinitionError(f"{path} is empty. An agent needs at least `name` and `model`.")
        self._open.append(path)
        try:
            agent = self._agent(document, "")
        except FieldError as error:
            raise DefinitionError(f"{path}: {error}") from None
        agent._folder = self._open.pop().absolute().parent
        try:
            compile_agent(agent, _stand_in)
        except DefinitionError as error:
            raise DefinitionError(f"{path}: {error}") from None
        return self._loaded.setdefault(real, agent)

    def _member(self, given: Any, where: str) -> Agent[Any]:
        if not isinstance(given, str):
            return self._agent(given, where)
        path = self._open[-1].parent / given.strip().replace("\\", "/")
        if path.suffix.lower() not in SUFFIXES:
            raise FieldError(
                where, f"must be an agent's fields, or a .yaml or .json file, not {given[:80]!r}."
            )
        if not os.path.isfile(path):
            raise FieldError(where, f"names {path}, and there is no such file.")
        return self.load(path)

    def _agent(self, given: Any, where: str) -> Agent[Any]:
        read = fields.AgentFields.read(given, where)
        made: dict[str, Any] = {
            "tools": [self._tool(*each) for each in _numbered(read.tools, f"{where}.tools")],
            "agents": [self._member(*each) for each in _numbered(read.agents, f"{where}.agents")],
            "guardrails": [_guardrail(*each) for each in _numbered(read.guardrails, f"{where}.guardrails")],
            "handoffs": {to: _rule(rule, f"{where}.handoffs.{to}") for to, rule in read.handoffs.items()},
        }
        parts = {"router": self._member, "termination": _rule, "gate": _rule}
        plain = {n: parts[n](v, f"{where}.{n}") if n in parts else v for n, v in read.given().items()}
        return Agent(**{**plain, **made})

    def _tool(self, given: Any, where: str) -> Any:
        if isinstance(given, dict) and "agent" in map(str.lower, given):
            read = fields.AgentToolFields.read(given, where)
            return AgentTool(self._member(read.agent, f"{where}.agent"), **read.given("agent"))
        if not isinstance(given, str):
            raise FieldError(
                where,
                "must be a tool's name, or `agent:` with an agent. A tool's options are set in its code.",
            )
        name = given.strip()
        found = {id(tool): tool for owner, own, tool in self._offered if name in (own, f"{owner}.{own}")}
        if len(found) > 1:
            choices = ", ".join(sorted({f"{owner}.{own}" for owner, own, _ in self._offered if own == name}))
            raise FieldError(where, f"names {name!r}, and there are several. Write one of: {choices}.")
        return next(iter(found.values()), ask_person() if name == "ask_person" else name)


def _numbered(items: list[Any], where: str) -> Iterator[tuple[Any, str]]:
    return ((item, f"{where}[{number}]") for number, item in enumerate(items))


def _guardrail(given: Any, where: str) -> Guardrail:
    try:
        if isinstance(given, dict) and {"policy", "model"} & set(map(str.lower, given)):
            return ModelGuardrail(**fields.PolicyFields.read(given, where).given())
        return RegexGuardrail(**fields.RegexFields.read(given, where).given())
    except DefinitionError as error:
        raise FieldError(where, f"is wrong. {error}") from None


def _rule(given: Any, where: str) -> conditions.Rule:
    read = fields.RuleFields.read(given, where).given() if isinstance(given, dict) else {}
    if len(read) != 1 or [] in read.values():
        kinds = ", ".join(fields.RuleFields.model_fields)
        raise FieldError(where, f"must be one rule, as in `text_mention: DONE`. The rules are {kinds}.")
    ((kind, value),) = read.items()
    if kind in ("any", "all"):
        parts = (_rule(*each) for each in _numbered(value, f"{where}.{kind}"))
        return functools.reduce(operator.or_ if kind == "any" else operator.and_, parts)
    if kind == "tool_result":
        about = {"tool": value} if isinstance(value, str) else value
        return conditions.tool_result(**fields.ToolResultFields.read(about, f"{where}.{kind}").given())
    rule: conditions.Rule = getattr(conditions, kind)(value)
    return rule


def _stand_in(name: str) -> ToolDef:
    """A placeholder for a tool given by name, so that the agent can be validated without the catalog."""
    return ask_person(name.rpartition(".")[2])


def _offers(item: Any, owner: str, seen: set[int]) -> Iterator[tuple[str, str, Any]]:
    """Yield `(owner, name, tool)` for each tool in `item`. The owner is its agent's or module's name."""
    if isinstance(item, list | tuple):
        for part in item:
            yield from _offers(part, owner, seen)
    elif isinstance(item, ModuleType):
        held = [value for value in vars(item).values() if isinstance(value, Tool | Toolset | ToolDef | Agent)]
        yield from _offers(held, item.__name__.rpartition(".")[2], seen)
    elif isinstance(item, Agent):
        if id(item) not in seen:
            seen.add(id(item))
            yield from _offers([item.tools, item.agents], item.name, seen)
    elif isinstance(item, Tool | Toolset):
        yield owner, item.tool.name if isinstance(item, Tool) else item.definition.name, item
    elif isinstance(item, ToolDef):
        yield owner, item.name, item
    elif callable(item):
        yield owner, getattr(item, "__name__", ""), item
