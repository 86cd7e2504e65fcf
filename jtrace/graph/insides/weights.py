"""A network's weight matrices: their names, and the order in which the input meets them."""

import collections
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jtrace.core.binding import bind, is_array
from jtrace.graph import walker
from jtrace.graph.insides.opening import opened
from jtrace.graph.nodes import Graph, Node, Value
from jtrace.graph.operations import CONVOLUTION, PRODUCT
from jtrace.graph.program import Model, Program
from jtrace.graph.taps import tapped_name
from jtrace.graph.tracing import unwrapped

_KINDS = {CONVOLUTION: "conv", PRODUCT: "dense", "gather": "embedding"}
_WEIGHT_NAMES = {"value", "kernel", "weight", "embedding", "embeddings", "w"}


def has_layers(graph: Graph) -> bool:
    return any(node.op.name in (CONVOLUTION, PRODUCT) for node in graph.nodes)


def _layer_name(path: str) -> str:
    parts = path.removeprefix("params.").split(".")
    while len(parts) > 1 and parts[-1] in _WEIGHT_NAMES:
        parts.pop()
    return ".".join(parts)


def constant_names(model: Model, program: Program) -> tuple[str, ...]:
    """The layer that each constant belongs to, as the model calls it; "" where it does not say."""
    model = unwrapped(model)
    if isinstance(model, Program):
        return (*model.names, *[""] * (len(program.constants) - len(model.names)))
    function, args, kwargs = bind(model).parts()
    leaves = jax.tree.leaves_with_path([function, *args, kwargs])
    paths = [
        jax.tree_util.keystr(path[1:] or path, simple=True, separator=".") for path, leaf in leaves if is_array(leaf)
    ]
    # A Keras model is no pytree, but it lists its variables.
    variables = getattr(function, "weights", ()) if hasattr(function, "trainable_variables") else ()
    listed = {id(variable.value): variable.path.replace("/", ".") for variable in variables}
    paths += [listed.get(id(array), "") for array in program.constants[len(paths) :]]
    return tuple(map(_layer_name, paths))


def first_uses(graph: Graph) -> dict[int, Node]:
    """For each constant, by its number, the node at which it first meets the input; in the order of those nodes."""
    uses: dict[int, Node] = {}

    def step(node: Node, sources: list[frozenset[int]]) -> list[frozenset[int]]:
        numbers = frozenset[int]().union(*sources)
        if not graph.varies(node):
            return [numbers] * len(node.outputs)
        uses.update({number: node for number in sorted(numbers - uses.keys())})
        return [frozenset()] * len(node.outputs)

    start = {value: frozenset([number]) for number, value in enumerate(graph.constants)}
    walker.walk(graph, start, step, absent=lambda value: frozenset())
    return uses


def _place_name(graph: Graph, node: Node) -> str:
    """The first tap after a layer and before the next one, or else the scope that it runs in."""
    reader: Node | None = node
    while (
        reader and (reader := graph.only_reader(reader.outputs[0])) and reader.op.name not in _KINDS and reader.outputs
    ):
        if name := tapped_name(reader):
            return name
    return node.scope


def _is_matrix(value: Value) -> bool:
    """Not a vector, even one that was given more axes to broadcast."""
    rank = len(value.shape)
    return rank > 1 and jnp.issubdtype(value.dtype, jnp.floating) and (rank == 2 or value.size > max(value.shape))


def named_layers(graph: Graph, names: Sequence[str]) -> dict[str, tuple[int, Node]]:
    """Each weight matrix's name, with its number among the constants and its first use, from the input on."""
    layers: dict[str, tuple[int, Node]] = {}
    counts: collections.Counter[str] = collections.Counter()
    for number, node in first_uses(graph).items():
        name, kind = names[number], _KINDS.get(node.op.name)
        # Without a name, only its use tells a weight matrix from a mask or a stack of biases.
        if not _is_matrix(graph.constants[number]) or "bias" in name or not (name or kind or node.op.bodies):
            continue
        kind = kind or node.op.name
        name = name or _place_name(graph, node) or f"{kind}_{counts[kind]}"
        counts[kind] += 1
        layers[f"{name}#{number}" if name in layers else name] = number, node
    return layers


def weight_matrices(graph: Graph, names: Sequence[str]) -> dict[str, int]:
    """Each weight matrix's name and its number among the constants, from the output to the input."""
    layers = named_layers(opened(graph, has_layers), names)
    return {name: number for name, (number, _) in reversed(layers.items())}
