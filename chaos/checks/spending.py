"""A run's `usage` counts every model call that was paid for, and no worker pays twice for one turn."""

from collections import Counter


def check(facts, counts):
    paid = Counter(step["job"] for step in facts.of("step") if step.get("paid"))
    counts["model calls paid for"] = paid.total()
    counts["model calls refused with 429"] = len(facts.of("refusal"))
    for name, end in facts.ends.items():
        requests, lost = end["usage"]["requests"], end["usage"].get("lost_requests", 0)
        counts["model calls in usage"] += requests
        counts["model calls in usage as lost"] += lost
        if end["status"] == "COMPLETED" and requests < paid[name]:
            yield f"paid calls missing from usage: {name} paid for {paid[name]} and counts {requests}"
        if requests - lost > paid[name]:
            yield f"unpaid calls in usage: {name} paid for {paid[name]} and counts {requests}, {lost} as lost"
    for place, steps in facts.steps.items():
        for pid, times in Counter(step["pid"] for step in steps if step.get("paid")).items():
            if times > 1:
                yield f"one worker paid {times} times for a turn: {place} in process {pid}"
