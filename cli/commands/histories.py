"""`perdure export` and `perdure replay`: save a run's history, and check that it replays."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from perdure.cli.connect import client
from perdure.cli.exits import ExitCode
from perdure.cli.options import Json, RunId
from perdure.cli.terminal import output
from perdure.core.errors import DefinitionError

if TYPE_CHECKING:
    from perdure.sdk.history.export import Recording


def export(
    run_id: RunId,
    path: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The default is standard output.")
    ] = None,
) -> None:
    """Write a run's history and payloads, for replay tests.

    The file holds the run's prompts, arguments and results, in clear unless the run was encrypted.
    """
    with client() as runtime:
        recording = runtime.handle(run_id).history()
    if path is None or str(path) == "-":
        return print(recording.to_json())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        recording.save(path)
    except OSError as error:
        raise DefinitionError(f"Cannot write {path}: {error.strerror}.") from None
    output.note(f"Wrote {path}. Check it with `perdure replay {path}`.")


def replay(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="RUN|FILE", help="Run ids, files from `perdure export`, or folders of them."),
    ],
    as_json: Json = False,
) -> None:
    """Check that recorded runs replay on this version.

    No model or tool is called, and files need no server. Exits with 1 if any does not replay.
    """
    from perdure.sdk.testing.replay import ReplayError, replay as replay_one

    results = []
    for source, recording in _recordings(sources):
        problem = None
        try:
            replay_one(recording)
        except ReplayError as error:
            problem = str(error)
        results.append({"source": source, "ok": not problem, "error": problem})
        if not as_json:
            line = f"FAILED  {source}: {problem}" if problem else f"ok      {source}"
            output.say(output.quoted(line), "red" if problem else "")
    if as_json:
        output.print_json(results)
    raise typer.Exit(ExitCode.OK if all(result["ok"] for result in results) else ExitCode.FAILED)


def _recordings(sources: Sequence[str]) -> Iterator[tuple[str, "Recording"]]:
    from perdure.sdk.history.export import Recording

    with ExitStack() as held:
        runtime = None
        for source in sources:
            if os.path.isdir(source):
                files = sorted(path for kind in ("*.json", "*.json.gz") for path in Path(source).rglob(kind))
                if not files:
                    raise DefinitionError(f"{source} holds no .json file. Write one with `perdure export`.")
                yield from ((str(file), Recording.load(file)) for file in files)
            elif os.path.exists(source) or source.endswith((".json", ".gz")) or os.sep in source:
                yield source, Recording.load(source)
            else:
                runtime = runtime or held.enter_context(client())
                yield source, runtime.handle(source).history()
