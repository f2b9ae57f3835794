"""The README's and the docs' code runs, and so do the examples."""

import re
import runpy
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    before = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.quick] * (page.name == "README.md"))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
def test_code_runs_and_prints_what_is_shown(page, capsys):
    """A text block straight after a code block is its output."""
    scope = {}
    for number, (code, shown) in enumerate(BLOCK.findall(page.read_text())):
        exec(compile(code, f"{page.name}, block {number}", "exec"), scope)
        printed = capsys.readouterr().out
        if shown:
            assert printed.split() == shown.split()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_demo_gives_the_published_figures(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    scope = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    assert "P(six) = 0.34749" in printed
    assert "15,992 rows to 52 targets" in printed
    assert "185 treated men: 1571.37" in printed
    assert scope["matrix"].shape == (2000, 2000)
