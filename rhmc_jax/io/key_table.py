"""The arrays of a format-1 checkpoint: the key, shape and dtype of each leaf of a `State`.

The keys are part of the released format, and never follow a renamed field.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.trees import Layout
from rhmc_jax.frames.adapted import AdaptedFrame
from rhmc_jax.frames.affine import Dense, Diagonal, LowRank
from rhmc_jax.frames.base import Point
from rhmc_jax.frames.coupling import ConditionerWeights, Coupling
from rhmc_jax.frames.nonlinear import NonlinearFrame
from rhmc_jax.frames.sinh_arcsinh import SinhArcsinhFrame
from rhmc_jax.kernels.synchronous import EnsembleState, KernelParameters
from rhmc_jax.sampling.state import State, StateMetadata

AFFINE_KINDS = {Diagonal: "Diagonal", LowRank: "LowRank", Dense: "Dense"}
_WEIGHT_KEYS = ("log_scale", "gate", "location", "curvature", "gated_location", "mixed_location")


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype


def build_key_table(header: dict[str, Any], layout: Layout) -> State:
    """Return the `State` that `header` describes, with an `ArraySpec` for each array."""
    dim, count, rank = layout.size, header["num_particles"], header["rank"]
    key_shape = jax.eval_shape(lambda: jax.random.key_data(jax.random.key(0, impl=header["key"])))

    def spec(key: str, *shape: int, dtype: Any = layout.dtype) -> Any:
        return ArraySpec(key, shape, np.dtype(dtype))

    def describe_evaluation(prefix: str) -> Evaluation:
        shapes = {"position": (dim, count), "logdensity": (count,), "gradient": (dim, count)}
        return Evaluation(*(spec(f"chain.point.{prefix}.{k}", *v) for k, v in shapes.items()))

    def describe_diagonal(prefix: str) -> Diagonal:
        return Diagonal(spec(f"frame.{prefix}.shift", dim), spec(f"frame.{prefix}.scale", dim))

    def describe_rows(prefix: str, keys: tuple[str, ...], *shape: int) -> list[Any]:
        return [spec(f"frame.warp.{prefix}.{key}", *shape) for key in keys]

    affine: Any = {
        "Diagonal": describe_diagonal("affine"),
        "LowRank": LowRank(
            describe_diagonal("affine.diagonal"),
            spec("frame.affine.basis", dim, rank),
            spec("frame.affine.stretch", rank),
        ),
        "Dense": Dense(spec("frame.affine.shift", dim), spec("frame.affine.factor", dim, dim)),
    }[header["affine"]]
    coupling = Coupling(
        spec("frame.warp.coupling.parents", 3, dim, dtype=np.int32),
        spec("frame.warp.coupling.linked", 3, dim),
        spec("frame.warp.coupling.placing", 3, dim),
        ConditionerWeights(*describe_rows("coupling.responses", _WEIGHT_KEYS, 4, dim)),
    )
    skew = SinhArcsinhFrame(*describe_rows("bend", ("skew", "knee", "log_width"), dim))
    nonlinear = NonlinearFrame(describe_diagonal("warp.units"), coupling, skew)
    return State(
        layout,
        StateMetadata(header["viewed"], header["key"]),
        EnsembleState(
            Point(describe_evaluation("framed"), describe_evaluation("original")),
            spec("chain.key", *key_shape.shape, dtype=np.uint32),
            spec("chain.iteration", dtype=np.uint32),
        ),
        AdaptedFrame(
            affine, nonlinear if header["warp"] else None, spec("frame.warped", dtype=bool)
        ),
        KernelParameters(
            spec("pace.step_size"),
            spec("pace.damping", count),
            spec("pace.num_steps", dtype=np.int32),
            spec("pace.taper"),
            spec("pace.waiver"),
        ),
        spec("memory"),
        spec("warmed_up", dtype=bool),
        spec("widened", dim, dtype=bool),
    )
