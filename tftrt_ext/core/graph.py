"""One TensorFlow function as plain values: what the segmenter and the lowering read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Shape = tuple[int | None, ...]

PARTS = "parts"
"""The attribute of a node that stands for several, such as a loop with its lists: a `Function`."""
OTHER_NAMES = "tf_names"
"""The metadata of a lowered tensor that is also a branch's result: those names, with spaces."""


class Ref(NamedTuple):
    """One output of one node. Outputs are numbered flat, as in a GraphDef."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


@dataclass(frozen=True)
class TensorSpec:
    """What is known of a tensor before it runs."""

    dtype: str
    """TensorFlow's name for it: "float32", "float16", "int64", "bool", "string", "resource"."""
    shape: Shape | None
    """None where even the rank is unknown."""


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    operands: Mapping[str, Ref | tuple[Ref, ...]]
    """Inputs by the OpDef's argument names, in its order. A list argument is a tuple."""
    attrs: Mapping[str, Any]
    """Attributes with defaults filled in, as str, int, float, bool, tuples, arrays or dtype names.

    Those that the operands imply (`T`, `Tidx`, `N`) and those that start with "_" are left out.
    """
    outputs: tuple[TensorSpec, ...]
    after: tuple[str, ...] = ()
    """Control inputs."""

    @property
    def inputs(self) -> tuple[Ref, ...]:
        flat: list[Ref] = []
        for operand in self.operands.values():
            flat.extend([operand] if isinstance(operand, Ref) else operand)
        return tuple(flat)

    def inner_nodes(self) -> Iterator[Node]:
        """Those that compute something in its functions, at any depth."""
        for function in (value for value in self.attrs.values() if isinstance(value, Function)):
            for node in function.graph.nodes.values():
                if node.op not in ("_Arg", "NoOp") and not function.graph.is_constant(node):
                    yield node
                    yield from node.inner_nodes()


@dataclass(frozen=True)
class Graph:
    """A function with its calls inlined. Its arguments are nodes whose op is "_Arg"."""

    nodes: Mapping[str, Node]
    """In topological order."""
    results: tuple[Ref, ...]
    constants: Mapping[Ref, np.ndarray] = field(default_factory=dict)
    """Every tensor whose value is known, read-only.

    These are `Const` nodes, reads of variables that nothing writes, the handles of those
    variables (with the variable's value, for `ResourceGather`), static dimensions, and whatever
    follows from them. A node whose outputs are all here is never lowered.
    """

    def spec(self, ref: Ref) -> TensorSpec:
        return self.nodes[ref.node].outputs[ref.port]

    def is_constant(self, node: Node) -> bool:
        ports = range(len(node.outputs))
        return bool(ports) and all(Ref(node.name, port) in self.constants for port in ports)


@dataclass(frozen=True)
class Function:
    """A graph that a node holds as an attribute, such as a loop's body."""

    graph: Graph = field(repr=False)
    args: tuple[str, ...] = field(repr=False)
    digest: str
    """Of what it computes."""

    def passes_on(self, index: int) -> bool:
        """Whether this result is the argument at the same place."""
        ref = self.graph.results[index]
        while self.graph.nodes[ref.node].op == "Identity":
            (ref,) = self.graph.nodes[ref.node].inputs
        return ref.node == self.args[index]


@dataclass(frozen=True)
class Region:
    """A convex set of nodes, which becomes one engine node."""

    nodes: tuple[str, ...]
    """In topological order, without the constants that they read."""
    inputs: tuple[Ref, ...]
    """The tensors that come from outside and are not constant."""
    outputs: tuple[Ref, ...]
