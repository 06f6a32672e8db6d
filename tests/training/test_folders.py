"""What a run's folder keeps, and what becomes of it when things go wrong."""

import codecs
import errno
import json
import logging
import os
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from tiny_run import COMMAND, GAME, ITERATIONS, SETTINGS, assert_same_run, checkpoints, contents
from toys import Position, build, end

from jaxmcts.arena.tournaments import fit_ratings
from jaxmcts.cli import main
from jaxmcts.training import Learner, StopTraining, load_evaluator, lock, save_network, train
from jaxmcts.training import checkpoints as storage
from jaxmcts.training.folder import read_metrics, thinned
from jaxmcts.training.names import describe
from jaxmcts.training.weights import history, read_network

pytestmark = pytest.mark.usefixtures("quickly")
FORMAT_1 = Path(__file__).with_name("format_1")


def edit_settings(folder, change):
    record = json.loads((folder / "run.json").read_text())
    change(record["settings"])
    (folder / "run.json").write_text(json.dumps(record))


def refusal(folder, capsys, *more):
    """The one line that the plain command prints, which must leave the folder as it is."""
    before = contents(folder)
    assert main([*COMMAND[:2], "--out", str(folder), "--iterations", "9", *more]) == 1
    assert contents(folder) == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize("name", ["exp[1]", "a[b]/c*d?/e f#%20é"])
def test_any_path_resumes(name, unbroken, tmp_path):
    def stop(metrics, _):
        if metrics["iteration"] == 2:
            raise StopTraining

    train(GAME, tmp_path / name, iterations=ITERATIONS, on_iteration=stop, quiet=True, **SETTINGS)
    assert checkpoints(tmp_path / name) == ["2"]
    train(GAME, tmp_path / name, quiet=True)
    assert_same_run(tmp_path / name, unbroken)


@pytest.mark.parametrize("under_brackets", [False, True])
def test_a_run_of_the_first_format_resumes(under_brackets, tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "run[1]")
    (folder / "network.npz").unlink()
    if under_brackets:  # There the release wrote all but these.
        (folder / "checkpoints/2/arrays/manifest.ocdbt").unlink()
        shutil.rmtree(folder / "checkpoints/2/arrays/d")
    train(GAME, folder, quiet=True)  # Already finished, so it only writes the network again.
    assert_same_run(folder, FORMAT_1)
    for iterations in (3, 4):
        train(GAME, folder, iterations=iterations, quiet=True)
    assert [line["iteration"] for line in read_metrics(folder)] == [1, 2, 3, 4]
    record = json.loads((folder / "run.json").read_text())
    assert (record["format"], record["settings"]["exploration"], record["changes"]) == (2, 1.5, [])


def test_a_checkpoint_that_does_not_load_replaces_nothing(copy, monkeypatch):
    def spoilt(path, like, read=storage._read_arrays, **options):
        if "unfinished" in str(path):
            shutil.rmtree(path / "params-0")
        return read(path, like, **options)

    monkeypatch.setattr(storage, "_read_arrays", spoilt)
    network = (copy / "network.npz").read_bytes()
    with pytest.raises(OSError, match="cannot write the checkpoint .*checkpoints/6"):
        train(GAME, copy, iterations=6, quiet=True)
    assert checkpoints(copy) == ["5"] and (copy / "network.npz").read_bytes() == network


def test_a_full_disk_gets_one_line(copy, capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "metrics.jsonl: No space left on device" in refusal(copy, capsys, "--quiet")


def test_files_past_a_size_limit_get_one_line(copy, spawn):
    code = """import resource, sys
from jaxmcts.cli import main
from jaxmcts.training.checkpoints import Checkpoints
def limited(*arguments, save=Checkpoints.save):
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    save(*arguments)
Checkpoints.save = limited
sys.exit(main(sys.argv[1:]))"""
    process = spawn("-c", code, *COMMAND, "--out", copy, "--iterations", 6, "--quiet")
    (line,) = process.communicate(timeout=120)[1].splitlines()
    assert line.endswith("checkpoints/6: File too large") and checkpoints(copy) == ["5"]


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda x: shutil.rmtree(x / "checkpoints"), "a new folder and --init-from"),
        (lambda x: shutil.rmtree(x / "checkpoints/5"), "a new folder and --init-from"),
        (lambda x: (x / "checkpoints/99").mkdir(), "99/notes.json': move it away to resume from 5"),
        (lambda x: shutil.rmtree(x / "checkpoints/5/arrays"), "cannot read the checkpoint"),
        (lambda x: edit_settings(x, lambda s: s.pop("width")), "run.json lacks the setting width"),
        (lambda x: edit_settings(x, lambda s: s.update(width="8")), "run.json has a wrong setting"),
        (lambda x: (x / "run.json").write_text("{"), "run.json is not JSON"),
        (lambda x: (x / "metrics.jsonl").write_text("\n{\n"), "line 2 of"),
    ],
)
def test_a_damaged_folder_gets_one_line(harm, message, copy, capsys):
    harm(copy)
    assert message in refusal(copy, capsys)


@pytest.mark.parametrize("setting", ["search", "network", "optimizer", "loss", "search_options"])
def test_code_that_a_folder_names_is_never_imported(setting, copy, tmp_path, capsys, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    value = {"rule": {"function": "planted:f"}} if setting == "search_options" else "planted:f"
    edit_settings(copy, lambda settings: settings.update({setting: value}))
    assert "planted:f, and code that a folder names is never imported" in refusal(copy, capsys)


def test_files_saved_by_an_editor_read_as_clean_ones(copy, unbroken):
    for name in ("run.json", "metrics.jsonl"):
        text = (copy / name).read_bytes().replace(b"\n", b"\r\n \r\n").rstrip()
        (copy / name).write_bytes(codecs.BOM_UTF8 + text)
    train(GAME, copy, quiet=True)
    assert_same_run(copy, unbroken)


class Plain:
    def __init__(self, sign):
        self._sign, self.num_actions, self.num_players = sign, 3, 2

    def __getattr__(self, name):
        return getattr(GAME, name)

    def rewards(self, state):
        return self._sign * GAME.rewards(state)


def test_a_plain_class_with_another_option_is_another_game(tmp_path):
    train(Plain(1), tmp_path, iterations=1, quiet=True, **SETTINGS)
    with pytest.raises(ValueError, match="another game, with _sign=1 and not -1"):
        train(Plain(-1), tmp_path, iterations=2)
    train(Plain(1), tmp_path, quiet=True)
    assert checkpoints(tmp_path) == ["1"]


def test_descriptions_differ_just_where_objects_do():
    class Slots:
        __slots__ = ("x",)

        def __init__(self, x):
            self.x = x

    def with_logger(x):
        return Plain((x, logging.getLogger(), with_logger))

    makers = [with_logger, Plain, Slots, optax.adamw, lambda x: lambda: x, lambda x: {"a": {x}}]
    for make in [*makers, lambda x: Plain(np.r_[np.zeros(5000), x, np.zeros(5000)])]:
        assert describe(make(1)) == describe(make(1)) != describe(make(2))


def test_a_folder_with_a_shipped_name_is_never_passed_over(unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("othello", "uniform"):
        shutil.copytree(unbroken, name)
        assert main(["search", "othello", "--network", name]) == 1
        assert f"names both {tmp_path / name} and a" in capsys.readouterr().err
    assert read_network("./othello")[0].num_actions == 3
    assert read_network("shipped:othello")[0].num_actions == 64
    assert main(["search", "othello", "-n", "2"]) == 0


def test_a_failing_callback_saves_first(copy):
    def fail(metrics, evaluate):
        save_network(evaluate, copy / "networks/mine.npz")
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        train(GAME, copy, iterations=9, on_iteration=fail, quiet=True)
    assert checkpoints(copy) == ["6"]
    np.testing.assert_equal(read_network(f"{copy}@mine"), read_network(copy))


def test_a_host_that_the_lock_does_not_reach_is_seen_by_its_beat(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_BEATS_TO_WATCH", 20)
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock.socket, "gethostname", lambda: threading.current_thread().name)
    with lock.claimed(tmp_path):
        monkeypatch.setattr(threading.current_thread(), "name", "second")
        with pytest.raises(ValueError, match="another process"), lock.claimed(tmp_path):
            pass
    (tmp_path / "lock").write_text("a-dead-host 7\n")
    with lock.claimed(tmp_path):
        assert "dead" not in (tmp_path / "lock").read_text()
    assert not contents(tmp_path)


def test_a_run_goes_on_with_named_changes(copy, unbroken):
    train(GAME, copy, learning_rate=0.5, quiet=True)  # At its limit, so nothing changes.
    train(GAME, copy, iterations=6, learning_rate=0.0, search="rmcts", search_options={"rounds": 2})
    train(GAME, copy, iterations=7, search="puct", quiet=True)
    assert [line["learning_rate"] for line in read_metrics(copy)[5:]] == [0, 0]
    train(GAME, copy, iterations=8, optimizer=optax.sgd(0.1), quiet=True)
    first, second, third = json.loads((copy / "run.json").read_text())["changes"]
    assert first == {
        "after_iteration": 5,
        "search": ["puct", "rmcts"],
        "search_options": [{}, {"rounds": 2}],
        "learning_rate": [0.007, 0.0],
    }
    assert second["search_options"] == [{"rounds": 2}, {}] and third["optimizer"][0] == "muon"
    np.testing.assert_equal(read_network(f"{copy}@5"), read_network(unbroken))


def test_history_is_thinned_evenly():
    kept = []
    for iteration in range(1, 1001):
        kept = thinned([*kept, iteration], 12)
    assert (len(kept), kept[0], kept[-1]) == (12, 1, 1000) and np.diff(kept).max() < 200


def test_a_collapse_shows_in_the_returns_and_spares_the_best(tmp_path, monkeypatch):
    def chain(moves):
        return Position({0: chain(moves - 1), 1: end(0)}) if moves else end(10)

    def sabotaged(learner, state, rate, iterate=Learner.iterate):
        state, progress = iterate(learner, state, rate)
        bias = np.float32([-30, 30, 0] if state.iteration >= 6 else [30, -30, 0])
        bias = jax.device_put(bias, state.average["head_bias"].sharding)
        return state._replace(average=state.average | {"head_bias": bias}), progress

    monkeypatch.setattr(Learner, "iterate", sabotaged)
    game = build([chain(6)], num_actions=2, num_players=1).game
    settings = SETTINGS | dict(num_simulations=1, search_options={"dirichlet_fraction": 0})
    train(game, tmp_path, iterations=9, quiet=True, **settings)
    lines = [(x["episode_return"], x["episode_length"]) for x in read_metrics(tmp_path)]
    assert lines[5] == (10, 6) and lines[-1] == (0, 1)
    biases = [read_network(f"{tmp_path}{name}")[1]["head_bias"][0] for name in ("@best", "")]
    assert biases == [30, -30]


def test_ratings_recover_those_that_made_the_scores():
    truth = np.array([0, 120, -300, 500])
    elo, _ = fit_ratings(1 / (1 + 10 ** ((truth[None] - truth[:, None]) / 400)), 10**6)
    np.testing.assert_allclose(elo, truth, atol=0.1)
    assert fit_ratings(np.full((2, 2), 0.5), 99)[1] == pytest.approx(347.4 / 10 / 2, abs=0.1)
    assert np.isfinite(fit_ratings(np.array([[0.5, 1], [0, 0.5]]), 100)).all()


def test_one_command_rates_a_runs_networks(unbroken, capsys):
    assert list(history(unbroken)) == ["3", "5", "best"]
    command = ["rate", COMMAND[1], str(unbroken), "--search", "policy", "--games", "8"]
    assert main([*command, "--json"]) == main(command) == 0
    first, _, *rows = capsys.readouterr().out.splitlines()
    found = json.loads(first)
    assert found["networks"] == [f"{unbroken}@{x}" for x in (3, 5, "best")] and len(rows) == 3
    np.testing.assert_allclose(np.add(found["scores"], np.transpose(found["scores"])), 1)
    with pytest.raises(ValueError, match="has no network 4: it has 3, 5, best"):
        load_evaluator(f"{unbroken}@4")
