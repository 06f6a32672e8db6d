"""The benchmarks' own machinery, and the chess example."""

import runpy
import sys
from pathlib import Path

import jax
import mctx
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmcts
from benchmarks import accelerator, deviceless, peer, setups, sweep


def test_the_repaired_mctx_gives_the_results_of_stock_mctx():
    game, evaluate, _ = setups.small("connect-four", None)
    roots, key = setups.openings(game, 8), jax.random.key(0)
    search = peer.policy_on_game(mctx, "gumbel", game, evaluate, 48)
    stock, repaired = peer.measure_variants(search, roots, key, at_least=0)
    assert stock.memory_bytes != repaired.memory_bytes  # They are two programs.
    assert_allclose(repaired.output[1], stock.output[1], atol=1e-5)


def test_mctx_with_our_rule_gives_our_visits():
    setup = setups.small("connect-four", None)
    arguments = setups.openings(setup.game, 8), jax.random.key(0)
    theirs = jax.jit(peer.policy_on_game(mctx, "textbook", *setup[:2], 12))(*arguments)
    ours = jax.jit(setups.searcher(jaxmcts.puct, setup, 12, c_puct=1.5))(*arguments)
    assert_allclose(ours[1], theirs[1], atol=1e-6)


def test_the_gpu_counts_follow_loops_and_branches():
    """The counting reads any backend's text, so the CPU's serves."""

    def search(x):
        def climb(_, x):
            x = jax.lax.while_loop(lambda x: x[0] % 4 > 0, lambda x: x + 1, x + 1)
            return jax.lax.cond(x[0] > 4, lambda: x * 1, lambda: x + x[::-1] * 0)

        return jax.lax.fori_loop(0, 3, climb, x)

    start = np.zeros(5, np.int32)
    text = jax.jit(lambda x: deviceless.traced(search, None, x)).lower(start).compile().as_text()
    counts = deviceless.count(text, deviceless.run_on_cpu(search, start))
    assert counts.is_complete and counts.launches >= 3 * (3 + 4)  # The turns and the tests.
    assert counts.waits == 3 * (4 + text.count(" conditional("))


def test_the_sweep_reports_a_cell(capsys):
    sweep.main("--games pig --sizes 2x3 --searches puct --interfaces pool_class".split())
    assert "| pig | 2 x 3 | pool_class | puct |" in capsys.readouterr().out


def test_a_sweep_cell_is_on_target_by_either_bound():
    def verdict(time, mctx):
        return sweep.Cell("pig", (1, 1), "batched", "puct", time, 10, mctx).on_target

    assert [verdict(11, 12), verdict(12, 35), verdict(12, 37)] == [True, False, True]


def test_the_accelerator_page_keeps_what_failed_and_late_steps_printed(tmp_path):
    (tmp_path / "late.py").write_text("import time; print('| --- |'); time.sleep(600)")
    plan = [
        accelerator.Step("Late", "late", 1, {"PYTHONPATH": str(tmp_path)}),
        accelerator.Step("Sound", "calendar 2000 1", 15),
        accelerator.Step("Broken", "calendar soon", 15),
    ]
    assert not accelerator.write_page(plan, tmp_path / "page.md", "Some GPU", 60)
    title, late, sound, broken = (tmp_path / "page.md").read_text().split("## ")
    assert "Some GPU" in title and "| --- |" in late and "Stopped after 2 s" in late
    assert "January 2000" in sound and "Failed" not in sound and "Failed with status 2" in broken


def test_the_accelerator_command_refuses_a_cpu(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(SystemExit):
        accelerator.main(["--out", str(tmp_path / "page.md")])
    assert "no GPU or TPU" in capsys.readouterr().err and not (tmp_path / "page.md").exists()


def test_the_chess_example_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["chess_search", "--small"])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/chess_search.py"), run_name="__main__")
    assert capsys.readouterr().out.count("truncated nodes 0") == 3
