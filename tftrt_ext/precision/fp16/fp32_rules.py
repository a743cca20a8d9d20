"""Decide which nodes must stay in FP32 when the rest of a graph goes to 16 bits, and why.

Each rule yields nodes with a reason, which the report shows. They go by the bounds that follow from
the graph, and by the peaks that the data showed. Three kinds of tensor are followed:

- A *statistic* (a sum, a square, an exponential, a large integer) may outgrow 16 bits or need more
  digits. Its consumers stay in FP32, up to the one that mixes it back into an activation.
- A *huge* tensor (a constant of 1e9, or one that was seen near the limit) would become infinite.
  Its consumers stay in FP32 up to an op that bounds it.
- An *exact* tensor decides a shape, an index or a comparison. The arithmetic that leads to it
  stays in FP32, back to the nearest MatMul or bounded activation.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator

import numpy as np
import onnx_ir as ir

from tftrt_ext.precision import bounds
from tftrt_ext.precision.editing import (
    BOOL,
    BOUNDED,
    COMPARISONS,
    FLOAT,
    MATMUL_LIKE,
    NORMS,
    REARRANGEMENTS,
    activations,
    constant,
    consumers,
    made_by,
    magnitude,
    name_of,
    nodes_of,
    op_types,
    operand,
    operands,
    scalar,
)
from tftrt_ext.precision.fp16 import cancellation, harmless_overflow, saturation, watched_tensors
from tftrt_ext.precision.pass_options import PassOptions

PIN = "float32"
"""The metadata of a node or an input that stays in FP32: the reason."""
EXACT = "exact"
"""The metadata by which an earlier pass asks for exact inputs: the reason."""
SHIFTED = "shifted_mask"
"""The metadata of a node that gives a mask whose top is 0 in each row, so that it buries no row."""
FOR_A_COMPARISON = "it leads to a comparison"
FOR_A_NORM = "it computes a norm's statistics"
FOR_SQUARES = "it computes with squares or powers, which may outgrow 16 bits"
FOR_A_SUM = "it computes with a sum or a reciprocal, which may outgrow 16 bits"
FOR_A_PROBABILITY = "16 bits would round its result to its limit, and a later op needs the digits"
FOR_A_PLAN = "a plan failed its check with it in 16 bits"
FOR_AN_OP = "{} is not known to be safe in 16 bits"
FOR_THE_DATA = "the data reached"
"""This reason is completed by the value."""

HALF_MAX = 65504.0
HALF_TINY = 2.0**-14
HEADROOM = 4.0
"""Requests may exceed the calibration data by this factor before a half tensor overflows."""
_MASK = 1e4
_CANCELLED = 32
_CARRIED = "a loop would add up its rounding errors"

_SAFE_IN_HALF = (
    MATMUL_LIKE
    | COMPARISONS
    | REARRANGEMENTS
    | (BOUNDED - {"Cos", "Sin", "InstanceNormalization"})
    | op_types(
        "Abs Add AveragePool BatchNormalization Cast Clip Concat DequantizeLinear Div Elu "
        "GlobalAveragePool GlobalMaxPool HardSwish LeakyRelu Max MaxPool Min Mul Neg Pad PRelu "
        "QuantizeLinear ReduceMax ReduceMean ReduceMin Relu Resize Selu Sub Sum Where GRU LSTM "
        "RotaryEmbedding Scan"
    )
)
_GROWING = op_types("Cosh Exp Pow Sinh")
_ACCUMULATING = op_types(
    "CumSum Range Reciprocal ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare"
)
_NEED_EXACT_INPUTS = op_types("Ceil Cos Floor Mod OneHot Range Round Sin Tan")
_LIGHT = REARRANGEMENTS | op_types("Add Div Mul Neg Sub")
_NOT_ARITHMETIC = ("Shape", "Size", "Constant")
_PAIR = ("QuantizeLinear", "DequantizeLinear")

Pins = Iterator[tuple[ir.Node | ir.Value, str]]


class Facts:
    """Hold what the rules go by."""

    def __init__(self, model: ir.Model, options: PassOptions) -> None:
        self.options, self.inputs = options, list(model.graph.inputs)
        self.nodes = [node for node in nodes_of(model) if node.op_type not in _NOT_ARITHMETIC]
        self.bounds = bounds.of(model)
        self.has_range = options.precision == "BF16"
        """BF16 has FP32's range. It only lacks digits."""
        self.tolerant = harmless_overflow.saturating(self.nodes)
        """Squares, sums and the like that 16 bits can compute."""
        delicate = harmless_overflow.in_statistics(self.nodes)
        for node in filter(_grows, self.nodes):
            result = node.outputs[0]
            # A square grows with the square of its input's headroom.
            peak = min(self.bounds[result].peak, self.seen(result) * HEADROOM**2)
            if result not in delicate and 1 / HALF_MAX**0.5 < peak <= HALF_MAX:
                self.tolerant.add(node)
        # A sum loses no more digits than a mean, and the guard sees it if it overflows.
        for node in () if self.has_range else nodes_of(model, "ReduceSum"):
            result = node.outputs[0]
            if self.seen(result) * HEADROOM <= HALF_MAX and not _is_subtracted(result):
                self.tolerant.add(node)

    def seen(self, value: ir.Value) -> float:
        return self.options.peaks.get(name_of(value), np.inf)


def pin(*rules: Callable[[Facts], Pins]) -> Callable[[ir.Model, PassOptions], bool]:
    """Make a pass that writes the first reason for each node into its metadata."""

    def pin_to_float32(model: ir.Model, options: PassOptions) -> bool:
        if options.precision == "FP32":
            return False
        facts = Facts(model, options)
        for rule in rules:
            for item, reason in rule(facts):
                if isinstance(item, ir.Value) or _touches_floats(item):
                    item.metadata_props.setdefault(PIN, reason)
        # A pair takes the precision of its consumers, so that nothing comes between it and them.
        for node in reversed(nodes_of(model, *_PAIR)):
            for consumer, _ in consumers(node.outputs[0]):
                if PIN in consumer.metadata_props:
                    node.metadata_props.setdefault(PIN, consumer.metadata_props[PIN])
        return True

    return pin_to_float32


def _touches_floats(node: ir.Node) -> bool:
    return any(value.dtype == FLOAT for value in (*operands(node), *node.outputs))


def requested(facts: Facts) -> Pins:
    for node in facts.nodes:
        if node.name in facts.options.keep_float32:
            yield node, "keep_float names it"
        elif node.name in facts.options.imprecise:
            yield node, FOR_A_PLAN


def exact(facts: Facts) -> Pins:
    wanted: dict[ir.Value, str] = {}
    for scan in (node for node in facts.nodes if node.op_type == "Scan"):
        wanted |= dict.fromkeys(_body(scan).outputs[: _state_count(scan)], _CARRIED)
    for node in reversed(facts.nodes):
        if node.op_type == "Scan":
            wanted |= _wanted_by_body(node, wanted)
        reason = _why_exact(node, facts)
        if reason is None and node.op_type not in MATMUL_LIKE | BOUNDED:
            reason = next((wanted[value] for value in node.outputs if value in wanted), None)
        if reason is not None:
            yield node, reason
            wanted |= dict.fromkeys(activations(node), reason)
        elif node.op_type == "Resize":
            wanted |= dict.fromkeys(operands(node)[1:], "it decides a size")
    yield from ((value, wanted[value]) for value in facts.inputs if value in wanted)


def _wanted_by_body(scan: ir.Node, wanted: dict[ir.Value, str]) -> dict[ir.Value, str]:
    """Return the operands of a loop that must be exact because its body needs them so.

    A sequence that only feeds the state may have 16 bits, like any other activation.
    """
    pairs = enumerate(zip(operands(scan), _body(scan).inputs, strict=True))
    return {
        outer: wanted[inner]
        for index, (outer, inner) in pairs
        if inner in wanted and (index < _state_count(scan) or wanted[inner] != _CARRIED)
    }


def _state_count(scan: ir.Node) -> int:
    return len(scan.inputs) - scan.attributes["num_scan_inputs"].as_int()


def _body(scan: ir.Node) -> ir.Graph:
    return scan.attributes["body"].as_graph()


def _why_exact(node: ir.Node, facts: Facts) -> str | None:
    if "keep_float32" in node.metadata_props:
        return "it computes sizes, indices, boxes or a spectrum"
    if not activations(node):
        return None
    if node.op_type == "Cast":
        target = node.outputs[0].dtype
        is_mask = watched_tensors.was_whole(operand(node, 0), facts.options)
        if target is not None and (target.is_integer() or target == BOOL) and not is_mask:
            return "it leads to an integer"
    elif node.op_type in COMPARISONS:
        # Rounding keeps the sign, so a comparison with zero is safe.
        known = [array for value in operands(node) if (array := constant(value)) is not None]
        if not known or any(array.any() for array in known):
            return node.metadata_props.get(EXACT, FOR_A_COMPARISON)
    elif node.op_type in _NEED_EXACT_INPUTS:
        return f"it leads to {node.op_type}, which needs exact inputs"
    return node.metadata_props.get(EXACT)


def out_of_range(facts: Facts) -> Pins:
    if facts.has_range:
        return
    harmless = {node.outputs[0] for node in harmless_overflow.saturating(facts.nodes)}
    huge: dict[ir.Value, str] = {}
    for value in dict.fromkeys(v for n in facts.nodes for v in (*operands(n), *n.outputs)):
        peak, is_constant = _peak(value, facts)
        if peak > HALF_MAX / (1 if is_constant else HEADROOM) and value not in harmless:
            source = "a constant is" if is_constant else FOR_THE_DATA
            huge[value] = f"{source} {peak:.2g}, which is too large for FP16"
    for value in _buried(facts):
        huge.setdefault(value, "it adds a mask or another large value, which buries small ones")
    yield from ((value, huge[value]) for value in facts.inputs if value in huge)
    for node in facts.nodes:
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            fill = node.attributes["value"].as_tensor().numpy()
            if fill.dtype == np.float32 and _finite_peak(fill) > HALF_MAX:
                huge[node.outputs[0]] = f"a constant is {fill.item():.2g}, too large for FP16"
        reasons = [huge[value] for value in (*operands(node), *node.outputs) if value in huge]
        if not reasons or _caps_a_reciprocal(node, huge):
            continue
        yield node, reasons[0]
        if _passes_on(node, [value in huge for value in operands(node)]):
            for value in node.outputs:
                is_unknown = (
                    value.name not in facts.options.peaks and facts.bounds[value].peak > HALF_MAX
                )
                if value.dtype == FLOAT and is_unknown:
                    huge.setdefault(value, reasons[0])


def _caps_a_reciprocal(node: ir.Node, huge: Container[ir.Value]) -> bool:
    """Recognise Keras's min(1 / norm, 1e12). It is a norm's epsilon, and pinned as a statistic."""
    sources = activations(node) if node.op_type == "Min" else []
    return len(sources) == 1 and sources[0] not in huge and bool(made_by(sources[0], "Reciprocal"))


def _buried(facts: Facts) -> set[ir.Value]:
    """Find small values plus a mask such as -1e4, and what follows while the sum stays large.

    FP16 holds the mask, but a row that has it throughout needs the other digits.
    """

    def peak(value: ir.Value, *through: str) -> float:
        # The data's peaks leave out the ops that cannot exceed their input.
        while not _peak(value, facts)[0] and (node := made_by(value, *REARRANGEMENTS, *through)):
            value = operand(node, 0)
        return _peak(value, facts)[0]

    def is_small(value: ir.Value) -> bool:
        most = peak(value, "MaxPool", "Pad", "Relu") or facts.bounds[value].peak
        is_unknown = most == np.inf and not facts.options.peaks
        return constant(value) is None and (most < _MASK / 100 or is_unknown)

    found: set[ir.Value] = set()
    unseen: set[ir.Value] = set()  # The data did not mask these, so their peaks say nothing.
    for node in facts.nodes:
        if SHIFTED in node.metadata_props:
            continue
        flags = [value in found for value in operands(node)]
        if any(flags) and _passes_on(node, flags):
            large = [y for y in node.outputs if peak(y) >= _MASK / 100]
            if not unseen.isdisjoint(operands(node)) or (node.op_type == "Where" and not large):
                large = [y for y in node.outputs if y.dtype == FLOAT]
                unseen.update(large)
            found.update(large)
        elif node.op_type in ("Add", "Sub"):
            lower, higher = sorted(operands(node), key=peak)
            if peak(higher) >= _MASK and is_small(lower):
                found.add(node.outputs[0])
            elif any(not peak(x) and _is_mask(x) for x in operands(node)):
                found.add(node.outputs[0])
                unseen.add(node.outputs[0])
    return found


def _is_mask(value: ir.Value) -> bool:
    """Say whether it multiplies by or selects a number such as -1e4, which FP16 holds."""
    while step := made_by(value, "Neg", *REARRANGEMENTS):
        value = operand(step, 0)
    node = made_by(value, "Mul", "Where")
    if node is None or value.dtype != FLOAT or SHIFTED in node.metadata_props:
        return False
    return any(_MASK <= abs(scalar(x)) <= HALF_MAX for x in operands(node))


def _passes_on(node: ir.Node, huge: list[bool]) -> bool:
    if node.op_type in BOUNDED | MATMUL_LIKE | {"Log", "Exp"}:
        return False
    if node.op_type in ("Div", "Clip"):
        return huge[0]
    if node.op_type in ("Min", "Max"):
        pairs = zip(huge, operands(node), strict=True)
        return any(flag and constant(value) is None for flag, value in pairs)
    return any(huge)


def too_small(facts: Facts) -> Pins:
    if facts.has_range:
        return
    peaks = {v: _peak(v, facts)[0] for n in facts.nodes for v in (*operands(n), *n.outputs)}
    tiny = {value for value, peak in peaks.items() if 0 < peak < HALF_TINY}
    tiny -= harmless_overflow.negligible(facts.nodes, tiny)
    for node in facts.nodes:
        found = [value for value in (*operands(node), *node.outputs) if value in tiny]
        if not found:
            continue
        reason = f"it depends on a value of {peaks[found[0]]:.2g}, which is too small for FP16"
        yield node, reason
        if found[0] not in node.outputs and node.op_type not in MATMUL_LIKE:
            # An epsilon matters only where its sum is tiny too, so the sum's consumers need FP32.
            for consumer, _ in consumers(node.outputs[0]):
                if consumer.op_type not in (*MATMUL_LIKE, "QuantizeLinear"):
                    yield consumer, reason


def _peak(value: ir.Value, facts: Facts) -> tuple[float, bool]:
    """Return a value's peak, or 0 where nothing is known, and whether it is a constant's."""
    if value.dtype != FLOAT:
        return 0.0, False
    if (array := constant(value)) is not None:
        peak = facts.bounds[value].peak
        return (peak if np.isfinite(peak) else _finite_peak(array)), True
    return facts.options.peaks.get(name_of(value)) or _dequantized_peak(value), False


def _dequantized_peak(value: ir.Value) -> float:
    node = made_by(value, "DequantizeLinear")
    scale = None if node is None else constant(node.inputs[1])
    if node is None or scale is None:
        return 0.0
    return float(magnitude(scale)) * (127 if operand(node, 0).dtype == ir.DataType.INT8 else 448)


def _finite_peak(array: np.ndarray) -> float:
    return float(magnitude(array[np.isfinite(array)]))


def statistics(facts: Facts) -> Pins:
    found: dict[ir.Value, str] = {}
    for node in facts.nodes:
        inputs = activations(node)
        if node.op_type in MATMUL_LIKE:
            inputs = [value for value in inputs if value.name not in facts.options.peaks]
        reasons = [found[value] for value in inputs if value in found]
        mixes = node.op_type in MATMUL_LIKE | BOUNDED | {"QuantizeLinear"}
        if reason := _why_statistic(node, facts):
            yield node, reason
            found |= dict.fromkeys(node.outputs, reason)
        elif reasons:
            yield node, reasons[0]
            if len(reasons) == len(inputs) and not mixes and SHIFTED not in node.metadata_props:
                found |= dict.fromkeys(node.outputs, reasons[0])


def _grows(node: ir.Node) -> bool:
    return node.op_type in _GROWING or (node.op_type == "Mul" and len(set(node.inputs)) == 1)


def _why_statistic(node: ir.Node, facts: Facts) -> str | None:
    result = node.outputs[0]
    if node.op_type == "Cast":
        source = operand(node, 0).dtype
        is_small = facts.bounds[result].peak <= (256 if facts.has_range else 2048)
        is_mask = facts.seen(result) == 1
        if source is not None and source.is_integer() and not (is_small or is_mask):
            return "it computes with integers that 16 bits may not hold"
    elif node.op_type == "ReduceMean":
        if _is_subtracted(result):
            return FOR_A_NORM
    elif _grows(node) and node not in facts.tolerant:
        return FOR_SQUARES
    elif node.op_type in _ACCUMULATING and node not in facts.tolerant:
        return FOR_A_SUM
    return None


def _is_subtracted(mean: ir.Value) -> bool:
    """Say whether a mean is subtracted, or squared for a variance.

    Over a dynamic dimension, a mean first passes a test for no elements. A sum is divided first.
    """
    passing = REARRANGEMENTS | {"Where"} | ({"Div"} if made_by(mean, "ReduceSum") else set())
    return any(
        consumer.op_type in ("Sub", "Neg")
        or _grows(consumer)
        or (consumer.op_type in passing and _is_subtracted(consumer.outputs[0]))
        for consumer, _ in consumers(mean)
    )


def cancellations(facts: Facts) -> Pins:
    for node in facts.nodes:
        for step in cancellation.steps(node) or _cancelled_in_data(node, facts):
            yield step, "it adds terms that cancel, which would magnify their rounding"


def _cancelled_in_data(node: ir.Node, facts: Facts) -> list[ir.Node]:
    """Return a sum that was far smaller than both its terms, and what computes those."""
    if node.op_type not in ("Add", "Sub"):
        return []
    least = min(_peak(x, facts)[0] for x in operands(node))
    if not 0 < facts.seen(node.outputs[0]) * _CANCELLED < least:
        return []
    return [node, *filter(None, (made_by(x, "Add", "Div", "Mul", "Sub") for x in operands(node)))]


def unknown_ops(facts: Facts) -> Pins:
    for node in facts.nodes:
        if node.op_type not in _SAFE_IN_HALF and node not in facts.tolerant:
            yield node, FOR_AN_OP.format(node.op_type)


def probabilities(facts: Facts) -> Pins:
    for node in saturation.steps(facts.nodes, facts.bounds):
        is_source = node.op_type in saturation.SOURCES
        yield node, FOR_A_PROBABILITY if is_source else "it needs the last digits of a probability"


def norms(facts: Facts) -> Pins:
    """Pin norms, whose statistics a strongly typed builder computes in their input's type."""
    for node in facts.nodes:
        if node.op_type in NORMS:
            yield node, FOR_A_NORM


def gated_units(facts: Facts) -> Pins:
    """Pin GRUs: where types are strong, the parser's FP32 constant does not go with 16 bits."""
    for node in facts.nodes:
        if node.op_type == "GRU":
            yield node, "TensorRT 10's parser reads a GRU only in FP32"


def loops(facts: Facts) -> Pins:
    """Pin a pinned loop's body, into which neither the other rules nor the data's ranges reach."""
    for node in facts.nodes:
        if node.op_type == "Scan" and PIN in node.metadata_props:
            yield from ((inner, node.metadata_props[PIN]) for inner in _body(node))


def last_steps(facts: Facts) -> Pins:
    """Pin arithmetic between FP32 nodes and the outputs. What reads those may cancel them."""
    for node in facts.nodes:
        result, sources = node.outputs[0], [x.producer() or x for x in activations(node)]
        is_last = result.is_graph_output() and not consumers(result)
        is_wide = bool(sources) and all(PIN in source.metadata_props for source in sources)
        if is_last and is_wide and node.op_type in _LIGHT:
            yield node, sources[0].metadata_props[PIN]


RULES = (
    *(requested, exact, out_of_range, statistics, too_small, cancellations, unknown_ops),
    *(probabilities, last_steps, loops),
)


def as_shifted(mask: ir.Value) -> ir.Value:
    """Mark a mask or a bias whose top is 0 in each row."""
    node = mask.producer()
    assert node is not None
    node.metadata_props[SHIFTED] = "1"
    return mask


def pins(model: ir.Model) -> dict[ir.Node | ir.Value, str]:
    items: list[ir.Node | ir.Value] = [*nodes_of(model), *model.graph.inputs]
    return {item: item.metadata_props[PIN] for item in items if PIN in item.metadata_props}


def any_pinned(*nodes: ir.Node) -> bool:
    return any(PIN in node.metadata_props for node in nodes)
