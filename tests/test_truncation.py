import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmcts.truncation import truncate_actions, truncate_in_pure_jax, truncation_backend

TESTS = Path(__file__).parent
NAN, INF = np.nan, np.inf


def pure(mask, max_actions, *, logits=None, keep=None):
    keep = np.broadcast_to(np.int32(-1 if keep is None else keep), mask.shape[:-1])
    return jitted_pure(mask, keep, logits, max_actions=max_actions)


jitted_pure = jax.jit(truncate_in_pure_jax, static_argnames="max_actions")


def plain(mask, max_actions, logits=None, keep=None):
    """The specification, in plain Python."""
    ids = np.full((*mask.shape[:-1], max_actions), -1, np.int32)
    for row in np.ndindex(mask.shape[:-1]):
        order = np.flatnonzero(mask[row]).tolist()
        if logits is not None:
            with np.errstate(invalid="ignore"):
                values = logits[row].astype(np.float64)
            tiny = np.finfo(np.float64 if logits.dtype == np.float64 else np.float32).tiny
            values = np.where(np.abs(values) < tiny, 0, values).tolist()
            order.sort(key=lambda a: (1, 0) if values[a] != values[a] else (0, -values[a]))
        chosen = order[:max_actions]
        if keep is not None and keep[row] in order[max_actions:]:
            chosen[-1] = keep[row]
        ids[row][: len(chosen)] = sorted(chosen)
    total = mask.sum(-1, dtype=np.int32)
    return ids, ids >= 0, total, total > max_actions


def assert_same(result, expected):
    for ours, theirs in zip(result, expected, strict=True):
        np.testing.assert_array_equal(np.asarray(ours), np.asarray(theirs), strict=True)


def random_case(seed, batch, width, dtype=np.float32):
    """Rows from empty to full, with logits that are smooth, tied, extreme or any bits at all."""
    rng = np.random.default_rng(seed)
    shape = (*batch, width)
    mask = rng.random(shape) < rng.choice([0, 0.01, 0.1, 0.5, 0.9, 1], (*batch, 1))
    keep = rng.integers(-1, width + 1, batch, np.int32)
    if dtype is None:
        return mask, None, keep
    info, unsigned = jnp.finfo(dtype), f"uint{jnp.finfo(dtype).bits}"
    edges = np.array([0, info.tiny, 1, info.max, INF], dtype).view(unsigned)
    near = np.concatenate([edges, edges + 1, edges + 2, edges[1:] - 1, edges[1:] - 2])
    near = np.concatenate([near, near | (1 << info.bits - 1)])
    kinds = [
        rng.normal(size=shape).astype(dtype).view(unsigned),
        rng.choice(np.array([-1, -0.0, 0, 1], dtype), shape).view(unsigned),
        rng.choice(np.array([NAN, -NAN, -INF], dtype), shape).view(unsigned),
        rng.choice(near, shape),
        rng.integers(0, 2**info.bits, shape, unsigned),
    ]
    return mask, np.choose(rng.integers(0, len(kinds), (*batch, 1)), kinds).view(dtype), keep


@pytest.fixture(params=["cpu", "cuda"])
def native_device(request):
    """Makes a device that has a native handler the default."""
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip(f"no {request.param} device")
    if truncation_backend(request.param) != "native":
        pytest.skip(f"the {request.param} handler is not built")
    with jax.default_device(device):
        yield


CASES = [
    *[
        (batch, width, max_actions, dtype)
        for dtype in (None, np.float32)
        for batch, width, max_actions in [
            ((), 1, 1),
            ((0,), 70, 5),
            ((3, 0), 9, 2),
            ((200,), 7, 1),
            ((60,), 5, 9),
            ((5, 4, 9), 64, 8),
            ((200,), 131, 64),
            ((60,), 4672, 64),
            ((30,), 16385, 256),
        ]
    ],
    *[((400,), 77, 20, dtype) for dtype in (jnp.bfloat16, np.float16, np.float32, np.float64)],
]


@pytest.mark.parametrize(("batch", "width", "max_actions", "dtype"), CASES)
def test_pure_follows_the_specification(batch, width, max_actions, dtype):
    mask, logits, keep = random_case(0, batch, width, dtype)
    with jax.enable_x64(dtype == np.float64):
        result = pure(mask, max_actions, logits=logits, keep=keep)
    assert_same(result, plain(mask, max_actions, logits, keep))


@pytest.mark.usefixtures("native_device")
@pytest.mark.parametrize(("batch", "width", "max_actions", "dtype"), CASES)
def test_native_equals_pure(batch, width, max_actions, dtype):
    for seed in range(1, 9):
        mask, logits, keep = random_case(seed, batch, width, dtype)
        with jax.enable_x64(dtype == np.float64):
            assert_same(
                truncate_actions(mask, max_actions, logits=logits, keep=np.asarray(keep)),
                pure(mask, max_actions, logits=logits, keep=keep),
            )


@pytest.mark.parametrize("truncate", [truncate_actions, pure])
@pytest.mark.parametrize(
    ("logits", "keep", "expected"),
    [
        (None, None, [0, 2, 3]),
        (None, 5, [0, 2, 5]),
        (None, 1, [0, 2, 3]),  # Not legal.
        (None, 2, [0, 2, 3]),  # Not cut.
        ([0, 9, 1, 2, 3, 4], None, [3, 4, 5]),
        ([0, 9, 1, 4, 2, 3], 0, [0, 3, 5]),  # The worst choice goes, not the highest id.
        ([-0.0, 9, -0.0, 0, 0, 0], None, [0, 2, 3]),
        ([NAN, NAN, NAN, -INF, NAN, -INF], None, [0, 3, 5]),
        ([INF, INF, INF, INF, INF, NAN], 5, [0, 2, 5]),
    ],
)
def test_examples(truncate, logits, keep, expected):
    mask = np.array([1, 0, 1, 1, 1, 1], bool)
    logits = None if logits is None else np.array(logits, np.float32)
    result = truncate(mask, 3, logits=logits, keep=keep)
    assert [field.tolist() for field in result] == [expected, [True] * 3, 5, True]


def test_lists_and_integer_logits():
    result = truncate_actions([True, True, True], np.int64(2), logits=[1, -4, 3])
    assert result.action_id.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(max_actions=0), ValueError, "max_actions must be at least 1"),
        (dict(max_actions=2**31), ValueError, "at most"),
        (dict(max_actions=2.0), TypeError, "static integer"),
        (dict(mask=np.ones(4)), TypeError, "boolean"),
        (dict(mask=True), ValueError, "last axis"),
        (dict(mask=np.ones((2, 0), bool)), ValueError, "last axis"),
        (dict(logits=np.ones(5)), ValueError, "mask's shape"),
        (dict(keep=4), ValueError, "from 0 to 3"),
        (dict(keep=-1), ValueError, "from 0 to 3"),
        (dict(keep=1.0), TypeError, "integer"),
        (dict(keep=np.array([1, 2])), ValueError, "one id"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        truncate_actions(**{"mask": np.ones(4, bool), "max_actions": 2, **arguments})


def by_logit(mask, logits, keep):
    return truncate_actions(mask, 4, logits=logits, keep=keep)


def test_vmap_and_scan():
    mask, logits, keep = random_case(0, (3, 5), 70)
    expected = plain(mask, 4, logits, keep)
    assert_same(jax.jit(jax.vmap(jax.vmap(by_logit)))(mask, logits, keep), expected)
    scanned = jax.lax.scan(lambda _, row: (None, by_logit(*row)), None, (mask, logits, keep))[1]
    assert_same(scanned, expected)


def test_vmap_over_one_operand_on_an_inner_axis():
    mask, logits = np.ones(70, bool), random_case(0, (6,), 70)[1]
    result = jax.vmap(by_logit, (None, 1, None))(mask, logits.T, 69)
    assert_same(result, plain(np.ones((6, 70), bool), 4, logits, np.full(6, 69)))


def test_grad_reaches_the_chosen_logits():
    def loss(logits):
        return logits[truncate_actions(np.ones(4, bool), 2, logits=logits).action_id].sum()

    assert jax.grad(loss)(jnp.array([3.0, 1, 0, 2])).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("truncate", [truncate_actions, pure])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_strict_settings(truncate, dtype):
    mask, logits, keep = random_case(0, (20,), 40, dtype)
    with (
        jax.enable_x64(True),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = jax.jit(lambda logits: truncate(mask, 4, logits=logits, keep=keep))(logits)
    assert_same(result, plain(mask, 4, logits, keep))


def check_sharding():
    mask, logits, keep = random_case(0, (8,), 70)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    rows, whole = jax.P("rows"), jax.P()
    assert mesh.size == 2

    def run(function, specs, *operands):
        def typed(*operands):
            result = function(*operands)
            with pytest.raises(TypeError, match="carry"):  # It does vary over the mesh.
                jax.lax.fori_loop(0, 2, lambda *_: result.action_id, np.zeros((4, 4), np.int32))
            return result

        return jax.jit(jax.shard_map(typed, mesh=mesh, in_specs=specs, out_specs=rows))(*operands)

    expected = plain(mask, 4, logits, keep)
    assert_same(run(by_logit, rows, mask, logits, keep), expected)
    in_pure_jax = functools.partial(jitted_pure, max_actions=4)
    assert_same(run(in_pure_jax, rows, mask, keep, logits), expected)
    assert_same(run(jax.vmap(lambda row: truncate_actions(row, 4)), rows, mask), plain(mask, 4))
    assert_same(
        run(lambda mask, logits: by_logit(mask, logits, None), (whole, rows), mask[:4], logits),
        plain(np.tile(mask[:4], (2, 1)), 4, logits),
    )

    with jax.set_mesh(
        jax.sharding.Mesh(mesh.devices, ("rows",), (jax.sharding.AxisType.Explicit,))
    ):
        result = jax.jit(by_logit)(*jax.device_put((mask, logits), rows), 69)
    assert_same(result, plain(mask, 4, logits, np.full(8, 69)))


def test_sharding_on_two_devices():
    code = "import test_truncation; test_truncation.check_sharding()"
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": ""}
    subprocess.run([sys.executable, "-c", code], cwd=TESTS, env=environment, check=True)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "tpu"])
def test_the_program_holds_the_call_where_the_backend_is_native(platform):
    traced = jax.jit(by_logit).trace(*random_case(0, (2,), 70))
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("@jaxmcts_truncate_actions" in program) == (truncation_backend(platform) == "native")
    assert "callback" not in program


def test_export_for_tpu():
    exported = jax.export.export(jax.jit(by_logit), platforms=["tpu"])(*random_case(0, (2,), 70))
    assert "jaxmcts_truncate_actions" not in exported.mlir_module()
    assert [result.shape for result in exported.out_avals] == [(2, 4), (2, 4), (2,), (2,)]


def test_the_default_backend_is_that_of_the_default_device():
    with jax.default_device(jax.devices("cpu")[0]):
        assert truncation_backend() == truncation_backend("CPU")
        assert jax.jit(lambda: truncation_backend() == truncation_backend("cpu"))()
    with pytest.raises(ValueError, match="cuda"):
        truncation_backend("abacus")


@pytest.mark.skipif(not os.environ.get("JAXMCTS_REQUIRE_NATIVE"), reason="only CI requires it")
def test_the_handlers_were_built():
    assert truncation_backend("cpu") == "native"
    if shutil.which("nvcc"):
        assert truncation_backend("cuda") == "native"


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_every_kernel_under_sanitizers(tmp_path):
    """Covers each instruction set, and the CUDA kernel's body on the CPU's threads."""
    flags = "-std=c++20 -O1 -pthread -fsanitize=address,undefined -fno-sanitize-recover=all".split()
    source, program = TESTS / "test_truncation_kernels.cc", tmp_path / "kernels"
    subprocess.run(["c++", *flags, f"-I{TESTS.parent}", source, "-o", program], check=True)
    subprocess.run([program], check=True)
