import doctest
import functools
import re
import runpy
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

import jaxmcts
import jaxmcts.games
import jaxmcts.muzero

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(text):
    """Each block's code, after enough blank lines for a traceback to give the page's numbers."""
    blocks = re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.M | re.S)
    return ["\n" * text.count("\n", 0, b.start(2)) + textwrap.dedent(b[2]) for b in blocks]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    text, module = page.read_text("utf-8"), types.ModuleType("docs_page")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dataclasses look their module up.
    blocks = python_blocks(text)
    assert len(blocks) == text.count("```python")
    for block in blocks:
        exec(compile(block, str(page), "exec"), vars(module))


@pytest.mark.parametrize(
    "search",
    [
        *(getattr(jaxmcts, x) for x in "mcts puct gumbel rmcts belief_search".split()),
        jaxmcts.muzero.muzero_policy,
    ],
)
def test_a_searchs_example_prints_what_it_says(search):
    names = dict(jax=jax, jnp=jax.numpy, jaxmcts=jaxmcts, functools=functools)
    example = doctest.DocTestParser().get_doctest(search.__doc__, names, search.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


def test_links_lead_to_files():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
        targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
        broken += [(page.name, to) for to in targets if not (page.parent / to).exists()]
    assert not broken


def test_the_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["reference"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == page, "run python docs/make_api.py"
