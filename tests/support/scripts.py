"""Run a Python file in a process of its own, forked from one that has already paid for the imports."""

import multiprocessing
import os
import runpy
import sys

import pytest

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["perdure.sdk.client.sync", "perdure.worker.pool", "openai", "support.scripts"])


def run_script(path, folder, typed=""):
    """Return what it printed. A file that defines tests goes through pytest."""
    (folder / "typed").write_text(typed)
    process = _FORKS.Process(target=_main, args=(path, folder, dict(os.environ)))
    process.start()
    process.join(90)
    process.kill()
    printed = (folder / "printed").read_text()
    assert process.exitcode == 0, printed
    return printed


def _main(path, folder, env):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    log = os.open("printed", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv, sys.path[:0] = [str(path)], [str(path.parent)]
    with open("typed") as sys.stdin:
        if "\ndef test_" in path.read_text():
            sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", str(path)]))
        runpy.run_path(str(path), run_name="__main__")
