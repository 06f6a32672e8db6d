"""Drives pools in tests, with evaluators written in NumPy."""

import contextlib
import functools

import jax
import numpy as np
import toys
from numpy.testing import assert_array_equal

import jaxmcts


class Toy:
    """A toy whose game is one object, so that its pools share their compiled code."""

    def __init__(self, positions, **shape):
        self.positions, self.toy = positions, toys.build(positions, **shape)
        self.game, self.roots = self.toy.game, self.toy.roots

    def pool(self, **options):
        return jaxmcts.MctsPool(self.game, self.roots, **options)

    def answer(self, leaves):
        state, tables = leaves["observation"][:, 0].astype(int), self.toy.tables
        assert not tables.terminal[state].any()
        assert tables.odds is None or not tables.odds[state].any()
        few = self.game.num_players <= 2
        values = tables.value[state, leaves["to_play"]] if few else tables.value[state]
        return leaves["leaf_id"], tables.logits[state[:, None], leaves["action_id"]], values

    def search(self, pool, rounds):
        for _ in range(rounds):
            pool.expand_and_backup(*self.answer(pool.select_leaves()))
        return pool.root_policy()


@functools.cache
def random_toy(num_players=2, num_actions=4, num_outcomes=0, ending=0.15, **members):
    """Eight roots of a random game."""
    shape = dict(num_players=num_players, num_actions=num_actions, num_outcomes=num_outcomes)
    positions = toys.random_positions(num_players, 200, ending=ending, **shape)
    return Toy(positions[:8], **shape, **members)


def assert_same(first, second):
    jax.tree.map(functools.partial(assert_array_equal, strict=True), first, second)


def everything(pool):
    """All that can be seen of a pool without changing it."""
    return pool.root_policy(), pool.search_stats(), jax.device_get(pool.snapshot())


@contextlib.contextmanager
def compilations():
    """Lists what is traced or compiled."""
    events = []

    def note(event, *_, **__):
        if event.startswith("/jax/core/compile"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def empty_buffers(spec):
    return {name: np.full(field["shape"], 7, field["dtype"]) for name, field in spec.items()}
