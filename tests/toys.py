"""Small games, written as graphs of positions and played from tables.

    toy = build([Position({0: end(0, 0), 1: end(1, -1)})], num_actions=2, num_players=2)
    jaxmcts.puct(toy.game, toy.evaluate, toy.roots, key, num_simulations=8)

A state is a bare int32. A `Toy` is a pytree, so one jitted function serves all toys of one shape.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(eq=False, repr=False)
class Position:
    """A position, with what the evaluator says of it. `moves` may lead in circles."""

    moves: dict = dataclasses.field(default_factory=dict)  # By action id, or by outcome.
    player: int = 0
    reward: Any = 0.0  # By player id, paid on entering.
    logits: Any = 0.0  # By action id: a number, a sequence or a dict.
    value: Any = 0.0  # By player id.
    odds: dict | None = None  # By outcome, at a chance state.
    terminal: bool = False


def end(*reward, player=0):
    """A terminal position that pays this, by player id."""
    return Position(player=player, reward=reward, terminal=True)


def lottery(*outcomes, player=0):
    """A chance state, from `(probability, position)` pairs."""
    odds, positions = zip(*outcomes)
    return Position(dict(enumerate(positions)), player, odds=dict(enumerate(odds)))


class Tables(NamedTuple):
    """One row a state. An illegal action leads to the last state, which pays 1000 to player 0."""

    next: Any
    legal: Any
    player: Any
    terminal: Any
    reward: Any
    logits: Any
    value: Any
    odds: Any  # None in a game without chance.


def _row(table, *index):
    return jnp.asarray(table)[index]


@dataclasses.dataclass(frozen=True, eq=False)
class TableGame:
    tables: Tables
    discount: float = 1.0
    end_turn_action: int | None = None
    zero_sum: bool = True
    max_return: float | None = None

    @property
    def num_actions(self):
        return self.tables.legal.shape[1]

    @property
    def num_players(self):
        return self.tables.reward.shape[1]

    def init(self, key):
        return jnp.int32(0)

    def step(self, state, action):
        return _row(self.tables.next, state, action)

    def to_play(self, state):
        return _row(self.tables.player, state)

    def legal_actions(self, state):
        return _row(self.tables.legal, state)

    def is_terminal(self, state):
        return _row(self.tables.terminal, state)

    def rewards(self, state):
        return _row(self.tables.reward, state)

    def observe(self, state):
        return jnp.asarray(state, jnp.float32)[None]

    def position_key(self, state):
        return jnp.asarray(state).astype(jnp.uint32)[None]


class ChanceTableGame(TableGame):
    @property
    def num_outcomes(self):
        return self.tables.odds.shape[1]

    def is_chance(self, state):
        return self.chance_probabilities(state).sum() > 0

    def chance_probabilities(self, state):
        return _row(self.tables.odds, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Toy:
    """A game, its evaluator, and a batch of roots. The first root is the starting state."""

    tables: Tables
    roots: Any
    discount: float = dataclasses.field(default=1.0, metadata={"static": True})
    end_turn_action: int | None = dataclasses.field(default=None, metadata={"static": True})
    zero_sum: bool = dataclasses.field(default=True, metadata={"static": True})
    max_return: float | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def game(self):
        kind = TableGame if self.tables.odds is None else ChanceTableGame
        return kind(
            self.tables, self.discount, self.end_turn_action, self.zero_sum, self.max_return
        )

    def evaluate(self, leaves):
        """Looks the positions up. Logits are by row, so it suits either kind of truncation."""
        logits = _row(self.tables.logits, leaves.state[:, None], jnp.maximum(leaves.action_id, 0))
        if self.tables.value.shape[1] <= 1 + self.zero_sum:
            return logits, _row(self.tables.value, leaves.state, leaves.to_play)
        return logits, _row(self.tables.value, leaves.state)

    def with_tables(self, **tables):
        return dataclasses.replace(self, tables=self.tables._replace(**tables))


def build(roots, *, num_actions, num_players, num_outcomes=0, num_states=None, **members):
    """The toy of all that can be reached from these positions, padded to `num_states`."""
    positions = list(dict.fromkeys(roots))
    index = {position: i for i, position in enumerate(positions)}
    for position in positions:
        for child in position.moves.values():
            if child not in index:
                index[child] = len(positions)
                positions.append(child)
    size = num_states or len(positions) + 1
    assert size > len(positions), f"{len(positions)} positions do not fit"
    tables = Tables(
        next=np.full((size, max(num_actions, num_outcomes)), size - 1, np.int32),
        legal=np.zeros((size, num_actions), bool),
        player=np.zeros(size, np.int32),
        terminal=np.ones(size, bool),
        reward=np.zeros((size, num_players), np.float32),
        logits=np.zeros((size, num_actions), np.float32),
        value=np.zeros((size, num_players), np.float32),
        odds=np.zeros((size, num_outcomes), np.float32) if num_outcomes else None,
    )
    tables.reward[-1, 0] = 1000
    for i, position in enumerate(positions):
        for name in ("player", "terminal", "reward", "value"):
            getattr(tables, name)[i] = getattr(position, name)
        if isinstance(position.logits, dict):
            tables.logits[i, list(position.logits)] = list(position.logits.values())
        else:
            tables.logits[i] = position.logits
        tables.next[i, list(position.moves)] = [index[child] for child in position.moves.values()]
        if position.odds:
            tables.odds[i, list(position.odds)] = list(position.odds.values())
        else:
            tables.legal[i, list(position.moves)] = True
    return Toy(tables, np.array([index[root] for root in roots], np.int32), **members)


def random_positions(
    seed, count, *, num_actions, num_players, most_legal=None, num_outcomes=0, ending=0.15
):
    """A random game with cycles, transpositions, repeated turns and step rewards.

    The first half of the positions are decisions. With `num_outcomes`, some others are lotteries.
    """
    rng = np.random.default_rng(seed)

    def vector(scale):
        numbers = np.float32(rng.uniform(-scale, scale, num_players))
        return numbers[0] * np.float32([1, -1]) if num_players == 2 else numbers

    positions = [Position(player=int(rng.integers(num_players))) for _ in range(count)]
    for i, position in enumerate(positions):
        kind = rng.random() if 2 * i >= count else 1
        position.terminal = kind < 2 * ending
        position.reward = vector(1 if position.terminal else 0.2)
        if position.terminal:
            continue
        if num_outcomes and kind < 2 * ending + 0.4:
            moves = _some(rng, num_outcomes, num_outcomes)
            position.odds = dict(zip(moves, rng.dirichlet(np.full(len(moves), 3))))
        else:
            moves = _some(rng, num_actions, most_legal or num_actions)
            position.logits = np.float32(rng.normal(size=num_actions))
            position.value = vector(1)
        position.moves = {move: positions[rng.integers(count)] for move in moves}
    return positions


def _some(rng, ids, most):
    return sorted(rng.choice(ids, rng.integers(1, most + 1), replace=False).tolist())
