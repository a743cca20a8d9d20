"""Remember, in little memory, one request for each set of shapes that an engine node saw."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tftrt_ext.core.profiles import Shapes
from tftrt_ext.core.segments import Segment, shapes_of
from tftrt_ext.data.batches import Request
from tftrt_ext.measure.staged import Hook, Staged

_MOST_FLOATS = 16
_MOST_INTEGERS = 1 << 16
"""Larger arrays, such as images, are remembered as zeros. Small ones may decide shapes."""


@dataclass
class Requests:
    by_node: dict[str, dict[Shapes, Request]] = field(default_factory=dict)
    _counts: Counter[tuple[str, tuple[tuple[str, tuple[int, ...]], ...]]] = field(
        default_factory=Counter
    )

    def typical_shapes(self) -> dict[str, dict[str, tuple[int, ...]]]:
        """The commonest input shapes of each signature."""
        return {key: dict(shapes) for (key, shapes), _ in reversed(self._counts.most_common())}

    def for_each_profile(self, segments: Sequence[Segment]) -> list[Request]:
        """Few requests that together run every engine, each near the shape it is tuned for."""
        chosen: list[Request] = []
        for segment in segments:
            left = dict(self.by_node.get(segment.name, {}))
            for profile in segment.profiles:
                fitting = {
                    shapes: left.pop(shapes) for shapes in list(left) if profile.fits(shapes)
                }
                if fitting and not any(request in chosen for request in fitting.values()):
                    largest = max(fitting, key=lambda shapes: sum(map(math.prod, shapes)))
                    chosen.append(fitting.get(profile.opt, fitting[largest]))
        return chosen

    def watch(self, staged: Staged) -> _Watched:
        """Stands in for `staged`, and remembers what passes."""
        return _Watched(self, staged)


class _Watched:
    def __init__(self, requests: Requests, staged: Staged) -> None:
        self._requests, self._staged = requests, staged

    def call(
        self, key: str, batch: Mapping[str, np.ndarray], hooks: Mapping[str, Hook]
    ) -> dict[str, np.ndarray]:
        request = Request(key, {name: _light(array) for name, array in batch.items()})
        self._requests._counts[key, tuple((k, v.shape) for k, v in batch.items())] += 1

        def watch(segment: Segment, inputs: list[np.ndarray]) -> list[np.ndarray] | None:
            seen = self._requests.by_node.setdefault(segment.name, {})
            seen.setdefault(shapes_of(segment, inputs), request)
            return hooks[segment.name](inputs)

        watched = [segment for segment in self._staged.segments if segment.name in hooks]
        return self._staged.call(key, batch, {s.name: functools.partial(watch, s) for s in watched})


def _light(array: np.ndarray) -> np.ndarray:
    most = {"O": math.inf, "i": _MOST_INTEGERS, "b": _MOST_INTEGERS}.get(
        array.dtype.kind, _MOST_FLOATS
    )
    return array if array.size <= most else np.broadcast_to(np.zeros((), array.dtype), array.shape)
