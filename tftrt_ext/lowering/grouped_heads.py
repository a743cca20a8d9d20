"""Give grouped-query attention one axis of heads, which is the only form that TensorRT fuses.

Gemma and JAX keep the query heads of each key head on a fifth axis, as in "btkgh,bskh->bkgts".
Here the keys and values are repeated instead, as Llama does, and the fifth axis goes.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

from tftrt_ext.lowering.builder import layout, peephole
from tftrt_ext.lowering.builder.onnx_ops import ELEMENTWISE, RESHAPES
from tftrt_ext.lowering.builder.value import Value

_LARGEST_GROUP = 32


def group_label(a: Value, of_a: str, b: Value, of_b: str, out: str) -> str | None:
    """Find the label of an einsum that numbers the heads within a group.

    The operands have no repeated label, and none that is used only once. One query is left as
    it is, since there each key is better read once for its whole group.
    """
    own = [label for label in of_a if label not in of_b]
    shared = [label for label in of_a if label in of_b and label in out]
    if (len(of_a), len(of_b), len(out), len(set(out)), len(own), len(shared)) != (5, 4, 5, 5, 2, 2):
        return None
    if a.const is not None or b.const is not None or not (of_a + of_b).isalpha():
        return None
    size = dict(zip(of_a, a.shape, strict=True))
    for group, rows in (own, own[::-1]):
        pair = shared[1] + group
        is_fixed = isinstance(size[shared[1]], int) and size[group] in range(1, _LARGEST_GROUP + 1)
        if pair in of_a and pair in out and is_fixed and size[rows] != 1:
            return group
    return None


def merged(x: Value, axis: int) -> Value:
    """Merge an axis with the one after it."""
    size = x.shape[axis] * x.shape[axis + 1]
    return layout.reshape(x, (*x.shape[:axis], size, *x.shape[axis + 2 :]))


def repeated(x: Value, axis: int, count: int) -> Value:
    shape = (*x.shape[: axis + 1], count, *x.shape[axis + 1 :])
    return merged(layout.expand(layout.unsqueeze(x, axis + 1), shape), axis)


def merge_around_softmaxes(outputs: Sequence[Value]) -> None:
    """Compute a softmax and its masks in four axes, where the products on both sides have four."""
    values = peephole.ancestors(outputs)
    readers = collections.Counter([*outputs, *(x for v in values for x in set(v.inputs))])
    for value in values:
        if value.op not in RESHAPES or (value.rank, value.operand().rank) != (4, 5):
            continue
        steps = _steps(value.operand(), value.shape, readers)
        if steps and any(step.op == "Softmax" for step in steps):
            result = steps[0].operand()
            for source, step in itertools.pairwise(steps):
                result = _in_four_axes(step, source, result)
            peephole.redefine(value, result)
            value.name = value.name or result.name


def _steps(
    x: Value, shape: tuple[object, ...], readers: collections.Counter[Value | None]
) -> list[Value]:
    """Return the way from a reshape that splits the heads up to this tensor, or none."""
    if readers[x] != 1 or x.rank != 5 or (x.shape[0], *x.shape[3:]) != (shape[0], *shape[2:]):
        return []
    if x.op in RESHAPES:
        return [x] if x.operand().shape == shape else []
    if x.op not in ELEMENTWISE and not (x.op == "Softmax" and x.attrs["axis"] in (-1, 4)):
        return []
    wide = {y for y in x.inputs if y is None or {*y.shape[-4:-2]} - {1}}
    if len(wide) > 1 or None in wide:
        return []
    # With one head, every operand is as wide as the scores.
    ways = (_steps(y, shape, readers) for y in wide or x.inputs if y and y.shape == x.shape)
    return next(([*way, x] for way in ways if way), [])


def _in_four_axes(step: Value, source: Value, scores: Value) -> Value:
    with step.graph.on_behalf_of(step):
        operands = [
            scores if x is source else merged(layout.with_rank(x, 5), 1) if x.rank else x
            for x in step.inputs
            if x
        ]
        attrs = {"axis": 3} if step.op == "Softmax" else step.attrs
        result = step.graph.add(step.op, operands, scores.shape, step.dtype, **attrs)
    result.name, result.metadata = step.name, step.metadata
    return result
