"""Runs the tests and benchmarks that matter on a GPU or TPU, and writes their tables as a page.

Each step has a share of the time. One that overruns it is stopped, and keeps the rows that it has
printed. The status is 1 if a step failed or was stopped.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_TESTS = (
    "tests/test_truncation.py tests/search/test_puct.py tests/search/test_gumbel.py"
    " tests/search/test_rmcts.py tests/search/test_schedules.py"
    " tests/search/test_wide_actions.py tests/pool/test_pool_agreement.py"
    " tests/muzero/test_against_mctx.py"
)
# The tests' workers share the device, and their tolerances are float32's.
_FOR_TESTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}


class Step(NamedTuple):
    """`python -m command`, with its share of the time."""

    title: str
    command: str
    share: float
    environment: dict[str, str] | None = None


def steps(game: str, paper: Path | None, sizes: list[str]) -> list[Step]:
    """What to run."""
    resnets = f" --paper {shlex.quote(str(paper.resolve()))}" if paper else ""
    beside = f"benchmarks.search --games {game} --searches puct gumbel --sizes {' '.join(sizes)}"
    # This puts a loop's test on the GPU too. Only a whole process can ask for it.
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_command_buffer=+WHILE"
    return [
        Step("Tests", f"pytest -q -n auto --tb=line {_TESTS}", 5, _FOR_TESTS),
        Step("Beside mctx", beside, 4),
        Step("Beside mctx, with loops in command buffers", beside, 4, {"XLA_FLAGS": flags.strip()}),
        Step(
            "Beside the network",
            f"benchmarks.overhead --games {game}{resnets} --tables network --size {sizes[-1]}",
            4,
        ),
        Step("Truncation", "benchmarks.truncation", 2),
    ]


def run_step(step: Step, seconds: float) -> tuple[str, bool]:
    """The step's section of the page, and whether it passed."""
    with subprocess.Popen(
        [sys.executable, "-u", "-m", *shlex.split(step.command)],
        cwd=ROOT,
        env=os.environ | (step.environment or {}),
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            fault = f"Failed with status {process.returncode}." if process.returncode else ""
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # With any workers, which hold the device.
            output, fault = process.communicate()[0], f"Stopped after {seconds:.0f} s."
    output = output.strip() if "| --- |" in output else f"```\n{output.strip()}\n```"
    return f"## {step.title}\n\n{output}\n\n{fault}".strip() + "\n", not fault


def write_page(plan: list[Step], path: Path, device: str, seconds: float) -> bool:
    """Runs the steps in turn, each with its share of the time left. Saves the page after each."""
    deadline, passed = time.monotonic() + seconds, True
    page = f"# {device}\n\nWritten by `python -m benchmarks.accelerator`.\n"
    for index, step in enumerate(plan):
        part = step.share / sum(later.share for later in plan[index:])
        section, sound = run_step(step, part * (deadline - time.monotonic()))
        print(section, flush=True)
        page, passed = f"{page}\n{section}", passed and sound
        path.write_text(page, encoding="utf-8")
    return passed


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs/accelerator.md")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--game", default="connect-four")
    parser.add_argument("--paper", type=Path, help="a folder with the RMCTS paper's networks")
    parser.add_argument("--sizes", nargs="+", default=["64x256", "1024x128"])
    parser.add_argument("--cpu", action="store_true", help="rehearse without an accelerator")
    args, start = parser.parse_args(arguments), time.monotonic()
    # In a process of its own, since JAX holds most of a device's memory until its process ends.
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    device = subprocess.run(ask, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    if device == "cpu" and not args.cpu:
        parser.error("JAX sees no GPU or TPU: install its plugin, such as jax[cuda12]")
    plan = steps(args.game, args.paper, args.sizes)
    passed = write_page(plan, args.out, device, 60 * args.minutes - (time.monotonic() - start))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
