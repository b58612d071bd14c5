import runpy
from pathlib import Path

import pytest

from perdure.sdk.builder import shared_runtime

EXAMPLES = Path(__file__).parents[2] / "examples" / "shapes"
SHOWS = {
    "plain_loop": ["COMPLETED\nThe agent's wiring is healthy."],
    "pipeline": ["trim: completed, 'Perdure documentation'", "\nNormalized text: Perdure documentation"],
    "rollback": ["Charged 4200 cents\nRefunded 4200 cents\nReleased stock for A7", "'ship': 'failed'"],
    "custom_agent": ["characters=11", "COMPLETED"],
    "router": ["billing, by pattern", "general, by fallback"],
    "supervisor": ["['120 units', '80 units']", "(105 tokens in all)"],
    "builder": [
        "Pass only the city's name.",
        '[developer] {"functionName": "fetchWeatherInfo"',
        "31°C in Goa",
    ],
    "builder_agents": ["It has two steps. (4 messages)\nIt is sunny. (4 messages)"],
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_an_example_runs_as_it_stands(name, perdure_env, capsys):
    try:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    finally:
        if name.startswith("builder"):
            shared_runtime().shutdown()

    printed = capsys.readouterr().out
    assert [text for text in SHOWS[name] if text not in printed] == [], printed
