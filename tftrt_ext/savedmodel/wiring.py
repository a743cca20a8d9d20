"""Recognise a converted signature that is nothing but engine nodes, so that they can run alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tftrt_ext.core.graph import Ref
from tftrt_ext.savedmodel import attrs, op_names, protos
from tftrt_ext.savedmodel.flat import ARG, Flat, Op, closure, in_order
from tftrt_ext.savedmodel.folding import is_numeric
from tftrt_ext.savedmodel.inline import inline
from tftrt_ext.savedmodel.library import Library
from tftrt_ext.savedmodel.tf_internals import FunctionDefLibrary, MetaGraphDef


@dataclass(frozen=True)
class Step:
    key: str
    inputs: tuple[int, ...]
    output_count: int


@dataclass(frozen=True)
class Wiring:
    """Values are numbered: the inputs by name, the constants, and each step's outputs in turn."""

    constants: tuple[np.ndarray, ...]
    steps: tuple[Step, ...]
    results: dict[str, tuple[int, str]]
    """Each output's value and type."""
    functions: FunctionDefLibrary
    """The last is the signature for TensorFlow, with the original ops. It needs no checkpoint."""


def wiring_of(meta_graph: MetaGraphDef, key: str) -> Wiring | None:
    """None if TensorFlow has any work of its own in the signature."""
    library = Library(meta_graph.graph_def.library)
    flat = _signature(meta_graph, key, library)
    if flat is None:
        return None
    constants = [op for op in flat.ops.values() if op.op == "Const"]
    given = [*map(Ref, flat.args), *(Ref(op.name) for op in constants)]
    numbers = {ref: number for number, ref in enumerate(given)}
    steps: list[Step] = []
    count = len(given)
    for op in flat.ops.values():
        if op.op == op_names.ENGINE:
            inputs = tuple(numbers[ref] for ref in op.inputs)
            steps.append(Step(op.get("segment"), inputs, len(op.outputs) - 1))
            numbers |= {ref: count + port for port, ref in enumerate(op.refs[1:])}
            count += len(op.outputs) - 1
        elif op.op == "Case" and _is_ok(flat, op.inputs[0]):
            numbers |= {ref: numbers[op.inputs[1 + ref.port]] for ref in op.refs}
        elif op.op in ("Identity", "IdentityN"):
            numbers |= {ref: numbers[op.inputs[ref.port]] for ref in op.refs}
        elif op.op not in (ARG, "Const", "NoOp"):
            return None
    dtypes = {flat.spec(ref).dtype for ref in (*given, *flat.results)}
    if not steps or not all(is_numeric(dtype) and "float8" not in dtype for dtype in dtypes):
        return None
    names = sorted(meta_graph.signature_def[key].outputs)
    results = [(numbers[ref], flat.spec(ref).dtype) for ref in flat.results]
    return Wiring(
        tuple(np.asarray(op.get("value"), order="C") for op in constants),
        tuple(steps),
        dict(zip(names, results, strict=True)),
        _with_callees(flat, library),
    )


def _is_ok(flat: Flat, ref: Ref) -> bool:
    return flat.ops[ref.node].op == op_names.ENGINE and ref.port == 0


def _signature(meta_graph: MetaGraphDef, key: str, library: Library) -> Flat | None:
    """From the main graph, which both kinds of SavedModel have."""
    signature = meta_graph.signature_def[key]
    fed, fetched = (
        [infos[name].name for name in sorted(infos)]
        for infos in (signature.inputs, signature.outputs)
    )
    if not all((*fed, *fetched)):  # A composite tensor has no name.
        return None
    feeds, fetches = (tuple(map(protos.graph_ref, names)) for names in (fed, fetched))
    args = tuple(ref.node for ref in feeds)
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    if len(set(args)) < len(args) or any(ref.port for ref in feeds):
        return None

    def sources(name: str) -> list[str]:
        inputs = () if name in args else nodes[name].input
        return [protos.graph_ref(source.removeprefix("^")).node for source in inputs]

    needed = closure([*args, *(ref.node for ref in fetches)], sources)
    ops = protos.read_nodes((n for name, n in nodes.items() if name in needed), library.functions)
    if any(len(ops[name].outputs) > 1 for name in args):
        return None
    ops |= {name: Op(name, ARG, outputs=ops[name].outputs) for name in args}
    return inline(Flat(args, in_order(ops), fetches), library.inlined)


def _with_callees(flat: Flat, library: Library) -> FunctionDefLibrary:
    called = (name for op in flat.ops.values() for name in attrs.functions_in(op.attr))
    proto = FunctionDefLibrary(function=map(library.functions.get, library.reachable(called)))
    Library(proto).add("tftrt_signature", flat)
    return proto
