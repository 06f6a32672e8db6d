"""What an evaluator is given."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmcts.shapes import Array, Bool, Float, Int, Key


class Leaves(NamedTuple):
    """Positions to evaluate. Padding rows hold valid positions too.

    `K` is `max_actions` under `truncate="prefix"`. Otherwise it is `A`, and row `a` is action `a`.
    """

    state: Any
    """The game's states."""
    observation: Any
    """What each mover sees."""
    to_play: Int[Array, "L"]
    """The movers."""
    action_id: Int[Array, "L K"]
    """Each row's action, ascending. Truncated lists are padded with -1."""
    action_mask: Bool[Array, "L K"]
    """Which rows hold a legal action."""
    legal_action_count: Int[Array, "L"]
    """How many rows do."""
    total_legal_action_count: Int[Array, "L"]
    """How many actions are legal, before truncation."""
    action_truncated: Bool[Array, "L"]
    """Whether a legal action was cut from the rows."""
    action_features: Any
    """The game's features of each row's action, zero on rows that are not legal; or None."""
    key: Key[Array, "L"]
    """A random key for each leaf."""


Evaluator = Callable[[Leaves], tuple[Float[Array, "L K"], Float[Array, "L *P"]]]
"""`evaluate(leaves) -> (logits, value)`: unmasked logits, and the return still to come."""
