"""Time how far a batch may be padded up to an exact engine's before a range's engine is faster."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf

from tftrt_ext import runtime
from tftrt_ext.build import writing
from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.evaluation import samples, timing

_PERCENTS = (15, 35, 60, 100)
_SECONDS = 0.05

Timer = Callable[[Shapes, Shapes], Sequence[float]]
"""A timer gives the time of each of two requests, unpadded."""


def with_padding(segment: Segment, real: Sequence[samples.Sample]) -> Segment:
    """Set how far the segment pads its batches. It must have its plans, and they must run here.

    The requests are cut from `real` ones, since a mask of zeros would trip the guard.
    """
    if segment.forerunner or not (segment.options.pads_batch and segment.plans):
        return segment
    if any(binding.is_shape for binding in segment.inputs):
        return segment
    if not any(any(_rivals(segment.profiles, percent)) for percent in _PERCENTS):
        return segment
    # This one keeps each text's length, and `stats()` leaves it out.
    timed = dataclasses.replace(segment, name=f".{segment.name}", text_inputs=(), text_outputs=())
    with writing.loaded([timed]) as loaded:

        def call(shapes: Shapes) -> Callable[[], object]:
            inputs = map(tf.identity, samples.for_profile(segment, Profile.exact(shapes), real))
            return functools.partial(runtime.run, loaded, timed.name, list(inputs))

        percent = largest_gain(
            segment.profiles,
            lambda *requests: timing.median_milliseconds(list(map(call, requests)), _SECONDS),
        )
    options = dataclasses.replace(segment.options, padding_percent=percent)
    return dataclasses.replace(segment, options=options)


def largest_gain(profiles: Sequence[Profile], timer: Timer) -> int:
    """Return the largest percentage up to which padding saves time, over all exact engines."""

    def gains(percent: int) -> bool:
        times = [timer(*pair) for pair in _rivals(profiles, percent)]
        return sum(ranged - padded for padded, ranged in times) >= 0

    return max(itertools.takewhile(gains, _PERCENTS), default=0)


def _rivals(profiles: Sequence[Profile], percent: int) -> Iterator[tuple[Shapes, Shapes]]:
    """Yield each exact shape, with the smallest batch in a range that would be padded to it."""
    exact = [profile.min for profile in profiles if profile.min == profile.max]
    for shapes in exact:
        rows = shapes[0][0]
        smaller = []
        for count in range(rows - 1, math.ceil(rows * 100 / (100 + percent)) - 1, -1):
            request = tuple((count, *dims[1:]) for dims in shapes)
            if request in exact:
                break
            smaller += [request] * any(profile.fits(request) for profile in profiles)
        if smaller:
            yield shapes, smaller[-1]
