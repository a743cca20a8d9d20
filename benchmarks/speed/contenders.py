"""Ways to run a model, behind one interface: `answer`, `waited`, `queued` and `problem`."""

import tempfile
import time

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

import tftrt_ext
from serving.loader import Loader
from tftrt_ext.tools.rebuilding import stored_bundles


class InProcess:
    """A subclass has `call(index, wait)`. Requests are taken in turn. Times are milliseconds."""

    def waited(self, calls):
        return [self._time([(index, True)]) for index in range(calls)]

    def queued(self, calls):
        return self._time([(index, index + 1 == calls) for index in range(calls)]) / calls

    def _time(self, calls):
        start = time.perf_counter()
        for index, wait in calls:
            self.call(index, wait)
        return (time.perf_counter() - start) * 1000

    def problem(self):
        return None

    def close(self):
        pass


class Function(InProcess):
    def __init__(self, function, batches):
        self._function = function
        self._batches = [{k: tf.identity(v) for k, v in batch.items()} for batch in batches]

    def call(self, index, wait):
        output = self._function(**self._batches[index % len(self._batches)])["output"]
        return output.numpy() if wait else None

    def answer(self, index):
        return self.call(index, wait=True)


class Saved(Function):
    def __init__(self, folder, batches):
        self._model = tf.saved_model.load(folder)
        super().__init__(self._model.signatures["serving_default"], batches)


class Ours(Saved):
    def __init__(self, folder, batches):
        self._nodes = {name for stored in stored_bundles(folder) for name in stored.keys}
        self._before = self._counts()
        super().__init__(folder, batches)

    def _counts(self):
        rows = [row for row in tftrt_ext.stats() if row.node in self._nodes]
        return sum(row.engine_runs for row in rows), sum(row.fallback_runs for row in rows)

    def problem(self):
        return _fell_back(
            *(now - then for now, then in zip(self._counts(), self._before, strict=True))
        )


class FromCpp:
    def __init__(self, folder, batches):
        self.loader = Loader(folder, TF_SYNC_ON_FINISH="0", TF_FORCE_GPU_ALLOW_GROWTH="true")
        self._batches = batches
        for batch in batches:
            self.loader.add(batch)

    def answer(self, index):
        return self.loader.run(self._batches[index])["output"]

    def waited(self, calls):
        return list(map(float, self.loader.ask(f"waited {calls}")))

    def queued(self, calls):
        return float(*self.loader.ask(f"queued {calls}")) / calls

    def problem(self):
        return None

    def close(self):
        self.loader.close()


class OursFromCpp(FromCpp):
    def problem(self):
        metrics = self.loader.metrics()
        return _fell_back(metrics["engine_runs"], metrics["fallback_runs"])


class Direct:
    """The same loader, running the session on its own thread and copying the result itself."""

    def __init__(self, shared):
        self._shared = shared
        self.answer, self.waited, self.queued = map(
            self._directly, (shared.answer, shared.waited, shared.queued)
        )
        self.problem = shared.problem

    def _directly(self, method):
        def call(argument):
            self._shared.loader.ask("direct 1")
            try:
                return method(argument)
            finally:
                self._shared.loader.ask("direct 0")

        return call

    def close(self):
        pass


def _fell_back(engine_runs, fallback_runs):
    if fallback_runs or not engine_runs:
        return f"fell back {fallback_runs} times, and ran on an engine {engine_runs} times"
    return None


def frozen_xla(case, batches):
    """TensorFlow at its best: weights as constants, compiled by XLA, and FP16 on a GPU."""
    keras.config.set_dtype_policy(
        "float16" if tf.config.list_physical_devices("GPU") else "float32"
    )
    try:
        network = case.network()
    finally:
        keras.config.set_dtype_policy("float32")
    names = sorted(network.signature)

    @tf.function(autograph=False)
    def forward(*tensors):
        inputs = dict(zip(names, tensors, strict=True))
        return tf.cast(network.model(inputs.get("images", inputs), training=False), tf.float32)

    traced = forward.get_concrete_function(*(network.signature[name] for name in names))
    frozen = convert_variables_to_constants_v2(traced)

    @tf.function(jit_compile=True, autograph=False)
    def serve(**inputs):
        return {"output": frozen(*(inputs[name] for name in names))[0]}

    return Function(serve.get_concrete_function(**network.signature), batches)


def trivial(kind):
    """What any call costs: a model that adds 1, as a `Saved` or `FromCpp` contender."""
    return _saved(kind, lambda x: x + 1, {"x": np.ones(1, np.float32)})


def trivial_int32(batch):
    """What a call costs whose inputs TensorFlow keeps on the host: a model that adds them up."""
    return _saved(Saved, lambda **ids: tf.cast(tf.add_n([*ids.values()]), tf.float32), batch)


def _saved(kind, function, batch):
    specs = {name: tf.TensorSpec(array.shape, array.dtype, name) for name, array in batch.items()}
    module = tf.Module()
    serve = tf.function(lambda **inputs: {"output": function(**inputs)}, autograph=False)
    module.serve = serve.get_concrete_function(**specs)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder, signatures=module.serve)
        return kind(folder, [batch])
