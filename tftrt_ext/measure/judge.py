"""The error of a whole model, with some of its nodes on their real engines."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

import numpy as np

from tftrt_ext.data.batches import Batch
from tftrt_ext.data.sources import Data
from tftrt_ext.measure import metrics, runs
from tftrt_ext.measure.staged import Staged

_BATCHES = 16


class Judge:
    """With `max_error`, it measures as the error budget does, and otherwise as `verify` does."""

    def __init__(
        self,
        tolerances: Mapping[str, float],
        max_error: float | None,
        own: Callable[[metrics.Outputs, metrics.Outputs], float] | None,
    ) -> None:
        self.limits = {
            k: v if max_error is None else float(max_error) for k, v in tolerances.items()
        }
        """By precision."""
        self._has_budget, self._own = max_error is not None, own
        self._cases: list[tuple[str, Batch, Batch]] = []

    def learn(self, model: Staged, data: Data) -> None:
        """What the original ops answer, for some batches spread over the data."""
        stride = -(-(data.count or 1) // _BATCHES)
        hooks = {segment.name: runs.original_ops for segment in model.plan.segments}
        batches = itertools.islice(data, 0, stride * _BATCHES, stride)
        self._cases = [(key, batch, model.call(key, batch, hooks)) for key, batch in batches]

    def error(self, model: Staged, engines: Collection[str]) -> float:
        """Of the worst output."""
        hooks = {s.name: runs.original_ops for s in model.plan.segments if s.name not in engines}
        metric: metrics.Metric = metrics.by_example if self._has_budget else metrics.by_tensor
        metric = metrics.from_user(self._own) if self._own else metric
        values: dict[tuple[str, str], list[float]] = defaultdict(list)
        for key, batch, expected in self._cases:
            for name, found in metric(expected, model.call(key, batch, hooks)).items():
                if not self._has_budget or found.metric in (metrics.COSINE, metrics.USERS):
                    values[key, name].extend(found.values)
        each = (np.mean(v) if self._has_budget else max(v) for v in values.values() if v)
        return float(max(each, default=0.0))
