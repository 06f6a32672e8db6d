"""The training examples, at their small sizes."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("flax_training_step", r"step 20: loss \d\.\d+"),
        ("alphazero_puct", r"against 200 rollouts a move: score .* 8 games"),
        ("alphazero_rmcts", r"against none: score .* 8 games"),
        ("own_resnet", r"against random moves: score .* 8 games"),
        ("own_transformer", r"against random moves: score .* 8 games"),
        ("tensorboard_logging", "Wrote the logs to runs/example-tensorboard-logs"),
        ("own_game", "Winning moves found: 9 of 9"),
    ],
)
def test_an_example_runs(name, ending, quickly, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, "--small"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(f"{ending}$", capsys.readouterr().out)
