from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from perdure import Agent, AgentRuntime, DefinitionError, ScheduleNotFoundError
from perdure.sdk.client.schedule_spec import duration, timetable
from perdure.testing import scripted
from support.processes import eventually, pending
from support.replays import runs_replayed


def named(runtime, name):
    return next((schedule for schedule in runtime.schedules() if schedule.name == name), None)


def test_scheduled_runs_are_ordinary_runs_until_the_schedule_is_paused_or_deleted(runtime, shop):
    agent = shop.agent("ticker", approval=True, instructions="Help. " * 8_000)
    made = runtime.schedule(agent, "Refund A7", name="tick", every="1s", context={"tenant": "acme"})
    assert (made.agent, made.prompt, made.every) == ("ticker", "Refund A7", timedelta(seconds=1))

    [listed] = eventually(lambda: runtime.runs(agent="ticker"))
    assert (listed.prompt, listed.tenant) == ("Refund A7", "acme")
    run = runtime.handle(listed.workflow_id)
    pending(run)
    assert eventually(lambda: (now := named(runtime, "tick")).skipped and now).recent_runs == (
        run.workflow_id,
    )

    assert runtime.pause_schedule("tick").next_times == ()
    run.approve()
    assert run.wait().output == "Refunded."
    assert runs_replayed(run.history()) == 1
    assert runtime.schedule(agent, "Again", name="tick", every=1, context={"tenant": "acme"}).is_paused
    assert named(runtime, "tick").started == 1

    runtime.resume_schedule("tick")
    later = runtime.handle(eventually(lambda: named(runtime, "tick").recent_runs[:-1])[0])
    runtime.delete_schedule("tick")
    assert named(runtime, "tick") is None
    pending(later)
    assert later.get_status().prompt == "Again"
    later.cancel()
    for act in (runtime.pause_schedule, runtime.resume_schedule, runtime.delete_schedule):
        with pytest.raises(ScheduleNotFoundError, match="no schedule 'tick'"):
            act("tick")


def test_with_overlap_queue_one_run_follows_the_open_one(runtime, shop):
    runtime.schedule(shop.agent("queuer", approval=True), "Refund A7", name="line", every=1, overlap="queue")
    [first] = eventually(lambda: (now := named(runtime, "line")).skipped and now).recent_runs
    # No more times come, so a second run can only be the one that was queued.
    runtime.schedule(shop.agent("queuer"), "Refund A7", name="line", every="500w", overlap="queue")
    runtime.handle(first).cancel()
    second, _ = eventually(lambda: len(runs := named(runtime, "line").recent_runs) > 1 and runs)
    runtime.delete_schedule("line")
    assert runtime.handle(second).wait().output == "Refunded."


def test_runs_start_with_no_worker_up_and_form_one_conversation(perdure_env):
    agent = Agent("diary", scripted(lambda request: str(len(request.messages))))
    with AgentRuntime(worker=False, task_queue="diary") as client:
        client.schedule(agent, "Write", name="diary", every="1s", overlap="allow", session_id="days")
        eventually(lambda: named(client, "diary").started >= 2)
        run_ids = client.pause_schedule("diary").recent_runs
        client.delete_schedule("diary")
        with AgentRuntime(agent, task_queue="diary"):
            lengths = sorted(int(client.handle(run_id).wait().output) for run_id in run_ids)
    assert len(set(lengths)) == len(run_ids) >= 2


def test_cron_means_what_it_does_in_a_crontab_in_the_given_zone(runtime):
    agent = Agent("digest", scripted("News."))

    def times(cron, zone="UTC"):
        made = runtime.schedule(agent, "Go", name="news-desk", cron=cron, timezone=zone)
        return [time.astimezone(ZoneInfo(made.timezone)) for time in made.next_times]

    weekdays = times(" 30 9  * * MON-FRI ", "asia/tokyo")
    assert {(time.hour, time.minute, time.isoweekday()) for time in weekdays} == {
        (9, 30, day) for day in range(1, 6)
    }
    either = times("0 0 1-20 * 7")
    assert all(time.day <= 20 or time.isoweekday() == 7 for time in either)
    assert any(time.isoweekday() != 7 for time in either)
    assert {time.hour for time in times(["@daily", "0 12 * * *"])} == {0, 12}

    with pytest.raises(DefinitionError, match="cannot keep the schedule"):
        runtime.schedule(agent, "Go", name="other", cron="61 * * * *")
    with pytest.raises(DefinitionError, match="cannot keep the schedule"):
        times("0 25 * * *")
    with pytest.raises(DefinitionError, match="another agent or tenant"):
        runtime.schedule(agent, "Go", name="news-desk", cron="@daily", context={"tenant": "other"})
    with pytest.raises(DefinitionError, match="letters, digits"):
        runtime.schedule(agent, "Go", name="a.b", cron="@daily")
    assert named(runtime, "news-desk").cron == ("@daily", "0 12 * * *")
    runtime.delete_schedule("news-desk")


@pytest.mark.parametrize(
    ("given", "seconds"),
    [("90s", 90), ("1h30m", 5400), (" 2 Days ", 172_800), ("1.5 hours", 5400), (60, 60), ("1 week", 604_800)],
)
def test_an_interval_is_read_as_people_write_it(given, seconds):
    assert duration(given, "every").total_seconds() == seconds


@pytest.mark.parametrize(
    ("cron", "every", "zone", "problem"),
    [
        (None, None, None, "one of `cron` and `every`"),
        ("@daily", "1h", None, "one of `cron` and `every`"),
        *((None, every, None, "written with a unit") for every in ("15", "1 month", "5ms", 0, -1, True, 0.5)),
        (None, "1d", "Europe/Paris", "takes no time zone"),
        ("0 0 9 * * *", None, None, "five fields"),
        ("CRON_TZ=UTC 0 9 * *", None, None, "five fields"),
        ("0 0 30 2 *", None, None, "never comes"),
        ("@daily", None, "New York", "such as America/New_York"),
    ],
)
def test_an_unclear_timetable_is_refused(cron, every, zone, problem):
    with pytest.raises(DefinitionError, match=problem):
        timetable(cron, every, zone)
