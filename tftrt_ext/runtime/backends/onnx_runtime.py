"""Run graphs on ONNX Runtime, the backend where there is no GPU."""

from __future__ import annotations

import collections
import json
import threading
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from tftrt_ext.bundle import weights
from tftrt_ext.runtime.backends import rounding
from tftrt_ext.runtime.backends.interface import BackendError, Spec, Tensor, items, view

REFUSALS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)
"""What a session raises for a graph or a request that it cannot run."""

# A plan is this line and the graph. The weights stay in the bundle.
_PLAN_START = b"tftrt_ext onnxruntime plan 1\n"

# A session copies its initializers. In a model of more bytes than this, the large weights are
# fed with each request instead, which is slower but needs no second copy of them.
_MOST_COPIED = 1 << 30
_SMALLEST_FED = 1 << 20


def session(
    model: ir.Model,
    precision: str = "FP32",
    float32_nodes: Collection[str] = (),
    *,
    keeps_memory: bool = True,
) -> onnxruntime.InferenceSession:
    """Make a session for a model of any size, with the options that the backend runs it with.

    Given a "weak" graph and its precision, the session rounds as the backend does.
    """
    graph, tensors = weights.split(model)
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    return _Session(rounding.rounded(graph, arrays, precision, float32_nodes), arrays, keeps_memory)


class _Session(onnxruntime.InferenceSession):
    """Run a graph whose weights stay in arrays, and keep those alive."""

    def __init__(
        self, graph: bytes, arrays: Mapping[str, np.ndarray], keeps_memory: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Errors are raised, and need not be printed too.
        # Its integer kernels round biases and can saturate. In FP32, Q/DQ means what it says.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.disable_double_qdq_remover", "1")
        # Spinning threads would take cores from the TensorFlow ops that run next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_mem_pattern = False  # It would keep a memory plan for every shape seen.
        options.enable_cpu_mem_arena = keeps_memory
        is_large = sum(array.nbytes for array in arrays.values()) > _MOST_COPIED
        self._fed = {
            name: np.ascontiguousarray(array)
            for name, array in arrays.items()
            if is_large and array.nbytes >= _SMALLEST_FED and array.dtype.isbuiltin == 1
        }
        arrays = {name: array for name, array in arrays.items() if name not in self._fed}
        self._arrays = [np.ascontiguousarray(array) for array in arrays.values()]
        self._values = [_value(array) for array in self._arrays]
        if arrays:
            options.add_external_initializers(list(arrays), self._values)
        model = weights.declare(graph, arrays)
        rounding.spell_out_sigmoids(model.graph)
        for name, array in self._fed.items():
            dtype = ir.DataType.from_numpy(array.dtype).value
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, array.shape))
        # The session copies the above. Sharing spares that copy, but would undo an optimizer's
        # change to a weight in place, such as a transposition. These two ops never get one.
        others = (node for node in model.graph.node if node.op_type not in ("MatMul", "Gather"))
        changeable = {name for node in others for name in node.input}
        for name, value in zip(arrays, self._values, strict=True):
            if name not in changeable:
                options.add_initializer(name, value)
        super().__init__(
            model.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers=[
                # These drop an activation before a QuantizeLinear, which is wrong for FP8.
                "ReluQuantRewrite",
                "ClipQuantRewrite",
                # It turns (1 / x) y into y / x, which is wrong for integers.
                "DivMulFusion",
                # It moves a Resize across a Transpose, to axes that its kernel then refuses.
                "TransposeOptimizer_CPUExecutionProvider",
            ],
        )

    def run(self, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
        return super().run(output_names, {**input_feed, **self._fed}, run_options)

    def get_inputs(self) -> Any:
        return [value for value in super().get_inputs() if value.name not in self._fed]


def _value(array: np.ndarray) -> onnxruntime.OrtValue:
    if array.dtype.isbuiltin == 1:
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        array.view(f"u{array.itemsize}"), ir.DataType.from_numpy(array.dtype).value
    )


class OnnxRuntime:
    name = "onnxruntime"
    version = onnxruntime.__version__
    on_gpu = False
    strongly_typed = False  # It has few FP16 kernels on the CPU, so `rounding` stands in.
    has_int64 = True
    has_attention = False
    portable_plans = True
    runs_to_learn_shapes = True

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sessions: weakref.WeakValueDictionary[object, _Session] = (
            weakref.WeakValueDictionary()
        )
        self._accepted: collections.deque[bytes] = collections.deque(maxlen=64)

    def build(self, spec: Spec) -> bytes:
        graph = rounding.rounded(
            view(spec.graph, spec.graph_size).tobytes(),
            {tensor.name: tensor.array() for tensor in items(spec.weights, spec.weight_count)},
            spec.precision.decode(),
            {name.decode() for name in items(spec.float32_nodes, spec.float32_node_count)},
        )
        # Making a session is the only check there is. One is enough for all of the profiles.
        with self._lock:
            if not spec.will_load and spec.key not in self._accepted:
                self._session(spec, graph)
                self._accepted.append(spec.key)
        return _PLAN_START + graph

    def refit(self, spec: Spec, plan: np.ndarray) -> bytes:
        raise BackendError("ONNX Runtime's plan is the graph itself")

    def load(self, spec: Spec, plan: np.ndarray) -> _SessionEngine:
        start, graph = plan[: len(_PLAN_START)].tobytes(), plan[len(_PLAN_START) :].tobytes()
        if start != _PLAN_START:
            raise BackendError("it is not a plan of the ONNX Runtime backend")
        with self._lock:
            shared = self._session(spec, graph)
        return _SessionEngine(
            shared, [output.name for output in items(spec.outputs, spec.output_count)]
        )

    def _session(self, spec: Spec, graph: bytes) -> _Session:
        """Return the session that a segment's engines share, since it takes any shape."""
        tensors = items(spec.weights, spec.weight_count)
        # The address tells two mappings of the same content apart. Each may go without the other.
        identity = spec.key, hash(graph), tensors[0].data if tensors else None
        found = self._sessions.get(identity)
        if found is None:
            found = _Session(graph, {tensor.name: tensor.array() for tensor in tensors})
            self._sessions[identity] = found
        return found


class _SessionEngine:
    def __init__(self, shared: _Session, output_names: list[str]) -> None:
        self.session = shared
        self.output_names = output_names

    def create_context(self, profile: int) -> _SessionContext:
        return _SessionContext(self)


class _SessionContext:
    def __init__(self, engine: _SessionEngine) -> None:
        self._engine = engine
        self._results: list[np.ndarray] = []

    def inspect(self) -> str:
        inputs = [value.name for value in self._engine.session.get_inputs()]
        return json.dumps({"Layers": [], "Bindings": inputs + self._engine.output_names})

    def reshape(self, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        feeds = {tensor.name: tensor.array() for tensor in inputs}
        self._results = self._engine.session.run(self._engine.output_names, feeds)
        for tensor, result in zip(outputs, self._results, strict=True):
            tensor.set_shape(result.shape)
        return 0

    def enqueue(
        self, inputs: list[Tensor], outputs: list[Tensor], scratch: int, size: int, stream: int
    ) -> None:
        results, self._results = self._results, []
        for tensor, result in zip(outputs, results, strict=True):
            np.copyto(tensor.array(), result, casting="no")
