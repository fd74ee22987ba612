import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interop_support import KEY, MAX_Z_SCORE, assert_no_compilation, compute_moment_z_score

import rhmc_jax as rhmc

distributions = pytest.importorskip("numpyro").distributions
constraints, transforms = distributions.constraints, distributions.transforms

ALPHA = np.array([2.0, 3.0, 5.0])
INIT = {"rate": 1.0, "inner": {"bounded": 2.0, "free": 0.0}, "mix": np.ones(3) / 3, "size": 1.0}
OPTIONS = {"num_particles": 256, "nonlinear": False}


def build_constraints(upper=3.0):
    return {
        "rate": constraints.positive,
        "inner": {"bounded": constraints.interval(1.0, upper)},
        "mix": constraints.simplex,
        "size": transforms.SoftplusTransform(),
    }


def logdensity(p, shape=3.0, upper=3.0):
    """Gamma, a rescaled Beta(2, 4), normal, Dirichlet and Gamma(5, 2)."""
    bounded = p["inner"]["bounded"]
    return (
        ((shape - 1) * jnp.log(p["rate"]) - p["rate"])
        + (jnp.log(bounded - 1) + 3 * jnp.log(upper - bounded) - p["inner"]["free"] ** 2 / 2)
        + jnp.sum((ALPHA - 1) * jnp.log(p["mix"]))
        + (4 * jnp.log(p["size"]) - 2 * p["size"])
    )


def compute_z_scores(draws, shape=3.0, upper=3.0):
    width, mix = upper - 1, ALPHA / ALPHA.sum()
    return [
        compute_moment_z_score(draws["rate"], shape, shape),
        compute_moment_z_score(draws["inner"]["bounded"], 1 + width / 3, width**2 * 8 / 252),
        compute_moment_z_score(draws["inner"]["free"], 0, 1),
        compute_moment_z_score(draws["mix"], mix, mix * (1 - mix) / (ALPHA.sum() + 1)),
        compute_moment_z_score(draws["size"], 2.5, 1.25),
    ]


def run_sampler(init=INIT, shape=3.0, upper=3.0, **overrides):
    options = OPTIONS | {"constraints": build_constraints(upper)} | overrides
    return rhmc.sample(KEY, logdensity, init, args=(shape, upper), **options)


@functools.cache
def get_cached_result():
    return run_sampler()


def get_last_draws():
    return jax.tree.map(lambda v: np.array(v)[:, -1], get_cached_result().draws)


def test_draws_and_estimates_are_constrained_and_exact():
    result = get_cached_result()
    assert max(compute_z_scores(result.draws)) < MAX_Z_SCORE
    # Without its Jacobian the first Gamma's shape would be one lower.
    assert compute_z_scores(result.draws, shape=2.0)[0] > MAX_Z_SCORE
    np.testing.assert_allclose(result.draws["mix"].sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(result.mean["mix"], result.draws["mix"].mean((0, 1)), atol=1e-4)


def test_new_data_and_bounds_do_not_recompile():
    get_cached_result()
    with assert_no_compilation():
        result = run_sampler(shape=6.0, upper=5.0)
    assert max(compute_z_scores(result.draws, shape=6.0, upper=5.0)) < MAX_Z_SCORE


def test_particles_are_given_in_constrained_space():
    assert max(compute_z_scores(run_sampler(None, particles=get_last_draws()).draws)) < MAX_Z_SCORE


def test_resume_continues_a_saved_run(tmp_path):
    rhmc.save(tmp_path / "run", get_cached_result().state)
    state = rhmc.load(tmp_path / "run", like=INIT)
    resumed = rhmc.resume(logdensity, state, args=(3.0, 3.0), constraints=build_constraints())
    np.testing.assert_array_equal(
        resumed.draws["mix"], run_sampler(num_draws=200).draws["mix"][:, 100:]
    )
    with pytest.raises(ValueError, match="same constraints"):
        rhmc.resume(logdensity, state, args=(3.0, 3.0))


@pytest.mark.parametrize(
    ("change", "path"),
    [
        ({"rate": -1.0}, "rate"),
        ({"rate": 0.0}, "rate"),
        ({"size": -1.0}, "size"),
        ({"inner": {"bounded": 3.0, "free": 0.0}}, r"inner'\]\['bounded"),
        ({"inner": {"bounded": 1.0, "free": 0.0}}, r"inner'\]\['bounded"),
        ({"mix": np.array([0.2, 0.2, 0.2])}, "mix"),
        ({"mix": np.array([0.5, 0.5, 0.0])}, "mix"),
        ({"mix": np.array([0.0, 0.5, 0.5])}, "mix"),
    ],
)
def test_init_outside_or_on_boundary_raises_with_its_path(change, path):
    with pytest.raises(ValueError, match=rf"init\['{path}'\] is not strictly inside"):
        run_sampler(INIT | change)


def test_one_particle_outside_support_raises():
    particles = get_last_draws()
    particles["rate"][17] = -1
    with pytest.raises(ValueError, match=r"particles\['rate'\]"):
        run_sampler(None, particles=particles)


@pytest.mark.parametrize(
    ("invalid", "error", "message"),
    [
        ({"rat": constraints.positive}, ValueError, r"names \['rat'\]"),
        ({"rate": "positive"}, TypeError, "NumPyro constraints"),
        ({"rate": constraints.positive_integer}, ValueError, r"\['rate'\].*continuous"),
        ({"rate": constraints.simplex}, ValueError, r"\['rate'\].*axes"),
        ([constraints.positive], ValueError, "structure"),
    ],
)
def test_invalid_constraints_raise(invalid, error, message):
    with pytest.raises(error, match=message):
        run_sampler(constraints=invalid)


@pytest.mark.slow
def test_one_constraint_broadcasts_over_a_pytree():
    def wishart(position):
        (matrix,) = position
        return (6 - 3) / 2 * jnp.linalg.slogdet(matrix)[1] - jnp.trace(matrix) / 2

    definite = constraints.positive_definite
    result = rhmc.sample(KEY, wishart, [np.eye(2)], constraints=definite, **OPTIONS)
    assert compute_moment_z_score(result.draws[0], 6 * np.eye(2), 6 + 6 * np.eye(2)) < MAX_Z_SCORE
