"""Read a serialized StableHLO module into values, with the MLIR bindings that JAX brings."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tftrt_ext.savedmodel.stablehlo import patterns
from tftrt_ext.savedmodel.stablehlo.operations import Operations
from tftrt_ext.savedmodel.stablehlo.values import Block, Builder, Dim, Unraisable, Value

_TYPES = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
_FORWARDS = ("optimization_barrier", "sharding_constraint", "reshard", "Sharding")
_STRUCTURES = {
    "#stablehlo.conv": "ConvDimensionNumbers",
    "#stablehlo.gather": "GatherDimensionNumbers",
    "#stablehlo.dot<": "DotDimensionNumbers",
}
_ARG_EXTREME = ["compare", "compare", "or", "compare", "compare", "and", "or", "select", "select"]
"""The body with which JAX finds the first largest or smallest element and its index."""

Scope = dict[Any, Value]
Type = tuple[str, list[int | None]]


def read(serialized: bytes, platform: int | None) -> tuple[Block, list[Value]]:
    """Return the main function and its asserts. A module for several platforms takes an index."""
    with mlir.make_ir_context() as context:
        try:
            module = stablehlo.deserialize_portable_artifact(context, serialized)
            reader = _Reader(module)
            main = reader.functions["main"].regions[0]
        except (KeyError, RuntimeError, ValueError):
            raise Unraisable("a form that the installed JAX cannot read") from None
        args = [reader.builder.parameter(*_type(arg)) for arg in main.blocks[0].arguments]
        first = [] if platform is None else [reader.builder.constant(platform, args.pop(0).dtype)]
        return Block(tuple(args), tuple(reader.run(main, [*first, *args], {}))), reader.asserts


def _type(value: Any) -> Type:
    found = re.fullmatch(r"tensor<((?:[?\d]+x)*)(b?f|u?i)(1|8|16|32|64)>", str(value.type))
    if not found:
        raise Unraisable(f"the type {value.type}")
    dtype = "bool" if found[3] == "1" else _TYPES[found[2]] + found[3]
    return dtype, [None if size == "?" else int(size) for size in found[1].split("x")[:-1]]


def _plain(attribute: Any) -> Any:
    held: Any = attribute
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return np.array(list(held)).reshape(held.type.shape).tolist()
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return list(map(_plain, attribute))
    if isinstance(attribute, ir.DictAttr):
        return {named.name: _plain(named.attr) for named in held}
    for prefix, name in _STRUCTURES.items():
        if str(attribute).startswith(prefix):
            structure = getattr(stablehlo, name)
            fields = (k for k, v in vars(structure).items() if isinstance(v, property))
            return {key: getattr(structure(attribute), key) for key in fields}
    return attribute.value if hasattr(attribute, "value") else str(attribute)


class _Reader:
    def __init__(self, module: Any) -> None:
        found = (op for op in module.body.operations if op.operation.name == "func.func")
        self.functions = {op.attributes["sym_name"].value: op for op in found}
        self.builder = Builder(patterns.recognise)
        self._operations = Operations(self.builder)
        self.asserts: list[Value] = []
        self._captured: list[list[Value]] = []
        """For each open loop or branch, the values from outside it."""

    def run(self, region: Any, args: Sequence[Value], outer: Scope) -> list[Value]:
        (block,) = region.blocks
        scope = outer | dict(zip(block.arguments, args, strict=True))
        *body, end = (op.operation for op in block.operations)
        for op in (*body, end):
            for captured in self._captured[-1:]:
                captured += [outer[x] for x in op.operands if x in outer]
            operands = [scope[x] for x in op.operands]
            if op is not end:
                named = re.match(r'loc\("(?:jit\([^)]*\)/)*([^"]*)"', str(op.location))
                self.builder.label = named[1] if named else ""
                scope |= dict(zip(op.results, self._results(op, operands, scope), strict=True))
        return operands

    def _results(self, op: Any, operands: list[Value], scope: Scope) -> list[Value]:
        builder, kind = self.builder, op.name.partition(".")[2]
        types = [_type(result) for result in op.results]
        if kind == "constant":
            return [self._constant(op.attributes["value"], *types[0])]
        # By index, since iteration gives names in some versions of JAX and pairs in others.
        pairs = (op.attributes[index] for index in range(len(op.attributes)))
        attrs = {pair.name: _plain(pair.attr) for pair in pairs}
        if kind in ("custom_call", "composite"):
            kind = (attrs.get("call_target_name") or attrs["name"]).rpartition(".")[2]
            attrs |= attrs.get("composite_attributes") or attrs.get("mhlo.attributes") or {}
        if kind in _FORWARDS:
            return operands
        if kind == "shape_assertion":
            if operands[0].number is not True:
                message = attrs["error_message"]
                self.asserts.append(builder.add("assert", operands, "bool", (), message=message))
            return []
        if kind in ("while", "case", "if"):
            return self._control_flow(op, kind, operands, types, scope)
        if kind in ("top_k", "topk", "dynamic_top_k"):
            count = operands[1] if kind == "dynamic_top_k" else types[0][1][-1]
            return self._several("top_k", [operands[0], count], types)  # type: ignore[list-item]
        if kind == "reduce" and len(types) == 2 and (end := _extreme(op, operands, attrs)):
            x, (axis,) = operands[0], attrs["dimensions"]
            index = builder.add(f"arg_{end}", [x], *types[1], axis=axis)
            return [builder.reduce(end, x, [axis]), index]
        if kind in ("reduce", "reduce_window", "dynamic_reduce_window") and len(types) == 1:
            called = [self.functions[name] for name in attrs.get("called_computations", ())]
            attrs["joins"] = _joining_op((called or [op])[0].regions[0])
        if len(types) == 1 and (value := self._operations.value(kind, operands, *types[0], attrs)):
            return [value]
        if callee := attrs.get("callee") or attrs.get("decomposition"):
            return self.run(self.functions[callee].regions[0], operands, {})
        if attrs.get("has_side_effect") or not types:
            raise Unraisable(f"the op {kind}")
        # It is refused only if a result needs it.
        return self._several("unknown", operands, types, name=kind)

    def _constant(self, dense: Any, dtype: str, shape: Any) -> Value:
        if dense.is_splat:
            return self.builder.broadcast(
                self.builder.constant(dense.get_splat_value().value, dtype), shape
            )
        has_buffer = dtype not in ("bfloat16", "bool")
        array = np.array(dense if has_buffer else list(dense))
        return self.builder.constant(array.reshape(shape), dtype)

    def _several(
        self, kind: str, operands: Sequence[Dim], types: Sequence[Any], **attrs: Any
    ) -> list[Value]:
        whole = self.builder.add(kind, operands, "", (), **attrs)
        return [self.builder.add("result", [whole], *t, index=i) for i, t in enumerate(types)]

    def _control_flow(
        self, op: Any, kind: str, operands: list[Value], types: list[Type], scope: Scope
    ) -> list[Value]:
        regions, given = list(op.regions), operands if kind == "while" else []
        if kind != "while" and (index := operands[0].number) is not None:
            index = int(not index) if kind == "if" else index
            return self.run(regions[index if 0 <= index < len(regions) else -1], [], scope)
        self._captured.append([])
        blocks, asserts = [], len(self.asserts)
        for region in regions:
            args = [self.builder.parameter(x.dtype, x.shape) for x in given]
            blocks.append(Block(tuple(args), tuple(self.run(region, args, scope))))
        if len(self.asserts) > asserts:
            raise Unraisable("an assert inside a loop or a branch")
        # As operands, the values from outside are computed there, and not in each step.
        captured = list(dict.fromkeys(self._captured.pop()))
        shapes = [(x.dtype, x.shape) for x in given] or types
        return self._several(kind, operands + captured, shapes, blocks=blocks)


def _joining_op(region: Any) -> str | None:
    """Return the op with which a reduction joins two elements, if that is all that it does."""
    (block,) = region.blocks
    op, *rest = (op.operation for op in block.operations)
    if len(rest) != 1 or set(op.operands) != set(block.arguments):
        return None
    kind = op.name.partition(".")[2]
    kinds = (
        ("and", "or")
        if _type(op.results[0])[0] == "bool"
        else ("add", "multiply", "maximum", "minimum")
    )
    return kind if kind in kinds else None


def _extreme(op: Any, operands: list[Value], attrs: dict[str, Any]) -> str | None:
    """Say whether a reduction of a tensor and its indices finds the maximum or the minimum."""
    *body, _ = (inner.operation for inner in op.regions[0].blocks[0].operations)
    index, along = operands[1], [0]
    while index.kind in ("broadcast", "view"):
        along, index = [a for a, dim in enumerate(index.shape) if dim != 1], index.operands[0]
    if [inner.name.partition(".")[2] for inner in body] != _ARG_EXTREME or index.kind != "iota":
        return None
    direction = str(body[0].attributes["comparison_direction"])
    return ("maximum" if "GT" in direction else "minimum") if along == attrs["dimensions"] else None
