"""Freeze a TF1 graph's compiled-in variables, so that no loader offers one to be changed.

TF1's loaders make a plain variable of each entry of a collection, which cannot be told to refuse.
"""

from __future__ import annotations

from collections.abc import Collection

from tftrt_ext.graph import protos
from tftrt_ext.graph.function import closure
from tftrt_ext.graph.tf_internals import MetaGraphDef, VariableDef, collection_type
from tftrt_ext.savedmodel.layouts import base

_BOOKKEEPING = frozenset(
    """Assign AssignVariableOp Identity IsVariableInitialized ReadVariableOp SaveV2
    VarIsInitializedOp""".split()  # noqa: SIM905
)


def unlist(meta_graph: MetaGraphDef, names: Collection[str]) -> None:
    for key in [key for key in meta_graph.collection_def if collection_type(key) is VariableDef]:
        listed = base.variable_defs(meta_graph, key)
        kept = [v for v in listed if protos.graph_ref(v.variable_name).node not in names]
        meta_graph.collection_def[key].bytes_list.value[:] = [v.SerializeToString() for v in kept]


def retire(meta_graph: MetaGraphDef, names: Collection[str], digest: str) -> None:
    """Name the variables apart, and stop restoring those from which nothing is computed.

    Python's loader shares an unlisted variable among all the models that have its name.
    """
    nodes = meta_graph.graph_def.node
    for node in nodes:
        if node.op == "VarHandleOp" and node.name in names:
            node.attr["shared_name"].s = f"tftrt/{digest}/{node.name}".encode()
    restore = protos.graph_ref(meta_graph.saver_def.restore_op_name).node
    by_name = {node.name: node for node in nodes}

    def sources(name: str) -> list[str]:
        return [protos.graph_ref(x).node for x in by_name[name].input if not x.startswith("^")]

    computing = (node.name for node in nodes if node.op not in _BOOKKEEPING)
    unread = set(names) - closure(
        (source for name in computing for source in sources(name)), sources
    )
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
