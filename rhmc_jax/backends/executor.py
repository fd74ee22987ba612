"""The executor, which evaluates the target, runs transitions and runs loops for `sample`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from rhmc_jax.backends import platform
from rhmc_jax.backends.batching import evaluate_density
from rhmc_jax.backends.sharding import ParticleSharding
from rhmc_jax.core.control import apply_if, select
from rhmc_jax.core.density import Density, Evaluation
from rhmc_jax.core.prng import RandomStream
from rhmc_jax.core.trees import Value
from rhmc_jax.frames.base import Composed, Frame, Point, evaluate_in_frame
from rhmc_jax.kernels import synchronous
from rhmc_jax.kernels.synchronous import EnsembleState, TransitionRequest, TransitionResult

T = TypeVar("T")

_MAX_BLOCK_LENGTH = 32  # draws; enough to hide the cost of a call
_jit = functools.cache(platform.jit)


@dataclasses.dataclass(frozen=True)
class Executor:
    """Compiles every function, so the ensemble stays on its devices and only scalars leave them.

    Outside a transformation, loops and branches run in Python. That compiles only the branches
    taken, and leaves room for progress and interrupts. Inside one they are staged.
    """

    density: Density
    sharding: ParticleSharding
    num_particles: int
    is_traced: bool
    max_block_size: int = 2**24  # elements in a block of draws
    uses_host_memory: bool = False  # whether results are NumPy arrays

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Run a pure, module-level `function` of pytrees of arrays."""
        if self.is_traced:
            return _jit(function)(*args)
        inputs, outputs = jax.tree.leaves(args), _jit_with_forwarding(function)(*args)
        leaves, treedef = jax.tree.flatten(outputs, lambda node: isinstance(node, _InputIndex))
        leaves = [inputs[leaf] if isinstance(leaf, _InputIndex) else leaf for leaf in leaves]
        return jax.tree.unflatten(treedef, leaves)

    def run_loop(self, condition: Callable[[T], Value], body: Callable[[T], T], state: T) -> T:
        if self.is_traced:
            return jax.lax.while_loop(condition, body, state)
        while condition(state):
            state = body(state)
        return state

    def apply_if(self, condition: Value, function: Callable[[T], T], state: T) -> T:
        return apply_if(condition if self.is_traced else bool(condition), function, state)

    def evaluate(self, positions: Array) -> Evaluation:
        return self.map_particles(_evaluate, positions)

    def postprocess(self, positions: Array) -> Array | None:
        """The reported coordinates of an ensemble or a block, or None if they are the positions."""
        has_function = self.density.postprocess_fn is not None
        return self.map_particles(_postprocess, positions) if has_function else None

    def run_transitions(self, request: TransitionRequest, record: bool = False) -> TransitionResult:
        """Run `request`, of at most `block_length` draws, which are returned if `record` is set."""
        (affine, nonlinear, is_nonlinear), ensemble, parameters, num_draws, thin = request
        # Outside a transformation, warm-up and sampling share one program of `block_length`.
        length = 1 if self.is_traced and not record else self.block_length
        counts = (num_draws > np.arange(length, dtype=np.int32)) * thin

        def run_in_frame(frame: Frame, counts: Array) -> Any:
            def run_shard(shard: tuple[Point, Array], first_particle: np.uint32) -> Any:
                stream = RandomStream(ensemble.key_data, ensemble.iteration, first_particle)
                own = parameters._replace(step_size_multiplier=shard[1])
                args = (self.sharding, self.density, frame, shard[0], own, stream, counts)
                return self.compile(_run_transitions)(*args)[: None if record else 2]

            return self.map_shards(run_shard, (ensemble.point, parameters.step_size_multiplier))

        if nonlinear is None or not (self.is_traced or is_nonlinear):
            point, *outputs = run_in_frame(affine, counts)
        elif not self.is_traced:
            point, *outputs = run_in_frame(Composed(nonlinear, affine), counts)
        else:  # both are compiled, and the one that is not in use makes no transitions
            composed = run_in_frame(Composed(nonlinear, affine), counts * is_nonlinear)
            plain = run_in_frame(affine, counts * ~is_nonlinear)
            point, *outputs = select(is_nonlinear, composed, plain)
        iteration = ensemble.iteration + (num_draws * thin).astype(np.uint32)
        return TransitionResult(EnsembleState(point, ensemble.key_data, iteration), *outputs)

    @property
    def block_length(self) -> int:
        draw_size = (self.density.layout.size + 1) * self.num_particles
        return min(max(self.max_block_size // draw_size, 1), _MAX_BLOCK_LENGTH)

    def map_particles(self, function: Callable[..., T], positions: Array) -> T:
        """`function(sharding, density, positions)`, which must treat each particle separately."""
        compiled = functools.partial(self.compile(function), self.sharding, self.density)
        return self.map_shards(lambda shard, _: compiled(shard), positions)

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Compile a program that holds the density."""
        return _jit(function)

    def map_shards(self, function: Callable[[Any, np.uint32], T], particles: Any) -> T:
        """`function(shard, first_particle)` for each shard that is called separately, joined."""
        return function(particles, np.uint32(0))

    def reserve_cores(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


@jax.tree_util.register_static
class _InputIndex(int):
    """Stands for an input that is returned unchanged, which XLA would copy."""


@functools.cache
def _jit_with_forwarding(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def mark_inputs(*args: Any) -> Any:
        indices = {id(leaf): _InputIndex(i) for i, leaf in enumerate(jax.tree.leaves(args))}
        return jax.tree.map(lambda leaf: indices.get(id(leaf), leaf), function(*args))

    return platform.jit(mark_inputs)


def _evaluate(sharding: ParticleSharding, density: Density, positions: Array) -> Evaluation:
    return sharding.split(evaluate_density(density, sharding.split(positions)))


def _postprocess(sharding: ParticleSharding, density: Density, positions: Array) -> Array:
    assert density.postprocess_fn is not None
    function = jax.vmap(density.postprocess_fn, 1, 1)
    return sharding.split((jax.vmap(function) if positions.ndim > 2 else function)(positions)[0])


def _run_transitions(
    sharding: ParticleSharding, density: Density, frame: Frame, point: Point, *args: Any
) -> Any:
    evaluate = functools.partial(_jit(_evaluate), sharding, density)
    evaluate_point = functools.partial(evaluate_in_frame, evaluate, frame)
    return sharding.split(synchronous.run_transitions(evaluate_point, sharding.split(point), *args))
