"""Say what pydantic found wrong, by field. No message quotes a value, which might be a secret."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

from perdure.core.errors import DefinitionError


def problems_in(error: ValidationError) -> str:
    """The first few problems, on one line."""
    found = error.errors(include_url=False)
    return "; ".join(f"{'.'.join(map(str, e['loc'])) or 'value'}: {e['msg']}" for e in found[:10])


@contextmanager
def checking(owner: str) -> Iterator[None]:
    """Turn a failed validation into a `DefinitionError` that opens with `owner`."""
    try:
        yield
    except ValidationError as error:
        raise DefinitionError(f"{owner}: {problems_in(error)}.") from None
