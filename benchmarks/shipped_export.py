"""Packs a run's network as a shipped one, in half precision.

python -m benchmarks.shipped_export runs/othello training/networks/othello.npz
"""

import argparse
from pathlib import Path

from jaxmcts.training.weights import read_network, write_network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("file", type=Path, help="the .npz file to write")
    args = parser.parse_args()
    architecture, params = read_network(args.run)
    with args.file.open("wb") as file:
        write_network(file, architecture, params, "float16")


if __name__ == "__main__":
    main()
