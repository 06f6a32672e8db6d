"""Runs the tree engine on a game, from new roots or from trees to continue."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.checks import count_option
from jaxmcts.engine.simulation import simulate
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import GameModel
from jaxmcts.rule import Rule
from jaxmcts.shapes import Array, Bool, Int, Key
from jaxmcts.tree import Arrival, Evaluation, Tree, resize
from jaxmcts.xla.transforms import Captured, capture, fold_vmap, vary


class Growth(NamedTuple):
    """What `grow` spent."""

    calls: Int[Array, ""]
    rows: Int[Array, ""]
    full: Bool[Array, "T"]


def starting_tree(model: GameModel, roots: Any, num_simulations: int, capacity: int | None) -> Tree:
    """Trees with `capacity` nodes, or by default with room for every simulation."""
    if capacity is not None:
        capacity = count_option("capacity", capacity)
    if isinstance(roots, Tree):
        return resize(roots, capacity or roots.capacity + num_simulations)
    return model.plant(roots, capacity or num_simulations)


def grow(
    model: GameModel,
    evaluate: Evaluator,
    tree: Tree,
    rule: Rule,
    keys: Key[Array, "T"],
    num_simulations: int,
    fresh: bool,
    slots: int = 1,
) -> tuple[Tree, Growth]:
    """Adds simulations to the trees, with up to `slots` leaves of each in one evaluator call.

    `fresh` says that they were planted for this search.
    """
    padding = model.padding()

    def expand(state: Any, action: Array, keys: Array, _: Array) -> tuple[Arrival, Evaluation]:
        node = model.arrive(state, action)
        return node, model.evaluation(evaluate, padding, node.state, node.flags, keys)

    tree, keys = vary((tree, keys), rule)
    count = len(keys) * slots
    row = (jax.tree.map(lambda x: x[0, 0], tree.state), tree.action[0, 0], keys[0], tree.size[0])
    captured = capture(expand, row, [count])
    chance = model.extras.is_chance is not None

    def batched(batch: Any, expand: Captured) -> tuple[Tree, Int[Array, "T"]]:
        tree, rule, keys = batch
        options: Any = dict(fresh=fresh, slots=slots, chance=chance)
        tree, calls = simulate(tree, rule, expand, keys, num_simulations, **options)
        return tree, jnp.broadcast_to(calls, keys.shape)

    batch = vary(tree, captured), rule, keys
    grown, calls = fold_vmap(batched, batch, captured, rows_in_order=True)
    full = jnp.less(grown.visits[:, 0] - tree.visits[:, 0], num_simulations)
    return grown, Growth(calls[0], calls[0] * count, full)
