"""Initial location weights for the children that lie on narrow ridges."""

from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.core.arrays import build_identity, cholesky, invert_lower, matmul, take_rows, xp
from rhmc_jax.core.control import select
from rhmc_jax.frames.coupling import NUM_PARENTS, Coupling


def fit_ridge_locations(coupling: Coupling, x: Array) -> Coupling:
    """Fit by least squares the location of each child that its parents nearly determine.

    Begun many widths from a narrow ridge, a fit to the scores would overshoot and never find it.
    """
    initial, parents = coupling.weights, take_rows(x, coupling.parents)
    log_precision = (initial.gate[1:, :, None] * parents).sum(axis=0)
    precision = xp.exp(log_precision.clip(-config.MAX_LOG_WEIGHT, config.MAX_LOG_WEIGHT))
    inputs = parents * coupling.shift_mask[..., None]
    features = xp.concatenate([xp.ones_like(x)[None], inputs, inputs**2])
    design, response = xp.moveaxis(features * precision, 0, 1), x * precision
    gram = matmul(design, design.mT)
    gram += 1e-6 * gram[:, :1, :1] * build_identity(len(features), x)
    whitener = invert_lower(cholesky(gram))
    weights = matmul(whitener.mT, matmul(whitener, matmul(design, response[..., None])))
    width = (response - matmul(weights.mT, design)[:, 0]).std(axis=1)
    location, curvature = xp.split(weights[..., 0].T, [1 + NUM_PARENTS])
    fitted = initial._replace(
        log_scale=xp.concatenate([xp.log(width)[None], initial.log_scale[1:]]),
        location=location,
        curvature=xp.pad(curvature, ((1, 0), (0, 0))),
    )
    return coupling._replace(weights=select(width < config.MAX_RIDGE_WIDTH, fitted, initial))
