"""Even out the channels of tensors between convolutions, without changing what the graph computes.

relu(y / f) = relu(y) / f for f > 0, and likewise for pooling and for a sum. So a channel can be
divided by f in the convolutions that write it, and multiplied by f in those that read it (Nagel et
al., 2019). One scale then suits all channels, and the engine does no more work than before.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tftrt_ext.calibration.quantization import Quantization
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.calibration.statistics import Channels
from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import (
    FLOAT,
    Editor,
    constant,
    magnitude,
    name_of,
    op_types,
    operand,
    operands,
    readers,
)

_HOMOGENEOUS = op_types("Add AveragePool LeakyRelu MaxPool Relu")
_STRENGTHS = (0.5, 0.75, 1.0)
_WORTHWHILE_GAIN = 2.0
_MOST_SPREAD = 16.0
# Rescaled weights are stored beside the originals, so only this much of a model is rescaled.
_ALLOWED_SHARE = 0.01
_ALLOWED_WEIGHTS = 1 << 18


@dataclass
class _Chain:
    """Tensors that must share their factors, with the convolutions that write and read them."""

    values: list[ir.Value] = field(default_factory=list)
    writers: list[ir.Node] = field(default_factory=list)
    readers: list[ir.Node] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(_kernel(node).size for node in (*self.writers, *self.readers))


def equalize(calibration: Calibration) -> None:
    for q in calibration.quantizations if calibration.settings.precision == "INT8" else ():
        _equalize(q)


def _equalize(q: Quantization) -> None:
    editor = Editor(q.model)
    options = []
    for chain in _chains(editor.graph, frozenset(layer.name for layer in q.chosen())):
        inputs = [operand(node, 0).name for node in chain.readers]
        if all(n in q.channels and n in q.measured and n not in q.trained for n in inputs):
            saved, factors = _best_factors(chain, q.channels, q.measured)
            if saved:
                options.append((saved / chain.size, chain, factors))

    stored = (value.const_value for value in editor.graph.initializers.values())
    weights = sum(tensor.size for tensor in stored if tensor is not None)
    allowance = max(_ALLOWED_WEIGHTS, _ALLOWED_SHARE * weights)
    divided: dict[str, np.ndarray] = {}
    for _, chain, factors in sorted(options, key=lambda option: -option[0]):
        if chain.size <= allowance:
            allowance -= chain.size
            _rescale(editor, chain, factors)
            divided.update({name_of(value): factors for value in chain.values})
    if divided:
        q.model = passes.tidy(editor.model)
    for name in divided.keys() & q.channels.keys() & q.ranges.keys():
        q.channels[name] = seen = q.channels[name].divided_by(divided[name])
        q.ranges[name] = min(q.ranges[name], float(seen.peak.max()))
        q.equalized.append(name)


def _kernel(node: ir.Node) -> np.ndarray:
    return np.asarray(constant(node.inputs[1]))


def _chains(graph: ir.Graph, layers: frozenset[str]) -> list[_Chain]:
    def is_rescalable(node: ir.Node | None) -> bool:
        return (
            node is not None
            and node.op_type == "Conv"
            and node.name in layers
            and node.outputs[0].dtype == FLOAT
            and all(constant(value) is not None for value in operands(node)[1:])
        )

    seen: set[ir.Value] = set()
    found = []
    for start in (node.outputs[0] for node in graph if is_rescalable(node)):
        chain, waiting, is_closed = _Chain(), [start], True
        while waiting:
            value = waiting.pop()
            if value in seen:
                continue
            seen.add(value)
            chain.values.append(value)
            is_closed &= not value.is_graph_output()
            producer = value.producer()
            for node, role in [(producer, chain.writers)] + [
                (reader, chain.readers) for reader, _ in readers(value)
            ]:
                if node is not None and node.op_type in _HOMOGENEOUS:
                    waiting += [*operands(node), node.outputs[0]]
                elif node is not None and is_rescalable(node):
                    role.append(node)
                else:
                    is_closed = False
        if is_closed and chain.readers and len({len(_kernel(n)) for n in chain.writers}) == 1:
            found.append(chain)
    return found


def _by_input_channel(node: ir.Node) -> np.ndarray:
    """The kernel as [group, output channel, input channel, position]."""
    kernel, groups = _kernel(node), node.attributes.get_int("group", 1)
    return kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1)


def _best_factors(
    chain: _Chain, channels: Mapping[str, Channels], ranges: Mapping[str, float]
) -> tuple[float, np.ndarray]:
    """The factors, and the relative noise power that they save: 0 if too little."""

    def noise(factors: np.ndarray | None) -> float:
        total = 0.0
        for node in chain.readers:
            name, kernel = name_of(operand(node, 0)), _by_input_channel(node)
            seen, limit = channels[name], ranges[name]
            power = (seen.squares / seen.count).reshape(len(kernel), 1, -1, 1)
            if factors is not None:
                limit = min(limit, float(np.max(seen.peak / factors)))
                shaped = factors.reshape(power.shape)
                kernel, power = kernel * shaped, power / shaped**2
            from_input = limit**2 * np.sum(kernel**2.0)
            from_weights = np.sum(magnitude(kernel, (2, 3)) ** 2.0 * power.sum((2, 3)))
            signal = np.sum(kernel**2.0 * power)
            total += (from_input + from_weights * kernel.shape[3]) / signal if signal else 0
        return float(total)

    peaks = np.max([channels[name_of(operand(node, 0))].peak for node in chain.readers], axis=0)
    # Channels are only ever turned down, and a quiet one is not trusted to stay quiet.
    floor = max(np.median(peaks), peaks.max() / _MOST_SPREAD)
    if not floor:
        return 0.0, peaks
    options = [(np.maximum(peaks / floor, 1) ** a).astype(np.float32) for a in _STRENGTHS]
    best = min(options, key=noise)
    before, after = noise(None), noise(best)
    return (before - after if after * _WORTHWHILE_GAIN < before else 0.0), best


def _rescale(editor: Editor, chain: _Chain, factors: np.ndarray) -> None:
    def replace(node: ir.Node, index: int, array: np.ndarray) -> None:
        node.replace_input_with(index, editor.constant(f"{node.name}/equalized", array))

    for node in chain.writers:
        for index, value in list(enumerate(operands(node)))[1:]:
            array = np.asarray(constant(value))
            replace(node, index, array / factors.reshape(-1, *[1] * (array.ndim - 1)))
    for node in chain.readers:
        kernel = _by_input_channel(node)
        scaled = kernel * factors.reshape(len(kernel), 1, -1, 1)
        replace(node, 1, scaled.reshape(_kernel(node).shape))
