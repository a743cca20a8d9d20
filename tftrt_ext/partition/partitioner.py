"""Decide, for a whole model, which nodes go into which engine node, and lower them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tftrt_ext import lowering, runtime
from tftrt_ext.core.graph import Ref, Region, Shape
from tftrt_ext.core.options import Options
from tftrt_ext.core.records import Records
from tftrt_ext.core.segments import GraphVariant, Segment
from tftrt_ext.graph import attrs, hashing, op_names, xla
from tftrt_ext.graph.constant_folding import Folder
from tftrt_ext.graph.function import Function, Node
from tftrt_ext.lowering.analysis import keep_boxes_fp32
from tftrt_ext.lowering.analysis.dim_dependencies import Twins, twins
from tftrt_ext.partition import (
    assertions,
    branches,
    dynamic_dim_cuts,
    exclusions,
    loops,
    random_shapes,
    roles,
)
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel, Ranks, without_engines
from tftrt_ext.partition.regions import Terms, computing, partition
from tftrt_ext.partition.rematerialize_shapes import share_sizes
from tftrt_ext.savedmodel import control_flow
from tftrt_ext.savedmodel.analysis import Analysis, analyse
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts.base import Entry, Layout
from tftrt_ext.savedmodel.layouts.graph_layout import GraphLayout
from tftrt_ext.savedmodel.layouts.object_layout import ObjectLayout
from tftrt_ext.savedmodel.passes.atomic_groups import AtomicGroups
from tftrt_ext.savedmodel.rewrite.splice import Placement, constants_of, fallback_weights

_EIGHT_BITS = ("INT8", "FP8")


def open_inputs(source: Source, signatures: Sequence[str]) -> dict[str, list[str]]:
    """Return the inputs whose rank the model leaves open, for the signatures that have any."""
    return {
        key: names
        for key in signatures
        if (names := [name for name, spec in source.inputs(key).items() if spec.shape is None])
    }


def open_ranks(
    source: Source, signatures: Sequence[str], batches: Iterable[tuple[str, Mapping[str, Any]]]
) -> Ranks:
    """Return the ranks that those inputs have in the first batch."""
    wanted = open_inputs(source, signatures)
    ranks = {}
    for key, batch in batches if wanted else ():
        if key in wanted:
            ranks[key] = {name: np.ndim(batch[name]) for name in wanted.pop(key)}
        if not wanted:
            break
    return ranks


def partition_model(
    source: Source, signatures: Sequence[str], options: Options, ranks: Ranks
) -> PartitionedModel:
    is_object_graph = source.meta_graph.HasField("object_graph_def")
    layout: Layout = ObjectLayout(source) if is_object_graph else GraphLayout(source)
    partitioner = _Partitioner(source, options, trust_shapes=not ranks)
    entries = []
    for entry in layout.entries(signatures):
        seen = ranks.get(entry.signature, {})
        shapes = {entry.inputs[k]: (None,) * rank for k, rank in seen.items() if k in entry.inputs}
        entries.append(partitioner.partitioned(entry, entry.signature, shapes))
    used = {
        at.segment
        for entry in entries
        for partitioned in entry.walk()
        for at in partitioned.placements
    }
    segments = tuple(segment for segment in partitioner.segments() if segment.name in used)
    return PartitionedModel(source, layout, tuple(signatures), tuple(entries), segments, ranks)


def _source_precision(graph: Function) -> str | None:
    stated = graph.attr.get(op_names.SOURCE_PRECISION)
    return stated and attrs.plain(stated)


class _Partitioner:
    def __init__(self, source: Source, options: Options, *, trust_shapes: bool) -> None:
        self._library = source.library
        self._options = options
        # Light work must earn its engine call, unless the user has said what is worth one.
        self._is_thrifty = (
            options.minimum_segment_size is None and not options.require_full_conversion
        )
        self._trust_shapes = trust_shapes
        self._folder = Folder()
        self._groups = AtomicGroups(self._library, self._folder)
        self._hasher = hashing.Hasher(self._library)
        self._lowered: dict[str, tuple[Segment, list[int]]] = {}
        """By content: the segment, and the place of each of its inputs among the region's."""

    def segments(self) -> list[Segment]:
        return [segment for segment, _ in self._lowered.values()]

    def partitioned(
        self,
        entry: Entry,
        label: str,
        shapes: Mapping[str, Shape],
        *,
        is_body: bool = False,
        carried: Collection[str] = (),
        alike: Twins = (),
    ) -> PartitionedFunction:
        """Partition a function. `carried` are a loop body's arguments that each step changes."""

        eight_bits = self._options.precision_mode in _EIGHT_BITS

        def analysed(function: Function) -> Analysis:
            settings = {"trust_shapes": self._trust_shapes, "eight_bits": eight_bits}
            return analyse(function, entry.values, shapes, self._folder, **settings)

        analysis = branches.decided(entry.graph, analysed, self._library, self._wish)
        if not analysis.pinned and (ahead := random_shapes.computed_ahead(analysis.graph)):
            analysis = analysed(ahead)
        analysis, broken = loops.with_atomic_groups(analysis, self._groups, self._wish)
        analysis = assertions.with_messages(analysis)
        graph = analysis.graph
        refusals = {**lowering.refusals(graph), **broken, **analysis.pinned}
        if not self._options.require_full_conversion:
            refusals |= loops.moving_slices(graph, carried)
        if (self._options.backend or runtime.default_backend()) == "tensorrt-rtx":
            refusals |= exclusions.lacking_in_rtx(graph)
        bodies = {}
        for node in graph:
            if wish := self._wish(node):
                refusals[node.name] = wish
            elif node.op in control_flow.KINDS and not node.bodies:
                bodies[node.name] = self._bodies(analysis, refusals, node.name, entry, label)
                is_stepped = any(f.placements for body in bodies[node.name] for f in body.walk())
                refusals[node.name] = loops.reason(node, broken.get(node.name), is_stepped)
        closed = [name for name in refusals if not bodies.get(name)]
        blocked = exclusions.blocked(analysis.graph, closed, self._library)
        refusals |= {name: reason for name, (_, reason) in blocked.items()}
        terms = self._terms(analysis, refusals, is_body, alike)
        analysis, placements, reasons = self._place(analysis, refusals, terms)
        return PartitionedFunction(
            entry.name,
            label,
            entry.signature,
            entry.inputs,
            analysis,
            refusals,
            terms,
            placements,
            reasons,
            bodies,
            {name: op for name, (op, _) in blocked.items()},
        )

    def _wish(self, node: Node) -> str | None:
        """Say why the user, or an earlier build, wants the node to stay in TensorFlow."""
        if node.name in self._options.left_out:
            return self._options.left_out[node.name]
        if node.op in self._options.denied_ops:
            return "its op is in TF_TRT_OP_DENYLIST"
        return (
            exclusions.KEPT if exclusions.is_named(node, self._options.keep_in_tensorflow) else None
        )

    def _bodies(
        self, analysis: Analysis, refused: Collection[str], node: str, outer: Entry, label: str
    ) -> tuple[PartitionedFunction, ...]:
        op, graph = analysis.graph.nodes[node], analysis.graph
        graphs = {name: self._library.inlined(name) for name in control_flow.body_names(op)}
        if any(map(xla.needs_xla, graphs.values())):
            return ()
        is_loop = control_flow.is_loop(op)
        graphs = {
            name: xla.marked_body(function, op, is_loop=is_loop)
            for name, function in graphs.items()
        }
        lowered = (name for name in computing(graph) if name not in refused)
        alike = twins(graph, lowered, node, graphs[op.get("body")].args) if is_loop else ()
        bodies = []
        for index, name in enumerate(control_flow.body_names(op)):
            fixed = control_flow.fixed_args(op, graphs[name])
            values = {arg: graph.constants[r] for arg, r in fixed.items() if r in graph.constants}
            shapes = {
                arg: spec.shape
                for arg, spec in zip(fixed, map(graph.spec, fixed.values()), strict=True)
                if spec.shape is not None
                and spec.dtype not in ("resource", "variant")
                and graphs[name].spec(Ref(arg)).shape is None
            }
            part = "body" if is_loop else f"branch {index}"
            body = Entry(name, outer.signature, graphs[name], values, {})
            title, carried = f"{label} > {node} > {part}", set(graphs[name].args) - fixed.keys()
            bodies.append(
                self.partitioned(body, title, shapes, is_body=True, carried=carried, alike=alike)
            )
        steps = [(f.analysis.graph, at.region) for f in bodies[0].walk() for at in f.placements]
        if is_loop and self._is_thrifty and not loops.is_heavy(steps):
            return (without_engines(bodies[0], loops.LIGHT),)
        return tuple(bodies)

    def _terms(
        self, analysis: Analysis, refusals: Mapping[str, str], is_body: bool, alike: Twins
    ) -> Terms:
        graph, options = analysis.graph, self._options
        size = 3 if options.minimum_segment_size is None else options.minimum_segment_size
        found = assertions.find(analysis, self._library)
        terms = Terms(size, options.most_engines, self._is_thrifty, is_body, found)
        eligible = [name for name in computing(graph) if name not in refusals]
        if options.require_full_conversion or not any(
            roles.is_heavy(graph.nodes[name]) for name in eligible
        ):
            return terms
        apart = dynamic_dim_cuts.content_arithmetic(graph, set(eligible))
        extents = lowering.extents(graph, (name for name in eligible if name not in apart), alike)
        return dataclasses.replace(terms, extents=extents, apart=apart)

    def _place(
        self, analysis: Analysis, refusals: dict[str, str], terms: Terms
    ) -> tuple[Analysis, tuple[Placement, ...], Mapping[str, str]]:
        """Cut and lower the regions. Nodes that prove unfit go, and the rest is cut anew."""
        while True:
            parts = partition(analysis.graph, refusals, terms)
            shared = share_sizes(analysis, parts.regions, refusals)
            placements = []
            refused: dict[str, str] = {}
            for region in shared.regions:
                try:
                    placements.append(self._placement(shared.analysis.graph, region))
                except lowering.Refused as refusal:
                    inside = {k: v for k, v in refusal.reasons.items() if k in region.nodes}
                    refused |= inside or dict.fromkeys(region.nodes, str(refusal))
            if not refused:
                break
            refusals |= {shared.originals.get(name, name): why for name, why in refused.items()}

        graph, waits = assertions.with_waits_moved(
            shared.analysis.graph, shared.regions, parts.ignored
        )
        converted = {name for region in shared.regions for name in region.nodes}
        reasons = {
            name: parts.reasons.get(name, "it is quicker to repeat than to pass on from an engine")
            for name in computing(shared.analysis.graph)
            if name not in converted
        }
        return (
            dataclasses.replace(shared.analysis, graph=graph),
            tuple(
                dataclasses.replace(at, waits=w) for at, w in zip(placements, waits, strict=True)
            ),
            reasons,
        )

    def _placement(self, graph: Function, region: Region) -> Placement:
        content = self._content(graph, region)
        if content not in self._lowered:
            if not region.outputs:
                raise lowering.Refused(dict.fromkeys(region.nodes, "nothing reads its segment"))
            lowered = lowering.lower(
                graph, region, eight_bits=self._options.precision_mode in _EIGHT_BITS
            )
            if not lowered.inputs:
                raise lowering.Refused(dict.fromkeys(region.nodes, "its segment reads no input"))
            segment = Segment(
                name=self._name(graph, region),
                inputs=tuple(binding for _, binding in lowered.inputs),
                outputs=lowered.outputs,
                variants={"float": GraphVariant(lowered.model)},
                needs_int64=lowered.needs_int64,
                waits_for_host=any(x.op_type == "NonMaxSuppression" for x in lowered.model.graph),
                conditions=lowered.conditions,
                text_inputs=lowered.text_inputs,
                text_outputs=lowered.text_outputs,
                fallback_weights=tuple(fallback_weights(graph, region).values()),
                options=self._options.engine,
                records=Records(
                    options=self._options.to_repeat,
                    source_precision=_source_precision(graph),
                    meeting_axes=lowered.meeting_axes,
                    has_independent_rows=lowered.has_independent_rows,
                ),
            )
            place = {ref: index for index, ref in enumerate(region.inputs)}
            self._lowered[content] = segment, [place[ref] for ref, _ in lowered.inputs]
        segment, places = self._lowered[content]
        refs = tuple(region.inputs[place] for place in places)
        tensors = sum(not binding.is_shape for binding in segment.inputs)
        return Placement(segment.name, region, refs[:tensors], refs[tensors:])

    def _name(self, graph: Function, region: Region) -> str:
        """Name a node by its place and its ops, so that new weights keep its metrics' labels."""
        ops = [(graph.nodes[name].op, graph.nodes[name].outputs) for name in region.nodes]
        digest = hashing.digest(self._options.precision_mode, ops)
        return f"TRTEngineOp_{len(self._lowered):03d}_{digest[:8]}"

    def _content(self, graph: Function, region: Region) -> str:
        """Hash what the region computes, whatever its nodes are called."""
        given: dict[Ref, object] = {
            ref: (i, graph.spec(ref)) for i, ref in enumerate(region.inputs)
        }
        weights = fallback_weights(graph, region)
        for index, ref in enumerate(constants_of(graph, region)):
            given[ref] = (index, self._hasher.of_array(graph.constants[ref]), ref in weights)
        nodes = [graph.nodes[name] for name in region.nodes]
        labels = self._hasher.labels(nodes, given)
        return hashing.digest(
            self._options.precision_mode,
            [(labels[Ref(node.name)], node.outputs) for node in nodes],
            [labels[ref] for ref in region.outputs],
            [labels[ref] for ref in keep_boxes_fp32.at_edges(graph, region)],
        )
