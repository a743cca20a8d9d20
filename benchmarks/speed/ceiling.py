"""The same model through tf2onnx and TensorRT's own API, with no TensorFlow in the loop.

Each request has an FP16 engine for its shape alone, and a CUDA graph.
"""

import ctypes

import numpy as np
import onnx
import tensorflow as tf

from benchmarks import library
from benchmarks.speed.worker import Runner

_NON_BLOCKING = _THREAD_LOCAL = 1


def by_hand(case, name):
    import tensorrt as trt

    if case.is_mixed:
        raise RuntimeError("It has an engine for each request, so it takes no stream")
    workloads = case.workloads()
    plans = {key: case.path(f"{name}-{key}.plan") for key in workloads}
    logger = trt.Logger(trt.Logger.ERROR)
    if missing := [key for key in plans if not plans[key].exists()]:
        model, partial = to_onnx(case), case.path(f"{name}.partial")
        for key in missing:
            partial.write_bytes(_build(trt, logger, model, *workloads[key]))
            partial.rename(plans[key])
    runtime = trt.Runtime(logger)
    runners = {key: Replay(runtime, plans[key].read_bytes(), *workloads[key]) for key in plans}
    return runners, {"ceiling's TensorRT": trt.__version__}


def _build(trt, logger, model, batch):
    if not hasattr(trt.BuilderFlag, "FP16"):
        raise RuntimeError(f"TensorRT {trt.__version__} has no FP16 flag for tf2onnx's FP32 graph")
    builder = trt.Builder(logger)
    is_old = int(trt.__version__.split(".")[0]) < 10
    network = builder.create_network(is_old << 0)
    parser = trt.OnnxParser(network, logger)
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        for dim, size in zip(dims, batch[value.name].shape, strict=True):
            dim.dim_value = size
    if not parser.parse(model.SerializeToString()):
        raise RuntimeError(str(parser.get_error(0)))
    config = builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.FP16)
    if is_old:  # These need libraries of their own, and our backends leave them out too.
        sources = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
        config.set_tactic_sources(config.get_tactic_sources() & ~sum(1 << int(s) for s in sources))
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT could not build the engine")
    return bytes(plan)


def to_onnx(case):
    import tf2onnx

    tf.config.set_visible_devices([], "GPU")
    loaded = tf.saved_model.load(str(case.source))  # It owns the variables.
    signature, specs = loaded.signatures["serving_default"], library.specs(case.model, case.size)
    function = tf.function(lambda *inputs: signature(**dict(zip(specs, inputs, strict=True))))
    inputs = [tf.TensorSpec(*spec, name) for name, spec in specs.items()]
    model, _ = tf2onnx.convert.from_function(function, inputs, opset=17)

    # tf2onnx has no rule for the Erfc in Keras's GELU, and leaves the node as it is.
    nodes = []
    for node in model.graph.node:
        if node.op_type != "Erfc":
            nodes.append(node)
            continue
        one, erf = f"{node.name}/one", f"{node.name}/erf"
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), one))
        nodes.append(onnx.helper.make_node("Erf", node.input, [erf]))
        nodes.append(onnx.helper.make_node("Sub", [one, erf], node.output))
    graph = onnx.helper.make_graph(
        nodes, "model", model.graph.input, model.graph.output, model.graph.initializer
    )
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=8)


class _Cuda:
    """The driver's API, in the context that TensorRT made current."""

    def __init__(self):
        self._library = ctypes.CDLL("libcuda.so.1")

    def __call__(self, function, *arguments):
        wide = (ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments)
        if status := getattr(self._library, function)(*wide):
            raise RuntimeError(f"{function} returned {status}")

    def make(self, function, *arguments):
        handle = ctypes.c_uint64()
        self(function, ctypes.byref(handle), *arguments)
        return handle.value


class Replay(Runner):
    """The inputs wait on the device, and a call that is waited for copies to pinned memory."""

    def __init__(self, runtime, plan, batch):
        self._runtime, self._engine = runtime, runtime.deserialize_cuda_engine(plan)
        self._context = context = self._engine.create_execution_context()
        self._cuda = cuda = _Cuda()
        self._stream = cuda.make("cuStreamCreate", _NON_BLOCKING)
        for name, array in batch.items():
            address = cuda.make("cuMemAlloc_v2", array.nbytes)
            cuda("cuMemcpyHtoD_v2", address, array.ctypes.data, array.nbytes)
            context.set_tensor_address(name, address)
        cuda("cuCtxSynchronize")
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        (output,) = (name for name in names if name not in batch)
        shape = tuple(context.get_tensor_shape(output))
        count = int(np.prod(shape))
        self._device = cuda.make("cuMemAlloc_v2", 4 * count)
        host = (ctypes.c_float * count).from_address(cuda.make("cuMemAllocHost_v2", 4 * count))
        self._answer = np.ctypeslib.as_array(host).reshape(shape)
        context.set_tensor_address(output, self._device)
        super().__init__([self._record()])

    def _record(self):
        cuda, graph = self._cuda, ctypes.c_uint64()
        self._enqueue()  # The first run does work that cannot be recorded.
        cuda("cuStreamSynchronize", self._stream)
        cuda("cuStreamBeginCapture_v2", self._stream, _THREAD_LOCAL)
        self._enqueue()
        cuda("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        return cuda.make("cuGraphInstantiateWithFlags", graph, 0)

    def _enqueue(self):
        if not self._context.execute_async_v3(self._stream):
            raise RuntimeError("TensorRT could not enqueue the request")

    def call(self, request, wait):
        self._cuda("cuGraphLaunch", request, self._stream)
        if not wait:
            return None
        host, size = self._answer.ctypes.data, self._answer.nbytes
        self._cuda("cuMemcpyDtoHAsync_v2", host, self._device, size, self._stream)
        self._cuda("cuStreamSynchronize", self._stream)
        return self._answer.copy()
