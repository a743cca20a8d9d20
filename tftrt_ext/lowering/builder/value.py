"""Define a tensor of the graph under construction, and the way for a rule to decline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from tftrt_ext.core.conditions import Relation
from tftrt_ext.core.graph import OTHER_NAMES, Shape
from tftrt_ext.graph.function import Node
from tftrt_ext.lowering.dims import Dim

FLOATS = ("float16", "float32")
INTEGERS = ("int32", "int64")
NUMBERS = FLOATS + INTEGERS
ORDERED = (*NUMBERS, "uint8")
ANY = (*ORDERED, "bool")

INT32_MAX = 2**31 - 1


class Unsupported(Exception):
    """A rule declines its node. The message is the reason that the user's report shows."""


class ValueGraph(Protocol):
    """A value reaches its graph through these members of `Builder`, which describes them."""

    eight_bits: bool
    may_overflow: bool
    node: Node | None
    hints: dict[Value, Any]
    shapes: Any

    def op(self, op_type: str, /, *operands: Any, **attrs: Any) -> Value: ...
    def constant(self, contents: Any, dtype: str | None = None) -> Value: ...
    def add(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        shape: Sequence[Dim | None],
        dtype: str | None = None,
        /,
        **attrs: Any,
    ) -> Value: ...
    def add_many(
        self,
        op_type: str,
        inputs: Sequence[Value | None],
        kinds: Sequence[tuple[str, Sequence[Dim | None]]],
        /,
        **attrs: Any,
    ) -> list[Value]: ...
    def require(self, left: Dim, relation: Relation, right: Dim) -> None: ...
    def require_equal(self, *shapes: Sequence[Dim]) -> None: ...
    def require_broadcast(self, *shapes: tuple[Dim, ...]) -> None: ...
    def on_behalf_of(self, value: Value) -> AbstractContextManager[None]: ...


@dataclass(eq=False, repr=False)
class Value:
    """Stand for a tensor and the ONNX op that makes it. Arithmetic adds ops to its graph."""

    graph: ValueGraph
    dtype: str
    shape: tuple[Dim, ...]
    """It has an int for each static dimension, and an expression for each dynamic one."""
    op: str = ""
    """It is empty for inputs and constants."""
    inputs: tuple[Value | None, ...] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    const: np.ndarray | None = None
    """The contents, if they are known at conversion."""
    items: np.ndarray | None = None
    """The contents as expressions, if they follow from shapes."""
    interval: tuple[float, float] | None = None
    """Integers lie within these bounds, if the inputs fit in 32 bits."""
    on_host: bool = False
    """TensorRT can compute it before the engine runs, so it may decide a shape."""
    node: Node | None = None
    name: str | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    float32_only: bool = False
    """It computes an index, which less precision would move."""
    ports: tuple[Value, ...] = ()
    """The further results of its op."""

    __array_ufunc__ = None  # `array * value` comes to __rmul__.

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static_shape(self) -> Shape:
        return tuple(dim if isinstance(dim, int) else None for dim in self.shape)

    @property
    def is_static(self) -> bool:
        return None not in self.static_shape

    @property
    def known(self) -> np.ndarray | None:
        """Return the contents, as numbers or as expressions."""
        return self.items if self.const is None else self.const

    def operand(self, index: int = 0) -> Value:
        value = self.inputs[index]
        assert value is not None
        return value

    def scalar(self) -> Any:
        """Return the number, if this is a constant of one element, and otherwise None."""
        return self.const.item() if self.const is not None and self.const.size == 1 else None

    def add_alias(self, name: str) -> None:
        """Note another of TensorFlow's names for it, by which a calibration cache may know it."""
        self.metadata[OTHER_NAMES] = " ".join([*self.metadata.get(OTHER_NAMES, "").split(), name])

    def __repr__(self) -> str:
        return f"<{self.op or 'Value'} {self.dtype}{list(self.shape)}>"

    def __add__(self, other: Any) -> Value:
        return self.graph.op("Add", self, other)

    def __radd__(self, other: Any) -> Value:
        return self.graph.op("Add", self, other)

    def __sub__(self, other: Any) -> Value:
        return self.graph.op("Sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return self.graph.op("Sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return self.graph.op("Mul", self, other)

    def __rmul__(self, other: Any) -> Value:
        return self.graph.op("Mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return self.graph.op("Div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.graph.op("Div", other, self)

    def __neg__(self) -> Value:
        return self.graph.op("Neg", self) if self.dtype in FLOATS else 0 - self

    def __abs__(self) -> Value:
        return self.graph.op("Abs", self)

    def __lt__(self, other: Any) -> Value:
        return self.graph.op("Less", self, other)

    def __gt__(self, other: Any) -> Value:
        return self.graph.op("Greater", self, other)

    def __and__(self, other: Any) -> Value:
        return self.graph.op("And", self, other)

    def __or__(self, other: Any) -> Value:
        return self.graph.op("Or", self, other)

    def __xor__(self, other: Any) -> Value:
        return self.graph.op("Xor", self, other)

    def __invert__(self) -> Value:
        return self.graph.op("Not", self)


def constant_of(value: Value, what: str) -> np.ndarray:
    if value.const is None:
        raise Unsupported(f"{what} must be constant")
    return value.const


def ints_of(value: Value, what: str) -> list[int]:
    return [int(item) for item in constant_of(value, what).ravel()]


def static(dim: Dim, what: str) -> int:
    if not isinstance(dim, int):
        raise Unsupported(f"{what} must be known at conversion")
    return dim


def axis_of(axis: Value | int, rank: int) -> int:
    """Return a constant axis, counted from the front."""
    index = ints_of(axis, "the axis")[0] if isinstance(axis, Value) else axis
    if not -rank <= index < rank:
        raise Unsupported(f"axis {index} is out of range for rank {rank}")
    return index % rank
