"""A page's `python` blocks run in order as one script. Blocks fenced as `py` are fragments."""

import os
import re
import runpy
import subprocess
import sys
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
            assert anchor.removesuffix("-1") in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]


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


def test_the_tutorial_does_what_it_says(perdure_env, tmp_path):
    """Its `py` blocks are files, its `sh` blocks are commands, and its `text` blocks are what they print."""
    blocks = re.findall(r"^```(py|sh|text)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.M | re.S)
    for source in (text for kind, text in blocks if kind == "py"):
        (tmp_path / source.split()[1]).write_text(source)
    printed = subprocess.run(
        ["sh", "-ec", "".join(text for kind, text in blocks if kind == "sh")],
        cwd=tmp_path,
        env={**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout

    *shown, tested = (text for kind, text in blocks if kind == "text")
    assert printed.startswith("".join(shown)) and tested.strip() in printed


def test_the_reference_is_up_to_date_and_describes_every_name():
    page = runpy.run_path(str(ROOT / "docs/write_reference.py"))["page"]()
    assert page == (ROOT / "docs/reference.md").read_text(), "Run: make reference"
    assert re.findall(r"### `(\w+)`\n\n(?:```text\n[^`]*```\n\n)?\n", page) == []


def test_no_command_installs_a_package_by_our_name():
    """The name is not ours on any index, so such a command would fetch a stranger's package."""
    sources = [
        *PAGES,
        *(path for folder in (ROOT / "src/perdure").iterdir() for path in folder.glob("**/*.py")),
    ]
    assert [path.name for path in sources if re.search(r"pip install ['\"]?perdure", path.read_text())] == []
