"""Folding batch norm, or any other scale and shift of each channel, into the convolution before it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jtrace.graph.affine import SCALING, affine_run, constant_operand
from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.operations import CONVOLUTION, REARRANGING, moved_axis
from jtrace.graph.walker import Builder, rewrite


def _channel_steps(graph: Graph, convolution: Node) -> list[tuple[Node, Value]]:
    """The nodes after a convolution that scale or shift each channel as a whole, with their constants."""
    steps = []
    channel: int | None = convolution.op.params["dimension_numbers"].out_spec[1]
    for node in affine_run(graph, convolution.outputs[0]):
        if channel is None:
            break
        if node.op.name in REARRANGING:
            channel = moved_axis(node, channel)
        elif constant := constant_operand(graph, node):
            if constant.size not in (1, *constant.shape[channel : channel + 1]):
                break
            steps.append((node, constant))
    return steps


def _apply_steps(*constants: jax.Array, names: tuple[str, ...], start: int) -> jax.Array:
    """What the steps make of the number `start`, for each channel, in at least float32."""
    operations: dict[str, Any] = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide}
    result = jnp.full(1, start, jnp.float32)
    for name, constant in zip(names, constants, strict=True):
        result = operations[name](result, jnp.ravel(constant))
    return result


def _along(vector: jax.Array, axis: int, rank: int, dtype: jnp.dtype) -> jax.Array:
    return vector.reshape([-1 if place == axis else 1 for place in range(rank)]).astype(dtype)


def _scaled(kernel: jax.Array, gain: jax.Array, axis: int) -> jax.Array:
    return (kernel * _along(gain, axis, kernel.ndim, gain.dtype)).astype(kernel.dtype)


def _fold(builder: Builder, node: Node, steps: list[tuple[Node, Value]]) -> Sequence[Value]:
    def apply(steps: list[tuple[Node, Value]], start: int) -> Value:
        names = tuple(step.op.name for step, _ in steps)
        return builder.call(_apply_steps, *(constant for _, constant in steps), names=names, start=start)

    numbers, (x, kernel), (y,) = node.op.params["dimension_numbers"], node.inputs, node.outputs
    gain = apply([step for step in steps if step[0].op.name in SCALING], start=1)
    kernel = builder.call(_scaled, kernel, gain, axis=numbers.rhs_spec[0])
    bias = builder.call(_along, apply(steps, start=0), axis=numbers.out_spec[1], rank=len(y.shape), dtype=y.dtype)
    builder.keep(node._replace(inputs=(x, kernel)))
    return [builder.call(jax.lax.add, y, bias)]


def fold_into_convolutions(graph: Graph, most_weights: float) -> Graph:
    """Folds into each convolution whose kernel has at most `most_weights` values."""
    folded: set[Value] = set()

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not folded.isdisjoint(node.outputs):
            original = graph.producers[node.outputs[0]]
            return [node.inputs[0 if original.inputs[0] in graph.varying else 1]]
        if node.op.name != CONVOLUTION or node.inputs[1].size > most_weights:
            return None
        original = graph.producers[node.outputs[0]]
        x, kernel = original.inputs
        steps = _channel_steps(graph, original) if x in graph.varying and kernel not in graph.varying else []
        if not any(step.op.name in SCALING for step, _ in steps):
            return None
        folded.update(step.outputs[0] for step, _ in steps)
        return _fold(builder, node, steps)

    return rewrite(graph, rule)
