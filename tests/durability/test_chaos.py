"""The chaos command in short, and proof that its checker can fail."""

import copy
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "chaos"


def chaos(arguments):
    command = [sys.executable, CHAOS, *arguments.split()]
    ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    return ended.returncode, ended.stdout


@pytest.mark.timeout(400)
def test_every_guarantee_holds_through_each_kind_of_fault():
    code, report = chaos("run --runs 18 --faults 5 --workers 2 --at-once 9")

    assert (code, report.count("faults: "), report.splitlines()[-1]) == (0, 5, "Every check held."), report


def test_an_engine_that_skips_approvals_fails_the_check():
    code, report = chaos("run --runs 2 --faults 0 --workers 1 --sabotage approval")

    assert code == 1 and "BROKEN unapproved call ran" in report, report


@pytest.mark.soak
def test_an_engine_that_retries_once_calls_fails_the_check():
    code, report = chaos("run --runs 150 --faults 30 --workers 1 --sabotage once")

    assert code == 1 and "BROKEN once call ran 2 times" in report, report


@pytest.fixture
def checker(monkeypatch):
    monkeypatch.syspath_prepend(CHAOS)
    return importlib.import_module("checker")


@pytest.fixture
def entries(checker):
    """The ledger of one faultless run, by a name for each entry."""
    step = {"kind": "step", "job": "j", "agent": "a", "pid": 1, "at": 2}
    output = f"a0={checker.receipt('j', 'a', 0)} a1={checker.receipt('j', 'a', 1, 50)} heard=1"
    job = {"shape": "chat", "clerks": "a", "tools": ["write", "gated"], "session": "s"}
    return {
        "job": {"kind": "job", "job": "j", **job},
        "write": {**step, "position": 1, "tool": "write", "cents": 100, "key": "k1"},
        "again": {**step, "position": 1, "tool": "write", "cents": 100, "key": "k1"},
        "turn": {**step, "position": 2},
        "decision": {**step, "kind": "decision", "position": 3, "cents": 50, "at": 1},
        "gated": {**step, "position": 3, "tool": "gated", "cents": 50, "key": "k2"},
        "end": {
            "kind": "end",
            "job": "j",
            "status": "COMPLETED",
            "output": output,
            "error": "",
            "events": [],
        },
    }


def repeat(name):
    return lambda entries: entries.update(repeated=copy.copy(entries[name]))


def change(name, **fields):
    return lambda entries: entries[name].update(fields)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda entries: entries.pop("end"), "lost or stuck"),
        (change("end", status="FAILED"), "wrong ending"),
        (change("end", output="a0=unknown a1=unknown"), "wrong answer"),
        (lambda entries: entries.pop("gated"), "never ran"),
        (repeat("gated"), "once call ran 2 times"),
        (lambda entries: entries.pop("decision"), "unapproved call ran"),
        (change("decision", cents=None), "unapproved call ran"),
        (change("decision", at=3), "unapproved call ran"),
        (change("gated", cents=100), "unapproved call ran"),
        (repeat("write"), "earlier step ran again"),
        (change("again", key="k3"), "idempotency key"),
        (change("gated", key="k1"), "idempotency key"),
        (change("end", events=[["run", 1], ["run", 3]]), "events lost"),
        (change("end", output="heard=2"), "conversation lost"),
    ],
)
def test_the_checker_names_each_broken_guarantee(checker, entries, damage, problem):
    assert checker.check(entries.values()).problems == []
    damage(entries)

    assert any(problem in found for found in checker.check(entries.values()).problems)


@pytest.mark.parametrize(("frozen", "late", "problems"), [(1, 1, 0), (2, 1, 1), (1, 0, 1)])
def test_a_freeze_excuses_only_the_step_that_its_worker_was_beginning(checker, frozen, late, problems):
    def step(position, pid):
        return {"kind": "step", "job": "j", "agent": "a", "position": position, "pid": pid}

    freeze = {"kind": "fault", "fault": "freeze worker", "target": frozen}

    assert (
        len(checker.check([step(0, 1), freeze, step(1, 3), step(2, 3), step(late, 1)]).problems) == problems
    )
