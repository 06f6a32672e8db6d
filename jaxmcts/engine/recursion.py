"""Runs RMCTS on a model: traces it for each chunk size, and joins any `vmap` to the batch."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcts.allocator import Allocator
from jaxmcts.arrays import normalized
from jaxmcts.engine.breadth_first import BreadthFirst
from jaxmcts.engine.simulation import Spent
from jaxmcts.hashing import seeds_of
from jaxmcts.noise import RootNoise, noisy_prior
from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Float, Int, Key
from jaxmcts.tree import BY_PRIOR, Arrival, Evaluation, Tree
from jaxmcts.xla.chunks import default_chunk_sizes
from jaxmcts.xla.transforms import Captured, capture, fold_vmap, vary


def recurse(
    tree: Tree,
    step: Callable[..., Arrival],
    evaluate: Callable[..., Evaluation],
    allocator: Allocator,
    keys: Key[Array, "T"],
    *,
    budget: Int[Array, "T"] | None = None,
    noise: RootNoise | None = None,
    chance: bool = False,
    chunk_sizes: Sequence[int] | None = None,
    position_key: Callable[..., Array] | None = None,
) -> tuple[Tree, Float[Array, "T K"], Spent]:
    """Fills trees that hold only their roots. `BreadthFirst` describes the arguments.

    Returns:
        The trees, the roots' policies by edge, and the cost.
    """
    capacity, rounds = tree.capacity, allocator.rounds

    def sizes_for(platform: Platform, trees: int) -> Sequence[int]:
        return chunk_sizes or default_chunk_sizes(platform, trees, capacity, rounds)

    budget = jnp.full_like(tree.size, capacity) if budget is None else budget
    tree, keys, budget = vary((tree, keys, budget), (allocator, noise))
    row = (jax.tree.map(lambda x: x[0, 0], tree.state), tree.flags[0, 0], jax.random.clone(keys)[0])
    traced = {platform: sizes_for(platform, len(keys)) for platform in Platform}
    evaluator = capture(evaluate, row, [size for sizes in traced.values() for size in sizes])
    stepper = capture(step, vary(row, evaluator), map(max, traced.values()))
    reads_key = evaluator.reads[2]

    def search(platform: Platform, batch: Any, step: Captured, evaluate: Captured) -> Any:
        tree, allocator, noise, keys, budget = batch
        # Under vmap the batch has grown, and wider chunks are made of several traced ones.
        widest = max(traced[platform])
        sizes = {
            size if size in traced[platform] else -(-size // widest) * widest
            for size in sizes_for(platform, len(keys))
        }
        work = BreadthFirst(
            platform=platform,
            step=step,
            evaluate=evaluate,
            position_key=None if reads_key else position_key,
            chunk_sizes=sorted(sizes, reverse=True),
            allocator=allocator,
            noise=noise,
            chance=chance,
            keys=keys,
            seeds=seeds_of(keys),
            capacity=capacity,
            budget=budget,
        ).run(tree)
        return work.nodes, work.policy, work.calls, work.rows

    def batched(batch: Any, *model: Captured) -> Any:
        nodes, policy, *counts = for_platform(search, batch, *model)
        return nodes.tree(), policy, *(jnp.broadcast_to(x, len(policy)) for x in counts)

    batch = tree, allocator, noise, jax.random.clone(keys), budget
    tree, policy, calls, rows = fold_vmap(batched, batch, stepper, evaluator)
    if allocator.rounds == 1:
        tree = tree._replace(flags=tree.flags.at[:, 0].add(BY_PRIOR))
    prior = normalized(jnp.maximum(noisy_prior(tree.prior[:, 0], noise), 0))
    policy = jnp.where(tree.visits[:, :1] > 1, policy, prior)
    return tree, policy, Spent(calls[0], rows[0], jnp.zeros(len(keys), bool))
