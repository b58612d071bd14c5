"""Keep a script from doing its own work while a command imports it for its agents."""

from collections.abc import Iterator
from contextlib import contextmanager

from perdure.core.errors import DefinitionError

_imports: list[None] = []
"""For the whole process, since a blocking runtime works on another thread."""


@contextmanager
def definitions_only() -> Iterator[None]:
    _imports.append(None)
    try:
        yield
    finally:
        _imports.pop()


def refuse(deed: str) -> None:
    """Raise during such an import, or each start of a worker would repeat the script's work."""
    if _imports:
        raise DefinitionError(
            f'This {deed} whenever the file is imported. Put it under `if __name__ == "__main__":`.'
        )
