"""The keeper: a process that runs the embedded server for as long as it has clients.

It runs as a script in the server's folder, on the standard library alone so that it starts at once.
It inherits `keeper.lock`, and ends when the server does: a live client then starts another keeper.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

_LINGER_SECONDS = 3.0
_TICK_SECONDS = 0.1
_START_TICK_SECONDS = 0.01
_STOP_SECONDS = 1.0
_PR_SET_PDEATHSIG = 1


def keep(keeper_lock: int, command: list[str]) -> None:
    """Run the server until it ends or its last client has been gone for a while."""
    clients = os.open("clients.lock", os.O_RDWR)
    server = subprocess.Popen(
        command, stdout=subprocess.PIPE, pass_fds=[_claim_database()], preexec_fn=_end_with_keeper
    )
    try:
        Path("server.pid").write_text(str(server.pid))
        _serve(server, int(command[command.index("--port") + 1]), clients)
        # If the folder was deleted, a clean stop could remove a newer server's journal at that path.
        if os.fstat(clients).st_nlink:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(_STOP_SECONDS)
    finally:
        server.kill()
        server.wait()
        # A client that is waiting for clients.lock must find keeper.lock free once it has that.
        os.close(keeper_lock)


def _claim_database() -> int:
    """Take `server.lock`, which the server inherits, so that a database never has two servers."""
    lock = os.open("server.lock", os.O_RDWR | os.O_CREAT, 0o600)
    if sys.platform != "linux" and not _take(lock):
        # Only Linux ends a server with its keeper. The held lock shows that this pid is still ours.
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(Path("server.pid").read_text()), signal.SIGKILL)
    fcntl.flock(lock, fcntl.LOCK_EX)
    if Path("creating").exists():
        # Creation was interrupted. The server writes its schema only to a new file; no client used this one.
        for part in Path().glob("temporal.db*"):
            part.unlink()
    elif not Path("temporal.db").exists():
        Path("creating").touch()
    return lock


def _serve(server: "subprocess.Popen[bytes]", port: int, clients: int) -> None:
    """Announce the server once it is ready, and return when it exits or its clients have all gone."""
    assert server.stdout is not None
    new, ready, needed_at = Path("creating").exists(), False, time.monotonic()
    while server.poll() is None:
        spoke = bool(
            select.select([server.stdout], [], [], _TICK_SECONDS if ready else _START_TICK_SECONDS)[0]
        )
        if spoke and not os.read(server.stdout.fileno(), 65536):
            return
        # Output shows that a new database is set up. With an existing one, the port answers 0.5 s sooner.
        if not ready and (spoke or (not new and _answers(port))):
            ready = True
            _announce(server.pid)
        if not _take(clients):
            needed_at = time.monotonic()
        elif time.monotonic() - needed_at > _LINGER_SECONDS:
            return  # The lock stays held, so a new client waits until the server has stopped.
        else:
            fcntl.flock(clients, fcntl.LOCK_UN)


def _answers(port: int) -> bool:
    """Whether the port sends data on connect. gRPC does; the server's check for a free port does not."""
    try:
        with socket.create_connection(("127.0.0.1", port), _TICK_SECONDS) as connection:
            return bool(connection.recv(1))
    except OSError:
        return False


def _announce(pid: int) -> None:
    Path("creating").unlink(missing_ok=True)
    # If `creating` reappeared after a power cut, the next start would delete a database that has runs.
    folder = os.open(".", os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
    Path("ready.new").write_text(json.dumps({"pid": pid, "keeper_pid": os.getpid()}))
    os.replace("ready.new", "ready.json")


def _take(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _end_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


if __name__ == "__main__" and os.fork() == 0:  # Forked, so that no client has a child to reap.
    os.umask(0o077)
    keep(int(sys.argv[1]), sys.argv[2:])
