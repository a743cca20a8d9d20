"""Add the shapes that the runtime gives a node's texts once it has cut or added padding."""

from __future__ import annotations

from collections import Counter

from tftrt_ext.core.profiles import Shapes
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


def round_length(used: int, given: int) -> int:
    """Round up as ops/core/text_length.cc does."""
    step = _STEP
    while 8 * step < used:
        step *= 2
    return min(used + -used % step, given + -given % _STEP)
