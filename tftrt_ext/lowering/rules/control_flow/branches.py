"""Lower an `If` on sizes: take the branch that always holds, or else select between both."""

from __future__ import annotations

from collections.abc import Sequence

from tftrt_ext.core.graph import Ref
from tftrt_ext.graph.function import Function
from tftrt_ext.lowering import dims, walk
from tftrt_ext.lowering.builder import arrays, peephole
from tftrt_ext.lowering.builder.builder import Builder
from tftrt_ext.lowering.builder.onnx_ops import PREDICATES, RESHAPES
from tftrt_ext.lowering.builder.requirements import COMPARISONS, is_proven
from tftrt_ext.lowering.builder.value import INTEGERS, Unsupported, Value
from tftrt_ext.lowering.registry import lowers_inside

_DIFFERS = "its condition differs from one request to the next"
_TOTAL = {
    *(*PREDICATES, *RESHAPES, "Add", "Cast", "Concat", "Expand", "Max", "Min", "Mul", "Neg"),
    *("Range", "Sub", "Tile", "Transpose", "Where"),
}
"""These ops make masks, and have a result for any operands."""


@lowers_inside("StatelessIf")
def branch(
    graph: Builder,
    condition: Value,
    given: Sequence[Value],
    *,
    then_branch: Function,
    else_branch: Function,
) -> list[Value]:
    """See [Branches](#branches)."""
    if condition.rank:
        raise Unsupported(_DIFFERS)
    assert graph.node is not None
    name = graph.node.name
    if (holds := _truth(condition)) is None:
        results = _selected(graph, condition, given, then_branch, else_branch)
    else:
        results = walk.call(graph, then_branch if holds else else_branch, given)
    for port, result in enumerate(results):
        result.add_alias(str(Ref(name, port)))
    return results


def _selected(
    graph: Builder, condition: Value, given: Sequence[Value], *branches: Function
) -> list[Value]:
    """Compute both branches, as for the causal mask that a decoder makes if its length is over 1.

    Either must then take every request. A test of two sizes may be there because one does not.
    """
    sides = [x for x in condition.inputs if x and x.known is not None]
    if len(sides) != 2 or all(x.const is None for x in sides):
        raise Unsupported(_DIFFERS)
    before = set(graph.required)
    pairs = list(zip(*(walk.call(graph, f, given) for f in branches), strict=True))
    made = set(peephole.ancestors([x for pair in pairs for x in pair]))
    made -= set(peephole.ancestors(given))
    if not (
        all(relation == "broadcasts to" for _, relation, _ in graph.required.keys() - before)
        and all(x.op in _TOTAL or x.on_host or not x.op for x in made)
        and all(a is b or _can_select(a, b) for a, b in pairs)
    ):
        raise Unsupported(_DIFFERS)
    for a, b in pairs:
        graph.require_equal(a.shape, b.shape)
    return [a if a is b else arrays.where(condition, a, b) for a, b in pairs]


def _can_select(a: Value, b: Value) -> bool:
    """Say whether two results are no sizes, and have one shape unless a size of 1 is broadcast."""
    if a.on_host or b.on_host or a.rank != b.rank:
        return False
    sizes = [[set(dims.broadcast_from(size)) for size in x.shape] for x in (a, b)]
    return all(p & q for p, q in zip(*sizes, strict=True))


def _truth(value: Value) -> bool | None:
    """Return a condition's value, or None unless it is proved."""
    if value.scalar() is not None:
        return bool(value.scalar())
    operands = [x for x in value.inputs if x is not None]
    if value.op == "Not":
        return None if (inner := _truth(operands[0])) is None else not inner
    if value.op in ("And", "Or"):
        truths, decisive = [_truth(x) for x in operands], value.op == "Or"
        return decisive if decisive in truths else None if None in truths else not decisive
    if (compare := COMPARISONS.get(value.op.replace("OrEqual", "Equal"))) is None:
        return None
    sizes = [x.known.item() for x in operands if x.known is not None and x.dtype in INTEGERS]
    if len(sizes) != 2:
        return None
    left, relation, right = compare(*sizes)
    if is_proven(left, relation, right):
        return True
    is_below = relation == "==" and is_proven(left + 1, "<=", right)
    return False if is_below or is_proven(right + 1, "<=", left) else None
