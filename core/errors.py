"""The errors a caller can catch. A failed run is returned as a result, never raised."""


class PerdureError(Exception):
    """The base of every error below. Its message names the cause and the way out."""


class DefinitionError(PerdureError, ValueError):
    """An agent, a tool or a run's input is wrong. Nothing was started."""


class ConfigurationError(PerdureError):
    """A setting is missing or wrong, or Temporal cannot be reached."""


class StoreError(PerdureError):
    """The payload store cannot be read or written."""


class RunNotFoundError(PerdureError, LookupError):
    """No run, agent or schedule has that id."""


class RunFinishedError(PerdureError):
    """The run has ended, so it cannot take the message."""


class ApprovalError(PerdureError):
    """A decision was refused: the approval is unknown, decided, expired or ambiguous."""


class UnreadableError(ConfigurationError):
    """Data was written with a key or a codec that this process lacks."""
