"""`save` and `load`: a state as plain arrays in one npz file, described by a JSON header."""

import json
import os
import uuid
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from rhmc_jax.backends.float64 import export_arrays
from rhmc_jax.core.arrays import is_x64_enabled
from rhmc_jax.core.conversion import convert_position
from rhmc_jax.core.jax_internals import is_traced
from rhmc_jax.core.trees import PyTree
from rhmc_jax.frames.affine import LowRank
from rhmc_jax.io import layout_json
from rhmc_jax.io.key_table import AFFINE_KINDS, ArraySpec, build_key_table
from rhmc_jax.sampling.state import State

FORMAT, VERSION = "rhmc_jax checkpoint", 1
_REMEDY = "Load another copy, or write a new one with rhmc.save."


def save(path: str | os.PathLike[str], state: State) -> None:
    """Write `result.state` to exactly `path`. A save that fails leaves the old file intact.

    Args:
        path: the file to write.
        state: the state of one run, outside any transformation.
    """
    _check_savable(state)
    header = _build_header(state)
    specs = jax.tree.leaves(build_key_table(header, state.layout))
    leaves = jax.tree.leaves(state)
    arrays = {spec.key: np.asarray(leaf) for spec, leaf in zip(specs, leaves, strict=True)}
    target = Path(path).resolve()
    # A rename is atomic only within one file system, so the temporary file is beside the target.
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with temporary.open("xb") as file:
            np.savez(file, header=json.dumps(header), allow_pickle=False, **arrays)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: str | os.PathLike[str], like: PyTree = None) -> State:
    """Read a state for `resume`. Nothing in the file is executed.

    Args:
        path: a file written by `save`, in this release or an earlier one.
        like: one position, such as `init`. It is needed only if a position holds more than dicts,
            lists and tuples of arrays, and is checked against the file whenever it is given.
    """
    like = convert_position("like", like)
    header, arrays = _read_archive(path)
    try:
        layout = layout_json.rebuild_layout(header["position"], like, not header["viewed"])
        table = build_key_table(header, layout)
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r}). {_REMEDY}") from error
    state = jax.tree.map(lambda spec: _get_array(path, arrays, spec), table)
    with jax.enable_x64(layout.dtype == np.float64 or is_x64_enabled()):
        return export_arrays(jax.device_put(state))


def _check_savable(state: State) -> None:
    if not isinstance(state, State):
        raise TypeError(f"save takes a path and result.state; got {type(state).__name__}.")
    if is_traced(state):
        raise TypeError("A traced state cannot be saved: return it from jit or vmap, then save it.")
    if batch := np.shape(state.warmed_up):
        raise ValueError(
            f"This state holds a batch of runs, of shape {batch}. Save them one at a time, as "
            "jax.tree.map(lambda v: v[i], state)."
        )
    if not all(getattr(leaf, "is_fully_addressable", True) for leaf in jax.tree.leaves(state)):
        raise ValueError("This state is spread over several processes: gather it on one first.")


def _build_header(state: State) -> dict[str, Any]:
    affine = state.frame.affine
    return {
        "format": FORMAT,
        "version": VERSION,
        "position": layout_json.describe_layout(state.layout),
        "viewed": state.metadata.has_postprocess_fn,
        "num_particles": len(state.ensemble.point.untransformed.logdensity),
        "affine": AFFINE_KINDS[type(affine)],
        "rank": len(affine.stretch) if isinstance(affine, LowRank) else 0,
        "warp": state.frame.nonlinear is not None,
        "key": state.metadata.key_impl,
    }


def _read_archive(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                arrays = {name: np.asarray(archive[name]) for name in archive}
            header = json.loads(str(arrays.pop("header")))
            is_checkpoint, is_newer = header["format"] == FORMAT, header["version"] > VERSION
        # Damage surfaces in the zip, the array or the JSON reader, each with errors of its own.
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"{path} is truncated, damaged or not a checkpoint ({error}). {_REMEDY}"
            ) from error
        except (KeyError, TypeError):
            is_checkpoint = False
    if not is_checkpoint:
        raise ValueError(f"{path} is an archive, but not a checkpoint. {_REMEDY}")
    if is_newer:
        raise ValueError(
            f"{path} has format version {header['version']}, and this release reads up to "
            f"{VERSION}. Upgrade rhmc-jax."
        )
    return header, arrays


def _get_array(path: Any, arrays: dict[str, np.ndarray], spec: ArraySpec) -> np.ndarray:
    if spec.key not in arrays:
        raise ValueError(f"{path} lacks the array {spec.key}. {_REMEDY}")
    array = arrays[spec.key]
    # Counters are as wide as the x64 setting made them; a float must keep every bit.
    is_counter = array.dtype.kind == spec.dtype.kind == "i"
    if array.shape != spec.shape or not (is_counter or array.dtype == spec.dtype):
        raise ValueError(
            f"{path} holds {spec.key} as {array.dtype}{list(array.shape)}, where "
            f"{spec.dtype}{list(spec.shape)} is expected. {_REMEDY}"
        )
    return array.astype(spec.dtype, copy=False)
