"""Define the plain values by which every stage refers to a graph's tensors and nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

Shape = tuple[int | None, ...]

OTHER_NAMES = "tf_names"
"""The metadata of a lowered tensor that is also a branch's result: those names, with spaces."""
PROVEN_PEAK = "proven_peak"
"""The metadata of attention's scores: a magnitude that no input can take them past."""
SOFTMAX_GAP = 200
"""A score that is this far below another gets no weight from a softmax."""


class Ref(NamedTuple):
    """Name one output of one node. Outputs are numbered flat, as in a GraphDef."""

    node: str
    port: int = 0

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"


@dataclass(frozen=True)
class TensorSpec:
    """Describe a tensor as far as it is known before it runs."""

    dtype: str
    """TensorFlow's name for it: "float32", "float16", "int64", "bool", "string", "resource"."""
    shape: Shape | None
    """It is None where even the rank is unknown."""


@dataclass(frozen=True)
class Region:
    """Describe a convex set of nodes, which becomes one engine node."""

    nodes: tuple[str, ...]
    """They are in topological order, without the constants that they read."""
    inputs: tuple[Ref, ...]
    """The tensors that come from outside and are not constant."""
    outputs: tuple[Ref, ...]
