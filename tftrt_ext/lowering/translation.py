"""Tell the converter which nodes stay in TensorFlow, and what a region becomes in ONNX."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tftrt_ext.core.conditions import Conditions
from tftrt_ext.core.graph import Ref, Region
from tftrt_ext.core.segments import Binding, TextInputs
from tftrt_ext.graph.function import Function
from tftrt_ext.lowering import angle_tables, dims, grouped_heads
from tftrt_ext.lowering.analysis import (
    batch_independence,
    keep_boxes_fp32,
    layer_bounds,
    length_independence,
)
from tftrt_ext.lowering.builder import emit, onnx_ops, peephole
from tftrt_ext.lowering.builder.requirements import Checkable
from tftrt_ext.lowering.builder.value import Value
from tftrt_ext.lowering.walk import NO_FLOAT64, Axis, Walk


class Refused(Exception):
    """Some nodes cannot be part of this region."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__("; ".join(f"{name}: {reason}" for name, reason in reasons.items()))
        self.reasons = reasons


@dataclass(frozen=True)
class Lowered:
    model: ir.Model
    inputs: tuple[tuple[Ref, Binding], ...]
    """The shape inputs come last. Those that neither model nor conditions need are left out."""
    outputs: tuple[Binding, ...]
    needs_int64: bool
    conditions: Conditions
    meeting_axes: tuple[tuple[tuple[int, int], ...], ...]
    """Pairs of (input, axis) that the graph broadcasts against each other, or needs to be equal."""
    has_independent_rows: bool
    text_inputs: TextInputs
    text_outputs: tuple[int, ...]


def refusals(graph: Function) -> dict[str, str]:
    """Return the reason for each node that stays in TensorFlow, except arguments and constants."""
    names = [n.name for n in graph.nodes.values() if n.op != "_Arg" and not graph.is_constant(n)]
    return Walk(graph, names).reasons


def lower(
    graph: Function,
    region: Region,
    *,
    eight_bits: bool = False,
    equal: Mapping[Axis, Axis] | None = None,
) -> Lowered:
    """Lower the region, or raise `Refused`. Axes that `equal` maps to one must be equal."""
    walk = Walk(graph, region.nodes, eight_bits=eight_bits, equal=equal)
    wide = {ref.node: NO_FLOAT64 for ref in region.outputs if graph.spec(ref).dtype == "float64"}
    if walk.reasons or wide:
        raise Refused(wide | walk.reasons)
    outputs: dict[Value, str] = {}
    for ref in region.outputs:
        outputs[_output(walk, ref, outputs)] = str(ref)
    grouped_heads.merge_around_softmaxes(list(outputs))
    peephole.fold(list(outputs))
    values = peephole.ancestors(list(outputs))
    if angle_tables.tabulate(values):
        values = peephole.ancestors(list(outputs))
    edges = walk.inputs | dict(zip(region.outputs, outputs, strict=True))
    boxes = {edges[ref] for ref in keep_boxes_fp32.at_edges(graph, region) if ref in edges}
    keep_boxes_fp32.mark(values, walk.builder.exact | boxes)
    layer_bounds.mark_scores(values)
    checkable = Checkable(walk.builder.required)
    needed = {*values, *checkable.measured, *checkable.read}
    deciding = emit.shape_deciding(values) | checkable.read
    refs = [ref for ref in dict.fromkeys((*region.inputs, *walk.inputs)) if ref in walk.inputs]
    inputs = {ref: walk.inputs[ref] for ref in refs if walk.inputs[ref] in needed}
    inputs = dict(sorted(inputs.items(), key=lambda item: item[1] in deciding))
    tensors = [x for x in inputs.values() if x not in deciding]
    model = emit.to_model(values, list(inputs.values()), outputs)
    # A batched gather's offsets read the batch size and the length, which no proof would allow.
    for value, hint in walk.builder.hints.items():
        if isinstance(hint, onnx_ops.BatchGather):
            value.op, value.inputs, value.attrs = onnx_ops.BATCH_GATHER, tuple(hint), {}
    ends = peephole.ancestors(list(outputs)), tensors, list(outputs)
    has_rows = len(tensors) == len(inputs) and batch_independence.are_independent(*ends)
    text_inputs, text_outputs = length_independence.texts(*ends) if has_rows else ((), ())
    return Lowered(
        model,
        tuple(
            (ref, Binding(str(ref), x.dtype, x.static_shape, is_shape=x in deciding))
            for ref, x in inputs.items()
        ),
        tuple(Binding(name, x.dtype, x.static_shape) for x, name in outputs.items()),
        needs_int64=any(ref in walk.narrowing.suspect for ref in region.outputs),
        conditions=checkable.conditions(list(inputs.values())),
        meeting_axes=tuple(sorted(set(_meeting(walk, tensors)))),
        has_independent_rows=has_rows,
        text_inputs=text_inputs,
        text_outputs=text_outputs,
    )


def _meeting(walk: Walk, inputs: list[Value]) -> Iterator[tuple[tuple[int, int], ...]]:
    places = {value: index for index, value in enumerate(inputs)}

    def axes(dim: dims.Dim) -> list[tuple[int, int]]:
        sizes = (atom.args for atom in dims.origins(dim) if atom.kind == "size")
        return [(places[value], axis) for value, axis in sizes if value in places]

    for left, relation, right in walk.builder.required if len(inputs) > 1 else ():
        for a, b in itertools.product(axes(left), axes(right)) if relation != "<=" else ():
            # In products of sizes, which factor meets which is only a guess.
            if a[0] != b[0] and (a[1] == b[1] or len(axes(left)) == 1):
                yield min(a, b), max(a, b)


def _output(walk: Walk, ref: Ref, taken: dict[Value, str]) -> Value:
    """Return an output as a value that is no input, constant, shape tensor or other output."""
    value, node = walk.value(ref), walk.graph.nodes[ref.node]
    dtype = walk.graph.spec(ref).dtype
    if dtype != value.dtype:
        attrs = {"to": onnx_ops.type_code(dtype)}
        return Value(value.graph, dtype, value.shape, "Cast", (value,), attrs, node=node)
    if not value.op or value.on_host or value in taken:
        return Value(value.graph, dtype, value.shape, "Identity", (value,), node=node)
    return value
