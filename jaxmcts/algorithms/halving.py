"""The schedule of sequential halving (Karnin et al., 2013), as Gumbel search uses it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmcts.arrays import where_rows
from jaxmcts.rule import Start
from jaxmcts.shapes import Array, Int


class Halving(NamedTuple):
    """The phases of sequential halving. Each sweeps over its candidates, and the last goes on."""

    start: list[Int[Array, ""]]
    """The root's visits when each phase begins."""
    candidates: list[Int[Array, ""]]
    earlier_sweeps: list[Int[Array, ""]]

    @classmethod
    def of(cls, start: Start, count: Int[Array, ""], most: int) -> "Halving":
        """Splits the budget evenly over `log2(count)` phases (Algorithm 2)."""
        count, levels = jnp.clip(count, 1, most), range(most.bit_length())
        phases = jnp.maximum(sum((count > 2**i).astype(jnp.int32) for i in levels), 1)
        budget = start.num_simulations - (start.total_visits == 0).astype(jnp.int32)
        halving, spent, swept = cls([], [], []), jnp.maximum(start.total_visits, 1), 0 * count
        for level in levels:
            candidates = jnp.maximum(count >> level, jnp.minimum(count, 2))
            for column, entry in zip(halving, (spent, candidates, swept)):
                column.append(entry)
            sweeps = jnp.maximum(lax.div(budget, phases * candidates), 1)
            spent, swept = spent + sweeps * candidates, swept + sweeps
        return halving

    def sweep(self, root_visits: Int[Array, ""]) -> Int[Array, ""]:
        """Which sweep is under way. It visits the edges that have had this many visits."""
        now, *later = zip(*self)
        for phase in later:
            now = where_rows(phase[0] <= root_visits, phase, now)
        start, candidates, earlier_sweeps = now
        return earlier_sweeps + lax.div(root_visits - start, candidates)
