"""Prompt the person at the terminal. Input typed before a prompt appears is discarded."""

import os
import select
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import typer

from perdure.cli.exits import ExitCode
from perdure.cli.terminal import output
from perdure.core.errors import ApprovalError

if TYPE_CHECKING:
    from perdure.core.approvals import Approval
    from perdure.sdk.client.sync import Handle

_POLL_SECONDS = 1.0


def can_ask() -> bool:
    """Whether standard input and standard error are both terminals."""
    return bool(sys.stdin) and sys.stdin.isatty() and output.is_terminal(aside=True)


def ask(question: str, still_open: Callable[[], bool] = lambda: True) -> str | None:
    """Read one line. Returns None after Ctrl-D, or once `still_open` returns false."""
    if sys.platform != "win32":
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    output.console(aside=True).print(output.clean(f"{question} "), style="bold", end="", soft_wrap=True)
    while os.name == "posix" and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        if not still_open():
            output.note("")
            return None
    # Bypass Python's buffer, where a second typed line would stay and answer the next question.
    if line := os.read(sys.stdin.fileno(), 65_536):
        return line.decode(sys.stdin.encoding, "replace").strip()
    output.note("")
    return None


def yes_or_no(question: str, still_open: Callable[[], bool] = lambda: True) -> bool | None:
    """Ask until the reply is yes or no, or `ask` gives None. With no default, a stray Enter does nothing."""
    while (reply := ask(f"{question} [y/n]", still_open)) is not None:
        if reply.lower() in ("y", "yes", "n", "no"):
            return reply.lower().startswith("y")
    return None


def confirm(question: str) -> None:
    """End the command unless the person agrees."""
    if not yes_or_no(question):
        output.note("Nothing was changed.")
        raise typer.Exit(ExitCode.REFUSED)


def decide(handle: "Handle", approval: "Approval") -> bool:
    """Ask for a decision and send it. Returns False if the person left it open."""

    def is_pending() -> bool:
        return any(each.id == approval.id for each in handle.get_status().pending_approvals)

    while is_pending():
        try:
            if approval.kind in ("question", "speaker"):
                if (text := ask("Your answer:", is_pending)) is None:
                    break
                if text:
                    handle.answer(text, approval.id)
            elif (agreed := yes_or_no("Approve?", is_pending)) is None:
                break
            elif agreed:
                handle.approve(approval.id)
            else:
                handle.reject(ask("Why not? The model reads this:", is_pending) or "", approval.id)
        except ApprovalError as error:
            output.note(str(error), "red")
    return not is_pending()
