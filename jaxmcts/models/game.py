"""Turns a game and an evaluator into the nodes that the engines store."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch
from jaxmcts.checks import check_shape, count_option
from jaxmcts.game import Extras, Game, State, extras
from jaxmcts.hashing import seeds_of, uniforms
from jaxmcts.leaves import Evaluator, Leaves
from jaxmcts.models.foresight import foresight
from jaxmcts.models.priors import finite_value, masked_prior
from jaxmcts.noise import split_each
from jaxmcts.shapes import Array, Bool, Float, Int, Key, UInt
from jaxmcts.tree import (
    CHANCE,
    NO_EDGE,
    TERMINAL,
    TRUNCATED,
    Arrival,
    Evaluation,
    Tree,
    has,
    init_tree,
)
from jaxmcts.truncation import Truncation, truncate_actions
from jaxmcts.xla.reductions import best
from jaxmcts.xla.transforms import anywhere, loop


class ChanceRun(NamedTuple):
    """Where sampled outcomes lead from new nodes, until a player is to move.

    That position is evaluated in the node's place, and the node's first value is
    `reward + discount * value`. From a node that is no chance node, the run is empty.
    """

    state: State
    flags: Int[Array, "L"]
    """The flags where the run ended. At a terminal or chance state, `state` is only padding."""
    reward: Float[Array, "L V"]
    discount: Float[Array, "L"]

    @property
    def live(self) -> Bool[Array, "L"]:
        """Whether a player is to move."""
        return ~has(self.flags, TERMINAL | CHANCE)


def _flag(on: Array, bit: int) -> Int[Array, "..."]:
    return on.astype(jnp.int32) * bit


def _widen(rows: Array, width: int, fill: float) -> Array:
    padding = [(0, 0, 0), (0, width - rows.shape[1], 0)]
    return jax.lax.pad(rows, np.asarray(fill, rows.dtype), padding)


def conform(states: State, like: State, source: str) -> State:
    """`states` in the dtypes of `like`, whose structure they must have."""
    structure: Any = jax.tree.structure(states)
    if structure != jax.tree.structure(like):
        raise TypeError(
            f"{source} must have the structure of game.init's state,"
            f" {jax.tree.structure(like)}, but has {structure}"
        )

    def cast(x: Any, model: Any) -> Array:
        x = jnp.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.inexact) and not jnp.issubdtype(model.dtype, jnp.inexact):
            raise TypeError(f"{source} holds {x.dtype} where game.init's state has {model.dtype}")
        return x if x.dtype == model.dtype else x.astype(model.dtype)

    return jax.tree.map(cast, states, like)


@dataclasses.dataclass(frozen=True)
class GameModel:
    """A game with its truncation settings. Every method takes a batch of `L` rows."""

    game: Game
    max_actions: int | None = None
    truncate: str = "prior"

    def __post_init__(self) -> None:
        extras(self.game)
        if self.max_actions is not None:
            count_option("max_actions", self.max_actions)
        if self.truncate not in ("prior", "prefix"):
            raise ValueError(f'truncate must be "prior" or "prefix", got {self.truncate!r}')

    @functools.cached_property
    def extras(self) -> Extras:
        """The game's optional members."""
        return extras(self.game)

    @functools.cached_property
    def state_type(self) -> State:
        """The shapes and dtypes of one state."""
        return jax.eval_shape(lambda: self.game.init(jax.random.key(0)))

    @property
    def num_values(self) -> int:
        """`V`: 1 where player 0's return settles everyone's, and otherwise one for each player."""
        players = self.game.num_players
        return 1 if players == 2 and self.extras.zero_sum else players

    @property
    def has_chance(self) -> bool:
        """Whether the game has chance states."""
        return self.extras.is_chance is not None

    @property
    def compact(self) -> bool:
        """Whether nodes store fewer actions than there are ids."""
        return self.max_actions is not None and self.max_actions < self.game.num_actions

    @property
    def kept_actions(self) -> int:
        """How many actions a node stores."""
        return min(self.max_actions or self.game.num_actions, self.game.num_actions)

    @property
    def width(self) -> int:
        """How many edges a node stores, for actions or outcomes."""
        return max(self.kept_actions, self.extras.num_outcomes)

    def legal_actions(self, state: State) -> Bool[Array, "L A"]:
        """The game's mask."""
        mask = jnp.asarray(jax.vmap(self.game.legal_actions)(state))
        if mask.shape[1:] != (self.game.num_actions,):
            raise ValueError(
                f"legal_actions must return shape [A] = ({self.game.num_actions},),"
                f" but returns {mask.shape[1:]}"
            )
        return mask.astype(bool)

    def describe(self, state: State) -> Arrival:
        """The nodes for these states. One that has no legal action counts as terminal."""
        game, players = self.game, self.game.num_players
        over = jax.vmap(game.is_terminal)(state).astype(bool)
        chance = jnp.zeros_like(over)
        if self.extras.is_chance:
            chance = jax.vmap(self.extras.is_chance)(state).astype(bool) & ~over
        over |= ~(chance | self.legal_actions(state).any(-1))
        rewards = jax.lax.stop_gradient(jax.vmap(game.rewards)(state))
        rewards = check_shape("the game's rewards", rewards, (len(over), players), "[L, P]")
        return Arrival(
            state,
            rewards[:, : self.num_values],
            jnp.where(chance, np.float32(1), np.float32(self.extras.discount)),  # Once a move.
            jax.vmap(game.to_play)(state).astype(jnp.int32),
            _flag(over, TERMINAL) | _flag(chance, CHANCE),
        )

    def step(self, state: State, action: Int[Array, "L"]) -> Arrival:
        """Steps each state. Action -1 stays where it is."""
        moved = jax.vmap(self.game.step)(state, jnp.maximum(action, 0))
        return self.describe(where_rows(action >= 0, conform(moved, state, "step's result"), state))

    def init_tree(self, roots: State, capacity: int) -> Tree:
        """Trees that hold only their roots."""
        return init_tree(self.describe(roots), capacity, self.width, self.compact)

    def refuse_foresight(self) -> None:
        """Raises `ValueError` if a search would know the game's random draws in advance."""
        if reason := foresight(self.game, self.state_type):
            raise ValueError(reason)

    def flatten_roots(self, roots: Any) -> tuple[Batch, Any]:
        """Checks states, or trees to continue, against the game and flattens them."""
        if isinstance(roots, Tree):
            conform(roots.state, self.state_type, "the tree's state")
            if (roots.prior.shape[-1], roots.action_id is not None) != (self.width, self.compact):
                raise ValueError(
                    f"the tree has {roots.prior.shape[-1]} edges a node, but this search needs"
                    f" {self.width}: pass the game and max_actions that built it"
                )
            batch = Batch(roots.size.shape)
        else:
            roots = conform(roots, self.state_type, "roots")
            batch = Batch.of(roots, self.state_type)
        return batch, batch.flatten(roots)

    def root_mask(self, tree: Tree) -> Bool[Array, "T K"]:
        """The edges that hold the root's actions, known even before it is evaluated."""
        mask = self.legal_actions(jax.tree.map(lambda x: x[:, 0], tree.state))
        if self.compact:
            count = mask.sum(-1, keepdims=True, dtype=jnp.int32)
            mask = jnp.arange(self.kept_actions, dtype=jnp.int32)[None] < count
        mask = jnp.pad(mask, [(0, 0), (0, self.width - self.kept_actions)])
        return mask & ~has(tree.flags[:, :1], CHANCE)

    def padding(self) -> State:
        """One position, with a leading axis, for rows that need no evaluation."""
        first, keys = jax.random.key(0)[None], jax.random.key(1)[None]
        start = conform(jax.vmap(self.game.init)(first), self.state_type, "the state")
        if not self.has_chance:
            return start
        return self.run_chance(start, self.describe(start).flags, keys, start).state

    def run_chance(
        self,
        state: State,
        flags: Int[Array, "L"],
        keys: Key[Array, "L"],
        padding: State,
        may_loop: bool = True,
    ) -> ChanceRun:
        """Samples outcomes until a player is to move, or without `may_loop`, at most one."""
        reward = jnp.zeros((len(flags), self.num_values), jnp.float32)
        run = ChanceRun(state, flags, reward, jnp.ones(len(flags), jnp.float32))
        if self.has_chance and may_loop:
            at_chance = lambda carry: anywhere(has(carry[0].flags, CHANCE))  # noqa: E731
            run, _ = loop(at_chance, self._sample_outcome, (run, keys))
        elif self.has_chance:
            run, _ = self._sample_outcome((run, keys))
        return run._replace(state=where_rows(run.live, run.state, padding))

    def outcome_probabilities(self, state: State) -> Float[Array, "L O"]:
        """The game's probabilities, which mean something only at chance states."""
        assert self.extras.chance_probabilities
        odds = jax.vmap(self.extras.chance_probabilities)(state)
        shape = (len(odds), self.extras.num_outcomes)
        return check_shape("chance_probabilities", odds, shape, "[L, num_outcomes]")

    def random_action(
        self, state: State, flags: Int[Array, "L"], seeds: UInt[Array, "L"]
    ) -> Int[Array, "L"]:
        """A uniformly drawn legal action, or at a chance state an outcome drawn by its odds."""
        legal = self.legal_actions(state)
        action = best(jnp.where(legal, uniforms(seeds, legal.shape[1]), -1))
        if not self.has_chance:
            return action
        return jnp.where(has(flags, CHANCE), self._random_outcome(state, flags, seeds), action)

    def _random_outcome(self, state: State, flags: Array, seeds: Array) -> Int[Array, "L"]:
        """The first of independent exponential clocks to ring, whose rates are the odds."""
        odds = where_rows(has(flags, CHANCE), self.outcome_probabilities(state), 1)
        return best(odds / -jnp.log(uniforms(seeds, odds.shape[1])))

    def _sample_outcome(self, carry: tuple[ChanceRun, Array]) -> tuple[ChanceRun, Array]:
        run, keys = carry
        on = has(run.flags, CHANCE)
        keys, draws = split_each(keys, 2)
        outcome = self._random_outcome(run.state, run.flags, seeds_of(draws))
        node = self.step(run.state, jnp.where(on, outcome, -1))
        reward = run.reward + run.discount[:, None] * node.reward
        longer = ChanceRun(node.state, node.flags, reward, run.discount * node.discount)
        return where_rows(on, longer, run), keys

    def action_rows(self, state: State) -> Truncation:
        """The rows of actions that the evaluator scores."""
        mask = self.legal_actions(state)
        if self.compact and self.truncate == "prefix":
            return truncate_actions(mask, self.kept_actions, keep=self.extras.end_turn_action)
        ids = jax.lax.broadcasted_iota(np.int32, mask.shape, 1)
        return Truncation(ids, mask, mask.sum(-1, dtype=jnp.int32), jnp.zeros(len(mask), bool))

    def leaves(self, state: State, keys: Key[Array, "L"]) -> Leaves:
        """The evaluator's input."""
        rows = self.action_rows(state)
        features = None
        if self.extras.action_features:
            per_row = jax.vmap(jax.vmap(self.extras.action_features, (None, 0)))
            features = per_row(state, jnp.maximum(rows.action_id, 0))
            features = where_rows(
                rows.action_mask, features, jax.tree.map(jnp.zeros_like, features)
            )
        return Leaves(
            state=state,
            observation=jax.vmap(self.game.observe)(state),
            to_play=jax.vmap(self.game.to_play)(state).astype(jnp.int32),
            legal_action_count=rows.action_mask.sum(-1, dtype=jnp.int32),
            action_features=features,
            key=keys,
            **rows._asdict(),
        )

    def value_by_player(self, value: Any, to_play: Int[Array, "L"]) -> Float[Array, "L V"]:
        """An evaluator's value, as the tree holds values."""
        count, players, name = len(to_play), self.game.num_players, "the evaluator's value"
        if players > 2 or (players == 2 and np.shape(value) == (count, 2)):
            value = check_shape(name, value, (count, players), "[L, P]")
            return value if self.num_values == players else (value[:, :1] - value[:, 1:]) / 2
        value = check_shape(name, value, (count,), "[L]")
        first = jnp.where(to_play == 0, value, -value)
        return jnp.stack([first, -first][: self.num_values], -1)

    def interpret(
        self, state: State, flags: Array, run: ChanceRun, leaves: Leaves, logits: Any, value: Any
    ) -> Evaluation:
        """Masks, truncates and normalises the evaluator's answer for the nodes `state, flags`."""
        mask, action_id, cut = leaves.action_mask, leaves.action_id, leaves.action_truncated
        by_row = self.compact and self.truncate == "prefix"
        meaning = "[L, max_actions]" if by_row else "[L, A]"
        logits = check_shape("the evaluator's logits", logits, mask.shape, meaning)
        value = self.value_by_player(value, leaves.to_play)
        value, faults = finite_value(value, logits, mask)
        if self.compact and not by_row:
            action_id, mask, _, cut = truncate_actions(
                mask, self.kept_actions, logits=logits, keep=self.extras.end_turn_action
            )
            logits = jnp.take_along_axis(logits, jnp.maximum(action_id, 0), 1, mode="clip")
        prior = _widen(masked_prior(logits, mask), self.width, NO_EDGE)
        action_id = _widen(action_id, self.width, -1)
        value, faults = where_rows(run.live, (value, faults), (0, 0))
        decision = ~has(flags, TERMINAL | CHANCE)
        prior, cut = where_rows(decision, prior, NO_EDGE), cut & decision
        if self.extras.is_chance:
            odds = _widen(self.outcome_probabilities(state), self.width, 0)
            outcomes = jax.lax.broadcasted_iota(np.int32, odds.shape, 1)
            edges = jnp.where(odds > 0, odds, NO_EDGE), jnp.where(odds > 0, outcomes, -1)
            prior, action_id = where_rows(has(flags, CHANCE), edges, (prior, action_id))
            value = run.reward + run.discount[:, None] * value
        return Evaluation(
            prior, action_id if self.compact else None, value, faults | _flag(cut, TRUNCATED)
        )

    def _evaluate_run(
        self, evaluate: Evaluator, state: State, flags: Array, run: ChanceRun, keys: Array
    ) -> Evaluation:
        leaves = self.leaves(run.state, self.keys_after_chance(keys))
        answer = evaluate(leaves)
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise TypeError(f"an evaluator returns (logits, value), not {type(answer).__name__}")
        return self.interpret(state, flags, run, leaves, *answer)

    def keys_after_chance(self, keys: Key[Array, "L"]) -> Key[Array, "L"]:
        """The evaluator's keys, given those that `run_chance` has drawn from."""
        return jax.vmap(jax.random.fold_in, (0, None))(keys, 2) if self.has_chance else keys

    def evaluate(
        self, evaluate: Evaluator, padding: State, state: State, flags: Array, keys: Key[Array, "L"]
    ) -> Evaluation:
        """Evaluates nodes. Terminal ones get no edge and the value 0."""
        run = self.run_chance(state, flags, keys, padding)
        return self._evaluate_run(evaluate, state, flags, run, keys)

    def expand(
        self,
        evaluate: Evaluator,
        padding: State,
        state: State,
        action: Int[Array, "L"],
        key: Key[Array, "L"],
        call: Int[Array, "L"],
        may_loop: bool,
    ) -> tuple[Arrival, Evaluation, Bool[Array, "L"] | None]:
        """`step` and `evaluate`. Without `may_loop`, a node is ready if one outcome will do."""
        node = self.step(state, action)
        run = self.run_chance(node.state, node.flags, key, padding, may_loop)
        evaluation = self._evaluate_run(evaluate, node.state, node.flags, run, key)
        return node, evaluation, None if may_loop else ~has(run.flags, CHANCE)
