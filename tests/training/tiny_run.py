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

GAME = Nim(stones=7)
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
    assert main([*COMMAND, *sys.argv[2:]]) == 0
    state = last["state"]
    play = last["learner"].play.lower(state.average, state.games, state.iteration).compile()
    report = {
        "networks": _digests((state.params, state.average, state.optimizer)),
        "replays": _digests(state.replay),
        "operations": sorted(set(re.findall(r" ([a-z-]+)\(", play.as_text()))),
    }
    print(json.dumps(report))
