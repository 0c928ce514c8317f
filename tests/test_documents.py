"""Everything that the manual shows is run as a user would run it."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_example_passes_its_own_checks(script, capsys):
    runpy.run_path(str(script))
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_page_runs_and_prints_what_it_shows(page, capsys):
    """A `text` block straight after a `python` block is its output."""
    text, namespace = page.read_text(encoding="utf-8"), {}
    for code, shown in re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S):
        exec(code, namespace)
        assert capsys.readouterr().out == shown
    for target in re.findall(
        r"\]\((?!http)([^)#]+)[^)]*\)", re.sub(r"```.*?```", "", text, flags=re.S)
    ):
        assert (page.parent / target).exists()


def test_reference_is_up_to_date():
    render = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["render"]
    is_current = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8") == render()
    assert is_current, "run python docs/make_reference.py"


def test_demo(tmp_path):
    command = [sys.executable, "-W", "error", "-m", "jaxgd", "--out", "pictures"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "x-optimum:-0.549 f-optimum:-1.488" in output
    assert "100.00% converged" in output
    assert len(list(tmp_path.glob("pictures/*.png"))) == 2
