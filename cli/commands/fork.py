"""`perdure fork`: go on from a turn of an earlier run, with something changed."""

from typing import Annotated

import typer

from perdure.cli.connect import NOTHING_HERE, has_server, is_polled
from perdure.cli.loader import load_services, load_target, naming
from perdure.cli.options import Json, RunId, Services, TaskQueue, Tools, read_text
from perdure.cli.terminal import output
from perdure.core.errors import DefinitionError, RunNotFoundError
from perdure.sdk.client.internals import connection_of, run_on


def fork(
    run_id: RunId,
    turn: Annotated[
        int | None,
        typer.Option(metavar="N", help="The first turn to do again. Default: the last, or 1 with --prompt."),
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Replace the request. - is stdin.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="PROVIDER/MODEL", help="Use this model.")] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Replace the instructions. - is stdin.")
    ] = None,
    max_turns: Annotated[int | None, typer.Option(metavar="N", help="Kept turns count towards it.")] = None,
    agent: Annotated[
        str | None,
        typer.Option(metavar="FILE[:AGENT]", help="Go on with this code, and do the work in this process."),
    ] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the fork's id and leave.")] = False,
    tools: Tools = None,
    task_queue: TaskQueue = None,
    services: Services = None,
    as_json: Json = False,
) -> None:
    """Begin a new run from a turn of another.

    Earlier turns are kept, and their tools do not run again. Tools that the fork calls run for real, and
    ask for approval afresh. Without --agent, the run's own workers do the work.
    """
    from perdure.cli.terminal.watch import watch_to_end
    from perdure.sdk.client.sync import AgentRuntime

    if not has_server():
        raise RunNotFoundError(NOTHING_HERE)
    if not agent and (tools or task_queue or services):
        raise DefinitionError("--tools, --task-queue and --services go with --agent.")
    if prompt == instructions == "-":
        raise DefinitionError("Only one of --prompt and --instructions can be read from standard input.")
    current, works_here = load_target(agent, tools) if agent else None, bool(agent) and not detach
    with (
        output.reserving_stdout(),
        AgentRuntime(worker=works_here, task_queue=task_queue, services=load_services(services)) as runtime,
    ):
        if agent and current:
            with naming(agent):
                run_on(runtime, connection_of(runtime).place(current))
        handle = runtime.fork(
            run_id,
            turn=turn,
            prompt=prompt and read_text(prompt),
            model=model,
            instructions=instructions and read_text(instructions),
            max_turns=max_turns,
            agent=current,
            stream=output.is_terminal(aside=True),
        )
        kept = handle.input().fork
        assert kept
        output.note(f"Run {handle.workflow_id}, forked from turn {kept.turn} of {kept.run_id}", "dim")
        queue = handle.get_status().task_queue
        if not (works_here or is_polled(runtime, queue)):
            output.note(f"No worker polls {queue}, so the fork waits for `perdure worker`.", "yellow")
        if not detach:
            watch_to_end(handle, as_json=as_json)
        if as_json:
            output.print_json({"workflow_id": handle.workflow_id, "turn": kept.turn})
        else:
            output.say(handle.workflow_id)
