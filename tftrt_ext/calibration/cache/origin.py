"""Say which model a segment comes from, and where in it, in terms that outlast a release.

Caches are keyed by these. They depend on the user's files alone, never on how a release cuts or
lowers the graph, and must not change: a change would disown every cache that users hold.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tftrt_ext.core.options import Options
from tftrt_ext.core.records import Origin
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel
from tftrt_ext.savedmodel.io.source import Source

# These differ between two exports of one model, and do not change what it computes.
_INCIDENTAL_ATTRS = frozenset({"config", "config_proto", "container", "shared_name"})
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Keras lists the weights a second time under this name, in an order that differs on each export.
_UNORDERED = "_all_variables/"


def identify(partitioned: PartitionedModel, options: Options) -> PartitionedModel:
    """Record an `Origin` on each segment, if a cache may be read or written."""
    if not options.quantizes or (
        options.calibration_cache is None and not options.live_calibration_requests
    ):
        return partitioned
    model = model_hash(partitioned.source)
    places: dict[str, dict[tuple[str, ...], None]] = {}
    for entry in partitioned.entries:
        for place, function in _functions(entry, entry.signature):
            for at in function.placements:
                places.setdefault(at.segment, {})[place] = None
    segments = (
        s.with_records(origin=Origin(model, tuple(places[s.name]))) for s in partitioned.segments
    )
    return dataclasses.replace(partitioned, segments=tuple(segments))


def _functions(
    function: PartitionedFunction, *place: str
) -> Iterator[tuple[tuple[str, ...], PartitionedFunction]]:
    yield place, function
    for node, bodies in function.bodies.items():
        for index, body in enumerate(bodies):
            yield from _functions(body, *place, node, str(index))


def model_hash(source: Source) -> str:
    """Hash the nodes that the signatures reach, and the checkpoint's tensors.

    Functions count by content and their arguments by position: each export numbers them anew.
    """
    graph = source.meta_graph.graph_def
    functions = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def of_function(name: str) -> str:
        if name not in functions:
            return name
        function = functions[name]
        args = {arg.name: index for index, arg in enumerate(function.signature.input_arg)}
        results = [function.ret[arg.name] for arg in function.signature.output_arg]
        return _digest([of_nodes(function.node_def, args), [args.get(r, r) for r in results]])

    def of_attr(value: Any) -> Any:
        if called := [value.func] if value.HasField("func") else value.list.func:
            return [of_function(function.name) for function in called]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).hexdigest()

    def of_nodes(nodes: Iterable[Any], args: dict[str, int]) -> list[Any]:
        return [
            [
                node.name,
                of_function(node.op),
                [args.get(name, name) for name in node.input if not name.startswith("^")],
                {
                    key: of_attr(value)
                    for key, value in node.attr.items()
                    if not key.startswith("_") and key not in _INCIDENTAL_ATTRS
                },
            ]
            for node in sorted(nodes, key=lambda node: node.name)
        ]

    weights = sorted(
        _digest([_UNORDERED if key.startswith(_UNORDERED) else key, _of_array(value)])
        for key, value in source.checkpoint()
        if key != _OBJECT_GRAPH
    )
    return _digest([of_nodes(_served_nodes(source), {}), weights])


def _of_array(array: np.ndarray) -> list[Any]:
    if array.dtype == object:
        return [array.shape, _digest([bytes(item).hex() for item in array.flat])]
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return [array.shape, hashlib.sha256(data.data).hexdigest()]


def _served_nodes(source: Source) -> list[Any]:
    """Return the nodes that signatures need.

    Savers and initializers hold random names and paths.
    """
    nodes = {node.name: node for node in source.meta_graph.graph_def.node}
    waiting = [
        name
        for key, signature in source.meta_graph.signature_def.items()
        if not key.startswith("__")
        for output in signature.outputs.values()
        for name in (
            output.name,
            output.coo_sparse.values_tensor_name,
            *(part.name for part in output.composite_tensor.components),
        )
    ]
    reached = []
    while waiting:
        if (node := nodes.pop(waiting.pop().lstrip("^").partition(":")[0], None)) is not None:
            reached.append(node)
            waiting += node.input
    return reached


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
