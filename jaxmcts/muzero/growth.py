"""Runs the tree engine, or the RMCTS recursion, on a learned model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.algorithms.adaptive_rmcts import Allocation
from jaxmcts.algorithms.rmcts import recurse
from jaxmcts.engine.simulation import simulate
from jaxmcts.models.learned import Model, Step
from jaxmcts.muzero.interface import LoopFn
from jaxmcts.shapes import Array, Float, Int, Key
from jaxmcts.tree import TERMINAL, Arrival, Evaluation, Tree, has, plant
from jaxmcts.xla.loops import keep
from jaxmcts.xla.transforms import capture, fold_vmap, vary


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
    """Runs a simulation for each spare node. Row `t` of every model call belongs to tree `t`."""
    if tree.capacity == 1:
        return tree

    def expand(embedding: Any, action: Array, _: Array, call: Array) -> tuple[Arrival, Evaluation]:
        key = jax.random.fold_in(keys[0], call[0])
        leaf = lax.stop_gradient(model.step(embedding, jnp.maximum(action, 0), key))
        return leaf.arrival(leaf.embedding), leaf.evaluation()

    def run(batch: Any, expand: Any) -> Tree:
        tree, rule, keys = batch
        options: Any = dict(fresh=True, max_depth=max_depth, loop_fn=loop_fn)
        return simulate(tree, rule, expand, keys, tree.capacity - 1, **options)[0]

    tree = vary(tree, (rule, keys))
    if loop_fn is not lax.fori_loop:  # Another loop is there to carry the model's side effects.
        return run((tree, rule, keys), expand)
    row = (jax.tree.map(lambda x: x[0, 0], tree.state), tree.action[0, 0], keys[0], tree.size[0])
    step = capture(expand, row, [len(keys)])
    return fold_vmap(run, (vary(tree, step), rule, keys), step, rows_in_order=True)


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
