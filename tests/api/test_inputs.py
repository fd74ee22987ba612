"""Inputs in other containers give the result of plain arrays, or an error that names them."""

import dataclasses
import decimal
import enum
import functools
import types

import jax
import numpy as np
import pandas as pd
import pytest
from sampler_support import KEY, draw_uniform_starts, normal_logdensity

import rhmc_jax as rhmc

CENTER = np.array([1.0, 2.0, 3.0, 4.0])
MASKED = np.ma.masked_equal(CENTER, 2.0)
CONTAINERS = {
    "Series": lambda values: pd.Series(values, index=[9, 3, 7, 0]),
    "nullable Series": lambda values: pd.Series(values, dtype="Float64"),
    "Index": pd.Index,
    "nothing masked": lambda values: np.ma.array(values, mask=False),
}


@dataclasses.dataclass
class Record:
    values: np.ndarray


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class RegisteredRecord:
    values: np.ndarray


@functools.cache
def sample_plain_arrays():
    return rhmc.sample(KEY, normal_logdensity, -CENTER, args=(CENTER, 1.0)).draws


@pytest.mark.parametrize("name", CONTAINERS)
def test_array_likes_equal_plain_arrays(name):
    result = rhmc.sample(
        KEY, normal_logdensity, CONTAINERS[name](-CENTER), args=(CONTAINERS[name](CENTER), 1.0)
    )
    np.testing.assert_array_equal(result.draws, sample_plain_arrays())


def test_a_data_frame_of_particles_equals_its_matrix():
    options = {"times": rhmc.times.Fixed(1.0), "step_size": 0.5, "num_iterations": 2}
    for run_sampler in (
        lambda starts: (
            rhmc.sample(KEY, normal_logdensity, particles=starts, args=(CENTER, 1.0)).draws
        ),
        lambda starts: (
            rhmc.run(KEY, normal_logdensity, starts, args=(CENTER, 1.0), **options).particles
        ),
    ):
        np.testing.assert_array_equal(
            run_sampler(pd.DataFrame(draw_uniform_starts(4))), run_sampler(draw_uniform_starts(4))
        )


@pytest.mark.parametrize("container", [Record, RegisteredRecord, types.SimpleNamespace])
def test_objects_in_args_equal_plain_arrays(container):
    args = (container(values=CENTER), 1.0)
    result = rhmc.sample(
        KEY, lambda x, record, sd: normal_logdensity(x, record.values, sd), -CENTER, args=args
    )
    np.testing.assert_allclose(result.draws, sample_plain_arrays(), atol=1e-4)


def test_an_enum_in_a_position_is_held_fixed():
    link = enum.Enum("Link", "IDENTITY").IDENTITY
    init = {"x": -CENTER, "link": link}
    result = rhmc.sample(
        KEY, lambda p, *args: normal_logdensity(p["x"], *args), init, args=(CENTER, 1.0)
    )
    assert result.draws["link"] is link


def test_a_registered_dataclass_is_a_position():
    init = RegisteredRecord(-CENTER)
    result = rhmc.sample(
        KEY, lambda x, *args: normal_logdensity(x.values, *args), init, args=(CENTER, 1.0)
    )
    np.testing.assert_allclose(result.draws.values, sample_plain_arrays(), atol=1e-4)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (MASKED, "masked array with 1 masked"),
        (Record(CENTER), "Record.*register_dataclass"),
        (types.SimpleNamespace(slope=1.0), "SimpleNamespace"),
        (decimal.Decimal(1), "Decimal"),
        (pd.Series(["a"]), "Series of dtype"),
        (pd.Series([1.0, None], dtype="Float64"), "NaN|Series of dtype"),
    ],
)
def test_unsupported_position_leaf_raises(value, cause):
    with pytest.raises((TypeError, ValueError), match=rf"init\['b'\].*({cause})"):
        rhmc.sample(KEY, lambda p: -(p["a"] ** 2), {"a": 0.0, "b": value})


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (MASKED, "masked array"),
        (pd.DataFrame({"y": CENTER}), "DataFrame"),
        (pd.Series(pd.date_range("2020", periods=4)), "datetime64"),
    ],
)
def test_unsupported_args_raise(value, cause):
    with pytest.raises((TypeError, ValueError), match=rf"args\[0\].*{cause}"):
        rhmc.sample(KEY, normal_logdensity, CENTER, args=(value, 1.0))
