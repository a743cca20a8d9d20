"""Keep XLA for the single ops that need it, since a converted function as a whole loses it.

A `jit_compile=True` function can hold ops that TensorFlow's own CPU kernels refuse. Keras relies on
that for grouped convolutions. Inlining marks such ops, so that they can still join a segment.
Wherever one is written out as an original op, it gets a compiled function of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tftrt_ext.savedmodel import attrs
from tftrt_ext.savedmodel.flat import ARG, Flat, Op, call, function_of
from tftrt_ext.savedmodel.tf_internals import registered_kernels

MUST_COMPILE = "_XlaMustCompile"
_MARK = "_tftrt_was_compiled"
_TAKE_ANY_LAYOUT = ("BiasAdd", "FusedBatchNorm")


def needs_xla(flat: Flat) -> bool:
    """Whether the function has ops that only XLA can run."""
    return any(op.op.startswith("Xla") and op.op != "XlaCallModule" for op in flat.ops.values())


def is_compiled(attr: attrs.Attrs) -> bool:
    """Whether a function, a call, or a loop or branch with these attributes ran under XLA."""
    return _MARK in attr or (MUST_COMPILE in attr and attr[MUST_COMPILE].b)


def marked(flat: Flat) -> Flat:
    """For a function that ran under XLA. Loops and branches carry the mark on to their bodies."""
    changed = {
        name: op.but(attr={**op.attr, _MARK: attrs.of_bool(True)})
        for name, op in flat.ops.items()
        if any(attrs.functions_in(op.attr)) or (op.is_pure and _cpu_may_refuse(op, flat))
    }
    return flat.but(ops={**flat.ops, **changed})


def without_marks(flat: Flat, add: Callable[[str, Flat], str]) -> Flat:
    """Each marked op becomes a call. `add` stores the function, and returns its name."""
    ops = dict(flat.ops)
    for name, op in flat.ops.items():
        if _MARK not in op.attr:
            continue
        ops[name] = op = op.but(attr={k: v for k, v in op.attr.items() if k != _MARK})
        if op.is_pure:
            args = [Op(f"x{i}", ARG, outputs=(flat.spec(ref),)) for i, ref in enumerate(op.inputs)]
            alone = Op("op", op.op, tuple(arg.refs[0] for arg in args), op.attr, op.outputs)
            settings = dict.fromkeys((MUST_COMPILE, "_noinline"), attrs.of_bool(True))
            function = function_of(args, [alone], alone.refs).but(attr=settings)
            given = {arg.refs[0]: arg.outputs[0] for arg in args}
            new = call(name, add("tftrt_compiled", function), given, op.outputs)
            attr = {**new.attr, MUST_COMPILE: attrs.of_bool(True)}
            ops[name] = op.but(op=new.op, attr=attr)
    return flat.but(ops=ops)


def _cpu_may_refuse(op: Op, flat: Flat) -> bool:
    """oneDNN takes some of these, but TensorFlow uses it only on some processors."""
    attr = attrs.with_defaults(op.op, op.attr)
    layout = attrs.plain(attr["data_format"]) if "data_format" in attr else ""
    return (
        (layout.startswith("NC") and not op.op.startswith(_TAKE_ANY_LAYOUT))
        or ("dilations" in attr and op.op != "Conv2D" and set(attrs.plain(attr["dilations"])) > {1})
        or _may_be_grouped(op, flat)
        or not _has_cpu_kernel(op.op, attr)
    )


def _may_be_grouped(op: Op, flat: Flat) -> bool:
    """A plain grouped `Conv2D` runs, but not the op that Grappler makes of it and its bias."""
    if op.op in ("Conv2D", "Conv3D"):
        wide = flat.spec(op.inputs[0]).shape
    elif op.op in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):
        wide = op.outputs[0].shape
    else:
        return False
    kernel = flat.spec(op.inputs[1]).shape
    return not wide or not kernel or wide[-1] is None or wide[-1] != kernel[-2]


def _has_cpu_kernel(op: str, attr: attrs.Attrs) -> bool:
    def allows(constraint: Any) -> bool:
        value = attr[constraint.name]
        types = [value.type] if value.HasField("type") else value.list.type
        return set(types) <= set(constraint.allowed_values.list.type)

    return any(all(map(allows, kernel.constraint)) for kernel in _cpu_kernels(op))


@functools.cache
def _cpu_kernels(op: str) -> Sequence[Any]:
    kernels = registered_kernels(op).kernel
    return [k for k in kernels if k.device_type in ("CPU", "DEFAULT") and not k.label]
