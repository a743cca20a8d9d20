"""Recognise attention by its meaning, and give it one spelling, which half precision can hold.

Between a MatMul of two activations and a softmax, libraries scale, transpose, add, multiply and
select in any order. Whatever the order, the softmax then reads

    where(shown, scale * MatMul(q, k), 0) + biases + mask

where the mask is all that is too large for FP16. That becomes

    Softmax(Add(Mul(MatMul(q, k), factor), bias))

`masks.py` makes the factor and the bias. The targets start from this spelling. Scores that were
capped by a tanh, or reshaped after a bias, stand for the MatMul as they are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from tftrt_ext.core.graph import PROVEN_PEAK
from tftrt_ext.precision import layers
from tftrt_ext.precision.attention import dead_rows, masks, position_bias
from tftrt_ext.precision.bounds import Bounds
from tftrt_ext.precision.editing import (
    FLOAT16,
    RESHAPES,
    Editor,
    Ops,
    before_rearranging,
    constant,
    made_by,
    name_of,
    nodes_of,
    only_consumer,
    operand,
    operands,
    rank_of,
    scalar,
)
from tftrt_ext.precision.fp16 import fp32_rules, watched_tensors
from tftrt_ext.precision.pass_options import PassOptions
from tftrt_ext.precision.passes import Mismatch

VERDICT = "attention"
"""The metadata of a softmax that follows a MatMul: RECOGNISED, or why it was not."""
RECOGNISED = "recognised"

_LARGEST_SCORE = 3750.0
"""Above this, FP16 rounds a score by more than 1."""
_SHARE_OF_THE_LIMIT = 0.75
"""If the data's scores pass this share of a dead row's limit, later ones may well pass it all."""
_STEPS = ("Add", "Cast", "Div", "Expand", "Mul", "Sub", "Transpose", "Where")
_OPAQUE = ("Tanh", *RESHAPES)
"""No term can be moved past these."""
_DEPTH = 12


@dataclass(frozen=True)
class Scores:
    """Hold the terms of the formula above, in the layout that the softmax reads."""

    source: ir.Value
    """It is a MatMul, a reshaped one, opaque scores, or an input of the graph."""
    order: tuple[int, ...]
    """The transpose that takes the source to the softmax."""
    scale: float = 1.0
    terms: masks.ScoreTerms = field(default_factory=masks.ScoreTerms)
    steps: tuple[ir.Node, ...] = ()
    shape: ir.Value | None = None
    """What the sum is broadcast to."""


def respell(model: ir.Model, options: PassOptions) -> bool:
    """Rewrite each attention. In FP32, only one that the model computes in half precision."""
    softmaxes = [
        node
        for node in nodes_of(model, "Softmax")
        if _distance(operand(node, 0), options) < math.inf
        and (options.precision != "FP32" or _is_in_half(operand(node, 0)))
    ]
    if not softmaxes:
        return False
    editor = Editor(model, in_place=True)
    for softmax in softmaxes:
        try:
            was_changed = _respell(editor.before(softmax), softmax, options)
        except Mismatch as reason:
            softmax.metadata_props[VERDICT] = str(reason)
        else:
            if was_changed:
                softmax.metadata_props[VERDICT] = RECOGNISED
    return True


def _is_in_half(value: ir.Value) -> bool:
    cast = made_by(value, "Cast")
    return (operand(cast, 0) if cast else value).dtype == FLOAT16


def _respell(ops: Ops, softmax: ir.Node, options: PassOptions) -> bool:
    x = operand(softmax, 0)
    rank = rank_of(x)
    if softmax.attributes.get_int("axis", -1) not in (-1, rank - 1):
        raise Mismatch("its softmax is not over the last axis")
    if not masks.is_large(x, options):  # With nothing to keep out of FP32, no guess is worthwhile.
        options = replace(options, assumes=False)
    scores = _trace(ops, x, tuple(range(rank)), options)
    is_input = scores.source.producer() is None
    if _matmul_under(scores.source) is None and scores.terms.mask is None:
        return False
    if is_input and scores.terms.shown is not None:
        raise Mismatch("its scores come from outside, and the mask may be there to hide NaN")
    nodes = [softmax, *scores.steps, *filter(None, [scores.source.producer()])]
    after = [later for node in softmax.successors() for later in (node, *node.successors())]
    if any(
        node.name in options.keep_float32
        for node in nodes + [n for n in after if n.op_type == "MatMul"]
    ):
        raise Mismatch("keep_float names it")
    peak = _peak(scores.source, options) * abs(scores.scale)
    if peak > _LARGEST_SCORE:
        _pin(nodes, f"attention's scores reach {peak:.3g}, which is too much for 16 bits")

    matmul, scale = _product(ops, scores, options)
    terms, second = scores.terms, None
    if masks.outweighs(terms, _proven_peak(scores), options):
        second = masks.second_mask(softmax, terms, options)
    else:  # A hidden key may win, as it would in TensorFlow.
        terms = replace(terms, is_only_selected=False)
    mask = masks.shrink(ops, terms, x, options, ignore_dead_rows=second is not None)
    top = watched_tensors.highest_row_top(x, options)
    of_bias = 0.0 if terms.bias is None else Bounds()[terms.bias].peak
    reach = peak if of_bias == math.inf else max(peak, of_bias)
    if top is not None and _trips_the_guard(mask, top, reach):
        _pin(nodes, "the data has rows that are masked throughout, where FP32's rounding decides")
    if mask.unabsorbed is not None:
        # With no data, rows are likely to be dead only if the mask differs by query.
        is_per_query = tuple(mask.unabsorbed.shape or ())[-2:-1] != (1,)
        is_common = is_per_query if top is None else top >= mask.coarse[1]
        matmul = _without_dead_rows(ops, matmul, mask, abs(scale), are_common=is_common)
    factor = ops.constant(scale, x.dtype)
    if mask.counts is not None:
        factor = ops.Where(ops.with_rank(mask.counts, rank), factor, 0)
    result = ops.Mul(ops.cast(matmul, x.dtype), factor)
    if (bias := mask.bias) is not None:
        is_far = position_bias.is_far_from_zero(terms.bias, options) and x.dtype != FLOAT16
        result = ops.Add(result, position_bias.shifted(ops, bias) if is_far else bias)
    softmax.replace_input_with(
        0, result if scores.shape is None else ops.Expand(result, scores.shape)
    )
    if second is not None:
        assert mask.live is not None
        _mask_rows_instead(ops, softmax, second, mask.live)
    return True


def _pin(nodes: list[ir.Node], reason: str) -> NoReturn:
    """Leave attention as it is written, in FP32. So is its mask, which may hold fractions."""
    for node in nodes:
        node.metadata_props[fp32_rules.PIN] = reason
        if node.op_type in ("Add", "Sub"):
            node.metadata_props[fp32_rules.EXACT] = reason
    raise Mismatch(reason)


def _trips_the_guard(mask: masks.Shrunk, top: float, peak: float) -> bool:
    """Say whether requests like the data might often fall back, by its row tops and its scores."""
    low, high = mask.coarse
    return low <= top < high or (top >= high and peak > _SHARE_OF_THE_LIMIT * mask.limit)


def _without_dead_rows(
    ops: Ops, product: ir.Value, mask: masks.Shrunk, scale: float, *, are_common: bool
) -> ir.Value:
    """Zero the dead rows in the queries if there are several, so that attention stays fused."""
    assert mask.unabsorbed is not None
    rows, limit = ops.with_rank(mask.unabsorbed, rank_of(product)), mask.limit / scale
    node = made_by(product, "MatMul")
    is_plain = node and {*map(rank_of, operands(node))} == {rank_of(product)}
    if node and is_plain and tuple(product.shape or ())[-2] != 1:
        bound = dead_rows.Bound.PRODUCT if are_common else dead_rows.Bound.NORMS
        q, k = operands(node)
        return ops.MatMul(dead_rows.zeroed(ops, q, rows, limit, bound), k)
    # TensorRT 8.6 can crash where a selection of scores broadcasts its flags.
    return dead_rows.zeroed(ops, product, ops.Expand(rows, ops.Shape(product)), limit)


def _distance(value: ir.Value, options: PassOptions, depth: int = _DEPTH) -> float:
    """Count the steps back to the scores: a MatMul if there is one, or else a float input."""
    node = value.producer()
    if node is None:
        is_scores = constant(value) is None and len(value.shape or ()) > 2
        return _DEPTH if is_scores and value.dtype and value.dtype.is_floating_point() else math.inf
    if _matmul_under(value) is not None:
        return 0
    if node.op_type not in _STEPS + _OPAQUE or not depth:
        return math.inf
    steps = 1 + min(_distance(x, options, depth - 1) for x in _candidates(node))
    if node.op_type in _OPAQUE and (steps >= _DEPTH or masks.is_large(value, options)):
        return math.inf
    return steps


def _candidates(node: ir.Node) -> list[ir.Value]:
    if node.op_type in ("Add", "Mul"):
        return operands(node)
    return operands(node)[1:] if node.op_type == "Where" else [operand(node, 0)]


def _matmul_under(value: ir.Value) -> ir.Node | None:
    if node := made_by(value, *RESHAPES):
        return _matmul_under(operand(node, 0))
    node = made_by(value, "MatMul")
    return node if node and layers.as_layer(node) is None else None


def _trace(ops: Ops, value: ir.Value, order: tuple[int, ...], options: PassOptions) -> Scores:
    node = value.producer()
    if node is None or node.op_type in _OPAQUE or _matmul_under(value) is not None:
        return Scores(value, order)
    if only_consumer(value) is None:
        raise Mismatch(f"more than the softmax reads {value.name}")
    inner = min(
        _candidates(node), key=lambda x: (_distance(x, options), masks.is_large(x, options))
    )
    if rank_of(inner) != len(order):
        raise Mismatch(f"{node.name} adds axes to the scores")
    if node.op_type == "Transpose":
        perm = node.attributes.get_ints("perm", ())
        order = tuple(perm[axis] for axis in order)
    scores = _trace(ops, inner, order, options)
    scores = replace(scores, steps=(*scores.steps, node))
    other = [x for x in operands(node) if x is not inner]
    if node.op_type in ("Cast", "Transpose"):
        return scores
    if node.op_type == "Expand":
        if list(order) != sorted(order) or scores.shape is not None:
            raise Mismatch(f"{node.name} may repeat the scores")
        return replace(scores, shape=operand(node, 1))
    if (
        any(_distance(x, options) < _DEPTH and masks.is_large(x, options) for x in other)
        or not other
    ):
        raise Mismatch(f"{node.name} mixes the scores with themselves")

    terms = scores.terms
    if node.op_type in ("Add", "Sub"):
        added = terms.plus(ops, other[0], order, options, negated=node.op_type == "Sub")
        return replace(scores, terms=added)
    if node.op_type == "Where":
        hides = inner is operand(node, 2)
        return replace(scores, terms=terms.selected(ops, other[0], other[1], order, hides=hides))
    number = scalar(other[0])
    if number < 0 and terms.mask is not None:
        raise Mismatch(f"{node.name} turns the mask's sign")
    if 0 < abs(number) < math.inf:
        number = 1 / number if node.op_type == "Div" else number
        return replace(scores, scale=scores.scale * number, terms=terms.scaled(ops, number))
    if node.op_type == "Mul":
        return replace(scores, terms=terms.multiplied(ops, other[0], order, options))
    raise Mismatch(f"{node.name} divides the scores by a tensor")


def _peak(source: ir.Value, options: PassOptions) -> float:
    source = before_rearranging(source)
    return 1.0 if made_by(source, "Tanh") else options.peaks.get(name_of(source), 0.0)


def _proven_peak(scores: Scores) -> float:
    if made_by(scores.source, "Tanh"):
        return abs(scores.scale)
    matmul = _matmul_under(scores.source)
    found = matmul and matmul.outputs[0].metadata_props.get(PROVEN_PEAK)
    return float(found or math.inf) * abs(scores.scale)


def _product(ops: Ops, scores: Scores, options: PassOptions) -> tuple[ir.Value, float]:
    """Return the plain MatMul in the softmax's layout, and its scale with those of q and k."""
    source, order = scores.source, list(scores.order)
    node, straight = made_by(source, "MatMul"), sorted(order)
    flipped = [*straight[:-2], *straight[:-3:-1]]
    is_plain = node and only_consumer(source) and {*map(rank_of, operands(node))} == {len(order)}
    if not (node and is_plain and order in (straight, flipped)):
        return (source if order == straight else ops.Transpose(source, perm=order)), scores.scale
    (q, of_q), (k, of_k) = (_unscaled(ops, x) for x in operands(node))
    if _peak(source, options) / abs(of_q * of_k) > _LARGEST_SCORE:
        (q, k), of_q, of_k = operands(node), 1.0, 1.0
    if order == flipped:
        q, k = ops.Transpose(k, perm=flipped), ops.Transpose(q, perm=flipped)
    return ops.MatMul(q, k), scores.scale * of_q * of_k


def _unscaled(ops: Ops, value: ir.Value) -> tuple[ir.Value, float]:
    """Split a value into a tensor and a factor of at most 1."""
    node = value.producer()
    if node is None or only_consumer(value) is None:
        return value, 1.0
    if node.op_type in ("Transpose", *RESHAPES):
        inner, scale = _unscaled(ops, operand(node, 0))
        return (value, 1.0) if scale == 1 else (ops.like(node, inner), scale)
    if node.op_type in ("Mul", "Div"):
        for x, factor in (operands(node), operands(node)[::-1])[: 1 + (node.op_type == "Mul")]:
            with np.errstate(all="ignore"):
                number = np.float64(scalar(factor)) ** (1 if node.op_type == "Mul" else -1)
            if 2**-5 <= number <= 1 and rank_of(x) == rank_of(value):
                return x, float(number)
    return value, 1.0


def _mask_rows_instead(ops: Ops, softmax: ir.Node, second: ir.Node, live: ir.Value) -> None:
    """Move a mask from after the softmax, where it prevents fusion, to after the second MatMul.

    That is right because it changes only the rows that are masked throughout.
    """
    mixing = only_consumer(second.outputs[0], "MatMul")
    assert mixing is not None
    ops = ops.before(mixing)
    mixed = ops.MatMul(softmax.outputs[0], operand(mixing, 1))
    mixed.shape = mixing.outputs[0].shape
    ops.redefine("Where", live, mixed, ops.constant(0, mixed.dtype))
