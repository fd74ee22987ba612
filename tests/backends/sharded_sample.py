"""Run by test_sharding.py in processes of its own: the device count is fixed when JAX starts.

Arguments: the number of local devices, then optionally a coordinator's address and a process id.
"""

import json
import re
import sys

import jax
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if len(sys.argv) > 2:
    address = sys.argv[2]
    jax.distributed.initialize(address, 2, int(sys.argv[3]), coordinator_bind_address=address)

from sampler_support import (  # noqa: E402
    KEY,
    build_regression_problem,
    draw_uniform_starts,
    normal_logdensity,
    regression_logdensity,
)

import rhmc_jax as rhmc  # noqa: E402
from rhmc_jax.backends.executor import _run_transitions  # noqa: E402
from rhmc_jax.backends.sharding import ParticleSharding  # noqa: E402
from rhmc_jax.core.density import Density  # noqa: E402
from rhmc_jax.core.prng import RandomStream  # noqa: E402

args = build_regression_problem(1000, 3, 1.0)[0]
mesh = jax.make_mesh((jax.device_count(),), ("any_name",))
first = rhmc.sample(KEY, regression_logdensity, np.zeros(4), args=args, mesh=mesh)
results = [first, rhmc.resume(regression_logdensity, first.state, args=args)]
if jax.process_count() == 1:
    with jax.set_mesh(mesh):
        starts = jax.device_put(draw_uniform_starts(4), jax.P("any_name"))
        results.append(rhmc.sample(KEY, regression_logdensity, particles=starts, args=args))
    last_device = jax.devices()[-1]
    on_last_device = rhmc.sample(
        KEY, regression_logdensity, jax.device_put(np.zeros(4), last_device), args=args
    )
    assert on_last_device.draws.devices() == {last_device}
    with pytest.raises(ValueError, match="multiple of 4"):
        rhmc.sample(KEY, regression_logdensity, np.zeros(4), args=args, mesh=mesh, num_particles=30)

for result in results:
    shards = [np.asarray(shard.data) for shard in result.draws.addressable_shards]
    assert {shard.shape for shard in shards} == {(512 // mesh.size, 100, 4)}
    # Devices that shared a random stream would produce correlated draws.
    assert abs(np.corrcoef(shards[0][..., 0].ravel(), shards[-1][..., 0].ravel())[0, 1]) < 0.06

# This target needs float64.
widened = rhmc.sample(KEY, normal_logdensity, np.zeros(4), args=(1e6, 1e-2), mesh=mesh)
assert widened.mean.dtype == np.float64 and np.all(np.abs(widened.mean - 1e6) < 5 * widened.mcse)

state, sharding = first.state, ParticleSharding.infer(mesh, None)
density = Density.trace(regression_logdensity, state.layout, args)
stream = RandomStream(state.ensemble.key_data, np.uint32(0))
inputs = (density, state.frame.affine, state.ensemble.point, state.parameters, stream)
lowered = jax.jit(_run_transitions).lower(sharding, *inputs, np.ones(8, np.int32))
assert not re.search("all-gather|all-reduce|all-to-all|collective-", lowered.compile().as_text())

print(
    json.dumps(
        [
            {"mean": r.mean.tolist(), "sd": r.sd.tolist(), "mcse": r.mcse.tolist(), "text": repr(r)}
            for r in results
        ]
    )
)
