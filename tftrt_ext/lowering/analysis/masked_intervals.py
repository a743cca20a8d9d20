"""Bound a tensor's values where a padding mask hides a position, and where it shows one."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tftrt_ext.core.graph import SOFTMAX_GAP
from tftrt_ext.lowering.analysis import layer_bounds
from tftrt_ext.lowering.builder.onnx_ops import ELEMENTWISE, RESHAPES
from tftrt_ext.lowering.builder.value import FLOATS, INT32_MAX, INTEGERS, Value
from tftrt_ext.lowering.dims import Dim

Interval = tuple[float, float]
Place = frozenset[tuple[int, str]]
"""These axes stand at a hidden position or at the first. The others stand at any that is shown."""

_HIDDEN, _FIRST = "hidden", "first"
_SHOWN: Place = frozenset()
ZERO: Interval = (0, 0)
_ANY: Interval = (-math.inf, math.inf)
_LONGEST = 2**30


class MaskedIntervals:
    """Give a tensor's bounds, which differ with the place along each of the text's axes."""

    def __init__(self, mask: Value, largest: int, *, reads_hidden: bool) -> None:
        """The mask is 0 at a hidden position, and from 1 to `largest` elsewhere.

        With `reads_hidden`, the values at hidden positions matter too.
        """
        self._mask, self._largest, self._length = mask, largest, mask.shape[1]
        self._reads_hidden = reads_hidden
        self._of = functools.cache(self._compute)

    def axes(self, x: Value) -> list[int]:
        """Return the axes that run along the text."""
        return [axis for axis, dim in enumerate(x.shape) if dim == self._length]

    def is_zero(self, x: Value, axis: int) -> bool:
        """Say whether the hidden positions of an axis add nothing to a sum."""
        return all(self._of(x, rest | {(axis, _HIDDEN)}) == ZERO for rest in self._read(x, axis))

    def counts_tokens(self, x: Value) -> bool:
        """Say whether a tensor of the mask's shape is 1 where a position is shown, and else 0."""
        return self._of(x, _SHOWN) == (1, 1) and self.is_zero(x, 1)

    def is_outweighed(self, x: Value, axis: int) -> bool:
        """Say whether the hidden positions of an axis count for nothing in a softmax or maximum."""
        # A row of nothing but minus infinity gives NaN, which would spread from a hidden query.
        firsts = (self._of(x, rest | {(axis, _FIRST)}) for rest in self._places(x, axis))
        return all(low > -math.inf for low, _ in firsts) and all(
            self._loses_to_first(x, axis, rest) for rest in self._read(x, axis)
        )

    def _loses_to_first(self, x: Value, axis: int, rest: Place) -> bool:
        """The first position is always shown, and no causal mask hides it."""
        hidden, first = (self._of(x, rest | {(axis, kind)}) for kind in (_HIDDEN, _FIRST))
        return hidden[1] < first[0] - SOFTMAX_GAP

    def _places(self, x: Value, without: int | None = None) -> Iterator[Place]:
        hidden = [(axis, _HIDDEN) for axis in self.axes(x) if axis != without]
        for count in range(len(hidden) + 1):
            yield from map(frozenset, itertools.combinations(hidden, count))

    def _read(self, x: Value, axis: int) -> Iterator[Place]:
        return self._places(x, axis) if self._reads_hidden else iter([_SHOWN])

    def _anywhere(self, x: Value) -> Interval:
        return _hull(*(self._of(x, place) for place in self._places(x)))

    def _peak(self, x: Value) -> float:
        return max(map(abs, self._anywhere(x)))

    def _compute(self, x: Value, place: Place) -> Interval:
        kinds = dict(place)
        if x is self._mask:
            return ZERO if kinds.get(1) == _HIDDEN else (1, self._largest)
        if x.const is not None:
            return (float(x.const.min()), float(x.const.max())) if x.const.size else ZERO
        if layer_bounds.is_layer(x):
            if place:
                return self._of(x, _SHOWN)
            peak = layer_bounds.peak(x, self._peak)
            return (-peak, peak) if peak < math.inf else _ANY
        if x.op == "Softmax":
            along = x.attrs["axis"] % x.rank
            rest = place - {(along, _HIDDEN)}
            is_lost = rest != place and self._loses_to_first(x.operand(), along, rest)
            return ZERO if is_lost else (0, 1)
        if x.op in ("CumSum", "Range") and x.dtype in INTEGERS:
            return self._count(x, place)
        if x.op in ("Gather", "ReduceMax", "Slice"):
            source = x.operand()
            if x.op == "Slice" and self.axes(x) == self.axes(source):
                return self._of(source, place)
            # Along the text, the proof lets these read only what is shown.
            return self._anywhere(source) if _HIDDEN in kinds.values() else self._of(source, _SHOWN)
        if x.op == "Concat":
            return _hull(*(self._anywhere(part) for part in x.inputs if part))
        if x.op in _RULES:
            found = _RULES[x.op](x, *(self._operand(x, y, place) for y in x.inputs if y))
            most = INT32_MAX if x.dtype in INTEGERS else math.inf  # Beyond it, integers wrap.
            return found if -most <= found[0] <= found[1] <= most else _ANY
        return (0, 1) if x.dtype == "bool" else _ANY

    def _count(self, x: Value, place: Place) -> Interval:
        """Bound positions, which a range gives or a running sum of ones."""
        if x.op == "Range":
            axis, first, step = 0, self._anywhere(x.operand(0)), self._anywhere(x.operand(2))
        elif x.attrs.get("exclusive") or x.attrs.get("reverse") or x.operand(1).scalar() is None:
            return _ANY
        else:
            axis, first = x.operand(1).scalar() % x.rank, self._anywhere(x.operand())
            step = first
        if not 0 <= step[0] <= step[1] <= 1 or first[1] >= _LONGEST or axis not in self.axes(x):
            return _ANY
        return first if (axis, _FIRST) in place else (first[0], first[1] + _LONGEST)

    def _operand(self, x: Value, operand: Value, place: Place) -> Interval:
        """Follow the axes from a result to one of its operands."""
        if x.op not in ELEMENTWISE and operand is not x.operand():
            return _ANY  # It holds sizes.
        if x.op in RESHAPES:
            moved = dict(zip(self.axes(x), self.axes(operand), strict=False))
        else:
            order = x.attrs.get("perm", range(x.rank))
            moved = {axis: order[axis] + operand.rank - x.rank for axis in self.axes(x)}
        kept = ((moved[a], kind) for a, kind in place if moved.get(a) in self.axes(operand))
        return self._of(operand, frozenset(kept))


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _times(x: Value, a: Interval, b: Interval) -> Interval:
    corners = [p * q if p and q else 0 for p in a for q in b]
    return min(corners), max(corners)


def _over(x: Value, a: Interval, b: Interval) -> Interval:
    if b[0] <= 0 <= b[1] or x.dtype not in FLOATS:
        return ZERO if a == ZERO else _ANY
    return _times(x, a, (1 / b[1], 1 / b[0]))


def _truth(always: bool, never: bool) -> Interval:
    return (1, 1) if always else ZERO if never else (0, 1)


def _cast(x: Value, a: Interval) -> Interval:
    if x.dtype == "bool":
        return _truth(a[0] > 0 or a[1] < 0, a == ZERO)
    if x.dtype in FLOATS:
        with np.errstate(over="ignore"):
            return float(np.array(a[0], x.dtype)), float(np.array(a[1], x.dtype))
    return (math.trunc(a[0]), math.trunc(a[1])) if max(map(abs, a)) < 2**31 else _ANY


def _exp(x: Value, a: Interval) -> Interval:
    return ZERO if a[1] < -SOFTMAX_GAP else (0, math.inf)


def _moved(x: Value, a: Interval, *shapes: Interval) -> Interval:
    return a


def _corners(pick: Callable[..., Dim]) -> Callable[..., Interval]:
    return lambda x, *operands: tuple(map(pick, *operands))


_RULES: Mapping[str, Callable[..., Interval]] = {
    **dict.fromkeys((*RESHAPES, "Expand", "Identity", "Tile", "Transpose"), _moved),
    **dict.fromkeys(("And", "Min"), _corners(min)),
    **dict.fromkeys(("Max", "Or"), _corners(max)),
    "Add": lambda x, a, b: (a[0] + b[0], a[1] + b[1]),
    "Sub": lambda x, a, b: (a[0] - b[1], a[1] - b[0]),
    "Neg": lambda x, a: (-a[1], -a[0]),
    "Not": lambda x, a: (1 - a[1], 1 - a[0]),
    "Mul": _times,
    "Div": _over,
    "Cast": _cast,
    "Exp": _exp,
    **dict.fromkeys(("Cos", "Erf", "Sin", "Tanh"), lambda x, a: (-1, 1)),
    "Sigmoid": lambda x, a: (0, 1),
    "Relu": lambda x, a: (max(a[0], 0), max(a[1], 0)),
    "Equal": lambda x, a, b: _truth(a[0] == a[1] == b[0] == b[1], a[1] < b[0] or b[1] < a[0]),
    "Greater": lambda x, a, b: _truth(a[0] > b[1], a[1] <= b[0]),
    "Less": lambda x, a, b: _truth(a[1] < b[0], a[0] >= b[1]),
    "GreaterOrEqual": lambda x, a, b: _truth(a[0] >= b[1], a[1] < b[0]),
    "LessOrEqual": lambda x, a, b: _truth(a[1] <= b[0], a[0] > b[1]),
    "Where": lambda x, test, a, b: a if test[0] else b if not test[1] else _hull(a, b),
}
