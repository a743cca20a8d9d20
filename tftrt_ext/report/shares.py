"""Count how many of a typical request's multiply-adds are in engines, and why the rest is not."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tftrt_ext.core.graph import Ref, Shape, TensorSpec
from tftrt_ext.errors import InputError, warn
from tftrt_ext.evaluation.recording import Recording
from tftrt_ext.graph import shape_inference
from tftrt_ext.graph.constant_folding import Folder
from tftrt_ext.graph.function import PARTS, Function, Node
from tftrt_ext.partition import work
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel
from tftrt_ext.savedmodel import control_flow
from tftrt_ext.savedmodel.tf1 import tf1_flow

InputShapes = Mapping[str, Sequence[int]]

_ASSUMED_SIZE = 224
_UNFIT = "the data's sizes break a condition of its engine, so the original ops answer"
_CURES = {
    "there is no rule": "Replace that op, or give it a rule with tftrt_ext.lowers.",
    "minimum_segment_size": "Pass a smaller minimum_segment_size.",
    "TF_TRT_MAX_ALLOWED_ENGINES": "Raise that variable.",
    "rank": "Give build() data, or give the signature's inputs a shape.",
    "TF1 branch": "If a flag chooses the branch, give it a value in fixed_inputs.",
    "not worth an engine call": "Pass minimum_segment_size to convert it all the same.",
    "break a condition": "Give build() requests as they will be served.",
}
_LOOK = "summary() lists the nodes that stay in TensorFlow, with the reasons."


class Place(NamedTuple):
    """Say where work is done: in an engine node, or else in TensorFlow for a reason."""

    engine: str | None
    reason: str = ""


def assumed(inputs: Mapping[str, TensorSpec]) -> InputShapes:
    """With no data, assume a batch of one, and 224 for any other dynamic dimension."""
    return {
        name: [
            dim if dim is not None else _ASSUMED_SIZE if i else 1
            for i, dim in enumerate(spec.shape)
        ]
        for name, spec in inputs.items()
        if spec.shape is not None
    }


def multiply_adds(
    partitioned: PartitionedModel, shapes: Mapping[str, InputShapes], recording: Recording
) -> list[Counter[Place]]:
    """Count the work of each signature. Shapes and steps are the recording's where it has them."""
    counts: dict[str, Counter[Place]] = defaultdict(Counter)
    tally, distinct = _Tally(partitioned, recording), partitioned.functions()
    # The other entries are the functions that a signature wraps.
    signatures = {entry.signature: entry for entry in reversed(partitioned.entries)}
    for entry in (f for f in distinct if f is signatures[f.signature]):
        given = shapes[entry.signature]
        args = entry.inputs
        known: dict[Ref, Shape] = {Ref(args[k]): tuple(given[k]) for k in args if k in given}
        for place, count in tally.of_function(entry, _Facts(known, {}), 1):
            counts[entry.signature][place] += round(count)
    return list(counts.values())


def main_cause(counts: Counter[Place]) -> str | None:
    """Return the reason that keeps the most work in TensorFlow."""
    return next((at.reason for at, count in counts.most_common() if count and not at.engine), None)


def check(report: Mapping[str, Any], least: float) -> None:
    """Refuse a model with less than this share of its work in engines, and warn under half."""
    counts = report["multiply_adds"]
    share = counts["in_engines"] / counts["total"] if counts["total"] else bool(report["engines"])
    cause = counts["main_cause"] or next((group["reason"] for group in report["left_out"]), "")
    told = f"Only {share:.0%} of the multiply-adds run on engines. The main cause: {cause}."
    if share < least:
        raise InputError(f"{told} That is below min_work_share, {least:g}.")
    if share < 0.5 and report["engines"]:
        warn(f"{told} {_cure(cause)}")


def _cure(cause: str) -> str:
    return next((cure for word, cure in _CURES.items() if word in cause), _LOOK)


class _Facts(NamedTuple):
    shapes: dict[Ref, Shape]
    """A list has the shape of its stacked elements."""
    values: dict[Ref, np.ndarray]


class _Tally:
    def __init__(self, partitioned: PartitionedModel, recording: Recording) -> None:
        self._library, self._recording = partitioned.source.library, recording

    def of_function(
        self, function: PartitionedFunction, facts: _Facts, runs: float
    ) -> Iterator[tuple[Place, float]]:
        """Yield a function's work by place. `runs` says how often a request runs it."""
        places = {name: [(Place(None, why), 1.0)] for name, why in function.reasons.items()}
        for at in function.placements:
            # Of a signature's requests, a node has seen only those that meet its conditions.
            requests, fitting = self._requests(function), 1.0
            if requests and function.label == function.signature:
                fitting = min(self._recording.callers[at.segment] / requests, 1)
            if seen := self._recording.node_shapes(at.segment):
                # These are needed only where inference fails, as after an op such as Where.
                usual = dict(zip(at.tensors, seen.most_common(1)[0][0], strict=False))
                facts = facts._replace(shapes=usual | facts.shapes)
            parts = [(Place(at.segment), fitting), (Place(None, _UNFIT), 1 - fitting)]
            places |= dict.fromkeys(at.region.nodes, parts)
        graph, facts = _shaped(function.analysis.graph, facts)
        for node in (node for node in graph if node.name in places):
            bodies = function.bodies.get(node.name, ())
            for body in bodies:
                inner = _passed(node, graph, facts, body.analysis.graph)
                yield from self.of_function(body, inner, self._runs(node, graph, facts, body, runs))
            count = 0 if bodies else self._of_node(node, graph, facts) * runs
            yield from ((place, count * part) for place, part in places[node.name])

    def _requests(self, function: PartitionedFunction) -> int:
        counts = self._recording.requests.items()
        return sum(count for (key, _), count in counts if key == function.signature)

    def _runs(
        self, node: Node, graph: Function, facts: _Facts, body: PartitionedFunction, outer: float
    ) -> float:
        """Return how often a request runs the body. An engine in it has counted that."""
        requests = self._requests(body)
        uses = Counter(at.segment for at in body.placements)
        if uses and requests:
            return (
                min(self._recording.node_shapes(s).total() / n for s, n in uses.items()) / requests
            )
        if control_flow.is_loop(node):
            return outer * _steps(node, graph, facts, self._library.inlined(node.get("cond")))
        names, selector = control_flow.body_names(node), facts.values.get(node.inputs[0])
        taken = control_flow.taken(node, selector)
        return outer * (taken == body.name if taken else 1 / len(names))

    def _of_node(self, node: Node, graph: Function, facts: _Facts) -> float:
        if not node.bodies:
            return work.multiply_adds(node, graph)
        body = next(iter(node.bodies.values()))
        inner, known = _shaped(body, _passed(node, graph, facts, body))
        steps = _steps(node, graph, facts, node.bodies["cond"]) if "cond" in node.bodies else 1
        return steps * sum(self._of_node(each, inner, known) for each in inner)


def _shaped(graph: Function, facts: _Facts) -> tuple[Function, _Facts]:
    """Infer the shapes and the small values that follow from what is known."""
    shapes, values = dict(facts.shapes), {**graph.constants, **facts.values}
    for node in (node for node in graph if node.op == "TensorListGetItem"):
        if node.inputs[0] in shapes:
            shapes[node.refs[0]] = shapes[node.inputs[0]][1:]
    skip = tf1_flow.governed(graph)

    def seeded(ref: Ref) -> TensorSpec:
        spec = graph.spec(ref)
        is_open = spec.shape is None or None in spec.shape
        return TensorSpec(spec.dtype, shapes[ref]) if is_open and ref in shapes else spec

    is_source = {ref.node for ref in shapes if not graph.nodes[ref.node].is_pure}
    for seeds in (is_source, {ref.node for ref in shapes} - is_source):
        open_ = [
            graph.nodes[n]
            for n in seeds
            if tuple(map(seeded, graph.nodes[n].refs)) != graph.nodes[n].outputs
        ]
        if open_:
            graph = graph.with_nodes(n.but(outputs=tuple(map(seeded, n.refs))) for n in open_)
            graph = shape_inference.infer(graph, values, skip := skip | {n.name for n in open_})
    if any(node.bodies or node.op in control_flow.KINDS for node in graph):
        values = Folder().fold(graph, values, tf1_flow.governed(graph), shapes=True)
    for node in (node for node in graph if node.op == "TensorListFromTensor"):
        shapes[node.refs[0]] = graph.spec(node.inputs[0]).shape or ()
    return graph, _Facts(shapes, values)


def _passed(
    node: Node, graph: Function, facts: _Facts, body: Function, *, first_step: bool = False
) -> _Facts:
    """Return what is known of a body's arguments. A loop's shapes are those of its first step."""
    given = dict(zip(map(Ref, body.args), node.inputs[-len(body.args) :], strict=False))
    is_loop = control_flow.is_loop(node) and PARTS not in node.bodies and not first_step
    shapes = {
        arg: facts.shapes.get(ref) if graph.spec(ref).dtype == "variant" else graph.spec(ref).shape
        for arg, ref in given.items()
    }
    fixed = (pair for i, pair in enumerate(given.items()) if not is_loop or body.passes_on(i))
    values = {arg: facts.values[ref] for arg, ref in fixed if ref in facts.values}
    return _Facts({arg: shape for arg, shape in shapes.items() if shape}, values)


def _steps(loop: Node, graph: Function, facts: _Facts, cond: Function) -> int:
    """Return the least bound that the condition sets on a counter, or 1 if it sets none."""
    given = _passed(loop, graph, facts, cond, first_step=True)
    cond, folder = _shaped(cond, given)[0], Folder()
    values = folder.fold(cond, folder.stored(cond, given.values, set()), set(), shapes=True)
    tests = (node.inputs for node in cond if node.op == "Less" and node.inputs[0] in given.values)
    bounds = ((values[start], values[end]) for start, end in tests if end in values)
    counts = (end.item() - start.item() for start, end in bounds if start.size == end.size == 1)
    return max(int(min(counts, default=1)), 0)
