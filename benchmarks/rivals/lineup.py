"""Who takes part, and the environment that each rival is installed into."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path

from perdure.core.base import digest

_TEMPORAL = "temporalio==1.38.0"
# This plugin fails on plain text messages with later versions of openai.
_OPENAI = ("temporalio-openai-agents==1.1.0", "openai-agents==0.22.3", "openai==3.51.0", _TEMPORAL)
_PYDANTIC = ("pydantic-ai-slim[openai,temporal]==2.85.0", _TEMPORAL)
_DBOS = ("pydantic-ai-slim[openai,dbos]==2.85.0", "dbos==3.9.0")
_LANGGRAPH = (
    "langgraph==1.3.6",
    "langgraph-checkpoint-sqlite==3.2.0",
    "langchain==1.7.1",
    "langchain-openai==1.8.11",
)

NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "DO_NOT_TRACK": "1",
}


@dataclass(frozen=True)
class Contender:
    title: str
    script: str
    server: Literal["tuned", "stock"] | None
    packages: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    recovers: bool = True

    def python(self) -> Path:
        """Its interpreter, in an environment that the first call installs."""
        if not self.packages:
            return Path(sys.executable)
        folder = user_cache_path("perdure") / "rivals" / digest(*self.packages)
        python = folder / "bin" / "python"
        if not (folder / "installed").exists():
            uv = [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
            install = ["pip", "install", "--compile-bytecode", "--python", str(python), *self.packages]
            subprocess.run([*uv, *install], check=True)
            (folder / "installed").touch()
        return python


_READ, _WRITE = {"BENCH_EFFECT": "read"}, {"BENCH_EFFECT": "write"}

LINEUP = {
    "perdure": Contender("Perdure, read tools", "on_perdure", "tuned", env=_READ),
    "perdure-write": Contender("Perdure, write tools", "on_perdure", "tuned", env=_WRITE),
    "openai-stock": Contender("OpenAI Agents, stock server", "on_openai_temporal", "stock", _OPENAI),
    "pydantic-stock": Contender("Pydantic AI, stock server", "on_pydantic_temporal", "stock", _PYDANTIC),
    "openai": Contender("OpenAI Agents, tuned server", "on_openai_temporal", "tuned", _OPENAI),
    "pydantic": Contender("Pydantic AI, tuned server", "on_pydantic_temporal", "tuned", _PYDANTIC),
    "openai-local": Contender(
        "OpenAI Agents, tuned, local model calls",
        "on_openai_temporal",
        "tuned",
        _OPENAI,
        {"BENCH_LOCAL_MODEL": "1"},
    ),
    "dbos": Contender("Pydantic AI on DBOS", "on_pydantic_dbos", None, _DBOS),
    "langgraph": Contender("LangGraph", "on_langgraph", None, _LANGGRAPH),
    "bare": Contender("Bare loop, local tools", "on_bare_loop", "tuned", env=_READ, recovers=False),
    "bare-write": Contender("Bare loop, regular tools", "on_bare_loop", "tuned", env=_WRITE, recovers=False),
}
