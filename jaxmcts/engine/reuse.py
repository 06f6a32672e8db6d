"""Keeps a subtree from one move to the next."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch
from jaxmcts.checks import count_option
from jaxmcts.custom_rule import first_of, rules_from
from jaxmcts.game import Game
from jaxmcts.models.game import GameModel
from jaxmcts.rule import is_built_in
from jaxmcts.shapes import Array, Bool, Int
from jaxmcts.tree import CHANCE, TERMINAL, Tree, has, init_tree, of_children, with_memory
from jaxmcts.xla.indexing import read
from jaxmcts.xla.tables import without_size


def new_tree(
    game: Game, roots: Any, *, capacity: int, max_actions: int | None = None, rule: Any = None
) -> Tree:
    """Trees that hold only their roots: the first carry of a `scan` that reuses subtrees.

    `rule` matters only if it has a memory, for which the trees then make room.
    """
    model = GameModel(game, max_actions)
    batch, roots = model.flatten_roots(roots)
    tree = model.init_tree(roots, count_option("capacity", capacity))
    if rule is not None:
        tree = with_memory(tree, blank_memory(rules_from(rule, Batch((1,)))))
    return batch.restore(tree)


def blank_memory(rules: Any) -> Any:
    """An untried edge's memory under the first of these rules, or None if they have none."""
    return getattr(first_of(rules), "blank_memory", None)


def continued(tree: Tree, rules: Any) -> Tree:
    """Trees that any search has grown, with the statistics that these rules read.

    Raises:
        ValueError: The rules have a memory that the trees lack.
    """
    blank = blank_memory(rules)
    held = jax.tree.map(lambda table: table.shape[2:], tree.memory)
    if blank is not None and held != jax.tree.map(np.shape, blank):
        raise ValueError(
            "the tree lacks this rule's memory: continue a tree that the same rule has searched,"
            " or make one with new_tree(..., rule=rule)"
        )
    tree = tree._replace(memory=None if blank is None else tree.memory)
    if is_built_in(rules) and not getattr(rules, "is_scale_free", False):
        return tree
    # Where the spread of a node's returns was not kept, that of its edges' means stands in.
    child = tree.child.astype(jnp.int32)
    visits, sums = (
        of_children(x, child).astype(jnp.float32) for x in (tree.visits, tree.return_sum)
    )
    value = tree.value_sum / jnp.maximum(tree.visits, 1).astype(jnp.float32)
    misses = sums / jnp.maximum(visits, 1) - value[..., None]
    squares = (visits * misses**2).sum(-1) + (tree.estimate - value) ** 2
    was_kept = (tree.squares > 0).any(1, keepdims=True)
    return tree._replace(squares=jnp.where(was_kept, tree.squares, squares))


def can_play(model: GameModel, tree: Tree, action: Int[Array, "T"]) -> Bool[Array, "T"]:
    """Whether each action is legal, or is a possible outcome, at its root."""
    state, flags = jax.tree.map(lambda x: x[:, 0], (tree.state, tree.flags))

    def at_action(mask: Array) -> Array:
        return (mask & (lax.broadcasted_iota(np.int32, mask.shape, 1) == action[:, None])).any(-1)

    legal = at_action(model.legal_actions(state))
    if model.extras.is_chance:
        legal = jnp.where(
            has(flags, CHANCE), at_action(model.outcome_probabilities(state) > 0), legal
        )
    return legal & ~has(flags, TERMINAL)


def move_roots(model: GameModel, tree: Tree, action: Int[Array, "T"]) -> Tree:
    """Moves `T` roots on, each keeping the subtree below its action, if that can be played."""
    action = jnp.where(can_play(model, tree, action), action, -1)
    t, nodes = (lax.broadcasted_iota(np.int32, tree.visits.shape, axis) for axis in (0, 1))
    is_child = (tree.parent == 0) & (tree.action == action[:, None])
    is_root = jnp.where(action[:, None] < 0, nodes == 0, is_child)

    def look_twice_as_far(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        kept, ancestor = carry
        return kept | read(kept, t, ancestor), read(ancestor, t, ancestor)

    carry = (is_root, jnp.maximum(tree.parent, 0))
    kept = lax.fori_loop(0, tree.capacity.bit_length(), look_twice_as_far, carry)[0]
    kept &= nodes < tree.size[:, None]
    counts = lax.cumsum(kept.astype(jnp.int32), 1)
    size, new_index = counts[:, -1], counts - 1
    old_index = (
        jnp.zeros_like(counts)
        .at[t, jnp.where(kept, new_index, tree.capacity)]
        .set(nodes, mode="drop")
    )
    moved = read(without_size(tree), t, old_index)
    child = moved.child.astype(jnp.int32)
    moved = moved._replace(
        parent=jnp.where(nodes > 0, read(new_index, t, jnp.maximum(moved.parent, 0)), -1),
        action=jnp.where(nodes > 0, moved.action, -1),
        child=jnp.where(child > 0, read(new_index, t[..., None], child), 0).astype(
            tree.child.dtype
        ),
    )
    root = model.step(jax.tree.map(lambda x: x[:, 0], tree.state), action)
    blank = without_size(init_tree(root, tree.capacity, model.width, model.compact))
    blank = blank._replace(memory=jax.tree.map(jnp.zeros_like, tree.memory))
    return where_rows(nodes < size[:, None], moved, blank)._replace(size=jnp.maximum(size, 1))


def advance(game: Game, tree: Tree, action: Any) -> Tree:
    """Moves each root on by an action, and keeps all that was searched below it.

    Pass the result to `puct` or `gumbel` in place of the roots. At a chance root, the action is
    the outcome. Action -1, as returned at a terminal root, leaves a tree where it is.

    Raises:
        ValueError: An action is illegal. Under `jit` that cannot be known, and its tree stays.
    """
    if not isinstance(tree, Tree):
        raise TypeError(f"advance takes a Tree, such as result.tree, not {type(tree).__name__}")
    if not jnp.issubdtype(jnp.asarray(action).dtype, jnp.integer):
        raise TypeError(f"action must be an integer id, got {action!r}")
    # Only the tables' shapes matter here, and any cut that gives their width will do.
    width = min(tree.prior.shape[-1], game.num_actions - 1)
    model = GameModel(game, None if tree.action_id is None else width)
    batch, tree = model.flatten_roots(tree)
    if np.shape(action) not in ((), batch.shape):
        raise ValueError(f"action must have the trees' shape {batch.shape}, not {np.shape(action)}")
    action = batch.flatten(jnp.broadcast_to(jnp.asarray(action, jnp.int32), batch.shape))
    wrong = ~can_play(model, tree, action) & (action != -1)
    if not isinstance(wrong, jax.core.Tracer) and wrong.any():
        raise ValueError(
            f"action {action[wrong][0]} is not legal at the root of tree {wrong.argmax()}"
        )
    return batch.restore(move_roots(model, tree, action))
