"""Constrain the precisions that TensorRT 8.6 picks, as ops/tensorrt/tensorrt_8.cc does."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

_QUANTIZATION = ("QUANTIZE", "DEQUANTIZE")
_CASTS = ("CAST", "IDENTITY")


def configure(
    trt: Any, network: Any, config: Any, precision: str, float32_nodes: set[str], halves: set[str]
) -> None:
    """Say with flags and constraints what a strongly typed graph says by itself."""
    # Without this, an engine with dynamic shapes can have one execution context only.
    config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)
    # These libraries cost much memory, and would have to be of TensorRT's own CUDA version.
    unwanted = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
    config.set_tactic_sources(config.get_tactic_sources() & ~sum(1 << int(s) for s in unwanted))

    layers = [network.get_layer(index) for index in range(network.num_layers)]
    if any(layer.type.name in _QUANTIZATION for layer in layers):
        config.set_flag(trt.BuilderFlag.INT8)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    has_half = any(_gives(layer, trt.DataType.HALF) for layer in layers) or any(
        tensor.dtype == trt.DataType.HALF for tensor in inputs
    )
    # With the FP16 flag, no constraint on its consumers keeps an input from being rounded.
    if any(tensor.name in float32_nodes for tensor in inputs):
        precision = "FP32"
    if precision == "FP32" and not has_half:
        return

    # An FP32 graph needs the flag for its own half tensors, but must not be changed by it.
    config.set_flag(trt.BuilderFlag.FP16)
    if halves:
        config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)
        return _demand_types(trt, layers, float32_nodes, halves)
    if precision != "FP32":
        wired = [
            Wiring(x.name in float32_nodes, _is_helper(x), _inputs(x), _outputs(x)) for x in layers
        ]
        layers = list(itertools.compress(layers, layers_of(wired)))
    # A mere preference lets it compute the FP32 layers of an FP32 graph in FP16.
    firmness = "OBEY" if precision == "FP32" else "PREFER"
    for layer in layers:
        if _gives(layer, trt.DataType.FLOAT) and layer.type.name not in _QUANTIZATION:
            _demand(layer, trt.DataType.FLOAT)
            config.set_flag(getattr(trt.BuilderFlag, f"{firmness}_PRECISION_CONSTRAINTS"))


def _demand(layer: Any, dtype: Any) -> None:
    # A cast's precision would be taken for its input's type.
    if layer.type.name not in _CASTS:
        layer.precision = dtype
    layer.set_output_type(0, dtype)


def _demand_types(trt: Any, layers: Sequence[Any], wide: set[str], narrow: set[str]) -> None:
    """Constrain a graph with casts. Until it builds, 8.6 calls most tensors FP32 despite them.

    The parser's helpers stay free. With their types demanded too, it refuses a transformer.
    """
    types = dict.fromkeys(wide, trt.DataType.FLOAT) | dict.fromkeys(narrow, trt.DataType.HALF)
    for layer in layers:
        is_float = _gives(layer, trt.DataType.FLOAT) or _gives(layer, trt.DataType.HALF)
        if is_float and layer.name in types and layer.type.name not in _QUANTIZATION:
            _demand(layer, types[layer.name])


class Wiring(NamedTuple):
    is_pinned: bool
    is_helper: bool
    inputs: set[str]
    outputs: set[str]


def layers_of(layers: Sequence[Wiring]) -> list[bool]:
    """Say of each layer whether it is pinned, or a helper that leads to or from a pinned one."""
    chosen = []
    given: set[str] = set()
    for layer in layers:
        chosen.append(layer.is_pinned or (layer.is_helper and bool(given & layer.inputs)))
        if chosen[-1]:
            given |= layer.outputs
    taken: set[str] = set()
    for index, layer in reversed(list(enumerate(layers))):
        chosen[index] |= layer.is_helper and bool(taken & layer.outputs)
        if chosen[index]:
            taken |= layer.inputs
    return chosen


def _is_helper(layer: Any) -> bool:
    """Say whether the parser added the layer beside the one that it names after a node."""
    return layer.name.startswith("(Unnamed Layer*") or layer.type.name == "CONSTANT"


def _gives(layer: Any, dtype: Any) -> bool:
    return layer.num_outputs > 0 and layer.get_output(0).dtype == dtype


def _inputs(layer: Any) -> set[str]:
    tensors = map(layer.get_input, range(layer.num_inputs))
    return {tensor.name for tensor in tensors if tensor is not None}


def _outputs(layer: Any) -> set[str]:
    return {layer.get_output(index).name for index in range(layer.num_outputs)}
