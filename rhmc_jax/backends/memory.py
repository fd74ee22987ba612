"""How much memory this process can still allocate, on the host and on its devices."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import psutil

from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.trees import Layout

_ENSEMBLE_COPIES = 50  # arrays of the ensemble's size alive at once, roughly
_ROOT = Path("/")
# For cgroup v2 and v1, by their controller field in /proc/self/cgroup: the mount point, the files
# of the limit and of the usage, and the entry of memory.stat for page cache that can be reclaimed.
_CGROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
}


def check_ensemble_fits(layout: Layout, num_particles: int, sharding: ParticleSharding) -> None:
    required = _ENSEMBLE_COPIES * (layout.size + 2) * num_particles * layout.dtype.itemsize
    if required > (free := get_free_device_bytes(sharding.device_count)):
        raise MemoryError(
            f"{num_particles:,} particles of {layout.size:,} dimensions need about "
            f"{required / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free. Use fewer particles."
        )


def get_draw_budgets(sharding: ParticleSharding) -> tuple[int, int]:
    """The bytes that draws may take on the devices, and on the host."""
    # No one host sees the draws of a run that spans several.
    spans_hosts = sharding.mesh is not None and sharding.mesh.is_multi_process
    on_host = 0 if spans_hosts else int(0.8 * get_free_host_bytes())
    return get_free_device_bytes(sharding.device_count) // 2, on_host


def get_free_host_bytes() -> int:
    """psutil reports the whole machine's memory, whatever a container or a job may use of it."""
    return max(min([psutil.virtual_memory().available, *_iterate_free_cgroup_bytes()]), 0)


def get_free_device_bytes(device_count: int) -> int:
    """For all the devices together. One that reports no limit, as a CPU, gets the host's."""
    stats = jax.local_devices()[0].memory_stats() or {}
    if not stats.get("bytes_limit"):
        return get_free_host_bytes()
    return (stats["bytes_limit"] - stats.get("bytes_in_use", 0)) * device_count


def _iterate_free_cgroup_bytes() -> Iterator[int]:
    """What is left under the limit of this process's control group, and of each ancestor."""
    for line in _read_text(_ROOT / "proc/self/cgroup").splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        mount, limit_name, usage_name, cache_name = _CGROUP_FILES[controller]
        path = PurePosixPath(group.lstrip("/"))
        for directory in (_ROOT / mount / level for level in (path, *path.parents)):
            limit = _read_text(directory / limit_name)
            if limit.isdigit():  # "max" where there is none
                usage = _read_text(directory / usage_name)
                stats = dict(map(str.split, _read_text(directory / "memory.stat").splitlines()))
                yield int(limit) - int(usage or 0) + int(stats.get(cache_name, 0))


def _read_text(path: Path) -> str:
    """Empty if the file cannot be read: a container mounts only part of the hierarchy."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
