"""The contenders that TensorFlow runs."""

import importlib.metadata
import platform
from collections import Counter

import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import (
    convert_variables_to_constants_v2_as_graph,
)
from tensorflow.python.framework.graph_util import extract_sub_graph

from benchmarks import library
from benchmarks.speed.worker import Runner

_MOST_MEGABYTES = 10_000
"""Of the GPU's memory. Tuning a convolution takes what it finds, and keeps it."""


class Function(Runner):
    def __init__(self, function, batches, owner=None, **options):
        super().__init__(batches, **options)
        self._function, self._owner = function, owner

    def placed(self, batch):
        return {name: tf.identity(array) for name, array in batch.items()}

    def round_trip(self, batch):
        return self.call({name: tf.constant(array) for name, array in batch.items()}, True)

    def call(self, request, wait):
        output = self._function(**request)["output"]
        return output.numpy() if wait else None


class Original(Function):
    def warm_up(self):
        self.waited(2)  # It neither compiles nor records, and its answers meet every shape.


class OnLanes(Runner):
    def warm_up(self):
        """Each lane records its own CUDA graph for each shape, as peers compile for each bucket."""
        self.concurrent(5 * self.clients * (1 + len(self.requests)))
        # Queued calls may take TensorFlow's stream, which has its own recordings.
        self.queued(2 * len(self.requests))
        super().warm_up()


class Converted(Function, OnLanes):
    """The counters are the whole process's, so it keeps what its own calls add to them."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._counts = Counter()

    def waited(self, calls):
        return self._counted(super().waited, calls)

    def concurrent(self, calls):
        return self._counted(super().concurrent, calls)

    def queued(self, calls):
        return self._counted(super().queued, calls)

    def problem(self):
        return _missed(self._counts)

    def _counted(self, method, calls):
        before = _counts()
        times = method(calls)
        self._counts += _counts() - before
        return times


class Loaded(Converted):
    """`tftrt_ext.load` takes and gives NumPy arrays, so every call waits."""

    def placed(self, batch):
        return batch

    def round_trip(self, batch):
        return self._function(**batch)["output"]

    def call(self, request, wait):
        return self.round_trip(request)


class FromCpp(OnLanes):
    def __init__(self, folder, batches):
        from serving.loader import Loader

        super().__init__(batches)
        self._loader = Loader(folder, TF_SYNC_ON_FINISH="0")
        for batch in batches:
            self._loader.add(batch)

    def answers(self):
        return [self._loader.run(batch)["output"] for batch in self.requests]

    def waited(self, calls):
        return list(map(float, self._loader.ask(f"waited {calls}")))

    def concurrent(self, calls):
        each = -(-calls // self.clients)
        return float(*self._loader.ask(f"threads {self.clients} {each}")) / (each * self.clients)

    def queued(self, calls):
        return float(*self._loader.ask(f"queued {calls}")) / calls

    def kernels(self, calls):
        return []

    def problem(self):
        return _missed(self._loader.metrics())


def export(case, _name):
    """Writes the original. No contender, so it has no runners."""
    if case.model != "lstm":  # Keras writes cuDNN's op into it only if it sees a GPU.
        tf.config.set_visible_devices([], "GPU")
    partial = case.path("partial")
    if case.model in library.FLAX:
        from benchmarks import flax_models

        example = library.request(case.model, case.size, 1, 2)
        specs = library.specs(case.model, case.size)
        flax_models.export(partial, case.model, case.size, specs, example)
    else:
        library.build(case.model, case.size).save(partial)
    partial.rename(case.source)
    return {}, {}


def original(case, _name):
    _limit_memory()
    packages = ("keras", "keras-hub", "tf-keras", "transformers")
    facts = {package: importlib.metadata.version(package) for package in packages}
    return _saved(Original, case.source, case), _facts() | facts


def xla(case, _name):
    """TensorFlow at its best: FP16, with the weights as constants, compiled for each shape."""
    _limit_memory()
    has_half = case.model != "hf_wav2vec2"  # Its weight norm fails under mixed_float16.
    graph, output = _frozen(library.build(case.model, case.size, half=has_half))

    is_whole = case.model != "detector"  # XLA has no suppression, so it gets the rest in clusters.
    tf.config.optimizer.set_jit(not is_whole)

    @tf.function(jit_compile=is_whole, autograph=False)
    def serve(**inputs):
        return {"output": tf.graph_util.import_graph_def(graph, inputs, [output])[0]}

    specs = library.specs(case.model, case.size)
    function = serve.get_concrete_function(**{k: tf.TensorSpec(*specs[k]) for k in specs})
    workloads = case.workloads().items()
    return {k: Function(function, x, bucketed=case.bucketed) for k, x in workloads}, _facts()


def ours(case, name):
    from tftrt_ext import runtime

    backend = runtime.default_backend()
    facts = {"backend": backend and f"{backend} {runtime.backend_info(backend).version}"}
    return _saved(Converted, case.path(name), case), _facts() | facts


def ours_loaded(case, name):
    import tftrt_ext

    model = tftrt_ext.load(case.path(name.removesuffix("-load")))
    return {key: Loaded(model, batches) for key, batches in case.workloads().items()}, {}


def ours_from_cpp(case, name):
    folder = case.path(name.removesuffix("-cpp"))
    return {key: FromCpp(folder, batches) for key, batches in case.workloads().items()}, {}


def _frozen(network):
    """The graph and its result's name. Weights are cast here, once, and not for each shape."""
    function, graph = convert_variables_to_constants_v2_as_graph(
        network.function(), lower_control_flow=False
    )
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        node.device = ""
        if node.op != "Cast" or node.attr["DstT"].type != tf.float16:
            continue
        source = nodes.get(node.input[0])
        while source and source.op == "Identity":
            source = nodes.get(source.input[0])
        if source and source.op == "Const":
            value = tf.make_ndarray(source.attr["value"].tensor).astype("float16")
            node.CopyFrom(type(node)(name=node.name, op="Const"))
            node.attr["dtype"].type = tf.float16.as_datatype_enum
            node.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value))
    (output,) = function.outputs
    return extract_sub_graph(graph, [output.op.name]), output.name


def _saved(kind, folder, case):
    model = tf.saved_model.load(str(folder))
    function = model.signatures["serving_default"]
    return {key: kind(function, batches, model) for key, batches in case.workloads().items()}


def _limit_memory():
    limit = tf.config.LogicalDeviceConfiguration(_MOST_MEGABYTES)
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.set_logical_device_configuration(gpu, [limit])


def _facts():
    gpus = tf.config.list_physical_devices("GPU")
    device = tf.config.experimental.get_device_details(gpus[0])["device_name"] if gpus else "CPU"
    return {"device": device, "python": platform.python_version(), "tensorflow": tf.__version__}


def _counts():
    import tftrt_ext

    rows, names = tftrt_ext.stats(), ("engine_runs", "fallback_runs", "engines_built")
    return Counter({name: sum(getattr(row, name) for row in rows) for name in names})


def _missed(counts):
    runs, fallbacks, built = counts["engine_runs"], counts["fallback_runs"], counts["engines_built"]
    if fallbacks or not runs:
        return f"fell back {fallbacks} times, and ran on an engine {runs} times"
    return f"had to build {built} engines at run time" if built else None
