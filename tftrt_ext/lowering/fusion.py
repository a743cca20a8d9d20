"""Recognise layer normalization and GELU, and emit what TensorRT fuses.

Exporters order the arithmetic in many ways. So we find the one telling op, multiply out all that
follows it, and compare coefficients:

    layer norm:  g x r - g m r + b,   with m = mean(x) and r = 1 / sqrt(variance(x) + epsilon)
    GELU:        x / 2 - x erf(-x / sqrt 2) / 2  =  x erfc(-x / sqrt 2) / 2
    tanh GELU:   x / 2 + x tanh(a x + b x^3) / 2
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tftrt_ext.lowering.builder import layout
from tftrt_ext.lowering.builder.value import FLOATS, Value

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Reciprocal")
_DEPTH = 5
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_ROUNDED = 2**-7
"""GELU's constants may be off by this much, as in a model of 16 bits. They keep their values."""

Polynomial = dict[str, np.ndarray]
"""Coefficients by monomial. A monomial is its variables' letters, sorted."""


class Erfc(NamedTuple):
    """Mark a value as erfc(argument), as its hint."""

    argument: Value


def recognise(value: Value) -> Value:
    """Return an equal value that TensorRT fuses, or the value itself."""
    source, perm = layout.stored(value)
    if source.op not in ("Add", "Sub", "Mul", "Div") or source.dtype not in FLOATS:
        return value
    for leaf in _leaves(source, _DEPTH):
        better = {"Sqrt": _layer_norm, "Tanh": _tanh_gelu}.get(leaf.op, _gelu)(source, leaf)
        if better is not None and better.shape == source.shape:
            return layout.transpose(better, perm)
    return value


def layer_norm(
    x: Value, axes: Sequence[int], gain: np.ndarray, bias: np.ndarray, epsilon: float
) -> Value:
    """Normalize over static axes. The gain and the bias broadcast against x."""
    graph = x.graph
    order = [axis for axis in range(x.rank) if axis not in axes] + list(axes)
    moved = layout.transpose(x, order)
    first = x.rank - len(axes)
    sizes = [size or 0 for size in moved.static_shape[first:]]
    gain, bias = (
        c.reshape((1,) * (x.rank - c.ndim) + c.shape).transpose(order) for c in (gain, bias)
    )
    inside = all(c.shape[:first] == (1,) * first for c in (gain, bias))
    affine = [c[(0,) * first] for c in (gain, bias)] if inside else [1, 0]
    inputs = [moved, *(graph.constant(np.broadcast_to(c, sizes), x.dtype) for c in affine)]
    y = graph.add("LayerNormalization", inputs, moved.shape, axis=first, epsilon=epsilon)
    if not inside:
        y = y * graph.constant(gain, x.dtype) + graph.constant(bias, x.dtype)
    return layout.transpose(y, layout.inverse(order))


def _leaves(value: Value, depth: int) -> Iterator[Value]:
    if value.op in _ARITHMETIC and depth:
        for index in range(len(value.inputs)):
            yield from _leaves(value.operand(index), depth - 1)
    elif value.op in ("Sqrt", "Erf", "Tanh", "Where"):
        yield value


def _expand(value: Value, letters: Mapping[Value, str], depth: int = _DEPTH) -> Polynomial | None:
    """Multiply out. The letter "s" may only divide, and its reciprocal is "r"."""
    if value in letters:
        return {letters[value]: np.ones(())}
    if value.const is not None:
        return {"": value.const.astype("float64")} if value.const.size <= 2**16 else None
    if value.op not in _ARITHMETIC or not depth:
        return None
    parts = []
    for index in range(len(value.inputs)):
        if (part := _expand(value.operand(index), letters, depth - 1)) is None:
            return None
        parts.append(part)
    if value.op in ("Neg", "Sub"):
        parts[-1] = {key: -c for key, c in parts[-1].items()}
    if value.op in ("Reciprocal", "Div"):
        (key, c), *rest = parts[-1].items()
        if rest or key not in ("", "s") or not c.all():
            return None
        parts[-1] = {key and "r": 1 / c}
    terms = [term for part in parts for term in part.items()]
    if value.op in ("Mul", "Div"):
        left, right = (part.items() for part in parts)
        terms = [("".join(sorted(p + q)), a * b) for p, a in left for q, b in right]
    total: Polynomial = {}
    for key, c in terms:
        total[key] = np.asarray(total.get(key, 0) + c)
    return total


def _has(polynomial: Polynomial | None, tolerance: float = 2e-7, **expected: float) -> bool:
    """Say whether these are the coefficients, by default up to their rounding to float32."""
    return (
        polynomial is not None
        and polynomial.keys() == expected.keys()
        and all(
            c.size == 1 and math.isclose(c.item(), expected[key], rel_tol=tolerance)
            for key, c in polynomial.items()
        )
    )


def _gelu(value: Value, leaf: Value) -> Value | None:
    hint = value.graph.hints.get(leaf)
    if leaf.op != "Erf" and not isinstance(hint, Erfc):
        return None
    x = argument = hint.argument if isinstance(hint, Erfc) else leaf.operand()
    while not _has(inner := _expand(argument, {x: "x"}), _ROUNDED, x=-math.sqrt(0.5)):
        free = [v for v in x.inputs if v is not None and v.const is None]
        if x.op not in _ARITHMETIC or len(free) != 1:
            return None
        x = free[0]
    expected = {"ex": -0.5, "x": 0.5} if hint is None else {"ex": 0.5}
    if not _has(_expand(value, {x: "x", leaf: "e"}), **expected):
        return None
    assert inner is not None
    if not _may_fuse(x, inner, x=-math.sqrt(0.5)):
        return _unfused(x, x.graph.op("Erf", x * -inner["x"].item()))
    return x * (x.graph.op("Erf", x / (-1 / inner["x"].item())) + 1) * 0.5


def _tanh_gelu(value: Value, leaf: Value) -> Value | None:
    for x in _factors(value, _DEPTH):
        if not _has(_expand(value, {x: "x", leaf: "t"}), tx=0.5, x=0.5):
            continue
        inner = _expand(leaf.operand(), {x: "x"})
        if inner and _has(inner, _ROUNDED, x=_SLOPE, xxx=_SLOPE * _CUBIC):
            slope, cubic = inner["x"].item(), inner["xxx"].item() / inner["x"].item()
            gate = x.graph.op("Tanh", (x + x * x * x * cubic) * slope)
            if not _may_fuse(x, inner, x=_SLOPE, xxx=_SLOPE * _CUBIC):
                return _unfused(x, gate)
            return x * ((gate + 1) * 0.5)
    return None


def _may_fuse(value: Value, inner: Polynomial, /, **exact: float) -> bool:
    """Say whether a GELU may get the exact constants, as it does when TensorRT fuses it."""
    return value.dtype == "float16" or _has(inner, **exact)


def _unfused(x: Value, gate: Value) -> Value:
    """Write x (1 + gate) / 2 in a form that TensorRT does not take for a GELU."""
    half = x * 0.5
    return half + half * gate


def _factors(value: Value, depth: int) -> Iterator[Value]:
    if value.const is None:
        yield value
    if value.op == "Mul" and depth:
        for index in (0, 1):
            yield from _factors(value.operand(index), depth - 1)


def _squared(value: Value) -> Value | None:
    return value.operand() if value.op == "Mul" and value.inputs[0] is value.inputs[1] else None


def _beside_scalar(value: Value, op: str) -> tuple[Value, float] | None:
    if value.op == op and len(value.inputs) == 2:
        for index in (0, 1):
            if (number := value.operand(index).scalar()) is not None:
                return value.operand(1 - index), number
    return None


def _mean_of_variance(variance: Value) -> Value | None:
    """Return mean(x) if this is x's variance.

    That is mean(d^2) - mean(d)^2 or mean(d^2) for d = x - mean(x), or the first for d = x.
    """
    if (floored := _beside_scalar(variance, "Max")) and floored[1] == 0:
        variance = floored[0]
    if variance.op == "Relu":
        variance = variance.operand()
    correction = None
    if variance.op == "Sub":
        variance, correction = variance.operand(0), _squared(variance.operand(1))
        if correction is None:
            return None
    if variance.op != "ReduceMean" or (d := _squared(variance.operand())) is None:
        return None

    def averages(mean: Value, x: Value) -> bool:
        return mean.op == "ReduceMean" and mean.attrs == variance.attrs and mean.operand() is x

    if correction is not None and not averages(correction, d):
        return None
    return d.operand(1) if d.op == "Sub" and averages(d.operand(1), d.operand(0)) else correction


def _layer_norm(value: Value, root: Value) -> Value | None:
    shifted = _beside_scalar(root.operand(), "Add")
    mean = _mean_of_variance(shifted[0]) if shifted else None
    if shifted is None or mean is None or shifted[1] <= 0 or not mean.attrs.get("keepdims"):
        return None
    x, axes = mean.operand(), mean.attrs.get("axes", ())
    # Group and instance normalization reduce over dynamic dimensions, and stay arithmetic.
    if len(axes) != 1 or not x.static_shape[axes[0]] or x.shape != value.shape:
        return None
    terms = _expand(value, {x: "x", mean: "m", root: "s"})
    if terms is None or terms.keys() - {""} != {"rx", "mr"} or (terms["rx"] + terms["mr"]).any():
        return None
    return layer_norm(x, axes, terms["rx"], terms.get("", np.zeros(())), shifted[1])
