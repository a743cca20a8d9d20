"""Find the nodes that need FP32 for a refused plan to pass its check, by bisection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tftrt_ext import runtime
from tftrt_ext.build import plan_building
from tftrt_ext.core.options import Options
from tftrt_ext.core.profiles import Profile
from tftrt_ext.core.segments import Segment
from tftrt_ext.errors import warn
from tftrt_ext.precision import guarded
from tftrt_ext.precision.editing import MATMUL_LIKE, REARRANGEMENTS, name_of, nodes_of
from tftrt_ext.precision.guards import output

_MOST_BUILDS = 8


def repaired(
    built: Segment, result: Segment, options: Options, check: Callable[[Segment], Segment]
) -> Segment:
    """Give back the profiles that `check` took from `built` to make `result`, if FP32 helps."""
    lost = [profile for profile in built.profiles if profile not in result.profiles]
    if not lost or (remake := built.remake) is None:
        return result

    def widened(names: Sequence[str]) -> Segment:
        variants = {**remake(imprecise=frozenset(names)), "float": built.variants["float"]}
        return guarded(replace(built, variants=variants, has_guard=False, forerunner=None))

    def attempt(segment: Segment, profiles: Sequence[Profile]) -> Segment | None:
        trial = replace(segment, profiles=tuple(profiles), plans=())
        trial = check(plan_building.with_plans([trial], options)[0])
        return trial if sum(bool(p.checked_on) for p in trial.plans) == len(profiles) else None

    if not (found := _fewest(_suspects(built, options), lambda x: attempt(widened(x), lost[:1]))):
        return result
    names, first = found
    # The plans that passed stay as fast as they are, unless the engines' outputs have changed.
    keeps = first.has_guard == built.has_guard
    parts = [result, first] if keeps else [first]
    if others := [p for p in (lost if keeps else built.profiles) if p != lost[0]]:
        if (rest := attempt(first, others)) is None:
            return result
        parts.append(rest)
    warn(
        f"The plan of {built.name} for {lost[0]} failed its check. It passes with {len(names)} "
        f"more node(s) in FP32, such as {names[0]}."
    )
    return _joined(built, parts)


def _suspects(segment: Segment, options: Options) -> list[str]:
    """List the nodes that compute, by kind. Those that cost least in FP32 come first."""
    model = segment.variants[runtime.variant_for(segment, options.backend)].model
    nodes = [
        node
        for node in nodes_of(model)
        if node.op_type not in REARRANGEMENTS | {"Cast", "Constant"}
        and output.MARK not in node.metadata_props
        and any(x.dtype is None or x.dtype.is_floating_point() for x in node.outputs)
    ]
    nodes.sort(key=lambda node: (node.op_type in MATMUL_LIKE, node.op_type))
    return list(map(name_of, nodes))


def _fewest(
    names: list[str], attempt: Callable[[list[str]], Segment | None]
) -> tuple[list[str], Segment] | None:
    """Halve the list while one half passes. Return it and its trial, unless the whole fails."""
    if not names or not (passed := attempt(names)):
        return None
    untried = _halves(names)
    for _ in range(_MOST_BUILDS - 1):
        if untried and (trial := attempt(half := untried.pop(0))):
            names, passed, untried = half, trial, _halves(half)
    return names, passed


def _halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [names[:middle], names[middle:]] if middle else []


def _joined(built: Segment, parts: Sequence[Segment]) -> Segment:
    """Return the last part, with the plans of all, in the order of the profiles of `built`."""

    def gathered(items: Callable[[Segment], Sequence]) -> tuple:
        found = (
            replace(item, profile=built.profiles.index(part.profiles[item.profile]))
            for part in parts
            for item in items(part)
        )
        return tuple(sorted(found, key=lambda item: item.profile))

    whole = replace(parts[-1], profiles=built.profiles, plans=gathered(lambda s: s.plans))
    return whole.with_records(
        plan_contents=gathered(lambda s: s.records.plan_contents),
        plan_checks=gathered(lambda s: s.records.plan_checks),
        build_errors=built.records.build_errors,
    )
