"""Time each node's engines against its original ops, on real requests, and keep the winners."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tftrt_ext import progress, runtime
from tftrt_ext.autotune import verdict
from tftrt_ext.core.options import Options
from tftrt_ext.core.records import TENSORFLOW, XLA, Entrant, Race, Timing
from tftrt_ext.core.segments import Segment, shapes_of
from tftrt_ext.errors import cause_of, warn
from tftrt_ext.evaluation import timing
from tftrt_ext.evaluation.comparison import Comparison, Criteria, Reference
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.evaluation.samples import Sample
from tftrt_ext.evaluation.staged import Staged
from tftrt_ext.graph.tf_internals import load_function
from tftrt_ext.partition.model import PartitionedModel, without_segments
from tftrt_ext.savedmodel.rewrite.splice import fallback_weights, original_ops

MOST_XLA_SHAPES = 8
"""XLA compiles for each new shape, while its request waits."""


def obstacle(backend: str | None) -> str | None:
    """Return why times taken here would say nothing of this backend's engines on a GPU."""
    if not tf.config.list_logical_devices("GPU"):
        return "there is no GPU"
    here = runtime.default_backend()
    if not (here or "").startswith("tensorrt"):
        return "TensorRT is not in use"
    return None if backend in (None, here) else f"{backend} is not the backend that runs here"


def rivalled_by_fp16(versions: Mapping[str, Sequence[Segment]], options: Options) -> set[str]:
    """Name the 8-bit nodes that must beat FP16 too. Times on the CPU would say nothing of that."""
    if options.is_auto or obstacle(options.backend):
        return set()
    return {s.name for s in versions[options.precision_mode] if s.precision in ("INT8", "FP8")}


def keep_winners(
    partitioned: PartitionedModel,
    versions: Mapping[str, Sequence[Segment]],
    inputs: Mapping[str, Sequence[Sample]],
    recording: Recording,
    options: Options,
) -> PartitionedModel:
    """Race each node. `versions` has built segments by precision.

    Under AUTO, errors count and XLA enters. A node with no `inputs` keeps its first version.
    """
    criteria = (
        {name: Criteria.of(options, name, recording.class_scores) for name in versions}
        if options.is_auto
        else {}
    )

    def error(model: Staged, engines: Collection[str]) -> float:
        """Measure the worst output, on the scale of the limit for a cosine distance."""
        precisions = (s.precision for s in model.partitioned.segments if s.name in engines)
        loosest = criteria["INT8" if "INT8" in precisions else "FP16"]
        found = Comparison(loosest, reference.pairs(model.runner(engines))).estimates(partly=True)
        checks = [check for each in found.values() for check in each.checks]
        scale = loosest.limit_for()
        return max(
            (c.error * (1 if c.limit == scale else scale / c.limit) for c in checks), default=0
        )

    def error_together(choice: verdict.Winners) -> float:
        with Staged(_chosen(partitioned, versions, choice)) as together:
            return error(together, [segment.name for segment in together.partitioned.segments])

    with contextlib.ExitStack() as stack:
        staged = {
            name: stack.enter_context(Staged(_holding(partitioned, segments)))
            for name, segments in versions.items()
            if segments
        }
        if not staged:
            return partitioned
        first = next(iter(staged.values()))
        reference = Reference(first.runner(), recording.test_batches if criteria else [])
        traffic = {
            s.name: _traffic(partitioned, s, inputs, recording) for s in partitioned.segments
        }
        with progress.bar(list(filter(traffic.get, traffic)), "Timing", unit="node") as pending:
            races = [
                _race(
                    partitioned, name, traffic[name], recording, staged, error if criteria else None
                )
                for name in pending
            ]
    limits = {name: each.limit_for() for name, each in criteria.items()}
    races = verdict.decide(races, limits, error_together)
    if not options.is_auto and options.precision_mode != "FP16":
        for race in races:
            if race.winner == "FP16":
                _warn_that_fp16_won(race, options.precision_mode)
    return _recorded(partitioned, versions, races, "AUTO" if criteria else "never_slower")


def _warn_that_fp16_won(race: Race, asked: str) -> None:
    slower, ms = race.entrant(asked), race.entrant("FP16").ms
    warn(
        f"{race.node} is FP16, which took {ms:.3g} ms here. In {asked}, "
        f"{slower.note or f'it took {slower.ms:.3g} ms'}. To keep {asked} all the same, "
        "turn never_slower off."
    )


def _traffic(
    partitioned: PartitionedModel,
    segment: Segment,
    inputs: Mapping[str, Sequence[Sample]],
    recording: Recording,
) -> list[tuple[Sample, float]]:
    """Return a real call for each profile that has one, with that profile's share of the calls."""
    at = partitioned.place_of(segment.name)[1]
    if set(at.region.inputs) != {*at.tensors, *at.shape_values}:
        return []
    calls: Counter[int | None] = Counter()
    for shapes, count in recording.node_shapes(segment.name).items():
        calls[segment.profile_for(shapes)] += count
    kept = {segment.profile_for(shapes_of(segment, x)): x for x in inputs.get(segment.name, ())}
    weights = {index: calls[index] or 1 for index in kept if index is not None}
    return [(kept[index], weight / sum(weights.values())) for index, weight in weights.items()]


def _race(
    partitioned: PartitionedModel,
    node: str,
    traffic: Sequence[tuple[Sample, float]],
    recording: Recording,
    staged: Mapping[str, Staged],
    error: Callable[[Staged, Collection[str]], float] | None,
) -> Race:
    function, at = partitioned.place_of(node)
    # A copy lands on the device that the model runs on.
    calls = [[tf.identity(tf.constant(x)) for x in sample] for sample, _ in traffic]
    sides: dict[str, Callable[..., Any]] = {}
    notes: dict[str, str] = {}
    errors: dict[str, float] = {}
    for name, model in staged.items():
        if segment := next((s for s in model.partitioned.segments if s.name == node), None):
            engine = _traced(runtime.engine_op(segment, model.key_of(node)))
            if all(engine(*tensors)[0] for tensors in calls):
                sides[name] = lambda *tensors, engine=engine: engine(*tensors)[1]
                errors |= {name: error(model, [node])} if error else {}
            else:
                notes[name] = "its engine did not answer"
    original = _original_ops(partitioned, node)
    if error:
        compiled = tf.function(original, autograph=False, jit_compile=True)
        ops = {function.analysis.graph.nodes[name].op for name in at.region.nodes}
        if note := _against_xla(compiled, calls, ops, len(recording.node_shapes(node))):
            notes[XLA] = note
        else:
            sides[XLA] = compiled
    sides[TENSORFLOW] = _traced(original)

    times: dict[str, float] = defaultdict(float)
    for tensors, (_, share) in zip(calls, traffic, strict=True):
        timed = timing.median_milliseconds([functools.partial(f, *tensors) for f in sides.values()])
        for name, ms in zip(sides, timed, strict=True):
            times[name] += ms * share
    names = [name for name in (TENSORFLOW, XLA, *staged) if name in sides or name in notes]
    return Race(node, tuple(Entrant(n, times.get(n), errors.get(n), notes.get(n)) for n in names))


def _traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Trace it for all shapes together, as a signature is."""
    return tf.function(function, autograph=False, reduce_retracing=True)


def _original_ops(model: PartitionedModel, segment: str) -> Callable[..., Any]:
    function, at = model.place_of(segment)
    graph = function.analysis.graph
    fallback, args = original_ops(graph, at.region)
    weights = {
        ref: tf.identity(tf.constant(v)) for ref, v in fallback_weights(graph, at.region).items()
    }
    call = load_function(model.source.library.with_callees("race", fallback))

    def run(*inputs: tf.Tensor) -> Any:
        given = dict(zip((*at.tensors, *at.shape_values), inputs, strict=True)) | weights
        return call([given[ref] for ref in args])

    return run


def _against_xla(
    compiled: Callable[..., Any], calls: Iterable[Sequence[Any]], ops: set[str], shapes: int
) -> str | None:
    if shapes > MOST_XLA_SHAPES:
        return f"it would compile anew for each of the data's {shapes} shapes"
    if "Assert" in ops:
        return "it would skip the node's asserts"
    try:
        for tensors in calls:
            compiled(*tensors)
    except tf.errors.OpError as error:
        return f"it cannot compile the node: {cause_of(error.message)}"
    return None


def _holding(partitioned: PartitionedModel, segments: Sequence[Segment]) -> PartitionedModel:
    others = {segment.name for segment in partitioned.segments} - {
        segment.name for segment in segments
    }
    return dataclasses.replace(
        without_segments(partitioned, dict.fromkeys(others, "")), segments=tuple(segments)
    )


def _chosen(
    partitioned: PartitionedModel,
    versions: Mapping[str, Sequence[Segment]],
    choice: verdict.Winners,
) -> PartitionedModel:
    default = next(iter(versions))
    built = {(name, s.name): s for name, segments in versions.items() for s in segments}
    keys = ((choice.get(segment.name, default), segment.name) for segment in partitioned.segments)
    return _holding(partitioned, [built[key] for key in keys if key in built])


def _recorded(
    partitioned: PartitionedModel,
    versions: Mapping[str, Sequence[Segment]],
    races: Sequence[Race],
    asker: str,
) -> PartitionedModel:
    timings, losers = {}, {}
    for race in races:
        original = race.entrant(TENSORFLOW).ms or 0
        engines = [entrant for entrant in race.entrants if entrant.name in versions]
        best = min(engines, key=lambda entrant: (entrant.note is not None, entrant.ms or math.inf))
        if race.winner in versions:
            timings[race.node] = Timing(race.entrant(race.winner).ms or 0, original)
        elif race.winner == XLA:
            losers[race.node] = f"{asker}: it is fastest under XLA, and is compiled so"
        elif best.note:
            losers[race.node] = f"{asker}: in {best.name}, {best.note}"
        else:
            losers[race.node] = (
                f"{asker}: its engine took {best.ms:.3g} ms, and its original ops {original:.3g} ms"
            )
    kept = _chosen(partitioned, versions, {race.node: race.winner for race in races}).segments
    return dataclasses.replace(
        without_segments(partitioned, losers, compiled={r.node for r in races if r.winner == XLA}),
        segments=tuple(s.with_records(timing=timings.get(s.name)) for s in kept),
        races=tuple(races),
    )
