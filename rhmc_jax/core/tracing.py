"""A caller's function as a pytree: its traced program is static, and its data are the leaves.

`jax.jit` identifies a function by identity, so it misses any change in what the function reads. A
function that is traced on every call and identified by its program has no stale state, and still
shares compilations with every function that computes the same thing.
"""

import functools
import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.tree_util import Partial

from rhmc_jax.core import jax_internals
from rhmc_jax.core.trees import PackedTree, PyTree, pack

TracedFunction = Partial  # of a `Program` and its data

# Their rules are new closures in every trace. Callers trace the derivative that they need, which
# puts the equations of these rules into the program.
_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
_DERIVATIVE_PARAMETERS = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees")


class Program:
    """A jaxpr without constants, equal to every other that has the same equations."""

    def __init__(self, jaxpr: Jaxpr, output_tree: Any) -> None:
        self.jaxpr, self.output_tree = jaxpr, output_tree
        self._signature = (_compute_signature(jaxpr), output_tree)
        self._hash = hash(self._signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._signature == other._signature

    def __call__(self, data: list[Any], *inputs: PyTree) -> PyTree:
        outputs = jax_internals.eval_jaxpr(self.jaxpr, (), *data, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(self.output_tree, outputs).tree


def trace_function(
    function: Callable[..., PyTree], *inputs: PyTree, args: tuple[PyTree, ...] = ()
) -> tuple[TracedFunction, PyTree]:
    """Trace `function(*inputs, *args)` now. Return a function of `inputs`, and its output shapes.

    Args:
        function: any callable; it need not be hashable.
        inputs: examples, or `jax.ShapeDtypeStruct`s, of the arguments that are passed later.
        args: arguments that are bound now. Their numeric leaves are traced.
    """
    packed = pack(args)

    def call_function(numbers: list[Any], *inputs: PyTree) -> PyTree:
        return function(*inputs, *packed.structure.fill(numbers))

    def make_jaxpr(substitute: Callable[..., Any]) -> tuple[Any, PackedTree]:
        trace = jax.make_jaxpr(lambda *values: pack(call_function(*values)), return_shape=True)
        with jax_internals.bypass_conversion_cache(substitute):
            return trace(packed.numbers, *inputs)

    closed, shapes = make_jaxpr(np.ndarray.view)
    if jax_internals.has_nested_user_function(closed.jaxpr):
        # A nested jit keeps its arrays, and later calls share them.
        with jax_internals.bypass_trace_cache():
            closed, shapes = make_jaxpr(np.copy)
    # Inside shard_map a jaxpr fixes which values vary over the mesh, and `inputs` do not say. A
    # mutable array cannot be data. A new closure shares no compilation, so it is not stale either.
    has_mutable_array = any(isinstance(constant, jax.Ref) for constant in closed.consts)
    if jax.sharding.get_abstract_mesh().manual_axes or has_mutable_array:
        return Partial(call_function, packed.numbers), shapes.tree
    jaxpr = closed.jaxpr
    # Compilation caches keep the jaxpr alive, so it must not refer to the captured arrays.
    variables, debug_info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    jaxpr = Jaxpr((), variables, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info)
    program = _intern_program(Program(jaxpr, jax.tree.structure(shapes)))
    return Partial(program, [*closed.consts, *packed.numbers]), shapes.tree


def describe_input(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    """The type of one particle's value, replicated over the mesh that is set, if any."""
    mesh = jax.sharding.get_abstract_mesh()
    sharding = None if mesh.empty else jax.NamedSharding(mesh, jax.P())
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


@jax.jit
def call_compiled(function: TracedFunction, *inputs: PyTree) -> PyTree:
    return function(*inputs)


def trace_schedule(schedule: Callable[..., PyTree]) -> TracedFunction:
    """Trace a function of the iteration. If it is a pytree, its numbers are data."""
    iteration = describe_input((), np.int32)
    return trace_function(lambda k, function: function(k), iteration, args=(schedule,))[0]


@functools.lru_cache(maxsize=64)
def _intern_program(program: Program) -> Program:
    """Return the first equal instance, which `jit` then compares by identity on each dispatch."""
    return program


def _compute_signature(value: Any) -> Hashable:
    """A hashable value that is equal for two jaxprs, or parameters, only if they compute alike."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        constants = tuple(map(_hash_array, getattr(value, "consts", ())))
        return constants, _compute_jaxpr_signature(getattr(value, "jaxpr", value))
    if isinstance(value, tuple | list):
        return tuple(map(_compute_signature, value))
    return value if isinstance(value, Hashable) else object()


def _compute_jaxpr_signature(jaxpr: Jaxpr) -> Hashable:
    indices: dict[Any, int] = {}

    def identify_atom(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _hash_array(atom.val)
        return atom.aval, indices.setdefault(atom, len(indices))

    def identify_equation(equation: Any) -> Hashable:
        ignored = _DERIVATIVE_PARAMETERS if equation.primitive.name in _CUSTOM_DERIVATIVES else ()
        parameters = tuple(
            (name, _compute_signature(value))
            for name, value in equation.params.items()
            if name not in ignored
        )
        atoms = tuple(map(identify_atom, [*equation.invars, *equation.outvars]))
        return equation.primitive, parameters, atoms, equation.ctx

    inputs = tuple(map(identify_atom, [*jaxpr.constvars, *jaxpr.invars]))
    iterate_equations = tuple(map(identify_equation, jaxpr.eqns))
    return inputs, iterate_equations, tuple(map(identify_atom, jaxpr.outvars))


def _hash_array(array: Any) -> Hashable:
    """Identify an array that stays inside the program, as those of a nested `jit` do."""
    if isinstance(array, jax.Ref) or jax_internals.is_traced(array):
        return id(array)
    if jax.dtypes.issubdtype(getattr(array, "dtype", None), jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return hashlib.blake2b(np.asarray(array).tobytes(), digest_size=16).digest()
