"""TensorFlow nodes -> ONNX, by one rule for each op type."""

from tftrt_ext.lowering import rules  # noqa: F401  (importing them registers them)
from tftrt_ext.lowering.builder import Builder
from tftrt_ext.lowering.extents import extents
from tftrt_ext.lowering.registry import lowers
from tftrt_ext.lowering.translation import Lowered, Refused, lower, refusals
from tftrt_ext.lowering.value import Unsupported, Value

__all__ = [
    "Builder",
    "Lowered",
    "Refused",
    "Unsupported",
    "Value",
    "extents",
    "lower",
    "lowers",
    "refusals",
]
