"""One search job, timed through each interface that users call."""

import dataclasses
import functools
import time
import types
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mctx
import numpy as np

import jaxmcts
import jaxmcts.muzero
from benchmarks import setups
from benchmarks.peer import game_as_model, measure_variants, policy_on_game
from benchmarks.timing import measure
from jaxmcts.models.game import GameModel
from jaxmcts.training import Settings

SEARCHES = ("puct", "rmcts", "gumbel")
_WORLDS, _MOVES = 2, 16
_default_settings = functools.cache(Settings.for_game)


class Job(NamedTuple):
    """A game, its evaluator and a size. An interface returns seconds, with compilation apart."""

    setup: setups.Setup
    roots: int
    simulations: int
    max_actions: int | None = None
    at_least: float = 0.3

    def _inputs(self) -> tuple[Any, jax.Array]:
        return setups.openings(self.setup.game, self.roots), jax.random.key(0)

    def _time(self, function, *args) -> float:
        return measure(function, *args, at_least=self.at_least).seconds

    def _searcher(self, search, **options):
        options["max_actions"] = self.max_actions
        return setups.searcher(getattr(jaxmcts, search), self.setup, self.simulations, **options)

    def alone(self) -> float:
        """The evaluator and the game's steps, with a row for each root and no search."""
        game, evaluate, _ = self.setup
        step = game_as_model(game, evaluate)[1]

        def run(states, key):
            def once(_, carry):  # The barrier keeps each call's work inside the loop.
                inputs, _ = jax.lax.optimization_barrier(carry)
                return inputs, step((), *inputs)

            inputs = key, jnp.argmax(jax.vmap(game.legal_actions)(states), -1), states
            return jax.lax.fori_loop(1, self.simulations, once, (inputs, step((), *inputs)))

        return self._time(run, *self._inputs())

    def mctx(self, search) -> float:
        """The faster variant of mctx's batched call."""
        theirs = policy_on_game(mctx, search, *self.setup[:2], self.simulations)
        variants = measure_variants(theirs, *self._inputs(), at_least=self.at_least)
        return min(timed.seconds for timed in variants)

    def nodes_passed(self, search) -> int:
        """The lengths of all simulations' paths, which grow faster than their number."""
        options = dict(num_simulations=self.simulations, max_actions=self.max_actions)
        run = functools.partial(getattr(jaxmcts, search), *self.setup[:2], **options)
        return int(run(*self._inputs()).tree.visits.sum())

    def batched(self, search) -> float:
        return self._time(self._searcher(search), *self._inputs())

    def rounds(self, search) -> float:
        return self._time(self._searcher(search, rounds=27), *self._inputs())

    def leaves(self, search) -> float:
        return self._time(self._searcher(search, leaves_per_call=4), *self._inputs())

    def continued(self, search) -> float:
        (roots, key), options = self._inputs(), dict(max_actions=self.max_actions)
        tree = jaxmcts.new_tree(self.setup.game, roots, capacity=self.simulations, **options)
        return self._time(self._searcher(search, capacity=self.simulations), tree, key)

    def vmap(self, search) -> float:
        roots, key = self._inputs()
        return self._time(
            jax.vmap(self._searcher(search)), roots, jax.random.split(key, self.roots)
        )

    def muzero(self, search) -> float:
        ours = policy_on_game(jaxmcts.muzero, search, *self.setup[:2], self.simulations)
        return self._time(ours, *self._inputs())

    def belief(self, search) -> float:
        """For as many trees: half the roots' views, in two worlds each."""
        game, evaluate, _ = self.setup
        worlds = 1 if self.roots % _WORLDS else _WORLDS
        states, key = self._replace(roots=self.roots // worlds)._inputs()
        views = jax.vmap(lambda state: game.view(state, game.to_play(state)))(states)
        options = dict(num_simulations=self.simulations, max_actions=self.max_actions)

        def run(views, key):
            leading = getattr(jaxmcts, search), game, evaluate, views, key
            return jaxmcts.belief_search(*leading, num_worlds=worlds, **options)[:2]

        return self._time(run, views, key)

    def self_play(self, search) -> float:
        """For one of 16 moves in a row, with the trainer's noise, restarts and targets."""
        game, evaluate, unit = self.setup
        given = dict(search=search, num_simulations=self.simulations, value_scale=unit)
        given |= dict(num_worlds=1, max_actions=self.max_actions or game.num_actions)
        play = dataclasses.replace(_default_settings(game), **given).self_play(game).play
        return self._time(lambda *a: play(evaluate, *a, _MOVES), *self._inputs()) / _MOVES

    def pure_pool(self, _) -> float:
        game, evaluate, _ = self.setup
        options = dict(capacity=self.simulations, max_actions=self.max_actions)

        def step(pool, _):
            pool, chosen = jaxmcts.pool.select_leaves(pool)
            return jaxmcts.pool.expand_and_backup(pool, chosen.leaf_id, *evaluate(chosen.leaves))

        def run(roots, key):
            pool = jaxmcts.pool.init(game, roots, key, **options)
            return jaxmcts.pool.root_policy(jax.lax.scan(step, pool, length=self.simulations)[0])

        return self._time(run, *self._inputs())

    def pool_class(self, _) -> float:
        """From Python, with the evaluator as a jitted function of NumPy arrays."""
        (game, evaluate, _), roots = self.setup, self._inputs()[0]
        options = dict(max_actions=self.max_actions, capacity=self.simulations)

        @jax.jit
        def network(observation, action_id, to_play):
            return evaluate(types.SimpleNamespace(**locals()))

        def run():
            pool = jaxmcts.MctsPool(game, roots, max_nodes_per_tree=self.simulations, **options)
            rows = {name: np.zeros(**spec) for name, spec in pool.leaf_batch_spec().items()}
            parts = [x for name, x in rows.items() if name.startswith("observation")]
            start = time.perf_counter()
            for _ in range(self.simulations):
                count = pool.select_leaves_into(rows)
                answer = network(
                    parts if parts[1:] else parts[0], rows["action_id"], rows["to_play"]
                )
                pool.expand_and_backup(*(np.asarray(x)[:count] for x in (rows["leaf_id"], *answer)))
            pool.root_policy()
            return time.perf_counter() - start

        run()
        return float(np.median([run() for _ in range(3)]))


def cells(game) -> list[tuple[str, str]]:
    """The interfaces and searches that suit a game."""
    every = ["batched", "vmap", "muzero", "self_play"]
    every += ["belief"] * (GameModel(game).extras.view is not None)
    pairs = [(interface, search) for interface in every for search in SEARCHES]
    return [*pairs, ("pure_pool", "puct"), ("pool_class", "puct")]
