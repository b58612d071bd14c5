"""A page's `python` blocks run in order as one script. Blocks fenced as `py` are fragments."""

import re
from pathlib import Path

import pytest

from support.scripts import run_script

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_a_pages_examples_run(page, perdure_env, model_server, tmp_path):
    (script := tmp_path / "page.py").write_text(code_in(page))
    assert "Traceback" not in run_script(script, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize(
    ("example", "typed", "shows"),
    [
        ("weather", "", "72°F and sunny"),
        ("weather_stream", "", "get_weather returned"),
        ("weather_class", "", "-> 26"),
        ("approvals", "y\n", "Refunded 4200 cents"),
        ("approvals", "n\n", "The reviewer said no"),
        ("teams", "", "parallel, by researcher and writer"),
    ],
)
def test_an_example_runs(example, typed, shows, perdure_env, tmp_path):
    assert shows in run_script(ROOT / "examples" / f"{example}.py", tmp_path, typed)
