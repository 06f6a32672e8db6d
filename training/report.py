"""What a run shows: a progress bar, and a picture of its learning curves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

Metrics = dict[str, Any]


def summary(metrics: Metrics) -> str:
    """An iteration's metrics on one short line."""
    minutes, seconds = divmod(round(metrics["seconds"]), 60)
    return (
        f"{minutes}:{seconds:02}  iteration {metrics['iteration']}"
        f"  {metrics['games_per_second']:,.0f} games/s  loss {metrics['loss']:.3f}"
        f"  Elo {metrics['elo']:+.0f}"
    )


@contextlib.contextmanager
def progress_bar(quiet: bool) -> Iterator[Callable[[float, Metrics], None]]:
    """Gives `show(fraction_done, metrics)`. Off a terminal it prints a line for each 5%."""
    console, printed = Console(stderr=True, quiet=quiet), -1
    columns = BarColumn(None), TaskProgressColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=1)

        def show(done: float, metrics: Metrics) -> None:
            nonlocal printed
            bar.update(task, completed=done, description=summary(metrics))
            if not console.is_terminal and int(20 * done) > printed:
                printed = int(20 * done)
                console.out(f"{done:4.0%}  {summary(metrics)}")

        yield show


def draw_curves(file: BinaryIO, history: list[Metrics]) -> None:
    """Writes a PNG of strength and the two losses against time."""
    titles = {
        "elo": "Elo above random play, without search",
        "policy_loss": "Policy loss",
        "value_loss": "Value loss",
    }
    figure = Figure(figsize=(11, 3.2))
    figure.subplots_adjust(left=0.05, right=0.99, bottom=0.16, top=0.89)
    minutes = [metrics["seconds"] / 60 for metrics in history]
    for axes, (name, title) in zip(figure.subplots(1, len(titles)), titles.items()):
        axes.plot(minutes, [metrics[name] for metrics in history], marker="o", markevery=[-1])
        axes.set(title=title, xlabel="Minutes")
        axes.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=100)
