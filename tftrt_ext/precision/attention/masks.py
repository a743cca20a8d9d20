"""Turn attention's masks into a factor and a bias that half precision can hold.

A softmax does not change when a row is shifted. So each row of the mask is shifted until its top is
0, and what is then too low for FP16 becomes minus infinity, which hides a score of any size.

A *dead* row is masked throughout. What TensorFlow gives for it depends on the mask:

    selected                                       equal weights
    added, and it rounds the scores away           equal weights; see `dead_rows.py`
    added, and it rounds them coarsely             what only the original ops can give
    added and smaller, such as -1e4                the unmasked weights
    minus infinity                                 NaN
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from tftrt_ext.core.graph import SOFTMAX_GAP
from tftrt_ext.precision.attention import causal, dead_rows
from tftrt_ext.precision.bounds import Bounds, Interval
from tftrt_ext.precision.editing import (
    BOOL,
    FLOAT,
    REARRANGEMENTS,
    Ops,
    before_rearranging,
    constant,
    made_by,
    name_of,
    only_consumer,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.fp16 import fp32_rules, integers
from tftrt_ext.precision.guards import assumptions, placement
from tftrt_ext.precision.pass_options import PassOptions
from tftrt_ext.precision.passes import Mismatch

_LARGE = 1e4
_COARSE = 2.0**19
"""From here on, an FP32 addition rounds a score to sixteenths."""
_LOWEST = -6e4
_NEGLIGIBLE = 1e-6
_ARITHMETIC = ("Add", "Cast", "Max", "Min", "Mul", "Neg", "Sub", "Where", *REARRANGEMENTS)
_DEPTH = 16


@dataclass(frozen=True)
class ScoreTerms:
    """Hold where(shown, scores, 0) + bias + mask. None stands for a term that is not there."""

    shown: ir.Value | None = None
    bias: ir.Value | None = None
    mask: ir.Value | None = None
    is_only_selected: bool = True
    """Whether nothing large was added, so that the mask is 0 exactly where a score is shown."""
    is_multiplied: bool = False
    """Whether a score that is not shown may have no large mask."""

    def plus(
        self, ops: Ops, x: ir.Value, order: tuple[int, ...], options: PassOptions, negated: bool
    ) -> ScoreTerms:
        """Add x to the terms. `order` transposes it into their layout."""
        node = x.producer()
        if abs(scalar(x)) < _NEGLIGIBLE:
            return self
        if not is_large(x, options):
            return replace(self, bias=_sum(ops, self.bias, _moved(ops, x, order), negated))
        if node and node.op_type == "Transpose" and rank_of(x) == len(order):
            perm = node.attributes.get_ints("perm", ())
            return self.plus(ops, operand(node, 0), tuple(perm[a] for a in order), options, negated)
        if node and node.op_type == "Add" and not all(is_large(y, options) for y in operands(node)):
            first, second = operands(node)
            return self.plus(ops, first, order, options, negated).plus(
                ops, second, order, options, negated
            )
        mask = _sum(ops, self.mask, _moved(ops, x, order), negated)
        return replace(self, mask=mask, is_only_selected=False)

    def selected(
        self, ops: Ops, flags: ir.Value, fill: ir.Value, order: tuple[int, ...], *, hides: bool
    ) -> ScoreTerms:
        if constant(fill) is None or Bounds()[fill].high > -_LARGE:
            raise Mismatch(f"it replaces scores by {fill.name}, which may not hide them")
        flags, fill = _moved(ops, flags, order), _moved(ops, fill, order)
        shown = ops.Not(flags) if hides else flags
        kept = ops.constant(0, fill.dtype) if self.mask is None else self.mask
        mask = ops.Where(shown, kept, ops.cast(fill, kept.dtype))
        return replace(self._where(ops, shown), mask=mask)

    def multiplied(
        self, ops: Ops, flags: ir.Value, order: tuple[int, ...], options: PassOptions
    ) -> ScoreTerms:
        whole = integers.multiples(ops, flags, 1.0, options)
        if not _is_zero_or_one(whole, flags, options):
            raise Mismatch(f"it multiplies the scores by {flags.name}, which may be no mask")
        shown = _moved(ops, ops.Greater(whole, 0), order)
        mask = None if self.mask is None else ops.Where(shown, self.mask, 0)
        return replace(
            self._where(ops, shown), mask=mask, is_only_selected=False, is_multiplied=True
        )

    def scaled(self, ops: Ops, number: float) -> ScoreTerms:
        bias, mask = (None if x is None else ops.Mul(x, number) for x in (self.bias, self.mask))
        return replace(self, bias=bias, mask=mask)

    def _where(self, ops: Ops, shown: ir.Value) -> ScoreTerms:
        return replace(
            self,
            shown=shown if self.shown is None else ops.And(self.shown, shown),
            bias=None if self.bias is None else ops.Where(shown, self.bias, 0),
        )


def _moved(ops: Ops, x: ir.Value, order: tuple[int, ...]) -> ir.Value:
    if list(order) == sorted(order) or not rank_of(x):
        return x
    return ops.Transpose(ops.with_rank(x, len(order)), perm=list(order))


def _sum(ops: Ops, total: ir.Value | None, x: ir.Value, negated: bool) -> ir.Value:
    if total is None:
        return ops.Neg(x) if negated else x
    return ops.op("Sub" if negated else "Add", total, ops.cast(x, total.dtype))


def is_large(value: ir.Value, options: PassOptions) -> bool:
    return bool(_sizes(value, options))


def _sizes(
    value: ir.Value, options: PassOptions, scale: float = 1.0, depth: int = _DEPTH
) -> set[float]:
    """Return the large magnitudes, of constants or of inputs' data, that a value is made from."""
    if not (value.dtype and value.dtype.is_floating_point()):
        return set()
    if (array := constant(value)) is not None:
        sizes = np.abs(array).astype(float) * scale
        return set(np.unique(sizes[sizes >= _LARGE]).tolist())
    node = made_by(value, *_ARITHMETIC)
    if node is None or not depth:
        peak = options.peaks.get(name_of(value), 0.0) * scale
        return {peak} if peak >= _LARGE else set()
    if node.op_type == "Mul":
        for x, factor in (operands(node), operands(node)[::-1]):
            if (array := constant(factor)) is not None and array.size == 1:
                inner = scale * abs(float(array.item()))
                return _sizes(x, options, inner, depth - 1) or _sizes(factor, options, scale)
    return {size for x in operands(node) for size in _sizes(x, options, scale, depth - 1)}


def outweighs(terms: ScoreTerms, peak: float, options: PassOptions) -> bool:
    """Say whether the mask hides its keys from any score up to this peak, or that FP16 can hold."""
    least = min(() if terms.mask is None else _sizes(terms.mask, options), default=math.inf)
    peak += 0 if terms.bias is None else Bounds()[terms.bias].peak
    return least > -_LOWEST or 2 * peak + SOFTMAX_GAP < least


class Shrunk(NamedTuple):
    counts: ir.Value | None = None
    """Where a score matters: for each row, or if that is not enough for each score."""
    bias: ir.Value | None = None
    live: ir.Value | None = None
    """The rows that are not dead."""
    unabsorbed: ir.Value | None = None
    """The rows whose scores an added mask does not round away, if `counts` leaves that open."""
    limit: float = math.inf
    """The magnitude up to which the other rows' scores are rounded away."""
    coarse: tuple[float, float] = (math.inf, math.inf)
    """The guard refuses a row whose top has a magnitude in this range. Those above are absorbed."""


def shrink(
    ops: Ops, terms: ScoreTerms, like: ir.Value, options: PassOptions, *, ignore_dead_rows: bool
) -> Shrunk:
    """Make the terms fit half precision, for a softmax that reads a tensor like `like`."""
    bias = None if terms.bias is None else ops.cast(terms.bias, like.dtype)
    if terms.mask is None:
        return Shrunk(terms.shown, bias)
    mask, sizes = ops.with_rank(terms.mask, rank_of(like)), _sizes(terms.mask, options)
    if not sizes:
        raise Mismatch("its mask is scaled until it may not hide the scores")
    assert mask.dtype is not None
    epsilon = float(np.finfo(mask.dtype.numpy()).eps)
    absorbing = 8 / epsilon  # From here on, an addition rounds a score to a multiple of 8.
    tops = sizes  # The magnitudes that a dead row's maximum may have.
    try:
        small, live, unabsorbed, is_fine = _by_levels(
            ops,
            mask,
            min(sizes),
            absorbing,
            like,
            options,
            replaces=terms.is_only_selected and len(sizes) == 1,
            exceeds_half=max(sizes) > -_LOWEST,
        )
    except Mismatch as reason:
        exact = ops.marking(fp32_rules.EXACT, f"it computes attention's mask, and {reason}")
        # Fractions give a row any top, and the limit is known only for the mask's own size.
        absorbing = min(
            (size * 0.999 for size in sizes if absorbing <= size < math.inf), default=absorbing
        )
        small, live, unabsorbed, is_fine = _in_float32(exact, mask, absorbing)
        tops = sizes | {_COARSE} if max(sizes) >= _COARSE else sizes
    small = ops.cast(small, like.dtype)
    if ignore_dead_rows:
        return Shrunk(None, small if bias is None else ops.Add(small, bias), live)

    if math.inf in sizes:  # 0 / 0 is NaN, with no such constant for TensorRT to get wrong.
        small = ops.Div(
            small, ops.cast(live if len(sizes) == 1 else _finite(ops, mask), like.dtype)
        )
    has_absorbed_rows = any(absorbing <= size < math.inf for size in sizes)
    is_needed = has_absorbed_rows and not causal.holds_for_each_row(like, unabsorbed)
    rows = unabsorbed if is_needed else None
    limit, is_coarse = math.inf, False
    if not terms.is_only_selected and not causal.holds_for_each_row(like, live):
        # Half the spacing of floats is at least this. Beyond FP16's range, a score overflows first.
        limit = min((top * epsilon / 4 for top in tops if top >= absorbing), default=math.inf)
        limit = math.inf if rows is None or limit > -_LOWEST else limit / (1 if bias is None else 2)
        is_coarse = any(_COARSE <= top < absorbing for top in tops)
    if is_coarse:
        small = dead_rows.only_in(
            ops, small, is_fine if rows is None else ops.Or(is_fine, ops.Not(rows))
        )
    if rows is not None and bias is not None:
        bias = dead_rows.zeroed(ops, bias, rows, limit)
    # Rows that the guard must bound are zeroed by the caller, and the others through `counts`.
    guarded = rows if limit < math.inf else None
    counts = rows if guarded is None else None
    if terms.shown is not None and (terms.is_multiplied or min(sizes) < absorbing):
        if terms.is_only_selected and len(sizes) == 1:
            counts = live
        else:
            counts = terms.shown if counts is None else ops.And(terms.shown, counts)
    bias = small if bias is None else ops.Add(small, bias)
    coarse = (_COARSE if is_coarse else absorbing), absorbing
    return Shrunk(counts, bias, live, guarded, limit, coarse)


def _by_levels(
    ops: Ops,
    mask: ir.Value,
    unit: float,
    absorbing: float,
    like: ir.Value,
    options: PassOptions,
    *,
    replaces: bool,
    exceeds_half: bool,
) -> tuple[ir.Value, ...]:
    """Return the small mask, and the rows that are live, unabsorbed, and rounded only finely.

    Nearly every mask is a few whole multiples of one number, which integers hold exactly. One that
    `replaces` the scores hides them whatever its own size.
    """
    levels = integers.multiples(ops, mask, unit, options)
    top = ops.largest(levels)
    if replaces or unit > -_LOWEST:
        small = ops.Where(ops.Less(levels, top), ops.constant(-math.inf, like.dtype), 0)
    else:
        below, lowest = ops.Sub(levels, top), math.ceil(_LOWEST / unit)
        steps = ops.cast(ops.Min(ops.Max(below, lowest), 0), like.dtype)
        small = fp32_rules.as_shifted(ops.Mul(steps, unit))
        if exceeds_half:
            small = ops.Where(ops.Less(below, lowest), ops.constant(-math.inf, like.dtype), small)
    assert mask.dtype is not None
    if unit < math.inf and 2 * unit > np.finfo(mask.dtype.numpy()).max.item():
        # Twice the lowest float is infinite, and gives a row of NaN. The guard must see one too.
        is_finite = ops.And(ops.Less(top, 2), ops.Greater(top, -2))
        may_overflow = Bounds()[levels].peak > 1
        small = ops.Div(small, ops.cast(is_finite, like.dtype)) if may_overflow else small
    live = ops.Equal(top, 0)

    def within(size: float) -> ir.Value:
        steps = math.ceil(size / unit)
        return live if steps <= 1 else ops.And(ops.Greater(top, -steps), ops.Less(top, steps))

    return small, live, within(absorbing), within(_COARSE)


def _in_float32(ops: Ops, mask: ir.Value, absorbing: float) -> tuple[ir.Value, ...]:
    """Return what `_by_levels` does, for a mask of any values."""
    mask = ops.cast(mask, FLOAT)
    top = ops.largest(mask)
    reduction = top.producer()
    assert reduction is not None
    reduction.metadata_props[placement.MASK] = "1"
    below = fp32_rules.as_shifted(ops.Sub(mask, top))
    small = ops.Where(ops.Less(below, _LOWEST), -math.inf, ops.Clip(below, _LOWEST, 0))
    bounded = (ops.Less(ops.Abs(top), size) for size in (absorbing, _COARSE))
    return small, ops.Greater(top, -_LARGE / 2), *bounded


def _finite(ops: Ops, mask: ir.Value) -> ir.Value:
    return ops.GreaterOrEqual(ops.largest(ops.cast(mask, FLOAT)), float(np.finfo(np.float32).min))


def _is_zero_or_one(whole: ir.Value, as_floats: ir.Value, options: PassOptions) -> bool:
    """Say whether a mask holds 0 and 1. Integers are assumed to if the data had nothing larger."""
    as_floats = before_rearranging(as_floats)
    low, high = Bounds()[whole]
    if 0 <= low <= high <= 1:
        return True
    return options.peaks.get(name_of(as_floats)) == 1 and assumptions.assume_flags(whole, options)


def second_mask(softmax: ir.Node, terms: ScoreTerms, options: PassOptions) -> ir.Node | None:
    """Find the node that zeroes the hidden weights once more, before the second MatMul."""
    weights = softmax.outputs[0]
    node = only_consumer(weights, "Mul", "Where")
    mixing = node and only_consumer(node.outputs[0], "MatMul")
    if not (node and mixing and terms.mask) or operand(mixing, 0) is not node.outputs[0]:
        return None
    root = factor = next(x for x in operands(node) if x is not weights)
    while step := made_by(root, "Cast", "Not", "Sub"):
        root = operand(step, -1)
    is_whole = root.dtype is not None and root.dtype.is_integer()
    is_flag = root.dtype == BOOL or (is_whole and _is_zero_or_one(root, factor, options))
    if not is_flag or terms.is_multiplied:
        return None
    for flag in (0, 1):
        case = Bounds({root: Interval(flag, flag), weights: Interval(1, 1)})
        mask, kept = case[terms.mask], case[node.outputs[0]]
        hides = mask.low == mask.high <= -_LARGE and kept == (0, 0)
        stays_nan = node.op_type == "Mul" and mask.low == -math.inf
        if stays_nan or not (hides or (mask == (0, 0) and kept == (1, 1))):
            return None
    return node
