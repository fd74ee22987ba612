"""A position's layout as JSON, and back."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from rhmc_jax.core.trees import Layout, PyTree, TreeStructure

Json = dict[str, Any]

_SEQUENCES = {"list": list, "tuple": tuple}


def describe_layout(layout: Layout) -> Json:
    """The tree of nodes, and the path, shape and type of each array in it."""
    structure, paths = layout.structure, layout.list_paths()
    arrays = [
        {"path": jax.tree_util.keystr(path), "shape": list(shape), "dtype": dtype.name}
        for path, shape, dtype in zip(paths, layout.shapes, layout.dtypes, strict=True)
    ]
    return {"tree": _describe_node(structure.treedef), "arrays": arrays}


def rebuild_layout(description: Json, like: PyTree, check_shapes: bool) -> Layout:
    """The layout that `description` describes, made of the nodes of `like` if there is one."""
    arrays = description["arrays"]
    if like is None:
        like = _rebuild_node(description["tree"])
        if len(jax.tree.leaves(like)) != len(arrays):
            raise _build_like_error("leaves that are not arrays")
    else:
        # `sample` may have switched to float64, whatever the types of its `init`.
        is_wide = all(array["dtype"] == "float64" for array in arrays)
        given = Layout.infer(like).widen() if is_wide else Layout.infer(like)
        _check_equal(description, describe_layout(given), check_shapes)
    shapes = tuple(tuple(array["shape"]) for array in arrays)
    dtypes = tuple(jnp.dtype(array["dtype"]) for array in arrays)
    return Layout(TreeStructure.split(like)[0], shapes, dtypes)


def _describe_node(treedef: Any) -> Json | None:
    if treedef.node_data() is None:
        return None
    kind, keys = treedef.node_data()
    node = {
        "type": kind.__name__,
        "children": [_describe_node(child) for child in treedef.children()],
    }
    if kind is dict and all(type(key) in (str, int) for key in keys):
        node["keys"] = list(keys)
    return node


def _rebuild_node(node: Json | None) -> PyTree:
    if node is None:
        return 0.0
    kind, children = node["type"], [_rebuild_node(child) for child in node["children"]]
    if "keys" in node:
        return dict(zip(node["keys"], children, strict=True))
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](children)
    if kind == "NoneType":
        return None
    raise _build_like_error(
        "keys that are not strings or integers" if kind == "dict" else f"a {kind}"
    )


def _build_like_error(cause: str) -> ValueError:
    return ValueError(
        f"A position in this checkpoint holds {cause}, which a file of plain arrays cannot "
        "rebuild. Pass one position, such as init, as in load(path, like=init)."
    )


def _check_equal(saved: Json, given: Json, check_shapes: bool) -> None:
    def describe(array: Json | None) -> str:
        if array is None:
            return "nothing more"
        # A constraint may change an array's shape, as a simplex does.
        shape = array["shape"] if check_shapes else ""
        return f"position{array['path']} of {array['dtype']}{shape}"

    remedy = "Pass a position of the run that was saved."
    for old, new in itertools.zip_longest(saved["arrays"], given["arrays"]):
        if describe(old) != describe(new):
            raise ValueError(
                f"The checkpoint has {describe(old)}, but like has {describe(new)}. {remedy}"
            )
    if saved["tree"] != given["tree"]:
        raise ValueError(
            f"The checkpoint has the structure {_format_node(saved['tree'])}, but like has "
            f"{_format_node(given['tree'])}. {remedy}"
        )


def _format_node(node: Json | None) -> str:
    children = map(_format_node, node["children"] if node else ())
    return "*" if node is None else f"{node['type']}({', '.join(children)})"
