"""Word a server's request for input as a question to a person, and the answer as the server expects it."""

import json
from urllib.parse import urlsplit

from perdure.activities.tools.function import ToolError
from perdure.core import forms
from perdure.core.base import Json, JsonObject, printable
from perdure.core.json_values import too_deep
from perdure.core.questions import Answer, Question

_MESSAGE_CHARS = 8_000
_FORM_CHARS = 64_000
_URL_CHARS = 8_000


def question_for(request: Json, asker: str) -> Question:
    """The question that an `elicitation/create` request asks. Raises `ToolError` if none may be shown.

    The server's own words are quoted, so that they cannot pass for ours.
    """
    form: Json = {}
    match request:
        case {"method": "elicitation/create", "params": {"mode": "url", "url": str(url)} as params}:
            ending = _link_lines(url, asker)
        case {"method": "elicitation/create", "params": dict(params)} if params.get("mode") in (None, "form"):
            form = params.get("requestedSchema") or {}
            if not isinstance(form, dict) or too_deep(form, 8) or len(json.dumps(form)) > _FORM_CHARS:
                raise ToolError(f"{asker} sent a form that is too large or is no schema.")
            ending = [" ".join(line.split()) for line in forms.described(form)]
        case _:
            method = request.get("method") if isinstance(request, dict) else None
            raise ToolError(f"{asker} asked for {str(method)[:100]!r}, which Perdure does not offer.")
    message = str(params.get("message") or "")
    message = message[:_MESSAGE_CHARS] + "… [shortened]" * (len(message) > _MESSAGE_CHARS)
    lines = (f"{asker} asks:", *(f"> {line}" for line in message.splitlines()), *ending)
    return Question(prompt=printable("\n".join(lines)), form=form)


def response_for(request: Json, answer: Answer) -> JsonObject:
    """The `ElicitResult` for a request."""
    has_content = answer.action == "accept" and request["params"].get("mode") != "url"
    return {"action": answer.action, **({"content": answer.content} if has_content else {})}


def _link_lines(url: str, asker: str) -> list[str]:
    """Show a link whole, with its real host. Only the person ever opens it."""
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    # A browser reads a backslash as a slash, and so would go to another host than the one shown.
    is_plain = url.isprintable() and not {" ", "\\"} & set(url) and len(url) <= _URL_CHARS
    if not (host and is_plain and parts.scheme in ("http", "https")):
        raise ToolError(f"{asker} wanted a person to open a link that is not a plain http or https URL.")
    warnings = {
        "The link is not encrypted.": parts.scheme == "http",
        "The host has letters that may imitate another name.": "xn--" in host or "%" in host,
        "What stands before the @ is not the host.": "@" in parts.netloc,
    }
    return [
        f"It wants you to open a page on {host}:",
        url,
        *(f"Warning: {warning}" for warning, applies in warnings.items() if applies),
        "If you trust it, open the page yourself, and answer yes once you are done there.",
    ]
