"""Saving and loading a state."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import rhmc_jax as rhmc
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames import Dense, Diagonal, LowRank

TEST_DIRECTORY = Path(__file__).parent
INIT = {"location": np.zeros(2, np.float32), "log_scale": np.float32(0)}


class Pair(NamedTuple):
    first: jax.Array
    second: jax.Array


def compute_logdensity(position):
    return -0.5 * (jnp.sum((position["location"] - 3) ** 2) + (position["log_scale"] / 0.5) ** 2)


@functools.cache
def run_sample(num_draws):
    return rhmc.sample(
        jax.random.key(0), compute_logdensity, INIT, num_particles=128, num_draws=num_draws
    )


@pytest.fixture
def state():
    return run_sample(100).state


@pytest.fixture
def path(tmp_path, state):
    rhmc.save(tmp_path / "run.npz", state)
    return tmp_path / "run.npz"


def assert_states_equal(loaded, state):
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert loaded.key.dtype == state.key.dtype
    chex.assert_trees_all_equal(*jax.device_get((loaded, state)), strict=True)


def rewrite_checkpoint(path, header=(), **changes):
    with np.load(path) as archive:
        arrays = dict(archive)
    arrays["header"] = json.dumps(json.loads(str(arrays["header"])) | dict(header))
    np.savez(path, **{k: v for k, v in (arrays | changes).items() if v is not None})


def run_in_subprocess(code, *arguments, **environment):
    prelude = "import sys, jax, numpy as np, rhmc_jax as rhmc, test_checkpoint as tests\n"
    environment["PYTHONPATH"] = os.pathsep.join(
        [str(TEST_DIRECTORY), str(TEST_DIRECTORY.parents[1])]
    )
    command = [sys.executable, "-c", prelude + code, *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | environment)


def test_new_process_resumes_with_identical_draws(path, tmp_path):
    code = (
        "result = rhmc.resume(tests.compute_logdensity, rhmc.load(sys.argv[1]))\n"
        "np.savez(sys.argv[2], **result.draws)"
    )
    run_in_subprocess(code, path, tmp_path / "resumed.npz")
    with np.load(tmp_path / "resumed.npz") as resumed:
        for name, expected in run_sample(200).draws.items():
            joined = np.concatenate([run_sample(100).draws[name], resumed[name]], axis=1)
            np.testing.assert_array_equal(joined, expected)
            assert not np.array_equal(resumed[name], run_sample(100).draws[name])


@pytest.mark.parametrize("is_nonlinear", [False, True])
@pytest.mark.parametrize("kind", [Diagonal, LowRank, Dense])
def test_every_frame_round_trips(state, path, kind, is_nonlinear):
    def draw_normal(*shape):
        return np.random.default_rng(shape).normal(size=shape).astype(np.float32)

    diagonal = Diagonal(draw_normal(3), np.exp(draw_normal(3)))
    fields = {Diagonal: diagonal, LowRank: (diagonal, draw_normal(3, 2), draw_normal(2))}
    affine = kind(*fields.get(kind, (draw_normal(3), draw_normal(3, 3))))
    nonlinear = jax.tree.map(lambda v: v + 1, state.frame.nonlinear)
    assert nonlinear is not None
    frame = state.frame._replace(
        affine=affine,
        nonlinear=nonlinear if is_nonlinear else None,
        is_nonlinear=np.bool_(is_nonlinear),
    )
    rhmc.save(path, state._replace(frame=frame))
    assert_states_equal(rhmc.load(path), state._replace(frame=frame))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_every_kind_of_key_round_trips(state, path, impl):
    key = jax.random.key(7, impl=impl)
    state = state._replace(
        metadata=dataclasses.replace(state.metadata, key_impl=impl),
        ensemble=state.ensemble._replace(key_data=jax.random.key_data(key)),
    )
    rhmc.save(path, state)
    assert rhmc.load(path).key == key
    assert_states_equal(rhmc.load(path), state)


@pytest.mark.parametrize(
    "position",
    [
        np.zeros(3),
        [0.0, (0.0, None), {"a/b": np.zeros((1, 1)), "empty": np.zeros(0)}],
        {2: jnp.zeros(2, jnp.bfloat16), 1: ()} | {0: 0.0},
    ],
)
def test_builtin_containers_load_without_like(state, path, position):
    state = state._replace(layout=Layout.infer(position))
    rhmc.save(path, state)
    assert_states_equal(rhmc.load(path), state)
    assert_states_equal(rhmc.load(path, like=position), state)


def build_equinox_module():
    return pytest.importorskip("equinox").nn.MLP(2, 1, 1, 0, key=jax.random.key(0))


@pytest.mark.parametrize(
    "build_position",
    [
        lambda: {"pair": Pair(np.zeros(2), 0.0)},
        lambda: [np.zeros(3), jnp.tanh],
        lambda: {(0, 1): np.zeros(3)},
        build_equinox_module,
    ],
)
def test_custom_pytrees_require_like(state, path, build_position):
    position = build_position()
    state = state._replace(layout=Layout.infer(position))
    rhmc.save(path, state)
    with pytest.raises(ValueError, match="like=init"):
        rhmc.load(path)
    assert_states_equal(rhmc.load(path, like=position), state)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (INIT | {"location": np.zeros(3)}, r"float32\[2\], but like has .*float32\[3\]"),
        (INIT | {"log_scale": np.float16(0)}, "like has .*float16"),
        (INIT | {"more": 0.0}, "nothing more, but like has .*more"),
        (INIT | {"more": None}, "structure"),
        (Pair(*INIT.values()), r"like has position\.first"),
    ],
)
def test_mismatched_like_raises(path, like, message):
    with pytest.raises(ValueError, match=message):
        rhmc.load(path, like=like)


def test_truncation_and_flipped_bits_never_load_a_corrupt_state(state, path):
    content, rng = path.read_bytes(), np.random.default_rng(0)
    for length in [0, 1, len(content) - 1, *rng.integers(len(content), size=20)]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="truncated"):
            rhmc.load(path)
    for index in rng.integers(len(content), size=60):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        try:
            loaded = rhmc.load(path)
        except ValueError as error:
            assert "rhmc.save" in str(error)
        else:  # the bit is in an unused field of the zip format
            assert_states_equal(loaded, state)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda file: file.write(b"x,y\n1,2\n"),
        lambda file: np.save(file, np.zeros(3)),
        lambda file: np.savez(file, x=np.zeros(3)),
        lambda file: np.savez(file, header="[1]"),
        lambda file: np.savez(file, header=np.array([{}], object)),
    ],
)
def test_non_checkpoint_file_raises(tmp_path, write_file):
    with (tmp_path / "other").open("wb") as file:
        write_file(file)
    with pytest.raises(ValueError, match="not a checkpoint"):
        rhmc.load(tmp_path / "other")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"header": {"version": 2}}, "version 2.*Upgrade"),
        ({"header": {"affine": "Round"}}, "damaged header"),
        ({"header": {"key": "dice"}}, "dice"),
        ({"chain.key": None}, "lacks the array chain.key"),
        ({"frame.affine.shift": np.zeros(4, np.float32)}, r"shift as float32\[4\]"),
        ({"frame.affine.shift": np.zeros(3, np.float16)}, "shift as float16"),
    ],
)
def test_modified_checkpoint_raises(path, changes, message):
    rewrite_checkpoint(path, **changes)
    with pytest.raises(ValueError, match=message):
        rhmc.load(path)


def test_float64_round_trips_with_either_x64_setting(state, path):
    with jax.enable_x64():
        assert rhmc.load(path).layout.dtype == np.float32
        init = jax.tree.map(np.float64, INIT)
        shapes = jax.eval_shape(
            lambda key: rhmc.sample(key, compute_logdensity, init, num_particles=16).state,
            state.key,
        )
        float64_state = jax.tree.map(lambda s: np.full(s.shape, np.pi).astype(s.dtype), shapes)
        float64_state = float64_state._replace(
            ensemble=float64_state.ensemble._replace(key_data=state.ensemble.key_data)
        )
        rhmc.save(path, float64_state)
        assert_states_equal(rhmc.load(path), float64_state)
    assert_states_equal(rhmc.load(path, like=INIT), float64_state)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize(
    "failing_function", ["numpy.lib.format.write_array", "os.fsync", "pathlib.Path.replace"]
)
def test_failed_save_keeps_the_old_file_and_removes_the_temporary_file(
    path, monkeypatch, failure, failing_function
):
    def raise_failure(*args, **kwargs):
        raise failure

    before, newer = path.read_bytes(), run_sample(200).state
    monkeypatch.setattr(failing_function, raise_failure)
    with pytest.raises(failure):
        rhmc.save(path, newer)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_only_one_concrete_state_can_be_saved(state, path):
    with pytest.raises(TypeError, match=r"result\.state; got Result"):
        rhmc.save(path, run_sample(100))
    with pytest.raises(TypeError, match="traced"):
        jax.jit(functools.partial(rhmc.save, path))(state)
    with pytest.raises(ValueError, match=r"batch of runs, of shape \(2,\)"):
        rhmc.save(path, jax.jit(jax.vmap(lambda _: state))(np.arange(2)))


def save_sharded(source, target):
    mesh = jax.make_mesh((4,), ("particles",))

    def shard_leaf(leaf):
        spec = jax.P(*[None] * (leaf.ndim - 1), "particles")
        return jax.device_put(leaf, jax.NamedSharding(mesh, spec))

    state = rhmc.load(source)
    point = jax.tree.map(shard_leaf, state.ensemble.point)
    assert len(point.untransformed.position.devices()) == 4
    rhmc.save(target, state._replace(ensemble=state.ensemble._replace(point=point)))


def test_sharded_state_is_gathered_when_saved(state, path, tmp_path):
    code = "tests.save_sharded(*sys.argv[1:])"
    run_in_subprocess(code, path, tmp_path / "sharded", JAX_NUM_CPU_DEVICES="4")
    assert_states_equal(rhmc.load(tmp_path / "sharded"), state)
