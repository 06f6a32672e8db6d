"""Questions about a search: its expected line of play, and its memory."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmcts.batch import Batch
from jaxmcts.checks import count_option
from jaxmcts.game import Game
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import GameModel
from jaxmcts.result import SearchResult
from jaxmcts.shapes import Array, Int
from jaxmcts.tree import BY_PRIOR, CHANCE, PROVEN, action_at, at_node, edges_at, has


def principal_variation(result: SearchResult, max_length: int = 32) -> Int[Array, "... max_length"]:
    """The line that a search expects, as action ids padded with -1.

    It starts with `result.action`, and then follows the most visited edge, with ties to the higher
    return. Where visits say nothing of merit, at a proven node or after one round of RMCTS, it
    follows the highest return. At a chance node the entry is an outcome.
    """
    batch = Batch(result.action.shape)
    tree, first = batch.flatten((result.tree, result.action))
    below = (tree.parent == 0) & (tree.action == first[:, None])

    def follow(node: Array, _: None) -> tuple[Array, Array]:
        edges = edges_at(tree, node)
        flags = at_node(tree.flags, node)
        flags |= tree.flags[:, 0] & BY_PRIOR
        by_return = has(flags, PROVEN | BY_PRIOR) & ~has(flags, CHANCE)
        visits = jnp.where(by_return[:, None], jnp.minimum(edges.visits, 1), edges.visits)
        most = visits.max(-1, keepdims=True)
        edge = jnp.argmax(jnp.where(visits == most, edges.q_value, -jnp.inf), -1).astype("int32")
        going = (node > 0) & (most[:, 0] > 0)
        child = at_node(edges.child, edge)
        return jnp.where(going, child, 0), jnp.where(going, action_at(tree, node, edge), -1)

    length = count_option("max_length", max_length) - 1
    rest = jax.lax.scan(follow, jnp.argmax(below, -1).astype(jnp.int32), length=length)[1]
    return batch.restore(jnp.concatenate([first[:, None], rest.T], -1))


def tree_bytes(
    game: Game, num_nodes: int, *, num_roots: int = 1, max_actions: int | None = None
) -> int:
    """The size of `result.tree`, which is most of a search's memory. Nothing is compiled.

    A search of `num_simulations` has as many nodes, unless it is given a `capacity`.
    """
    model, count = GameModel(game, max_actions), count_option("num_roots", num_roots, 0)
    num_nodes = count_option("num_nodes", num_nodes)
    roots = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), model.state_type
    )
    tree = jax.eval_shape(lambda roots: model.init_tree(roots, num_nodes), roots)
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def search_memory(
    search: Callable[..., SearchResult], game: Game, evaluate: Evaluator, roots: Any, **options: Any
) -> int:
    """The bytes that a jitted search will take on the default device, without running it.

    The search is compiled, and the count is XLA's own: the result, the queues and the evaluator's
    activations. `roots` may be `jax.ShapeDtypeStruct`s.
    """
    call = jax.jit(lambda roots, key: search(game, evaluate, roots, key, **options))
    memory = call.lower(roots, jax.random.key(0)).compile().memory_analysis()
    assert memory is not None
    return memory.output_size_in_bytes + memory.temp_size_in_bytes
