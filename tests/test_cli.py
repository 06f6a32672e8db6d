import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxmcts.cli import main

QUICK = "--network uniform -n 200"
NIM = """
import dataclasses
import jax.numpy as jnp

@dataclasses.dataclass(frozen=True)
class Nim:
    stones: int = 6
    num_actions = 3
    num_players = 2
    def init(self, key): return {"left": jnp.int32(self.stones), "mover": jnp.int32(0)}
    def step(self, s, action): return {"left": s["left"] - action - 1, "mover": 1 - s["mover"]}
    def to_play(self, s): return s["mover"]
    def legal_actions(self, s): return jnp.arange(3) < s["left"]
    def is_terminal(self, s): return s["left"] == 0
    def rewards(self, s):
        return jnp.where(jnp.arange(2) == s["mover"], -1.0, 1.0) * self.is_terminal(s)
    def observe(self, s): return s["left"]
"""


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in an empty folder, and returns what it printed, or its one-line error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "cli_nim.py").write_text(NIM)

    def run(command, *more, typed="", fails=False):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        status = main([*command.split(), *more])
        out, err = capsys.readouterr()
        assert bool(status) == fails, err
        if fails:
            assert (out, err.count("\n")) == ("", 1)
        return err if fails else out

    return run


def test_search_finds_a_win_however_the_moves_are_typed(cli):
    spellings = [["445566"], ["4, 4, 5,5 66"], ["44", "55", "66"]]
    answers = [cli(f"search Connect4 {QUICK} --json --moves", *moves) for moves in spellings]
    assert len(set(answers)) == 1
    answer = json.loads(answers[0])
    assert answer["action"] in (2, 6)
    assert answer["principal_variation"] == [answer["move"]] == [str(answer["action"] + 1)]
    assert answer["value"] > 0.8
    assert sum(answer["policy"]) == pytest.approx(1)
    assert sum(answer["visit_count"]) == 199
    text = cli(f"search connect-four {QUICK} --moves 445566")
    assert ". . . X X X .\n" in text
    assert f"Best move  {answer['move']}\n" in text


def test_the_expected_line_is_legal_in_open_spiel(cli):
    pyspiel = pytest.importorskip("pyspiel")
    answer = json.loads(cli(f"search connect-four {QUICK} --json --moves 4444443"))
    state = pyspiel.load_game("connect_four").new_initial_state()
    assert len(answer["principal_variation"]) > 1
    for column in [*"4444443", *answer["principal_variation"]]:
        assert int(column) - 1 in state.legal_actions()
        state.apply_action(int(column) - 1)


@pytest.mark.parametrize("engine", ["", "--search RMCTS --rounds 4", "--search gumbel"])
def test_each_search_solves_a_game_from_the_current_folder(cli, engine):
    answer = json.loads(cli(f"search cli_nim:Nim:stones=7 --moves 0 --json {QUICK} {engine}"))
    assert (answer["move"], answer["to_play"], answer["board"]) == ("1", 1, "left 6\nmover 1")


def test_a_state_may_hold_a_random_key(cli):
    keyed = """
class Keyed(Nim):
    def init(self, key): return super().init(key) | {"key": key}
    def step(self, s, action): return s | super().step(s, action)
"""
    Path("cli_keyed.py").write_text(NIM + keyed)
    assert json.loads(cli(f"search cli_keyed:Keyed --moves 0 --json {QUICK}"))["move"] == "0"


def test_the_expected_line_stops_at_chance(cli):
    answer = json.loads(cli("search pig --moves R2 -n 200 --json"))
    assert (answer["principal_variation"], answer["network"]) == (["roll"], "rollouts")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("search checkers", "unknown game 'checkers'"),
        ("search connect-four --moves 4444444", "move 7: 4 is not legal"),
        ("search connect-four --moves 48", "cannot read move 2, '8'"),
        ("search connect-four --moves 4455667 --network uniform", "the game is over"),
        ("search connect-four --moves 44556671", "move 8: the game is already over"),
        ("search cli_nim:Nim:stones=7 --moves 3", "3 is not an id from 0 to 2"),
        ("search cli_nim.py:Nim:stones=7 --moves a1", "moves are action ids"),
        ("search connect-four -n 0", "expected a whole number from 1"),
        ("search connect-four -n 1,000,000,000", "the limit is 4"),
        ("search connect-four --rounds 4", "puct takes no rounds: add --search rmcts"),
        ("search connect-four --network uniform --c-puct -1", "c_puct must be at least 0"),
        ("search connect-four --network runs/none", "no network at runs/none"),
        ("search connect-four --network othello", "for another game"),
        ("search", "required: game"),
        ("solve", "invalid choice: 'solve'"),
        ("view connect-four -n 300000", "at most 200000"),
        ("view connect-four --out cli_nim.py", "is not a tree's page"),
        ("play connect-four --seat 3", "--seat must be 1 to 2"),
        ("match pig minimax random", "cannot read the agent 'minimax'"),
        ("match pig puct:depth=3 random", "cannot read the agent 'puct:depth=3'"),
        ("match pig . random", "as in puct:network=."),
        ("match pig random policy:n=9", "policy takes no simulations"),
        ("search connect-four --network uniform --c_puct=-1", "c_puct must be at least 0"),
        ("search connect-four --network=runs/my_run", "no network at runs/my_run"),
        ("match pig random policy:simulations=9", "policy takes no simulations"),
    ],
)
def test_a_mistake_gets_one_line(cli, command, message):
    assert message in cli(command, fails=True)
    assert Path("cli_nim.py").read_text() == NIM


def test_without_a_command_it_prints_its_help_or_version(cli):
    assert cli("").startswith("usage: jaxmcts")
    assert cli("--version").endswith(f", jax {jax.__version__}\n")


def test_view_writes_a_page_and_may_replace_it(cli):
    for moves in ("4", "45"):
        assert "pages/tree.html" in cli(
            f"view connect-four {QUICK} -o pages/tree.html --moves {moves}"
        )
    assert "connect-four after 45 " in Path("pages/tree.html").read_text()


def test_match_reports_from_the_first_agents_side(cli):
    command = (
        "match cli_nim:Nim:stones=7 PUCT:Num_Simulations=200,network=uniform random --games 40"
    )
    answer = json.loads(cli(f"{command} --opening-moves 0 --json"), parse_constant=pytest.fail)
    low, high = answer["score_interval"]
    assert 0.5 < low < answer["score"] <= high
    assert answer["num_games"] == 40
    assert f"score {answer['score']:.1%}" in cli(f"{command} --opening-moves 0")


def test_proven_moves_are_marked(cli):
    command = "search connect-four --network uniform -n 400 --moves"
    rows = {line[0]: line for line in cli(f"{command} 171727").splitlines() if "%" in line}
    assert "loses" in rows["1"] and "loses" not in rows["7"]
    assert re.search(r"\n1 .* wins\n", cli(f"{command} 171716"))
    assert json.loads(cli(f"{command} 171716 --json"))["proven"][0] is True


def test_play_forgives_mistakes_and_ends_with_a_verdict(cli):
    typed = "undo\n9\n1 2\n\nmoves\nhint\n1\nUNDO\n3\n"
    out = cli(f"play connect-four {QUICK} --moves 445566", typed=typed)
    for reply in ("cannot read '9'", "one move at a time", "1 2 3 4 5 6 7\nYour", "would play"):
        assert reply in out
    assert "The engine plays" in out
    assert out.endswith("Goodbye.\n")
    command = f"play cli_nim:Nim:stones=7 {QUICK}"
    assert cli(command, typed="undo\n0\nundo\n2\n2\n1\n0\n").endswith("You win.\n")
    assert cli(f"{command} --seat 2", typed="0\n").endswith("You lose.\n")


def test_play_rolls_the_dice(cli):
    out = cli("play pig -n 200 --seed 1", typed="r\n" * 20)
    assert out.splitlines()[-1] in ("You win.", "You lose.", "A draw.")


def test_play_under_fog_shows_only_the_persons_view(cli):
    out = cli("play frontier:size=6,rounds=1 --network uniform -n 4 --worlds 2", typed="end\n")
    assert "A to play" in out
    assert "B to play" not in out
    assert "The engine plays" not in out
    assert out.splitlines()[-1] in ("You win.", "You lose.", "A draw.")


def test_the_command_needs_no_extra_and_compiles_nothing_the_second_time(tmp_path):
    for package in ("flax", "optax", "orbax", "rich", "matplotlib", "pgx"):
        (tmp_path / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_COMP")}
    env |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}

    def run(command):
        arguments = [sys.executable, "-m", "jaxmcts", *command.split()]
        return subprocess.run(
            arguments, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )

    def programs():
        return sorted(path.name for path in (tmp_path / "jaxmcts").glob("*-cache"))

    first, compiled = run("search connect-four --moves 44556 --json"), programs()
    assert first.returncode == 0, first.stderr
    assert json.loads(first.stdout)["network"] == "connect-four"
    assert len(compiled) == 3  # A step, the search and the board.
    assert (
        json.loads(run("search connect-four --moves 121314 --seed 7 --json").stdout)["move"] == "1"
    )
    assert programs() == compiled
    train = run("train connect-four --iterations 1 --out run")
    assert train.returncode == 1
    assert train.stderr.endswith("pip install '.[train]' in a clone\n")
    assert train.stderr.count("\n") == 1
