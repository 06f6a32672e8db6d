"""Self-play on the device: many games at once, each restarting as it ends."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmcts.arrays import normalized, where_rows
from jaxmcts.game import State
from jaxmcts.hashing import seeds_of
from jaxmcts.leaves import Evaluator
from jaxmcts.models.game import ChanceRun, GameModel, conform
from jaxmcts.result import SearchResult, Status
from jaxmcts.shapes import Array, Bool, Float, Int, Key
from jaxmcts.training.adapter import rotate
from jaxmcts.training.replay import Examples
from jaxmcts.truncation import truncate_actions
from jaxmcts.xla.transforms import vary


class Transition(NamedTuple):
    """One move. Returns are by player id, or player 0's alone in a zero-sum game of two."""

    estimate: Float[Array, "... V"]
    """The search's value of the position before the move."""
    trust: Float[Array, "..."]
    """The weight of what followed against `estimate`: low after an exploring move."""
    reward: Float[Array, "... V"]
    discount: Float[Array, "..."]
    """0 where the move ended the game."""


class Tally(NamedTuple):
    """What happened in each of `G` games."""

    ended: Bool[Array, "G M"]
    reward: Float[Array, "G M"]
    """Player 0's."""
    non_finite: Bool[Array, "G"]

    @property
    def finished(self) -> Int[Array, "G"]:
        """How many games ended."""
        return self.ended.sum(1, dtype=jnp.int32)


class Episodes(NamedTuple):
    """Player 0's summed rewards, and the moves, of the games that each of `G` places has held."""

    current: Float[Array, "G 2"]
    last: Float[Array, "G 2"]
    """Those of the last game that ended here, or zeros."""
    is_counted: Bool[Array, "G"]
    """Whether `current` goes back to its game's start. A run of format 1 did not count."""

    @classmethod
    def start(cls, count: int) -> "Episodes":
        """Before any move."""
        zeros = jnp.zeros((count, 2), jnp.float32)
        return cls(zeros, zeros, jnp.ones(count, bool))

    def after(self, tally: Tally) -> "Episodes":
        """With these moves added."""

        def add(episodes: Episodes, move: tuple[Array, Array]) -> tuple[Episodes, None]:
            ended, reward = move
            total = episodes.current + jnp.stack([reward, jnp.ones_like(reward)], 1)
            last = where_rows(ended & episodes.is_counted, total, episodes.last)
            return Episodes(where_rows(ended, 0, total), last, episodes.is_counted | ended), None

        return lax.scan(add, self, (tally.ended.T, tally.reward.T))[0]


def lambda_returns(moves: Transition) -> Float[Array, "M G V"]:
    """TD(lambda) targets for `M` moves in a row of `G` games.

    A game that is still going after the last move takes the search's estimate, never a draw.
    """

    def back(later: Array, move: Transition) -> tuple[Array, Array]:
        followed = move.reward + move.discount[:, None] * later
        target = move.estimate + move.trust[:, None] * (followed - move.estimate)
        return target, target

    trust = moves.trust.at[-1].multiply((moves.discount[-1] == 0).astype(jnp.float32))
    start = jnp.zeros_like(moves.estimate[0])
    return lax.scan(back, start, moves._replace(trust=trust), reverse=True)[1]


@dataclasses.dataclass(frozen=True)
class SelfPlay:
    """Plays a game against itself.

    Attributes:
        model: The game, and how many actions of a policy to keep.
        search: `(evaluate, states, key) -> SearchResult`. Its `action` is played.
        opening_moves: Each game starts with up to this many random moves, which are not learnt.
        td_lambda: 0 learns the search's values, and 1 the results of games.
        general_sum: Whether two players each have a value of their own.
        target_temperature: A policy target is the search's policy to the power of its inverse.
    """

    model: GameModel
    search: Callable[[Evaluator, State, Array], SearchResult]
    opening_moves: int = 0
    td_lambda: float = 1.0
    general_sum: bool = False
    target_temperature: float = 1.0

    @property
    def num_values(self) -> int:
        """`V`."""
        players = self.model.game.num_players
        return 1 if players == 2 and not self.general_sum else players

    def start(self, key: Key[Array, ""], count: int) -> State:
        """Positions in which a player is to move, after openings of random lengths."""
        model = self.model
        key, init_key, chance_key, length_key = jax.random.split(key, 4)
        states = jax.vmap(model.game.init)(jax.random.split(init_key, count))
        states = conform(states, model.state_type, "the state")
        flags, keys = model.describe(states).flags, jax.random.split(chance_key, count)
        states = model.run_chance(states, flags, keys, model.padding()).state
        lengths = jax.random.randint(length_key, (count,), 0, self.opening_moves + 1, jnp.int32)

        def move(number: Array, states: State) -> State:
            moved = random_step(model, states, jax.random.fold_in(key, number)).state
            return where_rows(number < lengths, moved, states)

        return lax.fori_loop(jnp.int32(0), jnp.int32(self.opening_moves), move, vary(states, key))

    def play(
        self, evaluate: Evaluator, states: State, key: Key[Array, ""], num_moves: int
    ) -> tuple[State, Examples, Tally]:
        """Makes `num_moves` moves in each of a batch of games.

        Returns:
            The states to go on from, examples with the leading axes `M G`, and a tally.
        """
        model, count = self.model, len(jax.tree.leaves(states)[0])
        key, opening_key = jax.random.split(key)
        openings = self.start(opening_key, 2 * count)

        def move(states: State, key: Array) -> tuple[State, tuple]:
            search_key, step_key, restart_key, leaf_key = jax.random.split(key, 4)
            result = self.search(evaluate, states, search_key)
            mover = jax.vmap(model.game.to_play)(states).astype(jnp.int32)
            picks = jax.random.randint(restart_key, (count,), 0, 2 * count, jnp.int32)
            restarts = jax.tree.map(lambda x: x[picks], openings)
            after = step(model, states, result.action, step_key, restarts)

            rows, best = jnp.arange(count, dtype=jnp.int32), result.policy.argmax(1)
            tried = result.visit_count[rows, best] > 0
            value = jnp.where(tried, result.q_value[rows, best], result.value)
            if self.num_values == 1:
                estimate = jnp.where(mover == 0, value, -value)[:, None]
            else:  # The search gives only the mover's value, so the network gives the others'.
                guess = evaluate(model.leaves(states, jax.random.split(leaf_key, count)))[1]
                estimate = guess.astype(jnp.float32).at[rows, mover].set(value)
            fidelity = result.policy[rows, result.action] / result.policy[rows, best]
            # Nothing that follows can improve on a proven value.
            is_proven = result.proven[rows, best] & (self.num_values == 1)
            trust = jnp.where(is_proven, 0, self.td_lambda * fidelity)
            reward = after.reward[:, : self.num_values]
            transition = Transition(estimate, trust, reward, after.discount)
            faulty = result.status & int(Status.NON_FINITE) != 0
            record = states, self._compact(result.policy), mover, transition, ~after.live, faulty
            return after.state, record

        end, record = lax.scan(move, vary(states, key), jax.random.split(key, num_moves))
        positions, (action_id, policy), mover, transitions, over, faulty = record
        if self.target_temperature != 1:
            policy = normalized(policy ** (1 / self.target_temperature))
        returns = lambda_returns(transitions)
        if self.num_values == 1:
            by_seat = jnp.where(mover[..., None] == 0, returns, -returns)
        else:
            by_seat = jax.vmap(rotate)(returns, -mover)
        tally = Tally(over.T, transitions.reward[..., 0].T, faulty.any(0))
        return end, Examples(positions, action_id, policy, by_seat), tally

    def _compact(self, policy: Float[Array, "G A"]) -> tuple[Array | None, Array]:
        """The ids and weights of the actions that an example keeps."""
        if not self.model.compact:
            return None, policy
        ids = truncate_actions(policy > 0, self.model.kept_actions, logits=policy).action_id
        weights = jnp.take_along_axis(policy, jnp.maximum(ids, 0), 1, mode="clip")
        weights = jnp.where(ids >= 0, weights, 0)
        return jnp.maximum(ids, 0), weights / weights.sum(1, keepdims=True)


def step(
    model: GameModel, states: State, action: Int[Array, "G"], key: Key[Array, ""], restarts: State
) -> ChanceRun:
    """Makes each move and draws any chance that follows. A game that ends takes its restart.

    Returns:
        The next states, with the reward and the discount on the way.
    """
    node = model.step(states, action)
    after = model.run_chance(node.state, node.flags, jax.random.split(key, len(action)), restarts)
    return after._replace(
        reward=node.reward + node.discount[:, None] * after.reward,
        discount=jnp.where(after.live, node.discount * after.discount, 0),
    )


def random_step(model: GameModel, states: State, key: Key[Array, ""]) -> ChanceRun:
    """`step` with uniformly drawn legal moves. A game that would end stays where it is."""
    move_key, chance_key = jax.random.split(key)
    count = len(jax.tree.leaves(states)[0])
    seeds, decisions = seeds_of(jax.random.split(move_key, count)), jnp.zeros(count, jnp.int32)
    return step(model, states, model.random_action(states, decisions, seeds), chance_key, states)
