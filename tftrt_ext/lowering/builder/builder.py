"""Hold the graph under construction.

Values are only recorded here. What no output needs is never emitted, so a rule may look through
the ops that made its operands and leave them behind. Equal ops on equal operands are one value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tftrt_ext.core.conditions import Relation, relates
from tftrt_ext.graph.function import Node
from tftrt_ext.lowering import dims
from tftrt_ext.lowering.builder import layout, onnx_ops
from tftrt_ext.lowering.builder.onnx_ops import MAX_HOST_ELEMENTS, MAX_RANK
from tftrt_ext.lowering.builder.requirements import is_proven
from tftrt_ext.lowering.builder.sizes import Sizes, require_on_host
from tftrt_ext.lowering.builder.value import INTEGERS, Unsupported, Value
from tftrt_ext.lowering.dims import Dim, Expr


class Builder:
    """Build a graph for a rule. `op` and `constant` are public; the rest serves our own rules."""

    def __init__(self, *, eight_bits: bool = False) -> None:
        self.eight_bits = eight_bits
        """Whether the user asked for INT8 or FP8."""
        self.shapes = Sizes(self)
        self.node: Node | None = None
        """The TensorFlow node that is being lowered."""
        self.ports_read: Sequence[bool] = ()
        """For each output of that node, whether anything reads it."""
        self.may_overflow = False
        """Whether a function inside that node has integers that may need 64 bits."""
        self.hints: dict[Value, Any] = {}
        """What a value means, where its ops no longer show it."""
        self.exact: set[Value] = set()
        """Values that must stay in FP32, with what leads to them and follows from them."""
        self.required: dict[tuple[Dim, Relation, Dim], str] = {}
        """What must hold of a request's sizes, and the first node that needs it."""
        self._values: dict[Any, Value] = {}

    def op(self, op_type: str, /, *operands: Any, **attrs: Any) -> Value:
        """Add an ONNX op of opset 17 that has one result.

        An operand is a value, None for one that is left out, an array, or a Python number, which
        takes the type of the last operand that is a value.
        """
        typed = [operand.dtype for operand in operands if isinstance(operand, Value)]
        inputs = [self._operand(operand, typed[-1] if typed else None) for operand in operands]
        present = [value for value in inputs if value is not None]
        if op_type in onnx_ops.ELEMENTWISE and len(present) == len(inputs):
            self.require_broadcast(*(value.shape for value in present))
            return layout.elementwise(present, lambda *xs: self._elementwise(op_type, xs, attrs))
        if op_type == "Transpose" and present:
            attrs.setdefault("perm", list(reversed(range(present[0].rank))))
        dtype, shape = onnx_ops.infer(op_type, inputs, attrs)
        return self.add(op_type, inputs, shape, dtype, **attrs)

    def constant(self, contents: Any, dtype: str | None = None) -> Value:
        array = np.asarray(contents, dtype)
        key = None
        if array.size <= MAX_HOST_ELEMENTS:
            key = (array.dtype.name, array.shape, array.tobytes())
            if key in self._values:
                return self._values[key]
        value = Value(self, array.dtype.name, array.shape, const=array, node=self.node)
        if key:
            value.on_host = True
            self._values[key] = value
        return value

    def input(self, name: str, dtype: str, shape: Sequence[int | None]) -> Value:
        value = Value(self, dtype, (), name=name)
        self._set_shape(value, shape)
        value.on_host = dtype in INTEGERS and _is_small(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        shape: Sequence[Dim | None],
        dtype: str | None = None,
        /,
        **attrs: Any,
    ) -> Value:
        """Add an op as it stands. The type is the first input's unless it is given."""
        key = (op_type, tuple(inputs), repr(sorted((k, _plain(v)) for k, v in attrs.items())))
        if key in self._values:
            return self._values[key]
        present = [value for value in inputs if value is not None]
        for index in onnx_ops.SHAPE_OPERANDS.get(op_type, ()):
            if index < len(inputs) and (operand := inputs[index]) is not None:
                require_on_host(operand)
        value = Value(self, dtype or present[0].dtype, (), op_type, tuple(inputs), attrs)
        value.node = self.node
        self._set_shape(value, shape)
        value.on_host = op_type == "Shape" or (
            op_type in onnx_ops.ON_HOST and _is_small(value) and all(x.on_host for x in present)
        )
        self._values[key] = value
        return value

    def add_many(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        kinds: Sequence[tuple[str, Sequence[Dim | None]]],
        /,
        **attrs: Any,
    ) -> list[Value]:
        """Add an op that has a result of each of these types and shapes."""
        (dtype, shape), *others = kinds
        first = self.add(op_type, inputs, shape, dtype, **attrs)
        first.ports = tuple(
            self.add(onnx_ops.PORT, [first], shape, dtype, index=index)
            for index, (dtype, shape) in enumerate(others)
        )
        return [first, *first.ports]

    def require(self, left: Dim, relation: Relation, right: Dim) -> None:
        """Leave to the original ops each request for which this does not hold.

        Call it for what TensorFlow's kernel checks, and for what a rule assumes. That no size is
        negative, and that the operands of `op` broadcast, is required already.
        """
        if not isinstance(left, Expr) and not isinstance(right, Expr):
            if not relates(left, relation, right):
                raise Unsupported(f"its sizes do not fit: it needs {left} {relation} {right}")
        elif not is_proven(left, relation, right):
            origin = f"{self.node.op} {self.node.name}" if self.node else "an input"
            self.required.setdefault((left, relation, right), origin)

    def require_equal(self, *shapes: Sequence[Dim]) -> None:
        for first, *others in zip(*shapes, strict=True):
            for size in others:
                self.require(first, "==", size)

    def require_broadcast(self, *shapes: tuple[Dim, ...]) -> None:
        whole = dims.broadcast(*shapes)
        for shape in shapes:
            for size, target in zip(shape[::-1], whole[::-1], strict=False):
                self.require(size, "broadcasts to", target)

    @contextlib.contextmanager
    def on_behalf_of(self, value: Value) -> Iterator[None]:
        """Credit new ops to the TensorFlow node that made `value`, which they replace."""
        outer, self.node = self.node, value.node
        try:
            yield
        finally:
            self.node = outer

    def _operand(self, operand: Any, dtype: str | None) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        if isinstance(operand, Expr):
            return self.shapes.tensor(operand, dtype or "int64")
        return self.constant(operand, dtype if type(operand) in (bool, int, float) else None)

    def _set_shape(self, value: Value, shape: Sequence[Dim | None]) -> None:
        if len(shape) > MAX_RANK:
            raise Unsupported(f"it needs a tensor of rank {len(shape)}; TensorRT allows {MAX_RANK}")
        unknowns = self.shapes.unknowns
        value.shape = tuple(
            unknowns.atom("size", value, axis, natural=True) if dim is None else dim
            for axis, dim in enumerate(shape)
        )
        for dim in value.shape:
            if isinstance(dim, Expr) and dim not in unknowns.naturals:
                self.require(0, "<=", dim)
                unknowns.naturals.add(dim)

    def _elementwise(self, op: str, inputs: Sequence[Value], attrs: Mapping[str, Any]) -> Value:
        variadic = op in ("Max", "Min") and len(inputs) != 2
        if op in onnx_ops.NUMPY and not variadic and all(x.const is not None for x in inputs):
            with np.errstate(all="ignore"):
                return self.constant(onnx_ops.NUMPY[op](*(x.const for x in inputs)))
        if op in _NEUTRAL and len(inputs) == 2:
            for x, other in (inputs, inputs[::-1]):
                if other.scalar() == _NEUTRAL[op] and other.rank <= x.rank:
                    return x
        if op == "Add" and inputs[0].op == "Sub" and inputs[0].dtype in INTEGERS:
            x, taken = inputs[0].operand(0), inputs[0].operand(1)
            if taken is inputs[1] and not taken.rank:  # As a causal mask with no cache has it.
                return x
        dtype = "bool" if op in onnx_ops.PREDICATES else inputs[op == "Where"].dtype
        if op == "Cast":
            dtype = onnx_ops.type_name(attrs["to"])
        return self.add(op, inputs, dims.broadcast(*(x.shape for x in inputs)), dtype, **attrs)


_NEUTRAL = {"And": True, "Or": False, "Mul": 1}


def _plain(attribute: Any) -> Any:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.tolist()
    return attribute


def _is_small(value: Value) -> bool:
    size = dims.product(value.shape)
    return value.is_static and isinstance(size, int) and size <= MAX_HOST_ELEMENTS
