"""`perdure demo`: a refund waits for approval, loses its worker to a real kill, and is paid once."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from perdure.cli.exits import ExitCode
from perdure.cli.terminal import asking, output
from perdure.core.errors import ApprovalError, ConfigurationError, PerdureError
from perdure.sdk.client.internals import async_runtime, connection_of, run_on

if TYPE_CHECKING:
    from perdure.cli.terminal.progress import Progress
    from perdure.core.approvals import Approval
    from perdure.core.events import Event
    from perdure.sdk.client.sync import Handle

_CANCEL_SECONDS = 20


def demo(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Approve the refund without asking.")] = False,
) -> None:
    """Watch a refund survive the death of its worker.

    It needs no key and no set-up. The model is scripted, unless AGENT_LLM_MODEL names a real one.
    """
    import tempfile

    from perdure.cli import demo_desk
    from perdure.cli.terminal import watch, wording
    from perdure.sdk.client.sync import AgentRuntime

    model = _model()
    with tempfile.TemporaryDirectory(prefix="perdure-demo-") as folder:
        (ledger := Path(folder, "ledger.jsonl")).touch()
        queue = f"perdure-demo-{os.urandom(4).hex()}"
        with (
            AgentRuntime(worker=False, task_queue=queue) as runtime,
            closing(_Workers(queue, ledger, model)) as workers,
        ):
            _chapter("1. Start Temporal and a worker, and take a request")
            pid = workers.start()
            connection = run_on(runtime, connection_of(runtime).connect())
            output.say(f"Temporal is at {connection.address}, and worker 1 is process {pid}.", "dim")
            output.say(f"customer: {demo_desk.REQUEST}")
            # A bare definition claims no name, which the user's own agents may want.
            desk = demo_desk.make_desk(model).compile().definition
            handle = runtime.start(desk, demo_desk.REQUEST, stream=output.is_terminal())
            with (
                workers.watching(lambda: run_on(runtime, async_runtime(runtime).shutdown())),
                _leaving_nothing_open(handle, workers),
            ):
                done, approved = _play(handle, workers, ask=not yes and asking.can_ask())
        if done.output is not None:
            output.say(f"{done.agent}: {output.quoted(output.shown(done.output))}")
        if watch.exit_code(done):
            watch.conclude(done)
            raise typer.Exit(ExitCode.FAILED)
        is_sound = _verdict(demo_desk.read_ledger(ledger), workers.pids, approved)
    output.say(f"Run {done.workflow_id} {wording.ending(done)}", "dim")
    output.say(f"\nRead it again:  perdure show {done.workflow_id}")
    output.say('Run your own:   perdure run my_agent.py "Hello"')
    raise typer.Exit(ExitCode.OK if is_sound else ExitCode.FAILED)


def _model() -> str:
    """Print the opening lines and return the model's name, which is empty for the scripted model.

    A real model that lacks its key is refused here, before anything starts.
    """
    from perdure.activities.providers.endpoint import Endpoint
    from perdure.core.base import tidy

    if model := tidy(os.environ.get("AGENT_LLM_MODEL", "")):
        try:
            Endpoint(model).check()
        except PerdureError as error:
            raise ConfigurationError(f"{error} Or unset AGENT_LLM_MODEL, for a scripted model.") from None
    output.say("Perdure demo: a refund that survives the death of its worker", "bold")
    output.say(
        f"The model is {model}, from AGENT_LLM_MODEL."
        if model
        else "The model is scripted; set AGENT_LLM_MODEL to use a real one. All the rest is real."
    )
    return model


def _play(handle: "Handle", workers: "_Workers", *, ask: bool) -> tuple["Event", int]:
    """Follow the run to its end. Returns its last event, and how many calls were approved."""
    from perdure.cli.terminal.progress import Progress
    from perdure.core.events import EventType

    approved = 0
    with Progress(aside=False) as progress, closing(handle.events()) as events:
        for event in events:
            progress.show(event)
            approved += event.type is EventType.APPROVED
            if event.approval and len(workers.pids) == 1:
                _crash(handle, event.approval, workers, progress, ask=ask)
            elif event.approval:
                with suppress(ApprovalError):
                    handle.reject("One request for this refund is enough.", event.approval.id, by="demo")
    return event, approved


def _crash(
    handle: "Handle", approval: "Approval", workers: "_Workers", progress: "Progress", *, ask: bool
) -> None:
    """Kill the worker, decide the approval with no worker up, and start a second worker."""
    from perdure.cli.terminal import wording

    with progress.paused():
        _chapter("2. Kill the worker")
        output.say(f"kill -9 {workers.pids[0]}", "red")
        workers.kill()
        output.say("Worker 1 is dead. The run is safe in Temporal, and still waits.")

        _chapter("3. Decide, with no worker up")
        output.say(f"{approval.tool_name}({wording.exact(approval.args)})", "yellow")
        if not ask:
            handle.approve(approval.id, by="demo")
            output.say("Approved by the demo. On a terminal, and without --yes, it asks you.")
        elif not asking.decide(handle, approval):
            handle.reject("Nobody decided.", approval.id, by="demo")

        _chapter("4. Start another worker")
        output.say(f"Worker 2 is process {workers.start()}. It has never seen this run.", "dim")


@contextmanager
def _leaving_nothing_open(handle: "Handle", workers: "_Workers") -> Iterator[None]:
    """Cancel the run if the block is interrupted or fails.

    No later worker will poll the demo's task queue, so its approval would stay pending for ever.
    """
    from perdure.sdk.client.sigterm import on_termination

    try:
        with on_termination(lambda: sys.exit(ExitCode.TERMINATED)):
            yield
    except BaseException:
        with suppress(PerdureError, TimeoutError):
            handle.cancel("The demo was interrupted.")
            output.note("\nCancelling the demo's run.", "yellow")
            if not workers.is_up:
                workers.start()
            handle.wait(_CANCEL_SECONDS)
        raise


def _verdict(ledger: list[dict[str, Any]], pids: list[int], approved: int) -> bool:
    """Print the ledger that the tools wrote, and return whether each approval made exactly one refund."""
    if len(pids) == 1:
        output.say("\nThe model asked for no refund, so no worker was killed. Try another model.", "red")
        return False
    _chapter("5. Check the ledger that the tools wrote")
    for entry in ledger:
        worker = (
            f"worker {pids.index(entry['pid']) + 1}" if entry["pid"] in pids else f"process {entry['pid']}"
        )
        output.say(f"{entry['tool']} ran in {worker}")
    refunds = sum(entry["tool"] == "refund" for entry in ledger)
    if refunds != approved:
        output.say(
            f"Wrong: {output.count(refunds, 'refund')} for {output.count(approved, 'approval')}.", "red"
        )
    elif refunds:
        output.say("The run went on where it was, and the refund was paid exactly once.", "bold green")
    else:
        output.say(
            "The run went on where it was. The refund was rejected, so nothing was paid.", "bold green"
        )
    return refunds == approved


def _chapter(title: str) -> None:
    output.say(f"\n{title}", "bold")


class _Workers:
    """The demo's worker processes, of which only the latest is alive."""

    def __init__(self, queue: str, ledger: Path, model: str) -> None:
        # -P keeps files in the current folder from standing in for installed modules.
        self._command = [sys.executable, "-P", "-m", "perdure.cli.demo_desk", queue, str(ledger), model]
        self._log = ledger.with_name("worker.log")
        self._alive: subprocess.Popen[bytes] | None = None
        self.pids: list[int] = []

    @property
    def is_up(self) -> bool:
        return self._alive is not None

    def start(self) -> int:
        with self._log.open("ab") as log:
            self._alive = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "PERDURE_METRICS_ADDRESS": ""},  # This process holds that port.
                start_new_session=True,  # After Ctrl-C, it is still needed to end the run.
            )
        self.pids.append(self._alive.pid)
        return self._alive.pid

    def kill(self) -> None:
        process, self._alive = self._alive, None
        if process:
            with process:
                process.kill()

    close = kill

    @contextmanager
    def watching(self, give_up: Callable[[], None]) -> Iterator[None]:
        """End the demo if a worker dies by itself, since the run would wait for another for ever."""
        ended, died = threading.Event(), threading.Event()

        def watch() -> None:
            while not ended.wait(0.5):
                if (process := self._alive) and process.poll() is not None and process is self._alive:
                    died.set()
                    return give_up()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        except PerdureError:
            if not died.is_set():
                raise
            said = self._log.read_text(errors="replace").strip()[-1000:] or "nothing"
            raise ConfigurationError(f"The demo's worker ended by itself. It said: {said}") from None
        finally:
            ended.set()
