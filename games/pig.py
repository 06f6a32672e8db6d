"""Pig, a dice game small enough to solve exactly."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxmcts.games._bits import zero_sum
from jaxmcts.games._text import facts_of, name_of, parse_names, status_line
from jaxmcts.shapes import Array, Bool, Float, Int, UInt

ROLL, HOLD = 0, 1


class PigState(NamedTuple):
    """A position in Pig."""

    scores: Int[Array, "2"]  # Banked points, by player id.
    pot: Int[Array, ""]  # Points at risk this turn.
    turn: Int[Array, ""]  # Turns finished, by both players.
    rolling: Bool[Array, ""]  # The die is in the air: a chance state.


@dataclasses.dataclass(frozen=True)
class Pig:
    """Two players roll a die as often as they dare. Action 0 rolls, and action 1 holds.

    Outcome `k` is the face `k + 1`. A 1 loses the pot and ends the turn; another face adds to
    the pot. Holding, which needs a pot, banks it and ends the turn.

    Attributes:
        goal: A player whose score and pot reach this wins at once.
        turns: After this many turns each, the higher score wins.
    """

    goal: int = 10
    turns: int = 2

    num_actions: ClassVar[int] = 2
    num_players: ClassVar[int] = 2
    zero_sum: ClassVar[bool] = True
    num_outcomes: ClassVar[int] = 6

    def __post_init__(self) -> None:
        if self.goal < 1 or self.turns < 1:
            raise ValueError(f"goal and turns must be at least 1, got {self.goal} and {self.turns}")

    def init(self, key: Array) -> PigState:
        """No points, with player 0 to play."""
        return PigState(jnp.zeros(2, jnp.int32), jnp.int32(0), jnp.int32(0), jnp.bool_(False))

    def step(self, state: PigState, action: Int[Array, ""]) -> PigState:
        """Rolls or holds; at a chance state, lands the die."""
        action = jnp.asarray(action).astype(jnp.int32)
        pot = jnp.where(state.rolling, state.pot + action + 1, state.pot)
        busts = state.rolling & (action == 0)
        mover = jnp.arange(2, dtype=jnp.int32) == self.to_play(state)
        reaches_goal = jnp.any(mover & (state.scores + pot >= self.goal))
        banks = jnp.where(state.rolling, ~busts & reaches_goal, action == HOLD)
        return PigState(
            scores=state.scores + jnp.where(mover & banks, pot, 0),
            pot=jnp.where(busts | banks, 0, pot),
            turn=state.turn + (busts | banks).astype(jnp.int32),
            rolling=~state.rolling & (action == ROLL),
        )

    def to_play(self, state: PigState) -> Int[Array, ""]:
        """The mover."""
        return state.turn & 1

    def legal_actions(self, state: PigState) -> Bool[Array, "2"]:
        """Rolling, and holding once there is a pot."""
        return jnp.array([True, state.pot > 0]) & ~(state.rolling | self.is_terminal(state))

    def is_terminal(self, state: PigState) -> Bool[Array, ""]:
        """Whether a player has reached the goal, or the turns have run out."""
        return (jnp.max(state.scores) >= self.goal) | (state.turn >= 2 * self.turns)

    def rewards(self, state: PigState) -> Float[Array, "2"]:
        """+1, 0 or -1 at the end."""
        lead = jnp.where(self.is_terminal(state), state.scores[0] - state.scores[1], 0)
        return zero_sum(lead, jnp.int32(0), "win")

    def observe(self, state: PigState) -> Float[Array, "4"]:
        """The mover's score, the opponent's and the pot, over the goal; the share of turns used."""
        scores = jnp.where(self.to_play(state) == 0, state.scores, state.scores[::-1])
        counts = jnp.concatenate([scores, state.pot[None], state.turn[None]]).astype(jnp.float32)
        return counts / jnp.array([self.goal] * 3 + [2 * self.turns], jnp.float32)

    def is_chance(self, state: PigState) -> Bool[Array, ""]:
        """Whether the die is in the air."""
        return state.rolling

    def chance_probabilities(self, state: PigState) -> Float[Array, "6"]:
        """A fair die."""
        return jnp.full(6, 1 / 6, jnp.float32)

    def position_key(self, state: PigState) -> UInt[Array, "5"]:
        """Every field of the state."""
        return jnp.concatenate([jnp.ravel(field).astype(jnp.uint32) for field in state])

    def render(self, state: PigState) -> str:
        """The scores and the pot."""
        state = jax.device_get(state)
        status = "rolling" if state.rolling else status_line(facts_of(self, state), "XO")
        return (
            f"X {state.scores[0]}, O {state.scores[1]}, goal {self.goal}; pot {state.pot}; "
            f"turns left {2 * self.turns - state.turn}; {status}"
        )

    def format_move(self, action: int) -> str:
        """`roll` or `hold`."""
        return name_of(action, ["roll", "hold"])

    def format_outcome(self, outcome: int) -> str:
        """The face, such as `die 4`."""
        return f"die {outcome + 1}"

    def parse_moves(self, text: str) -> list[int]:
        """Reads rolls with their faces, and holds, as in `r4 r6 h`; a face is an outcome."""
        names = {"r": ROLL, "roll": ROLL, "h": HOLD, "hold": HOLD}
        faces = {str(face): 1 + face for face in range(1, 7)}
        tokens = parse_names(text, r"roll|hold|[rh\d]", names | faces, "roll, hold or a face")
        for before, token in zip([HOLD, *tokens], tokens, strict=False):
            if (before == ROLL) != (token > HOLD):
                raise ValueError("each roll must be followed by one face, as in r4")
        return [token - 2 if token > HOLD else token for token in tokens]
