"""Send log records to standard error, as text that cannot command the terminal."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.cli import output


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.note(record.getMessage().replace("\n", "\n  "), "yellow")
        except Exception:
            self.handleError(record)


@contextmanager
def show_warnings() -> Iterator[None]:
    """Stand in for Python's handler of last resort, so that any logging that is configured replaces it."""
    before, logging.lastResort = logging.lastResort, _Notes(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before
