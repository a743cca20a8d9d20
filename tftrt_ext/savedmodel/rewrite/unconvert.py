"""Put the original ops back in a model that we or TF-TRT converted, so it converts afresh.

The objects that loaded the old engines are emptied, not removed: the checkpoint refers to the
objects of a SavedModel by their position.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tftrt_ext.core.segments import Segment
from tftrt_ext.errors import InputError
from tftrt_ext.graph import attrs, op_names
from tftrt_ext.graph.function_library import Library
from tftrt_ext.graph.tf_internals import AttrValue, MetaGraphDef, NodeDef
from tftrt_ext.savedmodel import compiled_variables

_LEGACY_ENGINE = "TRTEngineOp"
_LEGACY_ASSET = "trt-serialized-engine."
_LOADERS = (op_names.LOAD_BUNDLE, "InitializeTRTResource")
_HANDLES = {op_names.BUNDLE_HANDLE: "handle", "CreateTRTResourceHandle": "resource_handle"}


class Remains(NamedTuple):
    """Hold what an earlier conversion leaves behind."""

    assets: set[str]
    """The graph no longer reads these files."""
    variables: dict[str, np.ndarray]
    """Its bundle held these in the checkpoint's place, by their keys."""
    compiled: set[int]
    """The original ops have the values of these objects as constants."""


def unconvert(meta_graph: MetaGraphDef, assets: Path | None) -> Remains:
    """Put the original ops back, in place.

    With no `assets`, zeros stand for the weights, and the graph only shows the model's ops.
    """
    graph = meta_graph.graph_def
    library = Library(graph.library)
    stale = {
        asset.filename
        for asset in meta_graph.asset_file_def
        if asset.filename.startswith(_LEGACY_ASSET) or op_names.is_bundle(asset.filename)
    }

    @functools.cache
    def segments(folder: Path) -> dict[str, Segment]:
        from tftrt_ext import bundle  # It is slow to import, and `load` reads only the graph.

        found = [bundle.read(folder / n) for n in stale if op_names.is_bundle(n)]
        return {b.keys[s.name]: s for b in found for s in b.segments}

    def segment_of(node: NodeDef, folder: Path) -> Segment:
        if (key := node.attr["segment"].s.decode()) not in segments(folder):
            raise InputError("The model's bundle is missing from its assets. Copy it again.")
        return segments(folder)[key]

    def weights(node: NodeDef) -> Sequence[np.ndarray]:
        if assets is None:
            return list(np.zeros(len(node.attr["dtypes"].list.type)))
        return segment_of(node, assets).fallback_weights

    variables: dict[str, np.ndarray] = {}
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        readers = {node.name: node for node in nodes if node.op == op_names.VARIABLES}
        for node in readers.values():
            variables |= segment_of(node, assets).variables if assets else {}
        for node in nodes if readers else ():
            assigns = node.op in op_names.ASSIGNMENTS and node.input[1].partition(":")[0] in readers
            if assigns or node.name in readers:
                _become(node, "NoOp", ())

    branches: set[str] = set()
    branches |= _restore(graph.node, {}, library, weights)
    for function in graph.library.function:
        branches |= _restore(function.node_def, function.ret, library, weights)
    library.remove(branches)
    _forget_assets(meta_graph, stale)
    compiled = set()
    for index, saved in enumerate(meta_graph.object_graph_def.nodes):
        if saved.registered_name == compiled_variables.REGISTERED_NAME:
            saved.ClearField("registered_name")
            compiled.add(index)
    return Remains(stale, variables, compiled)


def _restore(
    nodes: list[NodeDef],
    results: MutableMapping[str, str],
    library: Library,
    weights: Callable[[NodeDef], Sequence[np.ndarray]],
) -> set[str]:
    """Restore one graph or function. Return the branch functions that it no longer calls."""
    engines = {node.name: node for node in nodes if node.op == op_names.ENGINE}
    # These hand an engine's inputs on to its `Case`, where the model has them.
    relays = {
        node.name: node
        for node in nodes
        if node.op == "Identity" and node.input[-1].removeprefix("^") in engines
    }
    prefixes: dict[str, str] = {}
    tensors: dict[str, str] = {}
    branches: set[str] = set()
    for node in list(nodes):
        if node.op == _LEGACY_ENGINE:
            name = (
                node.attr["segment_func"].func.name or node.attr["segment_funcdef_name"].s.decode()
            )
            if name not in library.functions:
                raise InputError(
                    f"TF-TRT's node {node.name!r} does not hold its original ops. "
                    "Convert the model that it was made from."
                )
            _become_call(node, name, node.input, library)
            prefixes[f"{node.name}:out_tensor"] = f"{node.name}:output"
        elif node.op == "Case" and node.input[0].partition(":")[0] in engines:
            branches |= set(attrs.functions_in(node.attr))
            otherwise = library.functions[node.attr["branches"].list.func[0].name]
            (fallback,) = library.callees(otherwise.node_def)
            inputs = [
                relay.input[0] if (relay := relays.get(tensor.partition(":")[0])) else tensor
                for tensor in node.input[1 + len(node.attr["Tout"].list.type) :]
            ]
            _become_call(node, fallback, inputs, library)
        elif node.op == op_names.WEIGHTS:
            for index, value in enumerate(weights(node)):
                name = f"{node.name}/restored_{index}"
                attr = {**attrs.of_constant(value), op_names.RESTORED_WEIGHT: attrs.of_bool(True)}
                nodes.append(NodeDef(name=name, op="Const", attr=attr))
                tensors[f"{node.name}:weights:{index}"] = f"{name}:output:0"
            _become(node, "NoOp", ())
        elif node.op in _LOADERS:
            _become(node, "NoOp", ())
        elif node.op in _HANDLES:
            prefixes[f"{node.name}:{_HANDLES[node.op]}"] = f"{node.name}:resource"
            _become(node, "VarHandleOp", (), dtype=attrs.of_type("bool"), shape=attrs.of_shape(()))
    for node in (engines | relays).values():
        _become(node, "NoOp", ())

    def renamed(name: str) -> str:
        prefix, _, port = name.rpartition(":")
        return f"{prefixes[prefix]}:{port}" if prefix in prefixes else tensors.get(name, name)

    if prefixes or tensors:
        for node in nodes:
            node.input[:] = [renamed(name) for name in node.input]
        for key, name in list(results.items()):
            results[key] = renamed(name)
    return branches


def _become(node: NodeDef, op: str, inputs: Sequence[str], **attr: AttrValue) -> None:
    edges = dict.fromkeys(name for name in (*inputs, *node.input) if name.startswith("^"))
    data = [name for name in inputs if not name.startswith("^")]
    node.CopyFrom(NodeDef(name=node.name, op=op, input=[*data, *edges], attr=attr))


def _become_call(node: NodeDef, name: str, inputs: Sequence[str], library: Library) -> None:
    signature = library.functions[name].signature
    _become(
        node,
        "StatefulPartitionedCall",
        inputs,
        f=attrs.of_function(name),
        Tin=attrs.of_types(attrs.dtype_name(arg.type) for arg in signature.input_arg),
        Tout=attrs.of_types(attrs.dtype_name(arg.type) for arg in signature.output_arg),
    )


def _forget_assets(meta_graph: MetaGraphDef, stale: set[str]) -> None:
    """Replace each stale asset by an empty string."""
    assets = meta_graph.asset_file_def
    gone = {
        i: a.tensor_info.name.partition(":")[0] for i, a in enumerate(assets) if a.filename in stale
    }
    for node in meta_graph.graph_def.node:
        if node.name in gone.values():
            _become(node, "Const", (), **attrs.of_constant(np.array(b"", object)))
    for saved in meta_graph.object_graph_def.nodes:
        if saved.HasField("asset"):
            index = saved.asset.asset_file_def_index
            if index in gone:
                saved.constant.operation = gone[index]
                saved.ClearField("registered_name")
            else:
                saved.asset.asset_file_def_index -= sum(other < index for other in gone)
    for index in sorted(gone, reverse=True):
        del assets[index]
