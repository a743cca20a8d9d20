"""Turn a signature that is one engine into a segment with the signature's inputs and outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tftrt_ext import precision, runtime
from tftrt_ext.build import plan_building, writing
from tftrt_ext.core.conditions import Conditions
from tftrt_ext.core.profiles import Profile
from tftrt_ext.core.records import Records
from tftrt_ext.core.segments import GUARD, Binding, GraphVariant, Plan, Segment
from tftrt_ext.errors import InputError, StateError
from tftrt_ext.evaluation import plan_check
from tftrt_ext.export.signature import StoredSignature
from tftrt_ext.graph.function import Names
from tftrt_ext.precision import passes
from tftrt_ext.precision.editing import Editor, copy_of
from tftrt_ext.precision.guards import output as guard_output
from tftrt_ext.savedmodel.direct_call import DirectCall

OVERFLOW = "overflow"
"""The output by which a file below FP32 says that its other outputs cannot be trusted."""
_MOST_INLINE_BYTES = 2**31 - 2**26
"""Protobuf's limit, less room for the graph."""


def segment_of(signature: StoredSignature) -> Segment:
    """Return the signature as one segment. An input that nothing reads is left out."""
    direct_call = signature.direct_call
    if (division := signature.division()) or direct_call is None:
        raise InputError(
            f"{division} One file holds one engine and nothing else. Export it to triton, which "
            "takes any model, or convert a signature without those ops."
        )
    (old,), (step,) = signature.segments, direct_call.steps
    if old.live_requests:
        raise InputError(
            f"{old.name} calibrates on live requests, so it has no 8-bit graph yet. Convert the "
            "model with data or a calibration cache."
        )
    names = dict(enumerate(signature.inputs))
    places = {names[n]: index for index, n in enumerate(step.inputs) if n in names}
    if echoed := [name for name, (n, _) in direct_call.results.items() if n in names]:
        raise InputError(
            f"The outputs {echoed} are inputs, passed on as they are. An engine cannot give those. "
            "Export it to triton, or convert a signature without them."
        )
    if both := sorted(places.keys() & signature.outputs.keys()):
        raise InputError(
            f"{both} name an input and an output, which one ONNX graph cannot do. Export it to "
            "triton, or rename the outputs."
        )
    places = dict(sorted(places.items(), key=lambda item: item[1]))
    variants = {
        name: _rewired(variant, old, direct_call, names)
        for name, variant in precision.without_assumptions(old).variants.items()
    }
    if old.has_guard:
        flag = Names({*places, *signature.outputs}).fresh(OVERFLOW)
        variants = {name: _with_flag(variant, old, flag) for name, variant in variants.items()}
    return dataclasses.replace(
        old,
        name=f"{old.name} (exported)",
        inputs=tuple(dataclasses.replace(old.inputs[i], name=name) for name, i in places.items()),
        outputs=tuple(map(Binding.of, variants["float"].model.graph.outputs)),
        variants=variants,
        profiles=tuple(
            Profile(*(tuple(ends[i] for i in places.values()) for ends in (p.min, p.opt, p.max)))
            for p in old.profiles
        ),
        conditions=Conditions(),
        has_guard=False,
        options=dataclasses.replace(old.options, refittable=False),  # Its plan needs its weights.
        records=Records(has_independent_rows=old.records.has_independent_rows),
        fallback_weights=(),
        plans=(),
    )


def _rewired(
    variant: GraphVariant, segment: Segment, direct_call: DirectCall, inputs: Mapping[int, str]
) -> GraphVariant:
    model = variant.model.clone()
    graph = model.graph
    ports = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    public = {*inputs.values(), *direct_call.results}
    inner = [
        value
        for each in model.graphs()
        for value in (*each.inputs, *each.initializers.values(), *_made_in(each))
    ]
    names = Names({*public, *(str(v.name) for v in inner), *(str(n.name) for n in graph)})
    for value in inner:
        if value.name in public:
            value.name = names.fresh(str(value.name))

    values: dict[int, ir.Value] = {}
    for number, array in enumerate(direct_call.constants, len(inputs)):
        name = names.fresh("constant")
        values[number] = ir.val(name, const_value=ir.tensor(array, name=name))
        graph.register_initializer(values[number])
    renamed = {}
    for binding, number in zip(segment.inputs, direct_call.steps[0].inputs, strict=True):
        value = ports[binding.name]
        if values.setdefault(number, value) is value:
            value.name = renamed[binding.name] = inputs[number]
        else:
            value.replace_all_uses_with(values[number])
            graph.inputs.remove(value)

    made = [ports[binding.name] for binding in segment.outputs]
    values |= dict(enumerate(made, len(inputs) + len(direct_call.constants)))
    graph.outputs.clear()
    for name, (number, _) in direct_call.results.items():
        value = values[number]
        if value.producer() is None or value.is_graph_output():
            copy = ir.val(name, type=value.type, shape=value.shape)
            graph.append(ir.node("Identity", [value], outputs=[copy], name=names.fresh("output")))
            value = copy
        value.name = name
        graph.outputs.append(value)
    graph.outputs.extend([ports[GUARD]] if GUARD in ports else [])
    pinned = tuple(renamed.get(name, name) for name in variant.float32_nodes)
    return GraphVariant(model, pinned, variant.float16_nodes)


def _with_flag(variant: GraphVariant, segment: Segment, name: str) -> GraphVariant:
    """Expose the guard to the caller as a flag, or drop it in FP32, where nothing overflows."""
    model = variant.model
    has_guard = model.graph.outputs[-1].name == GUARD
    if segment.precision == "FP32":
        if has_guard:
            model.graph.outputs.pop()
        return dataclasses.replace(variant, model=passes.tidy(model))
    if not has_guard:
        guard_output.add(model, (), (), ())
    guard_output.as_flag(model, name, has_rows=segment.records.has_independent_rows)
    return variant


def _made_in(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph for value in node.outputs]


def unchecked(signature: StoredSignature) -> list[str]:
    """Return what the SavedModel checks in each request, and a bare engine does not."""
    origins = (check.origin for s in signature.segments for check in s.conditions.checks)
    found = ["its asserts on the inputs"] * bool(
        signature.direct_call and signature.direct_call.guards
    )
    return found + [f"the sizes for {origin}" for origin in dict.fromkeys(origins)]


def write_onnx(segment: Segment, file: Path) -> None:
    """Write the strongly typed graph variant, in which each tensor has its own precision."""
    model = segment.variants.get("strong", segment.variants["float"]).model
    model = _refusing_unequal_sizes(model)
    weights = (value.const_value for value in model.graph.initializers.values())
    is_large = sum(tensor.nbytes for tensor in weights if tensor) > _MOST_INLINE_BYTES
    ir.save(model, file, "protobuf", f"{file.name}.data" if is_large else None)


def _refusing_unequal_sizes(model: ir.Model) -> ir.Model:
    """Make the graph fail unless the input dimensions of one name are equal.

    TensorRT checks that by itself. For other runtimes, each input is reshaped to the other's size.
    """
    model = copy_of(model)
    editor = Editor(model, in_place=True)
    first: dict[str, tuple[ir.Value, int]] = {}
    ops = editor.before(model.graph[0])
    for value in model.graph.inputs:
        uses, checked, sizes = value.uses(), value, list(value.shape or ())
        for axis, size in enumerate(sizes):
            if isinstance(size, int) or not size.value:
                continue
            if (origin := first.setdefault(size.value, (value, axis))) != (value, axis):
                places = [origin if a == axis else (value, a) for a in range(len(sizes))]
                parts = (ops.Gather(ops.Shape(x), np.array([a])) for x, a in places)
                checked = ops.Reshape(checked, ops.Concat(*parts, axis=0))
                checked.shape = value.shape
        for node, index in uses:
            if not any(node is each.producer() for each in editor.made.values()):
                node.replace_input_with(index, checked)
    return model


def builder(backend: str | None) -> str | None:
    """Return the backend that would build a plan here, unless its plans are not TensorRT's."""
    name = plan_building.check_backend(backend) or runtime.default_backend()
    return None if name == "onnxruntime" else name


def build_plan(segment: Segment, backend: str | None) -> Plan:
    """Build one plan for all the profiles. The stored plans name their tensors otherwise."""
    if builder(backend) is None:
        raise StateError(
            "A plan needs TensorRT and a GPU. Export it there, or choose the backend "
            "tensorrt-rtx, which builds with no GPU, or export to onnx."
        )
    if not segment.profiles:
        raise InputError("The model has no profiles for a plan. Convert it with data or shapes.")
    with writing.loaded([segment]) as loaded:
        plan = runtime.build_plans(loaded, segment.name, backend=backend, as_one=True)[0]
    if isinstance(plan, str):
        raise InputError(f"The builder refused {segment.name}: {plan}")
    if plan_check.is_possible(backend):
        plans = tuple(Plan(i, plan.target, plan.data, i) for i in range(len(segment.profiles)))
        if errors := plan_check.checked(
            dataclasses.replace(segment, plans=plans)
        ).records.build_errors:
            raise InputError(f"Nothing is exported, since {errors[0]}")
    return plan
