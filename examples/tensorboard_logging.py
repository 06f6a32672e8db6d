"""Logs a run to TensorBoard, and stops it with a saved network once it is strong enough.

pip install tensorboardX tensorboard
python examples/tensorboard_logging.py [--small] [--out FOLDER]
tensorboard --logdir runs
"""

import argparse

from tensorboardX import SummaryWriter

from jaxmcts.games import ConnectFour
from jaxmcts.training import StopTraining, save_network, train

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--small", action="store_true", help="run for a few seconds")
parser.add_argument("--out", default="runs/example-tensorboard", help="the run's folder")
args = parser.parse_args()

size = dict(num_games=16, batch_size=32, blocks=0) if args.small else {}
enough = -1000 if args.small else 800

# A new run wants an empty folder, so the logs go beside it.
with SummaryWriter(f"{args.out}-logs") as writer:

    def log(metrics, evaluate):
        for name, value in metrics.items():
            if value is not None:
                writer.add_scalar(name, value, metrics["iteration"])
        if metrics["elo"] > enough:
            save_network(evaluate, f"{args.out}/networks/strong.npz")
            raise StopTraining

    train(ConnectFour(), args.out, minutes=5, on_iteration=log, **size)
print(f"Wrote the logs to {args.out}-logs")
