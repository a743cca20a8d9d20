"""Choose `Auto`'s profiles: exact ones for the commonest shapes, then ranges for the others.

The ranges all start at the smallest shape and end ever later, the last beyond the largest that was
seen. The first that fits wins, so there is no hole, and a small request has an engine of its size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from tftrt_ext.core.profiles import Profile, Shapes
from tftrt_ext.core.segments import Segment
from tftrt_ext.profiles import traffic

_LEAST_SHARE = 0.03
"""A shape needs this share of the requests to be worth an engine of its own."""
_HEADROOM = (1.5, 1.25, 1.1)
"""The largest shape grows by the first of these factors that the graph accepts."""
_WIDEST = 16
"""The ratio of sizes that one range serves well."""
_FAINT = 1e-3


def choose(
    segment: Segment,
    seen: Mapping[Shapes, int],
    limit: int,
    one_row: Callable[[Shapes], Shapes],
    *,
    headroom: bool = True,
    exact: bool = True,
) -> list[Profile]:
    """Choose the profiles. `one_row` gives the same request with a batch of 1.

    Without `exact`, a common shape gets a range that is tuned for it, which saves builds.
    """

    def size(shapes: Shapes) -> int:
        pairs = zip(segment.inputs, shapes, strict=True)
        return max(sum(math.prod(dims) for binding, dims in pairs if not binding.is_shape), 1)

    weights: dict[Shapes, float] = dict(seen)
    smallest = one_row(min(seen, key=size))
    if headroom and segment.conditions.hold(smallest):
        # Any shape that was seen outweighs it, since its kernels are slow on a larger request.
        weights.setdefault(smallest, _FAINT**2)
    spanned = math.ceil(math.log(max(map(size, weights)) / min(map(size, weights)), _WIDEST))

    total = sum(seen.values())
    common = sorted(seen, key=lambda shapes: (-seen[shapes], -size(shapes), shapes))
    fixed = [shapes for shapes in common[:limit] if seen[shapes] >= _LEAST_SHARE * total]
    while True:
        rest = 1 - sum(seen[shapes] for shapes in fixed) / total
        ranges = min(max(spanned, round(limit * rest), 1), max(limit - bool(fixed), 1))
        if len(fixed) + ranges <= limit:
            break
        fixed.pop()
    if not exact:
        fixed, ranges = [], min(max(spanned, len(fixed) + round(limit * rest), 1), limit)

    # Each request counts alike, whatever its size. An exact shape only hints at where others lie.
    # In a lone range the hints count by their work, since small shapes' kernels are slow on large.
    work = sum(seen[s] * size(s) for s in fixed)
    hints = {s: _FAINT * (seen[s] / work if ranges == 1 else 1 / size(s)) for s in fixed}
    weights = {s: count / size(s) for s, count in weights.items()} | hints
    tiles = sorted(traffic.cover(weights, ranges), key=lambda tile: size(tile.opt))
    space = _Space(segment, list(weights), grows=headroom)
    ends = [space.between(tile, after.opt) for tile, after in itertools.pairwise(tiles)]
    ends.append(space.highest())
    lowest = space.lowest()
    profiles = [Profile.exact(shapes) for shapes in sorted(fixed, key=size)]
    profiles += [Profile(lowest, tile.opt, end) for tile, end in zip(tiles, ends, strict=True)]
    return list(dict.fromkeys(profiles))


class _Space:
    """Find shapes near the seen ones that the segment accepts. A size that never varied stays."""

    def __init__(self, segment: Segment, seen: list[Shapes], *, grows: bool) -> None:
        self._holds, self._like = segment.conditions.hold, seen[0]
        points = np.array([_flat(shapes) for shapes in seen])
        self._low, self._high = points.min(0), points.max(0)
        # A model may need its sizes to be multiples of something, as a U-Net does.
        self._steps = np.maximum(np.gcd.reduce(points), 1)
        # What a shape input's values have to do with the other sizes is not known.
        sizes = zip(segment.inputs, seen[0], strict=True)
        is_value = np.array([binding.is_shape for binding, dims in sizes for _ in dims], bool)
        varies = self._low < self._high
        self._free = varies & grows & (not (varies & is_value).any())

    def lowest(self) -> Shapes:
        return self._first(iter([np.ones_like(self._low), self._steps]), self._low)

    def highest(self) -> Shapes:
        grown = (self._rounded(self._high * factor) for factor in _HEADROOM)
        return self._first(grown, self._high)

    def between(self, tile: Profile, after: Shapes) -> Shapes:
        """Return the shape halfway, on a log scale, from a range's end to the next one's tuning."""
        end = _flat(tile.max)
        halfway = self._rounded(np.sqrt(np.abs(end * _flat(after))))
        return self._first(iter([np.maximum(halfway, end)]), end)

    def _rounded(self, sizes: np.ndarray) -> np.ndarray:
        return np.ceil(sizes / self._steps).astype(np.int64) * self._steps

    def _first(self, candidates: Iterator[np.ndarray], otherwise: np.ndarray) -> Shapes:
        shapes = (
            traffic.nested(np.where(self._free, c, otherwise), self._like) for c in candidates
        )
        return next(filter(self._holds, shapes), traffic.nested(otherwise, self._like))


def _flat(shapes: Shapes) -> np.ndarray:
    return np.array(list(itertools.chain(*shapes)), np.int64)
