"""ONNX Runtime on the CPU: the backend where there is no GPU."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime

from tftrt_ext.bundle import weights


def session(model: ir.Model) -> onnxruntime.InferenceSession:
    """A session for a model of any size, with the options that the backend runs it with."""
    graph, tensors = weights.split(model)
    return _Session(graph, {name: tensor.numpy() for name, tensor in tensors.items()})


class _Session(onnxruntime.InferenceSession):
    """Reads its weights from arrays, which it keeps alive."""

    def __init__(self, graph: bytes, arrays: Mapping[str, np.ndarray]) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised, and need not be printed too.
        # Its integer kernels round biases and can saturate. In FP32, Q/DQ means what it says.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        # Spinning threads would take cores from the TensorFlow ops that run next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # It would keep a memory plan for every shape seen.
        self._arrays = [np.ascontiguousarray(array) for array in arrays.values()]
        self._values = [_value(array) for array in self._arrays]
        if arrays:
            options.add_external_initializers(list(arrays), self._values)
        model = weights.declare(graph, arrays).SerializeToString()
        super().__init__(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


def _value(array: np.ndarray) -> onnxruntime.OrtValue:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), ir.DataType.from_numpy(array.dtype).value
    )
