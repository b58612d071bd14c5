"""Fixed stages of code, with no model: python examples/shapes/pipeline.py"""

from perdure import AgentRuntime, Budget, Pipeline


def trim(text: str) -> str:
    return text.strip()


def summarize(text: str) -> str:
    return f"Normalized text: {text}"


pipeline = Pipeline(name="normalize_and_summarize", steps=[trim, summarize])

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        messages = [{"role": "user", "content": "  Perdure documentation  "}]
        result = runtime.run(pipeline, messages, budget=Budget(seconds=30))
    for step in result.step_results:
        print(f"{step.name}: {step.status}, {step.output!r}")
    print(result.output)
