"""A run says what went wrong on the way, even if it gave an answer."""

from perdure import Agent, AgentRuntime, Pipeline, Step, tool
from perdure.testing import calls, fails, scripted
from support.processes import eventually, pending
from support.shapes import speaker


def task(agent, **options):
    return calls("create_task", agent=agent, prompt="Work", **options)


def lead(*turns, agents, **settings):
    return Agent("lead", scripted(*turns, "Done."), agents=agents, strategy="supervisor", **settings)


def waiting(name):
    return speaker(name, calls("pay"), "Paid.", tools=[tool(lambda: "", name="pay", approval_required=True)])


def test_a_supervisor_that_is_refused_tasks_does_not_succeed(perdure_env):
    agent = lead(task("clerk") + task("clerk") + task("clerk"), agents=[speaker("clerk")], max_tasks=1)
    with AgentRuntime(history_events=10) as runtime:
        result = runtime.run(agent, "Go")

    assert (result.is_success, result.stop_reason, result.output) == (False, "max_tasks", "Done.")
    assert list(map(str, result.problems)) == [
        "lead: A task was refused: a run may create at most 1 tasks (max_tasks). (2 times)"
    ]


def test_a_member_that_failed_deep_down_shows_in_the_result_status_event_and_list(runtime):
    team = Agent(
        "team", agents=[lead(task("broken"), agents=[speaker("broken", fails(401))])], strategy="parallel"
    )
    handle = runtime.start(team, "Go")
    result = handle.wait()

    (problem,) = result.problems
    assert result.is_success and (problem.kind, problem.agent) == ("lost_member", "lead")
    assert problem.message == "broken did not finish (authentication)."
    assert handle.get_status().problems == list([*handle.events()][-1].problems) == [problem]
    listed = (handle.workflow_id, True)
    eventually(lambda: listed in [(run.workflow_id, run.has_problems) for run in runtime.runs(agent="team")])


def test_a_task_is_lost_if_the_answer_cuts_it_off_but_not_if_the_model_cancels_it(runtime):
    both = task("first", background=True) + task("second", background=True)
    agent = lead(both, calls("cancel_task", task_id="task-1"), agents=[waiting("first"), waiting("second")])

    assert [each.message for each in runtime.run(agent, "Go").problems] == [
        "second did not finish (cancelled)."
    ]


def test_a_cancelled_run_has_lost_no_members_but_tells_of_an_unread_message(runtime):
    handle = runtime.start(Agent("team", agents=[waiting("clerk")], strategy="sequential"), "Go")
    pending(handle)
    handle.send("Wait!")
    handle.cancel()

    assert [problem.kind for problem in handle.wait().problems] == ["unread_message"]


def test_a_rollback_that_failed_is_a_problem_of_its_own(runtime):
    steps = [Step(str.upper, name="hold", rollback=lambda _: 1 / 0), lambda _: 1 / 0]
    agent = Agent(
        "desk", scripted(calls("orders", request="A7"), "Done."), tools=[Pipeline("orders", steps=steps)]
    )

    assert [each.kind for each in runtime.run(agent, "Go").problems] == ["lost_member", "failed_rollback"]
