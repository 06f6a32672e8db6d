"""Runs the tree engine, or the RMCTS recursion, on a learned model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.core import engine
from jaxmcts.core.allocation import Allocation
from jaxmcts.core.lanes import keep, read, write
from jaxmcts.core.transforms import capture, fold_vmap, vary
from jaxmcts.core.tree import TERMINAL, Arrival, Evaluation, Tree, has, plant
from jaxmcts.muzero import child_lists
from jaxmcts.muzero.interface import LoopFn
from jaxmcts.muzero.model import Model, Step
from jaxmcts.search.rmcts import recurse
from jaxmcts.shapes import Array, Float, Int, Key


def evaluated_roots(roots: Step, num_simulations: int) -> Tree:
    """Trees that hold only their roots, with room for every simulation."""
    tree = plant(roots.arrival(roots.embedding), num_simulations + 1, roots.prior.shape[-1], False)
    first = dict(prior=roots.prior, estimate=roots.value, value_sum=roots.value, visits=1)
    return tree._replace(**{k: getattr(tree, k).at[:, 0].set(x) for k, x in first.items()})


def grow(
    model: Model,
    tree: Tree,
    rule: Any,
    keys: Key[Array, "T"],
    max_depth: int | None,
    loop_fn: LoopFn,
) -> Tree:
    """Runs a simulation for each spare node. Row `t` of every model call belongs to tree `t`.

    Embeddings stay outside the engine's per-tree loops, which are fast only on small arrays.
    """
    if tree.capacity == 1:
        return tree

    def expand(embedding: Any, action: Array, index: Array) -> Step:
        return model.step(embedding, action, jax.random.fold_in(keys[0], index[0]))

    def run(batch: Any, step: Any) -> Tree:
        tree, rule, keys = batch
        return _simulate(tree, rule, keys, step, max_depth, loop_fn)

    tree = vary(tree, (rule, keys))
    if loop_fn is not lax.fori_loop:  # Another loop is there to carry the model's side effects.
        return run((tree, rule, keys), expand)
    row = (jax.tree.map(lambda x: x[0, 0], tree.state), tree.action[0, 0], tree.size[0])
    step = capture(expand, row, [len(keys)])
    return fold_vmap(run, (vary(tree, step), rule, keys), step, rows_in_order=True)


def _simulate(
    tree: Tree, rule: Any, keys: Key[Array, "T"], step: Any, max_depth: int | None, loop_fn: LoopFn
) -> Tree:
    t, seeds = lax.iota("int32", len(keys)), engine.seeds_of(keys)
    quota = (~has(tree.flags[:, 0], TERMINAL)).astype(jnp.int32)

    def simulate(index: Array, carry: tuple[Tree, Any]) -> tuple[Tree, Any]:
        (tree, lists), index = carry, jnp.full_like(quota, index)
        embeddings, bare = tree.state, tree._replace(state=None)
        if lists is None:
            free = engine.no_pending(bare, 1)
            _, pending = engine.select(
                bare, free, rule, seeds, quota, chance=False, max_depth=max_depth
            )
        else:
            lists, pending = child_lists.select(bare, lists, rule, index + 1, max_depth)
        parent, action, known = (jnp.maximum(x[:, 0], 0) for x in pending[:3])
        leaf = lax.stop_gradient(step(read(embeddings, t, parent), action, index))
        place = jnp.where(known > 0, known, tree.size)
        embeddings = write(embeddings, (t, place), leaf.embedding, pending.taken[:, 0])
        nodes = leaf.arrival(None), leaf.evaluation()
        grown, _ = engine.back_up(bare, pending, pending.taken, nodes)
        return vary((grown._replace(state=embeddings), lists), tree)

    lists = child_lists.start(tree, rule) if child_lists.suits(rule) else None
    return loop_fn(0, tree.capacity - 1, simulate, vary((tree, lists)))[0]


def grow_recursively(
    model: Model,
    roots: Step,
    allocation: Allocation,
    keys: Key[Array, "T"],
    num_simulations: int,
    max_depth: int | None,
    **options: Any,
) -> tuple[Tree, Float[Array, "T A"]]:
    """The trees that RMCTS fills, and the roots' posteriors. `options` are those of `recurse`.

    A node's state is its `Step` and depth, since one model call gives all of that at once.
    """

    def arrive(state: tuple[Step, Array], action: Int[Array, "L"], keys: Array) -> Arrival:
        parent, depth = state
        moved = model.step(parent.embedding, jnp.maximum(action, 0), keys[0])
        step, depth = keep(action >= 0, (moved, depth + 1), state)
        # A terminal node is worth 0, so one at the depth limit has its value paid on entry.
        last = step.discount == 0
        if max_depth is not None:
            last |= depth >= max_depth
        entered = step._replace(
            reward=step.reward + jnp.where(last, step.discount * step.value, 0),
            flags=jnp.where(last, step.flags | TERMINAL, step.flags),
        )
        return entered.arrival((step, depth))

    def evaluate(state: tuple[Step, Array], *_: Array) -> Evaluation:
        return state[0].evaluation()

    start = roots.arrival((roots, jnp.zeros_like(roots.flags)))
    tree = plant(start, num_simulations + 1, model.num_actions, False)
    tree, policy, *_ = recurse(tree, arrive, evaluate, allocation, keys, **options)
    steps, ended = tree.state[0], has(tree.flags, TERMINAL)
    tree = tree._replace(
        state=steps.embedding,
        reward=steps.reward[..., None],
        estimate=steps.value,
        value_sum=jnp.where(ended, tree.visits.astype(jnp.float32) * steps.value, tree.value_sum),
    )
    return tree, policy
