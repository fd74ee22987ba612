import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper_support import KEY, draw_normals, normal_logdensity, record_compilations

import rhmc_jax as rhmc
from rhmc_jax import frames, integrators, times

DEFAULTS = {
    "key": KEY,
    "logdensity": normal_logdensity,
    "particles": draw_normals(16, 2),
    "times": times.Triangular(2.0),
    "num_iterations": 4,
    "step_size": 0.3,
}


def run_with_defaults(**changes):
    return rhmc.run(**DEFAULTS | changes)


def test_new_numeric_arguments_do_not_recompile():
    other_key = jax.random.key(1)
    with record_compilations() as first:
        run_with_defaults(particles=draw_normals(7, 2), args=(draw_normals(2),))
    with record_compilations() as later:
        changes = {"times": times.Triangular(3), "step_size": np.float64(0.1), "persistence": 0.5}
        changes |= {"key": other_key, "num_iterations": 9, "adjust": False}
        run_with_defaults(
            particles=draw_normals(7, 2, seed=1), args=(draw_normals(2, seed=1),), **changes
        )
    assert (len(first), len(later)) == (1, 0)


def test_gradient_count_equals_the_number_of_evaluations():
    calls = []

    def counting_logdensity(x):
        jax.debug.callback(lambda: calls.append(1))
        return normal_logdensity(x)

    output = run_with_defaults(
        logdensity=counting_logdensity, step_size=0.05, integrator=integrators.two_stage
    )
    jax.effects_barrier()
    assert len(calls) == output.gradients >= output.needed_gradients.max()


def test_pytrees_keep_their_structure_and_types_under_strict_promotion():
    def logdensity(x):
        return normal_logdensity(x["a"].astype(float)) + normal_logdensity(x["b"][0])

    particles = {"a": draw_normals(3, 2, 2), "b": [np.float64(draw_normals(3))]}
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        output = run_with_defaults(
            key=jax.random.PRNGKey(0), logdensity=logdensity, particles=particles, record=True
        )
    assert jax.tree.map(jnp.result_type, output.particles) == {"a": np.float32, "b": [np.float64]}
    assert jax.tree.map(np.shape, output.records) == {"a": (3, 4, 2, 2), "b": [(3, 4)]}


@pytest.mark.slow
def test_single_precision_particles_stay_single_under_x64():
    with jax.enable_x64():
        output = run_with_defaults(
            times=times.growing(), frame=frames.Diagonal(np.zeros(2), np.ones(2))
        )
    assert output.particles.dtype == output.total_time.dtype == np.float32


def test_many_short_times_sum_accurately():
    output = run_with_defaults(times=times.Fixed(0.01), num_iterations=50_000)
    np.testing.assert_allclose(output.total_time, 500, rtol=1e-6)


def test_an_unstable_step_is_reported():
    output = run_with_defaults(times=times.Triangular(3000), step_size=3)
    assert output.divergences.mean() > 3 and np.isfinite(output.particles).all()
    assert output.acceptance_rate.mean() < 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": 0}, "key must be one random key"),
        ({"particles": {}}, "particles is empty"),
        ({"particles": np.zeros((0, 2))}, "number of particles"),
        ({"particles": 1.0}, "leading axis"),
        ({"particles": [draw_normals(3), draw_normals(4)]}, "leading axis"),
        ({"particles": {"a": np.array([0, np.nan])}}, r"particles\['a'\] holds NaN"),
        ({"particles": np.ones(3, np.complex64)}, "complex"),
        ({"particles": [draw_normals(2), jax.random.split(KEY)]}, "is a random key"),
        ({"times": 2.0}, "times must be a Law"),
        ({"times": times.Triangular}, "times must be a Law"),
        ({"times": times.Exponential(-1)}, "scale of Exponential must be positive"),
        ({"times": times.Fixed(np.ones(2))}, "must be one number"),
        ({"times": lambda k: 1.0}, "schedule must return one times.Law"),
        ({"num_iterations": 0}, "num_iterations must be at least 1"),
        ({"num_iterations": 2.5}, "num_iterations must be an integer"),
        ({"step_size": 0}, "step_size must be positive"),
        ({"step_size": np.nan}, "step_size must be positive"),
        ({"persistence": 1}, "persistence must be"),
        ({"max_steps": 0}, "max_steps must be at least 1"),
        ({"record": "all"}, "record must be"),
        ({"args": np.ones(2)}, "args must be a tuple"),
        ({"integrator": "leapfrog"}, "integrator must be"),
        ({"integrator": integrators.exact_gaussian(0, np.ones(3))}, "integrator does not fit"),
        ({"frame": np.ones(2)}, "frame must be"),
        ({"frame": frames.Diagonal(np.zeros(3), np.ones(3))}, "frame does not fit"),
        ({"logdensity": lambda x: -(x**2)}, "must return a scalar"),
    ],
)
def test_invalid_input_raises_before_compiling(changes, message):
    with (
        record_compilations() as compilations,
        pytest.raises((TypeError, ValueError), match=message),
    ):
        run_with_defaults(**changes)
    assert not compilations


def test_nonfinite_initial_density_raises():
    particles = draw_normals(16, 2)
    particles[:3] = 1e30
    with pytest.raises(RuntimeError, match="3 of 16 particles started where"):
        run_with_defaults(particles=particles)


def test_invalid_integration_time_raises_instead_of_truncating():
    with pytest.raises(RuntimeError, match="16 of 16 particles drew a time"):
        run_with_defaults(times=times.Fixed(1e12))
    with pytest.raises(RuntimeError, match="drew a time"):
        run_with_defaults(times=lambda k: times.Fixed(jnp.where(k < 3, 1, -1)))
