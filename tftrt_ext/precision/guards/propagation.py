"""Say what each op makes of an infinity or a NaN among its operands."""

from __future__ import annotations

import enum
from typing import NamedTuple

import onnx_ir as ir

from tftrt_ext.precision.editing import (
    ATTENTIONS,
    COMPARISONS,
    NORMS,
    RESHAPES,
    constant,
    made_by,
    only_consumer,
    op_types,
    operand,
    operands,
    scalar,
    weights_of,
)
from tftrt_ext.precision.fp16.fp32_rules import HALF_MAX
from tftrt_ext.precision.guards.magnitudes import Magnitudes


class Kind(enum.Flag):
    """Name the kinds of value that a tensor may hold besides the source's finite numbers."""

    NONE = 0
    NAN = enum.auto()
    """A NaN that the source has too."""
    SATURATED = enum.auto()
    """An infinity where the source has a number of that sign which is too large for FP16."""
    FALSE_INF = enum.auto()
    """An infinity where the source may have any number."""
    FALSE_NAN = enum.auto()


NANS = Kind.NAN | Kind.FALSE_NAN
INFINITIES = Kind.SATURATED | Kind.FALSE_INF
EACH = (Kind.NAN, Kind.SATURATED, Kind.FALSE_INF, Kind.FALSE_NAN)


class Effect(NamedTuple):
    """Say what one kind of value becomes. With `Kind.NONE` the op gives the source's result."""

    becomes: Kind
    always_shows: bool = False
    """Whether it reaches the result from any element. Otherwise the op may have no use for it."""


LOST = None
"""The op may give a wrong result that is finite."""
_HARMLESS = Effect(Kind.NONE)

MOVES = op_types("Abs Cast Concat DepthToSpace Expand Flatten Identity Neg SpaceToDepth Tile") | {
    *("Transpose", "ReverseSequence", *RESHAPES)
}
SELECTIONS = op_types(
    "Gather GatherElements GatherND Pad ScatterElements ScatterND Slice Split Trilu Where"
)
CLAMPS = op_types(
    "Clip GlobalMaxPool HardSigmoid Max MaxPool Min QuantizeLinear ReduceMax ReduceMin"
)
"""What these make of a NaN is up to the backend."""
_ARITHMETIC = op_types(
    "Add Asinh AveragePool BatchNormalization Ceil Conv ConvTranspose Cosh CumSum Div Einsum Floor "
    "Gemm GlobalAveragePool LeakyRelu Log LogSoftmax MatMul Mul Pow PRelu ReduceL1 ReduceL2 "
    "ReduceMean ReduceProd ReduceSum ReduceSumSquare RotaryEmbedding Round Sinh Sqrt Sub Sum"
)
_NAN_OF_INFINITY = NORMS | op_types("Cos InstanceNormalization Sin Softsign Tan")
_FLAT_AT_BOTH_ENDS = op_types("Atan Erf Sigmoid Tanh")
_FLAT_BELOW = op_types("Elu Exp Relu Selu Softmax Softplus")
_KEEP_NAN = op_types("Acos Acosh Asin Atanh Attention HardSwish Reciprocal")
"""LSTM and GRU are not among them, since a kernel may clip its gates, as ONNX Runtime's do."""
_ELEMENTWISE = op_types("Add Cast Clip Div Erf HardSigmoid Mul Pow Sigmoid Softplus Sub Tanh")
_AROUND_SCORES = op_types("Add Cast Div Expand Mul Sub Transpose Where") | {*RESHAPES}
_AFTER_A_PRODUCT = op_types("Add BatchNormalization Cast Mul Sub Transpose") | {*RESHAPES}
_SMALL = 4096.0
_MANY_CHANNELS = 16


class Propagation:
    def __init__(self, nodes: list[ir.Node], bounds: Magnitudes) -> None:
        self._bounds = bounds
        self._gates = set(filter(_is_gate, nodes))
        self.scores: set[ir.Value] = set()
        """These lead from attention's first MatMul to its softmax. A watch would undo a fusion."""
        self.fused: set[ir.Value] = set()
        """These lie between a dense layer and its ReLU. The layer's input is cheaper to watch."""
        for node in nodes:
            if node.op_type == "Relu":
                self.fused.update(_back_to_dense_layer(operand(node, 0)))
            if node.op_type == "Softmax" and (path := _back_to_product(operand(node, 0))):
                self.scores.update(path)
                for total in filter(None, (made_by(value, "Add") for value in path)):
                    self.scores.update(y for x in operands(total) for y in _back_from_bias(x))

    def effect(self, node: ir.Node, index: int, kind: Kind) -> Effect | None:
        op, result, is_nan = node.op_type, node.outputs[0], kind in NANS
        if node in self._gates:
            return _HARMLESS
        if op in COMPARISONS or op in ("IsInf", "IsNaN"):
            is_decided = any(abs(scalar(x)) < HALF_MAX for x in operands(node))
            return (
                _HARMLESS if kind is Kind.NAN or (kind is Kind.SATURATED and is_decided) else LOST
            )
        if op == "Cast" and not (result.dtype and result.dtype.is_floating_point()):
            return LOST
        if op in MOVES or op in SELECTIONS:
            return Effect(kind, op in MOVES)
        if op in CLAMPS:
            is_bounded = op == "QuantizeLinear" or self._bounds[result].peak < HALF_MAX
            return LOST if kind is not Kind.SATURATED else _HARMLESS if is_bounded else Effect(kind)
        if op in _NAN_OF_INFINITY:
            return Effect(kind if is_nan else Kind.FALSE_NAN, True)
        if is_nan:
            # TensorRT's convolutions keep a NaN in their ReLU. Its MatMuls make it 0.
            if op == "Relu" and not _follows(operand(node, 0), "Conv"):
                return LOST
            keeps = op in _ARITHMETIC | _FLAT_AT_BOTH_ENDS | _FLAT_BELOW | _KEEP_NAN
            return Effect(kind, _reads_everything(node)) if keeps else LOST
        if op in _ARITHMETIC or (op in ATTENTIONS and index == 2):
            return self._of_arithmetic(node, index, kind)
        if kind is Kind.FALSE_INF:
            return Effect(kind, True) if op == "Relu" and _is_spread(operand(node, 0)) else LOST
        if op in _FLAT_AT_BOTH_ENDS or (op in ATTENTIONS and index == 3):
            return _HARMLESS
        if op in _FLAT_BELOW:
            return Effect(Kind.FALSE_NAN if op == "Softmax" else kind)
        return LOST

    def _of_arithmetic(self, node: ir.Node, index: int, kind: Kind) -> Effect | None:
        """Say what becomes of an infinity."""
        op = node.op_type
        if (op == "Div" and index) or (op == "Pow" and (index or not scalar(node.inputs[1]) > 0)):
            return LOST
        if kind is Kind.SATURATED:
            if op in ("Add", "Sub") and self._bounds[operand(node, 1 - index)].peak < _SMALL:
                return Effect(kind, True)
            # A score that low has no weight, whatever scale or mask follows.
            if op in _AROUND_SCORES and node.outputs[0] in self.scores:
                return Effect(kind | Kind.FALSE_NAN, True)
        return Effect(Kind.FALSE_INF | Kind.FALSE_NAN, _reads_everything(node))


def _reads_everything(node: ir.Node) -> bool:
    if node.op_type in (*ATTENTIONS, "CumSum", "Einsum"):
        return False
    return all(stride == 1 for stride in node.attributes.get_ints("strides", ()))


def _back_to_product(value: ir.Value, depth: int = 8) -> list[ir.Value]:
    """Return the tensors from a MatMul of two activations up to this one, or none."""
    if node := made_by(value, "MatMul"):
        return [value] if weights_of(node) is None else []
    if depth and (node := made_by(value, *_AROUND_SCORES)):
        paths = (_back_to_product(x, depth - 1) for x in operands(node))
        return next(([*path, value] for path in paths if path), [])
    return []


def _back_from_bias(value: ir.Value, depth: int = 12) -> list[ir.Value]:
    """Return the tensors by which further products reach the scores and nothing else.

    DeBERTa's bias is the sum of two, of queries and of keys with relative positions.
    """
    if not depth or not only_consumer(value):
        return []
    if node := made_by(value, "MatMul"):
        return [value] if weights_of(node) is None else []
    if node := made_by(value, "Add", "Where"):
        sources = operands(node)
    else:
        node = made_by(value, "Cast", "Div", "Gather", "Transpose", *RESHAPES)
        sources = operands(node)[:1] if node else []
    found = [y for x in sources for y in _back_from_bias(x, depth - 1)]
    return [*found, value] if found else []


def _back_to_dense_layer(value: ir.Value, depth: int = 3) -> list[ir.Value]:
    """Return the tensors from a MatMul with weights up to this one, if nothing else reads them."""
    node = made_by(value, "Add", "MatMul") if only_consumer(value) else None
    if node is None or not depth or len(sources := _variables(node)) != 1:
        return []
    if node.op_type == "MatMul":
        return [value]
    path = _back_to_dense_layer(sources[0], depth - 1)
    return [*path, value] if path else []


def _follows(value: ir.Value, op_type: str, depth: int = 6) -> bool:
    node = made_by(value, *_AFTER_A_PRODUCT)
    if node is None or not depth:
        return made_by(value, op_type) is not None
    return any(_follows(x, op_type, depth - 1) for x in operands(node))


def _is_spread(value: ir.Value, depth: int = 6) -> bool:
    """Say whether it comes from a layer with many output channels, and weights of both signs.

    An infinity that enters such a layer leaves it with both signs, so a ReLU cannot hide it.
    """
    if node := made_by(value, "Conv", "ConvTranspose", "Gemm", "MatMul"):
        if (weights := weights_of(node)) is None or weights.ndim < 2:
            return False
        axis = {"Conv": 0, "ConvTranspose": 1}.get(node.op_type, -1)
        groups = node.attributes.get_int("group", 1) if node.op_type == "Conv" else 1
        has_both_signs = weights.min(initial=0) < 0 < weights.max(initial=0)
        return weights.shape[axis] // groups >= _MANY_CHANNELS and bool(has_both_signs)
    node = made_by(value, *_AFTER_A_PRODUCT)
    return bool(depth and node and any(_is_spread(x, depth - 1) for x in operands(node)))


def _is_gate(node: ir.Node) -> bool:
    """Recognise the f of x * f(x), as in GELU and swish. The Mul shows what f hides."""
    if node.op_type not in _FLAT_AT_BOTH_ENDS | {"Clip", "HardSigmoid", "Softplus"}:
        return False
    root, value = _root(operand(node, 0)), node.outputs[0]
    for _ in range(5):
        if not (reader := only_consumer(value, *_ELEMENTWISE)):
            return False
        if others := [x for x in _variables(reader) if x is not value]:
            return reader.op_type == "Mul" and _root(others[0], is_linear=True) is root
        value = reader.outputs[0]
    return False


def _variables(node: ir.Node) -> list[ir.Value]:
    def is_fixed(x: ir.Value) -> bool:
        return constant(operand(cast, 0) if (cast := made_by(x, "Cast")) else x) is not None

    return [x for x in operands(node) if not is_fixed(x)]


def _root(value: ir.Value, *, is_linear: bool = False, depth: int = 8) -> ir.Value:
    """Return the earliest tensor of which this one is an elementwise function."""
    node = made_by(value, *(("Add", "Cast", "Div", "Mul", "Sub") if is_linear else _ELEMENTWISE))
    if (
        node is None
        or not depth
        or (is_linear and node.op_type == "Div" and len(_variables(node)) > 1)
    ):
        return value
    roots = {_root(x, is_linear=is_linear, depth=depth - 1) for x in _variables(node)}
    return roots.pop() if len(roots) == 1 else value
