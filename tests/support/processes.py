"""Real processes for tests, and a way to learn what they did."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

TESTS = Path(__file__).parents[1]


def eventually(check, seconds=60, every=0.05):
    """The first true value of `check()`. A failed assertion in it counts as not yet."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            if value := check():
                return value
            problem = AssertionError(f"Still {value!r} after {seconds} s.")
        except AssertionError as error:
            problem = error
        if time.monotonic() > deadline:
            raise problem
        time.sleep(every)


def pending(handle, count=1):
    """A run's pending approvals, once there are `count` of them."""
    return eventually(lambda: len(found := handle.get_status().pending_approvals) == count and found)


class Ledger:
    """A file to which any process appends, and which outlives them all."""

    def __init__(self, path):
        self.path = Path(path)

    def add(self, entry):
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    @property
    def entries(self):
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]


class Processes:
    """Python programs in one folder, which can import `support`. Any left at the end are killed."""

    def __init__(self, folder):
        self.folder, self._started = Path(folder), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def write(self, name, source):
        (path := self.folder / name).write_text(textwrap.dedent(source))
        return path

    def start(self, *args, **env):
        """Run `python *args`."""
        self._started.append(process := Process(args, self.folder, env, len(self._started)))
        return process

    def worker(self, module, *agents, task_queue=None, **env):
        """Serve these agents of an importable module."""
        served = ", ".join(f"m.{name}" for name in agents)
        runtime = f"perdure.AgentRuntime(task_queue={task_queue!r})"
        return self.start("-c", f"import perdure, {module} as m; {runtime}.serve({served})", **env)


class Process:
    def __init__(self, args, folder, env, number):
        self._log = folder / f"process-{number}.log"
        env = {**os.environ, "PYTHONPATH": f"{folder}{os.pathsep}{TESTS}", "PYTHONUNBUFFERED": "1", **env}
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *map(str, args)],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self._log.read_text()

    def line(self, prefix):
        """The rest of the first line that it prints with this prefix."""

        def found():
            lines = [line for line in self.output.split("\n")[:-1] if line.startswith(prefix)]
            assert lines, self.output
            return lines

        return eventually(found, seconds=110)[0].removeprefix(prefix).strip()

    def wait(self, seconds=60):
        return self.popen.wait(seconds)

    def signal(self, number=signal.SIGTERM):
        self.popen.send_signal(number)

    def kill(self):
        self.popen.kill()
        self.popen.wait()
