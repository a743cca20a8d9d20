"""Replace the sines and cosines of positions, as rotary attention has them, by a sliced table.

Their angles need FP32, while the table can have any precision. A condition bounds the length, and a
model gets tables only if they are small, or add little to its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tftrt_ext.lowering import dims
from tftrt_ext.lowering.builder import arrays, peephole
from tftrt_ext.lowering.builder.onnx_ops import NUMPY, RESHAPES
from tftrt_ext.lowering.builder.value import INTEGERS, Value
from tftrt_ext.lowering.lookup_tables import MOST_POSITIONS

_FEWEST_POSITIONS = 1 << 12
_SHARE_OF_WEIGHTS = 0.05
_FEW_VALUES = 1 << 20
_ELEMENTWISE = {**NUMPY, "Cos": np.cos, "Div": np.divide, "Sin": np.sin}


class _NoTable(Exception):
    pass


def tabulate(values: Sequence[Value]) -> bool:
    """Redefine those of the values that can be tables, and say whether there were any."""
    waves = (x for x in values if x.op in ("Cos", "Sin"))
    widths = {x: row.size for x in waves if (row := _row(x)) is not None}
    weights = sum(x.const.size for x in values if x.const is not None)
    width = sum(widths.values())
    if not width or _FEWEST_POSITIONS * width > max(_SHARE_OF_WEIGHTS * weights, _FEW_VALUES):
        return False
    rows = np.clip(_SHARE_OF_WEIGHTS * weights / width, _FEWEST_POSITIONS, MOST_POSITIONS)
    count = 2 ** int(math.log2(rows))
    for x, table in [(x, _evaluated(x, x.shape[_axis(x)], count)) for x in widths]:
        axis = _axis(x)
        with x.graph.on_behalf_of(x):
            x.graph.require(x.shape[axis], "<=", count)
            peephole.redefine(x, arrays.window(x.graph.constant(table), {axis: (0, x.shape[axis])}))
    return True


def _row(x: Value) -> np.ndarray | None:
    try:
        return _evaluated(x, x.shape[_axis(x)], 1)
    except _NoTable:
        return None


def _axis(x: Value) -> int:
    """Return the one dynamic axis."""
    axes = [axis for axis, size in enumerate(x.static_shape) if size is None]
    if len(axes) != 1:
        raise _NoTable
    return axes[0]


def _evaluated(x: Value, length: dims.Dim, count: int) -> np.ndarray:
    """Compute `count` positions of a tensor, if each follows from its own number alone."""
    if x.const is not None:
        return x.const
    if x.shape[axis := _axis(x)] != length:
        raise _NoTable
    shape = [count if size is None else size for size in x.static_shape]
    if x.op == "Range" and None not in (numbers := [x.operand(i).scalar() for i in (0, 2)]):
        return (numbers[0] + numbers[1] * np.arange(count)).astype(x.dtype)
    is_elementwise = x.op in _ELEMENTWISE and (x.op != "Div" or x.dtype == "float32")
    if is_elementwise and len(x.inputs) <= 2:
        with np.errstate(all="ignore"):
            operands = (_evaluated(y, length, count) for y in x.inputs if y)
            return _ELEMENTWISE[x.op](*operands).astype(x.dtype)
    if x.op == "Concat" and x.attrs["axis"] % x.rank != axis:
        parts = [_evaluated(y, length, count) for y in x.inputs if y]
        return np.concatenate(parts, x.attrs["axis"])
    if x.op == "Cast" and (x.dtype == "float32" or {x.dtype, x.operand().dtype} <= {*INTEGERS}):
        return _evaluated(x.operand(), length, count).astype(x.dtype)
    if x.op == "Transpose":
        return _evaluated(x.operand(), length, count).transpose(x.attrs["perm"])
    if x.op == "Tile" and x.operand().shape[axis] == length:
        inner = _evaluated(x.operand(), length, count)
        return np.tile(inner, np.floor_divide(shape, inner.shape))
    if x.op == "Expand":
        return np.broadcast_to(_evaluated(x.operand(), length, count), shape)
    if x.op in RESHAPES:
        source = x.operand()
        if dims.product(source.shape[: _axis(source)]) == dims.product(x.shape[:axis]):
            return _evaluated(source, length, count).reshape(shape)
    raise _NoTable
