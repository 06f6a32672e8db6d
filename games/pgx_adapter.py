"""pgx's environments as games. Importing this module does not import pgx."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.games import _pgx_chess, _pgx_go, _pgx_text
from jaxmcts.games._chess_moves import legal_targets
from jaxmcts.games._text import square_name
from jaxmcts.shapes import Array, Bool, Float, Int, UInt
from jaxmcts.truncation import pack_mask

_DETERMINISTIC = "animal_shogi connect_four gardner_chess hex othello shogi tic_tac_toe".split()
_SEAT = {"othello": "_x.turn"} | dict.fromkeys(
    ("animal_shogi", "backgammon", "gardner_chess"), "_turn"
)
_HIDDEN = "bridge_bidding kuhn_poker leduc_holdem mahjong sparrow_mahjong".split()


class PgxState(NamedTuple):
    """A pgx state without its observation, and with its mask packed."""

    fields: Any  # pgx's state, with None for what is not stored.
    legal: UInt[Array, "W"]  # The legal actions as bits; all zero at a terminal or chance state.


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """Pgx relies on implicit promotion."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def _family(env: Any) -> str:
    return "go" if env.id.startswith("go_") else env.id


def _unpack(words: UInt[Array, "W"], size: int) -> Bool[Array, "A"]:
    bits = np.uint32(1) << np.arange(32, dtype=np.uint32)
    return (words[:, None] & bits[None] != 0).ravel()[:size]


def _with_inner_mask(state: Any, mask: Array | None) -> Any:
    """Replaces the second copy of the mask that some states keep."""
    if "legal_action_mask" in getattr(getattr(state, "_x", None), "_fields", ()):
        return state.replace(_x=state._x._replace(legal_action_mask=mask))
    return state


@dataclasses.dataclass(frozen=True)
class PgxGame:
    """A deterministic pgx environment. Player ids are seats: 0 is whoever starts."""

    env: Any

    @functools.cached_property
    def _template(self) -> Any:
        """The shapes and dtypes of pgx's state."""
        with _lenient():
            return jax.eval_shape(lambda: self.env.init(jax.random.key(0)))

    @property
    def num_actions(self) -> int:
        """Pgx's number of actions."""
        return self._template.legal_action_mask.shape[0]

    @property
    def num_players(self) -> int:
        """Pgx's number of players."""
        return self.env.num_players

    @property
    def zero_sum(self) -> bool:
        """All of pgx's two-player games are."""
        return self.num_players == 2

    @property
    def max_return(self) -> float | None:
        """A win's payoff, in games where all wins pay alike."""
        return 1.0 if self.zero_sum and self.env.id != "backgammon" else None

    def _legal_words(self, state: Any) -> UInt[Array, "W"]:
        return pack_mask(state.legal_action_mask)

    def _store(self, state: Any, legal: Array | None = None) -> PgxState:
        def strip(full: Any) -> Any:
            full = full.replace(observation=None, legal_action_mask=None, truncated=None)
            return _with_inner_mask(full, None)

        fields = jax.tree.map(
            lambda leaf, like: jnp.asarray(leaf, like.dtype),
            strip(state.replace(terminated=state.terminated | state.truncated)),
            strip(self._template),
        )
        legal = self._legal_words(state) if legal is None else legal
        return PgxState(fields, jnp.where(fields.terminated, np.uint32(0), legal))

    def _load(self, state: PgxState) -> Any:
        mask, like = self.legal_actions(state), self._template.observation
        return _with_inner_mask(state.fields, mask).replace(
            legal_action_mask=mask,
            truncated=jnp.bool_(False),
            observation=jnp.zeros(like.shape, like.dtype),
        )

    def from_state(self, state: Any) -> PgxState:
        """Converts one of pgx's own states, and renames its shuffled players by seat."""
        if self.num_players == 2:
            seat = jnp.int32(operator.attrgetter(_SEAT.get(self.env.id, "_x.color"))(state))
            rewards = jnp.where(seat == state.current_player, state.rewards, state.rewards[::-1])
            state = state.replace(current_player=seat, rewards=rewards)
            if hasattr(state, "_player_order"):
                state = state.replace(_player_order=jnp.arange(2))
        return self._store(state)

    def to_state(self, state: PgxState) -> Any:
        """The state as pgx has it, observation included."""
        full = self._load(state)
        mask = full.legal_action_mask | full.terminated
        return full.replace(observation=self.observe(state), legal_action_mask=mask)

    def init(self, key: Array) -> PgxState:
        """Pgx's starting state."""
        with _lenient():
            return self.from_state(self.env.init(key))

    def _advance(self, state: Any, action: Int[Array, ""], key: Array | None = None) -> Any:
        """Pgx's step without its guards, each of which would copy the state under `vmap`."""
        with _lenient():
            state = state.replace(_step_count=state._step_count + 1)
            return self.env._step(state, jnp.int32(action), key)

    def step(self, state: PgxState, action: Int[Array, ""]) -> PgxState:
        """Pgx's step."""
        return self._store(self._advance(self._load(state), action))

    def to_play(self, state: PgxState) -> Int[Array, ""]:
        """The mover's seat."""
        return jnp.int32(state.fields.current_player)

    def legal_actions(self, state: PgxState) -> Bool[Array, "A"]:
        """Pgx's mask, but all false at a terminal state."""
        return _unpack(state.legal, self.num_actions)

    def is_terminal(self, state: PgxState) -> Bool[Array, ""]:
        """Whether pgx has ended the game."""
        return state.fields.terminated

    def rewards(self, state: PgxState) -> Float[Array, "P"]:
        """Pgx's rewards, by seat."""
        return jnp.float32(state.fields.rewards)

    def observe(self, state: PgxState) -> Float[Array, "..."]:
        """Pgx's observation, as float32."""
        with _lenient():
            return self.env.observe(self._load(state)).astype(jnp.float32)

    def render(self, state: PgxState) -> str:
        """The board, with X or capitals for player 0."""
        state = jax.device_get(state)
        return _pgx_text.render(_family(self.env), state.fields, waiting=not state.legal.any())


@dataclasses.dataclass(frozen=True)
class _Chess(PgxGame):
    """pgx's chess with a faster move generator. `legal` holds each square's targets."""

    def _legal_words(self, state: Any) -> UInt[Array, "128"]:
        x = state._x
        return legal_targets(
            jnp.int32(x.board), x.castling_rights[0], jnp.int32(x.en_passant)
        ).ravel()

    def legal_actions(self, state: PgxState) -> Bool[Array, "4672"]:
        """Pgx's mask."""
        return _pgx_chess.action_mask(state.fields._x.board, state.legal)

    def step(self, state: PgxState, action: Int[Array, ""]) -> PgxState:
        """Pgx's step, apart from how the next legal moves are found."""
        from pgx._src.games import chess

        full, rules = self._load(state), self.env.game
        with _lenient():
            x = chess._apply_move(full._x, chess.Action._from_label(jnp.int32(action)))
            x = chess._update_history(chess._flip(x))
            legal = self._legal_words(full.replace(_x=x))
            # The rules below ask only whether the mask holds any move.
            x = x._replace(legal_action_mask=legal != 0, step_count=x.step_count + 1)
            full = full.replace(
                _x=x,
                _step_count=full._step_count + 1,
                current_player=x.color,
                terminated=rules.is_terminal(x),
                rewards=rules.rewards(x),
            )
        return self._store(full, legal)

    def observe(self, state: PgxState) -> Float[Array, "8 8 119"]:
        """Pgx's planes."""
        return _pgx_chess.observation(state.fields._x)


@dataclasses.dataclass(frozen=True)
class _Go(PgxGame):
    """pgx's Go, with a step whose cost grows with the board's area instead of its square."""

    def __repr__(self) -> str:
        return repr(PgxGame(self.env))  # Run folders know the game by this text.

    def step(self, state: PgxState, action: Int[Array, ""]) -> PgxState:
        """Pgx's step, apart from how liberties are found."""
        full, rules = self._load(state), self.env._game
        with _lenient():
            x = _pgx_go.play(full._x, jnp.int32(action), rules.size)
            over = rules.is_terminal(x)
            full = full.replace(
                _x=x,
                _step_count=full._step_count + 1,
                current_player=x.color,
                legal_action_mask=_pgx_go.legal_actions(x, rules.size),
                terminated=over,
                rewards=_pgx_go.rewards(rules, x, over),
            )
        return self._store(full)


@dataclasses.dataclass(frozen=True)
class _ChanceGame(PgxGame):
    """pgx's step, split into the action and an exact draw. Between them no action is legal."""

    def is_chance(self, state: PgxState) -> Bool[Array, ""]:
        """Whether the next step is a draw."""
        return ~self.is_terminal(state) & jnp.all(state.legal == 0)

    def _act(self, state: Any, action: Int[Array, ""]) -> Any:
        raise NotImplementedError

    def _draw(self, state: Any, outcome: Int[Array, ""]) -> Any:
        raise NotImplementedError

    def step(self, state: PgxState, action: Int[Array, ""]) -> PgxState:
        """An action, or at a chance state an outcome."""
        full, action = self._load(state), jnp.int32(action)
        full = full.replace(rewards=jnp.zeros_like(full.rewards))
        with _lenient():
            acted, drawn = (self._store(half(full, action)) for half in (self._act, self._draw))
        return jax.tree.map(functools.partial(jnp.where, self.is_chance(state)), drawn, acted)


@dataclasses.dataclass(frozen=True)
class _Play2048(_ChanceGame):
    """Outcome `2 * cell` puts a 2 on that cell, and `2 * cell + 1` a 4."""

    num_outcomes: ClassVar[int] = 32

    def chance_probabilities(self, state: PgxState) -> Float[Array, "32"]:
        """Any empty cell alike, and a 4 one time in ten."""
        empty = (state.fields._board == 0).astype(jnp.float32)
        return jnp.outer(empty / jnp.maximum(empty.sum(), 1), jnp.float32([0.9, 0.1])).ravel()

    def format_outcome(self, outcome: int) -> str:
        """The tile and its cell, such as `4 at c2`."""
        return f"{2 << outcome % 2} at {square_name(*divmod(outcome // 2, 4))}"

    def _act(self, state: Any, action: Int[Array, ""]) -> Any:
        from pgx.play2048 import _slide_and_merge

        turns = np.stack([np.rot90(np.arange(16).reshape(4, 4), k) for k in range(4)])
        cells = jnp.asarray(turns)[action]
        lines, points = jax.vmap(_slide_and_merge)(state._board[cells])
        return state.replace(
            _board=state._board.at[cells].set(lines),
            _step_count=state._step_count + 1,
            rewards=points.sum(keepdims=True),
            legal_action_mask=jnp.zeros(4, bool),
        )

    def _draw(self, state: Any, outcome: Int[Array, ""]) -> Any:
        from pgx.play2048 import _legal_action_mask

        board = state._board.at[outcome // 2].set(1 + outcome % 2)
        mask = _legal_action_mask(board.reshape(4, 4))
        return state.replace(_board=board, legal_action_mask=mask, terminated=~mask.any())


@dataclasses.dataclass(frozen=True)
class _Backgammon(_ChanceGame):
    """The outcomes are the 21 rolls, in the order 1-1, 1-2, ..., 1-6, 2-2, ..., 6-6."""

    num_outcomes: ClassVar[int] = 21
    _ROLLS: ClassVar[np.ndarray] = np.transpose(np.triu_indices(6)).astype(np.int32)

    def init(self, key: Array) -> PgxState:
        """The opening roll, with player 0 to play it."""
        with _lenient():
            return self.from_state(self.env.init(key).replace(_turn=jnp.int32(0)))

    def chance_probabilities(self, state: PgxState) -> Float[Array, "21"]:
        """Two fair dice."""
        return jnp.float32(np.where(self._ROLLS[:, 0] == self._ROLLS[:, 1], 1, 2) / 36)

    def format_outcome(self, outcome: int) -> str:
        """The roll, such as `dice 3-5`."""
        return "dice {}-{}".format(*self._ROLLS[outcome] + 1)

    def _act(self, state: Any, action: Int[Array, ""]) -> Any:
        return self._advance(state, action, jax.random.key(0))

    def _draw(self, state: Any, outcome: Int[Array, ""]) -> Any:
        from pgx.backgammon import _set_playable_dice

        dice = jnp.asarray(self._ROLLS)[outcome]
        return state.replace(_dice=dice, _playable_dice=_set_playable_dice(dice))

    def step(self, state: PgxState, action: Int[Array, ""]) -> PgxState:
        """An action or a roll. One mask replaces the three that pgx's halves would compute."""
        from pgx.backgammon import _is_action_legal

        after, ids = super().step(state, action).fields, np.arange(26 * 6, dtype=np.int32)
        board, dice = jax.lax.optimization_barrier((after._board, after._playable_dice))
        with _lenient():
            moves = jax.vmap(_is_action_legal, (None, 0))(board, ids)
        moves &= jnp.tile(jnp.any(dice[:, None] == ids[None, :6], 0), 26)
        mask = jnp.where(moves.any(), moves, ids < 6)  # The first six ids pass.
        same_turn = after.current_player == state.fields.current_player  # Else a roll comes next.
        return PgxState(after, pack_mask(mask & same_turn & ~after.terminated))


def from_pgx(env: Any) -> PgxGame:
    """Wraps a pgx environment, such as `pgx.make("chess")`, as a game.

    Player ids are seats, so player 0 starts. States hold no observation. 2048 and backgammon
    get chance states with every outcome at its exact probability.

    Raises:
        TypeError: `env` is not a pgx environment.
        ValueError: It has hidden information, or the adapter does not know it.
    """
    if isinstance(env, type) or not all(hasattr(env, name) for name in ("id", "init", "_step")):
        raise TypeError(f'expected a pgx environment, such as pgx.make("chess"), got {env!r}')
    name = _family(env)
    adapters: dict[str, type[PgxGame]] = dict.fromkeys(_DETERMINISTIC, PgxGame)
    adapters |= {"chess": _Chess, "go": _Go, "2048": _Play2048, "backgammon": _Backgammon}
    if name in _HIDDEN:
        raise ValueError(f"cannot search pgx's {env.id}: a search would see its hidden information")
    if name not in adapters:
        raise ValueError(
            f"cannot search pgx's {env.id}: it may hold randomness or hidden information. "
            f"from_pgx knows {', '.join(sorted(adapters))}"
        )
    return adapters[name](env)
