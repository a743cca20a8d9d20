"""Time each engine node against its original ops, for `never_slower`."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tftrt_ext import progress, runtime
from tftrt_ext.core.graph import Ref
from tftrt_ext.core.records import Timing
from tftrt_ext.core.segments import Segment, feed
from tftrt_ext.data.batches import Request
from tftrt_ext.measure.requests import Requests
from tftrt_ext.measure.scoring import score
from tftrt_ext.measure.staged import Staged
from tftrt_ext.partition.planning import FunctionPlan, ModelPlan, without_segments
from tftrt_ext.savedmodel import protos, xla
from tftrt_ext.savedmodel.flat import ARG, Flat
from tftrt_ext.savedmodel.splice import Placement, fallback_weights, original_ops
from tftrt_ext.savedmodel.tf_internals import FunctionDef, GraphDef, register_function


def keep_winners(plan: ModelPlan, requests: Requests) -> ModelPlan:
    """A node's time is the sum over its profiles. One that the data never reached is kept."""
    places = {at.segment: (f, at) for f in plan.functions() for at in f.placements}
    winners, losers = [], {}
    with Staged(plan) as staged, progress.bar(plan.segments, "Timing", unit="node") as pending:
        for segment in pending:
            function, at = places[segment.name]
            times = np.zeros(2)
            if set(at.region.inputs) == {*at.tensors, *at.shape_values}:
                for request in requests.for_each_profile([segment]):
                    times += _race(staged, segment, function, at, request)
            engine, original = times.tolist()
            if engine > original:
                losers[segment.name] = (
                    f"never_slower: its engine took {engine:.3g} ms, "
                    f"and its original ops {original:.3g} ms"
                )
            else:
                timed = Timing(engine, original) if engine else None
                winners.append(segment.with_records(timing=timed))
    return dataclasses.replace(without_segments(plan, losers), segments=tuple(winners))


def _race(
    staged: Staged, segment: Segment, function: FunctionPlan, at: Placement, request: Request
) -> list[float]:
    calls: list[list[np.ndarray]] = []
    staged.call(
        request.signature,
        request.inputs,
        {segment.name: lambda x: calls.append(x) if not calls else None},
    )
    if not calls or staged.bundle is None:
        return [0.0, 0.0]
    key = staged.bundle.keys[segment.name]

    @tf.function(autograph=False)
    def engine(*tensors: tf.Tensor) -> Any:
        return runtime.ops.tftrt_ext_trt_engine_op(
            inputs=tensors[: len(at.tensors)],
            shape_values=tensors[len(at.tensors) :],
            segment=key,
            Tout=[tf.as_dtype(binding.dtype) for binding in segment.outputs],
        )

    if not engine(*map(tf.constant, calls[0]))[0]:
        return [float("inf"), 0.0]
    original = tf.function(_original(function, at), autograph=False)
    sides = (lambda _, x: engine(*x.values())[1]), (lambda _, x: original(*x.values()))
    timed = score(*sides, request.signature, feed(segment, calls[0]), timed=True)
    return [timed.ms, timed.reference_ms]


def _original(function: FunctionPlan, at: Placement) -> Callable[..., Any]:
    graph = function.analysis.graph
    flat, args = original_ops(function.analysis.flat, graph, at.region)
    weights = {
        ref: tf.identity(tf.constant(v)) for ref, v in fallback_weights(graph, at.region).items()
    }
    proto = GraphDef(versions={"producer": tf.version.GRAPH_DEF_VERSION})
    for op in xla.without_marks(flat, _register).ops.values():
        protos.write_node(
            protos.placeholder(op.name, *op.outputs) if op.op == ARG else op, proto.node.add()
        )

    def run(*inputs: tf.Tensor) -> Any:
        given: dict[Ref, Any] = dict(zip((*at.tensors, *at.shape_values), inputs, strict=True))
        feeds = {str(args[ref]): tf.identity(value) for ref, value in (given | weights).items()}
        return tf.graph_util.import_graph_def(proto, feeds, list(map(str, flat.results)))

    return run


def _register(wish: str, flat: Flat) -> str:
    """An imported graph finds its functions in the process's one library."""
    name, function = f"{wish}_{uuid.uuid4().hex}", FunctionDef()
    protos.write_function(name, flat, function)
    register_function(function)
    return name
