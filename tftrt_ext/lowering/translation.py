"""The two questions that the converter asks: which nodes stay out, and what a region becomes."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from tftrt_ext.core.conditions import Conditions
from tftrt_ext.core.graph import Graph, Ref, Region
from tftrt_ext.core.segments import Binding
from tftrt_ext.lowering import emit, exactness, onnx_ops, peephole
from tftrt_ext.lowering.requirements import Checkable
from tftrt_ext.lowering.value import Value
from tftrt_ext.lowering.walk import Walk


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


def refusals(graph: Graph) -> dict[str, str]:
    """The reason for each node that must stay in TensorFlow, except arguments and constants."""
    names = [n.name for n in graph.nodes.values() if n.op != "_Arg" and not graph.is_constant(n)]
    return Walk(graph, names).reasons


def lower(graph: Graph, region: Region, *, eight_bits: bool = False) -> Lowered:
    """The region as an ONNX model, or `Refused`."""
    walk = Walk(graph, region.nodes, eight_bits=eight_bits)
    if walk.reasons:
        raise Refused(walk.reasons)
    outputs: dict[Value, str] = {}
    for ref in region.outputs:
        outputs[_output(walk, ref, outputs)] = str(ref)
    peephole.fold(list(outputs))
    values = peephole.ancestors(list(outputs))
    exactness.mark(values, walk.builder.exact)
    checkable = Checkable(walk.builder.required)
    needed = {*values, *checkable.measured, *checkable.read}
    deciding = emit.shape_deciding(values) | checkable.read
    refs = [ref for ref in dict.fromkeys((*region.inputs, *walk.inputs)) if ref in walk.inputs]
    inputs = {ref: walk.inputs[ref] for ref in refs if walk.inputs[ref] in needed}
    inputs = dict(sorted(inputs.items(), key=lambda item: item[1] in deciding))
    return Lowered(
        emit.to_model(values, list(inputs.values()), outputs),
        tuple(
            (ref, Binding(str(ref), x.dtype, x.static_shape, is_shape=x in deciding))
            for ref, x in inputs.items()
        ),
        tuple(Binding(name, x.dtype, x.static_shape) for x, name in outputs.items()),
        needs_int64=any(ref in walk.narrowing.suspect for ref in region.outputs),
        conditions=checkable.conditions(list(inputs.values())),
    )


def _output(walk: Walk, ref: Ref, taken: dict[Value, str]) -> Value:
    """A value that is no input, no constant, no shape tensor and no other output."""
    value, node = walk.value(ref), walk.graph.nodes[ref.node]
    dtype = walk.graph.spec(ref).dtype
    if dtype != value.dtype:
        attrs = {"to": onnx_ops.type_code(dtype)}
        return Value(value.graph, dtype, value.shape, "Cast", (value,), attrs, node=node)
    if not value.op or value.on_host or value in taken:
        return Value(value.graph, dtype, value.shape, "Identity", (value,), node=node)
    return value
