"""The policies. Their leading arguments are the same, and `muzero_policy` describes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxmcts import tree as trees
from jaxmcts.algorithms.gumbel import GumbelRule
from jaxmcts.algorithms.muzero import AfterstateRule, MuZeroRule
from jaxmcts.algorithms.posterior import Weighing, regularized_posterior
from jaxmcts.algorithms.qtransforms import QTransform
from jaxmcts.algorithms.rmcts import allocator_for
from jaxmcts.batch import Batch, run_flat
from jaxmcts.checks import check_range, chunk_option, count_option
from jaxmcts.engine.recursion import recurse
from jaxmcts.engine.selection import Selector
from jaxmcts.engine.simulation import simulate, simulate_in
from jaxmcts.hashing import seeds_of
from jaxmcts.models.learned import Model, StagedModel, Step, StochasticModel, read_roots
from jaxmcts.muzero import action_selection
from jaxmcts.muzero.interface import (
    GumbelMuZeroExtraData,
    LoopFn,
    PolicyOutput,
    RecurrentFn,
    RootFnOutput,
)
from jaxmcts.muzero.one_node import Selection, TreeData
from jaxmcts.muzero.qtransforms import (
    qtransform_by_parent_and_siblings,
    qtransform_completed_by_mix_value,
    resolve,
)
from jaxmcts.muzero.search_tree import Tree, at_nodes, from_engine, logits_of, without_outcomes
from jaxmcts.muzero.searching import grow_by_functions
from jaxmcts.noise import Exploration, Keys, gumbel_noise, noisy_prior
from jaxmcts.result import draw_edge, visit_shares
from jaxmcts.rule import decided, started
from jaxmcts.shapes import Array, Float, Int


class _Request(NamedTuple):
    """The leading arguments, checked."""

    batch: Batch
    roots: Step
    keys: Keys
    model: Model
    simulations: int
    max_depth: int | None
    loop_fn: LoopFn

    @classmethod
    def of(
        cls,
        params: Any,
        rng_key: Array,
        root: RootFnOutput,
        recurrent_fn: RecurrentFn,
        num_simulations: int,
        invalid_actions: Any,
        max_depth: int | None,
        loop_fn: LoopFn,
    ) -> "_Request":
        simulations = count_option("num_simulations", num_simulations, 0)
        if max_depth is not None:
            max_depth = count_option("max_depth", max_depth)
        batch, roots = read_roots(root, invalid_actions)
        keys = Keys.split(batch.keys(rng_key))
        model = Model.of(params, recurrent_fn, roots, rng_key)
        return cls(batch, roots, keys, model, simulations, max_depth, loop_fn)

    def run(self, search: Callable[..., PolicyOutput], *options: Any) -> PolicyOutput:
        """`search(roots, keys, *options)`. A loop of the user's own may not stand inside `jit`."""
        if self.loop_fn is not lax.fori_loop and self.batch.size:
            return search(self.roots, self.keys, *options)
        return run_flat(search, self.batch, self.roots, self.keys, *options)

    def grow(self, roots: Step, rule: Any, keys: Keys) -> tuple[trees.Tree, Any]:
        """The trees that a rule grows, and the rule as it was started."""
        tree, count = roots.as_roots(self.simulations + 1), self.simulations
        rule = started(rule, tree, roots.prior >= 0, jnp.full_like(tree.size, count), keys.noise)
        selector = Selector(
            rule,
            seeds_of(keys.leaves),
            max_depth=self.max_depth,
            renews_leaves=self.max_depth is not None,
        )
        expand = functools.partial(self.model.expand, keys.leaves[0])
        if count == 0:
            return tree, rule
        if self.loop_fn is not lax.fori_loop:
            return simulate_in(self.loop_fn, tree, selector, expand, keys.leaves, count), rule
        return simulate(tree, selector, expand, keys.leaves, count, used=1)[0], rule

    def grow_by_functions(
        self, roots: Step, keys: Keys, selection: Selection, data: TreeData
    ) -> Tree:
        """The trees of a search with a Q-transform of the user's own."""
        roots, limits = roots._replace(logits=logits_of(roots.prior)), self[-3:]
        return grow_by_functions(self.model, roots, selection, data, keys.leaves[0], *limits)


def _output(tree: Tree, action: Int[Array, "B"], weights: Float[Array, "B A"]) -> PolicyOutput:
    legal = ~tree.root_invalid_actions
    return PolicyOutput(
        action=jnp.where(legal.any(-1), action, -1),
        action_weights=jnp.where(legal, weights, 0),
        search_tree=without_outcomes(tree),
    )


def _with_noise(roots: Step, keys: Keys, exploration: Exploration) -> Step:
    noise = exploration.noise(keys.noise, roots.prior >= 0)
    return roots._replace(prior=noisy_prior(roots.prior, noise))


def _by_visits(
    request: _Request, qtransform: Any, pb_c_init: Any, pb_c_base: Any, exploration: Exploration
) -> PolicyOutput:
    """Searches by MuZero's rule, and draws an action from the visit shares."""
    check_range("pb_c_init", pb_c_init)
    check_range("pb_c_base", pb_c_base, positive=True)
    batch, model = request.batch, request.model
    constants = dict(pb_c_init=pb_c_init, pb_c_base=pb_c_base)
    constants = {name: batch.option(name, value) for name, value in constants.items()}

    def search(
        roots: Step, keys: Keys, transform: Any, constants: Any, exploration: Exploration
    ) -> PolicyOutput:
        roots = _with_noise(roots, keys, exploration)
        prior, rule = roots.prior, MuZeroRule(transform, **constants)
        select: Any = action_selection.muzero_action_selection
        if isinstance(model, StochasticModel):
            roots = model.widen(roots, keys.leaves[0])
            rule = AfterstateRule(rule, model.num_actions)  # type: ignore[assignment]
            select = action_selection.afterstate_action_selection
        if transform is not None:
            tree = from_engine(request.grow(roots, rule, keys)[0], prior < 0, None)
        else:
            select = functools.partial(select, qtransform=qtransform)
            selection = Selection(functools.partial(select, depth=0), select)
            data = TreeData(prior < 0, None, constants)
            tree = request.grow_by_functions(roots, keys, selection, data)
        weights = visit_shares(tree.children_visits[:, 0, : model.num_actions], prior)
        action = draw_edge(weights, prior, exploration.temperature, keys.action)
        return _output(tree, action, weights)

    return request.run(search, resolve(qtransform, batch), constants, exploration)


def muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: ArrayLike | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = lax.fori_loop,
    *,
    qtransform: Callable[..., Array] = qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
) -> PolicyOutput[None]:
    """Searches as in MuZero (Schrittwieser et al., 2020).

    Each simulation follows the highest `qtransform(Q) + c * prior * sqrt(N) / (1 + n)`, where
    `c = pb_c_init + log((N + pb_c_base + 1) / pb_c_base)`. Options that are real numbers may be
    traced, and may be given one a root.

    Args:
        params: Passed to `recurrent_fn`.
        rng_key: One key, or one a root.
        root: The prior, value and embedding of `B` positions.
        recurrent_fn: `(params, key, action, embedding) -> (RecurrentFnOutput, embedding)`.
        num_simulations: Model steps a root. The root's own evaluation is not one of them.
        invalid_actions: `[B, A]`, non-zero where an action may not be taken at the root.
        max_depth: The most edges between the root and a leaf. None is no limit.
        loop_fn: Runs the simulations, as `jax.lax.fori_loop` does.
        qtransform: `(tree, node_index) -> [A]` for one tree, such as this module's three.
        dirichlet_fraction: The share of noise in the root's prior.
        dirichlet_alpha: The noise's concentration.
        pb_c_init: See `c` above.
        pb_c_base: See `c` above.
        temperature: `action` is drawn from `visits ** (1 / temperature)`. 0 takes the most
            visits, then the highest prior, then the lowest id.

    Returns:
        An output whose `action_weights` are the visit shares.

    Example:
        >>> import jaxmcts.muzero as mctx
        >>> logits, value = jnp.zeros((1, 3)), jnp.zeros(1)
        >>> def model(params, key, action, embedding):  # Action 2 pays 1, and all end the episode.
        ...     paid = jnp.float32(action == 2)
        ...     return mctx.RecurrentFnOutput(
        ...         reward=paid, discount=value, prior_logits=logits, value=value), embedding
        >>> root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=value)
        >>> mctx.muzero_policy(None, jax.random.key(0), root, model, 32, temperature=0).action
        Array([2], dtype=int32)
    """
    request = _Request.of(
        params, rng_key, root, recurrent_fn, num_simulations, invalid_actions, max_depth, loop_fn
    )
    exploration = Exploration.of(request.batch, temperature, dirichlet_fraction, dirichlet_alpha)
    return _by_visits(request, qtransform, pb_c_init, pb_c_base, exploration)


def stochastic_muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    decision_recurrent_fn: RecurrentFn,
    chance_recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: ArrayLike | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = lax.fori_loop,
    *,
    qtransform: Callable[..., Array] = qtransform_by_parent_and_siblings,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    pb_c_init: ArrayLike = 1.25,
    pb_c_base: ArrayLike = 19652,
    temperature: ArrayLike = 1.0,
) -> PolicyOutput[None]:
    """Searches as in Stochastic MuZero (Antonoglou et al., 2022).

    `decision_recurrent_fn(params, key, action, embedding)` returns a `DecisionRecurrentFnOutput`
    and an afterstate's embedding. `chance_recurrent_fn(params, key, outcome, afterstate)` returns
    a `ChanceRecurrentFnOutput` and a state's embedding. Each of these steps costs a simulation and
    a level of depth. An afterstate follows its highest `probability / (1 + n)`. The other
    arguments and the result are those of `muzero_policy`.
    """
    leading = params, rng_key, root, decision_recurrent_fn, num_simulations
    request = _Request.of(*leading, invalid_actions, max_depth, loop_fn)
    model = StochasticModel(**vars(request.model), chance_recurrent_fn=chance_recurrent_fn)
    exploration = Exploration.of(request.batch, temperature, dirichlet_fraction, dirichlet_alpha)
    return _by_visits(request._replace(model=model), qtransform, pb_c_init, pb_c_base, exploration)


def gumbel_muzero_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: ArrayLike | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = lax.fori_loop,
    *,
    qtransform: Callable[..., Array] = qtransform_completed_by_mix_value,
    max_num_considered_actions: int = 16,
    gumbel_scale: ArrayLike = 1.0,
) -> PolicyOutput[GumbelMuZeroExtraData]:
    """Searches as in Full Gumbel MuZero (Danihelka et al., 2022).

    Up to `max_num_considered_actions` are sampled from the root's prior, with Gumbel noise times
    `gumbel_scale`, and halved in phases. `action` is the one that remains, and `action_weights`
    are `softmax(logits + qtransform(Q))`. The other arguments are those of `muzero_policy`.
    """
    request = _Request.of(
        params, rng_key, root, recurrent_fn, num_simulations, invalid_actions, max_depth, loop_fn
    )
    considered = count_option("max_num_considered_actions", max_num_considered_actions)
    check_range("gumbel_scale", gumbel_scale)

    def decide(tree: Tree, root: Array) -> tuple[Array, Array]:
        halving = request.simulations, considered, qtransform
        rule, node = action_selection.halving_rule(tree, root, *halving)
        return rule.decide(node)

    def search(roots: Step, keys: Keys, scale: Array, transform: QTransform | None) -> PolicyOutput:
        noise = scale[:, None] * gumbel_noise(keys.noise, roots.prior >= 0)
        invalid, extra = roots.prior < 0, GumbelMuZeroExtraData(root_gumbel=noise)
        if transform is not None:
            nodes, rule = request.grow(roots, GumbelRule(transform, noise, considered), keys)
            decision = decided(rule, nodes, seeds_of(keys.action))
            return _output(from_engine(nodes, invalid, extra), *decision)
        at_root = functools.partial(
            action_selection.gumbel_muzero_root_action_selection,
            num_simulations=request.simulations,
            max_num_considered_actions=considered,
            qtransform=qtransform,
        )
        below = functools.partial(
            action_selection.gumbel_muzero_interior_action_selection, qtransform=qtransform
        )
        data = TreeData(invalid, extra, {})
        tree = request.grow_by_functions(roots, keys, Selection(at_root, below), data)
        return _output(tree, *at_nodes(decide, tree, Tree.ROOT_INDEX))

    scale = request.batch.option("gumbel_scale", gumbel_scale)
    return request.run(search, scale, resolve(qtransform, request.batch))


def rmcts_policy(
    params: Any,
    rng_key: Array,
    root: RootFnOutput,
    recurrent_fn: RecurrentFn,
    num_simulations: int,
    invalid_actions: ArrayLike | None = None,
    max_depth: int | None = None,
    loop_fn: LoopFn = lax.fori_loop,
    *,
    c_puct: ArrayLike = 1.25,
    rounds: int = 1,
    dirichlet_fraction: ArrayLike = 0.25,
    dirichlet_alpha: ArrayLike = 0.3,
    temperature: ArrayLike = 1.0,
    chunk_sizes: Sequence[int] | None = None,
) -> PolicyOutput[None]:
    """Searches by RMCTS (Frankston and Howard, arXiv 2601.01301), as `jaxmcts.rmcts` does.

    `action_weights` are the root's posterior, with `lam = c_puct / sqrt(visits)` on returns that
    each node stretches to span 0 to 1, so values may have any scale. Nothing is expanded below a
    discount of 0. `rounds` and `chunk_sizes` are those of `jaxmcts.rmcts`, `loop_fn` is unused,
    and the other arguments are those of `muzero_policy`.

    `recurrent_fn` is called on chunks of nodes from all trees, so its batch size is not `B`.
    Whatever it needs to know of a root must be in the embedding.
    """
    leading = params, rng_key, root, recurrent_fn, num_simulations
    request = _Request.of(*leading, invalid_actions, max_depth, lax.fori_loop)
    check_range("c_puct", c_puct)
    capacity, chunk_sizes = request.simulations + 1, chunk_option(chunk_sizes)
    rounds = min(count_option("rounds", rounds), capacity)
    model = StagedModel(request.model, request.max_depth)

    def search(roots: Step, keys: Keys, c_puct: Array, exploration: Exploration) -> PolicyOutput:
        roots = _with_noise(roots, keys, exploration)
        allocator = allocator_for(Weighing(c_puct, regularized_posterior, "span"), rounds)
        stages = model.init_tree(roots, capacity), model.step, model.evaluate
        tree, weights, _ = recurse(*stages, allocator, keys.leaves, chunk_sizes=chunk_sizes)
        action = draw_edge(weights, roots.prior, exploration.temperature, keys.action)
        return _output(from_engine(model.restore(tree), roots.prior < 0, None), action, weights)

    exploration = Exploration.of(request.batch, temperature, dirichlet_fraction, dirichlet_alpha)
    return request.run(search, request.batch.option("c_puct", c_puct), exploration)
