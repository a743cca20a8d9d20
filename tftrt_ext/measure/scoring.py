"""A candidate's error and time, against a reference."""

from __future__ import annotations

import functools
from typing import NamedTuple

import tensorflow as tf

from tftrt_ext.data.batches import Batch
from tftrt_ext.measure import timing
from tftrt_ext.measure.metrics import Distance, Metric
from tftrt_ext.measure.runs import Candidate


class Score(NamedTuple):
    errors: dict[str, Distance]
    ms: float = 0.0
    reference_ms: float = 0.0


def score(
    candidate: Candidate,
    reference: Candidate,
    key: str,
    batch: Batch,
    metric: Metric | None = None,
    *,
    timed: bool = False,
) -> Score:
    """On one request. To be timed, both are given tensors that are on the device already."""
    errors = metric(reference(key, batch), candidate(key, batch)) if metric else {}
    if not timed:
        return Score(errors)
    # A copy lands on the device that the model runs on.
    tensors = {name: tf.identity(tf.constant(array)) for name, array in batch.items()}
    calls = [functools.partial(side, key, tensors) for side in (candidate, reference)]
    return Score(errors, *timing.median_milliseconds(calls))
