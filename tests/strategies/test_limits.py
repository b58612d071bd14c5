"""The shapes at their stated limits, and interrupted at any moment."""

import time

import pytest

from perdure import Agent, Pipeline, Step, define_agent
from perdure.core import limits
from perdure.testing import calls, replay, scripted
from support.shapes import HOLDERS, around, speaker

pytestmark = [pytest.mark.soak, pytest.mark.timeout(600)]


def test_the_widest_parallel_team_runs(runtime):
    model = scripted("An answer. " * 500)
    members = [Agent(f"m{number}", model) for number in range(limits.MAX_MEMBERS)]

    result = runtime.run(Agent("wide", agents=members, strategy="parallel"), "A request. " * 500)

    assert result.is_success and list(result.sub_results) == [member.name for member in members]


def test_the_longest_pipeline_rolls_back(runtime):
    undone = []

    def count(value: dict) -> dict:
        assert value["n"] < limits.MAX_STEPS - 1
        return {"n": value["n"] + 1, "padding": "x" * 15_000}

    def undo(value: dict) -> None:
        undone.append(value["n"])

    steps = [Step(count, name=f"s{number}", rollback=undo) for number in range(limits.MAX_STEPS)]

    assert runtime.run(Pipeline("long", steps=steps), {"n": 0}).stop_reason == "step_failed"
    assert undone == list(range(limits.MAX_STEPS - 1, 0, -1))


def test_a_supervisor_runs_its_most_tasks_from_one_turn(runtime):
    task = calls("create_task", agent="worker", prompt="Work")
    boss = speaker("lead", sum([task] * 99, task), "Done.", agents=[speaker("worker")], strategy="supervisor")

    assert [child.is_success for child in runtime.run(boss, "Go").children] == [True] * 100


@pytest.mark.parametrize("interrupt", ["cancel", "stop"])
@pytest.mark.parametrize("shape", [shape for shape in HOLDERS if shape != "manual"])
def test_an_interruption_at_any_moment_leaves_no_step_half_undone(runtime, shape, interrupt):
    for delay in (0, 0.02, 0.05, 0.1, 0.2, 0.4):
        held = set()
        steps = [
            Step(
                lambda _, n=name, held=held: held.add(n) or n,
                name=name,
                rollback=lambda n, held=held: held.remove(n),
            )
            for name in "ab"
        ]
        inner = around(shape, Pipeline("inner", steps=steps))
        gate = define_agent(str.upper, name="gate", approval_required=True)
        handle = runtime.start(Pipeline("outer", steps=[inner, gate]), "Go")
        time.sleep(delay)
        getattr(handle, interrupt)()
        for event in handle.events():
            if event.approval and interrupt == "stop":
                handle.reject("No.", event.approval_id)
        result = handle.wait()

        assert not result.is_success
        assert not held or "Outcome unknown" in result.error, result
        assert replay(handle.history())
