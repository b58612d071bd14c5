"""No step uses the worker, the code or the key of another application or tenant."""

from checks.facts import place_of


def check(facts, counts):
    name = "steps with another application's or tenant's code or key"
    counts[name] = 0
    for step in facts.of("step"):
        job = facts.jobs[step["job"]]
        others = {step["app"], *step.get("tenants", ())} - {job["app"], job["tenant"]}
        if others:
            counts[name] += 1
            yield f"another's code or key: {place_of(step)} used that of {' and '.join(sorted(others))}"
