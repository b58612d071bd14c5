"""The `perdure` command in a real process, on a pseudo-terminal."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
import threading
from contextlib import suppress

from support.processes import TESTS, eventually

_OWN_CONTROLS = re.compile(r"\x1b\[[0-9;?]*[mhlAK]|\r")
# The program takes the terminal as its own, so that Ctrl-C reaches it.
_START = "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); import perdure.cli.__main__"


class Terminal:
    def __init__(self, *args, **env):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 30, 120, 0, 0))
        self._data, self._read = b"", 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, args)],
            env={**os.environ, "TERM": "xterm-256color", "COLUMNS": "120", "PYTHONPATH": str(TESTS), **env},
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
        )
        os.close(slave)
        self._reader = threading.Thread(target=self._collect, daemon=True)
        self._reader.start()

    def _collect(self):
        with suppress(OSError):
            while chunk := os.read(self._master, 65536):
                self._data += chunk

    @property
    def raw(self):
        return self._data.decode(errors="replace")

    @property
    def text(self):
        """All that was written, less colours and the spinner's cursor movements."""
        return _OWN_CONTROLS.sub("", self.raw)

    def expect(self, text):
        """Wait for text that comes after whatever was last expected."""

        def appeared():
            assert text in self.text[self._read :], self.text[-3000:]
            return True

        eventually(appeared)
        self._read = self.text.index(text, self._read) + len(text)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def wait(self):
        code = self.process.wait(60)
        self._reader.join(10)
        return code

    def close(self):
        self.process.kill()
        self.wait()
        os.close(self._master)
