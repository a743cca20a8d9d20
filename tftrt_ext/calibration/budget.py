"""The error budget: return the fewest layers to float that keep the outputs within `max_error`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tftrt_ext import progress
from tftrt_ext.calibration import sensitivity
from tftrt_ext.calibration.state import Calibration
from tftrt_ext.core.records import BudgetResult
from tftrt_ext.data.batches import Batch
from tftrt_ext.errors import InputError
from tftrt_ext.measure import metrics, runs
from tftrt_ext.measure.scoring import Score, score
from tftrt_ext.measure.staged import Hook
from tftrt_ext.precision.quantize import quantize

_PRUNING_TRIALS = 40

LayerId = tuple[str, str]
"""A segment's name, and the name of one of its layers."""


def meet(calibration: Calibration) -> None:
    if calibration.searches:
        calibration.budget = _search(calibration)
    in_float = {q.name: q.in_float for q in calibration.quantizations}
    for segment, layer in calibration.budget.moved if calibration.budget else ():
        in_float[segment].setdefault(layer, "the error budget moved it")


class _Estimate(NamedTuple):
    bound: float
    """The mean plus its standard error. The search aims at this, so that new data fits too."""
    mean: float

    @classmethod
    def of(cls, values: Sequence[float]) -> _Estimate:
        mean = float(np.mean(values))
        if len(values) < 2 or not math.isfinite(mean):
            return cls(mean, mean)
        return cls(mean + float(np.std(values, ddof=1)) / math.sqrt(len(values)), mean)


def _estimate(scores: Iterable[Score], metric: str) -> _Estimate:
    """Of the worst output."""
    values: dict[str, list[float]] = {}
    for name, distance in (pair for each in scores for pair in each.errors.items()):
        if distance.metric == metric and distance.values.size:
            values.setdefault(name, []).extend(distance.values)
    if not values:
        raise InputError(
            "max_error measures the cosine distance of floating-point outputs, and this model "
            "gave none. Pass error_metric, such as the share of labels that changed."
        )
    bounds, means = zip(*map(_Estimate.of, values.values()), strict=True)
    return _Estimate(max(bounds), max(means))


def _search(calibration: Calibration) -> BudgetResult:
    """Each trial measures the whole model, with some layers in float, against the original."""
    settings, call = calibration.settings, calibration.staged.call
    limit, own = settings.max_error, settings.error_metric
    assert limit is not None
    metric = metrics.by_example if own is None else metrics.from_user(own)
    metric_name = metrics.COSINE if own is None else metrics.USERS
    batches, held_out = calibration.held_out()
    hooks: dict[str, Hook] = {q.name: runs.original_ops for q in calibration.quantizations}
    expected = {id(batch): call(key, batch, hooks) for key, batch in batches}
    simulating: dict[str, tuple[str, ...]] = {}

    def original(key: str, batch: Batch) -> Batch:
        return expected[id(batch)]

    @functools.cache
    def trial(moved: frozenset[LayerId]) -> _Estimate:
        for q in calibration.quantizations:
            choice = q.choice({layer for segment, layer in moved if segment == q.name})
            if choice.layers != simulating.get(q.name):
                # This frees the last session before the next is made.
                hooks[q.name], simulating[q.name] = runs.original_ops, choice.layers
                if choice.layers:
                    model = quantize(q.model, choice, settings.precision)
                    hooks[q.name] = runs.simulated(q.segment, model)
        bar.update()
        candidate = functools.partial(call, hooks=hooks)
        return _estimate((score(candidate, original, *at, metric) for at in batches), metric_name)

    moved: list[LayerId] = []
    ranked: list[LayerId] = []
    with progress.bar(None, "Meeting the error budget", unit="trial") as bar:
        initial = trial(frozenset())
        if initial.bound > limit:
            harm = sensitivity.measure(calibration, batches)
            ranked = sorted(harm, key=lambda at: -harm[at])
            least = trial(frozenset(ranked))
            if least.bound <= limit:
                moved = fewest(ranked, lambda chosen: trial(frozenset(chosen)).bound <= limit)
            elif least.mean < initial.mean and initial.mean > limit:
                moved = ranked
        error = trial(frozenset(moved)).mean
    return BudgetResult(
        max_error=float(limit),
        metric=metric_name,
        initial_error=initial.mean,
        error=error,
        met=bool(error <= limit),
        moved=tuple(moved),
        sensitivity=tuple((*at, harm[at]) for at in ranked),
        batches=len(batches),
        trials=trial.cache_info().currsize,
        held_out=held_out,
    )


def fewest(ranked: list[LayerId], suffices: Callable[[list[LayerId]], bool]) -> list[LayerId]:
    """A small subset that suffices, given that all of `ranked` does and none of it does not.

    Bisection finds the shortest prefix. Then ever smaller runs of it are dropped, least sensitive
    first, where the rest suffices. Unless the trials run out, no one layer of the result is spare.
    """
    low, high = 0, len(ranked)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(ranked[:middle]) else (middle, high)
    chosen = ranked[:high]
    trials = _PRUNING_TRIALS
    run = max(1, len(chosen) // 2)
    while run:
        # The last of the prefix is needed: bisection saw the others fail without it.
        end = len(chosen) - 1
        while end > 0 and trials:
            start = max(0, end - run)
            rest = chosen[:start] + chosen[end:]
            trials -= 1
            if suffices(rest):
                chosen = rest
            end = start
        run //= 2
    return chosen
