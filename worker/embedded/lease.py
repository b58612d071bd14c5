"""Share one embedded Temporal server among the processes that use the same `PERDURE_HOME`.

Four locks in `<home>/temporal` decide everything, and the kernel frees each when its holder dies:

    clients.lock  shared by every client; the keeper stops the server once it can take it alone
    keeper.lock   held by the keeper; a client that finds it free starts one
    start.lock    held by that client meanwhile, so that only one does
    server.lock   held by the server, so that its file never has two
"""

import json
import logging
import os
import random
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.core.errors import ConfigurationError
from perdure.worker.embedded.command import (
    server_command,
    server_environment,
    server_version,
    temporal_binary,
)
from perdure.worker.embedded.locks import POLL_SECONDS, Lock, is_held
from perdure.worker.settings import Settings

_log = logging.getLogger("perdure.embedded")

_START_SECONDS = 60
_START_ATTEMPTS = 3
_WATCH_SECONDS = 0.2
_RETRY_SECONDS = 2
_PORTS = range(20_000, 32_000)
"""Below the ephemeral range, so that no outgoing connection takes the server's port during a restart."""


@dataclass(frozen=True)
class Server:
    """A running embedded server. A restart changes its pids only."""

    address: str
    pid: int
    keeper_pid: int
    version: str
    database: Path
    log: Path


def running_server(settings: Settings | None = None) -> Server | None:
    """Describe the embedded server if it is up, without starting it or keeping it alive."""
    return _running((settings or Settings()).home / "temporal")


class Lease:
    """Keeps the embedded server running until `release` or the end of this process.

    The constructor starts the server if necessary and blocks until it is ready. A background thread
    restarts it if it dies.
    """

    def __init__(self, settings: Settings) -> None:
        if os.name != "posix":
            raise ConfigurationError(
                "The embedded Temporal server needs Linux, macOS or WSL. "
                "Run `temporal server start-dev --db-filename temporal.db` and set TEMPORAL_ADDRESS."
            )
        self._settings = settings
        self._folder = settings.folder("temporal")
        self._released = threading.Event()
        try:
            self._lock = Lock(self._folder / "clients.lock")
            try:
                self._lock.wait(shared=True)
                self.server = self._ensure(may_move=True)
            except BaseException:
                self._lock.close()
                raise
        except OSError as error:
            raise ConfigurationError(
                f"Cannot run the embedded Temporal server in {self._folder}: {error}. "
                "Set PERDURE_HOME to a local directory you can write."
            ) from None
        threading.Thread(target=self._watch, name="perdure-embedded", daemon=True).start()

    def release(self) -> None:
        """Let the server stop, if no other client needs it."""
        self._released.set()
        self._lock.close()

    def _watch(self) -> None:
        while not self._released.wait(_WATCH_SECONDS):
            try:
                if not is_held(self._folder / "keeper.lock"):
                    self._ensure(may_move=False)
            except (ConfigurationError, OSError) as error:
                if not self._released.wait(_RETRY_SECONDS):
                    _log.warning("The embedded Temporal server is down. %s", error)

    def _ensure(self, *, may_move: bool) -> Server:
        """Return the server once it answers, starting it if need be. `may_move` allows a new gRPC port."""
        keeper, starts = self._folder / "keeper.lock", 0
        binary = None
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            if server := _running(self._folder):
                return server
            if is_held(keeper):
                time.sleep(POLL_SECONDS)
            elif binary is None:
                binary = temporal_binary(self._settings)
                deadline = time.monotonic() + _START_SECONDS  # Download time does not count.
            elif starts < _START_ATTEMPTS:
                with Lock(self._folder / "start.lock") as turn:
                    turn.wait(shared=False)
                    if not is_held(keeper):
                        starts += 1
                        _start(self._folder, binary, may_move=may_move)
            else:
                break
        log = self._folder / "server.log"
        said = log.read_text(errors="replace").strip()[-400:] or "nothing"
        raise ConfigurationError(
            f"The embedded Temporal server did not start. Its log, {log}, ends with: {said}\n"
            "If its file is damaged, restore that folder or set PERDURE_HOME to a new one."
        )


def _running(folder: Path) -> Server | None:
    # In this order: a starter removes the last server's ready.json before it takes the lock.
    if not (folder / "ready.json").exists() or not is_held(folder / "keeper.lock"):
        return None
    ready, ports = _read(folder / "ready.json"), _read(folder / "ports.json")
    if not (ready and ports):
        return None
    return Server(
        address=f"127.0.0.1:{ports['grpc']}",
        version=_read(folder / "version.json").get("server", ""),
        database=folder / "temporal.db",
        log=folder / "server.log",
        **ready,
    )


def _start(folder: Path, binary: Path, *, may_move: bool) -> None:
    (folder / "ready.json").unlink(missing_ok=True)
    _check_version(folder, binary)
    port = _read(folder / "ports.json").get("grpc")
    if not (port and _is_free(port)):
        if port and not may_move:
            raise ConfigurationError(f"Another program took its port, {port}. End that program.")
        port = next(filter(_is_free, random.SystemRandom().sample(_PORTS, 500)))
    _write(folder / "ports.json", {"grpc": port})
    # The file's name is relative because the server reads it as a URL, which a "?" or "#" would cut.
    command = server_command(binary, Path("temporal.db"), port)
    script = Path(__file__).with_name("keeper.py")
    log = folder / "server.log"
    if log.exists():
        log.replace(folder / "server.previous.log")
    with Lock(folder / "keeper.lock") as lock, log.open("ab") as output:
        lock.wait(shared=False)
        subprocess.run(
            [sys.executable, "-I", "-S", script, str(lock.descriptor), *command],
            cwd=folder,
            env=server_environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[lock.descriptor],
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )


def _check_version(folder: Path, binary: Path) -> None:
    record = _read(folder / "version.json")
    status = binary.stat()
    identity = f"{binary}:{status.st_size}:{status.st_mtime_ns}"
    if record.get("binary") == identity:
        return
    version = server_version(binary)
    if (folder / "temporal.db").exists() and record.get("server", version) != version:
        raise ConfigurationError(
            f"{folder / 'temporal.db'} was made by Temporal Server {record['server']}, and {binary} holds "
            f"{version}, which cannot migrate it. Set PERDURE_TEMPORAL_BIN to a Temporal CLI with Server "
            f"{record['server']} to keep these runs, or PERDURE_HOME to a new directory to start afresh."
        )
    _write(folder / "version.json", {"server": version, "binary": identity})


def _is_free(port: int) -> bool:
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}


def _write(path: Path, record: dict[str, Any]) -> None:
    temporary = path.with_suffix(".new")
    temporary.write_text(json.dumps(record))
    temporary.replace(path)
