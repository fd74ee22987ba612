"""Choose each coordinate's parents, from positions and scores alone.

Three kinds of edge score are put in roughly one unit, nats of log-likelihood gained. Entry [i, j]
of each matrix is the evidence that j is a parent of i.

- Scale: if j sets the scale of i, then log |score of i| varies with j.
- Curvature: i varies with the square of j.
- Location: the scores of i and j are correlated, so they are dependent given all the others.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from rhmc_jax.adaptation import config
from rhmc_jax.adaptation.least_squares import fit_ridge_locations
from rhmc_jax.core.arrays import build_identity, build_indices, matmul, xp
from rhmc_jax.core.density import Evaluation
from rhmc_jax.core.statistics import subsample_particles
from rhmc_jax.frames.affine import Diagonal
from rhmc_jax.frames.coupling import NUM_PARENTS, Coupling
from rhmc_jax.frames.nonlinear import NonlinearFrame, build_identity_nonlinear_frame


class EdgeScores(NamedTuple):
    scale_slopes: Array  # sparse slopes of log |score| in the standardized positions
    scale: Array
    curvature: Array
    location: Array
    skew: Array  # of each coordinate by itself


def guess_nonlinear_frame(particles: Evaluation) -> tuple[NonlinearFrame, Array]:
    """Return a frame with the structure found and rough scales, and whether any was found."""
    size = config.MAX_STRUCTURE_PARTICLES
    particles = jax.tree.map(lambda values: subsample_particles(values, size), particles)
    (dim, count), x, scores = particles.position.shape, particles.position, _score_edges(particles)
    noise = (2 + 2 * math.log(dim)) / count
    nonlinearity = scores.scale_slopes**2 + _keep_row_maxima(scores.curvature)
    is_parent = _choose_parents(nonlinearity, scores, noise)

    shifts = scores.location + scores.curvature
    total = nonlinearity + shifts + config.SCALE_SCORE_WEIGHT * scores.scale
    best, parents = _find_top_k(xp.where(is_parent & ~is_parent[:, None], total, -1), NUM_PARENTS)
    parents, parent_mask = xp.where(best >= 0, parents, 0), (best.T >= 0).astype(x.dtype)
    slopes, shifts = (xp.take_along_axis(m, parents, 1).T for m in (scores.scale_slopes, shifts))
    # Deep in a funnel's neck the smallest error in the location is many scales wide, so a parent
    # that mainly sets the scale gets no location weights.
    scaling = (scores.scale_slopes**2).max(axis=0)[parents.T]
    shift_mask = parent_mask * (scaling < config.MIN_SCALE_SCORE + shifts)

    identity = build_identity_nonlinear_frame(dim, x.dtype)
    slopes = xp.pad(slopes * parent_mask, ((1, 0), (0, 0)))
    weights = identity.coupling.weights._replace(gate=slopes, log_scale=-slopes / 2)
    center = x.mean(axis=1)
    standardization = Diagonal(center, 1.25 * abs(x - center[:, None]).mean(axis=1))
    coupling = Coupling(parents.T, parent_mask, shift_mask, weights)
    coupling = fit_ridge_locations(coupling, standardization.inverse(x))
    has_edge = nonlinearity.max() > config.MIN_EDGE_SCORE * noise
    is_found = has_edge | ((scores.skew**2).max() > config.MIN_SKEW_SCORE * noise)
    return identity._replace(standardization=standardization, coupling=coupling), is_found


def _standardize(rows: Array) -> Array:
    """Rows of mean 0 and variance 1, with their outliers clipped."""
    tiny, limit = np.finfo(rows.dtype).tiny, config.MAX_STANDARDIZED_VALUE
    rows = rows - rows.mean(axis=-1, keepdims=True)
    rows = xp.clip(rows / (abs(rows).mean(axis=-1, keepdims=True) + tiny), -limit, limit)
    rows = rows - rows.mean(axis=-1, keepdims=True)
    return rows / xp.sqrt((rows**2).mean(axis=-1, keepdims=True) + 1e-12)


def _score_edges(particles: Evaluation) -> EdgeScores:
    (dim, count), size = particles.position.shape, abs(particles.gradient)
    x, g = _standardize(xp.stack([particles.position, particles.gradient]))
    skew = (x**2 * x).mean(axis=1)
    square = _standardize(x**2 - x * skew[:, None])  # the part that x itself does not explain
    log_size = xp.log(size + 1e-4 * size.mean(axis=1, keepdims=True) + 1e-30)
    products = matmul(xp.stack([log_size, x, g, x]), xp.stack([x, square, g, x]).mT) / count
    off_diagonal = 1 - build_identity(dim, x)
    # A square is credited with its fraction of what the straight line leaves unexplained.
    partial = products[1] - products[3] * products[1].diagonal()
    explained = xp.stack([partial**2 / (1.001 - products[3] ** 2), products[2] ** 2])
    curvature, location = -xp.log1p(-xp.minimum(explained, 0.999)) / 2 * off_diagonal
    # Matching pursuit gives no slope to a coordinate that is merely correlated with a parent.
    slopes = xp.zeros_like(off_diagonal)
    for _ in range(NUM_PARENTS + 1):
        residual = (products[0] - matmul(slopes, products[3])) * off_diagonal
        slopes += xp.sign(residual) * _keep_row_maxima(abs(residual))
    return EdgeScores(slopes, products[0] ** 2, curvature, location, skew)


def _find_top_k(scores: Array, count: int) -> tuple[Array, Array]:
    """The `count` largest entries of each row, or −1 where it has no more, and their columns."""
    values, columns = [], []
    for _ in range(count):
        values.append(scores.max(axis=1))
        columns.append(scores.argmax(axis=1).astype(np.int32))
        scores = xp.where(build_indices(scores) == columns[-1][:, None], -1, scores)
    return xp.stack(values, axis=1), xp.stack(columns, axis=1)


def _keep_row_maxima(scores: Array) -> Array:
    return xp.where(scores == scores.max(axis=1, keepdims=True), scores, 0)


def _choose_parents(nonlinearity: Array, scores: EdgeScores, noise: float) -> Array:
    """The coordinates that gain more as parents than they would as children."""
    offset, (edge_weight, best_edge_weight) = config.EDGE_SCORE_OFFSET * noise, config.EDGE_WEIGHTS
    excess = xp.maximum(nonlinearity - offset, 0)
    edges = xp.where(nonlinearity > nonlinearity.T, excess, 0)
    gains = edge_weight * edges + best_edge_weight * _keep_row_maxima(edges)
    # A shared mean is the closest neighbor of many coordinates; a link in a chain, of two at most.
    neighbors = xp.maximum(_keep_row_maxima(scores.location) - offset, 0)
    first, second, third = xp.maximum(_find_top_k(neighbors.T, 3)[0].T, 0)
    bonus = config.SHARED_MEAN_WEIGHT * (neighbors.sum(axis=0) - first - second - third / 2)
    bonus += config.SKEW_WEIGHT * xp.maximum(scores.skew**2 - config.SKEW_OFFSET * noise, 0)
    strength = gains.sum(axis=0) + bonus
    is_candidate = strength > edges.sum(axis=1)
    # If two candidates depend on each other, keep the edge from the one with the higher score.
    is_stronger = is_candidate & (strength > strength[:, None])
    gain_as_child = xp.where(is_stronger, excess, edges).sum(axis=1)
    # A false parent keeps its own funnel, so all but the strongest must exceed the noise.
    margin = xp.minimum(config.MIN_EDGE_SCORE * noise, config.MAX_PARENT_MARGIN * strength.max())
    return (gains * ~is_candidate[:, None]).sum(axis=0) + bonus > gain_as_child + margin
