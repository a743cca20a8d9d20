"""Make a TF1 graph's compiled-in variables refuse to change.

TF1's loaders make a plain variable of each entry of a collection, so these leave the collections.
Each then moves to a new node, with the ops that read it. Its old name, which the ops that write it
keep, stands for a node that fails.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import tensorflow as tf

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph import attrs, protos
from tftrt_ext.graph.function import ARG, Function, Names, Node, closure, in_order
from tftrt_ext.graph.tf_internals import (
    AttrValue,
    MetaGraphDef,
    NodeDef,
    VariableDef,
    collection_type,
)
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts import base, tf1_checkpoint
from tftrt_ext.savedmodel.layouts.variable_writes import Writes

_PREFIX = "tftrt/compiled/"
_BOOKKEEPING = frozenset(
    """Assign AssignVariableOp Identity IsVariableInitialized ReadVariableOp RefIdentity SaveV2
    VarIsInitializedOp""".split()  # noqa: SIM905
)
_ADVICE = "Change the source and convert that, or give the source a signature that assigns it."


def unlist(meta_graph: MetaGraphDef, names: Collection[str]) -> None:
    for key in [key for key in meta_graph.collection_def if collection_type(key) is VariableDef]:
        listed = base.variable_defs(meta_graph, key)
        kept = [v for v in listed if protos.graph_ref(v.variable_name).node not in names]
        meta_graph.collection_def[key].bytes_list.value[:] = [v.SerializeToString() for v in kept]


def is_frozen(name: str) -> bool:
    return name.startswith(_PREFIX)


def freeze(
    meta_graph: MetaGraphDef, source: Source, nodes: Mapping[str, Node], names: Collection[str]
) -> None:
    """Freeze these variables of the source, whose graph is `nodes`."""
    if not names:
        return
    restored = tf1_checkpoint.restored(source, nodes)
    restored = {name: restored[name] for name in sorted(names)}
    with tf.device("CPU:0"):
        prints = {n: tf.fingerprint(r.value(source)[None]).numpy() for n, r in restored.items()}
    writes = _writes(source, nodes, names) - {(r.assignment, 0) for r in restored.values()}
    graph = _Graph(meta_graph)
    _skip_unread(graph, {name: r.assignment for name, r in restored.items()})

    moved = {name: graph.names.fresh(_PREFIX + name) for name in restored}
    for node in graph.nodes.values():
        for place, name in enumerate(node.input):
            if (new := moved.get(name.removesuffix(":0"))) and (node.name, place) not in writes:
                node.input[place] = new
    refusal = graph.check(
        graph.constant(np.array(False)),
        f"This variable is compiled into an engine, so it cannot change. {_ADVICE}",
    )
    for name, new in moved.items():
        # Python's loader shares an unlisted variable among all the models that have its name.
        _move(graph, name, new, f"{new}/{prints[name].tobytes().hex()}", refusal)
    _check_restoring(graph, [r.tensor for r in restored.values()], nodes, list(prints.values()))


def read_by_signatures(source: Source, converted: MetaGraphDef) -> dict[str, np.ndarray]:
    """Return the values of the frozen variables that a signature still reads, by their nodes.

    The init op must assign these, since a model that is saved again has only listed variables.
    """
    if not any(is_frozen(node.name) for node in converted.graph_def.node):
        return {}
    nodes = protos.read_nodes(converted.graph_def.node, source.library.functions)
    read = closure(_fetched(converted), lambda name: nodes[name].needs)
    restored = tf1_checkpoint.restored(source, nodes)
    return {name: restored[name].value(source) for name in sorted(filter(is_frozen, read))}


def _fetched(meta_graph: MetaGraphDef) -> list[str]:
    return [ref.node for s in meta_graph.signature_def.values() for ref in base.refs(s.outputs)]


class _Graph:
    def __init__(self, meta_graph: MetaGraphDef) -> None:
        self._added = meta_graph.graph_def.node
        self.nodes = {node.name: node for node in self._added}
        self.names, self.fetched = Names(self.nodes), _fetched(meta_graph)
        self.restore = self.nodes[protos.graph_ref(meta_graph.saver_def.restore_op_name).node]

    def append(self, node: NodeDef) -> None:
        self._added.append(node)

    def add(self, op: str, *inputs: str, **attr: AttrValue) -> str:
        name = self.names.fresh(f"tftrt/unchanged/{op}")
        self.append(NodeDef(name=name, op=op, input=inputs, attr=attr))
        return name

    def constant(self, value: np.ndarray) -> str:
        return self.add("Const", **attrs.of_constant(value))

    def check(self, condition: str, message: str) -> str:
        """Return a control input that fails unless the condition holds."""
        text = self.constant(np.array(message.encode(), object))
        return "^" + self.add("Assert", condition, text, T=attrs.of_types(["string"]))


def _writes(
    source: Source, nodes: Mapping[str, Node], names: Collection[str]
) -> set[tuple[str, int]]:
    """Find the inputs, as a node and a place, through which these variables may be written."""
    fresh, body, args = Names(nodes).fresh, dict(nodes), {}
    for node in nodes.values():
        inputs = list(node.inputs)
        for place, ref in enumerate(node.inputs):
            if ref.node in names:
                arg = Node(fresh(f"{node.name}/{place}"), ARG, outputs=nodes[ref.node].outputs)
                body[arg.name], args[arg.name] = arg, (node.name, place)
                inputs[place] = Ref(arg.name)
        body[node.name] = node.but(inputs=tuple(inputs))
    written = Writes(source.library).written(Function(tuple(args), in_order(body), (), ()))
    return {args[arg] for arg in written}


def _skip_unread(graph: _Graph, assignments: Mapping[str, str]) -> None:
    """Stop restoring the variables from which nothing is computed, so they take no memory."""

    def sources(name: str) -> list[str]:
        return [protos.graph_ref(x).node for x in graph.nodes[name].input if not x.startswith("^")]

    computing = (node.name for node in graph.nodes.values() if node.op not in _BOOKKEEPING)
    read = closure([*graph.fetched, *(x for name in computing for x in sources(name))], sources)
    skipped = {f"^{step}" for name, step in assignments.items() if name not in read}
    for group in (node for node in graph.nodes.values() if node.op == "NoOp"):
        group.input[:] = [name for name in group.input if name not in skipped]


def _move(graph: _Graph, name: str, new: str, shared_name: str, refusal: str) -> None:
    old, variable = graph.nodes[name], NodeDef()
    variable.CopyFrom(old)
    variable.name, variable.attr["shared_name"].s = new, shared_name.encode()
    graph.append(variable)
    is_handle = old.op == "VarHandleOp"
    op = "Identity" if is_handle else "RefIdentity"
    attr = {"T": attrs.of_type("resource") if is_handle else variable.attr["dtype"]}
    old.CopyFrom(NodeDef(name=name, op=op, input=[new, refusal], attr=attr, device=old.device))


def _check_restoring(
    graph: _Graph, tensors: Sequence[Ref], nodes: Mapping[str, Node], prints: Sequence[np.ndarray]
) -> None:
    """Make the restore op fail on a checkpoint whose values have other fingerprints."""
    zero, method = graph.constant(np.array(0, "int32")), np.array(b"farmhash64", object)
    method_name, bytes_type = graph.constant(method), attrs.of_type("uint8")
    found = []
    for ref in tensors:
        dtype = attrs.of_type(nodes[ref.node].outputs[ref.port].dtype)
        row = graph.add("ExpandDims", str(ref), zero, T=dtype)
        found.append(graph.add("Fingerprint", row, method_name, T=dtype))
    stack = graph.add("Pack", *found, N=AttrValue(i=len(found)), T=bytes_type)
    same = graph.add("Equal", stack, graph.constant(np.stack(prints)), T=bytes_type)
    all_same = graph.add("All", same, graph.constant(np.arange(3, dtype="int32")))
    message = f"This checkpoint changes a variable that is compiled into an engine. {_ADVICE}"
    graph.restore.input.append(graph.check(all_same, message))
