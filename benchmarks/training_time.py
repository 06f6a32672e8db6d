"""How long self-play with each search takes to reach the same strength.

    python -m benchmarks.training_time othello --seconds 60 --plot curves.png

Every run has the same network, budget and settings, and a constant learning rate, so that each
point of its curve is a run that could have ended there. Compilation is not counted. Snapshots play
the first search's last network, both with PUCT at 32 simulations. A straight line through Elo
against the logarithm of time gives the time to each strength. The last column is a search's time
over the first search's, at the weaker one's last strength.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

import jaxmcts
from benchmarks.timing import print_table
from jaxmcts.games import load_game
from jaxmcts.training import Agent, Learner, Settings, match

SEARCHES = {
    "PUCT": ("puct", {}),
    "RMCTS": ("rmcts", {"rounds": 1}),
    "RMCTS, 4 rounds": ("rmcts", {"rounds": 4}),
    "Gumbel": ("gumbel", {}),
}
SHARES = np.array([0.25, 0.35, 0.5, 0.7, 1.0])


def snapshots(game, settings, seconds):
    """The network after each share of the time, and the iterations done."""
    learner, networks = Learner(game, settings), []
    state, _ = jax.block_until_ready(learner.iterate(learner.init(), settings.learning_rate / 10))
    start = time.monotonic()
    for share in SHARES:
        while time.monotonic() - start < share * seconds:
            rate = settings.learning_rate * min((int(state.iteration) + 1) / 10, 1)
            state, _ = jax.block_until_ready(learner.iterate(state, rate))
        networks.append(learner.evaluator(jax.tree.map(np.array, state.average)))
    return networks, int(state.iteration)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("game", nargs="?", default="othello")
    parser.add_argument("--seconds", type=float, default=60, help="for each search")
    parser.add_argument("--simulations", type=int, default=32)
    parser.add_argument("--num-games", type=int, default=512, help="in each match")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=[*SEARCHES])
    parser.add_argument("--plot", type=Path, help="where to write the curves")
    args = parser.parse_args()
    game, times, curves = load_game(args.game), SHARES * args.seconds, {}

    def rows():
        rival = None
        for name in args.searches:
            search, options = SEARCHES[name]
            settings = Settings.for_game(
                game, search=search, search_options=options, num_simulations=args.simulations
            )
            networks, iterations = snapshots(game, settings, args.seconds)
            agents = [Agent(jaxmcts.puct, network, num_simulations=32) for network in networks]
            rival = rival or agents[-1]
            curves[name] = [
                match(game, agent, rival, jax.random.key(n), num_games=args.num_games).elo
                for n, agent in enumerate(agents)
            ]
            lines = [np.polyfit(np.log(times), curves[n], 1) for n in (args.searches[0], name)]
            # Compare at the weaker run's last strength, which both have reached.
            level = min(np.polyval(line, np.log(args.seconds)) for line in lines)
            first, this = (np.exp((level - offset) / slope) for slope, offset in lines)
            yield name, iterations, *map(round, curves[name]), float(this / first)

    header = ["Search", "Iterations", *(f"Elo at {t:g} s" for t in times), "Time to equal strength"]
    print_table(header, rows())
    if args.plot:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        for name, curve in curves.items():
            axes.plot(times, curve, marker="o", label=name)
        label = f"Elo against {args.searches[0]}'s last network"
        axes.set(title=args.game, xlabel="Seconds of training", ylabel=label)
        axes.legend()
        figure.savefig(args.plot, dpi=110)


if __name__ == "__main__":
    main()
