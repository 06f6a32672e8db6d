"""The smallest useful run. As a script it is `jaxmcts train`, watched from the inside.

    PYTHONPATH=. python tests/training/tiny_run.py EVENT ARGUMENT...

The process kills itself at EVENT: "commit", as checkpoint 3 is about to get its name; "cleanup",
in the middle of removing checkpoint 2; or "never". Then it prints what its devices hold.
"""

import hashlib
import json
import os
import re
import signal
import sys

import jax
import numpy as np

from examples.own_game import Nim
from jaxmcts.cli import main
from jaxmcts.training import Learner
from jaxmcts.training.folder import read_metrics
from jaxmcts.training.weights import read_network

GAME, ITERATIONS = Nim(stones=7), 5
SETTINGS = dict(
    num_simulations=8,
    width=8,
    blocks=1,
    num_games=8,
    num_moves=4,
    replay_iterations=2,
    batch_size=16,
    num_updates=2,
)
COMMAND = ["train", "examples.own_game:Nim:stones=7"] + [
    f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()
]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def checkpoints(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_same_run(folder, other):
    np.testing.assert_equal(read_network(folder)[1], read_network(other)[1])
    timeless = {"seconds": 0, "games_per_second": 0}
    ours, theirs = ([line | timeless for line in read_metrics(run)] for run in (folder, other))
    assert ours == theirs


def _digests(tree):
    """One digest for each of this process's devices."""
    shards = zip(*(leaf.addressable_shards for leaf in jax.tree.leaves(tree)))
    blobs = (b"".join(np.asarray(shard.data).tobytes() for shard in device) for device in shards)
    return [hashlib.sha256(blob).hexdigest() for blob in blobs]


if __name__ == "__main__":
    event, removed, last = sys.argv[1], [], {}

    def kill_at_event(name, arguments):
        if name == "os.rename" and str(arguments[1]).endswith("checkpoints/3"):
            last["committed"] = True
        elif name == "os.remove" and "committed" in last:
            removed.append(arguments)
        if {"commit": "committed" in last, "cleanup": len(removed) > 2, "never": False}[event]:
            last.clear(), removed.clear()
            os.kill(os.getpid(), signal.SIGKILL)

    def watched(learner, state, rate, iterate=Learner.iterate):
        state, progress = iterate(learner, state, rate)
        last.update(learner=learner, state=state)
        return state, progress

    Learner.iterate = watched
    sys.addaudithook(kill_at_event)
    own_network = "--network" in sys.argv
    command = [x for x in COMMAND if not (own_network and x.startswith(("--width", "--blocks")))]
    assert main([*command, *sys.argv[2:]]) == 0
    state = last["state"]
    play = last["learner"].play.lower(state.average, state.games, state.iteration, state.statistics)
    report = {
        "networks": _digests((state.params, state.weights, state.optimizer)),
        "replays": _digests(state.replay),
        "operations": sorted(set(re.findall(r" ([a-z-]+)\(", play.compile().as_text()))),
    }
    print(json.dumps(report))
