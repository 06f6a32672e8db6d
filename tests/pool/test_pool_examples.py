"""The examples of the pool and of belief search, at their small sizes."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("flaky_evaluator", r"Played \d{3} through [1-9]\d* failures, with 0 leaves pending"),
        ("frontier_under_fog", r"Player [0-3] won after \d+ actions"),
    ],
)
def test_an_example_runs(name, ending, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--small"])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert re.search(ending, capsys.readouterr().out)
