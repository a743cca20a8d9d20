"""Prove that attention's mask is the causal one, for every length, so that `is_causal` can say it.

Trying a few lengths would not do: a sliding window is causal up to its width.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import (
    constant,
    operand,
    operands,
    rank_of,
    reduces_last_axis,
    scalar,
)
from tftrt_ext.precision.passes import Mismatch

_Roles = tuple[str, ...]
"""The roles say which of a tensor's axes runs over the queries, and which over the keys."""
_QUERIES, _KEYS = "queries", "keys"
_ORDERINGS: dict[str, Callable[..., Any]] = {
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = _ORDERINGS | {
    "Add": operator.add,
    "And": np.logical_and,
    "Equal": operator.eq,
    "Max": max,
    "Min": min,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.not_,
    "Or": np.logical_or,
    "Sub": operator.sub,
    "Where": lambda flag, a, b: a if flag else b,
}
_DEPTH = 24


class _Triangles(NamedTuple):
    """Describe a tensor with one value for the keys up to the query, and one for later keys."""

    past: float
    future: float


class _Linear(NamedTuple):
    """Describe a tensor that is a sum of the two positions, times these factors, and a constant."""

    query: float
    key: float
    offset: float


def causal_scale(scores: ir.Value, factor: ir.Value, bias: ir.Value) -> float | None:
    """Return the scale of `scores * factor + bias`, if the bias only hides the future."""
    mask, scale = _as_triangles(scores, bias), _as_triangles(scores, factor)
    is_causal = mask == (0, -math.inf) and scale and scale.past == scale.future > 0
    return scale.past if scale and is_causal else None


def holds_for_each_row(scores: ir.Value, rows: ir.Value) -> bool:
    """Say whether a flag is always set, as "not masked throughout" is under a causal mask."""
    return _as_triangles(scores, rows) == (1, 1)


def _as_triangles(scores: ir.Value, x: ir.Value) -> _Triangles | None:
    """Describe a tensor that is broadcast to square scores, if each triangle has one value."""
    queries, keys = tuple(scores.shape or (None, None))[-2:]
    if queries != keys or not isinstance(getattr(keys, "value", keys), int | str):
        return None
    try:
        return _triangles(_value(x, (_QUERIES, _KEYS), keys))
    except Mismatch:
        return None


def _triangles(form: _Triangles | _Linear) -> _Triangles:
    if isinstance(form, _Triangles):
        return form
    if form.query or form.key:
        raise Mismatch("it holds positions")
    return _Triangles(form.offset, form.offset)


def _value(x: ir.Value, roles: _Roles, length: Any, depth: int = _DEPTH) -> _Triangles | _Linear:
    """Describe a tensor. `roles` is for its last axes, as broadcasting aligns them."""
    if (array := constant(x)) is not None:
        return _of_constant(array, roles, length)
    node = x.producer()
    if node is None or x.shape is None or not depth:
        raise Mismatch("it depends on the request")
    op, roles = node.op_type, (("",) * rank_of(x) + roles)[len(roles) :]

    def inner(value: ir.Value, at: _Roles = roles) -> _Triangles | _Linear:
        return _value(value, at, length, depth - 1)

    if op == "Range" and x.shape[0] == length and roles[0] and scalar(node.inputs[2]) == 1:
        if math.isfinite(start := scalar(node.inputs[0])):
            return _Linear(roles[0] == _QUERIES, roles[0] == _KEYS, start)
    elif op == "Unsqueeze" and (axes := constant(node.inputs[1])) is not None:
        kept = np.delete(np.arange(len(roles)), axes)
        return inner(operand(node, 0), tuple(roles[axis] for axis in kept))
    elif op == "Cast" and x.dtype is not None:
        with np.errstate(all="ignore"):
            cast = np.array(_triangles(inner(operand(node, 0)))).astype(x.dtype.numpy())
        return _Triangles(*map(float, cast))
    elif op == "ReduceMax" and _reduces_keys(node, roles):
        past, future = _triangles(inner(operand(node, 0)))
        if past >= future:  # Each query has a key in its past: its own.
            return _Triangles(past, past)
    elif op in _ELEMENTWISE:
        return _combine(op, list(map(inner, operands(node))))
    raise Mismatch(f"{op} may make another mask")


def _reduces_keys(node: ir.Node, roles: _Roles) -> bool:
    return reduces_last_axis(node) and roles[-1] == _KEYS


def _of_constant(array: np.ndarray, roles: _Roles, length: Any) -> _Triangles | _Linear:
    if array.size == 1:
        return _Linear(0, 0, float(array.item()))
    if roles[-2:] == (_QUERIES, _KEYS) and array.shape[-2:] == (length, length):
        past, future = array.flat[0], array.flat[1]
        if (array == np.where(np.tri(length, dtype=bool), past, future)).all():
            return _Triangles(float(past), float(future))
    raise Mismatch("a constant is no triangle")


def _combine(op: str, forms: list[_Triangles | _Linear]) -> _Triangles | _Linear:
    linear = [form for form in forms if isinstance(form, _Linear)]
    if len(linear) == len(forms) and op in ("Add", "Neg", "Sub"):
        return _Linear(*map(_ELEMENTWISE[op], *linear))
    if len(linear) == len(forms) and op in _ORDERINGS:
        query, key, offset = map(operator.sub, *linear)
        # The comparison is monotonic in the distance from the key to the query, so its ends decide.
        far_future, future, own, far_past = (
            _ORDERINGS[op](query * distance + offset, 0) for distance in (-1e30, -1, 0, 1e30)
        )
        if query == -key and far_future == future and own == far_past:
            return _Triangles(own, future)
        raise Mismatch("it compares positions in another way")
    return _Triangles(*map(float, map(_ELEMENTWISE[op], *map(_triangles, forms))))
