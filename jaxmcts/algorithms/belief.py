"""Search under hidden information, over worlds that agree with what the mover knows."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmcts.algorithms.belief_merge import merge_worlds
from jaxmcts.arrays import where_rows
from jaxmcts.batch import Batch, run_flat
from jaxmcts.checks import count_option
from jaxmcts.game import Game, State
from jaxmcts.leaves import Evaluator
from jaxmcts.mcts import as_search
from jaxmcts.models.game import GameModel, conform
from jaxmcts.noise import Exploration, Keys
from jaxmcts.result import SearchResult
from jaxmcts.rule import Rule
from jaxmcts.shapes import Array, Bool, Key


def _given_worlds(
    model: GameModel, batch: Batch, worlds: State, count: int | None
) -> tuple[State, int]:
    """Checks the user's worlds, and gives them the leading axes `T W`."""
    worlds = conform(worlds, model.state_type, "worlds")
    shape = Batch.of(worlds, model.state_type, "worlds").shape
    if not shape or shape[:-1] != batch.shape or count not in (None, shape[-1]):
        raise ValueError(
            f"worlds must have the views' batch shape and then num_worlds,"
            f" {(*batch.shape, count or 'num_worlds')}, but have {shape}"
        )
    return batch.flatten(worlds), count_option("the number of worlds", shape[-1])


def _draw_worlds(
    model: GameModel, count: int, views: Any, keys: Key[Array, "T"], given: State | None
) -> tuple[State, Bool[Array, "T W"]]:
    """Worlds to search, and which agree with their view. Samples stand in for rejected ones."""

    def for_each_world(function: Any, *arguments: Any) -> Any:
        return jax.vmap(jax.vmap(function, (None, 0)))(views, *arguments)

    sampled = for_each_world(model.extras.sample_world, _split(keys, count))
    sampled = conform(sampled, model.state_type, "sample_world's result")
    worlds = sampled if given is None else given
    sound = for_each_world(model.extras.is_consistent, worlds).astype(bool)
    return worlds if given is None else where_rows(sound, given, sampled), sound


def _split(keys: Key[Array, "T"], count: int) -> Key[Array, "T W"]:
    return jax.vmap(lambda key: jax.random.split(key, count))(keys)


def belief_search(
    search: Callable[..., Any] | Rule,
    game: Game,
    evaluate: Evaluator,
    views: Any,
    key: Array,
    *,
    num_worlds: int | None = None,
    worlds: State | None = None,
    temperature: ArrayLike = 0.0,
    **options: Any,
) -> SearchResult:
    """Searches several worlds that agree with each view, and merges their roots.

    Within a world every player acts as if that world were known, so the search neither bluffs nor
    values information. All worlds share evaluator calls.

    Args:
        search: `puct`, `rmcts`, `gumbel`, any function with their signature, or a rule for `mcts`.
        game: Rules with `view`, `sample_world` and `is_consistent`.
        evaluate: `leaves -> (logits, value)`.
        views: The movers' `game.view(state, player)`, of any batch shape.
        key: One key, or one a view.
        num_worlds: Worlds searched for each view. May be left out with `worlds`.
        worlds: States to search in place of samples, with the batch shape `[..., num_worlds]`.
        temperature: `action` is drawn from the merged `policy ** (1 / temperature)`. 0 takes the
            highest, then the action that most worlds chose, then the lowest id, but passes over a
            move whose mean return is clearly below another's.
        **options: For `search`. `num_simulations` counts for each world, and an array with the
            views' batch shape gives one number a view.

    Returns:
        A result with the worlds' mean `policy` and `value`, their summed `visit_count`, and
        `q_value` weighed by visits. `tree` has the batch shape `[..., num_worlds]`.

    Raises:
        ValueError: A world contradicts its view. Under `jit` it is left out instead, and `status`
            has `INCONSISTENT_WORLD`. A view with no world left is searched in sampled ones.

    Example:
        >>> game, key = jaxmcts.games.Frontier(size=6), jax.random.key(0)
        >>> view, evaluate = game.view(game.init(key), 0), jaxmcts.uniform_evaluator(game)
        >>> result = jaxmcts.belief_search(jaxmcts.puct, game, evaluate, view, key,
        ...                                num_worlds=4, num_simulations=9, max_actions=16)
        >>> int(result.visit_count.sum())
        32
    """
    model = GameModel(game)
    view = model.extras.view
    if view is None:
        raise TypeError(
            f"belief_search needs view, sample_world and is_consistent, which"
            f" {type(game).__name__} lacks: search a game with nothing hidden directly"
        )
    view_type = jax.eval_shape(view, model.state_type, np.int32(0))
    if len({jax.tree.structure(views), jax.tree.structure(view_type)}) > 1:
        raise TypeError(
            f"views must be results of game.view(state, player), not {type(views).__name__}:"
            " belief_search is never given the true state"
        )
    views = conform(views, view_type, "views")
    batch = Batch.of(views, view_type, "views")
    if num_worlds is not None or worlds is None:
        num_worlds = count_option("num_worlds", num_worlds)
    if worlds is not None:
        worlds, num_worlds = _given_worlds(model, batch, worlds, num_worlds)
    assert num_worlds is not None
    heat = Exploration.of(batch, temperature, 0, None).temperature
    keys = Keys.split(batch.keys(key))

    worlds, sound = run_flat(
        lambda *a: _draw_worlds(model, num_worlds, *a),
        *(batch, batch.flatten(views), keys.noise, worlds),
    )
    if not isinstance(sound, jax.core.Tracer) and not np.all(sound):
        index, world = np.argwhere(~np.asarray(sound))[0]
        raise ValueError(f"world {world} of view {index} is not consistent with that view")

    def for_each_world(option: Any) -> Any:
        if not (isinstance(option, np.ndarray | Array) and option.shape == batch.shape != ()):
            return option
        return option[..., None].repeat(num_worlds, -1)

    options = {name: for_each_world(option) for name, option in options.items()}
    found = as_search(search)(
        game, evaluate, *batch.restore((worlds, _split(keys.leaves, num_worlds))), **options
    )
    roots = batch.flatten(SearchResult._make([*found[:-2], None, None]))
    merged = batch.restore(
        run_flat(merge_worlds, batch, roots, batch.flatten(found.proven), sound, heat, keys.action)
    )
    return merged._replace(tree=found.tree, stats=found.stats)
