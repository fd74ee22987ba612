"""Posteriors with reference moments, as log densities of one flat, unconstrained vector."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.targets import gym, hierarchical, posteriordb, synthetic
from benchmarks.targets.data import MissingDataError
from benchmarks.targets.target import Target

__all__ = ["TARGET_NAMES", "MissingDataError", "Target", "load_target"]

_BUILDERS: dict[str, Callable[[Path | None], Target]] = {
    "gaussian": lambda _: synthetic.build_gaussian(),
    "banana": lambda _: synthetic.build_banana(),
    "funnel": lambda _: synthetic.build_funnel(),
    "german": gym.build_german,
    "sparse_german": gym.build_sparse_german,
    "irt": lambda _: gym.build_irt(),
    "brownian": lambda _: hierarchical.build_brownian(),
    "volatility": lambda _: gym.build_volatility(),
    "eight_schools": posteriordb.build_eight_schools,
    "centred_schools": posteriordb.build_centred_schools,
    "diamonds": posteriordb.build_diamonds,
    "earnings": posteriordb.build_earnings,
    "kilpisjarvi": posteriordb.build_kilpisjarvi,
    "sblrc": posteriordb.build_sblrc,
    "arK": posteriordb.build_ark,
    "garch": posteriordb.build_garch,
    "gauss_mix": posteriordb.build_gauss_mix,
    "varying_slopes": lambda _: hierarchical.build_varying_slopes(),
}
TARGET_NAMES = tuple(_BUILDERS)


def load_target(name: str, data_directory: Path | None = None) -> Target:
    """Build the target called `name`.

    Args:
        name: One of `TARGET_NAMES`.
        data_directory: Contains `posteriordb/`, a clone of stan-dev/posteriordb, and
            `german_credit/german.data-numeric`, from the UCI Machine Learning Repository.

    Raises:
        MissingDataError: If the target's third-party data is absent.
    """
    if name not in _BUILDERS:
        raise ValueError(f"unknown target {name!r}; choose from {', '.join(TARGET_NAMES)}")
    return _BUILDERS[name](data_directory)
