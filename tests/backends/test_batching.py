"""Trailing-axis batching and tiling match `jax.vmap` for every kind of operation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special, stats

from rhmc_jax.backends.batching import evaluate_density, map_particles
from rhmc_jax.backends.cpu.interpreter import vmap_trailing_axis
from rhmc_jax.core.density import Density
from rhmc_jax.core.tracing import trace_function
from rhmc_jax.core.trees import Layout

DIM = 12
RNG = np.random.default_rng(0)
DATA, TENSOR = (RNG.normal(size=shape).astype("f") for shape in [(40, DIM), (3, 5, 4)])
GROUPS = RNG.integers(DIM, size=40)


def filter_hidden_markov(x):
    log_transitions = jax.nn.log_softmax(x[:9].reshape(3, 3))

    def update_filter(log_filter, y):
        return special.logsumexp(log_filter[:, None] + log_transitions, 0) + stats.norm.logpdf(
            y, x[9:]
        ), log_filter

    return lax.scan(update_filter, jnp.zeros(3), DATA[:8, 0])[1]


def scan_indirect_carry(x):
    """`second` depends on `x` only through `first`, and `index` does not depend on it."""

    def update_carry(carry, _):
        index, first, second = carry
        return (index + 1, first + x[index], second + first), (second, index)

    return sum(lax.scan(update_carry, (0, 0.0, 0.0), length=5, reverse=True)[1])


@jax.custom_vjp
def double_cotangent(x):
    return x


double_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))

TRAILING_AXIS_CASES = {
    "regression": lambda x: jax.nn.softplus(DATA @ x[::-1]),
    "broadcasts": lambda x: jnp.where(x < DATA, x[0] ** 2, jnp.clip(x[None], DATA[:, :1], 1)),
    "powers": lambda x: (1 + x**2) ** x[0] + 2.0**x + x % 0.7,
    "slices": lambda x: jnp.pad(x[1::3], (2, 1), constant_values=2.0)[:5] * jnp.split(x, [5])[0],
    "concatenation": lambda x: jnp.stack([jnp.concatenate([x[:5], DATA[0, :7]]), DATA[1]], axis=1),
    "axes": lambda x: x.reshape(2, 3, 2).transpose(2, 0, 1).max(1).min(0) * x[:3],
    "sums": lambda x: (DATA * x).sum(0) + (DATA * x).sum() + (DATA * x).sum(1)[:DIM],
    "gathers": lambda x: x[GROUPS] * x.reshape(4, 3)[GROUPS % 4, GROUPS % 3],
    "scatters": lambda x: jnp.ones(DIM).at[GROUPS].add(DATA @ x).at[np.array([3, 1])].set(x[:2]),
    "scan": filter_hidden_markov,
    "indirect carry": scan_indirect_carry,
}
OTHER_CASES = {
    "products": lambda x: jnp.einsum("bij,bkj->bik", x.reshape(3, 1, 4), TENSOR) * (x @ DATA[0]),
    "batched operands": lambda x: x.reshape(3, 4) @ x.reshape(4, 3),
    "batched indices": lambda x: x[jnp.argmax(x)] * x.at[jnp.argsort(x)[:2]].add(x[:2]),
    "batched offset": lambda x: lax.dynamic_slice_in_dim(x, jnp.argmax(x), 2),
    "batched padding": lambda x: lax.pad(x, x[0], [(1, -2, 1)]),
    "reordering reshape": lambda x: lax.reshape(x.reshape(3, 4), (DIM,), (1, 0)) * DATA[0],
    "solve": lambda x: jnp.linalg.solve(jnp.outer(x, x) + jnp.eye(DIM), DATA[0]),
    "branches": lambda x: lax.cond(x[0] > 0, jnp.cumsum, jnp.sort, x),
    "fft": lambda x: jnp.abs(jnp.fft.rfft(x)),
    "custom derivative": lambda x: double_cotangent(x) * jax.checkpoint(jnp.sin)(x),
    "counts": lambda x: jnp.sum(x < DATA) * x / 100,
    "half precision": lambda x: (DATA * x).astype(jnp.bfloat16).max(0).astype("f"),
    "random data": lambda x: x * jax.random.normal(jax.random.key(0), (DIM,)),
    "empty": lambda x: (DATA[:, :0] * x[0]).sum(0).sum() + x[:0].sum() + x,
    "constant": lambda x: jnp.ones(()),
}
CASES = TRAILING_AXIS_CASES | OTHER_CASES


def build_value_and_gradient(name):
    return jax.value_and_grad(lambda x: jnp.sum(jnp.sin(CASES[name](x))))


def map_with_vmap(function, positions):
    return jax.vmap(function, 1, -1)(positions)


def map_in_tiles(function, positions):
    traced, _ = trace_function(function, positions[:, 0])
    return map_particles(traced, positions)


def draw_positions(count):
    return np.random.default_rng(count).normal(size=(DIM, count)).astype("f") / 2


def assert_matches_vmap(apply_mapper):
    expected, actual = (
        jax.jit(apply_mapper, static_argnums=0)(mapper)
        for mapper in (map_with_vmap, vmap_trailing_axis)
    )
    for a, b in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(b, a, rtol=1e-3, atol=2e-4 * np.abs(a).max())


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_vmap(name):
    # With DIM particles, transposed axes give wrong values instead of a shape error.
    assert_matches_vmap(
        lambda mapper: [mapper(build_value_and_gradient(name), draw_positions(n)) for n in (DIM, 1)]
    )


@pytest.mark.parametrize("name", TRAILING_AXIS_CASES)
def test_common_operations_keep_the_batch_axis_last(name):
    def format_jaxpr(mapper):
        return str(
            jax.make_jaxpr(lambda x: mapper(build_value_and_gradient(name), x))(draw_positions(77))
        )

    assert "77," in format_jaxpr(map_with_vmap)
    assert "77," not in format_jaxpr(vmap_trailing_axis)


@pytest.mark.parametrize("name", ["regression", "gathers", "scan"])
def test_nested_grad_and_vmap_match_vmap(name):
    def differentiate_batch(mapper):
        def compute_total(x):
            return jnp.sum(mapper(build_value_and_gradient(name), x)[1] * x)

        return jax.vmap(jax.grad(compute_total))(np.stack([draw_positions(5), -draw_positions(5)]))

    assert_matches_vmap(differentiate_batch)


def test_custom_jvp_is_preserved():
    round_straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    round_straight_through.defjvps(lambda tangent, *_: tangent)
    gradient = jax.grad(lambda x: vmap_trailing_axis(round_straight_through, x).sum())(
        draw_positions(5)
    )
    np.testing.assert_array_equal(gradient, 1)


@pytest.mark.parametrize("term_count", [1000, 100_000])
def test_long_sums_have_rounding_error_below_two_epsilons(term_count):
    """The negative control is sequential summation."""
    y, x = (
        np.random.default_rng(0).uniform(1, 2, term_count).astype("f"),
        np.abs(draw_positions(64)[:1]) + 1,
    )
    exact = (y[:, None] * x).sum(0, dtype=float)
    actual = jax.jit(lambda x, y: map_in_tiles(lambda v: jnp.sum(y * v[0]), x))(x, y)
    assert np.std(actual / exact) < 2 * np.finfo("f").eps
    assert np.std((y[:, None] * x).cumsum(0)[-1] / exact) > 2 * np.finfo("f").eps


def test_mutable_arrays_are_supported():
    def double_first_entry(x):
        values = jax.new_ref(jnp.zeros(DIM))
        values[0] = 2 * x[0]
        return jax.freeze(values).sum()

    np.testing.assert_allclose(
        map_in_tiles(double_first_entry, draw_positions(5)), 2 * draw_positions(5)[0]
    )


def test_density_evaluates_inside_shard_map_on_one_device():
    def evaluate_gradient(x):
        density = Density.trace(lambda x: -jnp.sum(x**2) / 2, Layout.infer(np.zeros(DIM, "f")), ())
        return evaluate_density(density, x).gradient

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "d"), jax.P(None, "d")
    gradient = jax.shard_map(evaluate_gradient, mesh=mesh, in_specs=spec, out_specs=spec)
    np.testing.assert_allclose(gradient(draw_positions(5)), -draw_positions(5))


def test_tiling_preserves_values_and_derivatives():
    rng = np.random.default_rng(0)
    design, x = (rng.normal(size=shape).astype("f") for shape in [(20_000, 3), (3, 203)])

    def compute_total(mapper, scale):
        values, gradients = mapper(
            jax.value_and_grad(lambda v: jnp.cos(scale * design @ v).mean()), x
        )
        return jnp.sum(values * np.arange(203)) + jnp.sum(gradients * x)

    results = [
        jax.jit(jax.value_and_grad(compute_total, 1), static_argnums=0)(m, 0.5)
        for m in (map_in_tiles, map_with_vmap)
    ]
    assert "scan" in str(jax.make_jaxpr(compute_total, static_argnums=0)(map_in_tiles, 0.5))
    np.testing.assert_allclose(*results, rtol=1e-4)
