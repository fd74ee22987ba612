"""A benchmark target: a log density, its data and its reference moments."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

LogDensity = Callable[..., jax.Array]


class ReferenceMoments(NamedTuple):
    """Moments of the evaluated coordinates; `square_sd` is the sd of the squared deviation."""

    mean: np.ndarray
    sd: np.ndarray
    square_sd: np.ndarray | None = None


def identity(x: Any) -> Any:
    return x


@dataclasses.dataclass(frozen=True, eq=False)
class Target:
    """`logdensity(x, *args)`, and the reference moments of `evaluation_transform(x)`.

    `evaluation_transform` maps NumPy or JAX arrays of shape [..., dim] to the same shape.
    """

    name: str
    logdensity: LogDensity
    args: tuple[np.ndarray, ...]
    mean: np.ndarray
    sd: np.ndarray
    square_sd: np.ndarray | None
    evaluation_transform: Callable[[Any], Any]

    @property
    def dim(self) -> int:
        return len(self.mean)

    def permute_coordinates(self, seed: int) -> "Target":
        """Return this target with one random permutation of sampled and evaluated coordinates."""
        permutation = np.random.default_rng(seed).permutation(self.dim)
        inverse_permutation = np.argsort(permutation).astype(np.int32)

        def transform_permuted(x: Any) -> Any:
            return self.evaluation_transform(x[..., inverse_permutation])[..., permutation]

        return dataclasses.replace(
            self,
            logdensity=_permute_logdensity(self.logdensity),
            args=(inverse_permutation, *self.args),
            mean=self.mean[permutation],
            sd=self.sd[permutation],
            square_sd=None if self.square_sd is None else self.square_sd[permutation],
            evaluation_transform=transform_permuted,
        )


# Cached so that all permutations share one function, and therefore one compilation.
@functools.cache
def _permute_logdensity(logdensity: LogDensity) -> LogDensity:
    return lambda x, order, *args: logdensity(x[order], *args)


def make_target(
    name: str,
    logdensity: LogDensity,
    args: tuple[Any, ...],
    reference: ReferenceMoments,
    evaluation_transform: Callable[[Any], Any] = identity,
) -> Target:
    """Assemble a target.

    Args:
        name: Name in reports.
        logdensity: Called as `logdensity(x, *args)`.
        args: Data. Signed integer arrays are cast to int32, and all others to float32.
        reference: Moments of `evaluation_transform(x)`.
        evaluation_transform: Maps sampled coordinates to those on which accuracy is evaluated.
    """
    arrays = [np.asarray(arg) for arg in args]
    cast_args = tuple(a.astype(np.int32 if a.dtype.kind == "i" else np.float32) for a in arrays)
    return Target(
        name,
        logdensity,
        cast_args,
        reference.mean,
        reference.sd,
        reference.square_sd,
        evaluation_transform,
    )


def compute_mixture_moments(
    weights: np.ndarray, means: np.ndarray, variances: Any = 0.0
) -> ReferenceMoments:
    """Compute the moments of a mixture of normals.

    Args:
        weights: Unnormalized weight of each component.
        means: Component means, with shape [components, dim].
        variances: Component variances. With 0, the result is the weighted sample moments.
    """
    weights = weights / weights.sum()
    mean = weights @ means
    squared_offset = (means - mean) ** 2
    second_moment = weights @ (squared_offset + variances)
    fourth_moment = weights @ (
        squared_offset**2 + 6 * squared_offset * variances + 3 * variances**2
    )
    return ReferenceMoments(mean, np.sqrt(second_moment), np.sqrt(fourth_moment - second_moment**2))
