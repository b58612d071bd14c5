"""Every run ends as it should, with the right answer, and no event or message is lost or repeated."""

import re
from collections import defaultdict

from workload import CENTS, receipt

from checks.facts import AT_MOST_ONCE


def check(facts, counts):
    failures = {entry["job"]: entry["error"] for entry in facts.of("failure")}
    for name, job in facts.jobs.items():
        counts["runs"] += 1
        if not (end := facts.ends.get(name)):
            yield f"lost or stuck: {name} {failures.get(name, '')}"
            continue
        if end["status"] != "COMPLETED" and (job["shape"], end["status"]) != ("cancelled", "CANCELLED"):
            yield f"wrong ending: {name} is {end['status']}: {end['error']}"
        yield from _answer(facts, job)
        yield from _events(end)
    yield from _conversations(facts)


def _answer(facts, job):
    for place, tool, given in facts.findings(job):
        cents = facts.decisions[place]["cents"] if place in facts.decisions else CENTS
        if given == "unknown" and tool in AT_MOST_ONCE and cents:
            continue
        if given is None:
            yield f"wrong answer: {place} is not in {facts.ends[job['job']]['output'][:300]}"
            return
        if given != (receipt(*place[:2], place[2] // 2, cents) if cents else "refused"):
            yield f"wrong answer: {place} gave {given}"
        elif cents and place not in facts.steps:
            yield f"wrong answer: {place} gave a result and never ran"


def _events(end):
    numbers = defaultdict(list)
    for run, seq in end["events"]:
        numbers[run].append(seq)
    for run, seen in numbers.items():
        if seen != list(range(1, len(seen) + 1)):
            yield f"events lost or repeated: {run}"


def _conversations(facts):
    heard = defaultdict(list)
    for name, job in facts.jobs.items():
        if job["session"]:
            output = facts.ends.get(name, {}).get("output") or ""
            heard[job["app"], job["tenant"], job["session"]] += re.findall(r"heard=(\d+)", output)
    for session, counts in heard.items():
        if sorted(map(int, counts)) != list(range(1, len(counts) + 1)):
            yield f"conversation lost or repeated a message: {session} heard {counts}"
