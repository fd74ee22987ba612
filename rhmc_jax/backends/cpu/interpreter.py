"""`vmap` for a CPU: the particles stay on the last axis of every value along the way.

JAX's own moves them to the front. A CPU's vector lanes then run along the model's axes, which are
often short, and sums and gathers go element by element. With the particles last, each operation of
the model is done on whole vectors of them.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal

from rhmc_jax.backends.cpu.rules import RULES, Operand, Operation


def vmap_trailing_axis(function: Callable[[Array], Any], columns: Array) -> Any:
    """As `jax.vmap(function, -1, -1)(columns)`."""
    *shape, count = columns.shape
    example = jax.ShapeDtypeStruct(shape, columns.dtype)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    outputs = _interpret(program, [Operand(columns, True)], count)
    return jax.tree.unflatten(jax.tree.structure(shapes), [v.broadcast(count) for v in outputs])


def _interpret(program: Any, inputs: Sequence[Operand], count: int) -> list[Operand]:
    jaxpr, constants = program.jaxpr, [Operand(constant, False) for constant in program.consts]
    environment = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Operand:
        return Operand(atom.val, False) if isinstance(atom, Literal) else environment[atom]

    for equation in jaxpr.eqns:
        with equation.ctx.manager:
            results = _apply_equation(Operation(equation, [*map(read, equation.invars)], count))
        environment.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _apply_equation(op: Operation) -> list[Operand]:
    name = op.equation.primitive.name
    if not any(operand.is_batched for operand in op.operands):
        return [Operand(array, False) for array in op.bind(*op.arrays)]
    if name == "jit":
        return _interpret(op.params["jaxpr"], op.operands, op.batch_size)
    if name == "scan" and not op.equation.effects:
        return _apply_scan(op)
    rule = _apply_custom_jvp if name == "custom_jvp_call" else RULES.get(name)
    results = (rule and rule(op)) or op.apply_with_vmap(*op.arrays)
    return [Operand(array, True) for array in results]


def _apply_custom_jvp(op: Operation) -> list[Array]:
    """The value by this interpreter, and the derivative, which only `run` can need, by `vmap`."""
    is_batched, count = [v.is_batched for v in op.operands], op.batch_size

    @jax.custom_jvp
    def call(*arrays: Any) -> list[Array]:
        outputs = _interpret(op.params["call_jaxpr"], [*map(Operand, arrays, is_batched)], count)
        return [value.broadcast(count) for value in outputs]

    call.defjvp(lambda arrays, tangents: jax.jvp(op.apply_with_vmap, arrays, tangents))
    return call(*op.arrays)


def _apply_scan(op: Operation) -> list[Operand]:
    body, count, arrays = op.params["jaxpr"], op.batch_size, op.arrays
    # What is scanned over, or stacked, has one more axis outside the body than inside.
    num_unscanned = _count_same_rank(op.equation.invars, body.jaxpr.invars)
    num_carried = _count_same_rank(op.equation.outvars, body.jaxpr.outvars)
    num_constants, is_batched = num_unscanned - num_carried, [v.is_batched for v in op.operands]
    # A carry that does not depend on the particles, such as an index, must not get their axis.
    while True:
        dependent = _find_batched_outputs(body.jaxpr, is_batched)
        carried = [*map(operator.or_, is_batched[num_constants:num_unscanned], dependent)]
        if carried == is_batched[num_constants:num_unscanned]:
            break
        is_batched[num_constants:num_unscanned] = carried
    flags = carried + dependent[num_carried:]

    def broadcast_flagged(values: list[Operand]) -> list[Any]:
        return [v.broadcast(count) if f else v.array for v, f in zip(values, flags, strict=False)]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        inputs = [*map(Operand, [*arrays[:num_constants], *carry, *slices], is_batched)]
        results = broadcast_flagged(_interpret(body, inputs, count))
        return results[:num_carried], results[num_carried:]

    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    first = broadcast_flagged(op.operands[num_constants:num_unscanned])
    last, stacked = jax.lax.scan(step, first, arrays[num_unscanned:], **options)
    return [*map(Operand, last + stacked, flags)]


def _count_same_rank(outer: list[Any], inner: list[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _find_batched_outputs(jaxpr: Any, is_batched: list[bool]) -> list[bool]:
    """Which outputs may depend on a batched input."""
    dependent = {
        id(variable) for variable, flag in zip(jaxpr.invars, is_batched, strict=True) if flag
    }
    for equation in jaxpr.eqns:
        if not dependent.isdisjoint(map(id, equation.invars)):
            dependent.update(map(id, equation.outvars))
    return [id(atom) in dependent for atom in jaxpr.outvars]
