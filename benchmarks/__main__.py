"""Runs the speed benchmarks on JAX's default device, one after another, and prints Markdown.

Each is also a command of its own with more options, such as `python -m benchmarks.search --help`.
`benchmarks.sweep` is left out for its length, and `benchmarks.gpu_program` needs the CUDA plugin.
"""

import argparse
import subprocess
import sys

TAKE_PAPER = ("search", "cliffs", "scaling", "overhead")
BENCHMARKS = (*TAKE_PAPER, "chess", "truncation", "game_steps", "pool", "muzero", "command_line")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--paper", help="a folder with the RMCTS paper's networks, to use for ours")
    args = parser.parse_args()
    for name in args.only:
        print(f"\n## {name}", flush=True)
        paper = ["--paper", args.paper] if args.paper and name in TAKE_PAPER else []
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *paper], check=True)


if __name__ == "__main__":
    main()
