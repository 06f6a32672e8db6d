"""Matches against sequential PUCT at 256 simulations: strength against evaluator calls and time.

Calls and time are those of a single root, averaged over the moves of a few games. Seeds 0, 1 and 3
were used to tune the searches, so the default seed gives fresh openings.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxmcts
from benchmarks import setups
from benchmarks.timing import measure, print_table
from jaxmcts.training import Agent, match

# The c_puct of PUCT, the opponent included, and of adaptive RMCTS. --tune tries others for PUCT.
TUNED = {"connect-four": (1.0, 0.6), "othello": (2.0, 1.1), "dots-and-boxes": (1.5, 1.0)}
CONTENDERS = [
    *("rmcts:256", "rmcts:256:12", "rmcts:256:27", "rmcts:192:27"),
    *("puct:256:11", "puct:256:11:0.25", "puct:256", "gumbel:256"),
]
HEADER = ["Game", "Search", "Simulations", "Calls a move", "ms a move", "Score", "Elo", "Games"]


def contender(text, unit, c_puct, c_adaptive=1.0):
    """Reads `rmcts:N[:rounds]`, `puct:N[:leaves a call[:virtual loss]]` or `gumbel:N`."""
    name, simulations, *rest = text.split(":")
    count, options = int(rest[0]) if rest else 1, {"num_simulations": int(simulations)}
    if name == "rmcts":
        label, options = (
            f"RMCTS, rounds={count}",
            options | {"rounds": count, "c_puct": unit * (c_adaptive if count > 1 else 1)},
        )
    elif name == "puct":
        loss = float(rest[1]) if rest[1:] else 1.0
        label = f"PUCT, leaves_per_call={count}, virtual_loss={loss:g}" if count > 1 else "PUCT"
        options |= {"leaves_per_call": count, "c_puct": c_puct * unit, "virtual_loss": loss * unit}
    else:
        label = "Gumbel"
        options["gumbel_scale"] = 0.0
    return label, getattr(jaxmcts, name), options


def cost_of_a_move(setup, search, options, games):
    """The mean evaluator calls and milliseconds of one root, over games of self-play."""
    game, evaluate, _ = setup

    def play(root):
        def move(carry):
            state, moves, calls = carry
            result = search(game, evaluate, state, jax.random.key(moves), **options)
            return game.step(state, result.action), moves + 1, calls + result.stats.evaluator_calls

        return jax.lax.while_loop(lambda c: ~game.is_terminal(c[0]), move, (root, 0, 0))[1:]

    timed = measure(lambda roots: jax.lax.map(play, roots), setups.openings(game, games, 6))
    moves, calls = (int(x.sum()) for x in timed.output)
    return calls / moves, timed.seconds / moves * 1e3


def plot(points, path):
    from matplotlib.figure import Figure

    games = list(dict.fromkeys(point["game"] for point in points))
    figure = Figure((10, 3.2 * len(games)), layout="constrained")
    for name, row in zip(games, figure.subplots(len(games), 2, squeeze=False)):
        for axes, cost in zip(row, ("calls", "ms")):
            for p in (p for p in points if p["game"] == name):
                reach = [[p["elo"] - p["low"]], [p["high"] - p["elo"]]]
                reach = None if p["label"] == "PUCT, 256" else reach  # The opponent itself.
                axes.errorbar(p[cost], p["elo"], reach, marker="o", label=p["label"])
            axes.axhline(0, color="grey", linewidth=0.5)
            axes.set(title=name, xlabel=f"{cost} a move", ylabel="Elo")
        row[0].set_xscale("log")
        row[0].set_xticks([10, 25, 100, 256], ["10", "25", "100", "256"])
        row[0].set_xticks([], minor=True)
    figure.legend(*row[0].get_legend_handles_labels(), loc="outside right upper", fontsize=8)
    figure.savefig(path, dpi=90)


def main():
    parser = setups.parser_for(__doc__)
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, help=contender.__doc__)
    parser.add_argument("--num-games", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--resnet", action="store_true", help="use the paper's networks")
    parser.add_argument("--tune", nargs="+", type=float, help="play PUCT at these c_puct instead")
    parser.add_argument("--points", type=Path, help="a JSON file to add the results to")
    parser.add_argument("--plot", type=Path, help="where to save a picture of the results")
    args = parser.parse_args()
    points = json.loads(args.points.read_text()) if args.points and args.points.exists() else []

    def rows(name):
        setup = (setups.resnet if args.resnet else setups.small)(name, args.paper)
        (game, evaluate, unit), key = setup, jax.random.key(args.seed)
        c_puct = jnp.float32(TUNED[name][0] * unit)
        opponent = Agent(jaxmcts.puct, evaluate, num_simulations=256, c_puct=c_puct)
        entries = [contender(text, unit, *TUNED[name]) for text in args.contenders]
        if args.tune:
            entries = [
                (f"PUCT, c_puct={c}", *contender("puct:256", unit, c)[1:]) for c in args.tune
            ]
        for label, search, options in entries:
            agent = Agent(search, evaluate, **options)
            result = match(game, agent, opponent, key, num_games=args.num_games, opening_moves=6)
            calls, ms = cost_of_a_move(setup, search, options, 1 if args.resnet else 16)
            (least, most), (low, high) = result.score_interval, result.elo_interval
            score = f"{result.score:.1%} ({least:.1%} to {most:.1%})"
            elo, budget = (
                f"{result.elo:+.0f} ({low:+.0f} to {high:+.0f})",
                options["num_simulations"],
            )
            point = dict(calls=calls, ms=ms, elo=result.elo, low=low, high=high)
            points.append(point | dict(game=name, label=f"{label}, {budget}"))
            yield name, label, budget, calls, ms, score, elo, result.num_games

    print_table(HEADER, (row for name in args.games for row in rows(name)))
    if args.points:
        args.points.write_text(json.dumps(points))
    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
