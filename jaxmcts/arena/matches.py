"""Matches between two agents, with seats swapped from shared openings."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmcts.arena.agent import Agent, choose
from jaxmcts.arena.scoring import MatchResult, outcomes
from jaxmcts.arena.table import RANDOM, WAIT, Table, deal, positions, referee
from jaxmcts.batch import Batch
from jaxmcts.checks import count_option
from jaxmcts.game import Game, State
from jaxmcts.models.game import GameModel
from jaxmcts.shapes import Array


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
    table: Table = referee(game, deal(game, groups, seats, key, openings), waiting, True)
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
                chosen, used = choose(game, agent, *positions(table, np.resize(rows, size)))
                actions[rows] = np.asarray(chosen)[: len(rows)]
                calls[side] += int(used)
                searches[side] += 1
        table = referee(game, table, actions, True)

    def pair(values: np.ndarray) -> Any:
        return tuple(values.tolist())

    payoffs = np.asarray(table.payoff, float).reshape(groups, seats, -1)
    return MatchResult(
        *outcomes(payoffs),
        evaluator_calls=pair(calls / np.maximum(searches, 1)),
        moves=pair(moves),
        searched=pair(searches * sizes),
        unfinished=int((mover >= 0).sum()),
        payoffs=payoffs,
    )
