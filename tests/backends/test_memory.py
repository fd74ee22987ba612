"""Memory budgets under a cgroup limit, and on devices that report no limit."""

import types

import jax
import numpy as np
import pytest
from sampler_support import KEY, build_normal_args, normal_logdensity

import rhmc_jax as rhmc
from rhmc_jax.backends import memory

MEGABYTE = 10**6
CGROUPS = {
    "v2, limit on an ancestor": {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": 500 * MEGABYTE,
        "sys/fs/cgroup/job/memory.current": 450 * MEGABYTE,
        "sys/fs/cgroup/job/memory.stat": f"anon 1\ninactive_file {50 * MEGABYTE}",
    },
    "v1, group mounted as the root": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/1\n4:memory:/docker/1",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 500 * MEGABYTE,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 400 * MEGABYTE,
    },
}


@pytest.mark.parametrize("name", CGROUPS)
def test_cgroup_limit_bounds_the_draw_buffers(name, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_ROOT", tmp_path)
    assert memory.get_free_host_bytes() > 500 * MEGABYTE
    for path, content in CGROUPS[name].items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(f"{content}\n")
    assert memory.get_free_host_bytes() == 100 * MEGABYTE
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=dict)])
    with pytest.raises(MemoryError, match="would fit"):
        rhmc.sample(KEY, normal_logdensity, np.zeros(4), args=build_normal_args(), num_draws=20_000)


@pytest.mark.parametrize(
    ("stats", "expected"),
    [
        (None, 7),
        ({"bytes_in_use": 1}, 7),
        ({"bytes_limit": 0, "bytes_in_use": 0}, 7),
        ({"bytes_limit": 50}, 100),
        ({"bytes_limit": 50, "bytes_in_use": 10}, 80),
    ],
)
def test_device_without_a_limit_uses_free_host_memory(stats, expected, monkeypatch):
    device = types.SimpleNamespace(memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(memory, "get_free_host_bytes", lambda: 7)
    assert memory.get_free_device_bytes(2) == expected
