"""Hold a partitioned model, answer questions on it, and take engine nodes out of it again."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tftrt_ext.core.graph import Ref, Region
from tftrt_ext.core.records import Race
from tftrt_ext.core.segments import Segment
from tftrt_ext.partition import (
    exclusions,
    roles,
)
from tftrt_ext.partition.regions import Terms, computing
from tftrt_ext.savedmodel.analysis import Analysis
from tftrt_ext.savedmodel.io.source import Source
from tftrt_ext.savedmodel.layouts.base import Layout
from tftrt_ext.savedmodel.rewrite.splice import Placement

Ranks = Mapping[str, Mapping[str, int]]
"""This holds ranks by signature and input name."""


@dataclass(frozen=True)
class PartitionedFunction:
    name: str
    label: str
    """What a report calls it."""
    signature: str
    inputs: Mapping[str, str]
    """The argument for each of the signature's inputs, if it is a signature."""
    analysis: Analysis
    refusals: Mapping[str, str]
    terms: Terms
    placements: tuple[Placement, ...]
    reasons: Mapping[str, str]
    """Why each other node that computes something stays in TensorFlow."""
    bodies: Mapping[str, tuple[PartitionedFunction, ...]]
    """For each `While`, `If` and `Case` node, its bodies."""
    culprits: Mapping[str, str]
    """For each node whose functions could not be opened, the op type inside that is to blame."""
    compiled: tuple[Region, ...] = ()
    """These run as their original ops, under XLA."""

    def walk(self) -> Iterator[PartitionedFunction]:
        yield self
        for bodies in self.bodies.values():
            for body in bodies:
                yield from body.walk()


@dataclass(frozen=True)
class PartitionedModel:
    source: Source
    layout: Layout
    signatures: tuple[str, ...]
    entries: tuple[PartitionedFunction, ...]
    segments: tuple[Segment, ...]
    """They are in float, with no profiles. Equal regions, wherever they stand, share one."""
    ranks: Ranks
    """The ranks that were assumed, having been seen in the data."""
    races: tuple[Race, ...] = ()

    def walk(self) -> Iterator[PartitionedFunction]:
        return (function for entry in self.entries for function in entry.walk())

    @property
    def changes(self) -> bool:
        return any(function.placements or function.compiled for function in self.walk())

    def place_of(self, segment: str) -> tuple[PartitionedFunction, Placement]:
        """Return where a segment stands, or its first place if it has several."""
        return next(
            (f, at) for f in self.functions() for at in f.placements if at.segment == segment
        )

    def signatures_of(self, segment: str) -> set[str]:
        return {f.signature for f in self.walk() for at in f.placements if at.segment == segment}

    def nodes_in(self, segments: Collection[str], op: str) -> set[str]:
        """Return the names of the nodes of one op type that these segments replace."""
        regions = (
            (f, at.region) for f in self.walk() for at in f.placements if at.segment in segments
        )
        return {
            n for f, region in regions for n in region.nodes if f.analysis.graph.nodes[n].op == op
        }

    def functions(self) -> list[PartitionedFunction]:
        """Return every function that a request runs, unless it repeats an earlier one's work."""
        seen: dict[object, PartitionedFunction] = {}
        for entry in self.entries:
            work = tuple(
                (
                    tuple(at.segment for at in function.placements),
                    tuple(function.analysis.graph.nodes[name].op for name in function.reasons),
                )
                for function in entry.walk()
            )
            seen.setdefault(work, entry)
        return [function for entry in seen.values() for function in entry.walk()]


def written_weights(partitioned: PartitionedModel) -> list[str]:
    """Find the heavy nodes that read a variable which is not compiled in."""
    found = []
    for graph in (function.analysis.graph for function in partitioned.functions()):
        variable: set[Ref] = set()
        for node in graph:
            given = [ref in variable for ref in node.inputs if ref not in graph.constants]
            if roles.is_heavy(node) and any(given):
                found.append(node.name)
            elif not graph.is_constant(node) and (
                node.op == "ReadVariableOp" or (given and all(given))
            ):
                variable.update(node.refs)
    return found


def idle_patterns(partitioned: PartitionedModel, patterns: Sequence[str]) -> list[str]:
    """Return the patterns that name no node that computes something."""
    graphs = [function.analysis.graph for function in partitioned.walk()]
    nodes = [graph.nodes[name] for graph in graphs for name in computing(graph)]
    return [p for p in patterns if not any(exclusions.is_named(node, [p]) for node in nodes)]


def without_segments(
    partitioned: PartitionedModel, reasons: Mapping[str, str], compiled: Collection[str] = ()
) -> PartitionedModel:
    """Return the model with these segments' nodes left in TensorFlow, for the reasons given."""

    def without(function: PartitionedFunction) -> PartitionedFunction:
        dropped = [at for at in function.placements if at.segment in reasons]
        why = {name: reasons[at.segment] for at in dropped for name in at.region.nodes}
        return dataclasses.replace(
            function,
            placements=tuple(at for at in function.placements if at.segment not in reasons),
            reasons={**function.reasons, **why},
            compiled=tuple(at.region for at in dropped if at.segment in compiled),
            bodies={node: tuple(map(without, bodies)) for node, bodies in function.bodies.items()},
        )

    return dataclasses.replace(
        partitioned,
        entries=tuple(map(without, partitioned.entries)),
        segments=tuple(segment for segment in partitioned.segments if segment.name not in reasons),
    )


def without_signatures(
    partitioned: PartitionedModel, reasons: Mapping[str, str]
) -> PartitionedModel:
    """Return the model with these signatures as the source has them, for the reasons given."""
    entries = tuple(
        without_engines(entry, reasons[entry.signature]) if entry.signature in reasons else entry
        for entry in partitioned.entries
    )
    placed = {at.segment for entry in entries for f in entry.walk() for at in f.placements}
    segments = tuple(segment for segment in partitioned.segments if segment.name in placed)
    return dataclasses.replace(partitioned, entries=entries, segments=segments)


def without_engines(function: PartitionedFunction, reason: str) -> PartitionedFunction:
    regions = *(at.region for at in function.placements), *function.compiled
    why = {name: reason for region in regions for name in region.nodes}
    bodies = {
        node: tuple(without_engines(body, reason) for body in inner)
        for node, inner in function.bodies.items()
    }
    reasons = {**function.reasons, **why}
    return dataclasses.replace(function, placements=(), compiled=(), reasons=reasons, bodies=bodies)
