"""The layer of the nonlinear frame in which parent coordinates shift and scale their children."""

from collections.abc import Sequence
from typing import NamedTuple

from jax import Array

from rhmc_jax.core.arrays import add_rows, optimization_barrier, take_rows, xp
from rhmc_jax.core.density import Evaluation

NUM_PARENTS = 3


def _sum_weighted_rows(weights: Sequence[Array] | Array, terms: Sequence[Array]) -> list[Array]:
    """Σₖ w[k]·terms[k] for each w in `weights`, where w[k] has a number for each row of a term."""
    products = ([a[:, None] * b for a, b in zip(w, terms, strict=True)] for w in weights)
    return [sum(rest, first) for first, *rest in products]


class ConditionerWeights(NamedTuple):
    """Weights of shape (1 + parents, dim): a constant, then one for each parent's value."""

    log_scale: Array
    gate: Array
    location: Array
    curvature: Array  # of the parents' squares instead
    gated_location: Array
    mixed_location: Array


class Coupling(NamedTuple):
    """x = location + scale·y, where both depend on a few parents that have no parents themselves.

    The form is that of a product of two Gaussian factors, such as a prior and a likelihood. Its
    precision is a sum of two exponentials, of which the gate γ is one's fraction. Its mean varies
    with γ in a centered model and with √(γ(1 − γ)) in a non-centered one.
    A parabola adds curvature.
    """

    parents: Array  # (parents, dim) indices
    parent_mask: Array  # (parents, dim): 1 where that parent is used, else 0
    shift_mask: Array  # (parents, dim): 1 where that parent has ungated location weights
    weights: ConditionerWeights

    @property
    def child_mask(self) -> Array:
        """A column of 1 for each coordinate that has parents, and 0 for the others."""
        return self.parent_mask[0, :, None]

    @property
    def is_scale_parent(self) -> Array:
        """A column that is true for each parent that mainly sets some child's scale."""
        edges = (self.parent_mask - self.shift_mask)[..., None]
        return add_rows(xp.zeros_like(self.child_mask), self.parents, edges) > 0

    @property
    def weight_masks(self) -> ConditionerWeights:
        """1 for each weight that is used."""
        masks = (self.parent_mask, self.shift_mask)
        used, shifting = (xp.concatenate([self.child_mask.T, mask]) for mask in masks)
        return ConditionerWeights(used, used, shifting, shifting, used, used)

    def condition(self, values: Array) -> "Conditional":
        """The affine map of the children at `values`, whose parents are equal in x and in y."""
        weights = ConditionerWeights(*map(xp.multiply, self.weights, self.weight_masks))
        # A kernel that also gathers is not vectorized.
        inputs = [xp.ones_like(values), *optimization_barrier(take_rows(values, self.parents))]
        squares = [inputs[0], *(parent**2 for parent in inputs[1:])]
        outputs = ConditionerWeights(*_sum_weighted_rows(weights, inputs))
        (curvature,) = _sum_weighted_rows([weights.curvature], squares)
        root_odds = xp.exp(xp.clip(outputs.gate, -30, 30) / 2)
        gate = 1 / (1 + root_odds**2)
        mixed_gate = gate * root_odds
        gated, mixed = gate * outputs.gated_location, mixed_gate * outputs.mixed_location
        # A parent must pass unchanged, because its children read it in both directions.
        log_scale = outputs.log_scale + self.child_mask / 2 * xp.log(gate)
        location = outputs.location + curvature + gated + mixed
        terms = (location, log_scale, xp.exp(log_scale), gate, mixed_gate, gated, mixed)
        return Conditional(self.parents, weights, inputs, *terms)

    def forward(self, y: Array) -> tuple[Array, Array]:
        conditional = self.condition(y)
        return conditional.location + conditional.scale * y, conditional.log_scale.sum(axis=0)

    def inverse(self, x: Array) -> Array:
        conditional = self.condition(x)
        return (x - conditional.location) / conditional.scale

    def pull_back_evaluation(self, outer: Evaluation) -> Evaluation:
        return self.condition(outer.position).pull_back_evaluation(outer)


class Conditional(NamedTuple):
    """A coupling's terms at given values of the parents."""

    parents: Array
    weights: ConditionerWeights  # masked
    inputs: list[Array]  # ones, then the parents' values
    location: Array
    log_scale: Array
    scale: Array
    gate: Array
    mixed_gate: Array
    gated: Array  # the two terms of the location that depend on the gate
    mixed: Array

    def _backpropagate(self, by_location: Array, by_log_scale: Array) -> ConditionerWeights:
        """Turn derivatives by the location and the log scale into those by each output."""
        location_by_gate = (self.gate - 1) * self.gated + (self.gate - 0.5) * self.mixed
        return ConditionerWeights(
            log_scale=by_log_scale,
            gate=by_location * location_by_gate + by_log_scale * (self.gate - 1) / 2,
            location=by_location,
            curvature=by_location,
            gated_location=by_location * self.gate,
            mixed_location=by_location * self.mixed_gate,
        )

    def pull_back_evaluation(self, outer: Evaluation) -> Evaluation:
        """`outer` must hold the positions that were conditioned on."""
        offset = outer.position - self.location
        by_output = self._backpropagate(outer.gradient, outer.gradient * offset + 1)
        quadratic = 2 * self.weights.curvature[1:, :, None] * xp.stack(self.inputs[1:])
        linear = xp.stack(self.weights._replace(curvature=0 * self.weights.curvature), axis=1)[1:]
        by_parent = xp.stack(_sum_weighted_rows(linear, by_output))
        by_parent += quadratic * by_output.curvature
        gradient = add_rows(outer.gradient * self.scale, self.parents, by_parent)
        logdensity = outer.logdensity + self.log_scale.sum(axis=0)
        return Evaluation(offset / self.scale, logdensity, gradient)

    def differentiate_by_weights(self, by_shift: Array, by_scaling: Array) -> list[Array]:
        """A quantity's derivative by each row of weights, unmasked.

        It is given the derivatives by a shift of the inner position, and by its log scale.
        """
        by_output = self._backpropagate(-by_shift / self.scale, -by_scaling)
        parents = self.inputs[1:]
        return [
            row
            for name, value in by_output._asdict().items()
            for row in (value, *(value * (p**2 if name == "curvature" else p) for p in parents))
        ]
