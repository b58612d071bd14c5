"""Send log records to standard error, with terminal control characters escaped."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from perdure.cli.terminal import output


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.note(record.getMessage().replace("\n", "\n  "), "yellow")
        except Exception:
            self.handleError(record)


@contextmanager
def show_warnings() -> Iterator[None]:
    """Print warnings through `logging.lastResort`, which applies only until logging is configured."""
    before, logging.lastResort = logging.lastResort, _StderrHandler(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        from perdure.activities.redaction import scrub_error

        return output.clean(scrub_error(super().format(record))).replace("\n", "\n  ")


def log_as_worker(level: str) -> None:
    """Give each line a time and its run's id, unless the user's own code has set logging up."""
    from perdure.worker.telemetry.setup import RunIdFilter

    handler = logging.StreamHandler()
    handler.addFilter(RunIdFilter())
    handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(name)s [%(run_id)s] %(message)s"))
    if not logging.root.handlers:
        logging.basicConfig(handlers=[handler], level=level)
        # Below WARNING, these libraries log each request's URL, which may hold a key.
        for name in ("httpx", "httpx2", "httpcore", "httpcore2", "openai", "botocore", "urllib3", "mcp"):
            logging.getLogger(name).setLevel(max(logging.WARNING, logging.root.level))
        logging.getLogger("temporalio.worker").setLevel(logging.WARNING if level == "INFO" else level)
    logging.getLogger("perdure").setLevel(level)
