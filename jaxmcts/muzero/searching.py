"""`search`: a tree from selection functions of the user's own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxmcts.batch import run_flat, typed_key
from jaxmcts.checks import check_shape, count_option
from jaxmcts.engine.simulation import simulate
from jaxmcts.hashing import seeds_of
from jaxmcts.models.learned import Model, Step, read_roots
from jaxmcts.muzero.interface import (
    InteriorActionSelectionFn,
    LoopFn,
    RecurrentFn,
    RootActionSelectionFn,
    RootFnOutput,
)
from jaxmcts.muzero.one_node import FunctionSelector, Selection, TreeData
from jaxmcts.muzero.search_tree import Tree, from_engine
from jaxmcts.muzero.whole_tree import search_whole_trees, split_for_simulation
from jaxmcts.shapes import Array, Key
from jaxmcts.xla.tables import Tables


def _search_by_engine(
    model: Model, roots: Step, selection: Selection, data: TreeData, key: Array, count: int
) -> Tree | None:
    """The trees, if the selection functions read one node each."""
    tree = roots._replace(embedding=(roots.embedding, roots.logits)).as_roots(count + 1)
    keys = jax.random.split(key, len(roots.value))
    tables = Tables.of(tree, None)
    selector = FunctionSelector.of(selection, tables, data, seeds_of(keys), model.as_given(key))
    if selector is None:
        return None
    model_keys = lax.scan(lambda key, _: split_for_simulation(key)[::2], key, length=count)[1]

    def expand(state: Any, action: Array, key: Array, call: Array, may_loop: bool) -> Any:
        leaf = lax.stop_gradient(model.step(state[0], jnp.maximum(action, 0), model_keys[call[0]]))
        return leaf.arrival((leaf.embedding, leaf.logits)), leaf.evaluation(), None

    tree, _ = simulate(tree, selector, expand, keys, count, used=1)
    embeddings, logits = tree.state
    return from_engine(tree._replace(state=embeddings), *data[:2], logits)


def grow_by_functions(
    model: Model,
    roots: Step,
    selection: Selection,
    data: TreeData,
    key: Key[Array, ""],
    num_simulations: int,
    max_depth: int | None,
    loop_fn: LoopFn,
) -> Tree:
    """Searches on the engine where that builds mctx's trees, and otherwise walks whole trees."""
    model, depth = dataclasses.replace(model, keeps_logits=True), max_depth or num_simulations
    tree = None
    if loop_fn is lax.fori_loop and depth >= num_simulations > 0:
        tree = _search_by_engine(model, roots, selection, data, key, num_simulations)
    if tree is None:
        tree = search_whole_trees(
            model, roots, selection, data, key, num_simulations, depth, loop_fn
        )
    return tree


def search(
    params: Any,
    rng_key: Array,
    *,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    root_action_selection_fn: RootActionSelectionFn,
    interior_action_selection_fn: InteriorActionSelectionFn,
    num_simulations: int,
    max_depth: int | None = None,
    invalid_actions: ArrayLike | None = None,
    extra_data: Any = None,
    loop_fn: LoopFn = lax.fori_loop,
) -> Tree:
    """Grows trees with selection functions of your own. `muzero_policy` describes the rest.

    The functions get one tree, and may read any of it. They are fastest if they read only
    `field[node_index]`, `qvalues(node_index)`, `root_invalid_actions` and `extra_data`.

    Args:
        params: Passed to `recurrent_fn`.
        rng_key: One key.
        root: The prior, value and embedding of `B` positions.
        recurrent_fn: `(params, key, action, embedding) -> (RecurrentFnOutput, embedding)`.
        root_action_selection_fn: `(key, tree, node_index) -> action`.
        interior_action_selection_fn: `(key, tree, node_index, depth) -> action`.
        num_simulations: Model steps a root.
        max_depth: The most edges between the root and a leaf.
        invalid_actions: Becomes `tree.root_invalid_actions`, which the functions must heed.
        extra_data: Becomes `tree.extra_data`. Its arrays lead with `B`.
        loop_fn: Runs the simulations, as `jax.lax.fori_loop` does.
    """
    count = count_option("num_simulations", num_simulations, 0)
    max_depth = None if max_depth is None else count_option("max_depth", max_depth)
    batch, roots = read_roots(root, None, keeps_logits=True)
    invalid = jnp.zeros_like(roots.prior) if invalid_actions is None else invalid_actions
    check_shape("invalid_actions", invalid, roots.prior.shape, "[B, A]")
    if any(np.shape(x)[:1] != batch.shape for x in jax.tree.leaves(extra_data)):
        raise ValueError(f"every array in extra_data must lead with B = {batch.size}")
    model, key = Model.of(params, recurrent_fn, roots, rng_key), typed_key(rng_key)
    if key.shape:
        raise ValueError(f"rng_key must be one key, but has shape {key.shape}")
    selection = Selection(root_action_selection_fn, interior_action_selection_fn)

    def grow(roots: Step, data: TreeData) -> Tree:
        return grow_by_functions(model, roots, selection, data, key, count, max_depth, loop_fn)

    data = batch.flatten(TreeData(jnp.asarray(invalid), extra_data, {}))
    if loop_fn is not lax.fori_loop and batch.size:  # It may not stand inside `jit`.
        return grow(roots, data)
    return run_flat(grow, batch, roots, data)
