"""Keep secret values out of anything that Temporal records or logs."""

import json
import os
import re
from urllib.parse import quote

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)S?$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")
_SHORTEST = 8
"""Shorter values, such as the placeholder key of a local server, are ordinary words."""
_MASK = "[secret]"

_known: set[str] = set()


def remember(value: str) -> str:
    """Mark a value as secret for the life of this process, and return it."""
    if value not in _known:
        _known.update(_spellings(value))
    return value


def scrub(text: str) -> str:
    """Mask the secrets that this worker has used: provider keys, tokens and header values."""
    return _masked(text, _known)


def scrub_error(text: str) -> str:
    """Like `scrub`, and also mask URL passwords and the values of variables named like secrets."""
    named = (value for name, value in os.environ.items() if _SECRET_NAME.search(name))
    values = _known.union(*map(_spellings, named))
    return _URL_PASSWORD.sub(rf"\1{_MASK}@", _masked(text, values))


def _spellings(value: str) -> set[str]:
    forms = {value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1]}
    forms.add(quote(value, safe="", errors="replace"))
    return forms if len(value.strip()) >= _SHORTEST else set()


def _masked(text: str, values: set[str]) -> str:
    for value in sorted((value for value in tuple(values) if value in text), key=len, reverse=True):
        text = text.replace(value, _MASK)
    return text
