"""Prove that each row of a batch is computed from that row alone, so that rows may be added.

Every tensor then has at most one axis that grows with the batch, the batch is the outermost part
of that axis, no op works along it, and the batch's size decides nothing but shapes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tftrt_ext.lowering import dims
from tftrt_ext.lowering.builder import onnx_ops
from tftrt_ext.lowering.builder.value import Value
from tftrt_ext.lowering.dims import Atom, Expr

POINTWISE = onnx_ops.ELEMENTWISE | {"Expand", "Identity", "Transpose", onnx_ops.PORT}
_ALONG_AN_AXIS = ("ArgMax", "ArgMin", "Concat", "Gather", "LogSoftmax", "Softmax", "TopK")
_WINDOWS = ("AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "MaxPool", "SpaceToDepth")


def are_independent(
    values: Sequence[Value], inputs: Sequence[Value], outputs: Sequence[Value]
) -> bool:
    """Say whether rows are independent. `values` are all that the outputs need, operands first."""
    size, *others = {x.shape[0] if x.rank else None for x in (*inputs, *outputs)}
    if others or not isinstance(size, Expr) or size.atom is None:
        return False
    batch = size.atom
    counting: set[Value] = set()  # The values that hold the batch's size.
    for value in values:
        operands = [x for x in value.inputs if x is not None]
        if value.op == "Shape":
            continue
        if operands and operands[0].op == "Shape":
            if value.op != "Gather" or (axis := value.operand(1).scalar()) is None:
                return False
            if batch in dims.origins(operands[0].operand().shape[axis]):
                counting.add(value)
        elif value.on_host and not counting.isdisjoint(operands):
            counting.add(value)
        else:
            is_shaped = value.op in ("Expand", "Reshape", "Resize")
            if not counting.isdisjoint(operands[:1] if is_shaped else operands):
                return False
            if hides_a_count(value, counting) or not _keeps_rows(value, operands, batch):
                return False
    return True


def hides_a_count(value: Value, counting: set[Value]) -> bool:
    """Say whether a size follows from one of these values in a way that no expression shows."""
    sources = dims.sources(value.shape)
    is_own = value in sources and not counting.isdisjoint(value.inputs)
    return is_own or not counting.isdisjoint(sources)


def _axes(value: Value, batch: Atom) -> list[int]:
    return [axis for axis, dim in enumerate(value.shape) if batch in dims.origins(dim)]


def _keeps_rows(value: Value, operands: Sequence[Value], batch: Atom) -> bool:
    own = _axes(value, batch)
    given = {index: axes[0] for index, x in enumerate(operands) if (axes := _axes(x, batch))}
    if len(own) != 1:
        return not own and not given
    for atoms in dims.terms_of(value.shape[own[0]]):
        if [atom for atom in atoms if batch in dims.origins(Expr({(atom,): 1}))] != [batch]:
            return False
    if not operands or value.op in POINTWISE:
        return True
    if value.op in onnx_ops.RESHAPES:
        outer = dims.product(operands[0].shape[: given.get(0, 0)])
        return 0 in given and outer == dims.product(value.shape[: own[0]])
    if value.op == "MatMul":
        return given.get(0) != operands[0].rank - 1 and given.get(1) != operands[1].rank - 2
    if value.op == onnx_ops.BATCH_GATHER:
        return given == {0: 0, 1: 0} and operands[0].shape[0] == operands[1].shape[0]
    if value.op == "Gather" and given.keys() == {1}:
        return True
    if value.op != "Concat" and given.keys() != {0}:
        return False
    along = worked_along(value)
    return along is not None and not any(axis in along for axis in given.values())


def worked_along(value: Value) -> Collection[int] | None:
    """Return the first operand's axes across which the op mixes or moves values, if known."""
    op, x = value.op, value.operand()
    if op in _WINDOWS:
        return range(1, x.rank)
    if op == "LayerNormalization":
        return range(value.attrs["axis"] % x.rank, x.rank)
    if op in _ALONG_AN_AXIS and "axis" in value.attrs:
        return [value.attrs["axis"] % x.rank]
    if op.startswith("Reduce") and "axes" in value.attrs:
        return [axis % x.rank for axis in value.attrs["axes"]]
    if op in ("DequantizeLinear", "QuantizeLinear"):
        return []
    place = {"CumSum": 1, "ReduceSum": 1, "Slice": 3}.get(op, len(value.inputs))
    if place < len(value.inputs) and (axes := value.operand(place).const) is not None:
        return (axes.ravel() % x.rank).tolist()
    if op == "Pad" and (amounts := value.operand(1).known) is not None:
        return [axis for axis in range(x.rank) if any(amounts[axis :: x.rank] != 0)]
    if op in ("Resize", "Tile"):
        return [axis for axis in range(x.rank) if x.shape[axis] != value.shape[axis]]
    return None
