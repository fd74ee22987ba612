"""The layer of the nonlinear frame that skews each coordinate independently."""

from typing import NamedTuple

from jax import Array

from rhmc_jax.core.arrays import xp
from rhmc_jax.core.density import Evaluation


class Jet(NamedTuple):
    """A function of one coordinate at some points, with its first two derivatives there."""

    value: Array
    slope: Array
    curvature: Array


class InverseDerivatives(NamedTuple):
    """The jet of the inverse map, and that jet's derivatives."""

    jet: Jet
    by_position: Jet
    by_parameters: list[Jet]


class SinhArcsinhFrame(NamedTuple):
    """A hyperbola for each coordinate, of slope exp(−skew) far left and exp(skew) far right.

    It is the sinh-arcsinh map of Jones and Pewsey (2009) with linear tails, and the opposite
    skew is its inverse. The center stays within ±2 and the width above 0.5, because a fit would
    otherwise use a sharp corner to hide a tail.
    """

    skew: Array
    center: Array
    log_width: Array

    def _compute_jet(self, y: Array, sign: int) -> tuple[Jet, tuple[Array, ...]]:
        """The jet of the map (`sign` 1) or of its inverse (−1), and its intermediate terms."""
        growth, center = xp.exp(sign * self.skew)[:, None], 2 * xp.tanh(self.center / 2)[:, None]
        cosh, sinh, offset = (growth + 1 / growth) / 2, (growth - 1 / growth) / 2, y - center
        radius = xp.sqrt(0.25 + xp.exp(2 * self.log_width)[:, None] + offset**2)
        value, side = center + cosh * offset + sinh * radius, offset / radius
        jet = Jet(value, cosh + sinh * side, sinh * (1 - side**2) / radius)
        return jet, (center, cosh, sinh, offset, radius, side)

    def forward(self, y: Array) -> tuple[Array, Array]:
        x, slope, _ = self._compute_jet(y, 1)[0]
        return x, xp.log(slope).sum(axis=0)

    def inverse(self, x: Array) -> Array:
        return self._compute_jet(x, -1)[0].value

    def pull_back_evaluation(self, outer: Evaluation) -> Evaluation:
        y, slope, curvature = self._compute_jet(outer.position, -1)[0]
        logdensity = outer.logdensity - xp.log(slope).sum(axis=0)
        return Evaluation(y, logdensity, (outer.gradient - curvature / slope) / slope)

    def differentiate_inverse(self, x: Array) -> InverseDerivatives:
        jet, (center, cosh, sinh, offset, radius, side) = self._compute_jet(x, -1)
        by_x = Jet(jet.slope, jet.curvature, -3 * jet.curvature * side / radius)
        by_skew = Jet(
            -sinh * offset - cosh * radius, -cosh * side - sinh, cosh * (side**2 - 1) / radius
        )
        rate = center**2 / 4 - 1
        by_center = Jet(rate * (by_x.value - 1), rate * by_x.slope, rate * by_x.curvature)
        rate = sinh * xp.exp(2 * self.log_width)[:, None] / radius
        by_width = Jet(rate, -rate * side / radius, rate * (3 * side**2 - 1) / radius**2)
        return InverseDerivatives(jet, by_x, [by_skew, by_center, by_width])
