"""The exit codes of every command. Scripts depend on them, so none may change."""

from enum import IntEnum

from perdure.core import errors


class ExitCode(IntEnum):
    """The process's exit status. 130 and 143 are the shell's codes for SIGINT and SIGTERM."""

    OK = 0
    FAILED = 1
    """The run did not succeed, a history does not replay, or a check found a problem."""
    USAGE = 2
    """An argument, a file or an agent is wrong. Nothing was started."""
    SETUP = 3
    """A setting is wrong, or Temporal or the payload store cannot be reached."""
    NOT_FOUND = 4
    REFUSED = 5
    """The run's state does not allow the request, as when an approval is already decided."""
    INTERRUPTED = 130
    TERMINATED = 143


def code_for(error: errors.PerdureError) -> ExitCode:
    match error:
        case errors.DefinitionError():
            return ExitCode.USAGE
        case errors.ConfigurationError() | errors.UnavailableError() | errors.StoreError():
            return ExitCode.SETUP
        case errors.NotFoundError():
            return ExitCode.NOT_FOUND
    return ExitCode.REFUSED
