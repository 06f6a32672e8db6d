"""Runs in folders: resuming, stopping, refusing, and several devices."""

import json
import resource
import shutil
import signal
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from tiny_run import COMMAND, GAME, ITERATIONS, SETTINGS, assert_same_run, checkpoints, contents

from examples.own_game import Nim
from jaxmcts.cli import main
from jaxmcts.training import DivergedError, Learner, train
from jaxmcts.training.folder import RunFolder, read_metrics
from jaxmcts.training.weights import read_network

pytestmark = [
    pytest.mark.usefixtures("quickly"),
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares with runs on the CPU"),
]
SCRIPT = Path(__file__).with_name("tiny_run.py")


def test_a_run_leaves_its_metrics_curve_and_network(unbroken):
    metrics = read_metrics(unbroken)
    assert [line["iteration"] for line in metrics] == [1, 2, 3, 4, 5]
    assert all(np.isfinite([line["loss"], line["elo"]]).all() for line in metrics)
    assert (unbroken / "learning_curve.png").read_bytes().startswith(b"\x89PNG")
    assert read_network(unbroken)[1]["head"].any()
    assert checkpoints(unbroken) == ["5"]


@pytest.mark.parametrize("event", ["commit", "cleanup"])
def test_a_run_killed_during_a_save_resumes_to_the_same_end(event, unbroken, spawn, tmp_path):
    limits = ["--out", tmp_path, "--iterations", ITERATIONS, "--checkpoint-seconds", 0]
    process = spawn(SCRIPT, event, *limits)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == -signal.SIGKILL, errors
    assert len(checkpoints(tmp_path)) == 2
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 4, "lo')
    assert main([*COMMAND, *map(str, limits)]) == 0
    assert_same_run(tmp_path, unbroken)


def test_ctrl_c_saves_and_the_run_remembers_its_settings(unbroken, tmp_path, capfd):
    def interrupt(metrics, _):
        if metrics["iteration"] == 1:
            with pytest.raises(ValueError, match="another process is training"):
                train(GAME, tmp_path)
            signal.raise_signal(signal.SIGINT)

    usual = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(GAME, tmp_path, iterations=ITERATIONS, on_iteration=interrupt, **SETTINGS)
    assert signal.getsignal(signal.SIGINT) is usual
    assert checkpoints(tmp_path) == ["2"]
    train(GAME, tmp_path)
    assert_same_run(tmp_path, unbroken)
    shown = capfd.readouterr().err
    assert all(text in shown for text in ("1 x cpu", "after iteration 2", "games/s", "loss", "Elo"))
    assert "Stopping after this iteration" in shown and "Warning" not in shown


def test_a_fault_in_the_game_is_reported_and_training_goes_on(tmp_path, capsys):
    class Misread(Nim):
        def parse_moves(self, text):
            return [int(text) + 1]

    train(Misread(stones=7), tmp_path, iterations=1, quiet=True, **SETTINGS)
    assert "finds a fault in this game: format_move(0)" in capsys.readouterr().err
    assert checkpoints(tmp_path) == ["1"]


def test_a_misspelt_setting_is_refused_with_the_right_names(unbroken, tmp_path):
    for folder in (unbroken, tmp_path):
        with pytest.raises(TypeError, match="no setting learningrate: .* learning_rate"):
            train(GAME, folder, learningrate=0.1)


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(unbroken, tmp_path, monkeypatch):
    def spoilt(learner, state, rate, iterate=Learner.iterate):
        return iterate(learner, state, np.nan if state.iteration == ITERATIONS + 1 else rate)

    monkeypatch.setattr(Learner, "iterate", spoilt)
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with pytest.raises(DivergedError, match="not finite in iteration 7, and iteration 6 is kept"):
        train(GAME, folder, iterations=9, checkpoint_seconds=0, quiet=True)
    assert checkpoints(folder) == ["6"] and len(read_metrics(folder)) == 6
    assert all(np.isfinite(array).all() for array in read_network(folder)[1].values())


def test_a_resumed_run_has_the_same_programs_as_a_new_one(unbroken):
    learner = Learner(GAME, RunFolder(unbroken, GAME, {}).settings)
    new, restored = (
        learner.play.lower(state.average, state.games, state.iteration).as_text()
        for state in (learner.init(), learner.state_type())
    )
    assert new == restored


def test_minutes_are_a_total(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    spent = read_metrics(folder)[-1]["seconds"]
    train(GAME, folder, minutes=spent / 61, quiet=True)
    assert_same_run(folder, unbroken)
    train(GAME, folder, minutes=(spent + 1e-3) / 60, quiet=True)
    assert len(read_metrics(folder)) == ITERATIONS + 1


def test_memory_stays_flat(unbroken, tmp_path):
    samples = {}

    def measure(metrics, _):
        if metrics["iteration"] in (100, 600):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            samples[metrics["iteration"]] = len(jax.live_arrays()), pages * resource.getpagesize()

    if not Path("/proc/self/statm").exists():
        pytest.skip("reads the resident size from /proc")
    folder = shutil.copytree(unbroken, tmp_path / "run")
    train(GAME, folder, iterations=600, on_iteration=measure, quiet=True)
    arrays, size = np.subtract(samples[600], samples[100])
    assert arrays <= 0 and size < 10e6


@pytest.mark.parametrize(
    ("game", "settings", "message"),
    [
        (GAME, dict(seed=1), "has seed=0, not 1"),
        (GAME, dict(search="gumbel", width=16, num_moves=2), "width=8, not 16; num_moves=4, not 2"),
        (GAME, dict(network="conv"), "has network=mlp, not conv"),
        (GAME, dict(init_from="othello"), "holds a run already"),
        (Nim(stones=8), {}, r"another game, Nim\(stones=7\)"),
    ],
)
def test_conflicting_settings_touch_nothing(game, settings, message, unbroken):
    before = contents(unbroken)
    with pytest.raises(ValueError, match=message):
        train(game, unbroken, iterations=9, **settings)
    assert contents(unbroken) == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "x", "holds thesis.tex and is not a run"),
        ("run.json", "[1]", "is not a run's"),
        ("run.json", '{"format": 3, "game": ""}', "has format 3"),
    ],
)
def test_a_folder_of_other_files_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        train(GAME, tmp_path, iterations=1)
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--minutes 0", "minutes must be above 0"),
        ("--minutes nan", "minutes must be above 0"),
        ("--batch-size 0", "batch_size must be at least 1"),
        ("--td-lambda 2", "td_lambda must be"),
        ("--search alphabeta", "search must be puct, rmcts, gumbel or an import path"),
        ("--search-options rounds=4", "unexpected keyword argument 'rounds'"),
        ("--search-options c_puct=-1", "c_puct must be at least 0"),
        ("--search_options first_play=parent,c-puct=-1", "c_puct must be at least 0"),
        ("--network conv", "needs an observation [height, width, planes]"),
        ("--process-id 1", "go together"),
    ],
)
def test_bad_arguments_get_one_line_and_no_folder(arguments, message, tmp_path, capsys):
    assert main([*COMMAND, "--out", str(tmp_path / "run"), *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not contents(tmp_path)


def reports(*processes):
    outputs = [process.communicate(timeout=120) for process in processes]
    assert not any(process.returncode for process in processes), outputs
    return [json.loads(printed.splitlines()[-1]) for printed, _ in outputs]


def assert_replicas_agree(found, devices):
    networks, replays = ([x for r in found for x in r[name]] for name in ("networks", "replays"))
    assert len(networks) == devices and len(set(networks)) == 1
    assert len(set(replays)) == devices
    operations = {name for report in found for name in report["operations"]}
    collectives = ("all-", "collective-", "reduce-scatter", "send", "recv")
    assert "while" in operations and not any(name.startswith(collectives) for name in operations)


def test_four_devices_take_over_a_run(unbroken, spawn, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    process = spawn(SCRIPT, "never", "--out", folder, "--iterations", 7, "--cpu-devices", 4)
    assert_replicas_agree(reports(process), 4)
    assert len(read_metrics(folder)) == 7


def test_two_processes_share_a_run(unbroken, spawn, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    arguments = ["--out", folder, "--iterations", 7, "--coordinator", address, "--num-processes", 2]
    processes = [spawn(SCRIPT, "never", *arguments, "--process-id", n) for n in range(2)]
    assert_replicas_agree(reports(*processes), 2)
    assert len(read_metrics(folder)) == 7 and checkpoints(folder) == ["7"]
