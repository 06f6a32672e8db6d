"""Ways to put a node's returns on a fixed scale.

A policy recognises these functions, and `functools.partial` of them, and compiles the same
formula into its selection rule. They can also be called on a tree, or on a batch of trees.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmcts.algorithms.qtransforms import CompletedQ, MinMaxQ, QTransform, SiblingQ
from jaxmcts.batch import Batch
from jaxmcts.checks import check_range
from jaxmcts.muzero.search_tree import Tree, at_nodes, node_of
from jaxmcts.shapes import Array, Float


def _apply(function: Callable[..., Any], tree: Tree, node_index: Any, **options: Any) -> Array:
    def one(tree: Tree, index: Array, transform: QTransform) -> Array:
        return transform(node_of(tree, index))

    batch = Batch(tree.node_visits.shape[:-1])
    transforms = batch.restore(resolve(functools.partial(function, **options), batch))
    return at_nodes(one, tree, node_index, transforms)


def qtransform_by_min_max(
    tree: Tree, node_index: Any, *, min_value: ArrayLike, max_value: ArrayLike
) -> Float[Array, "A"]:
    """`(Q - min_value) / (max_value - min_value)`, and 0 for an action that has no visit."""
    return _apply(qtransform_by_min_max, tree, node_index, min_value=min_value, max_value=max_value)


def qtransform_by_parent_and_siblings(
    tree: Tree, node_index: Any, *, epsilon: ArrayLike = 1e-8
) -> Float[Array, "A"]:
    """Q stretched so that it and the node's value span 0 to 1, and 0 where there is no visit.

    A span below `epsilon` counts as `epsilon`.
    """
    return _apply(qtransform_by_parent_and_siblings, tree, node_index, epsilon=epsilon)


def qtransform_completed_by_mix_value(
    tree: Tree,
    node_index: Any,
    *,
    value_scale: ArrayLike = 0.1,
    maxvisit_init: ArrayLike = 50.0,
    rescale_values: bool = True,
    use_mixed_value: bool = True,
    epsilon: ArrayLike = 1e-8,
) -> Float[Array, "A"]:
    """`(maxvisit_init + most visits) * value_scale * Q` (Danihelka et al., 2022).

    An action that has no visit takes the model's value of the node, blended with the visited
    actions' returns if `use_mixed_value`. With `rescale_values`, Q is first stretched to span
    0 to 1, and a span below `epsilon` counts as `epsilon`.
    """
    return _apply(
        qtransform_completed_by_mix_value,
        tree,
        node_index,
        value_scale=value_scale,
        maxvisit_init=maxvisit_init,
        rescale_values=rescale_values,
        use_mixed_value=use_mixed_value,
        epsilon=epsilon,
    )


_FORMULAS: dict[Callable[..., Any], Callable[..., QTransform]] = {
    qtransform_by_min_max: MinMaxQ,
    qtransform_by_parent_and_siblings: SiblingQ,
    qtransform_completed_by_mix_value: CompletedQ,
}
_SWITCHES = {"rescale_values": "rescale", "use_mixed_value": "mix"}


def _recognize(function: Any) -> Callable[..., Any] | None:
    """One of ours, given itself or its namesake in mctx."""
    name = getattr(function, "__name__", repr(function))
    from_mctx = str(getattr(function, "__module__", "")).startswith("mctx.")
    for known in _FORMULAS:
        if function is known or (from_mctx and name == known.__name__):
            return known
    if not callable(function):
        raise TypeError(f"qtransform must be a function of (tree, node_index), got {name}")
    return None


def resolve(qtransform: Any, batch: Batch) -> QTransform | None:
    """The formula that `qtransform` stands for, with options for each root. None if it is new."""
    options: dict[str, Any] = {}
    while isinstance(qtransform, functools.partial) and not qtransform.args:
        qtransform, options = qtransform.func, qtransform.keywords | options
    if (function := _recognize(qtransform)) is None:
        return None
    try:
        call = inspect.signature(function).bind(None, None, **options)
    except TypeError as error:
        raise TypeError(f"{function.__name__}: {error}; use functools.partial") from None
    call.apply_defaults()
    bounds = [options.get("min_value", 0), options.get("max_value", 1)]
    if not any(isinstance(x, jax.core.Tracer) for x in bounds) and not np.less(*bounds).all():
        raise ValueError(f"min_value must be below max_value, got {bounds[0]} and {bounds[1]}")
    for name in options.keys() & {"value_scale", "maxvisit_init", "epsilon"}:
        check_range(name, options[name])
    fields = {
        _SWITCHES.get(name, name): bool(value) if name in _SWITCHES else batch.option(name, value)
        for name, value in call.kwargs.items()
    }
    return _FORMULAS[function](**fields)
