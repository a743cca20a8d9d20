"""Which nodes must stay in FP32 when the rest of a graph goes to 16 bits.

Three kinds of tensor are followed through the graph:

- A *statistic* (a sum, a square, an exponential, a converted integer) may outgrow 16 bits or need
  more digits. Its readers stay in FP32, up to the one that mixes it back into an activation.
- A *huge* tensor (a mask of -1e9, or one that was seen near the limit) would become infinite.
  Its readers stay in FP32 up to an op that bounds it.
- An *exact* tensor decides a shape, an index or a comparison. The arithmetic that leads to it
  stays in FP32, back to the nearest product or bounded activation.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision.editing import (
    COMPARISONS,
    FLOAT,
    PRODUCTS,
    REARRANGEMENTS,
    constant,
    made_by,
    magnitude,
    name_of,
    op_types,
    operand,
    operands,
    readers,
)

HALF_MAX = 65504.0
HALF_TINY = 2.0**-14
HEADROOM = 4.0
"""Requests may exceed the calibration data by this factor before a half tensor overflows."""

_BOUNDED = op_types(
    "Cos Erf HardSigmoid InstanceNormalization LayerNormalization Sigmoid Sign Sin Softmax "
    "Softsign Tanh"
)
_SAFE_IN_HALF = (
    PRODUCTS
    | COMPARISONS
    | REARRANGEMENTS
    | (_BOUNDED - {"Cos", "Sin", "InstanceNormalization"})
    | op_types(
        "Abs Add AveragePool BatchNormalization Cast Clip Concat DequantizeLinear Div Elu "
        "GlobalAveragePool GlobalMaxPool HardSwish LeakyRelu Max MaxPool Min Mul Neg Pad PRelu "
        "QuantizeLinear ReduceMax ReduceMean ReduceMin Relu Resize Selu Sub Sum Where"
    )
)
_STATISTICS = op_types(
    "Cosh CumSum Exp Pow Range Reciprocal ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare "
    "Sinh"
)
_NEED_EXACT_INPUTS = op_types("Ceil Cos Floor Mod OneHot Range Round Sin Tan")
_SMALL_INTEGERS = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.UINT8)
_NOT_ARITHMETIC = ("Shape", "Size", "Constant")


def float32_nodes(
    model: ir.Model,
    peaks: Mapping[str, float],
    requested: Collection[str] = (),
    *,
    narrow_range: bool = True,
) -> set[str]:
    """`peaks` are the largest magnitudes seen. BF16 has no `narrow_range`: it only lacks digits."""
    kept = {
        node for node in model.graph if node.op_type not in _SAFE_IN_HALF or node.name in requested
    }
    kept |= _around_statistics(model, peaks)
    kept |= _before_exact_values(model)
    if narrow_range:
        kept |= _out_of_range(model, peaks)
    # A pair takes the precision of its readers, so that nothing comes between it and them.
    for node in reversed(model.graph):
        if node.op_type in ("QuantizeLinear", "DequantizeLinear") and any(
            reader in kept for reader, _ in readers(node.outputs[0])
        ):
            kept.add(node)
    return {name_of(node) for node in kept if node.op_type not in _NOT_ARITHMETIC}


def float32_inputs(model: ir.Model, peaks: Mapping[str, float]) -> list[str]:
    """The inputs that must not be rounded to FP16 on their way in: exact ones, and huge ones."""
    exact = {value for node in _before_exact_values(model) for value in _activations(node)}
    return [
        name_of(value)
        for value in model.graph.inputs
        if value in exact or peaks.get(name_of(value), 0.0) > HALF_MAX / HEADROOM
    ]


def _activations(node: ir.Node) -> list[ir.Value]:
    return [value for value in operands(node) if value.dtype == FLOAT and constant(value) is None]


def _around_statistics(model: ir.Model, peaks: Mapping[str, float]) -> set[ir.Node]:
    statistics: set[ir.Value] = set()
    kept: set[ir.Node] = set()
    for node in model.graph:
        inputs = _activations(node)
        touched = [value in statistics for value in inputs]
        if node.op_type == "QuantizeLinear":
            if any(touched):
                kept.add(node)
        elif node.op_type in PRODUCTS:
            if any(value in statistics and value.name not in peaks for value in inputs):
                kept.add(node)
        elif _starts_statistic(node):
            kept.add(node)
            statistics.update(node.outputs)
        elif any(touched):
            kept.add(node)
            if all(touched) and node.op_type not in _BOUNDED:
                statistics.update(node.outputs)
    return kept


def _starts_statistic(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        source = operand(node, 0).dtype
        return source is not None and source.is_integer() and source not in _SMALL_INTEGERS
    if node.op_type == "Mul":
        return node.inputs[0] is node.inputs[1]
    if node.op_type == "ReduceMean":
        return any(reader.op_type in ("Sub", "Neg") for reader, _ in readers(node.outputs[0]))
    return node.op_type in _STATISTICS


def _before_exact_values(model: ir.Model) -> set[ir.Node]:
    exact: set[ir.Value] = set()
    kept: set[ir.Node] = set()
    for node in reversed(model.graph):
        feeds = any(value in exact for value in node.outputs)
        if _needs_exact_inputs(node) or (feeds and node.op_type not in PRODUCTS | _BOUNDED):
            kept.add(node)
            exact.update(_activations(node))
        elif node.op_type == "Resize":
            exact.update(value for value in node.inputs[1:] if value is not None)
    return kept


def _needs_exact_inputs(node: ir.Node) -> bool:
    if node.op_type == "Cast":
        target = node.outputs[0].dtype
        return target is not None and (target.is_integer() or target == ir.DataType.BOOL)
    if node.op_type in COMPARISONS:
        # Rounding keeps the sign, so a comparison with zero is safe.
        known = [array for value in operands(node) if (array := constant(value)) is not None]
        return not known or any(array.any() for array in known)
    return node.op_type in _NEED_EXACT_INPUTS


def _out_of_range(model: ir.Model, peaks: Mapping[str, float]) -> set[ir.Node]:
    huge: set[ir.Value] = set()
    tiny: set[ir.Value] = set()
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        array = constant(value) if value.dtype == FLOAT else None
        if array is None:
            peak = peaks.get(name) or _dequantized_peak(value)
            limit = HALF_MAX / HEADROOM
        else:
            peak, limit = _finite_peak(array), HALF_MAX
        if peak > limit:
            huge.add(value)
        elif 0 < peak < HALF_TINY and not _is_harmless_when_tiny(value):
            tiny.add(value)

    kept: set[ir.Node] = set()
    for node in model.graph:
        if node.op_type in _NOT_ARITHMETIC:
            continue
        inputs = operands(node)
        if _passes_on(node, [value in huge for value in inputs]):
            huge.update(v for v in node.outputs if v.dtype == FLOAT and v.name not in peaks)
        elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
            fill = node.attributes["value"].as_tensor().numpy()
            if fill.dtype == np.float32 and _finite_peak(fill) > HALF_MAX:
                huge.update(node.outputs)
        if any(value in tiny for value in inputs) and node.op_type not in PRODUCTS:
            # An epsilon matters only where its sum is tiny too, so the sum's readers need FP32.
            kept.update(
                reader
                for reader, _ in readers(node.outputs[0])
                if reader.op_type not in (*PRODUCTS, "QuantizeLinear")
            )
        if any(value in huge or value in tiny for value in (*inputs, *node.outputs)):
            kept.add(node)
    return kept


def _dequantized_peak(value: ir.Value) -> float:
    node = made_by(value, "DequantizeLinear")
    scale = None if node is None else constant(node.inputs[1])
    if node is None or scale is None:
        return 0.0
    return float(magnitude(scale)) * (127 if operand(node, 0).dtype == ir.DataType.INT8 else 448)


def _finite_peak(array: np.ndarray) -> float:
    peak = float(magnitude(array))
    return peak if np.isfinite(peak) else float(magnitude(array[np.isfinite(array)]))


def _is_harmless_when_tiny(value: ir.Value) -> bool:
    """Biases, and the scales of weights, which are rounded up to a value that half can hold."""
    return (
        all(
            (reader.op_type in PRODUCTS and index == 2)
            or (reader.op_type.endswith("uantizeLinear") and bool(value.shape))
            for reader, index in readers(value)
        )
        and constant(value) is not None
    )


def _passes_on(node: ir.Node, huge: list[bool]) -> bool:
    if node.op_type in _BOUNDED | PRODUCTS | {"Log", "Exp"}:
        return False
    if node.op_type in ("Div", "Clip"):
        return huge[0]
    if node.op_type in ("Min", "Max"):
        return any(
            flag and constant(value) is None
            for flag, value in zip(huge, operands(node), strict=True)
        )
    return any(huge)


def peak_tensors(model: ir.Model) -> list[str]:
    """The tensors whose magnitude is worth watching: those that can exceed their inputs'."""
    skipped = _BOUNDED | REARRANGEMENTS | {"Concat", "Constant", "MaxPool", "Pad", "Relu"}
    values = [*model.graph.inputs]
    values += [
        value for node in model.graph if node.op_type not in skipped for value in node.outputs
    ]
    values += [
        value for node in model.graph if node.op_type in PRODUCTS for value in operands(node)
    ]
    return list(
        dict.fromkeys(name_of(v) for v in values if v.dtype == FLOAT and constant(v) is None)
    )
