"""Read a `.env` file into the environment. Its values may be secrets, so no message quotes one."""

import io
import os
import re
from pathlib import Path

from perdure.core.errors import ConfigurationError, DefinitionError
from perdure.sdk.files import read_text

_NAME = re.compile(r"[A-Za-z_][\w.-]*", re.ASCII)
_PATHS = re.compile(r"PERDURE_(HOME|PAYLOAD_STORE)|TEMPORAL_(CONFIG_FILE|TLS_\w+_PATH)")
_MAX_BYTES = 1024 * 1024


def load_env(named: Path | None) -> Path | None:
    """Load the named file, or the nearest `.env`, and return its path. Variables already set are kept."""
    path = named or _nearest()
    if path is None:
        return None
    for name, value in read_env(path).items():
        if not os.environ.get(name):
            # Resolve relative paths against the file's folder, so that every subfolder gets the same ones.
            is_relative = not named and _PATHS.fullmatch(name) and "://" not in value and value[0] != "~"
            value = os.fsdecode(value.encode(errors="replace"))  # The same bytes in any locale.
            os.environ[name] = str(path.parent / value) if is_relative else value
    return path


def read_env(path: Path) -> dict[str, str]:
    """The file's variables, less those left blank. A line that cannot be read is an error."""
    from dotenv.parser import parse_stream
    from dotenv.variables import parse_variables

    try:
        text = read_text(path, _MAX_BYTES, str(path))
    except DefinitionError as error:
        raise ConfigurationError(str(error)) from None
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        written = binding.original.string
        is_wrong = binding.key is not None and (
            not _NAME.fullmatch(binding.key) or (binding.value is None and not binding.key.isupper())
        )
        if binding.error or is_wrong or "\0" in written:
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            raise ConfigurationError(
                f"{path}, line {line}: expected NAME=value, with any quotes closed. Start a comment with #."
            )
        if binding.key and binding.value is not None:
            is_literal = written.partition("=")[2].lstrip().startswith("'")
            parts = (part.resolve({**values, **os.environ}) for part in parse_variables(binding.value))
            values[binding.key] = binding.value if is_literal else "".join(parts)
    return {name: value for name, value in values.items() if value.strip()}


def _nearest() -> Path | None:
    """The closest `.env` here or above, up to the Git root. Other users' files above here are skipped."""
    here = Path.cwd()
    for folder in (here, *here.parents):
        path = folder / ".env"
        if os.path.isfile(path) and (
            folder == here or os.name != "posix" or path.stat().st_uid == os.geteuid()
        ):
            return path
        if os.path.exists(folder / ".git"):
            break
    return None
