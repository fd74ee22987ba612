"""Run by a test in a process with four virtual devices."""

import contextlib
import re

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from paper_support import KEY, draw_normals, normal_logdensity

import rhmc_jax as rhmc


def run_particles(particles):
    frame = rhmc.frames.Dense(np.zeros(3), np.tri(3))
    settings = {"times": rhmc.times.Exponential(1), "num_iterations": 5, "step_size": 0.1}
    return rhmc.run(KEY, normal_logdensity, particles, frame=frame, record=True, **settings)


def check_sharded_run(axis_type, expected):
    mesh = jax.make_mesh((4,), ("particles",), axis_types=(axis_type,))
    sharding = NamedSharding(mesh, PartitionSpec("particles"))
    particles = jax.device_put(draw_normals(64, 3), sharding)
    with jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext():
        output = run_particles(particles)
        hlo_text = jax.jit(run_particles).lower(particles).compile().as_text()
    np.testing.assert_allclose(output.records, expected.records, atol=1e-4)
    assert output.particles.sharding.is_equivalent_to(sharding, 2)
    assert output.records.sharding.is_equivalent_to(sharding, 3)
    assert not re.search("all-gather|all-to-all|collective-permute", hlo_text)
    reduced_types = re.findall(r"= (.*) all-reduce(?:-start)?\(", hlo_text)
    assert reduced_types and not re.search(r"\[\d", "".join(reduced_types)), (
        "only scalars may cross devices"
    )


if __name__ == "__main__":
    single_device_output = run_particles(draw_normals(64, 3))
    for axis_type in (AxisType.Auto, AxisType.Explicit):
        check_sharded_run(axis_type, single_device_output)
