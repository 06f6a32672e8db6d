"""mctx on our games and evaluators: as released, and with its backup repaired."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import mctx
from mctx._src import search as mctx_search

from jaxmcts.core.model import GameModel


@jax.vmap
def _backup_with_vector_carry(tree, leaf):
    """Does what mctx's backup does, but its loop carries `[N]` vectors and no `[N, A]` table."""

    def climb(carry):
        node, value, values, visits, _ = carry
        parent, action = tree.parents[node], tree.action_from_parent[node]
        value = (
            tree.children_rewards[parent, action] + tree.children_discounts[parent, action] * value
        )
        mean = (values[parent] * visits[parent] + value) / (visits[parent] + 1)
        passed = carry[-1].at[node].set(True)
        return parent, value, values.at[parent].set(mean), visits.at[parent].add(1), passed

    passed = jnp.zeros(tree.node_visits.shape, bool)
    start = (jnp.int32(leaf), tree.node_values[leaf], tree.node_values, tree.node_visits, passed)
    *_, values, visits, passed = jax.lax.while_loop(lambda carry: carry[0] != 0, climb, start)
    edges = jnp.where(passed, tree.parents, len(passed)), tree.action_from_parent
    return tree.replace(
        node_values=values,
        node_visits=visits,
        children_values=tree.children_values.at[edges].set(values, mode="drop"),
        children_visits=tree.children_visits.at[edges].add(1, mode="drop"),
    )


@contextlib.contextmanager
def variant(repaired: bool) -> Iterator[None]:
    """While open, mctx is traced with the repaired backup, or as released."""
    backup = _backup_with_vector_carry if repaired else mctx_search.backward
    with mock.patch.object(mctx_search, "backward", backup):
        yield


def mctx_on_game(game, evaluate, num_simulations, *, repaired, gumbel=False) -> Callable:
    """`(roots, key) -> (action, weights)` by mctx, with `num_simulations` evaluations a root."""
    model = GameModel(game)

    def predict(states, key):
        leaves = model.leaves(states, jax.random.split(key, len(jax.tree.leaves(states)[0])))
        logits, value = evaluate(leaves)
        return leaves, jnp.where(leaves.action_mask, logits, jnp.finfo(logits.dtype).min), value

    def recurrent_fn(_, key, action, states):
        mover, was_over = jax.vmap(game.to_play)(states), jax.vmap(game.is_terminal)(states)
        states = jax.vmap(game.step)(states, action)
        leaves, logits, value = predict(states, key)
        over = was_over | jax.vmap(game.is_terminal)(states)
        reward = jax.vmap(lambda state, player: game.rewards(state)[player])(states, mover)
        output = mctx.RecurrentFnOutput(
            reward=jnp.where(was_over, 0.0, reward),
            discount=jnp.where(over, 0.0, jnp.where(leaves.to_play == mover, 1.0, -1.0)),
            prior_logits=logits,
            value=jnp.where(over, 0.0, value),
        )
        return output, states

    puct = functools.partial(mctx.muzero_policy, dirichlet_fraction=0.0)
    policy = mctx.gumbel_muzero_policy if gumbel else puct

    def search(roots, key):
        leaves, logits, value = predict(roots, key)
        root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=roots)
        with variant(repaired):
            output = policy((), key, root, recurrent_fn, num_simulations - 1, ~leaves.action_mask)
        return output.action, output.action_weights

    return search
