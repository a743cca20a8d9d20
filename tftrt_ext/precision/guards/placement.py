"""Choose the tensors that the guard watches: as few as show every overflow that matters.

An infinity or a NaN mostly spreads to the outputs, so those are watched. Another tensor is watched
only where an op could turn one into a wrong finite number, as a maximum or a comparison does.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection
from typing import NamedTuple

import onnx_ir as ir

from tftrt_ext.precision.editing import (
    COMPARISONS,
    FLOAT,
    FLOAT16,
    RESHAPES,
    constant,
    consumers,
    made_by,
    nodes_of,
    op_types,
    operand,
    operands,
    scalar,
)
from tftrt_ext.precision.fp16.fp32_rules import HALF_MAX, PIN
from tftrt_ext.precision.guards.magnitudes import Magnitudes
from tftrt_ext.precision.guards.propagation import (
    CLAMPS,
    EACH,
    INFINITIES,
    MOVES,
    NANS,
    SELECTIONS,
    Kind,
    Propagation,
)
from tftrt_ext.precision.tensorrt_8 import non_finite

MASK = "reads_mask"
"""The metadata of a node whose operand is a mask of attention, which may hold infinities."""
FLOAT_MAX = 3e38
_ALL = NANS | INFINITIES
_PASS_ON_MASKS = MOVES | SELECTIONS | op_types("Add Div Log LogSoftmax Max Min Mul Sub TopK")
_PARTIAL = op_types("Acos Acosh Asin Atanh Exp Log Pow Sqrt Div Reciprocal")
"""Ops that can make a NaN of finite operands, or an infinity that later becomes one."""
_DIFFER_ON_NAN = op_types("Conv ConvTranspose Relu")
"""TensorFlow's kernels for these differ in where a NaN goes, so the source has the last word."""


class Watch(NamedTuple):
    value: ir.Value
    limit: float | None
    """The magnitude that it must stay under. None where it must only not be NaN."""
    is_wide: bool


def watches(
    model: ir.Model, precision: str, shape_inputs: Collection[str], *, is_typed: bool
) -> list[Watch]:
    """Choose what to watch. Without strong types, each node without a pin computes in 16 bits."""
    return _Placement(model, precision, shape_inputs, is_typed).watches()


def _is_float(value: ir.Value) -> bool:
    """Say whether it is a float other than FP8, which TensorRT lets nothing but a DQ read."""
    return value.dtype is not None and value.dtype.is_floating_point() and value.dtype.bitwidth > 8


class _Placement:
    def __init__(
        self, model: ir.Model, precision: str, shape_inputs: Collection[str], is_typed: bool
    ) -> None:
        self._graph, self._is_typed = model.graph, is_typed
        self._has_range = precision in ("FP32", "BF16")
        self._nodes = [n for n in nodes_of(model) if n.op_type not in ("Shape", "Size")]
        self._bounds = Magnitudes(model)
        self._inputs = [x for graph in model.graphs() for x in graph.inputs]
        self._from_data = {x for x in self._inputs if x.name not in shape_inputs}
        self._masked: set[ir.Value] = set()
        """Tensors that hold infinities on purpose, as masked logits do."""
        for node in self._nodes:
            if not self._from_data.isdisjoint(operands(node)) or node.op_type == "Scan":
                self._from_data.update(node.outputs)
            if self._is_masked(node):
                self._masked.update(node.outputs)
            for value in node.outputs:
                self._bounds[value]
        self._propagation = Propagation(self._nodes, self._bounds)

    def watches(self) -> list[Watch]:
        first = [x for x in self._graph.inputs if _is_float(x) and self._is_watched_first(x)]
        kinds = self._forward(first)
        found = [Watch(x, self._limit(x), self._is_wide(x)) for x in first]
        # What is sure to be noticed from any element, and from each that the outputs depend on.
        shown: dict[ir.Value, Kind] = {}
        safe: dict[ir.Value, Kind] = {}
        made = [value for node in self._nodes for value in node.outputs]
        for value in filter(_is_float, [*made[::-1], *self._inputs]):
            if value in first:
                continue
            shown[value], safe[value] = self._backward(value, shown, safe)
            present = kinds[value] | self._saturates_for_readers(value)
            if (
                self._is_inner(value)
                or not present & ~safe[value]
                or self._has_shared_source(value)
            ):
                continue
            # A model tells -0 from 0 by comparing its reciprocal, which is then infinite.
            is_compared = all(node.op_type in COMPARISONS for node, _ in consumers(value))
            infinities = present & INFINITIES & (~safe[value] if is_compared else _ALL)
            if infinities and value not in self._masked:
                found.append(Watch(value, self._limit(value), self._is_wide(value)))
                shown[value] = safe[value] = _ALL
            elif present & NANS & ~safe[value]:
                found.append(Watch(value, None, self._is_wide(value)))
                shown[value], safe[value] = shown[value] | NANS, safe[value] | NANS
        return found

    def _is_inner(self, value: ir.Value) -> bool:
        return value in self._propagation.scores or value in self._propagation.fused

    def _has_shared_source(self, value: ir.Value) -> bool:
        """Say whether it only rearranges or shrinks a tensor that is read in several layouts.

        One watch on that tensor then stands for all of them, and has nothing to transpose.
        """
        is_shared = len(consumers(value)) > 1
        while node := made_by(value, "Div", "Transpose", *RESHAPES):
            value = operand(node, 0)
            may_grow = node.op_type == "Div" and not abs(scalar(operand(node, 1))) >= 1
            if may_grow or self._is_inner(value):
                return False
            if is_shared or len(consumers(value)) > 1:
                return True
        return False

    def _forward(self, watched: Collection[ir.Value]) -> dict[ir.Value, Kind]:
        """Return what each tensor may hold in a request that the watched inputs let pass."""
        kinds: dict[ir.Value, Kind] = collections.defaultdict(lambda: Kind.NONE)
        kinds.update({x: Kind.NAN for x in self._graph.inputs if _is_float(x) and x not in watched})
        for node in self._nodes:
            found = Kind.NAN if self._may_make_nan(node) else Kind.NONE
            is_narrowing = node.op_type == "Cast" or not self._is_typed
            has_wide_operand = False
            for index, value in enumerate(node.inputs):
                if value is None or not _is_float(value):
                    continue
                present = kinds[value]
                if is_narrowing and value not in watched and self._saturates(value, node):
                    present, has_wide_operand = present | Kind.SATURATED, True
                for kind in (kind for kind in EACH if kind in present):
                    effect = self._propagation.effect(node, index, kind)
                    found |= effect.becomes if effect else Kind.NONE
            if node.outputs[0] in self._bounds.rms_norms and found & INFINITIES:
                found = found & ~INFINITIES | Kind.FALSE_NAN  # It is divided by an infinite root.
            only_moves = node.op_type in MOVES | SELECTIONS | CLAMPS | {"Relu"}
            grows = has_wide_operand or not only_moves or not _is_float(operand(node, 0))
            for value in filter(_is_float, node.outputs):
                overflows = grows and self._is_narrow(node) and self._is_large(value)
                kinds[value] = found | Kind.SATURATED if overflows else found
        return kinds

    def _backward(
        self, value: ir.Value, shown: dict[ir.Value, Kind], safe: dict[ir.Value, Kind]
    ) -> tuple[Kind, Kind]:
        anywhere, where_read = Kind.NONE, _ALL
        if value.is_graph_output():  # A loop's next step starts from clean values.
            where_read = Kind.NAN if value.graph is self._graph else Kind.NONE
        for node, index in consumers(value):
            results = [y for y in node.outputs if y in safe]
            for kind in EACH:
                effect = self._propagation.effect(node, index, kind)
                if effect is None or any(effect.becomes not in safe[y] for y in results):
                    where_read &= ~kind
                elif effect.always_shows and any(effect.becomes in shown[y] for y in results):
                    anywhere |= kind
        return anywhere, anywhere | where_read

    def _is_watched_first(self, value: ir.Value) -> bool:
        """Say whether one watch on an input stands for one before each op that could lose its NaN.

        That is not for an input that may well hold such values: a mask, or one that the graph
        tests for them.
        """
        pending, reached, is_at_risk = [(value, True)], {value}, False
        while pending:
            x, is_itself = pending.pop()
            for node, index in consumers(x):
                is_mask = node.outputs[0] in self._propagation.scores and node.op_type == "Add"
                is_tested = node.op_type in ("IsInf", "IsNaN") or MASK in node.metadata_props
                if is_itself and (is_mask or is_tested):
                    return False
                is_at_risk |= node.op_type in _DIFFER_ON_NAN
                is_at_risk |= self._propagation.effect(node, index, Kind.NAN) is None
                for y in (y for y in node.outputs if _is_float(y) and y not in reached):
                    reached.add(y)
                    pending.append((y, is_itself and node.op_type in MOVES | SELECTIONS))
        return is_at_risk

    def _is_masked(self, node: ir.Node) -> bool:
        if non_finite.HIDDEN in node.metadata_props:
            return True
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            return not abs(node.attributes["value"].as_tensor().numpy().item()) < FLOAT_MAX
        return node.op_type in _PASS_ON_MASKS and any(
            x in self._masked or (constant(x) is not None and self._bounds[x].peak >= FLOAT_MAX)
            for x in operands(node)
        )

    def _may_make_nan(self, node: ir.Node) -> bool:
        op, result = node.op_type, node.outputs[0]
        if any(math.isnan(scalar(x)) and _is_one_number(x) for x in operands(node)):
            return True
        if result not in self._from_data or not _is_float(result):
            return False
        if op in ("Mul", "Softmax", "LogSoftmax", "Sub") and not self._masked.isdisjoint(
            operands(node)
        ):
            return result not in self._propagation.scores
        if op not in _PARTIAL:
            return False
        low, high = self._bounds[operand(node, op == "Div")]
        if op == "Exp":
            return high > 80 and not made_by(operand(node, 0), "Sub")
        if op == "Pow":
            return not (low > 0 or (scalar(node.inputs[1]) % 1 == 0 <= scalar(node.inputs[1])))
        if op in ("Div", "Reciprocal"):
            return low <= 0 <= high
        return low < 0 if op == "Sqrt" else low <= 0 if op == "Log" else True

    def _is_narrow(self, node: ir.Node) -> bool:
        """Say whether it computes with FP16's range."""
        if self._has_range or node.op_type in ("Constant", "Scan"):
            return False
        if self._is_typed:
            return any(x.dtype == FLOAT16 for x in node.outputs)
        return PIN not in node.metadata_props

    def _is_wide(self, value: ir.Value) -> bool:
        if self._is_typed or self._has_range:
            return value.dtype == FLOAT
        return PIN in (value.producer() or value).metadata_props

    def _is_large(self, value: ir.Value) -> bool:
        return self._bounds[value].peak > HALF_MAX and value not in self._masked

    def _saturates(self, value: ir.Value, reader: ir.Node) -> bool:
        """Say whether an FP32 tensor may overflow on its way into that node."""
        producer = value.producer()
        is_rounded = value.dtype == FLOAT16 or (producer is not None and self._is_narrow(producer))
        is_new = not is_rounded and constant(value) is None
        return is_new and self._is_narrow(reader) and self._is_large(value)

    def _saturates_for_readers(self, value: ir.Value) -> Kind:
        found = any(self._saturates(value, node) for node, _ in consumers(value))
        return Kind.SATURATED if found else Kind.NONE

    def _limit(self, value: ir.Value) -> float:
        producer = value.producer()
        is_narrow = producer is not None and self._is_narrow(producer)
        return HALF_MAX if is_narrow or self._saturates_for_readers(value) else FLOAT_MAX


def _is_one_number(value: ir.Value) -> bool:
    return (array := constant(value)) is not None and array.size == 1
