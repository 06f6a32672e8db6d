"""The benchmarks' own machinery, and the chess example."""

import runpy
import sys
from pathlib import Path

import jax
from numpy.testing import assert_allclose

from benchmarks import peer, setups


def test_the_repaired_mctx_gives_the_results_of_stock_mctx():
    game, evaluate, _ = setups.small("connect-four", None)
    roots, key = setups.openings(game, 8), jax.random.key(0)
    stock, repaired = (
        jax.jit(peer.mctx_on_game(game, evaluate, 48, repaired=r, gumbel=True))(roots, key)[1]
        for r in (False, True)
    )
    assert_allclose(repaired, stock, atol=1e-5)


def test_the_chess_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chess_search", "--small"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/chess_search.py"), run_name="__main__")
    assert capsys.readouterr().out.count("truncated nodes 0") == 3
