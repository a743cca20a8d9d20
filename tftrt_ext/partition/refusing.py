"""Why nodes stay in TensorFlow with no rule at fault: the user's wish, or an op inside a call."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

from tftrt_ext.core.graph import Node
from tftrt_ext.savedmodel import attrs, xla
from tftrt_ext.savedmodel.flat import CALLS, Flat, Op
from tftrt_ext.savedmodel.inline import has_tf1_control_flow
from tftrt_ext.savedmodel.library import Library

KEPT = "keep_in_tensorflow names it"


def is_named(node: Node, patterns: Iterable[str]) -> bool:
    return any(
        label == pattern or fnmatch.fnmatchcase(label, pattern)
        for pattern in patterns
        for label in (node.name, node.op)
    )


def blocker(op: Op, library: Library) -> tuple[str, str] | None:
    """The op type that keeps a call, a loop or a branch closed to the converter, and the reason."""
    for name in attrs.functions_in(op.attr):
        for inner in library.inlined(name).ops.values() if name in library.functions else ():
            alone = Flat((), {inner.name: inner}, ())
            if xla.needs_xla(alone):
                return inner.op, "only XLA runs it, so the function that holds it is left whole"
            if op.op in CALLS and has_tf1_control_flow(alone):
                return (
                    inner.op,
                    "it is TF1's control flow, so the function that holds it is left whole",
                )
    return None


def blocked(flat: Flat, names: Iterable[str], library: Library) -> dict[str, tuple[str, str]]:
    return {name: found for name in names if (found := blocker(flat.ops[name], library))}
