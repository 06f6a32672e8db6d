"""The engine's loop: select leaves, expand them, back their values up."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxmcts.engine import pending as engine
from jaxmcts.rule import Rule
from jaxmcts.shapes import Array, Int, Key
from jaxmcts.tree import TERMINAL, Arrival, Evaluation, Tree, has
from jaxmcts.xla.stored_choices import Chooser, first_choices, follow, update_shortlist
from jaxmcts.xla.transforms import anywhere, loop, vary

Expand = Callable[
    [Any, Int[Array, "L"], Key[Array, "L"], Int[Array, "L"]], tuple[Arrival, Evaluation]
]
"""`(parent state, action, key, calls so far) ->` the new nodes. Action -1 asks for the parent."""


def simulate(
    tree: Tree,
    rule: Rule,
    expand: Expand,
    keys: Key[Array, "T"],
    num_simulations: int,
    *,
    fresh: bool,
    slots: int = 1,
    chance: bool = False,
    max_depth: int | None = None,
    loop_fn: Callable[..., Any] = lax.fori_loop,
) -> tuple[Tree, Int[Array, ""]]:
    """Adds `num_simulations` to each live tree that has room, and counts the calls of `expand`.

    `fresh` promises that the trees hold only their roots. A `loop_fn` of the user's own needs one
    slot. Without one, the caller must fold any `vmap` into the tree axis.
    """
    over = has(tree.flags[:, 0], TERMINAL)
    target = jnp.where(over, 0, tree.visits[:, 0] + num_simulations)
    seeds, choices = engine.seeds_of(keys), None
    if fresh and slots == 1 and loop_fn is lax.fori_loop:
        choices = first_choices(tree, rule, chance)
    roots_known = 1 - tree.visits[:, 0].max()  # The calls until new roots have been evaluated.

    def quota(tree: Tree) -> Array:
        return jnp.minimum(target - tree.visits[:, 0], engine.room(tree, tree.capacity))

    def call(carry: tuple[Tree, Any, Array]) -> tuple[Tree, Any, Array]:
        tree, (pending, choices), calls = carry
        if choices is None:
            tree, pending = engine.select(
                tree, pending, rule, seeds, quota(tree), chance=chance, max_depth=max_depth
            )
        else:
            bare = tree._replace(state=None)
            choices = update_shortlist(choices, bare, rule, calls == roots_known)
            choices = Chooser.of(bare, rule, seeds, chance).refresh(choices)
            choices, pending = follow(bare, choices, quota(tree) > 0, max_depth)
        leaf_keys = engine.slot_keys(keys, tree, slots)
        state, action = engine.slot_steps(tree, pending)
        nodes = expand(state, action, leaf_keys, jnp.full_like(action, calls))
        tree, pending = engine.back_up(tree, pending, pending.taken, nodes)
        return tree, (pending, choices), calls + 1

    start = vary((tree, (engine.no_pending(tree, slots), choices), jnp.int32(0)), (rule, keys))
    if slots == 1:
        tree, _, calls = loop_fn(0, num_simulations, lambda _, c: vary(call(c), c), start)
    else:
        tree, _, calls = loop(lambda carry: anywhere(quota(carry[0]) > 0), call, start)
    return tree, calls
