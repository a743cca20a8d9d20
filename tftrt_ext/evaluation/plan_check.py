"""Run each new plan beside the stored graph, and refuse one that disagrees.

TensorRT's versions and GPUs are many, and some of them compile some graphs wrongly.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from tftrt_ext import runtime
from tftrt_ext.build import plan_building, writing
from tftrt_ext.core.options import Options
from tftrt_ext.core.records import PlanCheck, PlanContents
from tftrt_ext.core.segments import Plan, Segment, feed
from tftrt_ext.errors import warn
from tftrt_ext.evaluation import plan_repair, samples
from tftrt_ext.evaluation.comparison import TOLERANCES, Comparison, Criteria, Estimate
from tftrt_ext.evaluation.samples import Sample
from tftrt_ext.precision.editing import copy_of
from tftrt_ext.runtime.backends import onnx_runtime

_LIMITS = {"FP32": 1e-5, "FP16": 1e-3, "BF16": 1e-2, "INT8": 2e-2, "FP8": 2e-2}
"""Cosine distances that rounding does not reach in a graph of ordinary sensitivity."""
_MOST_CHANGED = 0.25
"""The share of ids or flags that may differ."""
_FEW = 8
"""Under this many numbers, a float near zero is no measure, and no share of ids is either."""
_TRIALS = 4
_MARGIN = 10
"""A plan may be this many times as far off as mere rounding puts the graph itself."""
_ROWS = [0, 1, -2, -1]
"""The CPU computes only these rows of a batch whose rows are independent."""
_Numbered = TypeVar("_Numbered", Plan, PlanContents, PlanCheck)


def is_possible(backend: str | None) -> bool:
    """Say whether that backend's plans can be checked here. ONNX Runtime's need no check."""
    here = runtime.default_backend() or ""
    return runtime.has_gpu() and here.startswith("tensorrt") and backend in (None, here)


def with_checked_plans(
    segments: Sequence[Segment], options: Options, real: Mapping[str, Sequence[Sample]]
) -> list[Segment]:
    """Check the plans, if they can run here, and repair those that more precision helps."""
    if is_possible(options.backend):
        segments = [_checked_or_plain(s, options, real.get(s.name, ())) for s in segments]
    return list(segments)


def _checked_or_plain(segment: Segment, options: Options, real: Sequence[Sample]) -> Segment:
    """Check the plans, and build plain ones where refittable ones fail, as in TensorRT 11.3."""
    result = checked(segment, real)
    passed = sum(bool(plan.checked_on) for plan in result.plans)
    if not segment.options.refittable or passed == len(segment.profiles):
        return plan_repair.repaired(segment, result, options, lambda x: checked(x, real))
    warn(f"{segment.name} has no refittable plans that pass their check, so it gets plain ones.")
    plain = replace(segment, options=replace(segment.options, refittable=False), forerunner=None)
    return _checked_or_plain(plan_building.with_plans([plain], options)[0], options, real)


def checked(segment: Segment, real: Sequence[Sample] = ()) -> Segment:
    """Drop the profiles whose plans disagree, with a message for each in `build_errors`.

    With no `real` requests they are made up.
    """
    graph = _Graph(segment, is_made_up=not real)
    checks, refused = [], {}
    for plan, sample, outputs in _run_each(segment, real):
        profile = segment.profiles[plan.profile]
        verdict = None if outputs is None else graph.judge(sample, outputs)
        if verdict is None:
            warn(
                f"The plan of {segment.name} for {profile} is unchecked, since "
                f"{'it' if outputs is None else 'the stored graph'} did not run on "
                f"{'a real' if real else 'a made-up'} request. Try it with: tftrt-ext verify"
            )
            continue
        distance, complaint = verdict
        checks.append(PlanCheck(plan.profile, distance, is_made_up=not real))
        if complaint:
            refused[plan.profile] = (
                f"the plan for profile {profile} ({plan.target}) was refused: {complaint}. Try "
                "another optimization level, a higher precision, keep_float or keep_in_tensorflow"
            )
    passed = {check.profile for check in checks}
    here = runtime.machine() if passed else ""
    plans = tuple(replace(p, checked_on=here * (p.profile in passed)) for p in segment.plans)
    segment = replace(segment, plans=plans).with_records(plan_checks=tuple(checks))
    return _without(segment, refused) if refused else segment


def _run_each(
    segment: Segment, real: Sequence[Sample]
) -> Iterator[tuple[Plan, Sample, Sample | None]]:
    """Yield each plan with a request, and with the outputs of that plan and no other."""
    fixed = replace(segment.options, allow_build_at_runtime=False, build_in_background=False)
    bare = replace(segment, options=fixed, fallback_weights=(), live_requests=0)
    alone = [
        replace(
            bare,
            name=f".{segment.name}/{plan.profile}",
            profiles=(segment.profiles[plan.profile],),
            plans=(replace(plan, profile=0),),
        )
        for plan in segment.plans
    ]
    if not alone:
        return
    with writing.loaded(alone) as loaded:  # One bundle holds the weights for all of them.
        for plan, node in zip(segment.plans, alone, strict=True):
            sample = samples.for_profile(node, node.profiles[0], real)
            outputs = runtime.run(loaded, node.name, sample)
            yield plan, sample, outputs and [output.numpy() for output in outputs]


class _Graph:
    """Run the stored graph on ONNX Runtime, in FP32 and with any Q/DQ pairs."""

    def __init__(self, segment: Segment, *, is_made_up: bool) -> None:
        self._segment, self._is_made_up = segment, is_made_up
        self._is_quantized = eight = segment.precision in ("INT8", "FP8")
        self._variant, self._rounded_variant = ("weak", "float") if eight else ("float", "strong")
        has_tf32 = segment.precision == "FP32" and segment.options.tf32
        self._limit = _LIMITS["FP16" if has_tf32 else segment.precision]
        self._session = functools.cache(lambda: onnx_runtime.session(self._model(self._variant)))

    def judge(self, sample: Sample, outputs: Sample) -> tuple[float, str | None] | None:
        """Return the largest cosine distance and any complaint, or None for no verdict."""
        rows = {len(array) if array.ndim else 0 for array in (*sample, *outputs)}
        if self._segment.records.has_independent_rows and len(rows) == 1 and max(rows) > len(_ROWS):
            sample, outputs = ([array[_ROWS] for array in arrays] for arrays in (sample, outputs))
        if (expected := self._run(self._session, sample)) is None:
            return None
        others = functools.cache(lambda: [_distances(expected, x) for x in self._rounded(sample)])
        largest, distances = 0.0, _distances(expected, outputs)
        for index, binding in enumerate(self._segment.outputs):
            wanted, is_float = expected[index], "float" in binding.dtype
            metric, found = distances[index].metric, distances[index].error
            largest = max(largest, found) if is_float and found < math.inf else largest
            limit = self._limit if is_float else _MOST_CHANGED
            if wanted.size < _FEW:
                limit = min(100 * limit, 1.0) if is_float or self._is_quantized else 0.0
            if found <= limit:
                continue
            spread = max((other[index].error for other in others()), default=0.0)
            # A real request that overflows in the lower precision gives wrong outputs all the same.
            if found > _MARGIN * spread or (spread == math.inf and not self._is_made_up):
                return largest, (
                    f"its output {binding.name} differs from the stored graph's, with a {metric} "
                    f"of {found:.2g} where {limit:.2g} is allowed"
                )
        return largest, None

    def _rounded(self, sample: Sample) -> list[Sample]:
        """Return outputs that are as right as the expected ones, within the precision."""
        bits = {"FP32": 10 if self._segment.options.tf32 else 20, "FP16": 10}
        step = 2.0 ** -bits.get(self._segment.precision, 7)
        random = np.random.default_rng(0)

        def nudged(x: np.ndarray) -> np.ndarray:
            # No precision rounds a mask, and a nudge times -1e9 would excuse any output.
            if x.dtype != np.float32 or np.isin(x, (-1, 0, 1)).all():
                return x
            return np.asarray(x * (1 + 4 * step * (random.random(x.shape, np.float32) - 0.5)))

        def with_nudged_weights() -> Any:
            model = copy_of(self._model(self._variant))
            for value in model.graph.initializers.values():
                if value.const_value is not None and value.const_value.size > _FEW:
                    value.const_value = ir.Tensor(
                        nudged(value.const_value.numpy()), name=value.name
                    )
            return onnx_runtime.session(model)

        results = [
            self._run(lambda: onnx_runtime.session(self._model(self._rounded_variant)), sample)
        ]
        results += [self._run(with_nudged_weights, [*map(nudged, sample)]) for _ in range(_TRIALS)]
        return [result for result in results if result is not None]

    def _model(self, variant: str) -> ir.Model:
        return self._segment.variants.get(variant, self._segment.variants["float"]).model

    def _run(self, session: Callable[[], Any], sample: Sample) -> Sample | None:
        try:
            return session().run(None, feed(self._segment, sample))[: len(self._segment.outputs)]
        except onnx_runtime.REFUSALS:
            return None


def _distances(expected: Sample, actual: Sample) -> list[Estimate]:
    named = [{str(i): array for i, array in enumerate(side)} for side in (expected, actual)]
    found = Comparison(Criteria(TOLERANCES["FP32"]), [("", named[0], named[1])]).estimates()
    return [found["", name] for name in named[0]]


def _without(segment: Segment, refused: dict[int, str]) -> Segment:
    """Drop refused profiles, and end run-time builds, which would repeat them unchecked."""
    left = [index for index in range(len(segment.profiles)) if index not in refused]

    def renumbered(items: Sequence[_Numbered]) -> tuple[_Numbered, ...]:
        return tuple(replace(x, profile=left.index(x.profile)) for x in items if x.profile in left)

    records = segment.records
    return replace(
        segment,
        profiles=tuple(segment.profiles[index] for index in left),
        plans=renumbered(segment.plans),
        options=replace(segment.options, allow_build_at_runtime=False),
    ).with_records(
        plan_contents=renumbered(records.plan_contents),
        plan_checks=renumbered(records.plan_checks),
        build_errors=(*records.build_errors, *refused.values()),
    )
