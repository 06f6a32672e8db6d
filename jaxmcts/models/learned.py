"""Checks a learned model's outputs, and turns them into nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch, typed_key
from jaxmcts.checks import check_shape
from jaxmcts.models.priors import finite_value, masked_prior
from jaxmcts.shapes import Array, Bool, Float, Int, Key
from jaxmcts.tree import NO_EDGE, TERMINAL, Arrival, Evaluation, Tree, has, init_tree

RecurrentFn = Callable[[Any, Array, Int[Array, "B"], Any], tuple[Any, Any]]
"""`(params, key, action, embedding) -> (output, next embedding)`, with one key for the batch."""


class Step(NamedTuple):
    """All that the model says of nodes."""

    embedding: Any
    reward: Float[Array, "L"]
    discount: Float[Array, "L"]
    value: Float[Array, "L"]
    prior: Float[Array, "L K"]
    flags: Int[Array, "L"]
    logits: Any = None
    """The model's own, for users' selection functions. The lowest float32 stands for illegal."""

    def arrival(self, state: Any) -> Arrival:
        """The nodes as one player's, since a model puts a change of turn in the discount."""
        player = jnp.zeros_like(self.flags)
        return Arrival(state, self.reward[:, None], self.discount, player, self.flags)

    def evaluation(self) -> Evaluation:
        """The prior and value."""
        return Evaluation(self.prior, None, self.value[:, None], self.flags)

    def as_roots(self, capacity: int) -> Tree:
        """Trees that hold only these nodes, each with its evaluation as its first visit."""
        tree = init_tree(self.arrival(self.embedding), capacity, self.prior.shape[-1], False)
        first = dict(prior=self.prior, estimate=self.value, value_sum=self.value, visits=1)
        return tree._replace(**{k: getattr(tree, k).at[:, 0].set(x) for k, x in first.items()})


def _step(
    embedding: Any, numbers: list[Array], logits: Array, legal: Array, keeps_logits: bool
) -> Step:
    """Nodes from float32 rewards, discounts and values, of which non-finite ones count as 0."""
    finite, flags = finite_value(jnp.stack(numbers, -1), logits, legal)
    reward, discount, value = jnp.unstack(finite, axis=-1)
    kept = jnp.where(legal, logits, np.finfo(np.float32).min) if keeps_logits else None
    return Step(embedding, reward, discount, value, masked_prior(logits, legal), flags, kept)


def read_roots(root: Any, invalid_actions: Any, keeps_logits: bool = False) -> tuple[Batch, Step]:
    """A `RootFnOutput` as nodes. One with no valid action is terminal."""
    shape = np.shape(root.prior_logits)
    if len(shape) != 2 or not shape[1]:
        raise ValueError(f"root.prior_logits must have shape [B, A], but has shape {shape}")
    batch = Batch(shape[:1])
    logits = check_shape("root.prior_logits", root.prior_logits, shape, "[B, A]")
    value = check_shape("root.value", root.value, batch.shape, "[B]")
    for leaf in jax.tree.leaves(root.embedding):
        if np.shape(leaf)[:1] != batch.shape:
            raise ValueError(
                f"every array in root.embedding must lead with B = {batch.size},"
                f" but one has shape {np.shape(leaf)}"
            )
    legal = jnp.ones(shape, bool)
    if invalid_actions is not None:
        legal = check_shape("invalid_actions", invalid_actions, shape, "[B, A]") == 0
    embedding, logits, value = batch.flatten((root.embedding, logits, value))
    numbers = [jnp.zeros_like(value), jnp.ones_like(value), value]
    step = _step(embedding, numbers, logits, legal, keeps_logits)
    return batch, step._replace(flags=jnp.where(legal.any(-1), step.flags, TERMINAL))


def _numbers(name: str, output: Any, fields: str, rows: int) -> list[Array]:
    return [
        check_shape(f"{name}'s {field}", getattr(output, field), (rows,), "[B]")
        for field in fields.split()
    ]


def _like(name: str, embedding: Any, model: Any) -> Any:
    """The embedding with the dtypes of `model`, after making sure of its structure and shapes."""
    got, expected = (
        (jax.tree.structure(x), [np.shape(leaf) for leaf in jax.tree.leaves(x)])
        for x in (embedding, model)
    )
    if got != expected:
        raise ValueError(f"{name} must return an embedding like the root's, {expected}, not {got}")
    return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), embedding, model)


@dataclasses.dataclass(frozen=True)
class Model:
    """A deterministic model's `recurrent_fn`."""

    params: Any
    recurrent_fn: RecurrentFn
    num_actions: int
    raw_keys: bool
    """Whether the user's key was a raw one, so that the model expects that kind."""
    keeps_logits: bool

    @classmethod
    def of(cls, params: Any, recurrent_fn: RecurrentFn, roots: Step, key: Array) -> "Model":
        """The model for a search from these roots, with the user's key."""
        is_raw = typed_key(key) is not key
        return cls(params, recurrent_fn, roots.prior.shape[-1], is_raw, keeps_logits=False)

    def as_given(self, key: Key[Array, ""]) -> Array:
        """A key of the kind that the user gave."""
        return jax.random.key_data(key) if self.raw_keys else key

    def call(self, name: str, function: RecurrentFn, key: Array, *rows: Any) -> tuple[Any, Any]:
        """`function`'s output and embedding."""
        answer = function(self.params, self.as_given(key), *rows)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError(f"{name} must return (output, embedding), not {type(answer).__name__}")
        return answer[0], answer[1]

    def step(self, embedding: Any, action: Int[Array, "L"], key: Key[Array, ""]) -> Step:
        """The nodes that these actions lead to."""
        name, shape = "recurrent_fn", (len(action), self.num_actions)
        output, following = self.call(name, self.recurrent_fn, key, action, embedding)
        logits = check_shape(f"{name}'s prior_logits", output.prior_logits, shape, "[B, A]")
        numbers = _numbers(name, output, "reward discount value", len(action))
        following = _like(name, following, embedding)
        return _step(following, numbers, logits, jnp.ones(shape, bool), self.keeps_logits)

    def expand(
        self,
        search_key: Key[Array, ""],
        state: Any,
        action: Int[Array, "L"],
        key: Key[Array, "L"],
        call: Int[Array, "L"],
        may_loop: bool,
    ) -> tuple[Arrival, Evaluation, None]:
        """`step` for the tree engine. As in mctx, all rows of a call share one key."""
        leaf = self.step(state, jnp.maximum(action, 0), jax.random.fold_in(search_key, call[0]))
        leaf = jax.lax.stop_gradient(leaf)
        return leaf.arrival(leaf.embedding), leaf.evaluation(), None


@dataclasses.dataclass(frozen=True)
class StagedModel:
    """A model for RMCTS, which steps and evaluates apart.

    One model call gives both, so a node's state is its whole `Step`, with its depth.
    """

    model: Model
    max_depth: int | None

    def init_tree(self, roots: Step, capacity: int) -> Tree:
        """Trees that hold only their roots."""
        start = roots.arrival((roots, jnp.zeros_like(roots.flags)))
        return init_tree(start, capacity, self.model.num_actions, False)

    def step(self, state: tuple[Step, Array], action: Int[Array, "L"], keys: Array) -> Arrival:
        """A node with a discount of 0, or at the depth limit, is terminal."""
        parent, depth = state
        moved = self.model.step(parent.embedding, jnp.maximum(action, 0), keys[0])
        step, depth = where_rows(action >= 0, (moved, depth + 1), state)
        last = step.discount == 0
        if self.max_depth is not None:
            last |= depth >= self.max_depth
        # A terminal node is worth 0, so one at the depth limit has its value paid on entry.
        entered = step._replace(
            reward=step.reward + jnp.where(last, step.discount * step.value, 0),
            flags=jnp.where(last, step.flags | TERMINAL, step.flags),
        )
        return entered.arrival((step, depth))

    def evaluate(self, state: tuple[Step, Array], *_: Array) -> Evaluation:
        """What the node's step found."""
        return state[0].evaluation()

    def restore(self, tree: Tree) -> Tree:
        """A finished tree with the model's own embeddings, rewards and values."""
        steps, ended = tree.state[0], has(tree.flags, TERMINAL)
        return tree._replace(
            state=steps.embedding,
            reward=steps.reward[..., None],
            estimate=steps.value,
            value_sum=jnp.where(
                ended, tree.visits.astype(jnp.float32) * steps.value, tree.value_sum
            ),
        )


class StochasticRecurrentState(NamedTuple):
    """The embedding of a node in Stochastic MuZero. Only the part of its own kind has meaning."""

    state_embedding: Any
    afterstate_embedding: Any
    is_decision_node: Bool[Array, "L"]


@dataclasses.dataclass(frozen=True)
class StochasticModel(Model):
    """A model whose `recurrent_fn` leads to afterstates. Edge `A + c` is chance outcome `c`."""

    chance_recurrent_fn: RecurrentFn

    def _decide(self, embedding: Any, action: Array, key: Array) -> tuple[Array, Array, Any]:
        name = "decision_recurrent_fn"
        output, afterstate = self.call(name, self.recurrent_fn, key, action, embedding)
        shape = (len(action), *(np.shape(output.chance_logits)[-1:] or (1,)))
        logits = check_shape(f"{name}'s chance_logits", output.chance_logits, shape, "[B, C]")
        (value,) = _numbers(name, output, "afterstate_value", len(action))
        return logits, value, jax.tree.map(jnp.asarray, afterstate)

    def widen(self, roots: Step, key: Key[Array, ""]) -> Step:
        """The roots, with room for outcomes and afterstates."""
        # A real afterstate fills the unused place, so the model never meets a made-up one.
        action = jnp.argmax(roots.prior, -1).astype(jnp.int32)
        logits, _, afterstate = jax.lax.stop_gradient(self._decide(roots.embedding, action, key))
        state = StochasticRecurrentState(roots.embedding, afterstate, jnp.ones_like(action, bool))
        prior = jnp.concatenate([roots.prior, jnp.full_like(logits, NO_EDGE)], -1)
        return roots._replace(embedding=state, prior=prior)

    def step(self, embedding: Any, action: Int[Array, "L"], key: Key[Array, ""]) -> Step:
        """Calls both functions on every row, and keeps the answer of the row's own kind."""
        state, afterstate, decides = embedding
        name, rows, count = "chance_recurrent_fn", len(action), self.num_actions
        keys, outcome = jax.random.split(key), jnp.where(decides, 0, action - count)
        odds, value, reached = self._decide(state, jnp.where(decides, action, 0), keys[0])
        output, following = self.call(name, self.chance_recurrent_fn, keys[1], outcome, afterstate)
        logits = output.action_logits
        logits = check_shape(f"{name}'s action_logits", logits, (rows, count), "[B, A]")
        logits = jnp.concatenate([logits, odds], -1)
        is_outcome = jax.lax.broadcasted_iota("int32", logits.shape, 1) >= count
        numbers = where_rows(
            decides,
            [jnp.zeros_like(value), jnp.ones_like(value), value],
            _numbers(name, output, "reward discount value", rows),
        )
        state, afterstate = where_rows(
            decides, (state, reached), (_like(name, following, state), afterstate)
        )
        embedding = StochasticRecurrentState(state, afterstate, ~decides)
        return _step(embedding, numbers, logits, is_outcome == decides[:, None], self.keeps_logits)
