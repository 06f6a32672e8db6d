"""Cuts a wide legality mask down to a short list of action ids."""

import functools
import operator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmcts import native
from jaxmcts.platforms import Platform, for_platform
from jaxmcts.shapes import Array, Bool, Float, Int, UInt

_MAX_SIZE = 2**31 - 64  # Ids are int32, and a mask is read in whole words.
_LOGIT_DTYPES = (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)


class Truncation(NamedTuple):
    """The actions that `truncate_actions` kept. `K` is `max_actions`."""

    action_id: Int[Array, "... K"]  # Ascending, then padded with -1.
    action_mask: Bool[Array, "... K"]  # False on the padding.
    total_legal_action_count: Int[Array, "..."]  # Before the cut.
    action_truncated: Bool[Array, "..."]  # Whether a legal action was cut.


def truncate_actions(
    mask: Bool[Array, "... A"],
    max_actions: int,
    *,
    logits: Float[Array, "... A"] | None = None,
    keep: int | Int[Array, "..."] | None = None,
) -> Truncation:
    """Lists at most `max_actions` legal action ids for each row of `mask`.

    This is a native XLA call where `truncation_backend` says so, and pure JAX with the same
    results elsewhere. No gradient flows through it.

    Args:
        mask: True where an action is legal. Every leading axis is a batch axis.
        max_actions: The static length of each list. It may exceed `A`.
        logits: With them the highest logits are kept, and without them the lowest ids. Ties go to
            the lower id, NaN ranks last, and a number too small to be a normal float counts as 0.
        keep: An action id that replaces the last choice when it is legal and would be cut. An
            array gives an id for each row, and there an id out of range keeps nothing.

    Raises:
        TypeError: `mask` is not boolean, or `max_actions` or `keep` is not an integer.
        ValueError: `max_actions` or `keep` is out of range, or the shapes do not agree.
    """
    mask = jnp.asarray(mask)
    if mask.dtype != jnp.bool_:
        raise TypeError(f"mask must be boolean, got {mask.dtype}")
    if mask.ndim == 0 or not 1 <= mask.shape[-1] <= _MAX_SIZE:
        raise ValueError(f"mask's last axis must hold 1 to {_MAX_SIZE} actions, got {mask.shape}")
    if not isinstance(max_actions, int | np.integer):
        raise TypeError(f"max_actions must be a static integer, got {max_actions!r}")
    if not 1 <= max_actions <= _MAX_SIZE:
        raise ValueError(f"max_actions must be at least 1, at most {_MAX_SIZE}, got {max_actions}")

    if logits is not None:
        logits = jnp.asarray(logits)
        if logits.shape != mask.shape:
            raise ValueError(f"logits must have the mask's shape {mask.shape}, got {logits.shape}")
        if logits.dtype not in _LOGIT_DTYPES:
            logits = logits.astype(jnp.float32)

    if isinstance(keep, int | np.integer) and not 0 <= keep < mask.shape[-1]:
        raise ValueError(f"keep must be an action id from 0 to {mask.shape[-1] - 1}, got {keep}")
    keep = jnp.asarray(-1 if keep is None else keep)
    if not jnp.issubdtype(keep.dtype, jnp.integer):
        raise TypeError(f"keep must be an integer action id, got {keep.dtype}")
    if keep.shape not in ((), mask.shape[:-1]):
        raise ValueError(f"keep must be one id or have shape {mask.shape[:-1]}, got {keep.shape}")
    return _truncate(mask, keep, logits, operator.index(max_actions))


def truncation_backend(platform: str | None = None) -> Literal["native", "pure"]:
    """Says which implementation `truncate_actions` runs.

    Args:
        platform: "cpu", "cuda", "rocm" or "tpu". By default, that of JAX's default device.
    """
    built = native.platforms()
    if platform is None:
        branches = dict.fromkeys(built, lambda: True)
        with jax.ensure_compile_time_eval():
            is_native = bool(lax.platform_dependent(**branches, default=lambda: False))
    elif platform.lower() in ("cpu", "cuda", "rocm", "tpu"):
        is_native = platform.lower() in built
    else:
        raise ValueError(f"platform must be cpu, cuda, rocm or tpu, got {platform!r}")
    return "native" if is_native else "pure"


@functools.partial(jax.jit, static_argnums=3)
def _truncate(mask: Array, keep: Array, logits: Array | None, max_actions: int) -> Truncation:
    keep = jnp.zeros_like(mask[..., 0], jnp.int32) + keep.astype(jnp.int32)  # Sharded as the mask.
    operands = (mask, keep) if logits is None else (mask, keep, lax.stop_gradient(logits))
    pure = functools.partial(truncate_in_pure_jax, max_actions=max_actions)

    def call_native(*operands: Array) -> Truncation:
        # Unlike bare shapes, these carry the axes over which a result varies inside shard_map.
        results = jax.eval_shape(pure, *operands)
        call = jax.ffi.ffi_call(native.TARGET, results, vmap_method="broadcast_all")
        return Truncation(*call(*operands))

    branches = dict.fromkeys(native.platforms(), call_native)
    return lax.platform_dependent(*operands, **branches, default=pure)


def truncate_in_pure_jax(
    mask: Bool[Array, "... A"],
    keep: Int[Array, "..."],
    logits: Float[Array, "... A"] | None = None,
    *,
    max_actions: int,
) -> Truncation:
    """`truncate_actions` without the native call or the checks. `keep` is -1 for none."""
    batch, width = mask.shape[:-1], mask.shape[-1]
    mask, keep = mask.reshape(-1, width), keep.reshape(-1)
    ids, total = jax.vmap(lambda row: _lowest_ids(row, max_actions))(mask)
    truncated = total > max_actions
    if max_actions < width and logits is None:
        ids = jax.vmap(_keep_last)(mask, keep, ids, truncated)
    elif max_actions < width and logits is not None:
        by_logit = jax.vmap(functools.partial(_highest_logits, count=max_actions))
        logits = logits.reshape(-1, width)
        # Inside shard_map, both branches must vary over the axes of every operand.
        lowest = ids + sum(jnp.zeros_like(x, jnp.int32, shape=()) for x in (keep, logits))

        def ranked() -> Array:
            return jnp.where(truncated[:, None], by_logit(mask, keep, logits), lowest)

        def choose(platform: Platform) -> Array:  # A branch would make a GPU wait for the host.
            on_cpu = platform is Platform.CPU
            return lax.cond(truncated.any(), ranked, lambda: lowest) if on_cpu else ranked()

        ids = for_platform(choose)
    ids = ids.reshape(*batch, max_actions)
    return Truncation(ids, ids >= 0, total.reshape(batch), truncated.reshape(batch))


def pack_mask(mask: Bool[Array, "A"]) -> UInt[Array, "W"]:
    """The mask as 32-bit words, with action `a` at bit `a % 32` of word `a // 32`."""
    flags = jnp.pad(mask, (0, -len(mask) % 32)).astype(jnp.uint8)
    fours = lax.bitcast_convert_type(flags.reshape(-1, 8, 4), jnp.uint32)
    nibbles = (fours * 0x01020408) >> 24  # Gathers each byte's low bit at the top.
    return (nibbles << np.arange(0, 32, 4, dtype=np.uint32)[None]).sum(-1, dtype=jnp.uint32)


def _lowest_ids(mask: Bool[Array, "A"], count: int) -> tuple[Int[Array, "K"], Int[Array, ""]]:
    """The first `count` legal ids, padded with -1, and the number of legal actions.

    Only packing touches every action, which makes this several times faster than `top_k`.
    """
    words = pack_mask(mask)
    sizes = lax.population_count(words).astype(jnp.int32)
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    places = jnp.arange(count, dtype=jnp.int32)
    # A place lies in the word after those that end at or before it.
    ending = jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop")
    index = jnp.cumsum(ending, dtype=jnp.int32)
    word = words.at[index].get(mode="clip")
    skipped = (places - (ends - sizes).at[index].get(mode="clip")).astype(jnp.uint32)
    bit = jnp.zeros_like(word)
    for step in (16, 8, 4, 2, 1):  # The highest bit with at most `skipped` set bits below it.
        below = lax.population_count(word << (32 - bit - step))
        bit = jnp.where(below <= skipped, bit + step, bit)
    return jnp.where(places < ends[-1], 32 * index + bit.astype(jnp.int32), -1), ends[-1]


def _keep_last(
    mask: Bool[Array, "A"], keep: Int[Array, ""], ids: Int[Array, "K"], truncated: Bool[Array, ""]
) -> Int[Array, "K"]:
    """Puts `keep` in the last place of a prefix that cut it."""
    cut = truncated & (keep > ids[-1]) & mask.at[keep].get(mode="fill", fill_value=False)
    return ids.at[-1].set(jnp.where(cut, keep, ids[-1]))


def _highest_logits(
    mask: Bool[Array, "A"], keep: Int[Array, ""], logits: Float[Array, "A"], count: int
) -> Int[Array, "K"]:
    """The ascending ids of the best `count` actions, in a row that has that many."""
    # `top_k` is fast only on floats. Moving every logit two representable steps towards zero keeps
    # their order, and frees the outermost floats for `keep`, NaN and illegal actions.
    logits = logits if logits.dtype == jnp.float64 else logits.astype(jnp.float32)
    info = jnp.finfo(logits.dtype)
    bits = lax.bitcast_convert_type(logits, np.dtype(f"int{info.bits}"))
    score = lax.bitcast_convert_type(bits - 2, logits.dtype)
    score = jnp.where(jnp.abs(logits) < info.tiny, 0, score)
    score = jnp.where(jnp.isnan(logits), info.min, score)
    score = jnp.where(jnp.arange(len(mask), dtype=jnp.int32) == keep, jnp.inf, score)
    return jnp.sort(lax.top_k(jnp.where(mask, score, -jnp.inf), count)[1])
