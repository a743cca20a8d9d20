"""Find the layers whose inputs grow with the length of a loop, so that no range can hold them.

A tensor's *degree* says how it scales with a state that a loop accumulates. A sum of such states
has degree 1, and its tanh or its normalization has degree 0.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph.function import PARTS, Function, Node, closure
from tftrt_ext.graph.function_library import Library
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel
from tftrt_ext.savedmodel import control_flow

Degrees = dict[Ref, float]
_POWERS = {"Square": 2, "SquaredDifference": 2, "Sqrt": 0.5, "Rsqrt": -0.5, "Reciprocal": -1}
_BOUNDED = ("ClipByValue", "Cos", "Erf", "Relu6", "Sigmoid", "Sin", "Softmax", "Softsign", "Tanh")


def mark(model: PartitionedModel) -> PartitionedModel:
    """Record in each segment the TensorFlow nodes that read such a tensor."""
    growing: dict[str, set[str]] = {}

    def visit(function: PartitionedFunction, given: Degrees) -> Degrees:
        graph = function.analysis.graph
        degrees = _degrees(graph, given, model.source.library, function.bodies)
        for at in function.placements:
            nodes = (graph.nodes[name] for name in at.region.nodes)
            growing.setdefault(at.segment, set()).update(
                node.name for node in nodes if any(degrees.get(r, 0) > 0 for r in node.inputs)
            )
        for name, bodies in function.bodies.items():
            for body in bodies:
                inner = body.analysis.graph
                node, library = graph.nodes[name], model.source.library
                visit(body, _arguments(node, inner, graph, degrees, library))
        return degrees

    for entry in model.entries:
        visit(entry, {})
    segments = (
        s.with_records(growing=tuple(sorted(growing.get(s.name, ())))) for s in model.segments
    )
    return dataclasses.replace(model, segments=tuple(segments))


def _degrees(
    graph: Function,
    given: Degrees,
    library: Library,
    bodies: Mapping[str, Sequence[PartitionedFunction]] | None = None,
) -> Degrees:
    found = dict(given)
    for node in graph:
        inner = [body.analysis.graph for body in (bodies or {}).get(node.name, ())]
        inner += [node.bodies[key] for key in (PARTS, "body") if key in node.bodies]
        if not inner and node.op in control_flow.KINDS:
            inner = list(map(library.inlined, control_flow.body_names(node)))
        for body in inner:
            ends = _degrees(body, _arguments(node, body, graph, found, library), library)
            for ref, result in zip(node.refs, body.results, strict=False):
                found[ref] = max(found.get(ref, 0), ends.get(result, 0))
        if not inner and (degree := _degree(node, [found.get(ref, 0) for ref in node.inputs])):
            kinds = zip(node.refs, node.outputs, strict=True)
            found |= {ref: degree for ref, spec in kinds if not _is_discrete(spec.dtype)}
    return found


def _degree(node: Node, inputs: Sequence[float]) -> float:
    if node.op in _BOUNDED or not inputs:
        return 0
    if node.op == "Mul":
        return sum(inputs)
    if node.op in ("RealDiv", "DivNoNan"):
        return inputs[0] - inputs[1]
    return max(inputs) * _POWERS.get(node.op, 1) if max(inputs) else min(inputs)


def _arguments(
    node: Node, body: Function, outer: Function, degrees: Degrees, library: Library
) -> Degrees:
    """Return the degrees of a body's arguments. A state that feeds itself unbounded has 1."""
    inputs = node.inputs[len(node.inputs) - len(body.args) :]
    found = {Ref(arg): degrees.get(ref, 0) for arg, ref in zip(body.args, inputs, strict=True)}
    if PARTS in node.bodies or not control_flow.is_loop(node):
        return found
    if _has_fixed_length(node, body, outer, library):
        return found
    for index, arg in enumerate(map(Ref, body.args)):
        if "float" in body.spec(arg).dtype and not body.passes_on(index):
            next_state = _degrees(body, {arg: 1}, library).get(body.results[index], 0)
            found[arg] = max(found[arg], float(next_state > 0))
    return found


def _has_fixed_length(node: Node, body: Function, outer: Function, library: Library) -> bool:
    """Calibration has seen every step of a loop whose condition follows from constants."""

    def places(function: Function, result: int) -> list[int]:
        roots = [function.results[result].node]
        read = closure(roots, lambda name: (ref.node for ref in function.nodes[name].inputs))
        return [index for index, arg in enumerate(function.args) if arg in read]

    condition = node.bodies.get("cond") or library.inlined(node.get("cond"))
    deciding = closure(places(condition, 0), lambda i: places(body, i))
    return all(node.inputs[index] in outer.constants for index in deciding)


def _is_discrete(dtype: str) -> bool:
    return dtype == "bool" or "int" in dtype
