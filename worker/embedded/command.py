"""The embedded server's binary, arguments and environment."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from perdure.core.errors import ConfigurationError
from perdure.core.names import WAITING_ATTRIBUTE
from perdure.worker.embedded.download import conda_program
from perdure.worker.settings import Settings

CLI_VERSION = "1.7.0"

_RATE = "100000"
_DYNAMIC_CONFIG = {
    # One shard reading its queues 20 times a second would make each activity take 100 ms.
    "history.transferProcessorMaxPollRPS": "10000",
    "history.visibilityProcessorMaxPollRPS": "100",
    "history.timerProcessorMaxTimeShift": '"10ms"',
    # Otherwise a quick continue-as-new is held for a second, and a deletion for half a minute.
    "history.workflowIdReuseMinimalInterval": '"0s"',
    "history.transferProcessorUpdateAckInterval": '"1s"',
    "history.visibilityProcessorUpdateAckInterval": '"1s"',
    "system.enableActivityEagerExecution": "true",
    "matching.numTaskqueueReadPartitions": "1",
    "matching.numTaskqueueWritePartitions": "1",
    "frontend.rps": _RATE,
    "frontend.namespaceRPS": _RATE,
    "frontend.namespaceRPS.visibility": _RATE,
    "frontend.namespaceCount": _RATE,
    "frontend.persistenceMaxQPS": _RATE,
    "history.rps": _RATE,
    "history.persistenceMaxQPS": _RATE,
    "matching.rps": _RATE,
    "matching.persistenceMaxQPS": _RATE,
    "frontend.enableServerVersionCheck": "false",
    # The HTTP API cannot be turned off and has no authentication, so it answers to no possible host name.
    "frontend.httpAllowedHosts": '["no host"]',
}


def temporal_binary(settings: Settings | None = None) -> Path:
    """Return `PERDURE_TEMPORAL_BIN`, else the pinned Temporal CLI, which the first call fetches."""
    named = (settings or Settings()).temporal_bin
    if named is None:
        advice = "Try again, or set PERDURE_TEMPORAL_BIN to a Temporal CLI, or TEMPORAL_ADDRESS to a server."
        return conda_program("temporalio-cli", CLI_VERSION, "temporal", advice=advice)
    if found := shutil.which(named):
        return Path(found).absolute()
    raise ConfigurationError(
        f"PERDURE_TEMPORAL_BIN is {named}, which is not a program. "
        "Point it at the `temporal` command, or unset it to use the pinned download."
    )


def server_version(binary: Path) -> str:
    """The version of Temporal Server that a Temporal CLI binary contains."""
    try:
        said = subprocess.run(
            [binary, "--version"],
            env=server_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    if found := re.search(rb"Server ([\w.+-]+)", said):
        return found[1].decode()
    raise ConfigurationError(
        f"{binary} does not run as a Temporal CLI. Set PERDURE_TEMPORAL_BIN to the `temporal` command."
    )


def server_command(binary: Path, database: Path, port: int) -> list[str]:
    """Return the command for a tuned server on loopback. It has no web UI, which any page could reach."""
    return [
        *(str(binary), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)),
        *("--db-filename", str(database), "--log-level", "error"),
        *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"),
        *("--sqlite-pragma", "cache_size=-65536", "--sqlite-pragma", "temp_store=MEMORY"),
        *("--search-attribute", f"{WAITING_ATTRIBUTE}=Bool"),
        *(f"--dynamic-config-value={name}={value}" for name, value in _DYNAMIC_CONFIG.items()),
    ]


def server_environment() -> dict[str, str]:
    """Return the server's whole environment, which holds none of the caller's secrets."""
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}
    return {**kept, "GOGC": "400", "GOMEMLIMIT": "2GiB", "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
