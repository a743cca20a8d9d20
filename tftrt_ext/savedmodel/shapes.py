"""TensorFlow's shape inference, run again on an inlined function.

The stored shapes were inferred for each function alone, and some models store none.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from tftrt_ext.graph import Ref, TensorSpec
from tftrt_ext.savedmodel import attrs, protos
from tftrt_ext.savedmodel.flat import Flat, Op
from tftrt_ext.savedmodel.tf_internals import GraphDef

_LARGEST_SHAPE_CONSTANT = 256
_OPAQUE = ("resource", "variant")


def infer(flat: Flat, constants: Mapping[Ref, np.ndarray], skip: set[str]) -> Flat:
    """The same function with the fullest shapes. The nodes in `skip` keep the ones they have."""
    proto = GraphDef()
    stand_ins: dict[Ref, Ref] = {}
    for index, op in enumerate(flat.ops.values()):
        tensors = (*op.inputs, *op.refs)
        if op.op == "ResourceGather" and op.inputs[0] in constants:
            op = as_plain_gather(op, flat.spec(op.inputs[1]), Ref(f"axis{index}"))
            protos.write_node(
                constant(f"axis{index}", np.int32(op.get("batch_dims"))), proto.node.add()
            )
            stand_ins[op.inputs[2]] = op.inputs[2]
        elif (
            op.name in skip
            or not op.is_pure
            or any(ref in constants for ref in op.refs)
            or any(flat.spec(ref).dtype in _OPAQUE for ref in tensors)
        ):
            for ref in op.refs:
                stand_ins[ref] = Ref(f"n{index}_{ref.port}")
                source = _source(stand_ins[ref].node, flat.spec(ref), constants.get(ref))
                protos.write_node(source, proto.node.add())
            continue
        stand_ins |= {ref: Ref(f"n{index}", ref.port) for ref in op.refs}
        inputs = tuple(stand_ins[ref] for ref in op.inputs)
        node = op.but(name=f"n{index}", inputs=inputs, after=(), device="", type_info=None)
        protos.write_node(node, proto.node.add())

    proto.versions.producer = tf.version.GRAPH_DEF_VERSION
    graph = tf.Graph()
    try:
        with graph.as_default():
            tf.graph_util.import_graph_def(proto, name="")
    except ValueError:  # The shapes disagree, which TensorFlow reports when the model runs.
        return flat

    def inferred(ref: Ref) -> TensorSpec:
        spec, shape = flat.spec(ref), graph.get_tensor_by_name(str(stand_ins[ref])).shape
        if spec.dtype in _OPAQUE or shape.rank is None:
            return spec
        return TensorSpec(spec.dtype, tuple(shape))

    ops = {name: op.but(outputs=tuple(map(inferred, op.refs))) for name, op in flat.ops.items()}
    return flat.but(ops=ops)


def _source(name: str, spec: TensorSpec, value: np.ndarray | None) -> Op:
    if value is not None:
        if value.size <= _LARGEST_SHAPE_CONSTANT:
            return constant(name, value)
        spec = TensorSpec(tf.as_dtype(value.dtype).name, value.shape)
    attr = {"dtype": attrs.of_type(spec.dtype), "shape": attrs.of_shape(spec.shape)}
    return Op(name, "Placeholder", attr=attr)


def constant(name: str, value: np.ndarray | np.generic) -> Op:
    spec = TensorSpec(tf.as_dtype(value.dtype).name, value.shape)
    return Op(name, "Const", attr=attrs.of_constant(np.asarray(value)), outputs=(spec,))


def as_plain_gather(op: Op, indices: TensorSpec, axis: Ref) -> Op:
    """A `ResourceGather` whose first input is now the variable's value."""
    attr = {
        "Tparams": op.attr["dtype"],
        "Tindices": attrs.of_type(indices.dtype),
        "Taxis": attrs.of_type("int32"),
        "batch_dims": attrs.with_defaults(op.op, op.attr)["batch_dims"],
    }
    return op.but(op="GatherV2", inputs=(*op.inputs, axis), attr=attr)
