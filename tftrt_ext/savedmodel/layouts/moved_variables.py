"""Move a TF2 model's compiled-in variables from its checkpoint to its bundle.

They remain variables. Loading assigns them from the bundle, after the checkpoint is restored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph import attrs, constant_ops, op_names, protos
from tftrt_ext.graph.function import ARG, CALLS, Names, Node
from tftrt_ext.graph.function_library import Library
from tftrt_ext.graph.tf_internals import MetaGraphDef
from tftrt_ext.savedmodel.compiled_variables import REGISTERED_NAME
from tftrt_ext.savedmodel.io import from_keras
from tftrt_ext.savedmodel.io.signatures import children
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts import base
from tftrt_ext.savedmodel.layouts.object_layout import HOLDER_CHILD, traces, variable_keys

_SMALLEST_BYTES = 4096
"""The ops that assign a variable take room too."""


def choose(source: Source, converted: MetaGraphDef) -> dict[str, np.ndarray]:
    """Return the variables that may leave the checkpoint, by their keys in it."""
    # The layers that tf-keras rebuilds have variables of their own, which the user may train.
    is_needed_whole = len(source.proto.meta_graphs) > 1 or from_keras.has_metadata(source.folder)
    if is_needed_whole or not converted.object_graph_def.nodes or not source.holds_only_arrays():
        return {}
    nodes, handles = converted.object_graph_def.nodes, _handles(source)
    keys = {index: key for index, key in variable_keys(source).items() if key in handles}
    marked = {index for index in keys if nodes[index].registered_name == REGISTERED_NAME}
    compiled = sorted((marked | (source.compiled_earlier & keys.keys())) - _read_early(source))
    moved = {keys[index]: source.value(keys[index]) for index in compiled}

    # Keras 3 saves each weight a second time, as a variable of the same name that nothing uses.
    functions = source.meta_graph.object_graph_def.concrete_functions.values()
    used = {index for function in functions for index in function.bound_inputs}
    used |= {slot.slot_variable_node_id for saved in nodes for slot in saved.slot_variables}
    by_name = defaultdict(list)
    for index in compiled:
        by_name[nodes[index].variable.name].append(moved[keys[index]])
    for index in (index for index in keys if index not in used):
        if namesakes := by_name.get(nodes[index].variable.name):
            value = source.read(keys[index])
            for other in (other for other in namesakes if _is_same(value, other)):
                moved[keys[index]] = other
    return {key: moved[key] for key in sorted(moved) if moved[key].nbytes >= _SMALLEST_BYTES}


def _is_same(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _read_early(source: Source) -> set[int]:
    """Find what other resources, such as tables, may read before the bundle has loaded."""
    objects, found = source.meta_graph.object_graph_def, set()
    for saved in (saved for saved in objects.nodes if saved.HasField("resource")):
        for name in (n for child in children(saved).values() for n in traces(objects.nodes[child])):
            bound = objects.concrete_functions[name].bound_inputs
            if any(objects.nodes[index].HasField("variable") for index in bound):
                graph = source.library.inlined(name)
                read = graph.read_refs()
                pairs = zip(reversed(bound), reversed(graph.args), strict=False)
                found |= {index for index, arg in pairs if Ref(arg) in read}
    return found


def _handles(source: Source) -> dict[str, str]:
    """Find the main graph's handle for each key that the restore op assigns whole."""
    name = protos.graph_ref(source.meta_graph.saver_def.restore_op_name).node
    restore = next((node for node in source.meta_graph.graph_def.node if node.name == name), None)
    if restore is None or restore.op not in CALLS:
        return {}
    graph, found = source.library.inlined(restore.attr["f"].func.name), {}
    given = dict(zip(graph.args, restore.input, strict=False))
    lists: dict[str, Sequence[bytes]] = {}
    for assign in (node for node in graph if node.op == "AssignVariableOp"):
        handle, value = assign.inputs
        while graph.nodes[value.node].op == "Identity":
            value = graph.nodes[value.node].inputs[0]
        restored = graph.nodes[value.node]
        if restored.op != "RestoreV2" or handle.node not in given or assign.get("validate_shape"):
            continue
        operands = [graph.nodes[ref.node] for ref in restored.inputs[1:]]
        if all(operand.op == "Const" for operand in operands):
            for operand in (operand for operand in operands if operand.name not in lists):
                lists[operand.name] = operand.get("value")
            key, part = (lists[operand.name][value.port] for operand in operands)
            if not part:
                found[key.decode()] = given[handle.node]
    return found


def install(
    source: Source, converted: MetaGraphDef, moved: Mapping[str, np.ndarray], segment_key: str
) -> None:
    """Have both of TensorFlow's loaders assign the variables that this segment holds."""
    handles = _handles(source)
    assign_at_init(converted, [handles[key] for key in moved], moved, segment_key)
    places = {key: index for index, key in variable_keys(source).items()}
    _assign_in_python(converted, [places[key] for key in moved], moved, segment_key)


def assign_at_init(
    converted: MetaGraphDef, handles: Sequence[str], values: Mapping[str, np.ndarray], key: str
) -> None:
    nodes = converted.graph_def.node
    (name,) = base.init_ops(converted)
    init = next(node for node in nodes if node.name == name)
    load = init.input[-1].removeprefix("^")
    targets = [protos.graph_ref(handle) for handle in handles]
    added = _assignments(targets, values, key, load, Names(node.name for node in nodes))
    init.input.extend(f"^{node.name}" for node in added[1:])
    by_reference = {node.name for node in nodes if node.op in ("Variable", "VariableV2")}
    for node in added:
        if node.inputs and node.inputs[0].node in by_reference:
            node = node.but(op="Assign", attr={"T": node.attr["dtype"]})
        protos.write_node(node, nodes.add())


def _assign_in_python(
    converted: MetaGraphDef, places: Sequence[int], moved: Mapping[str, np.ndarray], key: str
) -> None:
    """Assign them in the bundle resource's initializer: Python's loader ignores the init op."""
    objects, library = converted.object_graph_def, Library(converted.graph_def.library)
    holder = objects.nodes[children(objects.nodes[0])[HOLDER_CHILD]]
    saved = objects.nodes[children(holder)["_initialize"]].bare_concrete_function
    old = saved.concrete_function_name
    graph = library.inlined(old)
    (load,), names = graph.effects, Names(graph.nodes)
    args = [Node(names.fresh("variable"), ARG, outputs=(base.HANDLE,)) for _ in places]
    added = _assignments([Ref(arg.name) for arg in args], moved, key, load, names)
    graph = graph.with_nodes([*args, *added]).but(
        args=(*graph.args, *(arg.name for arg in args)),
        effects=(load, *(node.name for node in added[1:])),
    )
    saved.concrete_function_name = new = library.add("tftrt_initialize", graph)
    objects.concrete_functions[new].CopyFrom(objects.concrete_functions[old])
    objects.concrete_functions[new].bound_inputs.extend(places)
    del objects.concrete_functions[old]
    library.remove({old})
    for index in places:
        objects.nodes[index].registered_name = REGISTERED_NAME
        # Whoever saves the resource again must then track all that its initializer assigns.
        holder.children.add(local_name=f"_variable_{index}", node_id=index)


def _assignments(
    handles: Sequence[Ref], moved: Mapping[str, np.ndarray], key: str, load: str, names: Names
) -> list[Node]:
    """Make the op that gives the variables' values, and then an assignment for each."""
    specs = tuple(map(constant_ops.spec_of, moved.values()))
    attr = {
        "segment": attrs.of_str(key),
        "dtypes": attrs.of_types(spec.dtype for spec in specs),
        "shapes": attrs.of_shapes(spec.shape for spec in specs),
    }
    values = Node(names.fresh("tftrt/variables"), op_names.VARIABLES, (), attr, specs, (load,))
    return [values] + [
        Node(
            names.fresh("tftrt/assign"),
            "AssignVariableOp",
            (handle, value),
            {"dtype": attrs.of_type(spec.dtype)},
        )
        for handle, value, spec in zip(handles, values.refs, specs, strict=True)
    ]
