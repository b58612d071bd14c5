"""The command of a stdio MCP server. It stays on the worker, with its arguments and environment."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath

from pydantic import BaseModel

from perdure.activities import redaction
from perdure.activities.tools.network import credentials, options
from perdure.activities.tools.network.credentials import REFERENCE
from perdure.activities.tools.network.url_template import masked
from perdure.activities.tools.python.holdings import credentials_of
from perdure.core.base import digest
from perdure.core.definitions import FunctionDef


@dataclass(frozen=True, repr=False)
class Launch:
    """A command with its secrets filled in."""

    program: str
    args: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    cwd: str | None
    private: frozenset[str] = field(compare=False)

    def mask(self, text: str) -> str:
        return masked(text, self.private)


class Command(BaseModel, frozen=True, defer_build=True):
    """A server's command as the user wrote it, with `${NAME}` references in `env` unresolved."""

    command: str
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None

    def __repr__(self) -> str:
        return f"<command {self.program_name}>"

    @property
    def program_name(self) -> str:
        """The program's file name, without its directory or any arguments."""
        return PurePath(self.command.split(" -")[0]).name.split(" ")[0]

    @property
    def identity(self) -> str:
        """The definition's `origin`. It does not depend on the machine, on directories or on credentials."""
        hidden = set(self.literal_secrets())
        plain = (arg for arg in self.args if not any(secret in arg for secret in hidden))
        return f"stdio:{digest(*(PurePath(arg).name for arg in plain), length=8)}"

    def identified(self, definition: FunctionDef) -> FunctionDef:
        """The definition with a variant that covers the whole command."""
        held = [repr((self.command, self.args, self.env, self.cwd))]
        return definition.replace(
            variant=options.variant(definition, held, self.literal_secrets()),
            credentials=credentials_of(
                [*self.literal_secrets(), *filter(REFERENCE.search, self.env.values())]
            ),
            captured=credentials_of([*self.args, *self.env.values(), self.cwd or ""]),
        )

    def literal_secrets(self) -> Iterator[str]:
        """The credentials that are written out in `env` and `args`."""
        flags = (
            arg.partition("=")[::2] if arg.startswith("-") and "=" in arg else (before, arg)
            for before, arg in zip(("", *self.args), self.args, strict=False)
        )
        for name, value in self.env.items():
            yield from credentials.secret_parts(name, value)
        for name, value in flags:
            if "://" in value:
                yield from credentials.url_credentials(value)
            elif name.startswith("-") and credentials.is_credential(name, "") and not value.startswith("-"):
                yield value

    def resolve(self, owner: str) -> Launch:
        """Fill in the references from the worker's environment, and note which values to mask."""
        private = set(self.literal_secrets())

        def read(name: str) -> str:
            value = credentials.read_secret(name, owner)
            # A path such as `${HOME}` may appear in results, so it is not masked.
            if not (os.path.isabs(value) and os.path.exists(value)):
                private.update(map(redaction.remember, (value, *credentials.secret_parts(name, value))))
            return value

        env = tuple((name, REFERENCE.sub(lambda m: read(m[1]), text)) for name, text in self.env.items())
        private.update(value for value in self.env.values() if len(value) >= 8 and "${" not in value)
        return Launch(self.command, self.args, env, self.cwd, frozenset(private))
