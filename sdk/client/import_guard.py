"""Stop a script from starting runs or serving while a CLI command imports it to find its agents."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.core.errors import DefinitionError

_imports: list[None] = []
"""One item for each import in progress. Process-wide, since a blocking runtime works on another thread."""


@contextmanager
def definitions_only() -> Iterator[None]:
    """Mark the import of a user's file, during which `refuse` raises."""
    _imports.append(None)
    try:
        yield
    finally:
        _imports.pop()


def refuse(deed: str) -> None:
    """Raise inside `definitions_only`, so that starting a worker does not repeat the script's work."""
    if _imports:
        raise DefinitionError(
            f'This {deed} whenever the file is imported. Put it under `if __name__ == "__main__":`.'
        )
