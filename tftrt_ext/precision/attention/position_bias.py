"""Keep the digits of a bias that grows with the position, as ALiBi's does.

At 2,000 tokens it passes 1,000, where FP16 rounds to whole numbers. A softmax sees only differences
within a row, so each row is shifted in FP32 until its top is 0. The keys that have any weight are
then near 0.
"""

from __future__ import annotations

import onnx_ir as ir

from tftrt_ext.precision.bounds import Bounds
from tftrt_ext.precision.editing import FLOAT, REARRANGEMENTS, Ops, constant, op_types, operands
from tftrt_ext.precision.fp16 import fp32_rules

_FAR = 64.0
"""From here on, FP16 rounds a score to sixteenths."""
_MOVES = REARRANGEMENTS - op_types("Gather GatherElements GatherND")
_ARITHMETIC = op_types("Abs Add Cast Div Max Min Mul Neg Sub Where")
_DEPTH = 16


def is_far_from_zero(bias: ir.Value | None) -> bool:
    """Say whether a bias follows the positions, and may get large. A learned table does not."""
    if bias is None or bias.dtype != FLOAT or tuple(bias.shape or ())[-1:] in ((), (1,)):
        return False
    return _holds_positions(bias) and Bounds()[bias].peak >= _FAR


def _holds_positions(value: ir.Value, depth: int = _DEPTH) -> bool:
    if (array := constant(value)) is not None:  # Over a fixed length, the bias has been computed.
        is_per_key = array.shape[-2:-1] in ((), (1,)) and array.shape[-1:] not in ((), (1,))
        return is_per_key and Bounds()[value].peak >= _FAR
    node = value.producer()
    if node is None or not depth:
        return False
    if node.op_type in _MOVES | _ARITHMETIC:
        sources = operands(node)[: 1 if node.op_type in _MOVES else None]
        return any(_holds_positions(x, depth - 1) for x in sources[node.op_type == "Where" :])
    return node.op_type in ("CumSum", "Range")


def shifted(ops: Ops, total: ir.Value) -> ir.Value:
    """Shift the sum of such a bias and the mask, since a hidden key must not be a row's top."""
    exact = ops.marking(fp32_rules.EXACT, "it computes a bias that grows with the position")
    return fp32_rules.as_shifted(exact.Sub(total, exact.largest(total)))
