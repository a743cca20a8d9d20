"""Lower MatMul and Einsum."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tftrt_ext.lowering import dims, grouped_heads
from tftrt_ext.lowering.builder import arrays, layout
from tftrt_ext.lowering.builder.builder import Builder
from tftrt_ext.lowering.builder.value import (
    FLOATS,
    Unsupported,
    Value,
    constant_of,
    ints_of,
    static,
)
from tftrt_ext.lowering.registry import lowers

_LARGEST_DENSE = 2**24


def _flipped(x: Value, flip: bool) -> Value:
    return layout.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if flip else x


def _product(a: Value, b: Value) -> Value:
    a.graph.require(a.shape[-1], "==", b.shape[-2])
    a.graph.require_broadcast(a.shape[:-2], b.shape[:-2])
    return arrays.matmul(a, b)


@lowers("MatMul", dtypes=FLOATS)
def matmul(graph: Builder, a: Value, b: Value, *, transpose_a: bool, transpose_b: bool) -> Value:
    """The reshapes that `tf.tensordot` puts around it are dropped."""
    return _product(_flipped(a, transpose_a), _flipped(b, transpose_b))


@lowers("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", dtypes=FLOATS)
def batch_matmul(
    graph: Builder, a: Value, b: Value, *, adj_x: bool, adj_y: bool, Tout: str | None = None
) -> Value:
    dtype = Tout or a.dtype
    if dtype not in FLOATS:
        raise Unsupported(f"TensorRT has no matrix product in {dtype}")
    a, b = arrays.cast(a, dtype), arrays.cast(b, dtype)
    if graph.node and graph.node.op == "BatchMatMul":  # Its successors broadcast.
        graph.require_equal(a.shape[:-2], b.shape[:-2])
    return _product(_flipped(a, adj_x), _flipped(b, adj_y))


@lowers("SparseTensorDenseMatMul", dtypes=FLOATS, typed_operand=1)
def sparse_matmul(
    graph: Builder,
    indices: Value,
    values: Value,
    shape: Value,
    b: Value,
    *,
    adjoint_a: bool,
    adjoint_b: bool,
) -> Value:
    """The sparse matrix must be constant, of at most 2^24 elements. It is made dense, so an
    infinity or NaN in the other one spreads to its whole column."""
    places, sizes = constant_of(indices, "the sparse matrix"), ints_of(shape, "its shape")
    if np.prod(sizes) > _LARGEST_DENSE or ((places < 0) | (places >= sizes)).any():
        raise Unsupported("the sparse matrix has over 2^24 elements, or an index out of range")
    dense = np.zeros(sizes, b.dtype)
    np.add.at(dense, tuple(places.T), constant_of(values, "the sparse matrix"))
    return _product(_flipped(graph.constant(dense), adjoint_a), _flipped(b, adjoint_b))


def _labels(term: str, rank: int) -> str:
    """Spell an ellipsis out in digits, which count from the right as broadcasting does."""
    return term.replace("...", "76543210"[8 - (rank - len(term.replace("...", ""))) :])


def _arrange(x: Value, labels: str, order: str) -> Value:
    return layout.transpose(x, [labels.index(label) for label in order])


def _keep(x: Value, labels: str, needed: str) -> tuple[Value, str]:
    """Take the diagonal of each repeated label, and sum over those that are not needed."""
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first, last = labels.index(label), labels.rindex(label)
            index = arrays.iota(x, x.shape[first])
            on = arrays.equal(*(arrays.along(index, axis, x.rank) for axis in (first, last)))
            x = arrays.reduce("ReduceSum", arrays.where(on, x, 0), [last])
            labels = labels[:last] + labels[last + 1 :]
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return arrays.reduce("ReduceSum", x, axes), _among(labels, needed)


def _among(labels: str, others: str, *, absent: str = "") -> str:
    return "".join(label for label in labels if label in others and label not in absent)


@lowers("Einsum", dtypes=FLOATS)
def einsum(graph: Builder, operands: Sequence[Value], *, equation: str) -> Value:
    """Becomes `MatMul`, so that attention is the MatMul, Softmax, MatMul that TensorRT fuses."""
    left, out = equation.replace(" ", "").split("->")
    terms = [_labels(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
    out = out.replace("...", _among("76543210", "".join(terms)))
    sizes: dict[str, dims.Dim] = {}
    for label, size in zip("".join(terms), (n for x in operands for n in x.shape), strict=True):
        if not label.isdigit():  # Only an ellipsis broadcasts.
            graph.require(sizes.setdefault(label, size), "==", size)
    if len(operands) == 1:
        return _arrange(*_keep(operands[0], terms[0], out), out)
    a, of_a = _keep(operands[0], terms[0], out + terms[1])
    b, of_b = _keep(operands[1], terms[1], out + terms[0])
    for sides in ((a, of_a, b, of_b), (b, of_b, a, of_a)):
        if group := grouped_heads.group_label(*sides, out):
            return _contract_groups(*sides, out, group)
    return _contract(a, of_a, b, of_b, out)


def _contract_groups(a: Value, of_a: str, b: Value, of_b: str, out: str, group: str) -> Value:
    axis, place = of_a.index(group) - 1, out.index(group) - 1
    heads, count = a.shape[axis], static(a.shape[axis + 1], "a group's size")
    a, b = grouped_heads.merged(a, axis), grouped_heads.repeated(b, of_b.index(of_a[axis]), count)
    y = _contract(a, of_a.replace(group, ""), b, of_b, out.replace(group, ""))
    return layout.reshape(y, (*y.shape[:place], heads, count, *y.shape[place + 1 :]))


def _contract(a: Value, of_a: str, b: Value, of_b: str, out: str) -> Value:
    rows, columns = _among(out, of_a, absent=of_b), _among(out, of_b, absent=of_a)
    # Weights go on the right. Otherwise the order is the one that needs no transpose afterwards.
    fixed = [x.const is not None or layout.is_quantized_weight(x) for x in (a, b)]
    backward = bool(rows and columns) and out.index(rows[0]) > out.index(columns[0])
    if fixed[0] or (backward and not fixed[1]):
        a, of_a, rows, b, of_b, columns = b, of_b, columns, a, of_a, rows
    batch, inner = _among(out, _among(of_a, of_b)), _among(of_a, of_b, absent=out)
    a, b = _arrange(a, of_a, batch + rows + inner), _arrange(b, of_b, batch + inner + columns)
    start = len(batch)
    row_sizes, column_sizes = a.shape[start : start + len(rows)], b.shape[start + len(inner) :]
    b_depth = dims.product(b.shape[start : start + len(inner)])
    a_depth = b_depth if isinstance(b_depth, int) else dims.product(a.shape[start + len(rows) :])
    kept = row_sizes if rows and not batch else [dims.product(row_sizes)]
    y = _product(
        layout.reshape(a, [*a.shape[:start], *kept, a_depth]),
        layout.reshape(b, [*b.shape[:start], b_depth, dims.product(column_sizes)]),
    )
    y = layout.reshape(y, [*y.shape[:start], *row_sizes, *column_sizes])
    return _arrange(y, batch + rows + columns, out)
