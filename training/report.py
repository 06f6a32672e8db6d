"""What a run shows: a progress bar, and a picture of its learning curves."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

Metrics = dict[str, Any]


def summary(metrics: Metrics, players: int) -> str:
    """An iteration's metrics on one short line."""
    minutes, seconds = divmod(round(metrics["seconds"]), 60)
    strength = f"Elo {metrics['elo']:+.0f}"
    if players == 1:
        found = metrics["episode_return"]
        strength = "no episode has ended" if found is None else f"return {found:.4g}"
    return (
        f"{minutes}:{seconds:02}  iteration {metrics['iteration']}"
        f"  {metrics['games_per_second']:,.0f} games/s  loss {metrics['loss']:.3f}"
        f"  {strength}"
    )


@contextlib.contextmanager
def progress_bar(quiet: bool, players: int) -> Iterator[Callable[[float, Metrics], None]]:
    """Gives `show(fraction_done, metrics)`. Off a terminal it prints a line for each 5%."""
    console, printed = Console(stderr=True, quiet=quiet), -1
    columns = BarColumn(None), TaskProgressColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, disable=quiet or not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=1)

        def show(done: float, metrics: Metrics) -> None:
            nonlocal printed
            bar.update(task, completed=done, description=summary(metrics, players))
            if not console.is_terminal and int(20 * done) > printed:
                printed = int(20 * done)
                console.out(f"{done:4.0%}  {summary(metrics, players)}")

        yield show


def draw_curves(file: BinaryIO, history: list[Metrics], players: int) -> None:
    """Writes a PNG of strength, the episodes and the losses against time."""
    titles = {
        "elo": "Elo above the first network, without search",
        "episode_return": "Episode return" if players == 1 else "The first player's return",
        "episode_length": "Episode length",
        "loss": "Loss",
        "policy_loss": "Policy loss",
        "value_loss": "Value loss",
    }
    if players == 1:  # Beating an earlier self says nothing of by how much.
        titles = {name: title for name, title in titles.items() if name != "elo"}
        titles["games_per_second"] = "Episodes a second"
    figure = Figure(figsize=(12, 6.4))
    figure.subplots_adjust(left=0.06, right=0.99, bottom=0.08, top=0.94, hspace=0.35)
    for axes, (name, title) in zip(figure.subplots(2, 3).flat, titles.items()):
        lines = [line for line in history if line.get(name) is not None]
        minutes, values = [line["seconds"] / 60 for line in lines], [line[name] for line in lines]
        axes.plot(minutes, values, marker="o", markevery=[-1] if lines else None)
        axes.set(title=title, xlabel="Minutes")
        axes.grid(alpha=0.3)
    figure.savefig(file, format="png", dpi=100)
