"""Recursive Monte-Carlo tree search."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxmcts.algorithms.adaptive_rmcts import Allocation
from jaxmcts.algorithms.posterior import Posterior, regularized_posterior
from jaxmcts.batch import flatten_roots, run_flat
from jaxmcts.checks import check_range, count_option
from jaxmcts.engine.breadth_first import Recursion
from jaxmcts.engine.pending import seeds_of
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import GameModel
from jaxmcts.noise import Exploration, Keys, noisy_prior, root_mask
from jaxmcts.result import SearchResult, draw_edge, normalized, restore, summarize
from jaxmcts.shapes import Array, Float, Int, Key
from jaxmcts.tree import Arrival, Evaluation, Tree, root_edges
from jaxmcts.xla.transforms import Captured, capture, fold_vmap, vary


def _default_chunk_sizes(trees: int, num_simulations: int, rounds: int) -> list[int]:
    """A CPU pays for padding rows and an accelerator for calls, so the sizes differ."""
    total = trees * num_simulations
    part = trees * math.ceil(num_simulations / rounds)
    if jax.default_backend() != "cpu":
        widest = min(2 ** math.ceil(math.log2(min(2 * part, total))), 8192)
        return [size for size in (widest, widest // 4, widest // 16) if size >= min(widest, 256)]
    size = min(2 ** round(math.log2(max(total**0.5 / 2, 1))), 256)
    if rounds > 1 and part <= 64:  # A small search's round fits in one call.
        return [2 * part, part]
    # Many roots keep most levels wide, and wide calls make better use of several cores.
    return [min(2 ** int(math.log2(trees)), 1024), size] if trees >= 512 else [size]


def recurse(
    tree: Tree,
    arrive: Callable[..., Arrival],
    evaluate: Callable[..., Evaluation],
    allocation: Allocation,
    keys: Key[Array, "T"],
    *,
    rounds: int = 1,
    chunk_sizes: Sequence[int] | None = None,
    position_key: Callable[..., Array] | None = None,
) -> tuple[Tree, Float[Array, "T K"], Int[Array, ""], Int[Array, ""]]:
    """Fills newly planted trees by RMCTS. `Recursion` describes the arguments.

    Returns:
        The trees, the roots' policies by edge, and the evaluator's calls and rows.
    """
    capacity, rounds = tree.capacity, min(rounds, tree.capacity)

    def sizes_for(trees: int) -> Sequence[int]:
        return chunk_sizes or _default_chunk_sizes(trees, capacity, rounds)

    tree, keys = vary((tree, keys), allocation)
    row = (jax.tree.map(lambda x: x[0, 0], tree.state), tree.flags[0, 0], keys[0])
    traced = sizes_for(len(keys))
    evaluator = capture(evaluate, row, traced)
    stages = capture(arrive, vary(row, evaluator), [max(traced)]), evaluator
    reads_key = stages[1].reads[2]

    def batched(batch: Any, arrive: Captured, evaluate: Captured) -> Any:
        tree, allocation, keys = batch
        # Under vmap the batch has grown, and wider chunks are made of several traced ones.
        sizes = {
            size if size in traced else -(-size // max(traced)) * max(traced)
            for size in sizes_for(len(keys))
        }
        shared = None if reads_key else position_key
        recursion = Recursion(
            arrive,
            evaluate,
            shared,
            tuple(sorted(sizes, reverse=True)),
            allocation,
            keys,
            seeds_of(keys),
            capacity,
        )
        work = recursion.run(tree, rounds)
        counts = (jnp.broadcast_to(count, keys.shape) for count in (work.calls, work.rows))
        return work.tree, work.policy, *counts

    tree, policy, calls, rows = fold_vmap(batched, (tree, allocation, keys), *stages)
    prior = jnp.maximum(noisy_prior(tree.prior[:, 0], allocation.noise), 0)
    return tree, jnp.where(tree.visits[:, :1] > 1, policy, normalized(prior)), calls[0], rows[0]


def rmcts(
    game: Game,
    evaluate: Evaluator,
    roots: Any,
    key: Array,
    *,
    num_simulations: int,
    c_puct: ArrayLike = 1.0,
    rounds: int = 1,
    posterior: Posterior = regularized_posterior,
    max_actions: int | None = None,
    truncate: str = "prior",
    temperature: ArrayLike = 0.0,
    dirichlet_fraction: ArrayLike = 0.0,
    dirichlet_alpha: ArrayLike | None = None,
    skip_repeats: bool = True,
    chunk_sizes: Sequence[int] | None = None,
) -> SearchResult:
    """Searches by RMCTS (Frankston and Howard, arXiv 2601.01301).

    A node spends one simulation on its evaluation and splits the rest among its actions by the
    prior. Its value is its children's returns, weighed by a posterior policy. The tree grows
    breadth-first, and all roots share evaluator calls. Options that are numbers may be traced,
    and may be given one a root.

    Args:
        game: The rules.
        evaluate: `leaves -> (logits, value)`.
        roots: States of any batch shape.
        key: One key, or one a root.
        num_simulations: The budget of each root, its own evaluation included.
        c_puct: The posterior's `lam` is `c_puct / sqrt(visits)`, on the scale of the values.
        rounds: Parts in which the budget is spent, each where the earlier ones found good
            returns, and each in about one evaluator call. 1 is the paper's algorithm, and 27
            is as strong as PUCT. With more than 1, exact wins and losses are proven.
        posterior: `(prior, q, lam) -> weights` for one node, such as `softmax_posterior`.
        max_actions: Edges stored a node. None cuts nothing.
        truncate: Keep the highest logits ("prior"), or the lowest ids ("prefix").
        temperature: `action` is drawn from `policy ** (1 / temperature)`. 0 takes the highest.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration. None is 10 over the number of legal actions.
        skip_repeats: Evaluate a position once however often it occurs, if the game has a
            `position_key` and the evaluator does not read `leaves.key`. Results do not change.
        chunk_sizes: The row counts with which the evaluator may be called, each compiled once.
            None suits the device. Results do not change.

    Returns:
        A result whose `policy` is the root's posterior.
    """
    model = GameModel(game, max_actions, truncate)
    num_simulations = count_option("num_simulations", num_simulations)
    rounds = count_option("rounds", rounds)
    check_range("c_puct", c_puct)
    if chunk_sizes is not None:
        chunk_sizes = [count_option("a chunk size", size) for size in chunk_sizes]
    if isinstance(roots, Tree):
        raise TypeError("rmcts starts from states: puct and gumbel can continue a tree")
    (batch, roots), extras = flatten_roots(model, roots), model.extras
    exploration = Exploration.of(batch, temperature, dirichlet_fraction, dirichlet_alpha)

    def search(roots: Any, keys: Keys, c_puct: Array, exploration: Exploration) -> SearchResult:
        tree, padding = model.plant(roots, num_simulations), model.padding()
        noise = exploration.noise(keys.noise, root_mask(model, tree))
        tree, policy, calls, rows = recurse(
            tree,
            lambda state, action, _: model.arrive(state, action),
            lambda *nodes: model.evaluation(evaluate, padding, *nodes),
            Allocation(c_puct, noise, posterior, extras.is_chance is not None, extras.max_return),
            keys.leaves,
            rounds=rounds,
            chunk_sizes=chunk_sizes,
            position_key=extras.position_key if skip_repeats else None,
        )
        prior = noisy_prior(root_edges(tree).prior, noise)
        edge = draw_edge(policy, prior, exploration.temperature, keys.action)
        return summarize(tree, game.num_actions, edge, policy, calls, rows)

    arguments = roots, Keys.split(batch.keys(key)), batch.option("c_puct", c_puct), exploration
    return restore(batch, run_flat(search, batch, *arguments))
