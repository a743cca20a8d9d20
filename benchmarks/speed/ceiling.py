"""The same model through tf2onnx and TensorRT's own API, with no TensorFlow in the loop."""

import ctypes

import numpy as np
import onnx
import tensorflow as tf

from benchmarks.speed.contenders import InProcess

_CACHE_HEADER = 12
"""The bytes of a name and a checksum, before TensorRT's own."""


def build(case):
    """An FP16 plan whose one profile spans the case's requests."""
    import tensorrt as trt

    if not hasattr(trt.BuilderFlag, "FP16"):
        raise RuntimeError(f"TensorRT {trt.__version__} has no FP16 flag for tf2onnx's FP32 graph")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    is_old = int(trt.__version__.split(".")[0]) < 10
    network = builder.create_network(is_old << 0)
    parser = trt.OnnxParser(network, logger)
    batches, model, ranges = case.batches(), onnx.load(case.onnx), {}
    for value in model.graph.input:
        shapes = np.array([batch[value.name].shape for batch in batches])
        ranges[value.name] = low, high = shapes.min(0).tolist(), shapes.max(0).tolist()
        for dim, least, most in zip(value.type.tensor_type.shape.dim, low, high, strict=True):
            if least == most:  # Fixing what the requests share can only help.
                dim.dim_value = least
    if not parser.parse(model.SerializeToString()):
        raise RuntimeError(str(parser.get_error(0)))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.set_flag(trt.BuilderFlag.FP16)
    config.clear_flag(trt.BuilderFlag.TF32)  # As we do. The timing cache is keyed by this flag.
    config.builder_optimization_level = case.level
    if is_old:  # These need libraries of their own, and our backends leave them out too.
        sources = (trt.TacticSource.CUBLAS, trt.TacticSource.CUBLAS_LT, trt.TacticSource.CUDNN)
        config.set_tactic_sources(config.get_tactic_sources() & ~sum(1 << int(s) for s in sources))
    for name, (low, high) in ranges.items():
        profile.set_shape(name, low, high, high)
    config.add_optimization_profile(profile)
    # Where it can reuse our timings, it picks the same kernels, and their noise cancels.
    stored = case.timing_cache.read_bytes()[_CACHE_HEADER:] if case.timing_cache.exists() else b""
    timings = config.create_timing_cache(stored) or config.create_timing_cache(b"")
    config.set_timing_cache(timings, False)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("TensorRT could not build the engine")
    return bytes(plan)


def to_onnx(case):
    """For all of the model's cases: the batch is free, and so is a text's length."""
    import tf2onnx

    batch = case.batches()[0]
    with tf.device("CPU:0"):
        loaded = tf.saved_model.load(case.source)  # It owns the variables.
        signature = loaded.signatures["serving_default"]
        names, specs = sorted(batch), []
        for name in names:
            shape = (None, *batch[name].shape[1:]) if name == "images" else (None, None)
            specs.append(tf.TensorSpec(shape, batch[name].dtype, name))
        function = tf.function(lambda *inputs: signature(**dict(zip(names, inputs, strict=True))))
        model, _ = tf2onnx.convert.from_function(function, specs, opset=17)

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


class Ceiling(InProcess):
    """Inputs wait on the device, and a call that is waited for copies to pinned memory."""

    def __init__(self, plan, batches):
        import tensorrt as trt

        self._runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._context = self._engine.create_execution_context()
        self._cuda = cuda = _Cuda()
        self._stream = cuda.make("cuStreamCreate", 1)
        names = map(self._engine.get_tensor_name, range(self._engine.num_io_tensors))
        (output,) = (name for name in names if name not in batches[0])
        self._requests, self._bound = [], None
        for batch in batches:
            inputs = {}
            for name, array in batch.items():
                inputs[name] = array.shape, cuda.make("cuMemAlloc_v2", array.nbytes)
                cuda("cuMemcpyHtoD_v2", inputs[name][1], array.ctypes.data, array.nbytes)
                self._context.set_input_shape(name, array.shape)
            self._requests.append((inputs, tuple(self._context.get_tensor_shape(output))))
        most = 4 * int(max(np.prod(shape) for _, shape in self._requests))
        self._device, self._host = (
            cuda.make(f, most) for f in ("cuMemAlloc_v2", "cuMemAllocHost_v2")
        )
        self._context.set_tensor_address(output, self._device)
        self._sizes = [4 * int(np.prod(shape)) for _, shape in self._requests]

    def call(self, index, wait):
        index %= len(self._requests)
        if index != self._bound:
            for name, (shape, address) in self._requests[index][0].items():
                self._context.set_input_shape(name, shape)
                self._context.set_tensor_address(name, address)
            self._bound = index
        if not self._context.execute_async_v3(self._stream):
            raise RuntimeError("TensorRT could not enqueue the request")
        if wait:
            size = self._sizes[index]
            self._cuda("cuMemcpyDtoHAsync_v2", self._host, self._device, size, self._stream)
            self._cuda("cuStreamSynchronize", self._stream)

    def answer(self, index):
        self.call(index, wait=True)
        data = ctypes.string_at(self._host, self._sizes[index])
        return np.frombuffer(data, np.float32).reshape(self._requests[index][1])
