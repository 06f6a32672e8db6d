"""The examples and the benchmark."""

import runpy
from pathlib import Path

import pytest

from benchmarks import muzero as benchmark

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_muzero_learns_catch():
    returns = runpy.run_path(str(EXAMPLES / "muzero_catch.py"))["main"](["--small"])
    assert returns[0] < 0.5
    assert max(returns) == 1


def test_the_moved_program_answers_as_it_does_on_mctx(tmp_path):
    moved, original = EXAMPLES / "from_mctx.py", tmp_path / "on_mctx.py"
    original.write_text(moved.read_text().replace("import jaxmcts.muzero as mctx", "import mctx"))
    got, want = (runpy.run_path(str(path))["main"](["--small"]) for path in (moved, original))
    assert list(map(float, got)) == pytest.approx(list(map(float, want)), abs=0.03)
    assert min(got[1:]) > got[0] + 0.3


def test_the_benchmark_prints_a_row(capsys):
    benchmark.main("--policies gumbel --sizes 2x4 --actions 3 --seconds 0 --ours-only".split())
    assert "| gumbel | 2 x 4 | 3 |" in capsys.readouterr().out
