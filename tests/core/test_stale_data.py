"""Every call retraces the caller's functions, and equal programs compile once."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from sampler_support import KEY, assert_matches_moments, draw_uniform_starts, normal_logdensity

import rhmc_jax as rhmc
from rhmc_jax.core.tracing import trace_function

RUN_SETTINGS = {"times": rhmc.times.Triangular(3.0), "step_size": 0.5}


def build_attribute_model():
    class Model:
        def logdensity(self, x):
            return normal_logdensity(x, self.center, 1)

    model = Model()
    return model.logdensity, lambda value: setattr(model, "center", np.full(4, value))


def build_in_place_model(dtype):
    center = np.zeros(4, dtype)
    return lambda x: normal_logdensity(x, center, 1), center.fill


def build_dict_model():
    settings = {}
    return lambda x: normal_logdensity(x, settings["center"], 1), lambda value: settings.update(
        center=value
    )


def build_redefined_helper_model():
    namespace = {"normal": normal_logdensity}
    exec("def logdensity(x): return normal(x, get_center(), 1)", namespace)
    return namespace["logdensity"], lambda v: exec(f"def get_center(): return {v}", namespace)


def build_nested_jit_model():
    data = types.SimpleNamespace()

    def logdensity(x):
        return jax.jit(lambda x: normal_logdensity(x, data.center, 1))(x)

    return logdensity, lambda value: setattr(data, "center", np.full(4, value))


def build_cached_conversion_model():
    center = np.zeros(4)
    other_use = jax.jit(lambda: jnp.sum(center * jnp.ones(4)))
    other_use()  # its trace keeps the float32 copy of `center` alive
    return lambda x, keep_alive=other_use: normal_logdensity(x, center, 1), center.fill


def build_jitted_model():
    logdensity, set_center = build_attribute_model()
    return jax.jit(logdensity), set_center


def build_scan_model():
    settings = {}

    def add_term(total, x):
        return total + normal_logdensity(x, settings["center"], 1), None

    return lambda x: jax.lax.scan(add_term, 0.0, x)[0], lambda v: settings.update(center=v)


def build_callable_object_model():
    class Model:
        def __call__(self, x):
            return normal_logdensity(x, self.center, 1)

    model = Model()
    return jax.jit(model), lambda value: setattr(model, "center", value)


def build_ode_model():
    settings = {}

    def compute_rate(state, _, x):
        return settings["center"] - x + 0 * state

    def logdensity(x):
        return normal_logdensity(odeint(compute_rate, jnp.zeros(4), jnp.arange(2.0), x)[1], 0, 1)

    return logdensity, lambda value: settings.update(center=value)


def build_mutable_array_model():
    center = jax.new_ref(jnp.zeros(4))
    return lambda x: normal_logdensity(x, center[...], 1), lambda v: center.__setitem__(
        ..., jnp.full(4, v)
    )


MODELS = {
    "mutable array": build_mutable_array_model,
    "cached conversion": build_cached_conversion_model,
    "callable object": build_callable_object_model,
    "jitted": build_jitted_model,
    "scan body": build_scan_model,
    "attribute": build_attribute_model,
    "in place, float32": lambda: build_in_place_model(np.float32),
    "in place, float64": lambda: build_in_place_model(np.float64),
    "dict entry": build_dict_model,
    "redefined helper": build_redefined_helper_model,
    "nested jit": build_nested_jit_model,
}


@pytest.mark.parametrize("name", MODELS)
def test_sample_and_resume_use_the_updated_density(name):
    logdensity, set_center = MODELS[name]()
    for center in (0.0, 10.0):
        set_center(center)
        result = rhmc.sample(KEY, logdensity, np.zeros(4))
        assert_matches_moments(result, center, 1)
    set_center(0.0)
    assert_matches_moments(rhmc.resume(logdensity, result.state), 0, 1)


def test_function_nested_in_odeint_is_retraced():
    logdensity, set_center = build_ode_model()
    for center in (0.0, 10.0):
        set_center(center)
        function, _ = trace_function(logdensity, np.zeros(4, "f"))
        assert function(np.zeros(4, "f")) == pytest.approx(-2 * center**2, rel=1e-4)


def test_cached_program_is_unaffected_by_later_mutation():
    def sample_jitted(center, count):
        logdensity = jax.jit(lambda x: normal_logdensity(x, center, 1))
        return rhmc.sample(KEY, logdensity, np.zeros(4), num_particles=count)

    mutated = np.full(4, 3, np.float32)
    sample_jitted(mutated, 512)
    mutated.fill(10)
    assert_matches_moments(sample_jitted(np.full(4, 3, np.float32), 256), 3, 1)


def test_args_mutated_in_place_are_reread():
    center = np.zeros(4)
    other_use = jax.make_jaxpr(lambda x: x + center)(0.0)
    for value in (0.0, 10.0):
        center.fill(value)
        assert_matches_moments(
            rhmc.sample(KEY, normal_logdensity, np.zeros(4), args=(center, 1.0)), value, 1
        )
    assert other_use.consts[0].dtype == np.float32


def test_run_kernel_and_minimize_use_the_updated_density():
    logdensity, set_center = build_attribute_model()
    set_center(0.0)
    algorithm = rhmc.kernel(logdensity, **RUN_SETTINGS)
    state = algorithm.init(np.zeros(4))

    def compute_loss(x):
        return -logdensity(x)

    for center in (0.0, 10.0):
        set_center(center)
        output = rhmc.run(
            KEY, logdensity, draw_uniform_starts(4), num_iterations=40, **RUN_SETTINGS
        )
        assert abs(output.particles.mean() - center) < 5 / np.sqrt(output.particles.size)
        minimum = rhmc.minimize(
            compute_loss, np.ones(4), horizon=2, num_iterations=30, step_size=0.3
        )
        np.testing.assert_allclose(minimum.position, center, atol=1e-3)
        for key in jax.random.split(KEY, 20):
            state, _ = algorithm.step(key, state)
        assert np.abs(state.position - center).max() < 5


def test_keep_record_and_schedules_are_retraced():
    settings = types.SimpleNamespace()

    def get_constant(*_):
        return jnp.float32(settings.value)

    def get_times(iteration):
        return rhmc.times.Fixed(settings.value)

    for settings.value in (1.0, 2.0):
        kept_draws = rhmc.sample(
            KEY, normal_logdensity, np.zeros(4), args=(0.0, 1.0), keep=get_constant
        ).draws
        options = {"num_iterations": 3, "step_size": 0.5, "args": (0.0, 1.0)}
        output = rhmc.run(
            KEY,
            normal_logdensity,
            draw_uniform_starts(4),
            times=get_times,
            record=get_constant,
            **options,
        )
        minimum = rhmc.minimize(
            jnp.square, 1.0, horizon=get_constant, num_iterations=3, step_size=0.5
        )
        for values in (kept_draws, output.records, output.total_time / 3, minimum.total_time / 3):
            np.testing.assert_allclose(values, settings.value)


def test_updated_custom_vjp_is_retraced():
    factors = [-1.0]
    identity = jax.custom_vjp(lambda x: x)

    def logdensity(x):
        return -0.5 * jnp.sum(identity(x) ** 2)

    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (factors[0] * cotangent,))
    assert not rhmc.sample(KEY, logdensity, np.zeros(4), throw=False).converged
    factors[0] = 1.0
    assert_matches_moments(rhmc.sample(KEY, logdensity, np.zeros(4)), 0, 1)


def test_new_lambda_with_new_captured_arrays_compiles_nothing(compilations):
    for center in np.arange(3.0)[:, None] * np.ones(4):
        compilations.clear()
        result = rhmc.sample(
            KEY,
            lambda x, c=center: normal_logdensity(x, c, 1) + jax.nn.softplus(0 * x).sum(),
            np.zeros(4),
        )
        assert_matches_moments(result, center, 1)
    assert compilations == []


FUNCTIONS = [
    lambda x: x + 1,
    lambda x: x + 2,
    lambda x: x * 0.0,
    lambda x: x * -0.0,
    lambda x: x**2,
    lambda x: x**3,
    lambda x: jnp.sin(x) - jnp.cos(x),
    lambda x: (lambda sine: jnp.cos(x) - sine)(jnp.sin(x)),
    lambda x: {"a": x},
    lambda x: {"b": x},
    lambda x: jax.nn.relu(x),
    lambda x: jax.lax.scan(lambda total, v: (total + v, total), 0.0, x),
    lambda x: jax.lax.scan(lambda total, v: (total * v, total), 0.0, x),
    lambda x: jax.lax.cond(x[0] > 0, lambda: x, lambda: -x),
    lambda x: jax.lax.cond(x[0] > 0, lambda: -x, lambda: x),
    lambda x: jax.jit(lambda x: x + np.arange(3.0))(x),
    lambda x: jax.jit(lambda x: x + np.ones(3))(x),
]


def test_programs_are_equal_if_and_only_if_their_functions_are():
    first, second = (
        [jax.tree.structure(trace_function(f, np.zeros(3, "f"))[0]) for f in FUNCTIONS]
        for _ in range(2)
    )
    np.testing.assert_array_equal([[a == b for a in first] for b in second], np.eye(len(first)))
