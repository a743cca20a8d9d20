"""Convert graphs as the signatures of one model, and call them on engines and on the fallback."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import tempfile
import traceback
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tensorflow as tf
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_average_pool import AveragePool_19

from tests import support
from tests.precision import half
from tests.random_graphs import judging
from tests.random_graphs.drawing import Unfit, need
from tests.random_graphs.graphs import REFUSALS
from tftrt_ext import runtime
from tftrt_ext.converter import conversion_for
from tftrt_ext.core.segments import feed
from tftrt_ext.tools.rebuilding import stored_bundles

BLOCK = 10
"""This many seeds share a model."""
_ON_8_6 = {"needs_int64", "int64_out_of_range"}
_ON_ODD_REQUESTS = {"empty_input", "unsuited_sizes", "shape_mismatch"}
_OF_GUARDS = {"overflow", "unsuited_values"}
_OF_CHECKS = {"unproven", "wrong_answer"}


@dataclass
class Results:
    counts: collections.Counter = field(default_factory=collections.Counter)
    faults: list = field(default_factory=list)

    def fault(self, graph, what):
        self.faults.append(f"{what}\n  in {graph}")


def has_gpu():
    return bool(tf.config.list_physical_devices("GPU"))


def options_of(block, backend=None, *, only_half=False):
    """The converter's options go round with the blocks of seeds."""
    options = {"backend": backend, "builds": (bool(backend) and not only_half) or block % 5 < 2}
    options |= {"only_values": True} if only_half else {}
    if block % 3 != 2:
        options["minimum_segment_size"] = 1
    is_half = only_half or (block % 4 != 3 if backend else block % 2 == 1)
    return options | ({"precision_mode": "FP16"} if is_half else {})


def run(graphs, results, *, backend=None, builds=False, only_values=False, **options):
    """`builds` calls build(). A backend that cannot run here only builds its plans.

    `only_values` leaves out the malformed requests and the forced fallbacks.
    """
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        functions = _save(graphs, f"{folder}/model", results)
        graphs = [graph for graph in graphs if graph.name in functions]
        parts = [graphs] if graphs else []
        for part in parts:
            try:
                model = _Model(part, functions, folder, builds, backend=backend, **options)
            except Exception:
                if len(part) > 1:
                    parts += part[::2], part[1::2]
                elif not _runs(functions[part[0].name], part[0].requests[:2]):
                    results.counts["graphs that TensorFlow runs only eagerly"] += 1
                else:
                    results.fault(part[0], f"conversion fails: {traceback.format_exc()[-1200:]}")
                continue
            model.check(results, only_values)
    return results


def _runs(function, requests):
    try:
        for request in requests:
            function(**{name: tf.constant(array) for name, array in request.items()})
    except tf.errors.OpError:
        return False
    return True


def _misleads_the_evaluator(node):
    """With strides of 1 it reads a maximum pool's padding in the wrong order."""
    pads, strides = (node.attributes.get_ints(name, ()) for name in ("pads", "strides"))
    return node.op_type == "MaxPool" and any(pads) and set(strides) <= {1}


class AveragePool(AveragePool_19):
    """The evaluator's own pads with NaN, and so leaves the data's NaNs out of a mean too."""

    op_domain = ""

    def _run(self, x, **attributes):
        (means,) = super()._run(x, **attributes)
        (nans,) = super()._run(np.float32(np.isnan(x)), **attributes)
        return (np.where(nans > 0, np.nan, means).astype(x.dtype),)


def _save(graphs, folder, results):
    functions, module = {}, tf.Module()
    for graph in graphs:
        try:
            functions[graph.name] = graph.traced()
        except REFUSALS:  # Such as a loop whose state changes its static shape.
            results.counts["graphs that TensorFlow cannot trace"] += 1
    module.weights = [variable for graph in graphs for variable in graph.variables]
    tf.saved_model.save(module, folder, signatures=functions)
    return functions


class _Model:
    def __init__(self, graphs, functions, folder, builds, **options):
        self._graphs, self._functions, self._options = graphs, functions, options
        conversion = conversion_for(
            f"{folder}/model",
            input_saved_model_signature_key=[graph.name for graph in graphs],
            **{"use_dynamic_shape": True, "optimization_level": 0, "maximum_cached_engines": 64}
            | options,
        )
        conversion.convert()
        if builds:
            conversion.build({graph.name: graph.requests[:2] for graph in graphs})
        self._folder = Path(tempfile.mkdtemp(dir=folder))
        conversion.save(self._folder, plans=True, warmup=False)
        self._plan = conversion.finished().partitioned
        self._loaded = tf.saved_model.load(str(self._folder))
        self._keys = {k: v for b in stored_bundles(self._folder) for k, v in b.keys.items()}
        self._is_half, self._builds = options.get("precision_mode") == "FP16", builds
        self._precision = judging.FP16 if self._is_half else judging.FP32

    def check(self, results, only_values):
        self._results = results
        results.counts["graphs"] += len(self._graphs)
        self._expected = functools.cache(lambda g, i: judging.Expected(g, g.requests[i]))
        for segment in self._plan.segments:
            results.counts[f"engine nodes in {segment.precision}"] += 1
            results.counts["engine nodes with a guard"] += segment.has_guard
            results.counts["plans"] += len(segment.plans)
            results.counts["engine nodes with an Attention op"] += "attention" in segment.variants
            for op in {node.op_type for node in segment.variants["float"].model.graph}:
                if op in ("LayerNormalization", "LSTM", "GRU", "Scan"):
                    results.counts[f"engine nodes with {op}"] += 1
            is_beyond_8_6 = has_gpu() and segment.needs_int64 and not segment.plans
            results.counts["engine nodes that need TensorRT 10"] += is_beyond_8_6
            for error in () if is_beyond_8_6 else segment.records.build_errors:
                results.fault(self._owner(segment.name), error[:900])
        if self._is_half and self._builds and not has_gpu():
            for variant in ("strong", "attention", "typed"):
                self._check_in_half(variant)
        unusual = [(graph, index) for graph in self._graphs for index in graph.unusual]
        unusual = [request for request in unusual if self._expected(*request).is_ordinary]
        anything = _OF_GUARDS | _OF_CHECKS | _ON_ODD_REQUESTS
        if has_gpu():  # Its kernels refuse other requests than the CPU's do.
            usual = self._requests(3, ordinary=True)
            # With no build data, each new shape would wait for a build.
            self._check_engines([r for r in usual if self._builds or r[1] == 1], _ON_8_6)
            self._check_engines(unusual, _ON_8_6 | anything, may_idle=True)
        elif self._options["backend"] is None:
            self._check_engines(self._requests(5, ordinary=True), set())
            self._check_engines(unusual, anything, may_idle=True)
            if not only_values:
                odd = self._requests(5, ordinary=False)
                odd += [(graph, 5) for graph in self._graphs if graph.unusual.start > 5]
                self._check_engines(odd, anything, may_idle=True)
                self._check_fallback()

    def _requests(self, count, *, ordinary):
        each = itertools.product(self._graphs, range(count))
        return [request for request in each if self._expected(*request).is_ordinary == ordinary]

    def _check_engines(self, requests, reasons, *, may_idle=False):
        """Each node's engine must run, and fall back for no reason but these."""
        before = {row.node: row for row in runtime.stats()}
        for graph, index in requests:
            self._compare(graph, index, "on engines", self._precision)
        after = {row.node: row for row in runtime.stats()}
        for segment in self._plan.segments:
            rows = [rows.get(segment.name) for rows in (before, after)]
            old, new = (
                collections.Counter(
                    {"engine": row.engine_runs, **row.fallback_reasons} if row else {}
                )
                for row in rows
            )
            fallbacks = new - old
            runs = fallbacks.pop("engine", 0)
            self._results.counts["engine runs"] += runs
            if runs and rows[1].backend.startswith("tensorrt"):
                self._results.counts["runs on TensorRT"] += runs
            self._results.counts.update({f"fallbacks for {k}": n for k, n in fallbacks.items()})
            function, at = self._plan.place_of(segment.name)
            ops = {function.analysis.graph.nodes[name].op for name in at.region.nodes}
            # A branch may not be taken, and a loop may take no steps.
            is_optional = function.label != function.signature or ops & {"While", "StatelessWhile"}
            allowed = reasons | (_ON_ODD_REQUESTS if is_optional else set())
            graph = self._owner(segment.name)
            asked = [self._expected(*request) for request in requests if request[0] is graph]
            # The original ops hide an engine's fault, so their answer needs an excuse.
            if fallbacks.keys() & _OF_CHECKS - allowed:
                if not any(expected.is_unstable(self._precision) for expected in asked):
                    self._results.fault(graph, f"{segment.name} differs from the original ops")
                allowed |= _OF_CHECKS
            if fallbacks.keys() & _OF_GUARDS and any(e.is_extreme for e in asked):
                allowed |= _OF_GUARDS
            if fallbacks.keys() - allowed or not (runs or fallbacks or may_idle or is_optional):
                what = f"{segment.name} ran {runs} times, and fell back for {dict(fallbacks)}"
                self._results.fault(self._owner(segment.name), what)

    def _check_fallback(self):
        calls = []
        with self._intercepted(lambda segment, inputs: calls.append(segment.name)):
            for graph in self._graphs:
                for index in (1, 3):
                    self._compare(graph, index, "on the fallback", judging.FP32)
        self._results.counts["forced fallbacks"] += len(calls)

    def _check_in_half(self, variant):
        """ONNX's reference evaluator rounds every half tensor, as a GPU does."""

        def answer(segment, inputs):
            if not (segment.profiles and all(map(np.size, inputs))):
                return None
            model = segment.variants.get(variant, segment.variants["strong"]).model
            proto = half.checked(model)
            try:
                need(not any(map(_misleads_the_evaluator, model.graph)))
                with np.errstate(all="ignore"):
                    evaluator = ReferenceEvaluator(proto, new_ops=[AveragePool])
                    outputs = evaluator.run(None, feed(segment, inputs))
            except (
                ValueError,
                IndexError,
                Unfit,
            ):  # It has faults of its own, as in padded pooling.
                self._results.counts["runs that ONNX's reference evaluator failed"] += 1
                return None
            self._results.counts["runs in half precision"] += 1
            return outputs

        owners = {self._owner(s.name) for s in self._plan.segments if variant in s.variants}
        for graph in (graph for graph in self._graphs if graph in owners):
            try:
                with self._intercepted(answer):
                    for index in (1, *graph.unusual[1:]):
                        if self._expected(graph, index).is_ordinary:
                            self._compare(graph, index, f"in the form {variant!r}", judging.FP16)
            except Exception as error:
                self._results.fault(graph, f"the form {variant!r} is broken: {error!r}")

    @contextlib.contextmanager
    def _intercepted(self, hook):
        with contextlib.ExitStack() as stack:
            for segment in self._plan.segments:
                key = self._keys[segment.name]
                stack.enter_context(runtime.intercept(key, functools.partial(hook, segment)))
            yield

    def _compare(self, graph, index, how, precision):
        request = graph.requests[index]
        try:
            actual = support.call(self._loaded, request, graph.name)
        except Exception as error:
            actual = error

        def original(request):
            return self._functions[graph.name](**{k: tf.constant(v) for k, v in request.items()})

        expected = self._expected(graph, index)
        found = expected.mismatch(actual, precision, original)
        kind = "refused by TensorFlow" if expected.outputs is None else "answered"
        is_excused = found == judging.UNSTABLE
        self._results.counts[f"requests {found if is_excused else kind}"] += 1
        if found and not is_excused:
            shapes = [array.shape for array in request.values()]
            self._results.fault(graph, f"request {index} {shapes}, {how}: {found}")

    def _owner(self, segment):
        function, _ = self._plan.place_of(segment)
        return next(graph for graph in self._graphs if graph.name == function.signature)
