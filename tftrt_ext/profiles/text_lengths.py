"""Suit a node's profiles to the lengths that the runtime gives its texts."""

from __future__ import annotations

from collections import Counter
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
        resized = _with_length(segment, shapes, length)
        if length and resized != shapes and segment.conditions.hold(resized):
            seen[resized] += count
    return seen


def with_round_tuning(segment: Segment) -> Segment:
    """Tune each range for a round length, since the runtime gives it no other."""
    if not (texts := segment.text_inputs[1:]):
        return segment

    def tuned(profile: Profile) -> Profile:
        length = profile.opt[texts[0]][1]
        for near in (length + -length % _STEP, length - length % _STEP):
            shapes = _with_length(segment, profile.opt, near)
            if profile.fits(shapes) and segment.conditions.hold(shapes):
                return replace(profile, opt=shapes)
        return profile

    return replace(segment, profiles=tuple(dict.fromkeys(map(tuned, segment.profiles))))


def _with_length(segment: Segment, shapes: Shapes, length: int) -> Shapes:
    texts = segment.text_inputs[1:]
    return tuple((dims[0], length) if i in texts else dims for i, dims in enumerate(shapes))


def round_length(used: int, given: int) -> int:
    """Round up as ops/core/text_length.cc does."""
    step = _STEP
    while 8 * step < used:
        step *= 2
    return min(used + -used % step, given + -given % _STEP)
