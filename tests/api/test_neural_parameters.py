"""Flax NNX and Equinox networks as positions and as args."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from paper_support import KEY, MAX_Z_SCORE, compute_max_z_score, draw_normals, normal_logdensity

import rhmc_jax as rhmc
from rhmc_jax.core.trees import pack

INPUTS = draw_normals(10, 2)
TARGETS = INPUTS @ np.float32([1, -2]) + 0.5
SETTINGS = {"times": rhmc.times.Triangular(1.0), "step_size": 0.1}


@pytest.fixture(params=["equinox", "flax.nnx"])
def model(request):
    """An affine map from two numbers to one. Equinox's has functions among its leaves."""
    # A Flax that is too old for this JAX is installed, but fails on import.
    library = pytest.importorskip(request.param, exc_type=ImportError)
    if request.param == "equinox":
        return library.nn.MLP(2, 1, width_size=1, depth=0, key=KEY)
    return library.Linear(2, 1, rngs=library.Rngs(0))


def compute_loss(model):
    return 0.5 * jnp.sum((jax.vmap(model)(INPUTS)[:, 0] - TARGETS) ** 2)


def log_posterior(model):
    return -compute_loss(model)


def tilted_logdensity(x, model):
    return normal_logdensity(x) + model(x)[0]


def tilted_potential(x, model):
    return -tilted_logdensity(x, model)


def test_as_positions(model):
    best = rhmc.minimize(compute_loss, model, horizon=2, num_iterations=30, step_size=0.1).position
    assert type(best) is type(model) and compute_loss(best) < 1e-6

    algorithm = rhmc.kernel(log_posterior, **SETTINGS)
    keys = jax.random.split(KEY, 20)
    state, _ = jax.lax.scan(
        lambda state, key: algorithm.step(key, state), algorithm.init(model), keys
    )
    np.testing.assert_allclose(state.logdensity, log_posterior(state.position), rtol=1e-4)
    assert compute_loss(state.position) < compute_loss(model)

    copies = jax.tree.map(lambda leaf: np.repeat(leaf[None], 2000, axis=0), pack(model)).tree
    output = rhmc.run(KEY, log_posterior, copies, num_iterations=60, **SETTINGS)
    losses = jax.vmap(lambda particle: compute_loss(particle.tree))(pack(output.particles))
    assert (
        compute_max_z_score(losses, 3 / 2) < MAX_Z_SCORE
    )  # half a χ² with three degrees of freedom


@pytest.mark.slow
def test_as_args(model):
    mean = jax.grad(lambda x: model(x)[0])(jnp.zeros(2))
    settings = {"horizon": 3, "num_iterations": 20, "step_size": 0.3, "args": (model,)}
    np.testing.assert_allclose(
        rhmc.minimize(tilted_potential, np.ones(2), **settings).position, mean, atol=1e-5
    )

    output = rhmc.run(
        KEY, tilted_logdensity, draw_normals(4000, 2), num_iterations=150, args=(model,), **SETTINGS
    )
    assert compute_max_z_score(output.particles, mean) < MAX_Z_SCORE

    algorithm = rhmc.kernel(tilted_logdensity, **SETTINGS)
    state, _ = algorithm.step(KEY, algorithm.init(np.ones(2), args=(model,)), args=(model,))
    np.testing.assert_allclose(
        state.logdensity, tilted_logdensity(state.position, model), atol=1e-5
    )
