"""Define what the two kinds of SavedModel, object graphs and TF1 graphs, have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tftrt_ext.core.graph import Ref, TensorSpec
from tftrt_ext.graph import attrs, op_names, protos
from tftrt_ext.graph.function import Function, Names, Node
from tftrt_ext.graph.function_library import Library
from tftrt_ext.graph.tf_internals import MetaGraphDef, TensorInfo, VariableDef

_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")

HANDLE = TensorSpec("resource", ())
PATH = TensorSpec("string", ())


@dataclass(frozen=True)
class Entry:
    """Describe a function through which users call the model."""

    name: str
    signature: str
    """The signature that it is, or whose work it does."""
    graph: Function
    values: Mapping[str, np.ndarray]
    """The arguments that never change."""
    inputs: Mapping[str, str]
    """The argument for each of the signature's inputs."""


@dataclass(frozen=True)
class BundleAsset:
    filename: str
    digest: str


class Layout(Protocol):
    def entries(self, keys: Sequence[str]) -> list[Entry]: ...

    def install(
        self,
        meta_graph: MetaGraphDef,
        library: Library,
        new: Mapping[str, Function],
        bundle: BundleAsset,
    ) -> None:
        """Edit a copy of the graph: put in the entries' new bodies, and load the bundle."""


def handle_op(name: str, bundle: BundleAsset, *, pinned: bool = False) -> Node:
    attr = {"digest": attrs.of_str(bundle.digest), "pinned": attrs.of_bool(pinned)}
    return Node(name, op_names.BUNDLE_HANDLE, attr=attr, outputs=(HANDLE,))


def load_at_init(meta_graph: MetaGraphDef, bundle: BundleAsset, *, pinned: bool) -> Ref:
    """List the bundle as the last asset, and have the init op load it. Return its handle."""
    names = Names(node.name for node in meta_graph.graph_def.node)
    path = protos.placeholder(names.fresh("tftrt/path"), PATH)
    handle = handle_op(names.fresh("tftrt/handle"), bundle, pinned=pinned)
    load = Node(names.fresh("tftrt/load"), op_names.LOAD_BUNDLE, (*handle.refs, *path.refs))
    earlier = init_ops(meta_graph)
    init = Node(names.fresh("tftrt/init"), "NoOp", after=(*earlier, load.name))
    for op in (path, handle, load, init):
        protos.write_node(op, meta_graph.graph_def.node.add())
    meta_graph.asset_file_def.add(filename=bundle.filename, tensor_info={"name": str(*path.refs)})

    if _INIT_SIGNATURE in meta_graph.signature_def:
        meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name = init.name
    meta_graph.collection_def[_INIT_COLLECTIONS[0]].node_list.value[:] = [init.name]
    meta_graph.collection_def.pop(_INIT_COLLECTIONS[1], None)
    return Ref(handle.name)


def init_ops(meta_graph: MetaGraphDef) -> list[str]:
    """Return what loading runs. With no init op, Python initializes tables and local variables."""
    collections = meta_graph.collection_def
    if _INIT_SIGNATURE in meta_graph.signature_def:
        names = [meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name]
    elif key := next((key for key in _INIT_COLLECTIONS if key in collections), None):
        names = list(collections[key].node_list.value)
    else:
        names = [
            variable.initializer_name for variable in variable_defs(meta_graph, "local_variables")
        ]
        if "table_initializer" in collections:
            names += collections["table_initializer"].node_list.value
    return [protos.graph_ref(name).node for name in names]


def variable_defs(meta_graph: MetaGraphDef, collection: str) -> list[VariableDef]:
    if collection not in meta_graph.collection_def:
        return []
    return [
        VariableDef.FromString(v) for v in meta_graph.collection_def[collection].bytes_list.value
    ]


def leaves(infos: Mapping[str, TensorInfo]) -> list[tuple[Any, str]]:
    """List each field that names a tensor, with its message, composite tensors included."""

    def fields(info: TensorInfo) -> list[tuple[Any, str]]:
        if info.HasField("coo_sparse"):
            parts = ("indices", "values", "dense_shape")
            return [(info.coo_sparse, f"{part}_tensor_name") for part in parts]
        if info.HasField("composite_tensor"):
            return [field for part in info.composite_tensor.components for field in fields(part)]
        return [(info, "name")]

    return [field for key in sorted(infos) for field in fields(infos[key])]


def refs(infos: Mapping[str, TensorInfo]) -> list[Ref]:
    return [protos.graph_ref(getattr(*field)) for field in leaves(infos)]
