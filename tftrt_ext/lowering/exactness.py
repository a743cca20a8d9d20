"""Mark the ops that carry values which less precision would move, such as boxes in pixels."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tftrt_ext.lowering.value import FLOATS, Value

_ENDS = ("Conv", "ConvTranspose", "MatMul", "Shape")
"""The network itself keeps the precision that was asked for."""


def mark(values: Sequence[Value], exact: Collection[Value]) -> None:
    """Those values, and the float arithmetic before and after them. Operands come first."""
    before, after = set(exact), set(exact)
    for value in reversed(values):
        if value in before and value.op not in _ENDS:
            value.float32_only = True
            before.update(_floats(value))
    for value in values:
        if value.op not in _ENDS and not after.isdisjoint(_floats(value)):
            value.float32_only = True
            after.add(value)


def _floats(value: Value) -> list[Value]:
    return [x for x in value.inputs if x is not None and x.dtype in FLOATS and x.const is None]
