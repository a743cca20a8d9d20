"""Find where each dimension that a profile bounds comes from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tftrt_ext.core.segments import Segment
from tftrt_ext.data.batches import Request
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.partition import roles
from tftrt_ext.partition.model import PartitionedModel


@dataclass(frozen=True)
class Bound:
    input: int
    axis: int
    """For a shape input, the place among its values."""
    origin: str
    by_contents: bool
    """Two requests of the same shapes may differ in it."""


def bounds(partitioned: PartitionedModel, segment: Segment, recording: Recording) -> list[Bound]:
    """Find the origins. The graph says what contents may decide, and the data can clear it."""
    if not (seen := recording.by_node.get(segment.name)):
        return []
    function, at = partitioned.place_of(segment.name)
    graph = function.analysis.graph
    inputs = {arg: name for name, arg in function.inputs.items()}
    origins = roles.sized_by_contents(graph)
    found = []
    for index, ref in enumerate((*at.tensors, *at.shape_values)):
        binding, node = segment.inputs[index], graph.nodes[ref.node]
        if binding.is_shape:
            axes = list(range(min((len(shapes[index]) for shapes in seen), default=0)))
        else:
            axes = [axis for axis, size in enumerate(binding.shape) if size is None]
        for axis in axes:
            sizes = [(s[index][axis], r) for s, r in seen.items() if axis < len(s[index])]
            varies = len({size for size, _ in sizes}) > 1
            leader, by_contents = _leader(sizes, varies), False
            if ref.node in inputs:
                part = "value" if binding.is_shape else "axis"
                origin = f"{part} {axis} of the input {inputs[ref.node]!r}"
            elif leader and varies:
                origin = leader
            elif binding.is_shape and not varies:
                continue
            elif ref.node in origins and not leader:
                first = origins[ref.node]
                origin, by_contents = f"what {first.op} {first.name} finds in a request", True
            elif node.op == "_Arg":
                origin = f"the argument {node.name} of {function.label}"
            else:
                origin = f"{node.op} {node.name}"
            found.append(Bound(index, axis, origin, by_contents))
    return found


def _leader(sizes: Sequence[tuple[int, Request]], varies: bool) -> str | None:
    """Name the request's dimension that these sizes always equal, or are one multiple of."""
    if not sizes:
        return None
    first, example = max(sizes, key=lambda pair: pair[0])
    for name, array in example.inputs.items():
        for axis, unit in enumerate(array.shape):
            factor = first // unit if varies and unit else 1
            others = ((size, r.inputs[name].shape) for size, r in sizes if name in r.inputs)
            if all(
                (size,) == tuple(factor * n for n in dims[axis : axis + 1]) for size, dims in others
            ):
                return f"{f'{factor} times ' * (factor != 1)}axis {axis} of the input {name!r}"
    return None
