"""What depends on the kind of device: compiler options and the default number of particles."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.extend.backend import get_backend

from rhmc_jax.compiling import CPU_OPTIONS, GPU_OPTIONS
from rhmc_jax.core.jax_internals import is_transforming

F = TypeVar("F", bound=Callable[..., Any])


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def is_cuda() -> bool:
    """`jax.default_backend()` is "gpu" for ROCm and oneAPI too."""
    return "cuda" in get_backend().platform_version


def default_num_particles(dim: int) -> int:
    """Enough particles to fill the device, and to fit a dense frame where that is affordable.

    Args:
        dim: the number of scalars in one position.
    """
    if not is_cpu():
        return int(np.clip(2**24 // dim // 256 * 256, 256, 4096))
    return 256 if dim > 512 else max(512, -(-2 * dim // 256) * 256)


def jit(function: F, **options: Any) -> F:
    """`jax.jit`, with the device's compiler options. JAX allows those in an outermost jit only."""
    choices = (None, CPU_OPTIONS, GPU_OPTIONS)
    plain, for_cpu, for_cuda = (jax.jit(function, compiler_options=c, **options) for c in choices)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        outermost = for_cuda if is_cuda() else for_cpu if is_cpu() else plain
        return (plain if is_transforming() else outermost)(*args, **kwargs)

    return call  # type: ignore[return-value]
