"""The benchmarks' own machinery, and the chess example."""

import runpy
import sys
from pathlib import Path

import jax
import mctx
from numpy.testing import assert_allclose

from benchmarks import peer, setups


def test_the_repaired_mctx_gives_the_results_of_stock_mctx():
    game, evaluate, _ = setups.small("connect-four", None)
    roots, key = setups.openings(game, 8), jax.random.key(0)
    search = peer.policy_on_game(mctx, "gumbel", game, evaluate, 48)
    stock, repaired = peer.measure_variants(search, roots, key, at_least=0)
    assert stock.memory_bytes != repaired.memory_bytes  # They are two programs.
    assert_allclose(repaired.output[1], stock.output[1], atol=1e-5)


def test_the_chess_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chess_search", "--small"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/chess_search.py"), run_name="__main__")
    assert capsys.readouterr().out.count("truncated nodes 0") == 3
