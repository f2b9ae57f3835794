"""The README's and the docs' code runs, and so do the examples. The reference is complete."""

import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.test_surface import exported, members

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = sorted((ROOT / "docs" / "api").glob("*.md"))
MARKS = {"README": pytest.mark.quick}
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
        pytest.param(page, id=page.name, marks=MARKS.get(page.stem, ()))
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
@pytest.mark.long
def test_code_runs_and_prints_what_is_shown(page, capsys):
    """A text block straight after a code block is its output."""
    scope = {}
    for number, (code, shown) in enumerate(BLOCK.findall(page.read_text())):
        exec(compile(code, f"{page.name}, block {number}", "exec"), scope)
        printed = capsys.readouterr().out
        if shown:
            assert printed.split() == shown.split()


@pytest.mark.parametrize("page", PAGES + REFERENCE, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_reference_has_each_public_name_once_with_a_docstring():
    text = "".join(page.read_text() for page in REFERENCE)
    objects = {path: thing for path, thing in exported().items() if not inspect.ismodule(thing)}
    assert sorted(re.findall(r"^::: expfam_jax\.(\S+)$", text, re.MULTILINE)) == sorted(objects)
    # A dataclass with no docstring is given its signature as one.
    made_up = {path: f"{thing.__name__}(" for path, thing in objects.items()}
    assert [
        p for p, t in objects.items() if not t.__doc__ or t.__doc__.startswith(made_up[p])
    ] == []


def test_reference_shows_what_private_bases_add():
    config = (ROOT / "mkdocs.yml").read_text()
    listed = re.findall(r"\w+", re.search(r"inherited_members: \[(.*?)\]", config, re.DOTALL)[1])
    public = [thing for thing in exported().values() if inspect.isclass(thing)]
    for cls in public:
        shown = {name for base in cls.__mro__ if base in public for name in vars(base)}
        defined = {name for name in members(cls) if hasattr(cls, name)}
        assert defined - shown <= set(listed), cls


@pytest.mark.long
def test_cache_recipe_gives_hits_in_a_second_process(tmp_path):
    page = (ROOT / "docs" / "compilation.md").read_text()
    recipe = re.search(r"```sh\n(export JAX_.*?)```", page, re.DOTALL)[1]
    script = "import jax; from expfam_jax import families; jax.jit(families.Normal.fit)([1.0, 3.0])"
    command = ["sh", "-c", f'{recipe}exec "$0" -c "$1"', sys.executable, script]
    env = os.environ | {"HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
    first, second = (
        subprocess.run(
            command, env=env, cwd=ROOT, check=True, capture_output=True, text=True
        ).stderr
        for _ in range(2)
    )
    hit = "Persistent compilation cache hit"
    assert hit not in first
    assert second.count(hit) == second.count("Finished XLA compilation") > 0


@pytest.mark.long
def test_demo_gives_the_published_figures(capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    scope = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    printed = capsys.readouterr().out
    assert "P(six) = 0.34749" in printed
    assert "15,992 rows to 52 targets" in printed
    assert "185 treated men: 1571.37" in printed
    assert scope["matrix"].shape == (2000, 2000)


@pytest.mark.long
@pytest.mark.parametrize("name", ["regimes", "characters", "conditions"])
def test_example_draws_its_picture_and_prints_what_its_guide_shows(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["example"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    guide = next(text for page in PAGES if f"({name}.png)" in (text := page.read_text()))
    assert f"```text\n{capsys.readouterr().out}```" in guide
    assert Path(f"{name}.png").exists()
