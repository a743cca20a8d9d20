"""Suit a node's profiles to round lengths, to which the runtime resizes texts where it can."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.evaluation.recording import Recording

_STEP = 8


def with_resized(segment: Segment, recording: Recording) -> Counter[Shapes]:
    """Count each request at its own length too, which a longer text in it would have needed."""
    seen = Counter(recording.node_shapes(segment.name))
    texts = segment.text_inputs[1:]
    for (shapes, used), count in recording.used_lengths[segment.name].items() if texts else ():
        given = shapes[texts[0]][1]
        length = round_length(given if segment.text_outputs else used[texts[0]], given)
        resized = tuple((s[0], length) if i in texts else s for i, s in enumerate(shapes))
        if length and resized != shapes and segment.conditions.hold(resized):
            seen[resized] += count
    return seen


def with_round_tuning(segment: Segment) -> Segment:
    """Tune each range for round lengths, where it takes any length from 1 on.

    Attention's FP16 kernels want aligned rows. Tuned for another length, TensorRT 8.6 puts the
    whole model in FP32 or compiles it wrongly. Tuned for a round one, it serves the others too.
    """
    if any(binding.is_shape for binding in segment.inputs):
        return segment

    def rounded(profile: Profile, to_whole: Callable[[float], int]) -> Shapes:
        return tuple(
            tuple(
                to_whole(size / _STEP) * _STEP if axis and low[axis] == 1 < high[axis] else size
                for axis, size in enumerate(dims)
            )
            for low, dims, high in zip(profile.min, profile.opt, profile.max, strict=True)
        )

    def tuned(profile: Profile) -> Profile:
        near = (rounded(profile, to_whole) for to_whole in (math.ceil, math.floor))
        valid = filter(segment.conditions.hold, filter(profile.fits, near))
        return replace(profile, opt=next(valid, profile.opt))

    return replace(segment, profiles=tuple(dict.fromkeys(map(tuned, segment.profiles))))


def round_length(used: int, given: int) -> int:
    """Round up as ops/core/text_length.cc does."""
    step = _STEP
    while 8 * step < used:
        step *= 2
    return min(used + -used % step, given + -given % _STEP)
