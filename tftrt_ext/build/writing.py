"""Write a partitioned model and its segments as the files of a converted SavedModel."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tftrt_ext import bundle, runtime
from tftrt_ext.core.graph import Ref
from tftrt_ext.core.segments import Segment
from tftrt_ext.errors import writing_to
from tftrt_ext.graph import op_names, xla
from tftrt_ext.graph.function import Function, Names
from tftrt_ext.graph.function_library import Library
from tftrt_ext.graph.tf_internals import MetaGraphDef, SavedModel
from tftrt_ext.partition.model import PartitionedFunction, PartitionedModel
from tftrt_ext.savedmodel import control_flow
from tftrt_ext.savedmodel.io import folders, output
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts import moved_variables, tf1_variables
from tftrt_ext.savedmodel.layouts.base import BundleAsset
from tftrt_ext.savedmodel.rewrite.splice import Splicer
from tftrt_ext.savedmodel.stablehlo.raising import MODULE


def write_bundle(
    segments: Sequence[Segment], folder: Path, *, compact: bool = True
) -> bundle.Bundle:
    """Write the segments into the folder's assets, under a name made from their digest."""
    assets = folder / "assets"
    assets.mkdir(exist_ok=True)
    written = bundle.write(assets / "bundle.new", segments, compact=compact)
    path = assets / op_names.bundle_name(written.digest)
    Path(written.path).rename(path)
    return dataclasses.replace(written, path=path)


@contextlib.contextmanager
def loaded(segments: Sequence[Segment]) -> Iterator[runtime.Loaded]:
    """Load the segments into the runtime, from a temporary bundle."""
    with (
        writing_to(tempfile.gettempdir()),
        folders.scratch() as folder,
        runtime.load(bundle.write(folder / "bundle", segments)) as held,
    ):
        yield held


def rewrite(partitioned: PartitionedModel, stored: bundle.Bundle | None) -> SavedModel:
    """Return the source's graph with an engine node in place of each segment."""
    proto = SavedModel()
    proto.CopyFrom(partitioned.source.proto)
    if stored is None:
        return proto
    meta_graph = proto.meta_graphs[partitioned.source.index]
    library = Library(meta_graph.graph_def.library)
    before = _functions_in_use(meta_graph, library)
    rewriter = _Rewriter(partitioned, library, stored.keys)
    new = {
        entry.name: rewriter.function(entry)
        for entry in partitioned.entries
        if rewriter.changes(entry)
    }
    partitioned.layout.install(
        meta_graph, library, new, BundleAsset(Path(stored.path).name, stored.digest)
    )
    # Functions that nothing called stay: Grappler finds a layer's cuDNN twin by an attribute.
    idle = (library.functions.keys() & partitioned.source.library.functions.keys()) - before
    library.remove(before - _functions_in_use(meta_graph, library) - library.reachable(idle))
    return proto


def save(partitioned: PartitionedModel, folder: Path) -> None:
    source, segments, moved, shared = partitioned.source, list(partitioned.segments), {}, {}
    if segments:
        # Only the rewriting tells which variables are compiled in, and the digest depends on them.
        draft = rewrite(partitioned, bundle.Bundle(Path("draft"), "", partitioned.segments))
        moved = moved_variables.choose(source, draft.meta_graphs[source.index])
        shared = tf1_variables.read_by_signatures(source, draft.meta_graphs[source.index])
        segments[0] = dataclasses.replace(segments[0], variables=moved or shared)
    output.carry_files(source, folder, moved=moved)
    stored = write_bundle(segments, folder) if partitioned.changes else None
    proto = rewrite(partitioned, stored)
    if stored and (moved or shared):
        converted, key = proto.meta_graphs[source.index], stored.keys[segments[0].name]
        if moved:
            moved_variables.install(source, converted, moved, key)
        else:
            moved_variables.assign_at_init(converted, list(shared), shared, key)
    output.write_graph(proto, folder)


def save_unconverted(source: Source, folder: Path) -> None:
    """Write a temporary model of the original ops, linked to the source's files."""
    output.carry_files(source, folder, link=True)
    output.write_graph(source.proto, folder)


def reference(source: Source) -> Path:
    """Return a folder with the source as it was converted, to compare with. It lasts as long.

    Fixed inputs are gone from it, and a program from JAX runs whatever platform it names.
    """
    proto = SavedModel()
    proto.CopyFrom(source.proto)
    graph = proto.meta_graphs[source.index].graph_def
    bodies = graph.node, *(function.node_def for function in graph.library.function)
    modules = [node for body in bodies for node in body if node.op == MODULE]
    for node in modules:
        node.attr["disabled_checks"].list.s.append(b"platform")
    if not (modules or source.has_fixed_inputs):
        return source.folder
    output.carry_files(source, folder := source.scratch(), link=True)
    output.write_graph(proto, folder)
    return folder


def _functions_in_use(meta_graph: MetaGraphDef, library: Library) -> set[str]:
    gradients = [
        *(gradient.gradient_func for gradient in library.proto.registered_gradients),
        *(name for g in library.proto.gradient for name in (g.function_name, g.gradient_func)),
    ]
    objects = meta_graph.object_graph_def
    # A custom gradient captures tensors of the function that it was traced in.
    captors = [saved.captured_tensor.concrete_function for saved in objects.nodes]
    named = [*objects.concrete_functions, *gradients, *captors]
    roots = [*library.callees(meta_graph.graph_def.node), *named]
    return library.reachable(name for name in roots if name in library.functions)


class _Rewriter:
    def __init__(
        self, partitioned: PartitionedModel, library: Library, keys: Mapping[str, str]
    ) -> None:
        self._source = partitioned.source.library
        self._library = library
        self._splicer = Splicer(library, keys, trust_shapes=not partitioned.ranks)

    def changes(self, partitioned: PartitionedFunction) -> bool:
        return any(inner.placements or inner.compiled for inner in partitioned.walk())

    def function(self, partitioned: PartitionedFunction) -> Function:
        graph = self._splicer.splice(partitioned.analysis.graph, partitioned.placements)
        graph = xla.with_compiled_regions(graph, partitioned.compiled)
        names, nodes = Names(graph.nodes), dict(graph.nodes)
        tensors: dict[Ref, Ref] = {}
        controls: dict[str, tuple[str, ...]] = {}
        for name, bodies in partitioned.bodies.items():
            if name not in nodes or not any(map(self.changes, bodies)):
                continue
            first = bodies[0].analysis.graph
            constant = {i for i, arg in enumerate(first.args) if Ref(arg) in first.constants}
            new, moved = control_flow.with_bodies(
                nodes.pop(name),
                names.fresh(name),
                [self.function(body) for body in bodies],
                constant,
                self._source,
                self._library,
            )
            nodes[new.name], controls[name] = new, (new.name,)
            tensors |= moved
        return graph.but(nodes=nodes, attr={}).rewired(tensors, controls).pruned()
