"""Find the nodes that the data takes past the sizes which their rules allow.

Such a node would send every large request to the original ops of its whole segment.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from tftrt_ext.core.conditions import Check, Conditions
from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.partition.model import PartitionedModel

_LEAST_LIMIT = 1024
"""No rule limits a size to less. A smaller limit is the model's own."""


def _limits(segment: Segment, model: PartitionedModel) -> dict[Check, int]:
    """Return each limit, with the place in the region of the node that sets it."""
    steps, nodes = segment.conditions.steps, model.place_of(segment.name)[1].region.nodes
    return {
        check: nodes.index(name)
        for check in segment.conditions.checks
        if check.relation == "<=" and steps[check.right].op == "constant"
        for op, _, name in [check.origin.partition(" ")]
        if steps[check.right].a >= _LEAST_LIMIT and op != "Assert" and name in nodes
    }


def lifted(model: PartitionedModel) -> PartitionedModel:
    """Return the model without those limits, so that its nodes are shown every request."""

    def without(segment: Segment) -> Segment:
        limits = _limits(segment, model)
        checks = tuple(check for check in segment.conditions.checks if check not in limits)
        return replace(segment, conditions=replace(segment.conditions, checks=checks))

    return replace(model, segments=tuple(map(without, model.segments)))


def broken(model: PartitionedModel, seen: Mapping[str, Iterable[Shapes]]) -> set[str]:
    """Return the names of those nodes, given the shapes that reached each engine node."""
    placements = [at for function in model.walk() for at in function.placements]
    return {
        at.region.nodes[place]
        for segment in model.segments
        for check, place in _limits(segment, model).items()
        if not all(
            map(Conditions(segment.conditions.steps, (check,)).hold, seen.get(segment.name, ()))
        )
        for at in placements
        if at.segment == segment.name
    }
