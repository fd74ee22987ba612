"""Readers for third-party data, none of which is stored in this repository."""

import importlib.util
import json
import runpy
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

_POSTERIORDB_ROOT = "posteriordb/posterior_database"


class MissingDataError(Exception):
    """A target's data is absent; the message names the missing file or package."""


def find_data_file(data_directory: Path | None, relative_path: str) -> Path:
    if data_directory is None:
        raise MissingDataError(f"requires a data directory that contains {relative_path}")
    path = Path(data_directory) / relative_path
    if not path.is_file():
        raise MissingDataError(f"{path} does not exist")
    return path


def _read_zipped_json(data_directory: Path | None, subdirectory: str, name: str) -> Any:
    with zipfile.ZipFile(
        find_data_file(data_directory, f"{_POSTERIORDB_ROOT}/{subdirectory}/{name}.json.zip")
    ) as archive:
        return json.loads(archive.read(f"{name}.json"))


def read_posteriordb_data(data_directory: Path | None, name: str) -> dict[str, np.ndarray]:
    fields = _read_zipped_json(data_directory, "data/data", name)
    return {key: np.asarray(value, float) for key, value in fields.items()}


def read_posteriordb_draws(data_directory: Path | None, name: str) -> np.ndarray:
    """Read Stan's constrained reference draws, as draws × parameters in the model's order."""
    chains = _read_zipped_json(data_directory, "reference_posteriors/draws/draws", name)
    return np.concatenate([np.column_stack(list(chain.values())) for chain in chains])


def read_gym_arrays(relative_path: str) -> dict[str, Any]:
    """Execute an inference-gym array file by path, because importing it requires TensorFlow."""
    spec = importlib.util.find_spec("inference_gym")
    if spec is None or spec.origin is None:
        raise MissingDataError("requires the package inference-gym")
    return runpy.run_path(str(Path(spec.origin).parent / f"{relative_path}.py"))
