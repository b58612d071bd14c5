"""`perdure doctor`: try each part of the set-up, and say how to mend what fails."""

from typing import Annotated

import typer

from perdure.cli.exits import ExitCode
from perdure.cli.options import Json, Tools
from perdure.cli.terminal import output

_STYLES = {"ok": "", "warn": "yellow", "fail": "red"}


def doctor(
    ctx: typer.Context,
    target: Annotated[
        str | None, typer.Argument(metavar="AGENT", help="Check this agent and its models' keys too.")
    ] = None,
    call_model: Annotated[
        bool, typer.Option("--call-model", help="Send each model one short request, which may be billed.")
    ] = False,
    tools: Tools = None,
    as_json: Json = False,
) -> None:
    """Check settings, Temporal, the store, models and workers.

    It prints no secret. Exits with 1 if a check fails; a warning does not count.
    """
    from perdure.cli.commands.checks import examine

    findings = []
    for finding in examine(ctx.meta.get("env_file"), target, tools, call_model=call_model):
        findings.append(finding)
        if not as_json:
            detail = output.quoted(finding.detail, " " * 14)
            output.say(f"{finding.result:<4}  {finding.check:<10}  {detail}", _STYLES[finding.result])
    if as_json:
        output.print_json(findings)
    raise typer.Exit(ExitCode.FAILED if any(each.result == "fail" for each in findings) else ExitCode.OK)
