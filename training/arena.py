"""Matches between two agents, with seats swapped from shared openings."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxmcts
from jaxmcts.core.batch import Batch
from jaxmcts.core.checks import count_option
from jaxmcts.core.lanes import keep
from jaxmcts.core.leaves import Evaluator
from jaxmcts.core.model import GameModel, conform
from jaxmcts.core.result import SearchResult, draw_edge
from jaxmcts.core.transforms import loop
from jaxmcts.core.tree import CHANCE, TERMINAL, has
from jaxmcts.game import Game, State, extras
from jaxmcts.shapes import Array, Bool, Float, Int, Key

__all__ = ["Agent", "MatchResult", "elo", "match", "random_agent"]

WAIT, RANDOM = -1, -2
"""Stand-ins for an action: leave the position as it is, or draw a legal move."""

_Z = 1.96  # 95% intervals.


class _Same:
    """Makes anything a static argument of `jit`: by value if it has a hash, else by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), value)
        try:
            hash(self._key)
        except TypeError:
            self._key = (type(value), id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class Agent:
    """A player: a search, its evaluator and its options.

    Agents that differ only in arrays share one compiled search. Those are the arrays among the
    options, such as `c_puct=jnp.float32(2)`, and in an evaluator that is a pytree, such as
    `jax.tree_util.Partial(apply, params)`. What a plain function closes over is compiled in.

    Args:
        search: `jaxmcts.puct`, `rmcts`, `gumbel` or a function like them. None plays the
            evaluator's own policy, and takes only `temperature`, `max_actions` and `truncate`.
        evaluate: `leaves -> (logits, value)`. With neither, the agent moves at random.
        batch_size: Positions in one search. None suits the device and the number of games. With
            1, a match counts the evaluator calls that a single root needs.
        num_worlds: Worlds searched for each move of a game with hidden information.
        **options: For the search, such as `num_simulations`.
    """

    def __init__(
        self,
        search: Callable[..., SearchResult] | None,
        evaluate: Evaluator | None,
        *,
        batch_size: int | None = None,
        num_worlds: int = 4,
        **options: Any,
    ) -> None:
        if evaluate is None and (search or options):
            raise ValueError("an agent without an evaluator moves at random: it takes no search")
        if batch_size is not None:
            count_option("batch_size", batch_size)
        unused = options.keys() - {"temperature", "max_actions", "truncate"}
        if search is None and unused:
            raise ValueError(f"an agent without a search takes no {', '.join(sorted(unused))}")
        self.search, self.evaluate, self.options = search, evaluate, options
        self.batch_size, self.num_worlds = batch_size, count_option("num_worlds", num_worlds)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        leaves, structure = jax.tree.flatten(vars(self))
        static = [None if isinstance(x, jax.Array | np.ndarray) else _Same(x) for x in leaves]
        return [x for x, same in zip(leaves, static) if same is None], (structure, tuple(static))

    @classmethod
    def tree_unflatten(cls, fixed: Any, arrays: Any) -> "Agent":
        (structure, static), arrays, agent = fixed, iter(arrays), cls.__new__(cls)
        vars(agent).update(structure.unflatten([x.value if x else next(arrays) for x in static]))
        return agent

    def think(self, game: Game, states: State, key: Array) -> SearchResult:
        """Searches `T` positions. Under fog of war the search gets only each mover's view."""
        if self.search is None or self.evaluate is None:
            raise ValueError("this agent has no search")
        view = extras(game).view
        if view is None:
            return self.search(game, self.evaluate, states, key, **self.options)
        views = jax.vmap(lambda state: view(state, game.to_play(state)))(states)
        return jaxmcts.belief_search(
            self.search, game, self.evaluate, views, key, num_worlds=self.num_worlds, **self.options
        )


def random_agent() -> Agent:
    """An agent that draws its moves uniformly from the legal ones."""
    return Agent(None, None)


def _policy_moves(
    game: Game,
    evaluate: Evaluator,
    states: State,
    keys: Key[Array, "T"],
    *,
    temperature: Any = 0.0,
    max_actions: int | None = None,
    truncate: str = "prior",
) -> Int[Array, "T"]:
    model = GameModel(game, max_actions, truncate)
    worlds, leaves, draws = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
    if model.extras.view and model.extras.sample_world:  # An evaluator may read `leaves.state`.
        views = jax.vmap(model.extras.view)(states, jax.vmap(game.to_play)(states))
        states = jax.vmap(model.extras.sample_world)(views, worlds)
    nodes = model.evaluation(
        evaluate, model.padding(), states, model.describe(states).flags, leaves
    )
    temperature = Batch(keys.shape).option("temperature", temperature)
    edge = draw_edge(jnp.maximum(nodes.prior, 0), nodes.prior, temperature, draws)
    return edge if nodes.action_id is None else nodes.action_id[jnp.arange(len(edge)), edge]


@functools.partial(jax.jit, static_argnums=0)
def _choose(
    game: Game, agent: Agent, states: State, keys: Key[Array, "T"]
) -> tuple[Int[Array, "T"], Int[Array, ""]]:
    """The agent's moves, and its evaluator calls."""
    if agent.search is None:
        assert agent.evaluate is not None
        return _policy_moves(game, agent.evaluate, states, keys, **agent.options), jnp.int32(1)
    result = agent.think(game, states, keys)
    return result.action, result.stats.evaluator_calls


class Table(NamedTuple):
    """`G` games in progress, none of them at a chance state."""

    state: State
    key: Key[Array, "G"]
    payoff: Float[Array, "G P"]
    """The rewards so far, summed without discount."""
    mover: Int[Array, "G"]
    """-1 once the game is over."""


def _fold(keys: Key[Array, "G"], number: int) -> Key[Array, "G"]:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


@functools.partial(jax.jit, static_argnums=0)
def referee(game: Game, table: Table, actions: Int[Array, "G"], may_end: bool = True) -> Table:
    """Plays an action, `WAIT` or `RANDOM` in each game, and then draws chance's outcomes.

    Unless `may_end`, a move that would end its game is taken back.
    """
    model = GameModel(game)

    def play(table: Table, actions: Int[Array, "G"]) -> tuple[Table, Bool[Array, "G"]]:
        node, moved = model.arrive(table.state, actions), actions >= 0
        rewards = jnp.asarray(jax.vmap(game.rewards)(node.state), jnp.float32)
        key = jax.lax.select(moved, _fold(table.key, 0), table.key)
        payoff = keep(moved, table.payoff + rewards, table.payoff)
        mover = jnp.where(has(node.flags, TERMINAL), -1, node.player)
        return Table(node.state, key, payoff, mover), has(node.flags, CHANCE)

    def draw(keys: Key[Array, "G"], weights: Array) -> Int[Array, "G"]:
        logits = jnp.log(weights.astype(jnp.float32))
        return jax.vmap(jax.random.categorical)(_fold(keys, 1), logits).astype(jnp.int32)

    def roll(carry: tuple[Table, Array]) -> tuple[Table, Array]:
        table, chance = carry
        odds = keep(chance, model.outcome_probabilities(table.state), 1)
        return play(table, jnp.where(chance, draw(table.key, odds), WAIT))

    drawn = draw(table.key, model.legal_actions(table.state))
    actions = jnp.where(table.mover < 0, WAIT, jnp.where(actions == RANDOM, drawn, actions))
    carry = play(table, actions)
    after, _ = loop(lambda c: c[1].any(), roll, carry) if model.extras.is_chance else carry
    stands = (after.mover >= 0) | may_end
    now, before = ((x.state, x.payoff, x.mover) for x in (after, table))
    state, payoff, mover = keep(stands, now, before)
    return Table(state, after.key, payoff, mover)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _deal(game: Game, groups: int, copies: int, key: Array, openings: State | None) -> Table:
    """`copies` equal games for each opening. They share their luck while their moves agree."""
    keys, model = Batch((groups,)).keys(key), GameModel(game)
    states = jax.vmap(game.init)(_fold(keys, 2)) if openings is None else openings
    payoff, mover = jnp.zeros((groups, game.num_players), jnp.float32), jnp.zeros(groups, jnp.int32)
    table = Table(conform(states, model.state_type, "openings"), keys, payoff, mover)
    return jax.tree.map(lambda x: x[np.arange(groups * copies) // copies], table)


@jax.jit
def _rows(table: Table, rows: Int[Array, "T"]) -> tuple[State, Key[Array, "T"]]:
    return jax.tree.map(lambda x: x[rows], table.state), _fold(table.key[rows], 3)


def elo(score: float) -> float:
    """The rating difference that predicts `score`. It is infinite at 0 and 1."""
    if score <= 0 or score >= 1:
        return math.copysign(math.inf, score - 0.5)
    return 400 * math.log10(score / (1 - score))


@dataclasses.dataclass(frozen=True)
class MatchResult:
    """A match, from the first agent's side. Intervals are 95%, with an opening as one sample."""

    scores: Float[np.ndarray, "openings seats"]
    """1 for a win and 0.5 for a draw. With more players, the mean against each other seat."""
    margins: Float[np.ndarray, "openings seats"]
    """The payoff. With one player, less the second agent's; with three or more, less the mean."""
    evaluator_calls: tuple[float, float]
    """Each agent's mean calls a search. A search's `batch_size` positions share them."""
    moves: tuple[int, int]
    """The moves that each agent made."""
    searched: tuple[int, int]
    """The positions that each agent searched, with those that only filled a batch."""
    unfinished: int
    """Games stopped at `max_moves`, and scored by their rewards until then."""

    @property
    def num_games(self) -> int:
        """How many games were played."""
        return self.scores.size

    @property
    def score(self) -> float:
        """The mean score, from 0 to 1. Equal agents get 0.5, with any number of players."""
        return float(self.scores.mean())

    @property
    def score_interval(self) -> tuple[float, float]:
        """Adds two won and two lost openings, so that a short or one-sided match is not sure."""
        samples = np.append(self.scores.mean(1), [0, 0, 1, 1])
        centre, reach = samples.mean(), _Z * samples.std() / math.sqrt(len(samples))
        return float(max(centre - reach, 0)), float(min(centre + reach, 1))

    @property
    def elo(self) -> float:
        """The rating difference that predicts the score."""
        return elo(self.score)

    @property
    def elo_interval(self) -> tuple[float, float]:
        """The score's interval, as rating differences."""
        low, high = self.score_interval
        return elo(low), elo(high)

    @property
    def margin(self) -> float:
        """The mean margin."""
        return float(self.margins.mean())

    @property
    def margin_error(self) -> float:
        """Its standard error, which is infinite with one opening."""
        samples = self.margins.mean(1)
        return math.sqrt(samples.var(ddof=1) / len(samples)) if len(samples) > 1 else math.inf

    def __str__(self) -> str:
        (low, high), (least, most) = self.score_interval, self.elo_interval
        return (
            f"score {self.score:.1%} ({low:.1%} to {high:.1%}),"
            f" Elo {self.elo:+.0f} ({least:+.0f} to {most:+.0f}),"
            f" margin {self.margin:+.2f} ± {self.margin_error:.2f}, {self.num_games} games"
        )


def _outcomes(payoff: Float[np.ndarray, "openings seats P"]) -> tuple[np.ndarray, np.ndarray]:
    """The first agent's scores and margins. It has seat `s` in an opening's game `s`."""
    players = payoff.shape[-1]
    if players == 1:
        margins = np.repeat(payoff[:, 0] - payoff[:, 1], 2, axis=1)
        return 0.5 + np.sign(margins) / 2, margins
    leads = np.diagonal(payoff, axis1=1, axis2=2)[..., None] - payoff
    return 0.5 + np.sign(leads).sum(-1) / (2 * (players - 1)), leads.mean(-1)


def _default_batch_size(num_games: int) -> int:
    """A CPU pays for each row that fills a batch as games end, and an accelerator for calls."""
    wanted, most = (num_games / 8, 64) if jax.default_backend() == "cpu" else (num_games / 2, 1024)
    return min(2 ** math.floor(math.log2(max(wanted, 1))), most)


def match(
    game: Game,
    first: Agent,
    second: Agent,
    key: Array,
    *,
    num_games: int,
    opening_moves: int = 4,
    openings: State | None = None,
    max_moves: int = 10_000,
    progress: Callable[[int, int], None] | None = None,
) -> MatchResult:
    """Plays each opening once with `first` in each seat, and `second` in all the others.

    In a one-player game each agent plays each opening. Games wait until they fill a batch of the
    agent that is to move, so it searches few other positions. Call this outside `jit`.

    Args:
        game: The rules.
        first: The agent whose score is reported.
        second: Its opponent.
        key: Decides the openings, the dice and the searches' randomness.
        num_games: Rounded up, so that every opening is played from every seat.
        opening_moves: Random moves before the agents take over. None of them ends a game.
        openings: States to start from instead of `game.init`'s, one for each opening.
        max_moves: The agents' moves after which a game is stopped.
        progress: Called now and then with the number of finished games, and of all games.
    """
    seats, agents = max(GameModel(game).game.num_players, 2), (first, second)
    groups = -(-count_option("num_games", num_games) // seats)
    total, max_moves = groups * seats, count_option("max_moves", max_moves)
    if openings is not None and Batch.of(openings, GameModel(game).state_type).shape != (groups,):
        raise ValueError(f"{total} games need a batch of {groups} openings")
    waiting = np.full(total, WAIT, np.int32)
    table = referee(game, _deal(game, groups, seats, key, openings), waiting, True)
    for _ in range(count_option("opening_moves", opening_moves, 0)):
        table = referee(game, table, np.full_like(waiting, RANDOM), False)

    sizes = [agent.batch_size or _default_batch_size(total) for agent in agents]
    seat, played = np.arange(total) % seats, np.zeros(total, int)
    calls, searches, moves = np.zeros((3, 2), int)
    while True:
        mover = np.asarray(table.mover)
        live = np.flatnonzero((mover >= 0) & (played < max_moves)).astype(np.int32)
        if progress:
            progress(total - len(live), total)
        if not len(live):
            break
        live = live[np.argsort(played[live], kind="stable")]  # Those behind go first.
        queues = [live[(mover[live] == seat[live]) == is_first] for is_first in (True, False)]
        ready = [
            len(queue) - (len(queue) % size if agent.evaluate is not None else 0)
            for agent, queue, size in zip(agents, queues, sizes)
        ]
        if not any(ready):
            fuller = int(len(queues[1]) / sizes[1] > len(queues[0]) / sizes[0])
            ready[fuller] = len(queues[fuller])
        actions = waiting.copy()
        for side, (agent, size) in enumerate(zip(agents, sizes)):
            queue = queues[side][: ready[side]]
            played[queue] += 1
            moves[side] += len(queue)
            if agent.evaluate is None:
                actions[queue] = RANDOM
                continue
            for start in range(0, len(queue), size):
                rows = queue[start : start + size]
                chosen, used = _choose(game, agent, *_rows(table, np.resize(rows, size)))
                actions[rows] = np.asarray(chosen)[: len(rows)]
                calls[side] += int(used)
                searches[side] += 1
        table = referee(game, table, actions, True)

    def pair(values: np.ndarray) -> Any:
        return tuple(values.tolist())

    return MatchResult(
        *_outcomes(np.asarray(table.payoff, float).reshape(groups, seats, -1)),
        evaluator_calls=pair(calls / np.maximum(searches, 1)),
        moves=pair(moves),
        searched=pair(searches * sizes),
        unfinished=int((mover >= 0).sum()),
    )
