"""Compute sizes on both sides of a cut, instead of passing them.

A size that leaves an engine makes the host wait for the GPU. One that enters it is a shape input,
which a profile must bound and which hides that two dimensions are equal.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tftrt_ext.core.graph import Ref, Region
from tftrt_ext.graph.function import Names, closure
from tftrt_ext.partition import roles
from tftrt_ext.partition.regions import final_identities, regions_of
from tftrt_ext.savedmodel.analysis import Analysis


@dataclasses.dataclass(frozen=True)
class Shared:
    analysis: Analysis
    regions: tuple[Region, ...]
    originals: Mapping[str, str]
    """For each copy, the node that it repeats."""


def share_sizes(analysis: Analysis, regions: Sequence[Region], refused: Collection[str]) -> Shared:
    editor = _Editor(analysis, regions, refused)
    nodes = analysis.graph.nodes
    heavy = [i for i, r in enumerate(regions) if any(roles.is_heavy(nodes[n]) for n in r.nodes)]
    for step in (editor.copy_out, editor.copy_in):
        for index in heavy:
            step(index)
    return editor.finish() if editor.originals else Shared(analysis, tuple(regions), {})


class _Editor:
    def __init__(
        self, analysis: Analysis, regions: Sequence[Region], refused: Collection[str]
    ) -> None:
        self._analysis = analysis
        self._refused = refused
        self._nodes = dict(analysis.graph.nodes)
        self._graph = analysis.graph.but(nodes=self._nodes)
        self._names = Names(self._nodes)
        self._members = [set(region.nodes) for region in regions]
        self._final = final_identities(list(self._nodes.values()))
        self.originals: dict[str, str] = {}

    def copy_out(self, index: int) -> None:
        """Have outside consumers repeat what follows cheaply from tensors that they see anyway."""
        inside = self._members[index]
        consumers = [name for name in self._nodes if name not in inside and name not in self._final]
        wanted = {ref for ref in self._read(consumers) if ref.node in inside}
        visible = {ref for ref in wanted if not self._is_cheap(ref.node)}

        def is_given(ref: Ref) -> bool:
            return ref.node not in inside or ref in visible

        self._repeat(wanted - visible, consumers, is_given, self._is_cheap)

    def copy_in(self, index: int) -> None:
        """Have the region repeat the arithmetic on the shapes of its own inputs."""
        inside = self._members[index]
        inputs = {ref for ref in self._read(inside) if ref.node not in inside}

        def is_arithmetic(name: str) -> bool:
            return self._is_cheap(name) and roles.is_bookkeeping(self._graph, self._nodes[name])

        given = {ref for ref in inputs if not is_arithmetic(ref.node)}
        inside |= self._repeat(inputs - given, list(inside), given.__contains__, is_arithmetic)

    def finish(self) -> Shared:
        graph = self._graph.pruned()
        clusters = [[n for n in graph if n.name in own] for own in self._members]
        analysis = dataclasses.replace(self._analysis, graph=graph)
        return Shared(analysis, regions_of(graph, list(filter(None, clusters))), self.originals)

    def _read(self, names: Iterable[str]) -> set[Ref]:
        refs = (ref for name in names for ref in self._nodes[name].inputs)
        return {ref for ref in refs if ref not in self._graph.constants}

    def _is_cheap(self, name: str) -> bool:
        node, graph = self._nodes[name], self._graph
        if name in self._refused or node.after or not node.is_pure:
            return False
        is_view = node.op in roles.VIEWS or node.op in ("Cast", "Transpose")
        return not roles.is_heavy(node) and (
            roles.is_bookkeeping(graph, node) or (is_view and roles.is_on_indices(graph, node))
        )

    def _repeat(
        self,
        wanted: Collection[Ref],
        consumers: Sequence[str],
        is_given: Callable[[Ref], bool],
        may_repeat: Callable[[str], bool],
    ) -> set[str]:
        """Give the consumers copies of those tensors that can be had from the given ones."""

        def sources(name: str) -> list[str]:
            missing = (ref for ref in self._read([name]) if not is_given(ref))
            return [ref.node for ref in missing] if may_repeat(name) else []

        needed: set[str] = set()
        for ref in wanted:
            chain = closure([ref.node], sources)
            if all(map(may_repeat, chain)):
                needed |= chain
        copies = {name: self._names.fresh(name) for name in sorted(needed)}
        for name, copy in copies.items():
            self._nodes[copy] = self._nodes[name].but(name=copy)
            self.originals[copy] = self.originals.get(name, name)
        for name in (*consumers, *copies.values()) if copies else ():
            inputs = tuple(self._moved(ref, copies) for ref in self._nodes[name].inputs)
            self._nodes[name] = self._nodes[name].but(inputs=inputs)
        return set(copies.values())

    def _moved(self, ref: Ref, copies: Mapping[str, str]) -> Ref:
        stays = ref in self._graph.constants
        return ref if stays else Ref(copies.get(ref.node, ref.node), ref.port)
