import jax
import numpy as np
import pytest

from jaxmcts.conformance import check_game
from jaxmcts.games import Frontier
from jaxmcts.games.frontier import CITY, OWNER, UNIT

OFFSETS = [(r, c) for r in range(-2, 3) for c in range(-2, 3) if r or c]


class PlainFrontier:
    """The rules of docs/frontier.md, on dicts and sets."""

    def __init__(self, game, tiles):
        self.game = game
        cells = {divmod(i, game.size): int(tile) for i, tile in enumerate(tiles)}
        self.cells = list(cells)
        self.cities = {cell for cell, tile in cells.items() if tile & CITY}
        self.land = {cell: int(tile & OWNER) - 1 for cell, tile in cells.items() if tile & OWNER}
        self.units = {cell: self.land[cell] for cell, tile in cells.items() if tile & UNIT}
        self.moved, self.moves, self.player, self.round = set(), 0, 0, 0

    def near(self, cell, distance):
        return [
            c for c in self.cells if 0 < max(abs(c[0] - cell[0]), abs(c[1] - cell[1])) <= distance
        ]

    def army(self):
        return [cell for cell, owner in self.units.items() if owner == self.player]

    def over(self):
        return self.round >= self.game.rounds or len(set(self.units.values())) <= 1

    def legal(self):
        if self.over():
            return {}
        moves = {
            24 * self.cells.index(a) + OFFSETS.index((b[0] - a[0], b[1] - a[1])): (a, b)
            for a in self.army()
            if a not in self.moved and self.moves < 3
            for b in self.near(a, 2)
            if self.units.get(b) != self.player
        }
        return moves | {self.game.num_actions - 1: None}

    def seen(self):
        own = {cell for cell, owner in self.land.items() if owner == self.player}
        return self.cities.union(own, *(self.near(cell, 2) for cell in self.army()))

    def play(self, move):
        if move is None:
            later = [p for p in self.units.values() if p > self.player]
            self.player, self.round = min(later or self.units.values()), self.round + (not later)
            self.moved, self.moves = set(), 0
            return
        source, target = move
        del self.units[source]
        enemy = self.units.pop(target, None)
        if enemy is None or enemy not in map(self.units.get, self.near(target, 1)):
            self.units[target] = self.player
        self.land[target] = self.player
        self.moved.add(target)
        self.moves += 1

    def scores(self):
        return [
            sum(5 if cell in self.cities else 1 for cell, owner in self.land.items() if owner == p)
            + 2 * list(self.units.values()).count(p)
            for p in range(self.game.num_players)
        ]

    def rewards(self):
        players = self.game.num_players
        if not self.over() or not self.units:
            return [0] * players
        winner = max(self.units.values(), key=lambda p: (self.scores()[p], p))
        return [1 if p == winner else -1 / (players - 1) for p in range(players)]


@pytest.mark.parametrize(
    ("game", "num_games"),
    [(Frontier(2, 5, rounds=6), 40), (Frontier(4, 7, rounds=5), 12), (Frontier(16), 1)],
)
def test_rules_agree_with_plain_python(game, num_games):
    @jax.jit
    def describe(state):
        seen = game.view(state, game.to_play(state)).seen
        return game.legal_actions(state), game.rewards(state), game.to_play(state), seen

    init, step, rng, eliminations = (
        jax.jit(game.init),
        jax.jit(game.step),
        np.random.default_rng(0),
        0,
    )
    for key in jax.random.split(jax.random.key(0), num_games):
        state = init(key)
        plain = PlainFrontier(game, np.asarray(state.tiles))
        while True:
            mask, rewards, player, seen = jax.device_get(describe(state))
            legal = plain.legal()
            assert set(np.flatnonzero(mask)) == set(legal)
            assert state.scores.tolist() == plain.scores()
            assert rewards.tolist() == pytest.approx(plain.rewards())
            if plain.over():
                break
            assert player == plain.player
            assert {plain.cells[i] for i in np.flatnonzero(seen)} == plain.seen()
            attacks = [action for action, move in legal.items() if move and move[1] in plain.units]
            action = rng.choice(attacks if attacks and rng.random() < 0.5 else list(legal))
            plain.play(legal[action])
            state = step(state, action)
        eliminations += 0 in state.units.tolist()
    assert eliminations or num_games == 1


def test_conforms_with_64_bits_and_strict_promotion():
    game = Frontier(3)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        report = check_game(game, num_games=8)
    assert report.finished_games == 8
    assert report.max_legal_actions > 64
    assert game.end_turn_action == game.num_actions - 1 == 2400


def position(game, **pieces):
    """Player 0 to play, with a unit of the given player on each named tile."""
    tiles = np.zeros((game.size, game.size), np.uint8)
    for name, player in pieces.items():
        tiles[int(name[1:]) - 1, ord(name[0]) - ord("a")] = UNIT | player + 1
    units = np.bincount(list(pieces.values())).astype(np.int32)
    start = jax.eval_shape(game.init, jax.random.key(0))
    zero = np.int32(0)
    return jax.device_put(type(start)(tiles.ravel(), 3 * units, units, zero, zero))


def test_worlds_put_a_hidden_unit_on_every_unseen_tile_alike():
    game, samples = Frontier(size=5), 1600
    view = game.view(position(game, a1=0, e5=1), 0)
    keys = jax.random.split(jax.random.key(0), samples)
    worlds = jax.jit(jax.vmap(game.sample_world, (None, 0)))(view, keys)
    counts = (np.asarray(worlds.tiles) == UNIT | 2).sum(0).reshape(5, 5)
    assert counts.sum() == samples
    assert not counts[:3, :3].any()
    assert (abs(counts[counts > 0] - 100) < 50).all()

    is_consistent = jax.jit(game.is_consistent)
    assert is_consistent(view, position(game, a1=0, d1=1))
    assert not is_consistent(view, position(game, a1=0, c1=1))
    assert not is_consistent(view, view.known)  # The counts say that a unit is somewhere.


def test_symmetries_carry_legal_moves_to_legal_moves():
    game = Frontier(size=6)
    state = position(game, a1=0, b1=0, e3=0, d5=1)
    board = np.asarray(state.tiles).reshape(6, 6)
    boards = np.stack([np.rot90(side, k).ravel() for side in (board, board.T) for k in range(4)])

    @jax.jit
    def both():
        look = lambda state: (game.observe(state), game.legal_actions(state))
        mapped = jax.vmap(game.symmetry, (None, None, 0))(*look(state), np.arange(8))
        return mapped, jax.vmap(lambda tiles: look(state._replace(tiles=tiles)))(boards)

    mapped, moved = (
        {a.tobytes() + b.tobytes() for a, b in zip(*side)} for side in jax.device_get(both())
    )
    assert mapped == moved
    assert len(mapped) == 8


def test_features_notation_and_picture():
    game = Frontier(size=5)
    state = position(game, a1=0, c2=1, e5=1)
    actions = game.parse_moves("A1-C2, end")
    assert [game.format_move(action) for action in actions] == ["a1c2", "end"]
    features = jax.jit(jax.vmap(game.action_features, (None, 0)))(state, np.array([*actions, -1]))
    assert features.tolist() == [[0, 0, 0.25, 0.5, 0, 0, 1, 1, 0], [0] * 8 + [1], [0] * 9]
    assert game.render(state).splitlines() == [
        "   a  b  c  d  e",
        " 1 A  .  .  ~  ~",
        " 2 .  .  B  ~  ~",
        " 3 .  .  .  ~  ~",
        " 4 ~  ~  ~  ~  ~",
        " 5 ~  ~  ~  ~  ~",
        "A 3 (units 1), B 6 (units 2)",
        "A to play; round 1 of 3; moves left 3",
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Frontier(1), "num_players must be 2 to 16"),
        (lambda: Frontier(17), "num_players must be 2 to 16"),
        (lambda: Frontier(16, size=10), "size must be 13 to 26"),
        (lambda: Frontier(rounds=0), "rounds"),
        (lambda: Frontier().parse_moves("a1d1"), "'a1d1'.*at most 2 apart"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
