"""A player: a search with its evaluator, the policy alone, or random moves."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxmcts
from jaxmcts.batch import Batch
from jaxmcts.checks import count_option
from jaxmcts.game import Game, State, extras
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import as_search
from jaxmcts.models.game import GameModel
from jaxmcts.noise import split_each
from jaxmcts.pytrees import join_arrays, split_arrays
from jaxmcts.result import SearchResult, draw_edge
from jaxmcts.rule import Rule
from jaxmcts.shapes import Array, Int, Key


@jax.tree_util.register_pytree_node_class
class Agent:
    """A player: a search, its evaluator and its options.

    Agents that differ only in arrays share one compiled search. Those are the arrays among the
    options, such as `c_puct=jnp.float32(2)`, and in an evaluator that is a pytree, such as
    `jax.tree_util.Partial(apply, params)`. What a plain function closes over is compiled in.

    Args:
        search: `jaxmcts.puct`, `rmcts`, `gumbel`, a function like them, or a rule for `mcts`. None
            plays the evaluator's own policy, and takes only `temperature`, `max_actions` and
            `truncate`.
        evaluate: `leaves -> (logits, value)`. With neither, the agent moves at random.
        batch_size: Positions in one search. None suits the device and the number of games. With
            1, a match counts the evaluator calls that a single root needs.
        num_worlds: Worlds searched for each move of a game with hidden information.
        **options: For the search, such as `num_simulations`.
    """

    def __init__(
        self,
        search: Callable[..., Any] | Rule | None,
        evaluate: Evaluator | None,
        *,
        batch_size: int | None = None,
        num_worlds: int = 4,
        **options: Any,
    ) -> None:
        if evaluate is None and (search is not None or options):
            raise ValueError("an agent without an evaluator moves at random: it takes no search")
        if batch_size is not None:
            count_option("batch_size", batch_size)
        unused = options.keys() - {"temperature", "max_actions", "truncate"}
        if search is None and unused:
            raise ValueError(f"an agent without a search takes no {', '.join(sorted(unused))}")
        self.search, self.evaluate, self.options = search, evaluate, options
        self.batch_size, self.num_worlds = batch_size, count_option("num_worlds", num_worlds)

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return split_arrays(vars(self))

    @classmethod
    def tree_unflatten(cls, rest: Any, arrays: Any) -> "Agent":
        agent = cls.__new__(cls)
        vars(agent).update(join_arrays(arrays, rest))
        return agent

    def think(self, game: Game, states: State, key: Array) -> SearchResult:
        """Searches `T` positions. Under fog of war the search gets only each mover's view."""
        if self.search is None or self.evaluate is None:
            raise ValueError("this agent has no search")
        view = extras(game).view
        if view is None:
            return as_search(self.search)(game, self.evaluate, states, key, **self.options)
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
    worlds, leaves, draws = split_each(keys, 3)
    if model.extras.view and model.extras.sample_world:  # An evaluator may read `leaves.state`.
        views = jax.vmap(model.extras.view)(states, jax.vmap(game.to_play)(states))
        states = jax.vmap(model.extras.sample_world)(views, worlds)
    nodes = model.evaluate(evaluate, model.padding(), states, model.describe(states).flags, leaves)
    temperature = Batch(keys.shape).option("temperature", temperature)
    edge = draw_edge(jnp.maximum(nodes.prior, 0), nodes.prior, temperature, draws)
    return edge if nodes.action_id is None else nodes.action_id[jnp.arange(len(edge)), edge]


@functools.partial(jax.jit, static_argnums=0)
def choose(
    game: Game, agent: Agent, states: State, keys: Key[Array, "T"]
) -> tuple[Int[Array, "T"], Int[Array, ""]]:
    """The agent's moves, and its evaluator calls."""
    if agent.search is None:
        assert agent.evaluate is not None
        return _policy_moves(game, agent.evaluate, states, keys, **agent.options), jnp.int32(1)
    result = agent.think(game, states, keys)
    return result.action, result.stats.evaluator_calls
