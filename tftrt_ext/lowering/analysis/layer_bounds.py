"""Bound what norms and MatMuls can give for any input, so that a mask of -1e4 is known to suffice.

Intervals are far too loose for that. But a norm's output lies on an ellipsoid, and dense layers map
it to another. Attention's scores are then at most the product of two ellipsoids' longest vectors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tftrt_ext.core.graph import PROVEN_PEAK
from tftrt_ext.lowering.builder.onnx_ops import RESHAPES
from tftrt_ext.lowering.builder.value import FLOATS, Value

Peak = Callable[[Value], float]
"""It bounds the magnitude of any element of an earlier tensor."""


class _Ellipsoid(NamedTuple):
    """Hold the vectors `u @ axes + centre` for all u of a length up to 1.

    They are a tensor's last axis, or its last few if a reshape has split that into heads.
    """

    axes: np.ndarray
    """A vector stands for the diagonal matrix."""
    centre: np.ndarray

    def longest(self, size: int) -> float:
        """Bound the length of each run of `size` elements."""
        if self.axes.ndim == 1:
            radii = np.abs(self.axes).reshape(-1, size).max(1)
        else:
            blocks = self.axes.T.reshape(-1, size, len(self.axes))
            squares = blocks @ blocks.swapaxes(1, 2)
            if not np.isfinite(squares).all():
                return math.inf
            radii = np.sqrt(np.linalg.eigvalsh(squares)[:, -1].clip(0))
        return float((radii + np.linalg.norm(self.centre.reshape(-1, size), axis=1)).max())


def is_layer(x: Value) -> bool:
    return x.op in ("LayerNormalization", "MatMul") or _is_rms_norm(x)


def peak(x: Value, peak_of: Peak) -> float:
    """Bound the elements of a layer's result. It is infinite or NaN where nothing is known."""
    with np.errstate(all="ignore"):
        if found := _ellipsoid(x, peak_of):
            return found.longest(1)
        if x.op != "MatMul" or min(x.operand(0).rank, x.operand(1).rank) < 2:
            return math.inf
        a, b = x.operand(0), x.operand(1)
        if a.op == "Softmax" and a.attrs["axis"] % a.rank == a.rank - 1:
            return peak_of(b)
        return _length(a, a.rank - 1, peak_of) * _length(b, b.rank - 2, peak_of)


def mark_scores(values: Sequence[Value]) -> None:
    """Note the bound of each product of two activations that come from norms."""
    for x in values:
        is_product = x.op == "MatMul" and all(y and y.const is None for y in x.inputs)
        if is_product and (found := peak(x, lambda _: math.inf)) < math.inf:
            x.metadata[PROVEN_PEAK] = f"{1.01 * found:.3g}"


def _length(x: Value, axis: int, peak_of: Peak) -> float:
    """Bound the length of the vectors along an axis."""
    if not isinstance(size := x.shape[axis], int) or not size:
        return math.inf
    if x.op == "Transpose":
        return _length(x.operand(), x.attrs["perm"][axis], peak_of)
    if (step := _with_constant(x)) and x.op != "Add" and step[1].size == 1:
        return _length(step[0], axis, peak_of) * abs(step[1].item())
    found = _ellipsoid(x, peak_of) if axis == x.rank - 1 else None
    return found.longest(size) if found else math.sqrt(size) * peak_of(x)


def _ellipsoid(x: Value, peak_of: Peak) -> _Ellipsoid | None:
    if not x.rank or not isinstance(width := x.shape[-1], int) or not width:
        return None
    if x.op == "Cast" and x.dtype in FLOATS:
        return _ellipsoid(x.operand(), peak_of)
    if _is_rms_norm(x):
        return _ball(width, math.sqrt(width))
    if x.op == "LayerNormalization" and x.attrs["axis"] % x.rank == x.rank - 1:
        gain, bias = (x.operand(index).const for index in (1, 2))
        if gain is None or bias is None:
            return None
        return _Ellipsoid(gain.astype(np.float32) * math.sqrt(width), bias.astype(np.float32))
    if x.op == "MatMul" and (weights := x.operand(1).const) is not None and weights.ndim == 2:
        inner, depth = _ellipsoid(x.operand(), peak_of), len(weights)
        if inner is None or len(inner.centre) != depth:
            if not (radius := math.sqrt(depth) * peak_of(x.operand())) < math.inf:
                return None
            inner = _ball(depth, radius)
        axes = inner.axes[:, None] * weights if inner.axes.ndim == 1 else inner.axes @ weights
        return _Ellipsoid(axes.astype(np.float32, copy=False), inner.centre @ weights)
    if x.op in RESHAPES and (inner := _ellipsoid(x.operand(), peak_of)):
        return None if len(inner.centre) % width else inner
    if x.op == "Slice" and (part := _columns(x)) and (inner := _ellipsoid(x.operand(), peak_of)):
        is_whole = len(inner.centre) == x.operand().shape[-1]
        return _Ellipsoid(inner.axes[..., part], inner.centre[part]) if is_whole else None
    if (step := _with_constant(x)) and (inner := _ellipsoid(step[0], peak_of)):
        numbers = step[1].ravel()
        is_whole = numbers.size == len(inner.centre) == width and step[1].shape[-1:] == (width,)
        if numbers.size == 1 or is_whole:
            if x.op == "Add":
                return _Ellipsoid(inner.axes, inner.centre + numbers)
            return _Ellipsoid(inner.axes * numbers, inner.centre * numbers)
    return None


def _ball(width: int, radius: float) -> _Ellipsoid:
    return _Ellipsoid(np.full(width, radius), np.zeros(width))


def _with_constant(x: Value) -> tuple[Value, np.ndarray] | None:
    """Split a sum or a product into a tensor of its shape and a constant. A divisor is inverted."""
    for index in {"Add": (0, 1), "Div": (0,), "Mul": (0, 1)}.get(x.op, ()):
        tensor, constant = x.operand(index), x.operand(1 - index).const
        if constant is not None and tensor.shape == x.shape and x.dtype in FLOATS:
            return tensor, 1 / constant if x.op == "Div" else constant
    return None


def _columns(x: Value) -> slice | None:
    numbers = [operand.scalar() for operand in x.inputs[1:] if operand]
    if len(numbers) != 4 or None in numbers or numbers[2] % x.rank != x.rank - 1:
        return None
    return slice(*numbers[:2]) if numbers[3] == 1 else None


def _is_rms_norm(x: Value) -> bool:
    """Recognise y / sqrt(mean(y * y) + epsilon), over the last axis."""
    if x.op not in ("Div", "Mul") or len(x.inputs) != 2:
        return False
    y, root = x.operand(0), x.operand(1)
    if x.op == "Mul":
        y, root = (root, y) if y.op == "Reciprocal" else (y, root)
        root = root.operand() if root.op == "Reciprocal" else x
    step = _with_constant(root.operand()) if root.op == "Sqrt" else None
    if step is None or root.operand().op != "Add" or not (step[1] > 0).all():
        return False
    mean = step[0]
    is_last = mean.op == "ReduceMean" and mean.shape == (*y.shape[:-1], 1)
    return is_last and mean.operand().op == "Mul" and mean.operand().inputs == (y, y)
