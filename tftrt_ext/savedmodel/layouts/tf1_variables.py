"""Freeze a TF1 graph's compiled-in variables, so that no loader offers one to be changed.

TF1's loaders make a plain variable of each entry of a collection, which cannot be told to refuse.
"""

from __future__ import annotations

from collections.abc import Collection

from tftrt_ext.graph import protos
from tftrt_ext.graph.tf_internals import MetaGraphDef, VariableDef, collection_type
from tftrt_ext.savedmodel.layouts import base


def unlist(meta_graph: MetaGraphDef, names: Collection[str]) -> None:
    for key in [key for key in meta_graph.collection_def if collection_type(key) is VariableDef]:
        listed = base.variable_defs(meta_graph, key)
        kept = [v for v in listed if protos.graph_ref(v.variable_name).node not in names]
        meta_graph.collection_def[key].bytes_list.value[:] = [v.SerializeToString() for v in kept]


def retire(
    meta_graph: MetaGraphDef, unread: Collection[str], read: Collection[str], digest: str
) -> None:
    """Stop restoring the variables that no signature's old node reads, and name the others apart.

    Python's loader shares an unlisted variable among all the models that have its name.
    """
    nodes = meta_graph.graph_def.node
    for node in nodes:
        if node.op == "VarHandleOp" and (node.name in read or node.name in unread):
            node.attr["shared_name"].s = f"tftrt/{digest}/{node.name}".encode()
    restore = protos.graph_ref(meta_graph.saver_def.restore_op_name).node
    by_name = {node.name: node for node in nodes}
    pending = [by_name[restore]] if restore in by_name else []
    for group in pending:  # The restore op waits for shards, and those for assignments.
        steps = [by_name[name[1:]] for name in group.input if name.startswith("^")]
        skipped = {
            f"^{step.name}"
            for step in steps
            if step.op.startswith("Assign") and protos.graph_ref(step.input[0]).node in unread
        }
        group.input[:] = [name for name in group.input if name not in skipped]
        pending += [step for step in steps if step.op == "NoOp"]
