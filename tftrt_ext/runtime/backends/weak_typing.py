"""TensorRT 8.6 chooses each layer's precision itself. ops/tensorrt/weak_typing.cc does the same."""

from __future__ import annotations

from typing import Any

_QUANTIZATION = ("QUANTIZE", "DEQUANTIZE")


def configure(trt: Any, network: Any, config: Any, precision: str, float32_nodes: set[str]) -> None:
    """Says with flags and constraints what a strongly typed graph says by itself."""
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
    # With the FP16 flag, no constraint on its readers keeps an input from being rounded.
    if any(tensor.name in float32_nodes for tensor in inputs):
        precision = "FP32"
    if precision == "FP32" and not has_half:
        return

    # An FP32 graph needs the flag for its own half tensors, but must not be changed by it.
    config.set_flag(trt.BuilderFlag.FP16)
    for layer in layers if precision == "FP32" else _layers_of(float32_nodes, layers):
        if _gives(layer, trt.DataType.FLOAT) and layer.type.name not in _QUANTIZATION:
            # A cast's precision would be taken for its input's type.
            if layer.type.name not in ("CAST", "IDENTITY"):
                layer.precision = trt.DataType.FLOAT
            layer.set_output_type(0, trt.DataType.FLOAT)
            config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def _layers_of(nodes: set[str], layers: list[Any]) -> list[Any]:
    """The layers of the named nodes, with the helpers that lead to them and from them."""
    chosen: set[int] = set()
    given: set[str] = set()
    for index, layer in enumerate(layers):
        if layer.name in nodes or (_is_helper(layer) and given & _inputs(layer)):
            chosen.add(index)
            given |= _outputs(layer)
    taken: set[str] = set()
    for index, layer in reversed(list(enumerate(layers))):
        if index in chosen or (_is_helper(layer) and taken & _outputs(layer)):
            chosen.add(index)
            taken |= _inputs(layer)
    return [layers[index] for index in sorted(chosen)]


def _is_helper(layer: Any) -> bool:
    """The parser names one layer after each node. The others have no name of their own."""
    return layer.name.startswith("(Unnamed Layer*") or layer.type.name == "CONSTANT"


def _gives(layer: Any, dtype: Any) -> bool:
    return layer.num_outputs > 0 and layer.get_output(0).dtype == dtype


def _inputs(layer: Any) -> set[str]:
    tensors = map(layer.get_input, range(layer.num_inputs))
    return {tensor.name for tensor in tensors if tensor is not None}


def _outputs(layer: Any) -> set[str]:
    return {layer.get_output(index).name for index in range(layer.num_outputs)}
