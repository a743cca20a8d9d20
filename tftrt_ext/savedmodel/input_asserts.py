"""Evaluate in NumPy the asserts that compare a signature's inputs, or parts of them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph import attrs
from tftrt_ext.graph.function import ARG, Function, Node
from tftrt_ext.graph.function_library import Library
from tftrt_ext.savedmodel import control_flow

Guard = Callable[[Sequence[Any]], Any]
"""A guard computes a value from the signature's inputs."""

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Identity": lambda x: x,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "Neg": np.negative,
    "Reshape": np.reshape,
    "Shape": lambda x: np.array(x.shape),
    "Transpose": np.transpose,
}
_REDUCTIONS = {"All": np.logical_and, "Any": np.logical_or, "Max": np.maximum, "Min": np.minimum}
OPS = frozenset({*_FUNCTIONS, *_REDUCTIONS, "Pack", "StridedSlice"})


def is_assert(node: Node, library: Library) -> bool:
    """Recognise an assert or the `If` around one, neither of which acts if its input holds."""
    return node.op == "Assert" or control_flow.asserting_branches(node, library) == [False, True]


def compiled(graph: Function, ref: Ref) -> Guard | None:
    """Compile a tensor to a NumPy function, or return None if it takes an op not in `OPS`."""
    node = graph.nodes[ref.node]
    if node.op == ARG:
        place = graph.args.index(node.name)
        return lambda inputs: np.asarray(inputs[place])
    if node.op == "Const":
        value = attrs.plain(node.attr["value"])
        return lambda _: value
    operands = [compiled(graph, source) for source in node.inputs] if node.op in OPS else [None]
    known = [operand for operand in operands if operand is not None]
    if len(known) < len(operands) or graph.spec(node.inputs[0]).dtype == "string":
        return None
    function = _function(node)
    return lambda inputs: function(*[operand(inputs) for operand in known])


def _function(node: Node) -> Callable[..., Any]:
    if node.op == "Pack":
        axis = node.get("axis")
        return lambda *parts: np.stack(parts, axis)
    if node.op == "StridedSlice":
        kinds = "ellipsis", "new_axis", "shrink_axis", "begin", "end"
        return functools.partial(_slice, [node.get(f"{kind}_mask") for kind in kinds])
    if node.op in _REDUCTIONS:
        return functools.partial(_reduce, _REDUCTIONS[node.op], node.get("keep_dims"))
    return _FUNCTIONS[node.op]


def _slice(masks: Sequence[int], array: np.ndarray, *bounds: np.ndarray) -> Any:
    def index(place: int, begin: int, end: int, step: int) -> Any:
        is_rest, is_new, is_one, no_begin, no_end = (mask >> place & 1 for mask in masks)
        if is_rest or is_new or is_one:
            return ... if is_rest else None if is_new else begin
        return slice(None if no_begin else begin, None if no_end else end, step)

    return array[tuple(map(index, itertools.count(), *(x.tolist() for x in bounds)))]


def _reduce(function: Any, keep_dims: bool, array: np.ndarray, axes: np.ndarray) -> Any:
    return function.reduce(array, tuple(axes.ravel().tolist()), keepdims=keep_dims)


def hold(guards: Sequence[Guard], inputs: Sequence[Any]) -> bool:
    """Say whether the guards surely hold. Otherwise TensorFlow decides, with its own error."""
    try:
        return all(guard(inputs) for guard in guards)
    except (IndexError, ValueError):
        return False
