"""List the tensors whose largest magnitudes the passes want to know from the data."""

from __future__ import annotations

import onnx_ir as ir

from tftrt_ext.precision.editing import (
    BOUNDED,
    FLOAT,
    FLOAT16,
    MATMUL_LIKE,
    REARRANGEMENTS,
    constant,
    name_of,
    nodes_of,
    operand,
    operands,
    reduces_last_axis,
)
from tftrt_ext.precision.pass_options import PassOptions

_FRACTION, _ROW_TOP = "{}/fraction", "{}/row_top"


def tensors(model: ir.Model) -> list[str]:
    """List the tensors that can exceed their inputs' magnitude."""
    graph = model.graph
    skipped = BOUNDED | REARRANGEMENTS | {"Concat", "Constant", "MaxPool", "Pad", "Relu"}
    values = [*graph.inputs]
    values += [value for node in graph if node.op_type not in skipped for value in node.outputs]
    values += [value for node in graph if node.op_type in MATMUL_LIKE for value in operands(node)]
    floats = (
        name_of(value) for value in values if value.dtype == FLOAT and constant(value) is None
    )
    return list(dict.fromkeys(floats))


def fractions(model: ir.Model) -> dict[str, str]:
    """Return the inputs that may be masks, each by the name for its fractional part's peak."""
    inputs = model.graph.inputs if nodes_of(model, "Softmax") else ()
    return {_FRACTION.format(x.name): name_of(x) for x in inputs if x.dtype == FLOAT}


def row_tops(model: ir.Model) -> dict[str, str]:
    """Return what softmaxes read, each by the name for the peak of its rows' maxima.

    One that is spelled out begins with that maximum.
    """
    read = (
        operand(node, 0)
        for node in model.graph
        if node.op_type == "Softmax" or (node.op_type == "ReduceMax" and reduces_last_axis(node))
    )
    scores = (x for x in read if len(x.shape or ()) > 2 and x.dtype in (FLOAT, FLOAT16))
    return {_ROW_TOP.format(x.name): name_of(x) for x in scores}


def highest_row_top(value: ir.Value, options: PassOptions) -> float | None:
    """Return that peak, which is the mask's magnitude if the data had a row masked throughout."""
    return options.peaks.get(_ROW_TOP.format(value.name))


def was_whole(value: ir.Value, options: PassOptions) -> bool:
    """Say whether it is an input in which the data had nothing but 0, 1 and -1.

    A pass may then cast it to an integer, and the guard checks that of each request.
    """
    peaks = options.peaks if options.assumes else {}
    return peaks.get(_FRACTION.format(value.name)) == 0 and peaks.get(name_of(value)) == 1
