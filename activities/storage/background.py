"""Run blocking work on a daemon thread of its own.

A pool would refuse work while the interpreter exits, which is when workers drain, and a pool's
thread stuck on a dead mount or a slow download would keep the process alive.
"""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_background(work: Callable[[], _T], slots: threading.Semaphore | None = None) -> Future[_T]:
    """Start `work` once a slot is free. Cancelling the future before then skips it."""
    outcome: Future[_T] = Future()

    def run() -> None:
        with slots or contextlib.nullcontext():
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except Exception as error:
                    outcome.set_exception(error)

    threading.Thread(target=run, name="perdure-io", daemon=True).start()
    return outcome
