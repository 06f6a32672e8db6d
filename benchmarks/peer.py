"""mctx on our games and evaluators: as released, and with its backup repaired."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from unittest import mock

import jax
import jax.numpy as jnp
import mctx
from mctx._src import search as mctx_search

from benchmarks.timing import Measurement, measure
from jaxmcts.arrays import where_rows
from jaxmcts.models.game import GameModel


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


POLICIES = {"puct": "muzero_policy", "gumbel": "gumbel_muzero_policy", "rmcts": "rmcts_policy"}


def game_as_model(game, evaluate, library=mctx) -> tuple[Callable, Callable]:
    """A game of one or two players as mctx takes it: `(predict, recurrent_fn)`.

    A step draws any chance that follows it, as pgx's games do.
    """
    model = GameModel(game)

    def predict(states, key):
        leaves = model.leaves(states, jax.random.split(key, len(jax.tree.leaves(states)[0])))
        logits, value = evaluate(leaves)
        return leaves, jnp.where(leaves.action_mask, logits, jnp.finfo(logits.dtype).min), value

    def recurrent_fn(_, key, action, states):
        mover, was_over = jax.vmap(game.to_play)(states), jax.vmap(game.is_terminal)(states)
        states = jax.vmap(game.step)(states, action)
        if model.extras.is_chance:
            odds = jnp.log(model.outcome_probabilities(states))
            drawn = jax.vmap(game.step)(states, jax.random.categorical(key, odds))
            states = where_rows(jax.vmap(model.extras.is_chance)(states), drawn, states)
        leaves, logits, value = predict(states, key)
        over = was_over | jax.vmap(game.is_terminal)(states)
        reward = jax.vmap(lambda state, player: game.rewards(state)[player])(states, mover)
        output = library.RecurrentFnOutput(
            reward=jnp.where(was_over, 0.0, reward),
            discount=jnp.where(over, 0.0, jnp.where(leaves.to_play == mover, 1.0, -1.0)),
            prior_logits=logits,
            value=jnp.where(over, 0.0, value),
        )
        return output, states

    return predict, recurrent_fn


def _textbook_puct(c_puct, params, key, root, recurrent_fn, num_simulations, invalid_actions):
    """`jaxmcts.puct`'s rule, run by `mctx.search`. Illegal actions have the lowest logit."""

    def select(_, tree, node, depth=0):
        visits, logits = tree.children_visits[node], tree.children_prior_logits[node]
        q_value = jnp.where(visits > 0, tree.qvalues(node), tree.node_values[node])
        bonus = jnp.sqrt(tree.node_visits[node]) * jax.nn.softmax(logits) / (1 + visits)
        legal = logits > jnp.finfo(logits.dtype).min
        return jnp.argmax(jnp.where(legal, q_value + c_puct * bonus, -jnp.inf)).astype(jnp.int32)

    tree = mctx.search(
        *(params, key),
        root=root,
        recurrent_fn=recurrent_fn,
        root_action_selection_fn=select,
        interior_action_selection_fn=select,
        num_simulations=num_simulations,
        invalid_actions=invalid_actions,
    )
    shares = tree.summary().visit_probs
    return mctx.PolicyOutput(action=shares.argmax(-1), action_weights=shares, search_tree=tree)


def policy_on_game(library, search, game, evaluate, num_simulations, c_puct=1.5) -> Callable:
    """`(roots, key) -> (action, weights)` by mctx or `jaxmcts.muzero`.

    `search` is a key of `POLICIES`, or for mctx "textbook", which takes `c_puct`.
    `num_simulations` counts the root's evaluation, as in our searches on games.
    """
    predict, recurrent_fn = game_as_model(game, evaluate, library)
    if search == "textbook":
        policy = functools.partial(_textbook_puct, c_puct)
    else:
        options = {} if search == "gumbel" else {"dirichlet_fraction": 0.0}
        policy = functools.partial(getattr(library, POLICIES[search]), **options)

    def run(roots, key):
        leaves, logits, value = predict(roots, key)
        root = library.RootFnOutput(prior_logits=logits, value=value, embedding=roots)
        output = policy((), key, root, recurrent_fn, num_simulations - 1, ~leaves.action_mask)
        return output.action, output.action_weights

    return run


def measure_variants(function, *args, **options) -> list[Measurement]:
    """Measures a function that calls mctx: as released, and with the repaired backup."""
    measurements = []
    for repaired in (False, True):
        with variant(repaired):  # A new function, since JAX would reuse the other's trace.
            measurements.append(measure(lambda *a: function(*a), *args, **options))  # noqa: PLW0108
    return measurements
