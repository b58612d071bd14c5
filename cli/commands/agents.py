"""`perdure agents` and `perdure plan`: which agents there are, and what one is made of."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.connect import NOTHING_HERE, client, has_server, resolved
from perdure.cli.loader import load_target, naming
from perdure.cli.options import Json, Target, Tools
from perdure.cli.terminal import output
from perdure.sdk.client.internals import connection_of, run_on

if TYPE_CHECKING:
    from perdure.sdk.client.sync import AgentRuntime


class Format(StrEnum):
    """The output formats of `perdure plan`."""

    JSON = "json"
    MERMAID = "mermaid"
    OUTLINE = "outline"


def agents(as_json: Json = False) -> None:
    """List the agents that can be run by name, and their tools."""
    found, nothing = [], NOTHING_HERE
    if has_server():
        with client() as runtime:
            found = served_agents(runtime)
        nothing = "No worker has served an agent yet. Start one with `perdure worker`."
    if as_json:
        output.print_json(found)
    elif found:
        output.table(
            ("AGENT", "SHAPE", "WORKER", "QUEUE", "TOOLS"),
            (
                (
                    a["name"],
                    a["shape"],
                    "up" if a["has_worker"] else "down",
                    a["queue"],
                    ", ".join(a["tools"]),
                )
                for a in found
            ),
        )
    if not found:
        output.note(nothing)


def served_agents(runtime: "AgentRuntime") -> list[dict[str, Any]]:
    """Describe each agent in the catalog, sorted by name, including whether it has a worker up."""
    entries = sorted(runtime.agents(), key=lambda entry: entry.definition.name)
    return [
        {
            "name": entry.definition.name,
            "description": entry.definition.description,
            "shape": entry.definition.shape,
            "source": entry.source,
            "queue": entry.queue,
            "has_worker": is_up,
            "models": [model.name for model in entry.definition.models],
            "agents": [child.name for child in entry.definition.children],
            "tools": sorted({t.name for a in entry.definition.walk() for t in (*a.tools, *a.toolsets)}),
        }
        for entry, is_up in run_on(runtime, connection_of(runtime).catalog.with_workers(entries))
    ]


def plan(
    target: Target,
    kind: Annotated[
        Format,
        typer.Option(
            "--format",
            "-f",
            case_sensitive=False,
            help="json: a Conductor workflow definition. mermaid: a flowchart. outline: its nodes and edges.",
        ),
    ] = Format.JSON,
    as_json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    as_mermaid: Annotated[bool, typer.Option("--mermaid", help="The same as --format mermaid.")] = False,
    tools: Tools = None,
) -> None:
    """Check an agent, and print its structure as JSON or Mermaid.

    Nothing runs. A server is needed only to look up an agent or a tool that is given by name.
    """
    from perdure.core.diagram import mermaid, outline

    if as_json and as_mermaid:
        raise typer.BadParameter("Choose --json or --mermaid.")
    kind = Format.MERMAID if as_mermaid else Format.JSON if as_json else kind
    agent = load_target(target, tools)
    with naming(target):
        definition = resolved(agent)
    if kind is Format.MERMAID:
        output.say(mermaid(outline(definition)).rstrip())
    elif kind is Format.OUTLINE:
        output.print_json(outline(definition))
    else:
        from perdure.adapters.conductor import to_workflow_def

        output.print_json(to_workflow_def(definition))
