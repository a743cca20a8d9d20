"""Prove that a text's padding cannot reach the outputs, so that its last columns may come and go.

The claim is that each tensor has the same values at the positions which the mask shows, however
many hidden columns follow the text. That holds while no op reads the length as a number, and each
op that works along the text gives the hidden positions no weight. The runtime checks that the
mask shows each row's first position, so that no row is hidden throughout.

An output for each token needs the same claim for the hidden positions that the request has. Then
columns may only be added. A decoder's last real token needs it too, since under a mask with holes
the count of real tokens may point at a hidden one.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tftrt_ext.core.segments import TextInputs
from tftrt_ext.lowering import dims
from tftrt_ext.lowering.analysis.batch_independence import POINTWISE, hides_a_count, worked_along
from tftrt_ext.lowering.analysis.masked_intervals import MaskedIntervals
from tftrt_ext.lowering.builder.arrays import before_casting
from tftrt_ext.lowering.builder.onnx_ops import BATCH_GATHER, RESHAPES
from tftrt_ext.lowering.builder.value import INT32_MAX, INTEGERS, Value

_SIZE_OPERANDS = {"Expand": 1, "Range": 1, "Reshape": 1, "Slice": 2, "Tile": 1}
"""The length may stand here, where it says only how far a tensor goes on."""


def texts(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> tuple[TextInputs, tuple[int, ...]]:
    """Find a mask for which the proof holds, and the outputs that have a value for each token.

    Rows must be known to be independent.
    """
    for mask in inputs:
        if mask.rank != 2 or isinstance(length := mask.shape[1], int) or length.atom is None:
            continue
        given = [x for x in inputs if _depends(x.shape, length.atom)]
        tagging = [x for x in outputs if _depends(x.shape, length.atom)]
        is_plain = all(x.shape == mask.shape and x.dtype in (*INTEGERS, "bool") for x in given)
        if not is_plain or any(
            x.shape[:2] != mask.shape or _depends(x.shape[2:], length.atom) for x in tagging
        ):
            continue
        reads_hidden = bool(tagging) or any(x.op == BATCH_GATHER for x in values)
        # Keras takes any id but 0 for a real token.
        for largest in (INT32_MAX, 1):
            bounds = MaskedIntervals(mask, largest, reads_hidden=reads_hidden)
            if _Proof(bounds, length.atom).holds(values, outputs):
                others = (inputs.index(x) for x in given if x is not mask)
                return (largest, inputs.index(mask), *others), tuple(map(outputs.index, tagging))
    return (), ()


def _depends(shape: Sequence[dims.Dim], length: dims.Atom) -> bool:
    return any(length in dims.origins(dim) for dim in shape)


class _Proof:
    def __init__(self, bounds: MaskedIntervals, length: dims.Atom) -> None:
        self._bounds, self._length = bounds, length
        self._axes = self._bounds.axes
        self._counting: set[Value] = set()
        """These hold the length, or something that follows from it."""
        self._mixed: set[Value] = set()
        """These come after an op along the text, so hidden positions may hold anything."""

    def holds(self, values: Sequence[Value], outputs: Sequence[Value]) -> bool:
        return all(map(self._keeps_claim, values)) and self._counting.isdisjoint(outputs)

    def _keeps_claim(self, x: Value) -> bool:
        operands = [y for y in x.inputs if y is not None]
        counts = [i for i, y in enumerate(x.inputs) if y in self._counting]
        if x.op == "Shape" or (x.on_host and counts):
            items = [dims.Expr({(self._length,): 1})] if x.items is None else [*x.items.flat]
            if _depends(items, self._length) or not self._counting.isdisjoint(dims.sources(items)):
                self._counting.add(x)
            return True
        if counts not in ([], [_SIZE_OPERANDS.get(x.op)]) or hides_a_count(x, self._counting):
            return False
        if sum(self._length in dims.origins(dim) for dim in x.shape) != len(self._axes(x)):
            return False
        if not self._mixed.isdisjoint(operands):
            self._mixed.add(x)
        along = [y for y in operands if self._axes(y)]
        if not along:  # It is new positions, the start of a table, or has nothing to do with them.
            is_prefix = x.op != "Slice" or self._steps_by_one(x)
            return (
                not (counts or self._axes(x)) or not operands or (is_prefix and x.op != "Reshape")
            )
        if x.op in RESHAPES:
            return self._outer_sizes(x) == self._outer_sizes(x.operand())
        if x.op in POINTWISE or x.op == "Tile":
            return all(len(self._axes(y)) <= len(self._axes(x)) for y in along) and (
                x.op == "Transpose" or all(self._is_aligned(y, x) for y in along)
            )
        if x.op == "MatMul":
            return self._sums_no_padding(x)
        if x.op == "Gather" and along == [x.operand(1)]:
            return True
        if x.op == BATCH_GATHER:
            self._mixed.add(x)
            is_plain = along == [x.operand()] and self._axes(x.operand()) == [1]
            return is_plain and self._is_last_token(x.operand(1))
        worked = worked_along(x)
        if worked is None or (x.op != "Concat" and along != [x.operand()]):
            return False
        return all(
            self._ignores_padding(x, axis) for axis in self._axes(along[0]) if axis in worked
        )

    def _is_last_token(self, index: Value) -> bool:
        """Recognise the count of real tokens less 1, which lies in the text however it is cut."""
        index = before_casting(index)
        if index.op == "Max" and len(index.inputs) == 2 and index.operand(1).scalar() == 0:
            index = before_casting(index.operand())
        if index.op not in ("Add", "Sub"):
            return False
        count = before_casting(index.operand())
        return (
            index.operand(1).scalar() == (1 if index.op == "Sub" else -1)
            and count.op == "ReduceSum"
            and "float16" not in (count.dtype, index.dtype)  # It may round past the text's end.
            and count.operand().shape[1:] == (dims.Expr({(self._length,): 1}),)
            and list(worked_along(count) or ()) == [1]
            and self._bounds.counts_tokens(count.operand())
        )

    def _outer_sizes(self, x: Value) -> list[dims.Dim]:
        return [dims.product(x.shape[:axis]) for axis in self._axes(x)]

    def _is_aligned(self, operand: Value, x: Value) -> bool:
        return all(axis + x.rank - operand.rank in self._axes(x) for axis in self._axes(operand))

    def _steps_by_one(self, x: Value) -> bool:
        steps = x.operand(4).const if len(x.inputs) > 4 else np.ones(1)
        return steps is not None and bool((steps == 1).all())

    def _sums_no_padding(self, x: Value) -> bool:
        inner = [(x.operand(0), x.operand(0).rank - 1), (x.operand(1), x.operand(1).rank - 2)]
        along = [(y, axis) for y, axis in inner if axis in self._axes(y)]
        self._mixed.update([x] if along else [])
        batched = [(y, a) for y, _ in inner for a in self._axes(y) if a < y.rank - 2]
        if any(axis + x.rank - y.rank not in self._axes(x) for y, axis in batched):
            return False
        return not along or any(self._bounds.is_zero(y, axis) for y, axis in along)

    def _ignores_padding(self, x: Value, axis: int) -> bool:
        source = x.operand()
        if x.op == "CumSum":  # Padding comes after what it sums, as for RoBERTa's positions.
            return source not in self._mixed and not x.attrs.get("reverse")
        self._mixed.add(x)
        if x.op in ("ReduceMax", "Softmax"):
            return self._bounds.is_outweighed(source, axis)
        if x.op == "ReduceSum":
            return self._bounds.is_zero(source, axis)
        if x.op == "Slice" and self._steps_by_one(x):
            starts, axes = x.operand(1).const, x.operand(3).const
            is_first = starts is not None and not starts[axes % source.rank == axis].any()  # type: ignore[operator]
            return is_first and x.shape[axis] in (1, source.shape[axis])
        return x.op == "Gather" and x.operand(1).scalar() == 0
