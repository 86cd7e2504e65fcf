"""A network's biases, with the shift of batch norm counted as one."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jtrace.graph import walker
from jtrace.graph.affine import SHIFTING, affine_run, constant_operand
from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.walker import Builder


def biased_runs(graph: Graph) -> list[tuple[Value, list[Node]]]:
    """Each run of scaling and shifting that adds weights to a value, with that value."""
    learned = graph.downstream(graph.constants)
    runs, inside = [], set[Value]()
    for value in (*graph.inputs, *(value for node in graph.nodes for value in node.outputs)):
        if value not in graph.varying or value in inside:
            continue
        run = list(affine_run(graph, value))
        inside.update(node.outputs[0] for node in run)
        while run and constant_operand(graph, run[-1]) is None:
            run.pop()
        if any(node.op.name in SHIFTING and constant_operand(graph, node) in learned for node in run):
            runs.append((value, run))
    return runs


def bias_graph(graph: Graph, runs: Sequence[tuple[Value, list[Node]]]) -> Graph:
    """A graph without inputs that gives each run's bias: what the run makes of zeros."""
    builder = Builder()
    builder.nodes += [node for node in graph.nodes if not graph.varies(node)]
    for start, run in runs:
        zeros = builder.call(jnp.zeros, shape=start.shape, dtype=start.dtype)
        builder.keep(run[0]._replace(inputs=tuple(zeros if value is start else value for value in run[0].inputs)))
        builder.nodes += run[1:]
    whole = dataclasses.replace(graph, nodes=tuple(builder.nodes))
    return walker.section(whole, (), [run[-1].outputs[0] for _, run in runs])
