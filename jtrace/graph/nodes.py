"""A traced computation as a flat list of nodes, and one shared instance for each content."""

import collections
import dataclasses
import functools
import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_SHORT_LITERAL_BYTES = 32


class Value:
    """An array that a graph computes with. `aval` is JAX's type for it, and `literal` its content if that is fixed."""

    __slots__ = ("aval", "literal")

    def __init__(self, aval: Any, literal: Any = None) -> None:
        self.aval = aval
        self.literal = literal

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """What a node does.

    Attributes:
        name: A JAX primitive's name, or "relu". A faster form of an operation keeps its name and params.
        params: The primitive's parameters.
        function: From the operands to a list of results.
        content: Equal for two operations only if they compute the same, derivatives included.
        bodies: The graphs inside a loop, a branch or a custom derivative.
        pure: False if it has an effect or calls back into Python.
        batched: `function` takes and gives arrays that depend on the input with one more axis, for the examples.
        primitive: JAX's own, unless this is a custom derivative or one of jtrace's functions.
    """

    name: str
    params: Mapping[str, Any]
    function: Callable[..., Sequence[Any]]
    content: Hashable
    bodies: tuple[Graph, ...] = ()
    pure: bool = True
    batched: bool = False
    primitive: Any = None


class Node(NamedTuple):
    """One operation. `scope` is the `jax.named_scope` that it ran in."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    scope: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in the order in which they run. Weights are `constants`: typed here, and passed in with each run."""

    inputs: tuple[Value, ...]
    constants: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def __repr__(self) -> str:
        return f"Graph({len(self.nodes)} nodes)"

    def downstream(self, sources: Sequence[Value]) -> frozenset[Value]:
        """The sources, and all values that are computed from any of them."""
        found = set(sources)
        for node in self.nodes:
            if not found.isdisjoint(node.inputs):
                found.update(node.outputs)
        return frozenset(found)

    @functools.cached_property
    def varying(self) -> frozenset[Value]:
        """The values that depend on the inputs."""
        return self.downstream(self.inputs)

    def varies(self, node: Node) -> bool:
        return not self.varying.isdisjoint(node.inputs)

    @functools.cached_property
    def producers(self) -> dict[Value, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def readers(self) -> dict[Value, list[Node]]:
        readers = collections.defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                readers[value].append(node)
        return readers

    def only_reader(self, value: Value) -> Node | None:
        """The node that reads a value, if nothing else needs that value."""
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 and value not in self.outputs else None

    def all_nodes(self) -> Iterator[Node]:
        """The nodes, with those inside loops, branches and custom derivatives."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies:
                yield from body.all_nodes()


def array_content(array: Any) -> bytes:
    data = np.asarray(array).tobytes()
    return data if len(data) <= _SHORT_LITERAL_BYTES else hashlib.sha256(data).digest()


def _content(graph: Graph) -> Hashable:
    """The graph with numbers in place of its values."""
    given = (*graph.inputs, *graph.constants)
    numbers = {value: number for number, value in enumerate(given)}

    def label(value: Value) -> Hashable:
        return numbers[value] if value.literal is None else (value.aval, array_content(value.literal))

    steps = []
    for node in graph.nodes:
        steps.append((node.op.content, node.scope, *map(label, node.inputs)))
        for value in node.outputs:
            numbers[value] = len(numbers)
    return len(graph.inputs), tuple(value.aval for value in given), tuple(steps), tuple(map(label, graph.outputs))


_known: weakref.WeakValueDictionary[Hashable, Graph] = weakref.WeakValueDictionary()


def canonical(graph: Graph) -> Graph:
    """The one instance with this content. Graphs compare by identity, so JAX then finds what it compiled for it."""
    return _known.setdefault(_content(graph), graph)
