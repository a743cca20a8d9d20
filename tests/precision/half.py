"""Run a converted model with its forms in true half precision, as a GPU would."""

import contextlib

import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_19

from tests import support
from tftrt_ext import runtime
from tftrt_ext.core.segments import feed
from tftrt_ext.tools.rebuilding import stored_bundles


class TRT_QuantizedAttention(OpRun):
    """Attention whose weights are rounded to 8 bits, as TensorRT's headers describe it."""

    op_domain = "trt"

    def _run(self, q, k, v, mask, step, *, scale, is_causal, normalization_quantize_to_type):
        k, v = (np.repeat(np.float32(x), q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = np.float32(q) @ k.swapaxes(2, 3) * scale + (0 if mask is None else mask)
        if is_causal:
            scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
        powers = np.exp(scores - scores.max(3, keepdims=True))
        steps = powers / powers.sum(3, keepdims=True) / np.float32(step)
        dtype = ir.DataType(normalization_quantize_to_type)
        steps = np.rint(steps) if dtype.is_integer() else np.float32(steps.astype(dtype.numpy()))
        return ((steps * np.float32(step) @ v).astype(q.dtype),)


class DequantizeLinear(DequantizeLinear_19):
    """The evaluator has none for earlier opsets."""

    op_domain = ""

    def _run(self, *inputs, axis, **later_attributes):
        return super()._run(*inputs, axis=axis)


def checked(model):
    """The model's proto, once ONNX's checker has passed it. That knows no hint for TensorRT."""
    proto = ir.to_proto(model)
    graphs = [proto.graph]
    for node in (node for graph in graphs for node in graph.node):
        graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
        for hint in [a for a in node.attribute if a.name == "TRT_decomposable"]:
            node.attribute.remove(hint)
    onnx.checker.check_model(proto, full_check=True)
    return proto


def evaluator(model):
    ops = [TRT_QuantizedAttention, *[DequantizeLinear] * (model.opset_imports[""] < 19)]
    return ReferenceEvaluator(checked(model), new_ops=ops)


def call(folder, batch, variant="strong"):
    """ONNX's reference evaluator answers for each engine node. It rounds every half tensor."""
    model, answered = tf.saved_model.load(str(folder)), []
    with contextlib.ExitStack() as stack:
        for stored in stored_bundles(folder):
            for segment in stored.segments:

                def answer(inputs, segment=segment):
                    graph = segment.variants.get(variant, segment.variants["strong"]).model
                    answered.append(segment.name)
                    with np.errstate(all="ignore"):
                        return evaluator(graph).run(None, feed(segment, inputs))

                stack.enter_context(runtime.intercept(stored.keys[segment.name], answer))
        outputs = support.call(model, batch)
    assert answered
    return outputs


def heavy_types(variant):
    """The types that its products and softmaxes compute in."""
    heavy = ("Attention", "Conv", "MatMul", "Softmax")
    return {node.outputs[0].dtype for node in variant.model.graph if node.op_type in heavy}
