"""Times `truncate_actions` beside its pure-JAX version and beside a plain `top_k`.

Each time includes one dispatch from Python, which weighs most on the native call in small batches.
"""

import argparse
import functools
import itertools

import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.timing import measure, print_table
from jaxmcts.truncation import truncate_actions, truncate_in_pure_jax, truncation_backend

SIZES = [(4672, 35, 64), (4672, 35, 16), (16384, 2000, 256)]  # Actions, legal, kept.
HEADER = [
    *("Rows", "Actions", "Legal", "Kept", "Mode"),
    *("Native, µs a row", "Pure JAX", "`top_k`", "Speed-up on pure JAX", "Speed-up on `top_k`"),
]


def pure(mask, logits, kept):
    keep = jnp.full(len(mask), -1, jnp.int32)
    return truncate_in_pure_jax(mask, keep, logits, max_actions=kept)


def native(mask, logits, kept):
    return truncate_actions(mask, kept, logits=logits)


def top_k(mask, logits, kept):
    """The usual way to do it in JAX, here without `keep` or any care for NaN and -inf."""
    width = mask.shape[-1]
    best, ids = lax.top_k(jnp.where(mask, 0.0 if logits is None else logits, -jnp.inf), kept)
    ids = jnp.where(best > -jnp.inf, ids, width)
    ids = ids if logits is None else jnp.sort(ids)
    total = mask.sum(-1, dtype=jnp.int32)
    return jnp.where(ids < width, ids, -1), ids < width, total, total > kept


def rows(batches, seconds):
    rng = np.random.default_rng(0)
    for batch, (width, legal, kept) in itertools.product(batches, SIZES):
        mask = jnp.asarray(rng.random((batch, width)).argsort(-1) < legal)
        logits = jnp.asarray(rng.normal(size=(batch, width)), jnp.float32)
        for mode, scores in (("prefix", None), ("by logit", logits)):
            runs = [
                measure(functools.partial(version, kept=kept), mask, scores, at_least=seconds)
                for version in (native, pure, top_k)
            ]
            for run in runs[1:]:
                for ours, theirs in zip(runs[0].output, run.output, strict=True):
                    np.testing.assert_array_equal(ours, theirs)
            times = [run.seconds / batch * 1e6 for run in runs]
            yield batch, width, legal, kept, mode, *times, *(t / times[0] for t in times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, nargs="+", default=[256, 1024], help="rows in a call")
    parser.add_argument("--seconds", type=float, default=0.5, help="time for each measurement")
    args = parser.parse_args()
    if min(args.batch) < 1:
        parser.error("--batch must be at least 1")
    if truncation_backend() != "native":
        parser.error("the native call is not built for this device: see docs/install.md")
    print_table(HEADER, rows(args.batch, args.seconds))


if __name__ == "__main__":
    main()
