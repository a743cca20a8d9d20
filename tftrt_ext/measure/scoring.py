"""A candidate's error and time, against a reference."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tftrt_ext.data.batches import Batch
from tftrt_ext.measure.metrics import Distance, Metric

Candidate = Callable[[str, Batch], Any]
"""Any way of answering a request: a signature's key and its inputs -> its outputs."""
_WARM_UP, _FEWEST, _MOST = 3, 7, 300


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
    return Score(errors, *median_milliseconds(calls))


def median_milliseconds(
    functions: Sequence[Callable[[], Any]], seconds: float = 1.0
) -> list[float]:
    """Each call is waited for. They take turns, so that a busy machine slows them alike."""

    def once(function: Callable[[], Any]) -> float:
        start = time.perf_counter()
        function()
        tf.test.experimental.sync_devices()
        return (time.perf_counter() - start) * 1000

    for function in list(functions) * _WARM_UP:
        once(function)
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < _FEWEST or (len(rounds) < _MOST and time.perf_counter() < deadline):
        rounds.append([once(function) for function in functions])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
