"""Frames: changes of variables in which a target is close to a standard normal."""

from rhmc_jax.frames.affine import Dense, Diagonal, LowRank
from rhmc_jax.frames.base import Composed, Frame, Identity

__all__ = ["Composed", "Dense", "Diagonal", "Frame", "Identity", "LowRank"]
