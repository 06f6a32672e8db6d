"""Frontier, a strategy game under fog of war. docs/frontier.md has the rules."""

import dataclasses
import functools
import math
from string import ascii_lowercase, ascii_uppercase
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmcts.game import MAX_PLAYERS
from jaxmcts.games._symmetry import images, permute, permute_grid
from jaxmcts.games._text import facts_of, name_of, parse_names, square_name, status_line
from jaxmcts.shapes import Array, Bool, Float, Int, UInt

UNITS = 5
MOVES_PER_TURN = 3
REACH = 2
TILES_PER_CITY = 12
CITY_POINTS, UNIT_POINTS = 5, 2
MAX_SIZE = 26

# A tile is a byte: its owner's id plus one, or 0, and three flags.
OWNER, UNIT, MOVED, CITY = np.uint8(31), np.uint8(32), np.uint8(64), np.uint8(128)

_SPAN = range(-REACH, REACH + 1)
_OFFSETS = np.array([(down, right) for down in _SPAN for right in _SPAN if down or right])


class FrontierState(NamedTuple):
    """A whole position. Only `tiles` holds anything secret."""

    tiles: UInt[Array, "size*size"]  # Row by row.
    scores: Int[Array, "P"]
    units: Int[Array, "P"]  # How many each player has left.
    turn: Int[Array, ""]  # The round times the number of players, plus the mover.
    moves: Int[Array, ""]  # Made so far this turn.


class FrontierView(NamedTuple):
    """What one player knows."""

    known: FrontierState  # With every unseen tile blank.
    seen: Bool[Array, "size*size"]
    player: Int[Array, ""]


def _has(tiles: Array, flag: np.uint8 | np.ndarray) -> Array:
    return tiles & flag != 0


def _owner(tiles: Array) -> Array:
    """The owner's id, or -1."""
    return (tiles & OWNER).astype(jnp.int32) - 1


def _worth(tiles: Array) -> Array:
    """What each tile, with its unit, scores for its owner."""
    land = jnp.where(_has(tiles, CITY), jnp.int32(CITY_POINTS), 1)
    return land + jnp.where(_has(tiles, UNIT), jnp.int32(UNIT_POINTS), 0)


def _flag(where: Array, flag: np.uint8) -> Array:
    return jnp.where(where, flag, np.uint8(0))


@dataclasses.dataclass(frozen=True)
class Frontier:
    """Units move, fight and capture tiles on a random map, which each player sees only in part.

    Action `24 * tile + k` moves the unit on `tile` to the `k`th other tile of the 5 x 5 square
    around it, row by row. The last action ends the turn.

    Attributes:
        num_players: From 2 to 16.
        size: The side of the map. By default 10, and larger from seven players up.
        rounds: How many turns each player gets.
    """

    num_players: int = 2
    size: int = 0
    rounds: int = 3

    num_symmetries: ClassVar[int] = 8
    zero_sum: ClassVar[bool] = True
    max_return: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        if self.num_players not in range(2, MAX_PLAYERS + 1):
            raise ValueError(f"num_players must be 2 to {MAX_PLAYERS}, got {self.num_players!r}")
        if not self.size:
            object.__setattr__(self, "size", max(10, math.ceil(4 * math.sqrt(self.num_players))))
        smallest = math.ceil(math.sqrt(2 * UNITS * self.num_players))
        if self.size not in range(smallest, MAX_SIZE + 1):
            raise ValueError(
                f"size must be {smallest} to {MAX_SIZE} for {self.num_players} players, "
                f"got {self.size!r}"
            )
        if self.rounds < 1:
            raise ValueError(f"rounds must be at least 1, got {self.rounds}")

    @property
    def end_turn_action(self) -> int:
        """The highest action id."""
        return self.size**2 * len(_OFFSETS)

    @property
    def num_actions(self) -> int:
        """24 moves from each tile, and the end of the turn."""
        return self.end_turn_action + 1

    @functools.cached_property
    def _targets(self) -> np.ndarray:
        """Where each move from each tile leads, `[size * size, 24]`; -1 is off the map."""
        row, column = np.indices((self.size, self.size)).reshape(2, -1, 1) + _OFFSETS.T[:, None]
        inside = (row >= 0) & (row < self.size) & (column >= 0) & (column < self.size)
        return np.where(inside, row * self.size + column, -1).astype(np.int32)

    def _ends(self, action: Int[Array, ""]) -> tuple[Array, Array]:
        """The tiles that an action leaves and enters. The second is -1 if it moves nothing."""
        action = jnp.asarray(action).astype(jnp.int32)
        targets = jnp.asarray(np.append(self._targets, np.int32(-1)))
        return action // len(_OFFSETS), targets.at[action].get(mode="clip")

    def _ids(self) -> Int[Array, "P"]:
        return jnp.arange(self.num_players, dtype=jnp.int32)

    def init(self, key: Array) -> FrontierState:
        """Scatters the units and the cities."""
        armies = np.repeat(np.arange(1, self.num_players + 1, dtype=np.uint8), UNITS) | UNIT
        pieces = np.append(armies, np.full(self.size**2 // TILES_PER_CITY, CITY))
        return FrontierState(
            tiles=jax.random.permutation(key, np.pad(pieces, (0, self.size**2 - len(pieces)))),
            scores=jnp.full(self.num_players, UNITS * (1 + UNIT_POINTS), jnp.int32),
            units=jnp.full(self.num_players, UNITS, jnp.int32),
            turn=jnp.int32(0),
            moves=jnp.int32(0),
        )

    def step(self, state: FrontierState, action: Int[Array, ""]) -> FrontierState:
        """Moves a unit, or ends the turn."""
        source, target = self._ends(action)
        moves, ids, player = target >= 0, self._ids(), self.to_play(state)
        row, column = np.indices((self.size, self.size), np.int32).reshape(2, -1)
        tile = row * self.size + column

        entered = state.tiles[target]
        fights = moves & _has(entered, UNIT)
        near = (abs(row - target // self.size) <= 1) & (abs(column - target % self.size) <= 1)
        allied = (state.tiles ^ entered) & (OWNER | UNIT) == 0
        falls = fights & jnp.any(near & allied & (tile != target))
        captured = entered & CITY | (player + 1).astype(jnp.uint8) | _flag(~falls, UNIT | MOVED)
        tiles = jnp.where(tile == source, state.tiles & ~UNIT, state.tiles)
        tiles = jnp.where(tile == target, captured, tiles)

        mover, loser = moves & (ids == player), moves & (ids == _owner(entered))
        gain = jnp.where(mover, _worth(captured) - UNIT_POINTS, 0)
        casualties = (mover & falls).astype(jnp.int32) + (loser & fights).astype(jnp.int32)
        units = state.units - casualties

        wait = (ids - player - 1) % self.num_players + 1
        next_turn = state.turn + jnp.min(jnp.where(units > 0, wait, self.num_players))
        return FrontierState(
            tiles=jnp.where(moves, tiles, state.tiles & ~MOVED),
            scores=state.scores + gain - jnp.where(loser, _worth(entered), 0),
            units=units,
            turn=jnp.where(moves, state.turn, next_turn),
            moves=jnp.where(moves, state.moves + 1, 0),
        )

    def to_play(self, state: FrontierState) -> Int[Array, ""]:
        """The mover."""
        return state.turn % self.num_players

    def legal_actions(self, state: FrontierState) -> Bool[Array, "A"]:
        """Each move of an unmoved unit to a tile with no friendly unit, and ending the turn."""
        live = ~self.is_terminal(state)
        mine = _has(state.tiles, UNIT) & (_owner(state.tiles) == self.to_play(state))
        ready = mine & ~_has(state.tiles, MOVED) & live & (state.moves < MOVES_PER_TURN)
        free = jnp.where(ready, self._windows(~mine), np.uint32(0))
        bits = (1 << (_OFFSETS + REACH) @ [len(_SPAN), 1]).astype(np.uint32)
        return jnp.append(free[:, None] & bits[None] != 0, live)

    def _windows(self, flags: Bool[Array, "size*size"]) -> UInt[Array, "size*size"]:
        """The flags of the 5 x 5 square around each tile, as the bits of a word."""
        width, columns = len(_SPAN), np.arange(self.size, dtype=np.uint32)
        grid = flags.reshape(self.size, self.size).astype(jnp.uint32)
        rows = jnp.pad(jnp.sum(grid << columns[None] + REACH, 1, jnp.uint32), REACH)
        lines = np.arange(width, dtype=np.uint32)[:, None]
        strips = rows[lines + columns][..., None] >> columns[None, None] & 2**width - 1
        return jnp.sum(strips << width * lines[..., None], 0, jnp.uint32).ravel()

    def is_terminal(self, state: FrontierState) -> Bool[Array, ""]:
        """Whether the rounds have run out, or at most one player has units."""
        return (state.turn >= self.rounds * self.num_players) | (jnp.sum(state.units > 0) <= 1)

    def rewards(self, state: FrontierState) -> Float[Array, "P"]:
        """+1 for the winner and `-1 / (P - 1)` for the others; 0 for all if no unit is left."""
        standing = jnp.where(state.units > 0, state.scores * self.num_players + self._ids(), -1)
        best = jnp.max(standing)
        payoff = jnp.where(standing == best, jnp.float32(1), -1 / (self.num_players - 1))
        return jnp.where(self.is_terminal(state) & (best >= 0), payoff, 0)

    def view(self, state: FrontierState, player: Int[Array, ""]) -> FrontierView:
        """The cities, the player's tiles, the tiles within reach of its units, and all counts."""
        player = jnp.asarray(player).astype(jnp.int32)
        owned = _owner(state.tiles) == player
        sight = (owned & _has(state.tiles, UNIT)).reshape(self.size, self.size)
        for window in ((len(_SPAN), 1), (1, len(_SPAN))):
            sight = jax.lax.reduce_window(sight, False, jax.lax.bitwise_or, window, (1, 1), "SAME")
        seen = sight.ravel() | owned | _has(state.tiles, CITY)
        tiles = jnp.where(owned, state.tiles, state.tiles & _flag(seen, ~MOVED))
        return FrontierView(state._replace(tiles=tiles), seen, player)

    def sample_world(self, view: FrontierView, key: Array) -> FrontierState:
        """Scatters the tiles and units that the counts imply uniformly over the unseen tiles."""
        known = view.known
        owned = _owner(known.tiles)[None] == self._ids()[:, None]
        units = known.units - jnp.sum(owned & _has(known.tiles, UNIT)[None], 1, jnp.int32)
        in_sight = jnp.sum(jnp.where(owned, _worth(known.tiles)[None], 0), 1, jnp.int32)
        land = known.scores - in_sight - UNIT_POINTS * units

        # Number the unseen tiles in a random order, and deal them out in runs, units first.
        order = jax.random.permutation(key, jnp.arange(self.size**2, dtype=jnp.int32))
        counts = jnp.cumsum(~view.seen[order], dtype=jnp.int32)
        rank = jnp.zeros_like(order).at[order].set(counts - 1, unique_indices=True)
        place = rank[:, None] - (jnp.cumsum(land, dtype=jnp.int32) - land)[None]
        dealt = (self._ids() + 1).astype(jnp.uint8)[None] | _flag(place < units[None], UNIT)
        hidden = jnp.max(jnp.where((place >= 0) & (place < land[None]), dealt, np.uint8(0)), 1)
        return known._replace(tiles=jnp.where(view.seen, known.tiles, hidden))

    def is_consistent(self, view: FrontierView, state: FrontierState) -> Bool[Array, ""]:
        """Whether `state` gives this view, and its tiles add up to the public counts."""
        same = jax.tree.leaves(jax.tree.map(jnp.array_equal, view, self.view(state, view.player)))
        owned = _owner(state.tiles)[None] == self._ids()[:, None]
        units = jnp.sum(owned & _has(state.tiles, UNIT)[None], 1, jnp.int32)
        scores = jnp.sum(jnp.where(owned, _worth(state.tiles)[None], 0), 1, jnp.int32)
        return jnp.all(jnp.array(same)) & jnp.all((units == state.units) & (scores == state.scores))

    def observe(self, state: FrontierState) -> Float[Array, "size size P+8"]:
        """The mover's view as planes, which docs/frontier.md lists."""
        known, seen, player = self.view(state, self.to_play(state))
        seats = (self._ids() + player) % self.num_players
        owners = _owner(known.tiles)[:, None] == seats[None]
        flags = _has(known.tiles[:, None], np.array([[UNIT, MOVED, CITY]]))
        standing = jnp.where(known.units > 0, known.scores, 0)[seats]
        counts = [known.moves, known.turn // self.num_players, player]
        counts.append(standing[0] - jnp.max(standing[1:]))
        scale = np.array([MOVES_PER_TURN, self.rounds, self.num_players - 1, 10], np.float32)
        public = jnp.broadcast_to(jnp.stack(counts).astype(jnp.float32) / scale, (self.size**2, 4))
        planes = jnp.concatenate([owners, flags, seen[:, None], public], 1, jnp.float32)
        return planes.reshape(self.size, self.size, -1)

    def action_features(self, state: FrontierState, action_id: Int[Array, ""]) -> Float[Array, "9"]:
        """Both tiles' coordinates, what stands on the target, and whether the turn ends."""
        source, target = self._ends(action_id)
        entered, player = state.tiles[target], self.to_play(state)
        place = jnp.stack([*jnp.divmod(source, self.size), *jnp.divmod(target, self.size)])
        own = _owner(entered) == player
        kind = jnp.stack(
            [_has(entered, CITY), own, _has(entered, OWNER) & ~own, _has(entered, UNIT) & ~own]
        )
        move = jnp.append(place.astype(jnp.float32) / (self.size - 1), kind.astype(jnp.float32))
        in_sight = (target >= 0) & (_owner(state.tiles[source]) == player)
        in_sight &= _has(state.tiles[source], UNIT)
        ends_turn = jnp.equal(action_id, self.end_turn_action).astype(jnp.float32)
        return jnp.append(jnp.where(in_sight, move, 0), ends_turn)

    def symmetry(
        self, observation: Array, per_action: Array, index: Int[Array, ""]
    ) -> tuple[Array, Array]:
        """The eight rotations and reflections of the map."""
        tiles = images(np.arange(self.size**2).reshape(self.size, -1), 8)
        slots = np.insert(np.arange(len(_OFFSETS)), len(_OFFSETS) // 2, -1).reshape(len(_SPAN), -1)
        sources = [
            np.append(len(_OFFSETS) * tile.reshape(-1, 1) + slot[slot >= 0], self.end_turn_action)
            for tile, slot in zip(tiles, images(slots, 8), strict=True)
        ]
        return (
            permute_grid(observation, observation.shape, 8, index),
            permute(per_action, np.stack(sources), index),
        )

    def render(self, state: FrontierState) -> str:
        """The mover's view, or the whole map once the game is over.

        A capital is a unit, a small letter an owned tile, # a city and ~ fog.
        """
        state, facts = jax.device_get(state), facts_of(self, state)
        seen = np.asarray(_view(self, state, facts.mover).seen) | facts.over
        cells = []
        for tile, visible in zip(np.asarray(state.tiles), seen, strict=True):
            mark = ("." + (ascii_uppercase if tile & UNIT else ascii_lowercase))[tile & OWNER]
            cells.append((mark + ("#" if tile & CITY else " ")) if visible else "~ ")
        lines = ["   " + "  ".join(ascii_lowercase[: self.size])]
        for number, row in enumerate(np.reshape(cells, (self.size, -1)), 1):
            lines.append(f"{number:2} {' '.join(row)}".rstrip())
        counts = zip(ascii_uppercase, state.scores.tolist(), state.units.tolist(), strict=False)
        lines.append(", ".join(f"{name} {score} (units {units})" for name, score, units in counts))
        status = status_line(facts, ascii_uppercase)
        if not facts.over:
            status += f"; round {state.turn // self.num_players + 1} of {self.rounds}"
            status += f"; moves left {MOVES_PER_TURN - state.moves}"
        return "\n".join([*lines, status])

    @functools.cached_property
    def _names(self) -> list[str]:
        squares = [square_name(*divmod(tile, self.size)) for tile in range(self.size**2)]
        moves = [
            squares[source] + squares[target] if target >= 0 else "off-map"
            for source, targets in enumerate(self._targets)
            for target in targets
        ]
        return [*moves, "end"]

    def format_move(self, action: int) -> str:
        """The tiles left and entered, such as `c3d5`, or `end`."""
        return name_of(action, self._names)

    def parse_moves(self, text: str) -> list[int]:
        """Reads moves, as in `c3d5 f2-f4 end`."""
        ids = {name: action for action, name in enumerate(self._names)}
        last = square_name(self.size - 1, self.size - 1)
        expected = f"end, or two tiles from a1 to {last} at most {REACH} apart, such as c3d5"
        return parse_names(text.replace("-", ""), r"end|[a-z]\d+[a-z]\d+", ids, expected)


_view = jax.jit(Frontier.view, static_argnums=0)
